"""The agent: a function, a table, an SB3 model or its files."""

from safegym.policies.functions import FunctionPolicy, TimeVarying
from safegym.policies.loading import as_policy, load_policy
from safegym.policies.policy import EnvSetup, Memory, Policy
from safegym.policies.tables import TablePolicy

__all__ = ["EnvSetup", "FunctionPolicy", "Memory", "Policy", "TablePolicy", "TimeVarying", "as_policy", "load_policy"]
