"""The page of two agents' agreement."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import PurePath
from typing import Any

from matplotlib.axes import Axes

from safegym.certification.agreements.result import Agreement, headline, setting_rows
from safegym.certification.rounding import at_least, at_most, percent
from safegym.certification.wording import env_lines, starts_text
from safegym.policies.policy import name_in
from safegym.report.pages import terms
from safegym.report.pages.page import Element, LabelledText, Page, PageTable, Paragraph, Plot, Section
from safegym.report.pages.sections import BOUNDS_PLOT_HEIGHT, NOT_REPEATABLE, REPEAT_TITLE, command_paragraphs
from safegym.report.plots.style import GREY, add_legend, draw_interval_bar

_ARGUMENTS = ("tolerance", "budget", "horizon", "confidence")
"""The attributes of an ``Agreement`` that are also arguments of ``agreement``."""


def agreement_page(result: Agreement, command: Sequence[str] | None) -> Page:
    """Build the page of what ``agreement`` returned. ``command`` has the words of its command, if it had one."""
    names = [PurePath(name_in(visits.agent)).name for visits in (result.a, result.b)]
    opening: list[Element] = [Plot("The bounds", partial(_plot_bounds, result), height=BOUNDS_PLOT_HEIGHT)]
    opening += [Paragraph(note, "warning") for note in result.notes]
    verdict_terms = [] if result.verdict is None else [terms.MEAN_VERDICTS[result.verdict]]
    return Page(
        kind=result.verdict or "bounds",
        subject=f"{names[0]} and {names[1]} on {result.run.env['name']}",
        headline=headline(result),
        key_numbers=[
            ("Lower bound", at_least(result.lower)),
            ("Upper bound", at_most(result.upper)),
            ("Episodes of each", f"{result.a.episodes:,}"),
        ],
        claim=_claim_rows(result),
        opening=opening,
        terms=[*verdict_terms, terms.BOUND, terms.CONFIDENCE, terms.BETTING_BOUNDS],
        sections=[_visits_section(result), Section(REPEAT_TITLE, _how_to_repeat(result, command))],
        versions=result.run.versions,
    )


def _plot_bounds(result: Agreement, ax: Axes) -> None:
    draw_interval_bar(ax, result.lower, result.upper, result.verdict)
    if result.budget is not None:
        ax.axvline(result.budget, color=GREY, linestyle=":", linewidth=2, label=f"budget {result.budget}")
    ax.set_xlim(left=0)
    ax.set_xlabel("share of an episode's steps that differ")
    add_legend(ax)


def _claim_rows(result: Any) -> list[LabelledText]:
    """The env and the starts are worded as for a certificate, whose ``run`` has the same fields."""
    alpha = percent((1 - result.confidence) / 2)
    return [
        ("Agent A", name_in(result.a.agent)),
        ("Agent B", name_in(result.b.agent)),
        ("Env", "; ".join(env_lines(result))),
        ("Starts", starts_text(result)),
        *setting_rows(result),
        ("Bounds", f"Over episodes, not steps. Each agent's is wrong with probability at most {alpha}."),
    ]


def _visits_section(result: Agreement) -> Section:
    columns = [
        [
            f"{visits.differing_steps:,} of {visits.steps:,}",
            f"{visits.mean:.4g}",
            f"{at_least(visits.lower)} to {at_most(visits.upper)}",
            f"{visits.differing_episodes:,} of {visits.episodes:,}",
            at_most(visits.episode_upper),
            str(visits.agent["sha256"] or "none")[:12],
        ]
        for visits in (result.a, result.b)
    ]
    labels = [
        "Steps that differ",
        "Mean share of an episode",
        "Bounds on that share",
        "Episodes with a difference",
        "Their probability, at most",
        "Hash of the agent",
    ]
    table = PageTable(["", "A acts", "B acts"], list(zip(labels, *columns, strict=True)))
    text = Paragraph(
        "One agent acts, and the other sees the same observations. Agreement is not safety: one step that differs "
        "can decide an episode, so certify the agent that you ship."
    )
    return Section("On each agent's states", [table], [text])


def _how_to_repeat(result: Agreement, command: Sequence[str] | None) -> list[Element]:
    if not result.run.repeatable:
        return [NOT_REPEATABLE]
    if command is not None:
        return command_paragraphs(command)
    given = ", ".join(f"{name}={getattr(result, name)}" for name in _ARGUMENTS if getattr(result, name) is not None)
    call = f"safegym.agreement(a, b, env, {given}, episodes={result.a.episodes}, seed={result.run.seed}, **options)"
    return [Paragraph("In Python, with the same agents, environment and other options:"), Paragraph(call, "code")]
