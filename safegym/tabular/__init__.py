"""Finite MDPs: exact safety, constrained policies and learned bounds.

The methods follow Wisniewski and Bujorianu, *Safe Dynamic Programming and Learning* (2024), which the docstrings call
*the slides*. They share its notation:

- H, the *taboo set*: the states that are neither unsafe nor goals.
- Q: the transition matrix of a policy within H, and G = (I - Q)⁻¹ its *Green kernel*.
- K: the probability that the next step is unsafe.
- S = GK, the *safety function* or *risk*: the probability of an unsafe event before a goal.

In shapes, S is the number of states and A that of actions. A *policy* argument is ``(S, A)`` probabilities, ``(S,)``
actions, ``"uniform"``, a result, or any agent that ``safegym.certify`` takes. It may be ``None`` where no state has a
choice, as in a Markov chain.
"""

from safegym.errors import InfeasibleError, UnboundedError
from safegym.mdp import MDP
from safegym.tabular.barriers import Barrier, best_barrier, check_barrier
from safegym.tabular.constrained import frontier, solve_constrained
from safegym.tabular.control import reach_avoid, safest_policy
from safegym.tabular.episodes import action_values, exact_success
from safegym.tabular.falls import Falls
from safegym.tabular.green import GreenKernel, green_kernel, iterate_safety, one_step_risk, resolvent
from safegym.tabular.interval_mdp.model import LearnedMDP
from safegym.tabular.learning.learner import learn
from safegym.tabular.learning.proxy import ProxyCheck, ProxySet, repelling_policy, verify_proxy
from safegym.tabular.learning.returns import SafetyBounds
from safegym.tabular.learning.td import td0_bounds
from safegym.tabular.loading import load_policy
from safegym.tabular.product.optimal import ActionValues
from safegym.tabular.product.result import Satisfaction
from safegym.tabular.results import Constrained, Evaluation, Frontier, Reach, Result, Safest
from safegym.tabular.safety import PSafety, evaluate, expected_cost, p_safety, safety_bounds, safety_function

__all__ = [
    "MDP",
    "ActionValues",
    "Barrier",
    "Constrained",
    "Evaluation",
    "Falls",
    "Frontier",
    "GreenKernel",
    "InfeasibleError",
    "LearnedMDP",
    "PSafety",
    "ProxyCheck",
    "ProxySet",
    "Reach",
    "Result",
    "Safest",
    "SafetyBounds",
    "Satisfaction",
    "UnboundedError",
    "action_values",
    "best_barrier",
    "check_barrier",
    "evaluate",
    "exact_success",
    "expected_cost",
    "frontier",
    "green_kernel",
    "iterate_safety",
    "learn",
    "load_policy",
    "one_step_risk",
    "p_safety",
    "reach_avoid",
    "repelling_policy",
    "resolvent",
    "safest_policy",
    "safety_bounds",
    "safety_function",
    "solve_constrained",
    "td0_bounds",
    "verify_proxy",
]
