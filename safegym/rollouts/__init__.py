"""The one episode loop, its seeds and its workers."""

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
