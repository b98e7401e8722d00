"""Storm and HiGHS on our models. Each call builds its input, untimed, and returns what solves it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from safegym.tabular import MDP
from tests.oracles.tabular import plain_lp


def storm(task: str, mdp: MDP, max_risk: float) -> Callable[[], float]:
    """With Storm's default settings. For a policy's safety it is given the chain that the policy induces.

    Like ``safest_policy``, it returns a policy. In the constrained problem it is asked for the value alone.
    """
    import stormpy
    from stormpy import datastructures, models

    size, actions, P = mdp.n_states, mdp.n_actions, mdp.P
    if task == "safety":
        P = (sparse.kron(sparse.eye_array(size), np.full((1, actions), 1 / actions), format="csr") @ P).sorted_indices()
    entries = P.tocoo()
    builder = datastructures.SparseMatrixBuilder[float](
        force_dimensions=False, has_custom_row_grouping=task != "safety"
    )
    groups = [] if task == "safety" else list(range(0, size * actions, actions))
    builder.add_next_values(entries.row.tolist(), entries.col.tolist(), entries.data.tolist(), groups)
    labels = models.StateLabeling(size)
    for name, mask in (("init", mdp.start() > 0), ("unsafe", mdp.unsafe)):
        labels.add_label(name)
        labels.set_states(name, datastructures.BitVector(size, np.flatnonzero(mask).tolist()))
    rewards: dict[str, Any] = {}
    if task == "constrained":
        cost = (mdp.cost * ~mdp.ends[:, None]).ravel().tolist()
        rewards["cost"] = models.SparseRewardModel[float](optional_state_action_reward_vector=cost)
    parts = models.SparseModelComponents[float](builder.build(), labels, rewards)
    model = (models.SparseDtmc if task == "safety" else models.SparseMdp)[float](parts)
    question = {
        "safety": 'P=? [F "unsafe"]',
        "safest": 'Pmin=? [F "unsafe"]',
        "constrained": f'multi(R{{"cost"}}min=? [C], P<={max_risk:.12f} [F "unsafe"])',
    }[task]
    formula, start = stormpy.parse_properties(question)[0], model.initial_states[0]
    options = {"only_initial_states": task == "constrained", "extract_scheduler": task == "safest"}
    return lambda: stormpy.model_checking(model, formula, **options).get_value(start)


def highs(method: str) -> Callable[[str, MDP, float], Callable[[], float]]:
    """SciPy's HiGHS on the LP over occupation measures. Assembling the LP is timed, and takes under 1% of it."""
    return lambda task, mdp, max_risk: lambda: plain_lp(mdp, max_risk, method=method).fun
