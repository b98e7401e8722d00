"""Recording a log while something else, such as training, drives the environment."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, SupportsFloat

import gymnasium as gym
import numpy as np

from safegym.errors import DataError, EnvError
from safegym.frames import Layout, state_names
from safegym.storage.files import PathLike, writable
from safegym.transitions.info_dicts import InfoDicts
from safegym.transitions.log import Transitions


class _OpenEpisode(NamedTuple):
    """An episode that has begun and not ended."""

    number: int
    state: np.ndarray
    last_row: int | None
    """The row of its latest step, if it has had one."""


class StepRecorder:
    """Accumulates the steps of one or more environments, each identified by its index ``env``.

    States ``(d,)`` and actions ``(m,)`` are flat arrays that the caller does not change afterwards.
    """

    def __init__(self, layout: Layout, action_layout: Layout) -> None:
        self.layout = layout
        self.action_layout = action_layout
        self._steps: list[tuple[Any, ...]] = []
        self._info = InfoDicts()
        self._partial: list[int] = []
        self._episodes = 0
        self._running: dict[int, _OpenEpisode] = {}
        self._abandoned: list[int] = []
        """The last rows of episodes that were reset before they ended. They count as truncated."""

    def __len__(self) -> int:
        return len(self._steps)

    def begin(self, env: int, state: np.ndarray, *, from_reset: bool = True) -> None:
        """Start an episode. Unless it is ``from_reset``, its first steps were missed, and it is marked partial."""
        previous = self._running.pop(env, None)
        if previous is not None and previous.last_row is not None:
            self._abandoned.append(previous.last_row)
        if not np.isfinite(state).all():
            return
        if not from_reset:
            self._partial.append(self._episodes)
        self._running[env] = _OpenEpisode(self._episodes, state, None)
        self._episodes += 1

    def resume(self, env: int, state: np.ndarray) -> None:
        """Go on from a state that may or may not be where the last step ended."""
        if env not in self._running or not np.array_equal(self._running[env].state, state):
            self.begin(env, state, from_reset=False)

    def step(
        self,
        env: int,
        action: np.ndarray,
        next_state: np.ndarray,
        reward: float,
        terminated: bool,
        truncated: bool,
        info: Any,
    ) -> None:
        """Record what ``env.step`` took and returned. A next state that is not finite terminates the episode."""
        ended = terminated or truncated
        if env not in self._running:  # the state before this step is unknown
            if not ended:
                self.begin(env, next_state, from_reset=False)
            return
        diverged = not np.isfinite(next_state).all()
        if not np.isfinite(action).all() or (math.isnan(reward) and not diverged):
            raise DataError(
                f"Step {len(self):,} has the action {action} and the reward {reward}, and a log cannot hold NaN there. "
                "Fix the agent or the environment. The steps before it are recorded."
            )
        episode = self._running.pop(env)
        row = len(self)
        self._info.add(row, info)
        if not (ended or diverged):
            self._running[env] = _OpenEpisode(episode.number, next_state, row)
        self._steps.append(
            (episode.state, action, next_state, reward, terminated or diverged, truncated, episode.number)
        )

    def log(self) -> Transitions:
        """A new log of the steps so far. It is a ``DataError`` if there are none."""
        if not self._steps:
            raise DataError("The log is empty: no step has been recorded. Run the environment first.")
        names = "states", "actions", "next_states", "rewards", "terminated", "truncated", "episode"
        by_column = zip(*self._steps, strict=True)
        columns = {name: np.array(values) for name, values in zip(names, by_column, strict=True)}
        columns["truncated"][self._abandoned] = True
        info = self._info.columns(len(self))
        return Transitions.from_columns(
            columns, info=info, layout=self.layout, action_layout=self.action_layout, partial=self._partial
        )


class RecordTransitions(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Records each step of the environment that it wraps. ``log`` gives them; ``close`` saves them to ``path``.

    It sees what the wrapped environment takes and returns, so put it inside wrappers that normalise observations
    or rescale actions, and outside ``TimeLimit``.

    Args:
        env: One environment. In a vector env, wrap each copy and give each its own ``path``.
        path: Where ``close`` saves the log, as an ``.npz``. By default it is not saved.

    Raises:
        EnvError: If ``env`` is not a single Gymnasium environment.
        DataError: If ``path`` cannot be written.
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
        self._recorder = StepRecorder(Layout.of(env.observation_space, state_names(env)), Layout.of(env.action_space))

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
        next_state = recorder.layout.stack([observation])[0]
        scalar_reward = np.asarray(reward, float).item()
        recorder.step(0, applied, next_state, scalar_reward, bool(terminated), bool(truncated), info)
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        if self.path is not None and len(self._recorder):
            self.log.save(self.path)
        super().close()
