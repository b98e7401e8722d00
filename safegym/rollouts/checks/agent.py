"""Makes the user's agent act as a fresh copy in each episode, called on one state at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from safegym.errors import PolicyError
from safegym.frames import Frame, Layout
from safegym.introspection.generators import global_generators, positions, reseed, rewound
from safegym.introspection.ownership import installed_package
from safegym.introspection.snapshot import Snapshot
from safegym.policies import FunctionPolicy, Memory, Policy
from safegym.policies.batching import (
    ROUNDING,
    SOLVER_TOLERANCE,
    Call,
    act_on_batch,
    act_on_each,
    actions_differ,
)
from safegym.rollouts.checks.call_record import CallRecord
from safegym.rollouts.checks.hidden_state import is_white_noise
from safegym.rollouts.checks.signature import require_batch_signature
from safegym.rollouts.loop import POLICY_FAULTS
from safegym.rollouts.schedule import AgentCalls, Restart

# A spot check evaluates one row of a batch again on its own, and compares the two actions.
_FIRST_SPOT_CHECKS = 16
"""The number of rows that are checked in the very first batch."""
_DENSE_SPOT_CHECKS = 64
"""Until this many rows have been checked, every batch has a spot check."""
SPOT_CHECK_INTERVAL = 4
"""After that, one step in this many has one."""
_REPEATING_BLOCKS = {4**power for power in range(16)}
"""Recorded calls on batches are repeated after blocks 1, 4, 16, ... Each time costs as much as the first block."""
_ROW_STRIDE = 7919
"""A prime, so that the spot checks go through all rows."""
_UNUSED_STREAM = np.random.default_rng(0)
"""For a call that is known to draw nothing."""
_HIDDEN_NOISE = (
    "The agent draws from a generator that cannot be seeded, so the episodes ran in this process, and the seed cannot "
    "repeat them."
)


class FreshAgent:
    """Runs a policy that holds the user's code, in the fastest way that is the same as the plain one.

    There are three modes, from the fastest to the plainest:

    - ``"batch"`` is valid while no call changes the agent's state or draws from a shared random generator. The agent
      is compared with its snapshot after every call, and some rows are evaluated again on their own.
    - ``"state"`` is valid while no call changes its state. It is compared with its snapshot after every call.
    - ``"episode"`` is valid if its state can be restored before each episode.

    In each mode, the first episode's calls are repeated from time to time, which detects state that no snapshot can
    see. After a block, the user's object is restored to its original state.

    Args:
        policy: The user's agent.
        calls: How to call it. It raises ``Restart`` when that does not hold.
        envs: The layers of the run's environment, whose state is not the agent's.

    Attributes:
        reads_env: Whether the agent holds a reference to the environment, or to state that the environment changes.
    """

    def __init__(self, policy: Policy, calls: AgentCalls, envs: Sequence[Any] = ()) -> None:
        self.policy = policy
        self.calls = calls
        self.needs_masks = policy.needs_masks
        self.reads_env = False
        self._envs = envs
        self._original = self._snapshot()
        # The state after the first call, which may load a model. It is `_original` if that call changed nothing.
        self._initialized: Snapshot | None = None
        self._record = CallRecord()
        self._repeats_calls = True
        self._first_start: Frame | None = None
        self._signature_is_checked = False
        self._blocks = 0
        self._spot_checks = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return FreshAgent, (self.policy, self.calls)

    @property
    def portable(self) -> bool:
        """Whether a copy in another process acts the same."""
        return not self.reads_env and not self._original.iterators

    def switch_to(self, calls: AgentCalls) -> None:
        """Begin the run again with another way of calling the agent."""
        first_calls_differ = self.policy.episode_reset is not None or self._initialized not in (None, self._original)
        if calls == "episode" and self.calls != "episode" and first_calls_differ:
            self._record.clear()  # they were made from another initial state, so they could not be repeated
        self._record.begin_episode()
        self.calls = calls
        self._blocks = 0

    def exclude_what_the_env_changed(self) -> None:
        """Stop treating the environment's state as the agent's, and set ``reads_env``.

        Call it after only the environment has run: whatever has changed in the agent's snapshot since is shared with
        that environment, so the agent must run beside that one instance.
        """
        changed = self._original.changed_places()
        self._original.forget(changed)
        self.reads_env = bool(changed) or self._original.reaches_outside
        self._repeats_calls &= not self.reads_env  # the environment will have moved on

    @contextmanager
    def block(self, sequence: np.random.SeedSequence) -> Iterator[None]:
        """A context for one block, which reseeds the agent's own generators and restores the agent on exit.

        Args:
            sequence: The block's random stream for those generators.

        Raises:
            Restart: On exit, if the agent's state has changed or its recorded calls do not repeat.
            PolicyError: On exit, if it has memory that cannot be reset, or was written for a single state.
        """
        self._sequence = sequence
        self._played = False
        is_unchanged = False
        with rewound(self._original.generators):
            try:
                if self._current() is not self._original:
                    self._current().restore()
                self._reseed()
                yield
                self._check_block()
                is_unchanged = self.calls != "episode" and self._initialized is self._original
            finally:
                if not is_unchanged:
                    self._original.restore()

    def probe(self, frame: Frame, layout: Layout) -> np.ndarray:
        """Make the agent's first call, before any episode. Call it within ``block``.

        Args:
            frame: Initial states, of which the first is used.
            layout: The layout of the action space.

        Returns:
            The ``(1, m)`` action.

        Raises:
            Restart: If the agent has memory.
        """
        if self.calls == "episode":
            self._begin_episode()
            return self._first_call(frame, layout)
        if self._original.iterators or self.policy.always_resets:
            raise Restart({"agent_calls": "episode"})
        return self._initialize(frame, layout)

    def actions(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        """As ``Policy.actions``. Call it within ``block``."""
        self._played = True
        if self._first_start is None:  # in a worker
            self.probe(frame, layout)
        if self.calls == "episode" and frame.step == 0:
            self._begin_episode()
        is_recorded = self._repeats_calls and self._record.wants(frame)
        if self.calls == "batch":
            return self._act_on_batch(frame, layout, rng, memory, is_recorded=is_recorded)
        call = Call.before(frame, memory, [0], [*self._generators, rng]) if is_recorded else None
        if self.calls == "state":
            actions = act_on_each(self.policy, frame, layout, rng, memory, self._require_unchanged)
        else:
            actions = act_on_batch(self.policy, frame, layout, rng, memory)
        if call is not None:
            self._record.add(call, actions[:1])
        return actions

    def _snapshot(self) -> Snapshot:
        code = self.policy.function if isinstance(self.policy, FunctionPolicy) else self.policy
        return Snapshot(code, self._envs, installed_package(code))

    def _current(self) -> Snapshot:
        """The state in which an episode finds the agent."""
        return self._original if self.calls == "episode" or self._initialized is None else self._initialized

    def _reseed(self) -> None:
        generators = self._current().generators
        self._generators = [*generators, *global_generators()]
        reseed(generators, np.random.SeedSequence(self._sequence.entropy, spawn_key=self._sequence.spawn_key))

    def _begin_episode(self) -> None:
        if self.calls != "episode":
            return  # no call has changed it
        self._original.restore()
        self._original.renew_iterators()
        if self.policy.episode_reset is not None:
            self.policy.episode_reset()

    def _first_call(self, frame: Frame, layout: Layout) -> np.ndarray:
        """Call the agent on the first row and record the call, with no effect on the run's random streams."""
        rng = np.random.default_rng(0)
        with rewound(self._generators):
            call = Call.before(frame, {}, [0], [*self._generators, rng])
            action = call.repeat(self.policy, layout, rng)
        self._record.add(call, action)
        self._first_start = call.frame
        self._layout = layout
        return action

    def _initialize(self, frame: Frame, layout: Layout) -> np.ndarray:
        """Makes a first call, which may load a model or fill a library's cache. Any other change is memory."""
        try:
            action = self._first_call(frame, layout)
        except Exception:
            if self.policy.episode_reset is None:
                raise
            raise Restart({"agent_calls": "episode"}) from None  # reset() may make what the call lacks
        changed = self._original.changed_places()
        if not all(map(self._original.is_set_up, changed)):
            raise Restart({"agent_calls": "episode"})
        self._initialized = self._snapshot() if changed else self._original
        self._reseed()
        return action

    def _require_unchanged(self) -> None:
        if self._current().changed():
            raise Restart({"agent_calls": "episode"})

    def _act_on_batch(
        self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory, *, is_recorded: bool
    ) -> np.ndarray:
        """One call for all rows, which must change no state, use no shared generator, and match the spot checks."""
        if len(frame) == 1 and not is_recorded:  # a call on a single state may draw random numbers freely
            action = act_on_batch(self.policy, frame, layout, rng, memory)
            self._require_unchanged()
            return action
        row_calls = {row: Call.before(frame, memory, [row], []) for row in self._rows_to_check(frame)}
        batch_call = Call.before(frame, memory, range(len(frame)), []) if is_recorded else None
        before = positions(self._generators)
        rng_state = rng.bit_generator.state if row_calls or is_recorded else None
        memory_before = dict(memory)
        try:
            actions = act_on_batch(self.policy, frame, layout, rng, memory)
        except Exception:
            self._require_unchanged()
            act_on_each(self.policy, frame, layout, rng, memory_before)  # if single states fail too, that is the error
            raise Restart({"agent_calls": "state"}) from None
        self._require_unchanged()
        if positions(self._generators) != before:
            raise Restart({"agent_calls": "state"})
        if rng_state is not None and rng.bit_generator.state != rng_state:
            return actions  # a Policy that samples from rng, each row on its own by its contract
        if batch_call is not None:
            self._record.add(batch_call, actions)
        for row, call in row_calls.items():
            alone = call.repeat(self.policy, layout, rng)
            if actions_differ(alone, actions[row : row + 1], ROUNDING, float(np.abs(actions).max())):
                self._record.add(call, alone)
                raise Restart({"agent_calls": "state"})
        return actions

    def _rows_to_check(self, frame: Frame) -> list[int]:
        """The rows of this batch to evaluate again on their own.

        The checks rotate between an arbitrary row and the rows with a column's largest and smallest values, since a
        branch for rare states shows only in such a state.
        """
        if len(frame) == 1 or (self._spot_checks >= _DENSE_SPOT_CHECKS and frame.step % SPOT_CHECK_INTERVAL):
            return []
        rows = []
        for _ in range(1 if self._spot_checks else min(_FIRST_SPOT_CHECKS, len(frame))):
            self._spot_checks += 1
            turn, kind = divmod(self._spot_checks, 3)
            column = frame.states[:, turn % frame.layout.size]
            candidates = [turn * _ROW_STRIDE % len(frame), int(column.argmax()), int(column.argmin())]
            rows.append(candidates[kind])
        return rows

    def _check_block(self) -> None:
        """The checks at the end of a block: large changes of state, the recorded calls, and the agent's signature."""
        if self.calls != "episode" and self._current().changed_places():
            raise Restart({"agent_calls": "episode"})
        if not self._played or self._first_start is None:
            return
        self._record.stop()
        self._blocks += 1
        is_due = self.calls != "batch" or self._blocks in _REPEATING_BLOCKS
        with POLICY_FAULTS, rewound(self._generators):
            if is_due and self._repeats_calls:
                self._repeat_recorded_calls()
            # This comes after the first episodes, so that no call that might move hidden state goes unrecorded.
            if not self._signature_is_checked and not self.reads_env:
                require_batch_signature(self.policy, self._first_start, self._layout, self._begin_episode)
                self._signature_is_checked = True
                self._undo_signature_check()

    def _undo_signature_check(self) -> None:
        """The signature check's synthetic states may have changed an agent that real states leave unchanged."""
        if self.calls != "episode" and self._current().changed():
            self._current().restore()

    def _repeat_recorded_calls(self) -> None:
        """A fresh copy must give the recorded actions. If it does not, it holds state that cannot be seen."""
        tolerance = SOLVER_TOLERANCE * self._record.largest_action()
        was_initialized = self._current() is not self._original
        if was_initialized:
            self._original.restore()
        for call, actions in self._record:
            if call.frame.step == 0:
                self._begin_episode()
            if np.abs(self._repeat(call).astype(float) - actions).max() <= tolerance:
                continue
            if self.calls != "episode" and (was_initialized or self.policy.episode_reset is not None):
                raise Restart({"agent_calls": "episode"})
            if not is_white_noise(partial(self._repeat_in_fresh_copy, call), tolerance):
                raise self._hidden_memory_error()
            self._repeats_calls = False
            calls = "episode" if self.calls == "episode" else "state"
            raise Restart({"agent_calls": calls, "repeatable": False}, _HIDDEN_NOISE)

    def _repeat(self, call: Call) -> np.ndarray:
        rng = call.generators[-1] if call.generators else _UNUSED_STREAM
        return call.repeat(self.policy, self._layout, rng)

    def _repeat_in_fresh_copy(self, call: Call) -> np.ndarray:
        self._begin_episode()
        return self._repeat(call)

    def _hidden_memory_error(self) -> PolicyError:
        suspects = "".join(f" It holds the iterator `{name}`." for name in list(self._original.iterators)[:1])
        remedy = "Give an object with a method reset() that clears it, which is called before each episode."
        if self.policy.episode_reset is not None:
            remedy = "Make its reset() clear that too."
        return PolicyError(
            "The agent remembers earlier episodes: a fresh copy gave other actions for the same states. Its memory is "
            f"where no copy can reset it, such as a generator, a C extension or another process.{suspects} {remedy}"
        )
