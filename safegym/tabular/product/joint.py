"""The product for a spec, and for a policy that has memory of its own."""

from __future__ import annotations

import numpy as np

from safegym.errors import SpecError
from safegym.frames import Frame
from safegym.policies import Policy
from safegym.policies.controllers import Controller
from safegym.specs import Monitor, Reading, Specification
from safegym.tabular.product.construction import LIMITS, Limits, Product
from safegym.tabular.product.dynamics import FiniteDynamics


class JointMonitor(Monitor):
    """Gives the outcomes of ``monitor``. Its memory is that of ``controller``, and then that of ``monitor``."""

    def __init__(self, monitor: Monitor, controller: Controller) -> None:
        self._monitor = monitor
        self._controller = controller
        self.width = controller.width + monitor.width

    def advance(self, memory: np.ndarray, frame: Frame) -> Reading:
        split = self._controller.width
        own = self._controller.update(memory[:, :split], frame)
        reading = self._monitor.advance(memory[:, split:], frame)
        self.width = split + self._monitor.width
        return Reading(reading.outcome, np.hstack([own, reading.memory]), frame)


def product_for(
    dynamics: FiniteDynamics,
    spec: Specification,
    policy: Policy | None = None,
    *,
    starts: np.ndarray | None = None,
    time_limit: float = np.inf,
    limits: Limits = LIMITS,
) -> Product:
    """The product in whose nodes both the verdict and the policy's action are Markov.

    Args:
        dynamics: The MDP.
        spec: What success means.
        policy: If it is a ``Controller``, its memory takes the first columns of each node's.
        starts: ``(n,)`` states in which an episode may begin; by default, all.
        time_limit: The step at which episodes are truncated.
        limits: The largest product.

    Raises:
        SpecError: If the spec reads what the MDP does not hold.
        LimitError: If the product is too large.
    """
    if spec.env_attributes:
        raise SpecError(
            f"The spec reads `{spec.env_attributes[0]}`, which an MDP does not hold. Write it in terms of state, "
            "action and reward."
        )
    spec.check(dynamics.layout, action_layout=dynamics.action_layout)
    monitor = spec.monitor()
    has_memory = spec.has_memory
    time_varying = spec.time_varying
    if isinstance(policy, Controller):
        monitor = JointMonitor(monitor, policy)
        has_memory = True
        time_varying |= policy.update_varies_before(spec.horizon)
    return Product(
        dynamics,
        monitor,
        spec.horizon,
        has_memory=has_memory,
        time_varying=time_varying,
        starts=starts,
        time_limit=time_limit,
        limits=limits,
    )
