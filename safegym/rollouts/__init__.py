"""The one episode loop, its seeds and its workers."""

from safegym.rollouts.collector import collect
from safegym.rollouts.job import Block, Episodes, Job
from safegym.rollouts.recording import Failure
from safegym.rollouts.setup import Setup, prepare
from safegym.rollouts.sources import Source, open_env
from safegym.rollouts.workers import Workers

__all__ = ["Block", "Episodes", "Failure", "Job", "Setup", "Source", "Workers", "collect", "open_env", "prepare"]
