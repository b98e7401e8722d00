"""An agent as a function in the subset of NumPy that can be traced."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from safegym.frames import Frame, Layout
from safegym.policies import Memory, Policy
from safegym.policies.deployed.policy import NetworkPolicy
from safegym.policies.network import Mlp
from safegym.policies.sb3.actor import Actor
from safegym.policies.sb3.agent import SB3Policy
from safegym.policies.sb3.numpy_actor import BoxActor, ChoiceActor
from safegym.proofs.symbolic.graph import Unsupported

Traceable = Callable[[Any, int], Any]
"""From traced states ``(1, d)`` and the step to the action."""
DRAWS = "draws random numbers. A proof takes a deterministic agent, and noise only through Equations' noise=."
REMEMBERS = "keeps state between steps. A proof takes a function of the present state, and of the step."


def traceable(policy: Policy, layout: Layout) -> Traceable:
    """The policy's own code wherever that is NumPy, and otherwise its network's operations in NumPy.

    Args:
        policy: It has been checked against the spaces.
        layout: Of the states.

    Raises:
        Unsupported: If it samples or remembers, or its network is not of a kind that can be read.
    """
    if policy.stochastic:
        raise Unsupported(DRAWS)
    if policy.remembers:
        raise Unsupported(REMEMBERS)
    if isinstance(policy, NetworkPolicy):
        return partial(_deployed_action, policy)
    if isinstance(policy, SB3Policy):
        policy = replace(policy, actor=_traceable_actor(policy.actor))
    return partial(_action, policy, layout)


def _traceable_actor(actor: Actor) -> Actor:
    if isinstance(actor, BoxActor | ChoiceActor):
        network: Any = _TraceableMlp(actor.network)
        return replace(actor, network=network)
    from safegym.proofs.agents.sb3_torch import TraceableTorchActor

    return TraceableTorchActor(actor)


@dataclass(frozen=True)
class _TraceableMlp:
    """The same arithmetic as the ``Mlp``, without its buffers."""

    mlp: Mlp

    def __call__(self, features: Any) -> Any:
        values = features.astype(np.float32)
        for depth, layer in enumerate(self.mlp.layers):
            if depth:
                self.mlp.activation(values)
            values = values @ layer[:, :-1].T + layer[:, -1]
        return values


class _NoGenerator:
    def __getattr__(self, name: str) -> Any:
        raise Unsupported(DRAWS)


def _action(policy: Policy, layout: Layout, states: Any, step: int) -> Any:
    memory: Memory = {}
    rng: Any = _NoGenerator()
    action = policy.act(Frame(states, layout, step), rng, memory)
    if memory:
        raise Unsupported(REMEMBERS)
    return action


def _deployed_action(policy: NetworkPolicy, states: Any, step: int) -> Any:
    if policy.network.kind == "onnx":
        from safegym.proofs.agents.onnx_operators import run_traced
    else:
        from safegym.proofs.agents.torch_operators import run_traced
    fit = policy.fit
    parts: dict[Any, Any] = {None: states}
    for preprocess in fit.steps:
        parts = preprocess(parts, {})
    (feed,) = fit.feeding.feeds
    batch = 1 if fit.feeding.batch is None else fit.feeding.batch
    inputs = parts[None].reshape(1, *feed.shape)
    inputs = inputs[[0] * batch] if batch else inputs[0]
    output = run_traced(policy.network, feed.name, inputs, fit.reading.output)
    first_row = np.reshape(output, (max(batch, 1), -1))[:1]
    reading = fit.reading
    if reading.rule == "probabilities" and first_row.size > 1:  # the largest wins, as among logits
        reading = replace(reading, rule="logits")
    return reading.convert(first_row, None)
