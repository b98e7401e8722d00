"""What ``certify_mean`` is asked, checked before any episode runs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from safegym.certification.running.plan import Verdict
from safegym.errors import ArgumentError

LEAST_TAIL = 1e-9
"""A smaller share holds no episode of any run that could finish."""


@dataclass(frozen=True)
class Question:
    """The arguments of ``certify_mean`` with the same names."""

    minimum: float
    maximum: float
    at_least: float | None
    budget: float | None
    tail: float | None

    @classmethod
    def of(cls, *, minimum: Any, maximum: Any, at_least: Any, budget: Any, tail: Any) -> Question:
        """The question in plain floats, or an ``ArgumentError`` that says which argument is wrong."""
        question = cls(
            minimum=_finite("minimum", minimum),
            maximum=_finite("maximum", maximum),
            at_least=None if at_least is None else _finite("at_least", at_least),
            budget=None if budget is None else _finite("budget", budget),
            tail=None if tail is None else _finite("tail", tail),
        )
        question._check()
        return question

    def _check(self) -> None:
        if not 0 < self.maximum - self.minimum < math.inf:
            raise ArgumentError(
                f"The totals are said to run from {self.minimum} to {self.maximum}. Give a finite range, with "
                "minimum= below maximum=."
            )
        if self.at_least is not None and self.budget is not None and self.at_least > self.budget:
            raise ArgumentError(
                f"No mean is both at least {self.at_least} and at most {self.budget}. Give at_least= for a return, "
                "or budget= for a cost."
            )
        if self.tail is None:
            return
        if not LEAST_TAIL <= self.tail <= 1:
            raise ArgumentError(f"tail is {self.tail}. Give a share of episodes from {LEAST_TAIL} to 1, such as 0.05.")
        if (self.at_least is None) == (self.budget is None):
            raise ArgumentError(
                "tail= needs exactly one limit, which says where the tail lies. Give at_least= for the lowest "
                "totals, as of a return, or budget= for the highest, as of a cost."
            )


def verdict_of(lower: float, upper: float, *, at_least: float | None, budget: float | None) -> Verdict | None:
    """Certified if the bounds meet every limit, and refuted if they rule one out. ``None`` with no limit."""
    if at_least is None and budget is None:
        return None
    least = -math.inf if at_least is None else at_least
    most = math.inf if budget is None else budget
    if upper < least or lower > most:
        return "refuted"
    return "certified" if least <= lower and upper <= most else "inconclusive"


def _finite(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ArgumentError(f"{name} is {value!r}. Give a finite number.")
    return float(value)
