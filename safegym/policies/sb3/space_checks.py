"""Whether an agent's spaces are those of an environment or a log."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.frames import Field, Layout
from safegym.policies.sb3.inputs import InputStep, Shapes, Stack, channels_first

_SAME_ENV = "Use the environment, arguments and wrappers that it was trained with."
_BOUNDS_TOLERANCE = 1e-5
"""Relative. The same action bounds may be declared in float32 in one place and in float64 in another."""


def raw_layout(space: spaces.Space[Any], steps: tuple[InputStep, ...]) -> Layout:
    """The observations that ``steps`` turn into values of ``space``."""
    shapes: Shapes = {}
    for step in reversed(steps):
        shapes |= step.shapes if isinstance(step, Stack) else {key: mean.shape for key, mean in step.means.items()}
    layout = Layout.of(space)
    by_path = {() if key is None else (key,): shape for key, shape in shapes.items()}
    fields = tuple(replace(part, shape=by_path.get(part.path, part.shape)) for part in layout.fields)  # type: ignore[arg-type]
    return layout if fields == layout.fields else Layout(fields)


def check_observations(wanted: Layout, given: Layout, *, stacked: bool) -> None:
    """Check that an agent takes these observations.

    Bounds may differ: a network is defined beyond them, and users test agents on changed environments.

    Args:
        wanted: The raw observations that the agent takes.
        given: Those of the environment or the log.
        stacked: Whether the agent has a frame stack already. If not, the message may suggest one.

    Raises:
        PolicyError: If the keys, shapes or kinds differ.
    """
    if _is_bare(given) and wanted.size == given.size and all(len(part.shape) < 3 for part in wanted.fields):
        return
    found = {part.path: part for part in given.fields}
    same_keys = found.keys() == {part.path for part in wanted.fields}
    if same_keys and all(_accepts(part, found[part.path]) for part in wanted.fields):
        return
    remedy = _SAME_ENV
    if same_keys and not stacked:
        remedy = _stack_remedy(wanted.fields[0], found[wanted.fields[0].path]) or remedy
    if wanted.fields == tuple(replace(part, dtype="uint8") for part in given.fields):
        remedy = f"It takes images as uint8 from 0 to 255, not {given.dtype}. {remedy}"
    raise PolicyError(
        f"The agent takes observations {wanted}, which do not fit the observation space {given}. {remedy}"
    )


def check_actions(space: spaces.Space[Any], given: Layout) -> None:
    """Check that an agent's action ``space`` is the ``given`` one.

    Bounds must agree: SB3 clips or rescales each action to those that it was trained with.

    Raises:
        PolicyError: If the shapes, kinds or bounds differ.
    """
    wanted = Layout.of(space)
    agent_field = wanted.fields[0]
    env_field = given.fields[0]
    if wanted.size != given.size or not (_is_bare(given) or (not given.nested and _same_kind(agent_field, env_field))):
        raise PolicyError(
            f"The agent gives actions in {space}, which do not fit the action space {given.space or given}. {_SAME_ENV}"
        )
    box = given.space
    if not isinstance(space, spaces.Box) or not isinstance(box, spaces.Box):
        return
    if not np.allclose([space.low, space.high], [box.low, box.high], rtol=_BOUNDS_TOLERANCE, atol=0):
        raise PolicyError(
            f"The agent's actions have the bounds {space}, and the action space is {box}. {_SAME_ENV} "
            "gymnasium.wrappers.RescaleAction is the usual one for bounds."
        )


def _is_bare(layout: Layout) -> bool:
    """Rows of numbers from a log that does not say what they are."""
    return layout.space is None and not layout.nested and len(layout.fields[0].shape) <= 1 and not layout.discrete.any()


def _same_kind(wanted: Field, given: Field) -> bool:
    return (wanted.shape, wanted.counts, wanted.first) == (given.shape, given.counts, given.first)


def _accepts(wanted: Field, given: Field) -> bool:
    """Whether a field of the agent's input can take the environment's.

    A channels-last image fits a channels-first agent, since it is transposed. An image of floats does not fit an agent
    that was trained on ``uint8``, which would divide it by 255 again.
    """
    if len(given.shape) == 3 and given.dtype == "uint8" and wanted.shape == channels_first(given.shape):
        return True
    unscaled = len(wanted.shape) == 3 and wanted.dtype == "uint8" and np.dtype(given.dtype).kind == "f"
    return _same_kind(wanted, given) and not unscaled


def _stack_remedy(wanted: Field, given: Field) -> str | None:
    """Advice for an agent whose input is a whole multiple of the observation, as after a frame stack."""
    if wanted.counts or given.counts or not given.shape or not given.size:
        return None
    count, rest = divmod(wanted.size, given.size)
    if rest or count < 2:
        return None
    wrapper = f"gymnasium.wrappers.FrameStackObservation(env, {count})"
    if wanted.shape == (count, *given.shape):
        return f"If it was trained with {wrapper}, wrap the environment in the same way."
    return (
        f"If it was trained with SB3's VecFrameStack, pass frame_stack={count} (--frame-stack {count}); if with "
        f"{wrapper}, wrap the environment in the same way. Otherwise, use the environment that it was trained on."
    )
