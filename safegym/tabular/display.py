"""Results as text: a grid with arrows, or a table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from safegym.mdp import MDP, Grid
from safegym.tabular.arguments import Model
from safegym.tabular.solvers.chains import Odds

MAX_ROWS = 40
"""The most states that a printed table lists."""
MAX_WIDTH = 64
"""The most cells along a side of a printed map. Risks take three times the room of arrows."""
_ARROWS = {"left": "←", "down": "↓", "right": "→", "up": "↑"}
_NEGLIGIBLE_PROBABILITY = 1e-9
_MIN_ARROW_PROBABILITY = 0.3
"""A cell whose likeliest move is no likelier than this shows a ``+``, as under the uniform policy."""
_MAX_LISTED_ACTIONS = 6


def claim(mdp: Model, error: float) -> str:
    """The sentence on a result's accuracy: its numerical ``error`` for a known model, or else the confidence."""
    if isinstance(mdp, MDP):
        return f"Exact to {max(error, 1e-16):.0e}."
    return f"Bounds that hold together with confidence {mdp.confidence:g}; what is unknown counts against safety."


def from_start(mdp: Model, initial: np.ndarray, means: Sequence[float], headings: Sequence[str] = ()) -> str:
    """The line with the three probabilities ``means`` from the ``(S,)`` start distribution ``initial``."""
    parts = (f"{name} {mean:.8g}" for name, mean in zip(headings or _headings(mdp), means, strict=True))
    starts = np.flatnonzero(initial)
    where = f"state {mdp.states.name(starts[0])}" if len(starts) == 1 else f"{len(starts):,} states"
    return f"From the start ({where}): {', '.join(parts)}"


def policy_text(mdp: Model, table: np.ndarray, odds: Odds | None) -> str:
    """An ``(S, A)`` policy and its probabilities: as maps for a small gridworld, and otherwise as a table."""
    if mdp.grid is not None and max(mdp.grid.shape) <= MAX_WIDTH and (maps := _maps(mdp, mdp.grid, table, odds)):
        return "\n".join(maps)
    rows = [["state", "action", *(_headings(mdp) if odds else ())]]
    for state in range(min(mdp.n_states, MAX_ROWS)):
        numbers = [f"{values[state]:.6g}" for values in odds[:3]] if odds else []
        rows.append([mdp.states.name(state), "-" if mdp.ends[state] else choice_text(mdp, table[state]), *numbers])
    return aligned(rows) + left_out(mdp.n_states)


def left_out(states: int) -> str:
    """The line that ends a table which has more than ``MAX_ROWS`` states; otherwise nothing."""
    if states <= MAX_ROWS:
        return ""
    return f"\n... and {states - MAX_ROWS:,} more states, which the arrays and the JSON hold"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells as left-aligned columns. A character that cannot be printed becomes ``?``."""
    cells = [["".join(c if c.isprintable() else "?" for c in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def new_axes() -> Any:
    """The axes of a new Matplotlib figure."""
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _maps(mdp: Model, grid: Grid, table: np.ndarray, odds: Odds | None) -> list[str]:
    """The lines that draw the policy as arrows and the risk as numbers, each if it suits the grid."""
    maps = []
    if mdp.n_actions == len(grid.moves):
        likeliest = table.max(axis=1)
        arrows = np.array([_ARROWS[move] for move in grid.moves])[table.argmax(axis=1)]
        arrows = np.where(likeliest > _MIN_ARROW_PROBABILITY, arrows, "+")
        is_stochastic = (likeliest < 1 - _NEGLIGIBLE_PROBABILITY) & ~grid.holds("#GHC")
        cells = np.where(mdp.unsafe, "~", "") + arrows + np.where(is_stochastic, "*", "")
        maps.append(grid.draw(cells.tolist()))
        if is_stochastic.any():
            maps.append("* mixes several actions")
    if odds is not None and grid.shape[1] <= MAX_WIDTH // 3:
        exact = isinstance(mdp, MDP)
        risks = odds.unsafe if exact else np.ceil(odds.unsafe * 1e3) / 1e3  # rounded up, so that it stays a bound
        maps.append("Risk from each cell:" if exact else "Risk from each cell, at most:")
        maps.append(grid.draw([f"{risk:.3f}" for risk in risks]))
    return maps


def _headings(mdp: Model) -> tuple[str, str, str]:
    return ("goal", "unsafe", "never ending") if isinstance(mdp, MDP) else ("goal >=", "unsafe <=", "never ending <=")


def choice_text(mdp: Model, row: np.ndarray) -> str:
    """Describe what a policy does in one state.

    Args:
        mdp: The model, which names the actions.
        row: ``(A,)`` probabilities.

    Returns:
        The action's name, ``"any"`` for a uniform choice among three or more, or the actions with their probabilities.
    """
    taken = np.flatnonzero(row > _NEGLIGIBLE_PROBABILITY)
    if len(taken) == 1:
        return mdp.action_names[taken[0]]
    if len(taken) == mdp.n_actions > 2 and np.ptp(row) < _NEGLIGIBLE_PROBABILITY:
        return "any"
    parts = [f"{mdp.action_names[action]} {row[action]:.4g}" for action in taken[:_MAX_LISTED_ACTIONS]]
    if len(taken) > _MAX_LISTED_ACTIONS:
        parts.append("...")
    return ", ".join(parts)
