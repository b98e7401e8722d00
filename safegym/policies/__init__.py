"""Agents behind one interface, ``Policy``: a function, a table, an SB3 model or its files.

``as_policy`` converts any of them. Shapes are written with n for the episodes of a batch, d for the numbers of a state,
m for those of an action, and S and A for the numbers of discrete states and actions.
"""

from safegym.policies.functions import FunctionPolicy, TimeVarying
from safegym.policies.loading import as_policy, load_policy
from safegym.policies.policy import EnvSetup, Memory, Policy
from safegym.policies.tables import TablePolicy

__all__ = ["EnvSetup", "FunctionPolicy", "Memory", "Policy", "TablePolicy", "TimeVarying", "as_policy", "load_policy"]
