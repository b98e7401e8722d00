"""The commands that make and check certificates."""

from __future__ import annotations

import os
from typing import Annotated, Any

import typer
from typer import Argument, Option

import safegym
from safegym.cli import options as o
from safegym.cli import parsing
from safegym.cli.output import EXIT_STATUS, INTERRUPTED, emit, working

_AGENT = "An SB3 zip, an rl-zoo3 run folder, or module:function."
CertificateFile = Annotated[str, Argument(metavar="CERT.json", help="What certify --json wrote.")]
OtherAgent = Annotated[o.Text, Option("--agent", metavar="AGENT", help="The agent, if it has moved or was no file.")]


def certify(
    agent: Annotated[str, Argument(help=_AGENT)],
    env: o.Env = None,
    safe: o.Safe = None,
    target: o.Target = None,
    horizon: o.Horizon = None,
    hitting: o.Hitting = None,
    on_termination: o.OnTermination = None,
    threshold: o.Threshold = None,
    confidence: o.Confidence = 0.95,
    episodes: Annotated[int | None, Option(metavar="N", help="Run exactly this many.")] = None,
    max_episodes: Annotated[int | None, Option(metavar="N", help="The most for a run that stops by itself.")] = None,
    start: o.Start = None,
    seed: o.Seed = 0,
    no_estimate: Annotated[bool, Option("--no-estimate", help="Skip the embedding.")] = False,
    json_file: o.Json = None,
    report: o.Report = None,
    stochastic: o.Stochastic = False,
    vecnormalize: o.VecNormalize = None,
    no_vecnormalize: o.NoVecNormalize = False,
    frame_stack: o.FrameStack = None,
    trust: o.Trust = False,
    env_kwargs: o.EnvKwargs = None,
    wrappers: o.Wrappers = None,
    set_state: o.SetState = None,
    state: Annotated[o.Text, Option(metavar="MODULE:FUNCTION", help="From observations and info to the state.")] = None,
    n_jobs: o.Jobs = None,
    scheduler: o.Scheduler = None,
    checkpoint: Annotated[o.Text, Option(metavar="FILE", help="Keep the progress here, and go on from it.")] = None,
) -> None:
    """Bound the probability that an agent stays safe and reaches its target."""
    with working(json_file, report, checkpoint, reads=[agent, vecnormalize]), parsing.executor(scheduler) as executor:
        setting = parsing.env_options(env_kwargs, wrappers, start, set_state)
        cert = safegym.certify(
            parsing.agent(agent),
            env,
            parsing.spec(safe, target, horizon, hitting, on_termination, env, setting["env_kwargs"]),
            threshold=threshold,
            confidence=confidence,
            episodes=episodes,
            max_episodes=max_episodes,
            seed=seed,
            estimate=not no_estimate,
            state=parsing.imported(state),
            n_jobs=n_jobs,
            executor=executor,
            checkpoint=checkpoint,
            progress=True,
            **setting,
            **parsing.agent_options(stochastic, vecnormalize, no_vecnormalize, frame_stack, trust),
        )
        if cert.estimate is not None and cert.verdict in ("refuted", "inconclusive"):
            cert.envelope  # noqa: B018  (once found, it is printed and saved with the certificate)
    finish(cert, json_file, report)


def finish(cert: Any, json_file: str | None, report: str | None) -> None:
    if cert.stopped != "interrupted":
        emit(cert, json_file, report)
        raise typer.Exit(EXIT_STATUS[cert.verdict])
    kept = json_file is not None and json_file != "-" and os.path.exists(json_file)
    emit(cert, None if kept else json_file)
    if kept:
        typer.echo(f"{json_file} holds an earlier result, and is left as it was.", err=True)
    raise typer.Exit(INTERRUPTED)


def compare(
    agents: Annotated[list[str], Argument(help=_AGENT)],
    env: o.Env = None,
    safe: o.Safe = None,
    target: o.Target = None,
    horizon: o.Horizon = None,
    hitting: o.Hitting = None,
    on_termination: o.OnTermination = None,
    threshold: o.Threshold = None,
    confidence: o.Confidence = 0.95,
    episodes: Annotated[int, Option(metavar="N", help="For each agent.")] = 1000,
    start: o.Start = None,
    seed: o.Seed = 0,
    json_file: o.Json = None,
    stochastic: o.Stochastic = False,
    no_vecnormalize: o.NoVecNormalize = False,
    frame_stack: o.FrameStack = None,
    trust: o.Trust = False,
    env_kwargs: o.EnvKwargs = None,
    wrappers: o.Wrappers = None,
    set_state: o.SetState = None,
    n_jobs: o.Jobs = None,
) -> None:
    """Rank several agents, with bounds that hold together. The exit status is that of the first."""
    with working(json_file, reads=agents):
        setting = parsing.env_options(env_kwargs, wrappers, start, set_state)
        result = safegym.compare(
            {name: parsing.agent(name) for name in agents},
            env,
            parsing.spec(safe, target, horizon, hitting, on_termination, env, setting["env_kwargs"]),
            episodes=episodes,
            confidence=confidence,
            threshold=threshold,
            seed=seed,
            n_jobs=n_jobs,
            progress=True,
            **setting,
            **parsing.agent_options(stochastic, None, no_vecnormalize, frame_stack, trust),
        )
    emit(result, json_file)
    raise typer.Exit(EXIT_STATUS[result.certificates[result.ranking[0]].verdict])


def replay(
    certificate: CertificateFile,
    episode: Annotated[int | None, Option(metavar="N", help="By default, the first that failed.")] = None,
    gif: Annotated[o.Text, Option(metavar="FILE.gif", help="Save the episode as an animation.")] = None,
    agent: OtherAgent = None,
    set_state: o.SetState = None,
    trust: o.Trust = False,
) -> None:
    """Repeat one episode of a certificate exactly, and say where it failed."""
    with working(gif, reads=[certificate]):
        changes = {"agent": parsing.agent(agent), "set_state": parsing.imported(set_state), "trust": trust}
        result = safegym.replay(certificate, episode, gif=gif, **changes)
    typer.echo(result)


def verify(
    certificate: CertificateFile, agent: OtherAgent = None, set_state: o.SetState = None, trust: o.Trust = False
) -> None:
    """Run a stored certificate again. The exit status is 3 unless agent, environment and result all match."""
    with working():
        changes = {"agent": parsing.agent(agent), "set_state": parsing.imported(set_state), "trust": trust}
        result = safegym.verify(certificate, progress=True, **changes)
    typer.echo(result)
    raise typer.Exit(0 if result else EXIT_STATUS["refuted"])
