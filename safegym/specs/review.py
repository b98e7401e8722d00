"""What is said of episodes beyond their outcomes: why they failed, and by what margin."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from safegym.specs.monitor import Outcome, Reading
from safegym.specs.sets import NEAREST_ZERO

DIVERGED = "diverged: the state is not finite"


@dataclass(frozen=True, eq=False)
class Violation:
    """How an episode violated a clause of a ``Spec``.

    Attributes:
        clause: Its name.
        triggered: The step at which the unmet obligation arose; ``None`` if the episode's trace was not kept.
        violated: The step whose state or action settled the failure.
        signals: For each test in the clause, by its text, the ``(steps + 1,)`` margins along the episode. A condition
            that reads ``info`` or ``env``, or has more than four tests, is one signal.
    """

    clause: str
    triggered: int | None
    violated: int
    signals: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        triggered = "" if self.triggered is None else f"triggered at step {self.triggered}, "
        return f"{triggered}violated at step {self.violated}"


@dataclass
class Findings:
    """What a review found out about n episodes, beyond their outcomes.

    Attributes:
        margin: ``(n,)`` robustness: at least 0 for a success, at most 0 for a failure, NaN if undecided or unknown.
        failed: ``(n, clauses)`` booleans: the named clauses that each failed.
        fired: ``(n, triggers)`` booleans: the conditions of ``implies`` that held at some step.
        traced: ``(n,)`` booleans: the episodes for which ``fired`` is known.
        clause_margins: ``(n, clauses)`` the robustness of each clause over the steps that were played, or NaN.
    """

    margin: np.ndarray
    failed: np.ndarray
    fired: np.ndarray
    traced: np.ndarray
    clause_margins: np.ndarray

    @classmethod
    def blank(cls, count: int, clauses: int = 0, triggers: int = 0) -> Findings:
        """Findings for ``count`` episodes of which nothing is known yet, with columns for the clauses and triggers."""
        failed = np.zeros((count, clauses), bool)
        fired = np.zeros((count, triggers), bool)
        return cls(np.full(count, np.nan), failed, fired, np.zeros(count, bool), np.full((count, clauses), np.nan))

    def put(self, first: int, part: Findings) -> None:
        """Overwrite the episodes from ``first`` on."""
        for name, values in vars(part).items():
            getattr(self, name)[first : first + len(values)] = values


class Review(ABC):
    """Collects every reading of a batch of episodes that began together, to explain their outcomes afterwards."""

    @abstractmethod
    def add(self, rows: np.ndarray, reading: Reading) -> None:
        """Record the next step.

        Args:
            rows: ``(n,)`` increasing numbers of the episodes that took the step.
            reading: The monitor's reading of those n episodes.
        """

    @abstractmethod
    def reasons(self, reading: Reading, indices: np.ndarray) -> list[str]:
        """Say why episodes failed, or are undecided.

        Args:
            reading: That of the step at which they ended.
            indices: ``(m,)`` their rows in the reading.

        Returns:
            m reasons.
        """

    @abstractmethod
    def findings(self, outcome: np.ndarray) -> Findings:
        """Compute the margins, failed clauses and triggers, once every episode has ended.

        Args:
            outcome: ``(count,)`` final ``Outcome`` values.

        Returns:
            The findings of all ``count`` episodes.
        """

    def violation(self, row: int) -> Violation | None:
        """The first named clause that an episode failed, if there is one."""
        return None


def signed_by_outcome(margin: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """``(n,)`` margins that agree with the outcomes.

    Where a termination or a divergence overruled the conditions, no change in their numbers would alter the verdict,
    so the margin is infinite.
    """
    sign = np.where(outcome == Outcome.SUCCESS, 1.0, -1.0)
    margin = np.where(margin * sign < 0, sign * np.inf, margin)
    margin[np.abs(margin) <= NEAREST_ZERO] = 0.0
    margin[outcome == Outcome.UNDECIDED] = np.nan
    return margin
