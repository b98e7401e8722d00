"""Sends a job to a worker once, and has the worker show that it holds the same job."""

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
_KEPT = 4
_received: dict[str, Job] = {}
"""The last few jobs that this process was sent."""
_sent: weakref.WeakValueDictionary[str, Job] = weakref.WeakValueDictionary()
"""Jobs that this process made: its own threads run them without a copy."""


class Parcel(NamedTuple):
    token: str
    payload: bytes
    sample: np.ndarray
    """As the sender saw it."""

    @classmethod
    def of(cls, job: Job) -> Parcel:
        parcel = cls(secrets.token_hex(16), _dumps(job), job.sample())
        _sent[parcel.token] = job
        return parcel

    def withdraw(self) -> None:
        """Wait for any thread that runs the job here, and let no other begin: it steps the user's own objects."""
        with GLOBALS_LOCK:
            _sent.pop(self.token, None)


@dataclass
class Reply:
    result: Episodes | None = None
    error: SafeGymError | None = None
    lacks_the_run: bool = False

    def confirm(self) -> None:
        if self.error is not None:
            raise self.error

    def episodes(self) -> Episodes:
        self.confirm()
        assert self.result is not None
        return self.result


def settle(parent: int) -> None:
    """Starts a worker of ours, which ends with the process ``parent`` however that ends.

    Ctrl-C is for the parent to handle, and what an env prints stays out of the results.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:  # an orphan gets another parent
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def serve(parcel: Parcel | str, block: Block | None) -> Reply:
    """Runs in a worker, given the parcel or only its token."""
    try:
        with GLOBALS_LOCK:
            job = _job(parcel)
            if job is None:
                return Reply(lacks_the_run=True)
            return Reply(None if block is None else job.run(block))
    except SafeGymError as error:
        error.add_note(traceback.format_exc())
        return Reply(error=error)
    except (Exception, SystemExit) as error:
        return Reply(error=EnvError(f"A worker raised {error!r}. Try n_jobs=1 to see where."))


def _job(parcel: Parcel | str) -> Job | None:
    token = parcel if isinstance(parcel, str) else parcel.token
    job = _sent.get(token) or _received.get(token)
    if job is not None or isinstance(parcel, str):
        return job
    job = cloudpickle.loads(parcel.payload)
    sample = job.sample()
    if sample.shape != parcel.sample.shape or not np.allclose(sample, parcel.sample, 1e-4, 1e-6, equal_nan=True):
        raise EnvError("A worker's copy of the environment or the agent behaves differently. Match its packages.")
    _received[token] = job
    if len(_received) > _KEPT:
        del _received[next(iter(_received))]
    return job


def _dumps(job: Job) -> bytes:
    """The user's own modules go by value: a worker may lack them, and would not see what has changed in them."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [m for name, m in list(sys.modules.items()) if is_users(m) and m.__name__ == name not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(job)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
