"""A healthy file of another kind is named, and is never called damaged."""

import gzip
import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import safegym as sg
from safegym.errors import DataError
from safegym.storage.archive import Format
from tests.policies.agents import Noise, make, saved
from tests.policies.test_files import torch_bytes


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "{}")
    return buffer.getvalue()


def stamped(name):
    return json.dumps(Format(name, 1).stamp(), indent=1).encode()


FILES = {
    "pt": (torch_bytes({"weight": torch.ones(2)}), "PyTorch.*give the module"),
    "safetensors": (struct.pack("<Q", 8) + b'{"w":{}}', "safetensors.*module:function"),
    "keras": (zipped("metadata.json", "config.json", "model.weights.h5"), "Keras.*module:function"),
    "h5": (b"\x89HDF\r\n\x1a\n\0", "HDF5"),
    "pickle": (pickle.dumps([1]), "pickle.*module:function"),
    "json": (b'{"weights": [1]}', "JSON"),
    "certificate": (stamped("safegym certificate"), "certificate.*safegym verify"),
    "result": (stamped("safegym tabular spec result"), "tabular spec result.*--policy"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    "gzip": (gzip.compress(b"tar"), "archive.*Unpack"),
    "csv": (b"state,action\n0,1\n", "text file"),
    "page": (b"<!DOCTYPE html><html>", "web page"),
    "zip": (zipped("notes.txt"), "other files.*notes.txt"),
    "zip of zip": (zipped("run/best.zip"), "holds run/best.zip"),
    "zip of folder": (zipped("agent/data", "agent/policy.pth"), "without the folder"),
    "tensorflow": (zipped("data", "parameters", "parameter_list"), "TensorFlow"),
}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return saved(make("PPO", Noise(), steps=0), tmp_path_factory.mktemp("agent"))


def assert_named(message, *arguments):
    with pytest.raises(DataError, match=message) as caught:
        sg.load_policy(*arguments)
    assert not any(words in str(caught.value) for words in ("cut short", "damaged", "is empty"))


@pytest.mark.parametrize("kind", FILES)
def test_the_content_decides_and_not_the_suffix(kind, agent, tmp_path):
    content, message = FILES[kind]
    (tmp_path / "a.zip").write_bytes(content)
    assert_named(message, tmp_path / "a.zip")
    assert_named(message.partition(".*")[0].replace("without the ", ""), agent, tmp_path / "a.zip")


def test_files_that_are_easily_mixed_up(agent, tmp_path):
    VecNormalize(make_vec_env(Noise)).save(tmp_path / "statistics.pkl")
    (tmp_path / "control.py").write_text("def act(states): ...")
    np.save(tmp_path / "table.npy", [0, 1])
    for name in ("log", "model"):
        Format(f"safegym {name}", 1).save(tmp_path / f"{name}.npz", {}, {})
        assert_named(f"is a safegym {name},", tmp_path / f"{name}.npz")
    assert_named("statistics.*--vecnormalize", tmp_path / "statistics.pkl")
    assert_named("control:function", tmp_path / "control.py")
    assert_named(r"numpy\.load", tmp_path / "table.npy")
    assert_named("is an SB3 agent", agent, agent)


def test_an_empty_file(tmp_path):
    (tmp_path / "a.zip").touch()
    with pytest.raises(DataError, match="is empty"):
        sg.load_policy(tmp_path / "a.zip")
