"""From the text of options to the arguments of the Python calls."""

from __future__ import annotations

import ast
import json
import os
import pkgutil
import re
import shlex
from contextlib import closing, suppress
from typing import Any

import safegym
from safegym.errors import ArgumentError

_TWO_CORNERS = re.compile(r"(?:Box)?[\[(]?\s*\[([^\[\]]*)\]\s*(?:,|:|\.\.)\s*\[([^\[\]]*)\]\s*[\])]?")
"""Two lists in brackets, as in ``[[-1, 0], [1, 2]]``, ``[-1, 0]:[1, 2]`` or ``Box([-1, 0], [1, 2])``."""


def split_agent(text: str) -> tuple[str, str]:
    """An agent's path or name, and the options that follow it after a space, as ``key=value`` pairs or JSON."""
    found = None if os.path.exists(text) else re.fullmatch(r"(.+?)\s+((?:[a-z_]+=|\{).*)", text, re.DOTALL)
    return (found[1], found[2]) if found else (text, "")


def agent(text: str | None) -> Any:
    """The function that ``module:function`` names, or else the text itself, as a path; with any options of its own."""
    if text is not None and (parts := split_agent(text))[1]:
        from safegym.policies.loading import WithOptions

        return WithOptions(agent(parts[0]), keywords([parts[1]]))
    if text is not None and re.fullmatch(r"[\w.]+:[\w.]+", text) and not os.path.exists(text):
        return imported(text)
    return text


def env(text: str | None) -> Any:
    """The ``Equations`` that ``module:name`` names, or else the text itself, as an id."""
    if text is not None and re.fullmatch(r"[\w.]+:\w+", text):
        with suppress(Exception):  # Gymnasium imports the same module for the id, and reports its error
            if isinstance(found := imported(text), safegym.Equations):
                return found
    return text


def imported(text: str | None) -> Any:
    """The object that ``module:name`` names, or ``None`` for no text.

    Raises:
        ArgumentError: If it cannot be imported.
    """
    try:
        return None if text is None else pkgutil.resolve_name(text)
    except SystemExit as error:
        raise ArgumentError(
            f'Importing {text} called sys.exit({error.code!r}). Put its script under if __name__ == "__main__".'
        ) from error
    except (ImportError, AttributeError, ValueError) as error:
        raise ArgumentError(f"Cannot import {text}: {error}. Write module:name, for a module in reach.") from error


def keywords(texts: list[str]) -> dict[str, Any]:
    """Each text is a JSON or Python dict, or ``key=value`` pairs between spaces or commas."""
    found: dict[str, Any] = {}
    for text in filter(None, map(str.strip, texts)):
        if isinstance(whole := value(text), dict):
            found |= whole
            continue
        before_first_key, *parts = re.split(r"(?:^|[,\s]+)([A-Za-z_]\w*)\s*=", text)
        if before_first_key or text.startswith("{"):
            raise ArgumentError(f"""Cannot read {shlex.quote(text)}. Write '{{"dim": 3}}' or dim=3.""")
        found |= {key: value(word.strip()) for key, word in zip(parts[::2], parts[1::2], strict=True)}
    return found


def value(text: str) -> Any:
    """The text as JSON, a Python literal or a float such as ``inf``; else as it is."""
    for read in (json.loads, ast.literal_eval, float):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text)
    return text


def state(text: str) -> list[float]:
    """The numbers of one state, written between commas or spaces, with or without brackets."""
    try:
        return [float(part) for part in re.split(r"[,\s]+", text.strip("[]() "))]
    except ValueError:
        raise ArgumentError(f"Cannot read the state {text!r}. Write numbers between commas, as in 0.5,-1.") from None


def starts(text: str) -> Any:
    """A state; or a box, as ``low:high`` for each column or as ``[[lows], [highs]]``."""
    if corners := _TWO_CORNERS.fullmatch(text.strip()):
        return safegym.Box(*map(state, corners.groups()))
    ranges = [re.split(r":|\.\.", part) for part in text.strip("[]() ").split(",")]
    if all(len(ends) == 1 for ends in ranges):
        return state(text)
    if any(len(ends) > 2 for ends in ranges):
        raise ArgumentError(f"Cannot read the box {text!r}. Write low:high for each column, as in -1:1,0:0.5.")
    low = state(",".join(ends[0] for ends in ranges))
    high = state(",".join(ends[-1] for ends in ranges))
    return safegym.Box(low, high) if len(low) > 1 else safegym.Box(low[0], high[0])


def spec(given: dict[str, Any], setting: dict[str, Any] | None = None) -> Any:
    """The spec that the options state. Without ``--safe``, they change the default spec of a safegym environment.

    Args:
        given: The spec's options that were given, by their Python names.
        setting: The environment's options, or ``None`` for a command with no environment.

    Returns:
        A ``ReachAvoid`` or a ``Spec``; or ``None``, to take the default of the environment in the agent's run folder.

    Raises:
        ArgumentError: If options contradict each other, or one is missing.
    """
    from safegym.specs.options import check_compatible, spec_from_options

    check_compatible(given.keys())
    options = dict(given)
    if "require" in given:
        options["require"] = clauses(given["require"])
    if "recipe" in given:
        from safegym.recipes import named_recipe

        name, _, rest = options.pop("recipe").strip().partition(" ")
        return named_recipe(name, keywords([rest]), **options)
    if setting and setting["env"] is None and not given:
        return None
    return spec_from_options(options, lambda: _system(setting))


def clauses(texts: list[str]) -> str | dict[str, str]:
    """From texts of the form ``NAME: FORMULA``. A formula with no name is named by its text."""
    found = {}
    for text in texts:
        named = re.fullmatch(r"""([^:\[\]"']+):(.*)""", text, re.DOTALL)  # a formula's own colons are in [] or quotes
        if named is None and len(texts) == 1:
            return text
        name, formula = named.groups() if named else (text, text)
        if name.strip() in found:
            raise ArgumentError(f"--require names {name.strip()!r} twice. Give each clause a name of its own.")
        found[name.strip()] = formula
    return found


def _system(setting: dict[str, Any] | None) -> Any:
    """The ``System`` that ``--env`` names, or ``None`` if that is not one of safegym's environments."""
    if not setting or not setting["env"]:
        return None
    if isinstance(setting["env"], safegym.Equations):
        return setting["env"]
    from safegym.rollouts import open_env

    source = open_env(setting["env"], env_kwargs=setting["env_kwargs"])
    with closing(source.plain):
        return source.system


def dask_client(scheduler: str | None) -> Any:
    """A client of the Dask scheduler at this address, if one is given. Dask closes it when the process ends."""
    if scheduler is None:
        return None
    try:
        from distributed import Client

        return Client(scheduler, timeout=10, set_as_default=False)
    except ImportError as error:
        raise ArgumentError('--scheduler needs Dask. In the checkout, run: pip install ".[dask]"') from error
    except (OSError, ValueError) as error:
        raise ArgumentError(f"Cannot reach a Dask scheduler at {scheduler}: {error}. Check the address.") from error
