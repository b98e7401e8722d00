"""The learned system as one spec sees it: each step ends in a verdict of ``spec.judge``, or outside the log."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from safegym.embedding.learning.dynamics import Dynamics, Smooth
from safegym.embedding.learning.events import Events
from safegym.embedding.learning.history import History, Past
from safegym.embedding.learning.obstacles import Block, Wall
from safegym.frames import Frame
from safegym.rollouts.seeds import stream
from safegym.specs import ReachAvoid, Reading
from safegym.transitions import Transitions

SHORT = 24
"""A horizon up to this is short: errors have few steps in which to add up, and each step can have more work."""
REDRAWN_ROWS = 50_000
MAX_FEATURES = 128


class Process:
    """Next states come from the dynamics; termination, reward and info from a logged step that arrived alike."""

    def __init__(
        self,
        dynamics: Dynamics,
        log: Transitions,
        spec: ReachAvoid,
        seed: int,
        obstacles: list[Block | Wall],
        history: History | None = None,
    ) -> None:
        self.dynamics = dynamics
        self.log = log
        self.spec = spec
        self.seed = seed
        self.obstacles = obstacles
        self.history = history
        self.monitor = spec.monitor()
        # Whether the state and the step decide what follows, so that a recursion over states applies.
        self.markov = history is None and not spec.has_memory
        self.dtype = log.next_states.dtype if log.next_states.dtype == np.float32 else np.dtype(float)
        # A user's function may index a table with the states, so whole numbers reach it as integers.
        self.shown = np.dtype(int) if log.next_states.dtype.kind in "biu" else self.dtype
        self.reads_steps = bool(spec.reads - {"terminated"})
        if self.reads_steps and spec.horizon:  # fails now if the log lacks what the spec reads
            self.monitor.advance(self.monitor.blank(len(log)), log.arrivals(np.arange(len(log))))

    def focused_on(self, actions: np.ndarray, rng: np.random.Generator) -> Process:
        """The process for a policy that takes the ``(m, p)`` actions: see ``LocalGain``."""
        process = copy.copy(self)
        if self.history:
            process.history = replace(self.history, dynamics=self.history.dynamics.focused_on(actions, rng))
        elif isinstance(self.dynamics, Smooth):
            process.dynamics = self.dynamics.focused_on(actions, rng)
        return process

    @cached_property
    def first_states(self) -> np.ndarray:
        """The logged states that begin an episode, or follow a gap."""
        log = self.log
        if log.episode is not None:
            return log.states[np.unique(log.episode, return_index=True)[1]]
        return log.states[np.append(True, (log.next_states[:-1] != log.states[1:]).any(axis=1))]

    @cached_property
    def events(self) -> Events | None:
        log, rng = self.log, np.random.default_rng(stream(self.seed, "events"))
        if not (log.terminated.any() or self.reads_steps):
            return None
        before = log.states.T.astype(self.dtype)
        actions = np.empty((0, len(log))) if log.actions is None else log.actions.T
        logged = self._features(before, actions, np.where(log.diverged, before, log.next_states.T))
        some = rng.permutation(len(log))[:REDRAWN_ROWS]
        before, actions = before[:, some], actions[:, some]
        redrawn = self._features(before, actions, self.dynamics.step(before, actions, rng.random((len(some), 1)), 0)[0])
        return Events.fit(logged, self.dynamics.states.width, self._targets(), redrawn, rng)

    def _targets(self) -> np.ndarray:
        """``(T, n)``: what the spec can see of each logged step, beyond its next state."""
        log, spec = self.log, self.spec
        targets = [log.terminated, log.diverged]
        if self.reads_steps and spec.horizon:
            frame = replace(log.arrivals(np.arange(len(log))), truncated=None)
            for step in {1, spec.horizon}:
                frame.step = step
                reading = self.monitor.advance(self.monitor.blank(len(log)), frame)
                outcome = reading.outcome
                targets += [outcome == value for value in np.unique(outcome)[1:]]
            for values in map(np.nan_to_num, self.monitor.totals(reading.memory).values()):
                targets.append(values / (np.abs(values).max() or 1))
        return np.array(targets, np.float32)

    def _features(self, states: np.ndarray, actions: np.ndarray, after: np.ndarray) -> np.ndarray:
        """``(F, n S)``. The next state comes first, and so wins a tie."""
        columns, copies = self.dynamics.states, after.shape[1] // max(states.shape[1], 1)
        arrived = columns.encode(after)
        if len(arrived) > MAX_FEATURES:
            return arrived
        inputs = np.repeat(np.vstack([columns.encode(states), self.dynamics.actions.encode(actions)]), copies, axis=1)
        return np.vstack([arrived, inputs, arrived - inputs[: len(arrived)]])

    def step(
        self, before: Frame, actions: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int
    ) -> tuple[Frame, np.ndarray, np.ndarray]:
        """The frame of S successors of each row, their ``(n S,)`` outcomes, and ``(n,)`` whether the log covers it.

        ``uniforms`` is ``(2, n, S)``, or ``(2, 1, S)`` to give every row the same. Any hidden state is averaged over.
        """
        reading, covered, _ = self.advance(before, actions, uniforms, members, None)
        return reading.frame, reading.outcome, covered

    def advance(
        self,
        before: Frame,
        actions: np.ndarray,
        uniforms: np.ndarray,
        members: np.ndarray | int,
        past: Past | None,
        memory: np.ndarray | None = None,
    ) -> tuple[Reading, np.ndarray, Past | None]:
        """``step`` along paths that remember their ``past``, which it also returns.

        ``memory`` is the monitor's, ``(n, w)``; by default it is blank. With a past or a memory, S is 1.
        """
        states = before.states.T.astype(self.dtype, order="C", copy=False)
        uniforms = np.broadcast_to(uniforms, (2, len(before), uniforms.shape[2]))
        if self.history and past:
            after, covered, past = self.history.step(states, actions.T, uniforms[0], members, past)
        else:
            after, covered = self.dynamics.step(states, actions.T, uniforms[0], members)
        for obstacle in self.obstacles:
            covered &= ~obstacle.stops(states, after.reshape(len(after), *uniforms.shape[1:]))
        frame = Frame(after.T.astype(self.shown, copy=False), before.layout, before.step + 1)
        if self.events is not None:
            each = np.repeat(np.broadcast_to(members, len(before)), uniforms.shape[2])
            rows = self.events.draw(self._features(states, actions.T, after), uniforms[1].ravel(), each)
            if self.reads_steps:
                frame = replace(self.log.arrivals(rows, frame.step), states=frame.states, truncated=None)
            frame.terminated = self.log.terminated.take(rows)
            after[:, self.log.diverged.take(rows)] = np.nan
        memory = self.monitor.blank(len(frame)) if memory is None else memory
        return self.monitor.advance(memory, frame), covered, past
