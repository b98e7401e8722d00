"""Arrays whose numbers are nodes of a graph, and the primitive operations that add to that graph.

A traced array is a NumPy array of objects. So NumPy itself does all the indexing, stacking and broadcasting.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from safegym.proofs.symbolic.graph import DOUBLE, SINGLE, Kind, Node, Operand, Run, Unsupported

UFUNCS: dict[str, Callable[..., Any]] = {}
FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""What NumPy's functions of these names do to traced arrays. ``functions`` fills both."""
REARRANGING = frozenset(
    (
        *("append", "array_split", "atleast_1d", "atleast_2d", "broadcast_arrays", "broadcast_to", "column_stack"),
        *("concatenate", "copy", "expand_dims", "flip", "hsplit", "hstack", "moveaxis", "ndim", "ravel", "repeat"),
        *("reshape", "roll", "shape", "size", "split", "squeeze", "stack", "swapaxes", "take", "tile", "transpose"),
        *("unstack", "vstack", "all", "amax", "amin", "any", "max", "min", "prod", "sum"),
    )
)
"""The functions that only move numbers, or only call ufuncs, and so need no rule."""
_IN_PLACE = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or")
_CHOOSE = "Choose between values with np.where(test, a, b), np.minimum, np.maximum or np.clip."


def _call_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if name not in UFUNCS or options.pop("where", True) is not True:
        raise Unsupported(f"uses np.{name}, which has no bound.")
    (target,) = options.pop("out", (None,))
    dtype = options.pop("dtype", None)
    options.pop("casting", None)
    options.pop("subok", None)
    result = np.asarray(UFUNCS[name](*inputs, **options), object)
    if dtype is not None and np.dtype(dtype).kind == "f":
        result = FUNCTIONS["astype"](result, dtype)
    if target is None:
        return wrapped(result)
    if target.dtype != object:
        raise Unsupported("writes into an ordinary array. Begin with np.zeros_like(x), or write a = a + b for a += b.")
    target[...] = result
    return target


def _call_function(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    name = function.__name__
    if name in FUNCTIONS:
        return wrapped(FUNCTIONS[name](*arguments, **options))
    if name not in REARRANGING:
        raise Unsupported(f"uses np.{name}, which has no bound.")
    dtype = options.pop("dtype", None)
    result = wrapped(function._implementation(*arguments, **options))
    return result if dtype is None else FUNCTIONS["astype"](result, dtype)


class Number(NDArrayOperatorsMixin):
    """One number of a node. It acts as a NumPy scalar does."""

    def __init__(self, node: Node, position: int) -> None:
        self.node = node
        self.position = position

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return _call_function(function, arguments, options)

    def __getattr__(self, name: str) -> Any:
        """NumPy calls ``number.sin()`` for ``np.sin`` of an ordinary array of objects."""
        if name in UFUNCS or name == "astype":
            return lambda *others: wrapped({**FUNCTIONS, **UFUNCS}[name](self, *others))
        raise AttributeError(name)

    def __bool__(self) -> bool:
        raise Unsupported(f"branches on the state in Python, or compares what np.array made of it. {_CHOOSE}")

    def __float__(self) -> float:
        raise Unsupported(
            "turns the state into ordinary numbers, as float(), math.sin and writing into np.zeros do. Use NumPy's "
            "functions on the array itself, and begin with np.zeros_like(x) or join columns with np.stack."
        )

    def __int__(self) -> int:
        return int(float(self))

    def __index__(self) -> int:
        raise Unsupported(f"indexes by a value that depends on the state. {_CHOOSE}")


for _name in _IN_PLACE:  # a scalar is never changed in place
    setattr(Number, f"__i{_name}__", getattr(Number, f"__{_name}__"))


class Traced(np.ndarray):
    """An array of ``Number`` objects and ordinary numbers."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return _call_function(function, arguments, options)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(_plain_key(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(_plain_key(key), value)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def astype(self, dtype: Any, *_: Any, **__: Any) -> Any:
        return wrapped(FUNCTIONS["astype"](self, dtype))

    def argmax(self, axis: Any = None, **options: Any) -> Any:  # type: ignore[override]
        return np.argmax(self, axis, **options)

    def argmin(self, axis: Any = None, **options: Any) -> Any:  # type: ignore[override]
        return np.argmin(self, axis, **options)

    def dot(self, other: Any) -> Any:  # type: ignore[override]
        return np.dot(self, other)

    def mean(self, axis: Any = None, **options: Any) -> Any:  # type: ignore[override]
        return np.mean(self, axis, **options)


def _plain_key(key: Any) -> Any:
    if any(isinstance(part, Traced | Number) for part in (key if isinstance(key, tuple) else (key,))):
        raise Unsupported(f"indexes by a value that depends on the state. {_CHOOSE}")
    return key


def wrapped(result: Any) -> Any:
    """A result as NumPy would give it: arrays of objects are ``Traced``, and one with no axis is a scalar."""
    if isinstance(result, list | tuple):
        return type(result)(map(wrapped, result))
    if not isinstance(result, np.ndarray) or result.dtype != object:
        return result
    return result.view(Traced) if result.ndim else result.item()


def objects(value: Any) -> np.ndarray:
    """Any array, list or scalar as an ordinary array of objects."""
    return np.asarray(value, object)


def is_constant(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return True
    return not any(isinstance(item, Number) for item in objects(value).flat)


def plain(value: Any) -> np.ndarray:
    """A constant as an array of numbers."""
    array = np.asarray(value)
    return np.array(array.tolist()) if array.dtype == object else array


def kind_of(*values: Any) -> Kind:
    """The narrowest kind that holds every number of the arrays."""
    kinds = set()
    for item in itertools.chain.from_iterable(objects(value).flat for value in values):
        if isinstance(item, Number):
            kinds.add(item.node.kind)
        elif isinstance(item, bool | np.bool_):
            kinds.add("truth")
        else:
            kinds.add("whole" if item is not None and abs(item) < 2**10 and item % 1 == 0 else "real")
    return "real" if "real" in kinds else "whole" if "whole" in kinds else "truth"


def unit_of(*values: Any) -> float:
    """The unit roundoff of the narrowest floats among the arrays. NumPy computes in those, or in wider ones."""
    unit = DOUBLE
    for value in values:
        dtype = getattr(value, "dtype", np.dtype(object))
        if dtype.kind == "f":
            unit = max(unit, unit_of_dtype(dtype))
        elif dtype.kind == "O":
            unit = max([unit, *(item.node.unit for item in objects(value).flat if isinstance(item, Number))])
    return unit


def unit_of_dtype(dtype: Any) -> float:
    if np.dtype(dtype).itemsize < 4:
        raise Unsupported(f"computes in {np.dtype(dtype)}, whose rounding has no bound here. Use float32.")
    return SINGLE if np.dtype(dtype).itemsize == 4 else DOUBLE


def operand_of(value: Any, unit: float = DOUBLE) -> Operand:
    """The numbers of an array, in C order. Ordinary ones become constants, which arithmetic of this ``unit`` reads."""
    runs = []
    for node, group in itertools.groupby(objects(value).flat, lambda item: getattr(item, "node", None)):
        items = list(group)
        if node is not None:
            runs.append(Run(node, np.array([item.position for item in items])))
        elif any(item is None for item in items):
            raise Unsupported("reads a part of an empty array that it has not filled.")
        else:
            constant = Node("constant", len(items), unit=unit, values=np.array(items, float))
            runs.append(Run(constant, np.arange(len(items))))
    return tuple(runs)


def numbers_of(node: Node, shape: tuple[int, ...]) -> Any:
    """The traced array of a node's numbers."""
    array = np.empty(node.size, object)
    for position in range(node.size):
        array[position] = Number(node, position)
    return wrapped(array.reshape(shape))


def elementwise(name: str, *values: Any, kind: Kind = "real", unit: float | None = None) -> Any:
    """Add the operation ``RULES[name]`` on arrays that broadcast together, and return its result."""
    unit = unit_of(*values) if unit is None else unit
    arrays = np.broadcast_arrays(*map(objects, values))
    # These rules take the constants as they are, and the rounding of the result covers theirs.
    constants_unit = DOUBLE if name == "clip" else unit
    operands = tuple(operand_of(array, constants_unit) for array in arrays)
    return numbers_of(Node(name, arrays[0].size, operands, unit, kind), arrays[0].shape)


def linear(vector: Any, weights: np.ndarray, bias: Any = 0.0, unit: float = DOUBLE) -> Any:
    """``(m,)`` weights @ vector + bias, for a traced ``(k,)`` vector and constant ``(m, k)`` weights."""
    unit = max(unit, unit_of(vector, weights, bias))
    values = np.column_stack([weights, np.broadcast_to(bias, len(weights))]).astype(float)
    return numbers_of(Node("linear", len(weights), (operand_of(vector, unit),), unit, values=values), (len(weights),))


def state(size: int) -> Traced:
    """A new ``(1, size)`` batch of one state."""
    return numbers_of(Node("input", size), (1, size))
