"""Putting a plain environment into a chosen start, and confirming that it took."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.envs.single import SystemEnv
from safegym.errors import EnvError, SafeGymError
from safegym.frames import Layout
from safegym.frames.layers import is_onlooker, layers
from safegym.introspection.fingerprint import Fingerprint

Setter = Callable[[Any, np.ndarray], Any]
"""``set_state(env, state)`` puts the unwrapped, freshly reset env into ``state`` and returns its observation."""

_REMEDY = "Pass set_state=, a function (env, state) that sets the state and returns the observation."


def reset_to(env: Any, state: np.ndarray, seed: int, setter: Setter | None) -> tuple[Any, dict[str, Any]]:
    base = env.unwrapped
    known = _known_setter(base)
    if setter is None and known is None:
        return _reset_with_options(env, state, seed)
    reset, own = base.reset, vars(base).get("reset")

    watched = any(_resets_on_its_own(layer) for layer in layers(env) if layer is not base)
    placed: dict[str, Any] = {}

    def reset_and_set(**kwargs: Any) -> tuple[Any, dict[str, Any]]:
        # Inside the reset, so that wrappers see this start and no other: a frame stack fills with it.
        observation, _ = reset(**kwargs)
        fresh = _numbers(base) if watched else {}
        observation = setter(base, state.copy()) if setter else known and known(base, state.copy(), observation)
        if observation is None:
            raise EnvError("set_state returned None. Return the observation of the state that it has set.")
        if watched:
            placed.update((key, value) for key, value in _numbers(base).items() if value != fresh.get(key))
        return observation, base.start_info() if isinstance(base, SystemEnv) else {}

    base.reset = reset_and_set
    try:
        result = env.reset(seed=seed)
    finally:
        del base.reset
        if own is not None:
            base.reset = own
    now = _numbers(base) if placed else {}
    if any(now.get(key) != value for key, value in placed.items()):
        raise EnvError(
            f"A wrapper's reset moved {type(base).__name__} from the start that it was put in. Leave that wrapper "
            "out, or leave out starts=."
        )
    return result


def _resets_on_its_own(wrapper: Any) -> bool:
    return not type(wrapper).reset.__module__.startswith("gymnasium.") and not is_onlooker(wrapper)


def _numbers(base: Any) -> dict[str, Any]:
    """The attributes that may hold its state."""
    held = {**vars(base), **({"qpos and qvel": base.state_vector()} if hasattr(base, "state_vector") else {})}
    kinds = np.ndarray | np.generic | int | float | tuple | list
    return {key: Fingerprint.of(value).checksums for key, value in held.items() if isinstance(value, kinds)}


def confirm(observed: np.ndarray, starts: np.ndarray) -> None:
    """Raise unless the observations, as rows, are the starts."""
    if observed.shape != starts.shape:
        raise EnvError(
            f"A start has {starts.shape[-1]} numbers and an observation has {observed.shape[-1]}, so the start "
            f"cannot be confirmed. Give starts of that size. Otherwise: {_REMEDY}"
        )
    wrong = ~np.isclose(observed, starts, rtol=1e-6, atol=1e-12).all(axis=1)
    if wrong.any():
        raise EnvError(
            f"The environment was asked to start at {starts[wrong][0].tolist()!s:.200} and started at "
            f"{observed[wrong][0].tolist()!s:.200}. Give starts that it can take. If it ignores "
            f'reset(options={{"state": x}}): {_REMEDY}'
        )


def _reset_with_options(env: Any, state: np.ndarray, seed: int) -> tuple[Any, dict[str, Any]]:
    layout = Layout.of(env.observation_space)
    value: Any = state.copy()
    if len(state) == layout.size:
        value = layout.unstack(value[None].astype(layout.dtype if layout.whole.all() else float))[0]
    try:
        observation, info = env.reset(seed=seed, options={"state": value})
    except SafeGymError:
        raise
    except Exception as error:
        raise EnvError(f'reset(options={{"state": x}}) raised {error!r}. {_REMEDY}') from error
    confirm(layout.stack([observation]), state[None])
    return observation, info


def _known_setter(base: Any) -> Callable[[Any, np.ndarray, Any], Any] | None:
    ours = [cls.__name__ for cls in type(base).__mro__ if cls.__module__.startswith(("gymnasium.envs", "safegym."))]
    return next((_SETTERS[name] for name in ours if name in _SETTERS), None)


def _set_system(env: Any, state: np.ndarray, fresh: Any) -> Any:
    return type(env).reset(env, options={"state": state})[0]


def _set_vector(env: Any, state: np.ndarray, fresh: Any) -> Any:
    """The observation is ``env.state``."""
    _expect(np.shape(fresh) == np.shape(env.state) and np.allclose(fresh, env.state, atol=1e-6), env)
    _expect_size(state, len(fresh), env)
    env.state = state.astype(float)
    return state.astype(np.float32)


def _angles_setter(angles: int, observe: str) -> Callable[[Any, np.ndarray, Any], Any]:
    """For a state of angles and their speeds, observed as a cosine and a sine for each angle, then the speeds."""

    def set_angles(env: Any, state: np.ndarray, fresh: Any) -> Any:
        _expect(np.array_equal(fresh, getattr(env, observe)()), env)
        if len(state) != 3 * angles:
            _expect_size(state, 2 * angles, env)
            env.state = state.astype(float)
            return getattr(env, observe)()
        env.state = np.append(np.arctan2(state[1 : 2 * angles : 2], state[: 2 * angles : 2]), state[2 * angles :])
        if not np.allclose(getattr(env, observe)(), state, atol=1e-3):
            raise EnvError(
                f"The start {state.tolist()} has a cosine and a sine of no one angle. "
                f"Give {2 * angles} numbers instead: the angles, then their speeds."
            )
        return getattr(env, observe)()

    return set_angles


def _set_cell(env: Any, state: np.ndarray, fresh: Any) -> Any:
    _expect(isinstance(env.observation_space, spaces.Discrete) and fresh == env.s, env)
    _expect_size(state, 1, env)
    if state[0] not in range(env.observation_space.n):
        raise EnvError(f"The start {state[0]} is not in {env.observation_space}. Give one that is.")
    env.s = int(state[0])
    return env.s


def _set_mujoco(env: Any, state: np.ndarray, fresh: Any) -> Any:
    """A start is qpos and then qvel. It may leave out the leading positions that the observation leaves out."""
    _expect(hasattr(env, "_get_obs") and np.array_equal(fresh, env._get_obs()), env)
    full = env.state_vector()
    observed = len(state) == len(fresh) < len(full)
    if not observed:
        _expect_size(state, len(full), env)
    full[-len(state) :] = state
    env.set_state(full[: env.model.nq], full[env.model.nq :])
    if observed:
        confirm(env._get_obs()[None], state[None])
    return env._get_obs()


def _expect(unchanged: Any, env: Any) -> None:
    if not unchanged:
        raise EnvError(f"{type(env).__name__} observes its state in a way of its own. {_REMEDY}")


def _expect_size(state: np.ndarray, size: int, env: Any) -> None:
    if len(state) != size:
        raise EnvError(f"A start has {len(state)} numbers, and the state of {type(env).__name__} has {size}.")


_SETTERS = {
    "SystemEnv": _set_system,
    "CartPoleEnv": _set_vector,
    "MountainCarEnv": _set_vector,
    "Continuous_MountainCarEnv": _set_vector,
    "PendulumEnv": _angles_setter(1, "_get_obs"),
    "AcrobotEnv": _angles_setter(2, "_get_ob"),
    "FrozenLakeEnv": _set_cell,
    "CliffWalkingEnv": _set_cell,
    "TaxiEnv": _set_cell,
    "MujocoEnv": _set_mujoco,
}
