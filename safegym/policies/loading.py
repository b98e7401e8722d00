"""From whatever the user brings to a ``Policy``."""

from __future__ import annotations

import os
import sys
from typing import Any, cast

import numpy as np

from safegym.errors import ArgumentError, PolicyError
from safegym.policies.functions import FunctionPolicy, TimeVarying
from safegym.policies.policy import Policy
from safegym.policies.sb3.agent import AgentOptions, SB3Policy
from safegym.policies.sb3.inputs import InputStep, arrange
from safegym.policies.sb3.live import NormalizingPredictor, from_live
from safegym.policies.sb3.predictor import WrappedFunction
from safegym.policies.sb3.saved import from_path
from safegym.policies.sb3.statistics import given_statistics
from safegym.policies.sb3.wrappers import Wrappers
from safegym.policies.tables import TablePolicy
from safegym.storage.files import PathLike


def as_policy(
    agent: Any,
    *,
    deterministic: bool = True,
    vecnormalize: Any = None,
    trust: bool = False,
    frame_stack: int | None = None,
    venv: Any = None,
) -> Policy:
    """Convert any kind of agent to a policy on raw observations.

    Args:
        agent: A ``Policy``; an object with an ``as_policy()`` method; an SB3 model or policy; a path that
            ``load_policy`` takes; an object with SB3's ``predict``, or that method; a function from states ``(n, d)``
            to n actions; or a table ``(S,)`` of actions or ``(S, A)`` of probabilities. A live model is copied, so
            later training does not change the result.
        deterministic: Take the likeliest action, or sample one.
        vecnormalize: Observation statistics, in any form that ``load_policy`` takes. ``False`` for none; ``None`` uses
            the model's own, or looks beside its zip.
        trust: Whether code from the agent's files may run, as custom classes need.
        frame_stack: The ``n_stack`` of the ``VecFrameStack`` used in training.
        venv: An SB3 ``VecEnv`` that the agent acts through. Its normalisation and frame stack move into the policy,
            unless the options or a live model have their own.

    Returns:
        The policy, which takes the observations that the environment returns.

    Raises:
        PolicyError: If the agent is of no known kind, its statistics are missing, or its files need ``trust``.
        ArgumentError: If an option is invalid, or does not apply to this kind of agent.
        DataError: If a file is missing or damaged.
    """
    options = AgentOptions(deterministic, vecnormalize, trust, frame_stack)
    wrappers = Wrappers() if venv is None else Wrappers.of(venv)
    if isinstance(agent, str | os.PathLike):
        return from_path(agent, options, wrappers)
    if isinstance(agent, type):
        raise PolicyError(f"The agent is the class {agent.__name__}. Give a trained instance, or the path of its zip.")
    is_method = getattr(agent, "__name__", None) == "predict" and hasattr(agent, "__self__")
    if is_method:
        agent = agent.__self__
    if callable(getattr(agent, "as_policy", None)):
        agent = agent.as_policy()
    if _is_sb3(agent):
        return from_live(agent, options, wrappers)
    if not isinstance(agent, Policy) and callable(getattr(agent, "predict", None)):
        predictor = NormalizingPredictor(agent, _input_steps(options, wrappers, venv), deterministic)
        predictor.always_resets = predictor.episode_reset is not None and not is_method
        return predictor
    if (vecnormalize is not None and vecnormalize is not False) or frame_stack is not None:
        raise ArgumentError(
            f"vecnormalize= and frame_stack= go with an SB3 model or its files, and the agent is a "
            f"{type(agent).__name__}. Give the model or its path, or leave them out."
        )
    if isinstance(agent, np.ndarray | list | tuple):
        return TablePolicy(agent)
    if not callable(agent):
        raise PolicyError(
            f"The agent is a {type(agent).__name__}. Give an SB3 model, the path of its zip, a function from a batch "
            "of states to actions, or a table."
        )
    policy = agent if isinstance(agent, Policy) else FunctionPolicy(agent)
    if type(policy) in (FunctionPolicy, TimeVarying) and (steps := _input_steps(options, wrappers, venv)):
        return WrappedFunction(cast(FunctionPolicy, policy), steps)
    if isinstance(policy, SB3Policy) and not deterministic:
        return policy.sampled()
    return policy


def load_policy(
    path: PathLike,
    vecnormalize: Any = None,
    trust: bool = False,
    *,
    deterministic: bool = True,
    frame_stack: int | None = None,
) -> Policy:
    """The agent in an SB3 zip or an rl-zoo3 run folder, as a policy on raw observations.

    Args:
        path: The zip, with or without ``.zip``, or the folder.
        vecnormalize: Observation statistics. Those of SB3: a ``VecNormalize`` or its file. Those of Gymnasium's
            ``NormalizeObservation``: the wrapper or an env that holds it, its ``obs_rms`` or a pickle of that, or a
            dict, ``.npz`` or JSON with ``mean`` and ``var``. ``False`` for none, or ``None`` to look beside the agent.
        trust: Whether code from the agent's files may run, as custom classes need.
        deterministic: Take the likeliest action, or sample one.
        frame_stack: The ``n_stack`` of the ``VecFrameStack`` used in training, which a zip does not record.

    Returns:
        The policy. Calling it on observations ``(n, d)`` gives the actions of SB3's ``predict``.

    Raises:
        PolicyError: If the agent's statistics are missing or ambiguous, or its files need ``trust``.
        ArgumentError: If the path or an option is invalid.
        DataError: If a file is missing or damaged, or is not an SB3 agent.
        LimitError: If a file is past a limit of size.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"The path is a {type(path).__name__}. Give the path of a zip or of a run folder.")
    return from_path(path, AgentOptions(deterministic, vecnormalize, trust, frame_stack), Wrappers())


def _input_steps(options: AgentOptions, wrappers: Wrappers, venv: Any) -> tuple[InputStep, ...]:
    """The normalisation and frame stack to put before the user's own code, which declares no observation space."""
    if options.frame_stack is not None:
        raise ArgumentError("frame_stack= goes with an SB3 model or its files. Stack frames in predict's state.")
    source = options.vecnormalize
    normalize = wrappers.normalize if source is None else given_statistics(source, options.trust)
    if wrappers.stack:
        return arrange(venv.observation_space, normalize, wrappers.stack)
    return (normalize,) if normalize else ()


def _is_sb3(agent: Any) -> bool:
    if "stable_baselines3" not in sys.modules:  # then no such object exists, and the import is slow
        return False
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.policies import BasePolicy

    return isinstance(agent, BaseAlgorithm | BasePolicy)
