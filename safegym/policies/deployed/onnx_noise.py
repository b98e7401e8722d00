"""Turns a graph's random operators into inputs, so that the run's seed fixes their draws.

onnxruntime's own generators cannot be reseeded, and one with a ``seed`` attribute would repeat itself in each worker.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node

from safegym.errors import PolicyError
from safegym.policies.deployed.interface import Arrays
from safegym.policies.onnx_model import RANDOM_OPERATORS, nodes_of, open_session

_SAMPLERS = ("Bernoulli", "Multinomial")
"""Their noise has the shape of their input. That of the others is their output."""


@dataclass(frozen=True)
class Noise:
    """An input of random numbers, which are drawn by the ``numpy.random.Generator`` method ``law``."""

    name: str
    law: str
    parameters: tuple[float, float]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        return np.asarray(getattr(rng, self.law)(*self.parameters, self.shape), self.dtype)


def has_noise(model: onnx.ModelProto) -> bool:
    """Whether the graph draws random numbers.

    Raises:
        PolicyError: If it does so in a way that ``with_noise_as_inputs`` cannot replace.
    """
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in nodes_of(model) if node.op_type == "Constant"}
    for node in nodes_of(model):
        training = node.input[2] if node.op_type == "Dropout" and len(node.input) > 2 else ""
        drops = training and (training not in constants or onnx.numpy_helper.to_array(constants[training]).any())
        if drops or (node.op_type == "BatchNormalization" and _attributes(node).get("training_mode")):
            raise PolicyError(f"The graph's {node.op_type} is in training mode. Call eval(), and export it again.")
    outermost = [node for node in model.graph.node if node.op_type in RANDOM_OPERATORS]
    is_nested = len(outermost) < sum(node.op_type in RANDOM_OPERATORS for node in nodes_of(model))
    if is_nested or any(_attributes(node).get("sample_size", 1) != 1 for node in outermost):
        raise PolicyError(
            "The graph draws random numbers inside a branch, a loop or a function, or several samples at once, which "
            "no seed can repeat. Export the deterministic policy, or its logits."
        )
    return bool(outermost)


def with_noise_as_inputs(model: onnx.ModelProto, example: Arrays) -> tuple[onnx.ModelProto, list[Noise]]:
    """Rewrite a graph so that it computes the same distribution from noise that is fed to it.

    Args:
        model: A model with random operators. It is left as it is.
        example: Its inputs, in the shapes that all later calls will have.

    Returns:
        The new model, and its further inputs.
    """
    examples = iter(_noise_examples(model, example))
    rewritten = onnx.ModelProto()
    rewritten.CopyFrom(model)
    rewritten.graph.ClearField("node")
    rewritten.graph.ClearField("value_info")
    noises = []
    for node in model.graph.node:
        if node.op_type not in RANDOM_OPERATORS:
            rewritten.graph.node.append(node)
            continue
        like = next(examples)
        name = f"{node.output[0]}/noise"
        element_type = onnx.helper.np_dtype_to_tensor_dtype(like.dtype)
        law, parameters, replacement = _replacement(node, name, element_type)
        noises.append(Noise(name, law, parameters, like.shape, like.dtype))
        rewritten.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, like.shape))
        rewritten.graph.node.extend(replacement)
    return rewritten, noises


def _noise_examples(model: onnx.ModelProto, example: Arrays) -> list[np.ndarray]:
    """For each random operator, an array with the shape and the type of its noise."""
    nodes = [node for node in model.graph.node if node.op_type in RANDOM_OPERATORS]
    names = [node.input[0] if node.op_type in _SAMPLERS else node.output[0] for node in nodes]
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    for name in set(names) - {output.name for output in model.graph.output}:
        exposed.graph.output.add(name=name)
    return list(open_session(exposed).run(names, example))


def _replacement(node: onnx.NodeProto, noise: str, element_type: int) -> tuple[str, tuple[float, float], list[Any]]:
    """The law of the noise, its parameters, and the nodes that compute the operator's output from it."""
    given = _attributes(node)
    output = node.output[0]
    if node.op_type == "Multinomial":  # the Gumbel-max trick, on unnormalised log-probabilities
        nodes = [
            make_node("Add", [node.input[0], noise], [f"{noise}/scores"]),
            make_node("ArgMax", [f"{noise}/scores"], [f"{noise}/choice"], axis=1),
            make_node("Cast", [f"{noise}/choice"], [output], to=given.get("dtype", onnx.TensorProto.INT32)),
        ]
        return "gumbel", (0, 1), nodes
    if node.op_type == "Bernoulli":
        nodes = [
            make_node("Less", [noise, node.input[0]], [f"{noise}/choice"]),
            make_node("Cast", [f"{noise}/choice"], [output], to=given.get("dtype", element_type)),
        ]
        return "uniform", (0, 1), nodes
    nodes = [make_node("Identity", [noise], [output])]
    if node.op_type.startswith("RandomNormal"):
        return "normal", (given.get("mean", 0), given.get("scale", 1)), nodes
    return "uniform", (given.get("low", 0), given.get("high", 1)), nodes


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
