"""A ``torch.nn.Module`` as a ``Network``."""

from __future__ import annotations

import copy
import hashlib
import inspect
import io
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from safegym.policies.code import digest
from safegym.policies.deployed.interface import Arrays, Lineage, Network

_KEEPING_VALUES = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Slice", "Split", "Select", "Cat"),
    *("ToCopy", "Clone", "Alias", "Clamp"),
)
"""How the names begin of autograd's nodes whose output holds values of their first input."""
_SCRIPT_REMARKS = (".debug_pkl", "serialization_id")
"""Members of a TorchScript archive that do not affect what it computes."""


class TorchNetwork(Network):
    """Runs a copy of a module, on the CPU and in evaluation mode.

    Args:
        module: It is left as it is.
        deterministic: Whether a distribution that it returns stands for its mode, or for a sample.

    Attributes:
        module: The copy.
    """

    kind = "torch"

    def __init__(self, module: torch.nn.Module, *, deterministic: bool) -> None:
        self.name = type(module).__name__
        self.module = private_copy(module).cpu().eval()
        self.deterministic = deterministic
        self.gave_distribution = False
        self.parameters = sum(weights.numel() for weights in self.module.parameters())
        tensors = (*self.module.parameters(), *self.module.buffers())
        self._dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)
        self._is_script = isinstance(module, torch.jit.ScriptModule)
        self._keywords = set() if self._is_script else set(inspect.signature(self.module.forward).parameters)
        # Dynamic quantisation scales by the range of the whole batch.
        classes = [getattr(layer, "original_name", "") + type(layer).__module__ for layer in self.module.modules()]
        self.takes_batches = not any("quantized.dynamic" in name or "PackedParams" in name for name in classes)
        self.sha256 = _script_digest(_script_bytes(self.module)) if self._is_script else digest(self.module)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "module": _script_bytes(self.module) if self._is_script else self.module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._is_script:
            self.module = torch.jit.load(io.BytesIO(state["module"]))

    def run(self, inputs: Arrays, rng: np.random.Generator) -> Arrays:
        with torch.no_grad():
            outputs = self.forward(self.module, self.tensors(inputs))
        return {name: _array(value) for name, value in outputs.items()}

    def lineages(self, inputs: Arrays) -> dict[str, Lineage]:
        module = private_copy(self.module)
        names = {id(weights): name for name, weights in module.named_parameters()}
        for weights in module.parameters():
            weights.requires_grad_(weights.is_floating_point())
        with torch.enable_grad():
            outputs = self.forward(module, self.tensors(inputs))
        return {name: _lineage(getattr(value, "grad_fn", None), names) for name, value in outputs.items()}

    def tensors(self, inputs: Arrays) -> dict[Any, torch.Tensor]:
        """Copies, since a module may write into its argument. Floats take the type of its weights."""
        return {
            key: torch.tensor(values, dtype=self._dtype if values.dtype.kind == "f" else None)
            for key, values in inputs.items()
        }

    def forward(self, module: Any, tensors: dict[Any, torch.Tensor]) -> dict[str, Any]:
        """The module's outputs by name, as it returns them."""
        if None in tensors:
            result = module(tensors[None])
        elif len(tensors) > 1 and tensors.keys() <= self._keywords:
            result = module(**tensors)
        else:
            result = module(tensors)
        return {name or "0": value for name, value in self._leaves(result, "")}

    def _leaves(self, value: Any, name: str) -> Iterator[tuple[str, Any]]:
        """The arrays in nested tuples and dicts, each named by its positions or keys, as in ``1.mean``."""
        if hasattr(value, "_asdict"):
            value = value._asdict()
        if isinstance(value, Mapping | tuple | list):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._leaves(item, f"{name}.{key}" if name else str(key))
        elif isinstance(value, torch.distributions.Distribution):
            self.gave_distribution = True
            yield name, _mode(value) if self.deterministic else value.sample()
        elif hasattr(value, "get_actions"):  # one of SB3's distributions
            self.gave_distribution = True
            yield name, value.get_actions(deterministic=self.deterministic)
        elif isinstance(value, torch.Tensor | np.ndarray | np.generic | int | float):
            yield name, value


def private_copy(module: torch.nn.Module) -> Any:
    """A deep copy, also of a module that has kept a result of its last call, as SB3's policies do."""
    with _DetachingCopies():
        return copy.deepcopy(module)


class _DetachingCopies(TorchFunctionMode):
    """torch refuses to deep-copy a tensor that autograd has recorded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _mode(distribution: Any) -> torch.Tensor:
    """The likeliest action. For a squashed Gaussian it is the squashed mean, as RL libraries take it."""
    if isinstance(distribution, torch.distributions.Independent):
        return _mode(distribution.base_dist)
    if isinstance(distribution, torch.distributions.TransformedDistribution):
        return torch.distributions.ComposeTransform(distribution.transforms)(_mode(distribution.base_dist))
    if isinstance(distribution, torch.distributions.Bernoulli):  # its own mode is NaN at 0.5
        return distribution.probs.round()
    return distribution.mode


def _array(value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.array(value)
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True).copy()


def _lineage(last: Any, names: dict[int, str]) -> Lineage:
    """Read autograd's graph back from the node ``last``. ``names`` has those of the weights, by their id."""
    if last is None:
        return Lineage()
    seen = set()
    pending = [last]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    weights = frozenset(names.get(id(node.variable), "") for node in seen if hasattr(node, "variable"))
    while last is not None and last.name().startswith(_KEEPING_VALUES):
        last = last.next_functions[0][0]
    is_opaque = last is None or "Backward" not in last.name() or "::" in last.name()  # as in a compiled graph
    return Lineage(None if is_opaque else last.name().startswith("Tanh"), weights)


def _script_bytes(module: Any) -> bytes:
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    return buffer.getvalue()


def _script_digest(saved: bytes) -> str:
    """The SHA-256 of the code, the attributes and the weights in a TorchScript archive."""
    with zipfile.ZipFile(io.BytesIO(saved)) as archive:
        members = [archive.read(name) for name in sorted(archive.namelist()) if not name.endswith(_SCRIPT_REMARKS)]
    return hashlib.sha256(b"".join(hashlib.sha256(member).digest() for member in members)).hexdigest()
