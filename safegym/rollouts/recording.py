"""Turns the moments of a batch into a log, and into the stories of its failures."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.frames import Frame, Layout, state_text
from safegym.rollouts.loop import Moment
from safegym.specs import Violation
from safegym.transitions import Transitions


@dataclass(frozen=True, eq=False)
class Failure:
    """An episode that failed."""

    episode: int
    step: int
    reason: str
    start: np.ndarray
    end: np.ndarray
    states: np.ndarray | None = None
    """``(step + 1, d)``, or ``None`` where the batch was too large to remember."""
    actions: np.ndarray | None = None
    violation: Violation | None = None
    """For a ``Spec``: the clause that it failed, the steps that triggered and violated it, and its signals."""

    def __repr__(self) -> str:
        start = f" from {state_text(self.start)}," if self.start.size else ""  # a file holds no large state
        steps = "" if self.violation is None else f" ({self.violation})"
        return f"episode {self.episode},{start} at step {self.step}: {self.reason}{steps}"


class Recorder:
    """Holds the steps of the first ``rows`` episodes. Past ``budget`` numbers, it gives up the later half of them.

    ``info_paths`` are the keys of ``info`` to keep; ``None`` keeps each that holds one number.
    """

    def __init__(self, rows: int, budget: float, info_paths: list[tuple[str, ...]] | None) -> None:
        self.rows, self.budget, self.info_paths = rows, budget, info_paths
        self._steps: list[dict[Any, np.ndarray]] = []
        self._size = 0

    def add(self, moment: Moment) -> None:
        if moment.before is None or moment.rows[0] >= self.rows:
            return
        frame = moment.frame
        step: dict[Any, Any] = {
            "episode": moment.rows,
            "states": moment.before.states,
            "actions": moment.actions,
            "next_states": frame.states,
            "rewards": frame.reward,
            "terminated": frame.terminated,
            "truncated": frame.truncated,
        }
        self._steps.append(self._trim(step | self._info(frame)))
        self._size += self._steps[-1]["states"].size + 64  # small arrays cost more than their numbers
        while self._size > self.budget:
            self.rows //= 2
            self._steps = [self._trim(step) for step in self._steps if step["episode"][0] < self.rows]
            self._size = sum(step["states"].size + 64 for step in self._steps)

    def _trim(self, step: dict[Any, np.ndarray]) -> dict[Any, np.ndarray]:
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
        """The states and the actions of one episode."""
        if row >= self.rows or not length:
            return None, None
        places = [(step, step["episode"].searchsorted(row)) for step in self._steps[:length]]
        states = [places[0][0]["states"][places[0][1]], *(step["next_states"][at] for step, at in places)]
        return np.array(states), np.array([step["actions"][at] for step, at in places])

    def log(self, rows: int, first: int, layout: Layout, action_layout: Layout) -> Transitions | None:
        """The first ``rows`` episodes, one after another, numbered from ``first``."""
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
        data["truncated"] |= np.append(np.diff(data["episode"]) != 0, True) & ~data["terminated"]
        data["episode"] += first
        return Transitions(**data, info=info, layout=layout, action_layout=action_layout, copy=False)
