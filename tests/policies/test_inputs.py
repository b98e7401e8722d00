"""Normalisation, frame stacks and recurrent state, against a run through SB3's own wrappers."""

import json
import pickle
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecExtractDictObs, VecFrameStack, VecNormalize, VecTransposeImage

from safegym.errors import ArgumentError, DataError, PolicyError
from safegym.frames import Layout
from safegym.policies import as_policy, load_policy
from tests.policies.agents import IMAGE, TORQUE, VECTOR, Noise, act, assert_follows, frame_of, make, saved

FAR = spaces.Box(100, 101, (4,), np.float32)
PAIR = spaces.Dict(far=FAR, near=VECTOR)
SMALL_IMAGE = spaces.Box(0, 255, (9, 8, 2), np.uint8)


def vector_env(observations=FAR, count=2):
    return make_vec_env(lambda: Noise(observations, TORQUE), count, seed=0)


def normalized(folder, name="PPO", file="vecnormalize.pkl"):
    venv = VecNormalize(vector_env())
    model = make(name, venv, steps=16)
    venv.save(folder / file)
    venv.training = False
    return model, venv, saved(model, folder)


@pytest.mark.parametrize(
    ("observations", "wrap", "stack"),
    [
        (FAR, lambda env: VecNormalize(env, clip_obs=0.8, epsilon=0.01), None),
        (VECTOR, lambda env: VecNormalize(env, norm_obs=False), None),
        (PAIR, lambda env: VecNormalize(env, norm_obs_keys=["far"]), None),
        (VECTOR, lambda env: VecFrameStack(env, 3), 3),
        (FAR, lambda env: VecFrameStack(VecNormalize(env), 3), 3),
        (FAR, lambda env: VecNormalize(VecFrameStack(env, 3)), 3),
        (PAIR, lambda env: VecFrameStack(VecNormalize(env), 2), 2),
        (SMALL_IMAGE, lambda env: VecFrameStack(env, 3), 3),
        (SMALL_IMAGE, lambda env: VecFrameStack(VecTransposeImage(env), 3), 3),
        (SMALL_IMAGE, lambda env: VecNormalize(VecTransposeImage(env)), None),
        (SMALL_IMAGE, lambda env: VecFrameStack(VecNormalize(env), 2), 2),
    ],
)
def test_training_wrappers(observations, wrap, stack, tmp_path):
    venv = wrap(vector_env(spaces.Dict(dict(observations)) if observations is PAIR else observations))
    model = make("PPO", venv, "MultiInputPolicy" if observations is PAIR else None)
    live = as_policy(model)
    normalizer = model.get_vec_normalize_env()
    if normalizer:
        assert normalizer.training
        normalizer.save(tmp_path / "vecnormalize.pkl")
        normalizer.training = False
    loaded = load_policy(saved(model, tmp_path), frame_stack=stack)
    description = json.loads(json.dumps(loaded.describe()))
    again = load_policy(description["path"], **description["options"])
    for policy in (live, loaded, again):
        assert_follows(policy, model, model.get_env())
        assert policy.remembers == bool(stack)
        assert policy.describe()["sha256"] == description["sha256"]


def test_the_wrappers_of_a_vec_env_move_into_the_policy(tmp_path):
    venv = VecFrameStack(VecNormalize(vector_env()), 2)
    model = make("PPO", venv)
    venv.venv.training = False
    path = saved(model, tmp_path)
    agents = [path, PPO.load(path), model.policy, SimpleNamespace(predict=model.predict)]
    for agent in [*agents, lambda x: model.predict(x, deterministic=True)[0]]:
        assert_follows(as_policy(agent, venv=venv), model, venv)


def test_a_vec_normalize_made_anew_does_not_replace_the_agents_own(tmp_path):
    model, venv, path = normalized(tmp_path)
    for agent in (model, path):
        assert_follows(as_policy(agent, venv=VecNormalize(vector_env())), model, venv)


def test_a_stack_outside_vec_normalize_is_inferred(tmp_path):
    venv = VecFrameStack(VecNormalize(vector_env(), training=False), 3)
    venv.venv.obs_rms.mean += 100.5
    venv.venv.save(tmp_path / "vecnormalize.pkl")
    model = make("PPO", venv)
    assert_follows(load_policy(saved(model, tmp_path)), model, venv)


def test_a_live_stack_keeps_its_channel_order():
    model = make("PPO", VecFrameStack(vector_env(spaces.Box(-1, 1, (2, 3))), 2, channels_order="first"))
    assert_follows(as_policy(model), model, model.get_env())


def test_recurrent_state_is_carried_and_can_be_cut_down(tmp_path):
    model = make("RecurrentPPO", vector_env(VECTOR))
    policy = load_policy(saved(model, tmp_path))
    assert policy.remembers
    assert_follows(policy, model, model.get_env())
    frame = frame_of(VECTOR, 5)[0]
    memory = {}
    rows = np.array([1, 3])
    first = act(policy, frame, memory)
    kept = act(policy, frame.take(rows), {key: value[rows] for key, value in memory.items()})
    np.testing.assert_allclose(kept, act(policy, frame, memory)[rows], atol=1e-6)
    assert not np.allclose(kept, first[rows])


@pytest.mark.parametrize("name", ["PPO", "SAC"])
@pytest.mark.parametrize("file", ["vecnormalize.pkl", "vec_normalize.pkl", "agent_vecnormalize.pkl"])
def test_statistics_are_found_beside_the_agent(name, file, tmp_path):
    model, venv, path = normalized(tmp_path, name, file)
    assert_follows(load_policy(path), model, venv)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_each_checkpoint_gets_its_own_statistics(name, tmp_path):
    model = make(name, VecNormalize(vector_env()), steps=0)
    model.learn(16, CheckpointCallback(4, str(tmp_path), "run_2", save_vecnormalize=True))
    for steps in (8, 16):
        venv = VecNormalize.load(tmp_path / f"run_2_vecnormalize_{steps}_steps.pkl", vector_env())
        venv.training = False
        path = tmp_path / f"run_2_{steps}_steps.zip"
        assert_follows(load_policy(path), type(model).load(path), venv)


def test_statistics_can_be_given_and_are_frozen(tmp_path):
    model, venv, path = normalized(tmp_path, file="elsewhere.pkl")
    for source in (tmp_path / "elsewhere.pkl", venv, VecFrameStack(venv, 1)):
        assert_follows(load_policy(path, source), model, venv)
    policy = as_policy(model)
    frame = frame_of(FAR, 9)[0]
    before = act(policy, frame)
    venv.obs_rms.mean += 1
    np.testing.assert_array_equal(act(policy, frame), before)
    assert as_policy(model).describe()["sha256"] != policy.describe()["sha256"]


@pytest.mark.parametrize("name", ["PPO", "ARS", "SAC", "TD3"])
def test_forgotten_statistics_are_refused(name, tmp_path):
    model, _, path = normalized(tmp_path, name, "elsewhere.pkl")
    for agent in (path, type(model).load(path)):
        with pytest.raises(PolicyError, match=r"VecNormalize.*vecnormalize=PATH.*vecnormalize=False"):
            as_policy(agent)
        assert not as_policy(agent, vecnormalize=False).describe()["normalized"]


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_another_agents_statistics_are_not_applied(name, tmp_path):
    normalized(tmp_path)
    model = make(name, vector_env())
    path = saved(model, tmp_path, "plain")
    if name == "PPO":
        assert not load_policy(path).describe()["normalized"]
    else:
        with pytest.raises(PolicyError, match="does not match"):
            load_policy(path)


def test_two_candidate_files_are_refused(tmp_path):
    _, venv, path = normalized(tmp_path)
    venv.save(tmp_path / "vec_normalize.pkl")
    with pytest.raises(PolicyError, match="Both"):
        load_policy(path)


def test_wrong_statistics_are_named(tmp_path):
    _, _, path = normalized(tmp_path)
    VecNormalize(vector_env(spaces.Box(0, 1, (3,)))).save(tmp_path / "three.pkl")
    (tmp_path / "list.pkl").write_bytes(pickle.dumps([1]))
    (tmp_path / "cut.pkl").write_bytes((tmp_path / "three.pkl").read_bytes()[:200])
    for source, error, message in [
        (tmp_path / "three.pkl", PolicyError, r"shape \(3,\)"),
        (tmp_path / "list.pkl", DataError, "holds no VecNormalize"),
        (tmp_path / "cut.pkl", DataError, "Cannot read"),
        (tmp_path / "missing.pkl", DataError, "does not exist"),
        (tmp_path, DataError, "Cannot read"),
        (True, ArgumentError, "Give a path"),
    ]:
        with pytest.raises(error, match=message):
            load_policy(path, source)


def test_a_model_loaded_onto_a_plain_env_is_refused(tmp_path):
    _, _, path = normalized(tmp_path)
    with pytest.raises(PolicyError, match="VecNormalize"):
        as_policy(PPO.load(path, vector_env()))


def test_an_unknown_vec_env_wrapper_is_refused():
    with pytest.raises(PolicyError, match="VecExtractDictObs"):
        as_policy(make("PPO", VecExtractDictObs(vector_env(PAIR), "near"), steps=0))


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        (Noise(spaces.Box(-5, 5, (12,))), Noise(), "frame_stack=3"),
        (Noise(spaces.Box(0, 255, (36, 40, 6), np.uint8)), Noise(IMAGE), "frame_stack=2"),
        (gym.wrappers.FrameStackObservation(Noise(), 2), Noise(), r"FrameStackObservation\(env, 2\)"),
        (Noise(), Noise(spaces.Box(-5, 5, (3,))), r"Box\(4\).*Box\(3\)"),
        (Noise(), Noise(PAIR), "observation space"),
        (Noise(spaces.Discrete(16)), Noise(spaces.Discrete(64)), "Discrete"),
        (Noise(spaces.Discrete(16)), Noise(spaces.Box(0, 16, (1,))), "Discrete"),
        (Noise(spaces.Box(0, 255, (2, 8, 8), np.uint8)), Noise(spaces.Box(0, 1, (2, 8, 8))), "uint8"),
        (Noise(), Noise(VECTOR, spaces.Discrete(4)), "action space"),
        (Noise(), Noise(VECTOR, spaces.Box(0, 2, (1,))), "action space"),
        (Noise(VECTOR, TORQUE), Noise(VECTOR, spaces.Box(-1, 1, (2,))), "bounds"),
    ],
)
def test_spaces_that_do_not_fit(trained, given, message):
    with pytest.raises(PolicyError, match=message):
        as_policy(make("PPO", trained, steps=0)).check(
            Layout.of(given.observation_space), Layout.of(given.action_space)
        )


def test_a_log_of_plain_rows_fits_by_size():
    model = make("PPO", Noise(spaces.Discrete(9)), gain=2)
    policy = as_policy(model)
    frame = frame_of(spaces.Discrete(9), 30)[0]
    expected = model.predict(frame.states[:, 0], deterministic=True)[0]
    frame.states = frame.states.astype(float)
    frame.layout = Layout.plain(1)
    policy.check(frame.layout, Layout.plain(1))
    np.testing.assert_array_equal(act(policy, frame), expected)
    with pytest.raises(PolicyError, match="whole numbers"):
        policy([-1])


@pytest.mark.parametrize(("count", "error"), [(3, PolicyError), (0, ArgumentError), ("2", ArgumentError)])
def test_a_wrong_frame_stack(count, error):
    with pytest.raises(error, match="frame_stack"):
        as_policy(make("PPO", Noise(), steps=0), frame_stack=count)
