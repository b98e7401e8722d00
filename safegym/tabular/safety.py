"""The safety function of a policy, which is its probability of failure, and p-safety."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from safegym.arguments import probability
from safegym.mdp import MDP
from safegym.policies.controllers import Switching
from safegym.specs import Specification
from safegym.tabular import arguments
from safegym.tabular.arguments import Model
from safegym.tabular.interval_mdp.robust import Event, worst_case
from safegym.tabular.policies import as_agent, as_table
from safegym.tabular.product import solving
from safegym.tabular.product.result import Satisfaction
from safegym.tabular.results import Evaluation
from safegym.tabular.solvers import chains
from safegym.tabular.solvers.phases import Phases

RELATIVE_TOLERANCE = 1e-10
"""A risk within this fraction of p counts as p, so that rounding does not decide a tie."""


def safety_function(mdp: Model, policy: Any = None) -> np.ndarray:
    """The safety function of a policy: its probability of an unsafe event before a goal.

    This is the slides' S = GK, where G = (I - Q)⁻¹ is the Green kernel and K the one-step risk. It is the least
    nonnegative solution of the Dirichlet problem (P - I) S = 0, with S = 1 on unsafe states and 0 on goals.

    Args:
        mdp: A known or a learned model.
        policy: A table, ``"uniform"``, a result or an agent. A Markov chain needs none.

    Returns:
        ``(S,)`` probabilities of failure. For a learned model, their upper confidence bounds.

    Raises:
        PolicyError: If the policy does not fit the model, or no table describes it.
    """
    table = as_table(arguments.model(mdp), policy)
    if isinstance(mdp, MDP):
        return chains.risk(mdp, chains.safe_choices(mdp).mix(table.ravel())).values
    return worst_case(mdp, table, Event.UNSAFE)


def safety_bounds(mdp: Model, policy: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Lower and upper bounds on the safety function of a policy.

    Args:
        mdp: A known or a learned model.
        policy: A table, ``"uniform"``, a result or an agent. A Markov chain needs none.

    Returns:
        Two ``(S,)`` arrays. For a learned model they hold at its confidence, and for a known one they differ only by
        the numerical error.

    Raises:
        PolicyError: If the policy does not fit the model, or no table describes it.
    """
    table = as_table(arguments.model(mdp), policy)
    if isinstance(mdp, MDP):
        values, error = chains.risk(mdp, chains.safe_choices(mdp).mix(table.ravel()))
        margin = error * (chains.taboo(mdp) & (values > 0))  # the other values follow from the graph, and are exact
        return np.maximum(values - margin, 0), np.minimum(values + margin, 1)
    return 1 - worst_case(mdp, table, Event.NOT_UNSAFE), worst_case(mdp, table, Event.UNSAFE)


@overload
def evaluate(mdp: Model, policy: Any = None, spec: None = None, *, initial: Any = None) -> Evaluation: ...
@overload
def evaluate(mdp: Model, policy: Any = None, spec: Specification = ..., *, initial: Any = None) -> Satisfaction: ...
def evaluate(
    mdp: Model, policy: Any = None, spec: Specification | None = None, *, initial: Any = None
) -> Evaluation | Satisfaction:
    """Evaluate a policy from every state: its probabilities of a goal, of an unsafe event, and of never ending.

    Args:
        mdp: A known or a learned model.
        policy: A table, ``"uniform"``, a result or an agent. A Markov chain needs none.
        spec: With it, the three are success, failure and undecided. The model must then be known.
        initial: The start, in place of the model's.

    Returns:
        An ``Evaluation``, whose ``odds`` holds the three ``(S,)`` arrays; with a spec, a ``Satisfaction``.

    Raises:
        PolicyError: If the policy does not fit the model, or no table describes it.
        LimitError: If the product of the model with the spec's monitor is too large.
    """
    if spec is not None:
        return solving.evaluate(mdp, policy, spec, initial)
    table = as_table(arguments.model(mdp), policy)
    return Evaluation(mdp, table, mdp.initial if initial is None else mdp.start(initial))


def expected_cost(mdp: MDP, policy: Any = None, *, recovery: Any = None) -> np.ndarray:
    """The expected total cost of a policy until the episode ends: the slides' V = GR, for the one-step cost R.

    Args:
        mdp: A model with known probabilities.
        policy: A table, ``"uniform"``, a result or an agent. A Markov chain needs none.
        recovery: The policy that takes over after the first unsafe event. A constrained result brings its own.

    Returns:
        ``(S,)`` costs, which are infinite where the episode may never end.

    Raises:
        ArgumentError: If the model is learned.
        PolicyError: If a policy does not fit the model, or no table describes it.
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
    """Which states, sets and start distributions are *p-safe*, which means that their risk is at most p.

    Attributes:
        mdp: The model.
        risk: ``(S,)``: the policy's safety function.
        p: The limit.
    """

    mdp: Model
    risk: np.ndarray
    p: float

    @property
    def states(self) -> np.ndarray:
        """``(S,)`` booleans: the p-safe states."""
        return self.risk <= self.p * (1 + RELATIVE_TOLERANCE)

    def point(self, state: int | str) -> bool:
        """Whether one state, given by its index or its name, is p-safe."""
        return self.strong([state])

    def strong(self, states: Any) -> bool:
        """Whether every one of ``states`` is p-safe. They are indices, names or ``(S,)`` booleans."""
        return bool(self.states[self.mdp.states.indices(states, "states")].all())

    def weak(self, initial: Any = None) -> bool:
        """Whether the mean risk over a start distribution, by default the model's, is at most p."""
        start = self.mdp.start(initial)
        risk = start @ self.risk if isinstance(self.mdp, MDP) else self.mdp.mean_from(start, self.risk)
        return bool(risk <= self.p * (1 + RELATIVE_TOLERANCE))

    def __repr__(self) -> str:
        safe = np.flatnonzero(self.states)
        return f"{len(safe):,} of {len(self.risk):,} states are {self.p:g}-safe: {self.mdp.states.listing(safe, 20)}"


def p_safety(mdp: Model, policy: Any = None, *, p: float) -> PSafety:
    """Find where a policy's risk is at most p.

    Args:
        mdp: A known or a learned model. For a learned one, the upper bound on the risk is compared.
        policy: A table, ``"uniform"``, a result or an agent. A Markov chain needs none.
        p: The highest risk that counts as safe.

    Returns:
        An object that answers for a state (``point``), a set (``strong``) and a start distribution (``weak``).

    Raises:
        ArgumentError: If ``p`` is not a probability.
    """
    p = probability("p", p)
    return PSafety(mdp, safety_function(mdp, policy), p)
