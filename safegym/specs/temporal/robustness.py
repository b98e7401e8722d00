"""The value of a formula at each step of stored traces, with min for "and", max for "or" and a sign for "not".

On margins this is the robustness of signal temporal logic (Donzé and Maler, 2010). On 1, 0 and -1 it is Kleene's logic
of true, unknown and false.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from safegym.specs.temporal.core import All, Delay, Leaf, Node, Not, Until


@dataclass(frozen=True)
class Traces:
    """T steps of n episodes.

    Attributes:
        signals: ``(T, n)`` values, by the index of their leaf.
        steps: T.
        true: The value of a formula that holds whatever the signals: infinity for margins, and 1 for truth.
        absent: ``(T, n)`` booleans for the steps past each episode's end, if some are shorter than T.
        future: The number of steps still to come. Every formula has the value 0 there.
    """

    signals: Mapping[int, np.ndarray]
    steps: int
    true: float
    absent: np.ndarray | None = None
    future: int = 0


def values(node: Node, traces: Traces, count: int) -> np.ndarray:
    """Evaluate the robustness ρ of a formula (Donzé and Maler, 2010).

    ρ(not p, k) = -ρ(p, k); ρ(p and q, k) = min(ρ(p, k), ρ(q, k)); a delay by d gives ρ(p, k + d); and ρ(p until q, k) =
    max over j in k..k + within of min(ρ(q, j), min over i in k..j - 1 of ρ(p, i)).

    Args:
        node: The formula.
        traces: T steps of its signals, for n episodes.
        count: The number of steps to evaluate it at, from 1 to T.

    Returns:
        ``(count, n)`` values at the steps 0 to ``count - 1``.
    """
    match node:
        case Leaf():
            return traces.signals[node.index][:count]
        case Not():
            return -values(node.part, traces, count)
        case All():
            return reduce(np.minimum, (values(part, traces, count) for part in node.parts))
        case Delay():
            return _delayed(node, traces, count)
    return _until(node, traces, count)


def _delayed(node: Delay, traces: Traces, count: int) -> np.ndarray:
    past_the_end = -traces.true if node.strong else traces.true
    later = _present(node.part, traces, min(count + node.steps, traces.steps), past_the_end)[node.steps :]
    result = np.full((count, later.shape[1]), past_the_end, later.dtype)
    result[: len(later)] = later
    # A step that is still to come is unknown.
    result[len(later) : max(traces.steps + traces.future - node.steps, 0)] = 0
    return result


def _until(node: Until, traces: Traces, count: int) -> np.ndarray:
    needed = traces.steps if node.within is None else min(count + node.within, traces.steps)
    goal = _with_future(_present(node.goal, traces, needed, -traces.true), traces)
    span = len(goal) if node.within is None else min(node.within + 1, len(goal))
    if node.hold is None and count == 1:
        return goal[:span].max(axis=0, keepdims=True)
    if node.hold is None and span == len(goal):
        return np.maximum.accumulate(goal[::-1], axis=0)[::-1][:count]
    hold = None if node.hold is None else _with_future(values(node.hold, traces, needed), traces)
    return _by_doubling(hold, goal, span)[:count]


def _by_doubling(hold: np.ndarray | None, goal: np.ndarray, span: int) -> np.ndarray:
    """``until`` over windows of ``span`` steps. Each pass joins two windows, which may overlap, into a longer one."""
    covered = 1
    while covered < span:
        shift = min(covered, span - covered)
        later = goal[shift:]
        if hold is not None:
            later = np.minimum(hold[:-shift], later)
            hold = _joined(np.minimum, hold, hold[shift:])
        goal = _joined(np.maximum, goal, later)
        covered += shift
    return goal


def _joined(join: np.ufunc, own: np.ndarray, later: np.ndarray) -> np.ndarray:
    """``join(own, later)``, and ``own`` alone at the last steps, which ``later`` lacks."""
    result = np.empty_like(own)
    join(own[: len(later)], later, out=result[: len(later)])
    result[len(later) :] = own[len(later) :]
    return result


def _present(node: Node, traces: Traces, count: int, past_the_end: float) -> np.ndarray:
    """As ``values``, with ``past_the_end`` at the steps after each episode's last."""
    found = values(node, traces, count)
    return found if traces.absent is None else np.where(traces.absent[:count], past_the_end, found)


def _with_future(found: np.ndarray, traces: Traces) -> np.ndarray:
    """One unknown step stands for all that are to come."""
    if not traces.future or len(found) < traces.steps:
        return found
    return np.concatenate([found, np.zeros_like(found[:1])])
