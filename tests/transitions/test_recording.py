import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from safegym import RecordTransitions, Transitions
from safegym.errors import DataError
from safegym.transitions.recording.callback import RecordingCallback
from tests.oracles.logs import Walk, assert_same, assert_same_steps


def ppo(env):
    return PPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1, seed=0, policy_kwargs={"net_arch": [2]})


def td3(env):
    return TD3("MlpPolicy", env, learning_starts=60, buffer_size=200, seed=0, policy_kwargs={"net_arch": [2]})


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_wrapper_copies_and_never_records_a_reset(tmp_path, mode):
    walk = Walk(reuse=True)
    env = RecordTransitions(walk, path=tmp_path / "log.npz")
    envs = gym.vector.SyncVectorEnv([lambda: gym.wrappers.NormalizeObservation(env)], autoreset_mode=mode)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(60):
        envs.step(envs.action_space.sample())
    envs.close()
    log = Transitions.load(tmp_path / "log.npz")
    assert_same_steps(log, walk.steps)
    assert log.info["cost"].tolist() == (0.7 * log.terminated).tolist()
    assert len(log.episodes()) == (log.states[:, 1] == 0).sum()


def test_an_early_reset_truncates_and_a_divergence_terminates():
    env = RecordTransitions(Walk())
    with pytest.raises(DataError, match="no step"):
        _ = env.log
    env.reset(seed=0)
    env.step([2])
    env.reset()
    env.unwrapped.x[0] = np.nan
    env.step([2])
    env.step([2])
    assert (env.log.truncated.tolist(), env.log.diverged.tolist()) == ([True, False], [False, True])


def test_sparse_and_odd_info():
    class Noisy(gym.Wrapper):
        infos = iter([{"odd": 1, "object": None}, {"odd": [1, 2], "hit": {"wall": True}, "mode": "up", "at": (1, 2)}])

        def step(self, action):
            return *self.env.step(action)[:4], next(self.infos)

    env = RecordTransitions(Noisy(Walk()))
    env.reset(seed=0)
    env.step([2])
    env.step([2])
    np.testing.assert_equal(env.log.info, {"hit/wall": [np.nan, 1], "mode": ["", "up"], "at": [[np.nan] * 2, [1, 2]]})


def test_the_wrapped_env_can_be_made_again_from_its_spec():
    env = gym.make(RecordTransitions(gym.make("safegym:safegym/CWH-v0")).spec)
    env.reset(seed=0)
    env.step(env.action_space.sample())
    assert env.log.layout.names == env.unwrapped.state_names


@pytest.mark.parametrize("make", [ppo, td3])
@pytest.mark.parametrize("wrap", [lambda venv: venv, lambda venv: VecNormalize(VecFrameStack(venv, 3), clip_obs=1.0)])
def test_the_callback_records_raw_observations_and_applied_actions(tmp_path, make, wrap):
    walks = [Walk(crash=1000.0), Walk(crash=1000.0)]
    for walk in walks:
        walk.action_space = gym.spaces.Box(4.0, 6.0, (1,), np.float32)  # PPO's first actions are all clipped to it
    base = DummyVecEnv([lambda walk=walk: walk for walk in walks])
    callback = RecordingCallback(path=tmp_path / "log.npz")
    make(wrap(base)).learn(64, callback=callback)
    log = Transitions.load(tmp_path / "log.npz")
    assert_same_steps(log, walks[0].steps + walks[1].steps)
    assert log.next_states.max() > 1000
    assert (list(log.info), log.partial) == (["cost"], ())
    base.step(np.full((2, 1), 4.0))
    assert_same(callback.log, log)


def test_the_callback_across_runs_beside_other_callbacks():
    walk = Walk()
    model = ppo(VecNormalize(DummyVecEnv([lambda: walk])))
    evaluation = EvalCallback(VecNormalize(DummyVecEnv([Walk])), eval_freq=20, warn=False, verbose=0)
    first = RecordingCallback()
    second = RecordingCallback()
    model.learn(32, callback=[first, evaluation])
    model.learn(32, callback=[first, second], reset_num_timesteps=False)
    assert_same_steps(first.log, walk.steps)
    assert (first.log.partial, len(first.log.episodes())) == ((), 11)
    assert (len(second.log), second.log.partial) == (32, (0,))


def test_the_callback_with_envs_in_other_processes():
    venv = VecNormalize(SubprocVecEnv([Walk], start_method="fork"))
    callback = RecordingCallback()
    ppo(venv).learn(32, callback=callback)
    assert_same_steps(callback.log, venv.get_attr("steps")[0])
    venv.close()


class Reusing(gym.Env):
    """Counts to 3, and keeps one dict of observations and one nested info for good."""

    observation_space = gym.spaces.Dict(count=gym.spaces.Box(0, 9, (1,)))
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.observation = {"count": np.zeros(1, np.float32)}
        self.info = {"hit": {"wall": np.zeros(1)}}

    def reset(self, *, seed=None, options=None):
        self.observation["count"][:] = 0
        self.info["hit"]["wall"][:] = 0
        return self.observation, {}

    def step(self, action):
        self.observation["count"] += 1
        ended = bool(self.observation["count"][0] == 3)
        self.info["hit"]["wall"][:] = ended
        return self.observation, 0.0, ended, False, self.info


@pytest.mark.parametrize("vector", [DummyVecEnv, lambda makers: SubprocVecEnv(makers, start_method="fork")])
def test_the_callback_copies_a_final_step_before_the_reset_overwrites_it(vector):
    venv = vector([Reusing, Reusing])
    callback = RecordingCallback()
    PPO("MultiInputPolicy", venv, n_steps=6, batch_size=12, n_epochs=1).learn(12, callback=callback)
    venv.close()
    log = callback.log
    assert [log.next_states[rows, 0].tolist() for rows in log.episodes()] == [[1, 2, 3]] * 4
    assert log.info["hit/wall"][:, 0].tolist() == log.terminated.tolist() == ([0] * 4 + [1] * 2) * 2


def test_a_replay_buffer_whose_final_observations_were_overwritten():
    model = td3(Walk(reuse=True)).learn(40)
    with pytest.raises(DataError, match="reuses its array"):
        Transitions.load(model)
    log = Transitions.load(model, ends="truncated")
    assert (log.next_states[:, 1] == log.states[:, 1] + 1).all()
