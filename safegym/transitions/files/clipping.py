"""Final observations that ``VecNormalize`` clipped before they reached a replay buffer.

SB3 stores every other observation raw, but a final one as unnormalize(clip(normalize(x))). A clipped value
therefore lies exactly ``clip_obs`` standard deviations from the running mean of its time. The buffer does not say
that it was normalised, but until it wraps it holds every observation that those statistics saw.
"""

from __future__ import annotations

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from safegym.errors import DataError
from safegym.frames import Layout
from safegym.storage import pickles
from safegym.storage.files import read_bytes

DEFAULT_CLIP = 10.0
"""SB3's default ``clip_obs``."""
PRIOR_COUNT = 1e-4
"""SB3's ``RunningMeanStd`` starts as this many samples of mean 0 and variance 1."""
EPSILON = 1e-8
"""What ``VecNormalize`` adds to the variance by default."""
EXACT_TOLERANCE = 1e-4
"""Where the statistics are known exactly, a z-score this near the clip, relatively, is at it. It allows for float32."""
ROUGH_RATIO = 0.8
"""Where they are known only roughly, a z-score of this share of the clip counts as clipped."""
MAX_TAIL_SHARE = 0.05
"""If more of the final observations than this are near the default clip, they may be more than a natural tail."""


def clip_beside(buffer: Path) -> float | None:
    """The ``clip_obs`` of statistics saved next to a buffer, as ``CheckpointCallback`` and rl-zoo3 save them."""
    for pattern in "*vec*normalize*.pkl", "*/vecnormalize.pkl":
        for path in sorted(buffer.parent.glob(pattern))[:1]:
            with suppress(*pickles.MALFORMED):  # the buffer is then judged alone
                state = pickles.read_pickle(read_bytes(path, "statistics"), str(path)).state
                if state["norm_obs"]:
                    return float(pickles.array(state["clip_obs"]))
    return None


def clipped_under_frozen_statistics(
    next_states: np.ndarray, done: np.ndarray, layout: Layout, normalizer: Any
) -> np.ndarray:
    """``(n,)`` booleans: the final observations at the clip of a ``VecNormalize`` whose statistics never moved."""
    clipped = np.zeros(len(done), bool)
    if normalizer.norm_obs and normalizer.clip_obs != math.inf and done.any() and next_states.dtype.kind == "f":
        normalized = layout.flatten(normalizer.normalize_obs(layout.unflatten(next_states[done])))
        clipped[done] = np.isclose(np.abs(normalized), normalizer.clip_obs, rtol=EXACT_TOLERANCE).any(axis=1)
    return clipped


def clipped_under_running_statistics(
    states: np.ndarray,
    next_states: np.ndarray,
    done: np.ndarray,
    layout: Layout,
    *,
    envs: int,
    clip: float | None,
    wrapped: bool,
    name: str,
) -> np.ndarray:
    """Find the clipped final observations, by replaying the running mean and variance over the buffer.

    Args:
        states: ``(n, d)``, ordered by time and then by environment.
        next_states: ``(n, d)``.
        done: ``(n,)`` booleans.
        layout: The layout of the states. Discrete columns are never normalised.
        envs: The number of environments.
        clip: The ``clip_obs`` of training: infinite for none, ``None`` if unknown.
        wrapped: Whether old rows have been overwritten, so that the statistics can be replayed only roughly.
        name: The buffer in the error message.

    Returns:
        ``(n,)`` booleans.

    Raises:
        DataError: If the clip is unknown, and the buffer suggests clipping but cannot prove it.
    """
    clipped = np.zeros(len(done), bool)
    rows = np.flatnonzero(done)
    if clip == math.inf or not len(rows) or states.dtype.kind != "f":
        return clipped

    # When a final observation was clipped, the statistics had seen every env's states up to the following time step.
    seen = np.full(len(rows), len(states)) if wrapped else np.minimum((rows // envs + 2) * envs, len(states))
    scores = _z_scores(states, next_states, rows, seen, ~layout.discrete)
    is_exact = (rows < len(done) - envs) & (not wrapped)  # the newest rows lack their following states

    level = clip or _round_number_at(scores[is_exact].max(initial=0.0))
    if level and np.isclose(scores[is_exact], level, rtol=EXACT_TOLERANCE).any():
        # A score exactly at the clip confirms both the clip and the replayed statistics.
        clipped[rows] = scores >= level * np.where(is_exact, 1 - EXACT_TOLERANCE, ROUGH_RATIO)
    elif clip is not None:
        # No score can exceed the clip, unless the statistics had seen data that the buffer lacks.
        is_rough = ~is_exact | (scores.max() > clip)
        clipped[rows] = is_rough & (scores >= ROUGH_RATIO * clip)
    elif _suggests_default_clip(states, next_states, done, scores, is_exact):
        raise DataError(
            f"{name} has final observations about {DEFAULT_CLIP:g} standard deviations from the mean, where "
            "VecNormalize clips them by default, and it does not record whether that was used. Give the clip_obs of "
            f"training, as in clip_obs={DEFAULT_CLIP:g}, or clip_obs=inf if observations were not normalised."
        )
    return clipped


def _suggests_default_clip(
    states: np.ndarray, next_states: np.ndarray, done: np.ndarray, scores: np.ndarray, is_exact: np.ndarray
) -> bool:
    """Whether the farthest ends are about at the default clip, and are many or follow an unusually long step."""
    near_clip = scores >= ROUGH_RATIO * DEFAULT_CLIP
    if not (near_clip & ~is_exact).any() or scores.max() > DEFAULT_CLIP / ROUGH_RATIO:
        return False
    if near_clip.mean() > MAX_TAIL_SHARE:
        return True
    step_sizes = np.abs(next_states - states)
    longest_ordinary = step_sizes[~done].max(axis=0, initial=0)
    return bool((ROUGH_RATIO * step_sizes[done][near_clip] > longest_ordinary).any())


def _round_number_at(score: float) -> float | None:
    """The number of one digit, or the multiple of 0.5, that ``score`` equals, if any: a clip such as 0.2, 2.5 or 10."""
    choices = float(f"{score:.1g}"), round(2 * score, 0) / 2
    return next((choice for choice in choices if math.isclose(score, choice, rel_tol=EXACT_TOLERANCE)), None)


def _z_scores(
    states: np.ndarray, next_states: np.ndarray, rows: np.ndarray, seen: np.ndarray, used: np.ndarray
) -> np.ndarray:
    """For each of these rows, the largest |x' - mean| / std, under the statistics of the first ``seen`` states."""
    scores = np.zeros(len(rows))
    count = seen + PRIOR_COUNT
    with np.errstate(all="ignore"):
        for column in np.flatnonzero(used):
            origin = float(states[0, column])  # subtracted, so that the variance does not cancel for a large mean
            values = states[:, column].astype(float) - origin
            mean = (np.cumsum(values)[seen - 1] - PRIOR_COUNT * origin) / count
            square = (np.cumsum(values**2)[seen - 1] + PRIOR_COUNT * (1 + origin**2)) / count
            distance = np.abs(next_states[rows, column].astype(float) - origin - mean)
            scores = np.fmax(scores, distance / np.sqrt(square - mean**2 + EPSILON))
    return scores
