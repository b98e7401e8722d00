"""Safety by running the learned system forward. No step is interpolated, so nothing blurs over a long horizon."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safegym.embedding.learning.history import Past
from safegym.embedding.learning.members import MEMBERS
from safegym.embedding.safety import SUCCESS, UNKNOWN, shares_of
from safegym.embedding.solvers.process import Process
from safegym.frames import Frame, thinned
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.threads import one_thread
from safegym.specs import Outcome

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
    """Runs paths of a process under a policy."""

    process: Process
    act: Actor
    seed: int

    def steps(
        self, frame: Frame, members: np.ndarray, until: int, chance: Chance | None = None
    ) -> Iterator[tuple[np.ndarray, Frame, np.ndarray, np.ndarray]]:
        """At each step: the indices of the paths that were open, their frame, outcomes, and which are covered."""
        paths, sequence = np.arange(len(frame)), stream(self.seed, "paths", frame.step, len(frame))
        rng = np.random.default_rng(sequence)
        with seeded_globals(sequence):
            past = self._past(frame)
            memory = None
            while frame.step < until and len(paths):
                uniforms = chance(frame.step, paths) if chance else rng.random((2, len(paths)))
                actions = self.act(frame, rng)
                reading, covered, past = self.process.advance(
                    frame, actions, uniforms[:, :, None], members, past, memory
                )
                frame = reading.frame
                outcome = reading.outcome
                memory = reading.memory
                yield paths, frame, outcome, covered
                going = (outcome == Outcome.OPEN) & covered
                if not going.all():
                    kept = np.flatnonzero(going)
                    paths, members = paths.take(kept), members.take(kept)
                    past = past.take(kept) if past else None
                    memory = memory.take(kept, axis=0)
                    frame = Frame(frame.states.T.take(kept, axis=1).T, frame.layout, frame.step)

    def _past(self, frame: Frame) -> Past | None:
        """For a model with memory: how the policy may have come to these states by this step."""
        process = self.process
        if process.history is None:
            return None
        if not frame.step:
            return process.history.blank(len(frame))
        rng = np.random.default_rng(stream(self.seed, "pasts"))  # the same for every batch
        states = rng.choice(self._starts(), PAST_PATHS)
        past = process.history.blank(len(states))
        for step in range(frame.step):
            before = Frame(states, frame.layout, step)
            uniforms = rng.random((2, len(states), 1))
            after, covered, longer = process.advance(before, self.act(before, rng), uniforms, 0, past)
            going = np.flatnonzero((after.outcome == Outcome.OPEN) & covered)
            if longer is None or len(going) < NEIGHBOURS:
                break
            states = after.frame.states[going]
            past = longer.take(going)
        if not past.age:
            return process.history.blank(len(frame))
        from scipy.spatial import KDTree

        encode = process.dynamics.states.encode
        nearest = KDTree(encode(states.T).T).query(np.nan_to_num(encode(frame.states.T).T), NEIGHBOURS)[1]
        rows = np.arange(len(frame))
        return past.take(nearest[rows, rows % NEIGHBOURS])

    def _starts(self) -> np.ndarray:
        """``(n, d)`` logged starts at which the question is open."""
        process = self.process
        return process.spec.open_among(process.first_states, process.log.layout).astype(process.shown)

    def run(
        self, frame: Frame, members: np.ndarray, until: int, chance: Chance | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """``(3, n)`` shares at step ``until``, with the indices and the states of the paths that are still open."""
        outcomes, known = np.zeros(len(frame), np.int8), np.ones(len(frame), bool)
        for paths, frame, outcome, covered in self.steps(frame, members, until, chance):  # noqa: B007, B020
            outcomes[paths], known[paths] = outcome, covered
        shares = shares_of(outcomes) * known
        shares[UNKNOWN] = ~known
        going = (outcome == Outcome.OPEN) & covered
        return shares, paths[going], frame.states[going]

    def focused(self) -> Walker:
        """The walker of the process that is refined for the continuous actions which this policy takes."""
        process = self.process
        if not len(process.dynamics.actions.numeric) or not process.spec.horizon:
            return self
        taken = []

        def record(frame: Frame, rng: np.random.Generator) -> np.ndarray:
            taken.append(self.act(frame, rng))
            return taken[-1]

        frame = Frame(thinned(self._starts(), SCOUT_PATHS), process.log.layout)
        replace(self, act=record).run(frame, np.zeros(len(frame), np.intp), min(process.spec.horizon, SCOUT_STEPS))
        actions = np.vstack(taken).T
        actions = actions[:, process.dynamics.actions.covers(actions)]
        rng = np.random.default_rng(stream(self.seed, "local gain"))
        return replace(self, process=process.focused_on(actions, rng)) if actions.size else self

    @one_thread()
    def by_horizon(self, states: Any) -> np.ndarray | None:
        """One set of paths serves every horizon: each step is also judged as if it were the last."""
        spec, layout = self.process.spec, self.process.log.layout
        rows = layout.from_user(states)
        if spec.time_varying or not len(rows):
            return None
        count = min(CURVE_PATHS, 2**23 // layout.size + 1)
        copies = -(-count // len(rows))
        rows = np.repeat(thinned(rows, count), copies, axis=0)
        frame, curve = Frame(rows, layout), np.zeros(spec.horizon + 1)
        outcome = spec.judge(frame)
        curve[0] = (spec.replace(horizon=0).judge(frame) == Outcome.SUCCESS).sum()
        curve[1:] = (outcome == Outcome.SUCCESS).sum()
        starts = frame.take(np.flatnonzero(outcome == Outcome.OPEN))
        for _, frame, outcome, covered in self.steps(starts, np.zeros(len(starts), np.intp), spec.horizon):
            curve[frame.step] += ((spec.replace(horizon=frame.step).judge(frame) == Outcome.SUCCESS) & covered).sum()
            curve[frame.step + 1 :] += (shares_of(outcome)[SUCCESS] * covered).sum()
        return curve / len(rows)


def split_among_members(count: int) -> np.ndarray:
    """``(count,)`` sorted members: half for the estimate, and equal parts for the others."""
    return np.append(
        np.zeros(count - count // 2, np.intp), 1 + np.arange(count // 2) * (MEMBERS - 1) // (count // 2 or 1)
    )
