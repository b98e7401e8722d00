"""Holds a run's schedule, runs its checks, and turns off an optimisation when a check fails."""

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
from safegym.rollouts.checks.env_replay import RecordingBatch, replay
from safegym.rollouts.checks.env_state import StateCheck
from safegym.rollouts.checks.probe import Probe
from safegym.rollouts.loop import ENV_FAULTS, Acting
from safegym.rollouts.schedule import Restart, Schedule
from safegym.rollouts.sources.batches import Batch
from safegym.rollouts.sources.copies import CopiesBatch
from safegym.rollouts.timeouts import TimedOut, deadline

REPLAY_SHARE = 1 / 8
SWEEP_SHARE = 1 / 16
"""The extra env steps that replays and sweeps may take, as fractions of the steps played. They sum to under 1/5."""
_EARLY_BLOCKS = 4
_REPLAY_INTERVAL = 4
"""Each of the early blocks has an episode replayed, and then one block in this many."""
_STATEFUL_STARTS = (
    "The sampler of starts or set_state has a generator or state of its own, so the episodes ran in this process, "
    "and the seed cannot repeat them."
)


class Supervisor:
    """Owns the environments and the checks of a run. All jobs that derive from one ``prepare`` share it.

    Args:
        batch: The fastest batch that may be equivalent to the user's environment.
        plain: The batch that it stands in for, if it is a native vector env.
        schedule: The schedule to begin with. By default, every optimisation is on.

    Attributes:
        agent: Calls and checks the policy, if that contains the user's code.
        state_check: Examines the environment, unless it is known to need no check.
        notes: Messages for the user that say why an optimisation was turned off.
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
        self._record_next_wave = False
        self._blocks = 0
        self._steps_played = 0
        self._steps_replayed = 0
        self._recording: RecordingBatch | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cleanups": [], "_recording": None, "_steps_played": 0, "_steps_replayed": 0}

    @property
    def batch(self) -> Batch:
        """The environments that the current schedule uses."""
        return self._fast if self.schedule.native_vector_env else self._plain

    @property
    def rows(self) -> int:
        """How many episodes run at once."""
        schedule = self.schedule
        may_hang = schedule.episode_timeout is not None and self.state_check is not None
        if schedule.in_sequence or schedule.agent_calls == "episode" or may_hang:
            return 1
        return self.batch.rows

    @property
    def portable(self) -> bool:
        """Whether a copy in another process gives the same episodes."""
        agent_is_portable = self.agent is None or self.agent.portable
        return self.schedule.repeatable and not self.schedule.in_sequence and self.batch.portable and agent_is_portable

    def watch_agent(self, policy: Policy, envs: list[Any]) -> None:
        """From now on, call ``policy`` through a ``FreshAgent``. The state of the layers ``envs`` is not its own."""
        self.agent = FreshAgent(policy, self.schedule.agent_calls, envs)

    def watch_env(self, probe: Probe) -> StateCheck:
        """From now on, check the environments with this probe. Returns the new check."""
        self.state_check = StateCheck(probe)
        return self.state_check

    def watch_start_functions(self, functions: list[Any]) -> None:
        """From now on, check the user's sampler of starts and ``set_state`` for state of their own.

        Each worker's copy of such state would produce the same values again. ``None`` entries are ignored.
        """
        self._start_functions = [function for function in functions if function is not None]

    def adopt(self, restart: Restart) -> None:
        """Apply a restart's changes to the schedule, and keep its note. The caller must discard all episodes so far."""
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
        sub_envs_differ = self.state_check is not None and self.state_check.sub_envs_differ
        if schedule.in_sequence and isinstance(self._plain, CopiesBatch):
            if sub_envs_differ:
                self._plain.keep_in_step()
            else:
                self._plain.keep_one()

    def call_agent_by_episode(self) -> None:
        """Play one episode at a time in the same batch. Unlike ``resume``, it keeps a native vector env."""
        self.schedule = replace(self.schedule, agent_calls="episode")

    def acting(self, policy: Policy) -> Acting:
        """What the loop calls for the policy's actions."""
        acting = self.agent if self.agent is not None and self.agent.policy is policy else policy
        return _CastActions(acting) if self.schedule.cast_actions else acting

    @contextmanager
    def block(self, sequence: np.random.SeedSequence, *, checks_env: bool) -> Iterator[None]:
        """A context that runs the checks before and after one block.

        Enter it once the block's environments are made and the global generators are seeded.

        Args:
            sequence: The block's random stream for the agent's own generators.
            checks_env: Whether to check the environment too, and not only the agent.

        Raises:
            Restart: If the block's episodes may differ from those of the plain schedule.
        """
        state_check = self.state_check if checks_env and not self.schedule.in_sequence else None
        reuses_copies = not self.schedule.new_instances and self.batch is self._plain
        self._recording = None
        self._record_next_wave = state_check is not None and self._is_replay_due()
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
        self._record_next_wave = self._is_replay_due() and not self.schedule.in_sequence
        with ENV_FAULTS:
            return self.batch.recover()

    def stepping(self) -> Batch | RecordingBatch:
        """The batch for the next wave. It is recorded, if it is the one of its block that is played again."""
        if not self._record_next_wave or self.state_check is None:
            return self.batch
        self._record_next_wave = self.schedule.new_instances  # the instances of earlier waves are closed
        watched = 1 if isinstance(self._plain, CopiesBatch) else self.batch.width
        self._recording = RecordingBatch(self.batch, watched, self.state_check.probe.info_paths)
        return self._recording

    def count_steps(self, steps: int) -> None:
        """Add to the number of env steps played, which sets the budget of the checks."""
        self._steps_played += steps

    def on_close(self, action: Callable[[], object]) -> None:
        """Have ``close`` call ``action``. The last action added runs first."""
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
        """Replay the block's recorded episode if the budget of steps allows. Raises ``Restart`` if it differs."""
        recording = self._recording
        if recording is None or not recording.calls:
            return
        envs_stepped = self._plain.singles()[0].width
        # However short the run, the budget covers two episodes.
        budget = max(REPLAY_SHARE * self._steps_played, 2 * recording.steps)
        allowed = budget - self._steps_replayed - state_check.steps
        steps = min(recording.steps, max(int(allowed // envs_stepped), 0))
        if steps < recording.steps and self._steps_replayed:
            return  # a whole episode later tells more than a part of one now
        self._steps_replayed += steps * envs_stepped
        turn = -1 if self.schedule.new_instances else self._blocks  # instances that differ must replay their own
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
