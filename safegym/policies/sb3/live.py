"""Policies from SB3 objects in memory. The object is copied and never changed."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import ArgumentError, PolicyError
from safegym.policies.policy import Policy
from safegym.policies.sb3.actor import Actor
from safegym.policies.sb3.agent import Options, SB3Policy
from safegym.policies.sb3.blueprint import FLAT_EXTRACTORS, Q_FAMILIES, Blueprint, dotted, family_of, is_stock
from safegym.policies.sb3.inputs import Normalize, Parts, Stack, Step, arrange, is_image, parts_of, shapes_of
from safegym.policies.sb3.numpy_actor import ACTING_KEYWORDS, numpy_actor
from safegym.policies.sb3.predictor import PredictorPolicy
from safegym.policies.sb3.statistics import given_statistics
from safegym.policies.sb3.trace import Trace

_PLAIN_MODULES = {
    *FLAT_EXTRACTORS,
    "stable_baselines3.common.torch_layers.MlpExtractor",
    "torch.nn.modules.linear.Linear",
    "torch.nn.modules.flatten.Flatten",
    "torch.nn.modules.container.Sequential",
    "torch.nn.modules.container.ModuleDict",
    "torch.nn.modules.activation.Tanh",
    "torch.nn.modules.activation.Hardtanh",
}
_PROBES = 96


def from_live(agent: Any, options: Options) -> Policy:
    """From an SB3 model, with the normalisation and frame stack of its training env, or from a bare SB3 policy."""
    from stable_baselines3.common.base_class import BaseAlgorithm

    from safegym.policies.sb3.torch_actor import TorchActor, arrays_of, frozen_copy

    model = agent if isinstance(agent, BaseAlgorithm) else None
    policy = frozen_copy(agent.policy if model else agent)
    steps, trace = _steps(model, policy.observation_space, options)
    if model and not is_stock(model.predict):
        return _own_predict(model, policy, steps, options.deterministic)
    plan = Blueprint(
        dotted(type(policy)),
        _keywords(policy),
        arrays_of(policy.state_dict()),
        policy.observation_space,
        policy.action_space,
    )
    reference = TorchActor(policy)
    fast = numpy_actor(plan) if _is_plain(policy, plan) else None
    return SB3Policy(
        fast if fast and _agrees(fast, reference, plan) else reference,
        plan.observation_space,
        plan.action_space,
        steps,
        options.deterministic,
        type(agent).__name__,
        plan.digest(),
        float(getattr(model, "exploration_rate", 0.0)) if family_of(type(policy)) in Q_FAMILIES else 0.0,
        trace=trace,
    )


def from_predictor(predictor: Any, options: Options) -> Policy:
    """From any other object with a ``predict`` method."""
    if options.frame_stack is not None:
        raise ArgumentError("frame_stack= goes with an SB3 model or its files. Stack frames in predict's state.")
    normalize = None if options.vecnormalize is None else given_statistics(options.vecnormalize, options.trust)
    return PredictorPolicy(predictor, (normalize,) if normalize else (), options.deterministic)


def _own_predict(model: Any, policy: Any, steps: tuple[Step, ...], deterministic: bool) -> Policy:
    """A model whose ``predict`` is the user's own, which then decides the actions."""
    if model.use_sde and not deterministic:
        raise PolicyError(
            f"{type(model).__name__} has its own predict, so its episodes would share one draw of gSDE's noise. "
            "Move that code into the policy class, or use deterministic=True."
        )
    if "predict" not in vars(model):  # a patched one is bound to the original
        model = copy.copy(model)
        model.policy = policy
    return PredictorPolicy(model, steps, deterministic, masked=family_of(type(policy)) == "MaskablePPO")


def _steps(model: Any, space: spaces.Space[Any], options: Options) -> tuple[tuple[Step, ...], Trace | None]:
    """The input steps, and the model's trace if nothing else tells whether it was normalised."""
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

    env = model.get_env() if model else None
    normalizers, stack = _wrappers(env)
    normalize, trace, off_policy = None, None, isinstance(model, OffPolicyAlgorithm)
    if options.vecnormalize is not None:
        normalize = given_statistics(options.vecnormalize, options.trust)
    elif normalizers:
        normalize = normalizers[0]
    elif model and not (off_policy and env):  # with an env, its last observations came from there, as they were
        trace = Trace.of(vars(model).get, space)
        trace.require_raw("The model")
    return arrange(space, normalize, stack if options.frame_stack is None else options.stack(space)), trace


def _wrappers(env: Any) -> tuple[list[Normalize | None], Stack | None]:
    """The statistics of each ``VecNormalize`` around a training env, and its frame stack."""
    from stable_baselines3.common import vec_env

    passive = (vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder, vec_env.VecTransposeImage)
    normalizers: list[Normalize | None] = []
    stack = None
    while isinstance(env, vec_env.VecEnvWrapper):
        if isinstance(env, vec_env.VecNormalize) and not (any(normalizers) and env.norm_obs):
            normalizers.append(given_statistics(env, trust=False))
        elif type(env) is vec_env.VecFrameStack and stack is None:
            parts = parts_of(getattr(env.stacked_obs, "sub_stacked_observations", env.stacked_obs))
            axes = {key: part.stack_dimension for key, part in parts.items()}
            stack = Stack(env.stacked_obs.n_stack, shapes_of(env.venv.observation_space), axes)
        elif not isinstance(env, passive):
            raise PolicyError(
                f"The model's training env has the wrapper {type(env).__name__}, whose effect is not known. If it "
                "changes observations or actions, apply the same change as a Gymnasium wrapper. Then give "
                "model.policy as the agent, with vecnormalize= and frame_stack= if training used them."
            )
        env = env.venv
    return sorted(normalizers, key=lambda found: found is None), stack


def _keywords(policy: Any) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for owner in (getattr(policy, "action_dist", None), policy, getattr(policy, "actor", None)):
        keywords |= {name: getattr(owner, name) for name in ACTING_KEYWORDS if hasattr(owner, name)}
    if "activation_fn" in keywords:
        keywords["activation_fn"] = dotted(keywords["activation_fn"])
    return keywords


def _is_plain(policy: Any, plan: Blueprint) -> bool:
    """Whether no code of the user's is in it. Such code may act only in rare states, which probes would miss."""
    for module in policy.modules():
        name = dotted(type(module))
        stock = name in _PLAIN_MODULES or name == plan.activation or (is_stock(type(module)) and ".policies." in name)
        patched = any(callable(getattr(type(module), attribute, None)) for attribute in vars(module))
        if not stock or patched or module._forward_hooks or module._forward_pre_hooks:
            return False
    owner = getattr(policy, "actor", policy)
    return not hasattr(owner, "action_dist") or is_stock(type(owner.action_dist))


def _agrees(fast: Actor, reference: Actor, plan: Blueprint) -> bool:
    """Whether both give the same actions on made-up inputs of many sizes."""
    rng = np.random.default_rng(0)
    parts: Parts = {}
    for key, space in parts_of(plan.observation_space).items():
        shape = (_PROBES, *space.shape)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            parts[key] = rng.integers(space.n if isinstance(space, spaces.Discrete) else space.nvec, size=shape)
        elif is_image(space):
            parts[key] = rng.integers(256, size=shape, dtype=np.uint8)
        else:
            parts[key] = (rng.standard_normal(shape).T * np.geomspace(0.03, 10, _PROBES)).T.astype(np.float32)
    ours, theirs = (actor.act(parts, None, None, {}) for actor in (fast, reference))
    return bool(np.allclose(ours, theirs, rtol=1e-4, atol=1e-4 * max(1, np.abs(theirs).max())))
