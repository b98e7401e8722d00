import math
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given
from hypothesis import strategies as st

import safegym as sg
from safegym.frames import Frame, InfoRows, Layout
from safegym.specs import Outcome

numbers = st.recursive(
    st.sampled_from(["x[0]", "x[1]", "x[-1]", "0", "1", "2.5", "-1"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "/", "//", "%"]), inner),
        st.builds("abs({})".format, inner),
        st.builds("-{} ** 2".format, inner),
        st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner),
        st.builds("({} if {} > 0 else {})".format, inner, inner, inner),
        st.builds("({} {} {})".format, inner, st.sampled_from(["and", "or", "<"]), inner),
    ),
    max_leaves=5,
)
signs = st.sampled_from(["<", "<=", ">", ">=", "==", "!="])
conditions = st.recursive(
    st.one_of(
        st.builds("{} {} {}".format, numbers, signs, numbers),
        st.builds("{} {} {} {} {}".format, numbers, signs, numbers, signs, numbers),
        st.builds("{} {} (0, 1, {})".format, numbers, st.sampled_from(["in", "not in"]), numbers),
    ),
    lambda inner: st.one_of(
        st.builds("not {}".format, inner),
        st.builds("({})".format, inner),
        st.builds("{} {} {}".format, inner, st.sampled_from(["and", "or"]), inner),
    ),
    max_leaves=4,
)
states = st.lists(st.lists(st.integers(-6, 6).map(lambda k: k / 2), min_size=3, max_size=3), min_size=1, max_size=6)


@given(conditions, states)
def test_text_means_what_python_means(text, rows):
    try:
        expected = [bool(eval(text, {"x": row})) for row in rows]
    except (ZeroDivisionError, OverflowError):
        assume(False)
    assert sg.Condition(text).contains(rows).tolist() == expected


@given(st.lists(st.sampled_from([*"x[]()01.,:<>=+-*&|~ '\"", "not ", " and ", "info", ".get", "total", "abs", "max"])))
def test_any_text_gives_a_set_or_a_message(tokens):
    try:
        result = sg.Condition("".join(tokens)).contains(np.ones((3, 2)))
    except sg.SafeGymError as error:
        assert str(error)
    else:
        assert result.shape == (3,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x[0] <=", "Cannot parse"),
        ("x[0] = 1", "Cannot parse"),
        ("", "empty"),
        ("x[2] < 1", "size is 2"),
        ("x[0:5] < 1", "size is 2"),
        ("speed < 1", "unknown name"),
        ("x[0] + 1", "not a test"),
        ("x < 1", r"all\(\.\.\.\)"),
        ("x[0] ^ 2 < 1", r"\*\*"),
        ("x[0] > 0 & x[1] > 0", "`and`"),
        ("__import__('os').getcwd() == 1", "cannot hold"),
        ("open('f') == 1", "no function open"),
        ("x.shape == 1", "cannot hold"),
        ("x[0] < 1 and " * 2000 + "True", "limit"),
        ("(" * 300 + "x[0]" + ")" * 300 + " < 1", "deeper"),
        ("-" * 5000 + "1 < 1", "deeper"),
    ],
)
def test_bad_text_names_the_cause(text, message):
    with pytest.raises(sg.SafeGymError, match=message):
        sg.ReachAvoid(text, horizon=1).check(Layout.plain(2))


def test_vectors_and_functions():
    rows = np.array([[3.0, -4.0, 0.0], [0.1, 0.2, 9.0]])
    assert sg.Condition("norm(x[0:2]) == 5").contains(rows).tolist() == [True, False]
    assert sg.Condition("all(abs(x) <= 4)").contains(rows).tolist() == [True, False]
    assert sg.Condition("any(x > 8) & (x[0] < 1)").contains(rows).tolist() == [False, True]
    assert sg.Condition(f"abs(atan2(x[1], x[0]) - {math.atan2(-4, 3)}) < 1e-12").contains(rows).tolist() == [
        True,
        False,
    ]


def test_a_test_on_nan_fails_under_any_negation():
    for text in ("sqrt(x[0]) < 1", "not sqrt(x[0]) > 1", "sqrt(x[0]) != 1", "not (not sqrt(x[0]) < 1)"):
        assert not sg.Condition(text).contains([[-1.0]])[0]


def test_float32_states_meet_their_own_bounds():
    state = np.array([[0.1]], np.float32)
    assert sg.Condition("x[0] <= 0.1").contains(state)[0]
    assert sg.Box(0, 0.1).contains(state)[0]


def test_dict_states_and_names():
    layout = Layout.of(spaces.Dict(a=spaces.Box(-9, 9, (2,)), b=spaces.Discrete(3)), ["p", "q", "r s"])
    frame = Frame(layout.stack([{"a": [1, 2], "b": 0}, {"a": [3, 4], "b": 2}]), layout)
    for text in ('x["a"][1] > 3', 'x["b"] == 2', "q > 3", 'x["r s"] in (1, 2)'):
        assert sg.ReachAvoid(text, horizon=0).judge(frame).tolist() == [Outcome.FAILURE, Outcome.SUCCESS]


def step(number, infos):
    count = len(infos)
    return Frame(
        np.zeros((count, 1)), Layout.plain(1), number, np.ones(count), np.zeros(count, bool), info=InfoRows(infos)
    )


def test_step_values_are_skipped_at_the_start_without_reaching_a_target():
    start = Frame(np.zeros((1, 1)), Layout.plain(1))
    for text in ("reward > 0", 'not info["ok"] == 1', "total(reward) > 5"):
        assert sg.ReachAvoid(text, text, 3).judge(start) == Outcome.OPEN
    assert sg.ReachAvoid("reward > 0 and x[0] > 1", horizon=3).judge(start) == Outcome.FAILURE


def test_a_missing_key_is_an_error_unless_it_has_a_default():
    frame = step(1, [{"cost": 2, "mode": "hot"}, {"mode": "ok"}])
    with pytest.raises(sg.SafeGymError, match=r"info holds: cost, mode.*info\.get"):
        sg.ReachAvoid('info["cost"] < 1', horizon=1).judge(frame)
    for text in ('info.get("cost", 0) < 1', 'info["mode"] == "ok"'):
        assert sg.ReachAvoid(text, horizon=1).judge(frame).tolist() == [Outcome.FAILURE, Outcome.SUCCESS]


def test_running_sums_survive_pickling():
    monitor = pickle.loads(pickle.dumps(sg.ReachAvoid('total(info["cost"]) <= 2.5', horizon=9))).monitor()
    readings = [monitor.start(Frame(np.zeros((1, 1)), Layout.plain(1)))]
    for k in (1, 2, 3):
        readings.append(monitor.advance(readings[-1].memory, step(k, [{"cost": 1}])))
    assert [reading.memory.tolist() for reading in readings] == [[[0]], [[1]], [[2]], [[3]]]
    outcomes = [reading.outcome[0] for reading in readings]
    assert outcomes == [Outcome.OPEN] * 3 + [Outcome.FAILURE]


def test_a_default_does_not_hide_a_key_of_another_spelling():
    spec = sg.ReachAvoid('not info.get("is_crashed", 0)', horizon=1)
    assert spec.judge(step(1, [{"speed": 1}])) == Outcome.SUCCESS
    with pytest.raises(sg.SafeGymError, match="info holds 'isCrashed'"):
        spec.judge(step(1, [{"speed": 1}, {"isCrashed": True}]))
