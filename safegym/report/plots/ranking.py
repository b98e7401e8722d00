"""Which columns of the state say most about success."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from safegym.frames import Frame
from safegym.specs import Outcome

if TYPE_CHECKING:
    from collections.abc import Iterator

    from safegym.report.plots.scene import Scene

MOST_TESTED = 8


def rank_columns(scene: Scene) -> list[int]:
    """By the share of the results' variance over the starts that a column explains. It asks the embedding nothing.

    Where that is no more than chance, as with one start or no failure, smaller terms decide: how far out in a column
    the failures end, whether the sets test it, and whether the starts differ in it. A column that never changes comes
    last.
    """
    seen, size = scene.seen, scene.layout.size
    if size == 1 or not len(seen):
        return list(range(size))
    count, spread = 2**22 // size + 1, seen.std(axis=0)
    results = scene.results[:count] == Outcome.SUCCESS if scene.observed else scene.results[:count]
    score = _explained(scene.starts[:count].astype(float), results.astype(float)) + (spread > 0)
    if len(scene.starts):
        score += 0.01 * (np.ptp(scene.starts[:count].astype(float), axis=0) > 0)
    if ends := [failure.end for failure in scene.failures if np.isfinite(failure.end).all()]:
        distance = np.abs(np.array(ends) - np.median(seen, axis=0)).mean(axis=0) / np.maximum(spread, 1e-300)
        score += 0.01 * distance / max(distance.max(), 1e-300)
    with suppress(Exception):  # a user's function need not hold far from the episodes
        score[list(islice(_tested(scene, np.arange(size)), MOST_TESTED))] += 0.01
    return np.argsort(-score, kind="stable").tolist()


def _explained(states: np.ndarray, results: np.ndarray) -> np.ndarray:
    """``(d,)`` R² of a parabola in each column, less the largest that chance would give among d columns."""
    count, size = states.shape
    if count < 3:
        return np.zeros(size)
    line = _unit(states)
    bend = line**2 - line * (line**3).sum(axis=0)
    target = _unit(results[:, None])[:, 0]
    bend = _unit(np.where(np.ptp(bend, axis=0) * count > 1e-6, bend, 0))  # a column of two values has none
    return np.maximum((target @ line) ** 2 + (target @ bend) ** 2 - (2 * np.log(size) + 4) / count, 0)


def _unit(columns: np.ndarray) -> np.ndarray:
    centred = np.where(np.ptp(columns, axis=0) > 0, columns - columns.mean(axis=0), 0)
    return centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-300)


def _tested(scene: Scene, columns: np.ndarray) -> Iterator[int]:
    """The columns in which a move from the centre changes what the spec says. Halving finds a few among many."""
    if scene.spec is None:
        return
    rows = np.tile(scene.centre, (9, 1))
    rows[1:, columns] = scene.seen[np.random.default_rng(0).integers(len(scene.seen), size=8)][:, columns]
    free = columns[~scene.whole[columns]]
    rows[1:5, free] += np.outer([-30, -3, 3, 30], np.abs(rows[1:, free] - scene.centre[free]).max(axis=0))
    if np.ptp(scene.spec.judge(Frame(rows.astype(scene.visited.dtype), scene.layout))):
        if len(columns) == 1:
            yield int(columns[0])
        else:
            for half in np.array_split(columns, 2):
                yield from _tested(scene, half)
