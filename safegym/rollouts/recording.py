"""Records the time steps of a wave, to build a log of transitions and the trajectories of failed episodes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safegym.frames import Frame, Layout, state_text
from safegym.rollouts.loop import TimeStep
from safegym.specs import Violation
from safegym.transitions import Transitions

_STEP_OVERHEAD = 64
"""Each recorded step counts as this many extra numbers, since small arrays take more memory than their entries."""


@dataclass(frozen=True, eq=False)
class Failure:
    """An episode that violated the spec.

    Attributes:
        episode: Its number in the run, which ``replay`` takes.
        step: The step at which it failed.
        reason: The condition that it violated, as text.
        start: ``(d,)`` its initial state.
        end: ``(d,)`` the state in which it failed.
        states: ``(step + 1, d)`` its trajectory, or ``None`` if that was not recorded.
        actions: ``(step, m)`` its actions, or ``None`` likewise.
        violation: For a ``Spec``: the clause that it failed, the steps that triggered and violated it, and its signals.
        parameters: The value that each varied parameter had in it.
    """

    episode: int
    step: int
    reason: str
    start: np.ndarray
    end: np.ndarray
    states: np.ndarray | None = None
    actions: np.ndarray | None = None
    violation: Violation | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        start = f" from {state_text(self.start)}," if self.start.size else ""  # a file holds no large state
        steps = "" if self.violation is None else f" ({self.violation})"
        if self.parameters:
            start += f" with {parameters_text(self.parameters)},"
        return f"episode {self.episode},{start} at step {self.step}: {self.reason}{steps}"


def parameters_text(parameters: Mapping[str, Any]) -> str:
    """Such as ``wind_power = 17.25, action_delay = 2``."""
    return ", ".join(
        f"{key} = {value:.4g}" if isinstance(value, float) else f"{key} = {value!r:.60}"
        for key, value in parameters.items()
    )


class EpisodeRecorder:
    """Keeps the transitions of the first episodes of a wave, within a memory budget.

    Args:
        rows: How many episodes to record.
        budget: The largest number of state entries to keep. Whenever it is exceeded, the later half of the recorded
            episodes is dropped.
        info_paths: The keys of ``info`` to keep. ``None`` keeps every key that holds one number.
    """

    def __init__(self, rows: int, budget: float, info_paths: list[tuple[str, ...]] | None) -> None:
        self.rows = rows
        self.budget = budget
        self.info_paths = info_paths
        self._steps: list[dict[Any, np.ndarray]] = []
        self._size = 0

    def add(self, timestep: TimeStep) -> None:
        if timestep.before is None or timestep.rows[0] >= self.rows:
            return
        frame = timestep.frame
        step: dict[Any, Any] = {
            "episode": timestep.rows,
            "states": timestep.before.states,
            "actions": timestep.actions,
            "next_states": frame.states,
            "rewards": frame.reward,
            "terminated": frame.terminated,
            "truncated": frame.truncated,
        }
        self._steps.append(self._trim(step | self._info(frame)))
        self._size += self._steps[-1]["states"].size + _STEP_OVERHEAD
        while self._size > self.budget:
            self.rows //= 2
            self._steps = [self._trim(step) for step in self._steps if step["episode"][0] < self.rows]
            self._size = sum(step["states"].size + _STEP_OVERHEAD for step in self._steps)

    def _trim(self, step: dict[Any, np.ndarray]) -> dict[Any, np.ndarray]:
        """Drop the episodes that are no longer recorded from one step's arrays."""
        if step["episode"][-1] < self.rows:
            return step
        count = step["episode"].searchsorted(self.rows)
        return {key: values[:count].copy() for key, values in step.items()}

    def _info(self, frame: Frame) -> dict[tuple[str, ...], np.ndarray]:
        assert frame.info is not None
        columns = {}
        for path in frame.info.paths() if self.info_paths is None else self.info_paths:
            with suppress(KeyError, TypeError, ValueError):  # it is not the same kind of number in each row
                values = frame.info.column(path, np.nan)
                if values.dtype.kind in "biuf" and values.size == len(frame):
                    columns[path] = values.reshape(-1).astype(float)
        return columns

    def trajectory(self, row: int, length: int) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The trajectory of one episode.

        Args:
            row: Its index in the wave.
            length: Its number of steps.

        Returns:
            ``(length + 1, d)`` states and ``(length, m)`` actions. Both are ``None`` if it was not recorded or took no
            step.
        """
        if row >= self.rows or not length:
            return None, None
        steps = [(step, step["episode"].searchsorted(row)) for step in self._steps[:length]]
        first_step, first_index = steps[0]
        states = [first_step["states"][first_index], *(step["next_states"][index] for step, index in steps)]
        actions = [step["actions"][index] for step, index in steps]
        return np.array(states), np.array(actions)

    def log(self, rows: int, first: int, layout: Layout, action_layout: Layout) -> Transitions | None:
        """The recorded transitions, sorted by episode.

        Args:
            rows: The largest number of episodes to include.
            first: The number in the run of the wave's first episode.
            layout: The layout of the states.
            action_layout: The layout of the actions.

        Returns:
            The log, or ``None`` if no transition was recorded.
        """
        self.rows = min(self.rows, rows)
        steps = [self._trim(step) for step in self._steps if step["episode"][0] < self.rows]
        if not steps:
            return None
        order = np.argsort(np.concatenate([step["episode"] for step in steps]), kind="stable")

        def joined(key: Any) -> np.ndarray:
            parts = [step[key] if key in step else np.full(len(step["episode"]), np.nan) for step in steps]
            return np.concatenate(parts)[order]

        data: dict[Any, Any] = {key: joined(key) for key in dict.fromkeys(key for step in steps for key in step)}
        info = {"/".join(key): data.pop(key) for key in list(data) if isinstance(key, tuple)}
        # A state that is not finite ends its episode, and an episode that we stopped is missing data.
        diverged = ~np.isfinite(data["next_states"]).all(axis=1)
        data["terminated"] |= diverged
        if np.isnan(data["rewards"][~diverged]).any():
            del data["rewards"]  # a log holds rewards for every step or for none
        is_last = np.append(np.diff(data["episode"]) != 0, True)
        data["truncated"] |= is_last & ~data["terminated"]
        data["episode"] += first
        return Transitions(**data, info=info, layout=layout, action_layout=action_layout, copy=False)
