"""The steps of ``safegym demo``: train an agent, refute it, fix the cause, and certify the fix.

A cart on a track is pushed about by noise. It must stay between two walls, at -1 and 1, and under a speed limit.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat

import gymnasium
import numpy as np

import safegym
from safegym.storage.models import save_model

if TYPE_CHECKING:
    from safegym.certification.certificate import Certificate

ENV = "safegym/Integrator-v0"
SAFE = "abs(position) <= 1 and abs(velocity) <= 1"
HORIZON = 10
THRESHOLD = 0.99
START_LIMITS = np.array([0.6, 0.4])
"""The largest position and velocity at the start. From much further out, no controller could stop in time."""
EPISODES = 2000
"""Enough to decide a probability of success under 0.98, or over 0.998, in over 95% of runs."""

_N_ENVS = 8
_STEPS_PER_ENV = 256


class EmergencyBrake(gymnasium.Wrapper):
    """The fix: override the agent with a full push to the centre whenever the cart is heading too near a wall."""

    LOOKAHEAD_SECONDS = 1.0
    MAX_PREDICTED_POSITION = 0.5
    """Halfway to the wall, which leaves room for the noise."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._state, info = self.env.reset(seed=seed, options=options)
        return self._state, info

    def step(self, action: np.ndarray) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        position, velocity = self._state
        predicted_position = position + self.LOOKAHEAD_SECONDS * velocity
        if abs(predicted_position) > self.MAX_PREDICTED_POSITION:
            action = np.full_like(action, -np.sign(predicted_position))
        self._state, reward, terminated, truncated, info = self.env.step(action)
        return self._state, reward, terminated, truncated, info


def train_agent(path: Path, *, steps: int, seed: int) -> None:
    """Train PPO on the cart, and save it.

    Args:
        path: The zip file to write.
        steps: The time steps of training. PPO rounds them up to whole rollouts of 2,048.
        seed: Seeds the network and the environments.
    """
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)  # The network is too small to gain from more.
    envs = make_vec_env(ENV, _N_ENVS, seed)
    # A discount of 0.9 looks about as far ahead as the horizon.
    model = PPO("MlpPolicy", envs, n_steps=_STEPS_PER_ENV, batch_size=256, gamma=0.9, seed=seed, device="cpu")
    model.learn(steps)
    save_model(model, path)


def certify_agent(path: Path, *, seed: int, with_brake: bool = False) -> Certificate:
    """Test whether a saved agent keeps the cart safe with probability at least ``THRESHOLD``.

    Args:
        path: What ``train_agent`` wrote.
        seed: Seeds the episodes.
        with_brake: Whether to run it under ``EmergencyBrake``. The map, which explains failures, is then left out.

    Returns:
        The certificate, whatever its verdict.
    """
    return safegym.certify(
        path,
        ENV,
        safegym.ReachAvoid(SAFE, horizon=HORIZON),
        starts=safegym.Box(-START_LIMITS, START_LIMITS),
        wrappers=["safegym.demo:EmergencyBrake"] if with_brake else [],
        threshold=THRESHOLD,
        episodes=EPISODES,
        estimate=not with_brake,
        seed=seed + 1 if with_brake else seed,  # A fix is never judged on the episodes that suggested it.
    )
