"""Errors that a user can cause. Each message names the cause and the remedy."""


class SafeGymError(Exception):
    """Base of every error that comes from the user's input."""


class ArgumentError(SafeGymError, ValueError):
    """An option has a value that makes no sense."""


class SpecError(SafeGymError, ValueError):
    """A set, a condition or a horizon is malformed, or does not fit the states."""


class PolicyError(SafeGymError):
    """An agent cannot be loaded, or does not fit the environment."""


class EnvError(SafeGymError):
    """An environment cannot be made, or cannot give independent episodes."""


class ShapeError(EnvError, ValueError):
    """An observation or an action does not have the shape of its space."""


class DataError(SafeGymError, ValueError):
    """A file, a log or a table is missing or malformed."""


class LimitError(SafeGymError):
    """The input is past a stated limit of size, nesting or memory."""


class InfeasibleError(SafeGymError, ValueError):
    """No policy meets the constraint that was asked for.

    Attributes:
        least_risk: The lowest probability of failure that any policy achieves, if that is the obstacle; else ``None``.
    """

    def __init__(self, message: str, least_risk: float | None = None) -> None:
        super().__init__(message)
        self.least_risk = least_risk


class UnboundedError(SafeGymError, ValueError):
    """A cycle of negative cost makes the optimal cost minus infinity, so that no policy is optimal."""
