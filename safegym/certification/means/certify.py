"""Bounds on the mean of an episode's total, such as a cost or a return, and on the mean of its worst episodes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from safegym.arguments import checks_option_names
from safegym.certification.means.bound import MeanBound
from safegym.certification.means.question import Question, verdict_of
from safegym.certification.means.totals import Totals
from safegym.certification.rounding import percent
from safegym.certification.running.plan import DEFAULT_EPISODES, Plan
from safegym.certification.running.record import RunRecord
from safegym.rollouts import Setup, Workers, prepare
from safegym.rollouts.identical_episodes import common_signature
from safegym.rollouts.progress import Progress
from safegym.rollouts.sources.setters import Setter
from safegym.specs import Outcome, ReachAvoid

_ADVISED_TAIL_EPISODES = 50
"""With this many episodes in the tail, the unseen end of the range weighs about 7% in the bound."""


@checks_option_names()
def certify_mean(
    agent: Any,
    env: Any = None,
    term: str = 'info["cost"]',
    *,
    horizon: int,
    maximum: float,
    minimum: float = 0.0,
    budget: float | None = None,
    at_least: float | None = None,
    tail: float | None = None,
    episodes: int = DEFAULT_EPISODES,
    confidence: float = 0.95,
    seed: int | None = 0,
    n_jobs: int | None = None,
    executor: Any = None,
    progress: bool | None = None,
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
    episode_timeout: float | None = None,
) -> MeanBound:
    """Bound the mean of ``term``, summed over an episode's first ``horizon`` steps or until it terminates.

    Args:
        agent: As for ``certify``.
        env: As for ``certify``.
        term: What each step adds to the total, such as ``"reward"``.
        horizon: The number of steps.
        maximum: The largest total that any episode could have. No sample can bound a mean without the range.
        minimum: The smallest total that any episode could have.
        budget: Certify that the mean is at most this.
        at_least: Certify that the mean is at least this. With ``budget`` too, both must hold.
        tail: Bound the mean of this share of episodes, the conditional value at risk: the lowest totals with
            ``at_least``, the highest with ``budget``. It needs exactly one of the two.
        episodes: Run exactly this many.
        confidence: The probability that each bound holds.
        seed: It alone fixes the result, whatever the workers.
        n_jobs: The number of processes. By default, other cores join a run that proves long.
        executor: A ``concurrent.futures`` executor or a Dask client.
        progress: Whether to show progress on standard error; by default, on a terminal.
        starts: Replaces the env's start distribution, as for ``certify``.
        set_state: ``set_state(env, state)`` puts the unwrapped env into a start, and returns its observation.
        env_kwargs: Keywords for making the env.
        wrappers: Applied to the env, the innermost first.
        vary: Parameters that are drawn anew for each episode, by name: a keyword of the env's constructor, an
            attribute of the env, or one of the next three. Each is ``(low, high)``, a list, or a SciPy distribution.
        sensor_noise: The standard deviation of Gaussian noise on what the agent sees, for all columns or for each.
        action_noise: The same for its actions. On discrete actions, the probability of a random one.
        action_delay: The steps by which each action is applied late.
        deterministic: Whether an SB3 agent takes its likeliest action, or samples one.
        vecnormalize: The observation statistics of an SB3 agent. ``None`` looks for them; ``False`` uses none.
        frame_stack: The ``n_stack`` of the ``VecFrameStack`` used in training.
        trust: Whether code from the agent's files may run.
        episode_timeout: Seconds after which an episode that hangs is given up. It counts as undecided.

    Returns:
        The bounds, and a verdict if there is a limit.

    Raises:
        SafeGymError: If an argument is wrong, an episode raises, or a total is NaN or outside the range.
    """
    plan = Plan.of(None, confidence, episodes, None)
    question = Question.of(minimum=minimum, maximum=maximum, at_least=at_least, budget=budget, tail=tail)
    # This spec always holds. It is there so that its monitor sums the term, and ends episodes at the horizon.
    spec = ReachAvoid(f"total({term}) <= inf", horizon=horizon, on_termination="success")
    setup = prepare(
        agent,
        env,
        spec,
        seed=seed,
        purpose="certify",
        starts=starts,
        set_state=set_state,
        env_kwargs=env_kwargs,
        wrappers=wrappers,
        vary=vary,
        sensor_noise=sensor_noise,
        action_noise=action_noise,
        action_delay=action_delay,
        deterministic=deterministic,
        vecnormalize=vecnormalize,
        frame_stack=frame_stack,
        trust=trust,
        episode_timeout=episode_timeout,
    )
    job = setup.job

    def attempt() -> tuple[Totals, list[str]]:
        totals = Totals(question, episodes=plan.total, horizon=spec.horizon)
        signature: str | None = ""
        with closing(Workers(job, n_jobs=n_jobs, executor=executor)) as workers:
            for _, result in workers.run(job.blocks(plan.total), plan.total):
                outermost = list(result.totals.values())[-1]  # the term may hold totals of its own
                totals.add(outermost, result.outcome == Outcome.SUCCESS)
                signature = common_signature(signature, result.signature)
                progress_line.update(partial("{:,} of {:,} episodes".format, totals.episodes, plan.total))
        if signature and plan.total > 1:
            return totals, [*workers.notes, f"All {plan.total:,} episodes were the same episode."]
        return totals, workers.notes

    with closing(job), closing(Progress(progress)) as progress_line:
        run = RunRecord.of(setup, plan)
        totals, notes = job.retrying(attempt)
    lower, upper = totals.bounds(plan.alpha)
    has_tail_mean = question.tail is not None and totals.undecided < totals.episodes
    return MeanBound(
        verdict=verdict_of(lower, upper, at_least=question.at_least, budget=question.budget),
        lower=lower,
        upper=upper,
        mean=totals.mean(),
        episodes=totals.episodes,
        undecided=totals.undecided,
        term=term,
        budget=question.budget,
        confidence=plan.confidence,
        notes=(*setup.notes, *notes, *_tail_notes(question.tail, plan)),
        at_least=question.at_least,
        tail=question.tail,
        tail_mean=totals.mean(question.tail) if has_tail_mean else None,
        horizon=spec.horizon,
        minimum=question.minimum,
        maximum=question.maximum,
        histogram=totals.histogram(),
        run=_record(run, setup),
    )


def _tail_notes(tail: float | None, plan: Plan) -> list[str]:
    """With too few episodes, all of them could miss a tail that lies at the worst end of the range."""
    if tail is None or (1 - tail) ** plan.total <= plan.alpha:
        return []
    advised = math.ceil(_ADVISED_TAIL_EPISODES / tail)
    return [
        f"A sample of {plan.total:,} may miss a tail of {percent(tail)} altogether, so no method can certify it. "
        f"Run {advised:,} episodes or more."
    ]


def _record(run: RunRecord, setup: Setup) -> RunRecord:
    """The run as it ended. Of a list of starts it keeps the count, since nothing plays these episodes again."""
    states = (run.starts or {}).get("states", ())
    if len(states) > 1:
        run = replace(run, starts={"count": len(states)})
    return run.after(setup)
