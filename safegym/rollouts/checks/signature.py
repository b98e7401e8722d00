"""Refuses a function that was written for a flat state ``(d,)``, and would misread ``(1, d)`` without an error."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from safegym.errors import PolicyError
from safegym.frames import Frame, Layout
from safegym.introspection.generators import global_generators, rewound
from safegym.policies import FunctionPolicy, Policy, TimeVarying
from safegym.policies.batching import ROUNDING, act_on_batch, actions_differ

_PROBE_STATES = 8
_PROBE_SPREAD = 0.1
"""The agent is tried on this many states. The k-th is the start plus Gaussian noise of k times this deviation."""


def require_batch_signature(policy: Policy, frame: Frame, layout: Layout, reset_agent: Callable[[], None]) -> None:
    """Refuse a function that misreads a batch of one as a flat state.

    For example, ``state[:2].sum()`` adds two columns of a flat state, but all the columns of a batch of one.

    Args:
        policy: The agent.
        frame: One initial state, on which it has already acted.
        layout: The layout of the action space.
        reset_agent: Puts the agent in the state in which an episode finds it.

    Raises:
        PolicyError: If its output has no batch axis, it fails on a batch, and it works on a flat state.
    """
    if type(policy) not in (FunctionPolicy, TimeVarying) or layout.nested:
        return
    assert isinstance(policy, FunctionPolicy)
    rng = np.random.default_rng(0)
    reset_agent()
    output_axes = np.ndim(policy.act(frame, rng, {}))
    if output_axes > len(layout.fields[0].shape) or (output_axes and policy.always_resets):
        return
    # With as many rows as a state or an action has columns, a function of a flat state could pass for a batch's.
    batch_size = min({3, 4, 5} - {frame.layout.size, layout.size})
    with suppress(Exception):  # the user's code may raise anything
        reset_agent()
        act_on_batch(policy, frame.take(np.zeros(batch_size, int)), layout, rng, {})
        return
    if _is_for_flat_states(policy, frame, layout, reset_agent, gives_scalar=not output_axes):
        raise PolicyError(
            "The policy takes one flat state, and must take a batch of states (n, d). For a function f of one state, "
            'give as_policy(f, batched=False), or "module:f batched=false" on the command line.'
        )


def _is_for_flat_states(
    policy: FunctionPolicy, frame: Frame, layout: Layout, reset_agent: Callable[[], None], *, gives_scalar: bool
) -> bool:
    """Whether it takes a flat state; and, unless it gives a scalar, acts otherwise than on a batch of one."""
    rng = np.random.default_rng(0)
    for number in range(_PROBE_STATES if frame.states.dtype.kind == "f" else 1):
        noise = number * _PROBE_SPREAD * rng.standard_normal(frame.states.shape)
        nearby = replace(frame, states=(frame.states + noise).astype(frame.states.dtype))
        try:
            with rewound(global_generators()):
                reset_agent()
                output = policy.call(frame.layout.unstack(nearby.states.copy())[0], frame.step)
                flat = np.asarray(output, float).reshape(1, layout.size)
            with rewound(global_generators()):
                reset_agent()
                batched = act_on_batch(policy, nearby, layout, rng, {})
        except Exception:  # it cannot take a flat state
            return False
        if gives_scalar or actions_differ(flat, batched, ROUNDING):
            return True
    return False
