"""From the user's arguments to a checked ``Job``, before any long work."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from safegym.errors import ArgumentError
from safegym.policies import Policy, as_policy
from safegym.rollouts.exploration import Exploring
from safegym.rollouts.independence.securing import secure
from safegym.rollouts.job import Job
from safegym.rollouts.seeds import resolve_seed, seeded_globals, stream
from safegym.rollouts.sources.opening import Source, open_env
from safegym.rollouts.sources.setters import Setter
from safegym.rollouts.starts import Starts
from safegym.specs import ReachAvoid


@dataclass
class Setup:
    job: Job
    source: Source
    policy: Policy
    """The agent as the user gave it."""
    notes: list[str]


def prepare(
    agent: Any,
    env: Any,
    spec: ReachAvoid | None,
    *,
    seed: int | None,
    purpose: str,
    limit: int = 0,
    explore: float = 0.0,
    starts: Any = None,
    set_state: Setter | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    **agent_options: Any,
) -> Setup:
    """With a ``limit``, episodes run to their end or that many steps. Otherwise the spec, or the env's, ends them.

    With a ``limit``, an ``agent`` of ``None`` acts at random. ``agent_options`` go to ``as_policy``.
    """
    seed = resolve_seed(seed)
    paired = isinstance(wrappers, tuple | list) and len(wrappers) == 2 and isinstance(wrappers[1], Mapping)
    wrappers = [wrappers] if paired or isinstance(wrappers, str) or callable(wrappers) else wrappers or ()
    if agent is None and not limit:
        raise ArgumentError("The agent is None. Give an SB3 model, the path of its zip, or a function.")
    if spec is not None and not isinstance(spec, ReachAvoid):
        raise ArgumentError(f"The spec is {spec!r:.80}. Give safegym.ReachAvoid(safe=..., horizon=...).")
    if set_state is not None and starts is None:
        raise ArgumentError("set_state has no starts to set. Pass starts= too.")
    if unknown := agent_options.keys() - inspect.signature(as_policy).parameters.keys():
        raise ArgumentError(f"There is no option {min(unknown)}=. Check its spelling.")
    policy = None if agent is None or hasattr(env, "venv") else as_policy(agent, **agent_options)
    own = getattr(policy, "env_setup", None)
    if own is not None and (env is None or isinstance(env, str)):
        env, env_kwargs = env or own.env_id, {**own.env_kwargs, **(env_kwargs or {})}
        # A certificate lists the run's own wrappers among its others, and they must not be applied twice.
        named = [item[0] if isinstance(item, tuple | list) else item for item in wrappers]
        if named[: len(own.wrappers)] != [name for name, _ in own.wrappers]:
            wrappers = [*own.wrappers, *wrappers]
    if env is None:
        raise ArgumentError("The agent's files do not name its environment. Give one, such as CartPole-v1.")
    with seeded_globals(stream(seed, "setup")):  # a constructor may reseed the caller's generators
        source = open_env(
            env,
            env_kwargs=env_kwargs,
            wrappers=wrappers,
            horizon=spec.horizon if spec else None,
            set_state=set_state,
            plain=starts is not None or (policy is not None and policy.needs_masks),
        )
    if agent is not None and policy is None:
        policy = as_policy(agent, venv=env, **agent_options)
    batch = source.batch
    if spec is None and not limit:
        if source.system is None:
            raise ArgumentError(
                f"{source.description['name']} has no spec of its own. Say what is safe and for how long: "
                'ReachAvoid(safe="not terminated", horizon=200), or --safe and --horizon.'
            )
        spec = source.system.default_spec()
    if policy is not None:
        policy.check(batch.layout, batch.action_layout)
    if spec is not None:
        spec.check(batch.layout)
    acting: Policy = policy or Exploring(None, 1.0, batch.action_layout)
    job = Job(batch, acting, spec, None if starts is None else Starts.of(starts, batch.layout), seed, purpose, limit)
    notes = secure(job, vetted=source.vetted)
    if explore and policy is not None:
        job.policy = Exploring(job.policy, explore, batch.action_layout)
    return Setup(job, source, acting, notes)
