"""Recording a log while something else, such as training, drives the environment."""

from __future__ import annotations

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from safegym.errors import DataError, EnvError
from safegym.frames import Layout, state_names
from safegym.storage.files import PathLike, writable
from safegym.transitions.info_dicts import InfoDicts
from safegym.transitions.log import Transitions


class Recorder:
    """Steps of one or more environments, each known by its index. It keeps copies."""

    def __init__(self, layout: Layout, action_layout: Layout) -> None:
        self.layout, self.action_layout = layout, action_layout
        self._steps: list[tuple[Any, ...]] = []
        self._info = InfoDicts()
        self._partial: list[int] = []
        self._episodes = 0
        self._running: dict[int, tuple[int, np.ndarray, int | None]] = {}
        """For each environment in an episode: the episode's number, its state, and its latest row."""
        self._abandoned: list[int] = []

    def __len__(self) -> int:
        return len(self._steps)

    def begin(self, env: int, state: np.ndarray, *, fresh: bool = True) -> None:
        """Start an episode at a ``(d,)`` state. One that is not ``fresh`` had begun unseen."""
        if env in self._running and (row := self._running.pop(env)[2]) is not None:
            self._abandoned.append(row)
        if np.isfinite(state).all():
            self._partial += [] if fresh else [self._episodes]
            self._running[env] = self._episodes, state, None
            self._episodes += 1

    def resume(self, env: int, state: np.ndarray) -> None:
        """Go on from a state that may or may not be where the last step ended."""
        if env not in self._running or not np.array_equal(self._running[env][1], state):
            self.begin(env, state, fresh=False)

    def step(
        self, env: int, action: np.ndarray, state: np.ndarray, reward: float, ends: tuple[bool, bool], info: Any
    ) -> None:
        """Record the step to ``state``; ``ends`` is (terminated, truncated)."""
        if env not in self._running:  # the step has no known start
            if not any(ends):
                self.begin(env, state, fresh=False)
            return
        diverged = not np.isfinite(state).all()
        if not np.isfinite(action).all() or (reward != reward and not diverged):
            raise DataError(
                f"Step {len(self):,} has the action {action} and the reward {reward}, and a log cannot hold NaN there. "
                "Fix the agent or the environment. The steps before it are recorded."
            )
        episode, before, _ = self._running.pop(env)
        self._info.add(len(self), info)
        if not (any(ends) or diverged):
            self._running[env] = episode, state, len(self)
        self._steps.append((before, action, state, reward, ends[0] or diverged, ends[1], episode))

    def log(self) -> Transitions:
        if not self._steps:
            raise DataError("The log is empty: no step has been recorded. Run the environment first.")
        names = "states", "actions", "next_states", "rewards", "terminated", "truncated", "episode"
        columns = dict(zip(names, map(np.array, zip(*self._steps, strict=True)), strict=True))
        columns["truncated"][self._abandoned] = True
        info = self._info.columns(len(self))
        return Transitions.from_columns(
            columns, info=info, layout=self.layout, action_layout=self.action_layout, partial=self._partial
        )


class RecordTransitions(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Records each step of the environment that it wraps. ``log`` gives them; ``close`` saves them to ``path``.

    It sees what the wrapped environment takes and returns, so put it inside wrappers that normalise observations
    or rescale actions, and outside ``TimeLimit``.
    """

    def __init__(self, env: gym.Env[Any, Any], *, path: PathLike | None = None) -> None:
        if not isinstance(env, gym.Env):
            raise EnvError(
                f"RecordTransitions wraps one Gymnasium environment, not a {type(env).__name__}. Wrap each "
                "environment inside a vector env, or record SB3's training with RecordingCallback."
            )
        # The path stays out of the spec: a copy made from it would write over this log.
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        self.path = None if path is None else writable(path)
        self._recorder = Recorder(Layout.of(env.observation_space, state_names(env)), Layout.of(env.action_space))

    @property
    def log(self) -> Transitions:
        """A new log of all the steps so far."""
        return self._recorder.log()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._recorder.begin(0, self._recorder.layout.stack([observation])[0])
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        recorder = self._recorder
        applied = recorder.action_layout.stack([action])[0]  # first, as the environment may change it in place
        observation, reward, terminated, truncated, info = self.env.step(action)
        state, ends = recorder.layout.stack([observation])[0], (bool(terminated), bool(truncated))
        recorder.step(0, applied, state, np.asarray(reward, float).item(), ends, info)
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        if self.path is not None and len(self._recorder):
            self.log.save(self.path)
        super().close()
