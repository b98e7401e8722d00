"""Runs blocks here or in other processes, and hands their results back in order."""

from __future__ import annotations

import multiprocessing
import os
import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import BrokenExecutor, CancelledError, Future
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from safegym.errors import ArgumentError, EnvError, SafeGymError
from safegym.rollouts.job import Block, Episodes, Job
from safegym.rollouts.parallel.shipping import Parcel, Reply, serve, settle
from safegym.rollouts.schedule import Restart

_WORTH_A_POOL = 1.0
"""Seconds of work, done or foreseen, from which other cores repay their start."""
_MOST_UNASKED = 8
_MAX_ATTEMPTS = 4


@dataclass
class _Task:
    block: Block
    future: Future[Reply] | None = None
    reply: Reply | None = None
    attempts: int = 0


class Workers:
    """``n_jobs`` processes, this one included, or the workers of an ``executor`` or a Dask client.

    With neither, other cores join once the run proves long enough. The result never depends on who ran a block.
    """

    def __init__(self, job: Job, *, n_jobs: int | None = None, executor: Any = None) -> None:
        if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
            raise ArgumentError(f"n_jobs is {n_jobs!r}. Give a number of processes, or -1 for every core.")
        if executor is not None and (n_jobs is not None or not hasattr(executor, "submit")):
            raise ArgumentError("executor takes a concurrent.futures executor or a Dask client, without n_jobs.")
        self.job, self.n_jobs, self.given = job, n_jobs, executor
        self.notes: list[str] = []
        self._alone = n_jobs == 1 or not job.supervisor.portable
        self._asked = executor is not None or n_jobs not in (None, 1)
        self._pool: Any = None
        self._parcel: Parcel | None = None
        self._helpers = 0
        self._hello: Future[Reply] | None = None
        self._newest: Future[Reply] | None = None
        self._spent, self._done, self._long = 0.0, 0, False
        if self._asked and not job.supervisor.portable and not job.supervisor.notes:
            self.notes.append("The agent or the environment cannot be copied, so all episodes ran in this process.")

    def run(self, blocks: Iterable[Block], foreseen: int = 0) -> Generator[tuple[Block, Episodes], None, None]:
        """``foreseen`` is how many episodes will surely be read. ``blocks`` is drawn from only a little ahead."""
        upcoming, tasks = iter(blocks), deque[_Task]()
        try:
            while True:
                self._consider_pool(foreseen)
                if self._greeted():
                    self._collect(tasks)
                while self._takes_work() and sum(task.reply is None for task in tasks) < 2 * self._helpers:
                    if len(tasks) >= 8 * self._helpers or (block := next(upcoming, None)) is None:
                        break
                    tasks.append(self._submit(_Task(block)))
                if tasks and tasks[0].reply is not None:
                    task = tasks.popleft()
                    assert task.reply is not None
                    yield task.block, task.reply.episodes()
                elif self._lends_a_hand(tasks) and (block := next(upcoming, None)) is not None:
                    tasks.append(_Task(block, reply=self._run_here(block)))
                elif tasks or (self._hello is not None and self.given is not None):
                    time.sleep(0.001)
                else:
                    return
        finally:
            for task in tasks if self.given is not None else ():
                if task.future is not None:
                    task.future.cancel()

    def close(self) -> None:
        """End the processes that it started, which may be busy with blocks that nobody needs."""
        if self._parcel is not None:
            self._parcel.withdraw()
        if self.given is None and self._pool is not None:
            # Loky's thread raises if it is shut down between a submission and its turn to pass that on.
            for _ in range(200):
                time.sleep(0.002)
                if self._newest is None or self._newest.running() or self._newest.done():
                    break
            self._pool.shutdown(kill_workers=True)

    def _lends_a_hand(self, tasks: deque[_Task]) -> bool:
        return self._alone or (self.given is None and len(tasks) < 8 * max(self._helpers, 1))

    def _run_here(self, block: Block) -> Reply:
        began = time.perf_counter()
        try:
            return Reply(self.job.run(block))
        except SafeGymError as error:  # it is raised in its turn, and not at all if the run stops before it
            return Reply(error=error)
        finally:
            self._spent, self._done = self._spent + time.perf_counter() - began, self._done + block.size

    def _consider_pool(self, foreseen: int) -> None:
        self._long = self._spent * max(foreseen / max(self._done, 1), 1) > _WORTH_A_POOL
        if self._alone or self._helpers or not (self._asked or self._long):
            return
        try:
            self._open_pool()
            if self._helpers:
                self._parcel = Parcel.of(self.job)
                self._hello = self._newest = self._pool.submit(serve, self._parcel, None)
            self._alone = not self._helpers
        except Restart:
            raise
        except Exception as error:  # the user's objects may refuse to be pickled, each in its own way
            self._give_up(f"the run cannot be sent to workers ({error})")

    def _open_pool(self) -> None:
        if self.given is None:
            from joblib import cpu_count, effective_n_jobs
            from joblib.externals.loky import ProcessPoolExecutor

            nested = multiprocessing.parent_process() is not None  # whoever started this process uses the cores
            by_default = 1 if nested else min(cpu_count(), _MOST_UNASKED)
            self._helpers = (effective_n_jobs(self.n_jobs) if self.n_jobs else by_default) - 1
            single = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
            if self._helpers:
                self._pool = ProcessPoolExecutor(self._helpers, initializer=settle, initargs=(os.getpid(),), env=single)
        elif hasattr(self.given, "get_executor"):
            self._pool, self._helpers = self.given.get_executor(pure=False), max(len(self.given.nthreads()), 1)
        else:
            self._pool, self._helpers = self.given, getattr(self.given, "_max_workers", 4)

    def _takes_work(self) -> bool:
        """A long run queues blocks for workers that are still starting; a short one would only wait for them."""
        return self._pool is not None and not self._alone and (self._hello is None or self._long)

    def _greeted(self) -> bool:
        """Whether the first worker has shown that it holds the same run, or has failed to."""
        if self._hello is not None and self._hello.done():
            hello, self._hello = self._hello, None
            try:
                hello.result().confirm()
            except Exception as error:
                self._give_up(f"a worker could not take the run ({error})")
        return self._hello is None

    def _give_up(self, reason: str) -> None:
        if self._asked and not self._alone:
            self.notes.append(f"The remaining episodes ran in this process: {reason}.")
        self._alone = True

    def _submit(self, task: _Task, *, whole: bool = False) -> _Task:
        """A block travels with the parcel's token alone. A worker that lacks the run asks for it."""
        try:
            if not self._alone and self._parcel is not None:
                parcel = self._parcel if whole else self._parcel.token
                task.future = self._newest = self._pool.submit(serve, parcel, task.block)
                return task
        except BrokenExecutor:
            if self.given is None:
                self._open_pool()
                return self._submit(task, whole=whole)
            self._give_up("a worker died, and the executor takes no more work")
        task.future, task.reply = None, self._run_here(task.block)
        return task

    def _collect(self, tasks: deque[_Task]) -> None:
        for task in tasks:
            if task.reply is not None or task.future is None or not task.future.done():
                continue
            try:
                reply = task.future.result()
            except (Exception, CancelledError) as error:  # the worker was lost: an episode's own error is a reply
                task.attempts += 1
                if task.attempts < _MAX_ATTEMPTS:
                    self._submit(task)
                    continue
                last = task.block.first + task.block.size - 1
                reply = Reply(
                    error=EnvError(
                        f"{_MAX_ATTEMPTS} workers in a row died on episodes {task.block.first} to {last} ({error!r}). "
                        "The environment may crash or run out of memory there; try n_jobs=1."
                    )
                )
            if reply.lacks_the_run:
                self._submit(task, whole=True)
            else:
                task.reply = reply
