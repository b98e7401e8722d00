"""What the plots share. Their colours read on white and on black, and differ to colour-blind eyes."""

from __future__ import annotations

from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

BLUE = "#3b82d0"
RED = "#dc4c3e"
ORANGE = "#d98a14"
GREEN = "#12a074"
PURPLE = "#a56bd1"
GREY = "#8a9099"

VERDICT_COLOURS = {"certified": GREEN, "refuted": RED, "inconclusive": ORANGE, None: BLUE}
AXIS_LABEL_WIDTH = 36
"""The characters that fit along an axis."""
MAX_MARKED_STEPS = 30
"""A curve of up to this many steps has a marker at each. More would merge."""
PROBABILITY_LIMITS = (-0.04, 1.04)
"""An axis of probabilities, with room for a line at 0 or 1."""

_ROUND_STEPS = (1, 2, 5, 10)
"""Ticks are spaced by one of these times a power of ten."""


def prepare_axes(ax: Axes | None) -> Axes:
    """Return ``ax``, or the axis of a new pyplot figure, without its top and right borders."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plain_label(text: str, width: int = 44) -> str:
    """Make a user's text a label: one line of at most ``width`` characters, which is never parsed as mathtext."""
    line = "".join(letter if letter.isprintable() else " " for letter in text)
    if len(line) > width:
        line = line[: width - 1] + "…"
    return line.replace("$", r"\$")


def add_legend(ax: Axes, extra_handles: Sequence[Artist] = (), columns: int = 2) -> None:
    """Put the legend above the plot, where it hides nothing. ``extra_handles`` follow the labelled artists."""
    labelled, _ = ax.get_legend_handles_labels()
    handles = [*labelled, *extra_handles]
    if not handles:
        return
    ax.legend(
        handles=handles,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=columns,
        frameon=False,
        fontsize="small",
        handlelength=1.5,
        handletextpad=0.5,
        borderaxespad=0.3,
        borderpad=0,
        columnspacing=1.1,
    )


def integer_ticks(axis: Axis) -> None:
    """Put ticks at integers only, and fewer of them where the labels are long."""
    has_long_labels = max(abs(end) for end in axis.get_view_interval()) >= 10_000
    max_intervals = 4 if has_long_labels else 7
    axis.set_major_locator(MaxNLocator(max_intervals, integer=True, min_n_ticks=1, steps=_ROUND_STEPS))
    axis.set_major_formatter("{x:,.0f}")


def draw_interval_bar(ax: Axes, lower: float, upper: float, verdict: str | None) -> None:
    """Draw one horizontal bar between two bounds, in the verdict's colour, on an axis with no vertical scale."""
    colour = VERDICT_COLOURS[verdict]
    ax.barh(0, upper - lower, height=0.8, left=lower, color=colour, edgecolor=colour, label="between the bounds")
    ax.set(ylim=(-1, 1), yticks=[])
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=_ROUND_STEPS))
    ax.ticklabel_format(axis="x", useOffset=False)
    ax.spines["left"].set_visible(False)
