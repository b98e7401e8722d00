"""The interface between ``Model`` and the methods that fit a log.

``Model`` checks the user's arguments and saves files. The mathematics is in an ``Estimator``, which a ``Method`` fits.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from safegym.embedding.maximal import Maximal
from safegym.embedding.safety import Safety
from safegym.frames import Frame
from safegym.policies import Policy
from safegym.specs import Specification
from safegym.transitions import Transitions


class Method(ABC):
    """The settings of one way to fit a log: ``Residual`` or ``Classic``."""

    @abstractmethod
    def fit(self, log: Transitions, seed: int) -> Estimator:
        """Fit the ``log``. The ``seed`` fixes the random numbers of the fit and of all later answers."""


@dataclass(frozen=True, eq=False, repr=False)
class Estimator(ABC):
    """A fitted method. ``Model`` has already checked the policies, specs and actions that reach it."""

    log: Transitions
    seed: int

    @abstractmethod
    def evaluate(self, policy: Policy | None, spec: Specification, quick: bool) -> Safety:
        """The safety function of ``policy``, from the one-step model alone. See ``Model.evaluate``."""

    @abstractmethod
    def maximize(self, spec: Specification, actions: np.ndarray) -> Maximal:
        """The safest policy over ``(k, m)`` candidate ``actions``. See ``Model.maximize``."""

    @abstractmethod
    def summary(self) -> str:
        """What was fitted, in a line for ``print(model)``. It may fit what was left for the first answer."""

    def brief(self) -> str:
        """The same for ``repr(model)``, which must fit nothing."""
        return self.summary()

    def with_episodes(self, safety: Safety, policy: Policy | None) -> Safety:
        """Correct ``safety`` with the log's own episodes of ``policy``. By default it is returned unchanged."""
        return safety

    def act(self, policy: Policy | None, frame: Frame, rng: np.random.Generator) -> np.ndarray:
        """The policy's ``(n, m)`` actions at a frame of n states. In a closed loop, m is 0."""
        if policy is None or self.log.action_layout is None:
            return np.empty((len(frame), 0), np.float32)
        return policy.actions(frame, self.log.action_layout, rng, {})
