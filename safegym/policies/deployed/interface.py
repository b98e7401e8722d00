"""What a deployed policy needs of a network, whichever library runs it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.policies.declared_input import Input

Arrays = dict[Any, np.ndarray]
"""A network's inputs or outputs, by name and in order."""


@dataclass(frozen=True)
class Lineage:
    """How an output was computed.

    Attributes:
        squashed: Whether its last operation, apart from reshaping and casting, is tanh or softsign; ``None`` if that
            cannot be seen.
        weights: The names of the weights that it depends on.
    """

    squashed: bool | None = None
    weights: frozenset[str] = frozenset()


class Network(ABC):
    """A function from named arrays to named arrays."""

    kind: str
    """What a certificate calls it."""
    name: str
    sha256: str | None
    parameters: int
    """The number of its weights."""
    inputs: tuple[Input, ...] | None = None
    """``None`` for a network that declares none."""
    takes_batches: bool = True
    """False where a batch is known to give other results than its rows, each on its own."""
    draws: bool = False
    """Whether it draws random numbers from the generator that it is given."""
    gave_distribution: bool = False
    """Whether a call has returned a distribution, which it can sample."""

    @abstractmethod
    def run(self, inputs: Arrays, rng: np.random.Generator) -> Arrays:
        """Compute all outputs."""

    @abstractmethod
    def lineages(self, inputs: Arrays) -> dict[str, Lineage]:
        """The lineage of each output, given an example of the inputs."""
