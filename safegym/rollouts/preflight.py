"""The checks before a run, which take one call of the agent and two steps of the environment."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from safegym.errors import EnvError
from safegym.frames import Frame
from safegym.frames.layers import layers
from safegym.policies.policy import cast_to_space
from safegym.rollouts.checks import findings
from safegym.rollouts.checks.probe import FIRST_ROW, Probe, ProbeResult
from safegym.rollouts.checks.supervisor import Supervisor
from safegym.rollouts.exploration import Exploring
from safegym.rollouts.job import Block, Job
from safegym.rollouts.loop import POLICY_FAULTS
from safegym.rollouts.schedule import Restart
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.batches import Batch
from safegym.rollouts.timeouts import TimedOut, deadline

_RANDOM_EPISODES = 8
_RANDOM_STEPS = 25
"""Limits on the random steps that show whether an off-policy SB3 agent lacks its normalisation statistics."""
_TIMEOUT_EPISODES = 8
"""The preflight times out after this many times ``episode_timeout``."""


def preflight(job: Job, plain: Batch, *, vetted: bool) -> None:
    """Check that the parts of a job fit together, and choose the fastest schedule that no check rules out.

    Args:
        job: The job. Its supervisor receives the checks that continue during the run.
        plain: The plain environments.
        vetted: Whether those are known to need no check.

    Raises:
        SafeGymError: If the parts do not fit, or one of them raises or hangs.
    """
    timeout = job.schedule.episode_timeout
    try:
        with deadline(timeout and _TIMEOUT_EPISODES * timeout):
            _preflight(job, plain, vetted)
    except TimedOut:
        raise EnvError(
            f"The first step of the agent and the environment did not end within episode_timeout={timeout:g} seconds. "
            "Raise it, or find where they hang."
        ) from None


def _preflight(job: Job, plain: Batch, vetted: bool) -> None:
    supervisor = job.supervisor
    supervisor.watch_start_functions([job.starts and job.starts.sampler, plain.setter])
    if vetted and not job.policy.foreign:
        job.check_spaces()
        _check_observation_scale(job)
        return

    plain.reserve(1)
    single = plain.singles()[0]
    probe = Probe(job.seed, job.spec.info_paths if job.spec else [], _draw_probe_start(job))
    first_reset = probe.reset(single)
    plain.copy_layouts_from(single)  # a reset may have applied a new configuration to the spaces
    job.check_spaces()
    if job.policy.foreign:
        envs = [layer for env in plain.members() for layer in layers(env)]
        supervisor.watch_agent(job.policy, envs)
    if np.isfinite(first_reset.frame.states).all():
        action = job.retrying(partial(_first_action, job, single, first_reset.frame))
        takes_steps = job.spec is None or job.spec.horizon > 0
        probe = replace(probe, action=action if takes_steps else None)

    found = [] if vetted else _check_env(supervisor, probe, plain, first_reset)
    _check_observation_scale(job)
    if supervisor.agent is not None:
        if not job.schedule.repeatable:
            _draw_probe_start(job)  # what a sampler changes is not the agent's state either
        supervisor.agent.exclude_what_the_env_changed()
        if supervisor.agent.reads_env:
            found.append(Restart({"agent_calls": "episode", "in_sequence": True}))
    for finding in found:
        supervisor.adopt(finding)
    if not found:
        supervisor.resume(job.schedule)


def _draw_probe_start(job: Job) -> np.ndarray | None:
    """One start. A sampler with state of its own shows here, before any episode is played in vain."""
    if job.starts is None:
        return None
    sequence = stream(job.seed, "probe start")
    try:
        with seeded_globals(sequence), job.supervisor.watching_start_functions():
            start = job.starts.draw(1, np.random.default_rng(sequence))
    except Restart as restart:
        job.supervisor.adopt(restart)
    return start


def _first_action(job: Job, single: Batch, frame: Frame) -> np.ndarray:
    """The agent's ``(1, m)`` action at the probe's initial state."""
    if job.policy.needs_masks:
        frame.masks = single.masks(FIRST_ROW)
    agent = job.supervisor.agent
    sequence = stream(job.seed, "probe action")
    with seeded_globals(sequence), POLICY_FAULTS:
        if agent is None:
            return job.policy.actions(frame, single.action_layout, np.random.default_rng(sequence), {})
        with agent.block(stream(job.seed, "probe agent")):
            return agent.probe(frame, single.action_layout)


def _check_env(supervisor: Supervisor, probe: Probe, plain: Batch, first_reset: ProbeResult) -> list[Restart]:
    """Probe the environment, and return the findings.

    If it rejects the dtype of the agent's action, the probe is tried again with the dtype of the action space.
    """
    cast = None if probe.action is None else cast_to_space(probe.action, plain.action_layout)
    found = []
    try:
        state_check = supervisor.watch_env(replace(probe, action=cast) if supervisor.schedule.cast_actions else probe)
        found += state_check.preflight(plain, first_reset)
    except EnvError:
        if cast is None or probe.action is None or cast.dtype == probe.action.dtype:
            raise
        probe = replace(probe, action=cast)
        state_check = supervisor.watch_env(probe)
        found.append(Restart({"cast_actions": True}))
        found += state_check.preflight(plain, probe.reset(plain.singles()[0]))
    if supervisor.batch is not plain and not _native_matches_plain(probe, supervisor.batch, plain.singles()[0]):
        found.append(findings.native_differs())
    return found


def _native_matches_plain(probe: Probe, native: Batch, single: Batch) -> bool:
    native.reserve(1)
    try:
        return probe.reset(native).observed.matches(probe.reset(single).observed)
    except EnvError:
        return False


def _check_observation_scale(job: Job) -> None:
    with closing(_random_steps(job)) as steps:
        job.policy.check_steps(steps)


def _random_steps(job: Job) -> Generator[tuple[Frame | None, Frame], None, None]:
    """Steps under random actions from the environment's own starts, played only as far as they are read."""
    policy = Exploring(None, 1.0, job.batch.action_layout)
    random_job = Job(job.supervisor, policy, None, None, job.seed, "random steps", limit=_RANDOM_STEPS)
    for number in range(_RANDOM_EPISODES):
        with random_job.waves(Block(number, number, 1), checked=False) as waves:
            for timestep in next(waves)[1]:
                yield timestep.before, timestep.frame
