"""Whether a function takes a batch ``(n, d)``, only ``(1, d)``, or a flat state ``(d,)``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from safegym.errors import PolicyError
from safegym.frames import Frame, Layout
from safegym.introspection.generators import global_generators, rewound
from safegym.policies import FunctionPolicy, Policy, TimeVarying
from safegym.policies.batching import ROUNDING, act_on_one, actions_differ
from safegym.policies.policy import conform

_PROBE_STATES = 8


def require_batch_signature(policy: Policy, frame: Frame, layout: Layout, begin_again: Callable[[], None]) -> bool:
    """Refuse a function that was written for a flat state, and would misread ``(1, d)`` without an error.

    For example, ``state[:2].sum()`` adds two columns of a flat state, and all the columns of a batch of one.

    Args:
        policy: The agent, which has acted on ``frame``.
        frame: One state.
        layout: The action space.
        begin_again: Puts the agent in the state in which an episode finds it.

    Returns:
        Whether it takes a batch of several states.

    Raises:
        PolicyError: If it takes no batch, and treats a flat state otherwise than a batch of one.
    """
    rng = np.random.default_rng(0)
    begin_again()
    output = policy.act(frame, rng, {})
    axes = 2 if isinstance(output, dict | tuple) else np.ndim(output)
    if axes and policy.always_resets:
        return False  # such an object is promised one episode at a time
    is_plain_function = type(policy) in (FunctionPolicy, TimeVarying)
    may_be_flat = is_plain_function and axes <= len(layout.fields[0].shape)
    # With as many rows as a state or an action has columns, a function of a flat state could pass for a batch's.
    count = min({3, 4, 5} - {frame.layout.size, layout.size})
    try:
        begin_again()
        conform(policy.act(frame.take(np.zeros(count, int)), rng, {}), count, layout)
    except Exception as error:  # the user's code may raise anything
        if may_be_flat and _is_for_flat_states(policy, frame, layout, begin_again, has_batch_axis=axes > 0):
            raise PolicyError(
                f"The policy takes one flat state, and must take a batch of states (n, d). {error} For a function f "
                "of one state, give lambda states: np.array([f(state) for state in states])."
            ) from error
        return False
    finally:
        begin_again()
    return True


def _is_for_flat_states(
    policy: Policy, frame: Frame, layout: Layout, begin_again: Callable[[], None], *, has_batch_axis: bool
) -> bool:
    assert isinstance(policy, FunctionPolicy)
    rng = np.random.default_rng(0)
    for number in range(_PROBE_STATES if frame.states.dtype.kind == "f" else 1):
        noise = number * 0.1 * rng.standard_normal(frame.states.shape)
        nearby = replace(frame, states=(frame.states + noise).astype(frame.states.dtype))
        try:
            with rewound(global_generators()):
                begin_again()
                output = policy.call(frame.layout.unstack(nearby.states.copy())[0], frame.step)
                flat = np.asarray(output, float).reshape(1, layout.size)
            with rewound(global_generators()):
                begin_again()
                batched = act_on_one(policy, nearby, layout, rng, {})
        except Exception:  # it cannot take a flat state
            return False
        if not has_batch_axis or actions_differ(flat, batched, ROUNDING):
            return True
    return False
