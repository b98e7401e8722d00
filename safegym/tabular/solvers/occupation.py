"""The slides' linear program over occupation measures, solved by generating its corners.

Each corner is a deterministic policy, found by policy iteration on the cost plus the priced constraints. The best
mix of the corners so far sets the next prices. At the end, the proved optimum at the last prices is a lower bound
that the mix meets, which is the LP's duality.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safegym.errors import InfeasibleError, LimitError, UnboundedError
from safegym.tabular.numerics.graph import head_for, reachable, sure_to_exit
from safegym.tabular.numerics.iteration import Unbounded
from safegym.tabular.numerics.shortest_path import ShortestPath
from safegym.tabular.solvers.master import Mix, cheapest_mix, nearest_mix
from safegym.tabular.solvers.phases import Phases, visits

MAX_CORNERS = 1_000
GAIN = 1e-11
"""A corner is new if it lowers the priced cost by this share."""
TIE = 1e-10
"""A total within this share of its limit is at the limit, so that rounding never rules out the cheapest policy."""


class Corner(NamedTuple):
    policy: np.ndarray
    visits: np.ndarray
    totals: np.ndarray
    error: float
    """Of its priced cost as the optimum; infinite if that was not proved."""


class Program:
    """``costs`` hold a number for each row of ``phases``: first the cost, then each total that has a limit.

    It ranges over the ``allowed`` rows that the start can reach, and over the policies that end.
    """

    def __init__(self, phases: Phases, initial: np.ndarray, costs: Sequence[np.ndarray], allowed: np.ndarray) -> None:
        self.phases, choices, start = phases, phases.choices, phases.entering(initial)
        self._ending, self._way_out = sure_to_exit(choices, allowed)
        if start[self._way_out < 0].any():
            raise InfeasibleError(
                "No policy is sure to end from the start: each may go on for ever without reaching a goal or a state "
                "that no action leaves. Check the goals, or use safest_policy or reach_avoid."
            )
        self._states = reachable(choices, start > 0, self._ending)
        self._choices, self._rows = choices.within(self._states, self._ending)
        self._start, self._costs = start[self._states], np.array([cost[self._rows] for cost in costs])
        self._paths = ShortestPath(self._choices, phases.goal[self._rows])
        self.corners: list[Corner] = []

    @property
    def totals(self) -> np.ndarray:
        return np.array([corner.totals for corner in self.corners])

    def _snapped(self, limits: np.ndarray) -> np.ndarray:
        totals = self.totals
        totals[:, 1:] = np.where(np.abs(totals[:, 1:] - limits) <= TIE * np.abs(limits), limits, totals[:, 1:])
        return totals

    def add_corner(self, prices: np.ndarray, *, check: bool) -> Corner:
        """The best policy for these weights on the costs."""
        if len(self.corners) >= MAX_CORNERS:
            raise LimitError(f"The optimum needs over {MAX_CORNERS:,} policies to be tried. Use fewer constraints.")
        try:
            policy, _, error = self._paths.minimize(prices @ self._costs, check=check)
        except Unbounded:
            raise UnboundedError(
                "The cost is unbounded below: the start can reach a cycle of negative cost, and circle it for as long "
                "as it likes. Make the cost of every cycle 0 or more."
            ) from None
        same = next((corner for corner in self.corners if np.array_equal(corner.policy, policy)), None)
        if same is None:
            flow = visits(self._choices.follow(policy), self._start)
            same = Corner(policy, flow, self._costs[:, policy] @ flow, error)
            self.corners.append(same)
        return same._replace(error=error)

    def make_feasible(self, limits: np.ndarray) -> np.ndarray:
        """Add corners until a mix meets the limits, or none can. Returns by how much the nearest mix exceeds each.

        The cost keeps a fading weight at first, because the plain least risk is by far the hardest corner to find.
        """
        cheapest = self.add_corner(np.eye(len(limits) + 1)[0], check=False).totals[0]
        fading = [1e-7, 1e-4, 1e-2] if cheapest else []
        while True:
            totals = self._snapped(limits)
            mix = nearest_mix(totals, limits)
            excess = mix.shares @ totals[:, 1:] - limits
            if excess.max() <= (0 if len(limits) == 1 else 1e-13):
                return excess
            weight = fading.pop() / abs(cheapest) if fading else 0.0
            found = self.add_corner(np.append(weight, mix.prices), check=not weight)
            if not weight and mix.prices @ (found.totals[1:] - limits) >= mix.prices @ excess - 1e-13:
                return excess

    def optimize(self, limits: np.ndarray) -> tuple[Mix, Corner]:
        """The best mix, and the proved optimum at its prices."""
        check = False
        while True:
            mix, known = cheapest_mix(self._snapped(limits), limits), len(self.corners)
            prices = np.append(1, mix.prices)
            current = (self.totals @ prices).min()
            found = self.add_corner(prices, check=check)
            settled = found.totals @ prices >= current - GAIN * max(1, np.abs(found.totals) @ prices)
            if settled and np.isfinite(found.error):
                return Mix(np.pad(mix.shares, (0, len(self.corners) - known)), mix.prices), found
            check = settled

    def mixed(self, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row of the phases: the mix's occupation measure, and a full policy that has it."""
        choices, main = self.phases.choices, self.corners[int(shares.argmax())]
        flow = np.zeros(len(choices.owner))
        for share, corner in zip(shares, self.corners, strict=True):
            flow[self._rows[corner.policy]] += share * corner.visits
        # The slides' ratio is 0/0 where no flow arrives. There, follow the main corner, or else head for an end.
        rows = choices.first[:-1]
        if not self._states.all():
            for found in (
                head_for(choices, choices.exit),
                self._way_out,
                head_for(choices, self.phases.goal, self._ending),
            ):
                rows = np.where(found < 0, rows, found)
        rows = rows.copy()
        rows[self._states] = self._rows[main.policy]
        policy = np.zeros(len(flow))
        policy[rows] = 1
        total = np.bincount(choices.owner, flow, choices.size)[choices.owner]
        return flow, np.divide(flow, total, out=policy, where=total > 1e-14)
