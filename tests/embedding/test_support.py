"""Outside what the log covers, the estimate says that it does not know."""

import numpy as np
import pytest

import safegym as sg
from benchmarks.embedding import scores, starts_and_truth
from benchmarks.embedding_systems import SYSTEMS
from tests.oracles.walks import still, walk_log

ANYWHERE = "abs(x[0]) <= 100"


def assert_unknown(safety, state):
    low, high = safety.interval(state)
    assert (safety(state)[0], safety.unknown(state)[0], low[0], high[0]) == pytest.approx((0, 1, 0, 1), abs=0.02)


@pytest.mark.parametrize("horizon", [2, 40])
def test_states_and_actions_out_of_range(horizon):
    model = sg.fit(walk_log())
    spec = sg.ReachAvoid(ANYWHERE, horizon=horizon)
    safety = model.evaluate(lambda x: -0.3 * x, spec, quick=True)
    assert safety([0.0]) == pytest.approx([1], abs=0.01)
    assert_unknown(safety, [5.0])
    assert_unknown(model.evaluate(lambda x: still(x) + 3, spec, quick=True), [0.0])


def test_paths_that_drift_out():
    assert_unknown(sg.fit(walk_log()).evaluate(lambda x: still(x) + 0.4, sg.ReachAvoid(ANYWHERE, horizon=20)), [0.0])


def test_a_corner_of_the_box_that_the_log_never_visits():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2000, 1)) + 0.02 * rng.normal(size=(2000, 3))
    safety = sg.fit(sg.Transitions(x, None, 0.5 * x)).evaluate(None, sg.ReachAvoid(ANYWHERE, horizon=2))
    assert safety([0.5, 0.5, 0.5]) == pytest.approx([1])
    assert_unknown(safety, [0.5, -0.5, 0.5])


@pytest.mark.parametrize("dim", [1, 3, 100])
@pytest.mark.parametrize("controller", [lambda x: -0.5 * x[:, :1], lambda x: (x[:, :1] < 0).astype(int)])
def test_an_action_that_the_controller_never_took_there(dim, controller):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2000, dim))
    model = sg.fit(sg.Transitions(x, controller(x), 0.3 * x + 0.2 * controller(x) + 0.05 * rng.normal(size=x.shape)))
    spec = sg.ReachAvoid(ANYWHERE, horizon=1)
    state = np.append(0.7, np.zeros(dim - 1))
    assert model.evaluate(controller, spec)(state) == pytest.approx([1], abs=0.01)
    assert_unknown(model.evaluate(lambda x: controller(-x), spec), state)


def test_constant_columns_and_unseen_categories():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=500), np.full(500, 7.0), rng.choice([0, 2], 500)])
    after = x * [0.5, 1, 1] + rng.normal(size=(500, 1)) * [0.1, 0, 0]
    safety = sg.fit(sg.Transitions(x, None, after)).evaluate(None, sg.ReachAvoid(ANYWHERE, horizon=3))
    assert safety([0, 7, 2]) == pytest.approx([1], abs=0.01)
    assert_unknown(safety, [0, 7.5, 2])
    assert_unknown(safety, [0, 7, 1])


def test_a_log_without_failures_does_not_promise_certainty():
    safety = sg.fit(walk_log(500)).evaluate(
        lambda x: -0.3 * x, sg.ReachAvoid("not terminated", horizon=100), quick=True
    )
    assert safety([0.0]) > 0.98
    assert safety.interval([0.0])[0] < 0.9


def test_a_wide_log_that_is_not_linear_gets_no_interval():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (1000, 100))
    model = sg.fit(sg.Transitions(x, None, np.cos(3 * x) * 0.5 + 0.05 * rng.normal(size=x.shape)))
    low, high = model.evaluate(None, sg.ReachAvoid("x[0] <= 0.4", horizon=1)).interval(np.zeros(100))
    assert (low[0], high[0]) == (0, 1)
    assert "does not fit" in repr(model)


def test_a_jump_that_the_log_shows_only_at_its_edge():
    """Single steps from the starts hold only slow bounces, and a falling ball meets fast ones."""
    ball = SYSTEMS["ball"]
    safety = sg.fit(ball.log(20_000, 1, length=1)).evaluate(ball.policy, ball.spec, quick=True)
    assert scores(safety, *starts_and_truth(ball, count=60, paths=600))[1] >= 0.9


def test_episodes_that_run_away_do_not_blur_the_safe_set():
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, (150, 130))
    paths = [rng.uniform(-1, 1, 130)]
    for action in actions:
        paths.append(1.1 * paths[-1] + 0.3 * action + 0.1 * rng.normal(size=130))
    log = sg.Transitions(np.ravel(paths[:-1]), actions.ravel(), np.ravel(paths[1:]))
    assert log.states.max() > 1e5
    states = np.zeros(20_000)
    safe = True
    for _ in range(20):
        states = 0.65 * states + 0.1 * rng.normal(size=len(states))
        safe &= np.abs(states) <= 0.4
    safety = sg.fit(log).evaluate(lambda x: -1.5 * x, sg.ReachAvoid(sg.Box(-0.4, 0.4), horizon=20))
    assert safety([[0.0], [1e4]]) == pytest.approx([safe.mean(), 0], abs=0.03)


def test_a_log_whose_episodes_stop_unmarked_cannot_speak_of_termination():
    episode = np.repeat(np.arange(20), np.arange(5, 25))
    path = np.random.default_rng(0).normal(size=len(episode) + 1)
    model = sg.fit(sg.Transitions(path[:-1], None, path[1:], episode=episode))
    with pytest.raises(sg.SafeGymError, match="19 of its episodes stop early"):
        model.evaluate(None, sg.ReachAvoid("not terminated", horizon=5))


def test_a_survey_tells_starts_from_other_states():
    paths = np.cumsum(np.random.default_rng(0).normal(0, 0.1, (30, 11)), axis=1)
    ends = np.arange(300) % 10 == 9
    log = sg.Transitions(paths[:, :-1].ravel(), None, paths[:, 1:].ravel(), truncated=ends)
    spec = sg.ReachAvoid(sg.Box(-1, 1), horizon=3)
    whole = sg.survey(log, None, spec)
    assert (whole.over, whole.states[:, 0].tolist()) == ("logged starts", paths[:, 0].tolist())
    assert sg.survey(log.take(slice(0, None, 3)), None, spec).over == "logged states"


WALLS = {
    "thin": lambda x, y: (x[:, 0] < 0) != (y[:, 0] < 0),
    "thick and slanted": lambda x, y: np.abs(y[:, 0] + 0.3 * y[:, 1]) < 0.1,
}


@pytest.mark.parametrize("wall", WALLS)
def test_a_wall_does_not_leak(wall):
    """It has a door above 0.6. A step into it stays put, so pushing at it never gets through."""
    rng = np.random.default_rng(0)
    x, u = rng.uniform(-1, 1, (2, 20_000, 2))
    free = ~WALLS[wall](x, x) | (x[:, 1] >= 0.6)
    x = x[free]
    u = u[free]
    y = x + 0.1 * u + 0.02 * rng.normal(size=x.shape)
    model = sg.fit(sg.Transitions(x, u, np.where((WALLS[wall](x, y) & (y[:, 1] < 0.6))[:, None], x, y)))
    spec = sg.ReachAvoid("x[0] > -2", "x[0] > 0.6", horizon=24)

    def along(height):
        return lambda x: np.column_stack([np.full(len(x), 0.8), np.clip(5 * (height - x[:, 1]), -0.8, 0.8)])

    pushing = model.evaluate(along(0.0), spec)
    assert pushing([[-0.4, 0.0]])[0] < 0.05 and pushing.interval([[-0.4, 0.0]])[0][0] == 0
    assert model.evaluate(along(0.85), spec)([[-0.6, 0.85]])[0] > 0.95
