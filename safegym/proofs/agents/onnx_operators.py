"""An ONNX graph, run on a traced state."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from safegym.proofs.agents import layers
from safegym.proofs.symbolic.graph import Unsupported
from safegym.proofs.symbolic.values import is_constant, objects, wrapped

_MOVING = frozenset(
    (
        *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Split", "Gather"),
        *("Concat", "Tile", "Shape"),
    )
)
"""Operators that only move numbers. ONNX's own evaluator runs them on the numbers' indices."""
_UFUNCS = {
    **{name: getattr(np, name.lower()) for name in ("Abs", "Add", "Cos", "Equal", "Exp", "Floor", "Greater", "Less")},
    **{name: getattr(np, name.lower()) for name in ("Log", "MatMul", "Sign", "Sin", "Sqrt", "Tanh", "Where")},
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Pow": np.power,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "Atan": np.arctan,
    "GreaterOrEqual": np.greater_equal,
    "LessOrEqual": np.less_equal,
    "Reciprocal": np.reciprocal,
}


def _gemm(a: Any, b: Any, c: Any = 0.0, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0) -> Any:
    product = (a.T if transA else a) @ (b.T if transB else b)
    return (product if alpha == 1 else alpha * product) + beta * c


def _argmax(x: Any, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
    if select_last_index:
        return x.shape[axis] - 1 - np.argmax(np.flip(x, axis), axis, keepdims=bool(keepdims))
    return np.argmax(x, axis, keepdims=bool(keepdims))


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduced(x: Any, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        if axes is None or not len(axes):
            return x if noop_with_empty_axes else function(x, axis=None, keepdims=bool(keepdims))
        return function(x, axis=tuple(axes), keepdims=bool(keepdims))

    return reduced


def _batch_normalization(
    x: Any, scale: Any, shift: Any, mean: Any, variance: Any, epsilon: float = 1e-5, **_: Any
) -> Any:
    return layers.normalized(x, mean, variance, epsilon, scale, shift)


_OPERATORS: dict[str, Callable[..., Any]] = {
    **_UFUNCS,
    "ArgMax": _argmax,
    "BatchNormalization": _batch_normalization,
    "Cast": lambda x, to, saturate=1: x.astype(onnx.helper.tensor_dtype_to_np_dtype(to)),
    "Clip": lambda x, min=None, max=None: np.clip(x, min, max),
    "Elu": layers.elu,
    "Gemm": _gemm,
    "LeakyRelu": lambda x, alpha=0.01: layers.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, axis=-1: layers.log_softmax(x, axis),
    "Max": lambda *values: reduce(np.maximum, values),
    "Min": lambda *values: reduce(np.minimum, values),
    "ReduceLogSumExp": _reduction(lambda x, **options: np.log(np.sum(np.exp(x), **options))),
    "ReduceMax": _reduction(np.max),
    "ReduceMean": _reduction(np.mean),
    "ReduceSum": _reduction(np.sum),
    "Relu": layers.relu,
    "Sigmoid": layers.sigmoid,
    "Softmax": lambda x, axis=-1: layers.softmax(x, axis),
    "Softplus": layers.softplus,
}


def run_traced(network: Any, name: Any, inputs: Any, output: str) -> Any:
    """Compute one output of an ``OnnxNetwork`` from its one input, which has this ``name``.

    Raises:
        Unsupported: If the output depends on an operator that has no bound.
    """
    model = network.model
    opsets = {each.domain: each.version for each in model.opset_import}
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    values[name] = inputs.astype(network.inputs[0].dtype)
    for node in _needed(model.graph.node, output):
        operands = [values[source] if source else None for source in node.input]
        if all(operand is None or is_constant(operand) for operand in operands):
            results = _evaluated(node, operands, opsets)
        elif node.op_type in _MOVING:
            results = _moved(node, operands, opsets)
        elif node.op_type in _OPERATORS and node.domain in ("", "ai.onnx"):
            attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
            results = [_OPERATORS[node.op_type](*operands, **attributes)]
        else:
            raise Unsupported(f"uses the ONNX operator {node.op_type}, which has no bound.")
        values |= dict(zip(node.output, results, strict=False))
    return values[output]


def _needed(nodes: Any, output: str) -> list[Any]:
    """The nodes on which an output depends. The format lists nodes in topological order."""
    wanted = {output}
    needed = []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            needed.append(node)
            wanted.update(node.input)
    return needed[::-1]


def _evaluated(node: Any, operands: list[Any], opsets: dict[str, int]) -> list[Any]:
    feeds = {name: operand for name, operand in zip(node.input, operands, strict=True) if name}
    untyped = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph([node], "one node", list(map(untyped, feeds)), list(map(untyped, node.output)))
    return list(ReferenceEvaluator(graph, opsets=opsets).run(None, feeds))


def _moved(node: Any, operands: list[Any], opsets: dict[str, int]) -> list[Any]:
    data = len(operands) if node.op_type == "Concat" else 1
    if not all(operand is None or is_constant(operand) for operand in operands[data:]):
        raise Unsupported(f"uses the ONNX operator {node.op_type} with positions that depend on the state.")
    numbers: list[Any] = []
    indices = []
    for operand in map(objects, operands[:data]):
        indices.append(len(numbers) + np.arange(operand.size).reshape(operand.shape))
        numbers += list(operand.flat)
    results = _evaluated(node, [*indices, *operands[data:]], opsets)
    return results if node.op_type == "Shape" else [wrapped(objects(numbers)[result]) for result in results]
