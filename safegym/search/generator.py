"""A NumPy ``Generator`` that reads its numbers from a tape, by the inverse CDF of each distribution.

So a small change to the tape is a small change to the episode, which is what lets a Markov chain explore near one.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from safegym.rollouts.schedule import Restart
from safegym.search.tape import Tape

_GROWTH = 2
"""A tape that is too short grows by this factor, up to the horizon."""
_BELOW_ONE = 1 - 2.0**-53


class Cursor:
    """The place in a tape at which a wave of episodes is.

    Args:
        tape: Of the wave's block.
        last_step: The horizon.
        rng: Extends the tape.

    Attributes:
        rows: The rows of the tape whose episodes are running.
        step: The number of the state that the next draws lead to.
    """

    def __init__(self, tape: Tape, last_step: int, rng: np.random.Generator) -> None:
        self.tape = tape
        self.last_step = last_step
        self.rng = rng
        self.rows = np.arange(tape.count)
        self.step = 0

    def move_to(self, rows: np.ndarray, step: int) -> None:
        """Go to a step, which these rows take."""
        self.rows = rows
        self.step = step

    def read(self, source: str, rows: Any, first: int, count: int) -> np.ndarray:
        """Numbers ``first`` to ``first + count - 1`` of this step, for one row or for an array of them."""
        held = self.tape.sources.get(source)
        if held is None or held.shape[1] <= self.step or held.shape[2] < first + count:
            steps = min(_GROWTH * self.step, self.last_step) + 1
            held = self.tape.reaching(source, steps, first + count, self.rng)
        return held[rows, self.step, first : first + count].astype(float)


class TapeGenerator(np.random.Generator):
    """Stands in for the generator of one source of randomness.

    A method that is not overridden here is seeded from one number of the tape. That is still right, but a chain cannot
    move such a draw by a little.

    Args:
        cursor: Says where to read.
        source: The name of the source, such as ``"env"``.
        row: The one episode that it serves. With ``None`` it serves all that are running, and each draw must have an
            axis with an entry for each.
        axis: That axis.
        first_source: The name of the source at step 0, if it is another.
    """

    def __init__(
        self, cursor: Cursor, source: str, row: int | None = None, *, axis: int = 0, first_source: str = ""
    ) -> None:
        super().__init__(np.random.PCG64(0))
        self._cursor = cursor
        self._sources = (first_source or source, source)
        self._row = row
        self._axis = axis
        self._step = -1
        self._drawn = 0

    def _normals(self, size: Any, *parameters: Any) -> Any:
        """The next standard normals, in the shape that NumPy gives a draw with this size and these parameters."""
        cursor = self._cursor
        if size is None:
            shape = np.broadcast_shapes(*map(np.shape, parameters))
        else:
            shape = (size,) if np.ndim(size) == 0 else tuple(size)
        if cursor.step != self._step:
            self._step = cursor.step
            self._drawn = 0
        source = self._sources[cursor.step > 0]
        first = self._drawn
        if self._row is not None or len(cursor.rows) == 1:
            self._drawn += math.prod(shape)
            row = cursor.rows[0] if self._row is None else self._row
            return cursor.read(source, row, first, self._drawn - first).reshape(shape)[()]
        others = list(shape)
        if not shape or others.pop(self._axis) != len(cursor.rows):
            raise Restart({"agent_calls": "episode"})  # one at a time, every draw belongs to the one episode
        self._drawn += math.prod(others)
        numbers = cursor.read(source, cursor.rows, first, self._drawn - first)
        return np.moveaxis(numbers.reshape(len(cursor.rows), *others), 0, self._axis)

    def _uniforms(self, size: Any, *parameters: Any) -> Any:
        return np.minimum(special.ndtr(self._normals(size, *parameters)), _BELOW_ONE)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        return _delivered(self._normals(size if out is None else out.shape), dtype, out)

    def random(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        uniforms = self._uniforms(size if out is None else out.shape)
        return _delivered(np.minimum(uniforms, 1 - np.finfo(dtype).epsneg), dtype, out)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return np.add(loc, np.multiply(scale, self._normals(size, loc, scale)))

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return np.add(low, np.subtract(high, low, dtype=float) * self._uniforms(size, low, high))

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
    ) -> Any:
        if high is None:
            low, high = 0, low
        width = np.asarray(high, float) - np.asarray(low, float) + endpoint
        offsets = np.floor(width * self._uniforms(size, low, high))
        return (np.asarray(low, dtype) + offsets.astype(dtype))[()]

    def choice(
        self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0, shuffle: bool = True
    ) -> Any:
        if not replace and size is not None:
            return self._seeded().choice(a, size, replace, p, axis, shuffle)
        options = np.arange(a) if np.ndim(a) == 0 else np.asarray(a)
        cumulative = np.cumsum(np.ones(options.shape[axis]) if p is None else p, dtype=float)
        return options.take(cumulative.searchsorted(self._uniforms(size) * cumulative[-1], "right"), axis)

    def multivariate_normal(self, mean: Any, cov: Any, size: Any = None, *_: Any, **__: Any) -> Any:
        variances, directions = np.linalg.eigh(cov)
        shape = (*(() if size is None else np.atleast_1d(size)), len(variances))
        return np.add(mean, self._normals(shape) * np.sqrt(variances.clip(0)) @ directions.T)

    def _seeded(self) -> np.random.Generator:
        """An ordinary generator, whose seed is the bits of the next number."""
        return np.random.default_rng(int(np.float64(self._normals(None)).view(np.uint64)))


def _delivered(values: Any, dtype: Any, out: Any) -> Any:
    if out is None:
        return np.asarray(values, dtype)[()]
    out[...] = values
    return out


def _tail(z: Any) -> Any:
    """−log(1 − Φ(z)), which is a standard exponential, and keeps its digits far out."""
    return -special.log_ndtr(-z)


def _gamma(z: Any, shape: Any) -> Any:
    return special.gammainccinv(shape, special.ndtr(-z))


def _by_scipy(name: str, z: Any, *arguments: Any, **keywords: Any) -> Any:
    from scipy import stats

    return getattr(stats, name).ppf(np.minimum(special.ndtr(z), _BELOW_ONE), *arguments, **keywords)


_INVERSE_CDFS: dict[str, Callable[..., Any]] = {
    "beta": lambda z, a, b: special.betaincinv(a, b, special.ndtr(z)),
    "binomial": lambda z, n, p: _by_scipy("binom", z, n, p).astype(int),
    "chisquare": lambda z, df: 2 * _gamma(z, df / 2),
    "exponential": lambda z, scale=1.0: scale * _tail(z),
    "gamma": lambda z, shape, scale=1.0: scale * _gamma(z, shape),
    "geometric": lambda z, p: _by_scipy("geom", z, p).astype(int),
    "gumbel": lambda z, loc=0.0, scale=1.0: loc - scale * np.log(_tail(-z)),
    "laplace": lambda z, loc=0.0, scale=1.0: loc + scale * np.sign(z) * (_tail(np.abs(z)) - np.log(2)),
    "logistic": lambda z, loc=0.0, scale=1.0: loc + scale * (_tail(z) - _tail(-z)),
    "lognormal": lambda z, mean=0.0, sigma=1.0: np.exp(mean + sigma * z),
    "poisson": lambda z, lam=1.0: _by_scipy("poisson", z, lam).astype(int),
    "rayleigh": lambda z, scale=1.0: scale * np.sqrt(2 * _tail(z)),
    "standard_exponential": lambda z: _tail(z),
    "standard_gamma": _gamma,
    "standard_t": lambda z, df: -np.sign(z) * special.stdtrit(df, special.ndtr(-np.abs(z))),
    "triangular": lambda z, left, mode, right: _by_scipy(
        "triang", z, (mode - left) / (right - left), left, right - left
    ),
    "weibull": lambda z, a: _tail(z) ** (1 / a),
}
"""From a standard normal and NumPy's own parameters to a draw of each distribution."""


def _by_inverse_cdf(inverse: Callable[..., Any]) -> Callable[..., Any]:
    count = len(inspect.signature(inverse).parameters) - 1

    def draw(self: TapeGenerator, *arguments: Any, size: Any = None, dtype: Any = None, **keywords: Any) -> Any:
        size = arguments[count] if len(arguments) > count else size
        positional = [np.asarray(value) for value in arguments[:count]]
        named = {name: np.asarray(value) for name, value in keywords.items()}
        return np.asarray(inverse(self._normals(size, *positional, *named.values()), *positional, **named), dtype)[()]

    return draw


def _by_seed(name: str) -> Callable[..., Any]:
    def draw(self: TapeGenerator, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._seeded(), name)(*arguments, **keywords)

    return draw


def _complete(cls: type[TapeGenerator]) -> None:
    """Override every other public method, so that no draw bypasses the tape."""
    for name in dir(np.random.Generator):
        if not name.startswith("_") and name != "bit_generator" and name not in vars(cls):
            setattr(cls, name, _by_inverse_cdf(_INVERSE_CDFS[name]) if name in _INVERSE_CDFS else _by_seed(name))


_complete(TapeGenerator)
