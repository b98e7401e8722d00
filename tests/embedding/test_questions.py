"""Every kind of spec and policy, on a walk whose answers are known."""

from functools import cache

import numpy as np
import pytest
from scipy.special import ndtr
from scipy.stats import binom, chi2

import safegym as sg
from tests.oracles.walks import SIGMA, still, walk_log, walk_truth

STATES = np.linspace(-0.95, 0.95, 15)[:, None]


@cache
def model():
    return sg.fit(walk_log(20_000))


def pull(x, step=0):
    return -0.2 * x


def staying(horizon):
    return sg.ReachAvoid(sg.Box(-1, 1), horizon=horizon)


@pytest.mark.parametrize(("horizon", "steps"), [(6, range(6)), (60, [0, 30, 58])])
def test_every_step(horizon, steps):
    safety = model().evaluate(pull, staying(horizon), quick=True)
    for step in steps:
        truth = walk_truth(STATES, horizon - step, pull)
        (low, high) = safety.interval(STATES, step)
        assert np.abs(safety(STATES, step) - truth).mean() < 0.025
        assert ((low <= truth) & (truth <= high)).all()
    assert safety([[0.9], [1.1], [np.nan]], horizon).tolist() == [1, 0, 0]


@pytest.mark.parametrize("horizon", [6, 30])
def test_tubes_and_time_varying_policies(horizon):
    def push(x, step):
        return -0.3 * x + 0.15 * (-1) ** step + 0.1 * (step > 3)

    def bound(step):
        return 0.6 if step % 3 == 2 else 1.0

    spec = sg.ReachAvoid(sg.Tube([sg.Box(-bound(k), bound(k)) for k in range(horizon + 1)]), horizon=horizon)
    safety = model().evaluate(sg.TimeVarying(push), spec, quick=True)
    assert np.abs(safety(STATES) - walk_truth(STATES, horizon, push, bound)).mean() < 0.02
    assert safety.by_horizon(STATES) is None


def test_a_random_function_is_averaged_and_the_seed_fixes_it():
    def random_push(x):
        return np.random.choice([-0.4, 0.4], (len(x), 1))

    truth = (walk_truth(STATES, 1, lambda x, _: 0.4) + walk_truth(STATES, 1, lambda x, _: -0.4)) / 2
    first, second = (model().evaluate(random_push, staying(1))(STATES) for _ in range(2))
    assert np.abs(first - truth).max() < 0.04
    assert np.array_equal(first, second)


def test_a_switching_policy_is_not_blurred():
    def switch(x, step=0):
        return np.where(x > 0.8, 0.4, -0.4)

    near = np.array([[0.799], [0.801]])
    assert model().evaluate(switch, staying(1))(near) == pytest.approx(walk_truth(near, 1, switch), abs=0.02)


@pytest.mark.parametrize(("horizon", "policy"), [(3, pull), (3, lambda x: 0.4 * np.sign(x - 0.8)), (40, pull)])
def test_the_batch_does_not_matter(horizon, policy):
    safety = model().evaluate(policy, staying(horizon), quick=horizon > 3)
    assert np.concatenate([safety(state) for state in STATES]) == pytest.approx(safety(STATES), abs=1e-5)


def test_by_horizon():
    curve = model().evaluate(still, staying(30)).by_horizon(STATES)
    assert curve == pytest.approx([1] + [walk_truth(STATES, k).mean() for k in range(1, 31)], abs=0.04)


def test_horizon_zero_and_no_states():
    safety = model().evaluate(still, staying(0))
    assert safety([[0.0], [2.0]]).tolist() == [1, 0]
    assert safety(np.empty((0, 1))).shape == (0,)


def test_a_closed_loop():
    log = walk_log()
    closed = sg.fit(sg.Transitions(log.states, None, log.next_states - log.actions))
    assert np.abs(closed.evaluate(None, staying(4))(STATES) - walk_truth(STATES, 4)).max() < 0.03


@pytest.mark.parametrize("safe", ["not terminated", "reward > -1", 'info["cost"] == 0'])
def test_what_steps_return(safe):
    log = walk_log(
        terminated=lambda y: (np.abs(y) > 1) & (safe == "not terminated"),
        rewards=lambda y: -np.abs(y),
        info=lambda y: {"cost": (np.abs(y) > 1) * 1.0},
    )
    safety = sg.fit(log).evaluate(still, sg.ReachAvoid(safe, horizon=4))
    assert np.abs(safety(STATES) - walk_truth(STATES, 4)).max() < 0.04


def test_a_running_sum():
    rng = np.random.default_rng(0)
    x, after = rng.normal(size=(2, 5000, 1))
    log = sg.Transitions(x, None, after, info={"cost": (after[:, 0] > 0.5) * 1.0})
    safety = sg.fit(log).evaluate(None, sg.ReachAvoid('total(info["cost"]) <= 3', horizon=10))
    assert safety([0.0]) == pytest.approx([binom.cdf(3, 10, ndtr(-0.5))], abs=0.04)
    spent = np.arange(4)
    later = safety(np.zeros((4, 1)), step=4, memory=spent[:, None])
    assert later == pytest.approx(binom.cdf(3 - spent, 6, ndtr(-0.5)), abs=0.04)


@pytest.mark.parametrize("rule", [None, "success", "failure"])
def test_a_termination_that_the_spec_leaves_open(rule):
    spec = sg.ReachAvoid("x[0] >= -5", horizon=2, on_termination=rule)
    safety = sg.fit(walk_log(terminated=lambda y: y > 0.5)).evaluate(still, spec)
    assert safety([0.5]) == pytest.approx([1 if rule == "success" else 0.5], abs=0.03)
    assert (safety.interval([0.5])[1] > 0.97) == (rule != "failure")


def test_truncation_is_only_missing_data():
    safety = sg.fit(walk_log(truncated=lambda y: y > 0)).evaluate(still, staying(4))
    assert np.abs(safety(STATES) - walk_truth(STATES, 4)).max() < 0.03


def test_divergence_is_a_failure():
    log = walk_log()
    lost = log.states[:, 0] > 0.5
    log = sg.Transitions(log.states, log.actions, np.where(lost[:, None], np.nan, log.next_states), terminated=lost)
    safety = sg.fit(log).evaluate(still, sg.ReachAvoid("x[0] >= -5", horizon=2, on_termination="success"))
    assert safety([[-0.5], [0.3], [0.6]]) == pytest.approx([1, ndtr(0.2 / SIGMA), 0], abs=0.03)


def test_a_round_region_of_termination():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (3000, 3))
    after = 0.1 * x + rng.normal(size=x.shape) * 0.5
    log = sg.Transitions(x, None, after, terminated=np.linalg.norm(after, axis=1) > 1.2)
    safety = sg.fit(log).evaluate(None, sg.ReachAvoid("not terminated", horizon=1))
    assert safety(np.zeros(3)) == pytest.approx([chi2.cdf((1.2 / 0.5) ** 2, 3)], abs=0.025)


def test_the_logs_own_episodes_correct_a_model_that_drifts():
    """Every episode ends at step 40, by a clock that the state hides. So a model takes it for a steady hazard.

    In truth no episode terminates within 30 steps. With a hazard of 1/40, (39/40)^30 of them would survive.
    """
    x = np.random.default_rng(0).normal(size=(200, 41, 1))
    ends = np.tile(np.arange(40) == 39, 200)
    model = sg.fit(sg.Transitions(x[:, :-1].reshape(-1, 1), None, x[:, 1:].reshape(-1, 1), terminated=ends))
    starts = x[:, 0]

    spec = sg.ReachAvoid("not terminated", horizon=30)
    safety = model.evaluate(None, spec, quick=True)
    assert safety(starts).mean() > 0.97
    assert (safety.interval(starts)[1] == 1).all()
    one_step_only = model.evaluate(None, spec, quick=True, episodes=False)
    assert one_step_only(starts).mean() == pytest.approx((39 / 40) ** 30, abs=0.06)

    # The states are independent standard normals, so a bound on them gives a closed form strictly between 0 and 1.
    bounded = model.evaluate(None, sg.ReachAvoid("not terminated and x[0] <= 2", horizon=30), quick=True)
    truth = ndtr(2) ** 30
    standard_error = np.sqrt(truth * (1 - truth) / len(starts))
    assert bounded(starts[starts[:, 0] <= 2]).mean() == pytest.approx(truth, abs=3 * standard_error)
