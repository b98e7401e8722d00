"""The page of a proof."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import PurePath

from safegym.certification.rounding import at_least, at_most
from safegym.proofs.result import Proof
from safegym.report.pages import sections, terms
from safegym.report.pages.page import Element, Page, Paragraph, Plot, Section
from safegym.report.plots.proofs import plot_proof

_MAPS = "The bounds of each start"
_HIDDEN_COLUMNS = "Each point shows the least value over the columns that are not drawn."


def proof_page(proof: Proof, command: Sequence[str] | None) -> Page:
    """Build the page of what ``prove`` returned. ``command`` has the words of its command, if it had one."""
    run = proof.run
    caption = _HIDDEN_COLUMNS if len(proof.names) > 2 else ""
    lower = Plot("Lower bound", partial(plot_proof, proof, bound="lower"), caption)
    upper = Plot("Upper bound", partial(plot_proof, proof, bound="upper"), caption)
    return Page(
        kind=proof.verdict or "bounds",
        subject=f"{PurePath(run.agent_name).name} on {run.env['name']}",
        headline=proof.headline,
        key_numbers=[
            ("Worst start, at least", at_least(proof.lower, proof.threshold)),
            ("Worst start, at most", at_most(proof.upper, proof.threshold)),
            ("Mean gap", f"{proof.mean_gap:.2g}"),
        ],
        opening=[Paragraph(note, "warning") for note in proof.notes],
        claim=proof.rows(),
        terms=[terms.PROOF, terms.GAP],
        sections=[
            Section(_MAPS, *(() if proof.start_bounds.starts.is_one_state else ([lower], [upper]))),
            Section(sections.REPEAT_TITLE, _repeat(proof, command)),
        ],
        versions=run.versions,
    )


def _repeat(proof: Proof, command: Sequence[str] | None) -> list[Element]:
    if command is not None:
        return sections.command_paragraphs(command)
    call = f"safegym.prove(agent, system, spec, starts=starts, threshold={proof.threshold})"
    return [Paragraph("In Python, with the same agent, equations, spec and starts:"), Paragraph(call, "code")]
