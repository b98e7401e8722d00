"""What is decided by which moves are possible, whatever their probabilities.

See Baier and Katoen, Principles of Model Checking, section 10.6.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.jit import ScalarLazyJit

_MAX_SCANS = 8
"""The passes over all states that are tried before the graph is transposed for a backward search."""


class Attractor(NamedTuple):
    """The states that can reach a seed row.

    Attributes:
        states: ``(size,)`` booleans.
        rows: ``(rows,)`` booleans. With ``every``: the allowed rows that are seeds, or can move to one of the states.
        rank: ``(size,)``: the order in which the states were found. Each can move to an earlier one, or take a seed.
    """

    states: np.ndarray
    rows: np.ndarray
    rank: np.ndarray


def attractor(choices: Choices, seeds: np.ndarray, allowed: np.ndarray | None = None, every: bool = False) -> Attractor:
    """Find the states from which a seed row is taken with positive probability.

    Args:
        choices: The MDP.
        seeds: ``(rows,)`` booleans.
        allowed: ``(rows,)`` booleans: the rows that a policy may take; by default all.
        every: Require it of every policy, rather than of some. A state with no allowed row then counts too.
    """
    allowed = np.ones(len(seeds), bool) if allowed is None else allowed
    if not choices.is_local:  # then a few passes usually settle it, with no need to transpose
        rank, settled = _scan(*choices.arrays[:2], choices.first, seeds, allowed, every)
        if settled:
            states = rank < choices.size
            hit = allowed
            if every and not states.all():
                hit = allowed & (seeds | (choices.mean(states) > 0))
            return Attractor(states, hit, rank)
    hit = seeds & allowed
    hits_needed = np.bincount(choices.owner[allowed], minlength=choices.size) if every else 1
    hits_needed = hits_needed - np.bincount(choices.owner[hit], minlength=choices.size)
    rank = np.full(choices.size, choices.size, np.int32)
    _attract(*choices.sources, choices.owner, allowed, hit, hits_needed, rank, np.empty_like(rank))
    return Attractor(rank < choices.size, hit, rank)


def policy_towards(choices: Choices, mass: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
    """A policy that makes for the rows whose ``(rows,)`` weight ``mass`` is positive.

    Returns:
        ``(size,)``: each state's allowed row that is likeliest to get nearer to those rows, or -1 if none can.
    """
    allowed = np.ones(len(mass), bool) if allowed is None else allowed
    return _progress(*choices.arrays[:3], choices.owner, mass, allowed, attractor(choices, mass > 0, allowed).rank)


def reachable(choices: Choices, starts: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """``(size,)`` booleans: where the allowed rows can lead from a mask of states."""
    seen = starts.copy()
    _spread(*choices.arrays[:2], choices.first, allowed, seen, np.empty(len(seen), np.int32))
    return seen


def sure_to_exit(choices: Choices, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Almost-sure reachability of the exit, using the ``(rows,)`` allowed rows only.

    Returns:
        The mask of the rows after which some policy still exits with probability 1; and the ``(size,)`` rows of such
        a policy, with -1 where there is none.
    """
    while True:
        policy = policy_towards(choices, choices.exit, allowed)
        kept = allowed & (policy >= 0)[choices.owner]
        if (policy >= 0).all() or not (choices.mean(policy < 0)[kept] > 0).any():
            return kept, policy
        # Drop each row that may lead to a state with no row left, and repeat, since that removes other ways out.
        allowed = kept & ~attractor(choices, np.zeros_like(kept), kept, every=True).rows


def end_components(choices: Choices, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The maximal end components: the largest sets of states in which the allowed rows can stay for ever.

    Returns:
        ``(size,)`` labels, shared within a component, and the ``(rows,)`` mask of the rows that stay inside one.
    """
    from scipy.sparse.csgraph import connected_components

    inner = allowed & (choices.exit == 0)
    while inner.any():
        inner &= ~attractor(choices, np.zeros_like(inner), inner, every=True).rows
        if not inner.any():
            break
        rows = np.repeat(np.arange(len(inner), dtype=np.int32), np.diff(choices.indptr))
        kept = inner[rows]
        rows = rows[kept]
        targets = choices.indices[kept]
        edges = sparse.csr_array((np.ones(len(rows)), (choices.owner[rows], targets)), shape=(choices.size,) * 2)
        edges.sum_duplicates()  # SciPy's search for strong components can loop for ever on a repeated edge.
        label = connected_components(edges, connection="strong")[1]
        crossing = label[choices.owner[rows]] != label[targets]
        if not crossing.any():
            return label, inner
        inner[rows[crossing]] = False
    return np.arange(choices.size), inner


@ScalarLazyJit
def _attract(
    pointers: Any, sources: Any, owner: Any, allowed: Any, hit: Any, hits_needed: Any, rank: Any, queue: Any
) -> None:
    """``attractor`` by breadth-first search backwards. It fills in ``rank``, and marks the rows ``hit``."""
    size = len(rank)
    found = 0
    for state in range(size):
        if hits_needed[state] <= 0:
            rank[state] = found
            queue[found] = state
            found += 1
    done = 0
    while done < found < size:
        for k in range(pointers[queue[done]], pointers[queue[done] + 1]):
            row = sources[k]
            if allowed[row] and not hit[row]:
                hit[row] = True
                state = owner[row]
                hits_needed[state] -= 1
                if hits_needed[state] == 0:
                    rank[state] = found
                    queue[found] = state
                    found += 1
        done += 1


@ScalarLazyJit
def _scan(indptr: Any, indices: Any, first: Any, seeds: Any, allowed: Any, every: bool) -> Any:
    """``attractor`` by a few passes over all states. Returns the ranks, and whether they reached the fixed point."""
    size = len(first) - 1
    found = 0
    rank = np.zeros(size, np.int32) + np.int32(size)
    attracted = np.zeros(size, np.bool_)
    for _ in range(_MAX_SCANS):
        before = found
        for state in range(size):
            if attracted[state]:
                continue
            is_attracted = every
            for row in range(first[state], first[state + 1]):
                if allowed[row]:
                    hit = seeds[row]
                    for k in range(indptr[row], indptr[row + 1]):
                        hit |= attracted[indices[k]]
                    if hit != every:  # a hit decides it for some policy, and a miss for every policy
                        is_attracted = hit
                        break
            if is_attracted:
                rank[state] = found
                attracted[state] = True
                found += 1
        if found in (before, size):
            return rank, True
    return rank, False


@ScalarLazyJit
def _progress(indptr: Any, indices: Any, data: Any, owner: Any, mass: Any, allowed: Any, rank: Any) -> Any:
    """For each state, the allowed row with the most ``mass`` plus probability of moving to a lower rank."""
    policy = np.zeros(len(rank), np.int64) - 1
    best = np.zeros(len(rank), np.float64)
    for row in range(len(owner)):
        if allowed[row]:
            state = owner[row]
            nearer = mass[row]
            for k in range(indptr[row], indptr[row + 1]):
                nearer += data[k] * (rank[indices[k]] < rank[state])
            if nearer > best[state]:
                policy[state] = row
                best[state] = nearer
    return policy


@ScalarLazyJit
def _spread(indptr: Any, indices: Any, first: Any, allowed: Any, seen: Any, stack: Any) -> None:
    """``reachable`` by depth-first search from the states that are ``seen``, which it adds to."""
    top = 0
    for state in range(len(seen)):
        if seen[state]:
            stack[top] = state
            top += 1
    while top:
        top -= 1
        state = stack[top]
        for row in range(first[state], first[state + 1]):
            if allowed[row]:
                for k in range(indptr[row], indptr[row + 1]):
                    if not seen[indices[k]]:
                        seen[indices[k]] = True
                        stack[top] = indices[k]
                        top += 1
