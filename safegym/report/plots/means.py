"""The plots of a bound on a mean: its bounds beside its limits, and the totals of its episodes."""

from __future__ import annotations

from matplotlib.axes import Axes

from safegym.certification.means.bound import MeanBound
from safegym.certification.means.wording import number
from safegym.errors import ArgumentError
from safegym.report.plots.style import BLUE, GREY, PURPLE, add_legend, draw_interval_bar, plain_label, prepare_axes


def plot_mean_bounds(bound: MeanBound, ax: Axes | None = None) -> Axes:
    """Draw the interval between the two bounds on a mean, beside its ``budget`` and ``at_least``.

    Args:
        bound: What ``certify_mean`` returned, or ``MeanBound.load`` read.
        ax: The axis to draw on; by default, that of a new pyplot figure.

    Returns:
        The axis that was drawn on.

    Raises:
        ArgumentError: If ``bound`` is not a ``MeanBound``.
    """
    _require_mean_bound(bound)
    ax = prepare_axes(ax)
    draw_interval_bar(ax, bound.lower, bound.upper, bound.verdict)
    _draw_limits(bound, ax)
    ax.use_sticky_edges = False  # Otherwise the bar would touch the left edge, whatever the margins.
    ax.margins(x=0.3)
    ax.set_xlabel("mean total" if bound.tail is None else "mean total of the tail")
    add_legend(ax)
    return ax


def plot_totals(bound: MeanBound, ax: Axes | None = None) -> Axes:
    """Draw the histogram of the episodes' totals, on a log scale so that a rare outcome shows.

    Args:
        bound: What ``certify_mean`` returned, or ``MeanBound.load`` read.
        ax: The axis to draw on; by default, that of a new pyplot figure.

    Returns:
        The axis that was drawn on.

    Raises:
        ArgumentError: If ``bound`` is not a ``MeanBound``, or holds no histogram.
    """
    _require_mean_bound(bound)
    if bound.histogram is None:
        raise ArgumentError("This result holds no totals: no episode was decided, or its file is of version 1.")
    ax = prepare_axes(ax)
    ax.stairs(bound.histogram.counts, bound.histogram.edges, fill=True, color=BLUE)
    ax.axvline(bound.mean, color=GREY, label="sample mean")
    if bound.tail_mean is not None:
        ax.axvline(bound.tail_mean, color=PURPLE, label="sample mean of the tail")
    _draw_limits(bound, ax)
    ax.set(yscale="log", xlabel=plain_label(f"total of {bound.term}"), ylabel="number of episodes")
    ax.set_ylim(bottom=0.5)  # A bar of one episode then has a height.
    add_legend(ax)
    return ax


def _draw_limits(bound: MeanBound, ax: Axes) -> None:
    if bound.at_least is not None:
        ax.axvline(bound.at_least, color=GREY, linestyle="--", linewidth=2, label=f"at least {number(bound.at_least)}")
    if bound.budget is not None:
        ax.axvline(bound.budget, color=GREY, linestyle=":", linewidth=2, label=f"budget {number(bound.budget)}")


def _require_mean_bound(bound: object) -> None:
    if not isinstance(bound, MeanBound):
        raise ArgumentError(f"This plot takes what certify_mean returned, not a {type(bound).__name__}.")
