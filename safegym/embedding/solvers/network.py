"""A small network that smooths simulated outcomes into a function of the start."""

from __future__ import annotations

import numpy as np

from safegym.embedding.learning.perceptron import Perceptron

WIDTH = 48
LEARNING_RATE = 0.02


class Network:
    """Predicts probabilities under every member of the ensemble, with two hidden layers.

    Each output has a logit that all members share, and an offset for each member but 0.

    Args:
        size: The number of inputs.
        ensemble_size: The number of members.
        rates: ``(outputs,)`` probabilities that it predicts everywhere before training.
        rng: For the initial weights.
    """

    def __init__(self, size: int, ensemble_size: int, rates: np.ndarray, rng: np.random.Generator) -> None:
        self.ensemble_size = ensemble_size
        self.outputs = len(rates)
        self.perceptron = Perceptron([size, WIDTH, WIDTH, ensemble_size * len(rates)], rng)
        rates = rates.clip(1e-6, 1 - 1e-6)
        self.perceptron.set_output_biases(np.log(rates / (1 - rates)))

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        """``(ensemble_size, outputs, n)`` logits for ``(D, n)`` inputs."""
        logits = self.perceptron(inputs).reshape(self.ensemble_size, self.outputs, inputs.shape[1])
        logits[1:] += logits[0]
        return logits

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return sigmoid(self.logits(inputs))

    def move_towards(self, other: Network, share: float) -> None:
        """Move the weights a ``share`` of the way to those of ``other``, in place."""
        self.perceptron.move_towards(other.perceptron, share)

    def train(
        self,
        inputs: np.ndarray,
        targets: np.ndarray,
        member_ids: np.ndarray,
        steps: int,
        rng: np.random.Generator,
        rate: float = LEARNING_RATE,
    ) -> None:
        """Minimise the cross-entropy, in place.

        Args:
            inputs: ``(D, n)`` inputs.
            targets: ``(outputs, n)`` outcomes or probabilities.
            member_ids: ``(n,)`` the member under which each was simulated.
            steps: The number of gradient steps.
            rng: For the order of the rows.
            rate: The largest learning rate.
        """
        targets = np.ascontiguousarray(targets.T, np.float32)

        def loss_gradient(outputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
            batch = np.arange(len(rows))
            member = member_ids.take(rows)
            logits = outputs.reshape(len(rows), self.ensemble_size, -1)
            own = logits[:, 0] + logits[batch, member] * (member > 0)[:, None]
            errors = np.zeros_like(logits)
            error = sigmoid(own) - targets.take(rows, axis=0)
            errors[batch, member] = error
            errors[:, 0] = error  # every row also trains the shared logit
            return errors.reshape(outputs.shape)

        self.perceptron.train(inputs, loss_gradient, steps, rate, rng)


def sigmoid(values: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * values)
