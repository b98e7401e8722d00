"""From an environment's observations to a network's inputs, and from there to one row of outputs for each."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safegym.errors import PolicyError
from safegym.frames import Field
from safegym.policies.batching import ROUNDING
from safegym.policies.declared_input import Input
from safegym.policies.deployed.interface import Arrays, Network
from safegym.policies.policy import one_hot
from safegym.policies.sb3.inputs import channels_first

Fields = Mapping[Any, Field]
"""The parts of an observation, after any normalisation and frame stack: by key, or one under ``None``."""

_TRIALS = 64
_TRIAL_SCALES = (0.1, 300.0)
"""Trial observations are Gaussian, with deviations over this range. The large ones saturate a squashed output."""


@dataclass(frozen=True)
class Feed:
    """How one part of the observation becomes one input.

    Attributes:
        name: The input's.
        key: The part's.
        shape: Of one observation, as the network takes it.
        dtype: Likewise.
        transposed: Whether an image is turned from channels last to channels first.
        categories: For a ``Discrete`` part that is given one-hot, its values.
    """

    name: Any
    key: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    transposed: bool = False
    categories: range | None = None

    def __call__(self, parts: Arrays) -> np.ndarray:
        values = parts[self.key]
        if self.categories is not None:
            values = one_hot(values - self.categories.start, len(self.categories))
        if self.transposed:
            values = values.transpose(0, 3, 1, 2)
        cast = np.ascontiguousarray(values, self.dtype)
        if self.dtype.kind in "biu" and not np.array_equal(cast, values):
            raise PolicyError(
                f"The input {self.name} takes {self.dtype}, which cannot hold these observations. If the network was "
                "quantised with integer inputs, export it with float inputs, or give a function that quantises them."
            )
        return cast.reshape(len(values), *self.shape)


@dataclass(frozen=True)
class Feeding:
    """How a network is called.

    Attributes:
        feeds: One for each input.
        batch: ``None`` to give it all rows at once. Otherwise each row has a call of its own, as this many copies;
            0 leaves the batch axis out.
    """

    feeds: tuple[Feed, ...]
    batch: int | None

    def run(self, network: Network, parts: Arrays, rng: np.random.Generator) -> Arrays:
        """The outputs for n observations. Each is ``(n, ...)``; one that has no entry for each row is left out."""
        count = len(next(iter(parts.values())))
        inputs = {feed.name: feed(parts) for feed in self.feeds}
        if self.batch is None:
            return _by_row(network.run(inputs, rng), count)
        calls = [network.run(self._of_row(inputs, row), rng) for row in range(count)]
        stacked = {name: np.array([outputs[name] for outputs in calls]) for name in calls[0]}
        if not self.batch:
            return stacked
        return {
            name: values[:, 0] if values.shape[1:2] == (self.batch,) else values for name, values in stacked.items()
        }

    def example(self, parts: Arrays) -> Arrays:
        """The inputs of a call for the first observation alone."""
        return self._of_row({feed.name: feed(parts) for feed in self.feeds}, 0)

    def _of_row(self, inputs: Arrays, row: int) -> Arrays:
        if self.batch == 0:
            return {name: values[row, ...] for name, values in inputs.items()}
        if self.batch in (None, 1):
            return {name: values[row : row + 1] for name, values in inputs.items()}
        return {name: values[[row] * (self.batch or 1)] for name, values in inputs.items()}


def trial_observations(fields: Fields) -> Arrays:
    """Made-up observations of many sizes, which are the same in every run."""
    rng = np.random.default_rng(0)
    parts = {}
    for key, part in fields.items():
        shape = (_TRIALS, part.size)
        if part.counts is not None:
            values = np.array(part.first) + rng.integers(part.counts, size=shape)
        elif np.dtype(part.dtype).kind == "f":
            values = np.geomspace(*_TRIAL_SCALES, _TRIALS)[:, None] * rng.standard_normal(shape)
        else:
            values = rng.integers(256 if _is_image(part) else 2, size=shape)
        parts[key] = values.astype(part.dtype).reshape(_TRIALS, *part.shape)
    return parts


def choose_feeding(
    network: Network, fields: Fields, trials: Arrays, *, keys: Mapping[str, Any] | None, batched: bool
) -> tuple[Feeding, Arrays]:
    """Work out how to call a network. It gets batches only if those give what it gives for each row alone.

    Args:
        network: The network.
        fields: The parts of the observation.
        trials: Observations to try it on.
        keys: The key of the observation for each input, where the user has said so.
        batched: Whether the user allows batches.

    Returns:
        The way to call it, and its outputs for the trial observations.

    Raises:
        PolicyError: If its inputs do not fit the observations, or could in two ways.
    """
    if network.inputs is None:
        candidates = [Feeding(feeds, None if batched else 0) for feeds in _undeclared_feeds(fields)]
    else:
        candidates = [_declared_feeding(network.inputs, fields, keys or {})]
    errors = []
    for feeding in candidates:
        alone = replace(feeding, batch=1) if feeding.batch is None else feeding
        try:
            outputs = alone.run(network, trials, np.random.default_rng(0))
        except PolicyError:
            raise
        except Exception as error:  # a module may raise anything
            errors.append(error)
            continue
        may_batch = feeding.batch is None and batched and network.takes_batches
        if may_batch and _batch_matches(network, feeding, trials, outputs):
            return feeding, outputs
        return alone, outputs
    raise PolicyError(
        f"{network.name} raised {type(errors[0]).__name__} on observations of shape {_shapes(fields)}: "
        f"{str(errors[0])[:400].rstrip('.')}. Use the environment, the wrappers and the frame_stack= of its training."
    ) from errors[0]


def _batch_matches(network: Network, feeding: Feeding, trials: Arrays, alone: Arrays) -> bool:
    try:
        together = feeding.run(network, trials, np.random.default_rng(0))
    except Exception:  # an exporter may declare any batch, and leave a fixed one in a Reshape
        return False
    return all(
        name in together
        and together[name].shape == values.shape
        and np.allclose(together[name], values, ROUNDING, ROUNDING * _largest_by_row(values), equal_nan=True)
        for name, values in alone.items()
    )


def _largest_by_row(values: np.ndarray) -> np.ndarray:
    finite = np.abs(np.nan_to_num(values.astype(float), posinf=0, neginf=0))
    return finite.max(axis=tuple(range(1, values.ndim)), keepdims=True, initial=1)


def _by_row(outputs: Arrays, count: int) -> Arrays:
    if count == 1:  # squeeze() may have removed the batch axis
        return {name: values if values.shape[:1] == (1,) else values[None] for name, values in outputs.items()}
    return {name: values for name, values in outputs.items() if values.shape[:1] == (count,)}


def _declared_feeding(inputs: tuple[Input, ...], fields: Fields, keys: Mapping[str, Any]) -> Feeding:
    if unknown := keys.keys() - {each.name for each in inputs}:
        raise PolicyError(f"inputs= names {min(unknown)}. The network has: {', '.join(each.name for each in inputs)}.")
    feeds: list[Feed] = []
    batches = set()
    for each in inputs:
        fits = {key: fit for key, part in fields.items() if (fit := _fit(each, key, part))}
        named = [key for key in fields if key is not None and f"_{each.name}".endswith(f"_{key}")]
        if each.name in keys:
            named = [keys[each.name]]
        chosen = [max(named, key=lambda key: len(str(key)))] if named else list(fits)
        if len(chosen) > 1:
            raise PolicyError(
                f"The input {each.name} could take any of the observation's {chosen}. Say which, for each input, as "
                f"in load_policy(path, inputs={{{each.name!r}: {chosen[0]!r}}}), or export the keys as input_names."
            )
        if not chosen or chosen[0] not in fits or any(feed.key == chosen[0] for feed in feeds):
            raise PolicyError(
                f"The network takes { ({each.name: each.shape for each in inputs}) }, and observations have the shape "
                f"{_shapes(fields)}. Use the environment, the wrappers and the frame_stack= of its training. For "
                "further inputs, such as a recurrent state or a mask, give a function that calls the network."
            )
        feed, batch = fits[chosen[0]]
        feeds.append(feed)
        batches.add(batch)
    fixed = batches - {None}
    if len(fixed) > 1 or not feeds:
        raise PolicyError("The network has no input, or its inputs differ in their batch axes. Export it again.")
    return Feeding(tuple(feeds), fixed.pop() if fixed else None)


def _fit(declared: Input, key: Any, part: Field) -> tuple[Feed, int | None] | None:
    """How a part feeds an input, and the ``Feeding.batch`` that the input asks for; ``None`` if it does not fit."""
    plain = Feed(declared.name, key, part.shape, declared.dtype)
    if declared.shape is None:
        return plain, None
    forms = list(_forms(plain, part))
    for feed in forms:
        if declared.shape and _matches(declared.shape[1:], feed.shape):
            return feed, declared.shape[0]
    return next(((feed, 0) for feed in forms if _matches(declared.shape, feed.shape)), None)


def _forms(plain: Feed, part: Field) -> Iterator[Feed]:
    """The forms in which a network may take a part, the plainest first."""
    yield plain
    if len(part.shape) == 3:
        yield replace(plain, shape=channels_first(part.shape), transposed=True)
    if len(part.shape) not in (1, 3):  # which way an image was flattened cannot be told
        yield replace(plain, shape=(math.prod(part.shape),))
    if part.counts is not None and part.first is not None and part.size == 1:
        categories = range(part.first[0], part.first[0] + part.counts[0])
        yield replace(plain, shape=(len(categories),), categories=categories)


def _matches(declared: tuple[int | None, ...], shape: tuple[int, ...]) -> bool:
    return len(declared) == len(shape) and all(a in (None, b) for a, b in zip(declared, shape, strict=True))


def _undeclared_feeds(fields: Fields) -> list[tuple[Feed, ...]]:
    """What to try on a module: floats as they come, then images channels first, and categories in each form."""
    floats = {key: Feed(key, key, part.shape, np.dtype(float)) for key, part in fields.items()}
    if None not in fields:
        turned = [list(_forms(floats[key], part))[_is_image(part)] for key, part in fields.items()]
        return [tuple(floats.values()), tuple(turned)]
    part = fields[None]
    forms = list(_forms(floats[None], part))
    if part.counts is not None:  # as an embedding takes them
        forms.insert(0, replace(floats[None], dtype=np.dtype(np.int64)))
    if part.counts is not None and not part.shape:  # a linear layer would take floats (n,) for one observation
        forms.remove(floats[None])
    return [(feed,) for feed in forms]


def _is_image(part: Field) -> bool:
    return len(part.shape) == 3 and part.dtype == "uint8"


def _shapes(fields: Fields) -> Any:
    return fields[None].shape if None in fields else {key: part.shape for key, part in fields.items()}
