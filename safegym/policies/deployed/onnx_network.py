"""An ONNX model as a ``Network``, run by onnxruntime."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from safegym.errors import DataError
from safegym.policies.deployed.interface import Arrays, Lineage, Network
from safegym.policies.deployed.onnx_noise import Noise, has_noise, with_noise_as_inputs
from safegym.policies.onnx_model import inputs_of, model_digest, nodes_of, open_session

_SQUASHING = ("Tanh", "Softsign")
_KEEPING_VALUES = frozenset(
    (
        *("Identity", "Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "Clip"),
        *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Split", "Gather", "Concat"),
    )
)
"""Operators whose output holds values of their first input, up to rounding and clipping."""
_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


class OnnxNetwork(Network):
    """Holds the model with all its weights, so that a worker needs no file.

    Args:
        model: An ``onnx.ModelProto``.
        name: What messages call it.

    Raises:
        DataError: If onnxruntime cannot load it.
        PolicyError: If it was exported in training mode, or its random numbers cannot be seeded.
    """

    kind = "onnx"

    def __init__(self, model: Any, name: str) -> None:
        self.name = name
        self.model = model
        try:
            self._session = open_session(model)
            self.inputs = inputs_of(model)
        except Exception as error:  # onnxruntime's errors share no base class
            raise DataError(
                f"onnxruntime cannot load {name}: {str(error)[:400]} Export it again, or upgrade onnxruntime."
            ) from error
        self.sha256 = model_digest(model)
        self.parameters = sum(math.prod(tensor.dims) for tensor in model.graph.initializer)
        self.draws = has_noise(model)
        # Dynamic quantisation scales by the range of the whole batch. A vendor's fused operators may hide it.
        may_mix_rows = any(
            node.op_type == "DynamicQuantizeLinear" or node.domain not in _STANDARD_DOMAINS for node in nodes_of(model)
        )
        self.takes_batches = not may_mix_rows and not self.draws
        self._outputs = [output.name for output in model.graph.output if output.type.HasField("tensor_type")]
        self._noises: list[Noise] | None = None if self.draws else []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None, "_noises": None if self.draws else []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._session = open_session(self.model)

    def run(self, inputs: Arrays, rng: np.random.Generator) -> Arrays:
        if self._noises is None:  # the shapes of the noise follow from those of the first inputs
            rewritten, noises = with_noise_as_inputs(self.model, inputs)
            self._session = open_session(rewritten)
            self._noises = noises
        if self._noises:
            inputs = inputs | {noise.name: noise.draw(rng) for noise in self._noises}
        return dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))

    def lineages(self, inputs: Arrays) -> dict[str, Lineage]:
        found = {tensor.name: Lineage(False, frozenset([tensor.name])) for tensor in self.model.graph.initializer}
        for node in self.model.graph.node:  # the format lists nodes in topological order
            sources = [found.get(name, Lineage(False)) for name in node.input]
            squashed: bool | None = node.op_type in _SQUASHING
            if node.op_type in _KEEPING_VALUES:
                squashed = sources[0].squashed
            elif node.op_type in ("If", "Loop") or node.domain not in _STANDARD_DOMAINS:
                squashed = None
            weights = frozenset[str]().union(*(source.weights for source in sources))
            found |= dict.fromkeys(node.output, Lineage(squashed, weights))
        return {name: found.get(name, Lineage()) for name in self._outputs}
