"""Runs fresh episodes, and bounds the probability that they succeed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from safegym.arguments import checks_option_names
from safegym.certification.certificate import Certificate
from safegym.certification.conclusion import conclude
from safegym.certification.estimating import evidence_of, with_estimate
from safegym.certification.result import Live
from safegym.certification.running.checkpoint import Checkpoint
from safegym.certification.running.plan import Plan
from safegym.certification.running.playing import play
from safegym.certification.running.record import RunRecord
from safegym.certification.running.tally import Tally
from safegym.rollouts import Job, Setup, prepare
from safegym.rollouts.progress import Progress
from safegym.rollouts.schedule import Schedule
from safegym.rollouts.sources.setters import Setter
from safegym.specs import Specification
from safegym.storage.files import PathLike

_VIEW_COLUMNS = 64
"""The size that is assumed for the output of ``state=``, to bound the log before any is seen."""


@checks_option_names()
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
    frame_stack: int | None = None,
    trust: bool = False,
    schedule: Schedule | None = None,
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
        estimate: Also fit an embedding to the episodes, which says from which starts failure is likely.
        state: ``state(observations)`` or ``state(observations, info)``, where the observation is not the state.
        n_jobs: The number of processes. By default, other cores join a run that proves long.
        executor: A ``concurrent.futures`` executor or a Dask client.
        checkpoint: A file that keeps the progress. If it exists, the run goes on from it.
        progress: Whether to show progress on standard error; by default, on a terminal.
        episode_timeout: Seconds after which an episode that hangs is given up. It counts as undecided.
        purpose: Names the random streams. Runs with one seed and different purposes share no noise.
        starts: Replaces the env's start distribution: a ``(d,)`` state, ``(n, d)`` states, a ``Box``, or a function
            ``starts(count, rng)`` that draws them.
        set_state: ``set_state(env, state)`` puts the unwrapped env into a start, and returns its observation.
        env_kwargs: Keywords for making the env.
        wrappers: Applied to the env, the innermost first. Each is a class, or a pair of a class and its keywords.
        vary: Parameters that are drawn anew for each episode, by name: a keyword of the env's constructor, an
            attribute of the env, or one of the next three. Each is ``(low, high)``, a list, or a SciPy distribution.
        sensor_noise: The standard deviation of Gaussian noise on what the agent sees, for all columns or for each.
        action_noise: The same for its actions. On discrete actions, the probability of a random one.
        action_delay: The steps by which each action is applied late.
        deterministic: Whether an SB3 agent takes its likeliest action, or samples one.
        vecnormalize: The observation statistics of an SB3 agent. ``None`` looks for them; ``False`` uses none.
        frame_stack: The ``n_stack`` of the ``VecFrameStack`` used in training, which a zip does not record.
        trust: Whether code from the agent's files may run, as custom classes need.
        schedule: The ``run.schedule`` of an earlier certificate. ``verify`` passes it, to play episodes the same way.

    Returns:
        The bounds, the verdict, and all that is needed to repeat the run.

    Raises:
        SafeGymError: If an argument is wrong, the agent does not fit the env, or an episode raises.
    """
    plan = Plan.of(threshold, confidence, episodes, max_episodes)
    env_options: dict[str, Any] = {
        "starts": starts,
        "set_state": set_state,
        "env_kwargs": env_kwargs,
        "wrappers": wrappers,
        "vary": vary,
        "sensor_noise": sensor_noise,
        "action_noise": action_noise,
        "action_delay": action_delay,
    }
    setup = prepare(
        agent,
        env,
        spec,
        seed=seed,
        purpose=purpose,
        episode_timeout=episode_timeout,
        schedule=schedule,
        deterministic=deterministic,
        vecnormalize=vecnormalize,
        frame_stack=frame_stack,
        trust=trust,
        state=state,
        **env_options,
    )
    job = setup.job
    assert job.spec is not None
    with closing(job), closing(Progress(progress)) as progress_line:
        skipped = _why_no_estimate(setup) if estimate and state is None else None
        state_size = job.batch.layout.size if job.view is None else min(job.batch.layout.size, _VIEW_COLUMNS)
        empty = Tally(state_size, logging=estimate and not skipped)
        run = RunRecord.of(setup, plan)
        saver = None if checkpoint is None else Checkpoint(checkpoint, run, plan, empty, setup)
        played = play(job, plan, empty, progress_line, n_jobs=n_jobs, executor=executor, saver=saver)
        exact = None if played.stop == "interrupted" else _exact_success(setup)

    notes = [*setup.notes, *played.notes, *_seed_notes(job, played.tally)]
    cert = conclude(plan, played.tally, played.stop, run.after(setup), notes, job.spec)
    arguments = {"agent": setup.policy, "env": env, **env_options}
    live = Live(job.spec, arguments, evidence_of(setup, played.tally), played.tally.details, job.view)
    cert = replace(cert, exact=exact, skipped=skipped, live=live)
    if played.tally.logging and played.stop != "interrupted":
        return with_estimate(cert)
    return cert


def _seed_notes(job: Job, tally: Tally) -> list[str]:
    """A warning if every episode was the same because the env does not follow its seed."""
    check = job.supervisor.state_check
    if not tally.identical or check is None or check.follows_seed:
        return []
    return [
        "The environment ignores its seed, or has no randomness, so every episode was the same one. To ask about more "
        "than that episode, draw from self.np_random after super().reset(seed=seed), or give starts=."
    ]


def _why_no_estimate(setup: Setup) -> str | None:
    """The reason to skip the estimate, if some part of the observation is an image."""
    fields = setup.job.batch.layout.fields
    if any(len(part.shape) > 2 or (len(part.shape) == 2 and part.dtype == "uint8") for part in fields):
        return (
            "The observation is an image, not a state. Pass state=, a function from observations and info to the state."
        )
    return None


def _exact_success(setup: Setup) -> tuple[float, float] | None:
    """The value of ``Certificate.exact``: it needs a finite env, and an agent without memory."""
    job = setup.job
    env = setup.source.env
    layout = job.batch.layout
    starts = job.starts
    is_finite = layout.size == 1 and layout.discrete.all() and not (starts and starts.states is None)
    if job.conditions:
        return None  # the table is that of the nominal env
    if env is None or not is_finite or job.schedule.new_instances or job.schedule.agent_calls == "episode":
        return None
    from safegym.tabular import exact_success

    assert job.spec is not None
    return exact_success(env, setup.policy, job.spec, starts=starts.states if starts else None)
