"""Lets a command take a group of options as one parameter, which Typer cannot."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any

from safegym.cli.exits import exits_as_errors
from safegym.cli.output import quiet


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter ``Annotated[T, make]`` gives way to the options of ``make``, and gets what that returns."""
    own = inspect.signature(command, eval_str=True).parameters
    makers = {name: make for name in own if inspect.isfunction(make := typing.get_args(own[name].annotation)[-1])}
    members = {name: inspect.signature(make, eval_str=True).parameters for name, make in makers.items()}

    @functools.wraps(command)
    def run(**given: Any) -> None:
        with exits_as_errors():
            with quiet():  # a group may import the user's modules
                groups = {name: make(**{key: given.pop(key) for key in members[name]}) for name, make in makers.items()}
            command(**given, **groups)

    flat = [one.replace(kind=one.KEYWORD_ONLY) for name in own for one in members.get(name, {name: own[name]}).values()]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in flat}
    return run
