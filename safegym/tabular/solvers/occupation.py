"""The slides' linear program over occupation measures, solved by column generation (Dantzig and Wolfe, 1960).

Each *corner* of the feasible set is a deterministic policy. One is found by policy iteration on the Lagrangian: the
cost plus each constrained total times its *price*, or Lagrange multiplier. The best mixture of the corners so far sets
the next prices. At the end, the proved optimum at the last prices is a lower bound that the mixture meets, by LP
duality.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safegym.errors import InfeasibleError, LimitError, UnboundedError
from safegym.tabular.numerics.graph import policy_towards, reachable, sure_to_exit
from safegym.tabular.numerics.iteration import Unbounded
from safegym.tabular.numerics.shortest_path import ShortestPath
from safegym.tabular.solvers.master import Mix, cheapest_mix, nearest_mix
from safegym.tabular.solvers.phases import Phases, visits

MAX_CORNERS = 1_000
MIN_IMPROVEMENT = 1e-11
"""A corner counts as better only if it lowers the Lagrangian cost by this fraction."""
LIMIT_TOLERANCE = 1e-10
"""A total within this fraction of its limit is at the limit, so that rounding never rules out the cheapest policy."""
_EXCESS_ROUNDING = 1e-13
"""An excess over a limit, or a fall in it, that is this small is due to rounding."""
_FADING_COST_WEIGHTS = (1e-2, 1e-4, 1e-7)
"""The weights of the cost, relative to the least cost, in the first searches for a feasible policy."""
_MIN_OCCUPATION = 1e-14
"""A state with fewer expected visits counts as never visited."""


class Corner(NamedTuple):
    """A deterministic policy on the n states that the start can reach.

    Attributes:
        policy: ``(n,)``: the row that each state takes.
        visits: ``(n,)``: the expected number of visits from the start.
        totals: ``(1 + m,)``: the expected cost, and then each total that has a limit.
        error: How far its Lagrangian cost may be from the optimum; infinite if that was not proved.
    """

    policy: np.ndarray
    visits: np.ndarray
    totals: np.ndarray
    error: float


class OccupationLP:
    """The LP over the occupation measures of the policies that are sure to end, and its corners so far.

    Args:
        phases: The model.
        initial: ``(S,)`` start probabilities.
        costs: 1 + m arrays with a number for each row of ``phases``: first the cost, then each total with a limit.
        allowed: Booleans for the rows that a policy may take.

    Raises:
        InfeasibleError: If no policy is sure to end from the start.
    """

    def __init__(self, phases: Phases, initial: np.ndarray, costs: Sequence[np.ndarray], allowed: np.ndarray) -> None:
        self.phases = phases
        choices = phases.choices
        start = phases.entering(initial)
        self._proper_rows, self._proper_policy = sure_to_exit(choices, allowed)
        if start[self._proper_policy < 0].any():
            raise InfeasibleError(
                "No policy is sure to end from the start: each may go on for ever without reaching a goal or another "
                f"end. Check the goals, or use safest_policy or reach_avoid.{phases.trap_advice()}"
            )
        self._states = reachable(choices, start > 0, self._proper_rows)
        self._choices, self._rows = choices.within(self._states, self._proper_rows)
        self._start = start[self._states]
        self._costs = np.array([cost[self._rows] for cost in costs])
        self._paths = ShortestPath(self._choices, phases.goal[self._rows])
        self.corners: list[Corner] = []

    @property
    def totals(self) -> np.ndarray:
        """``(k, 1 + m)``: the totals of each corner so far."""
        return np.array([corner.totals for corner in self.corners])

    def _snapped(self, limits: np.ndarray) -> np.ndarray:
        """``totals``, with each that is within rounding of its limit set to that limit."""
        totals = self.totals
        is_at_limit = np.abs(totals[:, 1:] - limits) <= LIMIT_TOLERANCE * np.abs(limits)
        totals[:, 1:] = np.where(is_at_limit, limits, totals[:, 1:])
        return totals

    def add_corner(self, prices: np.ndarray, *, check: bool) -> Corner:
        """Find the policy that minimises a weighted sum of the totals, and keep it if it is new.

        Args:
            prices: ``(1 + m,)`` weights.
            check: Prove that the policy is optimal.

        Raises:
            UnboundedError: If the weighted cost has a negative cycle.
            LimitError: If there are already ``MAX_CORNERS`` corners.
        """
        if len(self.corners) >= MAX_CORNERS:
            raise LimitError(f"The optimum needs over {MAX_CORNERS:,} policies to be tried. Use fewer constraints.")
        try:
            policy, _, error = self._paths.minimize(prices @ self._costs, check=check)
        except Unbounded:
            raise UnboundedError(
                "The cost is unbounded below: the start can reach a cycle of negative cost, and circle it for as long "
                "as it likes. Make the cost of every cycle 0 or more."
            ) from None
        for known in self.corners:
            if np.array_equal(known.policy, policy):
                return known._replace(error=error)
        occupation = visits(self._choices.follow(policy), self._start)
        corner = Corner(policy, occupation, self._costs[:, policy] @ occupation, error)
        self.corners.append(corner)
        return corner

    def make_feasible(self, limits: np.ndarray) -> np.ndarray:
        """Add corners until a mixture meets the ``(m,)`` limits, or none can.

        The cost keeps a fading weight at first, because the plain least risk is by far the hardest corner to find.

        Returns:
            ``(m,)``: by how much the nearest mixture exceeds each limit.
        """
        cheapest = self.add_corner(np.eye(len(limits) + 1)[0], check=False).totals[0]
        cost_weights = list(_FADING_COST_WEIGHTS) if cheapest else []
        while True:
            totals = self._snapped(limits)
            mix = nearest_mix(totals, limits)
            excess = mix.shares @ totals[:, 1:] - limits
            if excess.max() <= (0 if len(limits) == 1 else _EXCESS_ROUNDING):
                return excess
            weight = cost_weights.pop(0) / abs(cheapest) if cost_weights else 0.0
            found = self.add_corner(np.append(weight, mix.prices), check=not weight)
            # A known corner can seem to improve on the mixture, which HiGHS finds only to within its tolerance.
            is_known = len(self.corners) == len(totals)
            is_no_better = mix.prices @ (found.totals[1:] - limits) >= mix.prices @ excess - _EXCESS_ROUNDING
            if not weight and (is_known or is_no_better):
                return excess

    def optimize(self, limits: np.ndarray) -> tuple[Mix, Corner]:
        """Add corners until none improves the mixture. Some mixture must already meet the ``(m,)`` limits.

        Returns:
            The cheapest mixture, and the corner that is proved optimal at its prices.
        """
        check = False  # a proof is costly, so it is asked for only once an unproved search finds nothing better
        while True:
            mix = cheapest_mix(self._snapped(limits), limits)
            n_mixed = len(self.corners)
            prices = np.append(1, mix.prices)
            current = (self.totals @ prices).min()
            found = self.add_corner(prices, check=check)
            converged = found.totals @ prices >= current - MIN_IMPROVEMENT * max(1, np.abs(found.totals) @ prices)
            if converged and np.isfinite(found.error):
                return Mix(np.pad(mix.shares, (0, len(self.corners) - n_mixed)), mix.prices), found
            check = converged

    def mixed(self, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Turn ``(k,)`` weights on the corners into one stochastic policy: π(a | s) = γ(s, a) / Σ_b γ(s, b).

        Returns:
            The occupation measure γ and the probabilities π, each with an entry for every row of ``phases``.
        """
        choices = self.phases.choices
        heaviest = self.corners[int(shares.argmax())]
        occupation = np.zeros(len(choices.owner))
        for share, corner in zip(shares, self.corners, strict=True):
            occupation[self._rows[corner.policy]] += share * corner.visits
        # The slides' ratio is 0/0 where no flow arrives. There, follow the main corner, or else head for an end.
        rows = choices.first[:-1]
        if not self._states.all():
            fallbacks = (  # each overrides those before it, wherever it has a row
                policy_towards(choices, choices.exit),
                self._proper_policy,
                policy_towards(choices, self.phases.goal, self._proper_rows),
            )
            for found in fallbacks:
                rows = np.where(found < 0, rows, found)
        rows = rows.copy()
        rows[self._states] = self._rows[heaviest.policy]
        policy = np.zeros(len(occupation))
        policy[rows] = 1
        state_occupation = np.bincount(choices.owner, occupation, choices.size)[choices.owner]
        return occupation, np.divide(occupation, state_occupation, out=policy, where=state_occupation > _MIN_OCCUPATION)
