"""Storm and HiGHS on our models. Each call builds its input, untimed, and returns what solves it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from safegym.tabular import MDP
from tests.oracles.tabular import plain_lp


def storm(task: str, mdp: MDP, max_risk: float) -> Callable[[], float]:
    """With Storm's default settings. For a policy's safety it is given the chain that the policy induces."""
    import stormpy

    size, actions, P = mdp.n_states, mdp.n_actions, mdp.P
    if task == "safety":
        P = (sparse.kron(sparse.eye_array(size), np.full((1, actions), 1 / actions), format="csr") @ P).sorted_indices()
    entries = P.tocoo()
    builder = stormpy.SparseMatrixBuilder(force_dimensions=False, has_custom_row_grouping=task != "safety")
    groups = [] if task == "safety" else list(range(0, size * actions, actions))
    builder.add_next_values(entries.row.tolist(), entries.col.tolist(), entries.data.tolist(), groups)
    labels = stormpy.storage.StateLabeling(size)
    for name, mask in (("init", mdp.start() > 0), ("unsafe", mdp.unsafe)):
        labels.add_label(name)
        labels.set_states(name, stormpy.BitVector(size, np.flatnonzero(mask).tolist()))
    rewards: dict[str, Any] = {}
    if task == "constrained":
        cost = (mdp.cost * ~mdp.ends[:, None]).ravel().tolist()
        rewards["cost"] = stormpy.SparseRewardModel(optional_state_action_reward_vector=cost)
    parts = stormpy.SparseModelComponents(builder.build(), labels, rewards)
    model = (stormpy.SparseDtmc if task == "safety" else stormpy.SparseMdp)(parts)
    question = {
        "safety": 'P=? [F "unsafe"]',
        "safest": 'Pmin=? [F "unsafe"]',
        "constrained": f'multi(R{{"cost"}}min=? [C], P<={max_risk:.12f} [F "unsafe"])',
    }[task]
    formula, start = stormpy.parse_properties(question)[0], model.initial_states[0]
    return lambda: stormpy.model_checking(model, formula, only_initial_states=task == "constrained").at(start)


def highs(method: str) -> Callable[[str, MDP, float], Callable[[], float]]:
    """SciPy's HiGHS on the LP over occupation measures. Assembling the LP is timed, and takes under 1% of it."""
    return lambda task, mdp, max_risk: lambda: plain_lp(mdp, max_risk, method=method).fun
