"""The pages of the answers about a finite MDP."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from safegym.certification.rounding import at_least, at_most, percent
from safegym.certification.running.record import versions
from safegym.frames import thinned
from safegym.mdp import MDP
from safegym.report.pages.page import Block, Page, Plot, Section, Table, Text
from safegym.report.pages.sections import MOST_ROWS, command_blocks
from safegym.report.plots import states
from safegym.report.plots.style import BLUE, GREY, RED, legend, whole_ticks
from safegym.tabular import Constrained, Frontier, Result, Satisfaction, display

MOST_STATES = 200
_VERDICTS = {"Success": BLUE, "Failure": RED, "Undecided": GREY}


def result_page(result: Result, command: Sequence[str] | None) -> Page:
    mdp, initial, horizon = result.mdp, result.initial, getattr(result, "horizon", None)
    exact, within = isinstance(mdp, MDP), "" if horizon is None else f" within {horizon:,} steps"
    if initial is None:
        worst = int(np.where(mdp.unsafe | mdp.ends, -1, result.odds.unsafe).argmax())
        odds, start = [values[worst] for values in result.odds[:3]], f"its riskiest state, {mdp.states.name(worst)}"
        starts = "none was given"
    else:
        odds, start = list(result.from_start or ()), "the start"
        starts = f"state {mdp.states.listing(np.flatnonzero(initial))}"
    numbers, (least, most) = _numbers(odds, exact), ("", "") if exact else ("at least ", "at most ")
    sentence = "From" if isinstance(mdp, MDP) else f"With {percent(mdp.confidence)} confidence, from"
    sentence += f" {start}, the policy reaches a goal{within} with probability {least}{numbers[0]},"
    sentence += f" and turns unsafe first with probability {most}{numbers[1]}."
    headings = _headings(exact, horizon)
    claim = [
        ("Policy", result.title),
        ("Model", repr(mdp).partition("(")[2][:-1]),
        ("Start", starts),
        ("Risk", f"the probability of an unsafe event before a goal{within}"),
        ("Accuracy", display.claim(mdp, result.largest_error)),
    ]
    if isinstance(result, Constrained):
        claim.append(("Cost", f"{result.cost:.6g}, {'expected' if exact else 'estimated and not bounded'}"))
    caption = "Arrows show the policy; the longer, the likelier." * states.has_arrows(result)
    plot = Plot("The risk from each state", partial(states.plot_risk, result), caption, _height(result))
    parts = [
        Section("Where the risk lies", [plot], [_state_table(result, headings)]),
        *_course_sections(result),
        Section("After the first unsafe event", _recovery(result)),
        Section("Repeat this run", command_blocks(command)),
    ]
    figures, notes = list(zip(headings, numbers, strict=True)), [Text(note, "warning") for note in mdp.notes]
    return Page("exact" if exact else "bounds", result.title, sentence, figures, claim, notes, parts, versions())


def _numbers(odds: Sequence[float], exact: bool) -> list[str]:
    """A bound is rounded outwards, and an exact value never to 0 or 1 unless it is that but for rounding."""
    if exact:
        return [at_least(p) if 0.9999 < p < 1 - 1e-12 else f"{p:.4g}" for p in map(float, odds)]
    goal, unsafe, never = np.clip(odds, 0, 1).tolist()
    return [at_least(goal), at_most(unsafe), at_most(never)]


def _headings(exact: bool, horizon: int | None) -> list[str]:
    names = ["Goal", "Unsafe", "Never ending" if horizon is None else "Neither"]
    return names if exact else [f"{name} {sign}" for name, sign in zip(names, "≥≤≤", strict=True)]


def _height(result: Result) -> float:
    if (grid := result.mdp.grid) is not None:
        return float(np.clip(1.7 + 4 * grid.shape[0] / grid.shape[1], 2.6, 5.6))
    return 1.3 + 0.22 * result.mdp.n_states if result.mdp.n_states <= states.MOST_BARS else 3.4


def _name(result: Result, state: int) -> str:
    name, grid = result.mdp.states.name(state), result.mdp.grid
    return name if grid is None else f"{name} {divmod(state, grid.shape[1])}"


def _state_table(result: Result, headings: list[str]) -> Table:
    mdp, table = result.mdp, result.first_table
    walls = False if mdp.grid is None else mdp.grid.holds("#C")
    undone = np.flatnonzero(~(mdp.ends | mdp.unsafe | walls))
    shown = undone[np.argsort(-result.odds.unsafe[undone], kind="stable")][:MOST_STATES].tolist()
    rows = [
        [
            _name(result, s),
            display.choice_text(result.mdp, table[s]),
            *_numbers([v[s] for v in result.odds[:3]], isinstance(mdp, MDP)),
        ]
        for s in shown
    ]
    caption = f"The {len(shown)} riskiest of {len(undone):,} states" if len(shown) < len(undone) else "Riskiest first"
    state = "State" + " (row, column)" * (mdp.grid is not None)
    return Table([state, "Policy's action", *(f"Probability: {name.lower()}" for name in headings)], rows, caption)


def _course_sections(result: Result) -> list[Section]:
    if not isinstance(result.mdp, MDP) or result.initial is None:
        return []
    course = states.course(result)
    order = [int(state) for state in np.argsort(-course.where, kind="stable")[:MOST_ROWS] if course.where[state] > 0]
    rows = [
        [f"{'in' if result.mdp.unsafe[s] else 'leaving'} state {_name(result, s)}", f"{course.where[s]:.4g}"]
        for s in order
    ]
    steps = f"in the first {len(course.goal) - 1:,} steps"
    table = Table(
        ["Unsafe event", "Probability that it is the first"], rows, f"The likeliest first unsafe events {steps}"
    )
    plot = Plot("Safety against the step", partial(states.plot_course, course))
    return [Section("What fails, and when", [plot], [table if rows else Text(f"Nothing unsafe can happen {steps}.")])]


def _recovery(result: Result) -> list[Block]:
    if not isinstance(result, Constrained) or not result.recovers or not result.measures.after.any():
        return []
    changed = np.flatnonzero((result.recovery != result.policy).any(axis=1) & ~result.mdp.ends)
    rows = [
        [_name(result, s), display.choice_text(result.mdp, result.recovery[s])] for s in changed[:MOST_STATES].tolist()
    ]
    caption = f"The policy then changes in {len(changed):,} states" + "; these are the first" * (
        len(changed) > len(rows)
    )
    return [Table(["State", "Action from then on"], rows, caption)]


def satisfaction_page(result: Satisfaction, command: Sequence[str] | None) -> Page:
    """The page of a policy's exact probability of meeting a spec."""
    mdp = result.mdp
    by_start = result.by_start
    ranked = np.lexsort([result.probability, mdp.ends])
    if result.initial is None:
        numbers = _numbers(by_start[ranked[0]].tolist(), exact=True)
        origin = f"its worst state, {mdp.states.name(ranked[0])}"
        starts = "none was given"
    else:
        numbers = _numbers(result.from_start or (), exact=True)
        origin = "the start"
        starts = f"state {mdp.states.listing(np.flatnonzero(result.initial))}"
    sentence = f"From {origin}, the policy meets the spec with probability {numbers[0]}."
    claim = [
        ("Policy", result.title),
        ("Spec", str(result.spec)),
        ("Model", repr(mdp).partition("(")[2][:-1]),
        ("Start", starts),
        ("Product", f"{result.nodes:,} pairs of a state and a memory"),
        ("Accuracy", display.claim(mdp, result.error)),
    ]
    rows = [
        [mdp.states.name(s), display.choice_text(mdp, result.first_table[s]), *_numbers(by_start[s], exact=True)]
        for s in ranked[~mdp.ends[ranked]][:MOST_STATES].tolist()
    ]
    caption = "Least likely to succeed first" + f"; the first {MOST_STATES}" * (len(rows) == MOST_STATES)
    table = Table(["Start", "First action", *(f"Probability: {name.lower()}" for name in _VERDICTS)], rows, caption)
    plots = [] if result.course is None else [Plot("Verdicts by step", partial(_plot_verdicts, result.course))]
    parts = [
        Section("When episodes are decided", plots),
        Section("From each start", [table]),
        Section("Repeat this run", command_blocks(command)),
    ]
    figures = list(zip(_VERDICTS, numbers, strict=True))
    notes = [Text(note, "warning") for note in result.notes]
    return Page("exact", result.title, sentence, figures, claim, notes, parts, versions())


def _plot_verdicts(course: np.ndarray, ax: Axes) -> None:
    """``course`` is ``(steps, 3)``: the probability of each verdict at each step."""
    points = thinned(np.column_stack([np.arange(len(course)), course.cumsum(axis=0)]), states.MOST_STEPS)
    for reached, (name, colour) in zip(points.T[1:], _VERDICTS.items(), strict=True):
        ax.plot(points[:, 0], reached, color=colour, marker="." if len(points) <= 30 else "", label=name.lower())
    ax.set(xlabel="step", ylabel="probability by this step", ylim=(-0.04, 1.04))
    whole_ticks(ax.xaxis)
    legend(ax)


def frontier_page(frontier: Frontier, command: Sequence[str] | None) -> Page:
    corners = np.column_stack([frontier.risk, frontier.cost])
    rows = [[f"{value:.6g}" for value in corner] for corner in thinned(corners, MOST_STATES)]
    (safest, dearest), (riskiest, cheapest) = ([f"{value:.4g}" for value in corner] for corner in corners[[0, -1]])
    sentence = f"The safest policy costs {dearest} at a risk of {safest}, and the cheapest {cheapest} at {riskiest}."
    claim = [
        ("Risk", "the probability of an unsafe event before a goal"),
        ("Corners", f"{'all' if frontier.complete else 'some'} of them, {len(corners):,} in number"),
        ("Between", "mixing two corners' policies gives each point of the line between them"),
    ]
    title = "The least cost for each risk"
    table = Table(
        ["Probability of an unsafe event", "Least expected cost"],
        rows,
        f"{len(rows)} of the corners" * (len(rows) < len(corners)),
    )
    parts = [Section(title, [Plot(title, frontier.plot)], [table]), Section("Repeat this run", command_blocks(command))]
    figures = [("Least risk", safest), ("Least cost", cheapest)]
    return Page("exact", title, sentence, figures, claim, [], parts, versions())
