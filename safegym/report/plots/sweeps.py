"""The plot of a sweep: a curve over one parameter, or a heat map over two."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from safegym.certification.sweeps.result import Sweep
from safegym.errors import ArgumentError
from safegym.report.plots.style import GREY, VERDICT_COLOURS, add_legend, plain_label, prepare_axes
from safegym.rollouts.sources.description import show

_MARKERS = {"certified": "o", "refuted": "X", "inconclusive": "D", None: "o"}
"""A verdict has a shape as well as a colour."""
_MOST_TICKS = 12
_TICK_WIDTH = 12


def plot_sweep(result: Sweep, ax: Axes | None = None, *, parameters: str | Sequence[str] | None = None) -> Axes:
    """Draw the bounds against one parameter, or the lower bound over two.

    Where the sweep has further parameters, each place shows its worst point: the one with the least lower bound.

    Args:
        result: What ``sweep`` returned, or ``Sweep.load`` read.
        ax: The axis to draw on; by default, that of a new pyplot figure.
        parameters: One or two keys of ``result.over``; by default the first two.

    Returns:
        The axis that was drawn on.

    Raises:
        ArgumentError: If ``result`` is not a sweep, or has no such parameters.
    """
    if not isinstance(result, Sweep):
        raise ArgumentError(f"This plot takes what sweep returned, not a {type(result).__name__}.")
    keys = [parameters] if isinstance(parameters, str) else list(parameters or list(result.over)[:2])
    if len(keys) > 2 or len(set(keys) & result.over.keys()) < len(keys):
        raise ArgumentError(f"parameters is {parameters!r:.60}. Give one or two of: {', '.join(result.over)}.")
    ax = prepare_axes(ax)
    worst = _worst_points(result, keys)
    if len(keys) == 1:
        _draw_curve(result, keys[0], worst, ax)
    else:
        _draw_heat_map(result, keys, worst, ax)
    return ax


def _worst_points(result: Sweep, keys: list[str]) -> dict[tuple[int, ...], Any]:
    """For each combination of indices along ``keys``, the certificate with the worst verdict and lower bound."""
    axes = [list(result.over).index(key) for key in keys]
    indices = np.ndindex(*map(len, result.over.values()))
    points = list(zip(indices, result.certificates, strict=False))  # an interrupted sweep has fewer certificates
    points.sort(key=lambda point: (point[1].verdict != "refuted", point[1].lower), reverse=True)
    return {tuple(index[axis] for axis in axes): cert for index, cert in points}


def _draw_curve(result: Sweep, key: str, worst: dict[tuple[int, ...], Any], ax: Axes) -> None:
    values = result.over[key]
    is_numeric = all(type(value) in (int, float) for value in values) and np.isfinite(values).all()
    positions = values if is_numeric else range(len(values))
    for (index,), cert in worst.items():
        colour = VERDICT_COLOURS[cert.verdict]
        ax.vlines(positions[index], cert.lower, cert.upper, color=colour, linewidth=2)
        ax.plot(positions[index], cert.successes / max(cert.episodes, 1), _MARKERS[cert.verdict], color=colour)
    if result.threshold is not None:
        ax.axhline(result.threshold, color=GREY, linestyle="--", label=f"threshold {result.threshold}")
    if not is_numeric:
        ax.set_xticks(*_ticks(key, values))
    ax.set(xlabel=plain_label(key), ylabel="probability of success")
    add_legend(ax, _verdict_handles(worst))


def _draw_heat_map(result: Sweep, keys: list[str], worst: dict[tuple[int, ...], Any], ax: Axes) -> None:
    across, up = keys
    lower = np.full((len(result.over[up]), len(result.over[across])), np.nan)
    for (column, row), cert in worst.items():
        lower[row, column] = cert.lower
    image = ax.imshow(lower, origin="lower", aspect="auto", cmap="cividis", vmin=0, vmax=1)
    size = min(60, 4000 / lower.size)
    for verdict in {cert.verdict for cert in worst.values()} - {None}:
        columns, rows = np.array([place for place, cert in worst.items() if cert.verdict == verdict]).T
        ax.scatter(columns, rows, size, VERDICT_COLOURS[verdict], marker=_MARKERS[verdict], edgecolors="white")
    ax.set_xticks(*_ticks(across, result.over[across]))
    ax.set_yticks(*_ticks(up, result.over[up]))
    ax.set(xlabel=plain_label(across), ylabel=plain_label(up))
    ax.figure.colorbar(image, ax=ax, label="lower bound on success")
    add_legend(ax, _verdict_handles(worst), columns=3)


def _ticks(key: str, values: list[Any]) -> tuple[range, list[str]]:
    """The positions and the labels of an axis whose values are evenly spaced, whatever they are."""
    positions = range(0, len(values), 1 + (len(values) - 1) // _MOST_TICKS)
    texts = [f"{value:.4g}" if isinstance(value, float) else show(key, value) for value in values]
    return positions, [plain_label(texts[position], _TICK_WIDTH) for position in positions]


def _verdict_handles(worst: dict[tuple[int, ...], Any]) -> list[Line2D]:
    present = {cert.verdict for cert in worst.values()}
    return [
        Line2D([], [], linestyle="", marker=marker, color=VERDICT_COLOURS[verdict], label=verdict)
        for verdict, marker in _MARKERS.items()
        if verdict is not None and verdict in present
    ]
