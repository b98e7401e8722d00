"""Temporal formulas, evaluated by plain recursion over one trace, straight from their definitions.

A formula is a tuple: an operator and its operands. A value is a number: a margin, or 1, 0 and -1 for true, not known
yet and false.
"""

import math
from dataclasses import dataclass
from functools import cache

from hypothesis import strategies as st

SKIPPED = None


def _before(values, k):
    return values[k - 1] if k else SKIPPED


def _at(values, k):
    return values[k] if k < len(values) else SKIPPED


def _minus(a, b):
    return SKIPPED if a is SKIPPED or b is SKIPPED else a - b


TESTS = {
    "x[0] > 0.5": lambda t, k: t.a[k] - 0.5,
    "x[1] <= 0.25": lambda t, k: 0.25 - t.b[k],
    "-1.5 < x[0] + x[1] < 2.5": lambda t, k: min(t.a[k] + t.b[k] + 1.5, 2.5 - t.a[k] - t.b[k]),
    "reward > 0.5": lambda t, k: _minus(_before(t.rewards, k), 0.5),
    "prev(x[0]) < x[0] + 0.5": lambda t, k: _minus(t.a[k] + 0.5, _before(t.a, k)),
    "action[0] > x[1] - 0.5": lambda t, k: _minus(_at(t.actions, k), t.b[k] - 0.5),
    "action[0] - prev(action[0]) < 0.5": lambda t, k: _minus(0.5, _minus(_at(t.actions, k), _before(t.actions, k))),
    "total(x[0]) < step - 0.5": lambda t, k: k - 0.5 - sum(t.a[1 : k + 1]) if k else SKIPPED,
}
"""The margin of each test at step k, for whole numbers, at which none is 0. A reward may be NaN."""


@dataclass(frozen=True)
class Trace:
    """States (a, b) at steps 0 to k, with the k actions and rewards between them."""

    a: tuple
    b: tuple
    actions: tuple
    rewards: tuple

    def until(self, step):
        return Trace(self.a[: step + 1], self.b[: step + 1], self.actions[:step], self.rewards[:step])


_OPERATORS = ["always", "eventually"] * 2 + ["and", "or", "implies", "until", "not", "next", "test"]
_LIKELIER_PLAIN = [*TESTS, *list(TESTS)[:2] * 3]


@st.composite
def formulas(draw, horizon, depth):
    operator = draw(st.sampled_from(_OPERATORS)) if depth else "test"
    if operator == "test":
        return operator, draw(st.sampled_from(_LIKELIER_PLAIN))
    part = formulas(horizon, depth - 1)
    steps = st.integers(0, min(horizon, 4))
    if operator in ("not", "next"):
        return operator, draw(part)
    if operator in ("and", "or", "implies"):
        return operator, draw(part), draw(part)
    within = draw(st.none() | steps)
    if operator == "until":
        return operator, draw(part), draw(part), within
    after = draw(st.just(0) | steps)
    return operator, draw(part), (after, None if within is None else after + within)


def text(formula):
    match formula:
        case ("test", test):
            return f"({test})"
        case ("not", p):
            return f"(not {text(p)})"
        case ("and" | "or" as word, p, q):
            return f"({text(p)} {word} {text(q)})"
        case ("implies", p, q):
            return f"implies({text(p)}, {text(q)})"
        case ("next", p):
            return f"next({text(p)})"
        case ("until", p, q, within):
            return f"until({text(p)}, {text(q)}{'' if within is None else f', within={within}'})"
        case (word, p, (after, within)):
            return f"{word}({text(p)}, after={after}{'' if within is None else f', within={within}'})"


def value(formula, trace, last):
    """The value at step 0 of a trace that will end at step ``last``. With no step to come, this is its margin."""
    now = len(trace.a) - 1

    def window(k, after, within):
        return range(k + after, (last if within is None else min(k + within, last)) + 1)

    @cache
    def at(formula, k, skipped, undefined):
        """``skipped`` and ``undefined`` are the values here of a test that lacks its number, or meets a NaN."""
        if k > now:
            return 0
        match formula:
            case ("test", test):
                if "action" in test and k == now < last:
                    return 0
                margin = TESTS[test](trace, k)
                return skipped if margin is SKIPPED else undefined if math.isnan(margin) else margin
            case ("not", p):
                return -at(p, k, -skipped, -undefined)
            case ("and", p, q):
                return min(at(p, k, skipped, undefined), at(q, k, skipped, undefined))
            case ("or", p, q):
                return max(at(p, k, skipped, undefined), at(q, k, skipped, undefined))
            case ("implies", p, q):
                return at(("or", ("not", p), q), k, skipped, undefined)
            case ("next", p):
                return at(p, k + 1, skipped, undefined) if k < last else -math.inf
            case ("always", p, steps):
                return min((at(p, j, math.inf, undefined) for j in window(k, *steps)), default=math.inf)
            case ("eventually", p, steps):
                return max((at(p, j, -math.inf, undefined) for j in window(k, *steps)), default=-math.inf)
            case ("until", p, q, within):
                return max(
                    min([at(q, j, -math.inf, undefined), *(at(p, i, math.inf, undefined) for i in range(k, j))])
                    for j in window(k, 0, within)
                )

    return at(formula, 0, -math.inf, -math.inf)
