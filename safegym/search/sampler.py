"""Plays tapes within a budget, scores their episodes, and moves them by Markov chains that keep their distribution."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from safegym.rollouts import Block, Episodes, Workers
from safegym.rollouts.progress import Progress
from safegym.search.examples import RareFailure
from safegym.search.guides import Extremeness, Guide
from safegym.search.tape import Tape
from safegym.search.taped_job import TapedJob
from safegym.search.ways import BalancedMargin
from safegym.specs import Outcome

FAILED = -np.inf
"""The score of a failure. So every level holds all the failures, whatever the guide thinks of them."""
_ACCEPTANCE = 0.4
_STEP_SIZES = (0.01, 1.0)
_PRIOR_PROPOSALS = 4
"""The step size moves less after a round with few proposals."""


@dataclass
class Population:
    """n episodes.

    Attributes:
        tape: Their random numbers.
        scores: ``(n,)``, or ``FAILED``.
        running: ``(n, steps)`` the least score up to each step, for a guide that scores states; else no columns.
        repetition: ``(n,)`` the independent repetition that each belongs to.
    """

    tape: Tape
    scores: np.ndarray
    running: np.ndarray
    repetition: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, rows: np.ndarray) -> Population:
        return Population(self.tape.take(rows), self.scores[rows], self.running[rows], self.repetition[rows])

    @classmethod
    def join(cls, parts: Sequence[Population], rng: np.random.Generator) -> Population:
        columns = ([getattr(part, name) for part in parts] for name in ("scores", "running", "repetition"))
        return cls(Tape.join([part.tape for part in parts], rng), *map(np.concatenate, columns))


class Sampler:
    """The episodes of one estimate or one search.

    Args:
        workers: They play a ``TapedJob``.
        guide: The kind of that job's step score. With ``None``, the first episodes decide.
        budget: The most episodes.
        kept_failures: How many failures to keep as examples.
        counts_undecided: Whether an undecided episode counts as a failure.
        arguments: Those of ``prepare``, with which a failure is repeated.
        rng: The source of all the tapes.
        progress_line: Shows the progress.

    Attributes:
        episodes: How many have been played.
        undecided: How many of those were undecided.
        has_varied: Whether any two of them had different outcomes, margins, scores or extreme states.
        failures: The examples, in the order in which they were found.
        step_size: s of the next ``Tape.perturbed``.
    """

    def __init__(
        self,
        workers: Workers,
        guide: Guide | None,
        *,
        budget: int,
        kept_failures: int,
        counts_undecided: bool,
        arguments: Mapping[str, Any],
        rng: np.random.Generator,
        progress_line: Progress,
    ) -> None:
        assert isinstance(workers.job, TapedJob)
        self.job = workers.job
        self.guide = guide
        self.budget = budget
        self.kept_failures = kept_failures
        self.rng = rng
        self.episodes = 0
        self.undecided = 0
        self.has_varied = False
        self.failures: list[RareFailure] = []
        self.step_size = 0.6
        self._workers = workers
        self._counts_undecided = counts_undecided
        self._arguments = arguments
        self._progress_line = progress_line
        self._blocks = 0
        self._balanced: BalancedMargin | None = None
        self._extremeness: Extremeness | None = None
        self._first_summary: np.ndarray | None = None

    @property
    def left(self) -> int:
        """The episodes that may still be played."""
        return self.budget - self.episodes

    def play(self, tape: Tape, repetition: np.ndarray | None = None) -> Population:
        """Play and score the episodes of a tape. The first call chooses the guide, if that is still open."""
        return self.scored(self.results_of(tape), repetition)

    def results_of(self, tape: Tape) -> list[Episodes]:
        """Play the episodes of a tape, block by block."""
        width = self.job.batch.width
        wanted = max(self.kept_failures - len(self.failures), 0)
        blocks = []
        for offset in range(0, tape.count, width):
            part = tape.take(slice(offset, offset + width))
            first = self.episodes + offset
            blocks.append(Block(self._blocks, first, part.count, failures=wanted, keep_starts=True, inputs=part))
            self._blocks += 1
        results = []
        for block, result in self._workers.run(blocks, self.budget):
            self.episodes += block.size
            self.undecided += int((result.outcome == Outcome.UNDECIDED).sum())
            for failure in result.failures[: max(self.kept_failures - len(self.failures), 0)]:
                own = result.outputs.tape.take(np.array([failure.episode - block.first]))
                self.failures.append(RareFailure.of(failure, own, self.job, self._arguments))
            results.append(result)
            self._progress_line.update(partial("{:,} of {:,} episodes".format, self.episodes, self.budget))
        return results

    def scored(self, results: list[Episodes], repetition: np.ndarray | None = None) -> Population:
        """The population of played episodes, which all belong to repetition 0 unless ``(n,)`` others are given."""
        outcome = np.concatenate([result.outcome for result in results])
        running = np.concatenate([result.outputs.running for result in results])
        margins = np.vstack([_margins_of(result) for result in results])
        extremes = np.concatenate([result.outputs.extremes for result in results])
        if not self.has_varied:
            summaries = np.nan_to_num(np.column_stack([outcome, margins, extremes, running]))
            self._first_summary = summaries[0] if self._first_summary is None else self._first_summary
            self.has_varied = bool((summaries != self._first_summary).any())
        if self.guide is None:
            self._choose_guide(margins[outcome == Outcome.SUCCESS], extremes)
        if self.guide == "margin":
            assert self._balanced is not None
            scores = np.where(outcome == Outcome.SUCCESS, self._balanced(margins), np.inf)
        elif self.guide == "extremes":
            assert self._extremeness is not None
            scores = self._extremeness(extremes)
        else:
            scores = running[:, -1].astype(float)
        largest = float(np.finfo(np.float32).max)
        scores = np.nan_to_num(scores, nan=np.inf, posinf=np.inf, neginf=-largest)
        has_failed = (outcome > Outcome.SUCCESS) if self._counts_undecided else (outcome == Outcome.FAILURE)
        tape = Tape.join([result.outputs.tape for result in results], self.rng)
        repetition = np.zeros(len(outcome), int) if repetition is None else repetition
        return Population(tape, np.where(has_failed, FAILED, scores), running, repetition)

    def provisional_scores(self, results: list[Episodes]) -> np.ndarray:
        """``(n,)`` scores of episodes that are still too few to choose the guide."""
        guide = self.guide
        scores = self.scored(results).scores
        self.guide = guide
        return scores

    def _choose_guide(self, margins: np.ndarray, extremes: np.ndarray) -> None:
        """The margins lead if they differ among the first episodes that succeeded."""
        self._balanced = BalancedMargin(margins) if len(margins) else None
        self._extremeness = Extremeness(extremes)
        self.guide = "margin" if self._balanced is not None and len(self._balanced.columns) else "extremes"

    def moved(self, chains: Population, level: float, *, may_split: bool) -> Population:
        """One Metropolis step of each chain, which keeps the distribution of episodes whose score is at most ``level``.

        A proposal perturbs the whole tape. Where states are scored and it ``may_split``, it keeps an episode up to
        the step at which it reached the level, and draws the rest anew. That is a stopping time, so it is always
        accepted.
        """
        steps = self._split_steps(chains, level) if may_split else None
        splits = steps is not None
        if steps is not None:
            tape = chains.tape.redrawn_after(steps, self.rng)
        else:
            tape = chains.tape.perturbed(self.step_size, self.rng)
        proposed = self.play(tape, chains.repetition)
        is_accepted = proposed.scores <= level
        if not splits:
            weight = len(chains) / (len(chains) + _PRIOR_PROPOSALS)
            self.step_size = float(
                np.clip(self.step_size * np.exp(weight * (is_accepted.mean() - _ACCEPTANCE)), *_STEP_SIZES)
            )
        both = Population.join([chains, proposed], self.rng)
        return both.take(np.arange(len(chains)) + len(chains) * is_accepted)

    def _split_steps(self, chains: Population, level: float) -> np.ndarray | None:
        """``(n,)`` the last step that each chain keeps, or ``None`` if most splits would repeat their episodes."""
        last_step = chains.running.shape[1] - 1
        if last_step < 0:
            return None
        if level == FAILED:  # only a search goes on from failures, and it needs no distribution
            return self.rng.integers(np.maximum(chains.running.argmin(axis=1), 1))
        has_reached = chains.running <= level
        # One that has failed without reaching the level is kept whole.
        steps = np.where(has_reached.any(axis=1), has_reached.argmax(axis=1), last_step)
        return steps if np.median(steps) < last_step else None


def _margins_of(result: Episodes) -> np.ndarray:
    """``(n, k)``: the spec's margin, and then that of each way to fail."""
    return np.column_stack([result.findings.margin, result.findings.clause_margins, result.outputs.ways])
