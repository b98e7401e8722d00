import numpy as np
import pytest
from hypothesis import given

from safegym.errors import DataError
from safegym.frames import Frame
from safegym.specs.conditions import Condition
from safegym.specs.sets import UndefinedAs
from safegym.transitions import Transitions
from tests.oracles.logs import assert_same, logs


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "log.csv").write_text(text.replace(" / ", "\n"), encoding="utf-8")
        return Transitions.load(tmp_path / "log.csv", **options)

    return load


@pytest.mark.parametrize(
    "text",
    [
        "x0,x1,u0,next_x0,next_x1 / 0.5,1,0,2,3",
        "next_x1,next_x0,u0,x1,x0 / 3,2,0,1,0.5",
        "Run 7, x0 against time /  / X0;X1;U0;Next X0;Next X1;note / 0,5;1;0;2;3;fine",
        ",obs_0,obs_1,action,next_obs_0,next_obs_1 / 0,0.5,1,0,2,3",
        "s1,s2,a,s1',s2' / 0.5,1,0,2,3",
        "x,y,u0,x_next,y_next,next_u0 / 0.5,1,0,2,3,1",
        "T,r,action,next_T,next_r / 0.5,1,0,2,3",
    ],
)
def test_a_transition_a_row(load, text):
    log = load(text)
    assert (log.states.tolist(), log.actions.tolist(), log.next_states.tolist()) == ([[0.5, 1]], [[0]], [[2, 3]])


def test_numbered_columns_are_in_order_of_number(load):
    order = sorted(range(12), key=str)
    header = ",".join(f"x{i},next_x{i}" for i in order)
    assert load(f"{header} / " + ",".join(f"{i},0" for i in order)).states.tolist() == [list(range(12))]


def test_options_name_columns_and_names_work_in_conditions(load):
    text = "Cart position,SPEED,push,p2,v2,crashed,Cost / 1,2,3,4,5,True,0.7"
    options = {"actions": "push", "next_states": ["p2", "v2"], "terminated": "crashed"}
    log = load(text, states="cart position,speed", **options)
    condition = Condition('x["cart position"] == 4 and speed == 5 and terminated and info["cost"] == 0.7')
    assert condition.holds(log.arrivals(np.array([0])), UndefinedAs(False, False)).tolist() == [True]
    assert Condition("speed == 5").holds(Frame(log.states, log.layout), UndefinedAs(False, False)).tolist() == [False]


STEPS = {
    "results leave the state": "0,0,1,5,0,0 / 0,1,2,6,1,3 / 0,2,,,, / 1,7,3,8,0,0 / 1,8,,,,",
    "zeros fill the last row": "0,0,1,5,0,0 / 0,1,2,6,1,3 / 0,2,0,0,0,0 / 1,7,3,8,0,0 / 1,8,0,0,0,0",
    "the flag stays on": "0,0,1,5,0,0 / 0,1,2,6,1,3 / 0,2,,,1, / 1,7,3,8,0,0 / 1,8,,,,",
    "results arrive": "0,0,1,0,0,0 / 0,1,2,5,0,0 / 0,2,,6,1,3 / 1,7,3,0,0,0 / 1,8,,8,0,0",
    "actions arrive too": "0,0,,,, / 0,1,1,5,0,0 / 0,2,2,6,1,3 / 1,7,,,, / 1,8,3,8,0,0",
    "only the flag arrives": "0,0,1,5,0,0 / 0,1,2,6,0,3 / 0,2,nan,,1, / 1,7,3,8,0,0 / 1,8,nan,,0,",
    "the log stops at a reset": "a,0,1,5,0,0 / a,1,2,6,1,3 / a,2,,,, / b,7,3,8,0,0 / b,8,,,, / c,9,,,,",
}


@pytest.mark.parametrize("form", STEPS)
def test_a_time_step_a_row(load, form):
    log = load("episode,x0,u0,reward,terminated,cost / " + STEPS[form])
    expected = Transitions(
        [0, 1, 7],
        [1, 2, 3],
        [1, 2, 8],
        rewards=[5, 6, 8],
        terminated=[0, 1, 0],
        episode=[0, 0, 1],
        info={"cost": [0, 3, 0]},
    )
    assert_same(log, expected)


def test_a_further_column_describes_the_state_on_its_row(load):
    assert load("episode,x0,cost / 0,0,0 / 0,1,0 / 0,2,1").info["cost"].tolist() == [0, 1]


def test_time_orders_shuffled_and_interleaved_rows(load):
    log = load("env,ep,t,x0 / 1,0,0.2,12 / 0,0,0.1,1 / 1,0,0,10 / 0,0,0,0 / 1,0,0.1,11", episode="env,ep")
    assert np.hstack([log.states, log.next_states]).tolist() == [[10, 11], [11, 12], [0, 1]]
    log = load("episode,step,x0,next_x0 / 0,1,1,2 / 0,0,0,1")
    assert log.states[log.episodes()[0], 0].tolist() == [0, 1]


NO_FINAL_STATE = "episode,x0,u0,terminated / 0,0,1,0 / 0,1,2,1 / 1,5,3,0 / 1,6,4,0"


def test_a_failure_whose_final_state_was_never_written(load):
    with pytest.raises(DataError, match=r'results="arriving".*ends="terminated"'):
        load(NO_FINAL_STATE)
    log = load(NO_FINAL_STATE, ends="terminated")
    assert (log.actions.tolist(), log.terminated.tolist()) == ([[1], [2], [3]], [False, True, False])
    np.testing.assert_array_equal(log.next_states[:, 0], [1, np.nan, 6])
    assert load(NO_FINAL_STATE, ends="truncated").truncated.tolist() == [True, False]
    assert load(NO_FINAL_STATE, results="arriving").terminated.tolist() == [True, False]


def test_done_is_read_only_when_its_meaning_is_known(load):
    text = "x0,next_x0,done / 0,1,0 / 1,2,1"
    with pytest.raises(DataError, match="termination from a time limit"):
        load(text)
    assert load(text, terminated="done").terminated.tolist() == [False, True]
    assert load(text, ends="truncated").truncated.tolist() == [False, True]
    assert load("x0,next_x0,done,timeout / 0,1,1,1 / 1,2,1,0").terminated.tolist() == [False, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x0,next_x0 / 0,1 /  / nan,2", "line 4, column 'x0': 'nan' is NaN"),
        ("x0,next_x0 / 0,inf", "line 2, column 'next_x0'.*mark the step terminated"),
        ("x0,next_x0,terminated / 0,,1", "line 2, column 'next_x0': the cell is empty"),
        ("x0,next_x0,reward / 0,1,", "column 'reward': the cell is empty"),
        ("x0,next_x0,cost / 0,1,$2", "line 2, column 'cost'.*not a number"),
        ("x0,next_x0,terminated / 0,1,2", "'2' is not a flag"),
        ("x0,x1,next_x0 / 0,1,2", "no column 'next_x1'"),
        ("x0,next_x0,next_x1 / 0,1,2", "'next_x1', but no state"),
        ("x0,x2,next_x0,next_x2 / 0,1,2,3", "do not count on"),
        ("x0,u0,a0,next_x0 / 0,1,2,3", "actions="),
        ("episode,x,y / 0,0,0 / 0,1,1", "which columns are the states"),
        ("x0,u0 / 0,0 / 1,1", "nor an episode column"),
        ("episode,x0,u0 / 0,0,1 / 0,1, / 0,2,1", "line 3, column 'u0': the cell is empty"),
        ("episode,x0 / 0,0 / 0,nan / 0,2", "line 3, column 'x0'"),
        ("episode,x0 / 0,0 / ,1", "line 3.*Name the episode"),
        ("episode,x0 / 0,0 / 1,1", "no transition"),
        ("episode,x0 / 0,99 / 1,0 / 1,1", "line 2.*episode of one row"),
        ("episode,x0 / 0,0 / 0,1 / 1,0 / 1,1 / 0,5 / 0,6", "line 6.*earlier rows broke off"),
        ("episode,step,x0 / 0,0,0 / 0,1,1 / 0,3,3", "line 4, column 'step'.*missing rows"),
        ("episode,step,x0 / 0,0,0 / 0,1,1 / 0,1,3", "twice"),
        ("episode,x0,terminated / 0,0,0 / 0,1,1 / 0,2,0 / 0,3,0", "line 3: the episode ends here"),
        ("x0,next_x0", "empty"),
    ],
)
def test_errors_name_the_place(load, text, message):
    with pytest.raises(DataError, match=message):
        load(text)


@given(logs())
def test_round_trip(tmp_path_factory, log):
    path = tmp_path_factory.getbasetemp() / "round trip.csv"
    log.to_csv(path)
    found = Transitions.load(path)
    assert_same(found, log)
    if not {"V", "v"} <= set(log.layout.names):
        assert found.layout.names == (log.layout.names or ("x0", "x1", "x2")[: log.layout.size])


@pytest.mark.parametrize("names", [["reward", "b"], ["u0", "b"], ["x1", "x0"], ["a", "next_a"], ["two\nlines", ""]])
def test_names_that_would_read_back_wrongly_are_replaced(tmp_path, names):
    log = Transitions([[1, 2]], [3], [[4, 5]], rewards=[6], names=names)
    log.to_csv(tmp_path / "log.csv")
    assert_same(Transitions.load(tmp_path / "log.csv"), log)


CLOCKS = {
    "iso": ["2026-12-31T23:59:59", "2027-01-01T00:00:00", "2027-01-01T00:00:01"],
    "zones": ["2026-10-25 02:59:59+02:00", "2026-10-25 02:00:00+01:00", "2026-10-25 02:00:01+01:00"],
    "day first": ["31.01.2027 23:59", "01.02.2027 00:00", "01.02.2027 00:01"],
    "month first": ["1/2/2027 11:59 AM", "1/2/2027 12:00 PM", "1/2/2027 12:01 PM"],
    "either first": ["01/02/2027", "02/02/2027", "03/02/2027"],
    "words": ["30 Jan 2027", "31 Jan 2027", "1 Feb 2027"],
    "midnight": ["23:59:59.5", "00:00:00.0", "00:00:00.5"],
    "excel": ["59:59.8", "59:59.9", "00:00.0"],
    "minutes, then hours": ["59:59.5", "1:00:00", "1:00:00.5"],
    "over a day": ["23:59:59", "24:00:00", "24:00:01"],
    "short offsets": ["2026-10-25T00:59:59Z", "2026-10-25T03:00:00+02", "2026-10-24T21:30:01-0330"],
    "fractions on some rows": ["2027-01-04 9:00:00.5", "2027-01-04 9:00:01", "2027-01-04 9:00:01.500000"],
    "coarse": ["10:00:00", "10:00:00", "10:00:01"],
    "epoch": ["1798848000", "1798848001", "1798848002"],
}


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("name", ["time", "Timestamp"])
@pytest.mark.parametrize("direction", [1, -1])
def test_dates_and_clock_times_order_the_rows(tmp_path, clock, name, direction):
    rows = [f"0,{time},{x}" for x, time in enumerate(CLOCKS[clock])][::direction]
    (tmp_path / "log.csv").write_text("\n".join([f"episode,{name},x0", *rows]))
    log = Transitions.load(tmp_path / "log.csv")
    assert (log.states.tolist(), log.next_states.tolist()) == ([[0], [1]], [[1], [2]])


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2027", "02/01/2027"], "day or the month first"),
        (["02:59", "02:00", "02:30", "02:59"], "occurs twice"),
        (["10:00", "soon"], "not all dates"),
    ],
)
def test_a_clock_that_does_not_show_the_steps_is_refused(tmp_path, times, message):
    (tmp_path / "log.csv").write_text("episode,time,x0\n" + "".join(f"0,{t},{x}\n" for x, t in enumerate(times)))
    with pytest.raises(DataError, match=message):
        Transitions.load(tmp_path / "log.csv")
    assert len(Transitions.load(tmp_path / "log.csv", time="")) == len(times) - 1


def test_an_export_keeps_which_episodes_lack_their_start(tmp_path):
    x = np.arange(4.0)[:, None]
    Transitions(x, None, x + 1, episode=[3, 3, 5, 5]).take(slice(1, 4)).to_csv(tmp_path / "log.csv")
    assert Transitions.load(tmp_path / "log.csv").partial == (3,)


def test_info_that_only_a_last_row_holds_is_kept(load):
    log = load("episode,x0,u0,reward,crash / 0,2,1,-1,0 / 0,1,1,-1,0 / 0,0,,,1 / 1,2,2,-1,0 / 1,0,,,0")
    assert (log.info["crash"].tolist(), log.rewards.tolist()) == ([0, 1, 0], [-1, -1, -1])


def test_a_zero_on_each_first_row_shows_that_actions_arrive(load):
    rows = " / ".join(f"{run},0,0,{{0}} / {run},1,1,{{1}} / {run},3,2,{{1}}" for run in range(4))
    log = load("episode,x0,action,reward / " + rows.format(0, 1))
    assert log.actions.tolist() == (log.next_states - log.states).tolist() == [[1], [2]] * 4
    with pytest.raises(DataError, match="the one that led to it"):
        load("episode,x0,action,weight / " + rows.format(1, 1))


def test_a_zero_that_may_be_a_filler_or_an_action_needs_an_option(load):
    rows = " / ".join(f"{run},0,0,0 / {run},1,1,1 / {run},1,0,1 / {run},3,2,1" for run in range(4))
    text = "episode,x0,action,reward / " + rows
    with pytest.raises(DataError, match=r"line 2, column 'action'.*action_timing="):
        load(text)
    for timing, actions in ("arriving", [1, 0, 2]), ("leaving", [0, 1, 0]):
        log = load(text, action_timing=timing)
        assert (log.actions.ravel().tolist(), log.rewards.tolist()) == (actions * 4, [1] * 12)


def test_one_episode_that_begins_with_fillers_needs_an_option(load):
    text = "episode,x0,action,reward / 0,0,0,0 / 0,1,1,1 / 0,3,2,1"
    with pytest.raises(DataError, match=r"line 2, column 'action'.*action_timing="):
        load(text)
    assert load(text, action_timing="arriving").actions.tolist() == [[1], [2]]


def test_a_sparse_reward_that_may_leave_or_arrive_needs_an_option(load):
    text = "episode,x0,action,reward / 0,0,1,0 / 0,1,1,0 / 0,2,1,5 / 0,3,1,7"
    with pytest.raises(DataError, match=r"line 2, column 'reward'.*results="):
        load(text)
    assert load(text, results="arriving").rewards.tolist() == [0, 5, 7]
    assert load(text, results="leaving").rewards.tolist() == [0, 0, 5]
    assert load(text.replace("3,1,7", "3,,7")).rewards.tolist() == [0, 5, 7]  # no step leaves the last row


@pytest.mark.parametrize("missing", ["NA", "N/A", "null"])
def test_words_for_an_empty_cell(load, missing):
    log = load(f'"","episode","x0","u0" / "1",1,0.1,0.5 / "2",1,0.2,{missing}')
    assert (log.states.tolist(), log.actions.tolist(), log.next_states.tolist()) == ([[0.1]], [[0.5]], [[0.2]])


def test_flags_that_begin_with_is(load):
    log = load("x0,next_x0,is_terminal,is_truncated / 0,1,1,0 / 5,6,0,1")
    assert (log.terminated.tolist(), log.truncated.tolist()) == ([1, 0], [0, 1])


def test_a_condition_reads_columns_in_any_spelling(load):
    log = load("Oven Temp,X,Next Oven Temp,Next X,Door Open / 1,2,3,4,1")
    condition = Condition('oven_temp == 3 and x["OVEN TEMP"] == 3 and sum(x) == 7 and info.get("door_open", 0)')
    assert condition.holds(log.arrivals(np.array([0])), UndefinedAs(False, False)).tolist() == [True]
