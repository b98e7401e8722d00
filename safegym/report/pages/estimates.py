"""The pages of estimates from a log: a survey, or a bare safety function. Nothing on them is certified."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
from numpy.typing import ArrayLike

from safegym.certification.running.record import versions
from safegym.embedding import Safety
from safegym.embedding.safety import MOST_UNKNOWN
from safegym.embedding.survey import Survey
from safegym.frames import state_text
from safegym.report.pages import sections, terms
from safegym.report.pages.page import Element, LabelledText, Page, PageTable, Paragraph, Section
from safegym.report.plots.plot_data import CONTRADICTED, PlotData, log_of, plot_data_of
from safegym.transitions import Transitions

_MAX_STATE_ROWS = 50


def survey_page(survey: Survey, command: Sequence[str] | None) -> Page:
    """Build the page of a survey. ``command`` has the words of the command that gave it, if one did."""
    data = plot_data_of(survey)
    n_states = len(survey.states)
    policy_phrase = "the policy that made the log" if survey.closed_loop else "the policy"
    starts_phrase = state_text(survey.states[0]) if n_states == 1 else f"the {n_states:,} {survey.over}"
    answers = np.array([survey.value, survey.low, survey.high, survey.unknown])

    if survey.chosen:
        listed = np.arange(min(n_states, _MAX_STATE_ROWS))
        caption = f"The first {len(listed)} given states" if len(listed) < n_states else "The given states"
    else:
        listed = survey.riskiest()
        noun = survey.over.split()[1]  # From "logged starts" or "logged states".
        caption = f"The riskiest {noun}"
    beside_map = _answer_table(data, survey.states[listed], answers[:, listed], caption)
    beside_map += sections.unanswered_note(survey.unknown, survey.over, ranked=not survey.chosen)

    policy_name = survey.policy_name or policy_phrase
    log_name = _file_name(survey.log_name) or f"{len(survey.log):,} transitions"
    return _estimate_page(
        data,
        answers,
        subject=f"{_file_name(policy_name)}, from {log_name}",
        policy_phrase=policy_phrase,
        starts_phrase=starts_phrase,
        claim=[("Policy", policy_name), ("Starts", starts_phrase), ("Log", _log_text(survey.log, survey.log_name))],
        beside_map=beside_map,
        command=command,
    )


def safety_page(
    safety: Safety, states: ArrayLike | None, command: Sequence[str] | None, policy_name: str, log_name: str
) -> Page:
    """Build the page of a bare safety function. The arguments are those of ``write_report``."""
    data = plot_data_of(safety, states)
    n_states = len(data.visited)
    if n_states == 1:
        starts_phrase = state_text(data.starts[0])
    elif states is None:
        starts_phrase = "a sample of the logged states where the question is open"
    elif len(data.starts) < n_states:
        starts_phrase = f"{len(data.starts):,} of the {n_states:,} given states"
    else:
        starts_phrase = f"the {n_states:,} given states"
    answers = np.array(safety.answer(data.starts))
    *_, unknown = answers
    claim = [("Policy", policy_name), ("Starts", starts_phrase), ("Log", _log_text(log_of(safety), log_name))]
    return _estimate_page(
        data,
        answers,
        subject=f"{_file_name(policy_name) or 'a policy'}, from {_file_name(log_name) or 'an embedding'}",
        policy_phrase="the policy",
        starts_phrase=starts_phrase,
        claim=[(label, text) for label, text in claim if text],
        beside_map=sections.unanswered_note(unknown, "states", ranked=False),
        command=command,
    )


def _file_name(name: str) -> str:
    """A name without its folders, if it is a path."""
    return PurePath(name).name


def _log_text(log: Transitions | None, name: str) -> str:
    """The log's name, if it has one, then its contents and its notes."""
    if log is None:
        return name
    contents, *notes = repr(log).splitlines()
    contents = contents.removeprefix("Transitions(").removesuffix(")")
    summary = f"{name}: {contents}." if name else f"{contents}."
    return " ".join([summary, *map(str.strip, notes)])


def _estimate_page(
    data: PlotData,
    answers: np.ndarray,
    *,
    subject: str,
    policy_phrase: str,
    starts_phrase: str,
    claim: list[LabelledText],
    beside_map: list[Element],
    command: Sequence[str] | None,
) -> Page:
    """``answers`` is ``(4, n)``: for each start, the estimate, its interval's two ends, and the unknown probability."""
    estimate, low, high, unknown = answers.mean(axis=1)
    key_numbers = [("Interval", f"{low:.3f} to {high:.3f}"), ("Unknown", f"{unknown:.1%}")]
    beside_map = beside_map + sections.map_notes(data)
    parts = [Section(sections.RISK_TITLE, [sections.map_selector(data)], beside_map, [terms.RISK, terms.EMBEDDING])]
    warnings = []
    if unknown > MOST_UNKNOWN:
        headline = f"The log cannot answer: {unknown:.0%} of the probability leaves what it covers."
        warnings.append("Collect a log that covers the states and actions that this policy meets.")
    else:
        preposition = "On average over" if answers.shape[1] > 1 else "From"
        headline = f"{preposition} {starts_phrase}, {policy_phrase} succeeds with an estimated probability of "
        headline += f"{estimate:.3f}."
        key_numbers.insert(0, ("Estimate", f"{estimate:.3f}"))
        if data.warning == CONTRADICTED:
            warnings.append("The log's own episodes contradict this estimate. The state may lack a column.")
        warnings.append("This is an estimate, with no guarantee. For a bound, run certify on fresh episodes.")
        parts.append(sections.horizon_section(data))
    parts += sections.failure_sections(data, " in the log")
    parts.append(Section(sections.REPEAT_TITLE, sections.command_paragraphs(command)))
    return Page(
        kind="estimate",
        subject=subject,
        headline=headline,
        key_numbers=key_numbers,
        opening=[Paragraph(warning, "warning") for warning in warnings],
        claim=[("Success", str(data.spec)), *claim],
        terms=[terms.ESTIMATE, terms.INTERVAL, terms.UNKNOWN, terms.BOUND, terms.START, terms.LOG],
        sections=parts,
        versions=versions(),
    )


def _answer_table(data: PlotData, states: np.ndarray, answers: np.ndarray, caption: str) -> list[Element]:
    """A table of ``(n, d)`` states and their ``(4, n)`` answers, or nothing if n is 0."""
    rows = []
    for state, (estimate, low, high, unknown) in zip(states, answers.T, strict=True):
        estimate_text = "no answer" if unknown > MOST_UNKNOWN else f"{estimate:.3f}"
        rows.append([state_text(state), estimate_text, f"{low:.3f} to {high:.3f}", f"{unknown:.1%}"])
    headings = [
        sections.state_heading(data),
        sections.ESTIMATE_HEADING,
        sections.INTERVAL_HEADING,
        "Probability of leaving the data",
    ]
    return [PageTable(headings, rows, caption)] if rows else []
