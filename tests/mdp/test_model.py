import gymnasium as gym
import numpy as np
import pytest
from scipy import sparse

import safegym as sg
from safegym.mdp import MDP
from tests.envs.toy_text import TAXI, needs_fickle_taxi, slippery_cliff


def table():
    P = np.zeros((3, 2, 3))
    P[0, 0] = (0.5, 0.2, 0.3)
    P[0, 1] = (0, 0.1, 0.9)
    P[1, :, 1] = 1
    P[2, :, 2] = 1
    return P


def test_dense_sparse_and_float32_tables_agree_and_the_input_is_left_alone():
    given = sparse.csr_matrix(table().reshape(6, 3) * (1 + 1e-7))
    before = given.data.copy()
    for P in (table().tolist(), given, table().astype(np.float32)):
        assert MDP(P, [1], {2}).P.toarray() == pytest.approx(table().reshape(6, 3), abs=1e-7)
    assert (given.data == before).all()


@pytest.mark.parametrize(
    ("row", "changes", "cause"),
    [
        ((0, 0.1, 0.8), {}, r"Row 1 of P \(state 0, action 1\) sums to 0.9"),
        ((-0.1, 0.2, 0.9), {}, "Row 1 .* negative"),
        ((np.nan, 0.1, 0.9), {}, "Row 1 .* nan"),
        (None, {"goal": [1]}, "State 1 is both"),
        (None, {"unsafe": [3]}, "not a state"),
        (None, {"unsafe": [-1]}, "not a state"),
        (None, {"unsafe": [0, 1, 0]}, "mask"),
        (None, {"cost": np.ones((2, 3))}, "shape"),
        (None, {"cost": np.inf}, "finite"),
        (None, {"initial": [0.5, 0.4, 0.0]}, "sums to 0.9"),
        (None, {"unsafe_transitions": [(0, 2, 0)]}, "unsafe_transitions"),
        (None, {"P": table().transpose(1, 0, 2)}, "transpose"),
    ],
)
def test_a_malformed_model_is_told_where(row, changes, cause):
    P = table()
    P[0, 1] = row or P[0, 1]
    with pytest.raises(sg.SafeGymError, match=cause):
        MDP(**{"P": P, "unsafe": [1], "goal": [2]} | changes)


def test_each_form_of_unsafe_transitions():
    mask = np.zeros((3, 2, 3), bool)
    mask[0, 0, 0] = True
    for moves in ([(0, 0, 0)], mask, mask * 0.5, sparse.csr_array(mask.reshape(6, 3))):
        assert MDP(table(), unsafe_transitions=moves).transition_risk.tolist() == [0.5, 0, 0, 0, 0, 0]
    for moves in ([(0, 1)], mask.any(axis=2)[:, ::-1]):
        assert MDP(table(), unsafe_transitions=moves).transition_risk[:2] == pytest.approx([0, 1])


def test_repeated_successors_add_and_zeros_are_no_edges():
    assert MDP.from_env("FrozenLake-v1").P[[0]].toarray()[0, [0, 4]] == pytest.approx([2 / 3, 1 / 3])
    lake = gym.make("FrozenLake-v1", is_slippery=False)
    for state, actions in lake.unwrapped.P.items():
        for outcomes in actions.values():
            outcomes.append((0.0, (state + 1) % 16, 0.0, False))
    assert MDP.from_env(lake).P.nnz == 64


def test_the_cliff_reaches_the_start_both_safely_and_by_falling():
    mdp = MDP.from_env(slippery_cliff())
    down = 36 * 4 + 2
    assert (mdp.n_states, mdp.unsafe.any(), mdp.P[down, 36]) == (48, False, pytest.approx(1))
    assert mdp.transition_risk[down] == pytest.approx(1 / 3)
    assert np.flatnonzero(mdp.ends).tolist() == [47]
    assert (mdp.cost == 1).all()
    assert MDP.from_env(slippery_cliff(), rewards=True).cost[36, 2] == pytest.approx(34)


def test_taxi_ends_at_the_dropoff():
    mdp = MDP.from_env(TAXI, unsafe_reward=-10)
    assert mdp.goal.sum() == 4 and (mdp.P[np.repeat(mdp.goal, 6)][:, mdp.goal].sum(axis=1) == 1).all()
    assert mdp.transition_risk.reshape(500, 6)[:, :4].sum() == 0 < mdp.transition_risk.sum()


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: gym.make(TAXI, fickle_passenger=True), marks=needs_fickle_taxi),
        lambda: gym.make("Blackjack-v1"),
        lambda: gym.wrappers.TransformAction(gym.make("FrozenLake-v1"), lambda action: 3 - action, None),
    ],
)
def test_a_table_that_is_missing_or_untrue_is_refused(make):
    with pytest.raises(sg.SafeGymError, match=r"tabular\.learn"):
        MDP.from_env(make())
