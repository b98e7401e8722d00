"""``sweep``, which certifies the points of a grid one after another."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arguments import checks_option_names, level
from safegym.certification.certify import certify
from safegym.certification.running.plan import Plan
from safegym.certification.sweeps.result import Sweep, grid_points
from safegym.errors import ArgumentError, LimitError
from safegym.rollouts import prepare
from safegym.rollouts.operating.conditions import OperatingConditions
from safegym.rollouts.parallel.workers import check_worker_options, new_pool, process_count, stop_shared_pool
from safegym.rollouts.progress import Progress
from safegym.rollouts.sources.setters import Setter
from safegym.specs import Specification
from safegym.storage.files import PathLike, folder_for

MAX_POINTS = 10_000
_LEAST_LIMIT = 20_000
_LIMIT_FACTOR = 20
"""By default a point ends at this many times the fewest episodes that can certify, or at ``_LEAST_LIMIT`` if that is
more. It is below the limit of ``certify``, because most sweeps have a point that lies near the threshold."""
_SECONDS_FOR_POOL = 6.0
"""By default, workers start once the remaining points are expected to take this long, which repays their imports."""


@checks_option_names()
def sweep(
    agent: Any,
    env: Any = None,
    spec: Specification | None = None,
    *,
    over: Mapping[str, Any],
    threshold: float | None = None,
    confidence: float = 0.95,
    episodes: int | None = None,
    max_episodes: int | None = None,
    seed: int | None = 0,
    n_jobs: int | None = None,
    executor: Any = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    episode_timeout: float | None = None,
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
) -> Sweep:
    """Certify an agent at each combination of some parameters' values.

    Each of the 2k bounds of k points gets alpha = (1 - confidence) / 2k, so that all hold together (Bonferroni). The
    points share their seeds, which makes the curve smoother and costs no validity. Ctrl-C ends the sweep with the
    points so far.

    Args:
        agent: As for ``certify``.
        env: As for ``certify``.
        spec: What success means. A safegym environment supplies its own.
        over: The list of values for each parameter. The keys are those that ``vary`` takes.
        threshold: The probability to certify or refute. Alone, it stops each point as soon as that is decided.
        confidence: The probability that all the bounds hold.
        episodes: Run exactly this many at each point. With no threshold either, 1,000.
        max_episodes: The most for a point that stops by itself: 20,000, or more for a threshold near 1.
        seed: It alone fixes the result, whatever the workers.
        n_jobs: The number of processes. By default, other cores join a sweep that proves long.
        executor: A ``concurrent.futures`` executor or a Dask client.
        checkpoint: A folder that keeps the progress, in a file for each point. If it exists, the sweep goes on from it.
        progress: Whether to show progress on standard error; by default, on a terminal.
        episode_timeout: Seconds after which an episode that hangs is given up. It counts as undecided.
        starts: Replaces the env's start distribution, as for ``certify``.
        set_state: ``set_state(env, state)`` puts the unwrapped env into a start, and returns its observation.
        env_kwargs: Keywords for making the env.
        wrappers: Applied to the env, the innermost first.
        vary: Further parameters, which are drawn anew for each episode at every point.
        sensor_noise: The standard deviation of Gaussian noise on what the agent sees, for all columns or for each.
        action_noise: The same for its actions. On discrete actions, the probability of a random one.
        action_delay: The steps by which each action is applied late.
        deterministic: Whether an SB3 agent takes its likeliest action, or samples one.
        vecnormalize: The observation statistics of an SB3 agent. ``None`` looks for them; ``False`` uses none.
        frame_stack: The ``n_stack`` of the ``VecFrameStack`` used in training.
        trust: Whether code from the agent's files may run.

    Returns:
        A certificate for each point.

    Raises:
        SafeGymError: If an argument is wrong, a parameter does not exist or changes nothing, or an episode raises.
    """
    check_worker_options(n_jobs, executor)
    others = OperatingConditions.of(vary, 0, 0, 0).vary
    grid = _checked_grid(over, others)
    points = grid_points(grid)
    alpha = (1 - level("confidence", confidence, 0.5)) / (2 * len(points))
    plan = Plan.of(threshold, 1 - alpha, episodes, max_episodes)
    size: dict[str, Any] = {"episodes": plan.total}
    if not plan.fixed:
        size = {"max_episodes": max_episodes or max(_LIMIT_FACTOR * plan.fewest_to_certify(), _LEAST_LIMIT)}
    options: dict[str, Any] = {
        "starts": starts,
        "set_state": set_state,
        "env_kwargs": env_kwargs,
        "wrappers": wrappers,
        "sensor_noise": sensor_noise,
        "action_noise": action_noise,
        "action_delay": action_delay,
    }
    # One trial over the whole grid refuses a parameter that changes nothing, and loads the agent for all the points.
    trial = prepare(
        agent,
        env,
        spec,
        seed=seed,
        purpose="certify",
        vary={**grid, **others},
        episode_timeout=episode_timeout,
        deterministic=deterministic,
        vecnormalize=vecnormalize,
        frame_stack=frame_stack,
        trust=trust,
        **options,
    )
    trial.job.close()
    options |= {**size, "seed": trial.job.seed, "schedule": trial.job.schedule, "threshold": threshold}
    processes = process_count(n_jobs) if executor is None and trial.job.supervisor.portable else 1
    folder = None if checkpoint is None else folder_for(checkpoint)

    certificates = []
    began = time.monotonic()
    with ExitStack() as stack:
        progress_line = stack.enter_context(closing(Progress(progress)))
        for index, point in enumerate(points):
            seconds_left = (time.monotonic() - began) / max(index, 1) * (len(points) - index)
            if executor is None and processes > 1 and (n_jobs is not None or seconds_left > _SECONDS_FOR_POOL):
                executor = new_pool(processes)  # one pool serves all the remaining points
                stack.callback(stop_shared_pool, executor)
            progress_line.update(f"Point {index + 1:,} of {len(points):,}".__str__)
            cert = certify(
                trial.policy,
                env,
                trial.job.spec,
                vary={**{key: [value] for key, value in point.items()}, **others},
                confidence=plan.confidence,
                estimate=False,
                n_jobs=n_jobs if executor is None else None,
                executor=executor,
                checkpoint=None if folder is None else folder / f"point-{index}.npz",
                progress=False,
                **options,
            )
            notes = tuple(dict.fromkeys([*trial.notes, *cert.notes]))
            certificates.append(replace(cert, notes=notes))
            if cert.stopped == "interrupted":
                break
    return Sweep(grid, tuple(certificates), confidence, plan.threshold)


def _checked_grid(over: Any, others: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The values of each parameter as a list of Python objects, under the names that a certificate gives them."""
    is_listed = isinstance(over, Mapping) and all(
        isinstance(values, list | tuple | range | np.ndarray) and len(values) for values in over.values()
    )
    if not is_listed or not over:
        raise ArgumentError(f'over is {over!r:.60}. Give a list for each name, such as {{"wind_power": [0, 5, 10]}}.')
    if (count := math.prod(map(len, over.values()))) > MAX_POINTS:
        raise LimitError(f"The grid has {count:,} points; the limit is {MAX_POINTS:,}. Use certify with vary= instead.")
    choices: Any = OperatingConditions.of({key: list(values) for key, values in over.items()}, 0, 0, 0).vary
    if twice := choices.keys() & others.keys():
        raise ArgumentError(f"{min(twice)} is in both over= and vary=. Leave it out of one.")
    return {key: list(choice.options) for key, choice in choices.items()}
