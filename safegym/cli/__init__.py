"""The command line. It parses and prints; each command loads what it needs only when it runs."""

from __future__ import annotations

import re
import sys
from typing import Annotated, Any

import typer

from safegym import __version__
from safegym.cli import agreement, certificates, demo, logs, mdp, proofs, registry, risk, training
from safegym.cli.exits import only_our_exit_status
from safegym.cli.spreading import spread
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
    certificates.certify_mean,
    certificates.sweep,
    certificates.compare,
    agreement.agreement,
    certificates.replay,
    certificates.verify,
    risk.risk,
    proofs.prove,
    training.train,
    logs.collect,
    logs.estimate,
    registry.envs,
):
    app.command()(spread(command))
app.add_typer(mdp.app, name="mdp")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"safegym {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    """Run the command in ``sys.argv``. A ``SafeGymError`` ends it with a message and status 1, and no traceback."""
    sys.path.append("")  # for module:Name in the working folder; last, so that no file there shadows a library
    try:
        app(prog_name="safegym")
    except SafeGymError as error:
        sys.exit(f"Error: {error}{_as_flags(str(error))}")


def console() -> None:
    """The entry point of a process that runs one command."""
    with only_our_exit_status():
        main()


def _as_flags(message: str) -> str:
    """Messages spell options as Python does. This adds the flags of the running command that they stand for."""
    found: Any = typer.main.get_command(app)
    for word in sys.argv[1:3]:
        found = getattr(found, "commands", {}).get(word, found)
    known = {flag for parameter in found.params for flag in parameter.opts}
    named = dict.fromkeys(f"--{name.replace('_', '-')}" for name in re.findall(r"(\w+)=(?!=)", message))
    flags = [flag for flag in named if flag in known and flag not in message]
    return f" On the command line: {', '.join(flags)}." if flags else ""
