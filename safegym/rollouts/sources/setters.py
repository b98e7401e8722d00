"""Puts a plain environment in a chosen initial state, and checks that it really is in that state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.envs.single import SystemEnv
from safegym.errors import EnvError, SafeGymError
from safegym.frames import Layout
from safegym.frames.layers import is_passive_wrapper, layers
from safegym.introspection.fingerprint import Fingerprint

Setter = Callable[[Any, np.ndarray], Any]
"""``set_state(env, state)`` puts the unwrapped, freshly reset env into ``state`` and returns its observation."""

_REMEDY = "Pass set_state=, a function (env, state) that sets the state and returns the observation."
_FLOAT32_TOLERANCE = 1e-6
"""An observation may be the start rounded to float32."""
_UNIT_CIRCLE_TOLERANCE = 1e-3
"""A cosine and a sine that a user types may be this far from those of one angle."""


def reset_to(env: Any, state: np.ndarray, seed: int | None, setter: Setter | None) -> tuple[Any, dict[str, Any]]:
    """Reset an environment to a chosen initial state.

    It uses the user's setter if there is one, or else the built-in setter for a known env, or else
    ``reset(options={"state": state})``.

    Args:
        env: A plain env, with its wrappers.
        state: ``(d,)`` the initial state.
        seed: The reset seed, or ``None`` to go on with the env's generator.
        setter: The user's ``set_state``, or ``None``.

    Returns:
        The observation and the info, as from ``env.reset``.

    Raises:
        EnvError: If the environment cannot be put in that state, or a wrapper moves it from there.
    """
    base = env.unwrapped
    known = _known_setter(base)
    if setter is None and known is None:
        return _reset_with_options(env, state, seed)
    reset = base.reset
    patched_reset = vars(base).get("reset")

    # A wrapper with its own reset may step the env afterwards, as a no-op reset does. To detect that, keep the
    # checksums of the attributes that the setter changed, and compare them once the whole reset has returned.
    wrapper_may_move = any(_has_custom_reset(layer) for layer in layers(env) if layer is not base)
    placed: dict[str, Any] = {}

    def reset_and_set(**kwargs: Any) -> tuple[Any, dict[str, Any]]:
        # The state is set inside the reset, so that wrappers see no other start: a frame stack fills with this one.
        observation, _ = reset(**kwargs)
        before = _state_checksums(base) if wrapper_may_move else {}
        if setter:
            observation = setter(base, state.copy())
        else:
            assert known is not None
            observation = known(base, state.copy(), observation)
        if observation is None:
            raise EnvError("set_state returned None. Return the observation of the state that it has set.")
        if wrapper_may_move:
            placed.update((key, value) for key, value in _state_checksums(base).items() if value != before.get(key))
        return observation, base.start_info() if isinstance(base, SystemEnv) else {}

    base.reset = reset_and_set
    try:
        result = env.reset(seed=seed)
    finally:
        del base.reset
        if patched_reset is not None:
            base.reset = patched_reset
    now = _state_checksums(base) if placed else {}
    if any(now.get(key) != value for key, value in placed.items()):
        raise EnvError(
            f"A wrapper's reset moved {type(base).__name__} from the start that it was put in. Leave that wrapper "
            "out, or leave out starts=."
        )
    return result


def _has_custom_reset(wrapper: Any) -> bool:
    return not type(wrapper).reset.__module__.startswith("gymnasium.") and not is_passive_wrapper(wrapper)


def _state_checksums(base: Any) -> dict[str, Any]:
    """Checksums of each numeric attribute of an unwrapped env, any of which may hold its state."""
    held = {**vars(base), **({"qpos and qvel": base.state_vector()} if hasattr(base, "state_vector") else {})}
    kinds = np.ndarray | np.generic | int | float | tuple | list
    return {key: Fingerprint.of(value).checksums for key, value in held.items() if isinstance(value, kinds)}


def confirm_starts(observed: np.ndarray, starts: np.ndarray) -> None:
    """Raise ``EnvError`` unless the ``(n, d)`` first observations equal the requested starts, up to rounding."""
    if observed.shape != starts.shape:
        raise EnvError(
            f"A start has {starts.shape[-1]} numbers and an observation has {observed.shape[-1]}, so the start "
            f"cannot be confirmed. Give starts of that size. Otherwise: {_REMEDY}"
        )
    wrong = ~np.isclose(observed, starts, rtol=_FLOAT32_TOLERANCE, atol=1e-12).all(axis=1)
    if wrong.any():
        raise EnvError(
            f"The environment was asked to start at {starts[wrong][0].tolist()!s:.200} and started at "
            f"{observed[wrong][0].tolist()!s:.200}. Give starts that it can take. If it ignores "
            f'reset(options={{"state": x}}): {_REMEDY}'
        )


def _reset_with_options(env: Any, state: np.ndarray, seed: int | None) -> tuple[Any, dict[str, Any]]:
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
    confirm_starts(layout.stack([observation]), state[None])
    return observation, info


def _known_setter(base: Any) -> Callable[[Any, np.ndarray, Any], Any] | None:
    """The function in ``_SETTERS`` for this env's class or a parent, which takes (env, state, reset observation)."""
    stock_classes = [
        cls.__name__ for cls in type(base).__mro__ if cls.__module__.startswith(("gymnasium.envs", "safegym."))
    ]
    return next((_SETTERS[name] for name in stock_classes if name in _SETTERS), None)


def _set_system(env: Any, state: np.ndarray, reset_observation: Any) -> Any:
    return type(env).reset(env, options={"state": state})[0]


def _set_vector(env: Any, state: np.ndarray, reset_observation: Any) -> Any:
    """The observation is ``env.state``."""
    _require_stock_observation(
        np.shape(reset_observation) == np.shape(env.state)
        and np.allclose(reset_observation, env.state, atol=_FLOAT32_TOLERANCE),
        env,
    )
    _require_size(state, len(reset_observation), env)
    env.state = state.astype(float)
    return state.astype(np.float32)


def _angles_setter(angles: int, observe: str) -> Callable[[Any, np.ndarray, Any], Any]:
    """For a state of angles and their speeds, observed as a cosine and a sine for each angle, then the speeds."""

    def set_angles(env: Any, state: np.ndarray, reset_observation: Any) -> Any:
        _require_stock_observation(np.array_equal(reset_observation, getattr(env, observe)()), env)
        if len(state) != 3 * angles:
            _require_size(state, 2 * angles, env)
            env.state = state.astype(float)
            return getattr(env, observe)()
        cosines = state[: 2 * angles : 2]
        sines = state[1 : 2 * angles : 2]
        env.state = np.append(np.arctan2(sines, cosines), state[2 * angles :])
        if not np.allclose(getattr(env, observe)(), state, atol=_UNIT_CIRCLE_TOLERANCE):
            raise EnvError(
                f"The start {state.tolist()} has a cosine and a sine of no one angle. "
                f"Give {2 * angles} numbers instead: the angles, then their speeds."
            )
        return getattr(env, observe)()

    return set_angles


def _set_cell(env: Any, state: np.ndarray, reset_observation: Any) -> Any:
    _require_stock_observation(isinstance(env.observation_space, spaces.Discrete) and reset_observation == env.s, env)
    _require_size(state, 1, env)
    if state[0] not in range(env.observation_space.n):
        raise EnvError(f"The start {state[0]} is not in {env.observation_space}. Give one that is.")
    env.s = int(state[0])
    return env.s


def _set_mujoco(env: Any, state: np.ndarray, reset_observation: Any) -> Any:
    """A start is qpos and then qvel. It may leave out the leading positions that the observation leaves out."""
    _require_stock_observation(hasattr(env, "_get_obs") and np.array_equal(reset_observation, env._get_obs()), env)
    full = env.state_vector()
    observed = len(state) == len(reset_observation) < len(full)
    if not observed:
        _require_size(state, len(full), env)
    full[-len(state) :] = state
    env.set_state(full[: env.model.nq], full[env.model.nq :])
    if observed:
        confirm_starts(env._get_obs()[None], state[None])
    return env._get_obs()


def _require_stock_observation(unchanged: Any, env: Any) -> None:
    """A built-in setter is valid only if a subclass has not changed how the state is observed."""
    if not unchanged:
        raise EnvError(f"{type(env).__name__} observes its state in a way of its own. {_REMEDY}")


def _require_size(state: np.ndarray, size: int, env: Any) -> None:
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
