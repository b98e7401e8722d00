"""Runs fresh episodes, and bounds the probability that they succeed."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from safegym.certification.certificate import Certificate, Live
from safegym.certification.conclusion import conclude
from safegym.certification.estimate import Estimate, Evidence, policy_to_estimate
from safegym.certification.running.checkpoint import Checkpoint
from safegym.certification.running.plan import Plan
from safegym.certification.running.playing import play
from safegym.certification.running.record import Run
from safegym.certification.running.tally import Tally
from safegym.errors import SafeGymError
from safegym.frames import Layout
from safegym.rollouts import Job, Setup, prepare
from safegym.rollouts.progress import Progress
from safegym.rollouts.samples import Samples
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.views import View
from safegym.specs import Specification
from safegym.storage.files import PathLike

_ENV_OPTIONS = ("starts", "set_state", "env_kwargs", "wrappers")
_VIEW_COLUMNS = 64
"""The size that is assumed for the output of ``state=``, to bound the log before any is seen."""


def certify(
    agent: Any,
    env: Any = None,
    spec: Specification | None = None,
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
    episode_timeout: float | None = None,
    purpose: str = "certify",
    **options: Any,
) -> Certificate:
    """Bound the probability that ``agent`` meets ``spec`` in ``env``.

    Ctrl-C ends the run with a certificate that is valid for the episodes so far.

    Args:
        agent: An SB3 model, its zip or run folder, a function from a batch of states to actions, or a table.
        env: An id, an instance, a vector env, or a function that makes one. A run folder names its own.
        spec: What success means: a ``ReachAvoid`` or a ``Spec``. A safegym environment supplies its own.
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
        episode_timeout: Seconds after which an episode that hangs is given up. It counts as undecided.
        purpose: Names the random streams. Runs with one seed and different purposes share no noise.
        **options: For the env, ``starts``, ``set_state``, ``env_kwargs`` and ``wrappers``. For the agent,
            ``deterministic``, ``vecnormalize``, ``frame_stack`` and ``trust``.

    Returns:
        The bounds, the verdict, and all that is needed to repeat the run.

    Raises:
        SafeGymError: If an argument is wrong, the agent does not fit the env, or an episode raises.
    """
    plan = Plan.of(threshold, confidence, episodes, max_episodes)
    setup = prepare(agent, env, spec, seed=seed, purpose=purpose, episode_timeout=episode_timeout, **options)
    job = setup.job
    assert job.spec is not None
    with closing(job), closing(Progress(progress)) as line:
        skipped = _cannot_estimate(setup) if estimate and state is None else None
        job.view = None if state is None else View(state, job.spec)
        size = job.batch.layout.size if job.view is None else min(job.batch.layout.size, _VIEW_COLUMNS)
        empty = Tally(size, logging=estimate and not skipped)
        run = Run.of(setup, plan)
        saver = None if checkpoint is None else Checkpoint(checkpoint, run, plan, empty, setup)
        played = play(job, plan, empty, line, n_jobs=n_jobs, executor=executor, saver=saver)
        exact = None if played.stop == "interrupted" else _exact(setup)
    notes = [*setup.notes, *played.notes, *_seed_notes(job, played.tally)]
    cert = conclude(plan, played.tally, played.stop, run.after(setup), notes, job.spec)
    arguments = {"agent": setup.policy, "env": env, **{k: v for k, v in options.items() if k in _ENV_OPTIONS}}
    cert = replace(
        cert,
        exact=exact,
        skipped=skipped,
        live=Live(job.spec, arguments, evidence_of(setup, played.tally), played.tally.details, job.view),
    )
    return with_estimate(cert) if played.tally.logging and played.stop != "interrupted" else cert


def _seed_notes(job: Job, tally: Tally) -> list[str]:
    check = job.supervisor.state_check
    if not tally.identical or check is None or check.follows_seed:
        return []
    return [
        "The environment ignores its seed, or has no randomness, so every episode was the same one. To ask about more "
        "than that episode, draw from self.np_random after super().reset(seed=seed), or give starts=."
    ]


def _cannot_estimate(setup: Setup) -> str | None:
    fields = setup.job.batch.layout.fields
    if any(len(part.shape) > 2 or (len(part.shape) == 2 and part.dtype == "uint8") for part in fields):
        return (
            "The observation is an image, not a state. Pass state=, a function from observations and info to the state."
        )
    return None


def evidence_of(setup: Setup, tally: Tally) -> Evidence | None:
    """What a live certificate keeps of a run; ``None`` if it has no episode."""
    job = setup.job
    if not tally.starts or job.spec is None:
        return None
    starts = np.concatenate(tally.starts)
    no_samples = Samples(np.empty(0, int), np.empty(0, int), starts[:0].astype(np.float32), np.empty((0, 0)))
    return Evidence(
        job.view.logged_spec() if job.view else job.spec,
        Layout.plain(starts.shape[1]) if job.view else job.batch.layout,
        starts,
        np.concatenate(tally.outcomes),
        tally.log(),
        None if job.view else policy_to_estimate(job),
        job.seed,
        Samples.join([no_samples, *tally.samples]) if tally.logging else None,
        is_markov=_is_markov(job),
    )


def _is_markov(job: Job) -> bool:
    """With ``state=``, the user vouches for the state, and the log is taken as a closed loop."""
    if job.view is not None:
        return job.view.fixed_sets is not None and not job.policy.time_varying
    return not (job.policy.remembers or job.schedule.agent_calls == "episode")


def with_estimate(cert: Certificate) -> Certificate:
    """The verdict stands on the episodes, so nothing that befalls the embedding may take it away."""
    assert cert.live is not None and cert.live.evidence is not None
    evidence = cert.live.evidence
    try:
        with seeded_globals(stream(evidence.seed, "estimate")):
            safety, held_out = evidence.fit()
            return replace(cert, estimate=Estimate.of(safety, evidence, held_out), safety_map=safety)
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
    if env is None or not finite or job.schedule.new_instances or job.schedule.agent_calls == "episode":
        return None
    from safegym.tabular import exact_success

    assert job.spec is not None
    return exact_success(env, setup.policy, job.spec, starts=starts.states if starts else None)
