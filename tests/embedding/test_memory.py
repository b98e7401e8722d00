"""Specs with memory in every engine of the embedding, against closed forms and plain recursions."""

import pickle
from functools import cache

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy.special import ndtr
from scipy.stats import binom

import safegym as sg
from safegym.errors import ArgumentError, SpecError
from safegym.frames import Frame
from tests.oracles.walks import SIGMA, still, walk_log

HIGH = 0.6
"""The probability that a ``Lamp`` is lit after the action 1; after 0 it is ``LOW``."""
LOW = 0.2
RESPONSE = sg.Spec("always(implies(x[0] == 0, eventually(x[0] == 1, within=2)), within=8)", horizon=10)
THRIFTY = sg.Spec({"lit": "eventually(total(x[0]) >= 4)", "thrift": "always(total(action) <= 4)"}, horizon=8)


class Lamp(gym.Env):
    """Each step is lit or dark at random, whatever came before. So all that matters is in the spec's memory."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return int(self.np_random.integers(2)), {}

    def step(self, action):
        self.lit = int(self.np_random.random() < (HIGH if action else LOW))
        return self.lit, float(self.lit), False, False, {"cost": 1 - self.lit}


def press(states):
    return np.ones(len(states), int)


@cache
def lamp_model():
    return sg.fit(sg.collect(Lamp(), None, steps=8000, episode_length=20, n_jobs=1))


@cache
def walk_model():
    return sg.fit(walk_log(20_000))


def responds(dark, step):
    """The probability of ``RESPONSE`` under ``press``, after ``dark`` dark steps in a row. A third fails it."""
    if dark == 3 or step == 10:
        return float(dark < 3)
    return HIGH * responds(0, step + 1) + (1 - HIGH) * responds(dark + 1, step + 1)


def memory_after(spec, trace):
    monitor = spec.monitor()
    layout = lamp_model().log.layout
    memory = monitor.blank(1)
    for step, lit in enumerate(trace):
        memory = monitor.advance(memory, Frame(np.array([[lit]]), layout, step)).memory
    return memory


def check_response(safety, tolerance):
    assert safety([[1], [0]]) == pytest.approx([responds(0, 0), responds(1, 0)], abs=tolerance)
    for trace, dark in [([1, 0, 1, 1, 1], 0), ([1, 1, 1, 1, 0], 1), ([1, 1, 1, 0, 0], 2)]:
        value = safety([trace[-1]], 4, memory=memory_after(RESPONSE, trace))
        assert value == pytest.approx([responds(dark, 4)], abs=tolerance)
    assert responds(2, 4) - tolerance < safety([0], 4)[0] < responds(1, 4) + tolerance
    assert safety([1], 10) == [1]


def test_a_response_from_a_log_at_each_memory():
    check_response(lamp_model().evaluate(press, RESPONSE), 0.04)


def test_the_map_of_a_certificate_at_each_memory(tmp_path):
    cert = sg.certify(press, Lamp(), RESPONSE, episodes=2500, n_jobs=1)
    check_response(cert.safety, 0.06)
    assert pickle.loads(pickle.dumps(cert.safety))([0]) == cert.safety([0])
    cert.save(tmp_path / "cert.json")
    stored = sg.Certificate.load(tmp_path / "cert.json").safety
    assert np.array_equal(stored([[0], [1]], 4), cert.safety([[0], [1]], 4))


def test_a_map_with_a_state_of_the_users_own():
    cert = sg.certify(press, Lamp(), RESPONSE, episodes=1500, n_jobs=1, state=lambda lit: 10.0 * lit)
    assert cert.safety([[10], [0]]) == pytest.approx([responds(0, 0), responds(1, 0)], abs=0.06)


@pytest.mark.parametrize("term", ["reward", "1 - info['cost']", "env.lit"])
def test_what_only_steps_have(term):
    """Of steps 4 to 6, at least one is lit. No test matters at step 1, and each reads a step before."""
    spec = sg.Spec(f"eventually(prev({term}) > 0.5, after=5)", horizon=7)
    log = lamp_model().log
    info = {"cost": log.info["cost"], "env.lit": log.rewards}
    model = sg.fit(sg.Transitions(log.states * 0, log.actions, log.states * 0, rewards=log.rewards, info=info))
    assert model.evaluate(press, spec)([0]) == pytest.approx([1 - (1 - HIGH) ** 3], abs=0.03)


def test_the_change_of_an_action():
    """Under u = -x/2, the second action differs from the first by (x/2 - noise)/2."""
    states = np.linspace(-0.8, 0.8, 5)[:, None]
    spec = sg.Spec("always(abs(action[0] - prev(action[0])) <= 0.15)", horizon=2)
    truth = ndtr((states[:, 0] / 2 + 0.3) / SIGMA) - ndtr((states[:, 0] / 2 - 0.3) / SIGMA)
    assert walk_model().evaluate(lambda x: -x / 2, spec)(states) == pytest.approx(truth, abs=0.04)


@pytest.mark.parametrize(
    ("formula", "holds"),
    [
        ("eventually(always(abs(x[0]) < 0.5), within=10)", lambda x: (abs(x[10:]) < 0.5).all(axis=0)),
        (
            "eventually(x[0] > 0.4 and eventually(x[0] < -0.4 and step >= 15))",
            lambda x: (np.logical_or.accumulate(x > 0.4) & (x < -0.4))[15:].any(axis=0),
        ),
    ],
)
def test_a_long_horizon_against_plain_simulation(formula, holds):
    starts = np.array([-0.9, 0.0, 0.9])
    rng = np.random.default_rng(1)
    trace = [np.repeat(starts[:, None], 4000, axis=1)]
    for _ in range(30):
        trace.append(0.6 * trace[-1] + SIGMA * rng.normal(size=(3, 4000)))
    safety = walk_model().evaluate(lambda x: -0.4 * x, sg.Spec(formula, horizon=30), quick=True)
    assert safety(starts[:, None]) == pytest.approx(holds(np.array(trace)).mean(axis=1), abs=0.05)


def test_a_state_that_breaks_the_formula_has_failed_at_any_step():
    safety = walk_model().evaluate(still, sg.Spec("always(abs(x[0]) <= 1 and abs(action[0]) <= 1)", horizon=4))
    assert safety([[1.2], [1.0]], step=3) == pytest.approx([0, 0.5], abs=0.04)
    assert safety([[1.2], [0.9]], step=4).tolist() == [0, 1]


def test_the_best_policy_and_the_shield_keep_count():
    """Any policy that spends its four presses is best, and one that always presses fails."""
    truth = sum(binom.pmf(lit, 4, HIGH) * binom.sf(3 - lit, 4, LOW) for lit in range(5))
    best = lamp_model().maximize(THRIFTY)
    assert best.safety([0]) == pytest.approx([truth], abs=0.04)
    options = {"episodes": 600, "confidence": 0.999, "n_jobs": 1, "estimate": False}
    cert = sg.certify(pickle.loads(pickle.dumps(best.policy)), Lamp(), THRIFTY, **options)
    assert cert.lower < truth < cert.upper

    shield = sg.Shield(Lamp(), lamp_model(), THRIFTY, min_safety=truth - 0.05)
    wins = 0
    for seed in range(200):
        shield.reset(seed=seed)
        steps = [shield.step(1) for _ in range(8)]
        wins += sum(step[1] for step in steps) >= 4 and sum(step[4]["applied_action"] for step in steps) <= 4
    assert wins / 200 > truth - 0.15


def test_the_best_policy_for_a_sequence_of_continuous_states():
    """At 0 it must go right first and left afterwards, which no policy of the state alone does."""
    spec = sg.Spec("eventually(x[0] > 0.6 and eventually(x[0] < -0.6))", horizon=7)
    policy = walk_model().maximize(spec, actions=[-0.45, 0.45]).policy
    rng = np.random.default_rng(0)
    memory = {}
    trace = [np.zeros((2000, 1))]
    plain = [np.zeros((2000, 1))]
    for step in range(7):
        noise = SIGMA * rng.normal(size=(2000, 1))
        trace.append(trace[-1] + policy.act(Frame(trace[-1], policy.layout, step), rng, memory) + noise)
        plain.append(plain[-1] + np.where(np.max(plain, axis=0) > 0.6, -0.45, 0.45) + noise)
    won, by_rule = (
        (np.logical_or.accumulate(x > 0.6) & (x < -0.6)).any(axis=0).mean() for x in np.array([trace, plain])
    )
    assert won > by_rule - 0.05


@pytest.mark.parametrize("memory", [[1.0], np.zeros((3, 2)), np.zeros((2, 5)), "none"])
def test_a_memory_of_another_shape_is_refused(memory):
    with pytest.raises(ArgumentError, match=r"reading\.memory"):
        lamp_model().evaluate(press, RESPONSE)([[0], [1]], 3, memory=memory)


def test_what_cannot_follow_a_formula_says_so():
    with pytest.raises(SpecError, match="no policy"):
        sg.survey(lamp_model().log, None, THRIFTY)
    with pytest.raises(SpecError, match="default method"):
        sg.fit(walk_log(100), method=sg.Classic()).evaluate(still, RESPONSE)
