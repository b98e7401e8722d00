"""Gymnasium's toy-text environments, whose ids and options differ between the supported releases."""

import inspect

import gymnasium as gym
import pytest
from gymnasium.envs.registration import find_highest_version
from gymnasium.envs.toy_text import TaxiEnv

CLIFF_WALKING = f"CliffWalking-v{find_highest_version(None, 'CliffWalking')}"
TAXI = f"Taxi-v{find_highest_version(None, 'Taxi')}"

needs_fickle_taxi = pytest.mark.skipif(
    "fickle_passenger" not in inspect.signature(TaxiEnv).parameters,
    reason="Taxi has no fickle passenger in this release of Gymnasium.",
)


def slippery_cliff():
    """CliffWalking where a move goes ahead or to either side, each with probability 1/3."""
    return gym.make(CLIFF_WALKING, is_slippery=True)
