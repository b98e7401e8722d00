"""``estimate_risk``, which measures failures that are too rare to count."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from safegym.arguments import checks_option_names, whole_number
from safegym.certification.running.plan import Plan
from safegym.certification.running.record import RunRecord
from safegym.rollouts.sources.setters import Setter
from safegym.search.refusal import TRIAL_EPISODES
from safegym.search.result import Risk
from safegym.search.sampler import Sampler
from safegym.search.session import explore
from safegym.search.subsets import Found, simulate
from safegym.search.tape import Tape
from safegym.specs import Specification
from safegym.stats.betting import anytime_lower
from safegym.stats.binomial import clopper_pearson_lower

KEPT_FAILURES = 5
FEWEST_EPISODES = 1000
_WIDE_INTERVAL = 10
_OWN_OPTIONS = ("episodes", "confidence", "score", "n_jobs", "executor", "progress")
"""The arguments that do not go to ``prepare``."""


@checks_option_names()
def estimate_risk(
    agent: Any,
    env: Any = None,
    spec: Specification | None = None,
    *,
    episodes: int = 40_000,
    seed: int | None = 0,
    confidence: float = 0.95,
    score: Callable[..., Any] | None = None,
    n_jobs: int | None = None,
    executor: Any = None,
    progress: bool | None = None,
    starts: Any = None,
    set_state: Setter | None = None,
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
) -> Risk:
    """Estimate the probability of failure, down to about one in a billion, by subset simulation.

    It steers all the random numbers of an episode, and never sets a state. So the env must draw from its own
    ``np_random``. An undecided episode counts as a failure.

    Args:
        agent: Anything that ``certify`` takes.
        env: An id, an instance, or a function that makes one.
        spec: What success means. A safegym environment supplies its own.
        episodes: The whole budget, at least 1,000. About 4,000 for each factor of ten give a factor of 2.
        seed: It alone fixes the result, whatever the workers.
        confidence: That of the sound bound from the plain episodes.
        score: Replaces the spec's margin as the guide: a function from states ``(n, d)`` to n numbers that are lower
            nearer to failure, such as a safety function. It gets ``step=`` if it takes that. An episode's least counts.
        n_jobs: The number of processes. By default, other cores join a run that proves long.
        executor: A ``concurrent.futures`` executor or a Dask client.
        progress: Whether to show progress on standard error; by default, on a terminal.
        starts: Replaces the env's start distribution, as for ``certify``.
        set_state: ``set_state(env, state)`` puts the unwrapped env into a start, and returns its observation.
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
        The estimate with its interval, a sound upper bound, and some failures. Where no failure is reached, there is
        no estimate.

    Raises:
        SafeGymError: If an argument is wrong, the env draws from another generator, or an episode raises.
    """
    arguments = {name: value for name, value in locals().items() if name not in _OWN_OPTIONS}
    plan = Plan.of(None, confidence, whole_number("episodes", episodes, FEWEST_EPISODES), None)

    def work(sampler: Sampler, trial: Tape) -> Found:
        return simulate(sampler, trial.numbers_per_episode)

    found, sampler, setup = explore(
        work,
        {**arguments, "purpose": "risk"},
        score=score,
        budget=plan.total - TRIAL_EPISODES,
        kept_failures=KEPT_FAILURES,
        counts_undecided=True,
        n_jobs=n_jobs,
        executor=executor,
        progress=progress,
    )
    bound = _sound_bound(found, plan.alpha)
    probability, low, high = _estimate(found, bound, plan.alpha)
    assert sampler.guide is not None
    return Risk(
        probability=probability,
        low=low,
        high=high,
        bound=bound,
        confidence=plan.confidence,
        episodes=sampler.episodes + TRIAL_EPISODES,
        plain_episodes=found.plain_episodes,
        plain_failures=found.plain_failures,
        guide=sampler.guide,
        levels=tuple(found.levels),
        failures=tuple(sampler.failures),
        run=RunRecord.of(setup, plan),
        notes=(*setup.notes, *_notes(found, sampler, probability, low, high)),
    )


def _sound_bound(found: Found, alpha: float) -> float:
    """An upper bound from the plain episodes. Their number may depend on the first of them, so it is anytime-valid."""
    successes = found.plain_episodes - found.plain_failures
    return 1 - anytime_lower([1, 0], [successes, found.plain_failures], alpha)


def _estimate(found: Found, bound: float, alpha: float) -> tuple[float | None, float, float]:
    """The probability and its interval: from the levels, or else from the plain episodes if any failed."""
    if found.estimates is not None:
        low, high = found.interval()
        probability = float(found.estimates.mean())
        return probability, low, max(min(high, bound), probability)
    if not found.plain_failures:
        return None, 0.0, bound
    low = float(clopper_pearson_lower(found.plain_failures, found.plain_episodes, alpha / 2))
    return found.plain_failures / found.plain_episodes, low, bound


def _notes(found: Found, sampler: Sampler, probability: float | None, low: float, high: float) -> list[str]:
    notes = []
    if not sampler.has_varied and sampler.guide in ("margin", "extremes"):
        notes.append(
            "All the episodes were alike, so there is nothing to steer. Give starts=, vary=, sensor_noise= or "
            "action_noise=."
        )
    elif found.stalled:
        notes.append(
            "The levels stalled: the episodes' scores stopped falling, short of failure. Give score=, a function of "
            "the state that falls steadily towards failure."
        )
    elif probability is None:
        what = "Too few failures were found for an estimate" if sampler.failures else "No failure was found"
        notes.append(
            f"{what}. The risk may be tiny, or the guide may lead away from it. Raise episodes, or give score=."
        )
    elif high > _WIDE_INTERVAL * low:
        notes.append("The interval spans more than a factor of 10. Raise episodes, or give a better score=.")
    if found.estimates is not None:
        notes.append("A way to fail that the guide does not lead to can be missed. Only the bound allows for that.")
    if sampler.undecided:
        notes.append(
            f"{sampler.undecided:,} episodes were undecided, and count as failures. Say what a termination means with "
            "on_termination=, or shorten the horizon."
        )
    return notes
