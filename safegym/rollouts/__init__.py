"""Plays episodes: the episode loop, its seeds, its checks of independence, and its worker processes.

``prepare`` turns the user's agent, environment and spec into a ``Job``, which is divided as follows.

- A *block* is a range of consecutive episodes with its own random streams. It is the unit that ``Workers`` hands to a
process, so results do not depend on the number of processes.
- A *wave* is the part of a block that is played at once, in lock step, by ``loop.run_episodes``.
- A *row* is one episode of a wave, and the index of the environment that plays it in a ``Batch``.

A ``Supervisor`` checks that batching and copying give the same results as playing one episode at a time, and falls back
to a slower ``Schedule`` where they do not.
"""

from safegym.rollouts.checks.supervisor import Supervisor
from safegym.rollouts.collector import collect
from safegym.rollouts.job import Block, Episodes, Job
from safegym.rollouts.parallel.workers import Workers
from safegym.rollouts.recording import Failure
from safegym.rollouts.setup import Setup, prepare
from safegym.rollouts.sources.opening import Source, open_env

__all__ = [
    "Block",
    "Episodes",
    "Failure",
    "Job",
    "Setup",
    "Source",
    "Supervisor",
    "Workers",
    "collect",
    "open_env",
    "prepare",
]
