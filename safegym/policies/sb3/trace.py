"""Whether an agent was trained on normalised observations, told from the last ones that it keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.frames import Frame
from safegym.policies.sb3.inputs import Normalize, parts_of
from safegym.policies.sb3.statistics import REMEDY

_DEFAULT_CLIP = 10
_SLACK = 3
"""How many times larger than any in the trials a real step, or the range of starts, may be."""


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
    mid_episode: bool = True
    """False if ``last`` is likely to come from a reset, which may leap anywhere."""

    @classmethod
    def of(cls, attribute: Callable[[str], Any], space: spaces.Space[Any]) -> Trace:
        """From a way to read a model's attributes, which gives ``None`` for those that it lacks."""
        steps, episodes = attribute("num_timesteps") or 0, attribute("_episode_num")
        off_policy = attribute("buffer_size") is not None
        # Episodes of one length often divide the length of the run.
        mid_episode = not episodes or steps % episodes > 0
        return cls(attribute("_last_obs"), attribute("_last_original_obs"), off_policy, space, mid_episode)

    def require_raw(self, agent: object) -> None:
        """Refuse an agent whose statistics are missing."""
        if self.original is not None and (not self.off_policy or self._looks_normalised()):
            raise _forgotten(f"{agent} was trained with VecNormalize")

    def require_raw_step(self, agent: object, steps: Iterable[tuple[Frame | None, Frame]]) -> None:
        """Refuse an off-policy agent if no step or reset like the trials' leads from ``original`` to ``last``."""
        if not self.off_policy or self.last is None or self.original is None or not self._is_float():
            return
        pairs = [(before, after) for before, after in steps if np.isfinite(after.states).all()]
        starts = [after.states for before, after in pairs if before is None]
        moves = [after.states - before.states.astype(float) for before, after in pairs if before is not None]
        if not starts or not moves:
            return
        raw, last = (pairs[0][1].layout.flatten(values).astype(float) for values in (self.original, self.last))
        reach = np.abs(np.concatenate(moves)).max(axis=0)
        # Steps tend to grow with the state, and training may have gone further out than the trials.
        growth = np.maximum(_extent(raw, [after.states for _, after in pairs]), 1)[:, None]
        whole = ~np.concatenate([values % 1 for values in (*moves, raw)]).any(axis=0)  # a count, a cell or a flag
        leaps = (whole | (np.abs(last - raw) > _SLACK * growth * reach)) & (reach > 0) & (last % 1 > 0)
        unexplained = (_extent(last, starts) > _SLACK) & (4 * leaps.sum(axis=1) >= max(1, (reach > 0).sum()))
        if unexplained.all() and np.abs(last).max() <= _DEFAULT_CLIP:
            raise _forgotten(f"{agent} seems to have been trained with VecNormalize")

    def _is_float(self) -> bool:
        """Whether there is anything to normalise, and no image, which may have been turned."""
        parts = parts_of(self.last).values()
        return all(values.ndim < 4 for values in parts) and any(values.dtype.kind == "f" for values in parts)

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
            _rescaled(original[key], last[key], space, self.mid_episode)
            for key, space in parts_of(self.space).items()
            if isinstance(space, spaces.Box)
        )


def _forgotten(claim: str) -> PolicyError:
    return PolicyError(
        f"{claim}, and its statistics were not found. Without them it acts on observations of another scale. {REMEDY}"
    )


def _extent(rows: np.ndarray, seen: list[np.ndarray]) -> np.ndarray:
    """For each row, the factor by which the box around ``seen`` must grow to hold it."""
    low, high = np.concatenate(seen).min(axis=0).astype(float), np.concatenate(seen).max(axis=0).astype(float)
    return (np.abs(2 * rows - low - high) / (high - low + 1e-9)).max(axis=1)


def _distance(first: Mapping[Any, np.ndarray], second: Mapping[Any, np.ndarray]) -> float:
    return sum(float(np.abs(first[key].astype(float) - second[key]).sum()) for key in first)


def _rescaled(raw: np.ndarray, last: np.ndarray, space: spaces.Box, mid_episode: bool) -> bool:
    """Whether ``last`` is ``raw`` normalised, and not the next raw observation: it breaks a rule that ``raw`` keeps."""
    if raw.shape != last.shape or (raw.dtype != last.dtype and last.dtype == np.float32):
        return True
    if raw.dtype.kind != "f":
        return False
    raw, last = (values.reshape(len(values), space.low.size).astype(np.float64) for values in (raw, last))
    if _inside(raw, space) and not _inside(last, space):
        return True
    if np.abs(last).max() > _DEFAULT_CLIP:
        return False
    fine = np.abs(raw - np.round(raw, 3)) > 1e-7  # (0.6, 0.8) is on the circle too, and may be a cell of a grid
    if (_on_circle(raw) & fine[:, 1:] & ~_on_circle(last)).all(axis=0).any():  # the cosine and sine of an angle
        return True
    collapsed = ((np.abs(raw) > _SLACK * _DEFAULT_CLIP) & (last != np.round(last))).all(axis=0).any()
    return bool(collapsed and mid_episode) or _affine(raw, last)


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
