"""The command that proves bounds for every start."""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Argument, Option

import safegym
from safegym.cli import groups, parsing
from safegym.cli import options as o
from safegym.cli.output import EXIT_STATUS, INTERRUPTED, emit, working
from safegym.errors import ArgumentError


def prove(
    agent: Annotated[str, Argument(help=o.AGENT)],
    *,
    env: Annotated[str, Option(metavar="ID", help="module:equations, safegym/Integrator-v0 or safegym/CWH-v0.")],
    env_kwargs: o.EnvKwargs = None,
    start: Annotated[
        o.Texts, Option(metavar="STATE|BOX", help="A start, as 0.5,0, or a box of them, as -1:1,0:0.5. Repeat it.")
    ] = None,
    spec: groups.Spec,
    threshold: Annotated[float | None, Option(metavar="P", help="The probability to prove for every start.")] = None,
    seconds: Annotated[float, Option(metavar="S", help="The most time to take.")] = 60,
    json_file: o.Json = None,
    report: o.Report = None,
    loading: groups.Loading,
) -> None:
    """Bound the probability of success from every start, where the equations are known. It exits as certify does."""
    if not loading["deterministic"] or loading["frame_stack"]:
        raise ArgumentError("A proof takes neither --stochastic nor --frame-stack. Use certify.")
    with working(json_file, report, reads=[agent, loading["vecnormalize"]]):
        keywords = parsing.keywords(env_kwargs or [])
        system = parsing.env(env)
        proof = safegym.prove(
            parsing.agent(agent),
            system,
            parsing.spec(spec, {"env": system, "env_kwargs": keywords}),
            starts=[parsing.starts(text) for text in start] if start else None,
            threshold=threshold,
            seconds=seconds,
            progress=True,
            env_kwargs=keywords,
            vecnormalize=loading["vecnormalize"],
            trust=loading["trust"],
        )
    emit(proof, json_file, report)
    raise typer.Exit(INTERRUPTED if proof.ending == "interrupted" else EXIT_STATUS[proof.verdict])
