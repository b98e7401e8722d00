"""The page of a bound on a mean or on a tail."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import PurePath
from typing import Any

from safegym.certification.means import wording
from safegym.certification.means.bound import MeanBound
from safegym.certification.rounding import percent
from safegym.certification.wording import env_lines, starts_text
from safegym.report.pages import terms
from safegym.report.pages.page import Element, LabelledText, Page, Paragraph, Plot, Section
from safegym.report.pages.sections import (
    ACTION_MODES,
    BOUNDS_PLOT_HEIGHT,
    NOT_REPEATABLE,
    REPEAT_TITLE,
    command_paragraphs,
    under_rows,
)
from safegym.report.plots.means import plot_mean_bounds, plot_totals

_ARGUMENTS = ("horizon", "minimum", "maximum", "at_least", "budget", "tail", "episodes", "confidence")
"""The attributes of a ``MeanBound`` that are also arguments of ``certify_mean``."""


def mean_page(bound: MeanBound, command: Sequence[str] | None) -> Page:
    """Build the page of what ``certify_mean`` returned. ``command`` has the words of its command, if it had one."""
    run = bound.run
    lower, upper = wording.rounded_bounds(bound)
    opening: list[Element] = [
        Plot("The bounds and the limits", partial(plot_mean_bounds, bound), height=BOUNDS_PLOT_HEIGHT)
    ]
    opening += [Paragraph(note, "warning") for note in bound.notes]
    return Page(
        kind=bound.verdict or "bounds",
        subject=bound.term if run is None else f"{PurePath(run.agent_name).name} on {run.env['name']}",
        headline=wording.claim(bound),
        key_numbers=[("Lower bound", lower), ("Upper bound", upper), ("Episodes", f"{bound.episodes:,}")],
        claim=[*_question_rows(bound), *_run_rows(bound), *_method_rows(bound)],
        opening=opening,
        terms=_opening_terms(bound),
        sections=[_totals_section(bound), Section(REPEAT_TITLE, _how_to_repeat(bound, command))],
        versions={} if run is None else run.versions,
    )


def _opening_terms(bound: MeanBound) -> list[terms.Term]:
    used = []
    if bound.verdict is not None:
        used.append(terms.MEAN_VERDICTS[bound.verdict])
    used += [terms.BOUND, terms.CONFIDENCE, terms.BETTING_BOUNDS]
    if bound.tail is not None:
        used.append(terms.TAIL)
    return used


def _question_rows(bound: MeanBound) -> list[LabelledText]:
    rows = []
    if bound.verdict is not None:
        rows.append(("Verdict", f"{bound.verdict.capitalize()} for {wording.limits_text(bound)}"))
    if bound.horizon is not None:
        rows.append(("Total", f"{bound.term}, summed over {bound.horizon:,} steps or until the episode terminates"))
    if bound.minimum is not None and bound.maximum is not None:
        span = f"{wording.number(bound.minimum)} to {wording.number(bound.maximum)}"
        rows.append(("Assumed", f"Every possible total is from {span}"))
    return rows


def _run_rows(bound: Any) -> list[LabelledText]:
    """Worded as for a certificate, which has the same ``run``."""
    if bound.run is None:
        return []
    return [
        ("Agent", bound.run.agent_name + ACTION_MODES[bound.run.deterministic]),
        ("Env", "; ".join(env_lines(bound))),
        ("Starts", starts_text(bound)),
        *under_rows(bound.run),
    ]


def _method_rows(bound: MeanBound) -> list[LabelledText]:
    alpha = 1 - bound.confidence
    method = f"Betting bounds. Each is wrong with probability at most {percent(alpha)}."
    if bound.undecided:
        method += " An episode that was cut short counts as the minimum in the lower, and the maximum in the upper."
    return [("Sample", wording.sample_text(bound)), ("Bounds", method)]


def _totals_section(bound: MeanBound) -> Section:
    title = "The episodes' totals"
    if bound.histogram is None:
        return Section(title)
    text = Paragraph(
        f"These are counts of the {bound.episodes - bound.undecided:,} decided episodes, whose mean was "
        f"{bound.mean:.6g}. The bounds also allow for totals that are too rare to have been seen, anywhere in the "
        "assumed range. More episodes or a narrower range make them tighter."
    )
    return Section(title, [Plot(title, partial(plot_totals, bound))], [text])


def _how_to_repeat(bound: MeanBound, command: Sequence[str] | None) -> list[Element]:
    run = bound.run
    if run is not None and not run.repeatable:
        return [NOT_REPEATABLE]
    if command is not None or run is None:
        return command_paragraphs(command)
    given = [f"{name}={getattr(bound, name)}" for name in _ARGUMENTS if getattr(bound, name) is not None]
    call = f"safegym.certify_mean(agent, env, {bound.term!r}, {', '.join(given)}, seed={run.seed}, **options)"
    return [Paragraph("In Python, with the same agent, environment and other options:"), Paragraph(call, "code")]
