"""Keeps a run's schedule, runs its checks, and makes the schedule plainer when one of them fails."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from safegym.errors import EnvError
from safegym.frames import Frame, Layout
from safegym.introspection.generators import positions
from safegym.introspection.snapshot import Snapshot
from safegym.policies import Memory, Policy
from safegym.policies.policy import cast_to_space
from safegym.rollouts.checks import findings
from safegym.rollouts.checks.agent import FreshAgent
from safegym.rollouts.checks.env_replay import Recording, replay
from safegym.rollouts.checks.env_state import StateCheck
from safegym.rollouts.loop import ENV_FAULTS, Acting, Stepping
from safegym.rollouts.schedule import Restart, Schedule
from safegym.rollouts.sources.batches import Batch
from safegym.rollouts.sources.copies import CopiesBatch
from safegym.rollouts.timeouts import TimedOut, deadline

REPLAY_SHARE = 1 / 8
SWEEP_SHARE = 1 / 16
"""Of the steps played, those that replays and sweeps may add. Together they stay under a fifth."""
_EARLY_BLOCKS = 4
_REPLAY_INTERVAL = 4
"""Each of the early blocks has an episode replayed, and then one block in this many."""
_STATEFUL_STARTS = (
    "The sampler of starts or set_state has a generator or state of its own, so the episodes ran in this process, "
    "and the seed cannot repeat them."
)


class Supervisor:
    """Shared by all the jobs that are derived from one ``prepare``.

    Args:
        batch: The fastest batch that may be the same as the user's environment.
        plain: The batch that it stands in for, if it is a native vector env.
        schedule: Where to begin.

    Attributes:
        agent: Runs the policy, if that holds the user's code.
        state_check: Examines the environment, unless it is known to need no check.
        notes: Why the schedule is plainer than it might be.
    """

    def __init__(self, batch: Batch, plain: Batch | None = None, schedule: Schedule | None = None) -> None:
        self.schedule = schedule or Schedule()
        self.agent: FreshAgent | None = None
        self.state_check: StateCheck | None = None
        self.notes: list[str] = []
        self._fast = batch
        self._plain = plain or batch
        self._start_functions: list[Any] = []
        self._cleanups: list[Callable[[], object]] = []
        self._wants_recording = False
        self._blocks = 0
        self._steps_played = 0
        self._steps_replayed = 0
        self._recording: Recording | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cleanups": [], "_recording": None, "_steps_played": 0, "_steps_replayed": 0}

    @property
    def batch(self) -> Batch:
        return self._fast if self.schedule.native_vector_env else self._plain

    @property
    def rows(self) -> int:
        """How many episodes run at once."""
        schedule = self.schedule
        may_hang = schedule.episode_timeout is not None and self.state_check is not None
        return 1 if schedule.in_sequence or schedule.agent_calls == "episode" or may_hang else self.batch.rows

    @property
    def portable(self) -> bool:
        """Whether a copy in another process gives the same episodes."""
        agent_is_portable = self.agent is None or self.agent.portable
        return self.schedule.repeatable and not self.schedule.in_sequence and self.batch.portable and agent_is_portable

    def watch_start_functions(self, functions: list[Any]) -> None:
        """The sampler and the setter go on from episode to episode, so a worker's copy would repeat their values."""
        self._start_functions = [function for function in functions if function is not None]

    def adopt(self, restart: Restart) -> None:
        """Make the schedule plainer. The caller discards all episodes so far."""
        self.resume(self.schedule.after(restart))
        if restart.note and restart.note not in self.notes:
            self.notes.append(restart.note)

    def resume(self, schedule: Schedule) -> None:
        """Begin a run under this schedule."""
        one_at_a_time = schedule.in_sequence or schedule.agent_calls == "episode"  # a vector of one is slower
        if self._fast is not self._plain and (one_at_a_time or schedule.new_instances):
            schedule = replace(schedule, native_vector_env=False)
        self.schedule = schedule
        if self.agent is not None:
            self.agent.switch_to(schedule.agent_calls)
        mixed = self.state_check is not None and self.state_check.sub_envs_differ
        if schedule.in_sequence and isinstance(self._plain, CopiesBatch):
            if mixed:
                self._plain.keep_in_step()
            else:
                self._plain.keep_one()

    def acting(self, policy: Policy) -> Acting:
        """What the loop calls for the policy's actions."""
        acting = self.agent if self.agent is not None and self.agent.policy is policy else policy
        return _CastActions(acting) if self.schedule.cast_actions else acting

    @contextmanager
    def block(self, sequence: np.random.SeedSequence, *, checks_env: bool) -> Iterator[None]:
        """Around one block, whose environments are made and whose global generators are seeded.

        Raises:
            Restart: When the block ends, if it may differ from the plain way.
        """
        state_check = self.state_check if checks_env and not self.schedule.in_sequence else None
        reuses_copies = not self.schedule.new_instances and self.batch is self._plain
        self._recording = None
        self._wants_recording = state_check is not None and self._is_replay_due()
        if state_check is not None and reuses_copies:
            with self._limited_time():
                state_check.admit(self._plain)
        began = time.perf_counter()
        with ExitStack() as stack:
            stack.enter_context(self.watching_start_functions())
            if self.agent is not None:
                stack.enter_context(self.agent.block(sequence))
            try:
                yield
            except EnvError:
                if state_check is None or self._blocks or self.rows == 1:
                    raise
                raise findings.unfaithful_copies() from None  # it may work alone; if not, the error comes again
        if state_check is not None:
            self._blocks += 1
            with self._limited_time():
                self._replay(state_check)
                if reuses_copies:
                    state_check.sweep(self._plain, time.perf_counter() - began, SWEEP_SHARE * self._steps_played)

    def reserve(self, count: int) -> None:
        """Make the environments for a wave. Raises ``Restart`` if one can be made, and not this many."""
        try:
            with ENV_FAULTS:
                self.batch.reserve(count)
        except EnvError:
            if count == 1 or self.schedule.in_sequence:
                raise
            raise findings.unfaithful_copies() from None

    def recover(self) -> bool:
        """After an episode has timed out: prepare for the next one, and say whether there can be one."""
        self._recording = None
        self._wants_recording = self._is_replay_due() and not self.schedule.in_sequence
        with ENV_FAULTS:
            return self.batch.recover()

    def stepping(self) -> Stepping:
        """The batch for the next wave. It is recorded, if it is the one of its block that is played again."""
        if not self._wants_recording or self.state_check is None:
            return self.batch
        self._wants_recording = self.schedule.new_instances  # the instances of earlier waves are closed
        watched = 1 if isinstance(self._plain, CopiesBatch) else self.batch.width
        self._recording = Recording(self.batch, watched, self.state_check.probe.info_paths)
        return self._recording

    def count_steps(self, steps: int) -> None:
        self._steps_played += steps

    def on_close(self, action: Callable[[], object]) -> None:
        self._cleanups.append(action)

    def close(self) -> None:
        """Give the user's environments back as they were, and close those that were made for the run."""
        with suppress(TimedOut), deadline(self.schedule.episode_timeout):  # a sub-env may still hang
            while self._cleanups:
                self._cleanups.pop()()
        self._fast.close()
        self._plain.close()

    def _is_replay_due(self) -> bool:
        return self._blocks < _EARLY_BLOCKS or self._blocks % _REPLAY_INTERVAL == 0

    def _replay(self, state_check: StateCheck) -> None:
        recording = self._recording
        if recording is None or not recording.calls:
            return
        envs_stepped = self._plain.singles()[0].width
        allowed = max(REPLAY_SHARE * self._steps_played, 2 * recording.steps) - self._steps_replayed - state_check.steps
        steps = min(recording.steps, max(int(allowed // envs_stepped), 0))
        if steps < recording.steps and self._steps_replayed:
            return  # a whole episode later tells more than a part of one now
        self._steps_replayed += steps * envs_stepped
        turn = -1 if self.schedule.new_instances else self._blocks
        if finding := replay(recording, self._plain, steps, turn):
            if not self.schedule.new_instances and self.batch is self._plain:
                state_check.sweep(self._plain, math.inf, math.inf)  # what a copy visibly carries is the surer cause
            raise finding

    @contextmanager
    def _limited_time(self) -> Iterator[None]:
        """An environment that hangs in a check cannot be checked."""
        timeout = self.schedule.episode_timeout
        try:
            with deadline(timeout and timeout + 1):
                yield
        except TimedOut:
            raise findings.unfaithful_copies() from None

    @contextmanager
    def watching_start_functions(self) -> Iterator[None]:
        """Raises ``Restart`` at the end, if the sampler or the setter has changed its state."""
        if not self._start_functions or not self.schedule.repeatable:
            yield
            return
        snapshot = Snapshot(self._start_functions, self._plain.members())
        before = positions(snapshot.generators)
        yield
        if snapshot.iterators or snapshot.changed_places() or positions(snapshot.generators) != before:
            raise Restart({"repeatable": False}, _STATEFUL_STARTS)


class _CastActions:
    """Gives actions in the type of the action space."""

    def __init__(self, policy: Acting) -> None:
        self.policy = policy
        self.needs_masks = policy.needs_masks

    def actions(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        return cast_to_space(self.policy.actions(frame, layout, rng, memory), layout)
