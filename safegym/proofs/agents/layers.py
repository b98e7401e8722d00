"""The activations and layers that torch and ONNX share, in NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np


def relu(x: Any) -> Any:
    return np.maximum(x, 0)


def sigmoid(x: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def leaky_relu(x: Any, slope: Any = 0.01) -> Any:
    return slope * x + (1 - slope) * relu(x)


def elu(x: Any, alpha: float = 1.0) -> Any:
    return relu(x) + alpha * np.expm1(np.minimum(x, 0))


def softplus(x: Any) -> Any:
    return relu(x) + np.log1p(np.exp(-np.abs(x)))


def log_softmax(x: Any, axis: int) -> Any:
    shifted = x - np.max(x, axis=axis, keepdims=True)
    # The largest term is 1, which the ranges of the terms alone would not show.
    return shifted - np.log(np.maximum(np.sum(np.exp(shifted), axis=axis, keepdims=True), 1))


def softmax(x: Any, axis: int) -> Any:
    return np.exp(log_softmax(x, axis))


def normalized(x: Any, mean: Any, variance: Any, epsilon: float, scale: Any, shift: Any) -> Any:
    """Batch normalisation with frozen statistics, as one linear map. ``scale`` and ``shift`` may be ``None``."""
    factor = (1 if scale is None else scale) / np.sqrt(variance + epsilon)
    # Libraries subtract the mean before or after scaling. A linear map's allowance for rounding covers both.
    terms = np.concatenate([x, np.broadcast_to(mean, x.shape)], axis=-1)
    return terms @ np.vstack([np.diag(factor), -np.diag(factor)]) + (0 if shift is None else shift)
