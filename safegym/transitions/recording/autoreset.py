"""Copies of an episode's last observation and ``info``, taken before an SB3 vector env resets the environment.

SB3 keeps only references to them until after the reset. An environment that reuses its array or its dict has by then
overwritten the final state with the next start. Importing this module imports SB3.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from stable_baselines3.common import vec_env


@contextmanager
def copying_final_steps(venv: vec_env.VecEnv) -> Iterator[None]:
    """Within this context, ``step_async`` and ``step_wait`` of SB3's two vector envs return true final steps.

    The proxies are removed on leaving it, so that no other code sees them.
    """
    proxies: dict[str, list[Any]] = {}
    if isinstance(venv, vec_env.DummyVecEnv):
        proxies["envs"] = [_LocalEnv(env) for env in venv.envs]
    elif type(venv).__init__ is vec_env.SubprocVecEnv.__init__:  # a subclass may start workers of its own kind
        proxies["remotes"] = list(map(_RemoteEnv, vars(venv)["remotes"], venv.reset_infos))
    originals = {name: vars(venv)[name] for name in proxies}
    vars(venv).update(proxies)
    try:
        yield
    finally:
        vars(venv).update(originals)


class _LocalEnv:
    """A proxy for an environment of a ``DummyVecEnv``, which copies the results of an episode's last step."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: Any) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self._env.step(action)
        if terminated or truncated:
            return deepcopy(observation), deepcopy(reward), terminated, truncated, deepcopy(info)
        return observation, reward, terminated, truncated, info


class _RemoteEnv:
    """A proxy for the pipe to a worker of a ``SubprocVecEnv``.

    The worker's own "step" resets before it replies. This asks for the step and the reset apart, so the pipe copies
    the step's results in between.
    """

    def __init__(self, remote: Any, reset_info: Any) -> None:
        self._remote = remote
        self._reset_info = reset_info

    def send(self, message: tuple[str, Any]) -> None:
        command, action = message
        self._remote.send(("env_method", ("step", (action,), {})) if command == "step" else message)

    def recv(self) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self._remote.recv()
        done = terminated or truncated
        info["TimeLimit.truncated"] = truncated and not terminated
        if not done:
            return observation, reward, done, info, self._reset_info
        info["terminal_observation"] = observation
        self._remote.send(("env_method", ("reset", (), {})))
        start, reset_info = self._remote.recv()
        return start, reward, done, info, reset_info
