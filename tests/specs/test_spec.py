"""What a ``Spec`` refuses, and what it says of scripted episodes."""

import numpy as np
import pytest

import safegym as sg
from safegym.errors import LimitError, SpecError
from safegym.frames import Frame, Layout
from safegym.specs import Condition, Outcome
from safegym.specs.sets import UndefinedAs
from tests.oracles.toys import Scripted, echo


def judged(spec, *rows, **options):
    """The certificate of the one episode with these states, whose action is its last column."""
    return sg.certify(echo, Scripted(rows, **options), spec, episodes=1, estimate=False)


def ending(cert):
    (only,) = cert.endings
    return only.outcome, only.step


RECOVERS = "always(implies(abs(x[0]) > 3, eventually(abs(x[0]) < 3, within=2)))"
SETTLES = "eventually(always(abs(x[0]) < 1), within=2)"
IN_ORDER = "eventually(x[0] == 1 and eventually(x[0] == 2)) and always(x[0] != 3)"
SMOOTH = "always(abs(action[0] - prev(action[0])) <= 0.2)"
NO_ENGINE = "always(implies(x[0] == 1, action[0] == 0))"


@pytest.mark.parametrize(
    ("formula", "rows", "expected"),
    [
        (RECOVERS, [0, 5, 4, 2, 0], ("success", 4)),
        (RECOVERS, [0, 5, 4, 4, 0], ("failure", 3)),
        (RECOVERS, [0, 0, 0, 0, 5], ("failure", 4)),  # the horizon cuts the window short
        (SETTLES, [0, 5, 0, 0, 0], ("success", 4)),
        (SETTLES, [5, 0, 0, 5, 0], ("failure", 3)),
        (IN_ORDER, [2, 1, 0, 2, 0], ("success", 4)),
        (IN_ORDER, [2, 0, 1, 0, 0], ("failure", 4)),
        (IN_ORDER, [1, 2, 3, 0, 0], ("failure", 2)),
        (SMOOTH, [0.9, 0.8, 0.7, 0.8, -5], ("success", 4)),  # the last state takes no action
        (SMOOTH, [0.9, 0.8, 0.1, 0.1, 0], ("failure", 3)),  # the action in x_2 is known on arrival at x_3
        (NO_ENGINE, [(0, 1), (0, 1), (1, 0), (1, 0), (1, 1)], ("success", 4)),
        (NO_ENGINE, [(0, 1), (1, 1), (0, 0), (0, 0), (0, 0)], ("failure", 2)),
        ("always(total(action[0]) <= 2)", [1, 1, 1, 0, 0], ("failure", 3)),
        ("always(norm(x - prev(x)) < 2)", [(0, 0), (1, 1), (1, 1), (3, 1), (3, 1)], ("failure", 3)),
        ("always(prev(x)[1] < 1 or prev(prev(x[0])) > 0)", [(0, 1), (0, 1), (0, 0), (0, 0), (0, 0)], ("failure", 2)),
        ("always(prev(env.mode) != 'high')", [0, 0, 5, 0, 0], ("failure", 3)),
        ("always(env.row[0] == x[0] and env.clock.time == step)", [3, 1, 4, 1, 5], ("success", 4)),
        ("always(implies(step > 9, info['absent'] > 0))", [0, 0, 0, 0, 0], ("success", 4)),
        ("always(not sqrt(x[0]) > 9)", [0, 1, -1, 0, 0], ("failure", 2)),
        ("eventually(x[0] != 0)", [0, np.inf, 1, 1, 1], ("failure", 1)),
        ("reward > 0 or not reward > 0", [0, 0, 0, 0, 0], ("failure", 0)),
    ],
)
def test_requirements_on_scripted_episodes(formula, rows, expected):
    assert ending(judged(sg.Spec(formula, horizon=4), *rows)) == expected


@pytest.mark.parametrize(
    ("on_termination", "always", "eventually"),
    [
        (None, "undecided", "undecided"),
        ("success", "success", "success"),
        ("failure", "failure", "failure"),
        ("end", "success", "failure"),
    ],
)
def test_episodes_that_end_early(on_termination, always, eventually):
    for formula, outcome in (("always(x[0] < 1)", always), ("eventually(x[0] > 1)", eventually)):
        spec = sg.Spec(formula, horizon=9, on_termination=on_termination)
        assert ending(judged(spec, 0, 0, 0, ends="terminated")) == (outcome, 2)
        assert ending(judged(spec, 0, 0, 0, ends="truncated")) == ("undecided", 2)
    settled = sg.Spec("always(not terminated)", horizon=9, on_termination=on_termination)
    assert ending(judged(settled, 0, 0, 0, ends="terminated")) == ("failure", 2)


def test_a_failure_names_its_clause_its_steps_and_its_signals(tmp_path):
    spec = sg.Spec({"calm": "always(x[0] < 9)", "recovers": RECOVERS}, horizon=9)
    judged(spec, 5, 0, 4, 6, 3.5, 0).save(tmp_path / "cert.json")
    cert = sg.Certificate.load(tmp_path / "cert.json")
    violation = cert.counterexamples[0].violation
    assert (violation.clause, violation.triggered, violation.violated) == ("recovers", 2, 4)
    assert violation.signals["abs(x[0]) < 3"].tolist() == [-2, 3, -1, -3, -0.5]
    assert cert.failures_by_clause == {"calm": 0, "recovers": 1}
    assert cert.margins.tolist() == [-0.5]
    assert "recovers: triggered at step 2, violated at step 4" in repr(cert)
    assert cert.spec.encode() == spec.encode()
    assert judged(sg.Spec(SMOOTH, horizon=9), 0, 0, 1, 1).counterexamples[0].violation.violated == 2


def test_a_trigger_that_never_fires_is_untested(tmp_path):
    clauses = {
        "never": "always(implies(x[0] > 9, x[0] < 0))",
        "too late": "always(implies(x[0] > 3, next(x[0] < 0)), within=1)",
        "fires": RECOVERS,
    }
    judged(sg.Spec(clauses, horizon=3), 0, 0, 5, 0).save(tmp_path / "cert.json")
    cert = sg.Certificate.load(tmp_path / "cert.json")
    assert cert.successes == 1
    assert [(each.clause, each.condition) for each in cert.untested] == [
        ("never", "x[0] > 9"),
        ("too late", "x[0] > 3"),
    ]
    assert "never: `x[0] > 9` held at no step" in repr(cert)


@pytest.mark.parametrize(
    ("spec", "margin"),
    [
        (sg.ReachAvoid("abs(x[0]) <= 4 and not terminated", horizon=3), 1),
        (sg.ReachAvoid(sg.Box(-1, 2.5), horizon=3), -0.5),
        (sg.ReachAvoid(sg.Polytope([[2]], [6]), horizon=3), 0),
        (sg.ReachAvoid("x[0] < 9", "x[0] > 2.75", horizon=3), 0.25),
        (sg.ReachAvoid("x[0] < 9", "x[0] > 5", horizon=3), -2),
        (sg.ReachAvoid("x[0] < 9", "x[0] > 5", horizon=3, hitting="terminal"), -3),
        (sg.ReachAvoid("not terminated", horizon=3), np.inf),
        (sg.Spec("always(x[0] in (0, 1, 2, 3.5))", horizon=3), -0.5),
    ],
)
def test_margins(spec, margin):
    assert judged(spec, 0, 1, 3, 2).table()["margin"].to_list() == [margin]


@pytest.mark.parametrize(
    "text",
    [
        "x[0] <= 0.1 or not x[1] > 0",
        "x[0] / x[1] == inf",
        "not (all(log(x) < 0) or any(x == 1))",
        "0 <= sqrt(x[0]) < 1 and x[1] not in (0, 0.1)",
        "x[0] if x[1] else sqrt(x[0])",
    ],
)
def test_the_sign_of_a_margin_is_the_truth_of_its_condition(text):
    values = np.array([-1, 0, 0.1, 1], np.float32)
    frame = Frame(np.stack(np.meshgrid(values, values), axis=-1).reshape(-1, 2), Layout.plain(2, np.float32))
    for undefined_as in (UndefinedAs(True), ~UndefinedAs(True)):
        assert np.array_equal(
            Condition(text).margin(frame, undefined_as) > 0, Condition(text).holds(frame, undefined_as)
        )


def test_prev_keeps_the_precision_of_its_term():
    frames = [Frame(np.full((1, 1), 0.1, np.float32), Layout.plain(1, np.float32), step) for step in (0, 1)]
    monitor = sg.Spec("always(prev(x[0]) <= 0.1)", horizon=1).monitor()
    assert monitor.advance(monitor.start(frames[0]).memory, frames[1]).outcome == Outcome.SUCCESS


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("always(x[0] < < 1)", "\n  always(x[0] < < 1)\n" + " " * 16 + "^"),
        ({"calm": "always(x[0] < 1"}, "Clause 'calm': Cannot parse"),
        ("always(x[0] < 1, within=11)", "within=11 is above the horizon of 10"),
        ("eventually(x[0] < 1, after=11)", "after=11 is above the horizon of 10"),
        ("always(x[0] < 1, after=3, within=2)", "window is empty"),
        ("always(x[0] < 1, within=-1)", "no number of steps"),
        ("always(x[0] < 1, 5)", "wrong arguments"),
        ("until(x[0] < 1, x[0] > 1, after=1)", "wrong arguments"),
        ("always(x[0] < 1) + 1 > 0", "stands where a number must"),
        ("always(x[0] + 1)", "is a number, not a test"),
        ("allways(x[0] < 1)", "no function allways"),
        ("eventually(prev(speed) > 1, after=5)", "unknown name `speed`"),
        ("always(action[1] < speed)", "past the end"),
        ("always(prev(x) < 1)", "gives 2 values"),
        ("always(env.clock.date > 1)", "unknown name `env.clock.date`"),
        ("always(env.__class__ > 1)", "no attribute of the env"),
        ({}, "dict of texts"),
    ],
)
def test_bad_input_is_refused_before_any_step(formula, message):
    with pytest.raises(SpecError) as error:
        judged(sg.Spec(formula, horizon=10), (0, 0))  # a step would raise EnvError, since the script has one row
    assert message in str(error.value)


def test_limits():
    with pytest.raises(LimitError, match="nests deeper"):
        sg.Spec("next(" * 150 + "x[0] > 0" + ")" * 150, horizon=200)
    with pytest.raises(LimitError, match="numbers for each episode"):
        sg.Spec("always(implies(x[0], always(x[1], after=900000)))", horizon=10**6)
    assert sg.Spec("next(" * 90 + "x[0] > 0" + ")" * 90, horizon=200).monitor().width == 90


@pytest.mark.parametrize(
    ("formula", "untested"),
    [
        ("always(implies(x[0] > 9, always(implies(x[0] == 1, x[0] < 9))))", ["x[0] > 9", "x[0] == 1"]),
        ("always(implies(x[0] == 2, always(implies(x[0] == 1, x[0] < 9))))", ["x[0] == 1"]),  # it came before
        ("always(implies(x[0] == 1, always(implies(x[0] == 3, x[0] < 9), within=1)))", ["x[0] == 3"]),
        ("always(implies(x[0] == 1, always(implies(x[0] == 3, x[0] < 9), after=2, within=2)))", []),
        ("always(implies(x[0] == 1, always(implies(x[0] == 2, x[0] < 9), after=2)))", ["x[0] == 2"]),
        ("always(implies(x[0] == 1, next(implies(x[0] == 2, x[0] < 9))))", []),
        ("always(implies(x[0] > 2, implies(x[0] < 2, x[0] > 9)))", ["x[0] < 2"]),
        ("always(x[0] < 9 or implies(x[0] == 1, x[0] > 9))", ["x[0] == 1"]),
        ("always(env.clock.time < 9 or implies(x[0] == 1, x[0] > 9))", ["x[0] == 1"]),
        ("always(x[0] < 9 or implies(x[0] == 1, next(x[0] > 9)))", ["x[0] == 1"]),
        ("eventually(x[0] == 2 and always(implies(x[0] == 1, x[0] > 9)))", ["x[0] == 1"]),
        ("always(implies(x[0] > 9, implies(info['absent'] > 0, x[0] > 9)))", ["x[0] > 9", "info['absent'] > 0"]),
    ],
)
def test_a_nested_trigger_is_tested_only_where_what_is_around_it_lets_it_matter(formula, untested):
    cert = judged(sg.Spec(formula, horizon=4), 0, 1, 2, 3, 4)
    assert cert.successes == 1
    assert [trigger.condition for trigger in cert.untested] == untested


@pytest.mark.parametrize(
    ("formula", "noted"),
    [
        ("not terminated and x[0] < 1", "`not terminated and x[0] < 1`"),
        ("always(x[0] < 9) and x[0] < 1", "`x[0] < 1`"),
        ("implies(x[0] > 1, eventually(x[0] < 1))", "`x[0] > 1`"),
        ("always(x[0] < 9) or not eventually(x[0] > 1)", None),
    ],
)
def test_a_test_that_only_the_start_must_meet_is_noted(formula, noted):
    notes = judged(sg.Spec(formula, horizon=2), 0, 5, 5).notes
    assert [note.partition(" stands")[0] for note in notes if "step 0 only" in note] == [noted] * bool(noted)


@pytest.mark.parametrize("result", ["reward", "info['cost']", "info.get('cost', 0)", "terminated"])
def test_a_sum_cannot_join_an_action_to_the_step_before_it(result):
    with pytest.raises(SpecError, match=r"prev\(action\)"):
        sg.Spec(f"always(total(abs(action[0]) + {result}) < 9)", horizon=3)


def test_a_sum_with_prev_action_counts_every_step():
    cert = judged(sg.Spec("always(total(prev(action[0]) + reward) <= 10)", horizon=3), 1, 2, 4, 8)
    assert cert.margins.tolist() == [10 - (1 + 2 + 4)]


def test_each_test_of_a_short_condition_is_a_signal():
    spec = sg.Spec("always(implies(x[0] > 1, x[0] < 4 and not terminated))", horizon=3)
    signals = judged(spec, 0, 2, 5, 0).counterexamples[0].violation.signals
    assert {text: values.tolist() for text, values in signals.items()} == {
        "x[0] > 1": [-1, 1, 4],
        "x[0] < 4": [4, 2, -1],
        "terminated": [-np.inf] * 3,
    }
