"""Logging transitions from an environment."""

from __future__ import annotations

import math
from contextlib import closing
from typing import Any

import numpy as np

from safegym.arguments import probability, whole_number
from safegym.errors import EnvError, LimitError
from safegym.rollouts.job import Block
from safegym.rollouts.parallel.workers import Workers
from safegym.rollouts.progress import Progress
from safegym.rollouts.setup import prepare
from safegym.rollouts.sources.batches import Batch
from safegym.storage.archive import MAX_UNPACKED_BYTES
from safegym.transitions import Transitions


def collect(
    env: Any,
    policy: Any = None,
    steps: int = 10_000,
    *,
    seed: int | None = 0,
    episode_length: int | None = None,
    explore: float = 0.0,
    n_jobs: int | None = None,
    executor: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Transitions:
    """Exactly ``steps`` transitions, as whole episodes in order; the last may be cut short, and is then truncated.

    A ``policy`` of ``None`` acts at random, and ``explore`` is the share of a policy's actions that are random.
    ``starts=`` with ``episode_length=1`` samples one transition from each start, as the thesis does.
    The other ``options`` are those of ``certify``:
    ``starts``, ``set_state``, ``env_kwargs``, ``wrappers``, ``deterministic``, ``vecnormalize`` and ``trust``.
    """
    steps = whole_number("steps", steps)
    limit = steps if episode_length is None else min(whole_number("episode_length", episode_length), steps)
    explore = probability("explore", explore)
    job = prepare(policy, env, None, seed=seed, purpose="collect", limit=limit, explore=explore, **options).job
    with closing(job), closing(Progress(progress)) as line:
        _require_room(steps, job.batch)
        logs = job.retrying(lambda: _logs(Workers(job, n_jobs=n_jobs, executor=executor), steps, line))
    log = Transitions.join(logs).take(np.arange(steps))
    log.truncated[-1] |= not log.terminated[-1]
    return log


def _logs(workers: Workers, steps: int, line: Progress) -> list[Transitions]:
    """Whole episodes in order, with at least ``steps`` transitions together."""
    logs: list[Transitions] = []
    logged = episodes = number = 0
    width = max(workers.job.batch.width, 16)
    with closing(workers):
        while logged < steps:
            # Each round runs as many episodes as the rounds before suggest, so that few steps are wasted.
            wanted = min(math.ceil(1.02 * (steps - logged) * episodes / logged), 16 * episodes) if logged else 1
            blocks = [
                Block(number + k, episodes + offset, min(width, wanted - offset), log_steps=steps - logged)
                for k, offset in enumerate(range(0, wanted, width))
            ]
            for _, result in workers.run(blocks, episodes + wanted):
                if not result.length.all():
                    raise EnvError("The environment's reset gave a state that is not finite. Fix its reset.")
                logs += result.logs
                logged += sum(map(len, result.logs))
                line.update(f"{min(logged, steps):,} of {steps:,} transitions".__str__)
                if logged >= steps:
                    break
            episodes += wanted
            number += len(blocks)
    return logs


def _require_room(steps: int, batch: Batch) -> None:
    """A log that is too large for an archive could never be opened again."""
    each = 2 * batch.layout.size * batch.layout.dtype.itemsize + 8 * batch.action_layout.size + 18
    if steps * each > MAX_UNPACKED_BYTES:
        raise LimitError(
            f"{steps:,} transitions would take {steps * each / 2**30:,.0f} GiB, and the limit for a log is "
            f"{MAX_UNPACKED_BYTES >> 30} GiB. Collect at most {MAX_UNPACKED_BYTES // each:,}."
        )
