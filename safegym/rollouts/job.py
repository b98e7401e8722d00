"""A run, cut into blocks of episodes. The seed and a block's index alone fix what happens in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from safegym.frames import Frame
from safegym.policies import Policy
from safegym.policies.generators import snapshot
from safegym.rollouts.loop import Judge, Moment, run_episodes
from safegym.rollouts.recording import Failure, Recorder
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.batches import Batch
from safegym.rollouts.starts import Starts
from safegym.rollouts.threads import one_thread
from safegym.rollouts.views import View
from safegym.specs import Monitor, Outcome, ReachAvoid
from safegym.transitions import Transitions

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


@dataclass
class Episodes:
    """What happened in a block, in the order of the episodes' numbers."""

    outcome: np.ndarray
    length: np.ndarray
    reason: np.ndarray
    """Why an episode did not succeed; empty text where it did."""
    starts: np.ndarray | None
    totals: dict[str, np.ndarray]
    logs: list[Transitions] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def endings(self, count: int) -> Counter[tuple[int, int, str]]:
        """How many of the first ``count`` episodes ended with each outcome, step and reason."""
        return Counter(zip(*(part[:count].tolist() for part in (self.outcome, self.length, self.reason)), strict=True))


@dataclass
class Job:
    """With a ``spec``, an episode ends once it is decided. Without one, it ends with the env or at ``limit``."""

    batch: Batch
    policy: Policy
    spec: ReachAvoid | None
    starts: Starts | None
    seed: int
    purpose: str
    limit: int = 0
    view: View | None = None
    repeatable: bool = True
    """False where the user's objects hold chance that the seed does not fix."""
    carries: bool = False
    """Whether the environment takes state from one episode to the next, so that a block follows from those before."""
    watched: list[Any] = field(default_factory=list)
    """Generators that the policy or the sampler holds. Once a block draws from one, the job is not repeatable."""

    @property
    def portable(self) -> bool:
        return self.repeatable and self.batch.portable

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
    def waves(self, block: Block) -> Iterator[Iterator[tuple[int, Iterator[Moment]]]]:
        """The moments of each batch of the block, with the batch's offset in it."""
        width = min(self.batch.rows, block.size)
        sequences = stream(self.seed, self.purpose, block.number).spawn(4)
        env_rng, start_rng, policy_rng = map(np.random.default_rng, sequences[1:])

        def batches() -> Iterator[tuple[int, Iterator[Moment]]]:
            seeds = env_rng.integers(2**31, size=block.size)  # some envs take no larger seed
            starts = None if self.starts is None else self.starts.draw(block.size, start_rng)
            for offset in range(0, block.size, width):
                part = slice(offset, offset + width)
                chosen = None if starts is None else starts[part]
                yield offset, run_episodes(self.batch, self.policy, self.judge(), seeds[part], chosen, policy_rng)

        with seeded_globals(sequences[0]), one_thread():
            self.batch.reserve(width)
            with seeded_globals(sequences[0]):
                yield batches()

    def sample(self) -> np.ndarray:
        """The first steps of a few episodes that no bound uses: a quick sign of whether two jobs are the same."""
        with replace(self, purpose="sample").waves(Block(0, 0, min(self.batch.width, 4))) as waves:
            moments = islice(next(waves)[1], 12)
            return np.concatenate([np.append(moment.frame.states[:, :64], moment.outcome) for moment in moments])

    def judge(self) -> Judge:
        return self._ended if self.spec is None else Monitor(self.spec).judge

    def _ended(self, frame: Frame, before: Frame | None) -> np.ndarray:
        ended = ~np.isfinite(frame.states).all(axis=1) | (frame.step >= self.limit)
        if frame.terminated is not None and frame.truncated is not None:
            ended |= frame.terminated | frame.truncated
        return ended

    def run(self, block: Block, watch: Callable[[int, Moment], None] | None = None) -> Episodes:
        """``watch`` sees each moment, with its batch's offset in the block."""
        size = block.size
        totals = {term: np.zeros(size) for term in (self.spec.sums if self.spec else ())}
        result = Episodes(np.zeros(size, np.int8), np.zeros(size, int), np.full(size, "", object), None, totals)
        starts, untouched = [], list(map(snapshot, self.watched))
        with self.waves(block) as waves:
            for offset, moments in waves:
                starts.append(self._run_batch(block, offset, moments, result, watch))
        hidden_chance = self.policy.guard is not None and self.policy.guard.hidden_chance
        self.repeatable &= untouched == list(map(snapshot, self.watched)) and not hidden_chance
        result.starts = np.concatenate(starts) if block.keep_starts else None
        return result

    def _run_batch(
        self,
        block: Block,
        offset: int,
        moments: Iterator[Moment],
        result: Episodes,
        watch: Callable[[int, Moment], None] | None,
    ) -> np.ndarray:
        """Writes the batch's episodes into ``result``, and returns their starts."""
        spec, count = self.spec, min(self.batch.rows, block.size - offset)
        log_steps, failures = block.log_steps - sum(map(len, result.logs)), block.failures - len(result.failures)
        recorded = count if log_steps > 0 or failures else 0
        paths = None if spec is None or self.view else spec.info_paths
        recorder = Recorder(recorded, np.inf if spec is None else RECORD_BUDGET, paths)
        seen: Moment | None = None
        ends: dict[int, np.ndarray] = {}
        for moment in moments:
            frame = moment.frame
            seen = self.view.of(moment, seen) if self.view else moment
            if moment.before is None:
                starts, layout = seen.frame.states, seen.frame.layout
            if watch:
                watch(offset, moment)
            recorder.add(seen)
            if not moment.outcome.any():
                continue
            done = np.flatnonzero(moment.outcome)
            rows = offset + moment.rows[done]
            result.outcome[rows], result.length[rows] = moment.outcome[done], frame.step
            for term, values in frame.totals.items():
                result.totals[term][rows] = values[done]
            bad = np.flatnonzero(moment.outcome > Outcome.SUCCESS)
            if spec is not None and len(bad):
                result.reason[offset + moment.rows[bad]] = spec.explain(frame.take(bad))
                failed = np.flatnonzero(moment.outcome == Outcome.FAILURE)[:failures]
                ends.update(zip(moment.rows[failed].tolist(), seen.frame.states[failed], strict=True))
        first, lengths = block.first + offset, result.length[offset : offset + count]
        for row in sorted(ends)[:failures]:
            story = int(lengths[row]), result.reason[offset + row], starts[row].copy(), ends[row].copy()
            result.failures.append(Failure(first + row, *story, *recorder.trajectory(row, lengths[row])))
        if log_steps > 0:
            logged = int(np.cumsum(lengths).searchsorted(log_steps)) + 1
            log = recorder.log(logged, first, layout, self.batch.action_layout)
            result.logs += [] if log is None else [log]
        return starts
