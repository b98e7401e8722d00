"""A torch module, run on a traced state.

The module runs on an example, and each of its basic operations is repeated in NumPy on the traced twins of the tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from safegym.proofs.agents import layers
from safegym.proofs.symbolic.graph import Unsupported
from safegym.proofs.symbolic.values import is_constant, objects, wrapped

_CHECKS = ("_is_all_true", "_is_any_true")
"""With these, ``torch.distributions`` validates its arguments, and does nothing else."""
_SHAPE_ONLY = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")


def _scaled(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda a, b, alpha=1: function(a, b if alpha == 1 else alpha * b)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduced(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
        return function(x, axis=tuple(dim) or None if isinstance(dim, list) else dim, keepdims=keepdim)

    return reduced


def _cast(x: Any, dtype: Any = None, **_: Any) -> Any:
    return x if dtype is None else x.astype(torch.empty(0, dtype=dtype).numpy().dtype)


def _batch_norm(x: Any, scale: Any, shift: Any, mean: Any, variance: Any, *settings: Any) -> Any:
    return (layers.normalized(x, mean, variance, settings[-1], scale, shift),)


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    return np.where(beta * x > threshold, x, layers.softplus(beta * x) / beta)


_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "cos", "exp", "floor", "log", "maximum", "minimum", "reciprocal")},
    **{name: getattr(np, name) for name in ("sign", "sin", "sqrt", "tanh", "where", "logical_and", "logical_or")},
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
    "atan": np.arctan,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    **dict.fromkeys(("mm", "mv", "dot", "bmm"), np.matmul),
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit_no_training"), _batch_norm),
    "_log_softmax": lambda x, dim, _: layers.log_softmax(x, dim),
    "_softmax": lambda x, dim, _: layers.softmax(x, dim),
    "_to_copy": _cast,
    "add": _scaled(np.add),
    "addmm": lambda bias, a, b: a @ b + bias,
    "amax": _reduction(np.max),
    "argmax": _reduction(np.argmax),
    "cat": lambda tensors, dim=0: np.concatenate(tensors, dim),
    "clamp": lambda x, min=None, max=None: np.clip(x, min, max),
    "clamp_max": np.minimum,
    "clamp_min": np.maximum,
    "clone": lambda x, **_: x,
    "copy": lambda target, source: np.broadcast_to(source, target.shape),
    "elu": lambda x, alpha=1, scale=1, input_scale=1: scale * layers.elu(x * input_scale, alpha),
    "hardtanh": lambda x, min_val=-1, max_val=1: np.clip(x, min_val, max_val),
    "leaky_relu": layers.leaky_relu,
    "logsumexp": _reduction(lambda x, **options: np.log(np.sum(np.exp(x), **options))),
    "mean": _reduction(np.mean),
    "relu": layers.relu,
    "rsub": _scaled(lambda a, b: b - a),
    "sigmoid": layers.sigmoid,
    "silu": lambda x: x * layers.sigmoid(x),
    "softplus": _softplus,
    "stack": lambda tensors, dim=0: np.stack(tensors, dim),
    "sub": _scaled(np.subtract),
    "sum": _reduction(np.sum),
}
"""By their names in ATen. An operation in place has the same name with ``_`` after it."""


class _Twins(TorchDispatchMode):
    """Keeps a traced array for the storage of each tensor that depends on the state, so that views need no rule.

    Where an operation has no rule, its error takes the array's place. It is raised only if the action depends on it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._storages: dict[int, Any] = {}
        self._alive: list[torch.Tensor] = []

    def has(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.untyped_storage().data_ptr() in self._storages

    def read(self, value: Any) -> Any:
        """The twin of a tensor, or its plain numbers."""
        if not self.has(value):
            return value.numpy(force=True) if isinstance(value, torch.Tensor) else value
        storage = self._storages[value.untyped_storage().data_ptr()]
        if isinstance(storage, Unsupported):
            raise storage
        return wrapped(objects(storage[_positions(value)]))

    def write(self, tensor: torch.Tensor, twin: Any) -> None:
        address = tensor.untyped_storage().data_ptr()
        self._alive.append(tensor)  # so that no other tensor gets its address
        if isinstance(twin, Unsupported):
            self._storages[address] = twin
            return
        if address not in self._storages:
            whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
            self._storages[address] = objects(whole.numpy())
        if not isinstance(self._storages[address], Unsupported):
            self._storages[address][_positions(tensor)] = objects(twin).reshape(tensor.shape)

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        name = operator.overloadpacket.__name__
        depends = any(map(self.has, tree_leaves((arguments, options))))
        if not depends or operator.is_view or name in (*_CHECKS, *_SHAPE_ONLY, "_unsafe_view"):
            return operator(*arguments, **options)
        try:
            twins = self._repeated(name, *tree_map(self.read, (arguments, options)))
        except Unsupported as error:
            twins = error
        result = operator(*arguments, **options)
        if not isinstance(tree_leaves(result)[0], torch.Tensor):
            raise Unsupported("branches on the state in Python, or calls item(). Choose with torch.where.")
        twins = list(twins) if isinstance(twins, tuple) else [twins]
        lost = twins[0] if isinstance(twins[0], Unsupported) else Unsupported(f"reads a side result of torch's {name}.")
        for position, tensor in enumerate(tree_leaves(result)):
            if tensor.numel():
                self.write(tensor, twins[position] if position < len(twins) else lost)
        return result

    @staticmethod
    def _repeated(name: str, arguments: Any, options: Any) -> Any:
        try:
            return _OPERATORS[name.removesuffix("_")](*arguments, **options)
        except (KeyError, TypeError):
            raise Unsupported(f"uses torch's {name}, which has no bound.") from None


def _positions(tensor: torch.Tensor) -> np.ndarray:
    """Where each number of a tensor lies in its storage."""
    steps = zip(np.indices(tensor.shape, sparse=True), tensor.stride(), strict=True)
    return np.asarray(tensor.storage_offset() + sum(index * stride for index, stride in steps))


def traced_call(compute: Callable[[], Any], tensor: torch.Tensor, twin: Any) -> Any:
    """The traced twin of the tensor that ``compute`` returns, given that of the ``tensor`` which it reads.

    Raises:
        Unsupported: If the result depends on an operation that has no bound.
    """
    twins = _Twins()
    twins.write(tensor, _cast(twin, tensor.dtype))
    with torch.no_grad(), twins:
        output = compute()
    result = twins.read(output)
    if is_constant(result) and not isinstance(output, torch.Tensor):
        raise Unsupported("leaves torch before its output. Return a tensor.")
    return result


def run_traced(network: Any, name: Any, inputs: Any, output: str) -> Any:
    """Compute one output of a ``TorchNetwork`` from its one input, which has this ``name``."""
    tensors = network.tensors({name: np.zeros(inputs.shape)})
    return traced_call(lambda: network.forward(network.module, tensors)[output], tensors[name], inputs)
