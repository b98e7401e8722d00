"""Safety by running the learned system forward. No step is interpolated, so nothing blurs over a long horizon."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safegym.embedding.learning.ensemble import ENSEMBLE_SIZE
from safegym.embedding.learning.history import Past
from safegym.embedding.safety import UNKNOWN, Safety, shares_of
from safegym.embedding.solvers.process import Process
from safegym.frames import Frame, thinned
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.threads import one_thread
from safegym.specs import Outcome, ReachAvoid, Reading

Actor = Callable[[Frame, np.random.Generator], np.ndarray]
UniformSource = Callable[[int, np.ndarray], np.ndarray]
"""From a step and the indices of the open paths to their ``(2, n)`` numbers in [0, 1)."""
CURVE_PATHS = 2048
"""The paths behind ``by_horizon``. Wide states get fewer, so that they hold at most ``MAX_CURVE_NUMBERS``."""
SCOUT_PATHS = 256
SCOUT_STEPS = 50
"""``SCOUT_PATHS`` paths of this many steps show which actions a policy takes."""
PAST_PATHS = 2048
NEIGHBOURS = 8
"""A path that starts after step 0 takes its past from one of the nearest of ``PAST_PATHS`` whole paths."""
MAX_CURVE_NUMBERS = 2**23
"""The most numbers in the states of the paths behind ``by_horizon``."""


@dataclass(frozen=True)
class Simulator:
    """Runs paths of a process under a policy. Its frames hold product states.

    Attributes:
        process: The learned system and the spec.
        act: The policy, from a frame and a generator to ``(n, m)`` actions.
        seed: Fixes the paths.
        reads_memory: Whether ``act`` takes product states, and not states alone.
    """

    process: Process
    act: Actor
    seed: int
    reads_memory: bool = False

    def actions(self, frame: Frame, rng: np.random.Generator) -> np.ndarray:
        """The policy's ``(n, m)`` actions at a frame of product states."""
        states = frame.states if self.reads_memory else self.process.without_memory(frame.states)
        return self.act(Frame(states, frame.layout, frame.step), rng)

    def steps(
        self, frame: Frame, member_ids: np.ndarray, until: int, uniform_source: UniformSource | None = None
    ) -> Iterator[tuple[np.ndarray, Reading, np.ndarray]]:
        """Step a batch of paths, and drop each once it is decided or leaves the log's support.

        Args:
            frame: n open product states at one step.
            member_ids: ``(n,)`` the ensemble member of each path.
            until: The step at which to stop.
            uniform_source: Supplies the random numbers of the dynamics. By default they are independent.

        Yields:
            At each step: the indices of the paths that took it, the monitor's reading, and whether the log covers each.
        """
        paths = np.arange(len(frame))
        sequence = stream(self.seed, "paths", frame.step, len(frame))
        rng = np.random.default_rng(sequence)
        with seeded_globals(sequence):
            past = self._past(frame)
            while frame.step < until and len(paths):
                uniforms = uniform_source(frame.step, paths) if uniform_source else rng.random((2, len(paths)))
                actions = self.actions(frame, rng)
                reading, covered, past = self.process.advance(frame, actions, uniforms[:, :, None], member_ids, past)
                yield paths, reading, covered
                frame = self.process.arrival(reading)
                is_open = (reading.outcome == Outcome.OPEN) & covered
                if not is_open.all():
                    kept = np.flatnonzero(is_open)
                    paths = paths.take(kept)
                    member_ids = member_ids.take(kept)
                    past = past.take(kept) if past else None
                    # Through the transpose, the states stay column-first in memory, as the dynamics take them.
                    frame = replace(frame, states=frame.states.T.take(kept, axis=1).T)

    def visited(self, step: int) -> tuple[np.ndarray, Past | None]:
        """The product states and the pasts of whole paths at a step, or at the last at which enough were open."""
        process = self.process
        rng = np.random.default_rng(sequence := stream(self.seed, "pasts"))  # the same for every batch
        states = process.start(rng.choice(self._starts(), PAST_PATHS))
        past = None if process.history is None else process.history.empty_past(len(states))
        with seeded_globals(sequence):
            for earlier in range(step):
                before = Frame(states, process.log.layout, earlier)
                uniforms = rng.random((2, len(states), 1))
                reading, covered, longer = process.advance(before, self.actions(before, rng), uniforms, 0, past)
                is_open = np.flatnonzero((reading.outcome == Outcome.OPEN) & covered)
                if len(is_open) < NEIGHBOURS:
                    break
                states = process.arrival(reading).states[is_open]
                past = None if longer is None else longer.take(is_open)
        return states, past

    def _past(self, frame: Frame) -> Past | None:
        """For a model with hidden state: how the policy may have come to these states by this step."""
        process = self.process
        if process.history is None:
            return None
        if not frame.step:
            return process.history.empty_past(len(frame))
        states, past = self.visited(frame.step)
        if past is None or not past.age:
            return process.history.empty_past(len(frame))
        from scipy.spatial import KDTree

        encode = process.dynamics.states.encode
        tree = KDTree(encode(process.without_memory(states).T).T)
        nearest = tree.query(np.nan_to_num(encode(process.without_memory(frame.states).T).T), NEIGHBOURS)[1]
        rows = np.arange(len(frame))
        return past.take(nearest[rows, rows % NEIGHBOURS])

    def _starts(self) -> np.ndarray:
        """``(n, d)`` logged starts at which the spec is open."""
        process = self.process
        return process.spec.open_among(process.first_states, process.log.layout).astype(process.state_dtype)

    def run(
        self, frame: Frame, member_ids: np.ndarray, until: int, uniform_source: UniformSource | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Run paths to a step. The arguments are those of ``steps``.

        Returns:
            ``(3, n)`` outcome shares, each 0 or 1; the indices of the p paths that are still open; and their ``(p, d +
            w)`` product states.
        """
        outcomes = np.zeros(len(frame), np.int8)
        known = np.ones(len(frame), bool)
        for paths, reading, covered in self.steps(frame, member_ids, until, uniform_source):
            outcomes[paths] = reading.outcome
            known[paths] = covered
        shares = shares_of(outcomes) * known
        shares[UNKNOWN] = ~known
        is_open = (reading.outcome == Outcome.OPEN) & covered
        return shares, paths[is_open], self.process.arrival(reading).states[is_open]

    def specialised(self) -> Simulator:
        """A copy whose dynamics are refined for this policy's continuous actions: see ``LocalGain``."""
        process = self.process
        if not len(process.dynamics.actions.numeric) or not process.spec.horizon:
            return self
        taken = []

        def record(frame: Frame, rng: np.random.Generator) -> np.ndarray:
            taken.append(self.act(frame, rng))
            return taken[-1]

        frame = Frame(process.start(thinned(self._starts(), SCOUT_PATHS)), process.log.layout)
        replace(self, act=record).run(frame, np.zeros(len(frame), np.intp), min(process.spec.horizon, SCOUT_STEPS))
        actions = np.vstack(taken).T
        actions = actions[:, process.dynamics.actions.covers(actions)]
        rng = np.random.default_rng(stream(self.seed, "local gain"))
        return replace(self, process=process.with_local_gain(actions, rng)) if actions.size else self


class SimulatedSafety(Safety):
    """A safety function that has a simulator, whose paths give ``by_horizon`` and samples of the spec's memory."""

    def __init__(self, simulator: Simulator) -> None:
        super().__init__(simulator.process.spec, simulator.process.log)
        self.simulator = simulator
        self.memory_width = simulator.process.memory_width

    def _visited(self, step: int) -> np.ndarray:
        return self.simulator.visited(step)[0]

    @one_thread()
    def by_horizon(self, states: Any) -> np.ndarray | None:
        """One set of paths serves every horizon: each step is also judged as if it were the last."""
        spec = self.spec
        rows = self.layout.from_user(states)
        if not isinstance(spec, ReachAvoid) or spec.time_varying or not len(rows):
            return None  # a tube, or the windows of a formula, belong to one horizon
        count = min(CURVE_PATHS, MAX_CURVE_NUMBERS // self.layout.size + 1)
        copies = -(-count // len(rows))  # rounded up
        rows = np.repeat(thinned(rows, count), copies, axis=0)
        frame = Frame(rows, self.layout)
        outcome = spec.judge(frame)
        curve = np.full(spec.horizon + 1, float((outcome == Outcome.SUCCESS).sum()))
        curve[0] = (spec.replace(horizon=0).judge(frame) == Outcome.SUCCESS).sum()
        starts = Frame(self.simulator.process.start(rows)[outcome == Outcome.OPEN], self.layout)
        for _, reading, covered in self.simulator.steps(starts, np.zeros(len(starts), np.intp), spec.horizon):
            step = reading.frame.step
            curve[step] += ((spec.replace(horizon=step).judge(reading.frame) == Outcome.SUCCESS) & covered).sum()
            curve[step + 1 :] += ((reading.outcome == Outcome.SUCCESS) & covered).sum()
        return curve / len(rows)


def assign_members(count: int) -> np.ndarray:
    """``(count,)`` sorted member ids for a batch of paths: half for the estimate, and equal parts for the others."""
    others = count // 2
    other_ids = 1 + np.arange(others) * (ENSEMBLE_SIZE - 1) // max(others, 1)
    return np.append(np.zeros(count - others, np.intp), other_ids)
