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


class Moment(NamedTuple):
    """The episodes that were still running, on their arrival at ``frame``. At x_0 nothing came before."""

    rows: np.ndarray
    before: Frame | None
    actions: np.ndarray | None
    frame: Frame
    reading: Reading
    """The monitor's."""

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
) -> Iterator[Moment]:
    """One episode for each seed, in lock step. An episode leaves the batch once it is judged."""
    rows, before, actions = np.arange(len(seeds)), None, None
    memory: Memory = {}
    with ENV_FAULTS:
        frame = batch.reset(seeds, starts)
    reading = monitor.start(frame)
    while True:
        yield Moment(rows, before, actions, frame, reading)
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
            actions = policy.actions(frame, batch.action_layout, rng, memory)
        with ENV_FAULTS:
            before, frame = frame, batch.step(rows, actions, frame.step + 1)
        if frame.action is None:  # a log gives its own
            frame.action = actions
        reading = monitor.advance(spec_memory, frame)


class _Blame:
    """Names the user's code that raised. The run ends: dropping the episode would bias the result."""

    def __init__(self, kind: type[SafeGymError], who: str) -> None:
        self.kind, self.who = kind, who

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, SystemExit):
            raise self.kind(
                f"{self.who} called sys.exit({error.code!r}) during an episode. End an episode by returning "
                "terminated=True, and run again."
            ) from error
        if isinstance(error, Exception) and not isinstance(error, SafeGymError | MemoryError):
            hint = " A policy takes a batch of states (n, d)." if self.kind is PolicyError else ""
            raise self.kind(
                f"{self.who} raised {type(error).__name__}: {error}. No result can leave that episode out, "
                f"so fix the error and run again.{hint}"
            ) from error


POLICY_FAULTS = _Blame(PolicyError, "The policy")
ENV_FAULTS = _Blame(EnvError, "The environment")
