"""Every axis of VecFrameStack, told from a zip and an env's shape, against a run through SB3's own wrappers."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage

import safegym as sg
from safegym.errors import PolicyError
from safegym.policies import as_policy, load_policy
from tests.policies.agents import TORQUE, Noise, assert_follows, assert_same_actions, make, saved

GRID = spaces.Box(-1, 1, (2, 6))
CHANNELS_LAST = spaces.Box(0, 255, (7, 5, 2), np.uint8)


def vector_env(space):
    return make_vec_env(lambda: Noise(space, TORQUE), 2, seed=0)


def assert_zip_follows(venv, folder):
    model = make("PPO", venv, "MultiInputPolicy" if isinstance(venv.observation_space, spaces.Dict) else None, steps=0)
    if normalizer := model.get_vec_normalize_env():
        venv.reset()
        normalizer.training = False
        normalizer.save(folder / "vecnormalize.pkl")
    path = saved(model, folder)
    loaded = load_policy(path, frame_stack=3)
    for policy in (loaded, loaded.for_env(venv.unwrapped.envs[0], False), as_policy(path, venv=venv)):
        assert_follows(policy, model, model.get_env())
        assert policy.describe()["sha256"] == as_policy(model).describe()["sha256"]


@pytest.mark.parametrize("order", ["first", "last", None])
@pytest.mark.parametrize(
    ("space", "before", "after"),
    [
        (GRID, None, None),
        (GRID, VecNormalize, None),
        (GRID, None, VecNormalize),
        (spaces.Box(0, 1, (1, 5, 4)), None, None),
        (spaces.Box(0, 255, (2, 7, 5), np.uint8), None, None),
        (spaces.Box(0, 255, (3, 3, 3), np.uint8), None, None),
        (spaces.Box(0, 10, (5, 4, 2), np.uint8), None, None),
        (CHANNELS_LAST, None, None),
        (CHANNELS_LAST, VecTransposeImage, None),
        (CHANNELS_LAST, None, lambda env: VecTransposeImage(env, skip=True)),
        (CHANNELS_LAST, lambda env: VecNormalize(VecTransposeImage(env)), None),
    ],
)
@pytest.mark.filterwarnings("ignore:Treating image space")
def test_each_axis(space, before, after, order, tmp_path):
    venv = vector_env(space)
    venv = VecFrameStack(before(venv) if before else venv, 3, order)
    assert_zip_follows(after(venv) if after else venv, tmp_path)


def test_an_order_for_each_key(tmp_path):
    space = spaces.Dict(a=GRID, b=spaces.Box(-1, 1, (3, 3)), c=spaces.Box(-1, 1, (2,)))
    assert_zip_follows(VecFrameStack(vector_env(space), 3, {"a": "first", "b": "last", "c": None}), tmp_path)


def test_a_direct_call_finds_the_axis(tmp_path):
    model = make("PPO", VecFrameStack(vector_env(GRID), 3, "first"), steps=0)
    frames = np.random.default_rng(0).uniform(-1, 1, (5, 2, 6))
    expected = model.predict(np.concatenate([np.zeros((5, 4, 6)), frames], axis=1), deterministic=True)[0]
    assert_same_actions(load_policy(saved(model, tmp_path), frame_stack=3)(frames), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_cube_needs_its_vec_env(transposed, tmp_path):
    """Three frames (6, 6, 2) give (6, 6, 6) with the channels at either end."""
    raw = vector_env(spaces.Box(0, 255, (6, 6, 2), np.uint8))
    venv = VecFrameStack(VecTransposeImage(raw) if transposed else raw, 3)
    model = make("PPO", venv, steps=0)
    path = saved(model, tmp_path)
    assert_follows(as_policy(path, venv=venv), model, venv)
    with pytest.raises(PolicyError, match="with and without VecTransposeImage"):
        load_policy(path, frame_stack=3).for_env(raw.envs[0], False)


def test_the_axis_survives_save_and_verify(tmp_path):
    wrapper = ("gymnasium.wrappers:ReshapeObservation", {"shape": (2, 2)})
    raw = make_vec_env("CartPole-v1", wrapper_class=gym.wrappers.ReshapeObservation, wrapper_kwargs=wrapper[1])
    model = make("PPO", VecFrameStack(raw, 2, "first"), steps=0)
    spec = sg.ReachAvoid("not terminated", horizon=12)
    options = {"wrappers": [wrapper], "episodes": 20, "estimate": False, "n_jobs": 1}
    cert = sg.certify(saved(model, tmp_path), "CartPole-v1", spec, frame_stack=2, **options)
    assert cert.digest == sg.certify(model, "CartPole-v1", spec, **options).digest
    cert.save(tmp_path / "certificate.json")
    assert sg.verify(tmp_path / "certificate.json")
