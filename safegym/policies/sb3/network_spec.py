"""What defines an SB3 network, as plain data, and the policy classes that SB3 and sb3-contrib ship."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError

_CLASSES = {
    "PPO": (
        "stable_baselines3.common.policies",
        ("ActorCriticPolicy", "ActorCriticCnnPolicy", "MultiInputActorCriticPolicy"),
    ),
    "DQN": ("stable_baselines3.dqn.policies", ("DQNPolicy", "CnnPolicy", "MultiInputPolicy")),
    "SAC": ("stable_baselines3.sac.policies", ("SACPolicy", "CnnPolicy", "MultiInputPolicy")),
    "TD3": ("stable_baselines3.td3.policies", ("TD3Policy", "CnnPolicy", "MultiInputPolicy")),
    "TQC": ("sb3_contrib.tqc.policies", ("TQCPolicy", "CnnPolicy", "MultiInputPolicy")),
    "QRDQN": ("sb3_contrib.qrdqn.policies", ("QRDQNPolicy", "CnnPolicy", "MultiInputPolicy")),
    "CrossQ": ("sb3_contrib.crossq.policies", ("CrossQPolicy",)),
    "ARS": ("sb3_contrib.ars.policies", ("ARSPolicy", "ARSLinearPolicy")),
    "MaskablePPO": (
        "sb3_contrib.common.maskable.policies",
        ("MaskableActorCriticPolicy", "MaskableActorCriticCnnPolicy", "MaskableMultiInputActorCriticPolicy"),
    ),
    "RecurrentPPO": (
        "sb3_contrib.common.recurrent.policies",
        ("RecurrentActorCriticPolicy", "RecurrentActorCriticCnnPolicy", "RecurrentMultiInputActorCriticPolicy"),
    ),
}
FAMILIES = {f"{module}.{name}": family for family, (module, names) in _CLASSES.items() for name in names}
"""The family of each stock policy class. A2C and TRPO share PPO's, and DDPG shares TD3's."""

Q_FAMILIES = ("DQN", "QRDQN")
NOISELESS_FAMILIES = ("TD3", "ARS", *Q_FAMILIES)
"""Those whose network gives an action and not a distribution."""

_ACTIVATIONS = (
    "CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU RReLU ReLU ReLU6 SELU "
    "SiLU Sigmoid Softmax Softplus Softshrink Softsign Tanh Tanhshrink"
)
FLAT_EXTRACTORS = tuple(
    f"stable_baselines3.common.torch_layers.{name}" for name in ("FlattenExtractor", "CombinedExtractor")
)
LAYERS = frozenset(
    [
        *(f"torch.nn.modules.activation.{name}" for name in _ACTIVATIONS.split()),
        "torch.nn.modules.linear.Identity",
        "stable_baselines3.common.torch_layers.NatureCNN",
        *FLAT_EXTRACTORS,
    ]
)
"""The classes that ``policy_kwargs`` may name without ``trust=True``."""


def dotted(cls: Any) -> str:
    """The full name of a class or a function, such as ``torch.nn.modules.activation.Tanh``."""
    return f"{getattr(cls, '__module__', '')}.{getattr(cls, '__qualname__', type(cls).__name__)}"


def is_stock(value: Any) -> bool:
    """Whether a class or a method is SB3's or sb3-contrib's own."""
    return dotted(value).startswith(("stable_baselines3.", "sb3_contrib."))


def family_of(cls: type) -> str | None:
    """The family of the nearest stock class that it derives from."""
    return next((FAMILIES[name] for name in map(dotted, cls.__mro__) if name in FAMILIES), None)


@dataclass(frozen=True)
class NetworkSpec:
    """An SB3 policy's class, constructor keywords and state dict. Classes are given by their dotted names."""

    policy_class: str
    keywords: Mapping[str, Any]
    weights: Mapping[str, np.ndarray]
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]

    def __post_init__(self) -> None:
        for name, values in self.weights.items():
            if np.isnan(values).any():  # argmax would turn these into action 0, with no sign of a fault
                raise PolicyError(f"The agent's weights {name} hold NaN: training diverged. Use an earlier checkpoint.")

    @property
    def family(self) -> str | None:
        """The algorithm whose stock policy class this is; ``None`` for a custom class."""
        return FAMILIES.get(self.policy_class)

    @property
    def activation(self) -> str:
        """The dotted name of its activation class, which by default is that of its family."""
        default = "Tanh" if self.family in ("PPO", "MaskablePPO", "RecurrentPPO") else "ReLU"
        return str(self.keywords.get("activation_fn", f"torch.nn.modules.activation.{default}"))

    def digest(self) -> bytes:
        """The SHA-256 of the class, activation, weights and action bounds. A live model and its zip have the same."""
        digest = hashlib.sha256(f"{self.policy_class} {self.activation}".encode())
        box = self.action_space
        bounds = {"low": box.low, "high": box.high} if isinstance(box, spaces.Box) else {}
        for name, values in sorted({**self.weights, **bounds}.items()):
            digest.update(f"{name}{values.shape}".encode() + values.tobytes())
        return digest.digest()
