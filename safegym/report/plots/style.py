"""What the plots share. Their colours read on white and on black, and differ to colour-blind eyes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

BLUE, RED, ORANGE, GREEN, PURPLE, GREY = "#3b82d0", "#dc4c3e", "#d98a14", "#12a074", "#a56bd1", "#8a9099"


def own_or_new(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def literal(text: str, width: int = 44) -> str:
    """A user's text as a label: on one short line, and never read as mathematics."""
    line = "".join(letter if letter.isprintable() else " " for letter in text)
    return (line if len(line) <= width else line[: width - 1] + "…").replace("$", r"\$")


def legend(ax: Axes, extra: Sequence[Any] = (), columns: int = 2) -> None:
    """Above the plot, where it hides nothing."""
    if handles := [*ax.get_legend_handles_labels()[0], *extra]:
        spacing: dict[str, Any] = {"borderaxespad": 0.3, "borderpad": 0, "columnspacing": 1.1, "handletextpad": 0.5}
        place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": columns, "handlelength": 1.5}
        ax.legend(handles=handles, frameon=False, fontsize="small", **place, **spacing)


def whole_ticks(axis: Any) -> None:
    most = 7 if max(map(abs, axis.get_view_interval())) < 10_000 else 4
    axis.set_major_locator(MaxNLocator(most, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axis.set_major_formatter("{x:,.0f}")
