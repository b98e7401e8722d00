"""A run, cut into blocks of episodes. The seed and a block's index alone fix what happens in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from safegym.envs.starts import Starts
from safegym.errors import EnvError
from safegym.policies import Policy
from safegym.rollouts.checks.supervisor import Supervisor
from safegym.rollouts.ending import EpisodeEnd
from safegym.rollouts.exploration import Exploring
from safegym.rollouts.identical_episodes import IdenticalEpisodes
from safegym.rollouts.loop import ENV_FAULTS, Stepping, TimeStep, run_episodes
from safegym.rollouts.operating.conditions import Draws, OperatingConditions
from safegym.rollouts.operating.disturbances import disturb
from safegym.rollouts.recording import EpisodeRecorder, Failure
from safegym.rollouts.samples import Samples, sample
from safegym.rollouts.schedule import Restart, Schedule
from safegym.rollouts.seeds import ENV_SEED_LIMIT, seeded_globals, stream
from safegym.rollouts.sources.batches import Batch
from safegym.rollouts.sources.copies import CopiesBatch
from safegym.rollouts.sources.env_parameters import EnvParameters, Varied
from safegym.rollouts.threads import one_thread
from safegym.rollouts.timeouts import TimedOut, deadline
from safegym.rollouts.views import View
from safegym.specs import Findings, Monitor, Outcome, Specification
from safegym.transitions import Transitions

T = TypeVar("T")
TIMED_OUT = "timed out"
"""The reason that is recorded for an episode that exceeded ``episode_timeout``."""
_MAX_INITIAL_TIMEOUTS = 3
"""If this many first episodes all time out, the run ends with an error."""
RECORD_BUDGET = 2**23
"""The largest number of state entries that a wave with a spec keeps, for its log and its failures."""

# Stored certificates and checkpoints depend on the constants below.
_MIN_BLOCK_SIZE = 16
_BLOCK_DOUBLINGS = 3
"""The first two blocks are an eighth of the batch's width. Each later one doubles, up to this many times."""
_TAIL_DIVISOR = 4
"""A block takes at most a quarter of the remaining episodes, unless that is under the smallest size."""
_SAMPLE_EPISODES = 4
_SAMPLE_TIMESTEPS = 12
_SAMPLE_COLUMNS = 64
"""``Job.sample`` reads at most these many episodes, time steps and state columns."""


class Block(NamedTuple):
    """A range of consecutive episodes, and what to keep of them. What is kept does not change what happens.

    Attributes:
        number: The index of the block in its run, which selects its random streams.
        first: The number of its first episode.
        size: The number of episodes.
        log_steps: Keep whole episodes as a log until it has this many transitions.
        failures: Keep up to this many failed episodes.
        keep_starts: Keep each episode's initial state, return and margins.
        keep_samples: Keep a few states of each episode, for the regression of the safety function.
        inputs: For a subclass of ``Job``: what else fixes the episodes.
    """

    number: int
    first: int
    size: int
    log_steps: int = 0
    failures: int = 0
    keep_starts: bool = False
    keep_samples: bool = False
    inputs: Any = None


@dataclass
class Episodes:
    """The results of a block of n episodes, in the order of their numbers.

    Attributes:
        outcome: ``(n,)`` values of ``Outcome``.
        length: ``(n,)`` the step at which each episode was decided.
        reason: ``(n,)`` strings that say why an episode did not succeed; empty where it did.
        starts: ``(n, d)`` initial states, with ``Block.keep_starts``.
        findings: The results for each clause of the spec. They include margins only with ``Block.keep_starts``.
        totals: ``(n,)`` final values of each running sum in the spec, by the text of its term.
        logs: The transitions that ``Block.log_steps`` asked for.
        failures: The failed episodes that ``Block.failures`` asked for.
        samples: The states that ``Block.keep_samples`` asked for.
        returns: ``(n,)`` undiscounted sums of rewards, with ``Block.keep_starts``.
        signature: If all the episodes were identical, a hash of that episode. Otherwise ``None``.
        outputs: For a subclass of ``Job``: what else it found.
    """

    outcome: np.ndarray
    length: np.ndarray
    reason: np.ndarray
    starts: np.ndarray | None
    findings: Findings
    totals: dict[str, np.ndarray] = field(default_factory=dict)
    logs: list[Transitions] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    samples: list[Samples] = field(default_factory=list)
    returns: np.ndarray | None = None
    signature: str | None = None
    outputs: Any = None

    @classmethod
    def blank(cls, count: int, spec: Specification | None) -> Episodes:
        """Allocate the results of ``count`` unplayed episodes, with room for the clauses of ``spec``."""
        findings = Findings.blank(count, len(spec.clause_names), len(spec.triggers)) if spec else Findings.blank(count)
        result = cls(
            outcome=np.zeros(count, np.int8),
            length=np.zeros(count, int),
            reason=np.full(count, "", object),
            starts=None,
            findings=findings,
        )
        if spec is not None:
            monitor = spec.monitor()
            result.totals = {term: np.zeros(count) for term in monitor.totals(monitor.blank(0))}
        return result

    def endings(self, count: int) -> Counter[tuple[int, int, str]]:
        """How many of the first ``count`` episodes ended with each outcome, step and reason."""
        return Counter(zip(*(part[:count].tolist() for part in (self.outcome, self.length, self.reason)), strict=True))


@dataclass
class Job:
    """Everything that is needed to play any block of a run, in this process or in a worker.

    Attributes:
        supervisor: Holds the environments and the schedule, and runs the checks.
        policy: The agent as the user gave it.
        spec: With a spec, an episode ends once it is decided. Without one, it ends with the env or at ``limit``.
        starts: Replaces the environment's initial state distribution.
        seed: Together with ``purpose``, it fixes the random streams.
        purpose: A label such as ``"certify"``. Jobs with different labels share no random numbers.
        limit: The longest episode, where there is no spec.
        explore: The probability that an action is replaced by a random one.
        view: Gives the states to log, where the observation is not a Markov state.
        conditions: The varied parameters and the disturbances.
        env_parameters: How those of the parameters that belong to the environment are applied.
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
    conditions: OperatingConditions = field(default_factory=OperatingConditions)
    env_parameters: EnvParameters = field(default_factory=EnvParameters)

    @property
    def batch(self) -> Batch:
        return self.supervisor.batch

    @property
    def schedule(self) -> Schedule:
        return self.supervisor.schedule

    def close(self) -> None:
        """Close the environments that were made for the run, and restore those that the user gave."""
        self.supervisor.close()

    def check_spaces(self) -> None:
        """Raise if the agent or the spec does not fit the environment's spaces."""
        self.policy.check(self.batch.layout, self.batch.action_layout)
        if self.spec is not None:
            self.spec.check(self.batch.layout, action_layout=self.batch.action_layout)

    def parameters(self, first: int, count: int) -> Draws:
        """The varied parameters of episodes ``first`` to ``first + count - 1``."""
        return self.conditions.draw(stream(self.seed, f"parameters of {self.purpose}"), first, count)

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Call ``attempt`` until no check discards its episodes.

        All work that plays episodes goes through here. Each ``Restart`` turns off an optimisation, so there are few.

        Args:
            attempt: Plays episodes of this job. It must keep nothing from an earlier call.

        Returns:
            The result of the first call that does not raise ``Restart``.
        """
        while True:
            try:
                return attempt()
            except Restart as restart:
                self.supervisor.adopt(restart)

    def blocks(self, total: int, number: int = 0, first: int = 0) -> Iterator[Block]:
        """Divide a run into blocks.

        The first blocks are small so that a run can stop early, and the last so that no worker idles. A stored
        certificate repeats only under the same sizes, so these and each batch's width must not change.

        Args:
            total: The number of episodes in the whole run.
            number: The index of the first block to yield, when resuming.
            first: The number of that block's first episode.

        Yields:
            Consecutive blocks that cover episodes ``first`` to ``total - 1``.
        """
        smallest = max(self.batch.width >> _BLOCK_DOUBLINGS, _MIN_BLOCK_SIZE)
        while first < total:
            doublings = min(max(number - 1, 0), _BLOCK_DOUBLINGS)
            size = min(smallest << doublings, self.batch.width, (total - first) // _TAIL_DIVISOR)
            size = min(max(size, smallest), total - first)
            yield Block(number, first, size)
            number += 1
            first += size

    @contextmanager
    def waves(self, block: Block, *, checked: bool = True) -> Iterator[Iterator[tuple[int, Iterator[TimeStep]]]]:
        """The waves of a block: episodes that run in lock step, as many as the schedule allows.

        Args:
            block: Which episodes.
            checked: Whether the environment's checks run, which the episodes of a result need.

        Yields:
            For each wave, its offset in the block and its time steps.

        Raises:
            Restart: If the block may differ from the plain way.
        """
        supervisor = self.supervisor
        width = min(supervisor.rows, block.size)
        sequences = stream(self.seed, self.purpose, block.number).spawn(7)
        # The order of these streams is part of the certificate's format.
        for_globals, for_env, for_starts, for_policy, for_constructors, for_agent, for_noise = sequences
        policy = supervisor.acting(self.policy)
        if self.explore:
            policy = Exploring(policy, self.explore, self.batch.action_layout)

        def each_wave() -> Generator[tuple[int, Iterator[TimeStep]], None, None]:
            seeds = np.random.default_rng(for_env).integers(ENV_SEED_LIMIT, size=block.size)
            starts = None if self.starts is None else self.starts.draw(block.size, np.random.default_rng(for_starts))
            rng = np.random.default_rng(for_policy)
            noise_rng = np.random.default_rng(for_noise)
            draws = self.parameters(block.first, block.size)
            for offset in range(0, block.size, width):
                part = slice(offset, offset + width)
                values = draws.take(part).values()
                env_values = self.env_parameters.split(values)
                if self.schedule.new_instances and isinstance(self.batch, CopiesBatch):
                    with seeded_globals(for_constructors.spawn(1)[0]), ENV_FAULTS:
                        self.batch.renew(len(seeds[part]), for_constructors.spawn(1)[0], env_values.keywords)
                batch: Stepping = supervisor.stepping()
                with ExitStack() as after_wave:
                    if self.env_parameters:
                        batch = Varied(batch, env_values)
                        after_wave.callback(self.batch.restore)
                    batch = disturb(batch, self.batch.layout, self.conditions, values, noise_rng, noise_rng)
                    chosen = None if starts is None else starts[part]
                    monitor = self.monitor(margins=block.keep_starts)
                    yield offset, run_episodes(batch, policy, monitor, seeds[part], chosen, rng)

        with one_thread():
            if not self.schedule.new_instances:
                with seeded_globals(for_constructors):
                    supervisor.reserve(width)
            checks = supervisor.block(for_agent, checks_env=checked)
            with seeded_globals(for_globals), checks, closing(each_wave()) as waves:
                yield waves

    def sample(self) -> np.ndarray:
        """Play the first steps of a few episodes that no bound uses, as a quick test of whether two jobs are the same.

        Returns:
            A flat array of their states and outcomes.
        """
        block = Block(number=0, first=0, size=min(self.batch.width, _SAMPLE_EPISODES))
        with replace(self, purpose="sample").waves(block, checked=False) as waves:
            with self._within_time(_SAMPLE_EPISODES):
                _, first_wave = next(waves)
                timesteps = list(islice(first_wave, _SAMPLE_TIMESTEPS))
            parts = [np.append(timestep.frame.states[:, :_SAMPLE_COLUMNS], timestep.outcome) for timestep in timesteps]
            return np.concatenate(parts)

    def monitor(self, *, margins: bool = False) -> Monitor:
        """The monitor that decides when an episode ends. With ``margins``, it also tracks the spec's margins."""
        return EpisodeEnd(self.limit) if self.spec is None else self.spec.monitor(margins=margins)

    def run(self, block: Block, watch: Callable[[int, TimeStep], None] | None = None) -> Episodes:
        """Play a block.

        Args:
            block: Which episodes, and what to keep of them.
            watch: Is called at each time step, with the offset of its wave in the block.

        Returns:
            The results of the block's episodes.

        Raises:
            Restart: If a check finds that the results may differ from those of the plain schedule.
            EnvError: If the environment raises, or hangs where the run cannot continue.
            PolicyError: If the agent raises, or gives invalid actions.
        """
        size = block.size
        result = Episodes.blank(size, self.spec)
        result.returns = np.zeros(size) if block.keep_starts else None
        starts: list[np.ndarray] = []
        identical_episodes = IdenticalEpisodes()
        timeout = self.schedule.episode_timeout
        with self.waves(block) as waves:
            for offset, timesteps in waves:
                count = min(self.supervisor.rows, size - offset)
                try:
                    with deadline(timeout and timeout * count):
                        self._run_wave(block, offset, timesteps, result, starts, identical_episodes, watch)
                except TimedOut:
                    self._record_timeout(block, offset, count, result)
                    identical_episodes.mark_different()
                    if sum(map(len, starts)) == offset:  # it hung in reset
                        starts.append(np.empty((1, 0)))
            self.supervisor.count_steps(int(result.length.sum()))
        result.starts = _join_starts(starts) if block.keep_starts else None
        result.samples = [Samples.join(result.samples)] if result.samples else []
        result.signature = identical_episodes.signature
        return result

    @contextmanager
    def _within_time(self, episodes: int) -> Iterator[None]:
        timeout = self.schedule.episode_timeout
        try:
            with deadline(timeout and timeout * episodes):
                yield
        except TimedOut:
            raise self._timeout_error("A trial episode") from None

    def _record_timeout(self, block: Block, offset: int, count: int, result: Episodes) -> None:
        """Count an episode that timed out as undecided, if the run can go on."""
        number = block.first + offset
        all_so_far = number == _MAX_INITIAL_TIMEOUTS - 1 and (result.reason[:offset] == TIMED_OUT).all()
        if count > 1 or self.spec is None or all_so_far or not self.supervisor.recover():
            if all_so_far:
                subject = f"Each of the first {_MAX_INITIAL_TIMEOUTS} episodes"
            elif count > 1:
                subject = f"One of episodes {number} to {number + count - 1}"
            else:
                subject = f"Episode {number}"
            raise self._timeout_error(subject) from None
        result.outcome[offset] = Outcome.UNDECIDED
        result.reason[offset] = TIMED_OUT

    def _timeout_error(self, subject: str) -> EnvError:
        return EnvError(
            f"{subject} timed out after episode_timeout={self.schedule.episode_timeout:g} seconds. Raise it, or find "
            "where the environment or the agent hangs."
        )

    def _run_wave(
        self,
        block: Block,
        offset: int,
        timesteps: Iterator[TimeStep],
        result: Episodes,
        all_starts: list[np.ndarray],
        identical_episodes: IdenticalEpisodes,
        watch: Callable[[int, TimeStep], None] | None,
    ) -> None:
        """Writes the wave's episodes into ``result``, and appends their starts to ``all_starts``."""
        spec = self.spec
        count = min(self.supervisor.rows, block.size - offset)
        log_steps = block.log_steps - sum(map(len, result.logs))
        failures = block.failures - len(result.failures)
        recorded = count if log_steps > 0 or failures else 0
        paths = None if spec is None or self.view else spec.info_paths
        recorder = EpisodeRecorder(recorded, np.inf if spec is None else RECORD_BUDGET, paths)
        monitor = self.monitor()
        review = None if spec is None else spec.review(count)
        logged_step: TimeStep | None = None
        final_states: dict[int, np.ndarray] = {}
        for timestep in timesteps:
            frame = timestep.frame
            logged_step = self.view.of(timestep, logged_step) if self.view else timestep
            if timestep.before is None:
                starts = logged_step.frame.states
                layout = logged_step.frame.layout
                all_starts.append(starts)
            identical_episodes.add(timestep)
            if watch:
                watch(offset, timestep)
            recorder.add(logged_step)
            if review:
                review.add(timestep.rows, timestep.reading)
            if result.returns is not None and frame.reward is not None:
                result.returns[offset + timestep.rows] += frame.reward
            if block.keep_samples and spec and (samples := sample(logged_step, block.first + offset, spec.horizon)):
                result.samples.append(samples)
            if not timestep.outcome.any():
                continue
            # Some episodes were decided at this step. `done` indexes the frame, and `rows` the block's results.
            done = np.flatnonzero(timestep.outcome)
            rows = offset + timestep.rows[done]
            result.outcome[rows] = timestep.outcome[done]
            result.length[rows] = frame.step
            for term, values in monitor.totals(timestep.reading.memory).items():
                result.totals[term][rows] = values[done]
            unsuccessful = np.flatnonzero(timestep.outcome > Outcome.SUCCESS)
            if review and len(unsuccessful):
                result.reason[offset + timestep.rows[unsuccessful]] = review.reasons(timestep.reading, unsuccessful)
                failed = np.flatnonzero(timestep.outcome == Outcome.FAILURE)[:failures]
                final_states.update(zip(timestep.rows[failed].tolist(), logged_step.frame.states[failed], strict=True))
        identical_episodes.end_wave()
        first = block.first + offset
        lengths = result.length[offset : offset + count]
        if review:
            result.findings.put(offset, review.findings(result.outcome[offset : offset + count]))
        for row in sorted(final_states)[:failures]:
            violation = review.violation(row) if review else None
            states, actions = recorder.trajectory(row, lengths[row])
            failure = Failure(
                episode=first + row,
                step=int(lengths[row]),
                reason=result.reason[offset + row],
                start=starts[row].copy(),
                end=final_states[row].copy(),
                states=states,
                actions=actions,
                violation=violation,
                parameters=self.parameters(first + row, 1).of_episode(0),
            )
            result.failures.append(failure)
        if log_steps > 0:
            episodes_to_log = int(np.cumsum(lengths).searchsorted(log_steps)) + 1
            log = recorder.log(episodes_to_log, first, layout, self.batch.action_layout)
            if log is not None:
                result.logs.append(log)


def _join_starts(starts: list[np.ndarray]) -> np.ndarray:
    """The starts of a block's waves. One that has no columns is not known, and becomes NaN."""
    columns = max(part.shape[1] for part in starts)
    return np.concatenate([part if part.shape[1] else np.full((1, columns), np.nan) for part in starts])
