"""The episode loop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from safegym.errors import EnvError, PolicyError, SafeGymError
from safegym.frames import Frame, Layout
from safegym.policies import Memory
from safegym.specs import Monitor, Reading


class Acting(Protocol):
    """What the loop needs of a ``Policy``."""

    needs_masks: bool

    def actions(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray: ...


class Stepping(Protocol):
    """What the loop needs of a ``Batch``."""

    action_layout: Layout

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame: ...

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame: ...

    def masks(self, rows: np.ndarray) -> np.ndarray: ...


class TimeStep(NamedTuple):
    """One time step of the n episodes of a wave that are still running.

    Attributes:
        rows: ``(n,)`` their indices in the wave, in increasing order.
        before: The frame x_{k-1}, or ``None`` at x_0.
        actions: ``(n, m)`` actions that were taken in ``before``, or ``None`` at x_0.
        frame: The frame x_k.
        reading: The monitor's output for ``frame``.
    """

    rows: np.ndarray
    before: Frame | None
    actions: np.ndarray | None
    frame: Frame
    reading: Reading

    @property
    def outcome(self) -> np.ndarray:
        """``(n,)`` values of ``Outcome``, where 0 lets an episode go on."""
        return self.reading.outcome


def run_episodes(
    batch: Stepping,
    policy: Acting,
    monitor: Monitor,
    seeds: np.ndarray,
    starts: np.ndarray | None,
    rng: np.random.Generator,
) -> Iterator[TimeStep]:
    """Play one wave of episodes in lock step. An episode leaves the batch as soon as the monitor decides it.

    Args:
        batch: The environments.
        policy: Chooses the actions.
        monitor: Decides each episode's outcome, and so when it ends.
        seeds: ``(n,)`` reset seeds, one for each episode.
        starts: ``(n, d)`` initial states, or ``None`` for the environment's own.
        rng: The policy's random generator.

    Yields:
        Each time step, from x_0 until every episode is decided.

    Raises:
        EnvError: If the environment raises.
        PolicyError: If the policy raises, or gives invalid actions.
    """
    rows = np.arange(len(seeds))
    before = None
    actions = None
    memory: Memory = {}
    with ENV_FAULTS:
        frame = batch.reset(seeds, starts)
    reading = monitor.start(frame)
    while True:
        yield TimeStep(rows, before, actions, frame, reading)
        spec_memory = reading.memory
        if reading.outcome.any():
            keep = np.flatnonzero(reading.outcome == 0)
            if not len(keep):
                return
            rows = rows[keep]
            frame = frame.take(keep)
            memory = {key: part[keep] for key, part in memory.items()}
            spec_memory = spec_memory.take(keep, axis=0)
        if policy.needs_masks:
            frame.masks = batch.masks(rows)
        with POLICY_FAULTS:
            actions = policy.actions(frame.as_seen(), batch.action_layout, rng, memory)
        with ENV_FAULTS:
            before = frame
            frame = batch.step(rows, actions, frame.step + 1)
        if frame.action is None:  # a log gives its own
            frame.action = actions
        reading = monitor.advance(spec_memory, frame)


class _UserCodeErrors:
    """A context that re-raises an exception from the user's code as ``kind``, with ``subject`` named as its cause.

    The run ends, because dropping the episode would bias the result.
    """

    def __init__(self, kind: type[SafeGymError], subject: str) -> None:
        self.kind = kind
        self.subject = subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, SystemExit):
            raise self.kind(
                f"{self.subject} called sys.exit({error.code!r}) during an episode. End an episode by returning "
                "terminated=True, and run again."
            ) from error
        if isinstance(error, Exception) and not isinstance(error, SafeGymError | MemoryError):
            hint = " A policy takes a batch of states (n, d)." if self.kind is PolicyError else ""
            raise self.kind(
                f"{self.subject} raised {type(error).__name__}: {error}. No result can leave that episode out, "
                f"so fix the error and run again.{hint}"
            ) from error


POLICY_FAULTS = _UserCodeErrors(PolicyError, "The policy")
ENV_FAULTS = _UserCodeErrors(EnvError, "The environment")
