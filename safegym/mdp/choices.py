"""A model as model checkers list it: each state with its own choices, one after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from safegym.errors import LimitError
from safegym.mdp.matrices import MAX_ENTRIES

MAX_NAMED_PAIRS = 1_000_000
"""Past this many states times actions, choices are told apart by their labels only if that adds no action."""


def choice_arguments(
    matrix: sparse.csr_array,
    first_choice: np.ndarray,
    label: np.ndarray,
    label_names: Sequence[str],
    cost: np.ndarray | None,
    *,
    is_action: bool = False,
) -> dict[str, Any]:
    """Give each choice an action, and arrange the rest as ``MDP`` takes it.

    Each label is an action. A state's second choice with the label ``go`` is the action ``go#2``, and its choices with
    no label are ``0``, ``1`` and so on. A large model with many labels has all its choices numbered in that way.

    Args:
        matrix: ``(C, S)`` probabilities, with one row for each choice.
        first_choice: ``(S + 1,)``: the first row of each state, and then C.
        label: ``(C,)`` indices into ``label_names``.
        label_names: Distinct labels. The empty text stands for no label.
        cost: ``(C,)``, or ``None`` for 1 a step.
        is_action: Whether the labels are the actions already, each at most once in a state.

    Returns:
        The arguments ``P``, ``available``, ``action_names``, ``cost`` and ``notes``.

    Raises:
        LimitError: If there are too many pairs of a state and an action.
    """
    n_states = len(first_choice) - 1
    counts = np.diff(first_choice)
    most = len(label_names) if is_action else int(counts.max())
    if n_states * most > MAX_ENTRIES:
        raise LimitError(
            f"The model has {n_states:,} states with up to {most:,} choices; the limit is {MAX_ENTRIES:,} pairs. "
            "Use a smaller model."
        )
    state = np.repeat(np.arange(n_states), counts)
    action = np.arange(len(state)) - first_choice[state]
    names = list(map(str, range(most)))
    notes = []
    if is_action:
        action = label
        names = list(label_names)
    elif any(label_names):
        most_actions = max(most, MAX_NAMED_PAIRS // n_states)
        named = _by_label(state, label, label_names, most_actions)
        if named is None:
            notes.append("The model is too large for an action for each label, so each state's choices are numbered.")
        else:
            action, names = named
    rows = state * len(names) + action
    available = np.zeros((n_states, len(names)), bool)
    available.ravel()[rows] = True
    costs = None
    if cost is not None:
        costs = np.zeros(available.shape)
        costs.ravel()[rows] = cost
    if (np.diff(rows) < 0).any():
        matrix = matrix[np.argsort(rows, kind="stable")]
    return {"P": matrix, "available": available, "action_names": names, "cost": costs, "notes": notes}


def with_labels(
    arguments: dict[str, Any], unsafe: np.ndarray, goal: np.ndarray, initial: np.ndarray, deadlock: np.ndarray
) -> dict[str, Any]:
    """Complete the result of ``choice_arguments`` from four ``(S,)`` masks.

    Storm drops the rewards of a deadlock, and counts the cost of a run that stays there as infinite. So one that is
    neither unsafe nor a goal gets a cost, which makes it a trap.
    """
    notes = list(arguments["notes"])
    cost = arguments["cost"]
    if both := np.count_nonzero(unsafe & goal):
        notes.append(f"States that are both unsafe and goals count as unsafe: {both:,} in all.")
    if (stuck := deadlock & ~unsafe & ~goal).any():
        notes.append(f"Deadlocks that are neither unsafe nor goals stay put, at 1 a step: {stuck.sum():,} in all.")
        cost = None if cost is None else np.where(stuck[:, None], 1.0, cost)
    if (starts := np.count_nonzero(initial)) > 1:
        notes.append(f"The model's {starts:,} initial states are taken as equally likely.")
    start = initial / starts if starts else None
    return arguments | {"unsafe": unsafe, "goal": goal & ~unsafe, "initial": start, "cost": cost, "notes": notes}


def _by_label(
    state: np.ndarray, label: np.ndarray, label_names: Sequence[str], most_actions: int
) -> tuple[np.ndarray, list[str]] | None:
    """The ``(C,)`` action of each choice and the actions' names, or ``None`` if there are over ``most_actions``."""
    if np.count_nonzero(np.bincount(label)) > most_actions:
        return None
    group = state * len(label_names) + label
    order = np.argsort(group, kind="stable")
    position = np.arange(len(group))
    starts_group = np.diff(group[order], prepend=-1) > 0
    repeat = np.empty_like(position)  # how many earlier choices of the state have the same label
    repeat[order] = position - np.maximum.accumulate(position * starts_group)
    widths = np.zeros(len(label_names), int)
    np.maximum.at(widths, label, repeat + 1)
    if widths.sum() > most_actions:
        return None
    names = [_name(text, copy) for text, width in zip(label_names, widths, strict=True) for copy in range(width)]
    return (np.cumsum(widths) - widths)[label] + repeat, names


def _name(label: str, repeat: int) -> str:
    if not label:
        return str(repeat)
    return f"{label}#{repeat + 1}" if repeat else label
