"""The axis of a ``VecFrameStack``, which a zip does not record. It follows from the shapes of frame and network."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.frames import Field, Layout
from safegym.policies.sb3.inputs import Key, Normalize, Stack, channels_first, is_image, parts_of, shapes_of

Shape = tuple[int, ...]
FIRST = 1
"""The axis of a batch for ``channels_order="first"``."""
LAST = -1
"""That for ``channels_order="last"``."""


def choose_stack(
    space: spaces.Space[Any], count: int | None, known: Stack | None, normalize: Normalize | None
) -> tuple[Stack | None, bool]:
    """The frame stack of an agent that is being loaded.

    Args:
        space: What the network takes.
        count: The number of frames, if there is a stack.
        known: The stack of a live ``VecEnv``, which is used if it fits.
        normalize: The agent's statistics, whose shape may be that of one frame.

    Returns:
        The stack, and whether its axes are provisional until ``stack_for`` is given an environment's layout.

    Raises:
        PolicyError: If no axis of the network's input is a multiple of ``count``.
    """
    if count is None or count == 1:
        return None, False
    if known is not None and known.count == count and _feeds(known, space):
        return known, False
    frames = _normalized_frames(space, normalize)
    shapes = {}
    axes = {}
    for key, part in parts_of(space).items():
        candidates = _stackings(frames[key], count, part.shape, image=False) if key in frames else []
        shapes[key], axes[key] = candidates[0] if candidates else _default_stacking(part, count)
    return Stack(int(count), shapes, axes), True


def stack_for(layout: Layout, space: spaces.Space[Any], provisional: Stack, normalize: Normalize | None) -> Stack:
    """The stack that turns observations in ``layout`` into values of ``space``, or else the provisional one.

    Raises:
        PolicyError: If two stacks do, and give the network different inputs.
    """
    fields: Mapping[Any, Field] = {part.path[0] if part.path else None: part for part in layout.fields}
    settled = _normalized_frames(space, normalize)
    shapes = dict(provisional.shapes)
    axes = dict(provisional.axes)
    for key, wanted in shapes_of(space).items():
        if key not in fields or key in settled:
            continue
        frame = fields[key]
        image = len(frame.shape) == 3 and frame.dtype == "uint8"
        candidates = _stackings(frame.shape, provisional.count, wanted, image=image)
        if len(candidates) > 1:
            raise PolicyError(
                f"{provisional.count} frames of shape {frame.shape} give the agent's input {wanted} both with and "
                "without VecTransposeImage, and a zip does not record which was used. Give the environment as a "
                "VecEnv with the wrappers used in training."
            )
        if candidates:
            shapes[key], axes[key] = candidates[0]
    return Stack(provisional.count, shapes, axes)


def _stackings(frame: Shape, count: int, wanted: Shape, *, image: bool) -> list[tuple[Shape, int]]:
    """Each distinct way in which SB3's wrappers make ``wanted``: the shape that enters the stack, and the axis."""
    if not frame:
        return []
    if len(frame) == 1:
        return [(frame, LAST)] if _stacked(frame, count, LAST) == wanted else []
    candidates = []
    if image and np.argmin(frame) != 0:  # VecTransposeImage comes first; it takes only channels-last images
        transposed = channels_first(frame)
        candidates = [(transposed, axis) for axis in (FIRST, LAST) if _stacked(transposed, count, axis) == wanted]
    for axis in (FIRST, LAST):
        stacked = _stacked(frame, count, axis)
        transposed_after = image and channels_first(stacked) == wanted
        # Stacking on the channels gives the same array whether the transposition comes before or after.
        listed = axis == LAST and (channels_first(frame), FIRST) in candidates
        if stacked == wanted or (transposed_after and not listed):
            candidates.append((frame, axis))
    return candidates


def _default_stacking(part: spaces.Space[Any], count: int) -> tuple[Shape, int]:
    """With nothing known of the frames: SB3's default axis if ``count`` divides it, or else another that it does."""
    shape = tuple(part.shape or ()) if isinstance(part, spaces.Box) else ()
    channels_lead = is_image(part) and np.argmin(shape) == 0
    candidates = [(shape, FIRST), (shape, LAST)] if channels_lead else [(shape, LAST), (shape, FIRST)]
    if is_image(part):  # stacked on its height, and then transposed
        candidates.append(((*shape[1:], shape[0]), FIRST))
    for stacked, axis in candidates:
        index = 0 if axis == FIRST else -1
        if stacked and stacked[index] % count == 0:
            frame = list(stacked)
            frame[index] //= count
            return tuple(frame), axis
    raise PolicyError(
        f"The agent takes observations of shape {part.shape}, which is no stack of {count} frames. "
        "Set frame_stack= to the n_stack used in training."
    )


def _stacked(frame: Shape, count: int, axis: int) -> Shape:
    return (frame[0] * count, *frame[1:]) if axis == FIRST else (*frame[:-1], frame[-1] * count)


def _feeds(stack: Stack, space: spaces.Space[Any]) -> bool:
    """Whether its output is the network's input, transposed or not."""
    wanted = shapes_of(space)
    outputs = {key: _stacked(shape, stack.count, stack.axes[key]) for key, shape in stack.shapes.items()}
    return outputs.keys() == wanted.keys() and all(
        wanted[key] in (shape, channels_first(shape)) for key, shape in outputs.items()
    )


def _normalized_frames(space: spaces.Space[Any], normalize: Normalize | None) -> dict[Key, Shape]:
    """The shapes of the statistics, if they are those of single frames."""
    if normalize is None or normalize.fits(shapes_of(space)):
        return {}
    return {key: mean.shape for key, mean in normalize.means.items()}
