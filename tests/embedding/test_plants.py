"""Logs as real plants write them. Each truth is a plain simulation."""

import numpy as np
import pytest

import safegym as sg
from benchmarks.embedding_plants import PLANTS
from safegym.embedding.learning.sensors import Angle, Quantiser


@pytest.fixture(autouse=True)
def few_paths(monkeypatch):
    """Each test averages over many starts, which needs few paths from each."""
    monkeypatch.setattr("safegym.embedding.solvers.choice.QUICK_STEPS", 800_000)


def answer(name, size=12_000):
    plant = PLANTS[name]
    model = sg.fit(plant.log(size, seed=0))
    return model, plant.truth(5000), *plant.estimate(model, quick=True)


@pytest.mark.parametrize(
    "name", ["sensor-noise", "delay", "load", "coloured-noise", "hidden-noise-level", "quantised", "coarsely-quantised"]
)
def test_memory_repairs_hidden_state(name):
    model, truth, value, low, high = answer(name)
    assert "memory" in str(model)
    assert value == pytest.approx(truth, abs=0.05)
    assert low <= truth <= high < low + 0.35


@pytest.mark.parametrize("name", ["hidden-gain", "dead-band"])
def test_what_the_model_cannot_pin_down_widens_the_interval(name):
    _, truth, _, low, high = answer(name)
    assert low <= truth <= high


def test_a_markov_state_gets_no_memory():
    assert "memory" not in repr(sg.fit(PLANTS["clean"].log(12_000, seed=0)))


def test_a_later_step_starts_from_a_likely_past():
    plant = PLANTS["load"]
    readings, _, safe = plant.run(3000, 0.0, np.random.default_rng(1))
    spec = sg.ReachAvoid(plant.safe, horizon=plant.horizon)
    safety = sg.fit(plant.log(12_000, seed=0)).evaluate(plant.policy, spec, quick=True)
    assert safety(readings[20, safe[20]], step=20).mean() == pytest.approx(safe[-1, safe[20]].mean(), abs=0.04)


@pytest.mark.parametrize(
    ("start", "period", "spread"), [(0, 2 * np.pi, 0.15), (-180, 360, 1.0), (0, 360, 0.15), (0.25, 1, 1.0)]
)
def test_a_wrapped_angle(start, period, spread):
    """A rotor that is drawn to ``start``, where its reading wraps. The log covers an arc, or the whole circle."""

    def step(turns, rng):
        return turns - 0.02 * np.sin(2 * np.pi * turns) + 0.02 * rng.normal(size=turns.shape)

    def reading(turns):
        return start + period * (turns % 1)

    def near(readings):
        return np.cos(2 * np.pi * (readings[:, 0] - start) / period) > 0.9

    rng = np.random.default_rng(0)
    logged = rng.uniform(-spread, spread, (6000, 1))
    model = sg.fit(sg.Transitions(reading(logged), None, reading(step(logged, rng))))
    paths = np.full((20_000, 1), 0.01)
    safe = True
    for _ in range(10):
        paths = step(paths, rng)
        safe &= near(reading(paths))
    safety = model.evaluate(None, sg.ReachAvoid(near, horizon=10))
    assert safety([reading(0.01)]) == pytest.approx([safe.mean()], abs=0.04)


def test_jumps_that_are_no_wraps():
    rng = np.random.default_rng(0)
    switch = np.cumsum(rng.random(5000) < 0.05) % 2 + 0.02 * rng.normal(size=5000)
    tank = rng.uniform(0, 1, 5000)
    refilled = np.where(tank < 0.05, 1.0, tank - 0.05 * rng.random(5000))
    assert Angle.find(switch[:-1], switch[1:]) is None
    assert Angle.find(tank, refilled) is None
    assert Angle.find(tank, rng.permutation(tank)) is None


def test_a_grid_gives_back_the_logged_digits():
    readings = np.random.default_rng(0).normal(0, 0.3, 2000).round(1)
    assert Quantiser.find(readings).snap(np.array([0.31, -0.68])).tolist() == [0.3, -0.7]
    assert Quantiser.find(np.repeat([0.0, 0.1, 0.27, 0.3], 50)) is None
