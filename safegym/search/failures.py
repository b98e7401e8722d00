"""Looks for failing episodes by choosing their starts. Such episodes are no sample, so they never enter a bound."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arguments import checks_option_names, whole_number
from safegym.errors import ArgumentError, SafeGymError
from safegym.frames import thinned
from safegym.rollouts import Block, Failure, Job, prepare
from safegym.rollouts.progress import Progress
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.setters import Setter
from safegym.rollouts.sources.vectors import NativeBatch
from safegym.rollouts.starts import Starts
from safegym.search.start_selection import StartSelector, estimated_risk
from safegym.specs import Outcome, Specification
from safegym.transitions import Transitions

POOL = 50_000
POOL_NUMBERS = 2**19
"""The most starts to choose from, and the most numbers in them."""
_SMALLEST_POOL = 256
_CHECKED_STARTS = 8
"""How many of the env's own starts are set, to check that its observations are its states."""
BLOCK = 4
_BLOCK_DIVISOR = 8
"""A block has an eighth as many episodes as have run, and at least ``BLOCK``."""
LOGGED_STEPS = 8000
LOGGED_NUMBERS = 2**21
"""The most transitions, and numbers of state, that are logged between one fit of the embedding and the next."""


@dataclass(frozen=True, repr=False)
class Search:
    """The failures found, as a sequence. Their number says nothing about the probability of failure.

    Attributes:
        failures: The failing episodes, in the order in which they were found.
        episodes: All that were run, those that fitted the embedding included.
        seed: The seed that repeats the search.
        notes: Warnings, such as that no embedding could be fitted.
    """

    failures: tuple[Failure, ...]
    episodes: int
    seed: int
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.failures)

    def __iter__(self) -> Iterator[Failure]:
        return iter(self.failures)

    def __getitem__(self, index: int) -> Failure:
        return self.failures[index]

    def __repr__(self) -> str:
        noun = "failures" if len(self) > 1 else "failure"
        found = f"{len(self):,} {noun}" if self.failures else "no failure"
        head = f"SEARCH: {found} in {self.episodes:,} episodes. Their starts were chosen, so this bounds nothing."
        return "\n  ".join([head, *map(repr, self.failures[:10]), *self.notes])


@checks_option_names()
def find_failures(
    agent: Any,
    env: Any = None,
    spec: Specification | None = None,
    *,
    count: int = 5,
    max_episodes: int = 1000,
    starts: Any = None,
    set_state: Setter | None = None,
    seed: int | None = 0,
    progress: bool | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    vary: Mapping[str, Any] | None = None,
    sensor_noise: ArrayLike = 0.0,
    action_noise: ArrayLike = 0.0,
    action_delay: int = 0,
    deterministic: bool = True,
    vecnormalize: Any = None,
    frame_stack: int | None = None,
    trust: bool = False,
    episode_timeout: float | None = None,
) -> Search:
    """Run episodes from the starts that look riskiest, to find examples of a rare failure.

    Every start is a draw from the env's own start distribution, or from ``starts``, and the env's state must be
    settable. An embedding ranks the draws; it is fitted anew each time the number of episodes has doubled.

    Args:
        agent: Anything that ``certify`` takes.
        env: An id, an instance, or a function that makes one.
        spec: What success means. A safegym environment supplies its own.
        count: Stop once this many episodes have failed.
        max_episodes: Stop once this many have run.
        starts: Replaces the env's start distribution, as for ``certify``.
        set_state: ``set_state(env, state)`` puts the unwrapped env into a start, and returns its observation.
        seed: Fixes the search. It shares no random numbers with a certificate of the same seed.
        progress: Whether to show progress on standard error; by default, on a terminal.
        env_kwargs: Keywords for making the env.
        wrappers: Applied to the env, the innermost first.
        vary: Parameters that are drawn anew for each episode, by name: a keyword of the env's constructor, an
            attribute of the env, or one of the next three. Each is ``(low, high)``, a list, or a SciPy distribution.
        sensor_noise: The standard deviation of Gaussian noise on what the agent sees, for all columns or for each.
        action_noise: The same for its actions. On discrete actions, the probability of a random one.
        action_delay: The steps by which each action is applied late.
        deterministic: Whether an SB3 agent takes its likeliest action, or samples one.
        vecnormalize: The observation statistics of an SB3 agent. ``None`` looks for them; ``False`` uses none.
        frame_stack: The ``n_stack`` of the ``VecFrameStack`` used in training.
        trust: Whether code from the agent's files may run.
        episode_timeout: Seconds after which an episode that hangs is given up.

    Returns:
        The failing episodes, with their states and actions.

    Raises:
        SafeGymError: If an argument is wrong, the env cannot be put in a state, or an episode raises.
    """
    count = whole_number("count", count)
    max_episodes = whole_number("max_episodes", max_episodes)
    options: dict[str, Any] = {
        "env_kwargs": env_kwargs,
        "wrappers": wrappers,
        "vary": vary,
        "sensor_noise": sensor_noise,
        "action_noise": action_noise,
        "action_delay": action_delay,
        "deterministic": deterministic,
        "vecnormalize": vecnormalize,
        "frame_stack": frame_stack,
        "trust": trust,
        "episode_timeout": episode_timeout,
    }
    setter = None if starts is None else set_state
    setup = prepare(agent, env, spec, seed=seed, purpose="search", starts=starts, set_state=setter, **options)
    job = setup.job
    with closing(job), closing(Progress(progress)) as progress_line:
        pool, observed = job.retrying(partial(_draw_pool, job, as_observed=setter is None))
        if starts is None and (set_state is not None or isinstance(job.batch, NativeBatch)):
            # A third party's native vector env cannot be put in a state; its plain one may.
            job = prepare(
                agent, env, spec, seed=job.seed, purpose="search", starts=pool, set_state=set_state, **options
            ).job
        with closing(job):
            if starts is None:
                job.retrying(partial(_require_observations_are_states, job, thinned(pool, _CHECKED_STARTS)))
            found = job.retrying(partial(_search, job, pool, observed, count, max_episodes, progress_line))
    return replace(found, notes=(*job.supervisor.notes, *found.notes))


def _draw_pool(job: Job, *, as_observed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Draw distinct starts, which takes resets and no steps.

    Args:
        job: Has the start distribution.
        as_observed: Whether a state that is set is also what the agent then observes.

    Returns:
        ``(n, k)`` the starts as they are set, and ``(n, d)`` as they are observed.
    """
    size = int(np.clip(POOL_NUMBERS // job.batch.layout.size, _SMALLEST_POOL, POOL))
    if job.starts is None:
        observed = np.unique(_first_observations(job, size), axis=0)
        observed = observed[np.isfinite(observed).all(axis=1)]
        if not len(observed):
            raise ArgumentError("The environment's reset gives no finite state. Fix its reset, or give starts=.")
        return observed, observed
    with seeded_globals(sequence := stream(job.seed, "search pool")):
        pool = (
            job.starts.draw(size, np.random.default_rng(sequence)) if job.starts.states is None else job.starts.states
        )
    pool = np.unique(pool, axis=0)
    if as_observed and pool.shape[1] == job.batch.layout.size:
        return pool, pool
    return pool, _first_observations(_starting_at(job, pool), len(pool))


def _require_observations_are_states(job: Job, observations: np.ndarray) -> None:
    """The env's own starts are known as observations. Under a wrapper that changes those, they are no states."""
    if not np.allclose(
        _first_observations(_starting_at(job, observations), len(observations)), observations, rtol=1e-4, atol=1e-6
    ):
        raise ArgumentError(
            "Setting the environment to one of its first observations gives another, so a wrapper changes them. "
            "Give starts=, as states of the unwrapped environment."
        )


def _first_observations(job: Job, count: int) -> np.ndarray:
    """``(count, d)`` the observations after that many resets."""
    with replace(job, purpose="search pool").waves(Block(0, 0, count), checked=False) as waves:
        return np.concatenate([next(moments).frame.states for _, moments in waves])


def _starting_at(job: Job, states: np.ndarray) -> Job:
    """The job whose block of ``len(states)`` episodes starts at these states, in order."""
    return replace(job, starts=Starts(job.batch.layout, sampler=lambda count, rng: states))


def _search(
    job: Job, pool: np.ndarray, observed: np.ndarray, count: int, max_episodes: int, progress_line: Progress
) -> Search:
    """Run blocks of episodes from chosen starts. ``pool`` and ``observed`` are the results of ``_draw_pool``."""
    selector = StartSelector(observed)
    log_room = min(LOGGED_STEPS, LOGGED_NUMBERS // job.batch.layout.size)
    failures: list[Failure] = []
    logs: list[Transitions] = []
    notes: list[str] = []
    episodes = 0
    block_number = 0
    logged_since_fit = 0
    next_fit = 2 * BLOCK
    while len(failures) < count and episodes < max_episodes:
        if episodes >= next_fit and logs:
            try:
                selector.risk = estimated_risk(job, Transitions.join(logs), observed)
                notes = []
            except SafeGymError as error:  # the outcomes so far still guide it
                notes = [f"The embedding could not guide the search. {error}"]
            next_fit = 2 * episodes
            logged_since_fit = 0

        block_size = max(BLOCK, episodes // _BLOCK_DIVISOR)
        rows = selector.choose(min(block_size, max_episodes - episodes))
        log_steps = max(log_room - logged_since_fit, 0)
        block = Block(block_number, episodes, len(rows), log_steps=log_steps, failures=count - len(failures))
        result = _starting_at(job, pool[rows]).run(block)
        selector.record_failures(rows[result.outcome == Outcome.FAILURE])

        failures += result.failures
        logs += result.logs
        episodes += len(rows)
        block_number += 1
        logged_since_fit += sum(map(len, result.logs))
        progress_line.update(partial("{} failures in {:,} episodes".format, len(failures), episodes))
    return Search(tuple(failures), episodes, job.seed, tuple(notes))
