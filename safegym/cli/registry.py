"""The command that lists our environments."""

from __future__ import annotations

import typer

from safegym.envs.catalog import entries


def envs() -> None:
    """List safegym's environments, with their default specs."""
    from safegym.envs.system import make_system

    for entry in entries().values():
        system = make_system(entry.id)
        typer.echo(f"{entry.id}\n  {entry.summary}\n  spec: {system.default_spec()}")
    typer.echo('\nIn Python: gymnasium.make("safegym:safegym/CWH-v0"). Any other Gymnasium id works with --env too.')
