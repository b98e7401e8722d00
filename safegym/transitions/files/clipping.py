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

from safegym.frames import Layout
from safegym.storage import pickles
from safegym.storage.files import read_bytes

DEFAULT_CLIP = 10.0
PRIOR_COUNT, EPSILON = 1e-4, 1e-8
"""``RunningMeanStd`` starts as this many samples of mean 0 and variance 1; ``normalize_obs`` adds epsilon."""
EXACT = 1e-4
ROUGH = 0.8
"""Where the statistics are only known roughly, a score within this ratio of the clip counts as clipped."""
PILE = 0.05


def clip_beside(buffer: Path) -> float | None:
    """The ``clip_obs`` of statistics saved next to a buffer, as ``CheckpointCallback`` and rl-zoo3 save them."""
    for pattern in "*vec*normalize*.pkl", "*/vecnormalize.pkl":
        for path in sorted(buffer.parent.glob(pattern))[:1]:
            with suppress(*pickles.MALFORMED):  # the buffer is then judged alone
                state = pickles.read_pickle(read_bytes(path, "statistics"), str(path)).state
                if state["norm_obs"]:
                    return float(pickles.array(state["clip_obs"]))
    return None


def clipped(
    states: np.ndarray,
    next_states: np.ndarray,
    done: np.ndarray,
    envs: int,
    layout: Layout,
    clip: float | None,
    wrapped: bool,
    frozen: Any,
) -> tuple[np.ndarray, str]:
    """``(n,)`` booleans for rows ordered by time, then by environment; and the cause, in words.

    ``clip`` is ``None`` if unknown. ``frozen`` is the ``VecNormalize``, if its statistics never moved.
    """
    lost, rows = np.zeros(len(done), bool), np.flatnonzero(done)
    if clip == math.inf or not len(rows) or states.dtype.kind != "f":
        return lost, ""
    if frozen is not None:
        scores = np.abs(layout.flatten(frozen.normalize_obs(layout.unflatten(next_states[rows]))))
        lost[rows] = np.isclose(scores, frozen.clip_obs, rtol=EXACT).any(axis=1)
        return lost, "holds final observations that VecNormalize clipped"

    # The statistics have just taken in the following states. In a wrapped buffer, they had seen many more besides.
    seen = np.minimum((rows // envs + 2) * envs + wrapped * len(states), len(states))
    scores = _scores(states, next_states, rows, seen, ~layout.discrete)
    exact = (rows < len(done) - envs) & (not wrapped)
    level = clip or _round(scores[exact].max(initial=0.0))
    if level and np.isclose(scores[exact], level, rtol=EXACT).any():
        lost[rows] = scores >= level * np.where(exact, 1 - EXACT, ROUGH)
    elif clip or _more_than_a_tail(states, next_states, done, scores):
        # Under a known clip, a score above it shows that the statistics had seen more than the buffer.
        unsure = ~exact | (clip is not None and scores.max() > clip)
        lost[rows] = unsure & (scores >= ROUGH * (clip or DEFAULT_CLIP))
    return lost, "holds final observations that VecNormalize seems to have clipped (clip_obs=inf says it did not)"


def _more_than_a_tail(states: np.ndarray, next_states: np.ndarray, done: np.ndarray, scores: np.ndarray) -> bool:
    """Whether the farthest ends are about the default clip away, and pile up there or get there by a leap."""
    if not ROUGH <= scores.max() / DEFAULT_CLIP <= 1 / ROUGH:
        return False
    far = np.flatnonzero(done)[scores >= ROUGH * DEFAULT_CLIP]
    steps = np.abs(next_states - states)
    return len(far) > PILE * len(scores) or bool((ROUGH * steps[far] > steps[~done].max(axis=0, initial=0)).any())


def _round(score: float) -> float | None:
    """The number near ``score`` that a person would choose as a clip, such as 0.2, 2.5 or 10."""
    choices = float(f"{score:.1g}"), round(2 * score, 0) / 2
    return next((choice for choice in choices if math.isclose(score, choice, rel_tol=EXACT)), None)


def _scores(
    states: np.ndarray, next_states: np.ndarray, rows: np.ndarray, seen: np.ndarray, used: np.ndarray
) -> np.ndarray:
    """For each of these rows, the largest |x' - mean| / std, under the statistics of the first ``seen`` states."""
    scores, count = np.zeros(len(rows)), seen + PRIOR_COUNT
    with np.errstate(all="ignore"):
        for column in np.flatnonzero(used):
            origin = float(states[0, column])
            values = states[:, column].astype(float) - origin
            mean = (np.cumsum(values)[seen - 1] - PRIOR_COUNT * origin) / count
            square = (np.cumsum(values**2)[seen - 1] + PRIOR_COUNT * (1 + origin**2)) / count
            distance = np.abs(next_states[rows, column].astype(float) - origin - mean)
            scores = np.fmax(scores, distance / np.sqrt(square - mean**2 + EPSILON))
    return scores
