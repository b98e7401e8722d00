"""The command that measures rare failures."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

import safegym
from safegym.cli import groups, parsing
from safegym.cli import options as o
from safegym.cli.output import emit, working


def risk(
    agent: Annotated[str, Argument(help=o.AGENT)],
    *,
    setting: groups.Environment,
    spec: groups.Spec,
    episodes: Annotated[int, Option(metavar="N", help="The whole budget.")] = 40_000,
    confidence: o.Confidence = 0.95,
    score: Annotated[
        o.Text, Option(metavar="MODULE:FUNCTION", help="From states to numbers that are lower nearer to failure.")
    ] = None,
    json_file: o.Json = None,
    report: o.Report = None,
    loading: groups.Loading,
    running: groups.Running,
) -> None:
    """Estimate the probability of a failure that is too rare to count. It never certifies."""
    with working(json_file, report, reads=[agent, loading["vecnormalize"]]):
        result = safegym.estimate_risk(
            parsing.agent(agent),
            spec=parsing.spec(spec, setting),
            episodes=episodes,
            confidence=confidence,
            score=parsing.imported(score),
            **setting | loading | running,
        )
    emit(result, json_file, report)
