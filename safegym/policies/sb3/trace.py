"""Whether an agent was trained on normalised observations, told from the last ones that it keeps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.policies.sb3.inputs import Normalize, parts_of
from safegym.policies.sb3.statistics import REMEDY

_DEFAULT_CLIP = 10


@dataclass(frozen=True)
class Trace:
    """What training left in a model, from which to tell whether its observations were normalised.

    With ``VecNormalize``, ``original`` is a raw observation. Without it, an on-policy model has none, and an
    off-policy model keeps there the observation one step before ``last``.
    """

    last: Any
    original: Any
    off_policy: bool
    space: spaces.Space[Any]

    def require_raw(self, agent: object) -> None:
        """Refuse an agent whose statistics are missing."""
        if self.original is not None and (not self.off_policy or self._looks_normalised()):
            raise PolicyError(
                f"{agent} was trained with VecNormalize, and its statistics were not found. Without them it acts on "
                f"observations of another scale. {REMEDY}"
            )

    def adopt(self, found: Normalize | None, agent: Path, path: Path) -> Normalize | None:
        """The statistics found beside an agent, unless they belong to another one."""
        if found is None or self.last is None:
            return found
        if self.original is None:  # it was trained, and not through a VecNormalize
            return None
        if not self.off_policy or self._looks_normalised():
            return found
        last, original = parts_of(self.last), parts_of(self.original)
        if found.fits({key: values.shape[1:] for key, values in original.items()}):
            as_normalised, as_raw = (_distance(last, parts) for parts in (found(original, {}), original))
            if as_normalised <= as_raw:
                return found
        raise PolicyError(f"{path} does not match the last observation that {agent} saw in training. {REMEDY}")

    def frame_stack(self) -> int | None:
        """The count of a ``VecFrameStack`` outside ``VecNormalize``, which keeps a single frame as ``original``."""
        wanted = parts_of(self.space)
        for key, raw in parts_of(self.original).items():
            if isinstance(raw, np.ndarray) and isinstance(wanted.get(key), spaces.Box):
                count = wanted[key].low.size // raw[0].size
                return count if count > 1 else None
        return None

    def _looks_normalised(self) -> bool:
        if self.last is None:
            return False
        last, original = parts_of(self.last), parts_of(self.original)
        return any(
            _rescaled(original[key], last[key], space)
            for key, space in parts_of(self.space).items()
            if isinstance(space, spaces.Box)
        )


def _distance(first: Mapping[Any, np.ndarray], second: Mapping[Any, np.ndarray]) -> float:
    return sum(float(np.abs(first[key].astype(float) - second[key]).sum()) for key in first)


def _rescaled(raw: np.ndarray, last: np.ndarray, space: spaces.Box) -> bool:
    """Whether ``last`` is ``raw`` normalised, and not the next raw observation: it breaks a rule that ``raw`` keeps."""
    if raw.dtype != last.dtype or raw.shape != last.shape:
        return True
    if raw.dtype.kind != "f" or raw.size != len(raw) * space.low.size:
        return False
    raw, last = (values.reshape(len(values), -1).astype(np.float64) for values in (raw, last))
    if np.abs(last).max() > _DEFAULT_CLIP and _inside(last, space):
        return False
    if _inside(raw, space) and not _inside(last, space):
        return True
    whole, zero = raw == np.round(raw), raw == 0
    if whole.all() and (~zero).any() and (last != np.round(last))[~zero].all():  # a grid, or flags
        return True
    if (_on_circle(raw) & ~whole[:, 1:] & ~whole[:, :-1] & ~_on_circle(last)).all(axis=0).any():  # cos and sin
        return True
    collapsed = (np.abs(raw) > 3 * _DEFAULT_CLIP).all(axis=0) & (last != np.round(last)).all(axis=0)
    return bool(collapsed.any()) or _affine(raw, last)


def _inside(values: np.ndarray, space: spaces.Box) -> bool:
    return bool(((values >= space.low.ravel()) & (values <= space.high.ravel())).all())


def _on_circle(values: np.ndarray) -> np.ndarray:
    return np.abs(np.hypot(values[:, :-1], values[:, 1:]) - 1) < 3e-7


def _affine(raw: np.ndarray, last: np.ndarray) -> bool:
    """Whether three or more parallel envs show one map ``last = a * raw + b`` in each column, with a far from 1."""
    varied = np.array([len(np.unique(column)) >= 3 for column in raw.T])
    if not varied.any():
        return False
    x, y = (values[:, varied] - values[:, varied].mean(axis=0) for values in (raw, last))
    slopes = (x * y).sum(axis=0) / (x * x).sum(axis=0)
    return bool(np.allclose(slopes * x, y, atol=1e-5) and (slopes > 0).all() and (np.abs(np.log(slopes)) > 0.3).any())
