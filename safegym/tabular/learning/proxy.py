"""Proxy sets: states that come before the unsafe set, with known bounds on their risk (Mazumdar et al., 2023)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from safegym.errors import ArgumentError, InfeasibleError
from safegym.mdp import MDP
from safegym.policies.policy import one_hot
from safegym.policies.tables import TablePolicy
from safegym.tabular import arguments
from safegym.tabular.numerics.graph import sure_to_exit
from safegym.tabular.numerics.linear import expected_total
from safegym.tabular.policies import as_table
from safegym.tabular.solvers import chains

_BOUND_ROUNDING = 1e-12
"""A risk that is outside a given bound by this little, beyond its own error, still meets it."""


class ResolvedProxy(NamedTuple):
    """A proxy set on a model's states, without those that are unsafe or goals.

    Attributes:
        states: ``(S,)`` booleans.
        lower: ``(S,)``: w, which is 0 outside the set.
        upper: ``(S,)``: q, which is 0 outside the set.
        repelling: ``(S, A)`` probabilities, which are 0 outside the set; or ``None``.
    """

    states: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    repelling: np.ndarray | None


@dataclass(frozen=True, eq=False)
class ProxySet:
    """The slides' U': states that every path to the unsafe set meets first, with known bounds on their risk.

    A learner that stops or turns back at these states can bound the risk elsewhere without an unsafe event.

    Attributes:
        states: Indices, names or ``(S,)`` booleans.
        lower: w, a lower bound on the policy's risk from each of them: a number, one for each of ``states`` in their
            order, or ``(S,)``.
        upper: q, an upper bound, in the same forms.
        repelling: How to leave the set unharmed: an action, one for each of ``states``, or a table or an agent for all
            states.
    """

    states: Any
    lower: ArrayLike = 0.0
    upper: ArrayLike = 1.0
    repelling: Any = None

    def resolve(self, mdp: MDP) -> ResolvedProxy:
        """Resolve the states, the bounds and the repelling policy to arrays over all states of ``mdp``.

        Raises:
            ArgumentError: If they do not fit the model, or a bound is out of order.
        """
        listed = mdp.states.indices(self.states, "The proxy set")
        mask = mdp.states.mask(self.states, "The proxy set") & chains.taboo(mdp)
        if not mask.any():
            raise ArgumentError("The proxy set has no state outside the unsafe set. List the states that lead there.")
        if isinstance(self.states, set | frozenset):
            listed = np.sort(listed)

        def on_all_states(given: Any, what: str, max_ndim: int = 1) -> np.ndarray:
            if isinstance(given, Mapping):
                by_state = given
                given = [by_state.get(state, by_state.get(mdp.states.name(state), np.nan)) for state in listed.tolist()]
            try:
                values = np.asarray(given, float)
            except (TypeError, ValueError):
                raise ArgumentError(f"{what} is {given!r:.60}. Give numbers.") from None
            full = np.zeros((mdp.n_states, *values.shape[1:]))
            if values.ndim > max_ndim or (values.ndim and len(values) not in (len(listed), mdp.n_states)):
                raise ArgumentError(
                    f"{what} has shape {values.shape}. Give one for each of {len(listed)} proxy states."
                )
            full[listed] = values if values.shape[:1] in ((), listed.shape) else values[listed]
            return full

        lower = on_all_states(self.lower, "lower") * mask
        upper = on_all_states(self.upper, "upper") * mask
        wrong = np.flatnonzero(mask & ~((lower >= 0) & (lower <= upper) & (upper <= 1)))
        if wrong.size:
            state = wrong[0]
            raise ArgumentError(
                f"State {mdp.states.name(state)} has lower = {lower[state]:g} and upper = {upper[state]:g}. "
                "Give 0 <= lower <= upper <= 1."
            )
        if self.repelling is None:
            return ResolvedProxy(mask, lower, upper, None)
        is_agent = callable(self.repelling) or hasattr(self.repelling, "predict") or isinstance(self.repelling, str)
        given = as_table(mdp, self.repelling)[listed] if is_agent else self.repelling
        chosen = TablePolicy(on_all_states(given, "repelling", 2)[mask]).table
        repelling = np.zeros(mdp.cost.shape)
        if chosen.shape[1:] not in ((), (mdp.n_actions,)) or (chosen.ndim == 1 and chosen.max() >= mdp.n_actions):
            raise ArgumentError(f"The repelling policy does not fit {mdp.n_actions} actions. Check its actions.")
        repelling[mask] = chosen if chosen.ndim == 2 else one_hot(chosen, mdp.n_actions)
        return ResolvedProxy(mask, lower, upper, repelling)


@dataclass(frozen=True, eq=False)
class ProxyCheck:
    """What ``verify_proxy`` returns. It is true if there are no problems.

    Attributes:
        problems: A sentence for each condition that fails, with the states where it does.
        lower: ``(S,)``: the exact value that TD(0) learns from the lower bounds w.
        upper: ``(S,)``: that from the upper bounds q.
    """

    problems: tuple[str, ...]
    lower: np.ndarray
    upper: np.ndarray

    def __bool__(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        return "\n".join(["It is a proxy set." if self else "It is not a proxy set:", *self.problems])


def verify_proxy(mdp: MDP, policy: Any, proxy: ProxySet) -> ProxyCheck:
    """Check the slides' definition of a proxy set, from every state.

    The set must come before any unsafe event, the safety function S must have w <= S <= q on it, and its repelling
    policy, if it has one, must take no unsafe step.

    Args:
        mdp: A model with known probabilities.
        policy: The policy whose risk the bounds are for: a table, ``"uniform"``, a result or an agent.
        proxy: The set with its bounds.

    Returns:
        The problems found, and the exact values that ``td0_bounds`` estimates.

    Raises:
        ArgumentError: If the model is learned, or the set does not fit it.
    """
    chain = chains.safe_choices(arguments.known(mdp, "Verifying a proxy set")).mix(as_table(mdp, policy).ravel())
    resolved = proxy.resolve(mdp)
    risk, error = chains.risk(mdp, chain)
    step_risk = chains.step_risk(mdp, chain)
    outside = chains.taboo(mdp) & ~resolved.states
    faults = {
        "An unsafe step can bypass the set, from": outside & (step_risk > 0),
        "The risk is under the lower bound at": resolved.states & (risk < resolved.lower - error - _BOUND_ROUNDING),
        "The risk is over the upper bound at": resolved.states & (risk > resolved.upper + error + _BOUND_ROUNDING),
        "The repelling policy can take an unsafe step at": fails_to_repel(mdp, resolved),
    }
    problems = tuple(f"{text}: {mdp.states.listing(np.flatnonzero(at))}." for text, at in faults.items() if at.any())

    def expected_score(bound: np.ndarray) -> np.ndarray:
        """The mean of ``bound`` at the first proxy state, with 1 for an unsafe event before it."""
        before_proxy = expected_total(chain, outside, step_risk + chain.matrix @ bound).values
        return np.minimum(before_proxy + bound + mdp.unsafe, 1)

    return ProxyCheck(problems, expected_score(resolved.lower), expected_score(resolved.upper))


def fails_to_repel(mdp: MDP, resolved: ResolvedProxy) -> np.ndarray:
    """``(S,)`` booleans: the proxy states in which the repelling policy can take an unsafe step."""
    step_risk = chains.step_risk(mdp, chains.safe_choices(mdp)).reshape(mdp.cost.shape)
    return (step_risk * (0 if resolved.repelling is None else resolved.repelling)).any(axis=1)


def repelling_policy(mdp: MDP, proxy: ProxySet, policy: Any = "uniform") -> np.ndarray:
    """Derive a policy that is sure to leave the proxy set without an unsafe event.

    It leaves in one step, as the slides ask, wherever an action does; elsewhere, through other proxy states.

    Args:
        mdp: A model with known probabilities.
        proxy: The set.
        policy: What to do outside the set.

    Returns:
        ``(S, A)`` probabilities.

    Raises:
        InfeasibleError: If some proxy state has no safe way out. The message names it.
    """
    table = as_table(arguments.known(mdp, "A repelling policy"), policy).copy()
    moves = chains.safe_choices(mdp)
    inside = proxy.resolve(mdp).states
    step_risk = chains.step_risk(mdp, moves)
    subproblem, rows = moves.within(inside, mdp.available.ravel())
    chosen = sure_to_exit(subproblem, step_risk[rows] == 0)[1]
    if (chosen < 0).any():
        least = np.where(mdp.available, step_risk.reshape(table.shape), np.inf).min(axis=1)
        trapped = np.flatnonzero(inside)[chosen < 0]
        state = trapped[least[trapped].argmax()]
        if least[state]:
            why = f"every action can step into the unsafe set (with probability {least[state]:.3g} at least)"
        else:
            why = "no actions are sure to lead out of the set unharmed"
        raise InfeasibleError(
            f"No repelling policy exists: in state {mdp.states.name(state)}, {why}. Choose proxy states from which "
            "some action always leads away."
        )
    leaves_at_once = np.flatnonzero((step_risk[rows] == 0) & (moves.mean(inside)[rows] == 0))
    chosen[subproblem.owner[leaves_at_once]] = leaves_at_once
    table[inside] = one_hot(rows[chosen] % mdp.n_actions, mdp.n_actions)
    return table
