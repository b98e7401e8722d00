"""A damaged file gives a SafeGymError, never a traceback; a failed write leaves the old file."""

import gzip
import os
import pickle

import numpy as np
import polars as pl
import pytest
from stable_baselines3.common.buffers import ReplayBuffer

from safegym.errors import DataError, SafeGymError
from safegym.transitions import Transitions
from tests.oracles.logs import Walk, assert_same

pytestmark = pytest.mark.filterwarnings("ignore")
X = np.arange(10, dtype=np.float32).reshape(5, 2)
LOG = Transitions(X[:-1], X[1:, 0], X[1:], terminated=[0, 0, 0, 1], episode=[0] * 4, info={"cost": X[1:, 1]})
ROUNDS = 250


def write_buffer(path):
    buffer = ReplayBuffer(6, Walk.observation_space, Walk.action_space, "cpu")
    for step in range(4):
        buffer.add(X[step], X[step + 1], np.zeros(1), np.ones(1), np.array([step == 2]), [{}])
    path.write_bytes(pickle.dumps(buffer, 5))


WRITERS = {
    "own.npz": LOG.save,
    "d4rl.npz": lambda path: np.savez_compressed(path, obs=X[:-1], next_obs=X[1:], terminals=LOG.terminated),
    "transitions.csv": LOG.to_csv,
    "steps.csv": lambda path: path.write_text("ep;t;x0;u0;r;terminal;c\n0;0;1,5;1;1;0;a\n0;1;2;1;1;1;b\n0;2;3;;;;\n"),
    "buffer.pkl": write_buffer,
    "arrays.csv": lambda path: path.write_text('obs,u0,next_obs\n[0. 1.],"(1,)","[2, 3]"\n[2. 3.],"(0,)","[4, 5]"\n'),
    "log.csv.gz": lambda path: path.write_bytes(gzip.compress(b"x0,next_x0\n0,1\n1,2\n", mtime=0)),
    "log.parquet": lambda path: pl.DataFrame({"obs": X[:-1], "next_obs": X[1:]}).write_parquet(path),
}


def damaged(data, rng):
    at = rng.integers(len(data))
    kind = rng.integers(5)
    new = bytes([rng.choice(list(b'\n,;"0 1.\0\xff')) if kind == 4 else rng.integers(256)])
    return (
        [data[:at], data[:at] + data[at + rng.integers(1, 9) :], data[:at] + new + data[at:]][kind]
        if kind < 3
        else data[:at] + new + data[at + 1 :]
    )


@pytest.mark.parametrize("name", WRITERS)
def test_damaged_files(tmp_path, name):
    path = tmp_path / name
    rng = np.random.default_rng(0)
    refused = 0
    WRITERS[name](path)
    data = path.read_bytes()
    whole = Transitions.load(path)
    for _ in range(ROUNDS):
        path.write_bytes(damaged(data, rng))
        try:
            log = Transitions.load(path)
        except SafeGymError:
            refused += 1
        else:
            if name.endswith(".npz"):  # which has checksums
                assert_same(log, whole)
    assert refused > ROUNDS / 4


@pytest.mark.parametrize("write", [Transitions.save, Transitions.to_csv])
def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch, write):
    def fail(_):
        raise OSError(28, "No space left on device")

    write(LOG, tmp_path / "log")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(DataError, match="No space"):
        write(LOG.take([0]), tmp_path / "log")
    assert_same(Transitions.load(tmp_path / "log"), LOG)
    assert os.listdir(tmp_path) == ["log"]
