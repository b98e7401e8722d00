"""The names of a PRISM or JANI model's states, made on demand since there may be millions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_DEFAULT_BITS = 64
_BATCH = 50_000


@dataclass(frozen=True, eq=False)
class Valuations(Sequence[str]):
    """Distinct names such as ``x=2 & done=false``.

    Attributes:
        packed: ``(S, n)`` bytes: the bits of each state's variables, least significant first.
        variables: UMB's description of each field of those bits.
    """

    packed: np.ndarray
    variables: list[dict[str, Any]]

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, state: Any) -> Any:
        return self._names(self.packed[state]) if isinstance(state, slice) else self._names(self.packed[[state]])[0]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _BATCH):
            yield from self[start : start + _BATCH]

    def _names(self, packed: np.ndarray) -> list[str]:
        bits = np.unpackbits(packed, axis=1, bitorder="little")
        columns = []
        start = 0
        for variable in self.variables:
            size = variable["padding"] if "padding" in variable else variable["type"].get("size", _DEFAULT_BITS)
            if _tells_states_apart(variable):
                weights = np.uint64(1) << np.arange(size, dtype=np.uint64)
                values, index = np.unique(bits[:, start : start + size] @ weights, return_inverse=True)
                texts = [f"{variable['name']}={_value(variable, value, size)}" for value in values.tolist()]
                columns.append(np.array(texts, object)[index].tolist())
            start += size
        return list(map(" & ".join, zip(*columns, strict=True))) if columns else ["0"] * len(packed)


def _tells_states_apart(variable: dict[str, Any]) -> bool:
    """Storm's own bits do not, nor a variable with one value, nor a real one, which it allows only as a reward."""
    if "padding" in variable or variable["name"] == "_OutOfBoundsBit" or variable["type"]["type"] == "double":
        return False
    return "lower" not in variable or variable["lower"] != variable.get("upper")


def _value(variable: dict[str, Any], bits: int, size: int) -> str:
    kind = variable["type"]["type"]
    if kind == "bool":
        return "true" if bits else "false"
    if kind == "int" and bits >> (size - 1):
        bits -= 1 << size
    return str(bits + variable.get("offset", 0))
