"""The page of a rare-failure estimate."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import PurePath

from safegym.frames import state_text
from safegym.report.pages import sections, terms
from safegym.report.pages.page import Element, Page, PageTable, Paragraph, Plot, Section
from safegym.report.plots.rare import plot_levels
from safegym.search.result import Risk


def risk_page(risk: Risk, command: Sequence[str] | None) -> Page:
    """Build the page of what ``estimate_risk`` returned. ``command`` has the words of its command, if it had one."""
    run = risk.run
    key_numbers = [("Sound bound", risk.bound_text), ("Episodes", f"{risk.episodes:,}")]
    if risk.probability is not None:
        key_numbers.insert(0, ("Estimated risk", f"{risk.probability:.2g}"))
    return Page(
        kind="estimate",
        subject=f"{PurePath(run.agent_name).name} on {run.env['name']}",
        headline=risk.headline,
        key_numbers=key_numbers,
        opening=[Paragraph(note, "warning") for note in risk.notes],
        claim=risk.rows(),
        terms=[terms.RISK, terms.BOUND, terms.RARE_ESTIMATE],
        sections=[
            _levels_section(risk),
            _failures_section(risk),
            Section(sections.REPEAT_TITLE, _repeat(risk, command)),
        ],
        versions=run.versions,
    )


def _levels_section(risk: Risk) -> Section:
    title = "The way down to failure"
    if not risk.levels:
        return Section(title, [Paragraph("No levels were used: every episode was a plain one.")])
    rows = [[f"{level.score:.4g}", f"{level.probability:.2g}"] for level in risk.levels]
    table = PageTable(["Score at most", "Estimated probability"], rows, "The levels")
    return Section(title, [Plot(title, partial(plot_levels, risk))], [table], [terms.LEVEL, terms.MARGIN])


def _failures_section(risk: Risk) -> Section:
    rows = [
        [str(each.episode), state_text(each.start), f"step {each.step:,}: {each.reason}", "; ".join(each.unusual)]
        for each in risk.failures
    ]
    table = PageTable(["Episode number", "Start state", "Failure", "What was unusual"], rows)
    return Section("Some failures", [table] if rows else [])


def _repeat(risk: Risk, command: Sequence[str] | None) -> list[Element]:
    if command is not None:
        return sections.command_paragraphs(command)
    call = f"safegym.estimate_risk(agent, env, spec, episodes={risk.run.planned}, seed={risk.run.seed}, **options)"
    return [Paragraph("In Python, with the same agent, environment, spec and other options:"), Paragraph(call, "code")]
