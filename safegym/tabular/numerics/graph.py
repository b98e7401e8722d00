"""What is decided by which moves are possible, whatever their probabilities.

See Baier and Katoen, Principles of Model Checking, section 10.6.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.jit import Kernel


class Attractor(NamedTuple):
    states: np.ndarray
    """``(size,)`` booleans."""
    rows: np.ndarray
    """``(rows,)`` booleans. With ``every``: the allowed rows that are seeds, or can move to one of the states."""
    rank: np.ndarray
    """``(size,)``: the order in which the states were found. Each can move to an earlier one, or take a seed row."""


def attractor(choices: Choices, seeds: np.ndarray, allowed: np.ndarray | None = None, every: bool = False) -> Attractor:
    """The states from which some policy, or ``every`` policy, has a chance of taking a seed row.

    With ``every``, a state with no allowed row is one of them.
    """
    allowed = np.ones(len(seeds), bool) if allowed is None else allowed
    if not choices.local:  # then a few passes usually settle it, with no need to transpose
        rank, settled = _scan(*choices.arrays[:2], choices.first, seeds, allowed, every)
        if settled:
            states = rank < choices.size
            hit = allowed & (seeds | (choices.mean(states) > 0)) if every and not states.all() else allowed
            return Attractor(states, hit, rank)
    rank, rows = _attract(*choices.sources, choices.owner, seeds, allowed, every)
    return Attractor(rank < choices.size, rows, rank)


def head_for(choices: Choices, mass: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
    """``(size,)``: each state's row likeliest to get nearer to the rows with ``mass``, or -1 if none can."""
    allowed = np.ones(len(mass), bool) if allowed is None else allowed
    return _progress(*choices.arrays[:3], choices.owner, mass, allowed, attractor(choices, mass > 0, allowed).rank)


def reachable(choices: Choices, starts: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """``(size,)`` booleans: where the allowed rows can lead from a mask of states."""
    return _spread(*choices.arrays[:2], choices.first, starts, allowed)


def sure_to_exit(choices: Choices, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The allowed rows after which some policy still exits with probability 1; and such a policy, or -1."""
    while True:
        policy = head_for(choices, choices.exit, allowed)
        kept = allowed & (policy >= 0)[choices.owner]
        if (policy >= 0).all() or not (choices.mean(policy < 0)[kept] > 0).any():
            return kept, policy
        allowed = kept & ~attractor(choices, np.zeros_like(kept), kept, every=True).rows


def end_components(choices: Choices, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The maximal sets in which the allowed rows can roam for ever.

    Returns a label for each state, shared within such a set, and the mask of the rows that stay inside one.
    """
    from scipy.sparse.csgraph import connected_components

    inner = allowed & (choices.exit == 0)
    while inner.any():
        inner &= ~attractor(choices, np.zeros_like(inner), inner, every=True).rows
        if not inner.any():
            break
        rows = np.repeat(np.arange(len(inner), dtype=np.int32), np.diff(choices.indptr))
        kept = inner[rows]
        rows, targets = rows[kept], choices.indices[kept]
        edges = sparse.csr_array((np.ones(len(rows)), (choices.owner[rows], targets)), shape=(choices.size,) * 2)
        edges.sum_duplicates()  # SciPy's search for strong components can loop for ever on a repeated edge.
        label = connected_components(edges, connection="strong")[1]
        crossing = label[choices.owner[rows]] != label[targets]
        if not crossing.any():
            return label, inner
        inner[rows[crossing]] = False
    return np.arange(choices.size), inner


@Kernel
def _attract(pointers: Any, sources: Any, owner: Any, seeds: Any, allowed: Any, every: bool) -> Any:
    size = len(pointers) - 1
    rank, queue, missing = np.empty(size, np.int32), np.empty(size, np.int32), np.zeros(size, np.int32)
    hit = np.zeros(len(owner), np.bool_)
    for state in range(size):
        rank[state], missing[state] = size, 0 if every else 1
    for row in range(len(owner)):
        if allowed[row]:
            hit[row] = seeds[row]
            missing[owner[row]] += int(every) - int(seeds[row])
    found = 0
    for state in range(size):
        if missing[state] <= 0:
            rank[state], queue[found] = found, state
            found += 1
    done = 0
    while done < found < size:
        for k in range(pointers[queue[done]], pointers[queue[done] + 1]):
            row = sources[k]
            if allowed[row] and not hit[row]:
                hit[row] = True
                state = owner[row]
                missing[state] -= 1
                if missing[state] == 0:
                    rank[state], queue[found] = found, state
                    found += 1
        done += 1
    return rank, hit


@Kernel
def _scan(indptr: Any, indices: Any, first: Any, seeds: Any, allowed: Any, every: bool) -> Any:
    size, found = len(first) - 1, 0
    rank, won = np.zeros(size, np.int32) + np.int32(size), np.zeros(size, np.bool_)
    for _ in range(8):
        before = found
        for state in range(size):
            if won[state]:
                continue
            wins = every
            for row in range(first[state], first[state + 1]):
                if allowed[row]:
                    hit = seeds[row]
                    for k in range(indptr[row], indptr[row + 1]):
                        hit |= won[indices[k]]
                    if hit != every:
                        wins = hit
                        break
            if wins:
                rank[state], won[state] = found, True
                found += 1
        if found in (before, size):
            return rank, True
    return rank, False


@Kernel
def _progress(indptr: Any, indices: Any, data: Any, owner: Any, mass: Any, usable: Any, rank: Any) -> Any:
    policy, best = np.zeros(len(rank), np.int64) - 1, np.zeros(len(rank), np.float64)
    for row in range(len(owner)):
        if usable[row]:
            state, nearer = owner[row], mass[row]
            for k in range(indptr[row], indptr[row + 1]):
                nearer += data[k] * (rank[indices[k]] < rank[state])
            if nearer > best[state]:
                policy[state], best[state] = row, nearer
    return policy


@Kernel
def _spread(indptr: Any, indices: Any, first: Any, starts: Any, allowed: Any) -> Any:
    seen, stack, top = np.zeros(len(starts), np.bool_), np.empty(len(starts), np.int32), 0
    for state in range(len(starts)):
        if starts[state]:
            seen[state], stack[top] = True, state
            top += 1
    while top:
        top -= 1
        state = stack[top]
        for row in range(first[state], first[state + 1]):
            if allowed[row]:
                for k in range(indptr[row], indptr[row + 1]):
                    if not seen[indices[k]]:
                        seen[indices[k]], stack[top] = True, indices[k]
                        top += 1
    return seen
