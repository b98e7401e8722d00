"""ONNX graphs written by hand, and exports of SB3's policies."""

import warnings

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from safegym.frames import Frame, Layout

BALANCE = np.float32([[0, 0.1], [0, 0.3], [0, 2.5], [0, 0.5]])
"""Logits that balance CartPole."""


def graph(nodes, inputs, outputs=("y",), *, dtype=np.float32, output_dtype=None, **weights):
    """Each node is ``(operator, inputs, output)``, with a dict of attributes if it has any."""

    def value(name, shape, kind):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), shape)

    made = helper.make_graph(
        [helper.make_node(op, sources.split(), name.split(), **dict(*rest)) for op, sources, name, *rest in nodes],
        "agent",
        [value(name, shape, dtype) for name, shape in inputs.items()],
        [value(name, None, output_dtype or dtype) for name in outputs],
        [numpy_helper.from_array(np.asarray(values), name) for name, values in weights.items()],
    )
    return helper.make_model(made, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


def linear(weights=BALANCE, shape=("n", 4), dtype=np.float32):
    return graph([("MatMul", "x w", "y")], {"x": shape}, dtype=dtype, w=np.asarray(weights, dtype))


def written(model, path, **options):
    onnx.save(model, path, **options)
    return path


class Deterministic(torch.nn.Module):
    """Calls a policy or an actor for its likeliest action, which is what SB3's guide exports."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, observation):
        return self.inner(observation, deterministic=True)


def exported(module, shape, path, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.zeros(1, *shape),), path, dynamo=False, **options)
    return path


def acted(policy, observations, observation_space, action_space, seed=0):
    """The ``(n, m)`` actions that a run would apply."""
    layout = Layout.of(observation_space)
    actions = Layout.of(action_space)
    policy.check(layout, actions)
    return policy.actions(Frame(layout.flatten(observations), layout), actions, np.random.default_rng(seed), {})
