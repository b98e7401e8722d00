"""The four arguments that state operating conditions, as one checked object."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safegym.arguments import whole_number
from safegym.errors import ArgumentError, LimitError
from safegym.rollouts.operating.distributions import (
    Distribution,
    decode_distribution,
    distribution_of,
    distribution_text,
    storable,
)
from safegym.spelling import spelled

DISTURBANCES = ("sensor_noise", "action_noise", "action_delay")
MAX_PARAMETERS = 100
MAX_DELAY = 1000
_LEAST_QUANTILE = 2.0**-54
"""Stands for a uniform draw of exactly 0, whose value may be infinite."""


@dataclass(frozen=True, eq=False)
class Draws:
    """The varied parameters of n episodes.

    Attributes:
        vary: The distribution of each of the p parameters.
        quantiles: ``(n, p)`` in (0, 1), from which the values follow.
    """

    vary: Mapping[str, Distribution]
    quantiles: np.ndarray

    def take(self, rows: np.ndarray | slice) -> Draws:
        """The draws of some of the episodes."""
        return Draws(self.vary, self.quantiles[rows])

    def values(self) -> dict[str, np.ndarray]:
        """``(n,)`` values by the parameter's name."""
        return {key: each.values(column) for (key, each), column in zip(self.vary.items(), self._columns, strict=True)}

    def numbers(self) -> np.ndarray:
        """``(n, p)`` floats: the values as columns of the safety map."""
        columns = [each.numbers(column) for each, column in zip(self.vary.values(), self._columns, strict=True)]
        return np.array(columns).reshape(self._columns.shape).T

    def of_episode(self, row: int) -> dict[str, Any]:
        """One episode's values, as JSON data."""
        return {key: storable(key, each.tolist()[0]) for key, each in self.take(slice(row, row + 1)).values().items()}

    @property
    def _columns(self) -> np.ndarray:
        return self.quantiles.T


@dataclass(frozen=True, eq=False)
class OperatingConditions:
    """What departs from the nominal environment. It is false if nothing does.

    Attributes:
        vary: The distribution of each varied parameter, which may be one of the three disturbances.
        disturbances: The value of each disturbance that is constant and not zero.
    """

    vary: Mapping[str, Distribution] = field(default_factory=dict)
    disturbances: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, vary: Any, sensor_noise: Any, action_noise: Any, action_delay: Any) -> OperatingConditions:
        """The conditions that these arguments of ``certify`` state.

        Raises:
            ArgumentError: If one is out of range, or a disturbance is both varied and fixed.
            LimitError: If there are over ``MAX_PARAMETERS`` parameters, or the delay is over ``MAX_DELAY``.
        """
        given = {"sensor_noise": sensor_noise, "action_noise": action_noise, "action_delay": action_delay}
        checked = {key: checked_disturbance(key, value) for key, value in given.items() if value is not None}
        disturbances = {key: value for key, value in checked.items() if np.any(value)}
        distributions = _distributions({} if vary is None else vary)
        if twice := distributions.keys() & disturbances.keys():
            raise ArgumentError(f"{min(twice)} is given both as a value and in vary=. Leave out one of them.")
        return cls(distributions, disturbances)

    def __bool__(self) -> bool:
        return bool(self.vary or self.disturbances)

    @property
    def env_keys(self) -> list[str]:
        """The varied parameters that belong to the environment."""
        return [key for key in self.vary if key not in DISTURBANCES]

    def has(self, disturbance: str) -> bool:
        """Whether one of ``DISTURBANCES`` is present, fixed or varied."""
        return disturbance in self.vary or disturbance in self.disturbances

    def draw(self, sequence: np.random.SeedSequence, first: int, count: int) -> Draws:
        """The parameters of episodes ``first`` to ``first + count - 1``. They depend on ``sequence`` and those numbers.

        So nothing has to store them: a table, a map or a resumed run draws them again.
        """
        width = len(self.vary)
        generator = np.random.PCG64(sequence).advance(first * width)  # each uniform number takes one step
        quantiles = np.random.Generator(generator).random((count, width))
        return Draws(self.vary, np.maximum(quantiles, _LEAST_QUANTILE))

    def encode(self) -> dict[str, Any] | None:
        """JSON data for a certificate, or ``None`` for the nominal environment."""
        varied = {"vary": {key: each.encode() for key, each in self.vary.items()}} if self.vary else {}
        return {**varied, **self.disturbances} or None


def _distributions(vary: Any) -> dict[str, Distribution]:
    if not isinstance(vary, Mapping) or not all(isinstance(key, str) for key in vary):
        raise ArgumentError(f'vary is {vary!r:.60}. Give a dict by name, such as {{"wind_power": (0, 20)}}.')
    if len(vary) > MAX_PARAMETERS:
        raise LimitError(f"{len(vary):,} parameters are varied; the limit is {MAX_PARAMETERS}. Vary fewer.")
    found = {}
    for written, given in vary.items():
        key = spelled(written, DISTURBANCES) or written
        found[key] = distribution_of(key, given, whole=key == "action_delay")
        if key in DISTURBANCES:
            for value in [*found[key].contrasts(), found[key].support()[0]]:
                checked_disturbance(key, value)
    return found


def checked_disturbance(key: str, value: Any) -> Any:
    """A delay as an ``int``, or a noise as a float or a list of floats. Raises ``ArgumentError`` for anything else."""
    if key == "action_delay":
        delay = whole_number(key, value, 0)
        if delay > MAX_DELAY:
            raise LimitError(f"action_delay is {delay:,} steps; the limit is {MAX_DELAY:,}. Give it in steps.")
        return delay
    sizes = np.asarray(value if _is_numbers(value) else np.nan, float)
    if not sizes.size or not (np.isfinite(sizes) & (sizes >= 0)).all():
        raise ArgumentError(
            f"{key} is {value!r:.60}. Give a number that is 0 or more, or a list with one for each column."
        )
    return sizes.ravel().tolist() if sizes.ndim else sizes.item()


def _is_numbers(value: Any) -> bool:
    try:
        return np.asarray(value).dtype.kind in "iuf"
    except ValueError:  # a ragged list
        return False


def condition_arguments(data: Mapping[str, Any] | None, vary: Any = None) -> dict[str, Any]:
    """Recover the arguments of a stored run.

    Args:
        data: What ``OperatingConditions.encode`` returned.
        vary: Replaces the stored distributions.

    Returns:
        The keywords for ``certify``.

    Raises:
        ArgumentError: If the file could not hold a distribution, and there is no ``vary``.
    """
    data = data or {}
    if vary is None:
        vary = {key: decode_distribution(key, each) for key, each in data.get("vary", {}).items()}
    return {"vary": vary, **{key: data[key] for key in DISTURBANCES if key in data}}


def condition_lines(data: Mapping[str, Any] | None) -> list[str]:
    """A phrase for each condition, from what ``OperatingConditions.encode`` returned."""
    data = data or {}
    lines = [f"{key} {distribution_text(key, each)}" for key, each in data.get("vary", {}).items()]
    return lines + [f"{key} = {data[key]!s:.200}" for key in DISTURBANCES if key in data]
