"""Constructs the SB3 model to train: a new one with suitable defaults, or a copy of one that is to be repaired."""

from __future__ import annotations

import importlib
import inspect
import io
import json
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import PPO, HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, unwrap_vec_normalize

from safegym.errors import ArgumentError, PolicyError, SafeGymError
from safegym.policies.sb3.agent import SB3Policy
from safegym.policies.sb3.inputs import Normalize, is_image, parts_of
from safegym.policies.sb3.saved import SavedAgent, locate
from safegym.policies.sb3.torch_rebuild import imported
from safegym.spelling import spelled
from safegym.storage.archive import open_zip

ALGORITHMS = {
    **dict.fromkeys(("A2C", "DDPG", "DQN", "PPO", "SAC", "TD3"), "stable_baselines3"),
    **dict.fromkeys(("ARS", "CrossQ", "MaskablePPO", "QRDQN", "RecurrentPPO", "TQC", "TRPO"), "sb3_contrib"),
}
_ON_POLICY_ENVS = 16
_SHORTEST_ROLLOUT = 256
"""The steps of each env between updates, below which a repaired agent gets no further envs."""
_LONG_EPISODE = 250
_LONG_BATCH = 256
_LONG_ROLLOUT = 8192
"""With longer episodes, an update needs this many steps to see a few failures."""
_FROZEN_COUNT = 1e15
"""Statistics that rest on this many observations no longer move."""
_NO_CLIPPING = 1e9
"""``VecNormalize`` would otherwise clip the rare, large penalty of a failure."""
_NOT_HYPERPARAMETERS = {"policy", "env", "policy_kwargs", "seed", "device", "verbose", "tensorboard_log"}
_FINAL_LEARNING_RATE = 0.1
"""PPO's learning rate falls linearly to this share of its first value."""


def algorithm_named(name: str) -> type[BaseAlgorithm] | None:
    """The class of SB3 or sb3-contrib that has this name, in any letter case, if there is one."""
    if (known := spelled(name, ALGORITHMS)) is None:
        return None
    try:
        return getattr(importlib.import_module(ALGORITHMS[known]), known)
    except ImportError as error:
        raise PolicyError(f"{known} needs sb3-contrib. Run: pip install sb3-contrib") from error


def default_env_count(algorithm: Any, length: int) -> int:
    """For a class, or for a trained agent, which gets more envs than it had only if its rollouts are long.

    Off-policy algorithms and ARS keep SB3's one env, on which their defaults rest.
    """
    if isinstance(algorithm, type):
        return _ON_POLICY_ENVS if issubclass(algorithm, OnPolicyAlgorithm) else 1
    settings = _settings(algorithm)
    if "gae_lambda" in settings and "clip_range" not in settings:  # it goes on with PPO
        return _ON_POLICY_ENVS
    return min(max(settings.get("n_envs", 1), _rollout_size(settings, length) // _SHORTEST_ROLLOUT), _ON_POLICY_ENVS)


def _settings(agent: Any) -> Mapping[str, Any]:
    """The attributes of a model, or the entries of its zip, among which pickles stay as text."""
    if isinstance(agent, BaseAlgorithm):
        return vars(agent)
    with open_zip(locate(agent)) as archive:
        return dict(json.loads(archive.read("data")))


def _rollout_size(settings: Mapping[str, Any], length: int) -> int:
    """The steps between the updates of an on-policy agent under repair, and 0 for any other."""
    if "gae_lambda" not in settings:
        return 0
    own = int(settings["n_steps"] * settings.get("n_envs", 1))
    return max(own, _LONG_ROLLOUT) if length > _LONG_EPISODE and "batch_size" in settings else own


def new_model(algorithm: Any, env: VecEnv, length: int, steps: int, keywords: Mapping[str, Any]) -> BaseAlgorithm:
    """A model with random weights, whose observations are normalised.

    Args:
        algorithm: Its class.
        env: The penalised env.
        length: The longest episode.
        steps: The length of the training.
        keywords: The user's arguments for the class. They take the place of the defaults here.
    """
    space = env.observation_space
    continuous = [key for key, part in parts_of(space).items() if isinstance(part, spaces.Box) and not is_image(part)]
    gamma = keywords.get("gamma", _discount_for(length))
    is_on_policy = issubclass(algorithm, OnPolicyAlgorithm)
    if continuous or is_on_policy:
        keys: Any = continuous if isinstance(space, spaces.Dict) and continuous else None
        options = {"norm_obs": bool(continuous), "norm_obs_keys": keys, "norm_reward": is_on_policy}
        env = VecNormalize(env, gamma=gamma, clip_reward=_NO_CLIPPING, **options)
    defaults = _defaults(algorithm, env, length, steps) | {"gamma": gamma}
    accepted = inspect.signature(algorithm).parameters
    arguments = {key: value for key, value in defaults.items() if key in accepted} | dict(keywords)
    if is_on_policy and isinstance(env.action_space, spaces.Box) and not arguments.get("use_sde"):
        # SB3 explores with a deviation of 1, whatever the units of the action.
        half_range = float(np.mean(env.action_space.high - env.action_space.low) / 2)
        deviation = {"log_std_init": float(np.log(half_range / 2))} if np.isfinite(half_range) else {}
        arguments["policy_kwargs"] = deviation | (arguments.get("policy_kwargs") or {})
    return _construct(algorithm, env, {"policy": _policy_name(algorithm, space), **arguments})


def _discount_for(length: int) -> float:
    """It looks twice as far ahead as an episode lasts, since a failure counts the same at any step."""
    return float(np.clip(1 - 1 / (2 * length), 0.95, 0.999))


def _defaults(algorithm: Any, env: VecEnv, length: int, steps: int) -> dict[str, Any]:
    if issubclass(algorithm, OffPolicyAlgorithm):
        return {"buffer_size": min(steps, 1_000_000)}
    if "clip_range" not in inspect.signature(algorithm).parameters:
        return {"n_steps": 128} if algorithm.__name__ == "TRPO" else {}
    is_long = length > _LONG_EPISODE
    rates = [1e-3 * _FINAL_LEARNING_RATE, 1e-3]
    return {
        "n_steps": (_LONG_ROLLOUT if is_long else 2048) // env.num_envs,
        "batch_size": 256,
        "n_epochs": 4 if is_long else 6,
        "gae_lambda": 0.98 if is_long else 0.9,
        # A table needs the bonus to explore. Elsewhere it keeps the training policy unlike the deployed one.
        "ent_coef": 0.01 if isinstance(env.observation_space, spaces.Discrete) else 0.0,
        # SB3 calls it with the remaining share of training. Unlike a lambda, it unpickles in any Python.
        "learning_rate": partial(np.interp, xp=[0, 1], fp=rates),
    }


def _policy_name(algorithm: Any, space: spaces.Space[Any]) -> str:
    kind = "MultiInput" if isinstance(space, spaces.Dict) else "Cnn" if is_image(space) else "Mlp"
    for name in algorithm.policy_aliases:
        if name.startswith(kind):
            return str(name)
    raise ArgumentError(f"{algorithm.__name__} has no policy for {space}. Use another algorithm, or spec_memory=False.")


def _construct(algorithm: Any, env: VecEnv, arguments: dict[str, Any]) -> BaseAlgorithm:
    if arguments.get("replay_buffer_class") is HerReplayBuffer:
        raise ArgumentError("HerReplayBuffer computes its own rewards, which would lack the penalty. Leave it out.")
    try:
        return algorithm(env=env, **arguments)
    except SafeGymError:
        raise
    except (TypeError, ValueError, AssertionError) as error:
        raise ArgumentError(f"{algorithm.__name__} cannot be made for this env and these options: {error}") from error


def algorithm_of(agent: Any, policy: SB3Policy) -> type[BaseAlgorithm]:
    """The class of a trained agent, which is a model or the path of its zip."""
    if isinstance(agent, BaseAlgorithm):
        return type(agent)
    found = algorithm_named(policy.algorithm) if isinstance(agent, str | os.PathLike) else None
    if found is None:
        raise ArgumentError("train takes an SB3 algorithm's class, or a trained model or its zip. Give one of those.")
    return found


def copied_model(
    agent: Any, policy: SB3Policy, env: VecEnv, length: int, keywords: Mapping[str, Any], trust: bool
) -> BaseAlgorithm:
    """A copy of a trained agent in the penalised env, with its hyperparameters and its frozen preprocessing.

    Args:
        agent: An SB3 model, which stays as it is, or the path of its zip.
        policy: The same agent as ``as_policy`` loads it, which knows its normalisation and frame stack.
        env: The penalised env.
        length: The longest episode.
        keywords: Hyperparameters to change.
        trust: Whether code from its zip may run.
    """
    for step in policy.steps:
        env = _frozen_normalizer(env, step) if isinstance(step, Normalize) else VecFrameStack(env, step.count)
    algorithm = algorithm_of(agent, policy)
    if not issubclass(algorithm, OnPolicyAlgorithm):
        return _copy(agent, algorithm, env, length, keywords, trust)
    goes_on_with_ppo = _goes_on_with_ppo(algorithm, keywords)
    # The penalty changes the size of the rewards, so they are normalised, and the critic begins again from 0.
    normalizer = unwrap_vec_normalize(env)
    if normalizer is None:
        env = normalizer = VecNormalize(env, norm_obs=False)
    model = _copy(agent, algorithm, env, length, {} if goes_on_with_ppo else keywords, trust)
    if goes_on_with_ppo:
        model = _as_ppo(model, env, length, keywords)
    vars(normalizer).update(training=True, norm_reward=True, clip_reward=_NO_CLIPPING, gamma=model.gamma)
    for parameter in model.policy.value_net.parameters():
        parameter.data.zero_()
    return model


def _goes_on_with_ppo(algorithm: Any, keywords: Mapping[str, Any]) -> bool:
    """A2C and TRPO have PPO's network, and their own updates did not repair public agents where PPO's did."""
    is_stock = algorithm.__name__ in ("A2C", "TRPO") and algorithm.__module__.startswith(tuple(ALGORITHMS.values()))
    return is_stock and keywords.keys() <= inspect.signature(PPO).parameters.keys()


def _as_ppo(model: Any, env: VecEnv, length: int, keywords: Mapping[str, Any]) -> PPO:
    """A PPO with the defaults of a new agent, and this model's network."""
    network = {key: value for key, value in model.policy_kwargs.items() if not key.startswith("optimizer")}
    own = {"policy": model.policy_class, "policy_kwargs": network, "use_sde": model.use_sde, "gamma": model.gamma}
    ppo: Any = _construct(PPO, env, {**_defaults(PPO, env, length, 0), **own, **keywords})
    ppo.policy.load_state_dict(model.policy.state_dict())
    return ppo


def _copy(agent: Any, algorithm: Any, env: VecEnv, length: int, keywords: Mapping[str, Any], trust: bool) -> Any:
    accepted = inspect.signature(algorithm).parameters.keys() - {"env", "policy"}
    if unknown := keywords.keys() - accepted:
        raise ArgumentError(f"There is no option {min(unknown)}= for a trained {algorithm.__name__}.")
    if isinstance(agent, BaseAlgorithm):
        stored = io.BytesIO()
        agent.save(stored)
        stored.seek(0)
        return algorithm.load(stored, env, custom_objects={**_fine_tuning(vars(agent), env, length), **keywords})

    # SB3's own `load` would run the zip's pickles. So the model is made anew from its plain entries.
    file = locate(agent)
    with open_zip(file) as archive:
        saved = SavedAgent(file, dict(_settings(file)), archive.read("policy.pth"), trust)
    plain = {key: saved.data.get(key) for key in accepted - _NOT_HYPERPARAMETERS}
    arguments: dict[str, Any] = {key: value for key, value in plain.items() if isinstance(value, int | float | str)}
    policy_class, policy_keywords, weights = saved.torch_parts()
    policy_keywords = {name: imported(value) for name, value in policy_keywords.items() if name != "use_sde"}
    arguments |= {"policy": imported(policy_class), "policy_kwargs": policy_keywords}
    model = _construct(algorithm, env, {**arguments, **_fine_tuning(saved.data, env, length), **keywords})
    model.policy.load_state_dict(weights)
    return model


def _fine_tuning(settings: Mapping[str, Any], env: VecEnv, length: int) -> dict[str, Any]:
    """The hyperparameters that must change for training to go on as it ended, and to see the failures."""
    changes: dict[str, Any] = {"gamma": max(settings["gamma"], _discount_for(length))} if "gamma" in settings else {}
    if "exploration_final_eps" in settings:  # a Q-learner's exploration would begin again at 1
        changes["exploration_initial_eps"] = settings["exploration_final_eps"]
    if size := _rollout_size(settings, length):
        changes["n_steps"] = max(size // env.num_envs, 2)
    if size >= _LONG_ROLLOUT:
        changes["batch_size"] = max(settings["batch_size"], _LONG_BATCH)
    if size and "clip_range" in settings:  # as for a new PPO
        changes["ent_coef"] = 0.0
    return changes


def _frozen_normalizer(env: VecEnv, step: Normalize) -> VecNormalize:
    keys: Any = list(step.means) if isinstance(env.observation_space, spaces.Dict) else None
    normalizer = VecNormalize(env, training=False, norm_reward=False, clip_obs=step.limit, norm_obs_keys=keys)
    for key, moments in parts_of(normalizer.obs_rms).items():
        moments.count = _FROZEN_COUNT
        moments.mean = step.means[key].astype(float)
        moments.var = step.scales[key].astype(float) ** 2 - normalizer.epsilon
    return normalizer
