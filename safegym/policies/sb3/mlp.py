"""A NumPy forward pass for plain multilayer perceptrons, built from an SB3 state dict."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

CHUNK = 1024
"""States in one pass, so that a layer's output stays in the processor's cache."""


def _tanh(x: np.ndarray) -> None:
    np.tanh(x, out=x)


def _relu(x: np.ndarray) -> None:
    x.clip(0, np.inf, out=x)  # over twice as fast as np.maximum with a scalar


def _leaky_relu(x: np.ndarray) -> None:
    np.maximum(x, 0.01 * x, out=x)


def _elu(x: np.ndarray) -> None:
    np.maximum(x, np.expm1(np.minimum(x, 0)), out=x)


def _silu(x: np.ndarray) -> None:
    x *= 0.5 + 0.5 * np.tanh(0.5 * x)


ACTIVATIONS: dict[str, Callable[[np.ndarray], None]] = {
    "torch.nn.modules.activation.Tanh": _tanh,
    "torch.nn.modules.activation.ReLU": _relu,
    "torch.nn.modules.activation.LeakyReLU": _leaky_relu,
    "torch.nn.modules.activation.ELU": _elu,
    "torch.nn.modules.activation.SiLU": _silu,
}
"""In place, with torch's default parameters, which are the ones that SB3 uses."""


@dataclass(frozen=True)
class Mlp:
    """Affine layers with an activation after all but the last.

    Each layer is one ``(out, in + 1)`` matrix whose last column is the bias. States are columns, so that every
    elementwise step runs over long contiguous rows, and a row of ones makes the product add the bias.
    """

    layers: Sequence[np.ndarray]
    activation: Callable[[np.ndarray], None]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """``(n, in)`` to ``(n, out)``, in float32."""
        output = np.empty((len(self.layers[-1]), len(features)), np.float32)
        for start in range(0, len(features), CHUNK):
            np.matmul(
                self.layers[-1], self.latent(features[start : start + CHUNK]), out=output[:, start : start + CHUNK]
            )
        return output.T

    def latent(self, features: np.ndarray) -> np.ndarray:
        """``(n, in)`` to the last layer's input ``(width + 1, n)``, with its row of ones."""
        values = np.empty((features.shape[1] + 1, len(features)), np.float32)
        values[:-1], values[-1] = features.T, 1
        for layer in self.layers[:-1]:
            inputs, values = values, np.empty((len(layer) + 1, len(features)), np.float32)
            self.activation(np.matmul(layer, inputs, out=values[:-1]))
            values[-1] = 1
        return values


def linear_layers(weights: Mapping[str, np.ndarray], prefix: str) -> list[np.ndarray] | None:
    """The layers of a ``Linear``, or of a ``Sequential`` that alternates them with activations; else ``None``."""
    names = {re.sub(r"\.(weight|bias)$", "", name) for name in weights if name.startswith(f"{prefix}.")}
    ordered = [prefix] if names == {prefix} else [f"{prefix}.{2 * index}" for index in range(len(names))]
    matrices = [weights.get(f"{name}.weight") for name in ordered]
    layers = []
    for name, matrix in zip(ordered, matrices, strict=True):
        if matrix is None or matrix.ndim != 2 or matrix.dtype != np.float32:
            return None
        bias = weights.get(f"{name}.bias", np.zeros(len(matrix), np.float32))
        if bias.shape != (len(matrix),):
            return None
        layers.append(np.ascontiguousarray(np.column_stack([matrix, bias]), np.float32))
    return layers
