"""The command that shows the main job from end to end. Its steps are in ``safegym.demo``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from safegym.cli import options
from safegym.cli.output import emit
from safegym.errors import DataError

_DEFAULT_FOLDER = Path("safegym-demo")


def demo(
    steps: Annotated[int, Option(metavar="N", min=1, help="Time steps of training.")] = 4096,
    out: Annotated[Path, Option(metavar="FOLDER", help="For the agent, certificates and reports.")] = _DEFAULT_FOLDER,
    seed: options.Seed = 0,
) -> None:
    """Train a PPO agent, refute it, show why it fails, fix it, and certify the fix."""
    from safegym.demo import ENV, THRESHOLD, certify_agent, train_agent

    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"Cannot make the folder {out}: {error}. Choose another with --out.") from error
    agent = out / "agent.zip"
    _narrate(f"1. Training PPO for {steps:,} steps to keep a noisy cart between two walls ({ENV}).")
    train_agent(agent, steps=steps, seed=seed)

    _narrate(f"\n2. Is it safe in at least {THRESHOLD:.0%} of episodes?")
    cert = certify_agent(agent, seed=seed)
    emit(cert, str(out / "certificate.json"), str(out / "report.html"))
    if cert.certified:
        _narrate("\nThis agent needs no fix. Train for fewer --steps to see one that does.")
        return

    _narrate("\n3. Why not? See Causes and Riskiest above, and the report's map: the cart brakes too late for a wall.")
    _narrate("   The fix is a wrapper that brakes fully when the cart is heading too near one.")
    _narrate("\n4. The same agent with the brake, on fresh episodes:")
    fixed = certify_agent(agent, seed=seed, with_brake=True)
    emit(fixed, str(out / "fixed-certificate.json"), str(out / "fixed-report.html"))
    _narrate(f"\nTo watch a failure: safegym replay {out / 'certificate.json'} --gif failure.gif")


def _narrate(text: str) -> None:
    """To standard error, so that standard output holds the results alone."""
    typer.echo(text, err=True)
