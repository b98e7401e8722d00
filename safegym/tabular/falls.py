"""Whether the cheapest policy steps into a hole on purpose, and the ``unsafe_cost`` at which it stops.

A *hole* is an unsafe event that ends the episode, and so ends its costs. Falling in can be cheaper than going on.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from safegym.errors import InfeasibleError, LimitError
from safegym.mdp import MDP
from safegym.tabular.solvers.phases import Measures

_NEGLIGIBLE = 1e-9
"""A smaller probability, or relative difference in cost, is due to rounding."""
_GROWTH = 4
_MAX_RAISES = 10
"""The search multiplies the rise in ``unsafe_cost`` by ``_GROWTH`` this often, to about a million times the cost."""
_MAX_SPLITS = 60


@dataclass(frozen=True, eq=False)
class Falls:
    """The steps into a hole that a policy takes on purpose.

    Attributes:
        states: The names of the states where it takes them, the likeliest first.
        probability: That of such a fall, from the start.
        unsafe_cost: Above this ``unsafe_cost``, the cheapest policy within the same limits takes none. It is ``None``
            if no such value was found.
    """

    states: tuple[str, ...]
    probability: float
    unsafe_cost: float | None

    def __str__(self) -> str:
        listed = ", ".join(self.states[:3]) + (", ..." if len(self.states) > 3 else "")
        text = (
            f"The policy steps into a hole on purpose, from state {listed}, with probability {self.probability:.4g}: "
            "failing ends the costs."
        )
        if self.unsafe_cost is None:
            return f"{text} No unsafe_cost was found that stops it."
        rounded_up = Context(6, ROUND_CEILING).create_decimal(f"{self.unsafe_cost:.9g}")
        return f"{text} That stops at an unsafe_cost above {float(rounded_up):g}."


class Optimum(Protocol):
    """What the search reads of a constrained result."""

    @property
    def cost(self) -> float: ...
    @property
    def risk(self) -> float: ...
    @property
    def measures(self) -> Measures: ...


class _Line(NamedTuple):
    """A policy's cost against ``unsafe_cost``, which is ``base + unsafe_cost * risk``."""

    base: float
    risk: float
    falls: bool

    def at(self, unsafe_cost: float) -> float:
        return self.base + unsafe_cost * self.risk


def find_falls(mdp: MDP, found: Optimum, unsafe_cost: float, solve: Callable[[float], Optimum]) -> Falls | None:
    """Describe the falls on purpose of a cheapest policy, if it has any.

    Args:
        mdp: The model.
        found: The policy's cost, risk and occupation measures in it.
        unsafe_cost: The one that it was found for.
        solve: Gives the optimum for another ``unsafe_cost``, under the same limits.
    """
    by_state = deliberate_falls(mdp, found.measures.before)
    if by_state.sum() <= _NEGLIGIBLE:
        return None
    states = np.flatnonzero(by_state)
    states = states[np.argsort(-by_state[states], kind="stable")]

    def line(price: float) -> _Line:
        optimum = solve(price)
        falls = deliberate_falls(mdp, optimum.measures.before).sum() > _NEGLIGIBLE
        return _Line(optimum.cost - price * optimum.risk, optimum.risk, bool(falls))

    try:
        threshold = _threshold(line, _Line(found.cost - unsafe_cost * found.risk, found.risk, True), unsafe_cost)
    except (LimitError, InfeasibleError):  # the result stands, even if an optimum with other costs cannot be proved
        threshold = None
    return Falls(tuple(map(mdp.states.name, states.tolist())), float(by_state.sum()), threshold)


def deliberate_falls(mdp: MDP, visits: np.ndarray) -> np.ndarray:
    """``(S,)``: the probability of falling on purpose from each state, given ``(S, A)`` expected visits.

    An action falls on purpose if it more likely falls than not, and another action of its state does not. It also does
    if another that costs no more is at least as likely to lead to each other state, so that it gains only the fall.
    """
    survives = mdp.safe_transitions @ sparse.diags_array(~(mdp.unsafe & mdp.ends) * 1.0)
    falls = mdp.safe_transitions @ (mdp.unsafe & mdp.ends).astype(float)
    if mdp.unsafe_transitions is not None:
        survives = survives + mdp.unsafe_transitions @ sparse.diags_array(~mdp.ends * 1.0)
        falls += mdp.unsafe_transitions @ mdp.ends.astype(float)
    rows = np.flatnonzero(visits.ravel() * falls > 0)
    states = rows // mdp.n_actions
    cost = mdp.cost.ravel()
    on_purpose = np.zeros(len(rows), bool)
    for action in range(mdp.n_actions if rows.size else 0):
        others = states * mdp.n_actions + action
        is_safer = mdp.available[states, action] & (falls[others] < falls[rows] - _NEGLIGIBLE)
        aims_at_hole = (falls[rows] > 0.5 + _NEGLIGIBLE) & (falls[others] <= 0.5 + _NEGLIGIBLE)
        gain = (survives[rows] - survives[others]).maximum(0).sum(axis=1)
        gains_only_the_fall = (gain <= _NEGLIGIBLE * falls[rows]) & (cost[others] <= cost[rows])
        on_purpose |= is_safer & (aims_at_hole | gains_only_the_fall)
    return np.bincount(states, on_purpose * visits.ravel()[rows] * falls[rows], mdp.n_states)


def _threshold(optimum_at: Callable[[float], _Line], falling: _Line, unsafe_cost: float) -> float | None:
    """The ``unsafe_cost`` at which the optimum changes from a policy that falls on purpose to one that does not.

    The least cost is concave and piecewise linear in ``unsafe_cost``. Where the lines of two policies cross, either a
    third is cheaper and replaces the one of its kind, or the crossing is a corner (Eisner and Severance, 1976).
    """
    rise = _GROWTH * max(1, abs(falling.base))
    for _ in range(_MAX_RAISES):
        careful = optimum_at(unsafe_cost + rise)
        if not careful.falls:
            break
        falling = careful
        rise *= _GROWTH
    else:
        return None
    for _ in range(_MAX_SPLITS):
        if falling.risk - careful.risk <= _NEGLIGIBLE * falling.risk:  # equally good at any price, so none decides
            return None
        crossing = (careful.base - falling.base) / (falling.risk - careful.risk)
        between = optimum_at(crossing)
        if between.at(crossing) >= falling.at(crossing) - _NEGLIGIBLE * max(1, abs(falling.at(crossing))):
            return max(crossing, unsafe_cost)
        if between.falls:
            falling = between
        else:
            careful = between
    return None
