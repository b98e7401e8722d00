"""The planes and the intervals of a traced function hold what NumPy computes, at every point of a box."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safegym.proofs.symbolic.affine import affine_bounds
from safegym.proofs.symbolic.functions import trace
from safegym.proofs.symbolic.intervals import interval_bounds
from safegym.proofs.symbolic.rules import Range

UNARY = [
    *(np.abs, np.arccos, np.arcsin, np.arcsinh, np.arctan, np.arctanh, np.ceil, np.cos, np.cosh, np.exp, np.expm1),
    *(np.floor, np.log, np.log1p, np.log10, np.negative, np.reciprocal, np.sign, np.sin, np.sinh, np.sqrt, np.square),
    *(np.tan, np.tanh, np.trunc, np.degrees),
    lambda a: a**3,
    lambda a: a**-2,
    lambda a: a**1.5,
    lambda a: 2.0**a,
    lambda a: a * a,
    lambda a: 0.1 * a + 0.3,
    lambda a: a % 0.7,
    lambda a: np.clip(a, -0.3, 0.6),
    lambda a: np.maximum(a, 0),
    lambda a: a.astype(np.float32),
    lambda a: np.where(np.isnan(a), 7.0, 1.0),
]
BINARY = [
    *(np.add, np.subtract, np.multiply, np.divide, np.minimum, np.maximum, np.hypot, np.arctan2),
    lambda a, b: np.where(a > b, a, 2 * b),
    lambda a, b: np.where((a <= 0.1) & ~(b < 0) | (a == b), np.sqrt(b), a),
    lambda a, b: np.clip(a, -np.abs(b), 1),
    lambda a, b: np.stack([a, b, 0 * a + 0.2], axis=1).argmax(axis=1) * 1.0,
    lambda a, b: np.column_stack([a, b]) @ np.array([0.3, -1.7]) + 0.1,
    lambda a, b: np.linalg.norm(np.stack([a, b], axis=-1), axis=1),
    lambda a, b: np.vstack([a, b]).mean(axis=0),
]
EXPRESSIONS = st.recursive(
    st.integers(0, 1),
    lambda parts: st.tuples(st.sampled_from(UNARY), parts) | st.tuples(st.sampled_from(BINARY), parts, parts),
    max_leaves=6,
)


def evaluate(expression, x):
    if isinstance(expression, int):
        return x[:, expression]
    return expression[0](*(evaluate(part, x) for part in expression[1:]))


def check_enclosure(function, seed, size=2):
    """Returns the share of the boxes on which the bounds are known."""
    rng = np.random.default_rng(seed)
    low = rng.normal(size=(size, 200)).round(rng.integers(1, 4)) * 10.0 ** rng.integers(-1, 2, 200)
    high = low + rng.random((size, 200)) * 10.0 ** rng.integers(-9, 1, 200) * (rng.random(200) < 0.9)
    graph = trace(function, size)
    form = affine_bounds(graph, low, high)
    ranges = interval_bounds(graph, [Range(*ends) for ends in zip(low, high, strict=True)])
    for _ in range(12):
        points = (low + rng.uniform(-0.2, 1.2, low.shape) * (high - low)).clip(low, high)
        with np.errstate(all="ignore"):
            values = function(points.T.copy()).reshape(200, -1).T
            plane = form.centre + np.einsum("kdn,dn->kn", form.jacobian, points - (low + high) / 2)
            own_rounding = 1e-15 * (np.abs(plane) + np.abs(form.centre))
        for least, most in [(form.low, form.high), *([ranges[0]] if len(ranges) == 1 else [])]:
            assert (np.isnan(least) | ((least <= values) & (values <= most))).all()
        assert (np.isnan(form.low) | (np.abs(values - plane) <= form.error + own_rounding)).all()
    return np.isfinite(form.low).mean()


@pytest.mark.parametrize("function", UNARY)
def test_each_function_is_enclosed(function):
    assert check_enclosure(lambda x: function(x[:, 0]), 0) > 0.25


@pytest.mark.parametrize("function", BINARY)
def test_each_function_of_two_is_enclosed(function):
    assert check_enclosure(lambda x: function(x[:, 0], x[:, 1]), 0) > 0.5


@settings(max_examples=150)
@given(EXPRESSIONS, st.integers(0, 1000))
def test_random_expressions_are_enclosed(expression, seed):
    check_enclosure(lambda x: evaluate(expression, x), seed)


@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([np.tanh, lambda a: np.maximum(a, 0)]), st.integers(1, 4))
def test_random_networks_in_float32_are_enclosed(seed, activation, size):
    rng = np.random.default_rng(seed)
    layers = [rng.normal(size=shape).astype(np.float32) / 2 for shape in [(size + 1, 24), (25, 24), (25, 2)]]

    def network(x):
        values = x.astype(np.float32)
        for depth, layer in enumerate(layers):
            values = (activation(values) if depth else values) @ layer[:-1] + layer[-1]
        return values

    assert check_enclosure(network, seed, size) == 1


def test_the_error_of_a_smooth_function_falls_with_the_square_of_the_width():
    """The best plane for x² on a width w is off by w² / 8."""
    form = affine_bounds(trace(np.square, 1), np.array([[1.0, 1.0]]), np.array([[1.1, 1.01]]))
    assert form.error[0] == pytest.approx([0.1**2 / 8, 0.01**2 / 8], rel=0.01)


def test_writing_into_arrays_is_followed():
    def function(x):
        result = np.zeros_like(x)
        result[:, 0] = x[:, 1]
        view = result[:, 1:]
        view += np.sin(x[:, :1])
        x *= 2
        return result + np.array([x[:, 0], x[:, 1]]).T

    assert check_enclosure(function, 0) == 1
