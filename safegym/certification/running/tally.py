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
KEPT_STARTS = 100_000
SAMPLED_EPISODES = 20_000
LOGGED_STEPS = 30_000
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
        """With the first ``count`` episodes of the findings."""
        failed = Counter(np.nonzero(findings.failed[:count])[1].tolist())
        fired = Counter(np.nonzero(findings.fired[:count])[1].tolist())
        return ClauseCounts(self.failed + failed, self.fired + fired, self.traced + int(findings.traced[:count].sum()))


@dataclass(frozen=True)
class Tally:
    """The episodes 0 to ``episodes - 1``. Adding makes a new tally, so Ctrl-C cannot leave one half changed."""

    size: int
    """Of a state."""
    logging: bool
    episodes: int = 0
    blocks: int = 0
    endings: Counter[tuple[int, int, str]] = field(default_factory=Counter)
    """How many episodes ended with each outcome, step and reason."""
    digest: str = ""
    """Of each episode's outcome and length, in order."""
    failures: tuple[Failure, ...] = ()
    starts: tuple[np.ndarray, ...] = ()
    outcomes: tuple[np.ndarray, ...] = ()
    """Of the episodes whose starts are kept."""
    logs: tuple[Transitions, ...] = ()
    counts: tuple[int, ...] = (0, 0, 0, 0)
    """By ``Outcome``."""
    signature: str | None = ""
    """A hash of the one episode that all have been, or ``None`` once two differ."""
    samples: tuple[Samples, ...] = ()
    details: tuple[Details, ...] = ()
    """Of the episodes whose starts are kept."""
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
        """Those of the first episodes, up to ``most``."""
        return np.concatenate([np.empty(0), *(part.margins for part in self.details)])[:most].copy()

    def log(self) -> Transitions | None:
        """The logged episodes, under their own numbers."""
        if not self.logs:
            return None
        log = Transitions.join(self.logs)
        log.episode = np.concatenate([part.episode for part in self.logs if part.episode is not None])
        return log

    def request(self, block: Block) -> Block:
        """The block, asking for what is still wanted. An earlier tally asks for more, which ``plus`` leaves out."""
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
        wanted = min(LOGGED_STEPS, KEPT_NUMBERS // self.size) if self.logging else 0
        return max(wanted - sum(map(len, self.logs)), 0)

    def plus(self, block: Block, result: Episodes, count: int) -> Tally:
        """With the first ``count`` episodes of the next block."""
        outcome, end, room = result.outcome[:count], block.first + count, self._log_room()
        logs = []
        for log in result.logs:
            assert log.episode is not None
            last = log.episode[min(room, len(log)) - 1] if room > 0 else -1  # so that episodes stay whole
            rows = int(log.episode.searchsorted(min(last + 1, end)))
            logs += [log if rows == len(log) else log.take(slice(rows))] if rows else []
            room -= rows
        trace = self.digest.encode() + outcome.tobytes() + result.length[:count].astype("<i8").tobytes()
        kept = result.starts is not None
        samples = [part.take(part.episodes < end) for part in result.samples if self._takes_samples(block)]
        details = []
        if result.returns is not None:
            columns = result.length, result.reason, result.returns, result.findings.margin
            details.append(Details(*(column[:count] for column in columns)))
        return Tally(
            self.size,
            self.logging,
            end,
            block.number + 1,
            self.endings + result.endings(count),
            hashlib.sha256(trace).hexdigest(),
            (*self.failures, *(f for f in result.failures if f.episode < end))[:KEPT_FAILURES],
            self.starts if result.starts is None else (*self.starts, result.starts[:count]),
            (*self.outcomes, outcome) if kept else self.outcomes,
            (*self.logs, *logs),
            tuple((np.bincount(outcome, minlength=len(Outcome)) + self.counts).tolist()),
            common_signature(self.signature, result.signature),
            (*self.samples, *samples),
            (*self.details, *details),
            self.clauses.plus(result.findings, count),
        )
