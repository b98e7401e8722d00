"""The agent: a function, a table, an SB3 model or its files."""

from safegym.policies.functions import FunctionPolicy, TimeVarying
from safegym.policies.loading import as_policy
from safegym.policies.policy import Memory, Policy

__all__ = ["FunctionPolicy", "Memory", "Policy", "TimeVarying", "as_policy"]
