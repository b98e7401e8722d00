"""Running one episode of a certificate again."""

from __future__ import annotations

import re
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import gymnasium
import numpy as np

from safegym.arguments import whole_number
from safegym.certification import version_1
from safegym.certification.certificate import Certificate
from safegym.certification.recipe import recipe
from safegym.errors import ArgumentError, EnvError
from safegym.frames import Layout, state_text
from safegym.rollouts import Failure, Job, prepare
from safegym.rollouts.loop import TimeStep
from safegym.specs import Outcome, Violation
from safegym.specs.reach_avoid import MISSED
from safegym.storage.files import PathLike, atomic_write, writable

MAX_GIF_FRAMES = 500
_CHANGED = "The agent or the environment has changed: `safegym verify` says which."


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """One episode: ``states`` ``(step + 1, d)`` and ``actions`` ``(step, m)``."""

    episode: int
    outcome: str
    step: int
    reason: str
    states: np.ndarray
    actions: np.ndarray
    margin: float
    """How far it was from the other verdict; NaN if it is undecided."""
    violation: Violation | None
    """For a ``Spec``: the clause that it failed, with its steps and signals."""

    def __repr__(self) -> str:
        ending = f"{self.outcome} at step {self.step}" + (f": {self.reason}" if self.reason else "")
        ending += "" if self.violation is None else f" ({self.violation})"
        first, last = state_text(self.states[0]), state_text(self.states[-1])
        return f"Episode {self.episode}: {ending}\n  from {first}\n  to   {last}"


def replay(
    certificate: Certificate | PathLike, episode: int | None = None, *, gif: PathLike | None = None, **changes: Any
) -> Replay:
    """Repeat one episode exactly; by default, the first that failed.

    ``changes`` are arguments of ``certify`` that a file cannot hold, such as a function as the ``agent``, or ``trust``.
    """
    cert, arguments = recipe(certificate, changes)
    if episode is None and not cert.counterexamples:
        raise ArgumentError("No episode of this certificate failed. Give the number of the episode to repeat.")
    first = cert.counterexamples[0].episode if episode is None else episode
    number = whole_number("The episode", first, 0, cert.episodes - 1)
    if gif is not None:
        writable(gif)
        if isinstance(arguments["env"], str):
            arguments["env_kwargs"] = {**(arguments.get("env_kwargs") or {}), "render_mode": "rgb_array"}
    jobs = version_1.jobs(cert, arguments) if cert.run.schedule is None else iter([prepare(**arguments).job])
    for job in jobs:
        with closing(job):
            if cert.run.schedule is None and not _repeats_first_failure(cert, job):
                continue
            again, images = job.retrying(partial(_play, cert, job, number, draws=gif is not None))
        _require_as_kept(cert, again, job.batch.layout)
        if gif is not None:
            with atomic_write(gif) as file:
                pause = [max(min(4000 // len(images), 250), 20)] * (len(images) - 1) + [1500]
                images[0].save(file, "GIF", save_all=True, append_images=images[1:], duration=pause, loop=0)
        return again
    raise EnvError(f"Episode {cert.counterexamples[0].episode} no longer fails as it did. {_CHANGED}")


def _play(cert: Certificate, job: Job, number: int, *, draws: bool) -> tuple[Replay, list[Any]]:
    """The episode, and its images if it ``draws``."""
    block = next(block for block in job.blocks(cert.run.planned) if number < block.first + block.size)
    stride = 1 + _length(cert, number) // MAX_GIF_FRAMES
    states = []
    actions = []
    images = []
    assert job.spec is not None
    review = job.spec.review(1)

    def watch(offset: int, moment: TimeStep) -> None:
        row = number - block.first - offset
        for at in np.flatnonzero(moment.rows == row):
            review.add(np.zeros(1, int), moment.reading.take(np.array([at])))
            states.append(moment.frame.states[at].copy())
            if moment.actions is not None:
                actions.append(moment.actions[at].copy())
            if draws and (moment.frame.step % stride == 0 or moment.outcome[at]):
                images.append(_draw(job.batch, row))

    if job.schedule.in_sequence:  # the env takes what the earlier episodes left in it
        for earlier in islice(job.blocks(cert.run.planned), block.number):
            job.run(earlier)
    at = number - block.first
    result = job.run(block._replace(keep_starts=True), watch)
    outcome = Outcome(result.outcome[at]).name.lower()
    margin = np.nan if outcome == "undecided" else float(review.findings(result.outcome[at : at + 1]).margin[0])
    story = outcome, len(actions), result.reason[at], np.array(states), np.array(actions)
    return Replay(number, *story, margin, review.violation(0)), images


def _repeats_first_failure(cert: Certificate, job: Job) -> bool:
    """Version 1 does not store its schedule, so the first failure tells which one it had."""
    if not cert.counterexamples or job.schedule.in_sequence:  # playing it would move what the env carries
        return True
    kept = cert.counterexamples[0]
    again, _ = _play(cert, job, kept.episode, draws=False)
    if not _ends_alike(kept, again, job.batch.layout):
        return False
    logged_another_state = again.states.shape[1] != kept.end.size
    return logged_another_state or np.allclose(again.states[-1], kept.end, rtol=1e-3, atol=1e-6, equal_nan=True)


def _ends_alike(kept: Failure, again: Replay, layout: Layout) -> bool:
    """Version 1 did not name the part of a target that was missed, and ``x[0]`` may have a name by now."""
    names = {f"x[{column}]": name for column, name in enumerate(layout.names)}

    def named(reason: str) -> str:
        return re.sub(r"x\[\d+\]", lambda match: names.get(match[0], match[0]), reason)

    reason = named(again.reason)
    return kept.step == again.step and named(kept.reason) in (reason, reason.partition(MISSED)[0])


def _require_as_kept(cert: Certificate, again: Replay, layout: Layout) -> None:
    for kept in cert.counterexamples:
        if kept.episode == again.episode and not _ends_alike(kept, again, layout):
            raise EnvError(
                f"Episode {again.episode} no longer fails at step {kept.step}; it ends in {again.outcome} at step "
                f"{again.step}. {_CHANGED}"
            )


def _length(cert: Certificate, number: int) -> int:
    """The episode's number of steps, or the most that any took."""
    known = (failure.step for failure in cert.counterexamples if failure.episode == number)
    return next(known, max(ending.step for ending in cert.endings))


def _draw(batch: Any, row: int) -> Any:
    from PIL import Image

    try:
        return Image.fromarray(batch.render(row))
    except gymnasium.error.DependencyNotInstalled as error:
        raise EnvError(f"The environment cannot draw itself: {error}") from error
    except (gymnasium.error.Error, NotImplementedError, TypeError, ValueError) as error:
        raise EnvError(f'The environment cannot draw itself: {error}. It needs render_mode="rgb_array".') from error
