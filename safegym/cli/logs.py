"""The commands that make a log, and ask questions of one."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Annotated, Any

import typer
from typer import Argument, Option

import safegym
from safegym.cli import groups, log_options, parsing
from safegym.cli import options as o
from safegym.cli.output import EXIT_STATUS, emit, working
from safegym.errors import ArgumentError


def collect(
    *,
    steps: Annotated[int, Option(metavar="N", help="The number of transitions.")],
    out: Annotated[str, Option(metavar="LOG", help="An .npz or a .csv file.")],
    setting: groups.Environment,
    policy: o.Policy = None,
    explore: Annotated[float, Option(metavar="SHARE", help="The share of the policy's actions that are random.")] = 0,
    episode_length: Annotated[int | None, Option(metavar="N", help="Cut episodes short; 1 samples starts.")] = None,
    loading: groups.Loading,
    running: groups.Running,
) -> None:
    """Log transitions from an environment, under a policy or random actions."""
    with working(out, reads=[policy, loading["vecnormalize"]]):
        log = safegym.collect(
            policy=parsing.agent(policy),
            steps=steps,
            episode_length=episode_length,
            explore=explore,
            **setting | loading | running,
        )
        if out.lower().endswith(".csv"):
            log.to_csv(out)
        else:
            log.save(out)
    typer.echo(f"Wrote {out}: {log}")


def estimate(
    log: Annotated[str, Argument(help="An .npz, CSV or Parquet file, a Minari dataset or an SB3 replay buffer.")],
    *,
    policy: o.Policy = None,
    spec: groups.Spec,
    at: Annotated[o.Texts, Option(metavar="STATE", help="A state to ask about; by default, the log's starts.")] = None,
    seed: o.Seed = 0,
    json_file: o.Json = None,
    report: o.Report = None,
    independent: Annotated[
        bool, Option("--independent", help="The episodes are independent, unselected and of one policy: certify it.")
    ] = False,
    threshold: o.Threshold = None,
    confidence: o.Confidence = 0.95,
    loading: groups.Loading,
    reading: log_options.Reading,
) -> None:
    """Estimate a policy's safety from a log, with no new episodes. With no policy: that of whatever acted in it."""
    from safegym.transitions import LogWarning

    if independent and (policy or at):
        raise ArgumentError("--independent certifies the logged policy over the logged starts. Drop --policy and --at.")
    if threshold is not None and not independent:
        raise ArgumentError(
            "An estimate has no verdict. To certify the logged policy, add --independent, if the log's episodes are "
            "independent, unselected, and of one fixed policy. Otherwise drop --threshold."
        )
    result: Any
    with working(json_file, report, reads=[log, policy, loading["vecnormalize"]]):
        question = parsing.spec(spec)
        states = [parsing.state(text) for text in at] if at else None
        agent = None if policy is None else safegym.as_policy(parsing.agent(policy), **loading)
        with warnings.catch_warnings(action="ignore", category=LogWarning):  # its notes are printed below
            steps = safegym.Transitions.load(log, **reading, trust=loading["trust"])
        if independent:
            result = safegym.certify_log(steps, question, independent=True, threshold=threshold, confidence=confidence)
        else:
            for note in steps.notes:  # a certificate prints them itself
                typer.echo(f"Note: {note}", err=True)
            result = safegym.survey(steps, agent, question, at=states, seed=seed)
            result = replace(result, policy_name=policy or "", log_name=log)
    emit(result, json_file, report)
    raise typer.Exit(EXIT_STATUS[result.verdict] if independent else 0)
