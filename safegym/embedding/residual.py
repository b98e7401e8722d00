"""The default method."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from safegym.embedding.classic import ClassicModel
from safegym.embedding.model import Method, Model
from safegym.transitions import Transitions


@dataclass(frozen=True)
class Residual(Method):
    def fit(self, log: Transitions, seed: int) -> Model:
        log = log.take(np.sort(np.random.default_rng(seed).permutation(len(log))[:600]))
        return ClassicModel(log, seed, 0.2 * float(log.states.std(axis=0).mean()) + 1e-6, 1.0)
