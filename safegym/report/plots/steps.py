"""What happened at which step: safety against the horizon, and the causes of failure."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from safegym.certification.result import Ending
from safegym.errors import ArgumentError
from safegym.frames import thinned
from safegym.report.plots.scene import LONGEST_CURVE, Scene, scene_of
from safegym.report.plots.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, legend, literal, own_or_new, whole_ticks

POINTS, BARS = 500, 40
FEW = 30
"""Up to this horizon, each step has a marker."""
_COLOURS = (RED, ORANGE, PURPLE, BLUE, GREY)
_UNSAFE = ("broke", "violated", "diverged")
"""How the reason of an episode that became unsafe begins."""


class Cause(NamedTuple):
    """The episodes that did not succeed for one reason: ``counts`` at each of the sorted ``steps``."""

    reason: str
    outcome: str
    steps: np.ndarray
    counts: np.ndarray


def causes(endings: Iterable[Ending]) -> list[Cause]:
    """The commonest first."""
    groups: dict[tuple[str, str], list[tuple[int, int]]] = {}
    for ending in endings:
        if ending.outcome != "success":
            groups.setdefault((ending.reason, ending.outcome), []).append((ending.step, ending.count))
    found = [Cause(*key, *np.array(sorted(pairs)).T) for key, pairs in groups.items()]
    return sorted(found, key=lambda cause: -cause.counts.sum())


def plot_failures(result: Any, ax: Axes | None = None) -> Axes:
    """Draw how many episodes ended without success at each step, stacked by cause."""
    found = causes(scene_of(result).endings)
    if not found:
        raise ArgumentError("No episode of this result failed or was left undecided, so there is nothing to draw.")
    ax, last = own_or_new(ax), max(cause.steps[-1] for cause in found)
    width = last // BARS + 1
    heights = [np.bincount(cause.steps // width, cause.counts, last // width + 1) for cause in found]
    labels = [literal(cause.reason, 56) for cause in found]
    if len(found) > len(_COLOURS):
        kept = len(_COLOURS) - 1
        heights, labels = [*heights[:kept], np.sum(heights[kept:], axis=0)], [*labels[:kept], "other causes"]
    middles, bottom = np.arange(len(heights[0])) * width + (width - 1) / 2, np.zeros(len(heights[0]))
    for height, label, colour in zip(heights, labels, _COLOURS, strict=False):
        ax.bar(middles[height > 0], height[height > 0], 0.85 * width, bottom[height > 0], color=colour, label=label)
        bottom = bottom + height
    ax.set(xlabel="step", ylabel="episodes" if width == 1 else f"episodes in {width:,} steps")
    ax.set(xlim=(-0.6 - width / 10, max(middles[-1] + 0.6 * width, 4.6)), ylim=(0, 1.05 * bottom.max()))
    whole_ticks(ax.xaxis)
    whole_ticks(ax.yaxis)
    legend(ax, columns=1)
    return ax


def plot_horizon(result: Any, ax: Axes | None = None, *, states: Any = None) -> Axes:
    """Draw the probability of success, had the horizon been shorter: as the episodes show it, and as estimated."""
    scene = scene_of(result, states)
    horizon, curves, estimate = scene.question["horizon"], _observed(scene), scene.curve
    if not curves and estimate is None:
        raise ArgumentError(
            f"There is no curve against the horizon. Without episodes, it takes a ReachAvoid with no tube, a horizon "
            f"of at most {LONGEST_CURVE:,}, and data that cover the starts."
        )
    ax, marker = own_or_new(ax), "o" if horizon <= FEW else ""
    for label, colour, steps, shares in curves:
        ax.plot(
            steps,
            shares,
            color=colour,
            label=label,
            marker=marker,
            markersize=3.5,
            drawstyle="default" if marker else "steps-post",
        )
    if estimate is not None:
        label = "contradicted estimate" if scene.warning else "estimated success"
        ax.plot(estimate, "--", color=ORANGE, label=label, marker="" if horizon else "s")
    low = min(min(np.asarray(line.get_ydata()).min() for line in ax.lines), 0.99)
    ax.set(xlabel="horizon, in steps", ylabel="probability", ylim=(low - 0.05 * (1 - low), 1 + 0.05 * (1 - low)))
    if "formula" in scene.question:
        ax.set(xlabel="step", ylabel="share of episodes")
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.grid(axis="y", color=GREY, alpha=0.25)
    whole_ticks(ax.xaxis)
    if horizon > LONGEST_CURVE and any(0 < 50 * np.median(cause.steps) < horizon for cause in causes(scene.endings)):
        ax.set_xscale("symlog", linthresh=1)  # or all that happens would lie on the left edge
        ax.set_xlim(0, horizon)
    legend(ax)
    return ax


def _observed(scene: Scene) -> list[tuple[str, str, np.ndarray, np.ndarray]]:
    """Shares of the episodes. They do not record being in a terminal target before the last step."""
    question, total = scene.question, sum(ending.count for ending in scene.endings)
    if not total:
        return []
    horizon = question["horizon"]
    changes = [min(ending.step + later, horizon) for ending in scene.endings for later in (0, 1)]
    grid = thinned(np.unique([*range(min(horizon, FEW)), *changes, horizon]), POINTS)

    def by_step(events: list[tuple[int, int]]) -> np.ndarray:
        steps, counts = np.array(sorted([(0, 0), *events])).T
        return np.cumsum(counts)[steps.searchsorted(grid, "right") - 1] / total

    lost = [e for e in scene.endings if e.outcome != "success"]
    unsafe = [(e.step, e.count) for e in lost if e.reason.startswith(_UNSAFE)]
    won = by_step([(e.step, e.count) for e in scene.endings if e.outcome == "success"])
    safe = ("not yet unsafe", GREEN, grid, 1 - by_step(unsafe))
    if "formula" in question:
        return [("not yet failed", BLUE, grid, 1 - by_step([(e.step, e.count) for e in lost]))]
    if question.get("target") is None:
        # An episode that ended safely at step k still meets a horizon of k.
        early = [(e.step + 1, e.count) for e in lost if not e.reason.startswith(_UNSAFE)]
        return [safe] * bool(early) + [("episodes that succeeded", BLUE, grid, 1 - by_step(unsafe + early))]
    shown = slice(None) if question["hitting"] == "first" else slice(-1, None)
    return [safe, ("episodes that succeeded", BLUE, grid[shown], won[shown])]
