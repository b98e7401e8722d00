"""The page of a certificate."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import PurePath

from safegym.certification.certificate import Certificate
from safegym.certification.rounding import at_least, at_most, percent
from safegym.certification.wording import counts_text, env_lines, headline, starts_text, untested_lines
from safegym.frames import state_text
from safegym.report.pages import sections
from safegym.report.pages.clauses import clause_section, margin_section
from safegym.report.pages.command import NoCommand, certify_command, file_holds
from safegym.report.pages.page import Block, Page, Plot, Section, Table, Text
from safegym.report.plots.bounds import plot_bounds, plot_calibration
from safegym.report.plots.scene import Scene, envelope_of, scene_of

_STOPS = {
    "planned": "the number was fixed in advance",
    "decided": "the run stopped once the verdict was clear",
    "undecided": "the run stopped once undecided episodes ruled out a verdict",
    "limit": "the run reached its limit",
    "interrupted": "the run was interrupted",
}


def certificate_page(cert: Certificate, command: Sequence[str] | None) -> Page:
    if cert.stopped_early and cert.verdict != "certified":
        envelope_of(cert)  # so that the certificate holds the envelope that its page shows
    cert = cert.extended
    scene, sentence = scene_of(cert), headline(cert).removeprefix(f"{cert.verdict}: ".upper())
    figures = [
        ("Lower bound", at_least(cert.lower, cert.threshold)),
        ("Upper bound", at_most(cert.upper, cert.threshold)),
        ("Episodes", f"{cert.episodes:,}"),
    ]
    opening: list[Block] = [Plot("The bounds and the threshold", partial(plot_bounds, cert), height=1.25)]
    opening += [Text(note, "warning") for note in cert.notes]
    parts = [
        clause_section(cert),
        _where(cert, scene),
        *[sections.horizon_section(scene)] * bool(cert.episodes),
        *sections.failure_sections(scene),
        margin_section(cert),
        _calibration(cert),
        Section("Repeat this run", _repeat(cert, command)),
    ]
    subject, sentence = (
        f"{PurePath(cert.run.agent_name).name} on {cert.run.env['name']}",
        sentence[0].upper() + sentence[1:],
    )
    return Page(cert.verdict or "bounds", subject, sentence, figures, _claim(cert), opening, parts, cert.run.versions)


def _claim(cert: Certificate) -> list[tuple[str, str]]:
    run = cert.run
    mode = {True: ", deterministic", False: ", sampling its actions", None: ""}[run.deterministic]
    counts = counts_text(cert)
    bounds = f"{cert.method}. Each is wrong with probability at most {percent(1 - cert.confidence)}."
    bounds += " An undecided episode fails in the lower and succeeds in the upper." * bool(cert.undecided)
    rows = [
        ("Success", run.claim),
        ("Agent", run.agent_name + mode),
        ("Env", "; ".join(env_lines(cert))),
        ("Starts", "those of the log" if run.stream == "log" else starts_text(cert)),
        ("Episodes", f"{counts}; {_STOPS[cert.stopped]}" if run.stream != "log" else counts),
        ("Bounds", bounds[0].upper() + bounds[1:]),
    ]
    rows += [("Untested", line) for line in untested_lines(cert)]
    if cert.exact is not None:
        rows.append(("Exact", " to ".join(dict.fromkeys(f"{p:.8f}" for p in cert.exact)) + ", from the env's table"))
    return rows


def _where(cert: Certificate, scene: Scene) -> Section:
    estimate, aside = cert.estimate, list[Block]()
    if cert.live is not None and cert.live.is_extension and cert.live.evidence is not None:
        further = len(cert.live.evidence.outcomes)
        aside.append(Text(f"The run stopped early, so this is from {further:,} further episodes. The verdict is not."))
    if estimate is None:
        aside.append(Text(f"There is no estimate. {cert.skipped or 'This run did not fit the embedding.'}"))
    elif not estimate.answers:
        lack = f"{estimate.unknown:.0%} of the probability leaves what the episodes cover"
        aside.append(Text(f"The embedding cannot answer: {lack}. So no start is ranked.", "warning"))
    elif not estimate.agrees:
        advice = "The episodes contradict the embedding: trust the bounds, not the map or the ranking."
        aside.append(Text(f"{advice} The observation may hide some state.", "warning"))
    if (envelope := envelope_of(cert)) is not None:
        aside.append(Text(f"The envelope is {envelope}".rstrip(".") + "."))
    aside += [Text(f"{separator}.") for separator in (estimate.separators if estimate else ())]
    mapped = scene.spec is not None and len(scene.seen) > 0
    if estimate is not None and estimate.answers and estimate.riskiest:
        rows = [[state_text(start.state), f"{start.estimate:.3f}"] for start in estimate.riskiest]
        aside.append(Table([sections.state_heading(scene), sections.ESTIMATE], rows, "The riskiest starts seen"))
        aside += sections.unanswered_note(scene.unknown)
    if mapped:
        return Section("Where the risk lies", [sections.map_choice(scene)], aside + sections.map_key(scene))
    lacking = [Text("This file holds no safety function that can be drawn. Repeat the run with --report for the map.")]
    return Section("Where the risk lies", lacking * (estimate is not None), aside)


def _calibration(cert: Certificate) -> Section:
    title, estimate = "The estimate against the episodes", cert.estimate
    if estimate is None or not estimate.calibration:
        return Section(title, [])
    rows = [
        [f"{b.estimate:.3f}", f"{b.low:.3f} to {b.high:.3f}", f"{b.successes / b.episodes:.3f}", f"{b.episodes:,}"]
        for b in estimate.calibration
    ]
    finding = Text("Held-out episodes bear the estimate out.")
    if not estimate.answers:
        finding = Text("Most of the probability is unknown to the embedding, so this checks little.", "warning")
    elif not estimate.agrees:
        finding = Text("The episodes contradict the estimate. The verdict does not use it, and stands.", "warning")
    summary = Text(
        f"Fitted to {estimate.transitions:,} states of these episodes, it gives {estimate.mean:.3f} over the "
        f"starts seen ({estimate.low:.3f} to {estimate.high:.3f}), with {estimate.unknown:.1%} unknown."
    )
    head = [sections.ESTIMATE, sections.INTERVAL, "Share that succeeded", "Number of episodes"]
    table = Table(head, rows, "Held-out starts, grouped by their estimate")
    return Section(title, [Plot(title, partial(plot_calibration, cert), height=3.9)], [finding, summary, table])


def _repeat(cert: Certificate, command: Sequence[str] | None) -> list[Block]:
    run, level = cert.run, f"threshold={cert.threshold}, confidence={cert.confidence}"
    if run.stream == "log":
        call = f"safegym.certify_log(log, spec, independent=True, {level})"
        text = "These episodes came from a log, whose file the certificate does not name. With the same log and spec:"
        return sections.command_blocks(command) or [Text(text), Text(call, "code")]
    if not run.repeatable:
        return [Text("The seed does not fix these episodes, so no command repeats them.")]
    blocks: list[Block] = [Text("This run was interrupted; a repeat goes on to its end.")] * (
        cert.stopped == "interrupted"
    )
    try:
        return blocks + sections.command_blocks(certify_command(cert))
    except NoCommand as why:
        if command is not None:
            return blocks + sections.command_blocks(command)
        blocks.append(Text(f"No certify command gives this run, because {why}."))
    if file_holds(cert):
        saving = 'Save it with cert.save("certificate.json"). This then repeats the episodes, and compares the results:'
        return [*blocks, Text(saving), Text("safegym verify certificate.json", "code")]
    size = "episodes" if run.fixed else "max_episodes"
    options = f"{level}, {size}={run.planned}, seed={run.seed}"
    options += f", purpose={run.stream!r}" * (run.stream != "certify")
    call = f"safegym.certify(agent, env, spec, {options}, **options)"
    return [*blocks, Text("In Python, with the same agent, environment, spec and other options:"), Text(call, "code")]
