"""Tables as data frames and loggers write them: arrays in cells, no header, no episode column, packed."""

import csv
import gzip
import json
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from safegym.errors import DataError, LimitError
from safegym.storage import archive
from safegym.storage.tables import table as tables
from safegym.transitions import LogWarning, Transitions

PATH = np.array([[0.5, -2, 1e-9, 3], [0.25, 1e6, 0, -4], [-0.125, 7, 8, 9]])
PRINTERS = {
    "numpy": str,
    "numpy, wrapped": lambda array: np.array2string(array, max_line_width=12),
    "repr": lambda array: repr(array.astype(np.float32)),
    "list": lambda array: str(array.tolist()),
    "tuple": lambda array: str(tuple(array.tolist())),
    "list of numpy scalars": lambda array: str(list(array.astype(np.float32))),
    "json": lambda array: json.dumps(array.tolist(), separators=(",", ":")),
    "torch": lambda array: f"tensor({array.tolist()}, device='cuda:0', dtype=torch.float64)",
}


@pytest.fixture
def load(tmp_path):
    def load(rows, **options):
        with (tmp_path / "log.csv").open("w", newline="") as file:
            if isinstance(rows, str):
                file.write(rows.replace(" / ", "\n"))
            else:
                csv.writer(file).writerows(rows)
        return Transitions.load(tmp_path / "log.csv", **options)

    return load


@pytest.mark.parametrize("printer", PRINTERS)
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_arrays_in_cells(load, printer, shape):
    show = PRINTERS[printer]
    states = [show(state.reshape(shape)) for state in PATH]
    rows = [[states[t], show(np.array([t + 0.5])), "[1.]", states[t + 1], f"[{t == 1}]"] for t in range(2)]
    log = load([["obs", "action", "reward", "next_obs", "terminated"], *rows])
    np.testing.assert_allclose(log.states, PATH[:-1])
    np.testing.assert_allclose(log.next_states, PATH[1:])
    assert log.layout.fields[0].shape == shape
    assert (log.actions.tolist(), log.rewards.tolist(), log.terminated.tolist()) == ([[0.5], [1.5]], [1, 1], [0, 1])


def test_arrays_with_a_time_step_a_row(load):
    log = load('episode,state,action,wind / 0,"(array([1., 2.]), {})",[3 4],[0 0] / 0,[5. 6.],,[7 8]')
    assert (log.states.tolist(), log.actions.tolist(), log.next_states.tolist()) == ([[1, 2]], [[3, 4]], [[5, 6]])
    assert (log.layout.names, log.info["wind"].tolist()) == (("state_0", "state_1"), [[7, 8]])


def test_a_pair_in_brackets_is_a_tuple_unless_commas_are_decimal_marks(load):
    assert load('s,next_s / "(1,5)","(2,5)"').states.tolist() == [[1, 5]]
    assert load("s;next_s / (1,5);2,5").states.tolist() == [[-1.5]]
    with pytest.raises(DataError, match="tuple or a negative number"):
        load("s;next_s / (1,5);(2,5)")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (str(np.arange(2000)), r'shortened with "\.\.\."'),
        ("[1 2 3]", r"shape \(3,\), and earlier rows have \(2,\)"),
        ("[1 up]", "not an array of numbers"),
        ("[1 2", "not an array of numbers"),
        ("[]", "not an array of numbers"),
        ("[0,5 1]", "both commas and spaces"),
        ("[1 nan]", "is NaN"),
        ("", "is empty"),
    ],
)
def test_a_bad_array_is_named(load, cell, message):
    with pytest.raises(DataError, match=f"line 3, column 'obs'.*{message}"):
        load([["obs", "next_obs"], ["[0 1]", "[1 2]"], [cell, "[2 3]"]])


UNNUMBERED = {
    "flag on the final state": "x0,u0,terminated,truncated / 0,1,0,0 / 1,1,0,0 / 2,,1,0 / 5,1,0,0 / 6,,0,1",
    "flag before it": "x0,u0,terminated,truncated / 0,1,0,0 / 1,1,1,0 / 2,,, / 5,1,0,1 / 6,,,",
    "flag on both": "x0,u0,terminated,truncated / 0,1,0,0 / 1,1,1,0 / 2,,1,0 / 5,1,0,1 / 6,,0,1",
    "actions arrive": "x0,u0,terminated,truncated / 0,,0,0 / 1,1,0,0 / 2,1,1,0 / 5,,0,0 / 6,1,0,1",
    "no actions": "x0,terminated,truncated / 0,0,0 / 1,0,0 / 2,1,0 / 5,0,0 / 6,0,1",
    "steps start again": "step,x0,terminated / 0,0,0 / 1,1,0 / 2,2,1 / 0,5,0 / 1,6,0",
    "newest first": "time,x0,terminated,truncated / 14,6,0,1 / 13,5,0,0 / 2,2,1,0 / 1,1,0,0 / 0,0,0,0",
    "two envs": "env,x0,terminated,truncated / a,0,0,0 / b,5,0,0 / a,1,0,0 / b,6,0,1 / a,2,1,0",
}


@pytest.mark.parametrize("form", UNNUMBERED)
def test_episodes_without_an_episode_column(load, form):
    log = load(UNNUMBERED[form])
    assert sorted(log.next_states[rows, 0].tolist() for rows in log.episodes()) == [[1, 2], [6]]
    assert log.states[log.terminated].tolist() == [[1]]


def test_flags_on_rows_whose_next_state_was_never_written(load):
    text = "x0,u0,terminated / 0,1,0 / 1,1,1 / 5,1,1 / 7,1,0 / 8,1,0"
    with pytest.raises(DataError, match="final state of 2 episodes is unknown"):
        load(text)
    with pytest.warns(LogWarning, match="reset at a time limit"):
        log = load(text, ends="terminated")
    by_state = np.argsort(log.states[:, 0])
    np.testing.assert_array_equal(log.next_states[by_state, 0], [1, np.nan, np.nan, 8])
    assert log.episode[by_state].tolist() == [0, 0, 1, 2]


def test_a_missing_action_starts_no_episode(load):
    with pytest.raises(DataError, match="line 3, column 'u0': the cell is empty"):
        load("x0,u0,terminated,truncated / 0,1,0,0 / 1,,0,0 / 2,1,0,0 / 3,,1,0")


def test_info_dicts_in_cells(load):
    infos = [{"cost": np.float32(0.5), "hit": {"wall": np.True_}, "at": np.array([-1.0, 2])}, '{"cost": 2, "on": true}']
    log = load([["x0", "next_x0", "info"], [0, 1, infos[0]], [1, 2, infos[1]]])
    expected = {"cost": [0.5, 2], "hit/wall": [1, np.nan], "at": [[-1, 2], [np.nan] * 2], "on": [np.nan, 1]}
    np.testing.assert_equal(log.info, expected)
    with pytest.raises(DataError, match=r"line 3, column 'info'.*not a dict"):
        load("x0,next_x0,info / 0,1,{} / 1,2,{'cost'")


@pytest.mark.parametrize(
    "text",
    [
        "0.5,1,2.5,False / 2.5,0,3.5,True",
        "Report,,,, / 0.5,1,2.5,0, / 2.5,0,3.5,1,",
        "# run 7 / 5e-1 1 2.5 0 / 2.5 0 3.5 1",
        "Run of Monday / 2027-01-04 /  / 0,5;1;2,5;0 / 2,5;0;3,5;1",
        "0,1,2,3 / 0.5,1,2.5,0 / 2.5,0,3.5,1",
        "[0.5],[1],[2.5],False / [2.5],[0],[3.5],True",
        '"[0.5 / ]",1,"[2.5 / ]",0 / "[2.5 / ]",0,"[3.5 / ]",1',
    ],
)
def test_no_header(load, text):
    with pytest.raises(DataError, match=r"no header that names its 4 columns.*header="):
        load(text)
    by_position = {"states": 0, "actions": "1", "next_states": [2], "terminated": "3"}
    for options in by_position, {"header": "x0,action,next_x0,terminated"}:
        log = load(text, **options)
        assert np.hstack([log.states, log.actions, log.next_states]).tolist() == [[0.5, 1, 2.5], [2.5, 0, 3.5]]
        assert (log.terminated.tolist(), log.layout.names) == ([False, True], ("x0",))


@pytest.mark.parametrize("first", ["#DIV/0!,1,2", "NA,NA,2", "4,1"])
def test_a_faulty_first_row_is_not_taken_for_a_title(load, first):
    with pytest.raises(DataError, match="line 1"):
        load(f"{first} / 2,1,3 / 3,1,4", header="x0,u0,next_x0")


def test_a_first_line_that_may_be_pandas_column_numbers(load):
    with pytest.raises(DataError, match="may number the columns or be the first row"):
        load("0,1,2 / 2,1,3", header="x0,u0,next_x0")
    with pytest.raises(DataError, match="header= has 2 names"):
        load("4,1,2 / 2,1,3", header="x0,next_x0")


def test_gzip(tmp_path, monkeypatch):
    path = tmp_path / "log.csv.gz"
    path.write_bytes(gzip.compress(b"x0;next_x0\n" + b"0,5;1\n" * 100))
    assert Transitions.load(path).states.tolist() == [[0.5]] * 100
    monkeypatch.setattr(tables, "MAX_BYTES", 500)
    with pytest.raises(LimitError, match="unpacks to over"):
        Transitions.load(path)
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(DataError, match="cut short"):
        Transitions.load(path)


@pytest.mark.parametrize("dtype", [pl.List(pl.Float32), pl.Array(pl.Float64, 4), pl.Array(pl.Float64, (2, 2))])
def test_parquet(tmp_path, dtype):
    shape = getattr(dtype, "shape", (4,))
    frame = {
        "episode": pl.Series(["a"] * 3, dtype=pl.Categorical),
        "time": [datetime(2027, 1, 1) + timedelta(milliseconds=50 * t) for t in range(3)],
        "observation": pl.Series(PATH.reshape(3, *shape).tolist(), dtype=dtype),
        "action": [[1, 2], [3, 4], None],
        "terminated": [False, False, True],
        "info": [{"cost": cost, "mode": "up"} for cost in (0.0, 0.0, 0.7)],
        "frame": [b"\xff"] * 3,
    }
    pl.DataFrame(frame)[[2, 0, 1]].write_parquet(tmp_path / "log.parquet")
    log = Transitions.load(tmp_path / "log.parquet")
    expected = PATH.astype(np.float32 if dtype == pl.List else np.float64)
    np.testing.assert_array_equal(log.states, expected[:-1], strict=True)
    np.testing.assert_array_equal(log.next_states, expected[1:], strict=True)
    assert (log.layout.fields[0].shape, log.actions.tolist()) == (shape, [[1, 2], [3, 4]])
    np.testing.assert_equal(log.info, {"cost": [0, 0.7], "mode": ["up", "up"]})
    assert log.terminated.tolist() == [False, True]


@pytest.mark.parametrize(
    ("states", "message"),
    [([[1.0], [1.0, 2.0]], "row 2, column 'x'.*has the shape"), ([1.0, None], "row 2, column 'x': the cell is empty")],
)
def test_a_bad_cell_of_a_parquet_file_is_named(tmp_path, states, message):
    pl.DataFrame({"x": states, "next_x": states}).write_parquet(tmp_path / "log.parquet")
    with pytest.raises(DataError, match=message):
        Transitions.load(tmp_path / "log.parquet")


@pytest.mark.parametrize("column", [[[0.0] * 1000] * 200, ["a" * 10_000] * 200])
def test_a_small_parquet_file_that_unpacks_past_the_limit(tmp_path, monkeypatch, column):
    monkeypatch.setattr(archive, "MAX_UNPACKED_BYTES", 10**6)
    pl.DataFrame({"x": column}).write_parquet(tmp_path / "log.parquet")
    assert (tmp_path / "log.parquet").stat().st_size < 10**5
    with pytest.raises(LimitError, match="unpacks to"):
        Transitions.load(tmp_path / "log.parquet")
