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
from safegym.policies.sb3.agent import Options, SB3Policy
from safegym.policies.sb3.blueprint import FLAT_EXTRACTORS, Q_FAMILIES, Blueprint, dotted, family_of, is_stock
from safegym.policies.sb3.gym_trace import GymTrace
from safegym.policies.sb3.inputs import GymNormalize, Normalize, Parts, Step, arrange, is_image, parts_of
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
_PROBES = 96


@dataclass(frozen=True)
class _Inputs:
    """The fields of ``SB3Policy`` that say what becomes of raw observations."""

    steps: tuple[Step, ...]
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


def from_live(agent: Any, options: Options, venv: Wrappers) -> Policy:
    """From an SB3 model, with the normalisation and frame stack of its training env, or from a bare SB3 policy."""
    from stable_baselines3.common.base_class import BaseAlgorithm

    from safegym.policies.sb3.torch_actor import TorchActor, arrays_of, frozen_copy

    model = agent if isinstance(agent, BaseAlgorithm) else None
    policy = frozen_copy(agent.policy if model else agent)
    inputs = _inputs(model, policy.observation_space, options, venv)
    if model and not is_stock(model.predict):
        return _own_predict(model, policy, inputs, options.deterministic)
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
        inputs.steps,
        options.deterministic,
        type(agent).__name__,
        plan.digest(),
        float(getattr(model, "exploration_rate", 0.0)) if family_of(type(policy)) in Q_FAMILIES else 0.0,
        trace=inputs.trace,
        gym_trace=inputs.gym_trace,
        training_normalizer=inputs.training_normalizer,
        provisional_axes=inputs.provisional_axes,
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


def _inputs(model: Any, space: spaces.Space[Any], options: Options, venv: Wrappers) -> _Inputs:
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
    model: Any, space: spaces.Space[Any], options: Options, own: Wrappers, venv: Wrappers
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
