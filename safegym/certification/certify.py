"""Runs fresh episodes, and bounds the probability that they succeed."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from safegym.certification.certificate import Certificate, Live
from safegym.certification.estimate import Estimate, Evidence
from safegym.certification.record import Run
from safegym.certification.running.checkpoint import Checkpoint
from safegym.certification.running.conclusion import conclude
from safegym.certification.running.plan import Plan, Stop
from safegym.certification.running.tally import Tally
from safegym.certification.wording import at_least, at_most
from safegym.errors import SafeGymError
from safegym.frames import Layout
from safegym.rollouts import Job, Setup, Workers, prepare
from safegym.rollouts.progress import Progress
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.views import View
from safegym.specs import ReachAvoid
from safegym.storage.files import PathLike


def certify(
    agent: Any,
    env: Any = None,
    spec: ReachAvoid | None = None,
    *,
    threshold: float | None = None,
    confidence: float = 0.95,
    episodes: int | None = None,
    max_episodes: int | None = None,
    seed: int | None = 0,
    estimate: bool = True,
    state: Callable[..., Any] | None = None,
    n_jobs: int | None = None,
    executor: Any = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    purpose: str = "certify",
    **options: Any,
) -> Certificate:
    """Bound the probability that ``agent`` meets ``spec`` in ``env``.

    Ctrl-C ends the run with a certificate that is valid for the episodes so far.

    Args:
        agent: An SB3 model, its zip or run folder, a function from a batch of states to actions, or a table.
        env: An id, an instance, a vector env, or a function that makes one. A run folder names its own.
        spec: What success means. A safegym environment supplies its own.
        threshold: The probability to certify or refute. Alone, it stops the run as soon as that is decided.
        confidence: The probability that each bound holds.
        episodes: Run exactly this many. With no threshold either, 1,000.
        max_episodes: The most for a run that stops by itself: 100,000, or 20 / (1 - threshold) if that is more.
        seed: It alone fixes the result, whatever the workers.
        estimate: Also fit an embedding to the episodes, which says where the risk lies.
        state: ``state(observations)`` or ``state(observations, info)``, where the observation is not the state.
        n_jobs: The number of processes. By default, other cores join a run that proves long.
        executor: A ``concurrent.futures`` executor or a Dask client.
        checkpoint: A file that keeps the progress. If it exists, the run goes on from it.
        progress: Whether to show progress on standard error; by default, on a terminal.
        purpose: Names the stream of chance. Runs with one seed and different purposes share no noise.
        **options: For the env, ``starts``, ``set_state``, ``env_kwargs`` and ``wrappers``. For the agent,
            ``deterministic``, ``vecnormalize``, ``frame_stack`` and ``trust``.
    """
    plan = Plan.of(threshold, confidence, episodes, max_episodes)
    setup = prepare(agent, env, spec, seed=seed, purpose=purpose, **options)
    job, run = setup.job, Run.of(setup, plan)
    assert job.spec is not None
    skipped = _cannot_estimate(setup, state) if estimate else None
    job.view = View(state, job.spec) if state is not None else None
    tally = Tally(min(job.batch.layout.size, 64) if state else job.batch.layout.size, estimate and not skipped)
    saver = None if checkpoint is None else Checkpoint(checkpoint, run, plan, tally, job)
    workers = Workers(job, n_jobs=n_jobs, executor=executor)
    with closing(workers), closing(Progress(progress)) as line:
        tally, stop = _run(job, plan, workers, tally, saver, line)
        exact = None if stop == "interrupted" else _exact(setup)
    notes = [*setup.notes, *workers.notes] or ([] if job.repeatable else [_PRIVATE_CHANCE])
    cert = conclude(plan, tally, stop, replace(run, repeatable=job.repeatable), notes)
    arguments = {"agent": setup.policy, "env": env, **{k: v for k, v in options.items() if k in _ENV_OPTIONS}}
    cert = replace(cert, exact=exact, skipped=skipped, live=Live(job.spec, arguments, _evidence(setup, tally)))
    return _with_estimate(cert) if tally.logging and stop != "interrupted" else cert


_PRIVATE_CHANCE = (
    "The policy or the sampler has a generator or state of its own, so the episodes ran in this process, "
    "and the seed cannot repeat them."
)
_ENV_OPTIONS = ("starts", "set_state", "env_kwargs", "wrappers")


def _run(
    job: Job, plan: Plan, workers: Workers, tally: Tally, saver: Checkpoint | None, line: Progress
) -> tuple[Tally, Stop]:
    tally, stop = saver.resume() if saver else (tally, None)

    def so_far() -> str:
        lower, upper = plan.bounds(tally.successes, tally.undecided, tally.episodes, "interrupted")
        return f"{tally.episodes:,} episodes: success is {at_least(lower)} to {at_most(upper)}"

    blocks = (tally.request(block) for block in job.blocks(plan.total, tally.blocks, tally.episodes))
    try:
        with closing(workers.run(() if stop else blocks, plan.total if plan.fixed else 0)) as results:
            for block, result in results:
                count, found = plan.stop_within(tally, result.outcome)
                tally, stop = tally.plus(block, result, count), found
                if saver and job.repeatable:  # a private generator would start over, and repeat its episodes
                    saver.save(tally, stop, now=stop is not None)
                if stop:
                    break
                line.update(so_far)
    except KeyboardInterrupt:
        if saver and job.repeatable:
            saver.save(tally, stop, now=True)
    return tally, stop or "interrupted"


def _cannot_estimate(setup: Setup, state: Any) -> str | None:
    spec, fields = setup.job.spec, setup.job.batch.layout.fields
    assert spec is not None
    remedy = "Pass state=, a function from observations and info to the state."
    if state is not None:
        fixed_sets = not spec.time_varying and "total" not in spec.reads and not setup.policy.time_varying
        return None if fixed_sets else "With state=, it takes no tube, running sum or time-varying policy."
    if any(len(part.shape) > 2 or (len(part.shape) == 2 and part.dtype == "uint8") for part in fields):
        return f"The observation is an image, not a state. {remedy}"
    if setup.policy.remembers:
        return f"The agent remembers earlier steps, so its safety is not a function of the observation. {remedy}"
    return None


def _evidence(setup: Setup, tally: Tally) -> Evidence | None:
    job = setup.job
    if not tally.starts or job.spec is None:
        return None
    starts = np.concatenate(tally.starts)
    return Evidence(
        job.view.logged_spec() if job.view else job.spec,
        Layout.plain(starts.shape[1]) if job.view else job.batch.layout,
        starts,
        np.concatenate(tally.outcomes),
        tally.log(),
        None if job.view or job.policy.needs_masks else job.policy,
        job.seed,
    )


def _with_estimate(cert: Certificate) -> Certificate:
    """The verdict stands on the episodes, so nothing that befalls the embedding may take it away."""
    assert cert.live is not None and cert.live.evidence is not None
    evidence = cert.live.evidence
    try:
        with seeded_globals(stream(evidence.seed, "estimate")):
            safety = evidence.fit()
            return replace(cert, estimate=Estimate.of(safety, evidence), live=cert.live._replace(safety=safety))
    except KeyboardInterrupt:
        return replace(cert, skipped="It was interrupted.")
    except SafeGymError as error:
        return replace(cert, skipped=str(error))
    except Exception as error:  # such as a user's function that raises at a state that no episode reached
        return replace(cert, skipped=f"It failed with {error!r}.")


def _exact(setup: Setup) -> tuple[float, float] | None:
    job, env = setup.job, setup.source.env
    layout, starts = job.batch.layout, job.starts
    finite = layout.size == 1 and layout.discrete.all() and not (starts and starts.states is None)
    if env is None or not finite or job.batch.renews:
        return None
    from safegym.tabular import exact_success

    assert job.spec is not None
    return exact_success(env, setup.policy, job.spec, starts=starts.states if starts else None)
