"""Plots of a policy in a finite MDP."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.patches import Patch

from safegym.errors import ArgumentError
from safegym.frames import thinned
from safegym.mdp import MDP, Grid
from safegym.report.plots.maps import SUCCESS_COLOURS, SUCCESS_LEVELS
from safegym.report.plots.style import (
    BLUE,
    GREEN,
    GREY,
    MAX_MARKED_STEPS,
    PROBABILITY_LIMITS,
    PURPLE,
    RED,
    add_legend,
    integer_ticks,
    plain_label,
    prepare_axes,
)
from safegym.tabular import Result

MAX_BARS = 24
"""Up to this many states, each has a bar with its name."""
OUTCOME_COLOURS = {"Success": BLUE, "Failure": RED, "Undecided": GREY}
WALL = "#"
CLIFF = "C"
"""The letters of the two kinds of cell that an agent never stands in."""

_MAX_ARROW_CELLS = 40
"""On a grid with more cells a side, arrows would be too small to read."""
_MAX_PIXELS = 600
"""More states or cells than this along an axis are grouped."""
_MAX_ASPECT = 8
"""A grid that is longer than this, for its width, is stretched."""
_MIN_ARROW_PROBABILITY = 0.01
_ARROW_LENGTH = 0.45
"""Of a certain action, in cells. It then ends just within its own."""
_STATE_LABEL_WIDTH = 16
_MAX_STEPS = 5000
_MAX_MULTIPLICATIONS = 10**8
"""The forward pass stops at either limit, which keeps it to about a second."""
_SETTLED_SHARE = 0.999
"""With no horizon, it stops once both probabilities have reached this share of their final values."""
_INK = "#1b1f24"
_UNSAFE_CELL = "#8c2a22"
_DIRECTIONS = {"left": (-1, 0), "down": (0, 1), "right": (1, 0), "up": (0, -1)}
"""The change in the column and the row. Rows count downwards."""


def plot_risk(result: Result, ax: Axes | None = None) -> Axes:
    """Draw the risk from each state: the probability of an unsafe event before a goal.

    A gridworld is drawn as a map, with the policy's arrows. For a learned model, the risk is an upper bound.

    Args:
        result: A policy from ``safegym.tabular``, such as ``evaluate`` or ``safest_policy`` returns.
        ax: The axis to draw on; by default, that of a new pyplot figure.

    Returns:
        The axis that was drawn on.

    Raises:
        ArgumentError: If ``result`` is not a ``tabular.Result``.
    """
    _require_result(result)
    ax = prepare_axes(ax)
    mdp = result.mdp
    label = "risk" if isinstance(mdp, MDP) else "risk, at most"
    if mdp.grid is not None:
        _draw_grid(ax, result, mdp.grid, label)
    elif mdp.n_states <= MAX_BARS:
        _draw_named_bars(ax, result)
    else:
        _draw_grouped_states(ax, result, label)
    return ax


def _draw_named_bars(ax: Axes, result: Result) -> None:
    """A bar for each state: its risk from the left, and its probability of a goal from the right."""
    mdp = result.mdp
    is_exact = isinstance(mdp, MDP)
    goal = result.odds.goal
    rows = np.arange(mdp.n_states)
    ax.barh(rows, result.odds.unsafe, color=RED, label="unsafe first" if is_exact else "unsafe first, at most")
    ax.barh(rows, goal, left=1 - goal, color=BLUE, label="goal first" if is_exact else "goal first, at least")
    ax.set_yticks(rows, [plain_label(mdp.states.name(state), _STATE_LABEL_WIDTH) for state in range(mdp.n_states)])
    ax.set(xlim=(0, 1), ylim=(mdp.n_states - 0.4, -0.6), xlabel="probability", ylabel="from state")
    add_legend(ax)


def _draw_grouped_states(ax: Axes, result: Result, label: str) -> None:
    """The risk against the state's number. Where states share a pixel, the worst of them shows."""
    n_states = result.mdp.n_states
    edges = np.unique(np.linspace(0, n_states, _MAX_PIXELS + 1).astype(int))
    worst_risk = np.maximum.reduceat(result.odds.unsafe, edges[:-1])
    ax.stairs(worst_risk, edges - 0.5, fill=True, color=RED)
    if n_states > _MAX_PIXELS:
        label += ": the worst of each few states"
    ax.set(xlabel="from state number", ylabel=label, ylim=(0, 1.02))
    integer_ticks(ax.xaxis)


def _draw_grid(ax: Axes, result: Result, grid: Grid, label: str) -> None:
    mdp = result.mdp
    height, width = grid.shape
    stride = max(grid.shape) // _MAX_PIXELS + 1
    placement: dict[str, Any] = {
        "extent": (-0.5, width - 0.5, height - 0.5, -0.5),
        "interpolation": "nearest",
        "aspect": "equal" if 1 / _MAX_ASPECT <= height / width <= _MAX_ASPECT else "auto",
    }

    def as_image(values: np.ndarray) -> np.ndarray:
        return values.reshape(grid.shape)[::stride, ::stride]

    # The safety map's colours, for a probability of failure in place of one of success.
    risk_levels = np.round(1 - np.array(SUCCESS_LEVELS[::-1]), 2)
    bands = BoundaryNorm(risk_levels, SUCCESS_COLOURS.N, clip=True)
    image = ax.imshow(as_image(result.odds.unsafe), cmap=SUCCESS_COLOURS.reversed(), norm=bands, **placement)
    ax.figure.colorbar(image, ax=ax, label=label, format="{x:g}", ticks=risk_levels, location="bottom", aspect=30)

    handles = []
    special_cells = [
        (grid.holds(WALL), GREY, "wall"),
        (mdp.unsafe | grid.holds(CLIFF), _UNSAFE_CELL, "unsafe"),
        (mdp.goal, PURPLE, "goal"),
    ]
    for mask, colour, name in special_cells:
        if mask.any():
            cells = as_image(mask)
            ax.imshow(np.ma.array(cells, mask=~cells), cmap=ListedColormap([colour]), **placement)
            handles.append(Patch(color=colour, label=name))
    if has_arrows(result):
        _draw_arrows(ax, result, grid)
    if result.initial is not None:
        starts = np.flatnonzero(result.initial)
        if len(starts) <= _MAX_PIXELS:
            ax.plot(starts % width, starts // width, "o", color="white", markeredgecolor=_INK, label="start")
    ax.set(xlabel="column", ylabel="row")
    integer_ticks(ax.xaxis)
    integer_ticks(ax.yaxis)
    add_legend(ax, handles, columns=4)


def _draw_arrows(ax: Axes, result: Result, grid: Grid) -> None:
    """An arrow for each action of the policy's first step. Its length goes as the root of its probability."""
    agent_acts = ~(result.mdp.ends | grid.holds(WALL + CLIFF))
    probabilities = result.first_table * agent_acts[:, None]
    states, actions = np.nonzero(probabilities > _MIN_ARROW_PROBABILITY)
    if not len(states):
        return
    directions = np.array([_DIRECTIONS[move] for move in grid.moves])[actions]
    dx, dy = (directions * _ARROW_LENGTH * np.sqrt(probabilities[states, actions, None])).T
    rows, columns = np.divmod(states, grid.shape[1])
    in_cell_units: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 1, "units": "x"}
    ax.quiver(columns, rows, dx, dy, color=_INK, width=0.04, headwidth=4, **in_cell_units)


def has_arrows(result: Result) -> bool:
    """Whether ``plot_risk`` draws the policy: on a small grid, whose actions are all moves."""
    grid = result.mdp.grid
    return grid is not None and max(grid.shape) <= _MAX_ARROW_CELLS and result.mdp.n_actions == len(grid.moves)


class HittingProbabilities(NamedTuple):
    """What has happened by each step, from the start distribution.

    Attributes:
        goal: ``(steps + 1,)`` the probability of having reached a goal, with no unsafe event before it.
        unsafe: ``(steps + 1,)`` the probability of an unsafe event, with no goal before it.
        unsafe_by_state: ``(S,)`` the probability that the first unsafe event was entering each state, or taking an
            unsafe transition from it. It sums to ``unsafe[-1]``.
    """

    goal: np.ndarray
    unsafe: np.ndarray
    unsafe_by_state: np.ndarray


def hitting_probabilities(result: Result) -> HittingProbabilities:
    """Push the start distribution through the policy's Markov chain, taking out what reaches a goal or turns unsafe.

    It runs to the horizon or, with none, until nearly all that ever ends has ended.

    Raises:
        ArgumentError: If ``result`` is not a ``tabular.Result`` of a known model with a start distribution.
    """
    _require_result(result)
    mdp = result.mdp
    initial = result.initial
    if not isinstance(mdp, MDP) or initial is None:
        raise ArgumentError("A course over the steps takes a known model with a start. Give it initial=.")
    horizon = getattr(result, "horizon", None)
    n_steps = min(_MAX_STEPS, _MAX_MULTIPLICATIONS // mdp.P.nnz + 1)
    if horizon is not None:
        n_steps = min(n_steps, horizon)
    settled_goal = _SETTLED_SHARE * (initial @ result.odds.goal)
    settled_unsafe = _SETTLED_SHARE * (initial @ result.odds.unsafe)

    is_running = ~mdp.unsafe & ~mdp.goal
    to_next_state = mdp.safe_transitions.T  # (S, S * A)
    occupancy = initial * is_running
    unsafe_by_state = initial * mdp.unsafe
    goal = [initial @ mdp.goal]
    unsafe = [unsafe_by_state.sum()]
    for step in range(n_steps):
        if horizon is None and step > 0 and goal[-1] >= settled_goal and unsafe[-1] >= settled_unsafe:
            break
        policy = result.policy[step] if result.policy.ndim == 3 else result.policy
        state_action = occupancy[:, None] * policy  # (S, A)
        arrived = to_next_state @ state_action.ravel()
        by_unsafe_transition = (state_action * mdp.transition_risk.reshape(state_action.shape)).sum(axis=1)
        unsafe_by_state = unsafe_by_state + arrived * mdp.unsafe + by_unsafe_transition
        goal.append(goal[-1] + arrived @ mdp.goal)
        unsafe.append(unsafe_by_state.sum())
        occupancy = arrived * is_running
    return HittingProbabilities(np.array(goal), np.array(unsafe), unsafe_by_state)


def plot_course(result: Result | HittingProbabilities, ax: Axes | None = None) -> Axes:
    """Draw the exact probabilities, by each step, of having reached a goal and of no unsafe event yet.

    Args:
        result: A policy from ``safegym.tabular``, for a known model with a start distribution.
        ax: The axis to draw on; by default, that of a new pyplot figure.

    Returns:
        The axis that was drawn on.

    Raises:
        ArgumentError: If ``result`` is not a ``tabular.Result``, its model was learned, or it has no start.
    """
    hitting = result if isinstance(result, HittingProbabilities) else hitting_probabilities(result)
    ax = prepare_axes(ax)
    marker = "." if len(hitting.goal) <= MAX_MARKED_STEPS else ""
    ax.plot(1 - hitting.unsafe, color=GREEN, marker=marker, label="not yet unsafe")
    ax.plot(hitting.goal, color=BLUE, marker=marker, label="goal reached first")
    ax.set(xlabel="step", ylabel="probability", ylim=PROBABILITY_LIMITS)
    ax.grid(axis="y", color=GREY, alpha=0.25)
    integer_ticks(ax.xaxis)
    add_legend(ax)
    return ax


def draw_outcomes_by_step(decided_at_step: np.ndarray, ax: Axes) -> None:
    """Draw the cumulative sums of ``(steps, 3)`` probabilities: of success, failure and undecided at each step."""
    table = np.column_stack([np.arange(len(decided_at_step)), decided_at_step.cumsum(axis=0)])
    steps, *curves = thinned(table, _MAX_STEPS).T
    marker = "." if len(steps) <= MAX_MARKED_STEPS else ""
    for curve, (name, colour) in zip(curves, OUTCOME_COLOURS.items(), strict=True):
        ax.plot(steps, curve, color=colour, marker=marker, label=name.lower())
    ax.set(xlabel="step", ylabel="probability by this step", ylim=PROBABILITY_LIMITS)
    integer_ticks(ax.xaxis)
    add_legend(ax)


def _require_result(result: object) -> None:
    if not isinstance(result, Result):
        raise ArgumentError(f"The result is a {type(result).__name__}. Give one such as tabular.evaluate returns.")
