import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given

from safegym.errors import DataError
from safegym.transitions import Transitions
from tests.oracles.logs import assert_same, logs

ARRAYS = {
    "observations": [0.0, 1, 5, 6, 7, 20, 21],
    "actions": [1, 2, 3, 4, 5, 6, 7],
    "rewards": [0.0] * 7,
    "terminals": [0, 1, 0, 0, 0, 0, 0],
    "timeouts": [0, 0, 0, 0, 1, 0, 0],
}


@pytest.fixture
def load(tmp_path):
    def load(arrays, **options):
        np.savez_compressed(tmp_path / "log.npz", **{key: value for key, value in arrays.items() if value is not None})
        return Transitions.load(tmp_path / "log.npz", **options)

    return load


@pytest.mark.filterwarnings("ignore::safegym.transitions.LogWarning")
def test_with_next_observations(load):
    extras = {"infos/qpos": np.ones((7, 2)), "costs": np.arange(7), "metadata/algorithm": "SAC"}
    log = load(ARRAYS | extras | {"next_observations": np.add(ARRAYS["observations"], 1)})
    assert (log.episode.tolist(), list(log.info)) == ([0, 0, 1, 1, 1, 2, 2], ["qpos", "cost"])
    assert (log.terminated.nonzero()[0].tolist(), log.truncated.nonzero()[0].tolist()) == ([1], [4])


def test_without_them_no_reset_becomes_a_step_and_no_failure_is_dropped(load):
    with pytest.raises(DataError, match="final state of 1 episodes is unknown"):
        load(ARRAYS)
    log = load(ARRAYS, ends="terminated")
    np.testing.assert_array_equal(log.next_states[:, 0], [1, np.nan, 6, 7, 21])
    assert (log.actions[:, 0].tolist(), log.truncated.tolist()) == ([1, 2, 3, 4, 6], [0, 0, 0, 1, 0])
    assert load(ARRAYS, ends="truncated").next_states[:, 0].tolist() == [1, 6, 7, 21]


def test_without_timeouts_the_ends_must_be_named(load):
    arrays = ARRAYS | {"timeouts": None, "terminals": None, "run": [0, 0, 1, 1, 1, 2, 2]}
    with pytest.raises(DataError, match='no "timeouts"'):
        load(arrays)
    assert load(arrays, episode="run").next_states[:, 0].tolist() == [1, 6, 7, 21]
    assert len(load(arrays, episode="")) == 6


def test_one_trajectory_with_its_final_state(load):
    log = load({"obs": [0.0, 1, 2], "acts": [5, 6], "terminals": [0, 1]})
    assert (log.next_states[:, 0].tolist(), log.terminated.tolist()) == ([1, 2], [False, True])


def test_shuffled_rows_are_no_episodes(load):
    log = load({"X": [5.0, 0, 3], "Y": [6.0, 1, 4], "terminals": [1, 0, 0]}, states="X", next_states="Y")
    with pytest.raises(DataError, match="gap"):
        log.episodes()


def test_next_observations_that_a_vector_env_had_already_reset(load):
    envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")], autoreset_mode="SameStep")
    envs.action_space.seed(0)
    states = [envs.reset(seed=0)[0][0]]
    ends = []
    for _ in range(300):
        observations, _, terminated, _, _ = envs.step(envs.action_space.sample())
        states.append(observations[0])
        ends.append(terminated[0])
    arrays = {"observations": states[:-1], "next_observations": states[1:], "terminals": ends}
    with pytest.raises(DataError, match="first state of the following episode"):
        load(arrays)
    assert load(arrays, ends="terminated").diverged.tolist() == ends


def test_errors_list_the_arrays(load):
    with pytest.raises(DataError, match="holds: a, b"):
        load({"a": [1], "b": [2]})
    with pytest.raises(DataError, match="termination from a time limit"):
        load({"obs": [0], "next_obs": [1], "dones": [1]})
    with pytest.raises(DataError, match="`actions` has 2 rows"):
        load(ARRAYS | {"actions": [1, 2]})


@given(logs())
def test_round_trip(tmp_path_factory, log):
    path = tmp_path_factory.getbasetemp() / "d4rl.npz"
    names = {"states": "observations", "next_states": "next_observations", "terminated": "terminals"}
    arrays = {names.get(name, name): values for name, values in log.columns().items() if name != "episode"}
    np.savez(path, **arrays, **{f"infos/{key}": values for key, values in log.info.items()})
    assert_same(Transitions.load(path), log)


@pytest.mark.parametrize("copies", [1, 3])
def test_the_step_in_which_a_vector_env_resets_is_no_transition(load, copies):
    env = gym.make_vec("CartPole-v1", copies, vectorization_mode="sync")
    rows = []
    state, _ = env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(400):
        action = env.action_space.sample()
        following, *results, _ = env.step(action)
        rows.append((state, action, following, *results))
        state = following
    keys = "observations", "actions", "next_observations", "rewards", "terminals", "timeouts"
    arrays = dict(zip(keys, map(np.concatenate, zip(*rows, strict=True)), strict=True))
    real = arrays["rewards"] == 1
    assert not real.all()
    np.testing.assert_array_equal(load(arrays).next_states, arrays["next_observations"][real])


def test_an_axis_of_episodes(load):
    paths = np.arange(24.0).reshape(3, 4, 2)
    log = load({"observations": paths[:, :-1], "next_observations": paths[:, 1:], "actions": paths[:, 1:, :1]})
    assert (log.episode.tolist(), log.states[3].tolist()) == ([0, 0, 0, 1, 1, 1, 2, 2, 2], [8, 9])


def test_next_observations_that_were_reset_to_the_one_start(load):
    states = np.tile([0.5, 0.6, 0.7, 0.8], 3)
    arrays = {"observations": states, "next_observations": np.roll(states, -1), "terminals": states == 0.8}
    with pytest.raises(DataError, match="first state of the following episode"):
        load(arrays)


def test_observations_that_were_logged_without_a_copy(load):
    states = np.arange(20.0)
    with pytest.raises(DataError, match="without a copy"):
        load({"observations": states, "next_observations": states})
    assert len(load({"observations": states, "next_observations": states, "terminals": np.ones(20)})) == 20
