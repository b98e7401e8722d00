"""Gaps in a real clock: telling them from jitter, and splitting episodes at them."""

from __future__ import annotations

import numpy as np

from safegym.transitions.files.builder import LogBuilder

JITTER_QUANTILE = 0.05
"""Missing rows only lengthen intervals, so the short ones show the jitter. This quantile passes over a stray one."""
JITTER_FACTOR = 2
"""That quantile of normal jitter is 1.6 standard deviations off, so twice as far covers all but 1 interval in 2,000."""
LEAST_GAP = 1.5
"""In median intervals: halfway between one step and one missing row. No shorter interval is a gap."""
STEADY_GAP = 1.9
"""In median intervals: with no jitter a missing row gives 2, so anything clearly shorter is a late step."""
CAUGHT_UP = 2.5
"""In median intervals: a late stamp and its neighbour add up to 2, and a missing row and its neighbour to 3."""


def find(intervals: np.ndarray, chained: np.ndarray, max_gap: float | None) -> np.ndarray:
    """Which intervals of a clock stand for missing rows.

    Args:
        intervals: ``(n,)`` times from each row to the next one of its episode, in order.
        chained: ``(n - 1,)`` booleans: where an interval and the following one belong to one episode.
        max_gap: The user's longest interval that is still one step. By default the jitter sets it.

    Returns:
        ``(n,)`` booleans.
    """
    if max_gap is not None:
        return intervals > max_gap
    shortest, median = np.quantile(intervals, [JITTER_QUANTILE, 0.5], method="lower")
    if median <= 0:  # a clock that is coarser than the steps stands still, and then ticks
        median = intervals[intervals > 0].min(initial=np.inf)
    if not np.isfinite(median):
        return np.zeros(len(intervals), bool)
    jitter = JITTER_FACTOR * (median - max(shortest, 0))
    # The limit falls from STEADY_GAP towards LEAST_GAP as jitter appears, and then rises with it.
    longest_step = max(median + jitter, LEAST_GAP * median, STEADY_GAP * median - jitter)
    gaps = intervals > longest_step
    if gaps.any():
        caught_up = chained & (intervals[:-1] + intervals[1:] < CAUGHT_UP * median)
        gaps[:-1] &= ~caught_up
        gaps[1:] &= ~caught_up
    return gaps


def split(builder: LogBuilder, after_gap: np.ndarray, kept: np.ndarray) -> None:
    """Give each part of an episode its own number. The part before a gap is truncated, and the one after it continued.

    Args:
        builder: n steps, with those of each episode together and in order of time.
        after_gap: ``(n,)`` booleans: the steps that begin a new part.
        kept: ``(n,)`` booleans: the steps that stay in the log.
    """
    episode = builder.columns["episode"]
    first = np.append(True, episode[1:] != episode[:-1])
    begins = first | after_gap
    # A part after a gap gets a new number, and every step takes the number of the latest beginning.
    numbers = np.where(after_gap, episode.max() + np.cumsum(after_gap), episode)
    parts = numbers[begins][np.cumsum(begins) - 1]
    builder.continued += np.unique(parts[kept & (parts != episode)]).tolist()
    # An episode whose first part holds no step is still one episode of the sample. Its number stands for it.
    builder.partial += np.setdiff1d(episode, parts[kept]).tolist()
    before_gap = np.append((after_gap & ~first)[1:], False) & ~builder.ended
    builder.columns["truncated"] = builder.columns["truncated"] | before_gap
    builder.columns["episode"] = parts
    builder.keep(kept)


def note(count: int, place: str, interval: float, median: float) -> str:
    """What to tell the user about ``count`` gaps, of which the first is at ``place``."""
    return (
        f"At {place}, the log's clock leaps by {interval:g}, where most steps take {median:g}. Episodes were split at "
        f"{count:,} such gap{'s' * (count != 1)}. A certificate counts an episode that was still open at a gap as "
        "undecided, and what follows a gap is no new start. If no row is missing, give max_gap=, the longest time "
        "that one step may take."
    )
