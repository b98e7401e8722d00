"""From the text of options to the arguments of the Python calls."""

from __future__ import annotations

import ast
import json
import os
import pkgutil
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import safegym
from safegym.errors import ArgumentError


def agent(text: str | None) -> Any:
    """A path, or ``module:function``."""
    if text is not None and re.fullmatch(r"[\w.]+:[\w.]+", text) and not os.path.exists(text):
        return imported(text)
    return text


def imported(text: str | None) -> Any:
    try:
        return None if text is None else pkgutil.resolve_name(text)
    except (ImportError, AttributeError, ValueError) as error:
        raise ArgumentError(f"Cannot import {text}: {error}. Write module:name, for a module in reach.") from error


def agent_options(
    stochastic: bool, vecnormalize: str | None, no_vecnormalize: bool, frame_stack: int | None, trust: bool
) -> dict[str, Any]:
    if vecnormalize and no_vecnormalize:
        raise ArgumentError("--vecnormalize and --no-vecnormalize contradict each other. Give one of them.")
    statistics = False if no_vecnormalize else vecnormalize
    return {"deterministic": not stochastic, "vecnormalize": statistics, "frame_stack": frame_stack, "trust": trust}


def env_options(
    kwargs: list[str] | None, wrappers: list[str] | None, start: str | None, set_state: str | None
) -> dict[str, Any]:
    named = (text.strip().partition(" ") for text in wrappers or ())
    return {
        "env_kwargs": keywords(kwargs or []),
        "wrappers": [(name, keywords([rest])) for name, _, rest in named],
        "starts": None if start is None else starts(start),
        "set_state": imported(set_state),
    }


def keywords(texts: list[str]) -> dict[str, Any]:
    """Each text is a JSON or Python dict, or ``key=value`` pairs between spaces or commas."""
    found: dict[str, Any] = {}
    for text in filter(None, map(str.strip, texts)):
        if isinstance(whole := _value(text), dict):
            found |= whole
            continue
        _, *parts = re.split(r"(?:^|[,\s]+)([A-Za-z_]\w*)\s*=", text)
        if _ or text.startswith("{"):
            raise ArgumentError(f"""Cannot read {shlex.quote(text)}. Write '{{"dim": 3}}' or dim=3.""")
        found |= {key: _value(value.strip()) for key, value in zip(parts[::2], parts[1::2], strict=True)}
    return found


def _value(text: str) -> Any:
    for read in (json.loads, ast.literal_eval, float):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text)
    return text


def state(text: str) -> list[float]:
    try:
        return [float(part) for part in re.split(r"[,\s]+", text.strip("[]() "))]
    except ValueError:
        raise ArgumentError(f"Cannot read the state {text!r}. Write numbers between commas, as in 0.5,-1.") from None


def starts(text: str) -> Any:
    """A state; or a box, as ``low:high`` for each column or as ``[[lows], [highs]]``."""
    if corners := re.fullmatch(
        r"(?:Box)?[\[(]?\s*\[([^\[\]]*)\]\s*(?:,|:|\.\.)\s*\[([^\[\]]*)\]\s*[\])]?", text.strip()
    ):
        return safegym.Box(*map(state, corners.groups()))
    ranges = [re.split(r":|\.\.", part) for part in text.strip("[]() ").split(",")]
    if all(len(ends) == 1 for ends in ranges):
        return state(text)
    if any(len(ends) > 2 for ends in ranges):
        raise ArgumentError(f"Cannot read the box {text!r}. Write low:high for each column, as in -1:1,0:0.5.")
    low, high = (state(",".join(ends[side] for ends in ranges)) for side in (0, -1))
    return safegym.Box(low, high) if len(low) > 1 else safegym.Box(low[0], high[0])


def spec(
    safe: str | None,
    target: str | None,
    horizon: int | None,
    hitting: str | None,
    on_termination: str | None,
    env: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Without ``--safe``, the options change the environment's own spec."""
    given = {"safe": safe, "target": target, "horizon": horizon, "hitting": hitting, "on_termination": on_termination}
    given = {key: value for key, value in given.items() if value is not None}
    if env is None and env_kwargs is not None and not given:
        return None  # the agent's run folder names the environment, which may have a spec of its own
    if safe is not None and horizon is not None:
        return safegym.ReachAvoid(**given)  # type: ignore[arg-type]
    from safegym.rollouts import open_env

    system = None if env is None else open_env(env, env_kwargs=env_kwargs).system
    if system is None:
        missing = " and ".join(f"--{key}" for key in ("safe", "horizon") if key not in given)
        raise ArgumentError(f'Give {missing}, as in --safe "not terminated" --horizon 200.')
    if safe is None:
        return system.adapted_spec(**given)
    return safegym.ReachAvoid(**given, horizon=system.default_spec().horizon)  # type: ignore[arg-type]


@contextmanager
def executor(scheduler: str | None) -> Iterator[Any]:
    if scheduler is None:
        yield None
        return
    try:
        from distributed import Client

        client = Client(scheduler, timeout=10, set_as_default=False)
    except ImportError as error:
        raise ArgumentError('--scheduler needs Dask. In the checkout, run: pip install ".[dask]"') from error
    except (OSError, ValueError) as error:
        raise ArgumentError(f"Cannot reach a Dask scheduler at {scheduler}: {error}. Check the address.") from error
    with client:
        yield client
