"""Policies from SB3 objects in memory. The object is copied and never changed."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.policies.policy import Policy
from safegym.policies.sb3.actor import Actor
from safegym.policies.sb3.agent import SPEC_ATTRIBUTE, AgentOptions, SB3Policy
from safegym.policies.sb3.gym_trace import GymTrace
from safegym.policies.sb3.inputs import GymNormalize, InputStep, Normalize, Parts, arrange, is_image, parts_of
from safegym.policies.sb3.network_spec import FLAT_EXTRACTORS, Q_FAMILIES, NetworkSpec, dotted, family_of, is_stock
from safegym.policies.sb3.numpy_actor import ACTING_KEYWORDS, numpy_actor
from safegym.policies.sb3.predictor import PredictorPolicy
from safegym.policies.sb3.stacking import choose_stack
from safegym.policies.sb3.statistics import REMEDY, given_statistics
from safegym.policies.sb3.trace import Trace
from safegym.policies.sb3.training_env import TrainingNormalizer, few_samples, is_open, steps_for_env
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
"""The torch modules that the NumPy actor reproduces, besides the policy's own classes and its activation."""
_PROBES = 96
"""The random inputs on which the NumPy actor must agree with torch before it is used."""
_PROBE_SCALES = (0.03, 10)
"""Their standard deviations run over this range, to meet both the linear and the saturated part of an activation."""
_PROBE_TOLERANCE = 1e-4
"""Relative to the largest action, to allow for float32 rounding."""


@dataclass(frozen=True)
class _Inputs:
    """The fields of ``SB3Policy`` that say what becomes of raw observations."""

    steps: tuple[InputStep, ...]
    provisional_axes: bool
    trace: Trace | None
    gym_trace: GymTrace | None
    training_normalizer: TrainingNormalizer | None


class NormalizingPredictor(PredictorPolicy):
    """A ``predict`` of the user's, which gets no ``NormalizeObservation`` statistics in an env that applies its own."""

    training_normalizer: TrainingNormalizer | None = None
    unfitted: NormalizingPredictor | None = None

    def for_env(self, env: Any, normalizes: bool) -> Policy:
        original = self.unfitted or self
        fitted = copy.copy(original)
        fitted.steps = steps_for_env(original.steps, self.training_normalizer, env, normalizes)
        fitted.unfitted = original
        return fitted


def from_live(agent: Any, options: AgentOptions, venv: Wrappers) -> Policy:
    """Copy an SB3 model, with the normalisation and frame stack of its training env, or a bare SB3 policy.

    Args:
        agent: The model or the policy.
        options: The user's choices.
        venv: The wrappers of the ``VecEnv`` to run in, for what neither the options nor the model supply.

    Returns:
        A policy on raw observations. It runs in NumPy if the network has only stock layers and agrees with torch.

    Raises:
        PolicyError: If its statistics are missing, or its env has a wrapper whose effect is not known.
    """
    from stable_baselines3.common.base_class import BaseAlgorithm

    from safegym.policies.sb3.torch_actor import TorchActor, arrays_of, frozen_copy

    model = agent if isinstance(agent, BaseAlgorithm) else None
    policy = frozen_copy(agent.policy if model else agent)
    inputs = _inputs(model, policy.observation_space, options, venv)
    if model and not is_stock(model.predict):
        return _own_predict(model, policy, inputs, options.deterministic)
    network_spec = NetworkSpec(
        dotted(type(policy)),
        _keywords(policy),
        arrays_of(policy.state_dict()),
        policy.observation_space,
        policy.action_space,
    )
    reference = TorchActor(policy)
    fast = numpy_actor(network_spec) if _is_plain(policy, network_spec) else None
    is_q_learner = family_of(type(policy)) in Q_FAMILIES
    return SB3Policy(
        actor=fast if fast and _agrees(fast, reference, network_spec) else reference,
        observation_space=network_spec.observation_space,
        action_space=network_spec.action_space,
        steps=inputs.steps,
        deterministic=options.deterministic,
        algorithm=type(agent).__name__,
        digest=network_spec.digest(),
        exploration=float(getattr(model, "exploration_rate", 0.0)) if is_q_learner else 0.0,
        trace=inputs.trace,
        gym_trace=inputs.gym_trace,
        training_normalizer=inputs.training_normalizer,
        provisional_axes=inputs.provisional_axes,
        spec_seen=getattr(model, SPEC_ATTRIBUTE, None),
    )


def _own_predict(model: Any, policy: Any, inputs: _Inputs, deterministic: bool) -> Policy:
    """A model whose ``predict`` is the user's own, which then decides the actions."""
    if model.use_sde and not deterministic:
        raise PolicyError(
            f"{type(model).__name__} has its own predict, so its episodes would share one draw of gSDE's noise. "
            "Move that code into the policy class, or use deterministic=True."
        )
    if "predict" not in vars(model):  # a patched one is bound to the original
        model = copy.copy(model)
        model.policy = policy
    masked = family_of(type(policy)) == "MaskablePPO"
    predictor = NormalizingPredictor(model, inputs.steps, deterministic, masked=masked)
    predictor.training_normalizer = inputs.training_normalizer
    return predictor


def _inputs(model: Any, space: spaces.Space[Any], options: AgentOptions, venv: Wrappers) -> _Inputs:
    """Work out the preprocessing. The options come first, then the model's training env, and then ``venv``."""
    env = model.get_env() if model else None
    own = Wrappers.of(env)
    normalize, trace = _vec_normalize(model, space, options, own, venv)
    known = own.stack or venv.stack
    count = options.frame_stack or (known.count if known else None)
    stack, provisional_axes = choose_stack(space, count, known, normalize)
    steps = arrange(space, normalize, stack)
    if options.vecnormalize is False or isinstance(normalize, GymNormalize):
        return _Inputs(steps, provisional_axes, trace, None, None)
    training = TrainingNormalizer.of(model) if model else None
    if training is not None and training.statistics is not None:
        steps = (training.statistics, *steps)
    gym_trace = None
    if options.vecnormalize is None and training is None and not is_open(env):
        attributes: dict[str, Any] = vars(model) if model else {}
        gym_trace = GymTrace.of(attributes.get, space, steps, marks_space=True)
    return _Inputs(steps, provisional_axes, trace, gym_trace, training)


def _vec_normalize(
    model: Any, space: spaces.Space[Any], options: AgentOptions, own: Wrappers, venv: Wrappers
) -> tuple[Normalize | None, Trace | None]:
    """The statistics that were given or are in a ``VecNormalize``, and the model's trace if nothing else tells."""
    source = (own if own.normalizer else venv).fill(options).vecnormalize
    trace = Trace.of(vars(model).get, space) if model else None
    if source is not None:
        normalize = given_statistics(source, options.trust)
        if trace is not None:
            trace.require_clip("The model", normalize)
        return normalize, None
    if trace is not None and own.normalize and own.samples < few_samples(model):
        raise PolicyError(
            f"The model has trained for {model.num_timesteps:,} steps, and its VecNormalize has seen next to none, "
            f"so it was made anew. {REMEDY}"
        )
    if trace is None or own.normalizer or (trace.off_policy and model.get_env()):  # it last saw that env's observations
        return own.normalize, None
    trace.require_raw("The model")
    return None, trace


def _keywords(policy: Any) -> dict[str, Any]:
    """The constructor keywords that decide actions, read back from the attributes of a live policy."""
    keywords: dict[str, Any] = {}
    for owner in (getattr(policy, "action_dist", None), policy, getattr(policy, "actor", None)):
        keywords |= {name: getattr(owner, name) for name in ACTING_KEYWORDS if hasattr(owner, name)}
    if "activation_fn" in keywords:
        keywords["activation_fn"] = dotted(keywords["activation_fn"])
    return keywords


def _is_plain(policy: Any, network_spec: NetworkSpec) -> bool:
    """Whether no code of the user's is in it. Such code may act only in rare states, which probes would miss."""
    for module in policy.modules():
        name = dotted(type(module))
        stock = (
            name in _PLAIN_MODULES
            or name == network_spec.activation
            or (is_stock(type(module)) and ".policies." in name)
        )
        patched = any(callable(getattr(type(module), attribute, None)) for attribute in vars(module))
        if not stock or patched or module._forward_hooks or module._forward_pre_hooks:
            return False
    owner = getattr(policy, "actor", policy)
    return not hasattr(owner, "action_dist") or is_stock(type(owner.action_dist))


def _agrees(fast: Actor, reference: Actor, network_spec: NetworkSpec) -> bool:
    """Whether both give the same actions on made-up inputs of many sizes."""
    rng = np.random.default_rng(0)
    parts: Parts = {}
    for key, space in parts_of(network_spec.observation_space).items():
        shape = (_PROBES, *space.shape)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            parts[key] = rng.integers(space.n if isinstance(space, spaces.Discrete) else space.nvec, size=shape)
        elif is_image(space):
            parts[key] = rng.integers(256, size=shape, dtype=np.uint8)
        else:
            scales = np.geomspace(*_PROBE_SCALES, _PROBES)
            parts[key] = (rng.standard_normal(shape).T * scales).T.astype(np.float32)
    actions = fast.act(parts, None, None, {})
    expected = reference.act(parts, None, None, {})
    scale = max(1, np.abs(expected).max())
    return bool(np.allclose(actions, expected, rtol=_PROBE_TOLERANCE, atol=_PROBE_TOLERANCE * scale))
