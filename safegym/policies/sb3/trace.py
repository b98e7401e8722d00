"""Whether an agent was trained on normalised observations, told from the last ones that it keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.frames import Frame, Layout
from safegym.policies.sb3.inputs import GymNormalize, Normalize, parts_of
from safegym.policies.sb3.statistics import REMEDY

_DEFAULT_CLIP = 10
SLACK = 3
"""How many times larger than any that was seen a real step, or the range of states, may be."""
_FEWEST_STEPS = 40
"""Fewer say too little of how far a step can go, so no agent is refused on them."""
_START_MISS = 1e-3
"""About the chance that a uniform start lies outside the widened range of those seen."""

StepPair = tuple[Frame | None, Frame]
"""The frame before a step, or ``None`` at a start, and the frame after."""


@dataclass(frozen=True)
class Seen:
    """The raw observations of some steps, as float64 rows."""

    layout: Layout
    starts: np.ndarray
    states: np.ndarray
    moves: np.ndarray

    @classmethod
    def growing(cls, steps: Iterable[StepPair]) -> Iterator[Seen]:
        """What the first 2, 4, 8, ... steps show, and then all. A caller that stops early plays no further ones."""
        pairs: list[StepPair] = []
        due = 2
        for before, after in steps:
            if not np.isfinite(after.states).all():
                continue
            pairs.append((before, after))
            if len(pairs) == due:
                due *= 2
                yield cls._of(pairs)
        if pairs:
            yield cls._of(pairs)

    @classmethod
    def _of(cls, pairs: list[StepPair]) -> Seen:
        layout = pairs[0][1].layout
        nothing = np.empty((0, layout.size))
        starts = [after.states for before, after in pairs if before is None]
        states = [after.states for _, after in pairs]
        moves = [after.states - before.states.astype(float) for before, after in pairs if before is not None]
        return cls(layout, *(np.concatenate([nothing, *rows]) for rows in (starts, states, moves)))

    @property
    def reach(self) -> np.ndarray:
        """``(d,)`` the largest step in each column."""
        return np.abs(self.moves).max(axis=0, initial=0)

    @property
    def enough(self) -> bool:
        """Whether an agent may be refused on them. First steps alone are often smaller than later ones."""
        return len(self.moves) >= _FEWEST_STEPS and 2 <= len(self.starts) < len(self.moves)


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

    def require_raw_step(self, agent: object, steps: Iterable[StepPair]) -> None:
        """Refuse an off-policy agent if no step or reset like those in ``steps`` leads from ``original`` to ``last``.

        It reads only as many steps as it takes to clear the agent. The last action of training was an exploring one,
        so ``steps`` must go on to random actions: the agent's own may move the state far less.
        """
        if not self.off_policy or self.last is None or self.original is None or not self._is_float():
            return
        if any(np.abs(values).max() > _DEFAULT_CLIP for values in parts_of(self.last).values()):
            return
        seen = None
        for seen in Seen.growing(steps):
            if self._explained_by(seen, growth=1.0, start_slack=SLACK):
                return
        if seen is None or not seen.enough:
            return
        # Steps tend to grow with the state, and training may have gone further out than these episodes.
        growth = np.maximum(extent(seen.layout.flatten(self.original), seen.states), 1)[:, None]
        start_slack = max(SLACK, _START_MISS ** (-1 / (len(seen.starts) - 1)))
        if not self._explained_by(seen, growth, start_slack):
            raise _forgotten(f"{agent} seems to have been trained with VecNormalize")

    def _explained_by(self, seen: Seen, growth: np.ndarray | float, start_slack: float) -> bool:
        """Whether, in any of the training envs, ``last`` may be a start or the state one step after ``original``.

        Args:
            seen: Raw episodes.
            growth: For each training env, how much larger its steps may be than those seen.
            start_slack: How much wider the range of starts may be than that seen.
        """
        raw = seen.layout.flatten(self.original).astype(float)
        last = seen.layout.flatten(self.last).astype(float)
        counted = seen.reach > 0 if seen.enough else np.ones(seen.layout.size, bool)
        whole = ~(np.concatenate([seen.moves, raw]) % 1).any(axis=0)  # a count, a cell or a flag
        leaps = (whole | (np.abs(last - raw) > SLACK * growth * seen.reach)) & counted & (last % 1 > 0)
        is_step = 4 * leaps.sum(axis=1) < max(1, (seen.reach > 0).sum())
        is_start = len(seen.starts) > 0 and (extent(last, seen.starts) <= start_slack).any()
        return bool(is_step.any() or is_start)

    def require_clip(self, agent: object, given: Normalize | None) -> None:
        """Refuse a bare mean and variance for an agent whose ``VecNormalize`` also clipped, at an unknown limit."""
        if not isinstance(given, GymNormalize) or given.limit_known or self.original is None:
            return
        if not self.off_policy or self._looks_normalised():
            raise PolicyError(
                f"{agent} was trained with VecNormalize, which also clips observations, and a mean and a variance do "
                'not say where. Pass the file that VecNormalize.save() wrote, or a dict with "mean", "var" and "clip": '
                f"its clip_obs, which is {_DEFAULT_CLIP} by default, or infinity if it normalised only rewards."
            )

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


def extent(rows: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """For each of ``(n, d)`` rows, the factor by which the box around the ``(m, d)`` seen must grow to hold it."""
    low = seen.min(axis=0)
    high = seen.max(axis=0)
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
    collapsed = ((np.abs(raw) > SLACK * _DEFAULT_CLIP) & (last != np.round(last))).all(axis=0).any()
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
