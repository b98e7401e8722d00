"""Running a certificate again: one episode of it, or all."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import gymnasium
import numpy as np

from safegym.arguments import whole_number
from safegym.certification.certificate import Certificate
from safegym.certification.certify import certify
from safegym.certification.recipe import recipe
from safegym.errors import ArgumentError, EnvError
from safegym.frames import state_text
from safegym.rollouts import prepare
from safegym.rollouts.loop import Moment
from safegym.specs import Outcome
from safegym.storage.files import PathLike, atomic_write, writable

MAX_GIF_FRAMES = 500


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """One episode: ``states`` ``(step + 1, d)`` and ``actions`` ``(step, m)``."""

    episode: int
    outcome: str
    step: int
    reason: str
    states: np.ndarray
    actions: np.ndarray

    def __repr__(self) -> str:
        ending = f"{self.outcome} at step {self.step}" + (f": {self.reason}" if self.reason else "")
        first, last = state_text(self.states[0]), state_text(self.states[-1])
        return f"Episode {self.episode}: {ending}\n  from {first}\n  to   {last}"


@dataclass(frozen=True, repr=False)
class Verification:
    """Whether each part still matches the stored certificate. It is true if all do."""

    agent: bool
    environment: bool
    result: bool
    stored: Certificate
    fresh: Certificate

    def __bool__(self) -> bool:
        return self.agent and self.environment and self.result

    def __repr__(self) -> str:
        lines = ["VERIFIED: the certificate still holds." if self else "MISMATCH: the certificate does not repeat."]
        for part in ("agent", "environment", "result"):
            lines.append(f"  {part:<12} {'matches' if getattr(self, part) else 'DIFFERS'}")
        then, now = self.stored.run.versions, self.fresh.run.versions
        lines += [
            f"  {name} was {then[name]}, and is {now[name]}" for name in then if then[name] != now.get(name, then[name])
        ]
        return "\n".join(lines if self.result else [*lines, "", f"Now: {self.fresh}"])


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
    job = prepare(**arguments).job
    block = next(block for block in job.blocks(cert.run.planned) if number < block.first + block.size)
    states, actions, images, stride = [], [], [], 1 + _length(cert, number) // MAX_GIF_FRAMES

    def watch(offset: int, moment: Moment) -> None:
        row = number - block.first - offset
        for at in np.flatnonzero(moment.rows == row):
            states.append(moment.frame.states[at].copy())
            actions.extend([] if moment.actions is None else [moment.actions[at].copy()])
            if gif is not None and (moment.frame.step % stride == 0 or moment.outcome[at]):
                images.append(_draw(job.batch, row))

    with closing(job.batch):
        for earlier in islice(job.blocks(cert.run.planned), block.number if job.carries else 0):
            job.run(earlier)
        result, at = job.run(block, watch), number - block.first
    outcome = Outcome(result.outcome[at]).name.lower()
    again = Replay(number, outcome, len(actions), result.reason[at], np.array(states), np.array(actions))
    for kept in cert.counterexamples:
        if kept.episode == number and (kept.step, kept.reason) != (again.step, again.reason):
            raise EnvError(
                f"Episode {number} no longer fails at step {kept.step}; it ends in {outcome} at step {again.step}. "
                "The agent or the environment has changed: `safegym verify` says which."
            )
    if gif is not None:
        with atomic_write(gif) as file:
            pause = [max(min(4000 // len(images), 250), 20)] * (len(images) - 1) + [1500]
            images[0].save(file, "GIF", save_all=True, append_images=images[1:], duration=pause, loop=0)
    return again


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


def verify(certificate: Certificate | PathLike, **changes: Any) -> Verification:
    """Run a certificate again, and say whether agent, environment and result still match. See ``replay``."""
    cert, arguments = recipe(certificate, changes)
    if cert.stopped == "interrupted":
        raise ArgumentError("The run of this certificate was interrupted. Run it to its end, and verify that.")
    size: dict[str, Any] = {"episodes" if cert.run.fixed else "max_episodes": cert.run.planned}
    fresh = certify(**arguments, **size, threshold=cert.threshold, confidence=cert.confidence, estimate=False)
    if fresh.stopped == "interrupted":
        raise KeyboardInterrupt
    claims = [(c.verdict, c.episodes, c.successes, c.failures, c.undecided, c.run.claim) for c in (cert, fresh)]
    bounds = np.allclose([cert.lower, cert.upper], [fresh.lower, fresh.upper], rtol=0, atol=1e-9)
    agent = all(cert.run.agent.get(key) == fresh.run.agent.get(key) for key in ("sha256", "deterministic"))
    episodes = cert.digest == fresh.digest
    # With the same agent, other episodes can only come from the environment, whatever its files say.
    environment = cert.run.env.get("sha256") == fresh.run.env["sha256"] and (episodes or not agent)
    return Verification(agent, environment, episodes and claims[0] == claims[1] and bool(bounds), cert, fresh)
