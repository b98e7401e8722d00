"""Policies from ONNX files and sessions, and from torch's modules and files."""

from __future__ import annotations

import pickle
import zipfile
from pathlib import Path
from typing import Any

from safegym.errors import DataError, PolicyError
from safegym.policies.deployed.policy import NetworkPolicy, Signature
from safegym.policies.functions import FunctionPolicy
from safegym.policies.policy import Policy
from safegym.policies.sb3.agent import AgentOptions
from safegym.policies.sb3.records import needs_trust
from safegym.policies.sb3.statistics import find_statistics, given_statistics
from safegym.policies.sb3.wrappers import Wrappers
from safegym.policies.sb3.zoo import read_run
from safegym.storage.archive import open_zip
from safegym.storage.files import PathLike, shareable


def from_session(session: Any, signature: Signature, options: AgentOptions, venv: Wrappers) -> Policy:
    """The model of an onnxruntime ``InferenceSession``, in a session of its own."""
    from safegym.policies.deployed.onnx_network import OnnxNetwork
    from safegym.policies.onnx_model import model_of_session

    network = OnnxNetwork(model_of_session(session), "an ONNX session")
    if session._model_path:
        _require_settled_statistics(Path(session._model_path), None, venv.fill(options))
    return NetworkPolicy(network, signature, **_preprocessing(venv.fill(options)))


def from_module(module: Any, signature: Signature, options: AgentOptions, venv: Wrappers) -> Policy:
    """A copy of a ``torch.nn.Module``."""
    from safegym.policies.deployed.module_policy import ModulePolicy

    preprocessing = _preprocessing(venv.fill(options))
    is_plain = not signature.given() and not preprocessing["normalize"] and not preprocessing["frame_stack"]
    try:
        return ModulePolicy(module, signature, **preprocessing, may_be_function=is_plain)
    except (TypeError, pickle.PicklingError) as error:  # it holds a lock or a socket
        if is_plain:
            return FunctionPolicy(module)
        raise PolicyError(f"Cannot copy the module: {error}. Give a function that calls it.") from error


def from_onnx_file(path: Path, signature: Signature, options: AgentOptions, venv: Wrappers) -> Policy:
    """The model in an ONNX file. Such a file holds operators and weights, and no code."""
    from safegym.policies.deployed.onnx_network import OnnxNetwork
    from safegym.policies.onnx_model import read_model

    network = OnnxNetwork(read_model(path), path.name)
    return _with_origin(path, options, venv, lambda **keywords: NetworkPolicy(network, signature, **keywords))


def from_module_file(path: Path, signature: Signature, options: AgentOptions, venv: Wrappers) -> Policy:
    """A whole module that ``torch.save`` pickled, or TorchScript. Either runs code, and so needs ``trust``."""
    is_script = False
    if zipfile.is_zipfile(path):
        with open_zip(path) as archive:
            is_script = any(name.endswith("/constants.pkl") for name in archive.namelist())
    if not options.trust:
        raise needs_trust(path, "a TorchScript program" if is_script else "pickled PyTorch objects")
    import torch

    from safegym.policies.deployed.module_policy import ModulePolicy

    try:
        module = torch.jit.load(path, "cpu") if is_script else torch.load(path, "cpu", weights_only=False)
    except Exception as error:  # the file's own code may raise anything
        raise PolicyError(f"Cannot load {path}: {error!r}. Make the module of its class importable.") from error
    if not isinstance(module, torch.nn.Module):
        raise DataError(f"{path} holds a {type(module).__name__}, and no module. Load it, and give the module in it.")
    return _with_origin(
        path, options, venv, lambda **keywords: ModulePolicy(module, signature, **keywords, may_be_function=False)
    )


def _with_origin(path: Path, options: AgentOptions, venv: Wrappers, make: Any) -> Policy:
    """Call ``make`` with the preprocessing of a file, and record how to load that file again."""
    options = venv.fill(options)
    run = read_run(path, options.trust)
    _require_settled_statistics(path, run.folder if run else None, options)
    preprocessing = _preprocessing(options)
    if options.frame_stack is None and run:
        preprocessing["frame_stack"] = run.frame_stack
    policy: NetworkPolicy = make(**preprocessing)
    source = options.vecnormalize
    statistics: PathLike | bool | None = False
    if preprocessing["normalize"]:
        statistics = shareable(source) if isinstance(source, str | Path) else None
    reload_options = {"vecnormalize": statistics, "trust": options.trust, "frame_stack": preprocessing["frame_stack"]}
    policy.origin = {"path": shareable(path), "options": reload_options}
    policy.env_setup = run.env if run else None
    return policy


def _preprocessing(options: AgentOptions) -> dict[str, Any]:
    source = options.vecnormalize
    normalize = None if source is None else given_statistics(source, options.trust)
    return {"normalize": normalize, "frame_stack": options.frame_stack, "deterministic": options.deterministic}


def _require_settled_statistics(path: Path, run_folder: Path | None, options: AgentOptions) -> None:
    """Unlike a zip, an export may have the normalisation built in, so statistics beside it are never just used."""
    if options.vecnormalize is not None:
        return
    found = find_statistics(path, run_folder or path.parent)
    if found is not None and given_statistics(found, options.trust) is not None:
        raise PolicyError(
            f"{found} holds normalisation statistics, and {path.name} does not say whether it needs them. If it takes "
            "normalised observations, as the export in SB3's guide does, pass that file as vecnormalize=. If it "
            "normalises by itself, or they are another agent's, pass vecnormalize=False (--no-vecnormalize)."
        )
