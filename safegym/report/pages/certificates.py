"""The page of a certificate."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import PurePath

from safegym.certification.certificate import Certificate
from safegym.certification.rounding import at_least, at_most, percent
from safegym.certification.wording import counts_text, env_lines, headline, start_text, starts_text, untested_lines
from safegym.report.pages import sections, terms
from safegym.report.pages.clauses import clause_section, margin_section
from safegym.report.pages.command import NoCommand, certify_command, is_verifiable_from_file
from safegym.report.pages.page import Element, LabelledText, Page, PageTable, Paragraph, Plot, Section
from safegym.report.plots.bounds import plot_bounds, plot_calibration
from safegym.report.plots.plot_data import PlotData, envelope_of, plot_data_of

_STOP_REASONS = {
    "planned": "the number was fixed in advance",
    "decided": "the run stopped once the verdict was clear",
    "undecided": "the run stopped once undecided episodes ruled out a verdict",
    "limit": "the run reached its limit",
    "interrupted": "the run was interrupted",
}
_CALIBRATION_HEIGHT = 3.9


def certificate_page(cert: Certificate, command: Sequence[str] | None) -> Page:
    """Build the page. ``command`` is shown only if none can be worked out from the certificate itself."""
    if cert.stopped_early and cert.verdict != "certified":
        envelope_of(cert)  # So that the caller's certificate holds the envelope that its page shows.
    cert = cert.extended
    data = plot_data_of(cert)
    sentence = headline(cert).removeprefix(f"{cert.verdict}: ".upper())
    bounds_plot = Plot("The bounds and the threshold", partial(plot_bounds, cert), height=sections.BOUNDS_PLOT_HEIGHT)

    parts = [clause_section(cert), _risk_section(cert, data)]
    if cert.episodes:
        parts.append(sections.horizon_section(data))
    parts += sections.failure_sections(data)
    parts.append(margin_section(cert))
    parts.append(_calibration_section(cert))
    parts.append(Section(sections.REPEAT_TITLE, _how_to_repeat(cert, command)))
    return Page(
        kind=cert.verdict or "bounds",
        subject=f"{PurePath(cert.run.agent_name).name} on {cert.run.env['name']}",
        headline=_as_sentence(sentence),
        key_numbers=[
            ("Lower bound", at_least(cert.lower, cert.threshold)),
            ("Upper bound", at_most(cert.upper, cert.threshold)),
            ("Episodes", f"{cert.episodes:,}"),
        ],
        opening=[bounds_plot, *(Paragraph(note, "warning") for note in cert.notes)],
        claim=_claim_rows(cert),
        terms=_opening_terms(cert),
        sections=parts,
        versions=cert.run.versions,
    )


def _as_sentence(text: str) -> str:
    """Capitalise the first letter. Unlike ``str.capitalize``, it leaves the others as they are."""
    return text[0].upper() + text[1:]


def _opening_terms(cert: Certificate) -> list[terms.Term]:
    used = []
    if cert.verdict is not None:
        used.append(terms.VERDICTS[cert.verdict])
    if cert.threshold is not None:
        used.append(terms.THRESHOLD)
    used += [terms.BOUND, terms.CONFIDENCE, terms.START, terms.BOUND_METHODS[cert.method]]
    if cert.run.conditions:
        used.append(terms.CONDITIONS)
    if cert.undecided:
        used.append(terms.UNDECIDED)
    if cert.exact is not None:
        used.append(terms.EXACT)
    return used


def _claim_rows(cert: Certificate) -> list[LabelledText]:
    run = cert.run
    is_from_log = run.stream == "log"
    episodes = counts_text(cert)
    if not is_from_log:
        episodes += f"; {_STOP_REASONS[cert.stopped]}"
    alpha = 1 - cert.confidence
    method = f"{cert.method}. Each is wrong with probability at most {percent(alpha)}."
    if cert.undecided:
        method += " An undecided episode fails in the lower and succeeds in the upper."
    rows = [
        ("Success", run.claim),
        ("Agent", run.agent_name + sections.ACTION_MODES[run.deterministic]),
        ("Env", "; ".join(env_lines(cert))),
        ("Starts", "those of the log" if is_from_log else starts_text(cert)),
        *sections.under_rows(run),
        ("Episodes", episodes),
        ("Bounds", _as_sentence(method)),
    ]
    rows += [("Untested", line) for line in untested_lines(cert)]
    if cert.exact is not None:
        low, high = (f"{probability:.8f}" for probability in cert.exact)
        exact = low if low == high else f"{low} to {high}"
        rows.append(("Exact", f"{exact}, from the env's table"))
    return rows


def _risk_section(cert: Certificate, data: PlotData) -> Section:
    """The map, beside the envelope and the riskiest starts."""
    estimate = cert.estimate
    aside = _estimate_caveats(cert)
    used_terms = [terms.RISK, terms.ESTIMATE, terms.EMBEDDING]
    envelope = envelope_of(cert)
    if envelope is not None:
        aside.append(Paragraph(f"The envelope is {envelope}".rstrip(".") + "."))
        used_terms.append(terms.ENVELOPE)
    if estimate is not None:
        aside += [Paragraph(f"{separator}.") for separator in estimate.separators]
        if estimate.answers and estimate.riskiest:
            rows = [[start_text(cert, start.state), f"{start.estimate:.3f}"] for start in estimate.riskiest]
            headings = [sections.state_heading(data), sections.ESTIMATE_HEADING]
            aside.append(PageTable(headings, rows, "The riskiest starts seen"))
            aside += sections.unanswered_note(data.unknown)

    main: list[Element] = []
    if data.spec is not None and len(data.sample):
        main.append(sections.map_selector(data))
        aside += sections.map_notes(data)
    elif estimate is not None:
        main.append(
            Paragraph("This file holds no safety function that can be drawn. Repeat the run with --report for the map.")
        )
    return Section(sections.RISK_TITLE, main, aside, used_terms)


def _estimate_caveats(cert: Certificate) -> list[Element]:
    caveats: list[Element] = []
    if cert.live is not None and cert.live.is_extension and cert.live.evidence is not None:
        further = len(cert.live.evidence.outcomes)
        text = f"The run stopped early, so this is from {further:,} further episodes. The verdict is not."
        caveats.append(Paragraph(text))
    estimate = cert.estimate
    if estimate is None:
        caveats.append(Paragraph(f"There is no estimate. {cert.skipped or 'This run did not fit the embedding.'}"))
    elif not estimate.answers:
        reason = f"{estimate.unknown:.0%} of the probability leaves what the episodes cover"
        caveats.append(Paragraph(f"The embedding cannot answer: {reason}. So no start is ranked.", "warning"))
    elif not estimate.agrees:
        advice = "The episodes contradict the embedding: trust the bounds, not the map or the ranking."
        caveats.append(Paragraph(f"{advice} The observation may hide some state.", "warning"))
    return caveats


def _calibration_section(cert: Certificate) -> Section:
    title = "The estimate against the episodes"
    estimate = cert.estimate
    if estimate is None or not estimate.calibration:
        return Section(title)
    if not estimate.answers:
        finding = Paragraph("Most of the probability is unknown to the embedding, so this checks little.", "warning")
    elif not estimate.agrees:
        finding = Paragraph("The episodes contradict the estimate. The verdict does not use it, and stands.", "warning")
    else:
        finding = Paragraph("Held-out episodes bear the estimate out.")
    summary = Paragraph(
        f"Fitted to {estimate.transitions:,} states of these episodes, it gives {estimate.mean:.3f} over the "
        f"starts seen ({estimate.low:.3f} to {estimate.high:.3f}), with {estimate.unknown:.1%} unknown."
    )
    rows = [
        [
            f"{group.estimate:.3f}",
            f"{group.low:.3f} to {group.high:.3f}",
            f"{group.successes / group.episodes:.3f}",
            f"{group.episodes:,}",
        ]
        for group in estimate.calibration
    ]
    headings = [sections.ESTIMATE_HEADING, sections.INTERVAL_HEADING, "Share that succeeded", "Number of episodes"]
    table = PageTable(headings, rows, "Held-out starts, grouped by their estimate")
    plot = Plot(title, partial(plot_calibration, cert), height=_CALIBRATION_HEIGHT)
    return Section(title, [plot], [finding, summary, table], [terms.HELD_OUT, terms.INTERVAL, terms.UNKNOWN])


def _how_to_repeat(cert: Certificate, command: Sequence[str] | None) -> list[Element]:
    """The first that applies of: the run's own command, the given one, ``safegym verify``, and the Python call."""
    run = cert.run
    options = f"threshold={cert.threshold}, confidence={cert.confidence}"
    if run.stream == "log":
        if command is not None:
            return sections.command_paragraphs(command)
        text = "These episodes came from a log, whose file the certificate does not name. With the same log and spec:"
        return [Paragraph(text), Paragraph(f"safegym.certify_log(log, spec, independent=True, {options})", "code")]
    if not run.repeatable:
        return [sections.NOT_REPEATABLE]

    elements: list[Element] = []
    if cert.stopped == "interrupted":
        elements.append(Paragraph("This run was interrupted; a repeat goes on to its end."))
    try:
        return elements + sections.command_paragraphs(certify_command(cert))
    except NoCommand as obstacle:
        if command is not None:
            return elements + sections.command_paragraphs(command)
        elements.append(Paragraph(f"No certify command gives this run, because {obstacle}."))
    if is_verifiable_from_file(cert):
        text = 'Save it with cert.save("certificate.json"). This then repeats the episodes, and compares the results:'
        return [*elements, Paragraph(text), Paragraph("safegym verify certificate.json", "code")]

    size_option = "episodes" if run.fixed else "max_episodes"
    options += f", {size_option}={run.planned}, seed={run.seed}"
    if run.stream != "certify":
        options += f", purpose={run.stream!r}"
    text = "In Python, with the same agent, environment, spec and other options:"
    return [*elements, Paragraph(text), Paragraph(f"safegym.certify(agent, env, spec, {options}, **options)", "code")]
