import json
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import safegym as sg
from safegym.errors import ArgumentError, PolicyError
from tests.policies.exports import BALANCE, linear, written


class Walk(gym.Env):
    """It starts uniformly in [0, 1], moves by the action, and ends after four steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-10, 10, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.random(1)
        self.steps = 0
        return self.state, {}

    def step(self, action):
        self.state = self.state + action
        self.steps += 1
        return self.state, 0.0, self.steps == 4, False, {}


def stay(x):
    return 0 * x


def jump(x):
    return 2.0 * (x < 0.3)


def test_each_agents_visits_have_their_closed_form():
    """From 30% of the starts, ``stay`` meets the difference at all four steps, and ``jump`` at only the first."""
    result = sg.agreement(stay, jump, Walk, episodes=400, budget=0.15)
    assert result.a.lower < 0.3 < result.a.upper and result.b.lower < 0.075 < result.b.upper < 0.12
    assert result.a.differing_steps == 4 * result.a.differing_episodes
    assert result.b.differing_steps == result.b.differing_episodes
    assert 0.3 < result.episode_upper < 0.42
    # Bounds that took the 1,600 steps for independent would be about 0.045 apart.
    assert result.a.upper - result.a.lower > 0.09
    assert (result.verdict, bool(result), result.a.largest_gap) == ("refuted", False, 2)


def test_two_functions_keep_the_batched_path():
    sizes = set()

    class Counted(sg.Equations):
        def step(self, states, actions, rng):
            sizes.add(len(states))
            return super().step(states, actions, rng)

    system = Counted(lambda x, u: x + u, [None], sg.Box([-1], [1]))
    sg.agreement(stay, jump, system, starts=sg.Box(0, 1), horizon=2, episodes=100)
    assert max(sizes) > 1


def test_the_tolerance_and_the_bound_where_nothing_differs():
    result = sg.agreement(stay, jump, Walk, episodes=50, tolerance=2, budget=0.2)
    assert (result.a.differing_steps, result.lower, result.verdict) == (0, 0, "certified")
    assert result.episode_upper == pytest.approx(1 - 0.025 ** (1 / 50))
    with pytest.raises(ArgumentError, match="tolerance"):
        sg.agreement(stay, jump, Walk, tolerance=-1)


def test_the_memory_of_either_agent_begins_anew_in_each_episode():
    class Late:
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return 0 * x + (self.calls == 4)

    result = sg.agreement(stay, Late(), Walk, episodes=20)
    assert (result.a.mean, result.b.mean) == (0.25, 0.25)


def test_both_see_the_same_noise_and_actions_are_compared_as_chosen():
    conditions = {"sensor_noise": 0.5, "action_noise": 0.5, "action_delay": 1}
    same = sg.agreement(jump, jump, Walk, episodes=20, **conditions)
    assert same.a.differing_steps == 0 and "Under" in str(same)
    # With a start of 1, only the noise can show a state below 0.3: P(Z < -1.4) = 0.081.
    options = {"starts": [1.0], "set_state": lambda env, state: setattr(env, "state", state) or state}
    noisy = sg.agreement(stay, jump, Walk, episodes=100, sensor_noise=0.5, **options)
    assert 0 < noisy.a.lower < 0.081 < noisy.a.upper


def test_a_function_of_a_flat_state_is_not_misread():
    with pytest.raises(PolicyError, match="batched=False"):
        sg.agreement(
            lambda x: x[:, 0] > 0, lambda state: int(state[:2].sum() > 0), "CartPole-v1", episodes=2, horizon=2
        )


def test_equal_agents_that_sample_agree(tmp_path):
    policy = sg.load_policy(written(linear(), tmp_path / "a.onnx"), actions="logits", deterministic=False)
    with ThreadPoolExecutor(1) as executor:
        result = sg.agreement(policy, policy, "CartPole-v1", episodes=20, horizon=10, executor=executor)
    assert result.a.differing_steps == result.b.differing_steps == 0
    assert "samples its actions" in str(result)


def test_the_command_saves_the_result_and_its_page(command, tmp_path):
    first = written(linear(), tmp_path / "a.onnx")
    second = written(linear(-BALANCE, shape=(1, 4)), tmp_path / "<b>.onnx")
    options = ["--env", "CartPole-v1", "--episodes", "20", "--horizon", "5", "--budget", "0.1"]
    files = ["--json", tmp_path / "result.json", "--report", tmp_path / "page.html"]
    command("agreement", first, f"{second} actions=logits", *options, *files)
    saved = json.loads((tmp_path / "result.json").read_text())
    assert (saved["format"], saved["version"], saved["verdict"]) == ("safegym agreement", 1, "refuted")
    assert saved["a"]["differing_steps"] == saved["b"]["differing_steps"] == 100
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "&lt;b&gt;.onnx" in page and "100 of 100" in page and "No plot" not in page
