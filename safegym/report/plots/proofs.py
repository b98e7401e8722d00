"""The maps of a proof's two bounds."""

from __future__ import annotations

from typing import Literal

import numpy as np
from matplotlib.axes import Axes

from safegym.errors import ArgumentError
from safegym.proofs.result import Proof
from safegym.report.plots.style import BLUE, PROBABILITY_LIMITS, RED, add_legend, plain_label, prepare_axes


def plot_proof(
    proof: Proof,
    ax: Axes | None = None,
    *,
    bound: Literal["lower", "upper"] = "lower",
    columns: tuple[int, ...] | None = None,
) -> Axes:
    """Draw one bound on the probability of success over the starts. Each point shows its least over the other columns.

    Args:
        proof: What ``prove`` returned, or ``Proof.load`` read.
        ax: The axis to draw on; by default, that of a new pyplot figure.
        bound: Which of the two. Both maps have the same colours.
        columns: The numbers of one or two state columns; by default, the first in which the starts differ.

    Returns:
        The axis that was drawn on.

    Raises:
        ArgumentError: If an argument is none of those.
    """
    if not isinstance(proof, Proof) or bound not in ("lower", "upper"):
        raise ArgumentError('This plot takes what prove returned, and bound="lower" or "upper".')
    bounds = proof.start_bounds
    axes = range(len(proof.names))
    if columns is None:
        columns = tuple(axis for axis in axes if bounds.grid.shape[axis] > 1)[:2] or (0,)
    if not 0 < len(set(columns)) == len(columns) <= 2 or not set(columns) <= set(axes):
        raise ArgumentError(f"columns is {columns!r}. Give one or two different numbers from 0 to {axes[-1]}.")
    ax = prepare_axes(ax)
    risks = np.where(bounds.weights > 0, bounds.risks[int(bound == "lower")], -1)
    risks = np.moveaxis(risks, columns, range(len(columns))).max(axis=tuple(range(len(columns), len(axes))))
    success = np.ma.masked_where(risks < 0, 1 - risks.astype(float))
    edges = [bounds.grid.edges[axis] for axis in columns]
    label = f"{bound} bound on success"
    ax.set_xlabel(plain_label(proof.names[columns[0]]))
    if len(columns) == 1:
        ax.stairs(success.filled(np.nan), edges[0], baseline=None, color=BLUE, linewidth=2)
        worst = (proof.worst_start[columns[0]], proof.lower if bound == "lower" else proof.upper)
        ax.set(ylabel=label, ylim=PROBABILITY_LIMITS)
    else:
        least = min(proof.lower, 1 - 1e-6)
        image = ax.pcolormesh(*edges, success.T, vmin=least, vmax=1, cmap="viridis", rasterized=True)
        ax.figure.colorbar(image, ax=ax, label=label).formatter.set_useOffset(False)  # type: ignore[attr-defined]
        worst = tuple(proof.worst_start[list(columns)])
        ax.set_ylabel(plain_label(proof.names[columns[1]]))
    if proof.upper < 1:
        ax.plot(*worst, "X", color=RED, markeredgecolor="white", markersize=9, clip_on=False, label="worst start found")
        add_legend(ax)
    return ax
