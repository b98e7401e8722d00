"""A small network that smooths simulated outcomes into a function of the start."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

WIDTH = 48
BATCH = 256
BLOCK = 2048
RATE = 0.02
DECAY = 0.02


class Network:
    """Two hidden layers. Each output has a logit that all members share, and an offset for each but member 0."""

    def __init__(self, size: int, members: int, rates: np.ndarray, rng: np.random.Generator) -> None:
        """It starts as the constant ``rates``, one for each output."""
        self.members, self.sizes = members, [size, WIDTH, WIDTH, members * len(rates)]
        self.weights = np.zeros(sum((a + 1) * b for a, b in pairwise(self.sizes)), np.float32)
        *hidden, last = self._layers(self.weights)
        for layer in hidden:
            layer[:] = rng.normal(size=layer.shape) / np.sqrt(len(layer))
        rates = rates.clip(1e-6, 1 - 1e-6)
        last[-1, : len(rates)] = np.log(rates / (1 - rates))

    def _layers(self, flat: np.ndarray) -> list[np.ndarray]:
        """Views of each layer's weights, with the biases as the last row."""
        layers = []
        for a, b in pairwise(self.sizes):
            layers.append(flat[: (a + 1) * b].reshape(a + 1, b))
            flat = flat[(a + 1) * b :]
        return layers

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        """``(members, outputs, n)`` for ``(D, n)`` inputs."""
        layers, count = self._layers(self.weights), inputs.shape[1]
        outputs = np.empty((count, self.sizes[-1]), np.float32)
        for start in range(0, count, BLOCK):
            outputs[start : start + BLOCK] = _forward(layers, inputs.T[start : start + BLOCK])[-1]
        logits = outputs.T.reshape(self.members, self.sizes[-1] // self.members, count)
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
        """Adam on the cross-entropy. Column i of ``(outputs, n)`` targets is one outcome under ``members[i]``."""
        weights, (slope, drift, power) = self.weights, np.zeros((3, len(self.weights)), np.float32)
        layers, slopes, batch = self._layers(weights), self._layers(slope), np.arange(BATCH)
        rows, targets = np.ascontiguousarray(inputs.T), np.ascontiguousarray(targets.T, np.float32)
        order = np.concatenate([rng.permutation(len(rows)) for _ in range(steps * BATCH // len(rows) + 1)])
        for step in range(steps):
            some = order[step * BATCH : (step + 1) * BATCH]
            values, member = _forward(layers, rows.take(some, axis=0)), members.take(some)
            logits = values[-1].reshape(BATCH, self.members, -1)
            own = logits[:, 0] + logits[batch, member] * (member > 0)[:, None]
            error = np.zeros_like(logits)
            error[batch, member] = error[:, 0] = sigmoid(own) - targets.take(some, axis=0)
            back = error.reshape(BATCH, -1)
            for depth in (2, 1, 0):
                slopes[depth][:-1], slopes[depth][-1] = values[depth].T @ back, back.sum(axis=0)
                if depth:
                    back = (back @ layers[depth][:-1].T) * (1 - values[depth] ** 2)
            drift += max(0.1, 1 / (step + 1)) * (slope - drift)
            power += max(0.01, 1 / (step + 1)) * (slope * slope + np.float32(1e-12) - power)
            pace = rate * min((step + 1) / (0.05 * steps), 1 - step / steps)
            weights -= np.float32(pace) * (drift / (np.sqrt(power) + np.float32(1e-3)) + np.float32(DECAY) * weights)


def sigmoid(values: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * values)


def _forward(layers: list[np.ndarray], rows: np.ndarray) -> list[np.ndarray]:
    values = [rows]
    for layer in layers:
        total = values[-1] @ layer[:-1]
        total += layer[-1]
        values.append(total if layer is layers[-1] else np.tanh(total, out=total))
    return values
