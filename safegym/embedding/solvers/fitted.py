"""Paths from anchors spread over the support, smoothed into a function of the start that is cheap to call.

The start matters most in the first steps, and what follows is much the same for all. So many paths run a short
first leg, and only a sample of the survivors runs on. Each leg's network values the ends of the leg before.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from safegym.embedding.learning.ensemble import ENSEMBLE_SIZE
from safegym.embedding.safety import SUCCESS, UNKNOWN
from safegym.embedding.solvers.anchors import anchors
from safegym.embedding.solvers.direct import DirectSafety
from safegym.embedding.solvers.interval import ensemble_interval
from safegym.embedding.solvers.network import Network
from safegym.embedding.solvers.process import SHORT
from safegym.embedding.solvers.simulator import SimulatedSafety, Simulator, assign_members
from safegym.frames import Frame
from safegym.rollouts.seeds import seeded_globals, stream

BATCH_PATHS = 16_384
FEWEST_PATHS = 1500
"""The fewest paths in a leg, unless the budget has under ``STEPS_PER_PATH`` steps for each."""
MOST_PATHS = 200_000
PROBE_PATHS = 16
"""Fresh paths from each state at which the network's error is measured."""
STEPS_PER_PATH = 50
"""A leg has at most one path for this many steps of the budget."""
PROBE_STATES = (16, 512)
"""The least and the most such states. Between these, they take an eighth of the budget."""
MAX_SQUARED_ERROR = 0.1
"""Caps one state's part in the error, so that a few on a sharp edge do not widen every interval."""
POLICY_SAMPLES = 16
"""A state is covered if any of this many actions of a stochastic policy is."""
FIRST_LEG_STEPS = (12, 32)
"""The least and the most steps of the first leg. Between these, it is an eighth of the steps left."""
UPDATES = (500, 4000)
"""The least and the most gradient steps of a network. Between these, there is one for every 25 paths."""


class FittedSafety(SimulatedSafety):
    """Monte Carlo from anchors, smoothed by a network. A step's network is fitted when it is first asked for.

    The networks read the state alone. That fixes a spec's memory at step 0 only, so later steps then run paths.

    Args:
        simulator: Runs the policy in the learned system.
        budget: The number of simulated steps for one network.
    """

    def __init__(self, simulator: Simulator, budget: int) -> None:
        super().__init__(simulator)
        self.budget = budget
        self.columns = simulator.process.dynamics.states
        self._direct = DirectSafety(simulator, paths=256, precision=0.02)
        self._networks: dict[int, Network] = {}
        self._errors: dict[int, float] = {}

    def _shares(self, states: np.ndarray, step: int) -> np.ndarray:
        if step and self.memory_width:
            return self._direct._shares(states, step)
        return self._ensemble_shares(states, step)[0]

    def _interval(self, states: np.ndarray, step: int) -> np.ndarray:
        if step and self.memory_width:
            return self._direct._interval(states, step)
        shares = self._ensemble_shares(states, step)
        value = shares[0, SUCCESS]
        if step not in self._errors:
            self._errors[step] = self._network_error(step)
        # A floor of 0.06 at 8 million steps, which falls slowly with the budget, plus twice the measured error.
        floor = 0.06 * (8e6 / self.budget) ** 0.3
        solver_error = _error_scale(value) * np.hypot(floor, 2 * self._errors[step])
        return ensemble_interval(shares, self.simulator.process, step, solver_error)

    def _network_error(self, step: int) -> float:
        """The network's error against fresh paths, in units of ``_error_scale``, less the paths' own sampling error."""
        rng = np.random.default_rng(stream(self.simulator.seed, "probes", step))
        count = int(np.clip(self.budget / 8 / PROBE_PATHS / (self.spec.horizon - step), *PROBE_STATES))
        states = anchors(self.simulator.process, count, step, rng, self._covered)
        frame = Frame(np.repeat(states, PROBE_PATHS, axis=0), self.layout, step)
        succeeded = self.simulator.run(frame, np.zeros(len(frame), np.intp), self.spec.horizon)[0][SUCCESS]
        seen = succeeded.reshape(count, -1).mean(axis=1)
        value = self._ensemble_shares(states, step)[0, SUCCESS]
        sampling_variance = seen * (1 - seen) / (PROBE_PATHS - 1)
        excess = np.minimum((seen - value) ** 2 - sampling_variance, MAX_SQUARED_ERROR)
        significant = max(excess.mean() - 2 * excess.std() / count**0.5, 0)
        return float(np.sqrt(significant / (_error_scale(value) ** 2).mean()))

    def _ensemble_shares(self, states: np.ndarray, step: int) -> np.ndarray:
        """``(ENSEMBLE_SIZE, 3, n)`` shares from the step's network. A state that is not covered is all unknown."""
        if step not in self._networks:
            self._networks[step] = self._fit(step)
        shares = np.zeros((ENSEMBLE_SIZE, 3, len(states)), np.float32)
        shares[:, UNKNOWN] = 1
        for start in range(0, len(states), BATCH_PATHS):
            rows = start + np.flatnonzero(self._covered(states[start : start + BATCH_PATHS], step))
            shares[:, :, rows] = self._networks[step](self._inputs(states[rows]))
        return shares / np.maximum(shares.sum(axis=1, keepdims=True), 1)

    def _inputs(self, states: np.ndarray) -> np.ndarray:
        return self.columns.encode(self.simulator.process.without_memory(states).T)

    def _covered(self, states: np.ndarray, step: int) -> np.ndarray:
        """``(n,)`` booleans. The network has seen no state outside the support, and must not be asked about one."""
        process = self.simulator.process
        frame = Frame(states, self.layout, step)
        with seeded_globals(sequence := stream(self.simulator.seed, "covered")):
            rng = np.random.default_rng(sequence)
            tries = [self.simulator.actions(frame, rng).T for _ in range(2)]
            if np.array_equal(tries[0], tries[1]):  # the policy is deterministic
                tries = tries[:1]
            else:
                tries += [self.simulator.actions(frame, rng).T for _ in range(POLICY_SAMPLES - 2)]
        columns = process.without_memory(states).T.astype(process.dtype)
        uniforms = np.zeros((len(states), 1))
        return np.any([process.dynamics.step(columns, actions, uniforms, 0)[1] for actions in tries], axis=0)

    def _fit(self, step: int) -> Network:
        rng = np.random.default_rng(stream(self.simulator.seed, "anchors", step))
        steps_left = self.spec.horizon - step
        # A later leg knows only the state, and so neither a spec's memory nor an episode's past.
        if steps_left <= SHORT or not self.simulator.process.markov:
            cuts = [step, self.spec.horizon]
        else:
            cuts = [step, step + int(np.clip(steps_left // 8, *FIRST_LEG_STEPS)), self.spec.horizon]
        counts = np.clip(self.budget // ((len(cuts) - 1) * np.diff(cuts)), FEWEST_PATHS, MOST_PATHS)
        counts = np.minimum(counts, self.budget // STEPS_PER_PATH)
        states = anchors(self.simulator.process, int(counts[0]), step, rng, self._covered)
        return self._fit_leg(states, cuts, counts, rng)

    def _fit_leg(self, states: np.ndarray, cuts: list[int], counts: np.ndarray, rng: np.random.Generator) -> Network:
        """Run one path from each state, and fit a network to how they end.

        Args:
            states: ``(n, d + w)`` product states at step ``cuts[0]``.
            cuts: The steps at which this leg and the later ones begin, and then the horizon.
            counts: The number of paths in each of those legs.
            rng: For the paths and the training.
        """
        member_ids = assign_members(len(states))
        shares = np.empty((3, len(states)), np.float32)
        going = []
        reached = []
        for start in range(0, len(states), BATCH_PATHS):
            part = slice(start, start + BATCH_PATHS)
            simulator = replace(self.simulator, seed=int(rng.integers(2**31)))
            frame = Frame(states[part], self.layout, cuts[0])
            shares[:, part], paths, last = simulator.run(frame, member_ids[part], cuts[1])
            going.append(start + paths)
            reached.append(last)
        paths = np.concatenate(going)
        last = np.concatenate(reached)
        if len(paths):  # the next leg's network values the paths that are still open
            later = self._fit_leg(last[np.resize(rng.permutation(len(last)), counts[1])], cuts[1:], counts[1:], rng)
            for start in range(0, len(paths), BATCH_PATHS):
                some = paths[start : start + BATCH_PATHS]
                values = later(self._inputs(last[start : start + BATCH_PATHS]))
                shares[:, some] = values[member_ids[some], :, np.arange(len(some))].T
        network = Network(self.columns.width, ENSEMBLE_SIZE, shares.mean(axis=1), rng)
        if np.ptp(shares, axis=1).max() > 1e-3:  # otherwise the constant that it starts as is right
            updates = int(np.clip(len(states) // 25, *UPDATES))
            network.train(self._inputs(states), shares, member_ids, updates, rng)
        return network


def _error_scale(value: np.ndarray) -> np.ndarray:
    """How a fitted probability's error varies with that probability: the Bernoulli deviation, plus a floor."""
    return 0.08 + np.sqrt(value * (1 - value))
