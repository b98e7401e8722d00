"""All the random numbers of some episodes, as independent standard normals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from safegym.errors import LimitError

MAX_NUMBERS = 500_000
"""The most random numbers of one source in one episode."""
ONCE = ("start", "reset", "parameter")
"""The sources that are drawn from once in an episode, before its first step."""


@dataclass
class Tape:
    """The numbers z that fix n episodes. Whoever draws in an episode reads them in order, through a ``TapeGenerator``.

    A tape has no end: a number is drawn when it is first needed, which leaves all of them independent. Each step has
    its own numbers, so a step that draws more than before does not shift those of the later ones.

    Attributes:
        count: n.
        sources: ``(n, steps, draws)`` for each source of randomness, such as ``"env"``. Step k's lead to x_k.
    """

    count: int
    sources: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def numbers_per_episode(self) -> int:
        return sum(values[0].size for values in self.sources.values())

    def reaching(self, source: str, steps: int, draws: int, rng: np.random.Generator) -> np.ndarray:
        """The array of a source, which is first extended with new numbers if it has fewer steps or draws."""
        old = self.sources.get(source, np.empty((self.count, 0, 0), np.float32))
        if old.shape[1] < steps or old.shape[2] < draws:
            shape = (self.count, max(steps, old.shape[1]), max(draws, old.shape[2]))
            if shape[1] * shape[2] > MAX_NUMBERS:
                raise LimitError(
                    f"The {source} draws over {MAX_NUMBERS:,} random numbers in an episode. Shorten the horizon."
                )
            self.sources[source] = rng.standard_normal(shape, np.float32)
            self.sources[source][:, : old.shape[1], : old.shape[2]] = old
        return self.sources.get(source, old)

    def take(self, rows: np.ndarray | slice) -> Tape:
        """The tape of some of the episodes."""
        return Tape(len(np.arange(self.count)[rows]), {name: values[rows] for name, values in self.sources.items()})

    @classmethod
    def join(cls, parts: Sequence[Tape], rng: np.random.Generator) -> Tape:
        """The episodes of all the parts, in order. Parts that are shorter than others are extended."""
        sources = {}
        for name in dict.fromkeys(name for part in parts for name in part.sources):
            _, steps, draws = np.max([part.sources[name].shape for part in parts if name in part.sources], axis=0)
            sources[name] = np.concatenate([part.reaching(name, steps, draws, rng) for part in parts])
        return cls(sum(part.count for part in parts), sources)

    def perturbed(self, size: float, rng: np.random.Generator) -> Tape:
        """The preconditioned Crank-Nicolson proposal √(1 − s²) z + s ε, which keeps z standard normal.

        See Cotter, Roberts, Stuart and White (2013). At s = 1 the result is independent of this tape.
        """
        keep = np.float32(np.sqrt(1 - size**2))
        moved = {
            name: keep * values + np.float32(size) * rng.standard_normal(values.shape, np.float32)
            for name, values in self.sources.items()
        }
        return Tape(self.count, moved)

    def redrawn_after(self, steps: np.ndarray, rng: np.random.Generator) -> Tape:
        """The same episodes up to each one's entry of ``(n,)`` steps, and new numbers after it."""
        sources = {}
        for name, values in self.sources.items():
            is_later = np.arange(values.shape[1])[:, None] > steps[:, None, None]
            sources[name] = np.where(is_later, rng.standard_normal(values.shape, np.float32), values)
        return Tape(self.count, sources)
