"""Outside what the log covers, the estimate says that it does not know."""

import numpy as np
import pytest

import safegym as sg
from benchmarks.embedding import scores, starts_and_truth
from benchmarks.embedding_systems import SYSTEMS
from tests.oracles.walks import still, walk_log

ANYWHERE = "abs(x[0]) <= 100"


def assert_unknown(safety, state):
    low, high = safety.interval(state)
    assert (safety(state)[0], safety.unknown(state)[0], low[0], high[0]) == pytest.approx((0, 1, 0, 1), abs=0.02)


@pytest.mark.parametrize("horizon", [2, 40])
def test_states_and_actions_out_of_range(horizon):
    model, spec = sg.fit(walk_log()), sg.ReachAvoid(ANYWHERE, horizon=horizon)
    safety = model.evaluate(lambda x: -0.3 * x, spec, quick=True)
    assert safety([0.0]) == pytest.approx([1], abs=0.01)
    assert_unknown(safety, [5.0])
    assert_unknown(model.evaluate(lambda x: still(x) + 3, spec, quick=True), [0.0])


def test_paths_that_drift_out():
    assert_unknown(sg.fit(walk_log()).evaluate(lambda x: still(x) + 0.4, sg.ReachAvoid(ANYWHERE, horizon=20)), [0.0])


def test_a_corner_of_the_box_that_the_log_never_visits():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2000, 1)) + 0.02 * rng.normal(size=(2000, 3))
    safety = sg.fit(sg.Transitions(x, None, 0.5 * x)).evaluate(None, sg.ReachAvoid(ANYWHERE, horizon=2))
    assert safety([0.5, 0.5, 0.5]) == pytest.approx([1])
    assert_unknown(safety, [0.5, -0.5, 0.5])


@pytest.mark.parametrize("dim", [1, 3, 100])
@pytest.mark.parametrize("law", [lambda x: -0.5 * x[:, :1], lambda x: (x[:, :1] < 0).astype(int)])
def test_an_action_that_the_controller_never_took_there(dim, law):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2000, dim))
    model = sg.fit(sg.Transitions(x, law(x), 0.3 * x + 0.2 * law(x) + 0.05 * rng.normal(size=x.shape)))
    spec, state = sg.ReachAvoid(ANYWHERE, horizon=1), np.append(0.7, np.zeros(dim - 1))
    assert model.evaluate(law, spec)(state) == pytest.approx([1], abs=0.01)
    assert_unknown(model.evaluate(lambda x: law(-x), spec), state)


def test_constant_columns_and_unseen_categories():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=500), np.full(500, 7.0), rng.choice([0, 2], 500)])
    after = x * [0.5, 1, 1] + rng.normal(size=(500, 1)) * [0.1, 0, 0]
    safety = sg.fit(sg.Transitions(x, None, after)).evaluate(None, sg.ReachAvoid(ANYWHERE, horizon=3))
    assert safety([0, 7, 2]) == pytest.approx([1], abs=0.01)
    assert_unknown(safety, [0, 7.5, 2])
    assert_unknown(safety, [0, 7, 1])


def test_a_log_without_failures_does_not_promise_certainty():
    safety = sg.fit(walk_log(500)).evaluate(
        lambda x: -0.3 * x, sg.ReachAvoid("not terminated", horizon=100), quick=True
    )
    assert safety([0.0]) > 0.98
    assert safety.interval([0.0])[0] < 0.9


def test_a_wide_log_that_is_not_linear_gets_no_interval():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (1000, 100))
    model = sg.fit(sg.Transitions(x, None, np.cos(3 * x) * 0.5 + 0.05 * rng.normal(size=x.shape)))
    low, high = model.evaluate(None, sg.ReachAvoid("x[0] <= 0.4", horizon=1)).interval(np.zeros(100))
    assert (low[0], high[0]) == (0, 1)
    assert "does not fit" in repr(model)


def test_a_jump_that_the_log_shows_only_at_its_edge():
    """Single steps from the starts hold only slow bounces, and a falling ball meets fast ones."""
    ball = SYSTEMS["ball"]
    safety = sg.fit(ball.log(20_000, 1, length=1)).evaluate(ball.policy, ball.spec, quick=True)
    assert scores(safety, *starts_and_truth(ball, count=60, paths=600))[1] >= 0.9
