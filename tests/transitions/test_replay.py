import os
import pickle

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, TD3, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from safegym.errors import DataError
from safegym.transitions import Transitions
from tests.oracles.logs import Walk, as_steps, assert_same, assert_same_steps

UNTRAINED = {"learning_starts": 10**6, "seed": 0, "policy_kwargs": {"net_arch": [2]}}
SHARED = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}


def filled(steps=100, envs=2, crash=0.0, wrap=lambda venv: venv, **options):
    walks = [Walk(crash) for _ in range(envs)]
    venv = wrap(DummyVecEnv([lambda walk=walk: walk for walk in walks]))
    return TD3("MlpPolicy", venv, **{"buffer_size": 5000, **UNTRAINED, **options}).learn(steps * envs), walks


@pytest.fixture
def saved(tmp_path):
    def saved(model):
        model.save_replay_buffer(tmp_path / "buffer.pkl")
        return tmp_path / "buffer.pkl"

    return saved


@pytest.mark.parametrize("rows", [1000, 100, 37])
def test_real_actions_real_terminations_real_order(saved, rows):
    model, walks = filled(buffer_size=2 * rows)
    log = Transitions.load(saved(model))
    assert_same_steps(log, [step for walk in walks for step in walk.steps[-rows:]])
    assert log.terminated.any() and log.truncated.any()
    for episode in log.episodes():
        assert log.states[episode, 1].tolist() == list(range(len(episode)))
    for source, options in (model, {}), (model.replay_buffer, {}), (saved(model), {"trust": True}):
        assert_same(Transitions.load(source, **options), log)


def test_a_second_run_of_training_starts_a_new_episode():
    model, _ = filled(steps=3, envs=1)
    log = Transitions.load(model.learn(2))
    assert (log.episode.tolist(), log.truncated.tolist()) == ([0, 0, 0, 1, 1], [0, 0, 1, 0, 0])


@pytest.mark.parametrize("rows", [1000, 37])
def test_overwritten_final_observations(saved, rows):
    model, (walk,) = filled(envs=1, buffer_size=rows, **SHARED)
    steps = np.array(walk.steps[-(rows - 1) :])
    ended = steps[:, -2:].any(axis=1)
    with pytest.raises(DataError, match=f"optimize_memory_usage.*{ended[:-1].sum()} episodes"):
        Transitions.load(saved(model))
    log = Transitions.load(saved(model), ends="terminated")
    assert log.terminated.tolist() == ended.tolist()
    np.testing.assert_allclose(as_steps(log)[~log.diverged, :6], steps[~log.diverged, :6], rtol=1e-5)
    log = Transitions.load(saved(model), ends="truncated")
    assert not log.terminated.any()
    assert (log.next_states[:, 1] == log.states[:, 1] + 1).all()


def test_ends_of_unknown_kind():
    model, _ = filled(replay_buffer_kwargs={"handle_timeout_termination": False})
    with pytest.raises(DataError, match="handle_timeout_termination"):
        Transitions.load(model)


def test_observations_under_vecnormalize_are_raw(saved):
    model, walks = filled(wrap=VecNormalize)
    for source in model, saved(model):
        assert_same_steps(Transitions.load(source), walks[0].steps + walks[1].steps)


@pytest.mark.parametrize(("clip", "rows"), [(10.0, 1000), (5.0, 1000), (10.0, 37)])
def test_clipped_final_observations(saved, clip, rows):
    model, _ = filled(crash=1000.0, wrap=lambda venv: VecNormalize(venv, clip_obs=clip), buffer_size=2 * rows)
    for source in model, saved(model):
        with pytest.raises(DataError, match="VecNormalize"):
            Transitions.load(source)
        options = {}
        if source is not model and rows == 37:  # a wrapped buffer alone cannot prove the clip
            with pytest.raises(DataError, match="clip_obs=10, or clip_obs=inf"):
                Transitions.load(source, ends="terminated")
            options = {"clip_obs": clip}
        log = Transitions.load(source, ends="terminated", **options)
        assert log.diverged.any()
        assert log.diverged.tolist() == (log.states[:, 0] + log.actions[:, 0] >= 24).tolist()


def test_the_clip_is_taken_from_statistics_beside_the_buffer(saved, tmp_path):
    model, _ = filled(crash=1000.0, wrap=lambda venv: VecNormalize(venv, clip_obs=2.0), buffer_size=74)
    model.get_env().save(tmp_path / "rl_model_vecnormalize_200_steps.pkl")
    log = Transitions.load(saved(model), ends="terminated")
    assert set(log.diverged[log.states[:, 0] + log.actions[:, 0] >= 24]) == {True}
    assert not Transitions.load(saved(model), clip_obs="inf").diverged.any()


def test_clipping_under_frozen_statistics():
    model, _ = filled(wrap=lambda venv: VecNormalize(venv, training=False))
    with pytest.raises(DataError, match="VecNormalize"):
        Transitions.load(model)


@pytest.mark.parametrize("rows", [1000, 37])
def test_a_real_crash_is_not_taken_for_clipping(saved, rows):
    model, walks = filled(crash=1000.0, buffer_size=2 * rows)
    assert_same_steps(Transitions.load(saved(model)), walks[0].steps[-rows:] + walks[1].steps[-rows:])


def test_a_long_tail_in_a_wrapped_buffer_is_not_taken_for_clipping(saved):
    model = DQN("MlpPolicy", make_vec_env("CartPole-v1", 4, seed=1), buffer_size=5000, **UNTRAINED | {"seed": 1})
    log = Transitions.load(saved(model.learn(8000)))
    assert (len(log), log.diverged.any()) == (5000, False)


def test_discrete_spaces(saved):
    model = DQN("MlpPolicy", gym.make("FrozenLake-v1", is_slippery=False), buffer_size=100, **UNTRAINED).learn(60)
    log = Transitions.load(saved(model))
    table = gym.make("FrozenLake-v1", is_slippery=False).unwrapped.P
    for state, action, following, ended in zip(log.states, log.actions, log.next_states, log.terminated, strict=True):
        assert table[state[0]][action[0]][0][1::2] == (following[0], ended)
    assert (str(log.layout), str(log.action_layout)) == ("Discrete(16)", "Discrete(4)")


def test_her_and_dict_observations(saved):
    options = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"copy_info_dict": True}}
    model = DQN("MultiInputPolicy", BitFlippingEnv(4), buffer_size=100, **options, **UNTRAINED).learn(40)
    log = Transitions.load(saved(model))
    flipped = log.layout.unflatten(log.states)["observation"] != log.layout.unflatten(log.next_states)["observation"]
    np.testing.assert_array_equal(flipped, np.eye(4)[log.actions[:, 0]])


def test_no_code_from_the_file_runs_unless_trusted(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    buffer = filled(steps=5)[0].replay_buffer
    buffer.extra = MakesFolder()
    (tmp_path / "buffer.pkl").write_bytes(pickle.dumps(buffer))
    (tmp_path / "other.pkl").write_bytes(pickle.dumps(MakesFolder()))
    assert len(Transitions.load(tmp_path / "buffer.pkl")) == 10
    with pytest.raises(DataError, match="trust=True"):
        Transitions.load(tmp_path / "other.pkl")
    assert not (tmp_path / "ran").exists()
    Transitions.load(tmp_path / "buffer.pkl", trust=True)
    assert (tmp_path / "ran").exists()


def test_what_is_no_filled_buffer_is_named(tmp_path):
    with pytest.raises(DataError, match="empty"):
        Transitions.load(filled(steps=0)[0])
    model = PPO("MlpPolicy", Walk())
    with pytest.raises(DataError, match="RecordingCallback"):
        Transitions.load(model)
    model.save(tmp_path / "agent.zip")
    with pytest.raises(DataError, match="is a Stable-Baselines3 agent"):
        Transitions.load(tmp_path / "agent.zip")
