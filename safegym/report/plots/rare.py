"""The curve of a rare-failure estimate: the probability that an episode comes within each margin of failing."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from safegym.errors import ArgumentError
from safegym.report.plots.style import BLUE, GREY, RED, add_legend, prepare_axes
from safegym.search.result import Risk

_AXIS_LABELS = {
    "margin": "margin",
    "distance": "distance from the unsafe set, in deviations",
    "score": "least score of an episode",
    "safety function": "−log of the greatest risk along an episode",
    "extremes": "minus the most extreme state, in deviations",
}
_ZERO_AT_FAILURE = ("margin", "distance", "safety function")


def plot_levels(risk: Risk, ax: Axes | None = None) -> Axes:
    """Draw the estimated probability of each level against its score, and the estimate of failure with its interval.

    Args:
        risk: What ``estimate_risk`` returned, or ``Risk.load`` read.
        ax: The axis to draw on; by default, that of a new pyplot figure.

    Returns:
        The axis that was drawn on.

    Raises:
        ArgumentError: If ``risk`` is not such a result.
    """
    if not isinstance(risk, Risk):
        raise ArgumentError(f"This plot takes what estimate_risk returned, not a {type(risk).__name__}.")
    ax = prepare_axes(ax)
    levels = np.array([level for level in risk.levels if np.isfinite(level.score)]).reshape(-1, 2)
    ax.plot(*levels.T, "o-", color=BLUE, label="levels")
    ax.axhline(risk.bound, color=GREY, linestyle="--", label="sound bound")
    if risk.probability is not None and risk.guide in _ZERO_AT_FAILURE:
        errors = [[risk.probability - risk.low], [risk.high - risk.probability]]
        ax.errorbar([0], [risk.probability], errors, fmt="X", color=RED, capsize=4, label="failure")
    elif risk.probability is not None:
        ax.axhspan(risk.low, risk.high, color=RED, alpha=0.25, linewidth=0, label="failure")
    ax.set(yscale="log", xlabel=_AXIS_LABELS[risk.guide], ylabel="probability of at most that")
    add_legend(ax, columns=3)
    return ax
