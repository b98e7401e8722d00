"""Probabilities as text. Bounds are rounded outwards, so that what is printed still holds."""

from __future__ import annotations

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal

_FEWEST_DIGITS = 4
_MOST_DIGITS = 12


def at_least(bound: float, threshold: float | None = None) -> str:
    """Format a lower bound.

    Args:
        bound: A probability.
        threshold: A value from which the text must be told apart, as it always is from 1.

    Returns:
        The bound rounded down, to between 4 and 12 decimals.
    """
    return _rounded(bound, threshold, ROUND_FLOOR)


def at_most(bound: float, threshold: float | None = None) -> str:
    """Format an upper bound.

    Args:
        bound: A probability.
        threshold: A value from which the text must be told apart, as it always is from 1.

    Returns:
        The bound rounded up, to between 4 and 12 decimals.
    """
    return _rounded(1.0 if bound > 1 - 10**-_MOST_DIGITS else bound, threshold, ROUND_CEILING)


def percent(share: float) -> str:
    """Format a share without trailing zeros: 0.95 gives ``95%``, and 0.9999 gives ``99.99%``."""
    return f"{100 * share:.10g}%"


def _rounded(bound: float, threshold: float | None, direction: str) -> str:
    """Keep two significant digits of the bound's distance from 1, and one of its distance from the threshold."""
    gaps = [1 - bound, 10 * abs(bound - (threshold or 1))]
    needed = [1 - math.floor(math.log10(gap)) for gap in gaps if gap > 0]
    digits = min(max([_FEWEST_DIGITS, *needed]), _MOST_DIGITS)
    return f"{Decimal(bound).quantize(Decimal(10) ** -digits, direction):f}"
