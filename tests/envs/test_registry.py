"""The checks that every registered environment must pass."""

import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from stable_baselines3.common.env_checker import check_env as sb3_check_env

import safegym as sg
from safegym.envs.catalog import entries

every_env = pytest.mark.parametrize("name", list(entries()))


def rollout(env, seed, steps=4):
    env.action_space.seed(0)
    return [env.reset(seed=seed), *(env.step(env.action_space.sample()) for _ in range(steps))]


@every_env
@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric|normalized)")
def test_both_checkers_pass(name):
    check_env(gym.make(name).unwrapped)
    sb3_check_env(gym.make(name))


@every_env
def test_a_pickle_and_a_seed_repeat_the_episode(name):
    for env in (gym.make(name), gym.make_vec(name, 3)):
        assert data_equivalence(rollout(env, 1), rollout(pickle.loads(pickle.dumps(env)), 1))


@every_env
def test_the_vector_env_follows_the_single_one(name):
    single = gym.make(name)
    vector = gym.make_vec(name, 1)
    assert type(vector).__name__ == "SystemVectorEnv"
    assert np.array_equal(single.reset(seed=3)[0], vector.reset(seed=3)[0][0])
    single.action_space.seed(0)
    for _ in range(60):
        action = single.action_space.sample()
        *one, info = single.step(action)
        *many, infos = vector.step(np.array([action]))
        assert all(np.array_equal(a, b[0]) for a, b in zip(one, many, strict=True))
        assert all(info[key] == infos[key][0] for key in ("cost", "is_success"))
        if one[2] or one[3]:
            break
    assert not any(np.any(part) for part in vector.step(np.array([action]))[1:4]) or not (one[2] or one[3])


@every_env
def test_it_starts_where_asked_and_renders(name):
    env = gym.make(name, render_mode="rgb_array")
    state = rollout(env, 0, 1)[1][0]
    assert np.array_equal(env.reset(options={"state": state})[0], state)
    assert env.render().dtype == np.uint8
    assert env.render().shape[2] == 3


def test_bad_arguments_name_the_remedy():
    with pytest.raises(sg.SafeGymError, match="gaussian, beta, exponential"):
        gym.make("safegym/Integrator-v0", noise="pink")
    with pytest.raises(sg.SafeGymError, match="It takes: dim"):
        gym.make("safegym/Integrator-v0", dimension=3)


def test_an_id_with_the_module_needs_no_import_and_loads_nothing_heavy():
    code = "import gymnasium, sys; gymnasium.make('safegym:safegym/CWH-v0'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
