"""The policy in the JSON of a result about a finite MDP."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from safegym.errors import DataError, PolicyError
from safegym.policies.controllers import Scheduled, Switching, UnsafeEvents
from safegym.policies.tables import ArrayPolicy, TablePolicy
from safegym.storage.archive import Format
from safegym.storage.files import PathLike, shareable
from safegym.storage.json_text import read_json

RESULT = Format("safegym tabular result", 1)


def read_result(path: PathLike) -> tuple[dict[str, Any], np.ndarray]:
    """A result's data, and its ``(S, A)`` or ``(horizon, S, A)`` policy. Raises ``DataError`` if it has none."""
    data = read_json(path, RESULT, "an mdp command's --json")
    if "complete" in data:
        raise DataError(f"{path} holds a frontier, and no policy. Solve again with --max-risk in place of --frontier.")
    try:
        policy = np.array(data["policy"], float)
        if policy.shape[-2:] != (len(data["states"]), len(data["actions"])) or policy.ndim > 3:
            raise ValueError(f"the policy has shape {policy.shape}")
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path, error) from None
    return data, policy


def load_result_policy(path: PathLike) -> ArrayPolicy:
    """The agent that the saved result's ``as_policy`` gave, which switches to its recovery if it has one.

    Raises:
        DataError: If the file is damaged, or holds no policy.
    """
    data, policy = read_result(path)
    agent: ArrayPolicy
    try:
        recovery = np.array(data.get("recovery", policy), float).reshape(policy.shape)
        for table in (*policy.reshape(-1, *policy.shape[-2:]), *recovery.reshape(-1, *policy.shape[-2:])):
            TablePolicy(table)  # checks each row
        if "unsafe_events" in data:
            agent = Switching(_decode_events(data["unsafe_events"], *policy.shape), policy, recovery)
        elif (recovery != policy).any() and np.any(data["measures"]["after"]):
            raise ValueError("it does not say when its recovery takes over")
        elif policy.ndim == 3:
            has_integers = isinstance(data["policy"][0][0][0], int)  # an optimal schedule, whose type is in its hash
            agent = Scheduled(policy.astype(np.uint8) if has_integers else policy)
        else:
            agent = TablePolicy(policy)
    except (ValueError, LookupError, TypeError, PolicyError) as error:
        raise _damaged(path, error) from None
    agent.path = shareable(path)
    return agent


def encode_events(events: UnsafeEvents) -> dict[str, Any]:
    """JSON data. A transition is ``[s * A + a, next state]``, and those in ``also_safe`` can be either."""
    data: dict[str, Any] = {"states": np.flatnonzero(events.states).tolist()}
    if events.transitions is not None:
        unsafe, safe = events.transitions
        data["transitions"] = np.column_stack(unsafe.nonzero()).tolist()
        data["also_safe"] = np.column_stack(safe.multiply(unsafe > 0).nonzero()).tolist()
        data["reward"] = None if events.reward is None else float(events.reward)
    return data


def _decode_events(data: dict[str, Any], n_states: int, n_actions: int) -> UnsafeEvents:
    def matrix(pairs: list[list[int]]) -> sparse.csr_array:
        rows, columns = np.array(pairs, int).reshape(-1, 2).T
        return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(n_states * n_actions, n_states))

    states = np.zeros(n_states, bool)
    states[np.array(data["states"], int)] = True
    if "transitions" not in data:
        return UnsafeEvents(states, None, None)
    reward = None if data["reward"] is None else float(data["reward"])
    return UnsafeEvents(states, (matrix(data["transitions"]), matrix(data["also_safe"])), reward)


def _damaged(path: PathLike, error: Exception) -> DataError:
    return DataError(f"Cannot read a policy from {path}: {error!r:.200}. Write it again with an mdp command's --json.")
