"""The product of the learned system and one spec's monitor."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from safegym.embedding.learning.dynamics import SmoothDynamics, StepModel
from safegym.embedding.learning.events import Events
from safegym.embedding.learning.history import HiddenStateModel, Past
from safegym.embedding.learning.obstacles import Hole, Wall
from safegym.embedding.product import product
from safegym.frames import Frame, thinned
from safegym.rollouts.seeds import stream
from safegym.specs import Reading, Specification
from safegym.transitions import Transitions

SHORT = 24
"""A horizon up to this is short: errors have few steps in which to add up, and each step can have more work."""
REDRAWN_ROWS = 50_000
"""The most logged steps that are simulated again, to check how often events occur."""
MAX_FEATURES = 128
"""If the encoded state is wider than this, events are predicted from the next state alone."""
TRIAL_NUMBERS = 2**22
"""The most numbers of memory with which the monitor is tried on the log."""


class Process:
    """The Markov process on product states that the solvers step.

    Next states come from the dynamics. Termination, reward and info come from a similar logged transition: see
    ``Events``.

    Args:
        dynamics: The one-step model.
        log: The transitions that it was fitted to.
        spec: What success means.
        seed: Fixes the model of the events.
        obstacles: A step that meets one of these is not covered.
        history: The model of hidden state, if the system has any.
    """

    def __init__(
        self,
        dynamics: StepModel,
        log: Transitions,
        spec: Specification,
        seed: int,
        obstacles: list[Hole | Wall],
        history: HiddenStateModel | None = None,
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
        self.state_dtype = np.dtype(int) if log.next_states.dtype.kind in "biu" else self.dtype
        self.reads_steps = bool(spec.reads & {"reward", "info"})
        if spec.horizon and (self.reads_steps or spec.has_memory):
            self._try_monitor()
        self.memory_width = self.monitor.width

    def _try_monitor(self) -> None:
        """Fails now if the log lacks what the spec reads, and lets the monitor add the columns of each ``prev``."""
        log = self.log
        rows = thinned(np.arange(len(log)), TRIAL_NUMBERS // (self.monitor.width + 1))
        memory = self.monitor.start(Frame(log.states[rows], log.layout)).memory
        width = -1
        while width < self.monitor.width:
            width = self.monitor.width
            memory = self.monitor.advance(memory, log.arrivals(rows)).memory

    def start(self, states: np.ndarray) -> np.ndarray:
        """The ``(n, d + w)`` product states of episodes that begin at ``(n, d)`` states."""
        if not self.memory_width:
            return states
        return product(states, self.monitor.start(Frame(states, self.log.layout)).memory, self.memory_width)

    def without_memory(self, states: np.ndarray) -> np.ndarray:
        """The ``(n, d)`` states within ``(n, d + w)`` product states."""
        return states[:, : self.log.layout.size].astype(self.state_dtype) if self.memory_width else states

    def arrival(self, reading: Reading) -> Frame:
        """The frame of a reading's product states."""
        frame = reading.frame
        return Frame(product(frame.states, reading.memory, self.memory_width), frame.layout, frame.step)

    def with_local_gain(self, actions: np.ndarray, rng: np.random.Generator) -> Process:
        """The process for a policy that takes the ``(m, p)`` actions: see ``LocalGain``."""
        process = copy.copy(self)
        if self.history:
            process.history = replace(self.history, dynamics=self.history.dynamics.with_local_gain(actions, rng))
        elif isinstance(self.dynamics, SmoothDynamics):
            process.dynamics = self.dynamics.with_local_gain(actions, rng)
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
        """The model of termination, reward and info; ``None`` where the spec cannot depend on any of them."""
        log = self.log
        rng = np.random.default_rng(stream(self.seed, "events"))
        if not (log.terminated.any() or self.reads_steps):
            return None
        before = log.states.T.astype(self.dtype)
        actions = np.empty((0, len(log))) if log.actions is None else log.actions.T
        logged = self._features(before, actions, np.where(log.diverged, before, log.next_states.T))
        some = rng.permutation(len(log))[:REDRAWN_ROWS]
        before = before[:, some]
        actions = actions[:, some]
        simulated, _ = self.dynamics.step(before, actions, rng.random((len(some), 1)), 0)
        redrawn = self._features(before, actions, simulated)
        return Events.fit(logged, self.dynamics.states.width, self.event_targets, redrawn, rng)

    @property
    def event_targets(self) -> np.ndarray:
        """``(T, n)``: what the spec can see of each logged step, beyond its next state, each row within [-1, 1]."""
        log = self.log
        rows = [log.terminated, log.diverged]
        if self.reads_steps and self.spec.horizon:
            frame = replace(log.arrivals(np.arange(len(log))), truncated=None)
            for step in {1, self.spec.horizon}:
                inputs = np.nan_to_num(self.monitor.inputs(replace(frame, step=step)), posinf=0, neginf=0)
                rows += [values / np.abs(values).max() for values in inputs if np.ptp(values)]
        return np.array(rows, np.float32)

    def _features(self, states: np.ndarray, actions: np.ndarray, after: np.ndarray) -> np.ndarray:
        """``(F, n S)`` features of events: the next state, which comes first to win ties, the inputs and the change."""
        columns = self.dynamics.states
        copies = after.shape[1] // max(states.shape[1], 1)
        arrived = columns.encode(after)
        if len(arrived) > MAX_FEATURES:
            return arrived
        inputs = np.repeat(np.vstack([columns.encode(states), self.dynamics.actions.encode(actions)]), copies, axis=1)
        return np.vstack([arrived, inputs, arrived - inputs[: len(arrived)]])

    def step(
        self, before: Frame, actions: np.ndarray, uniforms: np.ndarray, member_ids: np.ndarray | int
    ) -> tuple[Frame, np.ndarray, np.ndarray]:
        """Sample S successors of each row, and judge them. Any hidden state is averaged over.

        Args:
            before: A frame of n open product states.
            actions: ``(n, m)`` actions.
            uniforms: ``(2, n, S)`` numbers in [0, 1), or ``(2, 1, S)`` to give every row the same. The first half
                chooses the next states, and the second the events.
            member_ids: ``(n,)`` the ensemble member of each row, or one for all.

        Returns:
            The frame of the n S successors, their ``(n S,)`` outcomes, and ``(n,)`` whether the log covers each step.
        """
        reading, covered, _ = self.advance(before, actions, uniforms, member_ids, None)
        return self.arrival(reading), reading.outcome, covered

    def advance(
        self,
        before: Frame,
        actions: np.ndarray,
        uniforms: np.ndarray,
        member_ids: np.ndarray | int,
        past: Past | None,
    ) -> tuple[Reading, np.ndarray, Past | None]:
        """``step`` for paths that carry a ``past`` for the hidden state. With a past, S is 1.

        Returns:
            The monitor's reading of the successors, ``(n,)`` whether the log covers each step, and the extended past.
        """
        states = self.without_memory(before.states).T.astype(self.dtype, order="C", copy=False)
        uniforms = np.broadcast_to(uniforms, (2, len(before), uniforms.shape[2]))
        if self.history and past:
            after, covered, past = self.history.step(states, actions.T, uniforms[0], member_ids, past)
        else:
            after, covered = self.dynamics.step(states, actions.T, uniforms[0], member_ids)
        for obstacle in self.obstacles:
            covered &= ~obstacle.is_met(states, after.reshape(len(after), *uniforms.shape[1:]))
        frame = Frame(after.T.astype(self.state_dtype, copy=False), before.layout, before.step + 1)
        if self.events is not None:
            each = np.repeat(np.broadcast_to(member_ids, len(before)), uniforms.shape[2])
            rows = self.events.draw(self._features(states, actions.T, after), uniforms[1].ravel(), each)
            if self.reads_steps:
                frame = replace(self.log.arrivals(rows, frame.step), states=frame.states, truncated=None)
            frame = replace(frame, terminated=self.log.terminated.take(rows))
            after[:, self.log.diverged.take(rows)] = np.nan
        copies = uniforms.shape[2]
        if self.spec.reads_actions:
            frame = replace(frame, action=np.repeat(actions, copies, axis=0))
        memory = self.monitor.blank(len(frame))
        if self.memory_width:
            memory[:] = np.repeat(before.states[:, len(states) :], copies, axis=0)
        return self.monitor.advance(memory, frame), covered, past
