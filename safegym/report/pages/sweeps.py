"""The page of a sweep."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import combinations, islice
from pathlib import PurePath

from safegym.certification.rounding import percent
from safegym.certification.sweeps.result import Sweep
from safegym.certification.wording import env_lines, starts_text
from safegym.report.pages import sections, terms
from safegym.report.pages.page import Element, Page, PageTable, Paragraph, Plot, PlotSelector, Section
from safegym.report.plots.sweeps import plot_sweep

_MOST_PLOTS = 10
_MOST_ROWS = 400
_MOST_NOTES = 8


def sweep_page(result: Sweep, command: Sequence[str] | None) -> Page:
    """Build the page of what ``sweep`` returned. ``command`` has the words of its command, if it had one."""
    first = result.certificates[0]
    run = first.run
    key_numbers = [("Points", f"{len(result.certificates):,}")]
    used_terms = [terms.BOUND, terms.CONFIDENCE, terms.POINT]
    if result.threshold is not None:
        key_numbers.append(("Certified", f"{sum(cert.certified for cert in result.certificates):,}"))
        used_terms += [terms.THRESHOLD, *terms.VERDICTS.values()]
    key_numbers.append(("Episodes", f"{sum(cert.episodes for cert in result.certificates):,}"))
    together = (
        f"The probability that any of them is wrong is at most {percent(1 - result.confidence)}. They are about the "
        "listed values, and not those between them."
    )
    return Page(
        kind=result.verdict or "bounds",
        subject=f"{PurePath(run.agent_name).name} on {run.env['name']}",
        headline=result.headline,
        key_numbers=key_numbers,
        opening=[Paragraph(note, "warning") for note in result.notes[:_MOST_NOTES]],
        claim=[
            ("Success", run.claim),
            ("Agent", run.agent_name + sections.ACTION_MODES[run.deterministic]),
            ("Env", "; ".join(env_lines(first))),
            ("Starts", starts_text(first)),
            *(("Under", line) for line in result.other_conditions),
            ("Bounds", together),
        ],
        terms=used_terms,
        sections=[_points_section(result), Section(sections.REPEAT_TITLE, _how_to_repeat(result, command))],
        versions=run.versions,
    )


def _points_section(result: Sweep) -> Section:
    choices = [*combinations(result.over, 2), *((key,) for key in result.over)]
    plots = []
    for keys in islice(choices, _MOST_PLOTS):
        caption = "Each bar spans the bounds, and its mark is the share that succeeded." if len(keys) == 1 else ""
        if len(keys) < len(result.over):
            caption += " Each place shows its worst point over the other parameters."
        plots.append(Plot(" and ".join(keys), partial(plot_sweep, result, parameters=keys), caption.strip()))
    headings, *rows = result.rows()
    caption = f"The first {_MOST_ROWS} of {len(rows):,} points" if len(rows) > _MOST_ROWS else ""
    return Section("The points", [PlotSelector("Axes", plots)], [PageTable(headings, rows[:_MOST_ROWS], caption)])


def _how_to_repeat(result: Sweep, command: Sequence[str] | None) -> list[Element]:
    run = result.certificates[0].run
    if not run.repeatable:
        return [sections.NOT_REPEATABLE]
    if command is not None:
        return sections.command_paragraphs(command)
    size = f"{'episodes' if run.fixed else 'max_episodes'}={run.planned}"
    options = f"threshold={result.threshold}, confidence={result.confidence}, {size}, seed={run.seed}"
    call = f"safegym.sweep(agent, env, spec, over={dict(result.over)!r}, {options}, **options)"
    return [Paragraph("In Python, with the same agent, environment, spec and other options:"), Paragraph(call, "code")]
