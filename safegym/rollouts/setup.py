"""From the user's arguments to a checked ``Job``, before any long work."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from numpy.typing import ArrayLike

from safegym.arguments import checks_option_names
from safegym.envs.equations import Equations
from safegym.envs.starts import Starts
from safegym.errors import ArgumentError, EnvError, PolicyError
from safegym.policies import Policy, as_policy
from safegym.rollouts.checks.supervisor import Supervisor
from safegym.rollouts.exploration import Exploring
from safegym.rollouts.job import Job
from safegym.rollouts.operating.conditions import DISTURBANCES, OperatingConditions
from safegym.rollouts.parameter_effects import require_effects
from safegym.rollouts.preflight import preflight
from safegym.rollouts.schedule import Schedule
from safegym.rollouts.seeds import resolve_seed, seeded_globals, stream
from safegym.rollouts.sources.batches import SystemBatch
from safegym.rollouts.sources.copies import CopiesBatch
from safegym.rollouts.sources.description import EnvDescription, float_attributes, summarize
from safegym.rollouts.sources.env_parameters import EnvParameters, resolve
from safegym.rollouts.sources.normalizers import observation_normalizers, set_learning, unfreeze
from safegym.rollouts.sources.opening import Source, open_env
from safegym.rollouts.sources.setters import Setter
from safegym.rollouts.sources.vectors import CartPoleBatch
from safegym.rollouts.views import View
from safegym.specs import Specification

_NEW_INSTANCES = (
    "A keyword of the constructor was varied, so each episode ran in a new instance, which kept nothing from the last. "
    "To keep one instance, vary its attribute, as env.NAME."
)


@dataclass
class Setup:
    """A job, with what a certificate records about its environment. Call ``job.close()`` when done.

    Attributes:
        job: Plays the episodes.
        source: The opened environment.
        descriptions: ``source.descriptions()`` from before any episode was played.
        constants: For an environment that was not given by id, its float attributes that a step leaves unchanged.
    """

    job: Job
    source: Source
    descriptions: list[EnvDescription]
    constants: dict[str, float]

    @property
    def policy(self) -> Policy:
        return self.job.policy

    @property
    def notes(self) -> list[str]:
        """Messages for the user that say why an optimisation was turned off."""
        return self.job.supervisor.notes

    def env_record(self) -> dict[str, Any]:
        """The JSON data of a certificate's ``env``."""
        batch = self.job.batch
        record = {**self.source.recipe, **summarize(self.descriptions, batch.layout, batch.action_layout)}
        if self.constants and not self.job.schedule.in_sequence:  # what an env carries is no constant
            record["constants"] = self.constants
        return record


@checks_option_names()
def prepare(
    agent: Any,
    env: Any,
    spec: Specification | None,
    *,
    seed: int | None,
    purpose: str,
    limit: int = 0,
    explore: float = 0.0,
    starts: Any = None,
    set_state: Setter | None = None,
    state: Callable[..., Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    vary: Mapping[str, Any] | None = None,
    sensor_noise: ArrayLike = 0.0,
    action_noise: ArrayLike = 0.0,
    action_delay: int = 0,
    episode_timeout: float | None = None,
    schedule: Schedule | None = None,
    checks: bool = True,
    deterministic: bool = True,
    vecnormalize: Any = None,
    trust: bool = False,
    frame_stack: int | None = None,
    venv: Any = None,
) -> Setup:
    """Load the agent, open the environment, and check that they fit each other and the spec.

    Args:
        agent: Anything that ``as_policy`` takes. With a ``limit``, ``None`` acts at random.
        env: Anything that ``open_env`` takes, or ``None`` for the one that the agent's run folder names.
        spec: Ends each episode once it is decided. With neither this nor a ``limit``, the environment's default spec is
            used.
        seed: Fixes the run. ``None`` draws a new seed.
        purpose: A label such as ``"certify"``, which selects the random streams.
        limit: Without a spec, episodes run to their end or for this many steps.
        explore: The probability that an action is replaced by a random one.
        starts: Replaces the initial state distribution, in any form that ``Starts.of`` takes.
        set_state: A function ``(env, state) -> observation`` that puts the unwrapped env in one of ``starts``.
        state: The user's function from observations to the states that are logged in their place.
        env_kwargs: For an id, the keyword arguments of ``gymnasium.make``.
        wrappers: For an id, the wrappers to apply, as for ``open_env``. A single wrapper needs no list.
        vary: Parameters that are drawn anew for each episode, by name: a keyword of the env's constructor, an
            attribute of the env, or one of the next three. Each is ``(low, high)``, a list, or a SciPy distribution.
        sensor_noise: The standard deviation of Gaussian noise on what the agent sees, for all columns or for each.
        action_noise: The same for its actions. On discrete actions, the probability of a random one.
        action_delay: The steps by which each action is applied late.
        episode_timeout: The seconds after which an episode counts as undecided. A given ``schedule`` has its own.
        schedule: The schedule of an earlier run, to repeat that run.
        checks: ``False`` skips the checks of independence, and only checks the spaces.
        deterministic: Whether an SB3 agent takes its most likely action, instead of sampling one.
        vecnormalize: An SB3 agent's observation statistics, as for ``load_policy``.
        trust: Whether code from the agent's files may run.
        frame_stack: The ``n_stack`` of the ``VecFrameStack`` that the agent was trained with.
        venv: An SB3 ``VecEnv`` whose normalisation and frame stack the agent needs, if that is not ``env``.

    Returns:
        The job, ready to play, with a description of its environment.

    Raises:
        ArgumentError: If an option is unknown or out of range.
        EnvError: If the environment cannot be made, or raises.
        PolicyError: If the agent cannot be loaded, does not fit the environment, or raises.
        SpecError: If the spec does not fit the environment.
    """
    seed = resolve_seed(seed)
    _check_arguments(agent, spec, limit, starts, set_state, episode_timeout)
    conditions = OperatingConditions.of(vary, sensor_noise, action_noise, action_delay)
    load_agent = partial(
        as_policy, agent, deterministic=deterministic, vecnormalize=vecnormalize, trust=trust, frame_stack=frame_stack
    )
    # The agent is loaded first, since its run folder may describe the env. The exception is a wrapped SB3 VecEnv,
    # which is validated first and then hands its wrappers to the agent.
    is_wrapped_vec_env = hasattr(env, "venv")
    if is_wrapped_vec_env and venv is not None:
        raise ArgumentError("The environment is a wrapped VecEnv, whose wrappers the agent uses. Leave out venv=.")
    policy = None if agent is None or is_wrapped_vec_env else load_agent(venv=venv)
    with seeded_globals(stream(seed, f"setup {purpose}")):  # a constructor may reseed the caller's generators
        source = _open(policy, env, env_kwargs, _wrapper_list(wrappers), spec, set_state, starts)
    with ExitStack() as on_error:
        on_error.callback(source.close)
        env_parameters = _env_parameters(conditions, source)
        constructs = bool(env_parameters.keywords) and isinstance(source.batch, CopiesBatch)
        fastest = Schedule(episode_timeout=episode_timeout, new_instances=constructs)
        supervisor = Supervisor(source.batch, source.plain, schedule or fastest)
        on_error.pop_all()
        on_error.callback(supervisor.close)
        if spec is not None and spec.env_attributes:
            source.batch.read_attributes(spec.env_attributes)
        if agent is not None and policy is None:
            policy = load_agent(venv=env)
        policy = _freeze_normalizers(policy, source, supervisor)
        if spec is None and not limit:
            spec = _default_spec(source)
        descriptions = source.descriptions()
        floats_before = {} if isinstance(env, str) else float_attributes(source.env)
        job = Job(
            supervisor,
            policy or Exploring(None, 1.0, source.batch.action_layout),
            spec,
            starts=None if starts is None else Starts.of(starts, source.batch.layout),
            seed=seed,
            purpose=purpose,
            limit=limit,
            explore=explore if policy is not None else 0.0,
            view=None if state is None or spec is None else View(state, spec),
            conditions=conditions,
            env_parameters=env_parameters,
        )
        if checks:
            preflight(job, source.plain, vetted=source.vetted)
            # An earlier run has passed this check. It is repeated only where its episodes change the env's state.
            if schedule is None or job.schedule.in_sequence:
                require_effects(job)
        else:
            job.check_spaces()
        if constructs and job.schedule.in_sequence:
            supervisor.notes.append(_NEW_INSTANCES)
        floats_after = float_attributes(source.env)
        constants = {name: value for name, value in floats_before.items() if floats_after.get(name) == value}
        on_error.pop_all()
    return Setup(job, source, descriptions, constants)


def _check_arguments(agent: Any, spec: Any, limit: int, starts: Any, set_state: Any, timeout: Any) -> None:
    if agent is None and not limit:
        raise ArgumentError("The agent is None. Give an SB3 model, the path of its zip, or a function.")
    if spec is not None and not isinstance(spec, Specification):
        raise ArgumentError(
            f"The spec is {spec!r:.80}. Give safegym.ReachAvoid(safe=..., horizon=...) or safegym.Spec(...)."
        )
    if set_state is not None and starts is None:
        raise ArgumentError("set_state has no starts to set. Pass starts= too.")
    if timeout is not None and (not isinstance(timeout, Real) or not 0 < float(timeout) < math.inf):
        raise ArgumentError(f"episode_timeout is {timeout!r}. Give a number of seconds above 0.")


def _wrapper_list(wrappers: Any) -> list[Any]:
    """One wrapper may be given alone, or with its keywords."""
    paired = isinstance(wrappers, tuple | list) and len(wrappers) == 2 and isinstance(wrappers[1], Mapping)
    if paired or isinstance(wrappers, str) or callable(wrappers):
        return [wrappers]
    return list(wrappers or ())


def _open(
    policy: Policy | None,
    env: Any,
    env_kwargs: Mapping[str, Any] | None,
    wrappers: list[Any],
    spec: Specification | None,
    set_state: Setter | None,
    starts: Any,
) -> Source:
    """The user's environment, completed by what the agent's run folder says of it."""
    if isinstance(env, Equations):
        env = env.env(starts)
    run_folder = None if policy is None else policy.env_setup
    named_by_folder = env is None
    if run_folder is not None and (env is None or isinstance(env, str)):
        env = env or run_folder.env_id
        env_kwargs = {**run_folder.env_kwargs, **(env_kwargs or {})}
        # A certificate lists the run folder's wrappers among its others, and they must not be applied twice.
        named = [item[0] if isinstance(item, tuple | list) else item for item in wrappers]
        if named[: len(run_folder.wrappers)] != [name for name, _ in run_folder.wrappers]:
            wrappers = [*run_folder.wrappers, *wrappers]
    if env is None:
        raise ArgumentError("The agent's files do not name its environment. Give one, such as CartPole-v1.")
    try:
        return open_env(
            env,
            env_kwargs=env_kwargs,
            wrappers=wrappers,
            horizon=spec.horizon if spec else None,
            set_state=set_state,
            plain=starts is not None or (policy is not None and policy.needs_masks),
            attributes=spec is not None and bool(spec.env_attributes),
        )
    except EnvError as error:
        if not named_by_folder:
            raise
        raise EnvError(f"The agent's run folder names {env}, and env= (--env) replaces it. {error}") from error


def _env_parameters(conditions: OperatingConditions, source: Source) -> EnvParameters:
    """Find the varied parameters in the environment, and give up a stand-in for it that cannot apply them."""
    if not conditions.env_keys:
        return EnvParameters()
    examples = {key: conditions.vary[key].contrasts()[0] for key in conditions.env_keys}
    if isinstance(source.batch, SystemBatch):
        constants = source.batch.system.keywords
        function_keywords = source.keywords if "kwargs" not in source.recipe else ()  # which come before the system's
        if examples.keys() <= set(constants) - set(function_keywords):
            return EnvParameters(keywords=tuple(examples))
    if source.env is None:
        raise ArgumentError(
            f"vary= cannot reach {conditions.env_keys[0]} inside this vector env. Give an id, or a function that makes "
            "one plain env."
        )
    others = (*DISTURBANCES, *(source.system.keywords if source.system else ()))
    found = resolve(examples, source.env.unwrapped, source.keywords, others)
    if not (isinstance(source.batch, CartPoleBatch) and examples.keys() <= CartPoleBatch.CONSTANTS):
        source.use_plain_envs(constructed=bool(found.keywords))
    return found


def _freeze_normalizers(policy: Policy | None, source: Source, supervisor: Supervisor) -> Policy | None:
    """Freezes the environment's normalisers until the job is closed, and tells the policy of them."""
    batch = source.plain
    has_statistics = [found for each in batch.for_each_env(observation_normalizers) for found in each]
    if policy is None and not all(has_statistics):
        return None  # random actions need no statistics, so the wrapper may learn them
    if frozen := frozenset().union(*batch.for_each_env(partial(set_learning, False))):
        supervisor.on_close(partial(batch.for_each_env, partial(unfreeze, frozen)))
    if isinstance(batch, CopiesBatch):
        batch.freeze_new_normalizers()
    if policy is None:
        return None
    if not all(has_statistics) and not policy.describe().get("normalized"):
        raise PolicyError(
            "The environment's NormalizeObservation has no statistics, so the agent would see other observations than "
            "in training. Give the env that it was trained on, set the wrapper's obs_rms, or leave the wrapper out and "
            "pass the saved statistics as vecnormalize=."
        )
    return policy.for_env(source.env, normalizes=any(has_statistics))


def _default_spec(source: Source) -> Specification:
    if source.system is None:
        raise ArgumentError(
            f"{source.recipe['name']} has no spec of its own. Say what is safe and for how long: "
            'ReachAvoid(safe="not terminated", horizon=200), or --safe and --horizon.'
        )
    return source.system.default_spec()
