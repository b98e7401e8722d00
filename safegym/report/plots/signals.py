"""The signals of a violated clause along one episode: the quantities that its formula tests, step by step."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes

from safegym.certification.certificate import Certificate
from safegym.errors import ArgumentError
from safegym.report.plots.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    add_legend,
    integer_ticks,
    plain_label,
    prepare_axes,
)
from safegym.rollouts import Failure
from safegym.specs import Violation
from safegym.specs.thresholds import as_threshold

MAX_PANELS = 6
"""More signals than this would not fit on a screen."""

_MAX_MARKED_STEPS = 40
"""Up to this many steps, each has a marker."""
_LIMIT_COLOURS = (PURPLE, GREEN, GREY)
_TITLE_WIDTH = 52
_LEGEND_WIDTH = 42
"""The characters that fit in a title, and in one row of a legend."""
_LEGEND_ROW_POINTS = 13
_TITLE_GAP_POINTS = 6


@dataclass
class SignalPanel:
    """One signal, drawn on an axis of its own.

    Attributes:
        title: The term, or the condition.
        kind: Whether ``values`` are those of a term, the margins of a condition, or its truth as 0 and 1.
        values: ``(steps + 1,)`` the signal at each step.
        limits: Each threshold that the clause compares it with, by its label in the legend.
    """

    title: str
    kind: Literal["term", "margin", "truth"]
    values: np.ndarray
    limits: dict[str, float] = field(default_factory=dict)


def panels_of(violation: Violation) -> list[SignalPanel]:
    """A panel for each condition of the violated clause. Thresholds on the same term share a panel."""
    panels: dict[str, SignalPanel] = {}
    for text, margins in violation.signals.items():
        threshold = as_threshold(text)
        if threshold is not None:  # Such as abs(angle) < 0.2: the term is drawn, in its own units.
            panel = panels.setdefault(threshold.term, SignalPanel(threshold.term, "term", threshold.values(margins)))
            side = "below" if threshold.is_upper else "above"
            panel.limits[f"{side} {threshold.limit:.4g}"] = threshold.limit
        elif np.isfinite(margins).any():
            panels[f"margin of {text}"] = SignalPanel(f"margin of {text}", "margin", margins, {"boundary": 0.0})
        else:  # Such as terminated, whose margin is +∞ or -∞.
            truth = np.where(np.isnan(margins), np.nan, margins > 0)
            panels[f"truth of {text}"] = SignalPanel(text, "truth", truth)
    return list(panels.values())


def first_failure_by_clause(cert: Certificate) -> dict[str, Failure]:
    """For the name of each clause, the first failing episode whose signals the certificate holds."""
    found: dict[str, Failure] = {}
    for failure in cert.counterexamples:
        if failure.violation is not None and failure.violation.signals:
            found.setdefault(failure.violation.clause, failure)
    return found


def plot_signals(result: Any, ax: Axes | None = None, *, clause: str | None = None) -> Axes:
    """Draw each signal of a violated clause with its thresholds, and mark the steps that triggered and violated it.

    Args:
        result: A certificate of a ``Spec``, one of its counterexamples, or what ``replay`` returned.
        ax: A subplot, whose place is divided among up to six signals; by default, that of a new pyplot figure.
        clause: For a certificate, the name of the clause; by default, that of its first failure.

    Returns:
        The axis of the first signal. The others are in the same figure.

    Raises:
        ArgumentError: If the result holds no signals of the clause, if ``clause`` is given with a single episode, or
            if there are several signals and ``ax`` is not a subplot.
    """
    violation = _violation_of(result, clause)
    panels = panels_of(violation)[:MAX_PANELS]
    axes = _stacked_axes(prepare_axes(ax), len(panels))
    for panel, panel_ax in zip(panels, axes, strict=True):
        _draw_panel(panel_ax, panel)
        _mark_trigger_and_violation(panel_ax, violation)
        _add_title(panel_ax, panel.title)
        panel_ax.tick_params(labelbottom=panel_ax is axes[-1])
    last_step = len(panels[0].values) - 1
    padding = 0.03 * last_step + 0.3  # So that a line at the first or the last step clears the frame.
    axes[-1].set(xlabel="step", xlim=(-padding, last_step + padding))
    integer_ticks(axes[-1].xaxis)
    return axes[0]


def _violation_of(result: Any, clause: str | None) -> Violation:
    if isinstance(result, Certificate):
        found = first_failure_by_clause(result)
        if clause is not None and clause not in found:
            kept = ", ".join(map(repr, found)) or "none"
            raise ArgumentError(f"The certificate holds no signals of the clause {clause!r}. It has those of: {kept}.")
        result = next(iter(found.values()), None) if clause is None else found[clause]
    elif clause is not None:
        raise ArgumentError("clause= goes with a certificate. One episode has the signals of one clause; leave it out.")
    violation: Violation | None = getattr(result, "violation", None)
    if violation is None or not violation.signals:
        raise ArgumentError(
            "This result holds no signals of a violated clause. Give the certificate of a Spec that some episode "
            "failed, or replay(certificate, episode) for such an episode."
        )
    return violation


def _stacked_axes(ax: Axes, count: int) -> list[Axes]:
    """``ax`` and further axes below it, which together fill its place."""
    if count == 1:
        return [ax]
    place = ax.get_subplotspec()
    if place is None:
        raise ArgumentError("The clause has several signals, and this axis cannot be divided. Give a subplot.")
    grid = place.subgridspec(count, 1)
    ax.set_subplotspec(grid[0])
    return [ax, *(prepare_axes(ax.figure.add_subplot(grid[row], sharex=ax)) for row in range(1, count))]


def _draw_panel(ax: Axes, panel: SignalPanel) -> None:
    style: dict[str, Any] = {
        "color": BLUE,
        "marker": "o" if len(panel.values) <= _MAX_MARKED_STEPS else "",
        "markersize": 3,
    }
    if panel.kind == "truth":
        ax.plot(panel.values, drawstyle="steps-mid", **style)
        ax.set(yticks=[0, 1], yticklabels=["false", "true"], ylim=(-0.2, 1.2))
    else:
        ax.plot(np.where(np.isfinite(panel.values), panel.values, np.nan), **style)
        _mark_lone_values(ax, panel.values)
    for number, (label, level) in enumerate(panel.limits.items()):
        ax.axhline(level, color=_LIMIT_COLOURS[number % len(_LIMIT_COLOURS)], linestyle="--", lw=1.2, label=label)
    if panel.kind == "margin":
        _shade(ax, panel.values == np.inf, GREEN, "+∞")
        _shade(ax, panel.values == -np.inf, RED, "-∞")


def _add_title(ax: Axes, title: str) -> None:
    """Add the legend, and the title above it."""
    labels = ax.get_legend_handles_labels()[1]
    columns = 4 if sum(map(len, labels)) <= _LEGEND_WIDTH else 2
    add_legend(ax, columns=columns)
    above_legend = _TITLE_GAP_POINTS + _LEGEND_ROW_POINTS * math.ceil(len(labels) / columns)
    ax.set_title(plain_label(title, _TITLE_WIDTH), loc="left", fontsize="small", weight="bold", pad=above_legend)


def _mark_lone_values(ax: Axes, values: np.ndarray) -> None:
    """Mark each finite value whose two neighbours are not, since a line would not show it."""
    finite = np.pad(np.isfinite(values), 1)
    steps = np.flatnonzero(finite[1:-1] & ~finite[:-2] & ~finite[2:])
    if len(steps):
        ax.plot(steps, values[steps], "o", color=BLUE, markersize=3)


def _shade(ax: Axes, is_shaded: np.ndarray, colour: str, label: str) -> None:
    """Shade each run of steps at which the ``(steps + 1,)`` booleans are true."""
    changes = np.flatnonzero(np.diff(is_shaded, prepend=False, append=False))
    runs = changes.reshape(-1, 2)  # Each row is the first step of a run, and the first after it.
    if len(runs):
        spans = [(first - 0.5, end - first) for first, end in runs.tolist()]
        ax.broken_barh(spans, (0, 1), transform=ax.get_xaxis_transform(), color=colour, alpha=0.15, lw=0, label=label)


def _mark_trigger_and_violation(ax: Axes, violation: Violation) -> None:
    if violation.triggered is not None and violation.triggered != violation.violated:
        ax.axvline(violation.triggered, color=ORANGE, linestyle=":", linewidth=2, zorder=1, label="triggered")
    ax.axvline(violation.violated, color=RED, zorder=1, label="violated")
