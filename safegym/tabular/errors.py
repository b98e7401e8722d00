"""Errors of the questions that have no answer."""

from __future__ import annotations

from safegym.errors import SafeGymError


class InfeasibleError(SafeGymError, ValueError):
    """No policy does what was asked. ``least_risk`` is the least that one can achieve, where that is the obstacle."""

    def __init__(self, message: str, least_risk: float | None = None) -> None:
        super().__init__(message)
        self.least_risk = least_risk


class UnboundedError(SafeGymError, ValueError):
    """A cycle of negative cost makes every policy worse than another."""
