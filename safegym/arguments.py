"""Checks of the arguments that users pass, with error messages that name the argument and the remedy."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

from safegym.errors import ArgumentError

P = ParamSpec("P")
R = TypeVar("R")
_NEAREST_TO_ONE = 1e-12
"""A level must stay further than this below 1, so that ``1 - level`` is more than rounding error."""


def whole_number(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """Check a count.

    Args:
        name: The argument's name, for the error message.
        value: What the user gave. A float such as ``1e5`` counts; a bool does not.
        least: The smallest value allowed.
        most: The largest value allowed, if there is one.

    Returns:
        The value as an ``int``.

    Raises:
        ArgumentError: If it is not a whole number in the range.
    """
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())  # such as 1e5
    if not is_whole or isinstance(value, bool) or value < least or (most is not None and value > most):
        span = f", {least} or more" if most is None else f" from {least} to {most:,}"
        raise ArgumentError(f"{name} is {value!r}. Give a whole number{span}.")
    return int(value)


def probability(name: str, value: Any) -> float:
    """Check a probability, which may be 0 or 1.

    Args:
        name: The argument's name, for the error message.
        value: What the user gave.

    Returns:
        The value as a ``float``.

    Raises:
        ArgumentError: If it is not a number in [0, 1].
    """
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name} is {value!r}. Give a probability from 0 to 1, such as 0.95.")
    return float(value)


def level(name: str, value: Any, least: float = 0) -> float:
    """Check a confidence level or a threshold. Samples can establish neither 0 nor 1, so both are refused.

    Args:
        name: The argument's name, for the error message.
        value: What the user gave.
        least: The smallest value allowed.

    Returns:
        The value as a ``float``.

    Raises:
        ArgumentError: If it is not a number in (0, 1), or is below ``least``.
    """
    if not isinstance(value, Real) or not least <= float(value) < 1 - _NEAREST_TO_ONE or not value:
        why = " No number of episodes can show a probability of 1." if value == 1 else ""
        raise ArgumentError(f"The {name} is {value!r}. Give a probability between {least} and 1, such as 0.95.{why}")
    return float(value)


def checks_option_names(**refusals: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function raise ``ArgumentError`` for an unknown keyword, where Python would raise ``TypeError``.

    Every mistake in a user's input is then a ``SafeGymError``, and the signature still needs no ``**options``.

    Args:
        **refusals: The messages for keywords that the function leaves out on purpose.

    Returns:
        A decorator, which keeps the signature and the docstring.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        known = inspect.signature(function).parameters.keys()

        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            if unknown := kwargs.keys() - known:
                name = min(unknown)
                raise ArgumentError(refusals.get(name, f"There is no option {name}=. Check its spelling."))
            return function(*args, **kwargs)

        return checked

    return decorate
