"""From whatever the user calls an environment to the fastest ``Batch`` that may be the same environment."""

from __future__ import annotations

import copy
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, get_env_id, load_env_creator, parse_env_id
from gymnasium.vector import SyncVectorEnv, VectorEnv

from safegym.envs.single import SystemEnv
from safegym.envs.system import System
from safegym.envs.vector import SystemVectorEnv
from safegym.errors import ArgumentError, EnvError, SafeGymError
from safegym.frames import state_names
from safegym.frames.layers import is_patched, layers
from safegym.policies.sb3.wrappers import Wrappers
from safegym.rollouts.sources.batches import Batch, SystemBatch
from safegym.rollouts.sources.copies import CopiesBatch, Origin
from safegym.rollouts.sources.description import EnvDescription, describe
from safegym.rollouts.sources.recipes import recipe_of
from safegym.rollouts.sources.setters import Setter
from safegym.rollouts.sources.time_limits import lift, peel
from safegym.rollouts.sources.vectors import CartPoleBatch, NativeBatch, VecEnvBatch, VectorBatch

_SEEDED = tuple(f"gymnasium.envs.{family}." for family in ("classic_control", "toy_text", "mujoco"))
"""Box2D is not among them: BipedalWalker keeps its world from one episode to the next."""
_FORMS = "Give an id, a Gymnasium env or vector env, an SB3 VecEnv, or a function that makes one."


@dataclass
class Source:
    """An environment, opened.

    Attributes:
        batch: The fastest way to step it.
        plain: The same as ``batch``, unless that is a native vector env. Then, the plain envs that it stands in for.
        recipe: JSON data: ``name``, and where they can make it again, ``id``, ``kwargs`` and ``wrappers``.
        env: One plain instance, where there is one.
        vetted: Whether it is known to follow its seed and to carry nothing between episodes.
        given: The keywords of each wrapper that was applied here, by the id of the wrapper.
    """

    batch: Batch
    plain: Batch
    recipe: dict[str, Any]
    env: Any = None
    vetted: bool = False
    given: dict[int, Mapping[str, Any]] = field(default_factory=dict)
    vector_env: Any = None

    @property
    def system(self) -> System | None:
        """The ``System`` under any wrappers."""
        base = self.env.unwrapped if self.env is not None else None
        return self.batch.system if isinstance(self.batch, SystemBatch) else getattr(base, "system", None)

    def descriptions(self) -> list[EnvDescription]:
        """Of the environment; or of a vector env, and then of each of its sub-envs. Ask before it has played."""
        if self.vector_env is None:
            return [describe(self.env, self.given)]
        if self.env is None and not isinstance(self.batch, SystemBatch):
            return self.batch.for_each_env(describe)
        return [describe(env) for env in (self.vector_env, *getattr(self.vector_env, "envs", ()))]


def open_env(
    env: Any,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    horizon: int | None = None,
    set_state: Setter | None = None,
    plain: bool = False,
    attributes: bool = False,
) -> Source:
    """Open an environment, without resetting it.

    Args:
        env: An id, an instance, a vector env, or a function that makes one.
        env_kwargs: For an id: the constructor's keywords.
        wrappers: For an id: each a callable or its import path, alone or paired with keywords; innermost first.
        horizon: An id's time limit is lifted to this many steps.
        set_state: The user's function that puts the env in a start.
        plain: Rules out another party's native vector env.
        attributes: Rules out every stand-in for the plain envs, since their attributes will be read.

    Raises:
        EnvError: If it cannot be made.
    """
    source = _fastest(env, env_kwargs, wrappers, horizon, set_state, plain)
    if attributes and source.env is not None:
        if isinstance(source.plain, SystemBatch):
            copier = _copier(source.env)
            options: dict[str, Any] = {"owned": False, "names": state_names(source.env), "setter": None}
            source.plain = CopiesBatch([source.env], copier, "copied" if copier else "given", **options)
        elif source.batch is not source.plain:
            source.batch.close()
        source.batch = source.plain
    return source


def _fastest(
    env: Any,
    env_kwargs: Mapping[str, Any] | None,
    wrappers: Sequence[Any],
    horizon: int | None,
    set_state: Setter | None,
    plain: bool,
) -> Source:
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
        return replace(_from_vector(instance, set_state), vector_env=instance)
    if any(cls.__name__ == "VecEnv" for cls in type(instance).__mro__):
        return replace(_from_vec_env(instance, set_state), vector_env=instance.unwrapped)
    if not isinstance(instance, gymnasium.Env):
        raise EnvError(f"{instance!r:.80} is not an environment. {_FORMS}")
    if make:
        return _from_plain([instance], make, "constructed", set_state, owned=False)
    copier = _copier(instance)
    return _from_plain([instance], copier, "copied" if copier else "given", set_state, owned=False)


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
    advice = _advice_on_version(label)
    spec = name
    if not isinstance(spec, EnvSpec):
        spec = _attempt(partial(gymnasium.envs.registration._find_spec, label), what, advice)
    # The class itself goes to workers: they have not imported the module that registered the id.
    creator = _attempt(partial(_resolve, spec.entry_point), what, advice)
    lifted_to = 0 if "max_episode_steps" in kwargs else horizon or 0
    options = {**kwargs, "disable_env_checker": True}
    make = partial(_make, replace(spec, entry_point=creator), options, lifted_to, list(map(_wrapper, wrappers)))
    given: dict[int, Mapping[str, Any]] = {}
    source = _from_plain([_attempt(partial(make, given), what, advice)], make, "constructed", set_state, owned=True)
    source.recipe = {"name": label, **recipe_of(name, kwargs, wrappers)}
    source.given = given
    inner, limit = peel(source.env)
    bare = inner is source.env.unwrapped
    arguments = {**spec.kwargs, **kwargs}
    random_lake = arguments.get("map_name", "") is None and arguments.get("desc") is None  # its constructor draws
    source.vetted |= bare and _is_stock(creator) and not random_lake
    cart_pole = source.vetted and creator.__name__ == "CartPoleEnv"
    if bare and spec.vector_entry_point and set_state is None and (cart_pole or not (plain or source.vetted)):
        arguments.pop("render_mode", None)
        if limit < float("inf"):
            arguments["max_episode_steps"] = int(limit)
        source.batch = _native(spec, creator, arguments, source.plain, cart_pole) or source.plain
    return source


def _is_stock(creator: Any) -> bool:
    """Whether it is one of Gymnasium's seeded envs, with none of its methods replaced."""
    if not isinstance(creator, type) or not creator.__module__.startswith(_SEEDED):
        return False
    file = sys.modules[creator.__module__].__file__
    methods = (method for method in vars(creator).values() if callable(method))
    return all(getattr(getattr(method, "__code__", None), "co_filename", None) == file for method in methods)


def _native(spec: EnvSpec, creator: Any, arguments: dict[str, Any], plain: Batch, cart_pole: bool) -> Batch | None:
    """The registered vector env, if it comes with the plain one, names every argument and has the same spaces."""
    maker = _resolve(spec.vector_entry_point)
    if maker.__module__ != creator.__module__ or not arguments.keys() <= inspect.signature(maker).parameters.keys():
        return None
    if arguments.get("max_episode_steps", 0) in (-1, None) or (cart_pole and not _is_stock(maker)):
        return None
    batch = (CartPoleBatch if cart_pole else NativeBatch)(partial(maker, **arguments), plain.layout.names)
    same = batch.layout.space == plain.layout.space and batch.action_layout.space == plain.action_layout.space
    return batch if same else None


def _from_plain(
    envs: list[Any], make: Callable[[], Any] | None, origin: Origin, set_state: Setter | None, *, owned: bool
) -> Source:
    env = envs[0]
    inner, limit = peel(env)
    recipe = {"name": str(env), "id": None}
    batch: Batch
    if type(inner) is SystemEnv and set_state is None and len(envs) == 1 and not is_patched(inner):
        batch = SystemBatch(inner.system, limit)
        return Source(batch, batch, recipe, env, vetted=True)
    batch = CopiesBatch(envs, make, origin, owned=owned, names=state_names(env), setter=set_state)
    return Source(batch, batch, recipe, env)


def _from_vector(env: Any, set_state: Setter | None) -> Source:
    if type(env) is SyncVectorEnv:
        return _from_plain(env.envs, None, "given", set_state, owned=False)
    recipe = {"name": str(env), "id": None}
    _refuse_setter(set_state)
    batch: Batch
    if type(env) is SystemVectorEnv:
        batch = SystemBatch(env.system, max(env.max_episode_steps or 0, 0) or float("inf"))
        return Source(batch, batch, recipe, vetted=True)
    batch = VectorBatch(env, state_names(env))
    return Source(batch, batch, recipe)


def _from_vec_env(env: Any, set_state: Setter | None) -> Source:
    """Sets are checked on raw observations, so normalisation and frame stacks move from the env to the agent."""
    from stable_baselines3.common.vec_env import DummyVecEnv

    Wrappers.of(env)  # refuses a wrapper that would be lost
    env = env.unwrapped
    if type(env) is DummyVecEnv:
        return _from_plain(env.envs, None, "given", set_state, owned=False)
    _refuse_setter(set_state)
    batch = VecEnvBatch(env, ())
    return Source(batch, batch, {"name": type(env).__name__, "id": None})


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


def _make(
    spec: EnvSpec,
    options: dict[str, Any],
    lifted_to: int,
    wrappers: list[partial[Any]],
    given: dict[int, Mapping[str, Any]] | None = None,
) -> Any:
    """One instance of an id. ``given`` receives the keywords of each wrapper, by the wrapper's id."""
    env = gymnasium.make(spec, **options)
    lift(env, lifted_to)
    for wrapper in wrappers:
        env = wrapper(env)
        if given is not None:
            given[id(env)] = {**given.get(id(env), {}), **wrapper.keywords}
    return env


def _wrapper(item: Any) -> partial[Any]:
    """A wrapper is a callable or its import path, alone or paired with its keywords."""
    target, keywords = item if isinstance(item, tuple | list) else (item, {})
    if isinstance(target, str):
        target = _attempt(partial(pkgutil.resolve_name, target), f"The wrapper {target}")
    return partial(target, **keywords)


def _resolve(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _advice_on_version(label: str) -> str:
    """For an id that has a newer version."""
    try:
        namespace, name, version = parse_env_id(label.rpartition(":")[2])
    except gymnasium.error.Error:
        return ""
    latest = gymnasium.envs.registration.find_highest_version(namespace, name)
    if version is None or latest is None or latest <= version:
        return ""
    return (
        f"This Gymnasium has {get_env_id(namespace, name, latest)}: give that as env= (--env). Its dynamics or its "
        "default arguments may differ, and env_kwargs= sets the latter."
    )


def _attempt(action: Callable[[], Any], what: str, advice: str = "") -> Any:
    """``advice`` replaces the usual remedy where Gymnasium has retired the id."""
    try:
        return action()
    except SafeGymError:
        raise
    except (Exception, SystemExit) as error:
        if advice and isinstance(error, gymnasium.error.Error | ImportError):
            raise EnvError(f"{what} is retired, or cannot be imported: {str(error).rstrip('.')}. {advice}") from error
        if isinstance(error, gymnasium.error.UnregisteredEnv):
            raise EnvError(
                f"{what} is unknown: {error} `safegym envs` lists ours; for one of your own, write module:Id."
            ) from error
        raise EnvError(f"{what} failed with {type(error).__name__}: {error}. Check its name and arguments.") from error
