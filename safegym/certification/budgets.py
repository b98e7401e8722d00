"""Bounds on the mean of an episode's total, such as a cost or a return, and on the mean of its worst episodes."""

from __future__ import annotations

import math
from contextlib import closing
from dataclasses import replace
from typing import Any

from safegym.certification.means.bound import MeanBound
from safegym.certification.means.question import Question, verdict_of
from safegym.certification.means.totals import Totals
from safegym.certification.record import Run
from safegym.certification.running.plan import DEFAULT_EPISODES, Plan
from safegym.certification.wording import percent
from safegym.rollouts import Setup, Workers, prepare
from safegym.rollouts.identical_episodes import common_signature
from safegym.rollouts.progress import Progress
from safegym.specs import Outcome, ReachAvoid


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
    **options: Any,
) -> MeanBound:
    """Bound the mean of ``term``, summed over an episode's first ``horizon`` steps or until it terminates.

    Args:
        agent: As for ``certify``.
        env: As for ``certify``.
        term: What each step adds to the total, such as ``"reward"``.
        horizon: The number of steps.
        maximum: The largest total that any episode could have. No sample can bound a mean without the range.
        minimum: The least.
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
        **options: Those of ``certify`` for the env and the agent, and ``episode_timeout``.

    Returns:
        The bounds, and a verdict if there is a limit.

    Raises:
        SafeGymError: If an argument is wrong, an episode raises, or a total is NaN or outside the range.
    """
    plan = Plan.of(None, confidence, episodes, None)
    question = Question.of(minimum=minimum, maximum=maximum, at_least=at_least, budget=budget, tail=tail)
    spec = ReachAvoid(f"total({term}) <= inf", horizon=horizon, on_termination="success")
    setup = prepare(agent, env, spec, seed=seed, purpose="certify", **options)
    job = setup.job

    def attempt() -> tuple[Totals, list[str]]:
        totals = Totals(question, episodes=plan.total, horizon=spec.horizon)
        signature: str | None = ""
        with closing(Workers(job, n_jobs=n_jobs, executor=executor)) as workers:
            for _, result in workers.run(job.blocks(plan.total), plan.total):
                outermost = list(result.totals.values())[-1]  # the term may hold totals of its own
                totals.add(outermost, result.outcome == Outcome.SUCCESS)
                signature = common_signature(signature, result.signature)
                line.update(f"{totals.episodes:,} of {plan.total:,} episodes".__str__)
        if signature and plan.total > 1:
            return totals, [*workers.notes, f"All {plan.total:,} episodes were the same episode."]
        return totals, workers.notes

    with closing(job), closing(Progress(progress)) as line:
        run = Run.of(setup, plan)
        totals, notes = job.retrying(attempt)
    lower, upper = totals.bounds(plan.risk)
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
    if tail is None or (1 - tail) ** plan.total <= plan.risk:
        return []
    advised = math.ceil(50 / tail)  # the unseen end of the range then weighs about 7% in the bound
    return [
        f"A sample of {plan.total:,} may miss a tail of {percent(tail)} altogether, so no method can certify it. "
        f"Run {advised:,} episodes or more."
    ]


def _record(run: Run, setup: Setup) -> Run:
    """The run as it ended. Of a list of starts it keeps the count, since nothing plays these episodes again."""
    states = (run.starts or {}).get("states", ())
    if len(states) > 1:
        run = replace(run, starts={"count": len(states)})
    return run.after(setup)
