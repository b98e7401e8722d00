"""A run, cut into blocks of episodes. The seed and a block's index alone fix what happens in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from safegym.errors import EnvError
from safegym.policies import Policy
from safegym.rollouts.checks.supervisor import Supervisor
from safegym.rollouts.ending import EpisodeEnd
from safegym.rollouts.exploration import Exploring
from safegym.rollouts.loop import ENV_FAULTS, Moment, run_episodes
from safegym.rollouts.recording import Failure, Recorder
from safegym.rollouts.sameness import Sameness
from safegym.rollouts.samples import Samples, sample
from safegym.rollouts.schedule import Restart, Schedule
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.batches import Batch
from safegym.rollouts.sources.copies import CopiesBatch
from safegym.rollouts.starts import Starts
from safegym.rollouts.threads import one_thread
from safegym.rollouts.timeouts import TimedOut, deadline
from safegym.rollouts.views import View
from safegym.specs import Findings, Monitor, Outcome, Specification
from safegym.transitions import Transitions

T = TypeVar("T")
TIMED_OUT = "timed out"
_HOPELESS_TIMEOUTS = 3
"""A run whose first episodes all time out, this many, ends with an error."""
RECORD_BUDGET = 2**23
"""The most numbers of state that a judged block remembers."""


class Block(NamedTuple):
    """Episodes ``first`` to ``first + size``. What is kept of them does not change what happens."""

    number: int
    first: int
    size: int
    log_steps: int = 0
    """Keep whole episodes as a log until it has this many transitions."""
    failures: int = 0
    """Keep this many failing episodes."""
    keep_starts: bool = False
    keep_samples: bool = False


@dataclass
class Episodes:
    """What happened in a block, in the order of the episodes' numbers."""

    outcome: np.ndarray
    length: np.ndarray
    reason: np.ndarray
    """Why an episode did not succeed; empty text where it did."""
    starts: np.ndarray | None
    findings: Findings
    """Margins are found where the starts are kept."""
    totals: dict[str, np.ndarray] = field(default_factory=dict)
    """Each episode's last value of the spec's running sums, by the text of their term."""
    logs: list[Transitions] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    samples: list[Samples] = field(default_factory=list)
    returns: np.ndarray | None = None
    """Each episode's sum of rewards, where the starts are kept."""
    signature: str | None = None
    """A hash of the one episode that all of them were, or ``None`` if two differ."""

    @classmethod
    def blank(cls, count: int, spec: Specification | None) -> Episodes:
        """Of episodes that have not been played."""
        findings = Findings.blank(count, len(spec.clause_names), len(spec.triggers)) if spec else Findings.blank(count)
        result = cls(np.zeros(count, np.int8), np.zeros(count, int), np.full(count, "", object), None, findings)
        if spec is not None:
            monitor = spec.monitor()
            result.totals = {term: np.zeros(count) for term in monitor.totals(monitor.blank(0))}
        return result

    def endings(self, count: int) -> Counter[tuple[int, int, str]]:
        """How many of the first ``count`` episodes ended with each outcome, step and reason."""
        return Counter(zip(*(part[:count].tolist() for part in (self.outcome, self.length, self.reason)), strict=True))


@dataclass
class Job:
    """The episodes of one question.

    Attributes:
        supervisor: Holds the environments and the schedule, and runs the checks.
        policy: The agent as the user gave it.
        spec: With one, an episode ends once it is decided. Without, it ends with the env or at ``limit``.
        starts: Replace the environment's own.
        seed: With ``purpose``, it names the random streams.
        explore: The share of the actions that are random.
        view: Gives the states to log, where the observation is not one.
    """

    supervisor: Supervisor
    policy: Policy
    spec: Specification | None
    starts: Starts | None
    seed: int
    purpose: str
    limit: int = 0
    explore: float = 0.0
    view: View | None = None

    @property
    def batch(self) -> Batch:
        return self.supervisor.batch

    @property
    def schedule(self) -> Schedule:
        return self.supervisor.schedule

    def close(self) -> None:
        self.supervisor.close()

    def check_spaces(self) -> None:
        """Raise if the agent or the spec does not fit the environment's spaces."""
        self.policy.check(self.batch.layout, self.batch.action_layout)
        if self.spec is not None:
            self.spec.check(self.batch.layout, action_layout=self.batch.action_layout)

    def retrying(self, attempt: Callable[[], T]) -> T:
        """The result of the first attempt that no check discards. Each must start from nothing.

        All work that plays episodes goes through here. A ``Restart`` makes the schedule plainer, so they are few.
        """
        while True:
            try:
                return attempt()
            except Restart as restart:
                self.supervisor.adopt(restart)

    def blocks(self, total: int, number: int = 0, first: int = 0) -> Iterator[Block]:
        """Blocks up to episode ``total``. They start small, for an early stop, and end small, so no worker idles.

        A stored certificate repeats only under the same sizes, so these and each batch's width must not change.
        """
        least = max(self.batch.width // 8, 16)
        while first < total:
            size = min(least << min(max(number - 1, 0), 3), self.batch.width, (total - first) // 4)
            size = min(max(size, least), total - first)
            yield Block(number, first, size)
            number, first = number + 1, first + size

    @contextmanager
    def waves(self, block: Block, *, checked: bool = True) -> Iterator[Iterator[tuple[int, Iterator[Moment]]]]:
        """The waves of a block: episodes that run in lock step, as many as the schedule allows.

        Args:
            block: Which episodes.
            checked: Whether the environment's checks run, which the episodes of a result need.

        Yields:
            For each wave, its offset in the block and its moments.

        Raises:
            Restart: If the block may differ from the plain way.
        """
        supervisor = self.supervisor
        width = min(supervisor.rows, block.size)
        sequences = stream(self.seed, self.purpose, block.number).spawn(6)
        for_globals, for_env, for_starts, for_policy, for_constructors, for_agent = sequences
        policy = supervisor.acting(self.policy)
        if self.explore:
            policy = Exploring(policy, self.explore, self.batch.action_layout)

        def each_wave() -> Iterator[tuple[int, Iterator[Moment]]]:
            seeds = np.random.default_rng(for_env).integers(2**31, size=block.size)  # some envs take no larger seed
            starts = None if self.starts is None else self.starts.draw(block.size, np.random.default_rng(for_starts))
            rng = np.random.default_rng(for_policy)
            for offset in range(0, block.size, width):
                part = slice(offset, offset + width)
                if self.schedule.new_instances and isinstance(self.batch, CopiesBatch):
                    with seeded_globals(for_constructors.spawn(1)[0]), ENV_FAULTS:
                        self.batch.renew(len(seeds[part]), for_constructors.spawn(1)[0])
                chosen = None if starts is None else starts[part]
                monitor = self.monitor(margins=block.keep_starts)
                yield offset, run_episodes(supervisor.stepping(), policy, monitor, seeds[part], chosen, rng)

        with one_thread():
            if not self.schedule.new_instances:
                with seeded_globals(for_constructors):
                    supervisor.reserve(width)
            with seeded_globals(for_globals), supervisor.block(for_agent, checks_env=checked):
                yield each_wave()

    def sample(self) -> np.ndarray:
        """The first steps of a few episodes that no bound uses: a quick sign of whether two jobs are the same."""
        with replace(self, purpose="sample").waves(Block(0, 0, min(self.batch.width, 4)), checked=False) as waves:
            with self._within_time(4):
                moments = list(islice(next(waves)[1], 12))
            return np.concatenate([np.append(moment.frame.states[:, :64], moment.outcome) for moment in moments])

    def monitor(self, *, margins: bool = False) -> Monitor:
        return EpisodeEnd(self.limit) if self.spec is None else self.spec.monitor(margins=margins)

    def run(self, block: Block, watch: Callable[[int, Moment], None] | None = None) -> Episodes:
        """Play a block.

        Args:
            block: Which episodes, and what to keep of them.
            watch: Sees each moment, with its wave's offset in the block.

        Raises:
            Restart: If the block may differ from the plain way.
        """
        size = block.size
        result = Episodes.blank(size, self.spec)
        result.returns = np.zeros(size) if block.keep_starts else None
        starts: list[np.ndarray] = []
        sameness = Sameness()
        timeout = self.schedule.episode_timeout
        with self.waves(block) as waves:
            for offset, moments in waves:
                count = min(self.supervisor.rows, size - offset)
                try:
                    with deadline(timeout and timeout * count):
                        self._run_wave(block, offset, moments, result, starts, sameness, watch)
                except TimedOut:
                    self._give_up(block, offset, count, result)
                    sameness.signature = None
                    if sum(map(len, starts)) == offset:  # it hung in reset
                        starts.append(np.empty((1, 0)))
            self.supervisor.count_steps(int(result.length.sum()))
        result.starts = _joined(starts) if block.keep_starts else None
        result.samples = [Samples.join(result.samples)] if result.samples else []
        result.signature = sameness.signature
        return result

    @contextmanager
    def _within_time(self, episodes: int) -> Iterator[None]:
        timeout = self.schedule.episode_timeout
        try:
            with deadline(timeout and timeout * episodes):
                yield
        except TimedOut:
            raise self._hang("A trial episode") from None

    def _give_up(self, block: Block, offset: int, count: int, result: Episodes) -> None:
        """Count an episode that timed out as undecided, if the run can go on."""
        number = block.first + offset
        all_so_far = number == _HOPELESS_TIMEOUTS - 1 and (result.reason[:offset] == TIMED_OUT).all()
        if count > 1 or self.spec is None or all_so_far or not self.supervisor.recover():
            episodes = f"One of episodes {number} to {number + count - 1}" if count > 1 else f"Episode {number}"
            raise self._hang(f"Each of the first {_HOPELESS_TIMEOUTS} episodes" if all_so_far else episodes) from None
        result.outcome[offset] = Outcome.UNDECIDED
        result.reason[offset] = TIMED_OUT

    def _hang(self, subject: str) -> EnvError:
        return EnvError(
            f"{subject} timed out after episode_timeout={self.schedule.episode_timeout:g} seconds. Raise it, or find "
            "where the environment or the agent hangs."
        )

    def _run_wave(
        self,
        block: Block,
        offset: int,
        moments: Iterator[Moment],
        result: Episodes,
        all_starts: list[np.ndarray],
        sameness: Sameness,
        watch: Callable[[int, Moment], None] | None,
    ) -> None:
        """Writes the wave's episodes into ``result``, and appends their starts to ``all_starts``."""
        spec, count = self.spec, min(self.supervisor.rows, block.size - offset)
        log_steps, failures = block.log_steps - sum(map(len, result.logs)), block.failures - len(result.failures)
        recorded = count if log_steps > 0 or failures else 0
        paths = None if spec is None or self.view else spec.info_paths
        recorder = Recorder(recorded, np.inf if spec is None else RECORD_BUDGET, paths)
        monitor = self.monitor()
        review = None if spec is None else spec.review(count)
        seen: Moment | None = None
        ends: dict[int, np.ndarray] = {}
        for moment in moments:
            frame = moment.frame
            seen = self.view.of(moment, seen) if self.view else moment
            if moment.before is None:
                starts, layout = seen.frame.states, seen.frame.layout
                all_starts.append(starts)
            sameness.add(moment)
            if watch:
                watch(offset, moment)
            recorder.add(seen)
            if review:
                review.add(moment.rows, moment.reading)
            if result.returns is not None and frame.reward is not None:
                result.returns[offset + moment.rows] += frame.reward
            if block.keep_samples and spec and (samples := sample(seen, block.first + offset, spec.horizon)):
                result.samples.append(samples)
            if not moment.outcome.any():
                continue
            done = np.flatnonzero(moment.outcome)
            rows = offset + moment.rows[done]
            result.outcome[rows], result.length[rows] = moment.outcome[done], frame.step
            for term, values in monitor.totals(moment.reading.memory).items():
                result.totals[term][rows] = values[done]
            bad = np.flatnonzero(moment.outcome > Outcome.SUCCESS)
            if review and len(bad):
                result.reason[offset + moment.rows[bad]] = review.reasons(moment.reading, bad)
                failed = np.flatnonzero(moment.outcome == Outcome.FAILURE)[:failures]
                ends.update(zip(moment.rows[failed].tolist(), seen.frame.states[failed], strict=True))
        sameness.end_wave()
        first, lengths = block.first + offset, result.length[offset : offset + count]
        if review:
            result.findings.put(offset, review.findings(result.outcome[offset : offset + count]))
        for row in sorted(ends)[:failures]:
            story = int(lengths[row]), result.reason[offset + row], starts[row].copy(), ends[row].copy()
            violation = review.violation(row) if review else None
            result.failures.append(Failure(first + row, *story, *recorder.trajectory(row, lengths[row]), violation))
        if log_steps > 0:
            logged = int(np.cumsum(lengths).searchsorted(log_steps)) + 1
            log = recorder.log(logged, first, layout, self.batch.action_layout)
            result.logs += [] if log is None else [log]


def _joined(starts: list[np.ndarray]) -> np.ndarray:
    """The starts of a block's waves. One that has no columns is not known, and becomes NaN."""
    columns = max(part.shape[1] for part in starts)
    return np.concatenate([part if part.shape[1] else np.full((1, columns), np.nan) for part in starts])
