"""A failure that was found, what was unusual in it, and the tape that repeats it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy.special import ndtr

from safegym.certification.replay import CHANGED, Replay, drawing, play_block, save_gif
from safegym.errors import EnvError
from safegym.rollouts import Block, Failure, Job, prepare
from safegym.search.tape import ONCE, Tape
from safegym.search.taped_job import TapedJob
from safegym.storage.files import PathLike

_UNUSUAL = 2.0
"""The standard deviations from which one draw is worth naming. A run of draws must exceed what chance would give."""
_MOST_NAMED = 4


@dataclass(frozen=True, eq=False, repr=False)
class RareFailure(Failure):
    """A ``Failure`` that a search found. ``safegym.replay`` takes it.

    Attributes:
        unusual: What was least likely in its start, its parameters and its noise, the most unusual first.
        tape: Its random numbers.
        arguments: Those of ``rollouts.prepare`` that gave it; empty if it came from a file.
    """

    unusual: tuple[str, ...] = ()
    tape: Tape = field(default_factory=partial(Tape, 1))
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, failure: Failure, tape: Tape, job: Job, arguments: Mapping[str, Any]) -> RareFailure:
        """Add the tape of the one episode, as far as it was read."""
        read = Tape(1, {name: values[:, : failure.step + 1].copy() for name, values in tape.sources.items()})
        return cls(**vars(failure), unusual=_unusual(failure, read, job), tape=read, arguments=arguments)

    def __repr__(self) -> str:
        return super().__repr__() + "".join(f"\n    {line}" for line in self.unusual)

    def replay(self, *, gif: PathLike | None = None, **changes: Any) -> Replay:
        """Play it again. ``safegym.replay`` describes the arguments.

        Raises:
            EnvError: If it no longer fails at the same step.
        """
        arguments = drawing(
            {**self.arguments, **{key: value for key, value in changes.items() if value is not None}}, gif
        )
        with closing(prepare(**arguments).job) as job:
            taped = TapedJob.of(job)
            block = Block(0, self.episode, 1, inputs=self.tape)
            play = partial(play_block, taped, block, self.episode, self.step, self.parameters, renders=gif is not None)
            replayed, images = taped.retrying(play)
        if replayed.step != self.step or replayed.outcome == "success":
            raise EnvError(f"Episode {self.episode} no longer fails at step {self.step}. {CHANGED}")
        if gif is not None:
            save_gif(images, gif)
        return replayed


def _unusual(failure: Failure, tape: Tape, job: Job) -> tuple[str, ...]:
    found = []
    for source, values in tape.sources.items():
        numbers = values[0].astype(float)
        if source in ONCE:
            found += [
                (abs(z) - _UNUSUAL, _draw_text(source, index, z, failure, job)) for index, z in enumerate(numbers[0])
            ]
        elif numbers.size:
            first = int(source != "sensor noise")  # nothing else is drawn on the way to x_0
            found += _runs(source, numbers[first:], first)
    found.sort(reverse=True)
    return tuple(text for rank, (excess, text) in enumerate(found[:_MOST_NAMED]) if excess > 0 or not rank)


def _draw_text(source: str, index: int, z: float, failure: Failure, job: Job) -> str:
    where = f"in the {'highest' if z > 0 else 'lowest'} {100 * ndtr(-abs(z)):.2g}%"
    if source == "parameter":
        name, value = list(failure.parameters.items())[index]
        return f"{name} = {value:.4g} is {where}" if isinstance(value, float) else f"{name} = {value!r} is {where}"
    is_column = (
        job.starts is not None and job.starts.box is not None and job.starts.box.low.size in (1, failure.start.size)
    )
    if source == "start" and is_column:
        return f"the start's {job.batch.layout.column_names()[index]} = {failure.start[index]:.4g} is {where}"
    return f"draw {index} of the {'start' if source == 'start' else 'reset, which makes the start,'} is {where}"


def _runs(source: str, numbers: np.ndarray, first_step: int) -> list[tuple[float, str]]:
    """For each of a step's draws, the run of steps whose sum is furthest from 0, by how far it exceeds chance.

    Among m independent standard normals, the largest is about √(2 log m).
    """
    steps, draws = numbers.shape
    if not steps:
        return []
    sums = np.vstack([np.zeros(draws), numbers.cumsum(axis=0)])
    lengths = np.unique(np.geomspace(1, steps, 16).round().astype(int))
    best = [(0.0, 0, 1)] * draws
    for length in lengths.tolist():
        scores = (sums[length:] - sums[:-length]) / np.sqrt(length)
        starts = np.abs(scores).argmax(axis=0)
        for draw in np.flatnonzero(np.abs(scores).max(axis=0) > np.abs([each[0] for each in best])).tolist():
            best[draw] = (scores[starts[draw], draw], int(starts[draw]), length)
    by_chance = max(np.sqrt(2 * np.log(numbers.size)), _UNUSUAL)
    name = source if source.endswith("noise") else f"the {source}'s noise"
    found = []
    for draw, (score, start, length) in enumerate(best):
        when = (
            f"step {first_step + start}"
            if length == 1
            else f"steps {first_step + start} to {first_step + start + length - 1}"
        )
        which = f"{name}, draw {draw}," if draws > 1 else name
        found.append(
            (
                abs(score) - by_chance,
                f"{which} is {'high' if score > 0 else 'low'} at {when}: {abs(score):.1f} deviations in all",
            )
        )
    return found
