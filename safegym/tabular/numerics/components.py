"""Bounds on the least or the highest probability of reaching a target, one strongly connected component at a time.

Each state gets an interval, which is rounded outwards. Components are taken in reverse topological order, so a state on
no cycle needs one Bellman update. A component that converges slowly is left *open*, with all that can reach it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from safegym.tabular.numerics.choices import ROUNDOFF, TINY, Choices
from safegym.tabular.numerics.jit import InPlaceLazyJit, inner_loop

MAX_WIDTH = 1e-9
"""A state stays open if its interval is wider than this fraction of its upper bound, unless that has underflowed."""
_UNDERFLOW = 1e-290
_OVERSHOOT = 1e-12
"""Within a cycle, an upper bound that must rise goes this fraction further, so that it comes to rest."""
_SWEEPS_PER_CHECK = 8
_MIN_CONTRACTION = 4.0
_MAX_SLOW_CHECKS = 4
"""Iteration is given up once its changes have shrunk by less than that factor between so many checks. The first few may
fail just because tiny values are still spreading."""
_MIN_PROGRESS = 0.5
"""The way out of a component uses only rows that make progress with this probability, so that it is not slow."""
_MAX_SCANS = 150
"""The search for a way out of a component is given up once it has looked at each state this often on average."""
_ACYCLIC_WORK = 5
_CYCLIC_WORK = 100
"""The usual work for each entry in the units of ``jit.Budget``, off and on a cycle, where it is swept many times."""
_SORT_ABOVE = 100
"""Small components are swept fastest in the order of the search, larger ones in the order of memory."""
_CLOSED = 2**31
"""In Tarjan's algorithm, the marks from here up name a closed component. Those below are places on the stack."""
_OPEN = 2.0
"""An open state has the bounds -2 and 2, which carry over to each state that can reach it."""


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
    order, ends, *search = (np.empty(choices.size + 1, np.uint32) for _ in range(7))
    n_components = _strong_components(indptr, indices, first, inside, max_component, order, ends, tuple(search))
    if not n_components:
        return None
    ends = ends[1 : n_components + 1]
    share_on_cycles = (int(ends[-1]) - n_components) / choices.size
    _solve_components.expect(len(data) * (_ACYCLIC_WORK + _CYCLIC_WORK * share_on_cycles))
    lower = target.astype(float)
    upper = target.astype(float)
    policy = first[:-1].copy()
    work = np.zeros(choices.size, bool), np.empty_like(order)
    model = indptr, indices, data, exit, first, exit_value, maximize
    width, n_open = _solve_components(model, (lower, upper, policy), order, ends, *work)
    return Bounds(upper, width, policy, n_open)


@InPlaceLazyJit
def _strong_components(
    indptr: Any, indices: Any, first: Any, inside: Any, max_component: int, order: Any, ends: Any, search: Any
) -> int:
    """Tarjan's algorithm (1972), without recursion, on the states inside.

    Roots are taken from the last state back. A model that was explored breadth first then needs only shallow searches.

    It writes the states to ``order``, with each component after all that it can reach, and the end of the kth
    component to ``ends[k]``, from k = 1.

    Returns:
        The number of components, or 0 if one is too large.
    """
    size = len(inside)
    # A mark is 0 until the state is visited. Each search that waits keeps its state, its next entry and its low link.
    mark, stack, path_state, path_entry, path_low = search
    state: Any
    for state in range(size):
        mark[state] = 0 if inside[state] else _CLOSED
    n_ordered = n_components = height = depth = largest = 0
    component: Any
    for countdown in range(size - 1, -1, -1):
        root = np.uint32(countdown)
        if mark[root]:
            continue
        for k in range(indptr[first[root]], indptr[first[root + 1]]):
            if not mark[indices[k]] and indices[k] != root:
                break
        else:  # the usual case, which needs no search: every successor is closed
            n_components += 1
            mark[root] = _CLOSED + n_components
            order[n_ordered] = root
            n_ordered += 1
            ends[n_components] = n_ordered
            continue
        state = root
        entry: Any = -1
        low: Any = 0
        while True:
            if entry < 0:  # the first visit
                height += 1
                stack[height] = state
                mark[state] = height
                low = height
                entry = np.int64(indptr[first[state]])
            end = np.int64(indptr[first[state + 1]])
            while entry < end and mark[indices[entry]]:
                low = min(low, np.int64(mark[indices[entry]]))
                entry += 1
            if height - low > max_component:  # every state above the low link is in one component with it
                return 0
            if entry < end:
                path_state[depth] = state
                path_entry[depth] = entry + 1
                path_low[depth] = low
                depth += 1
                state = indices[entry]
                entry = -1
                continue
            if low == mark[state]:  # the root of a component
                n_components += 1
                largest = max(largest, height - low + 1)
                while height >= low:
                    mark[stack[height]] = _CLOSED + n_components
                    order[n_ordered] = stack[height]
                    n_ordered += 1
                    height -= 1
                ends[n_components] = n_ordered
            if not depth:
                break
            depth -= 1
            state = path_state[depth]
            entry = np.int64(path_entry[depth])
            low = min(low, np.int64(path_low[depth]))
    if largest > _SORT_ABOVE:  # a counting sort
        cursor = stack
        for component in range(1, n_components + 1):
            cursor[component] = ends[component]
        for state in range(size):
            if inside[state]:
                component = np.int64(mark[state]) - _CLOSED
                cursor[component] -= 1
                order[cursor[component]] = state
    return n_components


@InPlaceLazyJit
def _solve_components(model: Any, bounds: Any, order: Any, ends: Any, is_member: Any, waiting: Any) -> Any:
    """Fill in the bounds, which start at 0, and the policy. Returns the largest width, and how many are open."""
    lower, upper, _ = bounds
    width = 0.0
    n_open = 0
    begin: Any = 0
    for component in range(len(ends)):
        end = np.int64(ends[component])
        is_solved = True
        if end - begin == 1 and _copy_if_uniform(model, bounds, order[begin]):
            begin = end
            continue
        if end - begin == 1:
            _update(model, bounds, order[begin], 0.0)
        else:
            is_solved = _solve_cycles(model, bounds, order[begin:end], is_member, waiting)
        for place in range(begin, end):
            state = order[place]
            is_solved &= upper[state] - lower[state] <= MAX_WIDTH * upper[state] + _UNDERFLOW
        if is_solved:
            for place in range(begin, end):
                width = max(width, upper[order[place]] - lower[order[place]])
        else:
            n_open += end - begin
            for place in range(begin, end):
                lower[order[place]] = -_OPEN
                upper[order[place]] = _OPEN
        begin = end
    return width, n_open


@inner_loop
def _copy_if_uniform(model: Any, bounds: Any, state: Any) -> bool:
    """If a state has no exit or self-loop and its successors all have one exact value, it gets that value too."""
    indptr, indices, _, exit, first, _, _ = model
    lower, upper, _ = bounds
    begin = indptr[first[state]]
    end = indptr[first[state + 1]]
    if begin == end:
        return False
    value = lower[indices[begin]]
    for k in range(begin, end):
        if upper[indices[k]] != value or lower[indices[k]] != value or indices[k] == state:
            return False
    for row in range(first[state], first[state + 1]):
        if exit[row] or indptr[row] == indptr[row + 1]:
            return False
    lower[state] = upper[state] = value
    return True


@inner_loop
def _row_bounds(model: Any, bounds: Any, state: Any, row: Any, overshoot: float) -> tuple[float, float, float]:
    """The mean value after a row, given that it moves: a lower bound, an upper one, and that with the overshoot."""
    indptr, indices, data, exit, _, exit_value, _ = model
    lower, upper, _ = bounds
    outflow = exit[row]
    if indptr[row + 1] - indptr[row] == 1 and not outflow and indices[indptr[row]] != state:  # a sure move
        successor = indices[indptr[row]]
        return lower[successor], upper[successor], upper[successor]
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


@inner_loop
def _update(model: Any, bounds: Any, state: Any, overshoot: float) -> tuple[float, bool]:
    """One Bellman update. Returns the relative rise of the lower bound, and whether the upper bound rose."""
    _, _, _, _, first, _, maximize = model
    lower, upper, policy = bounds
    low = lower[state] if maximize else np.inf
    high = raised = 0.0 if maximize else np.inf
    for row in range(first[state], first[state + 1]):
        row_low, row_high, row_raised = _row_bounds(model, bounds, state, row, overshoot)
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


@inner_loop
def _values_outside(model: Any, bounds: Any, members: Any, is_member: Any) -> tuple[float, float]:
    """The least lower bound and the highest upper bound that a move out of a component leads to."""
    indptr, indices, _, exit, first, exit_value, _ = model
    lower, upper, _ = bounds
    least = 1.0
    most = 0.0
    for state in members:
        for row in range(first[state], first[state + 1]):
            if exit[row]:
                least = min(least, exit_value)
                most = max(most, exit_value)
        for k in range(indptr[first[state]], indptr[first[state + 1]]):
            if not is_member[indices[k]]:
                least = min(least, lower[indices[k]])
                most = max(most, upper[indices[k]])
    return least, most


@inner_loop
def _leads_out(model: Any, policy: Any, state: Any, is_member: Any) -> bool:
    """Whether a state moves to one that is no member: by every row, or when maximising, by a row that it then takes."""
    indptr, indices, data, exit, first, _, maximize = model
    if not maximize or first[state + 1] - first[state] == 1:
        for row in range(first[state], first[state + 1]):
            for k in range(indptr[row], indptr[row + 1]):
                if not is_member[indices[k]]:
                    break
            else:
                if not exit[row]:
                    return False
        return True
    best = 0.0
    for row in range(first[state], first[state + 1]):
        onward = exit[row]
        back = 0.0
        for k in range(indptr[row], indptr[row + 1]):
            if not is_member[indices[k]]:
                onward += data[k]
            elif indices[k] != state:
                back += data[k]
        if onward > best * (onward + back):
            best = onward / (onward + back)
            policy[state] = row
            if back == 0:
                break
    return best >= _MIN_PROGRESS


@inner_loop
def _is_left_surely(model: Any, policy: Any, members: Any, is_member: Any, waiting: Any) -> bool:
    """Whether some policy is sure to leave a component, or when minimising, every policy.

    States that lead out stop being members, until none is left. The scans take turns in their direction.
    """
    n_waiting = len(members)
    for place in range(n_waiting):
        waiting[place] = members[place]
    looks_left = _MAX_SCANS * n_waiting
    while n_waiting and looks_left > 0:
        looks_left -= n_waiting
        n_kept = 0
        for place in range(n_waiting):
            state = waiting[place]
            if _leads_out(model, policy, state, is_member):
                is_member[state] = False
            else:
                waiting[n_kept] = state
                n_kept += 1
        if n_kept == n_waiting:
            break
        n_waiting = n_kept
        for place in range(n_waiting // 2):
            state = waiting[place]
            waiting[place] = waiting[n_waiting - 1 - place]
            waiting[n_waiting - 1 - place] = state
    return n_waiting == 0


@inner_loop
def _iterate(model: Any, bounds: Any, members: Any) -> bool:
    """Value iteration from 0. Returns whether a sweep raised no upper bound, which proves them all."""
    checked_rise = np.inf
    n_slow = 0
    while True:
        largest_rise = 0.0
        for _ in range(_SWEEPS_PER_CHECK):
            largest_rise = 0.0
            is_at_rest = True
            for state in members:
                rise, has_risen = _update(model, bounds, state, _OVERSHOOT)
                largest_rise = max(largest_rise, rise)
                is_at_rest &= not has_risen
            if is_at_rest and largest_rise <= _OVERSHOOT:
                return True
        if not largest_rise * _MIN_CONTRACTION < checked_rise:
            n_slow += 1
            if n_slow == _MAX_SLOW_CHECKS:
                return False
        checked_rise = largest_rise


@inner_loop
def _solve_cycles(model: Any, bounds: Any, members: Any, is_member: Any, waiting: Any) -> bool:
    """Bound a component of several states. Returns whether that succeeded."""
    lower, upper, policy = bounds
    first = model[4]
    has_choice = False
    for state in members:
        is_member[state] = True
        has_choice |= first[state + 1] - first[state] > 1
    least, most = _values_outside(model, bounds, members, is_member)
    # If all ways out are worth the same, it only matters whether one is taken.
    is_uniform = most - least <= _OVERSHOOT * most
    if is_uniform and most > 0 and has_choice:  # a chain is sure to take one
        is_uniform = _is_left_surely(model, policy, members, is_member, waiting)
    for state in members:
        is_member[state] = False
        if is_uniform:
            lower[state] = min(least, most)
            upper[state] = most
    return is_uniform or (most < _OPEN and _iterate(model, bounds, members))
