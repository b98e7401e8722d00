"""Plays the episodes of a plan, in order, until it says to stop."""

from __future__ import annotations

import math
import time
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from safegym.certification.rounding import at_least, at_most
from safegym.certification.running.checkpoint import Checkpoint
from safegym.certification.running.plan import Plan, Stop
from safegym.certification.running.tally import Tally
from safegym.rollouts import Job, Workers
from safegym.rollouts.progress import Progress


class Played(NamedTuple):
    """The episodes that count, why there are no more, and warnings about the workers or the checkpoint."""

    tally: Tally
    stop: Stop
    notes: list[str]


def play(
    job: Job,
    plan: Plan,
    empty: Tally,
    progress_line: Progress,
    *,
    n_jobs: int | None = None,
    executor: Any = None,
    saver: Checkpoint | None = None,
    deadline: float = math.inf,
) -> Played:
    """Run a job. Ctrl-C ends it with the episodes so far.

    Args:
        job: The episodes.
        plan: When to stop.
        empty: The tally of no episodes, from which the run starts again whenever a check discards it.
        progress_line: Shows the progress.
        n_jobs: As for ``certify``.
        executor: As for ``certify``.
        saver: Keeps the progress, and gives that of an earlier run.
        deadline: On the monotonic clock. The run counts as interrupted before a block that would end past it.

    Returns:
        The tally, the reason for stopping, and any warnings.
    """
    # Only the first attempt takes the checkpoint's progress: a restart discards every episode so far.
    resumed = [saver.resume()] if saver else []

    def attempt() -> Played:
        tally, stop = resumed.pop() if resumed else (empty, None)
        with closing(Workers(job, n_jobs=n_jobs, executor=executor)) as workers:
            if stop is None:
                tally, stop = _play_from(job, plan, tally, workers, saver, progress_line, deadline)
        return Played(tally, stop, [*workers.notes, *(saver.notes if saver else ())])

    return job.retrying(attempt)


def _play_from(
    job: Job,
    plan: Plan,
    tally: Tally,
    workers: Workers,
    saver: Checkpoint | None,
    progress_line: Progress,
    deadline: float,
) -> tuple[Tally, Stop]:
    """Add blocks to ``tally`` until the plan stops the run, the deadline nears, or the user interrupts."""
    stop: Stop | None = None
    last_block = time.monotonic()
    blocks = (tally.request(block) for block in job.blocks(plan.total, tally.blocks, tally.episodes))
    try:
        with closing(workers.run(blocks, plan.total if plan.fixed else 0)) as results:
            for block, result in results:
                count, stop_after_block = plan.stop_within(tally, result.outcome)
                # One statement on purpose. After a Ctrl-C between two, the tally and the stop would not match.
                tally, stop = tally.plus(block, result, count), stop_after_block
                if saver:
                    saver.save(tally, stop, now=stop is not None)
                now = time.monotonic()
                if stop or now + 2 * (now - last_block) > deadline:  # a block is at most twice the one before
                    break
                last_block = now
                progress_line.update(partial(_progress_text, plan, tally))
    except KeyboardInterrupt:
        if saver:
            saver.save(tally, stop, now=True)
    return tally, stop or "interrupted"


def _progress_text(plan: Plan, tally: Tally) -> str:
    lower, upper = plan.bounds(tally.successes, tally.undecided, tally.episodes, "interrupted")
    return f"{tally.episodes:,} episodes: success is {at_least(lower)} to {at_most(upper)}"
