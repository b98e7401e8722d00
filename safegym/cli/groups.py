"""Options that go together. Each group is a function from its options to what the Python call takes."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Option

from safegym.cli import conditions, parsing
from safegym.cli import options as o
from safegym.errors import ArgumentError

Keywords = dict[str, Any]


def _spec(
    safe: Annotated[o.Text, Option(metavar="TEXT", help='What must always hold, such as "not terminated".')] = None,
    target: Annotated[o.Text, Option(metavar="TEXT", help="What must be reached. It needs no --safe.")] = None,
    require: Annotated[
        o.Texts, Option(metavar='"NAME: FORMULA"', help="A formula that must hold, in place of --safe; repeat it.")
    ] = None,
    recipe: Annotated[
        o.Text, Option(metavar="NAME[ KEY=VALUE]", help="A ready-made spec, such as lunar_lander or hopper.")
    ] = None,
    horizon: o.Horizon = None,
    hitting: Annotated[
        o.Text, Option(metavar="first|terminal", help="Reach the target at any step, or at the last.")
    ] = None,
    on_termination: o.OnTermination = None,
) -> Keywords:
    given = {
        "safe": safe,
        "target": target,
        "horizon": horizon,
        "hitting": hitting,
        "on_termination": on_termination,
        "require": require or None,
        "recipe": recipe,
    }
    return {key: value for key, value in given.items() if value is not None}


def _environment(
    env: Annotated[o.Text, Option(metavar="ID", help="A Gymnasium id, module:Id, or module:equations.")] = None,
    env_kwargs: o.EnvKwargs = None,
    wrappers: Annotated[
        o.Texts, Option("--wrapper", metavar="MODULE:CLASS[ JSON]", help="Wrap the environment; innermost first.")
    ] = None,
    start: Annotated[o.Text, Option(metavar="STATE|BOX", help="Start at 0.5,0 or uniformly in -1:1,0:0.5.")] = None,
    set_state: o.SetState = None,
    vary: Annotated[
        o.Texts, Option(metavar="NAME=LOW:HIGH", help="Draw it for each episode; also A,B,C or norm(0,1). Repeat it.")
    ] = None,
    sensor_noise: Annotated[str, Option(metavar="STD[,STD...]", help="Gaussian noise on what the agent sees.")] = "0",
    action_noise: Annotated[
        str, Option(metavar="STD[,STD...]", help="The same on its actions; if discrete, the share that are random.")
    ] = "0",
    action_delay: Annotated[int, Option(metavar="STEPS", help="Apply each action this many steps late.")] = 0,
) -> Keywords:
    named = (text.strip().partition(" ") for text in wrappers or ())
    return {
        "env": parsing.env(env),
        "env_kwargs": parsing.keywords(env_kwargs or []),
        "wrappers": [(name, parsing.keywords([rest])) for name, _, rest in named],
        "starts": None if start is None else parsing.starts(start),
        "set_state": parsing.imported(set_state),
        "vary": conditions.varied(vary or []),
        "sensor_noise": conditions.noise(sensor_noise),
        "action_noise": conditions.noise(action_noise),
        "action_delay": action_delay,
    }


def _loading(
    stochastic: Annotated[bool, Option("--stochastic", help="Sample the agent's actions.")] = False,
    vecnormalize: Annotated[
        o.Text, Option(metavar="FILE", help="Of VecNormalize or NormalizeObservation, if not beside the agent.")
    ] = None,
    no_vecnormalize: Annotated[bool, Option("--no-vecnormalize", help="The agent takes raw observations.")] = False,
    frame_stack: Annotated[int | None, Option(metavar="N", help="The n_stack of training's VecFrameStack.")] = None,
    trust: o.Trust = False,
) -> Keywords:
    if vecnormalize and no_vecnormalize:
        raise ArgumentError("--vecnormalize and --no-vecnormalize contradict each other. Give one of them.")
    statistics = False if no_vecnormalize else vecnormalize
    return {"deterministic": not stochastic, "vecnormalize": statistics, "frame_stack": frame_stack, "trust": trust}


def _running(
    seed: o.Seed = 0,
    n_jobs: Annotated[int | None, Option(metavar="N", help="Processes; by default all cores, for a long run.")] = None,
    scheduler: Annotated[o.Text, Option(metavar="ADDRESS", help="Run the episodes on this Dask cluster.")] = None,
    episode_timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Give up an episode that hangs; it counts as undecided.")
    ] = None,
) -> Keywords:
    executor = parsing.dask_client(scheduler)
    return {"seed": seed, "n_jobs": n_jobs, "executor": executor, "episode_timeout": episode_timeout, "progress": True}


def _changes(
    agent: Annotated[o.Text, Option("--agent", metavar="AGENT", help="If it has moved, or was no file.")] = None,
    env: Annotated[o.Text, Option(metavar="ID", help="If it was no id, as module:equations.")] = None,
    set_state: o.SetState = None,
    trust: o.Trust = False,
) -> Keywords:
    return {
        "agent": parsing.agent(agent),
        "env": parsing.env(env),
        "set_state": parsing.imported(set_state),
        "trust": trust,
    }


Spec = Annotated[Keywords, _spec]
Environment = Annotated[Keywords, _environment]
Loading = Annotated[Keywords, _loading]
Running = Annotated[Keywords, _running]
Changes = Annotated[Keywords, _changes]
