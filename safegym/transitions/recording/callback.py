"""An SB3 callback that records a log while training runs. Importing this module imports SB3."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.callbacks import BaseCallback

from safegym.errors import DataError, EnvError
from safegym.frames import Layout, state_names
from safegym.storage.files import PathLike, writable
from safegym.transitions.log import Transitions
from safegym.transitions.recording.autoreset import copying_final_steps
from safegym.transitions.recording.recorder import StepRecorder

_TRANSPARENT = vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder
"""Wrappers that pass observations on unchanged."""


class RecordingCallback(BaseCallback):
    """Records every step of training. ``log`` gives them; they are saved to ``path`` when ``learn`` returns.

    It listens below all ``VecEnv`` wrappers, so observations, rewards and final observations are the environment's
    own, with no normalisation, clipping or frame stack, and actions are those that it was given.

    Args:
        path: Where to save the log, as an ``.npz``. By default it is not saved.

    Raises:
        DataError: If ``path`` cannot be written.
    """

    def __init__(self, *, path: PathLike | None = None) -> None:
        super().__init__()
        self.path = None if path is None else writable(path)
        self._recorder: StepRecorder | None = None

    @property
    def log(self) -> Transitions:
        """A new log of all the steps so far, from every call of ``learn``."""
        if self._recorder is None:
            raise DataError("The log is empty: training has not begun. Pass the callback to model.learn first.")
        return self._recorder.log()

    def _on_training_start(self) -> None:
        *wrappers, base = _wrapper_chain(self.training_env)
        names = state_names(base.envs[0]) if isinstance(base, vec_env.DummyVecEnv) else ()
        layout = Layout.of(base.observation_space, names)
        action_layout = Layout.of(base.action_space)
        if self._recorder is None:
            self._recorder = StepRecorder(layout, action_layout)
        recorder = self._recorder
        if (recorder.layout, recorder.action_layout) != (layout, action_layout):
            raise EnvError("This callback has recorded an environment with other spaces. Use a new one for each.")
        observations = _base_observations(self.model._last_obs, wrappers, base)
        for env in range(base.num_envs):
            if observations is None:
                recorder.begin(env, np.full(layout.size, np.nan))  # not a state, so the first step is passed over
            elif self.model.num_timesteps == 0:
                recorder.begin(env, layout.flatten(observations)[env])
            else:
                recorder.resume(env, layout.flatten(observations)[env])
        _VecEnvHook.attach(base, recorder)

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        _VecEnvHook.detach(list(_wrapper_chain(self.training_env))[-1], self._recorder)
        if self.path is not None and self._recorder:
            self.log.save(self.path)


class _VecEnvHook:
    """Replaces three methods on a vector env, and reports each reset and step to its recorders.

    It is not a ``VecEnvWrapper``, since ``EvalCallback`` fails unless both its envs have the same chain of wrappers.
    """

    METHODS = "reset", "step_async", "step_wait"

    def __init__(self, venv: vec_env.VecEnv) -> None:
        self.recorders: list[StepRecorder] = []
        self._venv = venv
        self._inner = {name: getattr(venv, name) for name in self.METHODS}
        self._replaced = {name: vars(venv)[name] for name in self.METHODS if name in vars(venv)}
        vars(venv).update({name: getattr(self, name) for name in self.METHODS}, _safegym_hook=self)

    @classmethod
    def attach(cls, venv: vec_env.VecEnv, recorder: StepRecorder) -> None:
        hook = vars(venv).get("_safegym_hook") or cls(venv)
        if recorder not in hook.recorders:  # it stays attached when learn is interrupted
            hook.recorders.append(recorder)

    @classmethod
    def detach(cls, venv: vec_env.VecEnv, recorder: StepRecorder | None) -> None:
        hook = vars(venv)["_safegym_hook"]
        hook.recorders.remove(recorder)
        if not hook.recorders:
            for name in (*cls.METHODS, "_safegym_hook"):
                delattr(venv, name)
            vars(venv).update(hook._replaced)

    def reset(self) -> Any:
        observations = self._inner["reset"]()
        for recorder in self.recorders:
            for env, state in enumerate(recorder.layout.flatten(observations)):
                recorder.begin(env, state)
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._applied = self.recorders[0].action_layout.flatten(actions)
        with copying_final_steps(self._venv):
            self._inner["step_async"](actions)

    def step_wait(self) -> Any:
        with copying_final_steps(self._venv):
            observations, rewards, dones, infos = self._inner["step_wait"]()
        for recorder in self.recorders:
            for env, state in enumerate(recorder.layout.flatten(observations)):
                done = bool(dones[env])
                info = infos[env]
                next_state = recorder.layout.stack([info["terminal_observation"]])[0] if done else state
                truncated = done and bool(info.get("TimeLimit.truncated"))  # SB3 clears it on a termination
                terminated = done and not truncated
                recorder.step(env, self._applied[env], next_state, float(rewards[env]), terminated, truncated, info)
                if done:
                    recorder.begin(env, state)
        return observations, rewards, dones, infos


def _wrapper_chain(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, and then the vector env itself."""
    yield env
    if isinstance(env, vec_env.VecEnvWrapper):
        yield from _wrapper_chain(env.venv)


def _base_observations(observations: Any, wrappers: list[Any], base: vec_env.VecEnv) -> Any:
    """The current observations of ``base``, from those that the model holds; ``None`` if a wrapper hides them.

    SB3 resets the environment before any callback runs, so the hook misses the first observations.
    """
    if isinstance(base, vec_env.DummyVecEnv):
        return base._obs_from_buf()
    for wrapper in wrappers:
        if isinstance(wrapper, vec_env.VecNormalize):
            observations = wrapper.get_original_obs()
        elif not isinstance(wrapper, _TRANSPARENT):
            observations = None
    return observations
