"""The safety map: the estimated probability of success over one or two columns of the state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from numpy.typing import ArrayLike

from safegym.embedding.safety import MOST_UNKNOWN
from safegym.errors import ArgumentError
from safegym.report.plots.plot_data import Column, Plottable, plot_data_of
from safegym.report.plots.slices import Slice
from safegym.report.plots.style import (
    AXIS_LABEL_WIDTH,
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    add_legend,
    integer_ticks,
    plain_label,
    prepare_axes,
)
from safegym.specs import Outcome

SUCCESS_LEVELS = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 1)
"""The edges of the colour bands. They crowd near 1, where the thresholds of certificates lie."""
SUCCESS_COLOURS = ListedColormap(
    ["#d6604d", "#ea8f6e", "#f7bd9a", "#fbe6cd", "#dcebf3", "#b4d5e8", "#88badb", "#5f9dcd"]
)
MARKED_STARTS = 250
"""The starts of this many episodes are marked. More would hide the map."""
MARKED_PER_OUTCOME = 20
"""This many successes and failures are marked even if they come later."""

_NOTABLE_UNKNOWN = 0.1
"""Above this probability of leaving the data, the map is greyed in part."""
_MAX_DRAWN_CELLS = 40
_POINTS_PER_CELL = 16
"""An integer column of few values is drawn as cells. Each is cut into points, so that contours have square corners."""
_JITTER = 0.3
"""Starts in an integer column are moved by up to this much, or those in one cell would hide each other."""

# The heights of the parts of a map over one column, whose vertical axis is a probability.
_LINE_BOTTOM = -0.08
_FAILED_STARTS_HEIGHT = -0.04
_SUCCEEDED_STARTS_HEIGHT = 1.03
_ENVELOPE_BOTTOM = 1.06
_LINE_TOP = 1.08

# These are drawn on the map's own colours, so they need not suit a dark page.
_DARK_BLUE = "#1f5c9e"
_DARK_RED = "#b3261e"
_DARK_GREEN = "#008a57"
_DARK_GREY = "#57606a"
_SAFE_EDGE = "#6b7480"
_SAFE_BACKGROUND = "#f6f7f9"
_UNKNOWN_GREY = "#c9cdd3"

_DOT: dict[str, Any] = {
    "linestyle": "",
    "marker": "o",
    "markersize": 3.2,
    "markeredgewidth": 0.5,
    "markeredgecolor": "white",
    "color": _DARK_BLUE,
    "zorder": 4,
}
_CROSS: dict[str, Any] = _DOT | {
    "marker": "X",
    "markersize": 5.5,
    "color": _DARK_RED,
    "zorder": 5,
    "label": "start, failed",
}


def plot_map(
    result: Plottable,
    ax: Axes | None = None,
    *,
    columns: Column | Sequence[Column] | None = None,
    through: ArrayLike | None = None,
    states: ArrayLike | None = None,
    seconds: float = 3.0,
    zoom: bool = True,
) -> Axes:
    """Draw the estimated probability of success from each start, with the sets, the starts and the envelope.

    Where the data do not cover the states that an episode would reach, the map is grey.

    Args:
        result: A certificate, a survey, or a safety function.
        ax: The axis to draw on; by default, that of a new pyplot figure.
        columns: One or two names or indices; by default, the two that say most about success.
        through: ``(d,)`` the state that gives the other columns their values; by default, the most central start.
        states: For a bare safety function, the ``(n, d)`` states that the map spans; by default, those of its log.
        seconds: About how long to spend evaluating the safety function. More gives a finer grid where it is slow.
        zoom: Whether to cut each axis to the starts, where they fill little of it. Otherwise it spans the states seen.

    Returns:
        The axis that was drawn on.

    Raises:
        ArgumentError: If the result holds neither starts nor a safety function, if ``columns`` are not one or two
            columns of the state, or if ``states`` is given with a certificate or a survey.
    """
    data = plot_data_of(result, states)
    if data.spec is None or not len(data.sample):
        raise ArgumentError("This certificate holds no starts and no embedding to map. Run certify, and plot that.")
    point = data.centre if through is None else data.layout.from_user(through)[0]
    view = Slice.spanning(data, data.column_indices(columns), point)
    if zoom:
        view = view.zoomed()
    ax = prepare_axes(ax)
    extra_handles: list[Artist] = []
    if view.is_plane:
        extra_handles = _draw_plane(ax, view, seconds)
    else:
        _draw_line(ax, view, seconds)
    label_axes(ax, view)
    n_entries = len(extra_handles) + len(ax.get_legend_handles_labels()[0])
    add_legend(ax, extra_handles, columns=3 if n_entries > 4 else 2)
    if data.warning:
        _draw_banner(ax, data.warning, _DARK_RED, height=0.92)
    return ax


def label_axes(ax: Axes, view: Slice) -> None:
    """Give each axis that shows a column its limits, its name and its ticks."""
    ax.set_xlim(view.limits[0])
    if view.is_plane:
        ax.set_ylim(view.limits[1])
    for axis, column in zip((ax.xaxis, ax.yaxis), view.columns, strict=False):
        axis.set_label_text(plain_label(view.data.column_names[column], AXIS_LABEL_WIDTH))
        axis.get_major_locator().set_params(nbins=6)  # type: ignore[call-arg]
        if view.data.is_integer[column]:
            integer_ticks(axis)


def outline_sets(ax: Axes, view: Slice) -> list[Artist]:
    """Draw the edges of the safe set and the target where a plane crosses them, and return their legend handles."""
    safe = view.inside("safe")
    handles = _outline(ax, view, safe, "safe set", _SAFE_EDGE, "-")
    return handles + _outline(ax, view, view.inside("target") & safe, "target", PURPLE, "-")


def _outline(
    ax: Axes, view: Slice, region: np.ndarray, label: str, colour: str, linestyle: Literal["-", "--"]
) -> list[Artist]:
    """Draw the edge of a boolean grid. The result holds its legend handle, or nothing if no edge is in view."""
    if region.all() or not region.any():
        return []
    for axis, (column, centres) in enumerate(zip(view.columns, view.centres, strict=True)):
        if view.data.is_integer[column] and len(centres) < _MAX_DRAWN_CELLS:
            region = region.repeat(_POINTS_PER_CELL, axis=axis)
    if min(region.shape) > 1:
        ax.contour(
            region.T.astype(float),
            levels=[0.5],
            colors=colour,
            linewidths=1.6,
            linestyles=linestyle,
            extent=view.extent,
            origin="lower",
            zorder=3,
        )
    return [Line2D([], [], color=colour, linewidth=1.6, linestyle=linestyle, label=label)]


def _estimate_grids(ax: Axes, view: Slice, seconds: float, *, with_interval: bool) -> np.ndarray | None:
    """The grids of the estimate and the unknown probability, then of the interval's two ends if ``with_interval``.

    It is ``None`` if there is no safety function, or if that is too slow, which a banner on ``ax`` then says.
    """
    safety = view.data.safety
    if safety is None:
        return None

    def evaluate(states: np.ndarray) -> np.ndarray:
        estimate = safety(states)
        # The unknown probability is at most 1 - estimate, so a high estimate spares that evaluation.
        may_be_unknown = estimate < 1 - _NOTABLE_UNKNOWN
        unknown = np.zeros(len(states))
        unknown[may_be_unknown] = safety.unknown(states[may_be_unknown])
        interval = safety.interval(states) if with_interval else ()
        return np.array([estimate, unknown, *interval])

    grids = view.evaluate(evaluate, seconds)
    if grids is None:
        _draw_banner(ax, "No colours: this embedding is too slow to map", _DARK_GREY, height=0.1)
        return None
    # Where the start alone decides the episode, the value is exact and nothing is unknown.
    grids[:, view.outcomes == Outcome.SUCCESS] = 1
    grids[:, view.outcomes == Outcome.FAILURE] = 0
    grids[1, view.outcomes != Outcome.OPEN] = 0
    return grids


def _envelope_grid(view: Slice, seconds: float) -> np.ndarray:
    """The boolean grid of the envelope. That is a claim about starts, so it is drawn only within their range."""
    nowhere = np.zeros(view.outcomes.shape, bool)
    in_envelope = view.data.in_envelope
    if in_envelope is None:
        return nowhere
    grids = view.evaluate(lambda states: in_envelope(states)[None].astype(float), seconds)
    if grids is None:
        return nowhere
    region = np.where(view.outcomes == Outcome.OPEN, grids[0] >= 0.5, view.outcomes == Outcome.SUCCESS)
    for column, coordinates in zip(view.columns, view.coordinates(), strict=True):
        starts = view.data.starts[:, column]
        region &= (coordinates >= starts.min()) & (coordinates <= starts.max())
    return region


def _draw_plane(ax: Axes, view: Slice, seconds: float) -> list[Artist]:
    """Draw the map over two columns, and return the legend handles of the parts that matplotlib cannot label."""
    handles: list[Artist] = []
    safe = view.inside("safe")
    placement: dict[str, Any] = {"origin": "lower", "extent": view.extent, "aspect": "auto", "interpolation": "nearest"}
    if not safe.all():  # The whole axis is hatched, and the safe set is then painted over it.
        hatching: dict[str, Any] = {"hatch": "////", "fill": False, "edgecolor": (GREY, 0.6), "linewidth": 0}
        ax.add_patch(Rectangle((0, 0), 1, 1, transform=ax.transAxes, zorder=-1, **hatching))
        handles.append(Patch(label="unsafe", **hatching))
    ax.imshow(np.ma.array(safe, mask=~safe).T, cmap=ListedColormap([_SAFE_BACKGROUND]), **placement)

    grids = _estimate_grids(ax, view, seconds, with_interval=False)
    if grids is not None:
        estimate, unknown = grids
        bands = BoundaryNorm(SUCCESS_LEVELS, SUCCESS_COLOURS.N, clip=True)
        image = ax.imshow(np.ma.array(estimate, mask=~safe).T, cmap=SUCCESS_COLOURS, norm=bands, **placement)
        ax.figure.colorbar(
            image, ax=ax, label="estimated probability of success", format="{x:g}", ticks=SUCCESS_LEVELS, pad=0.03
        )
        if (unknown > _NOTABLE_UNKNOWN).any():
            opacity = np.select([unknown > MOST_UNKNOWN, unknown > _NOTABLE_UNKNOWN], [1, 0.6]).T
            ax.imshow(opacity, cmap=ListedColormap([_UNKNOWN_GREY]), alpha=opacity, **placement)
            handles.append(Patch(color=_UNKNOWN_GREY, label="too few data"))

    handles += outline_sets(ax, view)
    handles += _outline(ax, view, _envelope_grid(view, seconds / 2), "envelope", _DARK_GREEN, "--")
    for points, style in _start_markers(view):
        ax.plot(*points.T, **style)
    return handles


def _draw_line(ax: Axes, view: Slice, seconds: float) -> None:
    """Draw the map over one column: the estimate as a curve, the sets as bands, and the starts as rug marks."""
    (centres,) = view.centres
    ((left, right),) = view.limits
    edges = np.concatenate([[left], (centres[1:] + centres[:-1]) / 2, [right]])
    safe = view.inside("safe")
    bands = [(~safe, RED, "unsafe"), (view.inside("target") & safe, PURPLE, "target")]

    grids = _estimate_grids(ax, view, seconds, with_interval=True)
    if grids is not None:
        has_no_answer = grids[1] > MOST_UNKNOWN
        estimate, _, low, high = np.where(has_no_answer, np.nan, grids)
        bands.append((has_no_answer, GREY, "too few data"))
        if view.data.is_integer[view.columns[0]]:
            room = 200 / len(centres)  # The width in points that each value may take.
            ax.vlines(centres, low, high, color=BLUE, alpha=0.4, linewidth=min(4, room), label="its interval")
            ax.plot(centres, estimate, "o", color=BLUE, markersize=np.clip(room, 2, 5), label="estimate")
        else:
            ax.fill_between(centres, low, high, color=BLUE, alpha=0.25, linewidth=0, label="its interval")
            ax.plot(centres, estimate, color=BLUE, label="estimate")

    for region, colour, label in bands:
        if region.any():
            heights = np.where(region, _LINE_TOP, _LINE_BOTTOM)
            ax.stairs(heights, edges, baseline=_LINE_BOTTOM, fill=True, color=colour, alpha=0.2, label=label, zorder=0)
    envelope = _envelope_grid(view, seconds / 2)
    if envelope.any():
        heights = np.where(envelope, _LINE_TOP, _ENVELOPE_BOTTOM)
        ax.stairs(heights, edges, baseline=_ENVELOPE_BOTTOM, fill=True, color=GREEN, label="envelope")
    for points, style in _start_markers(view):
        rug: dict[str, Any] = style | {
            "marker": "|",
            "markersize": 6,
            "markeredgewidth": 1,
            "markeredgecolor": style["color"],
        }
        height = _SUCCEEDED_STARTS_HEIGHT if "succeeded" in style["label"] else _FAILED_STARTS_HEIGHT
        ax.plot(points[:, 0], np.full(len(points), height), **rug)
    ax.set(ylim=(_LINE_BOTTOM, _LINE_TOP), ylabel="estimated probability of success")


def _start_markers(view: Slice) -> list[tuple[np.ndarray, dict[str, Any]]]:
    """The starts to mark, in groups: ``(n, len(view.columns))`` points, and their keywords for ``Axes.plot``.

    They are the first starts, by outcome. Later ones of a rare outcome are added, and drawn on top.
    """
    data = view.data
    columns = list(view.columns)
    points = data.starts[:, columns]
    if len(points) and (points == points[0]).all():
        return [(points[:1], _DOT | {"marker": "*", "markersize": 13, "label": "start"})]
    if not data.has_real_starts:
        failed_starts = [failure.start[columns] for failure in data.failures]
        return [(np.array(failed_starts), _CROSS)] if failed_starts else []
    jitter = np.random.default_rng(0).uniform(-_JITTER, _JITTER, points.shape)
    points = points + data.is_integer[columns] * jitter
    if data.outcomes is None:
        return [(points[:MARKED_STARTS], _DOT | {"label": "start"})]

    is_early = np.arange(len(points)) < MARKED_STARTS
    succeeded = data.outcomes == Outcome.SUCCESS
    failed = data.outcomes == Outcome.FAILURE
    undecided = data.outcomes == Outcome.UNDECIDED
    success_style = _DOT | {"label": "start, succeeded"}
    if succeeded.sum() < failed.sum():
        success_style["zorder"] = _CROSS["zorder"] + 1
    groups = [
        (succeeded & (is_early | (np.cumsum(succeeded) <= MARKED_PER_OUTCOME)), success_style),
        (failed & (is_early | (np.cumsum(failed) <= MARKED_PER_OUTCOME)), _CROSS),
        (undecided & is_early, _DOT | {"marker": "s", "color": ORANGE, "label": "undecided"}),
    ]
    return [(points[is_marked], style) for is_marked, style in groups if is_marked.any()]


def _draw_banner(ax: Axes, text: str, colour: str, *, height: float) -> None:
    """Write a warning across the plot, at ``height`` from 0 at its bottom to 1 at its top."""
    ax.text(
        0.5,
        height,
        text,
        transform=ax.transAxes,
        ha="center",
        va="center",
        color="white",
        weight="bold",
        fontsize="small",
        bbox={"boxstyle": "round,pad=0.4", "facecolor": colour, "edgecolor": "white"},
        zorder=10,
    )
