"""The part of an agent that turns prepared observations into actions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from safegym.policies.policy import Memory
from safegym.policies.sb3.inputs import Parts


class Actor(ABC):
    """A network with its action distribution. It takes observations that are already normalised and stacked."""

    samples: bool | None = True
    """Whether it has a stochastic mode of its own; ``None`` where that is not known."""
    recurrent: bool = False
    masked: bool = False
    holds_users_code: bool = False
    """Whether a custom policy class, module or hook acts in it, which may keep state or mix the rows of a batch."""

    @property
    def parameters(self) -> int:
        """The number of weights in its network; 0 where it is not known."""
        return 0

    @abstractmethod
    def act(self, parts: Parts, masks: np.ndarray | None, rng: np.random.Generator | None, memory: Memory) -> Any:
        """Compute what SB3's ``predict`` gives.

        Args:
            parts: The network's input, for n episodes, at least one.
            masks: ``(n, A)`` booleans for the allowed actions, if it is ``masked``.
            rng: The generator to sample from, or ``None`` for the mode of the distribution.
            memory: Holds the LSTM state and gSDE's noise; updated in place.

        Returns:
            ``(n, *action_space.shape)`` actions.
        """

    def probabilities(self, parts: Parts, masks: np.ndarray | None) -> np.ndarray | None:
        """``(n, A)`` probabilities of each ``Discrete`` action when sampling; ``None`` where not known."""
        return None


def episode_noise(std: np.ndarray, count: int, rng: np.random.Generator, memory: Memory) -> np.ndarray:
    """gSDE's matrices ``(n, latent, A)``: each episode draws its own, once, where SB3 shares one across a batch."""
    if "gsde" not in memory:
        memory["gsde"] = std * rng.standard_normal((count, *std.shape), np.float32)
    return memory["gsde"]
