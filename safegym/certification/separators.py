"""The start columns that best separate failure from success, by the observed rates alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

MOST_SEPARATORS = 3
_QUANTILES = np.linspace(0, 1, 11)[1:-1]
_MOST_COLUMNS = 512
_FALSE_ALARMS = 0.01
"""The probability that any is named where no column matters, by Bonferroni over all that are tried."""


@dataclass(frozen=True)
class Separator:
    """Episodes whose start has ``low < column <= high`` succeed at another rate than the rest. ``None`` is no bound."""

    column: str
    low: float | None
    high: float | None
    episodes_inside: int
    successes_inside: int
    episodes_outside: int
    successes_outside: int

    def __str__(self) -> str:
        lower = "" if self.low is None else f"{self.low:.4g} < "
        upper = "" if self.high is None else f" <= {self.high:.4g}"
        inside = f"{self.successes_inside / self.episodes_inside:.0%} of {self.episodes_inside:,}"
        outside = f"{self.successes_outside / self.episodes_outside:.0%} of {self.episodes_outside:,}"
        return f"{inside} succeed from {lower}{self.column}{upper}, and {outside} from elsewhere"


def find_separators(starts: np.ndarray, success: np.ndarray, names: Sequence[str]) -> tuple[Separator, ...]:
    """For each column, the range between two deciles whose success rate differs most from the rest's.

    Args:
        starts: ``(n, d)``.
        success: ``(n,)`` booleans.
        names: Of the columns.

    Returns:
        Those that chance does not explain, the strongest first.
    """
    if success.all() or not success.any():
        return ()
    columns = np.flatnonzero(np.ptp(starts.astype(float), axis=0) > 0)[:_MOST_COLUMNS]
    scored = [_best_range(starts[:, column].astype(float), success, names[column]) for column in columns]
    ranges_tried = len(_QUANTILES) * (len(_QUANTILES) + 1) / 2 * max(len(columns), 1)
    least = -ndtri(_FALSE_ALARMS / 2 / ranges_tried)
    scored.sort(key=lambda pair: -pair[0])
    return tuple(separator for score, separator in scored[:MOST_SEPARATORS] if score > least)


def _best_range(values: np.ndarray, success: np.ndarray, name: str) -> tuple[float, Separator]:
    """With its z-score in a test of two proportions."""
    edges = np.unique(np.quantile(values, _QUANTILES, method="lower"))
    bins = edges.searchsorted(values)
    episodes = np.append(0, np.bincount(bins, minlength=len(edges) + 1).cumsum())
    successes = np.append(0, np.bincount(bins, success, len(edges) + 1).cumsum())
    firsts, ends = np.triu_indices(len(episodes), 1)
    inside = episodes[ends] - episodes[firsts]
    won = successes[ends] - successes[firsts]
    # Half an episode is the continuity correction, without which one rare failure would look significant.
    surplus = np.maximum(won - inside * success.mean() - 0.5, 0)
    scores = surplus / np.sqrt(success.var() * inside * (1 - inside / len(values)) + 1)
    best = int(scores.argmax())
    low = float(edges[firsts[best] - 1]) if firsts[best] else None
    high = float(edges[ends[best] - 1]) if ends[best] <= len(edges) else None
    counts = inside[best], won[best], len(values) - inside[best], success.sum() - won[best]
    return float(scores[best]), Separator(name, low, high, *map(int, counts))
