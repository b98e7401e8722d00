"""The page of an estimate from a log. Nothing on it is certified."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from safegym.certification.running.record import versions
from safegym.embedding import Safety
from safegym.embedding.safety import MOST_UNKNOWN
from safegym.embedding.survey import Survey
from safegym.frames import state_text
from safegym.report.pages import sections
from safegym.report.pages.page import Block, Page, Section, Table, Text
from safegym.report.plots.scene import CONTRADICTED, Scene, log_of, scene_of
from safegym.transitions import Transitions

MOST_STATES = 50
_CAVEAT = "This is an estimate, with no guarantee. For a bound, run certify on fresh episodes."


def survey_page(survey: Survey, command: Sequence[str] | None) -> Page:
    scene, count = scene_of(survey), len(survey.states)
    who = "the policy that made the log" if survey.closed_loop else "the policy"
    over = f"the {count:,} {survey.over}"
    over = state_text(survey.states[0]) if count == 1 else over
    answers = np.array([survey.value, survey.low, survey.high, survey.unknown])
    rows = np.arange(min(count, MOST_STATES)) if survey.chosen else survey.riskiest()
    caption = f"The first {len(rows)} given states" if len(rows) < count else "The given states"
    caption = caption if survey.chosen else f"The riskiest {survey.over.split()[1]}"
    table = _table(scene, survey.states[rows], answers[:, rows], caption)
    table += sections.unanswered_note(survey.unknown, survey.over, ranked=not survey.chosen)
    policy = survey.policy_name or who
    claim = [("Policy", policy), ("Starts", over), ("Log", _log_text(survey.log, survey.log_name))]
    source = _short(survey.log_name) or f"{len(survey.log):,} transitions"
    return _page(scene, f"{_short(policy)}, from {source}", who, over, answers, claim, table, command)


def safety_page(safety: Safety, states: Any, command: Sequence[str] | None, policy_name: str, log_name: str) -> Page:
    scene = scene_of(safety, states)
    starts, total = scene.starts, len(scene.visited)
    over = "a sample of the logged states where the question is open"
    if states is not None:
        over = f"{len(starts):,} of " * (len(starts) < total) + f"the {total:,} given states"
    over = state_text(starts[0]) if total == 1 else over
    answers = np.array(safety.answer(starts))
    rows = [("Policy", policy_name), ("Starts", over), ("Log", _log_text(log_of(safety), log_name))]
    claim = [(label, text) for label, text in rows if text]
    subject = f"{_short(policy_name) or 'a policy'}, from {_short(log_name) or 'an embedding'}"
    note = sections.unanswered_note(answers[3], "states", ranked=False)
    return _page(scene, subject, "the policy", over, answers, claim, note, command)


def _short(name: str) -> str:
    return PurePath(name).name


def _log_text(log: Transitions | None, name: str) -> str:
    """Its name, if it has one, and what it holds."""
    if log is None:
        return name
    contents, *notes = repr(log).splitlines()
    contents = contents.removeprefix("Transitions(").removesuffix(")")
    return " ".join([f"{name}: {contents}." if name else f"{contents}.", *map(str.strip, notes)])


def _page(
    scene: Scene,
    subject: str,
    who: str,
    over: str,
    answers: np.ndarray,
    claim: list[tuple[str, str]],
    table: list[Block],
    command: Sequence[str] | None,
) -> Page:
    """``answers`` is ``(4, n)``: values, the ends of their intervals, and the unknown shares."""
    value, low, high, unknown = answers.mean(axis=1)
    figures = [("Estimate", f"{value:.3f}"), ("Interval", f"{low:.3f} to {high:.3f}"), ("Unknown", f"{unknown:.1%}")]
    sentence = f"{'On average over' if answers.shape[1] > 1 else 'From'} {over}, "
    sentence += f"{who} succeeds with an estimated probability of {value:.3f}."
    opening: list[Block] = [Text(_CAVEAT, "warning")]
    curve = [sections.horizon_section(scene)]
    if scene.warning == CONTRADICTED:
        opening.insert(
            0, Text("The log's own episodes contradict this estimate. The state may lack a column.", "warning")
        )
    if unknown > MOST_UNKNOWN:
        sentence, figures = (
            f"The log cannot answer: {unknown:.0%} of the probability leaves what it covers.",
            figures[1:],
        )
        opening = [Text("Collect a log that covers the states and actions that this policy meets.", "warning")]
        curve = []
    claim = [
        ("Success", str(scene.spec)),
        *claim,
        (
            "Unknown",
            "The probability that leaves the states and actions that the log covers. It counts as failure "
            "in the estimate and the interval's low end, and as success in its high end.",
        ),
    ]
    parts = [
        Section("Where the risk lies", [sections.map_choice(scene)], table + sections.map_key(scene)),
        *curve,
        *sections.failure_sections(scene, " in the log"),
        Section("Repeat this run", sections.command_blocks(command)),
    ]
    return Page("estimate", subject, sentence, figures, claim, opening, parts, versions())


def _table(scene: Scene, states: np.ndarray, answers: np.ndarray, caption: str) -> list[Block]:
    rows = [
        [
            state_text(state),
            "no answer" if unknown > MOST_UNKNOWN else f"{value:.3f}",
            f"{low:.3f} to {high:.3f}",
            f"{unknown:.1%}",
        ]
        for state, (value, low, high, unknown) in zip(states, answers.T, strict=True)
    ]
    head = [sections.state_heading(scene), sections.ESTIMATE, sections.INTERVAL, "Probability of leaving the data"]
    return [Table(head, rows, caption)] if rows else []
