"""Safety by running the learned system forward. No step is interpolated, so nothing blurs over a long horizon."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safegym.embedding.learning.history import Past
from safegym.embedding.learning.members import MEMBERS
from safegym.embedding.safety import UNKNOWN, Safety, shares_of
from safegym.embedding.solvers.process import Process
from safegym.frames import Frame, thinned
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.threads import one_thread
from safegym.specs import Outcome, ReachAvoid, Reading

Actor = Callable[[Frame, np.random.Generator], np.ndarray]
Chance = Callable[[int, np.ndarray], np.ndarray]
"""From a step and the indices of the open paths to their ``(2, n)`` numbers in [0, 1)."""
CURVE_PATHS = 2048
SCOUT_PATHS = 256
SCOUT_STEPS = 50
"""The paths that show which actions a policy takes."""
PAST_PATHS = 2048
NEIGHBOURS = 8
"""A path that starts after step 0 takes its past from one of the nearest of ``PAST_PATHS`` whole paths."""


@dataclass(frozen=True)
class Walker:
    """Runs paths of a process under a policy. Its frames hold product states.

    Attributes:
        reads_memory: Whether ``act`` takes product states, and not states alone.
    """

    process: Process
    act: Actor
    seed: int
    reads_memory: bool = False

    def actions(self, frame: Frame, rng: np.random.Generator) -> np.ndarray:
        """``(n, m)``: the policy's."""
        states = frame.states if self.reads_memory else self.process.plain(frame.states)
        return self.act(Frame(states, frame.layout, frame.step), rng)

    def steps(
        self, frame: Frame, members: np.ndarray, until: int, chance: Chance | None = None
    ) -> Iterator[tuple[np.ndarray, Reading, np.ndarray]]:
        """At each step: the indices of the paths that were open, the monitor's reading, and which are covered."""
        paths, sequence = np.arange(len(frame)), stream(self.seed, "paths", frame.step, len(frame))
        rng = np.random.default_rng(sequence)
        with seeded_globals(sequence):
            past = self._past(frame)
            while frame.step < until and len(paths):
                uniforms = chance(frame.step, paths) if chance else rng.random((2, len(paths)))
                actions = self.actions(frame, rng)
                reading, covered, past = self.process.advance(frame, actions, uniforms[:, :, None], members, past)
                yield paths, reading, covered
                frame = self.process.arrival(reading)
                going = (reading.outcome == Outcome.OPEN) & covered
                if not going.all():
                    kept = np.flatnonzero(going)
                    paths, members = paths.take(kept), members.take(kept)
                    past = past.take(kept) if past else None
                    frame.states = frame.states.T.take(kept, axis=1).T

    def visited(self, step: int) -> tuple[np.ndarray, Past | None]:
        """The product states and the pasts of whole paths at a step, or at the last at which enough were open."""
        process = self.process
        rng = np.random.default_rng(sequence := stream(self.seed, "pasts"))  # the same for every batch
        states = process.start(rng.choice(self._starts(), PAST_PATHS))
        past = None if process.history is None else process.history.blank(len(states))
        with seeded_globals(sequence):
            for earlier in range(step):
                before = Frame(states, process.log.layout, earlier)
                uniforms = rng.random((2, len(states), 1))
                reading, covered, longer = process.advance(before, self.actions(before, rng), uniforms, 0, past)
                going = np.flatnonzero((reading.outcome == Outcome.OPEN) & covered)
                if len(going) < NEIGHBOURS:
                    break
                states = process.arrival(reading).states[going]
                past = None if longer is None else longer.take(going)
        return states, past

    def _past(self, frame: Frame) -> Past | None:
        """For a model with hidden state: how the policy may have come to these states by this step."""
        process = self.process
        if process.history is None:
            return None
        states, past = self.visited(frame.step) if frame.step else (frame.states, None)
        if past is None or not past.age:
            return process.history.blank(len(frame))
        from scipy.spatial import KDTree

        encode = process.dynamics.states.encode
        tree = KDTree(encode(process.plain(states).T).T)
        nearest = tree.query(np.nan_to_num(encode(process.plain(frame.states).T).T), NEIGHBOURS)[1]
        rows = np.arange(len(frame))
        return past.take(nearest[rows, rows % NEIGHBOURS])

    def _starts(self) -> np.ndarray:
        """``(n, d)`` logged starts at which the question is open."""
        process = self.process
        return process.spec.open_among(process.first_states, process.log.layout).astype(process.shown)

    def run(
        self, frame: Frame, members: np.ndarray, until: int, chance: Chance | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """``(3, n)`` shares at step ``until``, with the indices and the product states of the paths still open."""
        outcomes, known = np.zeros(len(frame), np.int8), np.ones(len(frame), bool)
        for paths, reading, covered in self.steps(frame, members, until, chance):
            outcomes[paths] = reading.outcome
            known[paths] = covered
        shares = shares_of(outcomes) * known
        shares[UNKNOWN] = ~known
        going = (reading.outcome == Outcome.OPEN) & covered
        return shares, paths[going], self.process.arrival(reading).states[going]

    def focused(self) -> Walker:
        """The walker of the process that is refined for the continuous actions which this policy takes."""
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
        return replace(self, process=process.focused_on(actions, rng)) if actions.size else self


class SimulatedSafety(Safety):
    """A safety function that has a walker, whose paths answer what its solver does not."""

    def __init__(self, walker: Walker) -> None:
        super().__init__(walker.process.spec, walker.process.log)
        self.walker = walker
        self.memory_width = walker.process.memory_width

    def _visited(self, step: int) -> np.ndarray:
        return self.walker.visited(step)[0]

    @one_thread()
    def by_horizon(self, states: Any) -> np.ndarray | None:
        """One set of paths serves every horizon: each step is also judged as if it were the last."""
        spec = self.spec
        rows = self.layout.from_user(states)
        if not isinstance(spec, ReachAvoid) or spec.time_varying or not len(rows):
            return None  # a tube, or the windows of a formula, belong to one horizon
        count = min(CURVE_PATHS, 2**23 // self.layout.size + 1)
        copies = -(-count // len(rows))
        rows = np.repeat(thinned(rows, count), copies, axis=0)
        frame = Frame(rows, self.layout)
        outcome = spec.judge(frame)
        curve = np.full(spec.horizon + 1, float((outcome == Outcome.SUCCESS).sum()))
        curve[0] = (spec.replace(horizon=0).judge(frame) == Outcome.SUCCESS).sum()
        starts = Frame(self.walker.process.start(rows)[outcome == Outcome.OPEN], self.layout)
        for _, reading, covered in self.walker.steps(starts, np.zeros(len(starts), np.intp), spec.horizon):
            step = reading.frame.step
            curve[step] += ((spec.replace(horizon=step).judge(reading.frame) == Outcome.SUCCESS) & covered).sum()
            curve[step + 1 :] += ((reading.outcome == Outcome.SUCCESS) & covered).sum()
        return curve / len(rows)


def split_among_members(count: int) -> np.ndarray:
    """``(count,)`` sorted members: half for the estimate, and equal parts for the others."""
    return np.append(
        np.zeros(count - count // 2, np.intp), 1 + np.arange(count // 2) * (MEMBERS - 1) // (count // 2 or 1)
    )
