"""Rebuilding a saved SB3 policy in torch, without its algorithm, replay buffer or env."""

from __future__ import annotations

import importlib
import io
import itertools
import math
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from safegym.errors import PolicyError
from safegym.policies.sb3.network_spec import FAMILIES, LAYERS, NetworkSpec, family_of
from safegym.policies.sb3.records import Name, needs_trust
from safegym.policies.sb3.torch_actor import TorchActor, own_generator

_SPARE_WEIGHTS = 2**25
"""For layers that a constructor builds and then replaces."""
_LEGACY_TORCH_MAGIC = bytes.fromhex("80028a0a6cfc9c46f9206aa85019")
"""How a file begins that torch saved before 1.6."""


def state_dict(data: bytes, trust: bool) -> dict[str, Any]:
    """Read the bytes of ``policy.pth`` with torch, which without ``trust`` loads only tensors.

    Raises:
        PolicyError: If the format is so old that it needs ``trust``.
        ValueError: If it holds anything but tensors.
    """
    try:
        return dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=not trust))
    except pickle.UnpicklingError as error:  # torch's message is a page of advice about its own options
        if data.startswith(_LEGACY_TORCH_MAGIC) and not trust:  # from 2.16, torch reads it only as any other pickle
            raise needs_trust("The agent", "weights in the format of torch 1.5 or older") from error
        raise ValueError("its weights are not plain tensors") from error


def torch_actor(
    network_spec: NetworkSpec, cls: Any, keywords: dict[str, Any], state: dict[str, Any], path: Path
) -> TorchActor:
    """Construct a policy and load its weights.

    Args:
        network_spec: Its spaces, and the weights that bound the size of its layers.
        cls: The policy class: a trusted object, or the ``Name`` of a stock one.
        keywords: Its ``policy_kwargs``, whose values are likewise.
        state: Its state dict.
        path: Names the file in messages.

    Returns:
        The actor that runs it.

    Raises:
        PolicyError: If its package is missing, or the constructor or the loading fails.
    """
    keywords = {name: imported(value) for name, value in keywords.items()}
    cls = imported(cls)
    arguments: list[Any] = [network_spec.observation_space, network_spec.action_space]
    if family_of(cls) != "ARS":
        arguments.append(lambda _: 0.0)  # the learning rate
        if network_spec.family:  # the first real optimiser costs a second of imports
            keywords["optimizer_class"] = _no_optimizer
    try:
        with own_generator(), _AllocationLimit(network_spec):
            policy = cls(*arguments, **keywords)
        for name, prefix in itertools.product(list(state), ("pi_", "vf_")):
            if name.startswith("features_extractor.") and hasattr(policy, f"{prefix}features_extractor"):
                state.setdefault(prefix + name, state[name])  # before SB3 1.7, the shared extractor had one name
        policy.load_state_dict(state)
    except Exception as error:  # a constructor, which may be the user's, can raise anything
        raise PolicyError(
            f"Cannot rebuild the network in {path}: {str(error)[:400]}. Use the version of SB3 that saved it, or "
            "load the model yourself and give it as the agent."
        ) from error
    return TorchActor(policy)


def _no_optimizer(*args: Any, **kwargs: Any) -> None:
    return None


def imported(value: Any) -> Any:
    """The stock class that a ``Name`` stands for. Any other value stays as it is."""
    if not isinstance(value, Name) or (value not in FAMILIES and value not in LAYERS):
        return value
    module, _, name = value.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except ImportError as error:
        raise PolicyError(f"This agent needs {module}: {error}. Run: pip install sb3-contrib") from error


class _AllocationLimit(TorchFunctionMode):
    """A constructor allocates whatever layers the file names, so they may not outgrow the weights that it holds."""

    def __init__(self, network_spec: NetworkSpec) -> None:
        super().__init__()
        self.left = sum(values.size for values in network_spec.weights.values()) if network_spec.family else math.inf

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty:
            self.left -= func(*args, device="meta").numel()
            if self.left < -_SPARE_WEIGHTS:
                raise ValueError("it names larger layers than its weights fill")
        return func(*args, **kwargs or {})
