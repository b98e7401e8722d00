"""Running one episode of a certificate again."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Protocol, runtime_checkable

import gymnasium
import numpy as np

from safegym.arguments import checks_option_names, whole_number
from safegym.certification import version_1
from safegym.certification.certificate import Certificate
from safegym.certification.rerun_arguments import rerun_arguments
from safegym.errors import ArgumentError, EnvError
from safegym.frames import Layout, state_text
from safegym.rollouts import Block, Failure, Job, prepare
from safegym.rollouts.loop import TimeStep
from safegym.rollouts.recording import parameters_text
from safegym.rollouts.sources.setters import Setter
from safegym.specs import Outcome, Specification, Violation
from safegym.specs.reach_avoid import MISSED
from safegym.storage.files import PathLike, atomic_write, writable

MAX_GIF_FRAMES = 500
"""A longer episode is rendered at every second step, or third, and so on."""
_GIF_MILLISECONDS = 4000
"""The length that an animation aims for, within the limits on each frame."""
_SHORTEST_FRAME_MILLISECONDS = 20
_LONGEST_FRAME_MILLISECONDS = 250
_LAST_FRAME_MILLISECONDS = 1500
CHANGED = "The agent or the environment has changed: `safegym verify` says which."


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """One episode of a certificate, played again.

    Attributes:
        episode: Its number in the run.
        outcome: ``"success"``, ``"failure"`` or ``"undecided"``.
        step: The step at which it ended.
        reason: Why it did not succeed; empty if it did.
        states: ``(step + 1, d)``.
        actions: ``(step, m)``.
        margin: How far it was from the other outcome; NaN if it is undecided.
        violation: For a ``Spec``: the clause that it failed, with its steps and signals.
        parameters: The value that each varied parameter had in it.
    """

    episode: int
    outcome: str
    step: int
    reason: str
    states: np.ndarray
    actions: np.ndarray
    margin: float
    violation: Violation | None
    parameters: Mapping[str, Any]

    def __repr__(self) -> str:
        ending = f"{self.outcome} at step {self.step}"
        if self.reason:
            ending += f": {self.reason}"
        if self.violation is not None:
            ending += f" ({self.violation})"
        first = state_text(self.states[0])
        last = state_text(self.states[-1])
        under = f"\n  with {parameters_text(self.parameters)}" if self.parameters else ""
        return f"Episode {self.episode}: {ending}\n  from {first}\n  to   {last}{under}"


@runtime_checkable
class Replayable(Protocol):
    """A result or a failure that repeats its own episodes."""

    def replay(self, *arguments: Any, **options: Any) -> Replay: ...


@checks_option_names()
def replay(
    certificate: Certificate | PathLike | Replayable,
    episode: int | None = None,
    *,
    gif: PathLike | None = None,
    agent: Any = None,
    env: Any = None,
    spec: Specification | None = None,
    starts: Any = None,
    set_state: Setter | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    vary: Mapping[str, Any] | None = None,
    deterministic: bool | None = None,
    vecnormalize: Any = None,
    frame_stack: int | None = None,
    trust: bool | None = None,
    seed: int | None = None,
    episode_timeout: float | None = None,
) -> Replay:
    """Repeat one episode of a certificate exactly.

    Whatever is left as ``None`` comes from the certificate.

    Args:
        certificate: The certificate, or its JSON file. Or what ``estimate_risk`` or ``find_failures`` returned, or one
            of its failures.
        episode: Its number, from 0. By default, the first that failed.
        gif: A file in which to save the episode as an animation.
        agent: Needed if the agent was not a file, as for a function or a model in memory.
        env: Needed if the env was not an id with plain arguments.
        spec: Needed if the spec holds a Python function.
        starts: Needed if the starts were a function, or too many to store.
        set_state: Needed if the run had one.
        env_kwargs: Replaces the recorded keywords of the env.
        wrappers: Replaces the recorded wrappers.
        vary: Needed if a distribution was not one that a file can hold.
        deterministic: Replaces the recorded mode of an SB3 agent.
        vecnormalize: Replaces the recorded observation statistics.
        frame_stack: Replaces the recorded number of stacked frames.
        trust: Whether code that the agent's files or the certificate name may run. It is never read from the file.
        seed: Replaces the recorded seed, which gives other episodes.
        episode_timeout: Used only for a certificate of version 1. Later ones record their own.

    Returns:
        The episode's states, actions and outcome.

    Raises:
        ArgumentError: If there is no such episode, the seed does not fix it, or a part of the run is missing.
        EnvError: If a recorded failure does not repeat, or the env cannot render the animation.
    """
    changes = {name: value for name, value in locals().items() if name not in ("certificate", "episode", "gif")}
    if isinstance(certificate, Replayable):
        return certificate.replay(*([] if episode is None else [episode]), gif=gif, **changes)
    cert, arguments = rerun_arguments(certificate, changes)
    if episode is None and not cert.counterexamples:
        raise ArgumentError("No episode of this certificate failed. Give the number of the episode to repeat.")
    wanted = cert.counterexamples[0].episode if episode is None else episode
    number = whole_number("The episode", wanted, 0, cert.episodes - 1)
    arguments = drawing(arguments, gif)
    jobs = version_1.jobs(cert.notes, arguments) if cert.run.schedule is None else iter([prepare(**arguments).job])
    for job in jobs:
        with closing(job):
            if cert.run.schedule is None and not _repeats_first_failure(cert, job):
                continue
            replayed, images = job.retrying(partial(_play, cert, job, number, renders=gif is not None))
        _require_recorded_ending(cert, replayed, job.batch.layout)
        if gif is not None:
            save_gif(images, gif)
        return replayed
    raise EnvError(f"Episode {cert.counterexamples[0].episode} no longer fails as it did. {CHANGED}")


def drawing(arguments: dict[str, Any], gif: PathLike | None) -> dict[str, Any]:
    """The arguments of ``prepare``, with an env that can render if there is a ``gif`` to write."""
    if gif is None:
        return arguments
    writable(gif)
    if not isinstance(arguments["env"], str):
        return arguments
    return {**arguments, "env_kwargs": {**(arguments.get("env_kwargs") or {}), "render_mode": "rgb_array"}}


def save_gif(images: list[Any], path: PathLike) -> None:
    """Write the images of an episode as an animation."""
    per_frame = _GIF_MILLISECONDS // len(images)
    per_frame = max(min(per_frame, _LONGEST_FRAME_MILLISECONDS), _SHORTEST_FRAME_MILLISECONDS)
    durations = [per_frame] * (len(images) - 1) + [_LAST_FRAME_MILLISECONDS]
    with atomic_write(path) as file:
        images[0].save(file, "GIF", save_all=True, append_images=images[1:], duration=durations, loop=0)


def _play(cert: Certificate, job: Job, number: int, *, renders: bool) -> tuple[Replay, list[Any]]:
    """Run the block that holds episode ``number``. Return that episode, and its images if it ``renders``."""
    block = next(block for block in job.blocks(cert.run.planned) if number < block.first + block.size)
    if job.schedule.in_sequence:  # the env carries state from the earlier episodes
        for earlier in islice(job.blocks(cert.run.planned), block.number):
            job.run(earlier)
    parameters = job.parameters(number, 1).of_episode(0)
    return play_block(job, block, number, _length(cert, number), parameters, renders=renders)


def play_block(
    job: Job, block: Block, number: int, length: int, parameters: Mapping[str, Any], *, renders: bool
) -> tuple[Replay, list[Any]]:
    """Play a block, and return its episode ``number``, which has these parameters and about this ``length``."""
    stride = 1 + length // MAX_GIF_FRAMES
    states = []
    actions = []
    images = []
    assert job.spec is not None
    review = job.spec.review(1)

    def watch(offset: int, moment: TimeStep) -> None:
        row = number - block.first - offset
        for position in np.flatnonzero(moment.rows == row):
            review.add(np.zeros(1, int), moment.reading.take(np.array([position])))
            states.append(moment.frame.states[position].copy())
            if moment.actions is not None:
                actions.append(moment.actions[position].copy())
            if renders and (moment.frame.step % stride == 0 or moment.outcome[position]):
                images.append(_render(job.batch, row))

    position = number - block.first
    result = job.run(block._replace(keep_starts=True), watch)
    outcome = Outcome(result.outcome[position]).name.lower()
    margin = np.nan
    if outcome != "undecided":
        margin = float(review.findings(result.outcome[position : position + 1]).margin[0])
    replayed = Replay(
        episode=number,
        outcome=outcome,
        step=len(actions),
        reason=result.reason[position],
        states=np.array(states),
        actions=np.array(actions),
        margin=margin,
        violation=review.violation(0),
        parameters=parameters,
    )
    return replayed, images


def _repeats_first_failure(cert: Certificate, job: Job) -> bool:
    """Version 1 does not store its schedule, so the first failure tells which one it had."""
    if not cert.counterexamples or job.schedule.in_sequence:  # playing it would change the env's state
        return True
    recorded = cert.counterexamples[0]
    replayed, _ = _play(cert, job, recorded.episode, renders=False)
    if not _has_same_ending(recorded, replayed, job.batch.layout):
        return False
    logged_another_state = replayed.states.shape[1] != recorded.end.size
    return logged_another_state or np.allclose(replayed.states[-1], recorded.end, rtol=1e-3, atol=1e-6, equal_nan=True)


def _has_same_ending(recorded: Failure, replayed: Replay, layout: Layout) -> bool:
    """Whether both end at the same step for the same reason, allowing for the wording of other releases.

    The prefixes ``broke:`` and ``violated:`` mean the same, and ``x[0]`` may have a name by now. Version 1 did not
    name the part of a target that was missed.
    """
    names = {f"x[{column}]": name for column, name in enumerate(layout.names)}

    def normalised(reason: str) -> str:
        reason = reason.replace("broke: ", "violated: ")
        return re.sub(r"x\[\d+\]", lambda match: names.get(match[0], match[0]), reason)

    reason = normalised(replayed.reason)
    return recorded.step == replayed.step and normalised(recorded.reason) in (reason, reason.partition(MISSED)[0])


def _require_recorded_ending(cert: Certificate, replayed: Replay, layout: Layout) -> None:
    for recorded in cert.counterexamples:
        if recorded.episode == replayed.episode and not _has_same_ending(recorded, replayed, layout):
            raise EnvError(
                f"Episode {replayed.episode} no longer fails at step {recorded.step}; it ends in "
                f"{replayed.outcome} at step {replayed.step}. {CHANGED}"
            )


def _length(cert: Certificate, number: int) -> int:
    """The episode's number of steps, or the most that any took."""
    known = (failure.step for failure in cert.counterexamples if failure.episode == number)
    return next(known, max(ending.step for ending in cert.endings))


def _render(batch: Any, row: int) -> Any:
    from PIL import Image

    try:
        return Image.fromarray(batch.render(row))
    except gymnasium.error.DependencyNotInstalled as error:
        raise EnvError(f"The environment cannot draw itself: {error}") from error
    except (gymnasium.error.Error, NotImplementedError, TypeError, ValueError) as error:
        raise EnvError(f'The environment cannot draw itself: {error}. It needs render_mode="rgb_array".') from error
