"""What to do with a healthy file of another kind than an SB3 agent. Nothing in it is loaded or run."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from pathlib import Path

from safegym.errors import DataError
from safegym.policies.sb3.gym_statistics import SAVED_CLASSES
from safegym.storage import kinds
from safegym.storage.archive import open_zip
from safegym.storage.files import read_bytes

_GIVE_ZIP = "Give the zip that model.save() wrote, or a function (module:function on the command line)."


@dataclass(frozen=True)
class AgentFileKind:
    """A kind of file that a user may give as an agent or as statistics, with the advice for it."""

    name: str
    """With its article."""
    as_agent: str = _GIVE_ZIP
    """What to do for a user who gave it as the agent."""


_CLASS_NAME_BYTES = 128
"""How far into a pickle to look for the module of its outermost object, which comes first."""


def _as_function(how: str) -> str:
    return (
        f"Load it {how} in a module of your own, write a function there from a batch of states to actions, and give "
        "that function as the agent (module:function on the command line)."
    )


_REMEDIES = {
    kinds.LFS_POINTER: "Run `git lfs pull` in its repository, to get the file that it stands for.",
    kinds.NPZ: "If it holds a table of actions or of probabilities, give that array as the agent.",
    kinds.NPY: "If it is a table of actions or of probabilities, give numpy.load(path).",
    kinds.MARKUP: "If it was meant to be a download, fetch the raw file.",
    kinds.PICKLE: _as_function("with pickle, if you trust its author,"),
    kinds.KERAS: _as_function("with Keras"),
    kinds.HDF5: _as_function("with the library that wrote it, such as Keras,"),
    kinds.TFLITE: _as_function("with its interpreter"),
    kinds.SAFETENSORS: _as_function("into its network"),
    kinds.SB2_AGENT: _as_function("with that library"),
    "a safegym certificate": "To run it again, use `safegym verify`. To certify anew, give the agent that it names.",
    "a safegym log": "To estimate safety from it, use `safegym estimate`. To certify, give the agent itself.",
    "a safegym model": f"It holds dynamics and no policy; safegym.Model.load reads it. {_GIVE_ZIP}",
    "a safegym mdp": "It holds a model and no policy. Give the --json of `safegym mdp solve` on it.",
    "a safegym tabular spec result": (
        "To evaluate its policy exactly, give it as --policy to `safegym mdp safety --require`. To certify it, give "
        "safegym.tabular.load_policy(path, mdp) as the agent in Python."
    ),
}


def _with_remedy(name: str) -> AgentFileKind:
    return AgentFileKind(name, _REMEDIES.get(name, _GIVE_ZIP))


SB3_AGENT = AgentFileKind("an SB3 agent")
LFS_POINTER = _with_remedy(kinds.LFS_POINTER)
NPZ = _with_remedy(kinds.NPZ)
JSON = _with_remedy(kinds.JSON)
PICKLE = _with_remedy(kinds.PICKLE)
STATISTICS = AgentFileKind(
    "a pickle of normalisation statistics",
    "Give the zip that model.save() wrote as the agent, and this file as vecnormalize= (--vecnormalize).",
)


def kind_of(path: Path) -> AgentFileKind | None:
    """What a file holds, with its remedy; ``None`` for a binary file of no known kind.

    Raises:
        DataError: If it cannot be read, is empty, or is a zip that is damaged.
    """
    head = read_bytes(path, "file", kinds.HEAD_BYTES)
    if not head:
        raise DataError(f"{path} is empty. Save or copy it again.")
    name = kinds.kind_of(path, "file", head)
    if name is None:
        return None if b"\0" in head else AgentFileKind("a text file")
    if name in (kinds.ZIP, kinds.SB3_AGENT):
        return _zip_remedy(path)
    if name in (kinds.GZIP, kinds.TAR, kinds.COMPRESSED):
        return AgentFileKind("a tar or compressed archive", "Unpack it, and give the zip that model.save() wrote.")
    if name == kinds.PICKLE and _names_statistics(head):
        return STATISTICS
    if name == kinds.PYTHON:
        return AgentFileKind(
            name, f"Give the function in it: {path.stem}:function on the command line, from the file's folder."
        )
    return _with_remedy(name)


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
    return any(module.encode() in head[:_CLASS_NAME_BYTES] for module in modules)


def _zip_remedy(path: Path) -> AgentFileKind:
    """SB3 reads only a zip with the agent's files at its top level."""
    with open_zip(path) as archive:
        names = set(archive.namelist())
    if {"data", "policy.pth"} <= names:
        return SB3_AGENT
    if any(name.endswith("/policy.pth") for name in names):
        return AgentFileKind(
            "a zip of the folder that an agent was unpacked into",
            "Give the original zip, or zip the files in that folder without the folder itself.",
        )
    if inner := sorted(name for name in names if name.endswith(".zip")):
        return AgentFileKind(f"a zip that holds {inner[0]}", "Unpack it, and give the agent's own zip.")
    return AgentFileKind(f"a zip archive of other files ({', '.join(sorted(names)[:3]) or 'none'})")
