"""Sends a job to a worker process once, and checks that the worker's copy behaves the same."""

from __future__ import annotations

import os
import secrets
import signal
import sys
import threading
import time
import traceback
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import cloudpickle
import numpy as np

from safegym.errors import EnvError, SafeGymError
from safegym.introspection.ownership import is_users
from safegym.rollouts.job import Block, Episodes, Job
from safegym.rollouts.seeds import GLOBALS_LOCK

_PARENT_POLL_SECONDS = 0.5
_SAMPLE_RTOL = 1e-4
_SAMPLE_ATOL = 1e-6
"""A worker's sample must match the sender's this closely. Another machine may round differently."""
_MAX_CACHED_JOBS = 4
_received: dict[str, Job] = {}
"""The last few jobs that this process was sent."""
_sent: weakref.WeakValueDictionary[str, Job] = weakref.WeakValueDictionary()
"""Jobs that this process made: its own threads run them without a copy."""


class SerializedJob(NamedTuple):
    """A pickled job.

    Attributes:
        token: A random id, by which a worker finds a job that it has already loaded.
        payload: The pickle.
        sample: The sender's ``job.sample()``, which the worker must reproduce.
    """

    token: str
    payload: bytes
    sample: np.ndarray

    @classmethod
    def of(cls, job: Job) -> SerializedJob:
        serialized = cls(secrets.token_hex(16), _dumps(job), job.sample())
        _sent[serialized.token] = job
        return serialized

    def withdraw(self) -> None:
        """Wait for any thread that runs the job here, and let no other begin: it steps the user's own objects."""
        with GLOBALS_LOCK:
            _sent.pop(self.token, None)


@dataclass
class WorkerReply:
    """A worker's answer to one request.

    Attributes:
        result: The episodes of the block, if one was asked for and played.
        error: What the block raised. It is returned, so that it can be told from the death of the worker.
        job_missing: Whether the worker was sent only a token, and needs the whole job.
    """

    result: Episodes | None = None
    error: SafeGymError | None = None
    job_missing: bool = False

    def raise_if_failed(self) -> None:
        if self.error is not None:
            raise self.error

    def episodes(self) -> Episodes:
        self.raise_if_failed()
        assert self.result is not None
        return self.result


def initialize_worker(parent: int) -> None:
    """Set up a worker process so that it exits when the process with the id ``parent`` does, for whatever reason.

    Ctrl-C is left to the parent. Standard output goes to standard error, so that what an env prints stays out of the
    results.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:  # an orphan gets another parent
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def run_in_worker(serialized: SerializedJob | str, block: Block | None) -> WorkerReply:
    """Play a block in a worker.

    Args:
        serialized: The job, or only its token if the worker should already have it.
        block: The episodes to play, or ``None`` to only load and check the job.

    Returns:
        The result or the error. It raises nothing itself.
    """
    try:
        with GLOBALS_LOCK:
            job = _find_or_load_job(serialized)
            if job is None:
                return WorkerReply(job_missing=True)
            return WorkerReply(None if block is None else job.run(block))
    except SafeGymError as error:
        error.add_note(traceback.format_exc())
        return WorkerReply(error=error)
    except (Exception, SystemExit) as error:
        return WorkerReply(error=EnvError(f"A worker raised {error!r}. Try n_jobs=1 to see where."))


def _find_or_load_job(serialized: SerializedJob | str) -> Job | None:
    token = serialized if isinstance(serialized, str) else serialized.token
    job = _sent.get(token) or _received.get(token)
    if job is not None or isinstance(serialized, str):
        return job
    job = cloudpickle.loads(serialized.payload)
    sample = job.sample()
    same_shape = sample.shape == serialized.sample.shape
    if not (same_shape and np.allclose(sample, serialized.sample, _SAMPLE_RTOL, _SAMPLE_ATOL, equal_nan=True)):
        raise EnvError("A worker's copy of the environment or the agent behaves differently. Match its packages.")
    _received[token] = job
    if len(_received) > _MAX_CACHED_JOBS:
        del _received[next(iter(_received))]
    return job


def _dumps(job: Job) -> bytes:
    """The user's own modules go by value: a worker may lack them, and would not see what has changed in them."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if is_users(module) and module.__name__ == name and name not in registered
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(job)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
