"""A healthy file that is given to the wrong reader is named, with what that reader accepts."""

import gzip
import pickle
import zipfile

import numpy as np
import pytest

from safegym.cli.mdp_sources import ModelOptions
from safegym.embedding import stored
from safegym.errors import DataError
from safegym.mdp import MDP
from safegym.storage.archive import Format
from safegym.transitions import Transitions


def holding(content):
    return lambda path: path.write_bytes(content)


def zipped(*members):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            for member in members:
                archive.writestr(member, "text")

    return write


FILES = {
    "a PRISM model": holding(b"// a coin\ndtmc\n\nmodule coin\n  side : [0..1];\n  [] true -> (side'=1);\nendmodule\n"),
    "a JANI model": holding(b'{\n "name": "coin",\n "jani-version": 1\n}'),
    "a DRN model": holding(b"// Exported\n@type: MDP\n@nr_states\n1\n@model\nstate 0 init\n"),
    "a JSON file": holding(b'[{"state": 0, "action": 1}]'),
    "an HDF5 file": holding(b"\x89HDF\r\n\x1a\n" + bytes(100)),
    "a Python pickle": holding(pickle.dumps({"observations": np.zeros(3)})),
    "a Git LFS pointer": holding(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
    "a TensorFlow Lite model": holding(b"\x1c\0\0\0TFL3" + bytes(100)),
    "a spreadsheet workbook": zipped("[Content_Types].xml", "xl/workbook.xml"),
    "a Stable-Baselines3 agent": zipped("data", "policy.pth"),
    "a zip archive": zipped("log.csv"),
    "a safegym certificate": holding(b'{\n "format": "safegym certificate",\n "version": 1\n}'),
    "a safegym checkpoint": lambda path: Format("safegym checkpoint", 1).save(path, {}, {}),
}
READERS = {
    "log": Transitions.load,
    "table": lambda path: MDP.from_csv(path, unsafe=[], goal=[]),
    "map": MDP.from_map,
    "model": stored.read,
    "mdp command": lambda path: ModelOptions(str(path), None, None, None, None, {}).read(),
}


MODELS = [(f"a {language} model", "mdp command") for language in ("PRISM", "JANI", "DRN")]


@pytest.mark.parametrize(
    ("kind", "reader"), [(kind, reader) for kind in FILES for reader in READERS if (kind, reader) not in MODELS]
)
def test_another_kind_is_named_from_its_content(tmp_path, kind, reader):
    FILES[kind](tmp_path / "file")
    with pytest.raises(DataError, match=f"file is {kind}.*, (which is not supported as|not) a .*Give "):
        READERS[reader](tmp_path / "file")


@pytest.mark.parametrize(
    ("name", "content", "reader", "message"),
    [
        ("log.csv", b"x0,next_x0\n0,1\n", "model", "is a text file"),
        ("log.npz", b"x0,next_x0\n0,1\n", "log", "is a text file"),
        ("log.pkl", b"x0,next_x0\n0,1\n", "log", "is a text file"),
        ("log.gz", gzip.compress(pickle.dumps([])), "log", "is a Python pickle packed with gzip"),
        ("notes.txt", b"The second run went well\n", "table", "is text with no table in it"),
        ("m.tra", b"2 2 2\n0 0 1 1\n1 0 1 1\n", "mdp command", "PRISM's explicit format"),
    ],
)
def test_text_and_packed_files(tmp_path, name, content, reader, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        READERS[reader](tmp_path / name)


def test_arrays_and_logs_are_no_models(tmp_path):
    np.savez(tmp_path / "arrays.npz", x=[1])
    with pytest.raises(DataError, match=r"is an \.npz file of arrays"):
        stored.read(tmp_path / "arrays.npz")
    Transitions([0], None, [1]).save(tmp_path / "log.npz")
    with pytest.raises(DataError, match="is a safegym log"):
        stored.read(tmp_path / "log.npz")


def test_a_gzipped_table_of_an_mdp(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"state,next state,probability\na,b,0.25\na,c,0.75\n"))
    mdp = ModelOptions(str(tmp_path / "t.csv.gz"), ["b"], ["c"], None, None, {}).read()
    assert mdp.unsafe.tolist() == [False, True, False]
