"""Refuses a varied parameter that changes nothing, which would certify a robustness that was never tested."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, zip_longest
from typing import Any

from safegym.errors import ArgumentError, SafeGymError
from safegym.rollouts.checks.observed import Observed
from safegym.rollouts.exploration import Exploring
from safegym.rollouts.job import Block, Job
from safegym.rollouts.operating.conditions import OperatingConditions
from safegym.rollouts.operating.distributions import Choice
from safegym.rollouts.sources.copies import CopiesBatch
from safegym.rollouts.timeouts import TimedOut, deadline

_GLANCE = (2, 8)
"""The episodes and steps of a first trial, in which most parameters show."""
_FEW_EPISODES = 4
_LONGEST_EPISODE = 2000
_PLAIN_STEPS = 10_000
_BATCHED_STEPS = 1_000_000
"""The last trials take about this many steps, in plain and in batched environments. Only a refusal pays for all."""


def require_effects(job: Job) -> None:
    """Play the same seeds under different values of each of the env's varied parameters, until two episodes differ.

    The other parameters keep their drawn values. No bound uses these episodes.

    Args:
        job: The run. Both its agent and random actions are tried.

    Raises:
        ArgumentError: If a parameter changes no observation, reward or ending, and nothing that the spec reads.
    """
    for key in job.conditions.env_keys:
        first, *others = job.conditions.vary[key].contrasts()
        variants = [_with_value(job, key, value) for value in others if value is not first and _differ(value, first)]
        is_single_value = not variants
        if is_single_value:
            variants = _alternatives(job, key, first)
        if not job.retrying(partial(_any_differs, _with_value(job, key, first), variants, is_single_value)):
            raise ArgumentError(
                f"Varying {key} changes nothing: trial episodes with different values were the same, so no robustness "
                "to it would be tested. The env may need another argument to use it, as wind_power needs "
                'env_kwargs={"enable_wind": True}. If it seldom acts, widen its range, or give starts= near there.'
            )


def _differ(value: Any, other: Any) -> bool:
    return not isinstance(value, int | float | str) or value != other


def _with_value(job: Job, key: str, value: Any) -> Job:
    vary = {**job.conditions.vary, key: Choice((value,))}
    return replace(job, conditions=OperatingConditions(vary, job.conditions.disturbances))


def _alternatives(job: Job, key: str, value: Any) -> list[Job]:
    """For a parameter with one value: the env's own value, and for a number also one nearby, in case that is it."""
    parameters = job.env_parameters
    keywords = tuple(other for other in parameters.keywords if other != key)
    attributes = tuple(other for other in parameters.attributes if other != key)
    found = [replace(job, env_parameters=replace(parameters, keywords=keywords, attributes=attributes))]
    if isinstance(value, bool):
        found.append(_with_value(job, key, not value))
    elif isinstance(value, int | float):
        found.append(_with_value(job, key, value + 1 if isinstance(value, int) else 0.5 * value or 1.0))
    return found


def _any_differs(base: Job, variants: list[Job], made_up: bool) -> bool:
    """With ``made_up`` values, one that the env rejects counts as a difference, since the env has read it."""
    horizon = min(base.limit if base.spec is None else base.spec.horizon, _LONGEST_EPISODE)
    budget = _PLAIN_STEPS if isinstance(base.batch, CopiesBatch) else _BATCHED_STEPS
    many = min(max(budget // max(horizon, 1), 2 * _FEW_EPISODES), base.batch.width * _FEW_EPISODES)
    trials = [(True, *_GLANCE), (False, _FEW_EPISODES, horizon), (False, many, horizon), (True, many, horizon)]
    for number, (at_random, episodes, steps) in enumerate(trials):
        block = Block(number, 0, episodes if isinstance(base.batch, CopiesBatch) else min(episodes, base.batch.width))
        play = partial(_observe, block=block, steps=min(steps, horizon), at_random=at_random)
        expected = play(base)
        for variant in variants:
            try:
                observed = play(variant)
            except SafeGymError:
                if not made_up:
                    raise
                return True
            if not all(one and other and one.matches(other) for one, other in zip_longest(expected, observed)):
                return True
    return False


def _observe(job: Job, *, block: Block, steps: int, at_random: bool) -> list[Observed]:
    """What the environments return at each of the first steps of a block."""
    info_paths = job.spec.info_paths if job.spec else []
    trial = replace(job, purpose="parameter effects", view=None)
    if at_random and not job.policy.needs_masks:
        trial = replace(trial, policy=Exploring(None, 1.0, job.batch.action_layout), spec=None, limit=max(steps, 1))
    observed: list[Observed] = []
    timeout = job.schedule.episode_timeout
    with trial.waves(block, checked=False) as waves, suppress(TimedOut), deadline(timeout and timeout * block.size):
        for _, timesteps in waves:
            for timestep in islice(timesteps, steps + 1):
                observed.append(Observed.of(timestep.frame, len(timestep.frame), info_paths))
    return observed
