"""Bounds on the mean of an episode's total cost, as safe-RL benchmarks state their constraints."""

from __future__ import annotations

import math
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from safegym.certification.running.plan import DEFAULT_EPISODES, Plan, Verdict
from safegym.certification.wording import percent
from safegym.errors import ArgumentError
from safegym.rollouts import Episodes, Workers, prepare
from safegym.rollouts.progress import Progress
from safegym.rollouts.sameness import common_signature
from safegym.specs import Outcome, ReachAvoid
from safegym.stats.betting import anytime_lower
from safegym.storage.archive import Format

FORMAT = Format("safegym mean bound", 1)
_LEVELS = 2**14
"""Totals are rounded outwards to this many levels, which keeps memory flat."""


@dataclass(frozen=True, repr=False)
class MeanBound:
    """``lower`` and ``upper`` are one-sided bounds, each at ``confidence``, on the mean total of ``term``."""

    verdict: Verdict | None
    lower: float
    upper: float
    mean: float
    episodes: int
    undecided: int
    """Episodes that were cut short or diverged. They count as the maximum in ``upper``, the minimum in ``lower``."""
    term: str
    budget: float | None
    confidence: float
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {**FORMAT.stamp(), **asdict(self), "mean": None if math.isnan(self.mean) else self.mean}

    def __bool__(self) -> bool:
        return self.verdict in ("certified", None)

    def __repr__(self) -> str:
        head = f"{self.verdict.upper()} for a budget of {self.budget:g}. " if self.verdict else ""
        cut = f", {self.undecided:,} of them cut short" if self.undecided else ""
        claim = (
            f"{head}The mean total of {self.term} is at least {self.lower:.6g} and at most {self.upper:.6g}, each with "
            f"{percent(self.confidence)} confidence. It was {self.mean:.6g} over {self.episodes:,} episodes{cut}."
        )
        return "\n".join([claim, *self.notes])


def certify_mean(
    agent: Any,
    env: Any = None,
    term: str = 'info["cost"]',
    *,
    horizon: int,
    maximum: float,
    minimum: float = 0.0,
    budget: float | None = None,
    episodes: int = DEFAULT_EPISODES,
    confidence: float = 0.95,
    seed: int | None = 0,
    n_jobs: int | None = None,
    executor: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> MeanBound:
    """Bound the mean of ``term``, summed over an episode's first ``horizon`` steps or until it terminates.

    No sample can bound a mean without knowing the range, so ``minimum`` and ``maximum`` must hold for every possible
    total. The verdict is "certified" if the mean is at most ``budget``. The ``options`` are those of ``certify``.
    """
    plan = Plan.of(None, confidence, episodes, None)
    if not (math.isfinite(maximum - minimum) and minimum < maximum):
        raise ArgumentError(f"The totals are said to run from {minimum} to {maximum}. Give a finite range, low first.")
    spec = ReachAvoid(f"total({term}) <= inf", horizon=horizon, on_termination="success")
    setup = prepare(agent, env, spec, seed=seed, purpose="certify", **options)
    job = setup.job
    span = maximum - minimum

    def attempt() -> tuple[_Histograms, list[str]]:
        histograms = _Histograms(minimum, maximum)
        with closing(Workers(job, n_jobs=n_jobs, executor=executor)) as workers:
            for block, result in workers.run(job.blocks(plan.total), plan.total):
                histograms.add(result)
                line.update(f"{block.first + block.size:,} of {plan.total:,} episodes".__str__)
        return histograms, workers.notes

    with closing(job), closing(Progress(progress)) as line:
        found, worker_notes = job.retrying(attempt)
    below = found.below
    above = found.above
    undecided = found.undecided
    below[0] += undecided
    above[-1] += undecided
    lower = minimum + span * _lower(below, plan.risk)
    upper = maximum - span * _lower(above[::-1], plan.risk)
    verdict: Verdict | None = None
    if budget is not None:
        verdict = "certified" if upper <= budget else "refuted" if lower > budget else "inconclusive"
    notes = (*setup.notes, *worker_notes)
    if found.signature and plan.total > 1:
        notes += (f"All {plan.total:,} episodes were the same episode.",)
    mean = float(found.total) / (plan.total - undecided) if undecided < plan.total else math.nan
    return MeanBound(verdict, lower, upper, mean, plan.total, undecided, term, budget, confidence, notes)


class _Histograms:
    """The totals so far, rounded down in ``below`` and up in ``above``, each ``(_LEVELS + 1,)`` counts."""

    def __init__(self, minimum: float, maximum: float) -> None:
        self.minimum = minimum
        self.maximum = maximum
        self.below = np.zeros(_LEVELS + 1)
        self.above = np.zeros(_LEVELS + 1)
        self.total = 0.0
        self.undecided = 0
        self.signature: str | None = ""

    def add(self, result: Episodes) -> None:
        whole = result.outcome == Outcome.SUCCESS
        totals = list(result.totals.values())[-1][whole]
        shares = (totals - self.minimum) / (self.maximum - self.minimum)
        if (outside := totals[np.abs(shares - 0.5) > 0.5 + 1e-6]).size:
            raise ArgumentError(
                f"An episode's total was {outside[0]:g}, outside {self.minimum:g} to {self.maximum:g}. "
                "Give a minimum and a maximum that hold for every possible episode."
            )
        levels = shares.clip(0, 1) * _LEVELS
        self.below += np.bincount(np.floor(levels).astype(int), minlength=_LEVELS + 1)
        self.above += np.bincount(np.ceil(levels).astype(int), minlength=_LEVELS + 1)
        self.total += totals.sum()
        self.undecided += int((~whole).sum())
        self.signature = common_signature(self.signature, result.signature)


def _lower(counts: np.ndarray, risk: float) -> float:
    seen = np.flatnonzero(counts)
    return anytime_lower(seen / _LEVELS, counts[seen], risk)
