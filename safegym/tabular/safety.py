"""The safety function of a policy, which is its probability of failure, and p-safety."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from safegym.arguments import probability
from safegym.mdp import MDP
from safegym.specs import Specification
from safegym.tabular import arguments
from safegym.tabular.arguments import Model
from safegym.tabular.learning.robust import Event, worst_case
from safegym.tabular.policies import Switching, as_agent, as_table
from safegym.tabular.product import solving
from safegym.tabular.product.result import Satisfaction
from safegym.tabular.results import Evaluation
from safegym.tabular.solvers import chains
from safegym.tabular.solvers.phases import Phases

SLACK = 1e-10
"""A risk within this share of p counts as p, so that rounding does not decide a tie."""


def safety_function(mdp: Model, policy: Any = None) -> np.ndarray:
    """``(S,)``: the probability of an unsafe event before a goal. For a learned model, its upper bound.

    This is S = GK, which also solves the Dirichlet problem (P - I) S = 0 with S = 1 on unsafe and 0 on goal states.
    """
    table = as_table(arguments.model(mdp), policy)
    if isinstance(mdp, MDP):
        return chains.risk(mdp, chains.moves(mdp).mix(table.ravel())).values
    return worst_case(mdp, table, Event.UNSAFE)


def safety_bounds(mdp: Model, policy: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """``(S,)`` lower and upper bounds on the safety function: at a learned model's confidence, or else of rounding."""
    table = as_table(arguments.model(mdp), policy)
    if isinstance(mdp, MDP):
        values, error = chains.risk(mdp, chains.moves(mdp).mix(table.ravel()))
        margin = error * (chains.taboo(mdp) & (values > 0))
        return np.maximum(values - margin, 0), np.minimum(values + margin, 1)
    return 1 - worst_case(mdp, table, Event.NOT_UNSAFE), worst_case(mdp, table, Event.UNSAFE)


@overload
def evaluate(mdp: Model, policy: Any = None, spec: None = None, *, initial: Any = None) -> Evaluation: ...
@overload
def evaluate(mdp: Model, policy: Any = None, spec: Specification = ..., *, initial: Any = None) -> Satisfaction: ...
def evaluate(
    mdp: Model, policy: Any = None, spec: Specification | None = None, *, initial: Any = None
) -> Evaluation | Satisfaction:
    """All three probabilities of a policy, from every state: goal, unsafe and never ending.

    Args:
        mdp: The model.
        policy: A table, ``"uniform"``, a result or an agent. A Markov chain needs none.
        spec: With it, the three are success, failure and undecided.
        initial: The start, in place of the model's.
    """
    if spec is not None:
        return solving.evaluate(mdp, policy, spec, initial)
    table = as_table(arguments.model(mdp), policy)
    return Evaluation(mdp, table, mdp.initial if initial is None else mdp.start(initial))


def expected_cost(mdp: MDP, policy: Any = None, *, recovery: Any = None) -> np.ndarray:
    """V = GR ``(S,)``: the cost until the end, which is infinite where the policy may never end.

    ``recovery`` takes over after the first unsafe event. A constrained result brings its own.
    """
    table = as_table(arguments.known(mdp, "The expected cost"), policy)
    if recovery is None and hasattr(policy, "as_policy") and isinstance(agent := as_agent(policy), Switching):
        recovery = agent.tables[1]
    phases = Phases(mdp)
    weights = phases.weights(table, table if recovery is None else as_table(mdp, recovery))
    (values,), _ = phases.totals(weights, [phases.both(mdp.cost)])
    return phases.from_starts(values)


@dataclass(frozen=True, eq=False)
class PSafety:
    """Which states, sets and start distributions have a risk of at most ``p``."""

    mdp: Model
    risk: np.ndarray
    p: float

    @property
    def states(self) -> np.ndarray:
        """``(S,)`` booleans: the p-safe states."""
        return self.risk <= self.p * (1 + SLACK)

    def point(self, state: int | str) -> bool:
        return self.strong([state])

    def strong(self, states: Any) -> bool:
        """Whether every one of these states is p-safe."""
        return bool(self.states[self.mdp.states.indices(states, "states")].all())

    def weak(self, initial: Any = None) -> bool:
        """Whether the mean risk over a start distribution, by default the model's, is at most p."""
        start = self.mdp.start(initial)
        risk = start @ self.risk if isinstance(self.mdp, MDP) else self.mdp.mean_from(start, self.risk)
        return bool(risk <= self.p * (1 + SLACK))

    def __repr__(self) -> str:
        safe = np.flatnonzero(self.states)
        return f"{len(safe):,} of {len(self.risk):,} states are {self.p:g}-safe: {self.mdp.states.listing(safe, 20)}"


def p_safety(mdp: Model, policy: Any = None, *, p: float) -> PSafety:
    """Point, strong and weak p-safety of a policy."""
    p = probability("p", p)
    return PSafety(mdp, safety_function(mdp, policy), p)
