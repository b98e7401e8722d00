"""The curves of a training: the return, the risk and the multiplier against the steps."""

from __future__ import annotations

from matplotlib.axes import Axes

from safegym.errors import ArgumentError
from safegym.report.plots.style import BLUE, GREEN, GREY, PURPLE, RED, add_legend, integer_ticks, prepare_axes
from safegym.training.result import Training

CURVES = {
    "return": ("mean return", BLUE),
    "risk": ("share of episodes that failed", RED),
    "multiplier": ("price of a failure", PURPLE),
}
"""The label and the colour of each column of the history."""


def plot_training(result: Training, ax: Axes | None = None, *, curve: str = "risk") -> Axes:
    """Draw one curve of a training, and mark the checkpoint that was chosen.

    Args:
        result: What ``train`` returned.
        ax: The axis to draw on; by default, that of a new pyplot figure.
        curve: ``"return"``, ``"risk"`` or ``"multiplier"``.

    Returns:
        The axis that was drawn on.

    Raises:
        ArgumentError: If ``result`` is not a training, or there is no such curve.
    """
    if not isinstance(result, Training) or curve not in CURVES:
        raise ArgumentError(f"This plot takes what train returned, and one of these curves: {', '.join(CURVES)}.")
    ax = prepare_axes(ax)
    label, colour = CURVES[curve]
    history = result.history[1:] if curve == "multiplier" else result.history  # there is none before the first step
    ax.plot(history["step"], history[curve], color=colour)
    ax.axvline(result.step, color=GREEN if result.certified else GREY, label="chosen checkpoint")
    if curve == "risk":
        allowed = 1 - (result.certificate.threshold or 0)
        ax.axhline(allowed, color=GREY, linestyle="--", label=f"allowed {allowed:.3g}")
        ax.axhline(result.aim, color=GREY, linestyle=":", label=f"aim {result.aim:.3g}")
        ax.set_yscale("symlog", linthresh=allowed)
        ax.set_ylim(0, 1.2)
    elif curve == "multiplier":
        ax.set_yscale("log")
    ax.set(xlabel="steps of training", ylabel=label)
    integer_ticks(ax.xaxis)
    add_legend(ax, columns=3)
    return ax
