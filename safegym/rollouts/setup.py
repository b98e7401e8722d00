"""From the user's arguments to a checked ``Job``, before any long work."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from safegym.errors import ArgumentError, EnvError, PolicyError
from safegym.policies import Policy, as_policy
from safegym.rollouts.checks.preflight import preflight
from safegym.rollouts.checks.supervisor import Supervisor
from safegym.rollouts.exploration import Exploring
from safegym.rollouts.job import Job
from safegym.rollouts.schedule import Schedule
from safegym.rollouts.seeds import resolve_seed, seeded_globals, stream
from safegym.rollouts.sources.copies import CopiesBatch
from safegym.rollouts.sources.description import EnvDescription, float_attributes, summarize
from safegym.rollouts.sources.normalizers import observation_normalizers, set_learning, thaw
from safegym.rollouts.sources.opening import Source, open_env
from safegym.rollouts.sources.setters import Setter
from safegym.rollouts.starts import Starts
from safegym.specs import Specification


@dataclass
class Setup:
    """A job, with what a certificate says of its environment. ``job.close()`` gives the environment back.

    Attributes:
        descriptions: As ``Source.descriptions`` gave them before any episode.
        constants: For an environment that is no id, the numbers among its attributes that a step leaves alone.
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
        return self.job.supervisor.notes

    def env_record(self) -> dict[str, Any]:
        """The JSON data of a certificate's ``env``."""
        batch = self.job.batch
        record = {**self.source.recipe, **summarize(self.descriptions, batch.layout, batch.action_layout)}
        if self.constants and not self.job.schedule.in_sequence:  # what an env carries is no constant
            record["constants"] = self.constants
        return record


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
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    episode_timeout: float | None = None,
    schedule: Schedule | None = None,
    checks: bool = True,
    **agent_options: Any,
) -> Setup:
    """Load the agent, open the environment, and check that they fit each other and the spec.

    Args:
        agent: As for ``certify``. With a ``limit``, ``None`` acts at random.
        env: As for ``certify``, and so are ``starts``, ``set_state``, ``env_kwargs``, ``wrappers`` and
            ``episode_timeout``.
        spec: Ends each episode once it is decided. With no ``limit`` either, the environment's own.
        seed: Fixes the run.
        purpose: Names its random streams.
        limit: Without a spec, episodes run to their end or this many steps.
        explore: The share of actions that are random.
        schedule: That of an earlier run, to repeat it.
        checks: ``False`` calls the agent and steps the copies as they are, with no look at how they behave.
        **agent_options: Those of ``as_policy``.

    Raises:
        SafeGymError: If an argument is wrong, or the parts do not fit.
    """
    seed = resolve_seed(seed)
    _check_arguments(agent, spec, limit, starts, set_state, episode_timeout, agent_options)
    policy = None if agent is None or hasattr(env, "venv") else as_policy(agent, **agent_options)
    with seeded_globals(stream(seed, f"setup {purpose}")):  # a constructor may reseed the caller's generators
        source = _open(policy, env, env_kwargs, _as_list(wrappers), spec, set_state, starts)
    supervisor = Supervisor(source.batch, source.plain, schedule or Schedule(episode_timeout=episode_timeout))
    with ExitStack() as on_error:
        on_error.callback(supervisor.close)
        if spec is not None and spec.env_attributes:
            source.batch.read_attributes(spec.env_attributes)
        if agent is not None and policy is None:
            policy = as_policy(agent, venv=env, **agent_options)
        policy = _fit_normalizers(policy, source, supervisor)
        if spec is None and not limit:
            spec = _own_spec(source)
        setup = Setup(
            Job(
                supervisor, policy or Exploring(None, 1.0, source.batch.action_layout), spec, None, seed, purpose, limit
            ),
            source,
            source.descriptions(),
            {} if isinstance(env, str) else float_attributes(source.env),
        )
        setup.job.starts = None if starts is None else Starts.of(starts, source.batch.layout)
        setup.job.explore = explore if policy is not None else 0.0
        if checks:
            preflight(setup.job, source.plain, vetted=source.vetted)
        else:
            setup.job.check_spaces()
        now = float_attributes(source.env)
        setup.constants = {name: value for name, value in setup.constants.items() if now.get(name) == value}
        on_error.pop_all()
    return setup


def _check_arguments(
    agent: Any, spec: Any, limit: int, starts: Any, set_state: Any, timeout: Any, agent_options: Mapping[str, Any]
) -> None:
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
    if unknown := agent_options.keys() - inspect.signature(as_policy).parameters.keys():
        raise ArgumentError(f"There is no option {min(unknown)}=. Check its spelling.")


def _as_list(wrappers: Any) -> list[Any]:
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
    own = None if policy is None else policy.env_setup
    named_by_folder = env is None
    if own is not None and (env is None or isinstance(env, str)):
        env = env or own.env_id
        env_kwargs = {**own.env_kwargs, **(env_kwargs or {})}
        # A certificate lists the run's own wrappers among its others, and they must not be applied twice.
        named = [item[0] if isinstance(item, tuple | list) else item for item in wrappers]
        if named[: len(own.wrappers)] != [name for name, _ in own.wrappers]:
            wrappers = [*own.wrappers, *wrappers]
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


def _fit_normalizers(policy: Policy | None, source: Source, supervisor: Supervisor) -> Policy | None:
    """Freezes the environment's normalisers until the job is closed, and tells the policy of them."""
    batch = source.plain
    has_statistics = [found for each in batch.for_each_env(observation_normalizers) for found in each]
    if policy is None and not all(has_statistics):
        return None  # random actions need no statistics, so the wrapper may learn them
    if frozen := frozenset().union(*batch.for_each_env(partial(set_learning, False))):
        supervisor.on_close(partial(batch.for_each_env, partial(thaw, frozen)))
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


def _own_spec(source: Source) -> Specification:
    if source.system is None:
        raise ArgumentError(
            f"{source.recipe['name']} has no spec of its own. Say what is safe and for how long: "
            'ReachAvoid(safe="not terminated", horizon=200), or --safe and --horizon.'
        )
    return source.system.default_spec()
