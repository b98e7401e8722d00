"""How sure the numbers are: a certificate's bounds, and its estimate against its episodes."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from safegym.certification.certificate import Certificate
from safegym.errors import ArgumentError
from safegym.report.plots.style import BLUE, GREY, ORANGE, add_legend, draw_interval_bar, prepare_axes

_BOUNDS_PADDING = 0.6
"""The space on either side of the bounds and the threshold, as a share of their span."""
_MIN_PADDING = 1e-9
"""Keeps the axis from collapsing where the two bounds are equal."""
_HIGHEST_AXIS_START = 0.95
"""The calibration plot shows at least this to 1, so that tiny differences near 1 do not look large."""


def plot_bounds(cert: Certificate, ax: Axes | None = None) -> Axes:
    """Draw the interval between a certificate's two bounds, beside its threshold.

    Args:
        cert: What ``certify`` or ``certify_log`` returned, or ``Certificate.load`` read.
        ax: The axis to draw on; by default, that of a new pyplot figure.

    Returns:
        The axis that was drawn on.

    Raises:
        ArgumentError: If ``cert`` is not a certificate.
    """
    _require_certificate(cert)
    ax = prepare_axes(ax)
    draw_interval_bar(ax, cert.lower, cert.upper, cert.verdict)
    shown = [cert.lower, cert.upper]
    if cert.threshold is not None:
        ax.axvline(cert.threshold, color=GREY, linestyle="--", linewidth=2, label=f"threshold {cert.threshold}")
        shown.append(cert.threshold)
    padding = max(_BOUNDS_PADDING * (max(shown) - min(shown)), _MIN_PADDING)
    ax.set_xlim(max(min(shown) - padding, 0), min(max(shown) + padding, 1))
    ax.set_xlabel("probability of success")
    add_legend(ax)
    return ax


def plot_calibration(cert: Certificate, ax: Axes | None = None) -> Axes:
    """Draw the reliability diagram of a certificate's estimate.

    Held-out starts are grouped by their estimated probability of success. Each group is a point: its mean estimate
    against the share of its episodes that succeeded. A calibrated estimate lies on the diagonal.

    Args:
        cert: A certificate that has an estimate.
        ax: The axis to draw on; by default, that of a new pyplot figure.

    Returns:
        The axis that was drawn on.

    Raises:
        ArgumentError: If ``cert`` is not a certificate, or has no estimate.
    """
    _require_certificate(cert)
    if cert.estimate is None:
        raise ArgumentError(f"This certificate has no estimate to check. {cert.skipped or 'Run it with one.'}")
    ax = prepare_axes(ax)
    groups = cert.estimate.calibration
    estimates = [group.estimate for group in groups]
    estimate_lows = [group.low for group in groups]
    estimate_highs = [group.high for group in groups]
    success_rates = [group.successes / group.episodes for group in groups]
    rate_lowers, rate_uppers = np.array([group.bounds() for group in groups]).T

    ax.plot([0, 1], [0, 1], ":", color=GREY, label="perfect agreement")
    ax.hlines(success_rates, estimate_lows, estimate_highs, color=ORANGE, label="interval of the estimate")
    ax.vlines(estimates, rate_lowers, rate_uppers, color=BLUE, label="bounds from the episodes")
    ax.plot(estimates, success_rates, "o", color=BLUE, markersize=5, label="a group of starts")

    lowest = min(rate_lowers.min(), min(estimate_lows), _HIGHEST_AXIS_START)
    padding = 0.04 * (1 - lowest)
    limits = (lowest - padding, 1 + padding)
    ax.set(xlim=limits, ylim=limits, xlabel="estimated probability of success", ylabel="share that succeeded")
    add_legend(ax)
    return ax


def _require_certificate(cert: object) -> None:
    if not isinstance(cert, Certificate):
        raise ArgumentError(f"This plot takes a certificate, not a {type(cert).__name__}. Give what certify returned.")
