"""Chooses, for each part of a formula, the tracker with the least memory."""

from __future__ import annotations

from safegym.specs.temporal.core import All, Delay, Node, Not, Until, is_immediate, lookahead, negation
from safegym.specs.temporal.obligations import (
    WORD_BITS,
    AlwaysTracker,
    ConjunctionTracker,
    DelayTracker,
    EventuallyAlwaysTracker,
    ImmediateTracker,
    ImplicationTracker,
    NegationTracker,
    Tracker,
    UntilTracker,
)
from safegym.specs.temporal.overlapping import HistoryTracker, PoolTracker

_MAX_ENTRY = 8
"""The most numbers for one obligation in a pool. Pools of pools would grow with the square of the window."""
_MAX_BOUNDED_ENTRY = 4
"""The same where every window is bounded. On four nested windows of 20, a history took a quarter of a pool's time."""
_MAX_POOL = 4096
"""The most numbers in a pool. A history of the same steps takes a bit where a pool takes a float."""


def build(node: Node, horizon: int, *, once: bool) -> Tracker:
    """The tracker of a formula.

    Args:
        node: The formula.
        horizon: The last step of any trace.
        once: Whether it must hold at one step of an episode at most.

    Returns:
        The first of these that fits: counters, a tracker of the negation, a pool of those, or a history of the signals.
    """
    if (tracker := _conjunctive(node, horizon, once)) is not None:
        return tracker
    # The most steps for which one obligation can stay open.
    lifetime = max(int(min(lookahead(node), horizon)), 1)
    if (negated := _conjunctive(negation(node), horizon, once=True)) is not None:
        single_obligation = NegationTracker(negated)
        if once:
            return single_obligation
        capacity = int(min(lifetime, single_obligation.max_memories))
        largest = _MAX_BOUNDED_ENTRY if lifetime < horizon else _MAX_ENTRY
        if single_obligation.width <= largest and capacity * single_obligation.width <= _MAX_POOL:
            return PoolTracker(single_obligation, capacity)
    return HistoryTracker(node, lifetime)


def _conjunctive(node: Node, horizon: int, once: bool) -> Tracker | None:
    """A tracker if the formula leaves no choice between futures, so that its obligations merge."""
    if is_immediate(node):
        return ImmediateTracker(node)
    match node:
        case All(parts):
            return ConjunctionTracker([build(part, horizon, once=once) for part in parts])
        case Not(All(parts)) if len(temporal := [part for part in parts if not is_immediate(part)]) == 1:
            # implies(conditions, q), which is not (conditions and not q)
            conditions = tuple(filter(is_immediate, parts))
            condition = conditions[0] if len(conditions) == 1 else All(conditions)
            return ImplicationTracker(condition, build(negation(temporal[0]), horizon, once=once))
        case Delay(part, steps, strong):
            return DelayTracker(build(part, horizon, once=once), steps, strong=strong, once=once)
        case Not(Delay(part, steps, strong)):
            return DelayTracker(build(negation(part), horizon, once=once), steps, strong=not strong, once=once)
        case Until(hold, goal, within) if is_immediate(goal):
            hold_tracker = None if hold is None else build(hold, horizon, once=False)
            return UntilTracker(hold_tracker, goal, within)
        case Until(None, Not(Until(None, lapse, int(stay))), within) if (
            not once and is_immediate(lapse) and stay < WORD_BITS
        ):
            # eventually(always(not lapse, within=stay), within=within)
            return EventuallyAlwaysTracker(negation(lapse), stay, within)
        case Not(Until(hold, goal, within)) if hold is None or is_immediate(hold):
            # always(not goal), up to and including the first step at which hold is false
            releases = None if hold is None else negation(hold)
            return AlwaysTracker(build(negation(goal), horizon, once=False), within, releases)
    return None
