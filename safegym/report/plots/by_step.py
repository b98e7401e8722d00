"""What happened at which step: safety against the horizon, and the causes of failure."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from safegym.certification.result import Ending
from safegym.errors import ArgumentError
from safegym.frames import thinned
from safegym.report.plots.plot_data import MAX_CURVE_HORIZON, PlotData, Plottable, plot_data_of
from safegym.report.plots.style import (
    BLUE,
    GREEN,
    GREY,
    MAX_MARKED_STEPS,
    ORANGE,
    PURPLE,
    RED,
    add_legend,
    integer_ticks,
    plain_label,
    prepare_axes,
)

CAUSE_COLOURS = (RED, ORANGE, PURPLE, BLUE, GREY)
"""With more causes than colours, the last stands for all the rarer ones."""

_MAX_BARS = 40
_MAX_CURVE_POINTS = 500
_CAUSE_LABEL_WIDTH = 56
_HIGHEST_AXIS_START = 0.99
"""The curves' axis shows at least this to 1, so that it has a height even if nothing failed."""
_LOG_SCALE_RATIO = 50
"""A long horizon gets a log scale if it is this many times the median step of some cause."""
_UNSAFE_REASONS = ("broke", "violated", "diverged")
"""How the reason of an episode that became unsafe begins."""


class FailureCause(NamedTuple):
    """The episodes that did not succeed for one reason.

    Attributes:
        reason: Such as the condition that was violated.
        outcome: ``"failure"`` or ``"undecided"``.
        steps: ``(k,)`` the steps at which they ended, ascending.
        counts: ``(k,)`` how many ended at each.
    """

    reason: str
    outcome: str
    steps: np.ndarray
    counts: np.ndarray


class _ObservedCurve(NamedTuple):
    """A share of the episodes at each of ``steps``."""

    label: str
    colour: str
    steps: np.ndarray
    shares: np.ndarray


def failure_causes(endings: Iterable[Ending]) -> list[FailureCause]:
    """Group the endings that are not successes by their reason, the commonest first."""
    groups: dict[tuple[str, str], list[tuple[int, int]]] = {}
    for ending in endings:
        if ending.outcome != "success":
            groups.setdefault((ending.reason, ending.outcome), []).append((ending.step, ending.count))
    causes = []
    for (reason, outcome), pairs in groups.items():
        steps, counts = np.array(sorted(pairs)).T
        causes.append(FailureCause(reason, outcome, steps, counts))
    return sorted(causes, key=lambda cause: -cause.counts.sum())


def plot_failures(result: Plottable, ax: Axes | None = None) -> Axes:
    """Draw how many episodes ended without success at each step, as bars stacked by cause.

    Args:
        result: A certificate, or a survey with no policy.
        ax: The axis to draw on; by default, that of a new pyplot figure.

    Returns:
        The axis that was drawn on.

    Raises:
        ArgumentError: If no episode of the result failed or was left undecided.
    """
    causes = failure_causes(plot_data_of(result).endings)
    if not causes:
        raise ArgumentError("No episode of this result failed or was left undecided, so there is nothing to draw.")
    ax = prepare_axes(ax)
    last_step = max(cause.steps[-1] for cause in causes)
    steps_per_bar = last_step // _MAX_BARS + 1
    n_bars = last_step // steps_per_bar + 1
    heights = [np.bincount(cause.steps // steps_per_bar, weights=cause.counts, minlength=n_bars) for cause in causes]
    labels = [plain_label(cause.reason, _CAUSE_LABEL_WIDTH) for cause in causes]
    if len(causes) > len(CAUSE_COLOURS):
        named = len(CAUSE_COLOURS) - 1
        heights = [*heights[:named], np.sum(heights[named:], axis=0)]
        labels = [*labels[:named], "other causes"]

    centres = np.arange(n_bars) * steps_per_bar + (steps_per_bar - 1) / 2
    stacked = np.zeros(n_bars)
    for height, label, colour in zip(heights, labels, CAUSE_COLOURS, strict=False):
        drawn = height > 0
        ax.bar(centres[drawn], height[drawn], 0.85 * steps_per_bar, bottom=stacked[drawn], color=colour, label=label)
        stacked = stacked + height

    left = -0.6 - steps_per_bar / 10
    right = max(centres[-1] + 0.6 * steps_per_bar, 4.6)  # Steps 0 to 4 always show, so that one bar is not a slab.
    ax.set(xlabel="step", xlim=(left, right), ylim=(0, 1.05 * stacked.max()))
    ax.set_ylabel("episodes" if steps_per_bar == 1 else f"episodes in {steps_per_bar:,} steps")
    integer_ticks(ax.xaxis)
    integer_ticks(ax.yaxis)
    add_legend(ax, columns=1)
    return ax


def plot_horizon(result: Plottable, ax: Axes | None = None, *, states: ArrayLike | None = None) -> Axes:
    """Draw the probability of success for each shorter horizon: as counted in the episodes, and as estimated.

    For a ``Spec``, it draws the share of the episodes that had not failed by each step.

    Args:
        result: A certificate, a survey, or a safety function.
        ax: The axis to draw on; by default, that of a new pyplot figure.
        states: For a bare safety function, the ``(n, d)`` starts to average over; by default, its log's states.

    Returns:
        The axis that was drawn on.

    Raises:
        ArgumentError: If the result has no episodes, and its spec or its data allow no estimated curve.
    """
    data = plot_data_of(result, states)
    horizon = data.encoded_spec["horizon"]
    curves = _observed_curves(data)
    estimate = data.estimate_by_horizon
    if not curves and estimate is None:
        raise ArgumentError(
            f"There is no curve against the horizon. Without episodes, it takes a ReachAvoid with no tube, a horizon "
            f"of at most {MAX_CURVE_HORIZON:,}, and data that cover the starts."
        )
    ax = prepare_axes(ax)
    is_short = horizon <= MAX_MARKED_STEPS
    for curve in curves:
        ax.plot(
            curve.steps,
            curve.shares,
            color=curve.colour,
            label=curve.label,
            marker="o" if is_short else "",
            markersize=3.5,
            drawstyle="default" if is_short else "steps-post",
        )
    if estimate is not None:
        label = "contradicted estimate" if data.warning else "estimated success"
        marker = "s" if horizon == 0 else ""  # A line through one point would not show.
        ax.plot(estimate, "--", color=ORANGE, label=label, marker=marker)

    lowest = min(min(np.asarray(line.get_ydata()).min() for line in ax.lines), _HIGHEST_AXIS_START)
    padding = 0.05 * (1 - lowest)
    ax.set_ylim(lowest - padding, 1 + padding)
    if data.is_formula:
        ax.set(xlabel="step", ylabel="share of episodes")
    else:
        ax.set(xlabel="horizon, in steps", ylabel="probability")
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.grid(axis="y", color=GREY, alpha=0.25)
    integer_ticks(ax.xaxis)
    if horizon > MAX_CURVE_HORIZON and _fails_early(data, horizon):
        ax.set_xscale("symlog", linthresh=1)
        ax.set_xlim(0, horizon)
    add_legend(ax)
    return ax


def _fails_early(data: PlotData, horizon: int) -> bool:
    """Whether the failures of some cause would all lie on the left edge of a linear axis."""
    return any(0 < _LOG_SCALE_RATIO * np.median(cause.steps) < horizon for cause in failure_causes(data.endings))


def _observed_curves(data: PlotData) -> list[_ObservedCurve]:
    """The curves that the counts of endings give."""
    n_episodes = sum(ending.count for ending in data.endings)
    if not n_episodes:
        return []
    spec = data.encoded_spec
    horizon = spec["horizon"]
    # A curve changes only at the step of an ending, or at the next.
    changes = [min(ending.step + delay, horizon) for ending in data.endings for delay in (0, 1)]
    first_steps = range(min(horizon, MAX_MARKED_STEPS))
    steps = thinned(np.unique([*first_steps, *changes, horizon]), _MAX_CURVE_POINTS)

    def cumulative_share(events: list[tuple[int, int]]) -> np.ndarray:
        """From pairs of a step and a count, the share of all episodes that is counted by each of ``steps``."""
        event_steps, counts = np.array(sorted([(0, 0), *events])).T
        return np.cumsum(counts)[event_steps.searchsorted(steps, "right") - 1] / n_episodes

    unsuccessful = [ending for ending in data.endings if ending.outcome != "success"]
    if data.is_formula:
        failed = cumulative_share([(ending.step, ending.count) for ending in unsuccessful])
        return [_ObservedCurve("not yet failed", BLUE, steps, 1 - failed)]

    unsafe = [(ending.step, ending.count) for ending in unsuccessful if ending.reason.startswith(_UNSAFE_REASONS)]
    safe_curve = _ObservedCurve("not yet unsafe", GREEN, steps, 1 - cumulative_share(unsafe))
    if spec.get("target") is None:
        # An episode that ended safely at step k still meets a horizon of k, and misses one of k + 1.
        ended_early = [
            (ending.step + 1, ending.count) for ending in unsuccessful if not ending.reason.startswith(_UNSAFE_REASONS)
        ]
        success_curve = _ObservedCurve(
            "episodes that succeeded", BLUE, steps, 1 - cumulative_share(unsafe + ended_early)
        )
        return [safe_curve, success_curve] if ended_early else [success_curve]  # Otherwise the two are equal.

    succeeded = cumulative_share([(end.step, end.count) for end in data.endings if end.outcome == "success"])
    # Episodes are checked against a terminal target at the last step only, which gives one point.
    known = slice(None) if spec["hitting"] == "first" else slice(-1, None)
    return [safe_curve, _ObservedCurve("episodes that succeeded", BLUE, steps[known], succeeded[known])]
