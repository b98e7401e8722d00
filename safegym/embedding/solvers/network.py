"""A small network that smooths simulated outcomes into a function of the start."""

from __future__ import annotations

import numpy as np

from safegym.embedding.learning.perceptron import Perceptron

WIDTH = 48
RATE = 0.02


class Network:
    """Two hidden layers. Each output has a logit that all members share, and an offset for each but member 0."""

    def __init__(self, size: int, members: int, rates: np.ndarray, rng: np.random.Generator) -> None:
        """It takes ``size`` inputs, and starts as the constant ``rates``, one for each output."""
        self.members = members
        self.outputs = len(rates)
        self.perceptron = Perceptron([size, WIDTH, WIDTH, members * len(rates)], rng)
        rates = rates.clip(1e-6, 1 - 1e-6)
        self.perceptron.layers(self.perceptron.weights)[-1][-1, : len(rates)] = np.log(rates / (1 - rates))

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        """``(members, outputs, n)`` for ``(D, n)`` inputs."""
        logits = self.perceptron(inputs).reshape(self.members, self.outputs, inputs.shape[1])
        logits[1:] += logits[0]
        return logits

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return sigmoid(self.logits(inputs))

    def train(
        self,
        inputs: np.ndarray,
        targets: np.ndarray,
        members: np.ndarray,
        steps: int,
        rng: np.random.Generator,
        rate: float = RATE,
    ) -> None:
        """Minimise the cross-entropy. Column i of ``(outputs, n)`` targets is one outcome under ``members[i]``."""
        targets = np.ascontiguousarray(targets.T, np.float32)

        def loss_gradient(outputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
            batch = np.arange(len(rows))
            member = members.take(rows)
            logits = outputs.reshape(len(rows), self.members, -1)
            own = logits[:, 0] + logits[batch, member] * (member > 0)[:, None]
            errors = np.zeros_like(logits)
            errors[batch, member] = errors[:, 0] = sigmoid(own) - targets.take(rows, axis=0)
            return errors.reshape(outputs.shape)

        self.perceptron.train(inputs, loss_gradient, steps, rate, rng)


def sigmoid(values: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * values)
