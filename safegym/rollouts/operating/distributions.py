"""The distributions of ``vary=``. Each maps a uniform number to a value, by its inverse CDF."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from safegym.errors import ArgumentError, DataError
from safegym.rollouts.sources.description import show

_FORMS = "Give (low, high) for a uniform draw, a list of equally likely values, or a SciPy distribution."
_LISTED_IN_TEXT = 8
_EXTREME_QUANTILES = np.array([0.02, 0.98])
"""Short of the ends, which may be infinite or excluded by the environment."""


class Distribution(ABC):
    """How one parameter is drawn."""

    @abstractmethod
    def values(self, quantiles: np.ndarray) -> np.ndarray:
        """The ``(n,)`` values at ``(n,)`` quantiles in (0, 1). They are objects unless all are numbers of one type."""

    def numbers(self, quantiles: np.ndarray) -> np.ndarray:
        """The same values as ``(n,)`` floats, for the safety map."""
        return self.values(quantiles).astype(float)

    def contrasts(self) -> list[Any]:
        """A few values that lie far apart, with which to try whether the parameter has any effect."""
        return list(self.values(_EXTREME_QUANTILES).tolist())

    @abstractmethod
    def support(self) -> tuple[float, float]:
        """The least and the greatest of ``numbers``, which may be infinite."""

    @abstractmethod
    def encode(self) -> dict[str, Any]:
        """JSON data for a certificate. It holds only the text, under ``unstored``, if JSON cannot hold the rest."""


@dataclass(frozen=True)
class Uniform(Distribution):
    """Uniform from ``low`` to ``high``. With ``whole``, over the integers in that range, both ends included."""

    low: float
    high: float
    whole: bool = False

    def values(self, quantiles: np.ndarray) -> np.ndarray:
        if self.whole:
            return (self.low + np.floor(quantiles * (self.high - self.low + 1))).astype(int)
        return self.low + quantiles * (self.high - self.low)

    def support(self) -> tuple[float, float]:
        return self.low, self.high

    def encode(self) -> dict[str, Any]:
        return {"uniform": [self.low, self.high]}


@dataclass(frozen=True, eq=False)
class Choice(Distribution):
    """Equally likely values of any kind. The safety map knows one that is not a number by its index."""

    options: tuple[Any, ...]

    @cached_property
    def _is_numeric(self) -> bool:
        return all(isinstance(option, Real) for option in self.options)

    @cached_property
    def _array(self) -> np.ndarray:
        if self._is_numeric and len({type(option) is bool for option in self.options}) == 1:
            return np.array(self.options)
        return np.fromiter(self.options, object, len(self.options))

    def _indices(self, quantiles: np.ndarray) -> np.ndarray:
        return (quantiles * len(self.options)).astype(int)

    def values(self, quantiles: np.ndarray) -> np.ndarray:
        return self._array[self._indices(quantiles)]

    def numbers(self, quantiles: np.ndarray) -> np.ndarray:
        return (self.values(quantiles) if self._is_numeric else self._indices(quantiles)).astype(float)

    def contrasts(self) -> list[Any]:
        if self._is_numeric:
            distinct = sorted(set(self.options))
            # The ends first, and then the middle, for a parameter such as an angle whose ends coincide.
            return list(dict.fromkeys([distinct[0], distinct[-1], distinct[len(distinct) // 2]]))
        return list(self.options[:_LISTED_IN_TEXT])

    def support(self) -> tuple[float, float]:
        if self._is_numeric:
            return float(min(self.options)), float(max(self.options))
        return 0.0, len(self.options) - 1.0

    def encode(self) -> dict[str, Any]:
        listed = [option.tolist() if isinstance(option, np.ndarray) else option for option in self.options]
        with suppress(TypeError, ValueError):
            if json.loads(json.dumps(listed, allow_nan=False)) == listed:
                return {"values": listed}
        return {"unstored": _choice_text("", listed)}


@dataclass(frozen=True, eq=False)
class FromSciPy(Distribution):
    """A distribution of one number: a frozen one such as ``norm(0, 1)``, or one of the newer kind, as ``Normal()``."""

    distribution: Any

    def values(self, quantiles: np.ndarray) -> np.ndarray:
        inverse_cdf = getattr(self.distribution, "ppf", None) or self.distribution.icdf
        values = np.asarray(inverse_cdf(quantiles), float)
        is_whole = hasattr(self.distribution, "pmf") and (values % 1 == 0).all()
        return values.astype(int) if is_whole else values

    def support(self) -> tuple[float, float]:
        low, high = self.distribution.support()
        return float(low), float(high)

    def encode(self) -> dict[str, Any]:
        from scipy import stats

        family = getattr(self.distribution, "dist", None)
        name = getattr(family, "name", "")
        if family is None or type(getattr(stats, name, None)) is not type(family):
            return {"unstored": f"drawn from {show('', self.distribution)}"}
        arguments = [float(value) for value in self.distribution.args]
        keywords = {word: float(value) for word, value in self.distribution.kwds.items()}
        data = {"scipy": name, "args": arguments, "kwds": keywords}
        # JSON has no infinity, as for an end of `truncnorm`. Python's float reads the text.
        return dict(json.loads(json.dumps(data), parse_constant=str))


def distribution_of(key: str, given: Any, *, whole: bool = False) -> Distribution:
    """Interpret one entry of ``vary=``.

    Args:
        key: The parameter's name, for error messages.
        given: A pair, a list, a range, an array, a SciPy distribution, or one value for every episode.
        whole: Whether a pair means the integers between its ends.

    Raises:
        ArgumentError: If it is none of those, or is empty.
    """
    if isinstance(given, Distribution):
        return given
    if isinstance(given, tuple):
        return _uniform(key, given, whole)
    if hasattr(given, "ppf") or hasattr(given, "icdf"):
        return _from_scipy(key, given)
    if isinstance(given, np.ndarray | np.generic):
        given = given.tolist()
    if isinstance(given, Real | str):
        given = [given]
    if not isinstance(given, list | range) or not len(given):
        raise ArgumentError(f"vary has {given!r:.60} for {key}. {_FORMS}")
    options = tuple(option.item() if isinstance(option, np.generic) else option for option in given)
    if any(option != option for option in options if isinstance(option, float)):
        raise ArgumentError(f"A value for {key} is NaN. Give numbers.")
    return Choice(options)


def _uniform(key: str, ends: tuple[Any, ...], whole: bool) -> Uniform:
    are_numbers = len(ends) == 2 and all(isinstance(end, Real) and not isinstance(end, bool) for end in ends)
    if not are_numbers or not np.isfinite(ends).all() or ends[0] > ends[1]:
        raise ArgumentError(f"vary has {ends!r:.60} for {key}, which is not a finite (low, high). {_FORMS}")
    if whole and (ends[0] % 1 or ends[1] % 1):
        raise ArgumentError(f"vary has {ends} for {key}. Give whole numbers.")
    return Uniform(float(ends[0]), float(ends[1]), whole)


def _from_scipy(key: str, distribution: Any) -> FromSciPy:
    found = FromSciPy(distribution)
    with suppress(TypeError, ValueError):
        median = found.values(np.array([0.5]))
        if median.shape == (1,) and np.isfinite(median).all():
            return found
    raise ArgumentError(
        f"The distribution for {key} gives no single number. Give one such as scipy.stats.norm(1, 0.1)."
    )


def decode_distribution(key: str, data: Mapping[str, Any]) -> Any:
    """Recover an entry of ``vary=`` from what ``Distribution.encode`` returned.

    Raises:
        ArgumentError: If the file could not hold it.
        DataError: If it names no SciPy distribution.
    """
    match data:
        case {"uniform": [low, high]}:
            return low, high
        case {"values": list(values)}:
            return values
        case {"scipy": str(name), "args": list(arguments), "kwds": dict(keywords)}:
            from scipy import stats

            family = getattr(stats, name, None)
            if not isinstance(family, stats.rv_continuous | stats.rv_discrete):
                raise DataError(f"{name!r:.40} is no distribution of scipy.stats. Name one such as norm.")
            try:
                return family(*map(float, arguments), **{word: float(value) for word, value in keywords.items()})
            except (TypeError, ValueError) as error:
                raise DataError(f"The arguments of {name} for {key} do not fit it. See scipy.stats.{name}.") from error
    raise ArgumentError(f"The file could not hold the distribution of {key}. Pass vary= again.")


def storable(key: str, value: Any) -> Any:
    """A parameter's value if JSON can hold it, and otherwise its text."""
    return Choice((value,)).encode().get("values", [show(key, value)])[0]


def distribution_text(key: str, data: Mapping[str, Any]) -> str:
    """A phrase such as ``uniform from 0 to 20``, from what ``Distribution.encode`` returned."""
    match data:
        case {"uniform": [low, high]}:
            return f"uniform from {low:g} to {high:g}"
        case {"values": values}:
            return _choice_text(key, values)
        case {"scipy": name, "args": arguments, "kwds": keywords}:
            words = [f"{float(value):g}" for value in arguments]
            words += [f"{word}={float(value):g}" for word, value in keywords.items()]
            return f"drawn from {name}({', '.join(words)})"
    return str(data["unstored"])


def _choice_text(key: str, values: list[Any]) -> str:
    shown = ", ".join(show(key, value) for value in values[:_LISTED_IN_TEXT])
    if len(values) == 1:
        return f"= {shown}"
    more = len(values) - _LISTED_IN_TEXT
    return f"one of {shown}" + (f" and {more:,} more" if more > 0 else "")
