"""``collect`` logs real transitions from every form of environment."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from gymnasium.wrappers.vector import RecordEpisodeStatistics, TransformReward
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecNormalize

import safegym as sg
from tests.oracles.toys import Hazard, Walk, idle


def hazard():
    return TimeLimit(Hazard(risk=0.3), 4)


class Opaque(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


SOURCES = {
    "instance": hazard,
    "function": lambda: hazard,
    "sync": lambda: SyncVectorEnv([hazard] * 3),
    "statistics": lambda: RecordEpisodeStatistics(SyncVectorEnv([hazard] * 3)),
    "async": lambda: AsyncVectorEnv([hazard] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
    "sb3": lambda: DummyVecEnv([hazard] * 3),
    "sb3, subprocesses": lambda: SubprocVecEnv([hazard] * 2, "fork"),
    "sb3, normalised": lambda: VecNormalize(DummyVecEnv([hazard] * 3), norm_obs=False),
    **{
        mode.name: lambda mode=mode: gym.vector.VectorWrapper(SyncVectorEnv([hazard] * 3, autoreset_mode=mode))
        for mode in AutoresetMode
    },
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_kind_of_env_gives_real_transitions(source):
    env = SOURCES[source]()
    log = sg.collect(env, idle, steps=1200)
    crashed = log.next_states[:, 1] == 1
    time = log.next_states[:, 0]
    assert len(log) == 1200
    assert (time == log.states[:, 0] + 1).all()
    assert (log.terminated == crashed).all()
    assert (log.truncated == (time == 4))[:-1][~crashed[:-1]].all()
    assert (log.info["cost"] == 0.7 * crashed).all()
    assert (log.rewards == 1).all()
    assert (np.diff(log.episode) == (log.terminated | log.truncated)[:-1]).all()
    assert crashed.mean() == pytest.approx(0.3, abs=0.05)
    getattr(env, "close", int)()


def test_a_vector_wrapper_is_not_lost():
    with pytest.raises(sg.SafeGymError, match="Opaque"):
        sg.collect(Opaque(DummyVecEnv([hazard])), steps=5)
    env = TransformReward(SyncVectorEnv([hazard] * 2), lambda reward: 3 * reward)
    assert (sg.collect(env, idle, steps=20).rewards == 3).all()


def test_states_that_the_env_changes_in_place_are_copied():
    log = sg.collect(TimeLimit(Walk(), 10), steps=2000)
    assert np.std(log.next_states - log.states - log.actions) == pytest.approx(0.1, rel=0.08)


def test_an_env_that_never_ends_is_cut_and_marked():
    log = sg.collect(Walk(), steps=50)
    assert log.truncated.tolist() == [False] * 49 + [True]


def test_seeds_share_no_noise_with_each_other_or_with_certify():
    starts = [sg.collect("CartPole-v1", steps=300, episode_length=1, seed=seed).states for seed in (0, 0, 1)]
    cert = sg.certify(idle, "CartPole-v1", sg.ReachAvoid("True", horizon=1), episodes=300, seed=0, estimate=False)
    assert np.array_equal(starts[0], starts[1])
    assert len(np.unique(np.vstack([starts[0], starts[2], cert.live.evidence.starts]), axis=0)) == 900


def test_random_actions_mix_into_a_policy():
    log = sg.collect("safegym/Integrator-v0", lambda x: np.full(len(x), 0.5), steps=5000, explore=0.3)
    random = log.actions[log.actions != 0.5]
    assert len(random) / 5000 == pytest.approx(0.3, abs=0.03)
    assert (random.mean(), random.var()) == pytest.approx((0, 1 / 3), abs=0.04)


def test_random_actions_lie_in_any_space():
    class Picky(Hazard):
        action_space = spaces.Dict(
            a=spaces.Discrete(3, start=-1),
            b=spaces.Box(np.array([-np.inf, 2, -np.inf]), np.array([np.inf, np.inf, -2]), dtype=np.float64),
            c=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 4])]),
        )

        def step(self, action):
            assert action in self.action_space
            return super().step(0)

    log = sg.collect(Picky(finish_at=3), steps=200)
    assert [len(np.unique(column)) for column in log.actions.T] == [3, 200, 200, 200, 2, 2, 2, 4]


def test_starts_from_a_box_as_the_thesis_samples_them():
    log = sg.collect("safegym/Integrator-v0", steps=1024, starts=sg.Box(-1.1, 1.1), episode_length=1)
    assert len(np.unique(log.episode)) == 1024
    assert 1.09 < np.abs(log.states).max() <= 1.1


def test_a_log_past_the_limit_is_refused_at_once():
    with pytest.raises(sg.SafeGymError, match="Collect at most"):
        sg.collect("CartPole-v1", steps=1e12)


def test_a_misspelt_option_is_refused_by_name():
    with pytest.raises(sg.SafeGymError, match="no option episode_lenght="):
        sg.collect("CartPole-v1", steps=5, episode_lenght=1)


def test_a_vector_env_needs_only_its_single_spaces():
    env = gym.make_vec("CartPole-v1", 4)
    del env.observation_space
    assert sg.collect(env, steps=20).layout.names[2] == "pole_angle"
