"""The page of a comparison."""

from __future__ import annotations

from collections.abc import Sequence

from safegym.certification.comparison import Comparison
from safegym.certification.rounding import at_least, at_most, percent
from safegym.certification.wording import env_lines, starts_text, under_lines
from safegym.report.pages import sections, terms
from safegym.report.pages.page import Page, PageTable, Paragraph, Section

_HEADINGS = ("Agent", "Lower bound", "Upper bound", "Succeeded", "Verdict", "Shown to be safer than")


def comparison_page(result: Comparison, command: Sequence[str] | None) -> Page:
    """Build the page of what ``compare`` returned. ``command`` has the words of its command, if it had one."""
    first = result.certificates[result.ranking[0]]
    rows = []
    for name, cert in result.certificates.items():
        bounds = at_least(cert.lower, cert.threshold), at_most(cert.upper, cert.threshold)
        counts = f"{cert.successes:,} of {cert.episodes:,}"
        rows.append([name, *bounds, counts, cert.verdict or "", ", ".join(result.beats(name))])
    return Page(
        kind="bounds",
        subject=f"{len(rows)} agents on {first.run.env['name']}",
        headline=result.headline,
        key_numbers=[("Agents", str(len(rows))), ("Highest lower bound", rows[0][1])],
        opening=[Paragraph(note, "warning") for note in result.notes],
        claim=[
            ("Success", first.run.claim),
            ("Env", "; ".join(env_lines(first))),
            ("Starts", starts_text(first)),
            *(("Under", line) for line in under_lines(first.run)),
            ("Bounds", f"The probability that any of them is wrong is at most {percent(1 - result.confidence)}."),
        ],
        terms=[terms.BOUND, terms.CONFIDENCE, *(terms.VERDICTS.values() if first.verdict else ())],
        sections=[
            Section("The ranking", [PageTable(_HEADINGS, rows)]),
            Section(sections.REPEAT_TITLE, [] if command is None else sections.command_paragraphs(command)),
        ],
        versions=first.run.versions,
    )
