"""Calling the user's code on a batch, or on one state at a time where a batch gives other actions.

A batch differs if the code draws one random number for all rows, or if it was written for one state and mixes the rows.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.errors import PolicyError
from safegym.frames import Frame, Layout
from safegym.introspection.generators import get_states, global_generators, positions, rewound, set_states
from safegym.introspection.snapshot import Snapshot
from safegym.policies.policy import Memory, Policy, conform

ROUNDING = 1e-4
"""Relative to the largest action. A float32 network's output differs by about 1e-6 between sizes of batch."""
SOLVER_TOLERANCE = 1e-3
"""Likewise relative. A warm start moves the answer of a QP solver by up to its tolerance, 1e-3 in OSQP."""
_SAMPLED_ROWS = 16
"""The rows of a batch that an inspection evaluates again, one at a time."""
_NOISE_PROBE_ROWS = 256
"""The copies of one state that are evaluated together, to see whether each row gets its own noise."""
_FIRST_CALLS = 3
"""This many calls are all inspected."""
_INSPECTION_INTERVAL = 8
"""After the first calls, one call in this many is inspected."""


def actions_differ(first: np.ndarray, second: np.ndarray, tolerance: float, scale: float = 0.0) -> bool:
    """Compare two batches of actions: exactly if both are integers, and otherwise within a relative tolerance.

    Args:
        first: ``(n, m)`` actions.
        second: ``(n, m)`` reference actions.
        tolerance: The allowed difference, as a fraction of the largest reference action.
        scale: Takes the place of that largest action if it is larger.

    Returns:
        Whether any entry differs.
    """
    if first.dtype.kind != "f" and second.dtype.kind != "f":
        return not np.array_equal(first, second)
    largest = max(float(np.abs(second).max()), scale)
    return bool(np.abs(first - second).max() > tolerance * largest)


def act_on_batch(policy: Policy, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
    """Call a policy once for all states. For one state, its output may lack the batch axis, as after ``squeeze``.

    Args:
        policy: The agent.
        frame: n states.
        layout: Of the action space.
        rng: The source of the policy's random numbers.
        memory: Of the n episodes; updated in place.

    Returns:
        ``(n, m)`` actions.

    Raises:
        PolicyError: If the output does not fit the action space.
    """
    output = policy.act(frame, rng, memory)
    return conform(_with_batch_axis(output, layout) if len(frame) == 1 else output, len(frame), layout)


def act_on_each(
    policy: Policy,
    frame: Frame,
    layout: Layout,
    rng: np.random.Generator,
    memory: Memory,
    after_each: Callable[[], object] = tuple,
) -> np.ndarray:
    """Call a policy once for each state, in order.

    Args:
        policy: The agent.
        frame: n states, at least one.
        layout: Of the action space.
        rng: The source of the policy's random numbers.
        memory: Of the n episodes; updated in place.
        after_each: Called with no argument after each state. The default does nothing.

    Returns:
        ``(n, m)`` actions.

    Raises:
        PolicyError: If an output does not fit the action space.
    """
    outputs = []
    memories = []
    reads_states_only = hasattr(policy, "function") and frame.masks is None
    for row in range(len(frame)):
        if reads_states_only:
            single = Frame(frame.states[row : row + 1], frame.layout, frame.step)
        else:
            single = frame.take(np.array([row]))
        memories.append({key: values[row : row + 1] for key, values in memory.items()})
        output = _with_batch_axis(policy.act(single, rng, memories[-1]), layout)
        fits = isinstance(output, np.ndarray) and output.shape == (1, layout.size)
        outputs.append(output if fits else conform(output, 1, layout))
        after_each()
    for key in memories[0]:
        memory[key] = np.concatenate([own[key] for own in memories])
    return conform(np.concatenate(outputs), len(frame), layout)


def _with_batch_axis(output: Any, layout: Layout) -> Any:
    if isinstance(output, dict | tuple):
        return output
    array = np.array(np.asarray(output))
    return array.reshape(1, -1) if array.size == layout.size else array


@dataclass(frozen=True)
class Call:
    """One call of an agent, with all that is needed to make it again.

    Attributes:
        frame: The states.
        memory: Their episodes' memory before the call.
        generators: Those that the call may draw from.
        generator_states: Their states before the call.
    """

    frame: Frame
    memory: Memory
    generators: list[Any]
    generator_states: list[Any]

    @classmethod
    def before(cls, frame: Frame, memory: Memory, rows: Sequence[int], generators: list[Any]) -> Call:
        """Record a call that is about to be made.

        Args:
            frame: The batch of states.
            memory: The batch's memory, which is copied.
            rows: The rows of both to keep.
            generators: The random generators whose present states to keep.

        Returns:
            The record.
        """
        indices = np.array(rows)
        own_memory = {key: copy.deepcopy(values[indices]) for key, values in memory.items()}
        return cls(frame.take(indices), own_memory, generators, get_states(generators))

    def repeat(self, policy: Policy, layout: Layout, rng: np.random.Generator) -> np.ndarray:
        """Make the call again, from the recorded memory and generator states. The caller restores the generators.

        Args:
            policy: The agent.
            layout: Of the action space.
            rng: Passed on to the policy.

        Returns:
            ``(n, m)`` actions.
        """
        set_states(self.generators, self.generator_states)
        return act_on_batch(policy, self.frame, layout, rng, copy.deepcopy(self.memory))


def reset_has_effect(policy: Policy, snapshot: Snapshot) -> bool:
    """Try a policy's ``reset()``, and undo it.

    Args:
        policy: The agent.
        snapshot: Of the user's object, which is restored to it afterwards.

    Returns:
        Whether the reset changed what the snapshot covers, or drew random numbers.
    """
    generators = [*snapshot.generators, *global_generators()]
    with rewound(generators):
        before = positions(generators)
        if policy.episode_reset is not None:
            policy.episode_reset()
        has_effect = bool(snapshot.changed_places()) or positions(generators) != before
    snapshot.restore()
    return has_effect


class BatchCheck:
    """Calls a function for an estimate, which asks about millions of states and has no episodes to keep apart.

    It inspects some calls. Where a batch differs from its single states, it goes on one state at a time. A function
    whose memory changes its actions is refused, since its safety is not a function of the state.
    """

    def __init__(self, policy: Policy, function: Any) -> None:
        self._policy = policy
        self._snapshot = Snapshot(function)
        self._generators = [*self._snapshot.generators, *global_generators()]
        self._first: tuple[Call, np.ndarray] | None = None
        self._calls = 0
        self._has_drawn = False
        self._one_at_a_time = False
        if policy.always_resets and reset_has_effect(policy, self._snapshot):
            raise _memory_error("it has a reset()")

    def actions(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        """As ``Policy.actions``."""
        self._calls += 1
        is_inspected = self._calls <= _FIRST_CALLS or self._calls % _INSPECTION_INTERVAL == 0
        if self._one_at_a_time or (len(frame) == 1 and self._calls > 1):
            actions = act_on_each(self._policy, frame, layout, rng, memory)
        else:
            actions = self._batch(frame, layout, rng, memory, inspect=is_inspected)
        if is_inspected and not memory:
            self._require_no_memory(frame, layout, rng, float(np.abs(actions).max()))
        return actions

    def _batch(
        self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory, *, inspect: bool
    ) -> np.ndarray:
        earlier = dict(memory)
        before = None if self._has_drawn else positions(self._generators)
        actions = act_on_batch(self._policy, frame, layout, rng, memory)
        first_draw = before is not None and positions(self._generators) != before
        self._has_drawn |= first_draw
        if (inspect or first_draw) and len(frame) > 1 and not memory:
            self._one_at_a_time = self._batch_differs(frame, layout, rng, actions)
        if not self._one_at_a_time:
            return actions
        return act_on_each(self._policy, frame, layout, rng, earlier)

    def _batch_differs(self, frame: Frame, layout: Layout, rng: np.random.Generator, actions: np.ndarray) -> bool:
        """Whether the batch's ``actions`` are not those that its states would get one at a time."""
        rows = np.linspace(0, len(frame) - 1, min(len(frame), _SAMPLED_ROWS)).astype(int)
        sample = frame.take(rows)
        with rewound(self._generators):
            alone = act_on_each(self._policy, sample, layout, rng, {})
            after_alone = positions(self._generators)
        if self._has_drawn:  # one draw for the batch advances the generators less than one for each state
            with rewound(self._generators):
                self._policy.act(sample, rng, {})
                return positions(self._generators) != after_alone
        if not actions_differ(alone, actions[rows], ROUNDING, float(np.abs(actions).max())):
            return False
        # Noise from a generator that cannot be seen also differs. It is drawn for each row if equal states differ.
        repeated = frame.take(np.zeros(_NOISE_PROBE_ROWS, int))
        outputs = act_on_batch(self._policy, repeated, layout, rng, {})
        return not actions_differ(outputs, outputs[::-1], ROUNDING)

    def _require_no_memory(self, frame: Frame, layout: Layout, rng: np.random.Generator, scale: float) -> None:
        """Evaluate the first state again under the same random numbers, to detect internal state."""
        with rewound(self._generators):
            if self._first is None:
                call = Call.before(frame, {}, [0], self._generators)
                self._first = call, call.repeat(self._policy, layout, rng)
            call, action = self._first
            differs = actions_differ(call.repeat(self._policy, layout, rng), action, SOLVER_TOLERANCE, scale)
        if not differs and self._policy.episode_reset is None:
            return
        for place in self._snapshot.changed_places():
            if not self._snapshot.is_set_up(place):
                raise _memory_error(f"`{place.changes()[0][0]}` changes between calls")


def _memory_error(evidence: str) -> PolicyError:
    return PolicyError(
        f"The policy remembers earlier steps ({evidence}), so its safety is not a function of the state. "
        "Use certify, which runs real episodes."
    )
