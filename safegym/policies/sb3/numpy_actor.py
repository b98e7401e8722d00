"""SB3's stock MLP policies without torch: the forward pass, the action distribution and the action bounds."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.policies.network import ACTIVATIONS, Mlp
from safegym.policies.policy import Memory, draw
from safegym.policies.sb3.actor import Actor, episode_noise
from safegym.policies.sb3.inputs import Key, Parts, is_image, parts_of
from safegym.policies.sb3.network_spec import FLAT_EXTRACTORS, NOISELESS_FAMILIES, NetworkSpec

_ACTOR_CRITIC = ("mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net")  # shared_net: before SB3 1.8
_MODULES = {
    "PPO": _ACTOR_CRITIC,
    "MaskablePPO": _ACTOR_CRITIC,
    "SAC": ("actor.latent_pi", "actor.mu"),
    "TQC": ("actor.latent_pi", "actor.mu"),
    "TD3": ("actor.mu",),
    "DQN": ("q_net.q_net",),
    "QRDQN": ("quantile_net.quantile_net",),
    "ARS": ("action_net",),
}
"""The modules that lie between the features and the action, in order."""
ACTING_KEYWORDS = ("activation_fn", "use_sde", "use_expln", "squash_output", "clip_mean", "normalize_images")
_UNDERSTOOD = {
    *ACTING_KEYWORDS,
    *("net_arch", "full_std", "with_bias", "n_quantiles"),  # the weights show these
    *("ortho_init", "log_std_init", "n_critics", "share_features_extractor"),  # these matter only in training
    *("features_extractor_class", "features_extractor_kwargs"),
}
"""The ``policy_kwargs`` that this module accounts for. With any other, the policy runs in torch."""
_LOG_STD_RANGE = (-20, 2)
"""SAC's ``LOG_STD_MIN`` and ``LOG_STD_MAX``."""
_MASKED_LOGIT = -1e8
"""What MaskablePPO puts in place of the logit of a forbidden action."""
_DEFAULT_CLIP_MEAN = 2.0
"""SAC's default limit on the mean action under gSDE."""
_EXPLN_EPSILON = 1e-6
"""The ``epsilon`` of SB3's ``StateDependentNoiseDistribution``."""


@dataclass(frozen=True)
class Features:
    """SB3's ``preprocess_obs`` and its flattening extractors."""

    parts: dict[Key, spaces.Space[Any]]
    images: tuple[Key, ...]
    """The parts to divide by 255."""

    def __call__(self, parts: Parts) -> np.ndarray:
        columns = []
        for key, space in self.parts.items():
            values = parts[key].reshape(len(parts[key]), -1)
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                values = _one_hot(values, _counts(space))
            columns.append(values / np.float32(255) if key in self.images else values)
        return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)


@dataclass(frozen=True)
class ChoiceActor(Actor):
    """Logits or Q-values, in one group for each discrete part of the action."""

    features: Features
    network: Mlp
    counts: tuple[int, ...]
    shape: tuple[int, ...]
    samples: bool = True
    masked: bool = False
    dtype: type = np.int64

    @property
    def parameters(self) -> int:
        return sum(layer.size for layer in self.network.layers)

    def act(self, parts: Parts, masks: np.ndarray | None, rng: np.random.Generator | None, memory: Memory) -> Any:
        groups = self._logits(parts, masks)
        if rng and self.samples:
            choices = [draw(_weights(group), rng) for group in groups]
        else:
            choices = [_argmax(group) for group in groups]
        actions = choices[0] if len(choices) == 1 else np.stack(choices, axis=1)
        return actions.reshape(-1, *self.shape).astype(self.dtype, copy=False)

    def probabilities(self, parts: Parts, masks: np.ndarray | None) -> np.ndarray:
        weights = _weights(self._logits(parts, masks)[0].astype(np.float64))
        return weights / weights.sum(axis=1, keepdims=True)

    def _logits(self, parts: Parts, masks: np.ndarray | None) -> list[np.ndarray]:
        logits = self.network(self.features(parts))
        if masks is not None:
            logits = np.where(masks, logits, np.float32(_MASKED_LOGIT))
        return [logits] if len(self.counts) == 1 else np.split(logits, np.cumsum(self.counts[:-1]), axis=1)


@dataclass(frozen=True)
class BoxActor(Actor):
    """A mean, Gaussian noise when sampling, and then either tanh and rescaling or a clip to the bounds."""

    features: Features
    network: Mlp
    """Gives the means, and after them the log of the standard deviations if those depend on the state."""
    space: spaces.Box
    squash: bool
    samples: bool
    std: np.ndarray | None = None
    """``(A,)``, or ``(latent, A)`` for gSDE."""
    mean_limit: float = math.inf

    @property
    def parameters(self) -> int:
        return sum(layer.size for layer in self.network.layers)

    def act(self, parts: Parts, masks: np.ndarray | None, rng: np.random.Generator | None, memory: Memory) -> Any:
        features = self.features(parts)
        low = self.space.low
        high = self.space.high
        output = self.network(features)
        values = output[:, : low.size]
        if self.mean_limit < math.inf:
            values = values.clip(-self.mean_limit, self.mean_limit)
        if rng and self.std is not None and self.std.ndim == 2:  # gSDE: the noise is linear in the last hidden layer
            noise = episode_noise(self.std, len(values), rng, memory)
            values = values + np.einsum("ln,nla->na", self.network.latent(features)[:-1], noise)
        elif rng and self.samples:
            std = np.exp(output[:, low.size :].clip(*_LOG_STD_RANGE)) if self.std is None else self.std
            values = values + std * rng.standard_normal(values.shape, np.float32)
        values = values.reshape(-1, *low.shape)
        if self.squash:
            return low + 0.5 * (np.tanh(values) + 1.0) * (high - low)
        return np.minimum(np.maximum(values, low), high)


def numpy_actor(network_spec: NetworkSpec) -> Actor | None:
    """Build a NumPy copy of a stock MLP policy.

    Returns:
        The actor, or ``None`` if the network has anything that this module does not reproduce.
    """
    keywords = network_spec.keywords
    family = network_spec.family
    if (
        family not in _MODULES
        or network_spec.activation not in ACTIVATIONS
        or not keywords.keys() <= _UNDERSTOOD
        or keywords.get("features_extractor_class", FLAT_EXTRACTORS[0]) not in FLAT_EXTRACTORS
        or any("features_extractor" in name for name in network_spec.weights)
    ):
        return None
    modules = [_linear_layers(network_spec.weights, prefix) for prefix in _MODULES[family]]
    if None in modules or not modules[-1]:
        return None
    layers = [layer for module in modules for layer in module or ()]
    parts = parts_of(network_spec.observation_space)
    sizes = [spaces.flatdim(network_spec.observation_space), *map(len, layers[:-1])]
    if [layer.shape[1] - 1 for layer in layers] != sizes:
        return None
    images = [key for key, space in parts.items() if is_image(space) and keywords.get("normalize_images", True)]
    build = _box_actor if isinstance(network_spec.action_space, spaces.Box) else _choice_actor
    return build(network_spec, Features(parts, tuple(images)), layers)


def _linear_layers(weights: Mapping[str, np.ndarray], prefix: str) -> list[np.ndarray] | None:
    """The ``(out, in + 1)`` layers of the module ``prefix`` in a state dict, with the bias as the last column.

    ``None`` unless the module is a float32 ``Linear``, or a ``Sequential`` that alternates those with activations.
    """
    names = {re.sub(r"\.(weight|bias)$", "", name) for name in weights if name.startswith(f"{prefix}.")}
    ordered = [prefix] if names == {prefix} else [f"{prefix}.{2 * index}" for index in range(len(names))]
    matrices = [weights.get(f"{name}.weight") for name in ordered]
    layers = []
    for name, matrix in zip(ordered, matrices, strict=True):
        if matrix is None or matrix.ndim != 2 or matrix.dtype != np.float32:
            return None
        bias = weights.get(f"{name}.bias", np.zeros(len(matrix), np.float32))
        if bias.shape != (len(matrix),):
            return None
        layers.append(np.ascontiguousarray(np.column_stack([matrix, bias]), np.float32))
    return layers


def _choice_actor(network_spec: NetworkSpec, features: Features, layers: list[np.ndarray]) -> Actor | None:
    space = network_spec.action_space
    last = layers[-1]
    counts = _counts(space)
    if network_spec.family == "QRDQN" and not len(last) % counts[0]:  # the mean over quantiles is linear too
        last = last.reshape(-1, counts[0], last.shape[1]).mean(axis=0)
    bernoulli = isinstance(space, spaces.MultiBinary) and network_spec.family == "PPO"
    if bernoulli:  # a Bernoulli logit z is the pair (0, z)
        last = np.stack([np.zeros_like(last), last], axis=1).reshape(-1, last.shape[1])
    if len(last) != sum(counts):
        return None
    network = Mlp([*layers[:-1], last], ACTIVATIONS[network_spec.activation])
    samples = network_spec.family not in NOISELESS_FAMILIES
    dtype = np.float32 if bernoulli else np.int64  # torch's Bernoulli gives floats
    return ChoiceActor(
        features, network, counts, space.shape or (), samples, network_spec.family == "MaskablePPO", dtype
    )


def _box_actor(network_spec: NetworkSpec, features: Features, layers: list[np.ndarray]) -> Actor | None:
    space = network_spec.action_space
    keywords = network_spec.keywords
    assert isinstance(space, spaces.Box)
    if len(layers[-1]) != space.low.size:
        return None
    is_sac = network_spec.family in ("SAC", "TQC")
    squash = (
        is_sac
        or network_spec.family == "TD3"
        or keywords.get("squash_output", network_spec.policy_class.endswith(".ARSPolicy"))
    )
    samples = network_spec.family not in NOISELESS_FAMILIES
    std = None
    mean_limit = math.inf
    if is_sac and not keywords.get("use_sde"):
        log_std_layers = _linear_layers(network_spec.weights, "actor.log_std")
        if not log_std_layers or log_std_layers[0].shape != layers[-1].shape:
            return None
        layers = [*layers[:-1], np.concatenate([layers[-1], log_std_layers[0]])]
    elif samples:
        log_std = network_spec.weights.get("actor.log_std" if is_sac else "log_std")
        if log_std is None:
            return None
        std = np.exp(log_std)
        if keywords.get("use_sde"):
            if keywords.get("use_expln"):
                # SB3's expln: exp(x) up to 0, and log(1 + x) + 1 above
                std = np.where(log_std > 0, np.log1p(np.maximum(log_std, 0) + _EXPLN_EPSILON) + 1, std)
            std = std * np.ones(space.low.size, np.float32)  # with full_std=False, one column serves every action
            clip_mean = keywords.get("clip_mean", _DEFAULT_CLIP_MEAN)
            if is_sac and clip_mean > 0:
                mean_limit = clip_mean
    return BoxActor(
        features, Mlp(layers, ACTIVATIONS[network_spec.activation]), space, bool(squash), samples, std, mean_limit
    )


def _counts(space: Any) -> tuple[int, ...]:
    """The number of choices in each part of a discrete space."""
    if isinstance(space, spaces.MultiBinary):
        return (2,) * math.prod(space.shape)
    return tuple(np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist())


def _one_hot(values: np.ndarray, counts: tuple[int, ...]) -> np.ndarray:
    if not ((values >= 0) & (values < counts)).all():
        raise PolicyError(
            f"The agent takes whole numbers from 0 to below {list(counts)}, and got {values.min()} to {values.max()}. "
            "Use the environment that it was trained on."
        )
    rows = np.zeros((len(values), sum(counts)), np.float32)
    np.put_along_axis(rows, values.astype(np.intp) + np.cumsum((0, *counts[:-1])), 1, axis=1)
    return rows


def _argmax(logits: np.ndarray) -> np.ndarray:
    # NumPy's argmax makes one call for each row, which costs more than the network's last layer.
    return (logits[:, 1] > logits[:, 0]).astype(np.int64) if logits.shape[1] == 2 else logits.argmax(axis=1)


def _weights(logits: np.ndarray) -> np.ndarray:
    """The softmax of ``(n, A)`` logits, before it is divided by its sum."""
    return np.exp(logits - logits.max(axis=1, keepdims=True))
