"""A bound on a mean: its bounds beside its limits, and the totals of its episodes."""

from __future__ import annotations

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from safegym.certification.means.bound import MeanBound
from safegym.certification.means.wording import number
from safegym.errors import ArgumentError
from safegym.report.plots.bounds import VERDICT_COLOURS
from safegym.report.plots.style import BLUE, GREY, PURPLE, legend, literal, own_or_new


def plot_mean_bounds(bound: MeanBound, ax: Axes | None = None) -> Axes:
    """Draw the two bounds of ``certify_mean`` beside its limits."""
    _require_mean_bound(bound)
    ax = own_or_new(ax)
    colour = VERDICT_COLOURS[bound.verdict]
    width = bound.upper - bound.lower
    ax.barh(0, width, 0.8, bound.lower, color=colour, edgecolor=colour, label="between the bounds")
    _draw_limits(bound, ax)
    ax.use_sticky_edges = False
    ax.margins(x=0.3)
    ax.set(ylim=(-1, 1), yticks=[], xlabel="mean total" if bound.tail is None else "mean total of the tail")
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    ax.ticklabel_format(axis="x", useOffset=False)
    ax.spines["left"].set_visible(False)
    legend(ax)
    return ax


def plot_totals(bound: MeanBound, ax: Axes | None = None) -> Axes:
    """Draw the histogram of the episodes' totals, on a log scale so that a rare outcome shows."""
    _require_mean_bound(bound)
    if bound.histogram is None:
        raise ArgumentError("This result holds no totals: no episode was decided, or its file is of version 1.")
    ax = own_or_new(ax)
    ax.stairs(bound.histogram.counts, bound.histogram.edges, fill=True, color=BLUE)
    ax.axvline(bound.mean, color=GREY, label="sample mean")
    if bound.tail_mean is not None:
        ax.axvline(bound.tail_mean, color=PURPLE, label="sample mean of the tail")
    _draw_limits(bound, ax)
    ax.set(yscale="log", xlabel=literal(f"total of {bound.term}"), ylabel="number of episodes")
    ax.set_ylim(bottom=0.5)
    legend(ax)
    return ax


def _draw_limits(bound: MeanBound, ax: Axes) -> None:
    if bound.at_least is not None:
        ax.axvline(bound.at_least, color=GREY, linestyle="--", linewidth=2, label=f"at least {number(bound.at_least)}")
    if bound.budget is not None:
        ax.axvline(bound.budget, color=GREY, linestyle=":", linewidth=2, label=f"budget {number(bound.budget)}")


def _require_mean_bound(bound: Any) -> None:
    if not isinstance(bound, MeanBound):
        raise ArgumentError(f"This plot takes what certify_mean returned, not a {type(bound).__name__}.")
