"""The start columns that best separate failure from success, by the observed rates alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

MOST_SEPARATORS = 3
_DECILES = np.linspace(0, 1, 11)[1:-1]
_MOST_COLUMNS = 512
"""Of a wider state, only the first columns that vary are tried, to bound the time."""
_FAMILYWISE_ALPHA = 0.01
"""The probability of reporting any separator when no column matters, by Bonferroni over all the ranges tried."""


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
        names: The ``d`` names of the columns.

    Returns:
        Up to ``MOST_SEPARATORS`` that are statistically significant, the strongest first.
    """
    if success.all() or not success.any():
        return ()
    columns = np.flatnonzero(np.ptp(starts.astype(float), axis=0) > 0)[:_MOST_COLUMNS]
    scored = [_best_range(starts[:, column].astype(float), success, names[column]) for column in columns]
    ranges_tried = len(_DECILES) * (len(_DECILES) + 1) / 2 * max(len(columns), 1)
    critical_z = -ndtri(_FAMILYWISE_ALPHA / 2 / ranges_tried)
    scored.sort(key=lambda pair: -pair[0])
    return tuple(separator for score, separator in scored[:MOST_SEPARATORS] if score > critical_z)


def _best_range(values: np.ndarray, success: np.ndarray, name: str) -> tuple[float, Separator]:
    """The range of one column whose successes most exceed their expectation, with its z-score.

    For m of the n episodes inside, with s successes and an overall rate p, this is the test of two proportions:
    z = (s - m p - 1/2) / sqrt(p (1 - p) m (1 - m / n) + 1). The added 1 keeps an empty or a full range at 0.
    """
    edges = np.unique(np.quantile(values, _DECILES, method="lower"))
    bins = edges.searchsorted(values)
    episodes = np.append(0, np.bincount(bins, minlength=len(edges) + 1).cumsum())
    successes = np.append(0, np.bincount(bins, success, len(edges) + 1).cumsum())
    # Every run of adjacent bins, from ``firsts`` up to but not including ``ends``.
    firsts, ends = np.triu_indices(len(episodes), 1)
    inside = episodes[ends] - episodes[firsts]
    inside_successes = successes[ends] - successes[firsts]
    # Half an episode is the continuity correction, without which one rare failure would look significant.
    surplus = np.maximum(inside_successes - inside * success.mean() - 0.5, 0)
    scores = surplus / np.sqrt(success.var() * inside * (1 - inside / len(values)) + 1)
    best = int(scores.argmax())
    low = float(edges[firsts[best] - 1]) if firsts[best] else None
    high = float(edges[ends[best] - 1]) if ends[best] <= len(edges) else None
    counts = inside[best], inside_successes[best], len(values) - inside[best], success.sum() - inside_successes[best]
    return float(scores[best]), Separator(name, low, high, *map(int, counts))
