"""The estimated probability of success over one or two columns of the state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from safegym.embedding.safety import MOST_UNKNOWN
from safegym.errors import ArgumentError
from safegym.report.plots.scene import Column, scene_of
from safegym.report.plots.slices import Slice
from safegym.report.plots.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, legend, literal, own_or_new, whole_ticks
from safegym.specs import Outcome

LEVELS = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 1)
SHADES = ListedColormap(["#d6604d", "#ea8f6e", "#f7bd9a", "#fbe6cd", "#dcebf3", "#b4d5e8", "#88badb", "#5f9dcd"])
STARTS = 250
"""The first episodes, whose starts are marked."""
RARE = 20
"""So many successes and failures are marked even if they come later."""
_BLANK = "#c9cdd3"


def plot_map(
    result: Any,
    ax: Axes | None = None,
    *,
    columns: Column | Sequence[Column] | None = None,
    through: Any = None,
    states: Any = None,
    seconds: float = 3.0,
    zoom: bool = True,
) -> Axes:
    """Draw the estimate at step 0, the sets, the starts, the envelope, and what the data do not cover.

    Args:
        result: A certificate, a survey, or a safety function.
        ax: By default, that of a new pyplot figure.
        columns: One or two names or indices; by default, the two that say most about success.
        through: The state that gives the other columns their values; by default, the most central start.
        states: For a bare safety function, the states that the map spans; by default, those of its log.
        seconds: About how long to spend asking the embedding. More gives a finer grid where it is slow.
        zoom: Whether to cut each axis to the starts, where they fill little of it. Otherwise it spans the states seen.
    """
    scene = scene_of(result, states)
    if scene.spec is None or not len(scene.seen):
        raise ArgumentError("This certificate holds no starts and no embedding to map. Run certify, and plot that.")
    point = scene.centre if through is None else scene.layout.from_user(through)[0]
    cut = Slice.of(scene, scene.columns(columns), point)
    if zoom:
        cut = cut.zoomed()
    ax = own_or_new(ax)
    keys = _plane(ax, cut, seconds) if len(cut.columns) == 2 else _line(ax, cut, seconds)
    frame(ax, cut)
    legend(ax, keys, 3 if len(keys) + len(ax.get_legend_handles_labels()[0]) > 4 else 2)
    if scene.warning:
        _stamp(ax, scene.warning, "#b3261e")
    return ax


def frame(ax: Axes, cut: Slice) -> None:
    """Limits, names and ticks."""
    ax.set(xlim=cut.limits[0], **({"ylim": cut.limits[1]} if len(cut.columns) == 2 else {}))
    for axis, column in zip((ax.xaxis, ax.yaxis), cut.columns, strict=False):
        axis.set_label_text(literal(cut.scene.names[column], 36))
        axis.get_major_locator().set_params(nbins=6)  # type: ignore[call-arg]
        if cut.scene.whole[column]:
            whole_ticks(axis)


def outline_sets(ax: Axes, cut: Slice) -> list[Any]:
    """Draws the edges of the sets that the plane crosses, and gives their keys."""
    return [
        *_outline(ax, cut, cut.inside("safe"), "safe set", "#6b7480", "-"),
        *_outline(ax, cut, cut.inside("target") & cut.inside("safe"), "target", PURPLE, "-"),
    ]


def _outline(
    ax: Axes, cut: Slice, region: np.ndarray, label: str, colour: str, dashes: Literal["-", "--"]
) -> list[Any]:
    if region.all() or not region.any():
        return []
    # Whole numbers are cells, whose edges run straight: so each is cut into many points.
    repeats = [
        16 if len(ticks) < 40 and cut.scene.whole[c] else 1 for c, ticks in zip(cut.columns, cut.ticks, strict=True)
    ]
    values = region.repeat(repeats[0], axis=0).repeat(repeats[1], axis=1).T.astype(float)
    if min(values.shape) > 1:
        extent = [*cut.limits[0], *cut.limits[1]]
        ax.contour(
            values, [0.5], colors=colour, linewidths=1.6, linestyles=dashes, extent=extent, origin="lower", zorder=3
        )
    return [Line2D([], [], color=colour, linewidth=1.6, linestyle=dashes, label=label)]


def _estimate(ax: Axes, cut: Slice, seconds: float, *, interval: bool) -> np.ndarray | None:
    """Grids of the value and the unknown share, and then of the interval's ends."""
    safety = cut.scene.safety
    if safety is None:
        return None

    def ask(states: np.ndarray) -> np.ndarray:
        value, unknown = safety(states), np.zeros(len(states))
        unknown[value < 0.9] = safety.unknown(states[value < 0.9])
        return np.array([value, unknown, *(safety.interval(states) if interval else ())])

    grids = cut.sample(ask, seconds)
    if grids is None:
        _stamp(ax, "No colours: this embedding is too slow to map", "#57606a", 0.1)
        return None
    grids[:, cut.outcomes == Outcome.SUCCESS], grids[:, cut.outcomes == Outcome.FAILURE] = 1, 0
    grids[1, cut.outcomes != Outcome.OPEN] = 0
    return grids


def _envelope(cut: Slice, seconds: float) -> np.ndarray:
    """The envelope is a claim about starts, so it is drawn only within their range."""
    contains, none = cut.scene.envelope, np.zeros(cut.outcomes.shape, bool)
    if contains is None or (grid := cut.sample(lambda states: contains(states)[None] * 1.0, seconds)) is None:
        return none
    region = np.where(cut.outcomes == Outcome.OPEN, grid[0] >= 0.5, cut.outcomes == Outcome.SUCCESS)
    for column, places in zip(cut.columns, np.meshgrid(*cut.ticks, indexing="ij"), strict=True):
        region &= (places >= cut.scene.starts[:, column].min()) & (places <= cut.scene.starts[:, column].max())
    return region


def _plane(ax: Axes, cut: Slice, seconds: float) -> list[Any]:
    keys, safe = [], cut.inside("safe")
    placing: dict[str, Any] = {"origin": "lower", "extent": [*cut.limits[0], *cut.limits[1]], "aspect": "auto"}
    placing["interpolation"] = "nearest"
    if not safe.all():
        hatching: dict[str, Any] = {"hatch": "////", "fill": False, "edgecolor": (GREY, 0.6), "linewidth": 0}
        ax.add_patch(Rectangle((0, 0), 1, 1, transform=ax.transAxes, zorder=-1, **hatching))
        keys.append(Patch(label="unsafe", **hatching))
    ax.imshow(np.ma.array(safe, mask=~safe).T, cmap=ListedColormap(["#f6f7f9"]), **placing)
    if (grids := _estimate(ax, cut, seconds, interval=False)) is not None:
        value, unknown = grids
        shown = np.ma.array(value, mask=~safe).T
        image = ax.imshow(shown, cmap=SHADES, norm=BoundaryNorm(LEVELS, SHADES.N, clip=True), **placing)
        ax.figure.colorbar(
            image, ax=ax, label="estimated probability of success", format="{x:g}", ticks=LEVELS, pad=0.03
        )
        if (unknown > 0.1).any():
            veil = np.select([unknown > MOST_UNKNOWN, unknown > 0.1], [1, 0.6]).T
            ax.imshow(veil, cmap=ListedColormap([_BLANK]), alpha=veil, **placing)
            keys.append(Patch(color=_BLANK, label="too few data"))
    keys += outline_sets(ax, cut)
    keys += _outline(ax, cut, _envelope(cut, seconds / 2), "envelope", "#008a57", "--")
    for rows, style in _starts(cut):
        ax.plot(*rows.T, **style)
    return keys


def _line(ax: Axes, cut: Slice, seconds: float) -> list[Any]:
    (ticks,), whole = cut.ticks, cut.scene.whole[cut.columns[0]]
    edges = np.concatenate([cut.limits[0][:1], (ticks[1:] + ticks[:-1]) / 2, cut.limits[0][1:]])
    spans = [(~cut.inside("safe"), RED, "unsafe"), (cut.inside("target") & cut.inside("safe"), PURPLE, "target")]
    if (grids := _estimate(ax, cut, seconds, interval=True)) is not None:
        value, low, high = np.where(grids[1] > MOST_UNKNOWN, np.nan, grids[[0, 2, 3]])
        spans.append((grids[1] > MOST_UNKNOWN, GREY, "too few data"))
        if whole:
            ax.vlines(ticks, low, high, color=BLUE, alpha=0.4, linewidth=min(4, 200 / len(ticks)), label="its interval")
            ax.plot(ticks, value, "o", color=BLUE, markersize=np.clip(200 / len(ticks), 2, 5), label="estimate")
        else:
            ax.fill_between(ticks, low, high, color=BLUE, alpha=0.25, linewidth=0, label="its interval")
            ax.plot(ticks, value, color=BLUE, label="estimate")
    for region, colour, label in spans:
        if region.any():
            ax.stairs(
                np.where(region, 1.08, -0.08),
                edges,
                baseline=-0.08,
                fill=True,
                color=colour,
                alpha=0.2,
                label=label,
                zorder=0,
            )
    if (region := _envelope(cut, seconds / 2)).any():
        ax.stairs(np.where(region, 1.08, 1.06), edges, baseline=1.06, fill=True, color=GREEN, label="envelope")
    for rows, style in _starts(cut):
        style |= {"marker": "|", "markersize": 6, "markeredgewidth": 1, "markeredgecolor": style["color"]}
        ax.plot(rows[:, 0], np.full(len(rows), 1.03 if "succeeded" in style["label"] else -0.04), **style)
    ax.set(ylim=(-0.08, 1.08), ylabel="estimated probability of success")
    return []


def _starts(cut: Slice) -> list[tuple[np.ndarray, dict[str, Any]]]:
    """The first starts, by outcome. Those of a rare outcome among the later ones are added, and drawn on top."""
    scene = cut.scene
    points = scene.starts[:, cut.columns]
    dot = {"linestyle": "", "marker": "o", "markersize": 3.2, "markeredgewidth": 0.5, "zorder": 4}
    dot |= {"markeredgecolor": "white", "color": "#1f5c9e"}
    cross = dot | {"marker": "X", "markersize": 5.5, "color": "#b3261e", "zorder": 5, "label": "start, failed"}
    if len(points) and (points == points[0]).all():
        return [(points[:1], dot | {"marker": "*", "markersize": 13, "label": "start"})]
    if not scene.has_real_starts:
        kept = [failure.start[list(cut.columns)] for failure in scene.failures]
        return [(np.array(kept), cross)] if kept else []
    # Starts in one cell would hide each other.
    points = points + scene.whole[list(cut.columns)] * np.random.default_rng(0).uniform(-0.3, 0.3, points.shape)
    if not scene.observed:
        return [(points[:STARTS], dot | {"label": "start"})]
    first = np.arange(len(scene.starts)) < STARTS
    succeeded = scene.results == Outcome.SUCCESS
    failed = scene.results == Outcome.FAILURE
    success = dot | {"label": "start, succeeded", "zorder": 6 if succeeded.sum() < failed.sum() else 4}
    groups = [
        (succeeded & (first | (np.cumsum(succeeded) <= RARE)), success),
        (failed & (first | (np.cumsum(failed) <= RARE)), cross),
        (first & (scene.results == Outcome.UNDECIDED), dot | {"marker": "s", "color": ORANGE, "label": "undecided"}),
    ]
    return [(points[rows], style) for rows, style in groups if rows.any()]


def _stamp(ax: Axes, text: str, colour: str, height: float = 0.92) -> None:
    box = {"boxstyle": "round,pad=0.4", "facecolor": colour, "edgecolor": "white"}
    place: dict[str, Any] = {"transform": ax.transAxes, "ha": "center", "va": "center", "zorder": 10}
    ax.text(0.5, height, text, color="white", weight="bold", fontsize="small", bbox=box, **place)
