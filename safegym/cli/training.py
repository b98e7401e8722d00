"""The command that trains or repairs an agent."""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Argument, Option

import safegym
from safegym.cli import groups, parsing
from safegym.cli import options as o
from safegym.cli.output import EXIT_STATUS, INTERRUPTED, emit, working
from safegym.storage.files import folder_for


def train(
    algorithm: Annotated[str, Argument(help="Such as PPO, SAC or module:Class; or the zip or folder to repair.")],
    *,
    out: Annotated[str, Option(metavar="FOLDER", help="Receives the model, its normaliser and its certificate.")],
    setting: groups.Environment,
    spec: groups.Spec,
    threshold: Annotated[float, Option(metavar="P", help="The probability of success to reach.")] = 0.95,
    confidence: o.Confidence = 0.95,
    steps: Annotated[int | None, Option(metavar="N", help="The env steps of training.")] = None,
    n_envs: Annotated[int | None, Option(metavar="N", help="The envs that are trained on at once.")] = None,
    max_episodes: Annotated[int | None, Option(metavar="N", help="The most for one try at a certificate.")] = None,
    hyperparameters: Annotated[
        o.Texts, Option("--hyperparams", metavar="JSON|KEY=VALUE", help="Arguments of the algorithm.")
    ] = None,
    json_file: o.Json = None,
    report: o.Report = None,
    vecnormalize: Annotated[o.Text, Option(metavar="FILE", help="The statistics of the agent to repair.")] = None,
    frame_stack: Annotated[int | None, Option(metavar="N", help="The n_stack that it was trained with.")] = None,
    trust: o.Trust = False,
    running: groups.Running,
    checkpoint: Annotated[o.Text, Option(metavar="FILE", help="Keep the progress here, and go on from it.")] = None,
) -> None:
    """Train for the highest return that can be certified. The exit status is that of the certificate."""
    with working():
        folder = folder_for(out)
    with working(str(folder / "model.zip"), json_file, report, checkpoint, reads=_files_of(algorithm)):
        result = safegym.train(
            parsing.agent(algorithm),
            spec=parsing.spec(spec, setting),
            threshold=threshold,
            confidence=confidence,
            steps=steps,
            n_envs=n_envs,
            max_episodes=max_episodes,
            checkpoint=checkpoint,
            vecnormalize=vecnormalize,
            frame_stack=frame_stack,
            trust=trust,
            **parsing.keywords(hyperparameters or []) | setting | running,
        )
        result.save(folder)
    emit(result, json_file, report)
    typer.echo(f"Wrote {out}", err=True)
    raise typer.Exit(INTERRUPTED if result.interrupted else EXIT_STATUS[result.verdict])


def _files_of(agent: str) -> list[str]:
    """The zips that the argument may name, none of which the repaired agent may replace."""
    return [agent, f"{agent}.zip", f"{agent}/model.zip"]
