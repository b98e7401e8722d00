"""The commands that make a log, and ask questions of one."""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Argument, Option

import safegym
from safegym.cli import options as o
from safegym.cli import parsing
from safegym.cli.output import EXIT_STATUS, emit, working
from safegym.errors import ArgumentError

Columns = Annotated[o.Text, Option(metavar="NAMES", help="Columns of a CSV file or arrays of an .npz.")]


def collect(
    steps: Annotated[int, Option(metavar="N", help="The number of transitions.")],
    out: Annotated[str, Option(metavar="LOG", help="An .npz or a .csv file.")],
    env: o.Env = None,
    policy: o.Policy = None,
    explore: Annotated[float, Option(metavar="SHARE", help="The share of the policy's actions that are random.")] = 0,
    start: o.Start = None,
    episode_length: Annotated[int | None, Option(metavar="N", help="Cut episodes short; 1 samples starts.")] = None,
    seed: o.Seed = 0,
    stochastic: o.Stochastic = False,
    vecnormalize: o.VecNormalize = None,
    no_vecnormalize: o.NoVecNormalize = False,
    frame_stack: o.FrameStack = None,
    trust: o.Trust = False,
    env_kwargs: o.EnvKwargs = None,
    wrappers: o.Wrappers = None,
    set_state: o.SetState = None,
    n_jobs: o.Jobs = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Log transitions from an environment, under a policy or random actions."""
    with working(out, reads=[policy, vecnormalize]), parsing.executor(scheduler) as executor:
        log = safegym.collect(
            env,
            parsing.agent(policy),
            steps,
            seed=seed,
            episode_length=episode_length,
            explore=explore,
            n_jobs=n_jobs,
            executor=executor,
            progress=True,
            **parsing.env_options(env_kwargs, wrappers, start, set_state),
            **parsing.agent_options(stochastic, vecnormalize, no_vecnormalize, frame_stack, trust),
        )
        (log.to_csv if out.lower().endswith(".csv") else log.save)(out)
    typer.echo(f"Wrote {out}: {log}")


def estimate(
    log: Annotated[str, Argument(help="Our .npz, a D4RL .npz, a CSV file, a Minari dataset or an SB3 replay buffer.")],
    policy: o.Policy = None,
    safe: o.Safe = None,
    target: o.Target = None,
    horizon: o.Horizon = None,
    hitting: o.Hitting = None,
    on_termination: o.OnTermination = None,
    at: Annotated[o.Texts, Option(metavar="STATE", help="A state to ask about; by default, the log's starts.")] = None,
    seed: o.Seed = 0,
    json_file: o.Json = None,
    report: o.Report = None,
    independent: Annotated[
        bool, Option("--independent", help="The episodes are independent, unselected and of one policy: certify it.")
    ] = False,
    threshold: o.Threshold = None,
    confidence: o.Confidence = 0.95,
    stochastic: o.Stochastic = False,
    vecnormalize: o.VecNormalize = None,
    no_vecnormalize: o.NoVecNormalize = False,
    trust: o.Trust = False,
    states: Columns = None,
    actions: Columns = None,
    next_states: Columns = None,
    rewards: Columns = None,
    terminated: Columns = None,
    truncated: Columns = None,
    episode: Columns = None,
    time: Columns = None,
    info: Columns = None,
    decimal: Annotated[o.Text, Option(metavar=".|,", help="The decimal mark, where a CSV does not show it.")] = None,
    results: Annotated[o.Text, Option(metavar="leaving|arriving", help="The step that a row's reward is of.")] = None,
    ends: Annotated[o.Text, Option(metavar="terminated|truncated", help="What an unmarked end is.")] = None,
    clip_obs: Annotated[o.Text, Option(metavar="X", help="That of a replay buffer's VecNormalize.")] = None,
) -> None:
    """Estimate a policy's safety from a log, with no new episodes. With no policy: that of whatever acted in it."""
    if independent and (policy or at):
        raise ArgumentError("--independent certifies the logged policy over the logged starts. Drop --policy and --at.")
    with working(json_file, report, reads=[log, policy, vecnormalize]):
        spec = parsing.spec(safe, target, horizon, hitting, on_termination)
        columns = {"states": states, "actions": actions, "next_states": next_states, "rewards": rewards, "info": info}
        columns |= {"terminated": terminated, "truncated": truncated, "episode": episode, "time": time}
        reading = {"decimal": decimal, "results": results, "ends": ends, "clip_obs": clip_obs, "trust": trust}
        transitions = safegym.Transitions.load(log, **columns, **reading)
        if independent or threshold is not None:
            cert = safegym.certify_log(
                transitions, spec, independent=independent, threshold=threshold, confidence=confidence
            )
        else:
            from safegym.policies import as_policy

            loading = parsing.agent_options(stochastic, vecnormalize, no_vecnormalize, None, trust)
            agent = None if policy is None else as_policy(parsing.agent(policy), **loading)
            answer = safegym.survey(
                transitions, agent, spec, at=[parsing.state(x) for x in at] if at else None, seed=seed
            )
    result = cert if independent else answer
    emit(result, json_file, report)
    raise typer.Exit(EXIT_STATUS[cert.verdict] if independent else 0)
