"""A job whose episodes take every random number from a tape."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from scipy.special import ndtr

from safegym.errors import EnvError
from safegym.frames import Frame
from safegym.introspection.global_draws import GlobalDraws
from safegym.rollouts import Block, Episodes, Job
from safegym.rollouts.loop import ENV_FAULTS, Stepping, TimeStep, run_episodes
from safegym.rollouts.operating.conditions import Draws
from safegym.rollouts.operating.disturbances import disturb
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.copies import CopiesBatch
from safegym.rollouts.sources.env_parameters import Varied
from safegym.rollouts.threads import one_thread
from safegym.search.generator import Cursor, TapeGenerator
from safegym.search.tape import Tape
from safegym.search.ways import Ways

StepScore = Callable[[Frame], np.ndarray]
"""From the n states of one step to ``(n,)`` numbers that are lower nearer to failure."""
OWN_GENERATOR = (
    "Only draws from the env's own self.np_random can be steered, so draw from that. certify needs no such change."
)
_MOST_WATCHED_COLUMNS = 256
_MOST_KEPT_COLUMNS = 64


@dataclass
class Traces:
    """What a block of n taped episodes gave, beyond its ``Episodes``.

    Attributes:
        tape: Their tape, with every number that they read.
        extremes: ``(n, 2 d)`` each column's largest value in an episode, and then the largest of its negative.
        ways: ``(n, k)`` the margins of ``Ways``.
        running: ``(n, steps)`` the least ``step_score`` up to each step. It has no columns if there is no such score.
        states: ``(steps + 1, d)`` if the block is one episode with few columns; else empty.
    """

    tape: Tape
    extremes: np.ndarray
    ways: np.ndarray
    running: np.ndarray
    states: np.ndarray


@dataclass
class TapedJob(Job):
    """``run`` plays the tape in ``Block.inputs``, and returns ``Traces`` in ``Episodes.outputs``.

    Attributes:
        step_score: Is evaluated at each state, if there is one.
        tape: That of the block that is being played.
        first: The number of that block's first episode.
        global_draws: Watches each wave for random numbers that are not on the tape.
    """

    step_score: StepScore | None = None
    tape: Tape | None = field(default=None, repr=False)
    first: int = 0
    global_draws: GlobalDraws = field(default_factory=GlobalDraws, repr=False)

    @classmethod
    def of(cls, job: Job, step_score: StepScore | None = None) -> TapedJob:
        """The same agent, env and spec."""
        return cls(**{each.name: getattr(job, each.name) for each in fields(Job)}, step_score=step_score)

    def run(self, block: Block, watch: Callable[[int, TimeStep], None] | None = None) -> Episodes:
        assert self.spec is not None
        tape = Tape(block.size, dict(block.inputs.sources))
        columns = min(self.batch.layout.size, _MOST_WATCHED_COLUMNS)
        highest = np.full((block.size, columns), -np.inf)
        lowest = np.full((block.size, columns), np.inf)
        scores = np.full((block.size, 0 if self.step_score is None else self.spec.horizon + 1), np.inf, np.float32)
        ways = Ways(self.spec, block.size)
        kept = [np.empty((0, columns))]

        def trace(offset: int, timestep: TimeStep) -> None:
            rows = offset + timestep.rows
            states = timestep.frame.states[:, :columns]
            if self.step_score is None:
                highest[rows] = np.fmax(highest[rows], states)
                lowest[rows] = np.fmin(lowest[rows], states)
                ways.add(rows, timestep.reading.frame)
            else:
                scores[rows, timestep.frame.step] = self.step_score(timestep.frame)
            if block.size == 1 and columns <= _MOST_KEPT_COLUMNS:
                kept.append(states.astype(float))
            if watch:
                watch(offset, timestep)

        result = Job.run(replace(self, tape=tape, first=block.first), block, trace)
        extremes = np.hstack([highest, -lowest])
        result.outputs = Traces(tape, extremes, ways.margins, np.fmin.accumulate(scores, axis=1), np.vstack(kept))
        return result

    def parameters(self, first: int, count: int) -> Draws:
        assert self.tape is not None
        rows = slice(first - self.first, first - self.first + count)
        numbers = self.tape.sources.get("parameter", np.empty((self.tape.count, 1, 0)))[rows, 0]
        return Draws(self.conditions.vary, ndtr(numbers.astype(float)).clip(2.0**-53, 1 - 2.0**-53))

    @contextmanager
    def waves(self, block: Block, *, checked: bool = True) -> Iterator[Iterator[tuple[int, Iterator[TimeStep]]]]:
        """As ``Job.waves``. The env's checks do not run, since they repeat episodes from their seeds.

        Raises:
            EnvError: If the block drew from a global generator.
        """
        for_globals, for_tape, for_constructors, for_agent = stream(self.seed, self.purpose, block.number).spawn(4)
        job = self if self.tape is not None else replace(self, tape=Tape(block.size), first=block.first)
        width = min(self.supervisor.rows, block.size)
        with one_thread():
            if not self.schedule.new_instances:
                with seeded_globals(for_constructors):
                    self.supervisor.reserve(width)
            waves = job._each_wave(block, width, np.random.default_rng(for_tape), for_constructors)
            with seeded_globals(for_globals), self.supervisor.block(for_agent, checks_env=False), closing(waves):
                yield waves

    def _each_wave(
        self, block: Block, width: int, rng: np.random.Generator, for_constructors: np.random.SeedSequence
    ) -> Generator[tuple[int, Iterator[TimeStep]], None, None]:
        assert self.tape is not None and self.spec is not None
        if self.conditions.vary:
            self.tape.reaching("parameter", 1, len(self.conditions.vary), rng)
        # The checks of an agent repeat its calls, which would read the tape twice if it samples from it.
        policy = self.policy if self.policy.stochastic else self.supervisor.acting(self.policy)
        for offset in range(0, block.size, width):
            rows = np.arange(offset, min(offset + width, block.size))
            cursor = Cursor(self.tape, self.spec.horizon, rng)
            cursor.move_to(rows, 0)
            values = self.parameters(block.first + offset, len(rows)).values()
            env_values = self.env_parameters.split(values)._replace(generators=_EnvGenerators(cursor, offset))
            if self.schedule.new_instances and isinstance(self.batch, CopiesBatch):
                with seeded_globals(for_constructors.spawn(1)[0]), ENV_FAULTS:
                    self.batch.renew(len(rows), for_constructors.spawn(1)[0], env_values.keywords)
            with self.global_draws.watch() as drawn, ExitStack() as after_wave:
                after_wave.callback(self.batch.restore)
                noises = TapeGenerator(cursor, "action noise"), TapeGenerator(cursor, "sensor noise")
                batch: Stepping = Varied(self.batch, env_values)
                batch = disturb(batch, self.batch.layout, self.conditions, values, *noises)
                starts = self._starts(cursor)
                monitor = self.monitor(margins=block.keep_starts)
                timesteps = run_episodes(batch, policy, monitor, rows, starts, TapeGenerator(cursor, "policy"))
                yield offset, _moving(cursor, offset, timesteps)
            if drawn:
                raise EnvError(f"The env, the agent or the sampler of starts draws from {min(drawn)}. {OWN_GENERATOR}")

    def _starts(self, cursor: Cursor) -> np.ndarray | None:
        if self.starts is None:
            return None
        if self.starts.sampler is None:
            return self.starts.draw(len(cursor.rows), TapeGenerator(cursor, "start"))
        return np.vstack([self.starts.draw(1, TapeGenerator(cursor, "start", row)) for row in cursor.rows.tolist()])


@dataclass
class _EnvGenerators:
    """The generators of a wave's environments."""

    cursor: Cursor
    offset: int

    def of_row(self, row: int) -> Any:
        return TapeGenerator(self.cursor, "env", self.offset + row, first_source="reset")

    def of_batch(self, axis: int) -> Any:
        return TapeGenerator(self.cursor, "env", axis=axis, first_source="reset")


def _moving(cursor: Cursor, offset: int, timesteps: Iterator[TimeStep]) -> Iterator[TimeStep]:
    """The same time steps. Before the loop takes the next, the cursor moves there."""
    for timestep in timesteps:
        yield timestep
        cursor.move_to(offset + timestep.rows[timestep.outcome == 0], timestep.frame.step + 1)
