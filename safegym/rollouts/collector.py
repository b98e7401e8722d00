"""Logging transitions from an environment."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arguments import checks_option_names, probability, whole_number
from safegym.errors import EnvError, LimitError
from safegym.rollouts.job import Block
from safegym.rollouts.parallel.workers import Workers
from safegym.rollouts.progress import Progress
from safegym.rollouts.setup import prepare
from safegym.rollouts.sources.batches import Batch
from safegym.rollouts.sources.setters import Setter
from safegym.storage.archive import MAX_UNPACKED_BYTES
from safegym.transitions import Transitions

# These three fix the sizes of the blocks, and so which log a seed gives.
_MIN_BLOCK_SIZE = 16
_EPISODE_MARGIN = 1.02
"""A round plays 2% more episodes than the mean length so far predicts, so that another round is seldom needed."""
_MAX_GROWTH = 16
"""A round plays at most this many times the episodes so far, since a mean over few episodes is unreliable."""

_BYTES_PER_ACTION_COLUMN = 8
_SCALAR_BYTES_PER_TRANSITION = 18
"""The reward and the episode number take 8 bytes each, and the two flags one each."""


@checks_option_names()
def collect(
    env: Any,
    policy: Any = None,
    steps: int = 10_000,
    *,
    seed: int | None = 0,
    episode_length: int | None = None,
    explore: float = 0.0,
    starts: Any = None,
    set_state: Setter | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    vary: Mapping[str, Any] | None = None,
    sensor_noise: ArrayLike = 0.0,
    action_noise: ArrayLike = 0.0,
    action_delay: int = 0,
    deterministic: bool = True,
    vecnormalize: Any = None,
    trust: bool = False,
    frame_stack: int | None = None,
    venv: Any = None,
    episode_timeout: float | None = None,
    n_jobs: int | None = None,
    executor: Any = None,
    progress: bool | None = None,
) -> Transitions:
    """Play a policy in an environment, and log its transitions.

    Args:
        env: A Gymnasium id, env or vector env, an SB3 ``VecEnv``, or a function that makes one.
        policy: Any agent that ``as_policy`` takes, or ``None`` for random actions.
        steps: The number of transitions.
        seed: Fixes the log. ``None`` draws a new seed.
        episode_length: Truncates each episode after this many steps. With ``starts``, a length of 1 samples one
            transition from each start, as in Thorpe (2019).
        explore: The probability that an action of ``policy`` is replaced by a random one.
        starts: Replaces the initial state distribution: a state ``(d,)``, equally likely states ``(k, d)``, a bounded
            ``Box``, or a function ``(count, rng) -> (count, d)``.
        set_state: A function ``(env, state) -> observation`` that puts the unwrapped env in one of ``starts``.
        env_kwargs: For an id, the keyword arguments of ``gymnasium.make``.
        wrappers: For an id, the wrappers to apply, innermost first. Each is a callable or its import path, alone or
            paired with a dict of keyword arguments.
        vary: Parameters that are drawn anew for each episode, by name: a keyword of the env's constructor, an
            attribute of the env, or one of the next three. Each is ``(low, high)``, a list, or a SciPy distribution.
        sensor_noise: The standard deviation of Gaussian noise on what the agent sees, for all columns or for each.
        action_noise: The same for its actions. On discrete actions, the probability of a random one.
        action_delay: The steps by which each action is applied late.
        deterministic: Whether an SB3 agent takes its most likely action, instead of sampling one.
        vecnormalize: An SB3 agent's observation statistics, as for ``load_policy``.
        trust: Whether code from the agent's files may run.
        frame_stack: The ``n_stack`` of the ``VecFrameStack`` that the agent was trained with.
        venv: An SB3 ``VecEnv`` whose normalisation and frame stack the agent needs, if that is not ``env``.
        episode_timeout: The seconds after which an episode that hangs raises an error.
        n_jobs: The number of processes, or -1 for every core. By default, other cores join only a long run.
        executor: A ``concurrent.futures`` executor or a Dask client, instead of ``n_jobs``.
        progress: Whether to show progress on standard error. By default, only in a terminal or a notebook.

    Returns:
        Exactly ``steps`` transitions, as whole episodes in order. If the last episode is cut short, its last transition
        is marked as truncated. The log holds the true states, the actions as the policy gave them, and in ``info`` each
        varied parameter.

    Raises:
        ArgumentError: If an option is unknown or out of range.
        EnvError: If the environment cannot be made, raises or hangs.
        PolicyError: If the policy does not fit the environment, or raises.
        LimitError: If the log would be too large to load again once saved.
    """
    steps = whole_number("steps", steps)
    limit = steps if episode_length is None else min(whole_number("episode_length", episode_length), steps)
    explore = probability("explore", explore)
    job = prepare(
        policy,
        env,
        None,
        seed=seed,
        purpose="collect",
        limit=limit,
        explore=explore,
        starts=starts,
        set_state=set_state,
        env_kwargs=env_kwargs,
        wrappers=wrappers,
        vary=vary,
        sensor_noise=sensor_noise,
        action_noise=action_noise,
        action_delay=action_delay,
        episode_timeout=episode_timeout,
        deterministic=deterministic,
        vecnormalize=vecnormalize,
        trust=trust,
        frame_stack=frame_stack,
        venv=venv,
    ).job
    with closing(job), closing(Progress(progress)) as progress_line:
        _check_log_size(steps, job.batch)
        logs = job.retrying(lambda: _play_rounds(Workers(job, n_jobs=n_jobs, executor=executor), steps, progress_line))
    log = Transitions.join(logs).take(np.arange(steps))
    log.truncated[-1] |= not log.terminated[-1]
    assert log.episode is not None
    numbers = job.parameters(0, log.episode[-1] + 1).numbers()
    log.info.update({key: column[log.episode] for key, column in zip(job.conditions.vary, numbers.T, strict=True)})
    return log


def _play_rounds(workers: Workers, steps: int, progress_line: Progress) -> list[Transitions]:
    """Whole episodes in order, with at least ``steps`` transitions together."""
    logs: list[Transitions] = []
    logged = 0
    episodes = 0
    next_block = 0
    width = max(workers.job.batch.width, _MIN_BLOCK_SIZE)
    with closing(workers):
        while logged < steps:
            if logged:
                # Play as many episodes as the mean length so far suggests, so that few steps are wasted.
                needed = math.ceil(_EPISODE_MARGIN * (steps - logged) * episodes / logged)
                wanted = min(needed, _MAX_GROWTH * episodes)
            else:
                wanted = 1
            blocks = [
                Block(next_block + k, episodes + offset, min(width, wanted - offset), log_steps=steps - logged)
                for k, offset in enumerate(range(0, wanted, width))
            ]
            for _, result in workers.run(blocks, episodes + wanted):
                if not result.length.all():
                    raise EnvError("The environment's reset gave a state that is not finite. Fix its reset.")
                logs += result.logs
                logged += sum(map(len, result.logs))
                progress_line.update(f"{min(logged, steps):,} of {steps:,} transitions".__str__)
                if logged >= steps:
                    break
            episodes += wanted
            next_block += len(blocks)
    return logs


def _check_log_size(steps: int, batch: Batch) -> None:
    """Refuse a log that is too large for an archive, since it could never be opened again."""
    state_bytes = batch.layout.size * batch.layout.dtype.itemsize
    action_bytes = _BYTES_PER_ACTION_COLUMN * batch.action_layout.size
    row_bytes = 2 * state_bytes + action_bytes + _SCALAR_BYTES_PER_TRANSITION
    if steps * row_bytes > MAX_UNPACKED_BYTES:
        raise LimitError(
            f"{steps:,} transitions would take {steps * row_bytes / 2**30:,.0f} GiB, and the limit for a log is "
            f"{MAX_UNPACKED_BYTES >> 30} GiB. Collect at most {MAX_UNPACKED_BYTES // row_bytes:,}."
        )
