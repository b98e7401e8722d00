"""From whatever the user brings to a ``Policy``."""

from __future__ import annotations

from typing import Any

from safegym.policies.functions import FunctionPolicy
from safegym.policies.policy import Policy


def as_policy(agent: Any, *, deterministic: bool = True, vecnormalize: Any = None, trust: bool = False) -> Policy:
    return agent if isinstance(agent, Policy) else FunctionPolicy(agent)
