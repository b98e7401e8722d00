"""Policies from SB3 objects in memory. The object is copied and never changed."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.policies.policy import Policy
from safegym.policies.sb3.actor import Actor
from safegym.policies.sb3.agent import Options, SB3Policy
from safegym.policies.sb3.blueprint import FLAT_EXTRACTORS, Q_FAMILIES, Blueprint, dotted, family_of, is_stock
from safegym.policies.sb3.inputs import Parts, Step, arrange, is_image, parts_of
from safegym.policies.sb3.numpy_actor import ACTING_KEYWORDS, numpy_actor
from safegym.policies.sb3.predictor import PredictorPolicy
from safegym.policies.sb3.statistics import REMEDY, given_statistics
from safegym.policies.sb3.trace import Trace
from safegym.policies.sb3.wrappers import Wrappers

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
_FEW_SAMPLES = 100


def from_live(agent: Any, options: Options, venv: Wrappers) -> Policy:
    """From an SB3 model, with the normalisation and frame stack of its training env, or from a bare SB3 policy."""
    from stable_baselines3.common.base_class import BaseAlgorithm

    from safegym.policies.sb3.torch_actor import TorchActor, arrays_of, frozen_copy

    model = agent if isinstance(agent, BaseAlgorithm) else None
    policy = frozen_copy(agent.policy if model else agent)
    steps, trace = _steps(model, policy.observation_space, options, venv)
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


def _steps(
    model: Any, space: spaces.Space[Any], options: Options, venv: Wrappers
) -> tuple[tuple[Step, ...], Trace | None]:
    """The input steps, and the model's trace if nothing else tells whether it was normalised."""
    env = model.get_env() if model else None
    own = Wrappers.of(env)
    stack = (own.stack or venv.stack) if options.frame_stack is None else options.stack(space)
    source = (own if own.normalizer else venv).fill(options).vecnormalize
    if source is not None:
        return arrange(space, given_statistics(source, options.trust), stack), None
    trace = Trace.of(vars(model).get, space) if model else None
    if trace is not None and own.normalize and own.samples < min(model.num_timesteps / 10, _FEW_SAMPLES):
        raise PolicyError(
            f"The model has trained for {model.num_timesteps:,} steps, and its VecNormalize has seen next to none, "
            f"so it was made anew. {REMEDY}"
        )
    if trace is None or own.normalizer or (trace.off_policy and env):  # it last saw that env's own observations
        return arrange(space, own.normalize, stack), None
    trace.require_raw("The model")
    return arrange(space, None, stack), trace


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
