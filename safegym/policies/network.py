"""A NumPy forward pass for plain multilayer perceptrons, whichever library trained them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

CHUNK = 1024
"""States in one pass, so that a layer's output stays in the processor's cache."""


_LEAKY_SLOPE = 0.01
"""The default ``negative_slope`` of torch's ``LeakyReLU``."""


def _tanh(x: np.ndarray) -> None:
    np.tanh(x, out=x)


def _relu(x: np.ndarray) -> None:
    x.clip(0, np.inf, out=x)  # over twice as fast as np.maximum with a scalar


def _leaky_relu(x: np.ndarray) -> None:
    np.maximum(x, _LEAKY_SLOPE * x, out=x)


def _elu(x: np.ndarray) -> None:
    np.maximum(x, np.expm1(np.minimum(x, 0)), out=x)


def _silu(x: np.ndarray) -> None:
    x *= 0.5 + 0.5 * np.tanh(0.5 * x)  # the sigmoid, in a form that cannot overflow


ACTIVATIONS: dict[str, Callable[[np.ndarray], None]] = {
    "torch.nn.modules.activation.Tanh": _tanh,
    "torch.nn.modules.activation.ReLU": _relu,
    "torch.nn.modules.activation.LeakyReLU": _leaky_relu,
    "torch.nn.modules.activation.ELU": _elu,
    "torch.nn.modules.activation.SiLU": _silu,
}
"""By the name of their torch class. They work in place, with torch's default parameters."""


@dataclass(frozen=True)
class Mlp:
    """Affine layers with an activation after all but the last.

    Each layer is one ``(out, in + 1)`` matrix whose last column is the bias. States are columns, so that every
    elementwise step runs over long contiguous rows, and a row of ones makes the product add the bias.
    """

    layers: Sequence[np.ndarray]
    activation: Callable[[np.ndarray], None]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Run the network.

        Args:
            features: ``(n, in)`` inputs.

        Returns:
            ``(n, out)`` float32 outputs of the last layer, with no activation.
        """
        output = np.empty((len(self.layers[-1]), len(features)), np.float32)
        for start in range(0, len(features), CHUNK):
            chunk = slice(start, start + CHUNK)
            np.matmul(self.layers[-1], self.latent(features[chunk]), out=output[:, chunk])
        return output.T

    def latent(self, features: np.ndarray) -> np.ndarray:
        """Run all layers but the last.

        Args:
            features: ``(n, in)`` inputs.

        Returns:
            ``(width + 1, n)``: the last layer's input, with its row of ones.
        """
        values = np.empty((features.shape[1] + 1, len(features)), np.float32)
        values[:-1] = features.T
        values[-1] = 1
        for layer in self.layers[:-1]:
            inputs = values
            values = np.empty((len(layer) + 1, len(features)), np.float32)
            self.activation(np.matmul(layer, inputs, out=values[:-1]))
            values[-1] = 1
        return values
