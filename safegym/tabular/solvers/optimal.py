"""The least risk and the likeliest goal of a known model, over all policies and with no horizon."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from safegym.errors import LimitError
from safegym.mdp import MDP
from safegym.policies.policy import one_hot
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.graph import attractor, policy_towards, sure_to_exit
from safegym.tabular.numerics.proof import ProvedOptimum
from safegym.tabular.numerics.shortest_path import ShortestPath
from safegym.tabular.solvers import chains

TIE_TOLERANCES = (1e-10, 1e-12, 1e-15)
"""Actions whose risks are this close count as equally safe. Each is tried in turn, since a policy that lingers can
add such differences up."""
MAX_RISK_GAP = 1e-9
"""A policy chosen among tied actions is kept only if its own risk is this close to the least."""
MAX_STATES_TO_SHORTEN = 600
"""Where a goal is certain, the way with the fewest expected steps is sought on a lattice, or up to this size."""


class ReachAvoidProblem:
    """The MDP on the taboo set H, in which the least risk and the likeliest goal are shortest-path problems.

    Attributes:
        inside: ``(S,)`` booleans: H, the states that are neither unsafe nor goals.
        choices: The available actions of those states. Leaving H is an exit.
        rows: For each row of ``choices``, its row in ``mdp.P``.
        unsafe: For each row, the probability that its step is unsafe.
        goal: For each row, the probability that it steps safely into a goal.
    """

    def __init__(self, mdp: MDP) -> None:
        self.mdp = mdp
        self.inside = chains.taboo(mdp)
        moves = chains.safe_choices(mdp)
        self.choices, self.rows = moves.within(self.inside, mdp.available.ravel())
        self.unsafe = chains.step_risk(mdp, moves)[self.rows]
        self.goal = moves.mean(mdp.goal)[self.rows]

    def safest(self) -> ProvedOptimum:
        """An ``(S, A)`` policy and the ``(S,)`` least risk. Among the safest, the likeliest to reach a goal."""
        choices = self.choices
        # The graph alone separates the states where every policy has some risk from those where one has none.
        at_risk = attractor(choices, self.unsafe > 0, every=True)
        riskless_rows = ~at_risk.rows & ~at_risk.states[choices.owner]
        to_safety = self.goal + choices.mean(~at_risk.states)
        policy, risk, error = self._minimize(at_risk.states, True, self.unsafe, to_safety, cycles=False)
        policy[choices.owner[riskless_rows]] = np.flatnonzero(riskless_rows)
        reach = self._likeliest(riskless_rows, policy)
        policy = reach.policy
        if (reach.values[~at_risk.states] < 1).any() and at_risk.states.any():
            # Some riskless states may miss the goal, so equally safe actions can differ in how often they reach it.
            advantage = choices.advantage(self.unsafe, [risk])[0]
            for tolerance in TIE_TOLERANCES:
                tied = riskless_rows | (at_risk.states[choices.owner] & (advantage <= tolerance * risk.max()))
                tied[policy] = True
                trial = self._likeliest(tied, policy).policy
                trial_risk, trial_error = chains.expected_total(
                    choices.follow(trial), at_risk.states, self.unsafe[trial]
                )
                if (gap := np.abs(trial_risk - risk).max()) <= MAX_RISK_GAP:
                    policy = trial
                    error = error + trial_error + gap
                    break
        risk = np.where(at_risk.states, np.clip(risk, chains.TINY, 1), 0)
        return self._on_all_states(ProvedOptimum(policy, risk, error), self.mdp.unsafe)

    def likeliest(self) -> ProvedOptimum:
        """An ``(S, A)`` policy and the ``(S,)`` highest probability of a goal before an unsafe event."""
        best = self._likeliest(np.ones(len(self.rows), bool), self.choices.first[:-1])
        return self._on_all_states(best, self.mdp.goal)

    def _likeliest(self, allowed: np.ndarray, otherwise: np.ndarray) -> ProvedOptimum:
        """Maximise the probability of a goal on H, by minimising that of a miss over the policies that exit.

        A policy that stays in H for ever misses the goal too, so leaving those out loses nothing.

        Args:
            allowed: Booleans for the rows that the policy may take.
            otherwise: The row for each state from which no goal can be reached.
        """
        choices = self.choices
        if not allowed.any():
            return ProvedOptimum(otherwise, np.zeros(choices.size), 0.0)
        # ``sure`` states can reach a goal with probability 1, and ``possible`` ones with a probability over 0.
        sure_rows, sure_policy = sure_to_exit(choices, allowed & (self.unsafe == 0))
        sure = sure_policy >= 0
        if choices.is_local or choices.size <= MAX_STATES_TO_SHORTEN:  # the way that the graph picks may be very slow
            with suppress(LimitError):
                sure_policy = self._minimize(sure, sure_rows, np.ones(len(sure_rows)), self.goal, check=False).policy
        other_rows = allowed & ~sure[choices.owner]
        possible = attractor(choices, self.goal > 0, allowed).states if other_rows.any() else sure
        if (possible == sure).all():
            return ProvedOptimum(np.where(sure, sure_policy, otherwise), sure.astype(float), 0.0)
        step_miss = self.unsafe + choices.mean(~possible)
        step_success = self.goal + choices.mean(sure)
        policy, miss, error = self._minimize(possible & ~sure, allowed, step_miss, step_success)
        values = np.where(possible, np.clip(1 - miss, chains.TINY, 1), 0)
        policy = np.where(possible, policy, otherwise)
        return ProvedOptimum(np.where(sure, sure_policy, policy), values, error)

    def _minimize(
        self,
        states: np.ndarray,
        allowed: np.ndarray | bool,
        cost: np.ndarray,
        preferred: np.ndarray,
        check: bool = True,
        cycles: bool = True,
    ) -> ProvedOptimum:
        """Solve ``ShortestPath`` on a mask of states with the allowed rows. The other states get row 0 and value 0."""
        if not states.any():
            return ProvedOptimum(np.zeros(len(states), np.int64), np.zeros(len(states)), 0.0)
        subproblem = self.choices
        rows = np.arange(len(cost))
        if not (states.all() and np.all(allowed)):
            subproblem, rows = self.choices.within(states, allowed)
        best = ShortestPath(subproblem, preferred[rows], cycles=cycles).minimize(cost[rows], check=check)
        policy = np.zeros(len(states), np.int64)
        values = np.zeros(len(states))
        policy[states] = rows[best.policy]
        values[states] = best.values
        return ProvedOptimum(policy, values, best.error)

    def _on_all_states(self, best: ProvedOptimum, ones: np.ndarray) -> ProvedOptimum:
        """Extend a solution on H to an ``(S, A)`` policy and ``(S,)`` values, which are 1 on the mask ``ones``."""
        actions = default_actions(self.mdp)
        values = ones.astype(float)
        actions[self.inside] = self.rows[best.policy] % self.mdp.n_actions
        values[self.inside] = best.values
        return ProvedOptimum(one_hot(actions, self.mdp.n_actions), values, best.error)


def default_actions(mdp: MDP) -> np.ndarray:
    """``(S,)`` actions for where the question is settled: from an unsafe state that can be left, towards a goal."""
    actions = mdp.available.argmax(axis=1)
    if (mdp.unsafe & ~mdp.ends).any():
        everything = Choices.of(mdp.P, np.zeros(mdp.P.shape[0]))
        rows = policy_towards(everything, mdp.P @ mdp.goal.astype(float), mdp.available.ravel())
        actions = np.where(rows < 0, actions, rows % mdp.n_actions)
    return actions
