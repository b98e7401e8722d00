"""The command line. It parses and prints; each command loads what it needs only when it runs."""

from __future__ import annotations

import sys

import typer

from safegym.cli import certificates, demo, logs, mdp, registry
from safegym.errors import SafeGymError

app = typer.Typer(
    help="How likely is this agent to stay safe and reach its goal, and how far can you trust that number?",
    epilog="Exit status: 0 certified or no threshold, 3 refuted, 4 inconclusive, 1 or 2 an error, 130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    certificates.certify,
    certificates.compare,
    certificates.replay,
    certificates.verify,
    logs.collect,
    logs.estimate,
    registry.envs,
):
    app.command()(command)
app.add_typer(mdp.app, name="mdp")


def main() -> None:
    sys.path.append("")  # for module:Name in the working folder; last, so that no file there shadows a library
    try:
        app(prog_name="safegym")
    except SafeGymError as error:
        sys.exit(f"Error: {error}")
