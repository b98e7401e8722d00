"""A small multilayer perceptron and its optimiser, in NumPy, so that an estimate needs no deep-learning library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

BATCH_ROWS = 256
BLOCK_ROWS = 2048
"""Rows of a forward pass whose activations stay in the processor's cache."""
WEIGHT_DECAY = 0.02
WARM_UP = 0.05
"""The share of the updates over which the learning rate rises. It then falls linearly to 0."""

LossGradient = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From a batch's ``(n, outputs)`` and its ``(n,)`` row numbers to the loss's gradient with respect to those outputs."""
MOMENTUM_RATE = 0.1
"""Adam's 1 − β₁."""
SECOND_MOMENT_RATE = 0.01
"""Adam's 1 − β₂."""
ADAM_EPSILON = 1e-3
"""Added to the root of the second moment."""


class Perceptron:
    """Hidden layers of tanh units and a linear last layer. It starts as the constant 0.

    Args:
        sizes: The numbers of inputs, of units in each hidden layer, and of outputs.
        rng: For the hidden layers' first weights.

    Attributes:
        weights: All layers' weights, in one flat array.
    """

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator) -> None:
        self.sizes = sizes
        self.weights = np.zeros(sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(sizes)), np.float32)
        for layer in self.layers(self.weights)[:-1]:
            layer[:] = rng.normal(size=layer.shape) / np.sqrt(len(layer))

    def layers(self, flat: np.ndarray) -> list[np.ndarray]:
        """``(fan_in + 1, fan_out)`` views of a flat array, with the biases as the last row."""
        layers = []
        for fan_in, fan_out in pairwise(self.sizes):
            layers.append(flat[: (fan_in + 1) * fan_out].reshape(fan_in + 1, fan_out))
            flat = flat[(fan_in + 1) * fan_out :]
        return layers

    def set_output_biases(self, biases: np.ndarray) -> None:
        """Set the biases of the first ``len(biases)`` outputs."""
        self.layers(self.weights)[-1][-1, : len(biases)] = biases

    def move_towards(self, other: Perceptron, share: float) -> None:
        """Move the weights a ``share`` of the way to those of ``other``, which has the same sizes, in place."""
        self.weights += share * (other.weights - self.weights)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """``(outputs, n)`` for ``(D, n)`` inputs."""
        layers = self.layers(self.weights)
        outputs = np.empty((self.sizes[-1], inputs.shape[1]), np.float32)
        for start in range(0, inputs.shape[1], BLOCK_ROWS):
            outputs[:, start : start + BLOCK_ROWS] = _activations(layers, inputs.T[start : start + BLOCK_ROWS])[-1].T
        return outputs

    def train(
        self,
        inputs: np.ndarray,
        loss_gradient: LossGradient,
        updates: int,
        rate: float,
        rng: np.random.Generator,
        input_noise: float = 0.0,
    ) -> None:
        """Minimise a loss by AdamW (Loshchilov and Hutter, 2019), in place.

        Args:
            inputs: ``(D, n)`` training inputs.
            loss_gradient: Defines the loss, as a sum over rows.
            updates: The number of gradient steps.
            rate: The largest learning rate.
            rng: For the order of the rows, and the noise.
            input_noise: The standard deviation of noise added to the inputs, which keeps the function smooth.
        """
        gradient, momentum, second_moment = np.zeros((3, len(self.weights)), np.float32)
        layers = self.layers(self.weights)
        layer_gradients = self.layers(gradient)
        rows = np.ascontiguousarray(inputs.T)
        order = np.concatenate([rng.permutation(len(rows)) for _ in range(updates * BATCH_ROWS // len(rows) + 1)])
        for update in range(updates):
            batch = order[update * BATCH_ROWS : (update + 1) * BATCH_ROWS]
            seen = rows.take(batch, axis=0)
            if input_noise:
                seen += input_noise * rng.standard_normal(seen.shape, np.float32)
            activations = _activations(layers, seen)
            backward = loss_gradient(activations[-1], batch)
            for depth in reversed(range(len(layers))):
                layer_gradients[depth][:-1] = activations[depth].T @ backward
                layer_gradients[depth][-1] = backward.sum(axis=0)
                if depth:
                    backward = (backward @ layers[depth][:-1].T) * (1 - activations[depth] ** 2)
            # A plain mean over the first updates takes the place of Adam's bias correction.
            momentum += max(MOMENTUM_RATE, 1 / (update + 1)) * (gradient - momentum)
            squared = gradient * gradient + np.float32(1e-12)  # the offset avoids slow subnormal numbers
            second_moment += max(SECOND_MOMENT_RATE, 1 / (update + 1)) * (squared - second_moment)
            direction = momentum / (np.sqrt(second_moment) + np.float32(ADAM_EPSILON))
            learning_rate = rate * min((update + 1) / (WARM_UP * updates), 1 - update / updates)
            self.weights -= np.float32(learning_rate) * (direction + np.float32(WEIGHT_DECAY) * self.weights)


def _activations(layers: list[np.ndarray], rows: np.ndarray) -> list[np.ndarray]:
    """The ``(n, D)`` inputs, then each layer's outputs."""
    activations = [rows]
    for layer in layers:
        total = activations[-1] @ layer[:-1]
        total += layer[-1]
        activations.append(total if layer is layers[-1] else np.tanh(total, out=total))
    return activations
