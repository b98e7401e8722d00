"""The options that several commands share."""

from __future__ import annotations

from typing import Annotated

from typer import Option

AGENT = (
    "An SB3 zip, an rl-zoo3 run folder, an ONNX or .pth file, or module:name. Options of its own follow a space: "
    '"actor.onnx actions=rescale", "module:function batched=false".'
)

Text = str | None
Texts = list[str] | None

EnvKwargs = Annotated[Texts, Option("--env-kwargs", metavar="JSON|KEY=VALUE", help="Arguments of the environment.")]
SetState = Annotated[Text, Option(metavar="MODULE:FUNCTION", help="Puts your environment into a start.")]
Horizon = Annotated[int | None, Option(metavar="N", help="The number of steps.")]
Require = Annotated[Texts, Option(metavar='"NAME: FORMULA"', help="A formula that must hold; repeat it.")]
OnTermination = Annotated[Text, Option(metavar="success|failure|end", help="What a safe, early termination means.")]
Threshold = Annotated[float | None, Option(metavar="P", help="The probability of success to certify or refute.")]
Confidence = Annotated[float, Option(metavar="C", help="The probability that a bound holds.")]
Seed = Annotated[int, Option(metavar="S", help="It alone fixes the result.")]
Policy = Annotated[Text, Option(metavar="AGENT", help=AGENT)]
Trust = Annotated[bool, Option("--trust", help="Let code in the given files run.")]
Json = Annotated[Text, Option("--json", metavar="FILE", help="Write the result as JSON; - is standard output.")]
Report = Annotated[Text, Option(metavar="FILE.html", help="Write a self-contained page.")]
