"""Results as text: a grid with arrows, or a table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from safegym.mdp import MDP, Grid
from safegym.tabular.arguments import Model
from safegym.tabular.solvers.chains import Odds

MAX_ROWS = 40
MAX_WIDTH = 64
_ARROWS = {"left": "←", "down": "↓", "right": "→", "up": "↑"}


def claim(mdp: Model, error: float) -> str:
    if isinstance(mdp, MDP):
        return f"Exact to {max(error, 1e-16):.0e}."
    return f"Bounds that hold together with confidence {mdp.confidence:g}; what is unknown counts against safety."


def from_start(mdp: Model, initial: np.ndarray, means: Sequence[float], headings: Sequence[str] = ()) -> str:
    parts = (f"{name} {mean:.8g}" for name, mean in zip(headings or _headings(mdp), means, strict=True))
    starts = np.flatnonzero(initial)
    where = f"state {mdp.states.name(starts[0])}" if len(starts) == 1 else f"{len(starts):,} states"
    return f"From the start ({where}): {', '.join(parts)}"


def policy_text(mdp: Model, table: np.ndarray, odds: Odds | None) -> str:
    if mdp.grid is not None and max(mdp.grid.shape) <= MAX_WIDTH and (maps := _maps(mdp, mdp.grid, table, odds)):
        return "\n".join(maps)
    rows = [["state", "action", *(_headings(mdp) if odds else ())]]
    for state in range(min(mdp.n_states, MAX_ROWS)):
        numbers = [f"{values[state]:.6g}" for values in odds[:3]] if odds else []
        rows.append([mdp.states.name(state), "-" if mdp.ends[state] else choice_text(mdp, table[state]), *numbers])
    return aligned(rows) + left_out(mdp.n_states)


def left_out(states: int) -> str:
    return f"\n... and {states - MAX_ROWS:,} more states, which the arrays and the JSON hold" * (states > MAX_ROWS)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    cells = [["".join(c if c.isprintable() else "?" for c in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def new_axes() -> Any:
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _maps(mdp: Model, grid: Grid, table: np.ndarray, odds: Odds | None) -> list[str]:
    maps = []
    if mdp.n_actions == len(grid.moves):
        top = table.max(axis=1)
        arrows = np.array([_ARROWS[move] for move in grid.moves])[table.argmax(axis=1)]
        mixed = (top < 1 - 1e-9) & ~grid.holds("#GHC")
        cells = np.where(mdp.unsafe, "~", "") + np.where(top > 0.3, arrows, "+") + np.where(mixed, "*", "")
        maps += [grid.draw(cells.tolist()) + "\n* mixes several actions" * bool(mixed.any())]
    if odds is not None and grid.shape[1] <= MAX_WIDTH // 3:
        exact = isinstance(mdp, MDP)
        risks = odds.unsafe if exact else np.ceil(odds.unsafe * 1e3) / 1e3
        maps += ["Risk from each cell:" if exact else "Risk from each cell, at most:"]
        maps += [grid.draw([f"{risk:.3f}" for risk in risks])]
    return maps


def _headings(mdp: Model) -> tuple[str, str, str]:
    return ("goal", "unsafe", "never ending") if isinstance(mdp, MDP) else ("goal >=", "unsafe <=", "never ending <=")


def choice_text(mdp: Model, row: np.ndarray) -> str:
    taken = np.flatnonzero(row > 1e-9)
    if len(taken) == 1:
        return mdp.action_names[taken[0]]
    if len(taken) == mdp.n_actions > 2 and np.ptp(row) < 1e-9:
        return "any"
    shares = [f"{mdp.action_names[action]} {row[action]:.4g}" for action in taken[:6]]
    return ", ".join(shares + ["..."] * (len(taken) > 6))
