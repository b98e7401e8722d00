"""Measures the policy that would be deployed, and moves the Lagrange multiplier towards the risk that is aimed at."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from safegym.policies import Policy
from safegym.rollouts import Block, Job
from safegym.rollouts.sources.copies import CopiesBatch
from safegym.specs import Outcome
from safegym.specs.following import Follower

_FIRST_BLOCK = 32
_CERTIFYING_STEPS = {"plain": 1_500_000, "batched": 30_000_000}
"""About how many env steps one try at a certificate may take."""
_MOST_EPISODES = 60_000
_EVIDENCE = 24
"""The product of episodes and Kullback-Leibler divergence with which a try nearly always certifies."""
_AIM_RANGE = (0.4, 0.8)
"""The least and the greatest aim, as shares of the allowed risk."""
_LARGEST_FACTOR = 2.0
"""One update changes the multiplier by at most this factor."""


class Measurement(NamedTuple):
    """What some episodes of a frozen policy gave.

    Attributes:
        episodes: How many there were.
        failures: Those that failed or were undecided.
        total_return: The sum of their returns, steps after a failure included.
        squared_return: The sum of the squares of those returns.
        steps: The env steps that they took.
        late: Those of the failures that came at the horizon.
    """

    episodes: int = 0
    failures: int = 0
    total_return: float = 0.0
    squared_return: float = 0.0
    steps: int = 0
    late: int = 0

    @property
    def risk(self) -> float:
        return self.failures / self.episodes

    @property
    def mean_return(self) -> float:
        return self.total_return / self.episodes

    @property
    def return_deviation(self) -> float:
        return math.sqrt(max(self.squared_return / self.episodes - self.mean_return**2, 0))

    def plus(self, other: Measurement) -> Measurement:
        """The measurement of both sets of episodes."""
        return Measurement._make(mine + theirs for mine, theirs in zip(self, other, strict=True))


def measure(job: Job, policy: Policy, purpose: str, length: int, *, episodes: int, failures: int) -> Measurement:
    """Play whole episodes of a frozen policy. They only guide training, and no bound uses them.

    Args:
        job: It has the env, the spec, the starts and the conditions.
        policy: The agent.
        purpose: Names the random streams.
        length: The step at which an episode is cut off.
        episodes: The most to play.
        failures: It stops after the block in which this many have failed.
    """
    assert job.spec is not None
    spec = job.spec
    job = replace(job, policy=policy, spec=None, limit=length, purpose=purpose)
    found = Measurement()
    number = 0
    while found.episodes < episodes and found.failures < failures:
        least = _FIRST_BLOCK if isinstance(job.batch, CopiesBatch) else job.batch.width // 4
        size = min(max(found.episodes, least), episodes - found.episodes)
        follower = Follower(spec, size)
        returns = np.zeros(size)
        steps = 0
        with job.waves(Block(number, found.episodes, size), checked=False) as waves:
            for offset, timesteps in waves:
                for timestep in timesteps:
                    rows = offset + timestep.rows
                    frame = timestep.frame
                    follower.advance(rows, frame, np.full(len(rows), frame.step))
                    if frame.reward is not None:
                        returns[rows] += np.nan_to_num(frame.reward, posinf=0, neginf=0)
                        steps += len(rows)
        failed = int((follower.verdict != Outcome.SUCCESS).sum())
        late = int(follower.is_late.sum())
        found = found.plus(Measurement(size, failed, float(returns.sum()), float(returns @ returns), steps, late))
        number += 1
    return found


@dataclass(frozen=True)
class Budget:
    """How many episodes a certificate can afford, and so how near to the threshold training may aim.

    Attributes:
        allowed: The largest risk, 1 − threshold.
        episodes: The most for one try at a certificate.
    """

    allowed: float
    episodes: int

    @classmethod
    def of(cls, job: Job, threshold: float, mean_length: float, max_episodes: int | None) -> Budget:
        """The budget for episodes of this mean length. ``max_episodes`` is the user's, which takes its place."""
        allowed = 1 - threshold
        steps = _CERTIFYING_STEPS["plain" if isinstance(job.batch, CopiesBatch) else "batched"]
        affordable = min(steps / max(mean_length, 1), _MOST_EPISODES)
        return cls(allowed, max_episodes or int(max(affordable, 4 * _EVIDENCE / allowed)))

    @property
    def aim(self) -> float:
        """The risk at which these episodes nearly always certify, by KL(p, δ) ≈ (δ − p)² / 2 δ (1 − δ)."""
        gap = math.sqrt(2 * self.allowed * (1 - self.allowed) * _EVIDENCE / self.episodes)
        return self.allowed * float(np.clip(1 - gap / self.allowed, *_AIM_RANGE))

    @property
    def certifiable(self) -> float:
        """The highest risk that is worth a try: a third of the way from the aim to the limit."""
        return self.aim + (self.allowed - self.aim) / 3


def next_multiplier(multiplier: float, measured: Measurement, aim: float, rate: float) -> float:
    """One step of dual ascent on log λ: λ ← λ (risk / aim) ** rate.

    Half a failure is added to both counts, so that a measurement with no failure moves λ by a finite step.
    """
    ratio = (measured.failures + 0.5) / (aim * measured.episodes + 0.5)
    return multiplier * float(np.clip(ratio**rate, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR))
