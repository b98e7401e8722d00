"""Functions, objects with ``predict``, and things that are no agent."""

import numpy as np
import pytest
from gymnasium import spaces

from safegym.errors import ArgumentError, PolicyError
from safegym.frames import Frame, Layout
from safegym.policies import TimeVarying, as_policy

LINE = Layout.of(spaces.Box(-9, 9, (1,)))
CHOICE = Layout.of(spaces.Discrete(2))


def run(policy, states, layout=LINE, memory=None):
    frame = Frame(np.array(states, float).reshape(-1, 1), LINE, step=int(bool(memory)))
    return policy.actions(frame, layout, np.random.default_rng(0), {} if memory is None else memory).ravel().tolist()


class Adder:
    """Keeps a running sum in its state, with the batch on the second axis as SB3's LSTM has it."""

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        assert episode_start.all() == (state is None)
        total = observation.T + (0 if state is None else state[0])
        return total.T, (total,)


class OneCoin:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def predict(self, observation, deterministic=False):
        return np.full(len(observation), 0 if deterministic else self.rng.integers(2)), None


def test_functions():
    assert run(as_policy(lambda x: -x), [1, 2]) == [-1, -2]
    assert as_policy(TimeVarying(lambda x, step: x + step))([[1.0]], 3).tolist() == [[4]]
    assert as_policy(lambda x: x["a"] + x["b"][:, 1])({"a": np.ones(2), "b": np.eye(2)}).tolist() == [1, 2]


def test_an_empty_batch_never_reaches_the_agent():
    assert run(as_policy(lambda x: x[0]), []) == []


def test_an_object_that_makes_its_own_policy():
    class Solution:
        def as_policy(self):
            return TimeVarying(lambda x, step: 2 * x)

    assert run(as_policy(Solution()), [1]) == [2]


def test_a_predictors_state_follows_its_episode():
    policy = as_policy(Adder().predict)
    memory = {}
    policy.check(LINE, LINE)
    assert policy.remembers
    assert run(policy, [1, 2, 3], memory=memory) == [1, 2, 3]
    assert run(policy, [1, 1], memory={key: value[[0, 2]] for key, value in memory.items()}) == [2, 4]


def test_a_predictor_cannot_share_a_coin_across_episodes():
    assert sum(run(as_policy(OneCoin()), [0] * 200, CHOICE)) == 0
    assert 70 < sum(run(as_policy(OneCoin(), deterministic=False), [0] * 200, CHOICE)) < 130


def test_a_predictor_that_returns_actions_alone():
    class Classifier:
        def predict(self, x):
            return x[:, 0] > 0

    assert run(as_policy(Classifier()), [-1, 1], CHOICE) == [0, 1]


@pytest.mark.parametrize(
    ("function", "layout", "message"),
    [
        (lambda x: 0, CHOICE, "batch"),
        (lambda x: x[:, 0] / 2, CHOICE, "whole numbers"),
        (lambda x: x * np.nan, LINE, "NaN"),
        (lambda x: (x, None), LINE, "model itself"),
    ],
)
def test_wrong_actions(function, layout, message):
    with pytest.raises(PolicyError, match=message):
        run(as_policy(function), [1, 2], layout)


@pytest.mark.parametrize("agent", [None, 3, {"a": 1}, Adder])
def test_things_that_are_no_agent(agent):
    with pytest.raises(PolicyError, match="Give"):
        as_policy(agent)


@pytest.mark.parametrize("options", [{"vecnormalize": "stats.pkl"}, {"frame_stack": 2}, {"trust": "false"}])
def test_an_option_that_would_be_ignored_or_misread_is_refused(options):
    with pytest.raises(ArgumentError):
        as_policy(lambda x: x, **options)
