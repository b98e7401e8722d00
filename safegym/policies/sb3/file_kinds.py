"""Naming a healthy file of another kind than was asked for. Nothing in it is loaded or run."""

from __future__ import annotations

import json
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safegym.errors import DataError
from safegym.policies.sb3.gym_statistics import SAVED_CLASSES
from safegym.storage.archive import HEADER, open_zip
from safegym.storage.files import read_bytes

_HEAD_BYTES = 2**16
"""Enough for any signature, and for the header of a safegym file to name its format."""
_AS_FUNCTION = (
    "Load it {how} in a module of your own, write a function there from a batch of states to actions, and give that "
    "function as the agent (module:function on the command line)."
)
_GIVE_ZIP = "Give the zip that model.save() wrote, or a function (module:function on the command line)."


@dataclass(frozen=True)
class Kind:
    name: str
    """With its article."""
    as_agent: str = _GIVE_ZIP
    """What to do for a user who gave it as the agent."""


def _network(name: str, how: str) -> Kind:
    return Kind(name, _AS_FUNCTION.format(how=how))


SB3_AGENT = Kind("an SB3 agent")
LFS_POINTER = Kind("a Git LFS pointer", "Run `git lfs pull` in its repository, to get the file that it stands for.")
NPZ = Kind("a NumPy .npz archive", "If it holds a table of actions or of probabilities, give that array as the agent.")
JSON = Kind("a JSON file")
PICKLE = _network("a Python pickle", "with pickle, if you trust its author,")
STATISTICS = Kind(
    "a pickle of normalisation statistics",
    "Give the zip that model.save() wrote as the agent, and this file as vecnormalize= (--vecnormalize).",
)
_TORCH = _network("a PyTorch file", "with torch")
_ONNX = _network("an ONNX model", "with onnxruntime")
_SIGNATURES = {
    rb"version https://git-lfs": LFS_POINTER,
    rb"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19": _TORCH,  # before torch 1.6
    rb"\x89HDF\r\n": _network("an HDF5 file, as Keras and Minari write", "with its own library"),
    rb"\x93NUMPY": Kind("a NumPy array", "If it is a table of actions or of probabilities, give numpy.load(path)."),
    rb"PAR1": Kind("a Parquet table"),
    rb"....TFL3": _network("a TensorFlow Lite model", "with its interpreter"),
    rb"....\0\0\0\0\{\s*[\"}]": _network("a safetensors file", "into its network"),
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|.{257}ustar": Kind(
        "a tar or compressed archive", "Unpack it, and give the zip that model.save() wrote."
    ),
    # ModelProto: ir_version, and then the producer, the domain, the version, the doc string or the graph.
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]": _ONNX,
    rb"\s*<(?i:!doctype html|html)": Kind("a web page", "If it was meant to be a download, fetch the raw file."),
}
_SAFEGYM_REMEDIES = {
    "safegym certificate": "To run it again, use `safegym verify`. To certify anew, give the agent that it names.",
    "safegym log": "To estimate safety from it, use `safegym estimate`. To certify, give the agent itself.",
    "safegym model": f"It holds dynamics and no policy; safegym.Model.load reads it. {_GIVE_ZIP}",
    "safegym tabular result": (
        "To evaluate its policy exactly, give it as --policy to `safegym mdp safety`. To certify it, give the result "
        'itself as the agent in Python, or the table under "policy" in this file.'
    ),
}


def kind_of(path: Path) -> Kind | None:
    """What a file holds, or ``None`` if it has no known signature.

    Raises:
        DataError: If it cannot be read, is empty, or is a zip that is damaged.
    """
    head = read_bytes(path, "file", _HEAD_BYTES)
    if not head:
        raise DataError(f"{path} is empty. Save or copy it again.")
    if head.startswith(b"PK"):
        return _zip_kind(path)
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    if re.match(rb"\x80[\x02-\x05]|ccopy_?reg\n|\([dl]p\d+\n", head):
        return STATISTICS if _names_statistics(head) else PICKLE
    if path.suffix.lower() == ".onnx":
        return _ONNX
    return None if b"\0" in head else _text_kind(path, head)


def require_agent(path: Path) -> None:
    """Raise a ``DataError`` that says what the file is, unless it is an SB3 agent."""
    kind = kind_of(path)
    if kind is None and not zipfile.is_zipfile(path):
        raise DataError(f"{path} is not a zip archive, so it is not an SB3 agent. {_GIVE_ZIP}")
    if kind not in (None, SB3_AGENT):
        assert kind is not None
        raise DataError(f"{path} is {kind.name}, not an SB3 agent. {kind.as_agent}")


def _names_statistics(head: bytes) -> bool:
    """Whether the first class that a pickle names holds normalisation statistics."""
    modules = [name.rpartition(".")[0] for name in SAVED_CLASSES] + ["stable_baselines3.common.vec_env.vec_normalize"]
    return any(module.encode() in head[:128] for module in modules)


def _zip_kind(path: Path) -> Kind:
    with open_zip(path) as archive:
        names = set(archive.namelist())
        if f"{HEADER}.npy" in names:
            with suppress(Exception), archive.open(f"{HEADER}.npy") as member:  # then it is named as any other .npz
                return _safegym_kind(member.read(_HEAD_BYTES)) or NPZ
    if {"data", "policy.pth"} <= names:
        return SB3_AGENT
    if {"data", "parameters"} <= names:
        return _network("an agent of the TensorFlow-based Stable Baselines", "with that library")
    if any(name.endswith("/data.pkl") for name in names):
        return _TORCH
    if {"config.json", "model.weights.h5"} <= names:
        return _network("a Keras model", "with Keras")
    if names and all(name.endswith(".npy") for name in names):
        return NPZ
    if any(name.endswith("/policy.pth") for name in names):
        return Kind(
            "a zip of the folder that an agent was unpacked into",
            "Give the original zip, or zip the files in that folder without the folder itself.",
        )
    if inner := sorted(name for name in names if name.endswith(".zip")):
        return Kind(f"a zip that holds {inner[0]}", "Unpack it, and give the agent's own zip.")
    return Kind(f"a zip archive of other files ({', '.join(sorted(names)[:3]) or 'none'})")


def _text_kind(path: Path, head: bytes) -> Kind | None:
    if path.suffix.lower() == ".py":
        return Kind(
            "a Python file",
            f"Give the function in it: {path.stem}:function on the command line, from the file's folder.",
        )
    text = head.decode("utf-8-sig", "replace").lstrip()
    if text.startswith(("{", "[")):
        return _safegym_kind(head) or JSON
    return None if "\ufffd" in text[:-1] else Kind("a text file")  # the head may end inside a character


def _safegym_kind(head: bytes) -> Kind | None:
    found = re.search(rb'"format":\s*("safegym [a-z ]{1,40}")', head)
    if found is None:
        return None
    name = json.loads(found[1])
    return Kind(f"a {name}", _SAFEGYM_REMEDIES.get(name, _GIVE_ZIP))
