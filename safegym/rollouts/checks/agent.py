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
    act_on_each,
    act_on_one,
    actions_differ,
)
from safegym.policies.policy import conform
from safegym.rollouts.checks.hidden_state import is_white_noise
from safegym.rollouts.checks.signature import require_batch_signature
from safegym.rollouts.loop import POLICY_FAULTS
from safegym.rollouts.schedule import AgentCalls, Restart

MAX_RECORDED_CALLS = 200
SPOT_CHECK_INTERVAL = 4
"""After the first block, one batch in this many has a row asked for alone. That costs CartPole about 2%."""
_FIRST_SPOT_CHECKS = 16
"""The rows that are asked for alone in the very first batch."""
_ROW_STRIDE = 7919
"""A prime, so that the spot checks go through all rows."""
_HIDDEN_NOISE = (
    "The agent draws from a generator that cannot be seeded, so the episodes ran in this process, and the seed cannot "
    "repeat them."
)


class FreshAgent:
    """Runs a policy that holds the user's code, in the fastest way that is the same as the plain one.

    =========== ============================================ ======================================================
    ``calls``   Holds while                                  Watched by
    =========== ============================================ ======================================================
    ``batch``   No call changes its state or draws           A comparison after every call; rows asked for alone
    ``state``   No call changes its state                    A comparison after every call
    ``episode`` Its state can be put back before an episode
    =========== ============================================ ======================================================

    In each, the first episode's calls are made again now and then, which finds state that cannot be seen. After a
    block, the user's object is as it was before.

    Args:
        policy: The user's agent.
        calls: How to call it. It raises ``Restart`` when that does not hold.
        envs: The layers of the run's environment, whose state is not the agent's.
    """

    def __init__(self, policy: Policy, calls: AgentCalls, envs: Sequence[Any] = ()) -> None:
        self.policy = policy
        self.calls = calls
        self.needs_masks = policy.needs_masks
        self.reads_env = False
        self._checks_hidden_state = True
        self._original = self._snapshot(envs)
        self._envs = envs
        self._ready: Snapshot | None = None
        self._recorded: list[tuple[Call, np.ndarray]] = []
        self._blocks = 0
        self._spot_checks = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return FreshAgent, (self.policy, self.calls)

    @property
    def portable(self) -> bool:
        """Whether a copy in another process acts the same."""
        return not self.reads_env and not self._original.iterators

    def switch_to(self, calls: AgentCalls) -> None:
        """Begin a new run. The very first call stays on record, unless reset() should have come before it."""
        lacked_reset = calls == "episode" and self.calls != "episode" and self.policy.episode_reset is not None
        del self._recorded[0 if lacked_reset else 1 :]
        self.calls = calls
        self._blocks = 0

    def exclude_what_the_env_changed(self) -> None:
        """Called after the environment alone has run. An agent that holds part of it must run beside that instance."""
        changed = self._original.changed_places()
        self._original.forget(changed)
        self.reads_env = bool(changed) or self._original.reaches_outside

    @contextmanager
    def block(self, sequence: np.random.SeedSequence) -> Iterator[None]:
        """Reseeds the agent's own generators for a block, and checks the block when it ends."""
        self._sequence = sequence
        self._recording = len(self._recorded) <= 1
        with rewound(self._original.generators):
            try:
                if self._ready is not None and self._ready is not self._original and self.calls != "episode":
                    self._ready.restore()
                self._reseed()
                yield
                self._check_block()
            finally:
                self._original.restore()

    def probe(self, frame: Frame, layout: Layout) -> np.ndarray:
        """Try the agent on one start, before any episode. Call it within ``block``.

        Returns:
            Its ``(1, m)`` action.

        Raises:
            Restart: If it has memory, draws random numbers or cannot take a batch.
        """
        if self.calls != "episode" and (self._original.iterators or self.policy.always_resets):
            raise Restart({"agent_calls": "episode"})
        rng = np.random.default_rng(0)
        action = self.actions(frame, layout, rng, {})
        del self._recorded[1:]
        if not require_batch_signature(self.policy, frame, layout, self._begin_again) and self.calls == "batch":
            raise Restart({"agent_calls": "state"})
        return action

    def actions(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        """As ``Policy.actions``. Call it within ``block``."""
        self._layout = layout
        if self.calls == "episode":
            if frame.step == 0:
                self._begin_episode()
        elif self._ready is None:
            self._set_up(frame, layout)
        call = self._call_to_record(frame, rng, memory)
        if self.calls == "batch":
            actions = self._act_on_batch(frame, layout, rng, memory)
        elif self.calls == "state":
            actions = act_on_each(self.policy, frame, layout, rng, memory, self._require_unchanged)
        else:
            actions = act_on_one(self.policy, frame, layout, rng, memory)
        if call is not None and self._checks_hidden_state:
            self._recorded.append((call, actions[:1].copy()))
        return actions

    def _snapshot(self, envs: Sequence[Any]) -> Snapshot:
        code = self.policy.function if isinstance(self.policy, FunctionPolicy) else self.policy
        return Snapshot(code, envs, installed_package(code))

    def _reseed(self) -> None:
        current = self._original if self.calls == "episode" or self._ready is None else self._ready
        self._generators = [*current.generators, *global_generators()]
        unused = np.random.SeedSequence(self._sequence.entropy, spawn_key=self._sequence.spawn_key)
        reseed(current.generators, unused)

    def _begin_episode(self) -> None:
        self._original.restore()
        self._original.renew_iterators()
        if self.policy.episode_reset is not None:
            self.policy.episode_reset()

    def _begin_again(self) -> None:
        """Put the agent in the state in which an episode finds it."""
        if self.calls == "episode":
            self._begin_episode()
        elif self._ready is not None:
            self._ready.restore()

    def _set_up(self, frame: Frame, layout: Layout) -> None:
        """Makes a first call, which may load a model or fill a library's cache. Any other change is memory."""
        rng = np.random.default_rng(0)
        with rewound(self._generators):
            call = Call.before(frame, {}, 0, [*self._generators, rng])
            try:
                self._recorded = [(call, act_on_one(self.policy, call.frame, layout, rng, {}))]
            except Exception:
                if self.policy.episode_reset is None:
                    raise
                raise Restart({"agent_calls": "episode"}) from None  # reset() may make what the call lacks
        changed = self._original.changed_places()
        if not all(map(self._original.is_set_up, changed)):
            raise Restart({"agent_calls": "episode"})
        self._ready = self._snapshot(self._envs) if changed else self._original
        self._reseed()

    def _require_unchanged(self) -> None:
        if self._ready is not None and self._ready.changed():
            raise Restart({"agent_calls": "episode"})

    def _act_on_batch(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        spot_checks = [(row, Call.before(frame, memory, row, [])) for row in self._rows_to_check(frame)]
        before = positions(self._generators)
        own_stream = rng.bit_generator.state if spot_checks or self._recording else None
        earlier = dict(memory)
        try:
            if len(frame) == 1:
                actions = act_on_one(self.policy, frame, layout, rng, memory)
            else:
                actions = conform(self.policy.act(frame, rng, memory), len(frame), layout)
        except Exception:
            self._require_unchanged()
            act_on_each(self.policy, frame, layout, rng, earlier)  # if single states fail too, that is the error
            raise Restart({"agent_calls": "state"}) from None
        self._require_unchanged()
        if positions(self._generators) != before:
            raise Restart({"agent_calls": "state"})
        if own_stream is not None and rng.bit_generator.state != own_stream:
            self._checks_hidden_state = False  # a Policy that samples from rng, each row on its own by its contract
            return actions
        for row, call in spot_checks:
            alone = call.repeat(self.policy, layout, rng)
            if actions_differ(alone, actions[row : row + 1], ROUNDING, float(np.abs(actions).max())):
                raise Restart({"agent_calls": "state"})
        return actions

    def _rows_to_check(self, frame: Frame) -> list[int]:
        """In turn any row and the extreme of a column, since a rule for rare states shows only in such a state."""
        if len(frame) == 1 or (self._blocks and frame.step % SPOT_CHECK_INTERVAL):
            return []
        rows = []
        for _ in range(1 if self._spot_checks else min(_FIRST_SPOT_CHECKS, len(frame))):
            self._spot_checks += 1
            turn, kind = divmod(self._spot_checks, 3)
            column = frame.states[:, turn % frame.layout.size]
            candidates = [turn * _ROW_STRIDE % len(frame), int(column.argmax()), int(column.argmin())]
            rows.append(candidates[kind])
        return rows

    def _call_to_record(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Call | None:
        """The first row's call, during the first episode."""
        second_episode = frame.step == 0 and len(self._recorded) > 1
        if second_episode or len(self._recorded) >= MAX_RECORDED_CALLS:
            self._recording = False
        if not self._recording or self.reads_env:
            return None
        return Call.before(frame, memory, 0, [] if self.calls == "batch" else [*self._generators, rng])

    def _check_block(self) -> None:
        if self.calls != "episode" and self._ready is not None and self._ready.changed_places():
            raise Restart({"agent_calls": "episode"})
        if len(self._recorded) <= 1:
            return
        self._blocks += 1
        due = self.calls != "batch" or self._blocks.bit_count() == 1  # a batch is cheap, so the check is made rarer
        if due and self._checks_hidden_state:
            with POLICY_FAULTS, rewound(self._generators):
                self._repeat_recorded_calls()

    def _repeat_recorded_calls(self) -> None:
        """A fresh copy must give the recorded actions. If it does not, it holds state that cannot be seen."""
        scale = max(float(np.abs(action).max()) for _, action in self._recorded)
        self._original.restore()
        for call, action in self._recorded:
            if self.calls == "episode" and call.frame.step == 0:
                self._begin_episode()
            if not actions_differ(self._repeat(call), action, SOLVER_TOLERANCE, scale):
                continue
            if self.calls != "episode":
                raise Restart({"agent_calls": "episode"})
            if is_white_noise(partial(self._repeat_in_fresh_copy, call), SOLVER_TOLERANCE * scale):
                self._checks_hidden_state = False
                raise Restart({"repeatable": False}, _HIDDEN_NOISE)
            raise self._cannot_reset()

    def _repeat(self, call: Call) -> np.ndarray:
        own_stream = call.generators[-1] if call.generators else np.random.default_rng(0)
        return call.repeat(self.policy, self._layout, own_stream)

    def _repeat_in_fresh_copy(self, call: Call) -> np.ndarray:
        self._begin_episode()
        return self._repeat(call)

    def _cannot_reset(self) -> PolicyError:
        suspects = "".join(f" It holds the iterator `{name}`." for name in list(self._original.iterators)[:1])
        remedy = "Give an object with a method reset() that clears it, which is called before each episode."
        if self.policy.episode_reset is not None:
            remedy = "Make its reset() clear that too."
        return PolicyError(
            "The agent remembers earlier episodes: a fresh copy gave other actions for the same states. Its memory is "
            f"where no copy can reset it, such as a generator, a C extension or another process.{suspects} {remedy}"
        )
