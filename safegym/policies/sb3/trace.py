"""Whether an agent was trained under ``VecNormalize``, told from the last two observations that SB3 saves with it.

An agent that is run without its statistics is another agent, so its certificate would be false. The evidence is of
three kinds:

- Certain. An on-policy model has ``_last_original_obs`` only under ``VecNormalize``. In an off-policy model, the two
observations differ in shape or dtype only under it.
- Suspect. The user is asked for ``vecnormalize=``, which may be ``False``. Each sign covers a common kind of env:
  - a bounded space, as CartPole's: ``_last_obs`` is outside it;
  - an angle, as Pendulum's: a cosine and a sine have left the unit circle;
  - physical units: a large value has fallen to near 0;
  - three or more training envs: all show the same rescaling;
  - slow dynamics from narrow starts, as LunarLander's: no trial step or reset leads to ``_last_obs``;
  - any env, once SB3 has discarded ``_last_obs``: there is nothing to compare.
- None. The agent is taken to be unnormalised, as most are. An off-policy zip holds nothing else that depends on
``VecNormalize``, so to ask here would be to ask of every off-policy agent.
"""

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
"""``VecNormalize``'s default ``clip_obs``. An observation beyond it is taken to be raw."""
SLACK = 3
"""How many times larger than any that was seen a real step, or the range of states, may be."""
_FEWEST_STEPS = 40
"""Fewer say too little of how far a step can go, so no agent is refused on them."""
_JUMPING_SHARE = 0.25
"""A real step jumps in less than this share of the moving columns, as a contact force or a wrapped angle may."""
_CIRCLE_TOLERANCE = 3e-7
"""On the length of (cos, sin): a few roundings in float32."""
_ROUND_DECIMALS = 3
_ROUND_TOLERANCE = 1e-7
"""A number this close to one of so few decimals is a round one. (0.6, 0.8) is on the circle, and may be a grid cell."""
_AFFINE_TOLERANCE = 1e-5
"""On the residual of an exact affine map, for float32 values up to the clip."""
_MIN_LOG_SLOPE = 0.3
"""A slope nearer to 1 than this, in the logarithm, may be that of a step of linear dynamics."""
_TINY_WIDTH = 1e-9
"""Stands in for the range of a column that has not varied."""

StepPair = tuple[Frame | None, Frame]
"""The frame before a step, or ``None`` at a start, and the frame after."""


@dataclass(frozen=True)
class ObservedSteps:
    """The raw observations of some trial steps, as float64 rows.

    Attributes:
        layout: Their layout.
        starts: ``(episodes, d)`` observations after a reset.
        states: ``(episodes + steps, d)`` all observations.
        moves: ``(steps, d)`` differences between consecutive ones.
    """

    layout: Layout
    starts: np.ndarray
    states: np.ndarray
    moves: np.ndarray

    @classmethod
    def growing(cls, steps: Iterable[StepPair]) -> Iterator[ObservedSteps]:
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
    def _of(cls, pairs: list[StepPair]) -> ObservedSteps:
        layout = pairs[0][1].layout
        nothing = np.empty((0, layout.size))
        starts = [after.states for before, after in pairs if before is None]
        states = [after.states for _, after in pairs]
        moves = [after.states - before.states.astype(float) for before, after in pairs if before is not None]
        return cls(layout, *(np.concatenate([nothing, *rows]) for rows in (starts, states, moves)))

    @property
    def largest_step(self) -> np.ndarray:
        """``(d,)`` the largest step in each column."""
        return np.abs(self.moves).max(axis=0, initial=0)

    @property
    def enough(self) -> bool:
        """Whether an agent may be refused on them. First steps alone are often smaller than later ones."""
        return len(self.moves) >= _FEWEST_STEPS and 2 <= len(self.starts) < len(self.moves)


@dataclass(frozen=True)
class Trace:
    """What training left in a model, from which to tell whether its observations were normalised.

    Attributes:
        last: ``_last_obs``, ``(n_envs, ...)``: the last input of the network.
        original: ``_last_original_obs``. With ``VecNormalize``, it is ``last`` before normalisation. Without it, an
            on-policy model has none, and an off-policy model keeps there the observation one step before ``last``.
        off_policy: Whether the model has a replay buffer.
        space: What the network takes.
    """

    last: Any
    original: Any
    off_policy: bool
    space: spaces.Space[Any]

    @classmethod
    def of(cls, attribute: Callable[[str], Any], space: spaces.Space[Any]) -> Trace:
        """From a way to read a model's attributes, which gives ``None`` for those that it lacks."""
        off_policy = attribute("buffer_size") is not None
        return cls(attribute("_last_obs"), attribute("_last_original_obs"), off_policy, space)

    def require_raw(self, agent: object) -> None:
        """Check, from the model alone, that an agent with no statistics needs none.

        Args:
            agent: Names it in messages.

        Raises:
            PolicyError: If it was trained with ``VecNormalize``, or may have been.
        """
        if self._is_normalised():
            raise PolicyError(
                f"{agent} was trained with VecNormalize, and its statistics were not found. Without them it acts on "
                f"observations of another scale. {REMEDY}"
            )
        if sign := self._sign_of_normalisation():
            raise self._ambiguous(agent, sign)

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
        for seen in ObservedSteps.growing(steps):
            if self._explained_by(seen, growth=1.0):
                return
        if seen is None or not seen.enough:
            return
        # Steps tend to grow with the state, and training may have gone further out than these episodes.
        growth = np.maximum(extent(seen.layout.flatten(self.original), seen.states), 1)[:, None]
        if not self._explained_by(seen, growth):
            raise self._ambiguous(agent, "is unlike the result of any step or reset of this environment")

    def _explained_by(self, seen: ObservedSteps, growth: np.ndarray | float) -> bool:
        """Whether, in any of the training envs, ``last`` may be a start or the state one step after ``original``.

        Args:
            seen: Raw episodes.
            growth: ``(n_envs, 1)``, or one number: how much larger the steps of training may be than those seen.
        """
        raw = seen.layout.flatten(self.original).astype(float)
        last = seen.layout.flatten(self.last).astype(float)
        moving = seen.largest_step > 0
        # Once there are enough steps, a column that has never moved is left out: it may be a goal or a rare flag.
        counted = moving if seen.enough else np.ones(seen.layout.size, bool)
        is_integer_column = ~(np.concatenate([seen.moves, raw]) % 1).any(axis=0)  # a count, a cell or a flag
        too_far = np.abs(last - raw) > SLACK * growth * seen.largest_step
        is_fraction = last % 1 > 0  # as a normalised value nearly always is
        jumps = (is_integer_column | too_far) & counted & is_fraction
        is_step = jumps.sum(axis=1) < _JUMPING_SHARE * max(1, moving.sum())
        is_start = len(seen.starts) > 0 and (extent(last, seen.starts) <= SLACK).any()
        return bool(is_step.any() or is_start)

    def require_clip(self, agent: object, given: Normalize | None) -> None:
        """Refuse a bare mean and variance for an agent whose ``VecNormalize`` also clipped, at an unknown limit."""
        if not isinstance(given, GymNormalize) or given.limit_known:
            return
        is_certain = self._is_normalised()
        if is_certain or self._sign_of_normalisation():
            raise PolicyError(
                f"{agent} {'was' if is_certain else 'may have been'} trained with VecNormalize, which also clips "
                "observations, and a mean and a variance do not say where. Pass the file that VecNormalize.save() "
                f'wrote, or a dict with "mean", "var" and "clip": its clip_obs, which is {_DEFAULT_CLIP} by default, '
                "or infinity if observations were not clipped."
            )

    def _is_float(self) -> bool:
        """Whether there is anything to normalise, and no image, which may have been turned."""
        parts = parts_of(self.last).values()
        return all(values.ndim < 4 for values in parts) and any(values.dtype.kind == "f" for values in parts)

    def adopt(self, found: Normalize | None, agent: Path, path: Path) -> Normalize | None:
        """Decide whether statistics that lie beside an agent are its own.

        Args:
            found: The statistics.
            agent: Its zip.
            path: Their file.

        Returns:
            ``found``, or ``None`` if the agent was certainly trained without any.

        Raises:
            PolicyError: If that is not certain, and they do not lead from ``original`` to near ``last``.
        """
        if found is None or self.last is None:
            return found
        if self.original is None:  # it was trained, and not through a VecNormalize
            return None
        if self._is_normalised():
            return found
        last = parts_of(self.last)
        original = parts_of(self.original)
        if found.fits({key: values.shape[1:] for key, values in original.items()}):
            normalised = found(original, {})
            if _distance(last, normalised) <= _distance(last, original):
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

    def _is_normalised(self) -> bool:
        """Whether the model shows ``VecNormalize`` for certain."""
        if self.original is None:
            return False
        if not self.off_policy:
            return True
        # Two consecutive raw observations have one shape and one dtype. VecNormalize returns float32.
        return any(
            raw.shape != last.shape or (raw.dtype != last.dtype and last.dtype == np.float32)
            for raw, last, _ in self._box_parts()
        )

    def _sign_of_normalisation(self) -> str | None:
        """Where ``_is_normalised`` is false: what is suspect about ``last``, if anything is."""
        if self.last is None and self.original is not None and _has_vector_box(self.space):
            return "was discarded by load(env=) or set_env, before it was saved again"
        signs = (_sign_of_rescaling(raw, last, space) for raw, last, space in self._box_parts())
        return next(filter(None, signs), None)

    def _box_parts(self) -> Iterator[tuple[np.ndarray, np.ndarray, spaces.Box]]:
        """``original``, ``last`` and the space of each part that ``VecNormalize`` could change."""
        if self.last is None or self.original is None:
            return
        last = parts_of(self.last)
        original = parts_of(self.original)
        for key, space in parts_of(self.space).items():
            if isinstance(space, spaces.Box):
                yield original[key], last[key], space

    def _ambiguous(self, agent: object, sign: str) -> PolicyError:
        return PolicyError(
            f"{agent} may have been trained with VecNormalize, which an off-policy model does not record: its last "
            f"observation {sign}. No statistics were found. {REMEDY}"
        )


def extent(rows: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Measure how far rows lie from the bounding box of others: max_i |x_i - centre_i| / half-width_i.

    Args:
        rows: ``(n, d)``.
        seen: ``(m, d)`` rows that span the box.

    Returns:
        ``(n,)`` factors by which the box must grow to hold each row; at most 1 inside it.
    """
    low = seen.min(axis=0)
    high = seen.max(axis=0)
    return (np.abs(2 * rows - low - high) / (high - low + _TINY_WIDTH)).max(axis=1)


def _has_vector_box(space: spaces.Space[Any]) -> bool:
    """Whether some part is a ``Box`` and no image, as those that are trained under ``VecNormalize`` are."""
    return any(isinstance(part, spaces.Box) and len(part.shape) < 3 for part in parts_of(space).values())


def _distance(first: Mapping[Any, np.ndarray], second: Mapping[Any, np.ndarray]) -> float:
    return sum(float(np.abs(first[key].astype(float) - second[key]).sum()) for key in first)


def _sign_of_rescaling(raw: np.ndarray, last: np.ndarray, space: spaces.Box) -> str | None:
    """Why ``last`` looks like ``raw`` normalised, and not like the next raw observation; ``None`` if it does not.

    Trial steps cannot replace these signs. They are not played for a log, and where starts cover the state space,
    as Pendulum's do, any normalised observation could be a start.
    """
    if raw.dtype.kind != "f":
        return None
    raw = raw.reshape(len(raw), space.low.size).astype(np.float64)
    last = last.reshape(len(last), space.low.size).astype(np.float64)
    if _inside(raw, space) and not _inside(last, space):
        return "is outside the observation space"
    if np.abs(last).max() > _DEFAULT_CLIP:
        return None
    if _left_unit_circle(raw, last):
        return "has lost the unit length of a cosine and a sine"
    collapsed = (np.abs(raw) > SLACK * _DEFAULT_CLIP) & (last != np.round(last))
    if collapsed.all(axis=0).any():
        return "is near 0 in a column that was large just before"
    if _is_affine_image(raw, last):
        return "is the same rescaling of the one before in every training env"
    return None


def _inside(values: np.ndarray, space: spaces.Box) -> bool:
    return bool(((values >= space.low.ravel()) & (values <= space.high.ravel())).all())


def _left_unit_circle(raw: np.ndarray, last: np.ndarray) -> bool:
    """Whether two neighbouring columns are a cosine and a sine in every env's ``raw``, and in no env's ``last``."""
    is_round = np.abs(raw - np.round(raw, _ROUND_DECIMALS)) <= _ROUND_TOLERANCE
    is_angle = _on_unit_circle(raw) & ~is_round[:, 1:]
    return bool((is_angle & ~_on_unit_circle(last)).all(axis=0).any())


def _on_unit_circle(values: np.ndarray) -> np.ndarray:
    """``(n, d - 1)`` booleans, for each pair of neighbouring columns."""
    return np.abs(np.hypot(values[:, :-1], values[:, 1:]) - 1) < _CIRCLE_TOLERANCE


def _is_affine_image(raw: np.ndarray, last: np.ndarray) -> bool:
    """Whether the parallel envs show one map ``last = a * raw + b`` in each column, with some a far from 1."""
    varied = np.array([len(np.unique(column)) >= 3 for column in raw.T])  # any two points lie on a line
    if not varied.any():
        return False
    x = raw[:, varied] - raw[:, varied].mean(axis=0)
    y = last[:, varied] - last[:, varied].mean(axis=0)
    slopes = (x * y).sum(axis=0) / (x * x).sum(axis=0)  # least squares
    if not np.allclose(slopes * x, y, atol=_AFFINE_TOLERANCE) or not (slopes > 0).all():
        return False
    return bool((np.abs(np.log(slopes)) > _MIN_LOG_SLOPE).any())
