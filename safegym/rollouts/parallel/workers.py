"""Runs blocks here or in other processes, and hands their results back in order."""

from __future__ import annotations

import multiprocessing
import os
import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import BrokenExecutor, CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from safegym.errors import ArgumentError, EnvError, SafeGymError
from safegym.rollouts.job import Block, Episodes, Job
from safegym.rollouts.parallel.serialization import SerializedJob, WorkerReply, initialize_worker, run_in_worker
from safegym.rollouts.schedule import Restart

_MIN_SECONDS_FOR_POOL = 1.0
"""Unless the user asks for workers, they start only for a run that is expected to take longer than this."""
_MAX_DEFAULT_PROCESSES = 8
_ASSUMED_EXECUTOR_WORKERS = 4
"""For an executor that does not tell its size."""
_MAX_ATTEMPTS = 4
"""A block whose worker dies this many times ends the run."""
_PENDING_PER_WORKER = 2
"""Unfinished blocks for each worker: one that it plays, and one that waits."""
_LOOKAHEAD_PER_WORKER = 8
"""Blocks for each worker that may be started ahead of the one that is due. An early stop wastes them."""
_POLL_SECONDS = 0.001
_SHUTDOWN_POLL_SECONDS = 0.002
_SHUTDOWN_POLLS = 200


def check_worker_options(n_jobs: Any, executor: Any) -> None:
    """Raise ``ArgumentError`` if the user's ``n_jobs`` or ``executor`` is invalid, or both are given."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ArgumentError(f"n_jobs is {n_jobs!r}. Give a number of processes, or -1 for every core.")
    if executor is not None and (n_jobs is not None or not hasattr(executor, "submit")):
        raise ArgumentError("executor takes a concurrent.futures executor or a Dask client, without n_jobs.")


def process_count(n_jobs: int | None) -> int:
    """How many processes ``n_jobs`` stands for. By default there is one for each core, up to eight."""
    from joblib import cpu_count, effective_n_jobs

    if n_jobs:
        return int(effective_n_jobs(n_jobs))
    is_nested = multiprocessing.parent_process() is not None  # whoever started this process uses the cores
    return 1 if is_nested else int(min(cpu_count(), _MAX_DEFAULT_PROCESSES))


def new_pool(workers: int) -> Any:
    """An executor of single-threaded processes, which end with this one. Its ``shutdown`` takes ``kill_workers``."""
    from joblib.externals.loky import ProcessPoolExecutor

    single_threaded = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    return ProcessPoolExecutor(workers, initializer=initialize_worker, initargs=(os.getpid(),), env=single_threaded)


def stop_shared_pool(pool: Any) -> None:
    """End a pool from ``new_pool`` that runs have used as their ``executor``.

    They leave cancelled blocks in its queue, on which loky's shutdown raises, and then never ends the workers. So one
    more task is sent through the queue first.
    """
    try:
        with suppress(BrokenExecutor):
            pool.submit(int).result()
    finally:
        pool.shutdown(kill_workers=True)


@dataclass
class _Task:
    block: Block
    future: Future[WorkerReply] | None = None
    reply: WorkerReply | None = None
    attempts: int = 0


class Workers:
    """Plays the blocks of a job in parallel. The results never depend on which process played a block.

    With neither ``n_jobs`` nor ``executor``, other cores join once the run proves long enough. A job that cannot be
    copied runs in this process. Call ``close`` when done.

    Args:
        job: The job whose blocks are played.
        n_jobs: The number of processes including this one, or -1 for every core.
        executor: A ``concurrent.futures`` executor or a Dask client, whose workers play all the blocks.

    Attributes:
        notes: Messages for the user, if the workers that they asked for could not be used.

    Raises:
        ArgumentError: If ``n_jobs`` or ``executor`` is invalid, or both are given.
    """

    def __init__(self, job: Job, *, n_jobs: int | None = None, executor: Any = None) -> None:
        check_worker_options(n_jobs, executor)
        self.job = job
        self.n_jobs = n_jobs
        self.executor = executor
        self.notes: list[str] = []
        self._local_only = n_jobs == 1 or not job.supervisor.portable
        self._parallel_requested = executor is not None or n_jobs not in (None, 1)
        self._pool: Any = None
        self._serialized: SerializedJob | None = None
        self._n_workers = 0
        self._handshake: Future[WorkerReply] | None = None
        self._last_future: Future[WorkerReply] | None = None
        self._local_seconds = 0.0
        self._local_episodes = 0
        self._is_long_run = False
        if self._parallel_requested and not job.supervisor.portable and not job.supervisor.notes:
            self.notes.append("The agent or the environment cannot be copied, so all episodes ran in this process.")

    def run(self, blocks: Iterable[Block], foreseen: int = 0) -> Generator[tuple[Block, Episodes], None, None]:
        """Play blocks, and yield their results in order.

        Args:
            blocks: The blocks. They are consumed only a little ahead of the results, so the caller may stop early.
            foreseen: The number of episodes that the caller will certainly read, to judge whether workers are
                worthwhile.

        Yields:
            Each block with its results.

        Raises:
            Restart: If a check fails in a block, when that block's turn comes. So does any other error of a block.
            EnvError: If workers die repeatedly on one block.
        """
        upcoming = iter(blocks)
        tasks = deque[_Task]()
        try:
            while True:
                self._start_pool_if_useful(foreseen)
                if self._handshake_done():
                    self._collect_replies(tasks)
                max_pending = _PENDING_PER_WORKER * self._n_workers
                while self._pool_takes_work() and sum(task.reply is None for task in tasks) < max_pending:
                    if len(tasks) >= _LOOKAHEAD_PER_WORKER * self._n_workers or (block := next(upcoming, None)) is None:
                        break
                    tasks.append(self._submit(_Task(block)))
                if tasks and tasks[0].reply is not None:
                    task = tasks.popleft()
                    assert task.reply is not None
                    yield task.block, task.reply.episodes()
                elif self._should_run_here(tasks) and (block := next(upcoming, None)) is not None:
                    tasks.append(_Task(block, reply=self._run_here(block)))
                elif tasks or (self._handshake is not None and self.executor is not None):
                    time.sleep(_POLL_SECONDS)
                else:
                    return
        finally:
            if self.executor is not None:  # close() kills our own pool, but the user's executor lives on
                for task in tasks:
                    if task.future is not None:
                        task.future.cancel()

    def close(self) -> None:
        """End the processes that it started, which may be busy with blocks that nobody needs."""
        if self._serialized is not None:
            self._serialized.withdraw()
        if self.executor is None and self._pool is not None:
            # Loky's thread raises if it is shut down between a submission and its turn to pass that on.
            for _ in range(_SHUTDOWN_POLLS):
                time.sleep(_SHUTDOWN_POLL_SECONDS)
                if self._last_future is None or self._last_future.running() or self._last_future.done():
                    break
            self._pool.shutdown(kill_workers=True)

    def _should_run_here(self, tasks: deque[_Task]) -> bool:
        """Whether this process should play the next block itself, instead of waiting for a worker."""
        return self._local_only or (
            self.executor is None and len(tasks) < _LOOKAHEAD_PER_WORKER * max(self._n_workers, 1)
        )

    def _run_here(self, block: Block) -> WorkerReply:
        began = time.perf_counter()
        try:
            return WorkerReply(self.job.run(block))
        except SafeGymError as error:  # it is raised in its turn, and not at all if the run stops before it
            return WorkerReply(error=error)
        finally:
            self._local_seconds += time.perf_counter() - began
            self._local_episodes += block.size

    def _start_pool_if_useful(self, foreseen: int) -> None:
        expected_seconds = self._local_seconds * max(foreseen / max(self._local_episodes, 1), 1)
        self._is_long_run = expected_seconds > _MIN_SECONDS_FOR_POOL
        if self._local_only or self._n_workers or not (self._parallel_requested or self._is_long_run):
            return
        try:
            self._open_pool()
            if self._n_workers:
                self._serialized = SerializedJob.of(self.job)
                self._handshake = self._last_future = self._pool.submit(run_in_worker, self._serialized, None)
            self._local_only = not self._n_workers
        except Restart:
            raise
        except Exception as error:  # the user's objects may refuse to be pickled, each in its own way
            self._fall_back_to_local(f"the run cannot be sent to workers ({error})")

    def _open_pool(self) -> None:
        if self.executor is None:
            self._n_workers = process_count(self.n_jobs) - 1
            if self._n_workers:
                self._pool = new_pool(self._n_workers)
        elif hasattr(self.executor, "get_executor"):
            self._pool = self.executor.get_executor(pure=False)
            self._n_workers = max(len(self.executor.nthreads()), 1)
        else:
            self._pool = self.executor
            self._n_workers = getattr(self.executor, "_max_workers", _ASSUMED_EXECUTOR_WORKERS)

    def _pool_takes_work(self) -> bool:
        """A long run queues blocks for workers that are still starting; a short one would only wait for them."""
        return self._pool is not None and not self._local_only and (self._handshake is None or self._is_long_run)

    def _handshake_done(self) -> bool:
        """Whether the first worker has shown that it holds the same run, or has failed to."""
        if self._handshake is not None and self._handshake.done():
            handshake = self._handshake
            self._handshake = None
            try:
                handshake.result().raise_if_failed()
            except Exception as error:
                self._fall_back_to_local(f"a worker could not take the run ({error})")
        return self._handshake is None

    def _fall_back_to_local(self, reason: str) -> None:
        if self._parallel_requested and not self._local_only:
            self.notes.append(f"The remaining episodes ran in this process: {reason}.")
        self._local_only = True

    def _submit(self, task: _Task, *, send_job: bool = False) -> _Task:
        """Send a block to the pool, or play it here if the pool is unusable.

        Only the job's token is sent, unless ``send_job`` is set because a worker has replied that it lacks the job.
        """
        try:
            if not self._local_only and self._serialized is not None:
                job_or_token = self._serialized if send_job else self._serialized.token
                task.future = self._last_future = self._pool.submit(run_in_worker, job_or_token, task.block)
                return task
        except BrokenExecutor:
            if self.executor is None:
                self._open_pool()
                return self._submit(task, send_job=send_job)
            self._fall_back_to_local("a worker died, and the executor takes no more work")
        task.future = None
        task.reply = self._run_here(task.block)
        return task

    def _collect_replies(self, tasks: deque[_Task]) -> None:
        """Store the replies that have arrived. Resubmit a block whose worker died or lacked the job."""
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
                reply = WorkerReply(
                    error=EnvError(
                        f"{_MAX_ATTEMPTS} workers in a row died on episodes {task.block.first} to {last} ({error!r}). "
                        "The environment may crash or run out of memory there; try n_jobs=1."
                    )
                )
            if reply.job_missing:
                self._submit(task, send_job=True)
            else:
                task.reply = reply
