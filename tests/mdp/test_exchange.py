from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import safegym as sg
from safegym import tabular
from safegym.mdp import MDP
from tests.envs.toy_text import CLIFF_WALKING

DRN = """// A coin that is tossed until it shows heads
@type: MDP
@parameters

@reward_models
time\x20
@nr_states
3
@nr_choices
4
@model
state 0 [1] init
\taction toss [2]
\t\t0 : 1/2
\t\t1 : 0.375
\t\t2 : 0.125
\taction toss [0]
\t\t2 : 1
state 1 [0] heads "(x = 1)"
\taction 0 [0]
\t\t1 : 1
state 2 [0] lost
\taction 0 [0]
\t\t2 : 1
"""


def awkward(**changes):
    """Names that need quoting, a first state without the first action, a terminal state, and an uneven start."""
    rng = np.random.default_rng(0)
    P = rng.dirichlet(np.ones(5), (5, 3))
    P[4] = np.eye(5)[4]
    available = np.ones((5, 3), bool)
    available[0, 0] = available[2, 1:] = False
    names = {"state_names": ["a, b", "=1+1", 'é "q"', "state [0]", "7"], "action_names": ["go left", "0", "%41;"]}
    mdp = MDP(P, [1], [3], rng.normal(size=(5, 3)), [0.3, 0, 0.7, 0, 0], terminal=[4], available=available, **names)
    return mdp.replace(**changes)


def assert_same(a, b):
    assert [a.states.name(s) for s in range(a.n_states)] == [b.states.name(s) for s in range(b.n_states)]
    assert a.action_names == b.action_names
    for name in ("unsafe", "goal", "terminal", "available"):
        assert np.array_equal(getattr(a, name), getattr(b, name)), name
    assert b.initial is None if a.initial is None else b.initial == pytest.approx(a.initial, abs=1e-15)
    assert a.cost[a.available] == pytest.approx(b.cost[b.available], abs=1e-14)
    assert abs(a.P - b.P).max() < 1e-15
    assert abs(a.safe_transitions - b.safe_transitions).max() < 1e-15


@pytest.mark.parametrize("suffix", ["drn", "csv", "NPZ"])
@pytest.mark.parametrize(
    "make",
    [awkward, lambda: awkward(initial=None), lambda: MDP.from_env("FrozenLake-v1"), lambda: MDP([[1.0]], initial=0)],
)
def test_round_trip(tmp_path, suffix, make):
    make().save(tmp_path / f"m.{suffix}")
    assert_same(make(), MDP.load(tmp_path / f"m.{suffix}"))


def test_unsafe_transitions_are_kept_or_refused(tmp_path):
    cliff = MDP.from_env(CLIFF_WALKING, env_kwargs={"is_slippery": True})
    for name in ("m.csv", "m.npz"):
        cliff.save(tmp_path / name)
        assert_same(cliff, loaded := MDP.load(tmp_path / name))
    assert (loaded.grid, loaded.unsafe_reward, loaded.source.reward.min()) == (cliff.grid, -100, -100)
    with pytest.raises(sg.SafeGymError, match="cannot hold unsafe transitions"):
        cliff.save(tmp_path / "m.drn")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("m.csv", {"state_names": list("43210")}),
        ("m.csv", {"state_names": [" a", *"bcde"]}),
        ("m.drn", {"state_names": ["a\nb", *"bcde"]}),
        ("m.drn", {"action_names": "aab"}),
        ("m.json", {}),
    ],
)
def test_what_would_not_read_back_is_refused(tmp_path, name, changes):
    with pytest.raises(sg.SafeGymError, match=r"\.npz"):
        awkward(**changes).save(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["mdp-v1.npz", "mdp-v1.drn"])
def test_stored_files_open(name):
    assert_same(awkward(), MDP.load(Path(__file__).parents[1] / "stored" / name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_drn_file_of_storms(tmp_path, encoding):
    (tmp_path / "coin.drn").write_text(DRN, encoding, newline="\r\n")
    mdp = MDP.load(tmp_path / "coin.drn", unsafe="lost", goal='"(x = 1)"', cost="time")
    assert mdp.action_names == ("0", "toss", "toss#2")
    result = tabular.solve_constrained(mdp, max_risk=0.25)
    assert (result.cost, result.risk) == pytest.approx((3 * 2, 0.25))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("MDP", "CTMC", "type CTMC"),
        ("@parameters\n", "@parameters\np", "parameters"),
        ("0.375", "0.3", "line 13.*sum to 1"),
        ("0.375", "p", "line 15.*number"),
        ("1 : 0.375", "3 : 0.375", "line 15"),
        ("state 1", "state 2", "line 19.*count up"),
        ("lost\n", "lost\n0 : 1\n", "line 23.*action must follow"),
        (DRN[DRN.index("state 2") :], "", "cut short"),
        ("lost", "gone", "no label or state 'lost'.*gone"),
    ],
)
def test_a_wrong_drn_file(tmp_path, old, new, message):
    (tmp_path / "coin.drn").write_text(DRN.replace(old, new))
    with pytest.raises(sg.SafeGymError, match=message):
        MDP.load(tmp_path / "coin.drn", unsafe="lost")


def objects(matrices):
    array = np.empty(len(matrices), object)
    for index, matrix in enumerate(matrices):
        array[index] = matrix
    return array


def as_sparse(matrices):
    return [sparse.csr_matrix(matrix) for matrix in matrices]


@pytest.mark.parametrize(
    ("n_actions", "form"), [(2, list), (2, tuple), (2, as_sparse), (4, list), (3, as_sparse), (3, objects)]
)
def test_a_matrix_for_each_action_and_costs_on_transitions(n_actions, form):
    rng = np.random.default_rng(0)
    P = rng.dirichlet(np.ones(3), (n_actions, 3))
    costs = rng.normal(size=P.shape)
    expected = np.einsum("ast,ast->sa", P, costs)
    for cost in (costs, form(costs)):
        mdp = MDP(form(P), cost=cost)
        assert mdp.P.toarray().reshape(3, n_actions, 3) == pytest.approx(P.transpose(1, 0, 2))
        assert mdp.cost == pytest.approx(expected)
    assert MDP(P.transpose(1, 0, 2), cost=costs.transpose(1, 0, 2)).cost == pytest.approx(expected)


def test_forms_that_could_be_read_two_ways_are_refused():
    P = np.full((2, 2, 2), 0.5)
    with pytest.raises(sg.SafeGymError, match="for each action or for each state"):
        MDP(list(P))
    with pytest.raises(sg.SafeGymError, match=r"\(S, A, S\) or \(A, S, S\)"):
        MDP(P.reshape(4, 2), cost=P)


def test_only_the_available_rows_need_be_given():
    mdp = MDP([[0, 1], [0.5, 0.5], [0, 1]], available=[[True, False, True], [False, True, False]])
    assert mdp.P.toarray().tolist() == [[0, 1], [1, 0], [0.5, 0.5], [0, 1], [0, 1], [0, 1]]
    assert mdp.ends.tolist() == [False, True]
