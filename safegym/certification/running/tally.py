"""What a run has seen so far. Its size does not grow with the number of episodes."""

from __future__ import annotations

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from safegym.rollouts import Block, Episodes, Failure
from safegym.rollouts.identical_episodes import common_signature
from safegym.rollouts.samples import Samples
from safegym.specs import Findings, Outcome
from safegym.transitions import Transitions

KEPT_FAILURES = 20
"""The failing episodes that a certificate holds in full."""
KEPT_STARTS = 100_000
"""The episodes whose start, outcome and details are kept, for the table and the envelope."""
SAMPLED_EPISODES = 20_000
"""The episodes from which states are sampled, for the safety map."""
LOGGED_STEPS = 30_000
"""The transitions that are logged, for learning the dynamics."""
KEPT_NUMBERS = 2**23
"""The most numbers of state in the kept starts, and again in the log."""


class Details(NamedTuple):
    """``(n,)`` each: the step at which an episode ended, why, its sum of rewards, and its margin."""

    steps: np.ndarray
    reasons: np.ndarray
    returns: np.ndarray
    margins: np.ndarray


class ClauseCounts(NamedTuple):
    """Numbers of episodes, by the index of a clause or of a trigger.

    Attributes:
        failed: Those that failed each clause.
        fired: Those in which each trigger held at some step.
        traced: Those in which the triggers were looked for.
    """

    failed: Counter[int]
    fired: Counter[int]
    traced: int

    def plus(self, findings: Findings, count: int) -> ClauseCounts:
        """New counts that also cover the first ``count`` episodes of ``findings``."""
        failed = Counter(np.nonzero(findings.failed[:count])[1].tolist())
        fired = Counter(np.nonzero(findings.fired[:count])[1].tolist())
        return ClauseCounts(self.failed + failed, self.fired + fired, self.traced + int(findings.traced[:count].sum()))


@dataclass(frozen=True)
class Tally:
    """The episodes 0 to ``episodes - 1``. Adding makes a new tally, so Ctrl-C cannot leave one half changed."""

    size: int
    """The number of columns of a state."""
    logging: bool
    """Whether transitions and sampled states are kept for an estimate."""
    episodes: int = 0
    blocks: int = 0
    endings: Counter[tuple[int, int, str]] = field(default_factory=Counter)
    """How many episodes ended with each outcome, step and reason."""
    digest: str = ""
    """A running hash of each episode's outcome and length, in order."""
    failures: tuple[Failure, ...] = ()
    starts: tuple[np.ndarray, ...] = ()
    outcomes: tuple[np.ndarray, ...] = ()
    """Like ``starts`` and ``details``, it has an array for each of the first blocks."""
    logs: tuple[Transitions, ...] = ()
    counts: tuple[int, ...] = (0, 0, 0, 0)
    """The number of episodes with each ``Outcome``."""
    signature: str | None = ""
    """A hash of the one episode that all have been, or ``None`` once two differ."""
    samples: tuple[Samples, ...] = ()
    details: tuple[Details, ...] = ()
    clauses: ClauseCounts = field(default_factory=lambda: ClauseCounts(Counter(), Counter(), 0))

    @property
    def identical(self) -> bool:
        """Whether there are several episodes, and all had the same observations, actions and rewards."""
        return self.episodes > 1 and self.signature is not None

    @property
    def successes(self) -> int:
        return self.counts[Outcome.SUCCESS]

    @property
    def undecided(self) -> int:
        return self.counts[Outcome.UNDECIDED]

    def first_margins(self, most: int) -> np.ndarray:
        """``(n,)`` the margins of the first episodes, with n at most ``most``."""
        return np.concatenate([np.empty(0), *(part.margins for part in self.details)])[:most].copy()

    def log(self) -> Transitions | None:
        """The logged episodes, under their own numbers."""
        if not self.logs:
            return None
        log = Transitions.join(self.logs)
        log.episode = np.concatenate([part.episode for part in self.logs if part.episode is not None])
        return log

    def request(self, block: Block) -> Block:
        """Mark what a block should record, given the room that is left.

        Workers run ahead, so an older tally may make the request, and ask for too much. ``plus`` drops the excess.
        """
        return block._replace(
            log_steps=self._log_room(),
            failures=KEPT_FAILURES - len(self.failures),
            keep_starts=block.first < min(KEPT_STARTS, KEPT_NUMBERS // self.size),
            keep_samples=self._takes_samples(block),
        )

    def _takes_samples(self, block: Block) -> bool:
        has_room = sum(part.states.size + part.memory.size for part in self.samples) < KEPT_NUMBERS
        return self.logging and has_room and block.first < min(SAMPLED_EPISODES, KEPT_NUMBERS // self.size)

    def _log_room(self) -> int:
        """How many more transitions are wanted."""
        wanted = min(LOGGED_STEPS, KEPT_NUMBERS // self.size) if self.logging else 0
        return max(wanted - sum(map(len, self.logs)), 0)

    def plus(self, block: Block, result: Episodes, count: int) -> Tally:
        """Add the next block.

        Args:
            block: The block that follows the episodes so far.
            result: What happened in it.
            count: How many of its episodes count, which is fewer than all if the run stops within it.

        Returns:
            A new tally.
        """
        outcome = result.outcome[:count]
        end = block.first + count
        hashed = self.digest.encode() + outcome.tobytes() + result.length[:count].astype("<i8").tobytes()
        failures = [failure for failure in result.failures if failure.episode < end]
        samples = [part.take(part.episodes < end) for part in result.samples if self._takes_samples(block)]
        details = []
        if result.returns is not None:
            columns = result.length, result.reason, result.returns, result.findings.margin
            details.append(Details(*(column[:count] for column in columns)))
        return Tally(
            size=self.size,
            logging=self.logging,
            episodes=end,
            blocks=block.number + 1,
            endings=self.endings + result.endings(count),
            digest=hashlib.sha256(hashed).hexdigest(),
            failures=(*self.failures, *failures)[:KEPT_FAILURES],
            starts=self.starts if result.starts is None else (*self.starts, result.starts[:count]),
            outcomes=self.outcomes if result.starts is None else (*self.outcomes, outcome),
            logs=(*self.logs, *self._logs_that_fit(result.logs, end)),
            counts=tuple((np.bincount(outcome, minlength=len(Outcome)) + self.counts).tolist()),
            signature=common_signature(self.signature, result.signature),
            samples=(*self.samples, *samples),
            details=(*self.details, *details),
            clauses=self.clauses.plus(result.findings, count),
        )

    def _logs_that_fit(self, logs: list[Transitions], end: int) -> list[Transitions]:
        """Cut new logs to the episodes before ``end``, and after the episode that fills the room."""
        room = self._log_room()
        kept = []
        for log in logs:
            assert log.episode is not None
            last_episode = log.episode[min(room, len(log)) - 1] if room > 0 else -1
            rows = int(log.episode.searchsorted(min(last_episode + 1, end)))
            if rows:
                kept.append(log if rows == len(log) else log.take(slice(rows)))
            room -= rows
        return kept
