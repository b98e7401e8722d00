"""Plays the episodes of a plan, in order, until it says to stop."""

from __future__ import annotations

import math
import time
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from safegym.certification.running.plan import Plan, Stop
from safegym.certification.running.tally import Tally
from safegym.certification.wording import at_least, at_most
from safegym.rollouts import Job, Workers
from safegym.rollouts.progress import Progress

if TYPE_CHECKING:
    from safegym.certification.running.checkpoint import Checkpoint


class Played(NamedTuple):
    """The episodes that count, why there are no more, and what went amiss with the workers or the checkpoint."""

    tally: Tally
    stop: Stop
    notes: list[str]


def play(
    job: Job,
    plan: Plan,
    empty: Tally,
    line: Progress,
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
        line: Shows the progress.
        n_jobs: As for ``certify``, and so is ``executor``.
        saver: Keeps the progress, and gives that of an earlier run.
        deadline: On the monotonic clock. The run counts as interrupted before a block that would end past it.
    """
    resumed = [saver.resume()] if saver else []

    def attempt() -> Played:
        tally, stop = resumed.pop() if resumed else (empty, None)
        with closing(Workers(job, n_jobs=n_jobs, executor=executor)) as workers:
            if stop is None:
                tally, stop = _play_on(job, plan, tally, workers, saver, line, deadline)
        return Played(tally, stop, [*workers.notes, *(saver.notes if saver else ())])

    return job.retrying(attempt)


def _play_on(
    job: Job, plan: Plan, tally: Tally, workers: Workers, saver: Checkpoint | None, line: Progress, deadline: float
) -> tuple[Tally, Stop]:
    stop: Stop | None = None
    last_block = time.monotonic()
    blocks = (tally.request(block) for block in job.blocks(plan.total, tally.blocks, tally.episodes))
    try:
        with closing(workers.run(blocks, plan.total if plan.fixed else 0)) as results:
            for block, result in results:
                count, found = plan.stop_within(tally, result.outcome)
                tally, stop = tally.plus(block, result, count), found  # in one step, since Ctrl-C may come between two
                if saver:
                    saver.save(tally, stop, now=stop is not None)
                now = time.monotonic()
                if stop or now + 2 * (now - last_block) > deadline:  # a block is at most twice the one before
                    break
                last_block = now
                line.update(partial(_progress_text, plan, tally))
    except KeyboardInterrupt:
        if saver:
            saver.save(tally, stop, now=True)
    return tally, stop or "interrupted"


def _progress_text(plan: Plan, tally: Tally) -> str:
    lower, upper = plan.bounds(tally.successes, tally.undecided, tally.episodes, "interrupted")
    return f"{tally.episodes:,} episodes: success is {at_least(lower)} to {at_most(upper)}"
