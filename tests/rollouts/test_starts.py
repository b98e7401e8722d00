"""``starts=`` puts an environment in the requested initial states, or raises."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import FrameStackObservation

import safegym as sg
from tests.oracles.toys import Walk


def first_step(env, starts, **options):
    return sg.collect(env, steps=40, episode_length=1, starts=starts, **options)


@pytest.mark.parametrize(
    ("name", "start", "observed"),
    [
        ("CartPole-v1", [1, 0.5, 0.1, 0], None),
        ("MountainCar-v0", [0.3, 0.01], None),
        ("MountainCarContinuous-v0", [0.3, 0.01], None),
        ("Pendulum-v1", [0.6, 0.8, 2], None),
        ("Pendulum-v1", [np.pi / 2, 2], [0, 1, 2]),
        ("Acrobot-v1", [0, np.pi / 2, 1, 2], [1, 0, 0, 1, 1, 2]),
        ("FrozenLake-v1", 14, [14]),
    ],
)
def test_stock_envs_start_where_asked(name, start, observed):
    for env in (name, gym.make(name)):
        assert first_step(env, start).states == pytest.approx(np.tile(observed or start, (40, 1)), abs=1e-6)


def test_the_dynamics_go_on_from_the_start():
    for env in ("CartPole-v1", gym.make("CartPole-v1")):
        assert first_step(env, [1, 0.5, 0, 0]).next_states[:, 0] == pytest.approx(1 + 0.02 * 0.5)


def test_wrappers_see_the_start():
    log = first_step(FrameStackObservation(gym.make("CartPole-v1"), 2), [1, 0, 0, 0])
    assert log.states[0].tolist() == [1, 0, 0, 0] * 2


def test_an_env_that_ignores_the_start_is_refused_and_a_setter_fixes_it():
    def set_state(env, state):
        env.x = state
        return env.x

    with pytest.raises(sg.SafeGymError, match="set_state"):
        first_step(Walk(), [7.0])
    log = first_step(Walk(), [7.0], set_state=set_state)
    assert np.abs(log.next_states - 7 - log.actions).max() < 0.5


@pytest.mark.parametrize(
    "sampler",
    [
        lambda count, rng: rng.uniform(5, 6, (count, 2)),
        lambda rng, count: rng.uniform(5, 6, (count, 2)),
        lambda rng: rng.uniform(5, 6, 2),
        sg.Box([5, 5], [6, 6]),
        gym.spaces.Box(5, 6, (2,)),
    ],
)
def test_samplers_and_boxes(sampler):
    states = first_step("safegym/Integrator-v0", sampler).states
    assert len(np.unique(states)) == 80
    assert np.abs(states - 5.5).max() <= 0.5


@pytest.mark.parametrize(
    ("env", "starts", "message"),
    [
        ("CartPole-v1", [1, 2], "2 numbers"),
        ("safegym/CWH-v0", [1, 2], "4 numbers"),
        ("safegym/CWH-v0", sg.Box(0, np.inf), "unbounded"),
        ("Pendulum-v1", [1, 1, 0], "no one angle"),
        ("FrozenLake-v1", 99, "not in Discrete"),
        ("Blackjack-v1", [1, 1, 1], "set_state"),
    ],
)
def test_bad_starts_name_the_cause(env, starts, message):
    with pytest.raises(sg.SafeGymError, match=message):
        first_step(env, starts)


def test_a_box_of_whole_numbers_draws_each_of_them():
    class Board(gym.Env):
        observation_space = gym.spaces.Box(0, 4, (2,), int)
        action_space = gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.arange(5)[options["state"]], {}

    spec = sg.ReachAvoid("x[0] != 4", horizon=0)
    cert = sg.certify(lambda x: x[:, 0] * 0, Board, spec, starts=Board.observation_space, estimate=False)
    assert cert.failures == pytest.approx(200, abs=45)


def test_a_wrapper_that_moves_the_start_is_refused():
    class Heavier(gym.Wrapper):
        def reset(self, **options):
            observation, info = self.env.reset(**options)
            self.unwrapped.gravity = 20.0
            return observation, info

    class Upright(gym.Wrapper):
        def reset(self, **options):
            info = self.env.reset(**options)[1]
            self.unwrapped.state = np.zeros(4)
            return np.zeros(4, np.float32), info

    arguments = lambda x: x[:, 2] > 0, "CartPole-v1", sg.ReachAvoid("not terminated", horizon=1)
    options = {"starts": [2.39, 3, 0, 0], "episodes": 5, "estimate": False}
    assert sg.certify(*arguments, wrappers=Heavier, **options).failures == 5
    with pytest.raises(sg.SafeGymError, match="moved CartPoleEnv"):
        sg.certify(*arguments, wrappers=Upright, **options)
