"""Zips as users have them: custom, old or damaged. No code from a file runs without trust."""

import base64
import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from safegym.errors import DataError, LimitError, PolicyError, SafeGymError
from safegym.policies import load_policy
from safegym.policies.sb3.records import read_plain
from tests.policies.agents import IMAGE, TORQUE, VECTOR, Noise, act, assert_same_actions, frame_of, make, saved

TRUST = r"trust=True.*--trust"


class Touch:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


class Squares(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, space.shape[0])

    def forward(self, observations):
        return observations**2 / 9


class OwnPolicy(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return -super()._predict(observation, deterministic)


class OwnNormalize(VecNormalize):
    pass


@pytest.fixture(scope="module")
def model():
    return make("PPO", Noise(VECTOR, TORQUE))


def rewrite(path, entries=None, members=None):
    """Replace pickled entries of a zip's data, and whole members."""
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    data = json.loads(contents["data"])
    for key, value in (entries or {}).items():
        data[key] = {":serialized:": base64.b64encode(value).decode()} if isinstance(value, bytes) else value
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {**contents, "data": json.dumps(data), **(members or {})}.items():
            archive.writestr(name, content)
    return path


def torch_bytes(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def assert_acts_as(policy, model, space=VECTOR):
    frame, observations = frame_of(space, 20)
    assert_same_actions(act(policy, frame), model.predict(observations, deterministic=True)[0])


def test_the_suffix_may_be_left_out_and_a_folder_may_hold_one_zip(model, tmp_path):
    saved(model, tmp_path, "v1.5.zip")
    for path in (tmp_path / "v1.5.zip", str(tmp_path / "v1.5"), tmp_path):
        assert_acts_as(load_policy(path), model)
    saved(model, tmp_path)
    with pytest.raises(DataError, match="several zips"):
        load_policy(tmp_path)


@pytest.mark.parametrize(
    "place",
    [
        *("policy_class", "policy_kwargs", "observation_space", "action_space", "_last_obs", "_last_original_obs"),
        *("lr_schedule", "policy.pth", "pytorch_variables.pth", "vecnormalize.pkl"),
    ],
)
def test_no_code_runs(model, place, tmp_path):
    path = saved(model, tmp_path)
    payload = Touch(tmp_path / "ran")
    if place.endswith(".pth"):
        rewrite(path, members={place: torch_bytes({"weight": payload})})
    elif place.endswith(".pkl"):
        (tmp_path / place).write_bytes(pickle.dumps(payload))
    else:
        rewrite(path, {place: pickle.dumps(payload)})
    if place in ("lr_schedule", "pytorch_variables.pth", "_last_obs"):  # these do not decide actions
        assert_acts_as(load_policy(path), model)
    else:
        with pytest.raises(SafeGymError, match=None if place == "_last_original_obs" else TRUST):
            load_policy(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("policy", "keywords"),
    [
        (OwnPolicy, {}),
        (None, {"features_extractor_class": Squares}),
        (None, {"activation_fn": lambda: nn.LeakyReLU(0.5)}),
        (type("Local", (OwnPolicy,), {}), {}),
    ],
)
def test_custom_classes_need_trust(policy, keywords, tmp_path):
    model = make("PPO", Noise(VECTOR, TORQUE), policy, policy_kwargs=keywords)
    path = saved(model, tmp_path)
    with pytest.raises(PolicyError, match=TRUST):
        load_policy(path)
    assert_acts_as(load_policy(path, trust=True), model)


def test_a_custom_vec_normalize_needs_trust(model, tmp_path):
    OwnNormalize(make_vec_env(Noise)).save(tmp_path / "own.pkl")
    with pytest.raises(PolicyError, match=TRUST):
        load_policy(saved(model, tmp_path), tmp_path / "own.pkl")
    assert load_policy(tmp_path / "agent", tmp_path / "own.pkl", trust=True).describe()["normalized"]


def test_schedules_and_optimisers_need_no_trust(tmp_path):
    keywords = {"optimizer_class": lambda parameters, lr: torch.optim.SGD(parameters, lr)}
    model = make("PPO", Noise(VECTOR, TORQUE), learning_rate=lambda left: left / 100, policy_kwargs=keywords)
    assert_acts_as(load_policy(saved(model, tmp_path)), model)


def test_action_bounds_are_exact(tmp_path):
    bounds = spaces.Box(-np.pi / 7, np.e / 3, (2,), np.float64)
    policy = load_policy(saved(make("PPO", Noise(VECTOR, bounds), gain=5), tmp_path))
    actions = act(policy, frame_of(VECTOR, 200)[0])
    assert (actions.min(), actions.max()) == (-np.pi / 7, np.e / 3)


def as_gym_wrote(space):
    """Gym 0.21 with NumPy 1: other module names, ``shape`` for ``_shape``, and a RandomState."""
    old = object.__new__(type(space))
    vars(old).update({key: getattr(space, key) for key in ("dtype", "low", "high")}, shape=space.shape)
    vars(old)["np_random"] = np.random.RandomState(0)
    return pickle.dumps(old, 2).replace(b"cgymnasium.", b"cgym.").replace(b"cnumpy._core.", b"cnumpy.core.")


@pytest.mark.parametrize("space", [VECTOR, IMAGE], ids=["mlp", "cnn"])
@pytest.mark.parametrize("zipped", [True, False], ids=["torch 1.6", "torch 1.5"])
def test_a_zip_from_the_gym_era(space, zipped, tmp_path):
    keywords = {"features_extractor_kwargs": {"features_dim": 8}} if space is IMAGE else {}
    model = make("PPO", Noise(space, TORQUE), "CnnPolicy" if keywords else None, policy_kwargs=keywords)
    weights = {key: value for key, value in model.policy.state_dict().items() if "_features_extractor" not in key}
    entries = {key: as_gym_wrote(getattr(model, key)) for key in ("observation_space", "action_space")}
    entries["policy_kwargs"] = {**keywords, "net_arch": [{"pi": [8, 8], "vf": [8, 8]}], "sde_net_arch": None}
    entries["lr_schedule"] = b"bytecode of another Python"
    members = {"policy.pth": torch_bytes(weights, _use_new_zipfile_serialization=zipped)}
    path = rewrite(saved(model, tmp_path), entries, members)
    needs_trust = not zipped and torch.__version__ >= "2.16"
    if needs_trust:
        with pytest.raises(PolicyError, match=TRUST):
            load_policy(path)
    assert_acts_as(load_policy(path, trust=needs_trust), model, space)


def test_shared_layers_from_before_sb3_1_8(model, tmp_path):
    weights = {
        key.replace("policy_net.0", "shared_net.0").replace("policy_net.2", "policy_net.0"): value
        for key, value in model.policy.state_dict().items()
    }
    entries = {"policy_kwargs": {"net_arch": [8, {"pi": [8], "vf": [8]}]}}
    assert_acts_as(load_policy(rewrite(saved(model, tmp_path), entries, {"policy.pth": torch_bytes(weights)})), model)


@pytest.mark.parametrize(
    ("entries", "members"),
    [
        ({}, {"data": "{"}),
        ({}, {"data": "[]"}),
        ({}, {"data": "{}"}),
        ({}, {"data": "[" * 100_000}),
        ({}, {"policy.pth": "version https://git-lfs.github.com/spec/v1"}),
        ({}, {"policy.pth": ""}),
        ({"observation_space": None}, {}),
        ({"action_space": b"\x80\x05\x95"}, {}),
        ({"action_space": pickle.dumps(spaces.Discrete(7))}, {}),
        ({"policy_kwargs": {"net_arch": [10**6] * 3, "unknown": 1}}, {}),
    ],
)
def test_a_damaged_zip_gets_a_message(model, entries, members, tmp_path):
    with pytest.raises(SafeGymError, match=r"agent\.zip"):
        load_policy(rewrite(saved(model, tmp_path), entries, members))


def test_other_files_get_a_message(model, tmp_path):
    (tmp_path / "cut.zip").write_bytes(saved(model, tmp_path).read_bytes()[:3000])
    np.savez(tmp_path / "log.npz", x=[1])
    for name, message in [("cut.zip", "cut short"), ("log.npz", "not an SB3 agent"), ("missing", "does not exist")]:
        with pytest.raises(DataError, match=message):
            load_policy(tmp_path / name)


def test_weights_that_inflate_are_refused(model, tmp_path):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as inner:
        inner.writestr("archive/data.pkl", bytes(10**6))
    with pytest.raises(LimitError):
        load_policy(rewrite(saved(model, tmp_path), members={"policy.pth": buffer.getvalue()}))


@given(
    st.sampled_from(["<f4", ">f8", "u1", "i8", "?"]),
    st.lists(st.integers(1, 3), max_size=3).flatmap(lambda s: st.tuples(st.just(s), st.permutations(range(len(s))))),
    st.integers(3, 5),
)
def test_arrays_are_read_as_numpy_wrote_them(dtype, shape_and_axes, protocol):
    shape, axes = shape_and_axes
    array = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape).transpose(axes)
    np.testing.assert_array_equal(read_plain(pickle.dumps(array, protocol), "it"), array)
