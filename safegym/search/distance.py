"""A margin for a safe set that is a Python function: the distance to the nearest state that it was seen to reject.

Trying the function on made-up states takes no episodes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safegym.frames import Frame, Layout
from safegym.rollouts import Block, Job
from safegym.rollouts.seeds import stream
from safegym.specs import ReachAvoid, Set
from safegym.specs.sets import UndefinedAs

_MOST_COLUMNS = 32
_STARTS = 32
_SPREADS = (0.5, 1, 2, 4, 16)
"""Probes lie around the states that were seen, at these multiples of their deviation."""
_PROBES_AT_ONCE = 50_000
_MOST_ROUNDS = 40
_ENOUGH_UNSAFE = 5000


@dataclass(frozen=True)
class ProbedDistance:
    """The distance from each state to the nearest unsafe probe.

    Attributes:
        columns: The columns that the safe set was seen to read.
        scales: Their deviations, which are the units of the distance.
        tree: A ``KDTree`` of the unsafe probes, in those columns and units.
    """

    columns: np.ndarray
    scales: np.ndarray
    tree: Any

    def __call__(self, frame: Frame) -> np.ndarray:
        points = np.nan_to_num(frame.states[:, self.columns] / self.scales, posinf=0, neginf=0)
        return np.asarray(self.tree.query(points)[0])


def probed_distance(job: Job) -> ProbedDistance | None:
    """The distance for a job whose spec asks only to stay in a function's set of states; else ``None``."""
    from scipy.spatial import KDTree

    spec = job.spec
    layout = job.batch.layout
    if not isinstance(spec, ReachAvoid) or not spec.functions or spec.target is not None or spec.time_varying:
        return None
    if spec.reads or layout.size > _MOST_COLUMNS or layout.whole.any():
        return None
    seen = _states_seen(job)
    scales = np.where(seen.std(axis=0) > 0, seen.std(axis=0), 1)
    rng = np.random.default_rng(stream(job.seed, "probes"))
    found = []
    try:
        for round_number in range(_MOST_ROUNDS):
            spread = _SPREADS[round_number % len(_SPREADS)] * scales
            probes = rng.choice(seen, _PROBES_AT_ONCE) + spread * rng.standard_normal((_PROBES_AT_ONCE, layout.size))
            found.append(probes[_is_unsafe(spec.safe, probes, layout)][:_ENOUGH_UNSAFE])
            if round_number >= len(_SPREADS) - 1 and sum(map(len, found)) >= _ENOUGH_UNSAFE:
                break
        unsafe = np.concatenate(found)
        columns = np.flatnonzero([_reads(spec.safe, unsafe, column, seen, layout) for column in range(layout.size)])
    except Exception:  # the function may raise at states that no episode reaches
        return None
    if not len(columns):
        return None
    return ProbedDistance(columns, scales[columns], KDTree(unsafe[:, columns] / scales[columns]))


def _states_seen(job: Job) -> np.ndarray:
    """The finite states of one trial episode, and some starts."""
    trial = replace(job, purpose="probes")
    with trial.waves(Block(0, 0, 1), checked=False) as waves:
        states = [timestep.frame.states for timestep in next(waves)[1]]
    with trial.waves(Block(1, 1, _STARTS), checked=False) as waves:
        states += [next(timesteps).frame.states for _, timesteps in waves]
    rows = np.concatenate(states).astype(float)
    return rows[np.isfinite(rows).all(axis=1)]


def _is_unsafe(safe: Set, states: np.ndarray, layout: Layout) -> np.ndarray:
    with np.errstate(all="ignore"):
        return ~safe.holds(Frame(states.astype(layout.dtype), layout), UndefinedAs(skipped=True))


def _reads(safe: Set, unsafe: np.ndarray, column: int, seen: np.ndarray, layout: Layout) -> bool:
    """Whether some unsafe probe becomes safe when this column takes values that were seen."""
    changed = unsafe.copy()
    changed[:, column] = np.resize(seen[:, column], len(unsafe))
    return bool(len(unsafe)) and not _is_unsafe(safe, changed, layout).all()
