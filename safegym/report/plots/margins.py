"""How far a certificate's episodes were from the other verdict."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from safegym.certification.certificate import Certificate
from safegym.errors import ArgumentError
from safegym.report.plots.style import BLUE, GREY, RED, legend, own_or_new

BARS = 30


def plot_margins(cert: Certificate, ax: Axes | None = None) -> Axes:
    """Draw the histogram of the finite margins in ``cert.margins``, on a log scale so that a rare one shows."""
    if not isinstance(cert, Certificate):
        raise ArgumentError(f"This plot takes a certificate, not a {type(cert).__name__}.")
    margins = cert.margins[np.isfinite(cert.margins)]
    if not len(margins):
        raise ArgumentError("No episode has a finite margin. It takes a spec that compares numbers, such as x[0] < 1.")
    ax = own_or_new(ax)
    width = np.ptp(np.append(margins, 0)) / BARS or 1 / BARS
    for sign, colour, label in ((-1, RED, "failed"), (1, BLUE, "succeeded")):
        sizes = margins[sign * margins > 0] * sign
        if len(sizes):
            counts = np.bincount(np.minimum(sizes // width, BARS - 1).astype(int))  # no bar spans 0
            bars = np.flatnonzero(counts)
            ax.bar(sign * (bars + 0.5) * width, counts[bars], width, color=colour, label=label)
    if ties := np.count_nonzero(margins == 0):
        ax.plot(0, ties, "D", color=GREY, label="exactly 0")
    ax.axvline(0, color=GREY, linewidth=1)
    ax.set(yscale="log", xlabel="margin", ylabel="number of episodes")
    ax.set_ylim(0.5, max(ax.get_ylim()[1], 10))
    ax.locator_params(axis="x", nbins=6)
    ax.yaxis.set_major_formatter("{x:,.0f}")
    ax.tick_params(axis="y", which="minor", labelleft=False)
    legend(ax, columns=3)
    return ax
