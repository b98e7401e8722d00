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
from safegym.tabular.policies import as_table
from safegym.tabular.solvers import chains


class Placed(NamedTuple):
    """A proxy set on a model's states, without those that are unsafe or goals."""

    states: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    repelling: np.ndarray | None


@dataclass(frozen=True, eq=False)
class ProxySet:
    """The slides' U', with ``lower`` = w and ``upper`` = q: bounds on the policy's risk from each of its states.

    Each bound is a number, one for each of ``states`` in their order, or ``(S,)``. ``repelling`` says how to get
    out unharmed: an action, one for each of ``states``, or a table or an agent for all states.
    """

    states: Any
    lower: ArrayLike = 0.0
    upper: ArrayLike = 1.0
    repelling: Any = None

    def place(self, mdp: MDP) -> Placed:
        listed = mdp.states.indices(self.states, "The proxy set")
        mask = mdp.states.mask(self.states, "The proxy set") & chains.taboo(mdp)
        if not mask.any():
            raise ArgumentError("The proxy set has no state outside the unsafe set. List the states that lead there.")
        if isinstance(self.states, set | frozenset):
            listed = np.sort(listed)

        def spread(given: Any, what: str, rank: int = 1) -> np.ndarray:
            if isinstance(given, Mapping):
                given = [given.get(state, given.get(mdp.states.name(state), np.nan)) for state in listed.tolist()]
            try:
                values = np.asarray(given, float)
            except (TypeError, ValueError):
                raise ArgumentError(f"{what} is {given!r:.60}. Give numbers.") from None
            full = np.zeros((mdp.n_states, *values.shape[1:]))
            if values.ndim > rank or (values.ndim and len(values) not in (len(listed), mdp.n_states)):
                raise ArgumentError(
                    f"{what} has shape {values.shape}. Give one for each of {len(listed)} proxy states."
                )
            full[listed] = values if values.shape[:1] in ((), listed.shape) else values[listed]
            return full

        lower, upper = spread(self.lower, "lower") * mask, spread(self.upper, "upper") * mask
        for state in np.flatnonzero(mask & ~((lower >= 0) & (lower <= upper) & (upper <= 1)))[:1]:
            raise ArgumentError(
                f"State {mdp.states.name(state)} has lower = {lower[state]:g} and upper = {upper[state]:g}. "
                "Give 0 <= lower <= upper <= 1."
            )
        if self.repelling is None:
            return Placed(mask, lower, upper, None)
        is_agent = callable(self.repelling) or hasattr(self.repelling, "predict") or isinstance(self.repelling, str)
        given = as_table(mdp, self.repelling)[listed] if is_agent else self.repelling
        chosen, repelling = TablePolicy(spread(given, "repelling", 2)[mask]).table, np.zeros(mdp.cost.shape)
        if chosen.shape[1:] not in ((), (mdp.n_actions,)) or (chosen.ndim == 1 and chosen.max() >= mdp.n_actions):
            raise ArgumentError(f"The repelling policy does not fit {mdp.n_actions} actions. Check its actions.")
        repelling[mask] = chosen if chosen.ndim == 2 else one_hot(chosen, mdp.n_actions)
        return Placed(mask, lower, upper, repelling)


@dataclass(frozen=True, eq=False)
class ProxyCheck:
    """True if there are no ``problems``. ``lower`` and ``upper`` ``(S,)`` are the exact values that TD(0) learns."""

    problems: tuple[str, ...]
    lower: np.ndarray
    upper: np.ndarray

    def __bool__(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        return "\n".join(["It is a proxy set." if self else "It is not a proxy set:", *self.problems])


def verify_proxy(mdp: MDP, policy: Any, proxy: ProxySet) -> ProxyCheck:
    """Checks the slides' definition, from every state: the set comes before any unsafe event, and w <= S <= q on it."""
    chain = chains.moves(arguments.known(mdp, "Verifying a proxy set")).mix(as_table(mdp, policy).ravel())
    placed, (risk, error), kappa = proxy.place(mdp), chains.risk(mdp, chain), chains.step_risk(mdp, chain)
    outside = chains.taboo(mdp) & ~placed.states
    faults = {
        "An unsafe step can bypass the set, from": outside & (kappa > 0),
        "The risk is under the lower bound at": placed.states & (risk < placed.lower - error - 1e-12),
        "The risk is over the upper bound at": placed.states & (risk > placed.upper + error + 1e-12),
        "The repelling policy can take an unsafe step at": fails_to_repel(mdp, placed),
    }
    problems = tuple(f"{text}: {mdp.states.listing(np.flatnonzero(at))}." for text, at in faults.items() if at.any())
    lower, upper = (
        np.minimum(chains.collected(chain, outside, kappa + chain.matrix @ bound).values + bound + mdp.unsafe, 1)
        for bound in (placed.lower, placed.upper)
    )
    return ProxyCheck(problems, lower, upper)


def fails_to_repel(mdp: MDP, placed: Placed) -> np.ndarray:
    """``(S,)`` booleans."""
    kappa = chains.step_risk(mdp, chains.moves(mdp)).reshape(mdp.cost.shape)
    return (kappa * (0 if placed.repelling is None else placed.repelling)).any(axis=1)


def repelling_policy(mdp: MDP, proxy: ProxySet, policy: Any = "uniform") -> np.ndarray:
    """``(S, A)``: ``policy`` outside the proxy set, and within it, actions that are sure to leave it unharmed.

    They leave in one step, as the slides ask, wherever an action does; elsewhere, through other proxy states.
    """
    table, moves = as_table(arguments.known(mdp, "A repelling policy"), policy).copy(), chains.moves(mdp)
    inside, kappa = proxy.place(mdp).states, chains.step_risk(mdp, moves)
    part, rows = moves.within(inside, mdp.available.ravel())
    chosen = sure_to_exit(part, kappa[rows] == 0)[1]
    if (chosen < 0).any():
        least = np.where(mdp.available, kappa.reshape(table.shape), np.inf).min(axis=1)
        trapped = np.flatnonzero(inside)[chosen < 0]
        state = trapped[least[trapped].argmax()]
        why = (
            f"every action can step into the unsafe set (with probability {least[state]:.3g} at least)"
            if least[state]
            else "no actions are sure to lead out of the set unharmed"
        )
        raise InfeasibleError(
            f"No repelling policy exists: in state {mdp.states.name(state)}, {why}. Choose proxy states from which "
            "some action always leads away."
        )
    direct = np.flatnonzero((kappa[rows] == 0) & ((moves.mean(inside))[rows] == 0))
    chosen[part.owner[direct]] = direct
    table[inside] = one_hot(rows[chosen] % mdp.n_actions, mdp.n_actions)
    return table
