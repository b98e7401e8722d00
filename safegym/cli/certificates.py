"""The commands that make and check certificates."""

from __future__ import annotations

import os
from typing import Annotated, Any

import typer
from typer import Argument, Option

import safegym
from safegym.cli import conditions, groups, parsing
from safegym.cli import options as o
from safegym.cli.output import EXIT_STATUS, INTERRUPTED, emit, working
from safegym.storage.json_text import format_of

CertificateFile = Annotated[str, Argument(metavar="CERT.json", help="What certify --json wrote.")]


def certify(
    agent: Annotated[str, Argument(help=o.AGENT)],
    *,
    setting: groups.Environment,
    spec: groups.Spec,
    threshold: o.Threshold = None,
    confidence: o.Confidence = 0.95,
    episodes: Annotated[int | None, Option(metavar="N", help="Run exactly this many.")] = None,
    max_episodes: Annotated[int | None, Option(metavar="N", help="The most for a run that stops by itself.")] = None,
    no_estimate: Annotated[bool, Option("--no-estimate", help="Skip the embedding.")] = False,
    state: Annotated[o.Text, Option(metavar="MODULE:FUNCTION", help="From observations and info to the state.")] = None,
    json_file: o.Json = None,
    report: o.Report = None,
    loading: groups.Loading,
    running: groups.Running,
    checkpoint: Annotated[o.Text, Option(metavar="FILE", help="Keep the progress here, and go on from it.")] = None,
) -> None:
    """Bound the probability that an agent stays safe and reaches its target."""
    with working(json_file, report, checkpoint, reads=[agent, loading["vecnormalize"]]):
        cert = safegym.certify(
            parsing.agent(agent),
            spec=parsing.spec(spec, setting),
            threshold=threshold,
            confidence=confidence,
            episodes=episodes,
            max_episodes=max_episodes,
            estimate=not no_estimate,
            state=parsing.imported(state),
            checkpoint=checkpoint,
            **setting | loading | running,
        )
        is_wanted = report is not None or not cert.stopped_early  # an envelope then takes further episodes
        if is_wanted and cert.estimate is not None and cert.verdict in ("refuted", "inconclusive"):
            cert.envelope  # noqa: B018  (once found, it is printed and saved with the certificate)
    _finish(cert, json_file, report, interrupted=cert.stopped == "interrupted")


def _finish(cert: Any, json_file: str | None, report: str | None, *, interrupted: bool) -> None:
    """Print and save a certificate or a sweep, and exit with its status. An interrupted run replaces no file."""
    if not interrupted:
        emit(cert, json_file, report)
        raise typer.Exit(EXIT_STATUS[cert.verdict])
    kept = json_file is not None and json_file != "-" and os.path.exists(json_file)
    emit(cert, None if kept else json_file)
    if kept:
        typer.echo(f"{json_file} holds an earlier result, and is left as it was.", err=True)
    raise typer.Exit(INTERRUPTED)


def sweep(
    agent: Annotated[str, Argument(help=o.AGENT)],
    *,
    over: Annotated[
        list[str], Option(metavar="NAME=A,B,C", help="The values of a parameter; also LOW:HIGH:COUNT. Repeat it.")
    ],
    setting: groups.Environment,
    spec: groups.Spec,
    threshold: o.Threshold = None,
    confidence: o.Confidence = 0.95,
    episodes: Annotated[int | None, Option(metavar="N", help="Run exactly this many at each point.")] = None,
    max_episodes: Annotated[int | None, Option(metavar="N", help="The most for a point that stops by itself.")] = None,
    json_file: o.Json = None,
    report: o.Report = None,
    loading: groups.Loading,
    running: groups.Running,
    checkpoint: Annotated[o.Text, Option(metavar="FOLDER", help="Keep the progress here, and go on from it.")] = None,
) -> None:
    """Certify an agent at each value of some parameters. The exit status is 0 only if every point is certified."""
    with working(json_file, report, reads=[agent, loading["vecnormalize"]]):
        result = safegym.sweep(
            parsing.agent(agent),
            spec=parsing.spec(spec, setting),
            over=conditions.grid(over),
            threshold=threshold,
            confidence=confidence,
            episodes=episodes,
            max_episodes=max_episodes,
            checkpoint=checkpoint,
            **setting | loading | running,
        )
    _finish(result, json_file, report, interrupted=result.interrupted)


def compare(
    agents: Annotated[list[str], Argument(help=o.AGENT)],
    *,
    setting: groups.Environment,
    spec: groups.Spec,
    threshold: o.Threshold = None,
    confidence: o.Confidence = 0.95,
    episodes: Annotated[int, Option(metavar="N", help="For each agent.")] = 1000,
    json_file: o.Json = None,
    report: o.Report = None,
    loading: groups.Loading,
    running: groups.Running,
) -> None:
    """Rank several agents, with bounds that hold together. The exit status is that of the highest ranked."""
    with working(json_file, report, reads=[*agents, loading["vecnormalize"]]):
        result = safegym.compare(
            {name: parsing.agent(name) for name in agents},
            spec=parsing.spec(spec, setting),
            episodes=episodes,
            confidence=confidence,
            threshold=threshold,
            **setting | loading | running,
        )
    emit(result, json_file, report)
    raise typer.Exit(EXIT_STATUS[result.certificates[result.ranking[0]].verdict])


def certify_mean(
    agent: Annotated[str, Argument(help=o.AGENT)],
    *,
    setting: groups.Environment,
    term: Annotated[str, Option(metavar="TEXT", help="What each step adds to the total.")] = 'info["cost"]',
    horizon: Annotated[int, Option(metavar="N", help="The number of steps.")],
    maximum: Annotated[float, Option(metavar="X", help="The largest total that any episode could have.")],
    minimum: Annotated[float, Option(metavar="X", help="The least.")] = 0.0,
    budget: Annotated[float | None, Option(metavar="X", help="Certify that the mean is at most this.")] = None,
    at_least: Annotated[float | None, Option(metavar="X", help="Certify that the mean is at least this.")] = None,
    tail: Annotated[
        float | None, Option(metavar="SHARE", help="Bound the lowest share with --at-least, the highest with --budget.")
    ] = None,
    confidence: o.Confidence = 0.95,
    episodes: Annotated[int, Option(metavar="N", help="Run exactly this many.")] = 1000,
    json_file: o.Json = None,
    report: o.Report = None,
    loading: groups.Loading,
    running: groups.Running,
) -> None:
    """Bound the mean of an episode's total cost or return, or the mean of its worst episodes."""
    with working(json_file, report, reads=[agent, loading["vecnormalize"]]):
        result = safegym.certify_mean(
            parsing.agent(agent),
            term=term,
            horizon=horizon,
            maximum=maximum,
            minimum=minimum,
            budget=budget,
            at_least=at_least,
            tail=tail,
            confidence=confidence,
            episodes=episodes,
            **setting | loading | running,
        )
    emit(result, json_file, report)
    raise typer.Exit(EXIT_STATUS[result.verdict])


def replay(
    certificate: CertificateFile,
    *,
    episode: Annotated[int | None, Option(metavar="N", help="By default, the first that failed.")] = None,
    gif: Annotated[o.Text, Option(metavar="FILE.gif", help="Save the episode as an animation.")] = None,
    changes: groups.Changes,
) -> None:
    """Repeat one episode of a certificate, or a failure of what risk --json wrote, and say where it failed."""
    with working(gif, reads=[certificate]):
        stored: Any = safegym.Risk.load(certificate) if format_of(certificate) == "safegym risk" else certificate
        result = safegym.replay(stored, episode, gif=gif, **changes)
    typer.echo(result)


def verify(certificate: CertificateFile, changes: groups.Changes) -> None:
    """Run a stored certificate again. The exit status is 3 if the result, the agent or the environment differs."""
    with working():
        result = safegym.verify(certificate, progress=True, **changes)
    typer.echo(result)
    raise typer.Exit(0 if result else EXIT_STATUS["refuted"])
