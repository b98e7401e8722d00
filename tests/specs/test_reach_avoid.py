import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import safegym as sg
from safegym.frames import Frame, Layout
from safegym.specs import Outcome

ends = st.sampled_from([-np.inf, -2, -1, 0, 1, 2, np.inf])
small = st.integers(-2, 2)


def box(a, b, c, d):
    low = [min(a, b), min(c, d)]
    high = [max(a, b), max(c, d)]
    return sg.Box(low, high), lambda x: low[0] <= x[0] <= high[0] and low[1] <= x[1] <= high[1]


def half_plane(a, b, c):
    return sg.Polytope([[a, b]], [c]), lambda x: a * x[0] + b * x[1] <= c


sets = st.recursive(
    st.one_of(
        st.builds(box, ends, ends, ends, ends),
        st.builds(half_plane, small, small, small),
        st.just((sg.Condition("x[0] != x[1]"), lambda x: x[0] != x[1])),
    ),
    lambda inner: st.one_of(
        st.builds(lambda a: (~a[0], lambda x: not a[1](x)), inner),
        st.builds(lambda a, b: (a[0] & b[0], lambda x: a[1](x) and b[1](x)), inner, inner),
        st.builds(lambda a, b: (a[0] | b[0], lambda x: a[1](x) or b[1](x)), inner, inner),
    ),
    max_leaves=4,
)
paths = st.lists(st.tuples(small, small), min_size=1, max_size=6)


def outcome_of(spec, path):
    for step, state in enumerate(path):
        outcome = spec.judge(Frame(np.array([state], float), Layout.plain(2), step))[0]
        if outcome != Outcome.OPEN:
            return outcome
    return Outcome.OPEN


@given(sets, sets, paths)
def test_success_follows_its_definition_also_after_a_round_trip(safe, target, path):
    inside = [safe[1](x) for x in path]
    reached = [target[1](x) for x in path]
    expected = [
        (None, "first", all(inside)),
        (target[0], "terminal", all(inside) and reached[-1]),
        (target[0], "first", any(reached[j] and all(inside[: j + 1]) for j in range(len(path)))),
    ]
    for goal, hitting, success in expected:
        spec = sg.ReachAvoid(safe[0], goal, len(path) - 1, hitting)
        stored = sg.ReachAvoid.decode(json.loads(json.dumps(spec.encode(), allow_nan=False)))
        assert outcome_of(spec, path) == outcome_of(stored, path) == (Outcome.SUCCESS if success else Outcome.FAILURE)


def test_a_tube_has_a_set_for_each_step():
    tube = sg.Tube([sg.Box(k, k) for k in range(3)])
    assert outcome_of(sg.ReachAvoid(tube, horizon=2), [(0, 0), (1, 1), (2, 2)]) == Outcome.SUCCESS
    assert outcome_of(sg.ReachAvoid(tube, horizon=2), [(0, 0), (1, 1), (1, 1)]) == Outcome.FAILURE
    with pytest.raises(sg.SafeGymError, match="needs 4"):
        sg.ReachAvoid(tube & "x[0] < 9", horizon=3)


def test_a_state_that_is_not_finite_fails_every_spec():
    for value in (np.nan, np.inf):
        spec = sg.ReachAvoid(~sg.Box(5, 6), lambda x: np.ones(len(x), bool), 1)
        assert outcome_of(spec, [(0, value)]) == Outcome.FAILURE


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sg.Box(1, 0), "low first"),
        (lambda: sg.Box([0, 0], [1, 1, 1]), "equal length"),
        (lambda: sg.Box(0, 1) and sg.Box(0, 2), "&"),
        (lambda: sg.ReachAvoid("True"), "horizon"),
        (lambda: sg.ReachAvoid("True", horizon=10**7), "limit"),
        (lambda: sg.ReachAvoid("True", horizon=1, hitting="last"), "terminal"),
        (lambda: sg.ReachAvoid([0, 1], horizon=1), "not a set"),
        (lambda: sg.ReachAvoid(sg.Box([0] * 3, [1] * 3), horizon=1).check(Layout.plain(2)), "3 dimensions"),
        (lambda: sg.ReachAvoid(lambda x: x[0] < 1, horizon=1).check(Layout.plain(2)), r"x\[:, 0\]"),
    ],
)
def test_bad_specs_name_the_cause(build, message):
    with pytest.raises(sg.SafeGymError, match=message):
        build()


def test_a_failure_names_the_bound_or_the_face_that_broke():
    spec = sg.ReachAvoid(sg.Box([-1, -2], [1, 2]) & sg.Polytope([[1, 0], [1, 3]], [9, 4]), horizon=1)
    frame = Frame(np.array([[0, -3], [1.5, 0], [0, 2]]), Layout.plain(2, names=["p", "v"]))
    assert spec.explain(frame) == ["violated: v >= -2", "violated: p <= 1", "violated: p + 3 * v <= 4"]
