"""Reading an ONNX model from a file or a session, with all its weights, and hashing it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from safegym.errors import DataError, LimitError, PolicyError
from safegym.policies.declared_input import Input

try:
    import onnx
    import onnxruntime
except ImportError as error:
    raise PolicyError(
        f'An ONNX agent needs onnx and onnxruntime: {error}. In the checkout, run: pip install ".[onnx]"'
    ) from error

MAX_BYTES = 2**31 - 1
"""Protocol Buffers serialises no larger message."""
RANDOM_OPERATORS = frozenset(
    ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
)
_SESSION_TRIALS = 32
_SESSION_TOLERANCE = 1e-3
"""Allows for another execution provider's rounding."""
_ERRORS_ONLY = 4
"""The log level at which onnxruntime prints nothing that it also raises."""


def read_model(path: Path) -> onnx.ModelProto:
    """Read a file, and the files of external data that it names, which must lie in its folder.

    Raises:
        DataError: If one of them is missing or damaged.
        LimitError: If they hold over 2 GiB.
    """
    _check_size(path.stat().st_size, path)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        external = [tensor for tensor in _tensors(model) if onnx.external_data_helper.uses_external_data(tensor)]
        files = {path.parent / onnx.external_data_helper.ExternalDataInfo(tensor).location for tensor in external}
        _check_size(sum(file.stat().st_size for file in files), path)
        onnx.load_external_data_for_model(model, str(path.parent))
    except LimitError:
        raise
    except Exception as error:  # protobuf and onnx's checker each have errors of their own
        raise DataError(
            f"Cannot read the ONNX model {path}: {error}. Export or copy it again, with any file of weights "
            "that was written beside it."
        ) from error
    return model


def model_of_session(session: Any) -> onnx.ModelProto:
    """The model that an ``InferenceSession`` runs, from the path or the bytes that it was built from.

    Raises:
        PolicyError: If the session does not compute what that model does, as when its file has been replaced since.
    """
    try:
        path = session._model_path
        model = read_model(Path(path)) if path else onnx.load_from_string(session._model_bytes)
        is_whole = not any(map(onnx.external_data_helper.uses_external_data, _tensors(model)))
        is_random = any(node.op_type in RANDOM_OPERATORS for node in nodes_of(model))
        matches = is_whole and (is_random or _computes_the_same(session, open_session(model), inputs_of(model)))
    except Exception as error:  # onnxruntime's errors share no base class
        raise PolicyError(f"Cannot read the session's model: {error} Give the path of its .onnx file.") from error
    if not matches:
        raise PolicyError(
            "The session does not compute what the file or the bytes that it was built from hold now, so its weights "
            "cannot be hashed. Give the path of the .onnx file, or build the session again from it."
        )
    return model


def open_session(model: onnx.ModelProto) -> Any:
    """A session on one thread of the CPU, since a run spreads its episodes over the cores."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = _ERRORS_ONLY
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def model_digest(model: onnx.ModelProto) -> str:
    """The SHA-256 of the operators and the weights, wherever those were stored, without the exporter's remarks."""
    bare = onnx.ModelProto(graph=model.graph, opset_import=model.opset_import, functions=model.functions)
    graph = bare.graph
    for part in (graph, *graph.input, *graph.output, *nodes_of(bare), *_tensors(bare)):
        part.ClearField("doc_string")  # these two hold stack traces, with paths
        part.ClearField("metadata_props")
    graph.ClearField("value_info")
    for tensor in _tensors(bare):
        tensor.ClearField("data_location")
    return hashlib.sha256(bare.SerializeToString(deterministic=True)).hexdigest()


def inputs_of(model: onnx.ModelProto) -> tuple[Input, ...]:
    """The inputs that must be fed. Old exporters list the weights among the inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = []
    for value in model.graph.input:
        if value.name in weights:
            continue
        declared = value.type.tensor_type
        shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in declared.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        inputs.append(Input(value.name, shape if declared.HasField("shape") else None, dtype))
    return tuple(inputs)


def nodes_of(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Every node, with those inside branches, loops and functions."""
    pending = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while pending:
        node = pending.pop()
        yield node
        pending += [inner for attribute in node.attribute for inner in attribute.g.node]


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for node in nodes_of(model):
        for attribute in node.attribute:
            yield from attribute.g.initializer
            if attribute.HasField("t"):
                yield attribute.t


def _check_size(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise LimitError(f"{path} has over 2 GiB of weights. Give a function that calls your own session.")


def _computes_the_same(theirs: Any, ours: Any, inputs: tuple[Input, ...]) -> bool:
    rng = np.random.default_rng(0)
    for _ in range(_SESSION_TRIALS):
        feed = {}
        for each in inputs:
            values = rng.standard_normal([length or 1 for length in each.shape or ()])
            feed[each.name] = np.asarray(values if each.dtype.kind == "f" else values > 0, each.dtype)
        for first, second in zip(theirs.run(None, feed), ours.run(None, feed), strict=True):
            is_array = isinstance(first, np.ndarray)
            if is_array and not np.allclose(first, second, _SESSION_TOLERANCE, _SESSION_TOLERANCE, equal_nan=True):
                return False
    return True
