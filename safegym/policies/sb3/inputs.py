"""From raw observations to what the network saw in training: normalisation, frame stacks, image orientation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.policies.policy import Memory

Key = str | None
Parts = dict[Key, np.ndarray]
"""A batch of observations: an array for each key of a ``Dict`` space, or one under ``None``."""
Shapes = dict[Key, tuple[int, ...]]


def parts_of(value: Any) -> dict[Key, Any]:
    """The parts of an observation, a space or a set of statistics."""
    return dict(value.items()) if isinstance(value, Mapping | spaces.Dict) else {None: value}


def joined(parts: Mapping[Key, Any]) -> Any:
    """The inverse of ``parts_of``."""
    return parts[None] if None in parts else dict(parts)


def shapes_of(space: spaces.Space[Any]) -> Shapes:
    """The shape of each part of a space, by its key."""
    return {key: tuple(part.shape) for key, part in parts_of(space).items()}


def is_image(space: spaces.Space[Any]) -> bool:
    """SB3's test: it divides such observations by 255 and puts their channels first."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def channels_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    """An image's shape (H, W, C) as (C, H, W). Other shapes stay as they are."""
    return (shape[2], shape[0], shape[1]) if len(shape) == 3 else shape


def oriented(batch: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The batch, with images turned from channels-last if ``shape`` asks for that."""
    turn = batch.ndim == 4 and batch.shape[1:] != shape and channels_first(batch.shape[1:]) == shape
    return batch.transpose(0, 3, 1, 2) if turn else batch


@dataclass(frozen=True)
class Normalize:
    """A frozen ``VecNormalize``: ``clip((x - mean) / scale, -limit, limit)`` for each key that has statistics."""

    means: Parts
    scales: Parts
    limit: float

    def __call__(self, parts: Parts, memory: Memory) -> Parts:
        result = dict(parts)
        for key, mean in self.means.items():
            values = (oriented(parts[key], mean.shape) - mean) / self.scales[key]
            result[key] = values.clip(-self.limit, self.limit).astype(np.float32)
        return result

    def fits(self, shapes: Shapes) -> bool:
        """Whether its statistics are for observations of these shapes, with images in either orientation."""
        return all(
            key in shapes and shapes[key] in (mean.shape, channels_first(mean.shape))
            for key, mean in self.means.items()
        )

    def digest(self) -> bytes:
        """The bytes that stand for it in the agent's hash."""
        arrays = (self.means[key].tobytes() + self.scales[key].tobytes() for key in sorted(self.means, key=str))
        return repr(self.limit).encode() + b"".join(arrays)


@dataclass(frozen=True)
class GymNormalize(Normalize):
    """A frozen Gymnasium ``NormalizeObservation``. Its arrays keep the wrapper's dtype, and it clips only if asked."""

    variance: np.ndarray
    epsilon: float
    limit_known: bool
    """False for a bare mean and variance, which may also come from a ``VecNormalize``."""

    def matches(self, other: GymNormalize) -> bool:
        """Whether both hold the same numbers, in whichever dtype."""
        theirs = other.arrays()
        return all(np.array_equal(values, theirs[name]) for name, values in self.arrays().items())

    def arrays(self) -> dict[str, Any]:
        """The entries of an ``.npz`` that ``vecnormalize=`` reads back to the same statistics."""
        return {"mean": self.means[None], "var": self.variance, "epsilon": self.epsilon, "clip": self.limit}


@dataclass(frozen=True)
class Stack:
    """A ``VecFrameStack``: the last ``count`` frames, oldest first, with zeros before the episode's start."""

    count: int
    shapes: Shapes
    """Of one frame."""
    axes: Mapping[Key, int]
    """The axis of a batch along which frames are joined."""

    def __call__(self, parts: Parts, memory: Memory) -> Parts:
        result = {}
        for key, axis in self.axes.items():
            frame = oriented(parts[key], self.shapes[key])
            slot = f"frames/{key}"
            if slot in memory:
                past = [np.split(memory[slot], [frame.shape[axis]], axis)[1]]  # without the oldest frame
            else:
                past = [np.zeros_like(frame)] * (self.count - 1)
            result[key] = memory[slot] = np.concatenate([*past, frame], axis)
        return result

    def digest(self) -> bytes:
        """The bytes that stand for it in the agent's hash."""
        return f"stack {self.count}".encode()


InputStep = Normalize | Stack
"""One stage of preprocessing. It maps a batch's parts to new ones, and may keep earlier frames in the memory."""


def arrange(space: spaces.Space[Any], normalize: Normalize | None, stack: Stack | None) -> tuple[InputStep, ...]:
    """Put the normalisation and the frame stack in their training order, which the shape of the statistics shows.

    Args:
        space: What the network takes.
        normalize: The statistics, if any.
        stack: The frame stack, if any.

    Returns:
        The steps, in the order in which to apply them.

    Raises:
        PolicyError: If the statistics fit neither one frame nor the stack.
    """
    if normalize is None:
        return (stack,) if stack else ()
    if stack and normalize.fits(stack.shapes):
        return (normalize, stack)
    if normalize.fits(shapes_of(space)):
        return (stack, normalize) if stack else (normalize,)
    found = joined({key: mean.shape for key, mean in normalize.means.items()})
    raise PolicyError(
        f"The normalisation statistics have shape {found}, and the agent takes {joined(shapes_of(space))}. Give this "
        "agent's own statistics as vecnormalize=, or frame_stack= (--frame-stack) if it was trained on stacked frames."
    )
