import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

from safegym.errors import PolicyError
from safegym.frames import Frame, Layout
from safegym.policies import as_policy

STATES = Layout.of(spaces.Discrete(2))
ACTIONS = Layout.of(spaces.Discrete(4))


def test_a_table_of_actions():
    policy = as_policy(np.array([2, 0]))
    policy.check(STATES, ACTIONS)
    assert policy([1, 0, 0]).tolist() == [0, 2, 2]
    assert policy.probabilities(Frame(np.array([[0]]), STATES)).tolist() == [[0, 0, 1, 0]]
    assert policy.describe()["deterministic"]
    assert policy.describe()["sha256"] != as_policy([2, 1]).describe()["sha256"]


def test_probabilities_are_always_sampled():
    policy = as_policy([[0, 0.1, 0.9, 0], [1, 0, 0, 0]], deterministic=True)
    counts = np.bincount(policy(np.zeros(5000, int), seed=0), minlength=4)
    assert counts[0] == counts[3] == 0
    assert stats.binomtest(counts[1], 5000, 0.1).pvalue > 1e-3
    assert not policy.describe()["deterministic"]


def test_indices_count_from_the_start_of_each_space():
    states = Layout.of(spaces.Discrete(2, start=5))
    actions = Layout.of(spaces.Discrete(3, start=-1))
    policy = as_policy([[0, 0, 1], [1, 0, 0]])
    policy.check(states, actions)
    assert policy.actions(Frame(np.array([[5], [6]]), states), actions, np.random.default_rng(0), {}).tolist() == [
        [1],
        [-1],
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[3.0, 1.5]], "argmax"),
        ([[1.5, -0.5]], "probabilities"),
        ([[np.nan, 1]], "probabilities"),
        ([0.5, 1], "not an index"),
        ([-1], "not an index"),
        ([], "shape"),
        ([[1], [0, 1]], "not an array"),
        (["left"], "not an array"),
    ],
)
def test_malformed_tables(table, message):
    with pytest.raises(PolicyError, match=message):
        as_policy(table)


@pytest.mark.parametrize(
    ("table", "states", "actions"),
    [
        ([0, 1, 2], STATES, ACTIONS),
        ([0, 4], STATES, ACTIONS),
        ([[1, 0], [0, 1]], STATES, ACTIONS),
        ([0, 1], Layout.of(spaces.Box(0, 1, (1,))), ACTIONS),
        ([0, 1], STATES, Layout.of(spaces.Box(0, 1, (1,)))),
    ],
)
def test_spaces_that_do_not_fit(table, states, actions):
    with pytest.raises(PolicyError, match="table"):
        as_policy(table).check(states, actions)


def test_a_state_without_a_row():
    with pytest.raises(PolicyError, match="none for the state -1"):
        as_policy([0, 1])([-1])
