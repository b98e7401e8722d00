"""The least risk and the likeliest goal of a known model, over all policies and with no horizon."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from safegym.errors import LimitError
from safegym.mdp import MDP
from safegym.policies.policy import one_hot
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.graph import attractor, head_for, sure_to_exit
from safegym.tabular.numerics.proof import Proved
from safegym.tabular.numerics.shortest_path import ShortestPath
from safegym.tabular.solvers import chains

TIES = (1e-10, 1e-12, 1e-15)
"""Actions whose risks are this close count as equally safe. A policy that lingers on the gap is caught and dropped."""
SMALL = 600


class Game:
    """The states that are neither unsafe nor goals. Each row has a chance of an unsafe step and one of a goal."""

    def __init__(self, mdp: MDP) -> None:
        self.mdp, self.inside, moves = mdp, chains.taboo(mdp), chains.moves(mdp)
        self.choices, self.rows = moves.within(self.inside, mdp.available.ravel())
        self.unsafe = chains.step_risk(mdp, moves)[self.rows]
        self.goal = (moves.mean(mdp.goal))[self.rows]

    def safest(self) -> Proved:
        """An action and the least risk for each state. Among the safest policies, the likeliest to reach a goal."""
        choices = self.choices
        forced = attractor(choices, self.unsafe > 0, every=True)
        calm = ~forced.rows & ~forced.states[choices.owner]
        onward = self.goal + choices.mean(~forced.states)
        policy, risk, error = self._minimize(forced.states, True, self.unsafe, onward, cycles=False)
        policy[choices.owner[calm]] = np.flatnonzero(calm)
        reach = self._likeliest(calm, policy)
        policy = reach.policy
        if (reach.values[~forced.states] < 1).any() and forced.states.any():
            advantage = choices.advantage(self.unsafe, [risk])[0]
            for tie in TIES:
                tied = calm | (forced.states[choices.owner] & (advantage <= tie * risk.max()))
                tied[policy] = True
                trial = self._likeliest(tied, policy).policy
                values, own_error = chains.collected(choices.follow(trial), forced.states, self.unsafe[trial])
                if (gap := np.abs(values - risk).max()) <= 1e-9:
                    policy, error = trial, error + own_error + gap
                    break
        risk = np.where(forced.states, np.clip(risk, chains.TINY, 1), 0)
        return self._in_full(Proved(policy, risk, error), self.mdp.unsafe)

    def likeliest(self) -> Proved:
        """An action and the highest probability of a goal before an unsafe event, for each state."""
        best = self._likeliest(np.ones(len(self.rows), bool), self.choices.first[:-1])
        return self._in_full(best, self.mdp.goal)

    def _likeliest(self, allowed: np.ndarray, otherwise: np.ndarray) -> Proved:
        """Minimises the chance of a miss over the policies that do not stall, since stalling is a miss too."""
        choices = self.choices
        if not allowed.any():
            return Proved(otherwise, np.zeros(choices.size), 0.0)
        certain, direct = sure_to_exit(choices, allowed & (self.unsafe == 0))
        sure = direct >= 0
        if choices.local or choices.size <= SMALL:  # a long way that the graph alone picks may take for ever
            with suppress(LimitError):
                direct = self._minimize(sure, certain, np.ones(len(certain)), self.goal, check=False).policy
        doubtful = allowed & ~sure[choices.owner]
        hopeful = attractor(choices, self.goal > 0, allowed).states if doubtful.any() else sure
        if (hopeful == sure).all():
            return Proved(np.where(sure, direct, otherwise), sure.astype(float), 0.0)
        miss = self.unsafe + choices.mean(~hopeful)
        onward = self.goal + choices.mean(sure)
        policy, missed, error = self._minimize(hopeful & ~sure, allowed, miss, onward)
        values = np.where(hopeful, np.clip(1 - missed, chains.TINY, 1), 0)
        return Proved(np.where(sure, direct, np.where(hopeful, policy, otherwise)), values, error)

    def _minimize(
        self,
        states: np.ndarray,
        allowed: np.ndarray | bool,
        cost: np.ndarray,
        aim: np.ndarray,
        check: bool = True,
        cycles: bool = True,
    ) -> Proved:
        if not states.any():
            return Proved(np.zeros(len(states), np.int64), np.zeros(len(states)), 0.0)
        part, rows = (self.choices, np.arange(len(cost)))
        if not (states.all() and np.all(allowed)):
            part, rows = self.choices.within(states, allowed)
        best = ShortestPath(part, aim[rows], cycles=cycles).minimize(cost[rows], check=check)
        policy, values = np.zeros(len(states), np.int64), np.zeros(len(states))
        policy[states], values[states] = rows[best.policy], best.values
        return Proved(policy, values, best.error)

    def _in_full(self, best: Proved, ones: np.ndarray) -> Proved:
        actions, values = way_out(self.mdp), ones.astype(float)
        actions[self.inside], values[self.inside] = self.rows[best.policy] % self.mdp.n_actions, best.values
        return Proved(one_hot(actions, self.mdp.n_actions), values, best.error)


def way_out(mdp: MDP) -> np.ndarray:
    """``(S,)`` actions for where the question is settled: from an unsafe state that can be left, towards a goal."""
    actions = mdp.available.argmax(axis=1)
    if (mdp.unsafe & ~mdp.ends).any():
        everything = Choices.of(mdp.P, np.zeros(mdp.P.shape[0]))
        rows = head_for(everything, mdp.P @ mdp.goal.astype(float), mdp.available.ravel())
        actions = np.where(rows < 0, actions, rows % mdp.n_actions)
    return actions
