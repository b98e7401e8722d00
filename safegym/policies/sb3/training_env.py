"""A ``NormalizeObservation`` in a live model's training env, which the env to certify in may or may not have too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gymnasium.wrappers import NormalizeObservation

from safegym.errors import PolicyError
from safegym.policies.sb3 import gym_statistics
from safegym.policies.sb3.inputs import GymNormalize, InputStep

_FEW_SAMPLES = 100
"""Statistics that rest on fewer observations, and on under a tenth of the training, are not those of the training."""


@dataclass(frozen=True)
class TrainingNormalizer:
    """The ``NormalizeObservation`` that a live model was trained under.

    Attributes:
        statistics: Its frozen statistics, if they can stand in for it.
        obstacle: Otherwise why they cannot, as advice for the user.
    """

    statistics: GymNormalize | None = None
    obstacle: str | None = None

    @classmethod
    def of(cls, model: Any) -> TrainingNormalizer | None:
        """``None`` if the model's env has no such wrapper."""
        env = model.get_env()
        normalizers = gym_statistics.normalizers_in(env)
        if not normalizers:
            elsewhere = is_open(env) and any(env.env_is_wrapped(NormalizeObservation))
            remedy = 'Its sub-envs are in other processes. Pass vecnormalize=model.get_env().get_attr("obs_rms").'
            return cls(obstacle=remedy) if elsewhere else None
        samples = sum(normalizer.obs_rms.count for normalizer in normalizers)
        if 1 <= samples < few_samples(model):  # below 1, they are either untouched or set by hand
            return cls(obstacle=f"That wrapper has seen next to none of the training. {gym_statistics.REMEDY}")
        try:
            return cls(gym_statistics.from_env(env))
        except PolicyError as error:
            return cls(obstacle=str(error))

    def require_statistics(self) -> None:
        """Raise a ``PolicyError`` with the ``obstacle``, if there is one."""
        if self.obstacle is not None:
            raise PolicyError(
                f"The model was trained under NormalizeObservation, which is missing here. {self.obstacle}"
            )


def is_open(venv: Any) -> bool:
    """Whether a model has a training env that can still be asked for its wrappers."""
    return venv is not None and not getattr(venv.unwrapped, "closed", False)


def few_samples(model: Any) -> float:
    """The number of observations below which a normaliser was made anew after the model's training."""
    return min(model.num_timesteps / 10, _FEW_SAMPLES)


def steps_for_env(
    steps: tuple[InputStep, ...], training: TrainingNormalizer | None, env: Any, normalizes: bool
) -> tuple[InputStep, ...]:
    """The input steps with which observations pass through ``NormalizeObservation`` exactly once.

    Args:
        steps: Those for raw observations.
        training: The wrapper in the model's training env, if the statistics are to come from there.
        env: One plain instance of the env to run in, if there is one.
        normalizes: Whether that env has the wrapper.

    Raises:
        PolicyError: If there are no statistics to use, or two sets that differ.
    """
    if not normalizes:
        if training is not None:
            training.require_statistics()
        return steps
    given = [step for step in steps if isinstance(step, GymNormalize)]
    if given and training is None:
        own = gym_statistics.from_env(env)
        if own is None or not own.matches(given[0]):
            raise PolicyError(
                "The environment has a NormalizeObservation, and vecnormalize= gives other statistics, so observations "
                "would be normalised twice. Give the environment without that wrapper, or leave vecnormalize= out."
            )
    return tuple(step for step in steps if not isinstance(step, GymNormalize))
