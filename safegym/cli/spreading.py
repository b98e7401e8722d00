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
    """A command that Typer can read, from one whose parameters may be groups of options.

    A parameter annotated ``Annotated[T, make]`` is replaced by the parameters of the function ``make``. When the
    command runs, it gets what ``make`` returns for their values.
    """
    parameters = inspect.signature(command, eval_str=True).parameters
    makers = {}
    group_options = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in parameters.items():
        make = typing.get_args(parameter.annotation)[-1]
        if inspect.isfunction(make):
            makers[name] = make
            group_options[name] = inspect.signature(make, eval_str=True).parameters
            flat += group_options[name].values()
        else:
            flat.append(parameter)

    @functools.wraps(command)
    def run(**given: Any) -> None:
        with exits_as_errors():
            groups = {}
            with quiet():  # a group may import the user's modules
                for name, make in makers.items():
                    groups[name] = make(**{option: given.pop(option) for option in group_options[name]})
            command(**given, **groups)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
    return run
