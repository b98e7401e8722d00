"""Bounds on the least or the highest probability of reaching a target, one strongly connected component at a time.

Each state gets an interval, which is rounded outwards. Components are taken in reverse topological order, so a state on
no cycle needs one Bellman update. A component that is large or slow is left *open*, with all that can reach it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from safegym.tabular.numerics.choices import ROUNDOFF, Choices
from safegym.tabular.numerics.jit import ScalarLazyJit

TINY = float(np.finfo(float).tiny)
"""The least value reported where the true one is positive, so that an underflow never reads as "impossible"."""
MAX_WIDTH = 1e-9
"""A state whose interval is wider stays open."""
MAX_ITERATED_STATES = 2_000
"""Policy iteration is the faster way for a larger component."""
_OVERSHOOT = 1e-12
"""Within a cycle, an upper bound that must rise goes this fraction further, so that it comes to rest."""
_SWEEPS_PER_CHECK = 8
_MIN_CONTRACTION = 4.0
"""Iteration is given up unless its changes shrink by this factor from one check to the next."""
_MAX_SCANS = 30
"""The search for a way out of a component is given up once it has looked at each state this often on average."""
_CLOSED = 2**31
"""In Tarjan's algorithm, the marks from here up name a closed component. Those below are places on the stack."""
_OPEN = 2.0
"""The upper bound of an open state."""


class Bounds(NamedTuple):
    """What ``bound_reachability`` found. The policy's own probability lies within the bounds too.

    Attributes:
        upper: ``(size,)`` upper bounds, which are 0 exactly where the probability is. They are over 1 at open states.
        width: No probability is further than this below its upper bound.
        policy: ``(size,)`` rows.
        n_open: The number of open states.
    """

    upper: np.ndarray
    width: float
    policy: np.ndarray
    n_open: int


def bound_reachability(
    choices: Choices, inside: np.ndarray, target: np.ndarray, exit_value: float, maximize: bool, max_component: int
) -> Bounds | None:
    """Bound the optimal probability of reaching a target.

    Args:
        choices: The MDP, which may hold self-loops. Each state inside needs a row.
        inside: ``(size,)`` booleans: the states from which the process goes on.
        target: ``(size,)`` booleans: the states outside whose value is 1. The other states outside have 0.
        exit_value: The value of an exit, 0 or 1.
        maximize: Whether the policy seeks the target or avoids it.
        max_component: Stop at once if a component has more states than this.

    Returns:
        The bounds, or ``None`` if a component is too large.
    """
    indptr, indices, data, exit = choices.arrays
    first = choices.first.view(np.uint32)
    order, ends = _strong_components(indptr, indices, first, inside, max_component)
    if not len(ends):
        return None
    lower = target.astype(float)
    upper = target.astype(float)
    policy = first[:-1].astype(np.int64)
    question = exit_value, maximize, lower, upper, policy
    width, n_open = _solve_components(indptr, indices, data, exit, first, order, ends, *question)
    return Bounds(upper, width, policy, n_open)


@ScalarLazyJit
def _strong_components(indptr: Any, indices: Any, first: Any, inside: Any, max_component: int) -> Any:
    """Tarjan's algorithm (1972), without recursion, on the states inside.

    Roots are taken from the last state back. A model that was explored breadth first then needs only shallow searches.

    Returns:
        The states, with each component after all that it can reach and in descending order within it; and where each
        component ends in that array. Both are empty if a component is too large.
    """
    size = len(inside)
    mark = np.empty(size, np.uint32)  # 0 until the state is visited
    for state in range(size):
        mark[state] = 0 if inside[state] else _CLOSED
    order = np.empty(size, np.uint32)
    ends = np.empty(size + 1, np.uint32)
    stack = np.empty(size + 1, np.uint32)
    path = np.empty((size, 3), np.uint32)  # for each search that waits: its state, its next entry and its low link
    n_ordered = n_components = height = depth = 0
    for root in range(size - 1, -1, -1):
        if mark[root]:
            continue
        state = root
        entry = low = -1
        while True:
            if entry < 0:  # the first visit
                height += 1
                stack[height] = state
                mark[state] = low = height
                entry = np.int64(indptr[first[state]])
            end = np.int64(indptr[first[state + 1]])
            while entry < end and mark[indices[entry]]:
                low = min(low, np.int64(mark[indices[entry]]))
                entry += 1
            if height - low > max_component:  # every state above the low link is in one component with it
                return order[:0], ends[:0]
            if entry < end:
                path[depth, 0] = state
                path[depth, 1] = entry + 1
                path[depth, 2] = low
                depth += 1
                state = np.int64(indices[entry])
                entry = -1
                continue
            if low == mark[state]:  # the root of a component
                n_components += 1
                while height >= low:
                    mark[stack[height]] = _CLOSED + n_components
                    order[n_ordered] = stack[height]
                    n_ordered += 1
                    height -= 1
                ends[n_components] = n_ordered
            if not depth:
                break
            depth -= 1
            state = np.int64(path[depth, 0])
            entry = np.int64(path[depth, 1])
            low = min(low, np.int64(path[depth, 2]))
    if n_components < n_ordered:  # a counting sort, so that sweeps read memory in order
        stack[: n_components + 1] = ends[: n_components + 1]
        for state in range(size):
            if component := mark[state] - _CLOSED:
                stack[component] -= 1
                order[stack[component]] = state
    return order[:n_ordered], ends[1 : n_components + 1]


@ScalarLazyJit
def _solve_components(
    indptr: Any,
    indices: Any,
    data: Any,
    exit: Any,
    first: Any,
    order: Any,
    ends: Any,
    exit_value: float,
    maximize: bool,
    lower: Any,
    upper: Any,
    policy: Any,
) -> tuple[float, int]:
    """Fill in the bounds, which start at 0, and the policy. Returns the widest interval and the count of open states."""
    is_member = np.zeros(len(lower), np.bool_)
    waiting = np.empty(len(order), np.uint32)

    def row_bounds(state: Any, row: Any, overshoot: float) -> tuple[float, float, float]:
        """The mean value after a row, given that it moves: a lower bound, an upper one, and that with the overshoot."""
        outflow = exit[row]
        low = high = outflow * exit_value
        least = exit_value if outflow else 1.0
        most = exit_value if outflow else 0.0
        for k in range(indptr[row], indptr[row + 1]):
            successor = indices[k]
            if successor != state:
                outflow += data[k]
                low += data[k] * lower[successor]
                high += data[k] * upper[successor]
                least = min(least, lower[successor])
                most = max(most, upper[successor])
        if most in (0.0, _OPEN) or least == most:  # no arithmetic is needed; a row that stays put is worth 0
            return min(least, most), most, most
        # Each sum has a rounding for each entry, and TINY covers every underflow.
        rounding = ROUNDOFF * (2 * (indptr[row + 1] - indptr[row]) + 8)
        low = max(low - TINY, 0.0) / outflow * (1 - rounding)
        high = (high + TINY) / outflow * (1 + rounding)
        # A mean lies between its terms. So 1 stays exact, and a cycle cannot lift its own upper bound for ever.
        return max(low, least), min(high, most), min(high * (1 + overshoot), most)

    def update(state: Any, overshoot: float) -> tuple[float, bool]:
        """One Bellman update. Returns the relative rise of the lower bound, and whether the upper bound rose."""
        low = lower[state] if maximize else np.inf
        high = raised = 0.0 if maximize else np.inf
        for row in range(first[state], first[state + 1]):
            row_low, row_high, row_raised = row_bounds(state, row, overshoot)
            if maximize:
                # Only a strict gain changes the row, which keeps the policy out of cycles that never reach the target.
                if row_low > low or (low == 0 and row_high > max(high, upper[state])):
                    policy[state] = row
                low = max(low, row_low)
                high = max(high, row_high)
                raised = max(raised, row_raised)
            else:
                if row_high < high:
                    policy[state] = row
                low = min(low, row_low)
                high = min(high, row_high)
                raised = min(raised, row_raised)
        rise = (low - lower[state]) / low if overshoot and low > 0 else 0.0
        lower[state] = low
        has_risen = high > upper[state]
        if has_risen:
            upper[state] = raised
        return rise, has_risen

    def values_outside(begin: int, end: int) -> tuple[float, float]:
        """The least lower bound and the highest upper bound that a move out of a component leads to."""
        least = 1.0
        most = 0.0
        for place in range(begin, end):
            state = order[place]
            for row in range(first[state], first[state + 1]):
                if exit[row]:
                    least = min(least, exit_value)
                    most = max(most, exit_value)
            for k in range(indptr[first[state]], indptr[first[state + 1]]):
                if not is_member[indices[k]]:
                    least = min(least, lower[indices[k]])
                    most = max(most, upper[indices[k]])
        return least, most

    def is_left_surely(begin: int, end: int) -> bool:
        """Whether some policy is sure to leave a component, or when minimising, every policy.

        A state stops being a member once its rows can move to one that is none. The policy takes the likeliest such
        row, which must be likely enough for the way out to be short. In a large component it may never fall back.
        """
        min_progress = 0.5 if end - begin <= MAX_ITERATED_STATES else 1.0
        n_waiting = end - begin
        for place in range(n_waiting):
            waiting[place] = order[begin + place]
        looks_left = _MAX_SCANS * n_waiting
        while n_waiting and looks_left > 0:
            looks_left -= n_waiting
            n_kept = 0
            for place in range(n_waiting):
                state = waiting[place]
                best = 0.0 if maximize else 1.0
                has_choice = maximize and first[state + 1] - first[state] > 1
                for row in range(first[state], first[state + 1]):
                    onward = exit[row]
                    back = 0.0
                    for k in range(indptr[row], indptr[row + 1]):
                        onward += data[k] * (not is_member[indices[k]])
                        back += data[k] * (is_member[indices[k]] and indices[k] != state)
                    progress = onward / (onward + back) if onward else 0.0
                    if progress > best if maximize else progress < best:
                        best = progress
                        policy[state] = row
                if best >= min_progress if has_choice else best > 0:
                    is_member[state] = False
                else:
                    waiting[n_kept] = state
                    n_kept += 1
            if n_kept == n_waiting:
                break
            n_waiting = n_kept
            for place in range(n_waiting // 2):  # the next scan runs the other way
                state = waiting[place]
                waiting[place] = waiting[n_waiting - 1 - place]
                waiting[n_waiting - 1 - place] = state
        return n_waiting == 0

    def iterate(begin: int, end: int) -> bool:
        """Value iteration from 0. Returns whether a sweep raised no upper bound, which proves them all."""
        checked_rise = np.inf
        while True:
            largest_rise = 0.0
            for _ in range(_SWEEPS_PER_CHECK):
                largest_rise = 0.0
                is_at_rest = True
                for place in range(begin, end):
                    rise, has_risen = update(order[place], _OVERSHOOT)
                    largest_rise = max(largest_rise, rise)
                    is_at_rest &= not has_risen
                if is_at_rest and largest_rise <= _OVERSHOOT:
                    return True
            if not largest_rise * _MIN_CONTRACTION < checked_rise:
                return False
            checked_rise = largest_rise

    def solve_cycles(begin: int, end: int) -> bool:
        """Bound a component of several states. Returns whether that succeeded."""
        for place in range(begin, end):
            is_member[order[place]] = True
        least, most = values_outside(begin, end)
        # If all ways out are worth the same, it only matters whether one is taken.
        is_uniform = most == 0 or (most < _OPEN and most - least <= _OVERSHOOT * most and is_left_surely(begin, end))
        for place in range(begin, end):
            is_member[order[place]] = False
            if is_uniform:
                lower[order[place]] = min(least, most)
                upper[order[place]] = most
        return is_uniform or (most < _OPEN and end - begin <= MAX_ITERATED_STATES and iterate(begin, end))

    width = 0.0
    n_open = 0
    begin = 0
    for component in range(len(ends)):
        end = np.int64(ends[component])
        is_solved = True
        if end - begin == 1:
            update(order[begin], 0.0)
        else:
            is_solved = solve_cycles(begin, end)
        widest = 0.0
        for place in range(begin, end):
            state = order[place]
            widest = max(widest, upper[state] - min(lower[state], 1.0))
        if is_solved and widest <= MAX_WIDTH:
            width = max(width, widest)
        else:
            n_open += end - begin
            for place in range(begin, end):
                lower[order[place]] = 0.0
                upper[order[place]] = _OPEN
        begin = end
    return width, n_open
