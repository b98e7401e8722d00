"""From whatever the user calls an environment to the fastest ``Batch`` that is the same environment."""

from __future__ import annotations

import copy
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import SyncVectorEnv, VectorEnv

from safegym.envs.single import SystemEnv
from safegym.envs.system import System
from safegym.envs.vector import SystemVectorEnv
from safegym.errors import ArgumentError, EnvError, SafeGymError
from safegym.frames import state_names
from safegym.frames.layers import is_patched, layers
from safegym.policies.sb3.wrappers import Wrappers
from safegym.rollouts.sources.batches import Batch, CopiesBatch, SystemBatch, peel
from safegym.rollouts.sources.recipes import recipe_of, settings_of
from safegym.rollouts.sources.setters import Setter
from safegym.rollouts.sources.vectors import CartPoleBatch, NativeBatch, VecEnvBatch, VectorBatch

_SEEDED = tuple(f"gymnasium.envs.{family}." for family in ("classic_control", "toy_text", "mujoco"))
"""Box2D is not among them: BipedalWalker keeps its world from one episode to the next."""
_FORMS = "Give an id, a Gymnasium env or vector env, an SB3 VecEnv, or a function that makes one."


@dataclass
class Source:
    batch: Batch
    description: dict[str, Any]
    """JSON data: ``name``, and where they can make it again, ``id``, ``kwargs`` and ``wrappers``."""
    env: Any = None
    """One plain instance, where there is one."""
    vetted: bool = False
    """Whether it is known to draw all its chance from its seed."""
    settings: str = ""
    """The numbers and words that the env and its wrappers held before any episode, as text."""

    @property
    def system(self) -> System | None:
        """The ``System`` under any wrappers."""
        base = self.env.unwrapped if self.env is not None else None
        return self.batch.system if isinstance(self.batch, SystemBatch) else getattr(base, "system", None)


def open_env(
    env: Any,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    horizon: int | None = None,
    set_state: Setter | None = None,
    plain: bool = False,
) -> Source:
    """An id's time limit is lifted to ``horizon``. ``plain`` rules out a third party's native vector env."""
    if isinstance(env, str | EnvSpec):
        return _from_id(env, dict(env_kwargs or {}), wrappers, horizon, set_state, plain)
    if env_kwargs or wrappers:
        raise ArgumentError("env_kwargs and wrappers go with an environment id. Apply them when you make the env.")
    make = env if callable(env) and not hasattr(env, "num_envs") and not isinstance(env, gymnasium.Env) else None
    instance = _attempt(make, "The function that makes the environment") if make else env
    if make and hasattr(instance, "venv"):
        raise ArgumentError(
            "The function makes a wrapped VecEnv, whose wrappers the agent needs. Pass the VecEnv itself."
        )
    if isinstance(instance, VectorEnv):
        return _from_vector(instance, set_state)
    if any(cls.__name__ == "VecEnv" for cls in type(instance).__mro__):
        return _from_vec_env(instance, set_state)
    if not isinstance(instance, gymnasium.Env):
        raise EnvError(f"{instance!r:.80} is not an environment. {_FORMS}")
    return _from_plain([instance], make or _copier(instance), set_state, owned=False)


def _from_id(
    name: str | EnvSpec,
    kwargs: dict[str, Any],
    wrappers: Sequence[Any],
    horizon: int | None,
    set_state: Setter | None,
    plain: bool,
) -> Source:
    label = name if isinstance(name, str) else name.id
    what = f"The environment {label}"
    spec = name if isinstance(name, EnvSpec) else _attempt(partial(gymnasium.envs.registration._find_spec, name), what)
    limit = kwargs.get("max_episode_steps", spec.max_episode_steps and max(spec.max_episode_steps, horizon or 0))
    # The class itself goes to workers: they have not imported the module that registered the id.
    creator = _attempt(partial(_resolve, spec.entry_point), what)
    options = {**kwargs, "max_episode_steps": limit, "disable_env_checker": True}
    make = partial(_make, replace(spec, entry_point=creator), options, [_wrapper(item) for item in wrappers])
    source = _from_plain([_attempt(make, what)], make, set_state, owned=True)
    source.description = {"name": label, **recipe_of(name, kwargs, wrappers)}
    bare = peel(source.env)[0] is source.env.unwrapped
    given = {**spec.kwargs, **kwargs}
    random_lake = given.get("map_name", "") is None and given.get("desc") is None  # its constructor draws the map
    source.vetted |= bare and creator.__module__.startswith(_SEEDED) and not random_lake
    cart_pole = source.vetted and creator.__name__ == "CartPoleEnv"
    if bare and spec.vector_entry_point and set_state is None and (cart_pole or not (plain or source.vetted)):
        arguments = {k: v for k, v in given.items() if k != "render_mode"}
        native = _native(spec, creator, {**arguments, "max_episode_steps": limit}, source.batch, cart_pole)
        source.batch = native or source.batch
    return source


def _native(spec: EnvSpec, creator: Any, arguments: dict[str, Any], plain: Batch, cart_pole: bool) -> Batch | None:
    """The registered vector env, if it comes with the plain one, names every argument and has the same spaces."""
    maker = _resolve(spec.vector_entry_point)
    if arguments["max_episode_steps"] is None:
        del arguments["max_episode_steps"]
    if maker.__module__ != creator.__module__ or not arguments.keys() <= inspect.signature(maker).parameters.keys():
        return None
    if arguments.get("max_episode_steps") == -1:
        return None
    batch = (CartPoleBatch if cart_pole else NativeBatch)(partial(maker, **arguments), plain.layout.names)
    same = batch.layout.space == plain.layout.space and batch.action_layout.space == plain.action_layout.space
    return batch if same else None


def _from_plain(envs: list[Any], make: Callable[[], Any] | None, set_state: Setter | None, owned: bool) -> Source:
    env = envs[0]
    inner, limit = peel(env)
    description, settings = {"name": str(env), "id": None}, settings_of(env)
    if type(inner) is SystemEnv and set_state is None and len(envs) == 1 and not is_patched(inner):
        return Source(SystemBatch(inner.system, limit), description, env, True, settings)
    names = state_names(env)
    return Source(
        CopiesBatch(envs, make, owned=owned, names=names, setter=set_state), description, env, False, settings
    )


def _from_vector(env: Any, set_state: Setter | None) -> Source:
    if type(env) is SyncVectorEnv:
        return _from_plain(env.envs, None, set_state, owned=False)
    description = {"name": str(env), "id": None}
    _refuse_setter(set_state)
    if type(env) is SystemVectorEnv:
        limit = max(env.max_episode_steps or 0, 0) or float("inf")
        return Source(SystemBatch(env.system, limit), description, vetted=True)
    return Source(VectorBatch(env, state_names(env)), description)


def _from_vec_env(env: Any, set_state: Setter | None) -> Source:
    """Sets are checked on raw observations, so normalisation and frame stacks move from the env to the agent."""
    from stable_baselines3.common.vec_env import DummyVecEnv

    Wrappers.of(env)  # refuses a wrapper that would be lost
    env = env.unwrapped
    if type(env) is DummyVecEnv:
        return _from_plain(env.envs, None, set_state, owned=False)
    _refuse_setter(set_state)
    return Source(VecEnvBatch(env, ()), {"name": type(env).__name__, "id": None})


def _refuse_setter(set_state: Setter | None) -> None:
    if set_state is not None:
        raise ArgumentError("set_state cannot reach inside this vector env. Give a function that makes one plain env.")


def _copier(env: Any) -> Callable[[], Any] | None:
    """What copies an instance, unless a copy could differ: EzPickle, for one, forgets changes made since __init__."""
    if any(hasattr(part, "__setstate__") or hasattr(part, "__deepcopy__") or is_patched(part) for part in layers(env)):
        return None
    try:
        return partial(copy.deepcopy, copy.deepcopy(env))
    except Exception:  # it holds a file, a lock or a simulator's handle
        return None


def _make(spec: EnvSpec, options: dict[str, Any], wrappers: list[Callable[[Any], Any]]) -> Any:
    env = gymnasium.make(spec, **options)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def _wrapper(item: Any) -> Callable[[Any], Any]:
    """A wrapper is a callable or its import path, alone or paired with its keywords."""
    target, keywords = item if isinstance(item, tuple | list) else (item, {})
    found = (
        _attempt(partial(pkgutil.resolve_name, target), f"The wrapper {target}") if isinstance(target, str) else target
    )
    return partial(found, **keywords)


def _resolve(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _attempt(action: Callable[[], Any], what: str) -> Any:
    try:
        return action()
    except SafeGymError:
        raise
    except gymnasium.error.UnregisteredEnv as error:
        raise EnvError(
            f"{what} is unknown: {error} `safegym envs` lists ours; for one of your own, write module:Id."
        ) from error
    except Exception as error:
        raise EnvError(f"{what} failed with {type(error).__name__}: {error}. Check its name and arguments.") from error
