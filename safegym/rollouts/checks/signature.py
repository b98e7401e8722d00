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


def require_batch_signature(policy: Policy, frame: Frame, layout: Layout, begin_again: Callable[[], None]) -> None:
    """For example, ``state[:2].sum()`` adds two columns of a flat state, and all the columns of a batch of one.

    Args:
        policy: The agent.
        frame: One start, on which it has acted.
        layout: The action space.
        begin_again: Puts the agent in the state in which an episode finds it.

    Raises:
        PolicyError: If its output has no batch axis, it takes no batch, and it does take a flat state.
    """
    if type(policy) not in (FunctionPolicy, TimeVarying) or layout.nested:
        return
    assert isinstance(policy, FunctionPolicy)
    rng = np.random.default_rng(0)
    begin_again()
    axes = np.ndim(policy.act(frame, rng, {}))
    if axes > len(layout.fields[0].shape) or (axes and policy.always_resets):
        return
    # With as many rows as a state or an action has columns, a function of a flat state could pass for a batch's.
    count = min({3, 4, 5} - {frame.layout.size, layout.size})
    with suppress(Exception):  # the user's code may raise anything
        begin_again()
        act_on_batch(policy, frame.take(np.zeros(count, int)), layout, rng, {})
        return
    if _is_for_flat_states(policy, frame, layout, begin_again, gives_scalar=not axes):
        raise PolicyError(
            "The policy takes one flat state, and must take a batch of states (n, d). For a function f of one state, "
            "give lambda states: np.array([f(state) for state in states])."
        )


def _is_for_flat_states(
    policy: FunctionPolicy, frame: Frame, layout: Layout, begin_again: Callable[[], None], *, gives_scalar: bool
) -> bool:
    """Whether it takes a flat state; and, unless it gives a scalar, acts otherwise than on a batch of one."""
    rng = np.random.default_rng(0)
    for number in range(_PROBE_STATES if frame.states.dtype.kind == "f" else 1):
        noise = number * _PROBE_SPREAD * rng.standard_normal(frame.states.shape)
        nearby = replace(frame, states=(frame.states + noise).astype(frame.states.dtype))
        try:
            with rewound(global_generators()):
                begin_again()
                output = policy.call(frame.layout.unstack(nearby.states.copy())[0], frame.step)
                flat = np.asarray(output, float).reshape(1, layout.size)
            with rewound(global_generators()):
                begin_again()
                batched = act_on_batch(policy, nearby, layout, rng, {})
        except Exception:  # it cannot take a flat state
            return False
        if gives_scalar or actions_differ(flat, batched, ROUNDING):
            return True
    return False
