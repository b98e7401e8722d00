"""Paths from anchors spread over the support, smoothed into a function of the start that is cheap to call.

The start matters most in the first steps, and what follows is much the same for all. So many paths run a short
first leg, and only a sample of the survivors runs on. Each leg's network values the ends of the leg before.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from safegym.embedding.learning.members import MEMBERS
from safegym.embedding.safety import SUCCESS, UNKNOWN
from safegym.embedding.solvers.anchors import anchors
from safegym.embedding.solvers.direct import DirectSafety
from safegym.embedding.solvers.ends import ends
from safegym.embedding.solvers.network import Network
from safegym.embedding.solvers.paths import SimulatedSafety, Walker, split_among_members
from safegym.embedding.solvers.process import SHORT
from safegym.frames import Frame
from safegym.rollouts.seeds import seeded_globals, stream

BATCH = 16_384
FEWEST_PATHS = 1500
MOST_PATHS = 200_000
PROBE_PATHS = 16


class FittedSafety(SimulatedSafety):
    """``budget`` is the number of simulated steps. A step's network is fitted when it is first asked for.

    The networks read the state alone. That fixes a spec's memory at step 0 only, so later steps then run paths.
    """

    def __init__(self, walker: Walker, budget: int) -> None:
        super().__init__(walker)
        self.budget = budget
        self.columns = walker.process.dynamics.states
        self._direct = DirectSafety(walker, 256, 0.02)
        self._networks: dict[int, Network] = {}
        self._errors: dict[int, float] = {}

    def _shares(self, states: np.ndarray, step: int) -> np.ndarray:
        if step and self.memory_width:
            return self._direct._shares(states, step)
        return self._members(states, step)[0]

    def _ends(self, states: np.ndarray, step: int) -> np.ndarray:
        if step and self.memory_width:
            return self._direct._ends(states, step)
        shares = self._members(states, step)
        value = shares[0, SUCCESS]
        if step not in self._errors:
            self._errors[step] = self._error(step)
        slack = _unsureness(value) * np.hypot(0.06 * (8e6 / self.budget) ** 0.3, 2 * self._errors[step])
        return ends(shares, self.walker.process, step, slack)

    def _error(self, step: int) -> float:
        """The network's error against fresh paths, in units of ``_unsureness``, less what chance explains."""
        rng = np.random.default_rng(stream(self.walker.seed, "probes", step))
        count = int(np.clip(self.budget / 8 / PROBE_PATHS / (self.spec.horizon - step), 16, 512))
        states = anchors(self.walker.process, count, step, rng, self._covered)
        frame = Frame(np.repeat(states, PROBE_PATHS, axis=0), self.layout, step)
        won = self.walker.run(frame, np.zeros(len(frame), np.intp), self.spec.horizon)[0][SUCCESS]
        seen, value = won.reshape(count, -1).mean(axis=1), self._members(states, step)[0, SUCCESS]
        # The cap keeps a few states on a sharp edge from widening every interval.
        excess = np.minimum((seen - value) ** 2 - seen * (1 - seen) / (PROBE_PATHS - 1), 0.1)
        return float(np.sqrt(max(excess.mean() - 2 * excess.std() / count**0.5, 0) / (_unsureness(value) ** 2).mean()))

    def _members(self, states: np.ndarray, step: int) -> np.ndarray:
        if step not in self._networks:
            self._networks[step] = self._fit(step)
        shares = np.zeros((MEMBERS, 3, len(states)), np.float32)
        shares[:, UNKNOWN] = 1
        for start in range(0, len(states), BATCH):
            rows = start + np.flatnonzero(self._covered(states[start : start + BATCH], step))
            shares[:, :, rows] = self._networks[step](self._inputs(states[rows]))
        return shares / np.maximum(shares.sum(axis=1, keepdims=True), 1)

    def _inputs(self, states: np.ndarray) -> np.ndarray:
        return self.columns.encode(self.walker.process.plain(states).T)

    def _covered(self, states: np.ndarray, step: int) -> np.ndarray:
        """``(n,)`` booleans. The network has seen no state outside the support, and must not be asked about one."""
        process, frame = self.walker.process, Frame(states, self.layout, step)
        with seeded_globals(sequence := stream(self.walker.seed, "covered")):
            rng = np.random.default_rng(sequence)
            tries = [self.walker.actions(frame, rng).T for _ in range(2)]
            tries = (
                tries[:1]
                if np.array_equal(tries[0], tries[1])
                else tries + [self.walker.actions(frame, rng).T for _ in range(14)]
            )
        columns = process.plain(states).T.astype(process.dtype)
        uniforms = np.zeros((len(states), 1))
        return np.any([process.dynamics.step(columns, actions, uniforms, 0)[1] for actions in tries], axis=0)

    def _fit(self, step: int) -> Network:
        rng, left = np.random.default_rng(stream(self.walker.seed, "anchors", step)), self.spec.horizon - step
        # A later leg knows only the state, and so neither a spec's memory nor an episode's past.
        cuts = [step, self.spec.horizon] if left <= SHORT or not self.walker.process.markov else None
        cuts = cuts or [step, step + int(np.clip(left // 8, 12, 32)), self.spec.horizon]
        counts = np.clip(self.budget // ((len(cuts) - 1) * np.diff(cuts)), FEWEST_PATHS, MOST_PATHS)
        counts = np.minimum(counts, self.budget // 50)
        states = anchors(self.walker.process, int(counts[0]), step, rng, self._covered)
        return self._leg(states, cuts, counts, rng)

    def _leg(self, states: np.ndarray, cuts: list[int], counts: np.ndarray, rng: np.random.Generator) -> Network:
        members = split_among_members(len(states))
        shares, going, reached = np.empty((3, len(states)), np.float32), [], []
        for start in range(0, len(states), BATCH):
            part = slice(start, start + BATCH)
            walker = replace(self.walker, seed=int(rng.integers(2**31)))
            shares[:, part], paths, last = walker.run(Frame(states[part], self.layout, cuts[0]), members[part], cuts[1])
            going.append(start + paths)
            reached.append(last)
        paths, last = np.concatenate(going), np.concatenate(reached)
        if len(paths):
            later = self._leg(last[np.resize(rng.permutation(len(last)), counts[1])], cuts[1:], counts[1:], rng)
            for start in range(0, len(paths), BATCH):
                some = paths[start : start + BATCH]
                values = later(self._inputs(last[start : start + BATCH]))
                shares[:, some] = values[members[some], :, np.arange(len(some))].T
        network = Network(self.columns.width, MEMBERS, shares.mean(axis=1), rng)
        if np.ptp(shares, axis=1).max() > 1e-3:
            network.train(self._inputs(states), shares, members, int(np.clip(len(states) // 25, 500, 4000)), rng)
        return network


def _unsureness(value: np.ndarray) -> np.ndarray:
    """How a fitted probability's error varies with that probability."""
    return 0.08 + np.sqrt(value * (1 - value))
