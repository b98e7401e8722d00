"""Plays each agent's episodes, and bounds how often the other would have acted otherwise."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arguments import checks_option_names, level, whole_number
from safegym.certification.agreements.pair import Pair, PairJob
from safegym.certification.agreements.result import Agreement, AgreementRun, Visits
from safegym.certification.running.plan import DEFAULT_EPISODES, Plan
from safegym.certification.running.record import versions
from safegym.errors import ArgumentError, EnvError
from safegym.policies import as_policy
from safegym.rollouts import Episodes, Setup, Workers, prepare
from safegym.rollouts.identical_episodes import common_signature
from safegym.rollouts.progress import Progress
from safegym.rollouts.seeds import resolve_seed
from safegym.rollouts.sources.setters import Setter
from safegym.stats.betting import anytime_lower
from safegym.stats.binomial import clopper_pearson_upper

_SAMPLING = (
    "An agent samples its actions, and draws that differ count as differences. To compare the networks alone, give "
    "deterministic agents."
)


@checks_option_names()
def agreement(
    a: Any,
    b: Any,
    env: Any = None,
    *,
    tolerance: float = 1e-3,
    budget: float | None = None,
    horizon: int = 1000,
    episodes: int = DEFAULT_EPISODES,
    confidence: float = 0.95,
    seed: int | None = 0,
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
) -> Agreement:
    """Bound how often two agents' actions differ on the states that they visit.

    Each agent plays ``episodes`` episodes, in which the other sees the same observations. An episode's steps are not
    independent, so each episode gives one number: the share of its steps at which the actions differ.

    Args:
        a: An agent, as for ``certify``.
        b: Another. For options of its own, give what ``load_policy`` or ``as_policy`` returns.
        env: As for ``certify``.
        tolerance: Continuous actions differ if any column does by more than this, in the action's own units.
        budget: Certify that the expected share of an episode's steps that differ is at most this.
        horizon: An episode ends with the environment, or after this many steps.
        episodes: How many each agent plays.
        confidence: The probability that a bound holds for both agents' visits.
        seed: It alone fixes the result, whatever the workers.
        n_jobs: The number of processes. By default, other cores join a run that proves long.
        executor: A ``concurrent.futures`` executor or a Dask client.
        progress: Whether to show progress on standard error; by default, on a terminal.
        starts: Replaces the env's start distribution, as for ``certify``.
        set_state: ``set_state(env, state)`` puts the unwrapped env into a start, and returns its observation.
        env_kwargs: Keywords for making the env.
        wrappers: Applied to the env, the innermost first.
        vary: Parameters that are drawn anew for each episode, as for ``certify``.
        sensor_noise: As for ``certify``. Both agents see the same noisy observation.
        action_noise: As for ``certify``. Actions are compared before it is added.
        action_delay: As for ``certify``. Actions are compared as they are chosen.
        deterministic: Whether both agents take their likeliest action, or sample one.
        vecnormalize: The observation statistics of both agents. ``None`` looks for them; ``False`` uses none.
        frame_stack: The ``n_stack`` of the ``VecFrameStack`` that both were trained with.
        trust: Whether code from the agents' files may run.
        episode_timeout: Seconds after which an episode that hangs raises an error.

    Returns:
        The counts and the bounds under each agent, and a verdict if there is a budget.

    Raises:
        SafeGymError: If an argument is wrong, an agent does not fit the environment, or an episode raises.
    """
    plan = Plan.of(None, confidence, episodes, None)
    horizon = whole_number("horizon", horizon)
    budget = None if budget is None else level("budget", budget)
    if not isinstance(tolerance, Real) or not 0 <= float(tolerance) < math.inf:
        raise ArgumentError(f"tolerance is {tolerance!r}. Give a number, 0 or more, in the units of the action.")
    seed = resolve_seed(seed)
    load = partial(
        as_policy,
        deterministic=deterministic,
        vecnormalize=vecnormalize,
        frame_stack=frame_stack,
        trust=trust,
        venv=env if hasattr(env, "venv") else None,
    )
    first = load(a)
    second = load(b)
    found = []
    notes = [_SAMPLING] if first.stochastic or second.stochastic else []
    repeatable = True
    for label, pair in (("A", Pair(first, second)), ("B", Pair(second, first))):
        pair.env_setup = first.env_setup or second.env_setup  # both play in the same environment
        setup = prepare(
            pair,
            env,
            None,
            seed=seed,
            purpose=f"agreement {label}",
            limit=horizon,
            starts=starts,
            set_state=set_state,
            env_kwargs=env_kwargs,
            wrappers=wrappers,
            vary=vary,
            sensor_noise=sensor_noise,
            action_noise=action_noise,
            action_delay=action_delay,
            episode_timeout=episode_timeout,
        )
        with closing(setup.job), closing(Progress(progress)) as progress_line:
            job = PairJob(**vars(setup.job))
            job.tolerance = float(tolerance)
            driver = _describe_driver(setup)
            tally = job.retrying(partial(_play, job, plan.total, progress_line, label, n_jobs, executor))
            env_record = setup.env_record()
            job.require_batch_signature()
        found.append(tally.visits(driver, plan.alpha / 2))  # Bonferroni, over the two agents
        notes += [*setup.notes, *tally.notes]
        repeatable &= job.schedule.repeatable
    return Agreement(
        a=found[0],
        b=found[1],
        tolerance=None if job.batch.action_layout.discrete.all() else float(tolerance),
        horizon=horizon,
        budget=budget,
        confidence=plan.confidence,
        notes=tuple(dict.fromkeys(notes)),
        run=AgreementRun(
            env=env_record,
            starts=None if job.starts is None else job.starts.encode(),
            conditions=job.conditions.encode(),
            seed=seed,
            repeatable=repeatable,
            versions=versions(*(visits.agent["kind"] for visits in found)),
        ),
    )


def _describe_driver(setup: Setup) -> dict[str, Any]:
    assert isinstance(setup.policy, Pair)
    return setup.policy.driver.describe()


@dataclass
class _Tally:
    """The episodes of one agent, as a count of each share, so that memory stays flat."""

    shares: Counter[float] = field(default_factory=Counter)
    steps: int = 0
    differing_steps: int = 0
    largest_gap: float = 0.0
    notes: list[str] = field(default_factory=list)

    def add(self, result: Episodes) -> None:
        if not result.length.all():
            raise EnvError("The environment's reset gave a state that is not finite. Fix its reset.")
        self.shares.update((result.totals["differing"] / result.length).tolist())
        self.steps += int(result.length.sum())
        self.differing_steps += int(result.totals["differing"].sum())
        self.largest_gap = max(self.largest_gap, float(result.totals["largest"].max()))

    def visits(self, agent: dict[str, Any], alpha: float) -> Visits:
        """Each bound is wrong with probability at most ``alpha``."""
        shares = np.array(sorted(self.shares))
        counts = np.array([self.shares[share] for share in shares])
        episodes = self.shares.total()
        differing_episodes = episodes - self.shares[0.0]
        return Visits(
            agent=agent,
            episodes=episodes,
            steps=self.steps,
            differing_steps=self.differing_steps,
            differing_episodes=differing_episodes,
            mean=float(shares @ counts / episodes),
            lower=anytime_lower(shares, counts, alpha),
            upper=1 - anytime_lower(1 - shares, counts, alpha),
            episode_upper=float(clopper_pearson_upper(differing_episodes, episodes, alpha)),
            largest_gap=self.largest_gap,
        )


def _play(job: PairJob, total: int, progress_line: Progress, label: str, n_jobs: int | None, executor: Any) -> _Tally:
    tally = _Tally()
    signature: str | None = ""
    with closing(Workers(job, n_jobs=n_jobs, executor=executor)) as workers:
        for _, result in workers.run(job.blocks(total), total):
            tally.add(result)
            signature = common_signature(signature, result.signature)
            progress_line.update(partial("{} acts: {:,} of {:,} episodes".format, label, tally.shares.total(), total))
    tally.notes += workers.notes
    if signature and total > 1:
        tally.notes.append(f"All {total:,} episodes of agent {label} were the same episode.")
    return tally
