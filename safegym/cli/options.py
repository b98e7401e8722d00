"""The options that several commands share."""

from __future__ import annotations

from typing import Annotated

from typer import Option

Text = str | None
Texts = list[str] | None

Env = Annotated[Text, Option(metavar="ID", help="A Gymnasium id, or module:Id for your own.")]
EnvKwargs = Annotated[Texts, Option("--env-kwargs", metavar="JSON|KEY=VALUE", help="Arguments of the environment.")]
Wrappers = Annotated[
    Texts, Option("--wrapper", metavar="MODULE:CLASS[ JSON]", help="Wrap the environment; innermost first.")
]
Start = Annotated[Text, Option(metavar="STATE|BOX", help="Start at 0.5,0 or uniformly in -1:1,0:0.5.")]
SetState = Annotated[Text, Option(metavar="MODULE:FUNCTION", help="Puts your environment into a start.")]

Safe = Annotated[Text, Option(metavar="TEXT", help='What must always hold, such as "not terminated".')]
Target = Annotated[Text, Option(metavar="TEXT", help="What must be reached.")]
Horizon = Annotated[int | None, Option(metavar="N", help="The number of steps.")]
Hitting = Annotated[Text, Option(metavar="first|terminal", help="Reach the target at any step, or at the last.")]
OnTermination = Annotated[Text, Option(metavar="success|failure", help="What a safe, early termination means.")]

Threshold = Annotated[float | None, Option(metavar="P", help="The probability of success to certify or refute.")]
Confidence = Annotated[float, Option(metavar="C", help="The probability that a bound holds.")]
Seed = Annotated[int, Option(metavar="S", help="It alone fixes the result.")]

Policy = Annotated[Text, Option(metavar="AGENT", help="An SB3 zip, an rl-zoo3 run folder, or module:function.")]
Stochastic = Annotated[bool, Option("--stochastic", help="Sample the agent's actions.")]
VecNormalize = Annotated[Text, Option("--vecnormalize", metavar="FILE", help="Statistics, if not beside the agent.")]
NoVecNormalize = Annotated[bool, Option("--no-vecnormalize", help="The agent takes raw observations.")]
FrameStack = Annotated[int | None, Option(metavar="N", help="The n_stack of the VecFrameStack used in training.")]
Trust = Annotated[bool, Option("--trust", help="Let code in the given files run.")]

Jobs = Annotated[int | None, Option("--n-jobs", metavar="N", help="Processes; by default all cores, for a long run.")]
Scheduler = Annotated[Text, Option(metavar="ADDRESS", help="Run the episodes on this Dask cluster.")]

Json = Annotated[Text, Option("--json", metavar="FILE", help="Write the result as JSON; - is standard output.")]
Report = Annotated[Text, Option(metavar="FILE.html", help="Write a self-contained page.")]
