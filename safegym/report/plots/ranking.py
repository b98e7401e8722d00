"""Ranks the columns of the state by how much they say about success, to choose the axes of a map."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from safegym.frames import Frame, Layout
from safegym.specs import Specification

TINY = 1e-300
"""A floor for a divisor that is 0 where a column is constant."""

_MAX_ENTRIES = 2**22
"""The regression uses at most this many numbers of the starts: 32 MB."""
_TIE_BREAK = 0.01
"""The weight of each lesser criterion. It is that of explaining 1% of the variance."""
_MAX_SPEC_COLUMNS = 8
"""The search for the columns that the spec reads stops at this many, which is all that a page offers."""
_PROBES = 8
_PROBE_SCALES = (-30, -3, 3, 30)
"""Some probes move this many times further than the states seen, to reach a limit that no episode came near."""


def rank_columns(
    starts: np.ndarray,
    success: np.ndarray,
    *,
    sample: np.ndarray,
    failure_ends: Sequence[np.ndarray],
    spec_columns: Sequence[int],
) -> list[int]:
    """Order the columns by the share of the variance of success, over the starts, that each explains.

    Where no column explains more than noise would, as with one start or no failure, three tie-breakers decide: whether
    the starts differ in a column, how far out in it the failures end, and whether the spec reads it. A column that
    never changes comes last.

    Args:
        starts: ``(n, d)`` start states.
        success: ``(n,)`` whether each start succeeded, or its estimated probability of success.
        sample: ``(k, d)`` states of the episodes, with k > 0. They give each column's scale.
        failure_ends: The ``(d,)`` last state of each failure.
        spec_columns: What ``columns_read_by`` found.

    Returns:
        All d indices, the most informative first.
    """
    max_starts = _MAX_ENTRIES // sample.shape[1] + 1
    starts = starts[:max_starts].astype(float)
    spread = sample.std(axis=0)
    score = _variance_explained(starts, success[:max_starts].astype(float))
    score += spread > 0
    if len(starts):
        score += _TIE_BREAK * (np.ptp(starts, axis=0) > 0)
    finite_ends = [end for end in failure_ends if np.isfinite(end).all()]
    if finite_ends:
        distance = np.abs(np.array(finite_ends) - np.median(sample, axis=0)).mean(axis=0)
        distance /= np.maximum(spread, TINY)
        score += _TIE_BREAK * distance / max(distance.max(), TINY)
    score[list(spec_columns)] += _TIE_BREAK
    return np.argsort(-score, kind="stable").tolist()


def _variance_explained(states: np.ndarray, success: np.ndarray) -> np.ndarray:
    """``(d,)`` R² of a quadratic fit of ``success`` on each column, less what noise would give the best of d columns.

    With orthonormal linear and quadratic features, R² is the sum of their squared correlations with the target. For an
    unrelated column, n R² is about χ² with 2 degrees of freedom, so the largest of d exceeds 2 ln d + 4 with
    probability at most e⁻².
    """
    n_states, n_columns = states.shape
    if n_states < 3:  # A parabola passes through any two points.
        return np.zeros(n_columns)
    linear = _centred_unit_columns(states)
    quadratic = linear**2 - linear * (linear**3).sum(axis=0)  # Gram-Schmidt against the linear feature.
    # For a column of two values the remainder is constant but for rounding, which must not be scaled up.
    is_curved = np.ptp(quadratic, axis=0) * n_states > 1e-6
    quadratic = _centred_unit_columns(np.where(is_curved, quadratic, 0))
    target = _centred_unit_columns(success[:, None])[:, 0]
    r_squared = (target @ linear) ** 2 + (target @ quadratic) ** 2
    noise_level = (2 * np.log(n_columns) + 4) / n_states
    return np.maximum(r_squared - noise_level, 0)


def _centred_unit_columns(columns: np.ndarray) -> np.ndarray:
    """Give each column mean 0 and norm 1. A constant one becomes 0."""
    centred = np.where(np.ptp(columns, axis=0) > 0, columns - columns.mean(axis=0), 0)
    return centred / np.maximum(np.linalg.norm(centred, axis=0), TINY)


def columns_read_by(
    spec: Specification,
    layout: Layout,
    *,
    centre: np.ndarray,
    sample: np.ndarray,
    is_integer: np.ndarray,
    dtype: np.dtype,
) -> list[int]:
    """Find the columns in which a move from a central state changes the spec's outcome at step 0.

    The spec may be any Python function, so it is probed. Bisection finds a few columns among thousands.

    Args:
        spec: The spec to probe.
        layout: The layout of its states.
        centre: ``(d,)`` the state from which the probes move.
        sample: ``(k, d)`` states from which the probes take their values.
        is_integer: ``(d,)`` the columns that must keep values that were seen.
        dtype: The type of the states that the spec takes.

    Returns:
        The first few such columns.
    """

    def changes_outcome(columns: np.ndarray) -> bool:
        states = np.tile(centre, (1 + _PROBES, 1))
        probes = states[1:]  # A view. Row 0 stays at the centre.
        drawn = np.random.default_rng(0).integers(len(sample), size=_PROBES)
        probes[:, columns] = sample[drawn][:, columns]
        continuous = columns[~is_integer[columns]]
        reach = np.abs(probes[:, continuous] - centre[continuous]).max(axis=0)
        probes[: len(_PROBE_SCALES), continuous] += np.outer(_PROBE_SCALES, reach)
        outcomes = spec.judge(Frame(states.astype(dtype), layout))
        return bool(np.ptp(outcomes))

    def bisect(columns: np.ndarray) -> Iterator[int]:
        if not changes_outcome(columns):
            return
        if len(columns) == 1:
            yield int(columns[0])
        else:
            for half in np.array_split(columns, 2):
                yield from bisect(half)

    return list(islice(bisect(np.arange(layout.size)), _MAX_SPEC_COLUMNS))
