"""``find_failures``: steers episodes as ``estimate_risk`` does, and stops at its first failures."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from safegym.arguments import checks_option_names, whole_number
from safegym.certification.replay import Replay
from safegym.rollouts.sources.setters import Setter
from safegym.search.descent import Descent
from safegym.search.examples import RareFailure
from safegym.search.result import numbered
from safegym.search.session import explore
from safegym.specs import Specification
from safegym.storage.files import PathLike

_OWN_OPTIONS = ("count", "max_episodes", "score", "n_jobs", "executor", "progress")
"""The arguments that do not go to ``prepare``."""


@dataclass(frozen=True, repr=False)
class Search:
    """The failures found, as a sequence. Their number says nothing about the probability of failure.

    Attributes:
        failures: The failing episodes, in the order in which they were found, each with what was unusual in it.
        episodes: All that were run, apart from the trials with which any run checks an env.
        seed: The seed that repeats the search.
        notes: Warnings.
    """

    failures: tuple[RareFailure, ...]
    episodes: int
    seed: int
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.failures)

    def __iter__(self) -> Iterator[RareFailure]:
        return iter(self.failures)

    def __getitem__(self, index: int) -> RareFailure:
        return self.failures[index]

    def replay(self, episode: int | None = None, *, gif: PathLike | None = None, **changes: Any) -> Replay:
        """Play one of ``failures`` again. ``safegym.replay`` describes the arguments."""
        return numbered(self.failures, episode).replay(gif=gif, **changes)

    def __repr__(self) -> str:
        noun = "failures" if len(self) > 1 else "failure"
        found = f"{len(self):,} {noun}" if self.failures else "no failure"
        tried = f"{self.episodes:,} episodes" if self.episodes > 1 else "1 episode"
        head = f"SEARCH: {found} in {tried}. Their random numbers were chosen, so this bounds nothing."
        return "\n  ".join([head, *map(repr, self.failures[:10]), *self.notes])


@checks_option_names()
def find_failures(
    agent: Any,
    env: Any = None,
    spec: Specification | None = None,
    *,
    count: int = 5,
    max_episodes: int = 1000,
    score: Callable[..., Any] | None = None,
    starts: Any = None,
    set_state: Setter | None = None,
    seed: int | None = 0,
    n_jobs: int | None = None,
    executor: Any = None,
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
    """Find examples of a rare failure, by steering the start, the parameters and the noise of episodes towards it.

    It steers the same random numbers as ``estimate_risk``, so the env must draw from its own ``np_random``.

    Args:
        agent: Anything that ``certify`` takes.
        env: An id, an instance, or a function that makes one.
        spec: What success means. A safegym environment supplies its own.
        count: Stop once this many episodes have failed.
        max_episodes: Stop once this many have run.
        score: Replaces the spec's margin as the guide: a function from states ``(n, d)`` to n numbers that are lower
            nearer to failure, such as a safety function. It gets ``step=`` if it takes that. An episode's least counts.
        starts: Replaces the env's start distribution, as for ``certify``.
        set_state: ``set_state(env, state)`` puts the unwrapped env into one of ``starts``, and returns its observation.
        seed: Fixes the search. It shares no random numbers with a certificate of the same seed.
        n_jobs: The number of processes. By default, other cores join a run that proves long.
        executor: A ``concurrent.futures`` executor or a Dask client.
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
        The failing episodes, with their states and actions, and what was unusual in them.

    Raises:
        SafeGymError: If an argument is wrong, the env draws from another generator, or an episode raises.
    """
    arguments = {name: value for name, value in locals().items() if name not in _OWN_OPTIONS}
    arguments |= {"purpose": "search", "set_state": None if starts is None else set_state}
    _, sampler, setup = explore(
        lambda sampler, trial: Descent(sampler, trial).run(),
        arguments,
        score=score,
        budget=whole_number("max_episodes", max_episodes),
        kept_failures=whole_number("count", count),
        counts_undecided=False,
        n_jobs=n_jobs,
        executor=executor,
        progress=progress,
    )
    return Search(tuple(sampler.failures), sampler.episodes, setup.job.seed, tuple(setup.notes))
