"""How sure the numbers are: a certificate's bounds, and its estimate against its episodes."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from safegym.certification.certificate import Certificate
from safegym.errors import ArgumentError
from safegym.report.plots.style import BLUE, GREEN, GREY, ORANGE, RED, legend, own_or_new

VERDICT_COLOURS = {"certified": GREEN, "refuted": RED, "inconclusive": ORANGE, None: BLUE}


def plot_bounds(cert: Certificate, ax: Axes | None = None) -> Axes:
    """Draw the two bounds beside the threshold."""
    _require_certificate(cert)
    ax, threshold = own_or_new(ax), cert.threshold
    ax.barh(
        0,
        cert.upper - cert.lower,
        0.8,
        cert.lower,
        color=VERDICT_COLOURS[cert.verdict],
        edgecolor=VERDICT_COLOURS[cert.verdict],
        label="between the bounds",
    )
    marks = [cert.lower, cert.upper, *([] if threshold is None else [threshold])]
    if threshold is not None:
        ax.axvline(threshold, color=GREY, linestyle="--", linewidth=2, label=f"threshold {threshold}")
    margin = max(0.6 * (max(marks) - min(marks)), 1e-9)
    ax.set_xlim(max(min(marks) - margin, 0), min(max(marks) + margin, 1))
    ax.set(ylim=(-1, 1), yticks=[], xlabel="probability of success")
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    ax.ticklabel_format(axis="x", useOffset=False)
    ax.spines["left"].set_visible(False)
    legend(ax)
    return ax


def plot_calibration(cert: Certificate, ax: Axes | None = None) -> Axes:
    """Group the starts by their estimate, and draw each group's mean against the share that succeeded."""
    _require_certificate(cert)
    if cert.estimate is None:
        raise ArgumentError(f"This certificate has no estimate to check. {cert.skipped or 'Run it with one.'}")
    ax, bins = own_or_new(ax), cert.estimate.calibration
    estimates, shares = [b.estimate for b in bins], [b.successes / b.episodes for b in bins]
    lower, upper = np.array([b.bounds() for b in bins]).T
    ax.plot([0, 1], [0, 1], ":", color=GREY, label="perfect agreement")
    ax.hlines(shares, [b.low for b in bins], [b.high for b in bins], color=ORANGE, label="interval of the estimate")
    ax.vlines(estimates, lower, upper, color=BLUE, label="bounds from the episodes")
    ax.plot(estimates, shares, "o", color=BLUE, markersize=5, label="a group of starts")
    low = min(lower.min(), min(b.low for b in bins), 0.95)
    limits = (low - 0.04 * (1 - low), 1 + 0.04 * (1 - low))
    ax.set(xlim=limits, ylim=limits, xlabel="estimated probability of success", ylabel="share that succeeded")
    legend(ax)
    return ax


def _require_certificate(cert: Any) -> None:
    if not isinstance(cert, Certificate):
        raise ArgumentError(f"This plot takes a certificate, not a {type(cert).__name__}. Give what certify returned.")
