import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given

from safegym.errors import ArgumentError, DataError
from safegym.frames import Layout
from safegym.transitions import Transitions
from tests.oracles.logs import assert_same, logs

X = np.arange(8.0).reshape(4, 2)
WITH_NAN = np.where(X == 5, np.nan, X)


def line(states, next_states, **options):
    return Transitions(states, None, next_states, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"states": []}, "empty"),
        ({"states": WITH_NAN, "names": ["p", "v"]}, r"`states` holds NaN at row 2, column 1 \(v\)"),
        ({"next_states": WITH_NAN}, "row 2, column 1.*mark the row terminated"),
        ({"next_states": WITH_NAN, "truncated": [0, 0, 1, 0]}, "NaN at row 2"),
        ({"actions": [0, np.inf, 0, 0]}, "`actions` holds inf at row 1"),
        ({"rewards": [0, 0, 0, np.nan], "terminated": [0, 0, 0, 1]}, "`rewards` holds NaN at row 3"),
        ({"episode": [0, 0, np.nan, 1]}, "`episode` holds NaN at row 2"),
        ({"actions": [0, 1, 0]}, "4 states, but `actions` has 3 rows"),
        ({"next_states": X[:, :1]}, r"Box\(1\), where Box\(2\)"),
        ({"rewards": X}, "one value for each"),
        ({"terminated": [0, 2, 0, 0]}, "2 at row 1"),
        ({"terminated": ["False"] * 4}, "Give numbers"),
        ({"states": [[1, 2], [3]]}, "unequal length"),
        ({"states": 3}, "single int"),
        ({"info": {"cost": [1]}}, "has 1 rows"),
        ({"info": [{"cost": 1}] * 4}, "one array a key"),
        ({"names": ["p", "p"]}, "its own name"),
    ],
)
def test_bad_input_names_cause_and_place(changes, message):
    with pytest.raises(DataError, match=message):
        Transitions(**{"states": X, "actions": [0, 1, 0, 1], "next_states": X + 1, **changes})


def test_a_divergence_on_a_terminated_row_is_kept(tmp_path):
    log = line(X, WITH_NAN, terminated=[0, 0, 1, 1], rewards=[0, 0, np.nan, 0])
    assert repr(log) == "Transitions(4 steps, states Box(2), actions None, 2 terminated, 1 diverged)"
    log.save(tmp_path / "log.npz")
    log.to_csv(tmp_path / "log.csv")
    for name in "log.npz", "log.csv":
        assert Transitions.load(tmp_path / name).diverged.tolist() == [False, False, True, False]


def test_arrays_are_copied():
    x = X.copy()
    log = Transitions(x, x, x, rewards=x[:, 0], info={"a": {"b": x}})
    x[:] = 0
    assert (
        log.states[3, 0] == log.actions[3, 0] == log.next_states[3, 0] == log.rewards[3] == log.info["a/b"][3, 0] == 6
    )


def test_dicts_are_flattened_as_a_dict_space_is():
    log = line({"speed": X[:, 1], "position": X}, {"position": X + 1, "speed": X[:, 1]})
    assert (log.states[1].tolist(), log.next_states[1].tolist()) == ([2, 3, 3], [3, 4, 3])


def test_take():
    log = line([0, 1, 5, 6], [1, 2, 6, 7], episode=["b", "b", "a", "a"], info={"cost": [1, 2, 3, 4]})
    for rows in [1, 2, 3], slice(1, None), np.array([False, True, True, True]):
        part = log.take(rows)
        assert (part.info["cost"].tolist(), part.episode.tolist(), part.partial) == ([2, 3, 4], [0, 1, 1], (0,))
    assert [rows.tolist() for rows in part.episodes()] == [[1, 2]]
    with pytest.raises(ArgumentError):
        log.take([4])
    with pytest.raises(DataError, match="empty"):
        log.take([])


def test_episodes_come_in_the_order_in_which_they_began():
    log = line([0, 5, 1, 9, 2], [1, 6, 2, 8, 3], episode=[7, 3, 7, 4, 7], terminated=[0, 1, 0, 0, 1])
    assert [rows.tolist() for rows in log.episodes()] == [[0, 2, 4], [1], [3]]
    assert [rows.tolist() for rows in line([0, 1, 5], [1, 2, 6], truncated=[0, 1, 0]).episodes()] == [[0, 1], [2]]


def test_episodes_refuse_gaps_and_steps_after_an_end():
    with pytest.raises(DataError, match="Episode 0 has a gap: row 2"):
        line([0, 1, 5], [1, 2, 6]).episodes()
    with pytest.raises(DataError, match="Episode 3 ends at row 0, yet goes on at row 1"):
        line([0, 1], [1, 2], episode=[3, 3], terminated=[1, 0]).episodes()


def test_join_keeps_episodes_apart_and_columns_by_name():
    first = line([[0, 10]], [[1, 11]], episode=[5], names=["p", "v"], info={"cost": [2]}, partial=[5])
    second = line([[11, 1], [30, 3]], [[12, 2], [31, 4]], names=["v", "p"], terminated=[1, 0])
    log = Transitions.join([first, second])
    assert (log.states.tolist(), log.episode.tolist(), log.partial) == ([[0, 10], [1, 11], [3, 30]], [0, 1, 2], (0,))
    np.testing.assert_array_equal(log.info["cost"], [2, np.nan, np.nan])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (line(X[:, 0], X[:, 0]), "one system"),
        (Transitions(X, X, X), "Log 1 has actions"),
        (line(X, X, rewards=X[:, 0]), "Log 1 has rewards"),
        (line(X, X, names=["a", "b"]), "same names"),
        ("log.npz", "Transitions.load"),
    ],
)
def test_join_refuses_logs_that_differ(other, message):
    with pytest.raises(DataError, match=message):
        Transitions.join([line(X, X, names=["p", "v"]), other])


@given(logs())
def test_npz_round_trip(tmp_path_factory, log):
    path = tmp_path_factory.getbasetemp() / "round trip"
    log.save(path)
    found = Transitions.load(path)
    assert_same(found, log)
    assert (found.layout, found.action_layout, found.states.dtype) == (log.layout, log.action_layout, log.states.dtype)


def test_the_stored_sample_of_version_1():
    log = Transitions.load(Path(__file__).parents[1] / "stored" / "log-v1.npz")
    space = spaces.Dict({"gear": spaces.Discrete(3, start=1), "position": spaces.Box(-9, 9, (2,))})
    assert (log.layout, log.action_layout) == (
        Layout.of(space, ["gear", "east", "north"]),
        Layout.of(spaces.Discrete(2)),
    )
    assert (log.next_states.tolist(), log.actions.tolist()) == ([[2, 0.5, 1], [3, 1.5, 2]], [[1], [0]])
    assert (log.terminated.tolist(), log.info["cost"].tolist(), log.partial) == ([False, True], [0, 0.7], (4,))


def test_options_are_checked(tmp_path):
    line(X, X).save(tmp_path / "log.npz")
    assert len(Transitions.load(tmp_path / "log.npz", states=None, trust=False)) == 4
    for options, message in [({"stats": "a"}, "no option stats="), ({"states": "a"}, "does not apply")]:
        with pytest.raises(ArgumentError, match=message):
            Transitions.load(tmp_path / "log.npz", **options)


def test_importing_the_readers_is_light():
    code = "import sys, safegym.transitions.files.loading; print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "safegym.transitions.files.replay" in loaded
    assert not loaded & {"torch", "stable_baselines3", "minari", "numba", "h5py", "polars"}
