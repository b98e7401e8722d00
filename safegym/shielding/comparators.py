"""Decides whether an embedding really shows that the agent's action is worse than a replacement.

An estimated risk counts the probability that leaves the log's support as failure. That suits an action which the
shield chooses, but it says nothing against the agent's. The *known risk* of an action leaves that probability out.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from safegym.embedding import Maximal
from safegym.embedding.learning.counts import Counts
from safegym.embedding.learning.ensemble import ENSEMBLE_SIZE
from safegym.embedding.safety import SUCCESS, UNDECIDED, UNKNOWN
from safegym.embedding.solvers.finite import CountedValues
from safegym.embedding.solvers.iteration import FittedValues
from safegym.embedding.solvers.lattice import Lattice
from safegym.embedding.solvers.lookahead import Lookahead, strata
from safegym.embedding.solvers.process import SHORT, Process
from safegym.embedding.solvers.table import Backup, interpolate
from safegym.frames import Frame, thinned
from safegym.rollouts.seeds import stream
from safegym.specs import Outcome

STANDARD_ERRORS = 2.0
"""A difference of risks must exceed this many: about 98% confidence, one-sided."""
GRID_ERROR = (0.001, 0.1)
"""The absolute and the relative error allowed for a risk from dynamic programming, which is close to optimal."""
FITTED_ERROR = (0.01, 3.0)
"""The same for a fitted policy. It may fail where the agent would not, so it must cut the risk to a quarter."""
GRID_SIDE = 32
"""Of the grid that splits a risk into failure and unknown. That ratio varies slowly, and the grid adds to the setup."""
GRID_DRAWS = 8
COUNT_DRAWS = 256
"""The next states that are drawn for each state and action: ``GRID_DRAWS`` on that grid, and these for counts."""
WARM_UP_ROWS = 4096
"""Enough logged steps to meet each regime of the dynamics."""


class Comparator(ABC):
    """Compares the agent's action with a replacement. A state is one open product state; actions are ``(1, m)``."""

    error: tuple[float, float]
    """The absolute and the relative error of the solver's risks."""
    keeps_slack: bool = True
    """Whether a shield in control may still let the agent spend slack.

    Over a long horizon, a careless agent would stay at the edge of what a network takes to be safe until it met an
    error. On one CartPole log that failed 21% of the episodes, and none without slack.
    """

    @abstractmethod
    def known_risk(self, state: np.ndarray, step: int, action: np.ndarray) -> float:
        """The probability of failing within the log's support, if the maximal policy acts after this action."""

    @abstractmethod
    def sampling_error(self, state: np.ndarray, step: int, action: np.ndarray, other: np.ndarray) -> float:
        """The standard error, due to the finite log, of the known risk of ``action`` less the risk of ``other``."""

    def shows_safer(
        self, state: np.ndarray, step: int, action: np.ndarray, other: np.ndarray, risks: tuple[float, float]
    ) -> bool:
        """Whether ``other`` is safer than ``action``, even if all that is unknown favours ``action``.

        Args:
            state: ``(1, d)``.
            step: The step of the episode.
            action: ``(1, m)``, the agent's.
            other: ``(1, m)``, the replacement.
            risks: The known risk of ``action``, and the whole risk of ``other``.

        Returns:
            Whether the difference exceeds the solver's error and the sampling error together.
        """
        known, replacement = risks
        absolute, relative = self.error
        # Control is taken if known - replacement > absolute + relative * replacement + 2 standard errors.
        gain = known - replacement - (absolute + relative * replacement)
        return gain > 0 and gain > STANDARD_ERRORS * self.sampling_error(state, step, action, other)


@dataclass(frozen=True)
class EnsembleComparator(Comparator):
    """For continuous states. The ensemble's members differ in the next step, and share the values after it."""

    success: Lookahead
    failure: Lookahead
    error: tuple[float, float]
    keeps_slack: bool = True

    def known_risk(self, state: np.ndarray, step: int, action: np.ndarray) -> float:
        return self.failure(state, step, action).item()

    def sampling_error(self, state: np.ndarray, step: int, action: np.ndarray, other: np.ndarray) -> float:
        gains = []
        for member in range(ENSEMBLE_SIZE):
            known = replace(self.failure, member=member)(state, step, action).item()
            success = replace(self.success, member=member)(state, step, other).item()
            gains.append(known - (1 - success))
        return float(np.std(gains, ddof=1))


@dataclass(frozen=True)
class CountComparator(Comparator):
    """For finite states. The counts give the error, since a bootstrap sees none in a pair that was logged once."""

    counts: Counts
    maximal: Maximal
    failure: Lookahead
    error: tuple[float, float] = GRID_ERROR

    def known_risk(self, state: np.ndarray, step: int, action: np.ndarray) -> float:
        return self.failure(state, step, action).item()

    def sampling_error(self, state: np.ndarray, step: int, action: np.ndarray, other: np.ndarray) -> float:
        """The error of a difference of proportions, with a success and a failure added to each (Agresti-Caffo)."""
        actions = np.vstack([action, other])
        node = self.counts.nodes.find(self.failure.process.without_memory(state))
        pairs = node * len(self.counts.choices) + self.counts.choices.find(actions)
        visits = np.diff(self.counts.starts).take(pairs, mode="clip")
        rates = (visits * self.maximal.values(state, step, actions)[:, 0] + 1) / (visits + 2)
        return float(np.sqrt((rates * (1 - rates) / (visits + 2)).sum()))


@dataclass(frozen=True)
class KernelComparator(Comparator):
    """For ``Classic``, which has no ensemble. Its weights are undefined far from the log, and every value is then 0."""

    maximal: Maximal
    error: tuple[float, float] = FITTED_ERROR

    def known_risk(self, state: np.ndarray, step: int, action: np.ndarray) -> float:
        shares = self.maximal.safety.each(state, step, action)[0, :, 0]  # type: ignore[attr-defined]
        return float(1 - shares[SUCCESS] - shares[UNKNOWN])

    def sampling_error(self, state: np.ndarray, step: int, action: np.ndarray, other: np.ndarray) -> float:
        return 0.0


def comparator_for(maximal: Maximal) -> Comparator:
    """The comparator that goes with the solver which found this maximal policy.

    What the model computes on first use is computed here. ``certify`` would otherwise see it appear inside a shielded
    env, and take it for state that one episode leaves to the next.
    """
    values = maximal.values
    if isinstance(values, FittedValues):
        _warm_up(values.success.process)
        is_short = maximal.safety.spec.horizon <= SHORT
        return EnsembleComparator(values.success, values.failure, FITTED_ERROR, keeps_slack=is_short)
    if isinstance(values, Lookahead):
        _warm_up(values.process)
        failure = replace(values, later=_GridFailure.of(maximal, values), counted=Outcome.FAILURE)
        return EnsembleComparator(values, failure, GRID_ERROR)
    if isinstance(values, CountedValues):
        _warm_up(values.process)
        return CountComparator(
            values.counts, maximal, Lookahead(values.process, values.failure, COUNT_DRAWS, Outcome.FAILURE)
        )
    return KernelComparator(maximal)


def _warm_up(process: Process) -> None:
    """Step every member of the ensemble once, so that whatever it builds on first use exists."""
    log = process.log
    assert log.actions is not None
    rows = thinned(np.arange(len(log)), WARM_UP_ROWS)
    frame = Frame(process.start(log.states[rows]), log.layout)
    for member in range(ENSEMBLE_SIZE):
        process.step(frame, log.actions[rows], np.full((2, 1, 1), 0.5), member)


@dataclass(frozen=True, eq=False)
class _GridFailure:
    """The maximal policy's known risk: the solver's risk, times the part that a coarser recursion finds known."""

    success: Lookahead
    lattice: Lattice
    known_part: np.ndarray
    """``(N, M + 1)`` ratios. The last node stands for all that lies outside the support."""

    @classmethod
    def of(cls, maximal: Maximal, success: Lookahead) -> _GridFailure:
        """Evaluate the maximal policy backwards in time on a coarse grid, keeping failure and unknown apart."""
        process = success.process
        spec = process.spec
        rng = np.random.default_rng(stream(process.seed, "known risk"))
        lattice = Lattice.over(process, GRID_SIDE, rng)
        nodes = lattice.states().astype(process.dtype)
        first_pairs = np.arange(len(nodes)) * len(maximal.actions)
        shares = np.zeros((len(nodes) + 1, 3))
        shares[-1, UNKNOWN] = 1
        known_part = np.zeros((spec.horizon, len(nodes) + 1), np.float32)
        for step in reversed(range(spec.horizon)):
            # Unless the sets change with time, all steps before the last have the same backup.
            if spec.time_varying or step >= spec.horizon - 2:
                backup = _backup(process, lattice, nodes, maximal.actions, step, rng)
            shares[:-1] = backup(shares)[first_pairs + maximal.policy.choose(nodes, step)]
            unknown = shares[:, UNKNOWN] + shares[:, UNDECIDED]
            # The floor keeps rounding from passing for an unknown risk.
            known_part[step] = np.clip(1 - unknown / np.maximum(1 - shares[:, SUCCESS], GRID_ERROR[0]), 0, 1)
        return cls(success, lattice, known_part)

    def __call__(self, states: np.ndarray, step: int) -> np.ndarray:
        return (1 - self.success.later(states, step)) * interpolate(self.lattice, self.known_part[step], states)


def _backup(
    process: Process, lattice: Lattice, nodes: np.ndarray, actions: np.ndarray, step: int, rng: np.random.Generator
) -> Backup:
    """One step from each pair of the nodes ``(M, d)`` and the actions ``(k, m)``. The action varies fastest."""
    before = Frame(np.repeat(nodes, len(actions), axis=0), process.log.layout, step)
    uniforms = strata(GRID_DRAWS, rng.random(len(before)))
    after, outcome, covered = process.step(before, np.tile(actions, (len(nodes), 1)), uniforms, 0)
    probabilities = np.repeat(covered / GRID_DRAWS, GRID_DRAWS)
    return Backup.of(lattice, np.arange(len(before) + 1) * GRID_DRAWS, probabilities, after.states, outcome)
