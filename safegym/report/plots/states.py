"""Plots of a policy in a finite MDP."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.patches import Patch

from safegym.errors import ArgumentError
from safegym.mdp import MDP, Grid
from safegym.report.plots.maps import LEVELS, SHADES
from safegym.report.plots.style import BLUE, GREEN, GREY, PURPLE, RED, legend, literal, own_or_new, whole_ticks
from safegym.tabular import Result

MOST_BARS, MOST_ARROWS, MOST_PIXELS = 24, 40, 600
MOST_STEPS, MOST_WORK = 5000, 10**8
_INK = "#1b1f24"
_WAYS = {"left": (-1, 0), "down": (0, 1), "right": (1, 0), "up": (0, -1)}


def plot_risk(result: Result, ax: Axes | None = None) -> Axes:
    """Draw the probability of failure from each state; on a gridworld, with the policy's arrows."""
    _require_result(result)
    ax, mdp = own_or_new(ax), result.mdp
    bounds = ("", "") if isinstance(mdp, MDP) else (", at most", ", at least")
    label, (goal, unsafe) = f"risk{bounds[0]}", result.odds[:2]
    if mdp.grid is not None:
        _grid(ax, result, mdp.grid, label)
    elif mdp.n_states <= MOST_BARS:
        places = np.arange(mdp.n_states)
        ax.barh(places, unsafe, color=RED, label=f"unsafe first{bounds[0]}")
        ax.barh(places, goal, left=1 - goal, color=BLUE, label=f"goal first{bounds[1]}")
        ax.set_yticks(places, [literal(mdp.states.name(state), 16) for state in range(mdp.n_states)])
        ax.set(xlim=(0, 1), ylim=(mdp.n_states - 0.4, -0.6), xlabel="probability", ylabel="from state")
        legend(ax)
    else:
        edges = np.unique(np.linspace(0, mdp.n_states, MOST_PIXELS + 1).astype(int))
        ax.stairs(np.maximum.reduceat(unsafe, edges[:-1]), edges - 0.5, fill=True, color=RED)
        grouped = ": the worst of each few states" * (mdp.n_states > MOST_PIXELS)
        ax.set(xlabel="from state number", ylabel=label + grouped, ylim=(0, 1.02))
        whole_ticks(ax.xaxis)
    return ax


def _grid(ax: Axes, result: Result, grid: Grid, label: str) -> None:
    mdp, (height, width) = result.mdp, grid.shape
    stride, keys = max(grid.shape) // MOST_PIXELS + 1, []
    placing: dict[str, Any] = {"extent": (-0.5, width - 0.5, height - 0.5, -0.5), "interpolation": "nearest"}
    placing["aspect"] = "equal" if 1 / 8 <= height / width <= 8 else "auto"

    def cells(values: np.ndarray) -> np.ndarray:
        return values.reshape(grid.shape)[::stride, ::stride]

    levels = np.round(1 - np.array(LEVELS[::-1]), 2)
    image = ax.imshow(
        cells(result.odds.unsafe), SHADES.reversed(), BoundaryNorm(levels, SHADES.N, clip=True), **placing
    )
    ax.figure.colorbar(image, ax=ax, label=label, format="{x:g}", ticks=levels, location="bottom", aspect=30)
    kinds = [
        (grid.holds("#"), GREY, "wall"),
        (mdp.unsafe | grid.holds("C"), "#8c2a22", "unsafe"),
        (mdp.goal, PURPLE, "goal"),
    ]
    for mask, colour, name in kinds:
        if mask.any():
            ax.imshow(np.ma.array(cells(mask), mask=~cells(mask)), ListedColormap([colour]), **placing)
            keys.append(Patch(color=colour, label=name))
    if has_arrows(result):
        chances = result.first_table * ~(mdp.ends | grid.holds("#C"))[:, None]
        states, actions = np.nonzero(chances > 0.01)
        ways = np.array([_WAYS[move] for move in grid.moves])[actions] * 0.45 * chances[states, actions, None] ** 0.5
        size: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 1, "units": "x", "width": 0.04}
        if len(states):
            ax.quiver(states % width, states // width, *ways.T, color=_INK, headwidth=4, **size)
    if result.initial is not None and len(starts := np.flatnonzero(result.initial)) <= MOST_PIXELS:
        ax.plot(starts % width, starts // width, "o", color="white", markeredgecolor=_INK, label="start")
    ax.set(xlabel="column", ylabel="row")
    whole_ticks(ax.xaxis)
    whole_ticks(ax.yaxis)
    legend(ax, keys, 4)


def has_arrows(result: Result) -> bool:
    grid = result.mdp.grid
    return grid is not None and max(grid.shape) <= MOST_ARROWS and result.mdp.n_actions == len(grid.moves)


class Course(NamedTuple):
    """What has happened by each step, from the start distribution."""

    goal: np.ndarray
    unsafe: np.ndarray
    """``(steps + 1,)`` probabilities."""
    where: np.ndarray
    """``(S,)``: the chance that the first unsafe event was entering each state, or an unsafe transition from it."""


def course(result: Result) -> Course:
    """Pushes the start distribution forward, to the horizon or until nearly all that ever ends has ended."""
    _require_result(result)
    mdp, initial, horizon = result.mdp, result.initial, getattr(result, "horizon", None)
    if not isinstance(mdp, MDP) or initial is None:
        raise ArgumentError("A course over the steps takes a known model with a start. Give it initial=.")
    live, moves = ~mdp.unsafe & ~mdp.goal, mdp.safe_transitions.T
    mass, where = initial * live, initial * mdp.unsafe
    goal, unsafe = [initial @ mdp.goal], [where.sum()]
    final = np.array([initial @ result.odds.goal, initial @ result.odds.unsafe])
    for step in range(min(MOST_STEPS if horizon is None else horizon, MOST_STEPS, MOST_WORK // mdp.P.nnz + 1)):
        if horizon is None and step and ([goal[-1], unsafe[-1]] >= 0.999 * final).all():
            break
        pairs = mass[:, None] * (result.policy[step] if result.policy.ndim == 3 else result.policy)
        mass = moves @ pairs.ravel()
        where = where + mass * mdp.unsafe + (pairs * mdp.transition_risk.reshape(pairs.shape)).sum(axis=1)
        goal.append(goal[-1] + mass @ mdp.goal)
        unsafe.append(where.sum())
        mass *= live
    return Course(np.array(goal), np.array(unsafe), where)


def plot_course(result: Result | Course, ax: Axes | None = None) -> Axes:
    """Draw the exact probabilities, by each step, of having reached a goal and of no unsafe event yet."""
    goal, unsafe, _ = result if isinstance(result, Course) else course(result)
    ax, marker = own_or_new(ax), "." if len(goal) <= 30 else ""
    ax.plot(1 - unsafe, color=GREEN, marker=marker, label="not yet unsafe")
    ax.plot(goal, color=BLUE, marker=marker, label="goal reached first")
    ax.set(xlabel="step", ylabel="probability", ylim=(-0.04, 1.04))
    ax.grid(axis="y", color=GREY, alpha=0.25)
    whole_ticks(ax.xaxis)
    legend(ax)
    return ax


def _require_result(result: Any) -> None:
    if not isinstance(result, Result):
        raise ArgumentError(f"The result is a {type(result).__name__}. Give one such as tabular.evaluate returns.")
