"""The commands for finite MDPs."""

from __future__ import annotations

from typing import Annotated, Any

import typer
from typer import Option

from safegym.arguments import probability
from safegym.cli import mdp_sources as sources
from safegym.cli import options, parsing
from safegym.cli.options import Text
from safegym.cli.output import emit, working
from safegym.cli.spreading import spread
from safegym.errors import ArgumentError

app = typer.Typer(help="Exact safety, safe policies and learned bounds for a finite MDP.", no_args_is_help=True)

ModelArgument = Annotated[sources.ModelOptions, sources.source]
Rewards = Annotated[bool, Option("--rewards", help="The cost is minus the env's reward, not 1 a step.")]
Policy = Annotated[
    Text, Option(metavar="POLICY", help="uniform, a CSV file of state and action, a .json result, or an SB3 zip.")
]
MaxRisk = Annotated[float, Option(metavar="P", help="The highest probability of unsafe before goal.")]
MinGoal = Annotated[float | None, Option(metavar="P", help="The least probability of goal before unsafe.")]
UnsafeCost = Annotated[float, Option(metavar="C", help="Paid once, at the first unsafe event.")]


def _spec(require: options.Texts, horizon: int | None, on_termination: Text) -> Any:
    """The ``Spec`` of ``--require``, if it is given."""
    if not require:
        if on_termination is not None:
            raise ArgumentError("--on-termination decides the formulas of --require. Give one, or leave it out.")
        return None
    return parsing.spec({"require": require, "horizon": horizon, "on_termination": on_termination})


@app.command()
@spread
def safety(
    model: ModelArgument,
    policy: Policy = None,
    horizon: options.Horizon = None,
    require: options.Require = None,
    on_termination: options.OnTermination = None,
    trust: options.Trust = False,
    json: options.Json = None,
    report: options.Report = None,
) -> None:
    """The probabilities of goal, unsafe and never ending under a policy, by default the uniform one.

    With --require, those of success, failure and undecided.
    """
    from safegym import tabular

    spec = _spec(require, horizon, on_termination)
    result: Any
    with working(json, report, reads=[model.text, policy]):
        mdp = model.read(needs_labels=spec is None)
        agent = sources.read_policy(policy, mdp, trust)
        if spec is not None or horizon is None:
            result = tabular.evaluate(mdp, agent, spec)
        else:
            result = tabular.reach_avoid(mdp, agent, horizon)
    emit(result, json, report)


@app.command()
@spread
def safest(
    model: ModelArgument,
    reach: Annotated[bool, Option("--reach", help="Find the likeliest way to a goal instead.")] = False,
    horizon: Annotated[int | None, Option(metavar="N", help="With --reach or --require: the steps.")] = None,
    require: options.Require = None,
    on_termination: options.OnTermination = None,
    json: options.Json = None,
    report: options.Report = None,
) -> None:
    """The policy with the least risk, and among those the likeliest to reach a goal.

    With --require, the policy likeliest to meet the formulas.
    """
    from safegym import tabular

    spec = _spec(require, horizon, on_termination)
    if spec is not None and reach:
        raise ArgumentError('--require does not go with --reach. Write the goal as --require "goal: eventually(...)".')
    if horizon is not None and not reach and spec is None:
        raise ArgumentError("--horizon bounds the steps to a goal. Give --reach with it, or --require.")
    with working(json, report, reads=[model.text]):
        mdp = model.read(needs_labels=spec is None)
        result = tabular.reach_avoid(mdp, horizon=horizon) if reach else tabular.safest_policy(mdp, spec)
    emit(result, json, report)


@app.command()
@spread
def solve(
    model: ModelArgument,
    max_risk: MaxRisk = 0.05,
    min_goal: MinGoal = None,
    unsafe_cost: UnsafeCost = 0.0,
    rewards: Rewards = False,
    frontier: Annotated[bool, Option("--frontier", help="List the least cost for every risk instead.")] = False,
    json: options.Json = None,
    report: options.Report = None,
) -> None:
    """The cheapest policy whose risk is at most --max-risk."""
    from safegym import tabular

    if frontier and min_goal is not None:
        raise ArgumentError("--frontier weighs the cost against the risk alone. Leave out --min-goal.")
    result: Any
    with working(json, report, reads=[model.text]):
        mdp = model.read(rewards)
        if frontier:
            result = tabular.frontier(mdp, unsafe_cost=unsafe_cost)
        else:
            result = tabular.solve_constrained(mdp, max_risk, min_goal=min_goal, unsafe_cost=unsafe_cost)
    emit(result, json, report)


@app.command()
@spread
def learn(
    model: ModelArgument,
    steps: Annotated[int, Option(metavar="N", help="How many steps to explore.")] = 200_000,
    policy: Policy = None,
    max_risk: Annotated[
        float | None, Option(metavar="P", help="Find a cheap policy certified under this risk.")
    ] = None,
    support: Annotated[bool, Option("--support", help="Take the possible next states from the model.")] = False,
    rewards: Rewards = False,
    confidence: options.Confidence = 0.95,
    seed: options.Seed = 0,
    trust: options.Trust = False,
    json: options.Json = None,
    report: options.Report = None,
) -> None:
    """Bounds from samples alone: on the safest policy, on --policy, or on a cheap one under --max-risk.

    MODEL is simulated, or is a saved log. --unsafe and --goal may also be conditions, such as "reward < 0".
    """
    from safegym import tabular

    if policy is not None and max_risk is not None:
        raise ArgumentError("--policy judges a policy, and --max-risk finds one. Give one of them.")
    probability("--max-risk", max_risk or 0)
    result: tabular.Result
    with working(json, report, reads=[model.text, policy]):
        source, keywords = model.samples()
        cost = "rewards" if rewards else None
        learned = tabular.learn(source, steps, seed=seed, confidence=confidence, support=support, cost=cost, **keywords)
        initial = model.initial
        if policy is not None:
            result = tabular.evaluate(learned, sources.read_policy(policy, learned.template, trust), initial=initial)
        elif max_risk is not None:
            result = tabular.solve_constrained(learned, max_risk, initial)
        else:
            result = tabular.safest_policy(learned, initial=initial)
    emit(result, json, report)


@app.command()
@spread
def convert(
    model: ModelArgument,
    output: Annotated[str, typer.Argument(help="The file to write: .drn, .csv or .npz.")],
    rewards: Rewards = False,
) -> None:
    """Save a model, with its unsafe states, goals, costs and start, in the format of OUTPUT's suffix."""
    from safegym.mdp.writing import saved_suffix

    saved_suffix(output)
    with working(output, reads=[model.text]):
        mdp = model.read(rewards, needs_labels=False)
        mdp.save(output)
    typer.echo("\n".join([f"Wrote {mdp!r} to {output}", *mdp.notes]))
