"""The policy in a file that an ``mdp`` command or a result wrote."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from safegym.errors import DataError
from safegym.mdp import MDP
from safegym.mdp.policy_file import ACCEPTED, read_policy_file
from safegym.policies import Policy
from safegym.policies.result_file import RESULT, read_result
from safegym.specs import decode_spec
from safegym.storage import kinds
from safegym.storage.files import PathLike, read_bytes
from safegym.tabular import arguments
from safegym.tabular.product.dynamics import FiniteDynamics
from safegym.tabular.product.joint import product_for
from safegym.tabular.product.optimal import best_actions, policy_of
from safegym.tabular.product.result import SPEC_RESULT


def load_policy(path: PathLike, mdp: MDP) -> Policy | np.ndarray:
    """Read a policy from a file.

    The best policy for a spec is solved again from the spec and the transitions in the file. So it does not depend on
    the probabilities of ``mdp``.

    Args:
        path: The JSON of a result, or a CSV file with the columns state, action and, optionally, probability.
        mdp: The model, which gives the names of the states and actions.

    Returns:
        An agent if the file is the result for a spec. Otherwise ``(S, A)`` probabilities, or ``(horizon, S, A)`` if the
        policy varies in time.

    Raises:
        DataError: If the file holds no policy, or one for other states or actions.
    """
    arguments.model(mdp)
    if not str(path).lower().endswith(".json"):
        return read_policy_file(path, mdp)
    kind = kinds.kind_of(path, "policy")
    if kind not in (None, kinds.JSON, f"a {RESULT.name}", f"a {SPEC_RESULT.name}"):
        raise kinds.unsupported(path, str(kind), "policy", ACCEPTED)
    data = _spec_result(path)
    if data is None:
        data, policy = read_result(path)
        _require_names(path, (data["states"], data["actions"]), mdp)
        return policy
    SPEC_RESULT.check(data, path)
    if data.get("model") is None:
        raise DataError(f"{path} holds the probabilities of a given policy, and no policy. Give that policy's file.")
    try:
        names = data["states"], data["actions"]
        spec = decode_spec(data["spec"])
        dynamics = FiniteDynamics.decode(data["model"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"Cannot read a policy from {path}: {error!r}. Check that the file is whole.") from None
    _require_names(path, names, mdp)
    product = product_for(dynamics, spec)
    return policy_of(product, spec, best_actions(product))


def _spec_result(path: PathLike) -> dict[str, Any] | None:
    """The file's data if it is the result for a spec. ``read_result`` says what is wrong with any other."""
    text = read_bytes(path, "policy")
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return data if isinstance(data, dict) and data.get("format") == SPEC_RESULT.name else None


def _require_names(path: PathLike, names: tuple[list[str], list[str]], mdp: MDP) -> None:
    """Raise ``DataError`` unless the ``names`` of the states and actions in the file at ``path`` are the model's."""
    if names != (mdp.states.all_names(), list(mdp.action_names)):
        raise DataError(f"The policy in {path} is for other states or actions. Give one for this model.")
