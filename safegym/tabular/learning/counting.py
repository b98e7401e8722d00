"""From transitions to counts, and from counts to a model with intervals."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from safegym.errors import ArgumentError, DataError
from safegym.mdp import MDP
from safegym.mdp.matrices import as_matrix, entry_rows
from safegym.tabular.learning.intervals import SampledStarts, confidence_sequence, unseen_mass
from safegym.tabular.learning.model import UNSEEN, Counted, LearnedMDP
from safegym.tabular.learning.world import World
from safegym.transitions import Transitions
from safegym.transitions.episodes import first_rows

STARTS_SHARE = 0.1
"""Of the risk, for the start distribution, where that is known only from the episodes."""
FLAGS = 8
"""An outcome is a next state and three flags: unsafe, goal and terminated."""


class Counter:
    """``support`` is ``None``, or says which next states are possible: ``True`` for those of the env's table."""

    def __init__(self, world: World, support: Any, cost: Any) -> None:
        self.world, self.size = world, world.states.size
        self.cost = cost
        self._possible = None if support is None or support is False else self._support(support)
        self._keys, self._times = np.zeros(0, np.int64), np.zeros(0)
        self._starts, self._rewards = np.zeros(self.size), np.zeros(world.frame.cost.size)

    def add(self, log: Transitions) -> None:
        world = self.world
        source = world.states.index(log.states)
        row = source * world.actions.size + (0 if log.actions is None else world.actions.index(log.actions))
        target, unsafe, goal = world.events(log.arrivals(np.arange(len(log))))
        keys = self._key(row, target, unsafe, goal, log.terminated)
        self._keys, inverse = np.unique(np.append(self._keys, keys), return_inverse=True)
        self._times = np.bincount(inverse, np.append(self._times, np.ones(len(keys)))).astype(float)
        self._starts += np.bincount(source[first_rows(log)], minlength=self.size)
        if isinstance(self.cost, str):
            if self.cost != "rewards" or log.rewards is None:
                raise ArgumentError('cost is text. Give (S, A) numbers, or "rewards" where there are rewards.')
            self._rewards += np.bincount(row, log.rewards, len(self._rewards))

    def model(self, confidence: float, share: float = 1.0, room: int = 1) -> LearnedMDP:
        """The intervals spend ``share`` of 1 - confidence, and would hold for ``room`` times the states and actions."""
        frame, risk = self.world.frame, (1 - confidence) * share
        starts, risk = None, risk * (1 - STARTS_SHARE * (frame.initial is None))
        if frame.initial is None and self._starts.any():
            starts = SampledStarts.of(self._starts, self.size * room, (1 - confidence) * share * STARTS_SHARE)
        rows, seen = frame.cost.size, self._decode(self._keys, self._times)
        ends = self._ends(seen)
        outcomes = self._with_unseen(seen) if self._possible is None else self._within_support(seen, ends)
        tries = np.bincount(outcomes.row, outcomes.times, rows).astype(np.int64)
        widths = np.bincount(outcomes.row, minlength=rows)
        if self._possible is None:
            possible, risk = self.size * room * FLAGS, risk / (2 * rows * room**2)
            low, high = confidence_sequence(outcomes.times, tries[outcomes.row], risk / possible)
            missing = outcomes.next_state == UNSEEN
            low[missing], high[missing] = 0, unseen_mass(widths - 1, tries, possible, risk)
        else:
            uncertain = widths[outcomes.row] > 1
            low, high = confidence_sequence(outcomes.times, tries[outcomes.row], risk / max(uncertain.sum(), 1))
            low[~uncertain] = 1
        return LearnedMDP(self._labelled(tries), ends, outcomes, low, high, confidence, starts)

    def _key(self, row: Any, target: Any, unsafe: Any, goal: Any, terminated: Any) -> np.ndarray:
        return (row.astype(np.int64) * self.size + target) * FLAGS + 4 * unsafe + 2 * goal + (terminated & ~goal)

    def _decode(self, keys: np.ndarray, times: np.ndarray) -> Counted:
        row, target = np.divmod(keys // FLAGS, self.size)
        return Counted(row, target, keys & 4 > 0, keys & 2 > 0, keys & 1 > 0, times.astype(np.int64))

    def _ends(self, seen: Counted) -> np.ndarray:
        """Goals, and the states in which every episode that came there has terminated."""
        lived = np.bincount(seen.row // self.world.actions.size, minlength=self.size) > 0
        lived[seen.next_state[~seen.terminated & ~seen.goal]] = True
        ends = (np.bincount(seen.next_state, minlength=self.size) > 0) & ~lived
        if self._possible is None:  # a termination is then an outcome of its own, and assumes nothing of its state
            return self.world.frame.goal | (ends & self.world.frame.unsafe)
        return self.world.frame.goal | ends | self._possible.ends

    def _with_unseen(self, seen: Counted) -> Counted:
        rows = np.arange(self.world.frame.cost.size)
        places = seen.row.searchsorted(rows, "right")
        extra: Any = rows, UNSEEN, False, False, False, 0
        return Counted(*(np.insert(part, places, value) for part, value in zip(seen, extra, strict=True)))

    def _support(self, support: Any) -> MDP:
        world = self.world
        if support is True and world.table is None:
            raise ArgumentError("support=True needs an env that publishes its table. Give an MDP or an array.")
        possible = world.table if support is True else support
        if not isinstance(possible, MDP):
            pattern = as_matrix(support, "support").astype(bool).astype(float)
            rows, size = pattern.shape
            empty = np.flatnonzero(np.diff(pattern.indptr) == 0)
            pattern += sparse.csr_array((np.ones(len(empty)), (empty, empty // (rows // size))), shape=pattern.shape)
            possible = MDP(sparse.diags_array(1 / pattern.sum(axis=1)) @ pattern)
        if possible.P.shape != world.frame.P.shape:
            raise DataError(f"The support has shape {possible.P.shape}, and the model {world.frame.P.shape}.")
        if world.goal_steps is not None or (world.unsafe_steps is not None and possible.unsafe_transitions is None):
            raise ArgumentError(
                "With a support, give unsafe= and goal= as states, or give the support as an MDP that holds the "
                "unsafe transitions; support=True takes the env's."
            )
        return possible

    def _within_support(self, seen: Counted, ends: np.ndarray) -> Counted:
        """Here the state alone decides whether an episode ends."""
        frame, possible = self.world.frame, self._possible
        assert possible is not None
        parts = []
        for matrix, unsafe in ((possible.safe_transitions, False), (possible.unsafe_transitions, True)):
            if matrix is not None:
                to = matrix.indices
                parts.append(self._key(entry_rows(matrix), to, frame.unsafe[to] | unsafe, frame.goal[to], ends[to]))
        keys, times = np.unique(np.concatenate(parts)), self._times * ~ends[seen.row // frame.n_actions]
        to = seen.next_state
        found = self._key(seen.row, to, seen.unsafe, seen.goal, seen.terminated | ends[to])
        places = keys.searchsorted(found).clip(max=len(keys) - 1)
        for k in np.flatnonzero((keys[places] != found) & (times > 0))[:1]:
            state, action = divmod(int(seen.row[k]), frame.n_actions)
            how = " and terminated" * bool(seen.terminated[k] and not ends[to[k]])
            raise DataError(
                f"State {frame.states.name(state)}, action {frame.action_names[action]} led to state "
                f"{frame.states.name(to[k])}{how}, which the support rules out. Correct the support, or drop it."
            )
        return self._decode(keys, np.bincount(places, times, len(keys)))

    def _labelled(self, tries: np.ndarray) -> MDP:
        frame, changes = self.world.frame, {}
        if frame.initial is None and self._starts.any():
            changes["initial"] = self._starts / self._starts.sum()
            changes["notes"] = (*frame.notes, "The start distribution is sampled. Bounds from it allow for that.")
        if self.cost is not None:
            changes["cost"] = -self._rewards / np.maximum(tries, 1) if isinstance(self.cost, str) else self.cost
        return frame.replace(**changes) if changes else frame
