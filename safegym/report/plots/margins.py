"""The histogram of margins: how far a certificate's episodes were from the other outcome."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from safegym.certification.certificate import Certificate
from safegym.errors import ArgumentError
from safegym.report.plots.style import BLUE, GREY, RED, add_legend, prepare_axes

_BINS = 30


def plot_margins(cert: Certificate, ax: Axes | None = None) -> Axes:
    """Draw the histogram of the finite margins in ``cert.margins``, on a log scale so that one near miss shows.

    A margin is the robustness of signal temporal logic: positive for a success, and negative for a failure.

    Args:
        cert: A certificate whose spec compares numbers.
        ax: The axis to draw on; by default, that of a new pyplot figure.

    Returns:
        The axis that was drawn on.

    Raises:
        ArgumentError: If ``cert`` is not a certificate, or no margin is finite, as for ``not terminated``.
    """
    if not isinstance(cert, Certificate):
        raise ArgumentError(f"This plot takes a certificate, not a {type(cert).__name__}.")
    margins = cert.margins[np.isfinite(cert.margins)]
    if not len(margins):
        raise ArgumentError("No episode has a finite margin. It takes a spec that compares numbers, such as x[0] < 1.")
    ax = prepare_axes(ax)
    span = np.ptp(np.append(margins, 0)) or 1
    bin_width = span / _BINS
    # Each side is binned outwards from 0, so that no bar mixes successes and failures.
    for sign, colour, label in ((-1, RED, "failed"), (1, BLUE, "succeeded")):
        distances = sign * margins[sign * margins > 0]
        if len(distances):
            counts = np.bincount(np.minimum(distances // bin_width, _BINS - 1).astype(int))
            filled = np.flatnonzero(counts)
            ax.bar(sign * (filled + 0.5) * bin_width, counts[filled], bin_width, color=colour, label=label)
    ties = np.count_nonzero(margins == 0)
    if ties:
        ax.plot(0, ties, "D", color=GREY, label="exactly 0")
    ax.axvline(0, color=GREY, linewidth=1)
    ax.set(yscale="log", xlabel="margin", ylabel="number of episodes")
    ax.set_ylim(0.5, max(ax.get_ylim()[1], 10))  # A bar of one episode has a height, and two ticks show.
    ax.locator_params(axis="x", nbins=6)
    ax.yaxis.set_major_formatter("{x:,.0f}")
    ax.tick_params(axis="y", which="minor", labelleft=False)
    add_legend(ax, columns=3)
    return ax
