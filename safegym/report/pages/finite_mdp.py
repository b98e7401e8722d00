"""The pages of the answers about a finite MDP. Each takes the result, and the words of the command that gave it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from safegym.certification.rounding import at_least, at_most, percent
from safegym.certification.running.record import versions
from safegym.frames import thinned
from safegym.mdp import MDP
from safegym.report.pages import terms
from safegym.report.pages.page import Page, PageTable, Paragraph, Plot, Section
from safegym.report.pages.sections import MAX_CAUSE_ROWS, REPEAT_TITLE, RISK_TITLE, command_paragraphs
from safegym.report.plots import finite_mdp as plots
from safegym.tabular import Constrained, Frontier, Result, Satisfaction, display

_MAX_ROWS = 200
_ROUNDING_ERROR = 1e-12
"""An exact probability that is this near 1 is shown as 1."""


def result_page(result: Result, command: Sequence[str] | None) -> Page:
    """Build the page of a policy's probabilities of a goal and of an unsafe event: exact, or learned bounds."""
    mdp = result.mdp
    is_exact = isinstance(mdp, MDP)
    horizon = getattr(result, "horizon", None)
    within = "" if horizon is None else f" within {horizon:,} steps"
    if result.initial is None:
        riskiest = int(np.where(mdp.unsafe | mdp.ends, -1, result.odds.unsafe).argmax())
        numbers = _state_probability_texts(result, riskiest)
        origin = f"its riskiest state, {mdp.states.name(riskiest)}"
    else:
        numbers = _probability_texts(list(result.from_start or ()), is_exact=is_exact)
        origin = "the start"
    goal, unsafe, _ = numbers
    if isinstance(mdp, MDP):
        lead = "From"
        used_terms = [terms.EXACT]
    else:
        lead = f"With {percent(mdp.confidence)} confidence, from"
        goal = f"at least {goal}"
        unsafe = f"at most {unsafe}"
        used_terms = [terms.BOUND, terms.CONFIDENCE]
    if horizon is None:
        used_terms.append(terms.NEVER_ENDING)
    headline = f"{lead} {origin}, the policy reaches a goal{within} with probability {goal}, "
    headline += f"and turns unsafe first with probability {unsafe}."

    claim = [
        ("Policy", result.title),
        ("Model", _model_text(result)),
        ("Start", _start_text(result)),
        ("Risk", f"the probability of an unsafe event before a goal{within}"),
        ("Accuracy", display.claim(mdp, result.largest_error)),
    ]
    if isinstance(result, Constrained):
        claim.append(("Cost", f"{result.cost:.6g}, {'expected' if is_exact else 'estimated and not bounded'}"))
    labels = _probability_labels(is_exact, horizon)
    caption = "Arrows show the policy; the longer, the likelier." if plots.has_arrows(result) else ""
    plot = Plot("The risk from each state", partial(plots.plot_risk, result), caption, _risk_plot_height(result))
    return Page(
        kind="exact" if is_exact else "bounds",
        subject=result.title,
        headline=headline,
        key_numbers=list(zip(labels, numbers, strict=True)),
        opening=[Paragraph(note, "warning") for note in result.notes],
        claim=claim,
        terms=used_terms,
        sections=[
            Section(RISK_TITLE, [plot], [_state_table(result, labels)]),
            _failure_section(result),
            _recovery_section(result),
            Section(REPEAT_TITLE, command_paragraphs(command)),
        ],
        versions=versions(),
    )


def _model_text(result: Result | Satisfaction) -> str:
    """What the model's ``repr`` has between its parentheses."""
    _, _, contents = repr(result.mdp).partition("(")
    return contents[:-1]


def _start_text(result: Result | Satisfaction) -> str:
    if result.initial is None:
        return "none was given"
    return f"state {result.mdp.states.listing(np.flatnonzero(result.initial))}"


def _probability_texts(probabilities: Sequence[float], *, is_exact: bool) -> list[str]:
    """Format three probabilities: exact values, or the bounds on a goal, an unsafe event and neither.

    A bound is rounded outwards. An exact value under 1 is never rounded up to it, as four digits would from 0.9999.
    """
    if is_exact:
        return [at_least(p) if 0.9999 < p < 1 - _ROUNDING_ERROR else f"{p:.4g}" for p in map(float, probabilities)]
    goal, unsafe, neither = np.clip(probabilities, 0, 1).tolist()
    return [at_least(goal), at_most(unsafe), at_most(neither)]


def _state_probability_texts(result: Result, state: int) -> list[str]:
    goal, unsafe, neither = result.odds[:3]
    return _probability_texts([goal[state], unsafe[state], neither[state]], is_exact=isinstance(result.mdp, MDP))


def _probability_labels(is_exact: bool, horizon: int | None) -> list[str]:
    neither = "Never ending" if horizon is None else "Neither"
    return ["Goal", "Unsafe", neither] if is_exact else ["Goal ≥", "Unsafe ≤", f"{neither} ≤"]


def _risk_plot_height(result: Result) -> float:
    """In inches: a fixed part for the labels and the legend, and a part that grows with the rows to draw."""
    mdp = result.mdp
    if mdp.grid is not None:
        rows, columns = mdp.grid.shape
        return float(np.clip(1.7 + 4 * rows / columns, 2.6, 5.6))
    if mdp.n_states <= plots.MAX_BARS:
        return 1.3 + 0.22 * mdp.n_states
    return Plot.height


def _state_name(result: Result, state: int) -> str:
    """Its name, and on a grid its row and column."""
    name = result.mdp.states.name(state)
    grid = result.mdp.grid
    return name if grid is None else f"{name} {divmod(state, grid.shape[1])}"


def _state_table(result: Result, labels: list[str]) -> PageTable:
    """The states in which the policy acts, the riskiest first."""
    mdp = result.mdp
    is_left_out = mdp.ends | mdp.unsafe
    if mdp.grid is not None:
        is_left_out = is_left_out | mdp.grid.holds(plots.WALL + plots.CLIFF)
    states = np.flatnonzero(~is_left_out)
    listed = states[np.argsort(-result.odds.unsafe[states], kind="stable")][:_MAX_ROWS].tolist()
    policy = result.first_table
    rows = [
        [_state_name(result, state), display.choice_text(mdp, policy[state]), *_state_probability_texts(result, state)]
        for state in listed
    ]
    caption = f"The {len(listed)} riskiest of {len(states):,} states" if len(listed) < len(states) else "Riskiest first"
    state_heading = "State" if mdp.grid is None else "State (row, column)"
    headings = [state_heading, "Policy's action", *(f"Probability: {label.lower()}" for label in labels)]
    return PageTable(headings, rows, caption)


def _failure_section(result: Result) -> Section:
    """When and where the first unsafe event happens. It takes a known model and a start."""
    title = "What fails, and when"
    if not isinstance(result.mdp, MDP) or result.initial is None:
        return Section(title)
    hitting = plots.hitting_probabilities(result)
    rows = []
    for state in np.argsort(-hitting.unsafe_by_state, kind="stable")[:MAX_CAUSE_ROWS].tolist():
        probability = hitting.unsafe_by_state[state]
        if probability > 0:
            preposition = "in" if result.mdp.unsafe[state] else "leaving"
            rows.append([f"{preposition} state {_state_name(result, state)}", f"{probability:.4g}"])
    period = f"in the first {len(hitting.goal) - 1:,} steps"
    plot = Plot("Safety against the step", partial(plots.plot_course, hitting))
    if not rows:
        return Section(title, [plot], [Paragraph(f"Nothing unsafe can happen {period}.")])
    headings = ["Unsafe event", "Probability that it is the first"]
    return Section(title, [plot], [PageTable(headings, rows, f"The likeliest first unsafe events {period}")])


def _recovery_section(result: Result) -> Section:
    """Where an episode goes on after an unsafe event, a constrained policy may then switch to cheaper actions."""
    title = "After the first unsafe event"
    if not isinstance(result, Constrained) or not result.recovers or not result.measures.after.any():
        return Section(title)
    changed = np.flatnonzero((result.recovery != result.policy).any(axis=1) & ~result.mdp.ends)
    rows = [
        [_state_name(result, state), display.choice_text(result.mdp, result.recovery[state])]
        for state in changed[:_MAX_ROWS].tolist()
    ]
    caption = f"The policy then changes in {len(changed):,} states"
    if len(changed) > len(rows):
        caption += "; these are the first"
    return Section(title, [PageTable(["State", "Action from then on"], rows, caption)])


def satisfaction_page(result: Satisfaction, command: Sequence[str] | None) -> Page:
    """Build the page of a policy's exact probability of meeting a spec."""
    mdp = result.mdp
    by_start = result.by_start
    worst_first = np.lexsort([result.probability, mdp.ends])  # The states that end an episode come last.
    if result.initial is None:
        numbers = _probability_texts(by_start[worst_first[0]].tolist(), is_exact=True)
        origin = f"its worst state, {mdp.states.name(worst_first[0])}"
    else:
        numbers = _probability_texts(result.from_start or (), is_exact=True)
        origin = "the start"

    rows = []
    for state in worst_first[~mdp.ends[worst_first]][:_MAX_ROWS].tolist():
        action = display.choice_text(mdp, result.first_table[state])
        rows.append([mdp.states.name(state), action, *_probability_texts(by_start[state], is_exact=True)])
    caption = "Least likely to succeed first"
    if len(rows) == _MAX_ROWS:
        caption += f"; the first {_MAX_ROWS}"
    outcomes = list(plots.OUTCOME_COLOURS)
    table = PageTable(["Start", "First action", *(f"Probability: {name.lower()}" for name in outcomes)], rows, caption)
    by_step = []
    if result.course is not None:
        by_step.append(Plot("Verdicts by step", partial(plots.draw_outcomes_by_step, result.course)))
    return Page(
        kind="exact",
        subject=result.title,
        headline=f"From {origin}, the policy meets the spec with probability {numbers[0]}.",
        key_numbers=list(zip(outcomes, numbers, strict=True)),
        opening=[Paragraph(note, "warning") for note in result.notes],
        claim=[
            ("Policy", result.title),
            ("Spec", str(result.spec)),
            ("Model", _model_text(result)),
            ("Start", _start_text(result)),
            ("Product", f"{result.nodes:,} pairs of a state and a memory"),
            ("Accuracy", display.claim(mdp, result.error)),
        ],
        terms=[terms.EXACT, terms.SPEC, terms.UNDECIDED, terms.PRODUCT],
        sections=[
            Section("When episodes are decided", by_step),
            Section("From each start", [table]),
            Section(REPEAT_TITLE, command_paragraphs(command)),
        ],
        versions=versions(),
    )


def frontier_page(frontier: Frontier, command: Sequence[str] | None) -> Page:
    """Build the page of the Pareto frontier of the cost against the risk."""
    title = "The least cost for each risk"
    corners = np.column_stack([frontier.risk, frontier.cost])  # By rising risk, and so by falling cost.
    least_risk, highest_cost = (f"{value:.4g}" for value in corners[0])
    highest_risk, least_cost = (f"{value:.4g}" for value in corners[-1])
    rows = [[f"{risk:.6g}", f"{cost:.6g}"] for risk, cost in thinned(corners, _MAX_ROWS)]
    caption = f"{len(rows)} of the corners" if len(rows) < len(corners) else ""
    table = PageTable(["Probability of an unsafe event", "Least expected cost"], rows, caption)
    return Page(
        kind="exact",
        subject=title,
        headline=(
            f"The safest policy costs {highest_cost} at a risk of {least_risk}, "
            f"and the cheapest {least_cost} at {highest_risk}."
        ),
        key_numbers=[("Least risk", least_risk), ("Least cost", least_cost)],
        claim=[
            ("Risk", "the probability of an unsafe event before a goal"),
            ("Corners", f"{'all' if frontier.complete else 'some'} of them, {len(corners):,} in number"),
            ("Between", "mixing two corners' policies gives each point of the line between them"),
        ],
        terms=[terms.EXACT, terms.CORNER],
        sections=[
            Section(title, [Plot(title, frontier.plot)], [table]),
            Section(REPEAT_TITLE, command_paragraphs(command)),
        ],
        versions=versions(),
    )
