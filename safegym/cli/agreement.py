"""The command that compares the actions of two agents."""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Argument, Option

import safegym
from safegym.cli import groups, parsing
from safegym.cli import options as o
from safegym.cli.output import EXIT_STATUS, emit, working


def agreement(
    a: Annotated[str, Argument(help=o.AGENT)],
    b: Annotated[str, Argument(help="Another, such as its export.")],
    *,
    setting: groups.Environment,
    tolerance: Annotated[float, Option(metavar="X", help="The gap that continuous actions may have.")] = 1e-3,
    budget: Annotated[float | None, Option(metavar="SHARE", help="Certify that at most this share differs.")] = None,
    horizon: Annotated[int, Option(metavar="N", help="The most steps in an episode.")] = 1000,
    episodes: Annotated[int, Option(metavar="N", help="For each agent.")] = 1000,
    confidence: o.Confidence = 0.95,
    json_file: o.Json = None,
    report: o.Report = None,
    loading: groups.Loading,
    running: groups.Running,
) -> None:
    """Bound how often two agents' actions differ on the states that they visit."""
    with working(json_file, report, reads=[a, b, loading["vecnormalize"]]):
        result = safegym.agreement(
            parsing.agent(a),
            parsing.agent(b),
            tolerance=tolerance,
            budget=budget,
            horizon=horizon,
            episodes=episodes,
            confidence=confidence,
            **setting | loading | running,
        )
    emit(result, json_file, report)
    raise typer.Exit(EXIT_STATUS[result.verdict])
