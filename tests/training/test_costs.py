"""The cost signal, and what the algorithm is given for it."""

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback

import safegym as sg


class Script(gymnasium.Env):
    """Observes a given sequence, whatever the actions, and is truncated at its end."""

    observation_space = gymnasium.spaces.Box(-9, 9, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, values):
        self.values = values

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.index = 0
        return np.array([self.values[0]], float), {}

    def step(self, action):
        self.index += 1
        return np.array([self.values[self.index]], float), 1.0, False, self.index == len(self.values) - 1, {"cost": 7}


def play(env):
    env.reset(seed=0)
    return [env.step(0)[4] for _ in env.unwrapped.values[1:]]


def test_the_cost_is_one_at_the_first_violation_and_the_episode_goes_on():
    infos = play(sg.SpecCost(Script([0, 0, 2, 2, 0, 2]), sg.ReachAvoid("x[0] < 1", horizon=5)))
    assert [info["cost"] for info in infos] == [0, 1, 0, 0, 0]
    assert [info["outcome"] for info in infos[:2]] == ["open", "failure"]
    assert infos[0]["env_cost"] == 7


FORMULAS = [
    "always(implies(x[0] > 1, eventually(x[0] < 1, within=2)), within=4)",
    "always(abs(x[0] - prev(x[0])) < 2)",
    "eventually(x[0] == 2, after=4, within=5)",
    "until(x[0] < 2, x[0] == 0 and step > 3)",
    "always(total(x[0]) < 7)",
    "always(x[0] < 2, within=9)",
]


@settings(max_examples=25)
@given(st.lists(st.integers(0, 2), min_size=9, max_size=9), st.sampled_from(FORMULAS))
def test_an_episodes_cost_is_whether_a_certificate_would_count_it_against_the_agent(values, formula):
    spec = sg.Spec(formula, 9 if "within=9" in formula else 7)
    log = sg.Transitions(np.c_[values[:-1]], np.zeros((8, 1)), np.c_[values[1:]], episode=np.zeros(8, int))
    succeeded = sg.certify_log(log, spec, independent=True).successes
    assert sum(info["cost"] for info in play(sg.SpecCost(Script(values), spec))) == 1 - succeeded


def test_the_wrapper_can_show_the_memory():
    env = sg.SpecCost(Script([0, 1, 2]), sg.ReachAvoid("total(x[0]) < 9", horizon=4), memory_width=1)
    env.reset()
    env.step(0)
    assert env.step(0)[0]["spec_memory"].tolist() == [3, 0.5]


@pytest.mark.parametrize(
    ("spec", "needs"),
    [
        (sg.recipes.lunar_lander(engines_off=True), False),
        (sg.Spec("eventually(x[0] > 1)", 9), False),
        (sg.Spec({"a": "eventually(x[0] > 1)", "b": "eventually(x[0] < 0)"}, 9), True),
        (sg.Spec("always(x[0] <= prev(x[0]))", 9), True),
        (sg.Spec("always(implies(x[0] > 1, eventually(x[0] < 0, within=3)))", 9), True),
        (sg.ReachAvoid("total(reward) < 1", horizon=9), True),
    ],
)
def test_which_specs_need_their_memory_shown(spec, needs):
    assert spec.needs_memory == needs


class Choice(gymnasium.Env):
    """Each of ten steps costs 1. Action 1 is unsafe and, with ``ends``, terminates the episode."""

    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, ends=True):
        self.ends = ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return int(action), -1.0, self.ends and bool(action), False, {}


SAFE = sg.ReachAvoid("x[0] == 0", horizon=10)
BRIEF = {"max_episodes": 200, "threshold": 0.8, "n_jobs": 1}


class Rewards(BaseCallback):
    def __init__(self):
        super().__init__()
        self.failing = []

    def _on_step(self):
        env = self.training_env.unwrapped
        for row in np.flatnonzero(env.costs):
            self.failing.append((self.locals["infos"][row]["episode"]["l"], env.rewards[row]))
        return True


def test_ending_early_by_failure_forfeits_the_remaining_steps():
    watch = Rewards()
    options = {"n_steps": 512, "batch_size": 512, "n_epochs": 1, "gamma": 1.0, "n_envs": 4}
    sg.train(PPO, Choice, SAFE, steps=2048, callback=watch, **options, **BRIEF)
    lengths, rewards = np.array(watch.failing[-100:]).T
    np.testing.assert_allclose(rewards, -1 - (10 - lengths), rtol=0.15)


def test_replay_holds_the_current_multiplier_for_every_stored_step():
    class Audit(BaseCallback):
        multipliers = set()

        def _on_step(self):
            buffer = self.model.replay_buffer
            multiplier = self.training_env.unwrapped.multiplier
            size = buffer.size()
            # Each episode has one step, so an unsafe one costs exactly 1.
            expected = -1 - multiplier * buffer.actions[:size, :, 0]
            np.testing.assert_allclose(buffer.rewards[:size], expected, rtol=1e-5)
            self.multipliers.add(multiplier)
            return True

    spec = sg.ReachAvoid("x[0] == 0", horizon=1)
    options = {"learning_starts": 10_000, "buffer_size": 100}
    sg.train(DQN, lambda: Choice(ends=False), spec, steps=300, callback=Audit(), **options, **BRIEF)
    assert len(Audit.multipliers) > 3
