"""The monitor of a ``Spec`` against a plain recursive evaluation, and the size of its memory."""

import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import safegym as sg
from safegym.frames import Frame, Layout
from safegym.specs import Outcome
from tests.oracles import formulas

HORIZON = 9
EPISODES = 12
A = ("test", "x[0] > 0.5")
B = ("test", "x[1] <= 0.25")
ACTS = ("test", "action[0] > x[1] - 0.5")
UNBOUNDED = (0, None)


def random_episodes(rng, count, horizon):
    """States ``(n, N + 1, 2)``, actions and rewards ``(n, N)``. Each episode has its own share of high values."""
    high = rng.random((count, horizon + 1, 2)) < rng.random((count, 1, 2))
    states = np.where(high, rng.integers(1, 4, high.shape), rng.integers(-2, 1, high.shape)).astype(float)
    actions = rng.integers(-1, 3, (count, horizon)).astype(float)
    return states, actions, rng.choice([0, 1, 2, np.nan], (count, horizon))


def monitored(spec, states, actions, rewards, ends):
    """Outcomes, last steps and margins of episodes that terminate at the steps ``ends``."""
    monitor = spec.monitor()
    review = spec.review(len(states))
    rows = np.arange(len(states))
    outcomes = np.zeros(len(states), np.int8)
    lengths = np.zeros(len(states), int)
    reading = monitor.start(Frame(states[:, 0], Layout.plain(2)))
    for step in itertools.count(1):
        review.add(rows, reading)
        outcomes[rows] = reading.outcome
        lengths[rows] = step - 1
        going = reading.outcome == Outcome.OPEN
        rows = rows[going]
        if not len(rows):
            break
        frame = Frame(states[rows, step], Layout.plain(2), step, rewards[rows, step - 1], ends[rows] == step)
        frame.action = actions[rows, step - 1, None]
        reading = monitor.advance(reading.memory[going], frame)
    for row in np.flatnonzero(outcomes == Outcome.FAILURE):
        violation = review.violation(row)
        assert 0 <= violation.triggered <= violation.violated <= lengths[row]
    return outcomes, lengths, review.findings(outcomes).margin


def check_against_recursion(formula, horizon, seed, on_termination):
    rng = np.random.default_rng(seed)
    states, actions, rewards = random_episodes(rng, EPISODES, horizon)
    ends = rng.integers(1, 2 * horizon, EPISODES)
    spec = sg.Spec(formulas.text(formula), horizon, on_termination=on_termination)
    outcomes, lengths, margins = monitored(spec, states, actions, rewards, ends)
    for row in range(EPISODES):
        trace = formulas.Trace(*(tuple(part.tolist()) for part in (*states[row].T, actions[row], rewards[row])))
        end = min(ends[row], horizon)
        for step in range(end + 1):
            last = end if step == end and on_termination == "end" else horizon
            if known := formulas.value(formula, trace.until(step), last):
                break
        assert lengths[row] == step
        if not known:
            assert outcomes[row] == Outcome.UNDECIDED
            assert np.isnan(margins[row])
            continue
        assert outcomes[row] == (Outcome.SUCCESS if known > 0 else Outcome.FAILURE)
        assert margins[row] == formulas.value(formula, trace.until(step), step)
        whole = end if on_termination == "end" else horizon  # stopping early changed no verdict
        assert (formulas.value(formula, trace.until(whole), whole) > 0) == (known > 0)


@settings(max_examples=250, derandomize=True, deadline=None)
@given(formulas.formulas(HORIZON, 4), st.integers(0, 2**16), st.sampled_from([None, "end"]))
@example(("always", ("implies", A, ("eventually", ("always", B, (0, 2)), (0, 3))), (0, 5)), 0, "end")
@example(("always", ("or", ("eventually", A, UNBOUNDED), ("always", B, UNBOUNDED)), UNBOUNDED), 0, "end")
@example(("eventually", ("until", ("next", A), ACTS, 3), UNBOUNDED), 0, None)
def test_verdicts_steps_and_margins_equal_a_recursive_evaluation(formula, seed, on_termination):
    check_against_recursion(formula, HORIZON, seed, on_termination)


@pytest.mark.parametrize(
    "inner",
    [
        ("eventually", B, (33, 36)),
        ("always", B, (64, 65)),
        ("or", ("always", B, (32, 33)), ("eventually", ACTS, (35, 36))),
        ("until", ("eventually", B, (0, 3)), ("always", A, (0, 2)), 40),
    ],
)
def test_windows_longer_than_a_word_of_memory(inner):
    check_against_recursion(("always", ("implies", ("and", A, B), inner), (0, 12)), 80, 1, "end")


def reachable_memories(spec):
    """Under every sequence of two boolean signals, long before the horizon."""
    monitor = spec.monitor()
    inputs = np.array(list(itertools.product([0.0, 1.0], repeat=2)))
    reading = monitor.start(Frame(inputs, Layout.plain(2)))
    seen = set()
    while new := {tuple(row) for row in reading.memory[reading.outcome == Outcome.OPEN]} - seen:
        seen |= new
        memory = np.repeat(list(new), len(inputs), axis=0)
        reading = monitor.advance(memory, Frame(np.tile(inputs, (len(new), 1)), Layout.plain(2), 1))
    return len(seen)


@pytest.mark.parametrize(
    ("formula", "memories"),
    [
        ("always(implies(x[0], eventually(x[1], within=100)))", 101),  # nothing owed, or the oldest for 1 to 100 steps
        ("always(implies(x[0], always(x[1], within=100)))", 101),
        ("always(implies(x[0], until(x[0], x[1], within=30)))", 31),
        ("eventually(always(x[0], within=20))", 21),  # the length of the present run
        ("eventually(always(x[0]))", 2),
        ("eventually(x[0] and eventually(x[1]))", 2),
    ],
)
def test_few_memories_can_be_reached(formula, memories):
    assert reachable_memories(sg.Spec(formula, horizon=1000)) == memories


@pytest.mark.parametrize(
    "formula",
    [
        "always(implies(x[0], eventually(x[1], after={w}, within={v})))",
        "always(implies(x[0], eventually(always(x[1], within={w}), within={w})))",
        "always(eventually(always(eventually(x[1], within={w}), within={w}), within={w}))",
        "always(until(always(x[0], within={w}), always(x[1], within={w}), within={w}))",
    ],
)
def test_memory_grows_at_most_linearly_with_the_window(formula):
    for window in (10, 100, 1000):
        assert sg.Spec(formula.format(w=window, v=2 * window), horizon=10_000).monitor().width <= 10 * window


def test_a_reach_avoid_spec_has_no_memory():
    reading = sg.ReachAvoid("x[0] < 1", "x[1] > 0", 5).monitor().start(Frame(np.zeros((3, 2)), Layout.plain(2)))
    assert reading.memory.shape == (3, 0)


@pytest.mark.parametrize("stay", [0, 1, 3])
@pytest.mark.parametrize("within", [0, 2, 6, None])
def test_a_response_that_must_stay(stay, within):
    response = ("implies", A, ("eventually", ("always", ("not", B), (0, stay)), (0, within)))
    for seed, on_termination in enumerate([None, "end"]):
        check_against_recursion(("always", response, UNBOUNDED), 16, seed, on_termination)
        check_against_recursion(("eventually", ("always", response, (0, 4)), (0, 6)), 16, seed, on_termination)


@pytest.mark.parametrize(
    "formula",
    [
        "eventually(always(x[0] > 0))",
        "always(eventually(x[0] > 0))",
        "always(implies(x[1] > 0, eventually(always(x[0] > 0))))",
        "until(x[1] > 0, always(x[0] > 0))",
        "eventually(x[0] > 0 and eventually(x[1] > 0)) and always(x[0] < 9)",
    ],
)
def test_common_formulas_without_windows_keep_no_history(formula):
    assert sg.Spec(formula, horizon=100_000).monitor().width == sg.Spec(formula, horizon=100).monitor().width
