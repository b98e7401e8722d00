"""Turns any form of environment that a user may give into the fastest ``Batch`` that may be equivalent to it."""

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
from safegym.rollouts.sources.description import EnvDescription, constructor_parameters, describe
from safegym.rollouts.sources.recipes import recipe_of
from safegym.rollouts.sources.setters import Setter
from safegym.rollouts.sources.time_limits import extend_time_limit, strip_outer_wrappers
from safegym.rollouts.sources.vectors import CartPoleBatch, NativeBatch, VecEnvBatch, VectorBatch

_SEEDED_MODULES = tuple(f"gymnasium.envs.{family}." for family in ("classic_control", "toy_text", "mujoco"))
"""Gymnasium's envs whose episodes a seed fixes. Box2D is left out: BipedalWalker keeps its world between episodes."""
_NOT_PARAMETERS = ("entry", "render_mode", "max_episode_steps")
_FORMS = "Give an id, a Gymnasium env or vector env, an SB3 VecEnv, or a function that makes one."


@dataclass
class Source:
    """An opened environment. Call ``close`` when done.

    Attributes:
        batch: The fastest way to step it.
        plain: The same as ``batch``, unless that is a native vector env. Then, the plain envs that it stands in for.
        recipe: JSON data: its ``name``, and where they are enough to make it again, ``id``, ``kwargs`` and
            ``wrappers``.
        env: One plain instance, where there is one.
        vetted: Whether it is known to follow its seed and to carry nothing between episodes.
        given: The keyword arguments of each wrapper that was applied here, by the id of the wrapper.
        vector_env: The user's vector env, if they gave one.
        make: Constructs another plain instance, where it came from an id or a function.
        keywords: The keywords that ``make`` takes.
    """

    batch: Batch
    plain: Batch
    recipe: dict[str, Any]
    env: Any = None
    vetted: bool = False
    given: dict[int, Mapping[str, Any]] = field(default_factory=dict)
    vector_env: Any = None
    make: Callable[..., Any] | None = None
    keywords: tuple[str, ...] = ()

    @property
    def system(self) -> System | None:
        """The ``System`` under any wrappers, or ``None`` if this is not one of safegym's environments."""
        base = self.env.unwrapped if self.env is not None else None
        return self.batch.system if isinstance(self.batch, SystemBatch) else getattr(base, "system", None)

    def close(self) -> None:
        """Close the environments that were made for it."""
        self.batch.close()
        self.plain.close()

    def use_plain_envs(self, *, constructed: bool = False) -> None:
        """Rule out every stand-in for the plain envs. With ``constructed``, further ones must come from ``make``."""
        if isinstance(self.plain, SystemBatch):
            copier = _copier(self.env)
            origin: Origin = "copied" if copier else "given"
            if constructed:
                copier = self.make
                origin = "constructed"
            self.plain = CopiesBatch([self.env], copier, origin, owned=False, names=state_names(self.env), setter=None)
        elif self.batch is not self.plain:
            self.batch.close()
        self.batch = self.plain

    def descriptions(self) -> list[EnvDescription]:
        """Describe the environment, or a vector env and then each of its sub-envs. Call it before any episode."""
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
        env: A Gymnasium id, ``EnvSpec``, env or vector env, an SB3 ``VecEnv``, or a function that makes one.
        env_kwargs: For an id, the keyword arguments of ``gymnasium.make``.
        wrappers: For an id, the wrappers to apply, innermost first. Each is a callable or its import path, alone or
            paired with a dict of keyword arguments.
        horizon: An id's time limit is extended to this many steps, unless ``env_kwargs`` sets ``max_episode_steps``.
        set_state: The user's function that puts the env in a chosen initial state.
        plain: Rules out a third party's native vector env.
        attributes: Rules out every stand-in for the plain envs, because a spec will read their attributes.

    Returns:
        The environment as a batch, with what is needed to describe it and make it again.

    Raises:
        ArgumentError: If an option does not apply to this form of environment.
        EnvError: If it cannot be made, or is not an environment.
    """
    source = _open_fastest(env, env_kwargs, wrappers, horizon, set_state, plain)
    if attributes and source.env is not None:
        source.use_plain_envs()
    return source


def _open_fastest(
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
    is_factory = callable(env) and not hasattr(env, "num_envs") and not isinstance(env, gymnasium.Env)
    make = env if is_factory else None
    instance = _call_or_explain(make, "The function that makes the environment") if make else env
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
        source = _from_plain([instance], make, "constructed", set_state, owned=False)
        return replace(source, make=make, keywords=_keywords_of(make))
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
    advice = _newer_version_advice(label)
    spec = name
    if not isinstance(spec, EnvSpec):
        spec = _call_or_explain(partial(gymnasium.envs.registration._find_spec, label), what, advice)
    # The class itself goes to workers: they have not imported the module that registered the id.
    creator = _call_or_explain(partial(_resolve, spec.entry_point), what, advice)
    lifted_to = 0 if "max_episode_steps" in kwargs else horizon or 0
    options = {**kwargs, "disable_env_checker": True}
    make = partial(_make, replace(spec, entry_point=creator), options, lifted_to, list(map(_wrapper, wrappers)))
    given: dict[int, Mapping[str, Any]] = {}
    first_env = _call_or_explain(partial(make, given), what, advice)
    source = _from_plain([first_env], make, "constructed", set_state, owned=True)
    source.recipe = {"name": label, **recipe_of(name, kwargs, wrappers)}
    source.given = given
    source.make = make
    named = _keywords_of(creator) if source.system is None else source.system.keywords
    source.keywords = tuple(key for key in dict.fromkeys([*named, *spec.kwargs, *kwargs]) if key not in _NOT_PARAMETERS)
    inner, limit = strip_outer_wrappers(source.env)
    has_no_wrappers = inner is source.env.unwrapped
    arguments = {**spec.kwargs, **kwargs}
    # FrozenLake with neither a map's name nor a map draws a random one in its constructor.
    random_lake = arguments.get("map_name", "") is None and arguments.get("desc") is None
    source.vetted |= has_no_wrappers and _is_stock(creator) and not random_lake
    is_cart_pole = source.vetted and creator.__name__ == "CartPoleEnv"
    # A vetted env runs with no checks, so only CartPole's known vector env may replace one. A third party's vector
    # env is compared with its plain env during the run.
    may_use_native = is_cart_pole or not (plain or source.vetted)
    if has_no_wrappers and spec.vector_entry_point and set_state is None and may_use_native:
        arguments.pop("render_mode", None)
        if limit < float("inf"):
            arguments["max_episode_steps"] = int(limit)
        source.batch = _native_batch(spec, creator, arguments, source.plain, is_cart_pole) or source.plain
    return source


def _keywords_of(creator: Any) -> tuple[str, ...]:
    """The keywords that an env's class, or a function that makes an env, names."""
    if isinstance(creator, type):
        return tuple(constructor_parameters(creator))
    try:
        parameters = inspect.signature(creator).parameters.values()
    except ValueError:  # some callables that are written in C have no signature
        return ()
    return tuple(each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))


def _is_stock(creator: Any) -> bool:
    """Whether it is one of Gymnasium's seeded envs, with none of its methods replaced."""
    if not isinstance(creator, type) or not creator.__module__.startswith(_SEEDED_MODULES):
        return False
    file = sys.modules[creator.__module__].__file__
    methods = (method for method in vars(creator).values() if callable(method))
    return all(getattr(getattr(method, "__code__", None), "co_filename", None) == file for method in methods)


def _native_batch(
    spec: EnvSpec, creator: Any, arguments: dict[str, Any], plain: Batch, is_cart_pole: bool
) -> Batch | None:
    """The registered vector env, if it comes with the plain one, names every argument and has the same spaces."""
    maker = _resolve(spec.vector_entry_point)
    if maker.__module__ != creator.__module__ or not arguments.keys() <= inspect.signature(maker).parameters.keys():
        return None
    if arguments.get("max_episode_steps", 0) in (-1, None) or (is_cart_pole and not _is_stock(maker)):
        return None
    batch = (CartPoleBatch if is_cart_pole else NativeBatch)(partial(maker, **arguments), plain.layout.names)
    same = batch.layout.space == plain.layout.space and batch.action_layout.space == plain.action_layout.space
    return batch if same else None


def _from_plain(
    envs: list[Any], make: Callable[[], Any] | None, origin: Origin, set_state: Setter | None, *, owned: bool
) -> Source:
    env = envs[0]
    inner, limit = strip_outer_wrappers(env)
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
    """A function that deep-copies the instance as it is now, or ``None`` if a copy could differ from it.

    ``EzPickle``, for example, loses every change made since ``__init__``.
    """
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
    /,
    **changes: Any,
) -> Any:
    """One instance of an id, with ``changes`` to its options. ``given`` gets each wrapper's keywords, by its id."""
    env = gymnasium.make(spec, **options | changes)
    extend_time_limit(env, lifted_to)
    for wrapper in wrappers:
        env = wrapper(env)
        if given is not None:
            given[id(env)] = {**given.get(id(env), {}), **wrapper.keywords}
    return env


def _wrapper(item: Any) -> partial[Any]:
    """A wrapper is a callable or its import path, alone or paired with its keywords."""
    target, keywords = item if isinstance(item, tuple | list) else (item, {})
    if isinstance(target, str):
        target = _call_or_explain(partial(pkgutil.resolve_name, target), f"The wrapper {target}")
    return partial(target, **keywords)


def _resolve(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _newer_version_advice(label: str) -> str:
    """A sentence that points to a newer version of the id, or ``""`` if there is none."""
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


def _call_or_explain(action: Callable[[], Any], what: str, advice: str = "") -> Any:
    """Return ``action()``, and turn its exception into an ``EnvError`` whose subject is ``what``.

    ``advice`` replaces the usual remedy where Gymnasium has retired the id.
    """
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
