"""The trajectories of the episodes that failed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from safegym.errors import ArgumentError
from safegym.frames import thinned
from safegym.report.plots.maps import label_axes, outline_sets
from safegym.report.plots.plot_data import Column, Plottable, plot_data_of, trajectory_of
from safegym.report.plots.slices import Slice
from safegym.report.plots.style import (
    AXIS_LABEL_WIDTH,
    BLUE,
    RED,
    add_legend,
    integer_ticks,
    plain_label,
    prepare_axes,
)
from safegym.rollouts import Failure

HIGHLIGHTED_FAILURES = 8
"""This many of the worst failures are drawn at full strength, and listed in a page's table."""
_MAX_POINTS = 200
"""A longer trajectory is thinned, to keep the page small."""


def plot_trajectories(
    result: Plottable, ax: Axes | None = None, *, columns: Column | Sequence[Column] | None = None
) -> Axes:
    """Draw the failed episodes that a result keeps, each from its start to where it failed.

    The soonest of each cause are drawn strongest. A dotted line joins the two ends of an episode whose other states
    were not kept.

    Args:
        result: A certificate, or a survey with no policy.
        ax: The axis to draw on; by default, that of a new pyplot figure.
        columns: Two names or indices for a phase plane, or one to draw against the step. By default, the two that say
            most about success.

    Returns:
        The axis that was drawn on.

    Raises:
        ArgumentError: If the result keeps no failed episode, or ``columns`` are not one or two columns of the state.
    """
    data = plot_data_of(result)
    if not data.failures or not len(data.sample):
        raise ArgumentError("This result keeps no failed episode to draw. Check its counterexamples first.")
    view = Slice.spanning(data, data.column_indices(columns), data.centre)
    ax = prepare_axes(ax)
    for rank, failure in enumerate(data.failures):
        _draw_failure(ax, view, failure, rank)
    extra_handles: list[Artist] = []
    if view.is_plane:
        if data.reach_avoid:
            extra_handles = outline_sets(ax, view)
        label_axes(ax, view)
    else:
        _finish_time_series(ax, view)
    add_legend(ax, extra_handles, columns=4)
    return ax


def _draw_failure(ax: Axes, view: Slice, failure: Failure, rank: int) -> None:
    points = trajectory_of(failure)[:, view.columns]
    if not view.is_plane:
        steps = np.linspace(0, failure.step, len(points))
        points = np.column_stack([steps, points])
    x, y = thinned(points[np.isfinite(points).all(axis=1)], _MAX_POINTS).T
    opacity = 1 if rank < HIGHLIGHTED_FAILURES else 0.4
    linestyle = ":" if failure.states is None else "-"
    start_label = "start" if rank == 0 else None  # One legend entry serves all.
    end_label = "failure" if rank == 0 else None
    ax.plot(x, y, linestyle, color=RED, alpha=0.7 * opacity, linewidth=1.2)
    ax.plot(x[:1], y[:1], "o", color=BLUE, alpha=opacity, markersize=4, label=start_label, zorder=4)
    ax.plot(x[-1:], y[-1:], "X", color=RED, alpha=opacity, markeredgewidth=0, label=end_label, zorder=5)


def _finish_time_series(ax: Axes, view: Slice) -> None:
    """Label a plot of one column against the step, and shade its unsafe values."""
    data = view.data
    (column,) = view.columns
    ax.set(xlabel="step", ylabel=plain_label(data.column_names[column], AXIS_LABEL_WIDTH))
    if data.reach_avoid:
        unsafe = ~view.inside("safe")
        if unsafe.any():
            ax.fill_betweenx(
                view.centres[0],
                0,
                1,
                where=unsafe.tolist(),
                transform=ax.get_yaxis_transform(),  # So that 0 and 1 are the left and right edges.
                color=RED,
                alpha=0.12,
                linewidth=0,
                label="unsafe",
            )
    integer_ticks(ax.xaxis)
    if data.is_integer[column]:
        integer_ticks(ax.yaxis)
