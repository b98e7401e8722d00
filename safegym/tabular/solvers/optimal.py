"""The least risk and the likeliest goal of a known model, over all policies and with no horizon."""

from __future__ import annotations

import numpy as np

from safegym.mdp import MDP
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.graph import policy_towards
from safegym.tabular.numerics.proof import ProvedOptimum
from safegym.tabular.solvers import chains
from safegym.tabular.solvers.reachability import reach_probability

TIE_TOLERANCES = (1e-10, 1e-12, 1e-15)
"""Actions whose risks are this close count as equally safe. Each is tried in turn, since a policy that lingers can
add such differences up."""
MAX_RISK_GAP = 1e-9
"""A policy chosen among tied actions is kept only if its own risk is this close to the least."""


class ReachAvoidProblem:
    """The least risk and the likeliest goal of a model.

    Attributes:
        inside: ``(S,)`` booleans: the taboo set H, of the states that are neither unsafe nor goals.
        moves: The available actions of all states.
    """

    def __init__(self, mdp: MDP) -> None:
        self.mdp = mdp
        self.inside = chains.taboo(mdp)
        self.moves = chains.available_choices(mdp)

    def safest(self) -> ProvedOptimum:
        """An ``(S, A)`` policy and the ``(S,)`` least risk. Among the safest, the likeliest to reach a goal."""
        mdp = self.mdp
        best = reach_probability(self.moves, self.inside, mdp.unsafe, exit_value=1.0, decompose=mdp.grid is None)
        if mdp.goal.any():
            best = self._break_ties(*best)
        return self._as_table(best)

    def likeliest(self) -> ProvedOptimum:
        """An ``(S, A)`` policy and the ``(S,)`` highest probability of a goal before an unsafe event."""
        return self._as_table(self._likeliest(self.moves, self.inside))

    def _likeliest(self, moves: Choices, states: np.ndarray) -> ProvedOptimum:
        return reach_probability(moves, states, self.mdp.goal, maximize=True, decompose=self.mdp.grid is None)

    def _likeliest_by(self, allowed: np.ndarray, states: np.ndarray, otherwise: np.ndarray) -> ProvedOptimum:
        """``_likeliest`` with a mask of allowed rows. The policy takes the rows ``otherwise`` outside ``states``."""
        rows = np.flatnonzero(allowed & states[self.moves.owner])
        best = self._likeliest(self.moves.select(rows, np.arange(len(states))), states)
        policy = otherwise.astype(np.int64)
        policy[states] = rows[best.policy[states]]
        return best._replace(policy=policy)

    def _break_ties(self, policy: np.ndarray, risk: np.ndarray, error: float) -> ProvedOptimum:
        """Among the policies with the ``(S,)`` least risk, such as ``policy``, the likeliest to reach a goal."""
        moves = self.moves
        riskless = self.inside & (risk == 0)
        if not riskless.any():  # then every policy ends, and the goal has all the probability that the risk leaves
            return ProvedOptimum(policy, risk, error)
        riskless_rows = (moves.mean(risk > 0) == 0) & (moves.exit == 0)
        policy, reach, _ = self._likeliest_by(riskless_rows, riskless, policy)
        at_risk = self.inside & ~riskless
        if (reach[riskless] < 1).any() and at_risk.any():
            # Some riskless states may miss the goal, so equally safe actions can differ in how often they reach it.
            advantage = moves.advantage(moves.exit, [risk])[0]
            for tolerance in TIE_TOLERANCES:
                tied = np.where(riskless[moves.owner], riskless_rows, advantage <= tolerance * risk[at_risk].max())
                tied[policy] = True
                trial = self._likeliest_by(tied, self.inside, policy).policy
                trial_risk, trial_error = chains.risk(self.mdp, moves.follow(trial))
                if (gap := np.abs(trial_risk - risk).max()) <= MAX_RISK_GAP:
                    return ProvedOptimum(trial, risk, error + trial_error + gap)
        return ProvedOptimum(policy, risk, error)

    def _as_table(self, best: ProvedOptimum) -> ProvedOptimum:
        """Turn the rows of ``moves`` that a policy takes on H into an ``(S, A)`` table."""
        mdp = self.mdp
        rows = np.where(self.inside, best.policy, self._settled_rows())
        table = np.zeros(mdp.available.shape)
        table.ravel()[mdp.choice_rows.take(rows)] = 1
        return best._replace(policy=table)

    def _settled_rows(self) -> np.ndarray:
        """``(S,)`` rows for where the question is settled: from an unsafe state that can be left, towards a goal."""
        mdp = self.mdp
        rows = self.moves.first[:-1]
        has_choice = mdp.unsafe & (rows + 1 < self.moves.first[1:])
        if mdp.goal.any() and has_choice.any() and (has_choice & ~mdp.ends).any():
            everything = Choices.of(mdp.choices, np.zeros(len(mdp.choice_rows)), self.moves.owner)
            found = policy_towards(everything, everything.mean(mdp.goal))
            rows = np.where(found < 0, rows, found)
        return rows
