"""Telling from an off-policy agent's last two observations whether it was normalised, at every point of a run."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from safegym.errors import PolicyError
from safegym.frames import Frame, Layout
from safegym.policies import load_policy
from safegym.policies.sb3.inputs import Normalize
from safegym.policies.sb3.trace import Trace
from tests.policies.agents import Noise, make, saved


def trial_steps(env, episodes=8, first_seed=100):
    layout = Layout.of(env.observation_space)
    env.action_space.seed(1)
    for seed in range(first_seed, first_seed + episodes):
        before = None
        frame = Frame(layout.stack([env.reset(seed=seed)[0]]), layout)
        ended = False
        for _ in range(25):
            yield before, frame
            if ended:
                break
            observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            before = frame
            frame = Frame(layout.stack([observation]), layout)
            ended = terminated or truncated


def refused(last, original, space, steps):
    trace = Trace(last, original, True, space)
    try:
        trace.require_raw("It")
        trace.require_raw_step("It", steps)
    except PolicyError:
        return True
    return False


def refusal_rates(build, count, length=300):
    """The share of stopping points at which a normalised agent is refused, and a plain one."""
    steps = list(trial_steps(build()))
    venv = VecNormalize(make_vec_env(build, count, seed=0))
    venv.action_space.seed(0)
    venv.reset()
    results = []
    for _ in range(length):
        earlier = venv.get_original_obs()
        normalised, *_ = venv.step(np.array([venv.action_space.sample() for _ in range(count)]))
        raw = venv.get_original_obs()
        space = venv.observation_space
        results.append([refused(normalised, raw, space, steps), refused(raw, earlier, space, steps)])
    return np.mean(results, axis=0)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "Acrobot-v1"])
def test_normalised_agents_are_caught_and_plain_ones_pass(env_id, count):
    caught, false_alarms = refusal_rates(lambda: gym.make(env_id), count)
    assert caught >= 0.95
    assert false_alarms == 0


@pytest.mark.parametrize("bound", [1, np.inf])
def test_observations_that_jump_raise_no_alarm(bound):
    assert refusal_rates(lambda: Noise(gym.spaces.Box(-bound, bound, (3,))), 1)[1] == 0


class Drift(gym.Env):
    """Slow and unbounded, so that the file alone shows nothing."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.01, 0.01, 2)
        return self.state.astype(np.float32), {}

    def step(self, action):
        self.state = self.state + self.np_random.uniform(0, 0.01, 2)
        return self.state.astype(np.float32), 0.0, False, False, {}


class Runaway(Drift):
    """Ends far from where the next episode starts."""

    def step(self, action):
        self.state = self.state + 20
        return self.state.astype(np.float32), 0.0, False, self.state[0] > 70, {}


class Cells(Drift):
    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.state = np.zeros(2)
        return self.state.astype(np.float32), {}

    def step(self, action):
        self.state[action] += 1
        return self.state.astype(np.float32), 0.0, self.state.max() >= 4, False, {}


def test_only_as_many_steps_are_played_as_clear_the_agent(tmp_path):
    steps = trial_steps(Drift())
    load_policy(saved(make("DQN", Drift()), tmp_path)).check_steps(steps)
    assert len(list(steps)) > 150  # of 200


@pytest.mark.parametrize(("episodes", "length"), [(1, 200), (2, 5), (60, 1)])
def test_too_few_steps_refuse_no_agent(episodes, length):
    """A cart that starts near rest hardly moves in its first steps, and this one is under way."""
    env = gym.make("CartPole-v1")
    steps = [pair for k in range(episodes) for pair in itertools.islice(trial_steps(env, 1, k), length + 1)]
    falling = np.float32([[0.02, 0.95, 0.16, -0.3]])
    assert not refused(falling + np.float32([0.019, 0.19, -0.006, -0.24]), falling, env.observation_space, steps)


def test_a_run_that_stops_at_a_reset_raises_no_alarm():
    env = gym.make("CartPole-v1")
    fallen = np.float32([[0.1, 1.2, -0.2, -1.9]])
    start = env.reset(seed=0)[0][None]
    assert not refused(start, fallen, env.observation_space, trial_steps(env))


def test_a_reset_that_looks_like_normalisation_needs_the_option(tmp_path):
    """From 60 to near 0 is what both a reset and a VecNormalize do here."""
    path = saved(make("DQN", Runaway()), tmp_path)
    with pytest.raises(PolicyError, match=r"may have been trained with VecNormalize.*vecnormalize=False"):
        load_policy(path).check_steps(trial_steps(Runaway()))
    assert load_policy(path, False).check_steps(trial_steps(Runaway())) is None


def test_a_suspect_file_does_not_adopt_statistics_that_do_not_match():
    space = gym.spaces.Box(-np.inf, np.inf, (1,))
    trace = Trace(np.float32([[0.5]]), np.float32([[-40.0]]), True, space)
    own = Normalize({None: np.array([-45.0])}, {None: np.array([10.0])}, 100.0)
    foreign = Normalize({None: np.array([20.0])}, {None: np.array([1.0])}, 100.0)
    assert trace.adopt(own, "agent.zip", "vecnormalize.pkl") is own
    with pytest.raises(PolicyError, match="does not match"):
        trace.adopt(foreign, "agent.zip", "vecnormalize.pkl")


def test_fractions_in_a_grid_show_normalisation():
    assert refusal_rates(Cells, 1).tolist() == [1, 0]


def test_trial_steps_reveal_what_the_file_cannot(tmp_path):
    path = saved(make("DQN", VecNormalize(make_vec_env(Drift))), tmp_path)
    with pytest.raises(PolicyError, match="VecNormalize"):
        load_policy(path).check_steps(trial_steps(Drift()))
    for policy in (load_policy(path, False), load_policy(saved(make("DQN", Drift()), tmp_path))):
        assert policy.check_steps(trial_steps(Drift())) is None


def test_a_zip_that_was_saved_again_without_its_last_observation_needs_the_option(tmp_path):
    model = make("DQN", VecNormalize(make_vec_env(Drift)))
    path = saved(type(model).load(saved(model, tmp_path), env=Drift()), tmp_path)
    with pytest.raises(PolicyError, match=r"discarded by load\(env=\).*vecnormalize=False"):
        load_policy(path)
    assert load_policy(path, False).steps == ()
