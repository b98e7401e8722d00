"""An SB3 policy that has no NumPy form, such as one with its own activation or features, run on a traced state."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from safegym.policies import Memory
from safegym.policies.sb3.actor import Actor
from safegym.policies.sb3.inputs import Parts, joined
from safegym.policies.sb3.torch_actor import TorchActor, own_generator
from safegym.proofs.agents.torch_operators import traced_call
from safegym.proofs.symbolic.graph import Unsupported


class TraceableTorchActor(Actor):
    """The steps of SB3's ``BasePolicy.predict``, in deterministic mode.

    Raises:
        Unsupported: If the policy has a ``predict`` of its own.
    """

    def __init__(self, actor: Actor) -> None:
        if not isinstance(actor, TorchActor) or actor.samples is None:
            raise Unsupported("has a predict of its own. Give its torch module, or an export to ONNX.")
        self._policy = actor.policy

    def act(self, parts: Parts, masks: np.ndarray | None, rng: np.random.Generator | None, memory: Memory) -> Any:
        policy = self._policy
        space = policy.action_space
        inputs = joined(parts)
        tensor = torch.tensor(np.zeros(inputs.shape))
        with own_generator():
            actions = traced_call(lambda: policy._predict(tensor, deterministic=True), tensor, inputs)
        actions = np.reshape(actions, (-1, *space.shape))
        if not isinstance(space, spaces.Box):
            return actions
        return policy.unscale_action(actions) if policy.squash_output else np.clip(actions, space.low, space.high)
