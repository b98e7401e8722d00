"""The command that shows the main job from end to end."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import safegym
from safegym.cli import options as o
from safegym.cli.output import emit
from safegym.errors import DataError
from safegym.storage.models import save_model

ENV = "safegym/Integrator-v0"


def demo(
    steps: Annotated[int, Option(metavar="N", min=1, help="Time steps of training.")] = 100_000,
    out: Annotated[Path, Option(metavar="FOLDER", help="For the agent, certificate and report.")] = Path(
        "safegym-demo"
    ),
    seed: o.Seed = 0,
) -> None:
    """Train a PPO agent, then certify it."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"Cannot make the folder {out}: {error}. Choose another with --out.") from error
    typer.echo(f"Training PPO for {steps:,} steps to park a noisy cart ({ENV}).", err=True)
    _train(steps, seed, out / "agent.zip")
    spec = safegym.ReachAvoid("abs(position) <= 1 and abs(velocity) <= 1", "hypot(position, velocity) <= 0.3", 20)
    typer.echo("Certifying it on fresh episodes.\n", err=True)
    cert = safegym.certify(out / "agent.zip", ENV, spec, threshold=0.75, episodes=4000, seed=seed, progress=True)
    emit(cert, str(out / "certificate.json"), str(out / "report.html"))
    typer.echo(f"Next: safegym replay {out / 'certificate.json'} --gif failure.gif", err=True)


def _train(steps: int, seed: int, path: Path) -> None:
    import torch
    from rich.console import Console
    from rich.progress import track
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)  # the network is too small for more
    model = PPO(
        "MlpPolicy", make_vec_env(ENV, 8, seed), n_steps=256, batch_size=256, gamma=0.9, seed=seed, device="cpu"
    )
    for _ in track(range(0, steps, 2048), "Training", console=Console(stderr=True), transient=True):
        model.learn(2048, reset_num_timesteps=False)
    save_model(model, path)
