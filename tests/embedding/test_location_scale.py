"""The step whose mean and covariance come from a network."""

import numpy as np
import pytest
from scipy.special import ndtr

import safegym as sg
from benchmarks.embedding_systems import QUADROTOR
from safegym.embedding.learning import location_scale
from safegym.embedding.learning.ensemble import ENSEMBLE_SIZE


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    monkeypatch.setattr(location_scale, "WIDTHS", (32, 32))
    monkeypatch.setattr(location_scale, "MEMBER_UPDATES", 5)


def turning_noise_log(size=6000):
    """Columns 0 and 1 are noise of size 0.5 along the angle in column 2. Column 3 jumps where column 4 is high."""
    rng = np.random.default_rng(0)
    states = rng.uniform(-1.5, 1.5, (size, 5))
    after = states + 0.01 * rng.normal(size=states.shape)
    after[:, :2] += 0.5 * rng.normal(size=(size, 1)) * np.column_stack([np.cos(states[:, 2]), np.sin(states[:, 2])])
    after[:, 3] -= states[:, 4] > 1.2
    return sg.Transitions(states, None, after)


def test_noise_keeps_its_direction():
    model = sg.fit(turning_noise_log())
    angles = np.array([-1.0, 0.3, 0.8])
    starts = np.outer(angles, np.arange(5) == 2)
    across = model.evaluate(None, sg.ReachAvoid("abs(x[0] * sin(x[2]) - x[1] * cos(x[2])) <= 0.06", horizon=1))
    along = model.evaluate(None, sg.ReachAvoid("x[0] <= 0.2", horizon=1))

    assert "network" in str(model) and "network" not in repr(model)  # a repr trains nothing
    assert across(starts).min() > 0.97  # what lies across the noise has a standard deviation of 0.011
    assert along(starts) == pytest.approx(ndtr(0.2 / (0.5 * np.cos(angles))), abs=0.07)


def test_a_smooth_system_keeps_the_kernel():
    assert "kernel" in repr(sg.fit(QUADROTOR.log(3000, seed=0)))


def test_the_gradient_is_that_of_the_weighted_likelihood():
    """Against central differences of SciPy's density. The weights √s are held fixed."""
    from scipy.stats import t

    rng = np.random.default_rng(0)
    white = rng.normal(size=(3, 1))
    outputs = rng.normal(size=9)

    def spreads(outputs):
        return np.exp(outputs[3:6]) + location_scale.LEAST_SPREAD

    def loss(moved):
        slopes = np.zeros((3, 3))
        slopes[np.tril_indices(3, -1)] = moved[6:]
        means = moved[:3] + slopes @ white[:, 0]
        densities = t.logpdf(white[:, 0], location_scale.DEGREES_OF_FREEDOM, means, spreads(moved))
        return -np.sqrt(spreads(outputs)) @ densities

    expected = [(loss(outputs + step) - loss(outputs - step)) / 2e-6 for step in 1e-6 * np.eye(9)]
    found = location_scale._loss_gradient(white, np.ones(1), outputs[None], np.zeros(1, int))
    assert found[0] == pytest.approx(expected, abs=1e-5)


def test_constant_and_duplicate_columns_stay_so(monkeypatch):
    monkeypatch.setattr(location_scale, "FEWEST_UPDATES", 20)
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2, 300)).astype(np.float32)
    noise = rng.normal(size=300)
    changes = np.array([noise, noise, 0 * noise], np.float32)
    step = location_scale.LocationScale.fit(inputs, changes, np.arange(300), rng)

    draws, _, _ = step(inputs[:, :ENSEMBLE_SIZE], rng.random((ENSEMBLE_SIZE, 50)), np.arange(ENSEMBLE_SIZE))

    assert draws[0] == pytest.approx(draws[1], abs=1e-4)
    assert draws[2] == pytest.approx(0, abs=1e-4)
    assert draws[0].std() == pytest.approx(1, abs=0.2)
