"""The signals of a failing clause along one episode."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes

from safegym.certification.certificate import Certificate
from safegym.errors import ArgumentError
from safegym.report.plots.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, legend, literal, own_or_new, whole_ticks
from safegym.rollouts import Failure
from safegym.specs import Violation
from safegym.specs.thresholds import as_threshold

MOST_PANELS = 6
FEW_STEPS = 40
"""Up to so many, each step has a marker."""
_LIMIT_COLOURS = (PURPLE, GREEN, GREY)
_TITLE_WIDTH = 52
_LEGEND_WIDTH = 42
"""The characters that fit in one row."""
_LEGEND_ROW = 13
"""Its height in points."""


@dataclass
class Panel:
    """One signal.

    Attributes:
        title: The term, or the condition.
        kind: Whether ``values`` are those of a term, the margins of a condition, or its truth as 0 and 1.
        values: ``(steps + 1,)``.
        limits: The level of each test on it, by its label.
    """

    title: str
    kind: Literal["term", "margin", "truth"]
    values: np.ndarray
    limits: dict[str, float] = field(default_factory=dict)


def panels_of(violation: Violation) -> list[Panel]:
    """One for each condition of the clause. Thresholds on the same term share a panel."""
    panels: dict[str, Panel] = {}
    for text, margins in violation.signals.items():
        if (threshold := as_threshold(text)) is not None:
            panel = panels.setdefault(threshold.term, Panel(threshold.term, "term", threshold.values(margins)))
            panel.limits[f"{'below' if threshold.is_upper else 'above'} {threshold.limit:.4g}"] = threshold.limit
        elif np.isfinite(margins).any():
            panels[f"margin of {text}"] = Panel(f"margin of {text}", "margin", margins, {"boundary": 0.0})
        else:
            panels[f"truth of {text}"] = Panel(text, "truth", np.where(np.isnan(margins), np.nan, margins > 0))
    return list(panels.values())


def examples(cert: Certificate) -> dict[str, Failure]:
    """By clause: the first failing episode whose signals the certificate holds."""
    found: dict[str, Failure] = {}
    for failure in cert.counterexamples:
        if failure.violation is not None and failure.violation.signals:
            found.setdefault(failure.violation.clause, failure)
    return found


def plot_signals(result: Any, ax: Axes | None = None, *, clause: str | None = None) -> Axes:
    """Draw each signal of a violated clause with its thresholds, and mark the steps that triggered and violated it.

    Args:
        result: A certificate of a ``Spec``, one of its counterexamples, or what ``replay`` returned.
        ax: Its place is divided among the signals. By default, that of a new pyplot figure.
        clause: For a certificate, the name of the clause; by default, that of its first failure.

    Returns:
        ``ax``, which holds the first signal.
    """
    violation = _violation(result, clause)
    panels = panels_of(violation)[:MOST_PANELS]
    axes = _stacked(own_or_new(ax), len(panels))
    for panel, own in zip(panels, axes, strict=True):
        _draw(own, panel)
        _mark_steps(own, violation)
        _name(own, panel.title)
        own.tick_params(labelbottom=own is axes[-1])
    last = len(panels[0].values) - 1
    axes[-1].set(xlabel="step", xlim=(-0.03 * last - 0.3, 1.03 * last + 0.3))
    whole_ticks(axes[-1].xaxis)
    return axes[0]


def _violation(result: Any, clause: str | None) -> Violation:
    if isinstance(result, Certificate):
        found = examples(result)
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


def _stacked(ax: Axes, count: int) -> list[Axes]:
    """``ax`` and further axes below it, which together fill its place."""
    if count == 1:
        return [ax]
    place = ax.get_subplotspec()
    if place is None:
        raise ArgumentError("The clause has several signals, and this axis cannot be divided. Give a subplot.")
    grid = place.subgridspec(count, 1)
    ax.set_subplotspec(grid[0])
    return [ax, *(own_or_new(ax.figure.add_subplot(grid[row], sharex=ax)) for row in range(1, count))]


def _draw(ax: Axes, panel: Panel) -> None:
    style: dict[str, Any] = {"color": BLUE, "marker": "o" if len(panel.values) <= FEW_STEPS else "", "markersize": 3}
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


def _name(ax: Axes, title: str) -> None:
    """The title stands above the legend."""
    labels = ax.get_legend_handles_labels()[1]
    columns = 4 if sum(map(len, labels)) <= _LEGEND_WIDTH else 2
    legend(ax, columns=columns)
    above_legend = 6 + _LEGEND_ROW * math.ceil(len(labels) / columns)
    ax.set_title(literal(title, _TITLE_WIDTH), loc="left", fontsize="small", weight="bold", pad=above_legend)


def _mark_lone_values(ax: Axes, values: np.ndarray) -> None:
    """A line does not show a value with a gap on both sides."""
    finite = np.pad(np.isfinite(values), 1)
    steps = np.flatnonzero(finite[1:-1] & ~finite[:-2] & ~finite[2:])
    if len(steps):
        ax.plot(steps, values[steps], "o", color=BLUE, markersize=3)


def _shade(ax: Axes, steps: np.ndarray, colour: str, label: str) -> None:
    """The steps at which a margin is infinite."""
    runs = np.flatnonzero(np.diff(steps, prepend=False, append=False)).reshape(-1, 2)
    if len(runs):
        spans = [(first - 0.5, end - first) for first, end in runs.tolist()]
        ax.broken_barh(spans, (0, 1), transform=ax.get_xaxis_transform(), color=colour, alpha=0.15, lw=0, label=label)


def _mark_steps(ax: Axes, violation: Violation) -> None:
    if violation.triggered is not None and violation.triggered != violation.violated:
        ax.axvline(violation.triggered, color=ORANGE, linestyle=":", linewidth=2, zorder=1, label="triggered")
    ax.axvline(violation.violated, color=RED, zorder=1, label="violated")
