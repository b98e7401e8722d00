"""The set-up that ``estimate_risk`` and ``find_failures`` share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, TypeVar

import numpy as np

from safegym.rollouts import Setup, Workers, prepare
from safegym.rollouts.progress import Progress
from safegym.rollouts.schedule import Restart
from safegym.rollouts.seeds import stream
from safegym.rollouts.sources.vectors import CartPoleBatch, NativeBatch
from safegym.search.guides import step_score_for
from safegym.search.refusal import require_own_generator
from safegym.search.sampler import Sampler
from safegym.search.tape import Tape
from safegym.search.taped_job import TapedJob

T = TypeVar("T")
AGENT_OPTIONS = ("deterministic", "vecnormalize", "frame_stack", "trust")


def explore(
    work: Callable[[Sampler, Tape], T],
    arguments: Mapping[str, Any],
    *,
    score: Any,
    budget: int,
    kept_failures: int,
    counts_undecided: bool,
    n_jobs: int | None,
    executor: Any,
    progress: bool | None,
) -> tuple[T, Sampler, Setup]:
    """Open the agent and the env, refuse them if a tape cannot fix their episodes, and run a search.

    Args:
        work: Spends a new sampler's budget, given the tape of a trial episode. It is called again after a ``Restart``.
        arguments: Those of ``prepare``.
        score: The user's ``score=``, or ``None``.
        budget: The most episodes.
        kept_failures: How many failures to keep as examples.
        counts_undecided: Whether an undecided episode counts as a failure.
        n_jobs: As for ``certify``.
        executor: As for ``certify``.
        progress: As for ``certify``.

    Returns:
        What ``work`` returned, its sampler, and the closed set-up.
    """
    setup = prepare(**arguments)
    with closing(setup.job), closing(Progress(progress)) as progress_line:
        if isinstance(setup.job.batch, NativeBatch) and not isinstance(setup.job.batch, CartPoleBatch):
            setup.job.supervisor.adopt(Restart({"native_vector_env": False}))
        step_score, guide = step_score_for(setup, score)
        job = TapedJob.of(setup.job, step_score)
        loaded = {key: value for key, value in arguments.items() if key not in AGENT_OPTIONS}
        loaded |= {"agent": setup.policy, "spec": job.spec, "seed": job.seed}

        def attempt() -> tuple[T, Sampler, Setup]:
            trial = require_own_generator(job, setup.source.recipe["name"])
            with closing(Workers(job, n_jobs=n_jobs, executor=executor)) as workers:
                sampler = Sampler(
                    workers,
                    guide,
                    budget=budget,
                    kept_failures=kept_failures,
                    counts_undecided=counts_undecided,
                    arguments={**loaded, "schedule": job.schedule},
                    rng=np.random.default_rng(stream(job.seed, f"tapes of {job.purpose}")),
                    progress_line=progress_line,
                )
                return work(sampler, trial), sampler, setup

        return job.retrying(attempt)
