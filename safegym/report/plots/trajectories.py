"""The paths of the episodes that failed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from safegym.errors import ArgumentError
from safegym.frames import thinned
from safegym.report.plots.maps import frame, outline_sets
from safegym.report.plots.scene import Column, path, scene_of
from safegym.report.plots.slices import Slice
from safegym.report.plots.style import BLUE, RED, legend, literal, own_or_new, whole_ticks

WORST, POINTS = 8, 200


def plot_trajectories(result: Any, ax: Axes | None = None, *, columns: Column | Sequence[Column] | None = None) -> Axes:
    """Draw the failures that the result keeps: in the plane of two ``columns``, or one column against the step.

    The soonest of each cause are drawn strongest. A dotted line joins the two ends
    of an episode whose other states were not kept.
    """
    scene = scene_of(result)
    if not scene.failures or not len(scene.seen):
        raise ArgumentError("This result keeps no failed episode to draw. Check its counterexamples first.")
    cut, ax, keys = Slice.of(scene, scene.columns(columns), scene.centre), own_or_new(ax), []
    for number, failure in enumerate(scene.failures):
        states = path(failure)[:, cut.columns]
        steps = np.linspace(0, failure.step, len(states))[:, None]
        points = np.hstack([steps, states])[:, -2:]
        points = thinned(points[np.isfinite(points).all(axis=1)], POINTS).T
        first, last = ("start", "failure") if number == 0 else (None, None)
        strength = 1 if number < WORST else 0.4
        ax.plot(*points, ":" if failure.states is None else "-", color=RED, alpha=0.7 * strength, linewidth=1.2)
        ax.plot(*points[:, :1], "o", color=BLUE, alpha=strength, markersize=4, label=first, zorder=4)
        ax.plot(*points[:, -1:], "X", color=RED, alpha=strength, markeredgewidth=0, label=last, zorder=5)
    if len(cut.columns) == 2:
        keys = outline_sets(ax, cut) if scene.sets else []
        frame(ax, cut)
    else:
        ax.set(xlabel="step", ylabel=literal(scene.names[cut.columns[0]], 36))
        if scene.sets and not (safe := cut.inside("safe")).all():
            shading: dict[str, Any] = {"color": RED, "alpha": 0.12, "linewidth": 0, "label": "unsafe"}
            ax.fill_betweenx(cut.ticks[0], 0, 1, ~safe, transform=ax.get_yaxis_transform(), **shading)
        for axis in (ax.xaxis, ax.yaxis)[: 1 + scene.whole[cut.columns[0]]]:
            whole_ticks(axis)
    legend(ax, keys, 4)
    return ax
