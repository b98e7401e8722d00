"""From transitions to counts, and from counts to a model with intervals."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from safegym.errors import ArgumentError, DataError
from safegym.mdp import MDP
from safegym.mdp.matrices import as_matrix, entry_rows
from safegym.tabular.interval_mdp.intervals import SampledStarts, confidence_sequence, unseen_mass
from safegym.tabular.interval_mdp.model import UNSEEN, LearnedMDP, OutcomeCounts
from safegym.tabular.learning.problem import DiscreteProblem
from safegym.transitions import Transitions
from safegym.transitions.episodes import first_rows

STARTS_SHARE = 0.1
"""The fraction of alpha that the start distribution gets, where it is known only from the episodes."""
FLAGS = 8
"""An outcome is a next state and three flags: unsafe, goal and terminated. Its key holds them in its last 3 bits."""
_UNSAFE_BIT = 4
_GOAL_BIT = 2
_TERMINATED_BIT = 1


class OutcomeCounter:
    """Counts the outcomes of each state and action over any number of logs.

    Args:
        problem: How states and actions are numbered and labelled.
        support: The possible next states, as for ``learn``; or ``None``.
        cost: ``(S, A)``, ``"rewards"``, or ``None`` for the problem's own.
    """

    def __init__(self, problem: DiscreteProblem, support: Any, cost: Any) -> None:
        self.problem = problem
        self.size = problem.states.size
        self.cost = cost
        self._possible = None if support is None or support is False else self._support(support)
        self._keys = np.zeros(0, np.int64)
        self._times = np.zeros(0)
        self._starts = np.zeros(self.size)
        self._rewards = np.zeros(problem.template.cost.size)

    def add(self, log: Transitions) -> None:
        """Count a log's transitions and the starts of its episodes, and add up its rewards if they give the cost."""
        problem = self.problem
        source = problem.states.index(log.states)
        row = source * problem.actions.size + (0 if log.actions is None else problem.actions.index(log.actions))
        target, unsafe, goal = problem.events(log.arrivals(np.arange(len(log))))
        keys = self._key(row, target, unsafe, goal, log.terminated)
        self._keys, inverse = np.unique(np.append(self._keys, keys), return_inverse=True)
        self._times = np.bincount(inverse, np.append(self._times, np.ones(len(keys)))).astype(float)
        self._starts += np.bincount(source[first_rows(log)], minlength=self.size)
        if isinstance(self.cost, str):
            if self.cost != "rewards" or log.rewards is None:
                raise ArgumentError('cost is text. Give (S, A) numbers, or "rewards" where there are rewards.')
            self._rewards += np.bincount(row, log.rewards, len(self._rewards))

    def model(self, confidence: float, share: float = 1.0, size_factor: int = 1) -> LearnedMDP:
        """Build the model with intervals from the counts so far.

        Args:
            confidence: That of the model.
            share: The fraction of alpha = 1 - confidence that the intervals may spend.
            size_factor: Make them wide enough for this many times the states and the actions.

        Raises:
            DataError: If a transition was seen that the support rules out.
        """
        template = self.problem.template
        alpha = (1 - confidence) * share
        starts = None
        if template.initial is None:
            if self._starts.any():
                starts = SampledStarts.of(self._starts, self.size * size_factor, alpha * STARTS_SHARE)
            alpha *= 1 - STARTS_SHARE
        n_rows = template.cost.size
        seen = self._decode(self._keys, self._times)
        ends = self._ends(seen)
        outcomes = self._with_unseen(seen) if self._possible is None else self._within_support(seen, ends)
        tries = np.bincount(outcomes.row, outcomes.times, n_rows).astype(np.int64)
        n_outcomes = np.bincount(outcomes.row, minlength=n_rows)
        if self._possible is None:
            # Each row's part of alpha goes half to the outcomes that it could show, and half to the missing mass.
            possible = self.size * size_factor * FLAGS
            row_alpha = alpha / (2 * n_rows * size_factor**2)
            low, high = confidence_sequence(outcomes.times, tries[outcomes.row], row_alpha / possible)
            missing = outcomes.next_state == UNSEEN
            low[missing] = 0
            high[missing] = unseen_mass(n_outcomes - 1, tries, possible, row_alpha)
        else:
            uncertain = n_outcomes[outcomes.row] > 1  # a row's only outcome has probability 1
            low, high = confidence_sequence(outcomes.times, tries[outcomes.row], alpha / max(uncertain.sum(), 1))
            low[~uncertain] = 1
        return LearnedMDP(self._labelled(tries, seen), ends, outcomes, low, high, confidence, starts)

    def _key(self, row: Any, target: Any, unsafe: Any, goal: Any, terminated: Any) -> np.ndarray:
        """``(n,)`` integers that identify outcomes, and sort them by row and then by next state."""
        flags = _UNSAFE_BIT * unsafe + _GOAL_BIT * goal + _TERMINATED_BIT * (terminated & ~goal)
        return (row.astype(np.int64) * self.size + target) * FLAGS + flags

    def _decode(self, keys: np.ndarray, times: np.ndarray) -> OutcomeCounts:
        """The outcomes with these keys and counts: the inverse of ``_key``."""
        row, target = np.divmod(keys // FLAGS, self.size)
        return OutcomeCounts(
            row=row,
            next_state=target,
            unsafe=(keys & _UNSAFE_BIT) > 0,
            goal=(keys & _GOAL_BIT) > 0,
            terminated=(keys & _TERMINATED_BIT) > 0,
            times=times.astype(np.int64),
        )

    def _ends(self, seen: OutcomeCounts) -> np.ndarray:
        """Goals, and the states in which every episode that came there has terminated."""
        continued = np.bincount(seen.row // self.problem.actions.size, minlength=self.size) > 0
        continued[seen.next_state[~seen.terminated & ~seen.goal]] = True
        ends = (np.bincount(seen.next_state, minlength=self.size) > 0) & ~continued
        if self._possible is None:  # a termination is then an outcome of its own, and assumes nothing of its state
            return self.problem.template.goal | (ends & self.problem.template.unsafe)
        return self.problem.template.goal | ends | self._possible.ends

    def _with_unseen(self, seen: OutcomeCounts) -> OutcomeCounts:
        """Append to each row the outcome ``UNSEEN``, with a count of 0."""
        rows = np.arange(self.problem.template.cost.size)
        places = seen.row.searchsorted(rows, "right")
        extra: Any = rows, UNSEEN, False, False, False, 0
        return OutcomeCounts(*(np.insert(part, places, value) for part, value in zip(seen, extra, strict=True)))

    def _support(self, support: Any) -> MDP:
        """The ``support=`` of ``learn`` as an MDP, of which only the pattern of possible transitions is read."""
        problem = self.problem
        if support is True and problem.table is None:
            raise ArgumentError("support=True needs an env that publishes its table. Give an MDP or an array.")
        possible = problem.table if support is True else support
        if not isinstance(possible, MDP):
            pattern = as_matrix(support, "support").astype(bool).astype(float)
            rows, size = pattern.shape
            empty = np.flatnonzero(np.diff(pattern.indptr) == 0)
            pattern += sparse.csr_array((np.ones(len(empty)), (empty, empty // (rows // size))), shape=pattern.shape)
            possible = MDP(sparse.diags_array(1 / pattern.sum(axis=1)) @ pattern)
        if possible.P.shape != problem.template.P.shape:
            raise DataError(f"The support has shape {possible.P.shape}, and the model {problem.template.P.shape}.")
        if problem.goal_steps is not None or (problem.unsafe_steps is not None and possible.unsafe_transitions is None):
            raise ArgumentError(
                "With a support, give unsafe= and goal= as states, or give the support as an MDP that holds the "
                "unsafe transitions; support=True takes the env's."
            )
        return possible

    def _within_support(self, seen: OutcomeCounts, ends: np.ndarray) -> OutcomeCounts:
        """Every outcome that the support allows, with its count. Here the state alone decides if an episode ends."""
        template = self.problem.template
        possible = self._possible
        assert possible is not None
        parts = []
        for matrix, unsafe in ((possible.safe_transitions, False), (possible.unsafe_transitions, True)):
            if matrix is not None:
                next_state = matrix.indices
                parts.append(
                    self._key(
                        entry_rows(matrix),
                        next_state,
                        template.unsafe[next_state] | unsafe,
                        template.goal[next_state],
                        ends[next_state],
                    )
                )
        keys = np.unique(np.concatenate(parts))
        times = self._times * ~ends[seen.row // template.n_actions]
        next_state = seen.next_state
        found = self._key(seen.row, next_state, seen.unsafe, seen.goal, seen.terminated | ends[next_state])
        places = keys.searchsorted(found).clip(max=len(keys) - 1)
        impossible = np.flatnonzero((keys[places] != found) & (times > 0))
        if impossible.size:
            k = impossible[0]
            state, action = divmod(int(seen.row[k]), template.n_actions)
            how = " and terminated" if seen.terminated[k] and not ends[next_state[k]] else ""
            raise DataError(
                f"State {template.states.name(state)}, action {template.action_names[action]} led to state "
                f"{template.states.name(next_state[k])}{how}, which the support rules out. "
                "Correct the support, or drop it."
            )
        return self._decode(keys, np.bincount(places, times, len(keys)))

    def _labelled(self, tries: np.ndarray, seen: OutcomeCounts) -> MDP:
        """The problem's template, with the sampled start distribution, the requested costs and the support's traps."""
        template = self.problem.template
        changes = {}
        if template.initial is None and self._starts.any():
            changes["initial"] = self._starts / self._starts.sum()
            changes["notes"] = (*template.notes, "The start distribution is sampled. Bounds from it allow for that.")
        if self.cost is not None:
            changes["cost"] = -self._rewards / np.maximum(tries, 1) if isinstance(self.cost, str) else self.cost
        if self._possible is not None and self.problem.table is None:
            # A state that no action leaves may be a trap if an episode went on in it.
            went_on = np.bincount(seen.next_state[~seen.terminated], minlength=self.size) > 0
            changes["terminal"] = ~(self._possible.ends & went_on)
        return template.replace(**changes) if changes else template
