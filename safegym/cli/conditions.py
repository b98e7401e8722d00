"""From the text of ``--vary``, ``--over`` and the noises to the arguments of the Python calls."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from safegym.arguments import whole_number
from safegym.cli import parsing
from safegym.errors import ArgumentError

_NUMBER = r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
_TO = r"(?::|\.\.)"
_MOST_VALUES = 10_000


def varied(texts: list[str]) -> dict[str, Any]:
    """Each text is ``NAME=LOW:HIGH``, ``NAME=A,B,C`` or ``NAME=norm(0,1)``, with any distribution of SciPy's."""
    return _by_name("--vary", "wind_power=0:20", texts, _distribution)


def grid(texts: list[str]) -> dict[str, Any]:
    """Each text is ``NAME=A,B,C``, or ``NAME=LOW:HIGH:COUNT`` for evenly spaced values."""
    return _by_name("--over", "wind_power=0,5,10", texts, _listed_or_spaced)


def noise(text: str) -> Any:
    """One number for all columns, or a list with one for each."""
    numbers = parsing.state(text)
    return numbers[0] if len(numbers) == 1 else numbers


def _by_name(flag: str, example: str, texts: list[str], read: Callable[[str, str], Any]) -> dict[str, Any]:
    found = {}
    for text in texts:
        name, _, rest = (part.strip() for part in text.partition("="))
        name = name if "[" in name else name.replace("-", "_")
        if not name or not rest:
            raise ArgumentError(f"Cannot read {flag} {text!r}. Write a name and its values, as in {example}.")
        if name in found:
            raise ArgumentError(f"{flag} names {name} twice. Give all its values at once, as in {example}.")
        found[name] = read(name, rest)
    return found


def _distribution(name: str, text: str) -> Any:
    if ends := re.fullmatch(f"{_NUMBER}{_TO}{_NUMBER}", text) or re.fullmatch(rf"\({_NUMBER},{_NUMBER}\)", text):
        return float(ends[1]), float(ends[2])
    if call := re.fullmatch(r"(?:scipy\.)?(?:stats\.)?(\w+)\((.*)\)", text):
        words = [word for word in call[2].split(",") if word.strip()]
        arguments = [parsing.state(word)[0] for word in words if "=" not in word]
        keywords = parsing.keywords([word for word in words if "=" in word])
        if call[1].lower() == "uniform":
            raise ArgumentError(f"SciPy's uniform takes a width, not an upper end. Write {name}=LOW:HIGH.")
        from safegym.rollouts.operating.distributions import decode_distribution

        return decode_distribution(name, {"scipy": call[1].lower(), "args": arguments, "kwds": keywords})
    return _listed(name, text)


def _listed_or_spaced(name: str, text: str) -> list[Any]:
    spaced = re.fullmatch(f"{_NUMBER}:{_NUMBER}:{_NUMBER}", text)
    if spaced is None:
        return _listed(name, text)
    count = whole_number(f"The count of {name}", float(spaced[3]), 2, _MOST_VALUES)
    values = [float(f"{value:.12g}") for value in np.linspace(float(spaced[1]), float(spaced[2]), count)]
    are_whole = "." not in text and all(value.is_integer() for value in values)
    return [int(value) for value in values] if are_whole else values


def _listed(name: str, text: str) -> list[Any]:
    whole = parsing.value(text)
    if isinstance(whole, list | tuple):
        return list(whole)
    if re.match(f"{_NUMBER}{_TO}", text):
        raise ArgumentError(f"Cannot read {name}={text}. --vary takes LOW:HIGH, and --over takes LOW:HIGH:COUNT.")
    return [parsing.value(word) for word in re.split(r"[,;\s]+", text.strip("[]() ,"))]
