"""Migration: the hashes and the seed streams of certificates and checkpoints in version 1 of their formats.

Version 1 did not store its schedule. It batched a function that draws random numbers, cast every action to the type
of its space, and played trial episodes before the run.
"""

from __future__ import annotations

import hashlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from safegym.envs.catalog import entries
from safegym.frames import Frame, Layout
from safegym.frames.layers import layers
from safegym.introspection.ownership import package_of
from safegym.policies import Memory, Policy
from safegym.policies.batching import act_on_each
from safegym.policies.code import digest
from safegym.policies.policy import conform
from safegym.rollouts import Job, Setup, prepare
from safegym.rollouts.loop import run_episodes
from safegym.rollouts.schedule import Schedule
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.recipes import arguments_of
from safegym.rollouts.sources.time_limits import LiftedTimeLimit
from safegym.rollouts.sources.vectors import VectorBatch

Calls = Literal["batch", "one row wide", "batch, then each state"]
"""The ways in which version 1 may have called the user's agent."""
_TRIAL_STEPS = 200
_MOST_TRIALS = 40
"""With ``_TRIAL_STEPS``, the limits on version 1's trial episodes. They must stay as that release had them."""


def agent_hash(policy: Policy) -> str | None:
    """What version 1 stored as the agent's ``sha256``."""
    stored_now = policy.describe()["sha256"]
    by_pickle = stored_now == digest(policy.hashed_parts()) if policy.foreign else False
    return digest(policy.hashed_parts(), version=1) if by_pickle else stored_now


def env_matches(stored: dict[str, Any], setup: Setup) -> bool | None:
    """Whether an environment that has not played is the one of a version 1 record; ``None`` if that cannot be told.

    That hash took in the source of safegym's own layers, which changes between releases. So one of our environments
    is known by its id and its arguments here, and by its behaviour when the episodes are run again.
    """
    source = setup.source
    parts = [*([] if source.system is None else [source.system]), *layers(source.env)]
    classes = [part.replaces if isinstance(part, LiftedTimeLimit) else type(part) for part in parts]
    if "safegym" not in map(package_of, classes):
        matches = stored.get("sha256") == _env_hash(setup, classes)
        return None if matches and source.env is None else matches  # of a vector env, it took only the spaces
    if stored.get("id") is None or source.recipe["id"] is None:
        return None
    if (stored["id"], arguments_of(stored)) != (source.recipe["id"], arguments_of(source.recipe)):
        return False
    return True if stored["id"].removeprefix("safegym:") in entries() and not stored.get("wrappers") else None


def _env_hash(setup: Setup, classes: list[type]) -> str:
    """Of the spaces, the attributes that are named after a constructor's arguments, and the source files."""
    settings = []
    for layer in layers(setup.source.env):
        attributes = dict(vars(layer))
        if isinstance(layer, LiftedTimeLimit):
            attributes["_max_episode_steps"] = layer.lifted_to
        for name in inspect.signature(type(layer).__init__).parameters:
            value = attributes.get(name, attributes.get(f"_{name}"))
            if isinstance(value, str | int | float) and name != "render_mode":
                settings.append(f"{name}={value!r}")
    batch = setup.job.batch
    sha = hashlib.sha256(f"{batch.layout.space} {batch.action_layout.space} {', '.join(settings)}".encode())
    for module in dict.fromkeys(cls.__module__ for cls in classes):
        file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
        if module != "gymnasium.wrappers.common" and file.is_file():
            sha.update(file.read_bytes())
    return sha.hexdigest()


def jobs(notes: Sequence[str], arguments: dict[str, Any]) -> Iterator[Job]:
    """A job for each way in which version 1 may have played the certificate's episodes, the likeliest first.

    Args:
        notes: The certificate's, which tell what version 1 found out about the environment.
        arguments: Those of ``prepare`` that repeat its run.

    Yields:
        Jobs that the caller must close.
    """
    env_carries_state = any(note.startswith("The environment carries") for note in notes)
    one_copy = any(note.startswith("Copies of the environment") for note in notes)
    candidates: list[tuple[Calls, bool]] = [("batch", True)]
    for calls, native in candidates:  # the list grows once the first job shows what the agent and the env are
        schedule = Schedule(in_sequence=env_carries_state, cast_actions=True, native_vector_env=native)
        job = prepare(**arguments, schedule=schedule, checks=False).job
        if len(candidates) == 1 and job.policy.foreign:
            candidates += [("one row wide", True), ("batch, then each state", True)]
        if native and calls == "batch" and type(job.batch).__name__ == "CartPoleBatch":
            candidates.append(("batch", False))  # where rl_zoo3 had replaced TimeLimit
        if isinstance(job.batch, VectorBatch):
            job.batch.assign_in_order()
        if one_copy or calls == "one row wide":
            job.batch.narrow_to_one()
        if job.policy.episode_reset is not None:
            job.supervisor.call_agent_by_episode()
        if job.policy.foreign:
            job = replace(job, policy=_Version1Calls(job.policy, repeats_each=calls == "batch, then each state"))
        if env_carries_state:
            _play_trials(job)
        yield job


class _Version1Calls(Policy):
    """Calls the user's agent as version 1 did, without restoring its state between episodes.

    With ``repeats_each``, every batched call is followed by one call for each state. Version 1 did that once it had
    seen the agent draw a single random number for a whole batch.
    """

    def __init__(self, policy: Policy, *, repeats_each: bool) -> None:
        self.policy = policy
        self.repeats_each = repeats_each
        self.needs_masks = policy.needs_masks
        self.episode_reset = policy.episode_reset

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Any:
        if self.episode_reset is not None and frame.step == 0:
            self.episode_reset()
        return self.policy.act(frame, rng, memory)

    def actions(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        earlier = dict(memory)
        actions = conform(self.act(frame, rng, memory), len(frame), layout)
        if self.repeats_each and len(frame) > 1:
            return act_on_each(self.policy, frame, layout, rng, earlier)
        return actions


def _play_trials(job: Job) -> None:
    """Repeat version 1's trial episodes, which changed the state that an env carries between episodes.

    They were one reset if the agent was the user's code, and then short episodes, each played twice.
    """
    if isinstance(job.policy, _Version1Calls):
        _play_trial(job, 0, most_frames=1)
    frames = 0
    for number in range(_MOST_TRIALS):
        if number >= 2 and frames >= _TRIAL_STEPS:
            return
        _play_trial(job, number, _TRIAL_STEPS)
        frames += _play_trial(job, number, _TRIAL_STEPS)


def _play_trial(job: Job, number: int, most_frames: int) -> int:
    """Play one trial episode, and return how many frames it had, counting that of the reset."""
    start = None
    if job.starts is not None:
        with seeded_globals(sequence := stream(job.seed, "trial start", number)):
            start = job.starts.draw(1, np.random.default_rng(sequence))
    sequence = stream(job.seed, "trial", number)
    rng = np.random.default_rng(sequence)
    with seeded_globals(sequence):
        seeds = rng.integers(2**31, size=1)
        moments = run_episodes(job.batch, job.supervisor.acting(job.policy), job.monitor(), seeds, start, rng)
        return len(list(islice(moments, most_frames)))
