"""The subset of NumPy that a proof can follow, in terms of the primitives of ``rules``."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce, wraps
from typing import Any

import numpy as np

from safegym.proofs.symbolic.graph import DOUBLE, Graph, Kind, Node, Unsupported, ancestors
from safegym.proofs.symbolic.values import (
    FUNCTIONS,
    UFUNCS,
    Number,
    Traced,
    elementwise,
    is_constant,
    kind_of,
    linear,
    numbers_of,
    objects,
    operand_of,
    plain,
    state,
    unit_of,
    unit_of_dtype,
    wrapped,
)


def trace(function: Callable[[Any], Any], size: int) -> Graph:
    """The graph of a function from a batch of states ``(n, size)`` to an array, found by calling it on one state.

    Raises:
        Unsupported: If it leaves the subset of NumPy that this module defines.
    """
    with _casting_constructors():
        return Graph.of(operand_of(function(state(size))))


@contextmanager
def _casting_constructors() -> Iterator[None]:
    """Make ``np.asarray(x, float)`` a cast of a traced array. NumPy offers no hook for its constructors."""

    def casting(original: Callable[..., Any]) -> Callable[..., Any]:
        def construct(value: Any, dtype: Any = None, *others: Any, **options: Any) -> Any:
            if dtype is None or np.dtype(dtype).kind != "f" or is_constant(value):
                return original(value, dtype, *others, **options)
            return wrapped(_astype(original(value, object, *others, **options), dtype))

        return construct

    originals = {name: getattr(np, name) for name in ("array", "asarray", "asanyarray", "ascontiguousarray")}
    vars(np).update({name: casting(original) for name, original in originals.items()})
    try:
        yield
    finally:
        vars(np).update(originals)


def _traced(value: Any) -> Any:
    """An operand on which NumPy's functions come back here. A constant stays an ordinary array."""
    return plain(value) if is_constant(value) else wrapped(objects(value))


def _defined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a definition by other operations. The real system rounds differently, so each is given room for that."""

    @wraps(function)
    def marked(*values: Any, **options: Any) -> Any:
        before = Node("constant", 0).serial
        result = function(*map(_traced, values), **options)
        for node in ancestors([run.node for run in operand_of(result)], before):
            node.is_literal = False
        return result

    return marked


def _numeric_kind(*values: Any) -> Kind:
    return "real" if kind_of(*values) == "real" else "whole"


def _add(a: Any, b: Any) -> Any:
    if kind_of(a, b) == "truth":  # as in NumPy, True + True is True
        return _maximum(a, b)
    for layer, bias in ((a, b), (b, a)):
        if is_constant(bias) and (fused := _with_bias(layer, bias)) is not None:
            return fused
    return elementwise("add", a, b, kind=_numeric_kind(a, b))


def _with_bias(layer: Any, bias: Any) -> Any:
    """``x @ W + b`` as one node, which halves the cost of a network; ``None`` if ``layer`` is no such product."""
    (node, positions), *others = operand_of(layer)
    is_product = node.name == "linear" and not others and not node.values[:, -1].any()
    if not is_product or np.broadcast_shapes(np.shape(layer), np.shape(bias)) != np.shape(layer):
        return None
    values = np.column_stack([node.values[positions, :-1], np.broadcast_to(plain(bias), np.shape(layer)).ravel()])
    fused = Node("linear", len(values), node.operands, unit_of(layer, bias), values=values, is_literal=node.is_literal)
    return numbers_of(fused, np.shape(layer))


def _multiply(a: Any, b: Any) -> Any:
    kind = kind_of(a, b)
    if kind == "real" and np.shape(a) == np.shape(b) and all(map(_is_same, objects(a).flat, objects(b).flat)):
        return elementwise("square", a)
    return elementwise("multiply", a, b, kind=kind)


def _is_same(a: Any, b: Any) -> bool:
    return isinstance(a, Number) and isinstance(b, Number) and (a.node, a.position) == (b.node, b.position)


def _negative(x: Any) -> Any:
    return elementwise("negative", x, kind=_numeric_kind(x))


def _maximum(a: Any, b: Any) -> Any:
    if is_constant(a) or is_constant(b):
        return _clip(*((b, a) if is_constant(a) else (a, b)), None)
    return elementwise("maximum", a, b, elementwise("subtract", a, b), kind=kind_of(a, b))


def _minimum(a: Any, b: Any) -> Any:
    if is_constant(a) or is_constant(b):
        value, limit = (b, a) if is_constant(a) else (a, b)
        return _clip(value, None, limit)
    return elementwise("negative", _maximum(_negative(a), _negative(b)), kind=kind_of(a, b))


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low = a_min if min is None else min
    high = a_max if max is None else max
    given = [limit for limit in (low, high) if limit is not None]
    low = -np.inf if low is None else low
    high = np.inf if high is None else high
    if not all(map(is_constant, given)):
        return np.minimum(np.maximum(_traced(x), _traced(low)), _traced(high))
    return elementwise("clip", x, low, high, kind=kind_of(x, *given))


def _compare(name: str, a: Any, b: Any) -> Any:
    if is_constant(a) or is_constant(b):
        return elementwise(name, a, b, kind="truth")
    # A rounded difference has the true sign, and its range is narrower where a and b move together.
    return elementwise(name, elementwise("subtract", a, b, kind=_numeric_kind(a, b)), 0, kind="truth")


def _not(x: Any) -> Any:
    return _compare("equal", x, 0)


def _as_truth(x: Any) -> Any:
    if is_constant(x):
        return plain(x) != 0
    return x if kind_of(x) == "truth" else _not(_not(x))


def _logical(join: Callable[[Any, Any], Any], decisive: bool, a: Any, b: Any) -> Any:
    """``or`` if ``decisive`` is true, and otherwise ``and``."""
    a, b = map(_as_truth, (a, b))
    for side in (a, b):
        if is_constant(side) and (side == decisive).all():
            return np.full(np.broadcast_shapes(np.shape(a), np.shape(b)), decisive)
    return join(a, b)


def _bitwise(name: str, *values: Any) -> Any:
    if kind_of(*values) != "truth":
        raise Unsupported("uses &, |, ^ or ~ on numbers. Use them only on comparisons.")
    return UFUNCS[name](*values)


def _where(test: Any, a: Any, b: Any) -> Any:
    if is_constant(test):
        return np.where(plain(test), objects(a), objects(b))
    return elementwise("where", _as_truth(test), a, b, kind=kind_of(a, b), unit=unit_of(a, b))


def _power(x: Any, exponent: Any) -> Any:
    if not is_constant(exponent):
        return _defined(lambda x, exponent: np.exp(exponent * np.log(x)))(x, exponent)
    exponents = plain(exponent)
    if exponents.size == 1 and exponents.item() in (2, 0.5):
        return elementwise("square" if exponents.item() == 2 else "sqrt", x)
    if unit_of(x, exponent) > DOUBLE and (exponents != exponents.astype(np.float32)).any():
        return _defined(lambda x: np.exp(exponents * np.log(x)))(x)
    return elementwise("power", x, exponent)


def _divide(a: Any, b: Any) -> Any:
    inverse = 1 / b if is_constant(b) else elementwise("power", b, -1.0)
    return elementwise("multiply", a, inverse)


def _floor(x: Any) -> Any:
    return x if kind_of(x) != "real" else elementwise("floor", x, kind="whole")


def _truncated(x: Any) -> Any:
    return _where(_compare("less", x, 0), _negative(_floor(_negative(x))), _floor(x))


def _astype(x: Any, dtype: Any, **_: Any) -> Any:
    kind = kind_of(x)
    match np.dtype(dtype).kind:
        case "b":
            return _as_truth(x)
        case "i" | "u":
            return _truncated(x) if kind == "real" else elementwise("cast", x, kind="whole", unit=DOUBLE)
        case "f":
            return elementwise("cast", x, kind=_numeric_kind(x), unit=unit_of_dtype(dtype))
    raise Unsupported(f"casts to {np.dtype(dtype)}, which has no bound.")


def _along(axis: Any, keepdims: bool, function: Callable[[Any], Any], x: Any) -> Any:
    """Apply a function from a vector to a number along some axes."""
    array = objects(x)
    axes = tuple(range(array.ndim)) if axis is None else tuple(np.atleast_1d(axis) % array.ndim)
    moved = np.moveaxis(array, axes, range(-len(axes), 0))
    result = np.empty(moved.shape[: array.ndim - len(axes)], object)
    for index in np.ndindex(result.shape):
        result[index] = objects(function(_traced(moved[index].ravel()))).item()
    return np.expand_dims(result, axes) if keepdims else result


def _reduction(function: Callable[[Any], Any]) -> Callable[..., Any]:
    def reduced(x: Any, axis: Any = 0, keepdims: bool = False, **options: Any) -> Any:
        if any(value is not np._NoValue for value in options.values()):
            raise Unsupported(f"reduces with {min(options)}=, which has no bound.")
        return _along(axis, keepdims, function, x)

    return reduced


def _sum(vector: Any) -> Any:
    if kind_of(vector) != "real":
        return reduce(partial(elementwise, "add", kind="whole"), vector, 0)
    return linear(vector, np.ones((1, len(vector))))


def _argmax(vector: Any) -> Any:
    """The position of the first largest number: j wins if it beats all before it, and none after it is larger."""
    chosen: Any = len(vector) - 1
    for position in reversed(range(len(vector) - 1)):
        wins = np.all(vector[position] >= vector[position + 1 :])
        if position:
            wins = wins & np.all(vector[position] > vector[:position])
        chosen = _where(wins, position, chosen)
    return chosen


def _matmul(a: Any, b: Any) -> Any:
    if is_constant(a) and np.ndim(a) <= 2 and np.ndim(b) <= 2:
        return objects(_matmul(objects(b).T, plain(a).T)).T
    if is_constant(b) and np.ndim(b) <= 2:
        weights = np.atleast_2d(plain(b).T)
        rows = objects(a).reshape(-1, np.shape(a)[-1])
        if rows.shape[1] != weights.shape[1]:
            raise ValueError(f"matmul: the shapes {np.shape(a)} and {np.shape(b)} do not fit")
        return np.array([objects(linear(row, weights)) for row in rows]).reshape(*np.shape(a)[:-1], *np.shape(b)[1:])
    if np.ndim(b) == 1:
        return np.sum(_traced(a) * _traced(b), axis=-1)
    if np.ndim(a) == 1:
        return np.sum(_traced(a)[:, None] * _traced(b), axis=-2)
    return np.sum(_traced(a)[..., None] * _traced(b)[..., None, :, :], axis=-2)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord not in (None, 1, 2, np.inf) or (ord is not None and axis is None and np.ndim(x) > 1):
        raise Unsupported(f"uses np.linalg.norm with ord={ord}, which has no bound.")
    if ord in (1, np.inf):
        return (np.sum if ord == 1 else np.max)(np.abs(x), axis=axis, keepdims=keepdims)
    return _defined(lambda x: np.sqrt(np.sum(x**2, axis=axis, keepdims=keepdims)))(x)


def _mean(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    total = np.sum(x, axis=axis, keepdims=keepdims)
    return total / (np.size(x) // np.size(total))


def _filled(x: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Traced:
    if dtype is not None and np.dtype(dtype) not in (float, object):
        raise Unsupported(f"makes an array of {np.dtype(dtype)} from the state. Leave dtype= out, and cast at the end.")
    return np.full(np.shape(x) if shape is None else shape, fill_value, object).view(Traced)


def _folding(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The ufunc's rule, or NumPy's own result where no operand depends on the state."""
    ufunc = np.clip if name == "clip" else getattr(np, name)
    return lambda *values: ufunc(*map(plain, values)) if all(map(is_constant, values)) else function(*values)


_DEFINITIONS: dict[str, Callable[..., Any]] = {
    "divide": _divide,
    "reciprocal": lambda x: 1 / x,
    "floor_divide": lambda a, b: np.floor(a / b),
    "remainder": lambda a, b: a - np.floor(a / b) * b,
    "cos": lambda x: np.sin(x + np.pi / 2),
    "tan": lambda x: np.sin(x) / np.cos(x),
    "sinh": lambda x: (np.exp(x) - np.exp(-x)) / 2,
    "cosh": lambda x: (np.exp(x) + np.exp(-x)) / 2,
    "arcsin": lambda x: 2 * np.arctan(x / (1 + np.sqrt(np.maximum(1 - x**2, 0)))) + 0 * np.sqrt(1 - x**2),
    "arccos": lambda x: np.pi / 2 - np.arcsin(x),
    "arctan2": lambda y, x: 2 * np.arctan(y / (np.hypot(x, y) + x)),
    "arcsinh": lambda x: np.log(x + np.sqrt(x**2 + 1)),
    "arctanh": lambda x: (np.log(1 + x) - np.log(1 - x)) / 2,
    "hypot": lambda a, b: np.sqrt(a**2 + b**2),
    "expm1": lambda x: np.exp(x) - 1,
    "exp2": lambda x: np.exp(x * np.log(2)),
    "log1p": lambda x: np.log(1 + x),
    "log2": lambda x: np.log(x) / np.log(2),
    "log10": lambda x: np.log(x) / np.log(10),
    **dict.fromkeys(("degrees", "rad2deg"), lambda x: x * (180 / np.pi)),
    **dict.fromkeys(("radians", "deg2rad"), lambda x: x * (np.pi / 180)),
}
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: partial(elementwise, name) for name in ("square", "sqrt", "exp", "log", "sin", "tanh", "arctan")},
    **dict.fromkeys(("absolute", "fabs"), lambda x: elementwise("absolute", x, kind=kind_of(x))),
    "add": _add,
    "subtract": lambda a, b: elementwise("subtract", a, b, kind=_numeric_kind(a, b)),
    "multiply": _multiply,
    "negative": _negative,
    "positive": lambda x: objects(x).copy(),
    "power": _power,
    "matmul": _matmul,
    "maximum": _maximum,
    "minimum": _minimum,
    "clip": _clip,
    "floor": _floor,
    "ceil": lambda x: _negative(_floor(_negative(x))),
    "trunc": _truncated,
    "sign": lambda x: elementwise("subtract", _compare("less", 0, x), _compare("less", x, 0), kind="whole"),
    **{name: partial(_compare, name) for name in ("less", "less_equal", "equal")},
    "greater": lambda a, b: _compare("less", b, a),
    "greater_equal": lambda a, b: _compare("less_equal", b, a),
    "not_equal": lambda a, b: np.logical_not(_compare("equal", a, b)),
    # These three have their usual answer, unless x is unknown: then so are they.
    **dict.fromkeys(("isnan", "isinf"), lambda x: _compare("less", x, -np.inf)),
    "isfinite": lambda x: _compare("less", x, np.inf),
    "logical_not": _not,
    "logical_and": partial(_logical, _minimum, False),
    "logical_or": partial(_logical, _maximum, True),
    "logical_xor": lambda a, b: _not(_compare("equal", _as_truth(a), _as_truth(b))),
    **{f"bitwise_{name}": partial(_bitwise, f"logical_{name}") for name in ("and", "or", "xor")},
    "invert": partial(_bitwise, "logical_not"),
}


UFUNCS.update(
    {name: _folding(name, function) for name, function in _PRIMITIVES.items()},
    **{name: _folding(name, _defined(function)) for name, function in _DEFINITIONS.items()},
    **{
        "add.reduce": _reduction(_sum),
        "multiply.reduce": _reduction(_defined(partial(reduce, np.multiply))),
        "maximum.reduce": _reduction(partial(reduce, np.maximum)),
        "minimum.reduce": _reduction(partial(reduce, np.minimum)),
        "logical_and.reduce": _reduction(lambda vector: reduce(np.logical_and, vector, True)),
        "logical_or.reduce": _reduction(lambda vector: reduce(np.logical_or, vector, False)),
    },
)
FUNCTIONS.update(
    argmax=lambda x, axis=None, keepdims=False: _along(axis, keepdims, _argmax, x),
    argmin=lambda x, axis=None, keepdims=False: _along(axis, keepdims, _argmax, -x),
    astype=_astype,
    clip=_clip,
    dot=lambda a, b: np.matmul(a, b) if np.ndim(a) and np.ndim(b) else np.multiply(a, b),
    empty_like=partial(_filled, fill_value=None),
    full_like=_filled,
    mean=_mean,
    norm=_norm,
    ones_like=partial(_filled, fill_value=1.0),
    where=_where,
    zeros_like=partial(_filled, fill_value=0.0),
)
