"""A bound on a mean in words. Bounds are rounded outwards, so that what is printed still holds."""

from __future__ import annotations

from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from safegym.certification.means.result import MeanBoundData
from safegym.certification.rounding import percent
from safegym.certification.wording import under_lines

_DIGITS = 6
_ALL_DIGITS = 17
"""The significant digits that identify any float."""


def describe(bound: MeanBoundData) -> str:
    """The verdict, the bounds and the sample, and then each note on a line."""
    verdict = f"{bound.verdict.upper()} for {limits_text(bound)}. " if bound.verdict else ""
    under = [f"Under: {'; '.join(under_lines(bound.run))}."] if bound.run and bound.run.conditions else []
    return "\n".join([f"{verdict}{claim(bound)} {sample_text(bound)}", *under, *bound.notes])


def claim(bound: MeanBoundData) -> str:
    """What the bounds say, as a sentence."""
    lower, upper = rounded_bounds(bound)
    level = percent(bound.confidence)
    return f"The {quantity(bound)} is at least {lower} and at most {upper}, each with {level} confidence."


def quantity(bound: MeanBoundData) -> str:
    """What is bounded, with no article."""
    mean = f"mean total of {bound.term}"
    if bound.tail is None:
        return mean
    side = "lowest" if bound.budget is None else "highest"
    return f"{mean} over the {side} {percent(bound.tail)} of episodes"


def limits_text(bound: MeanBoundData) -> str:
    """The limits that the verdict is about; empty if there is none."""
    limits = []
    if bound.at_least is not None:
        limits.append(f"at least {number(bound.at_least)}")
    if bound.budget is not None:
        limits.append(f"a budget of {number(bound.budget)}")
    return " and ".join(limits)


def sample_text(bound: MeanBoundData) -> str:
    """What the episodes gave, as a sentence."""
    if bound.undecided == bound.episodes:
        return f"All {bound.episodes:,} episodes were cut short."
    seen = bound.mean if bound.tail_mean is None else bound.tail_mean
    cut = f", {bound.undecided:,} of them cut short" if bound.undecided else ""
    noun = "episode" if bound.episodes == 1 else "episodes"
    return f"It was {seen:.{_DIGITS}g} in a sample of {bound.episodes:,} {noun}{cut}."


def number(value: float) -> str:
    """A number that the user gave, with all of its digits."""
    return repr(value).removesuffix(".0")


def rounded_bounds(bound: MeanBoundData) -> tuple[str, str]:
    """The lower and the upper bound, with enough digits that each stays on its side of every limit."""
    limits = [limit for limit in (bound.at_least, bound.budget) if limit is not None]
    return _rounded(bound.lower, limits, ROUND_FLOOR), _rounded(bound.upper, limits, ROUND_CEILING)


def _rounded(value: float, limits: list[float], direction: str) -> str:
    for digits in range(_DIGITS, _ALL_DIGITS):
        shown = float(Context(digits, direction).create_decimal(repr(value)))
        if not any(min(shown, value) <= limit <= max(shown, value) for limit in limits):
            return number(shown)
    return number(value)
