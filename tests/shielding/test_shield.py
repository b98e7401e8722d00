import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import safegym as sg
from safegym.errors import InfeasibleError
from safegym.frames import Layout
from safegym.frames.ranges import Range
from safegym.shielding.candidates import candidate_grid
from safegym.tabular import MDP
from tests.oracles.toys import Walk


class Scripted(gym.Env):
    """Goes to the state that the test names, so that a test can walk every branch."""

    def __init__(self, P):
        self.observation_space = spaces.Discrete(len(P))
        self.action_space = spaces.Discrete(P.shape[1])

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return self.next, 0.0, False, False, {}


def success(shield, P, actions, left, goal=None):
    """The exact probability of success of the worst agent that chooses among ``actions``. State 1 is unsafe."""

    def moved(shield, action, target):
        shield = copy.copy(shield)
        shield.env.next = target
        return shield, shield.step(action)[4]["applied_action"]

    def value(shield, state, left):
        if state in (1, goal) or not left:
            return state == goal if goal else state != 1
        values = []
        for action in actions:
            row = P[state, moved(shield, action, 1)[1]]
            values.append(sum(row[y] * value(moved(shield, action, y)[0], y, left - 1) for y in np.flatnonzero(row)))
        return min(values)

    shield.reset()
    return value(shield, 0, left)


def shielded(P, horizon, min_safety, target=None):
    return sg.Shield(Scripted(P), MDP(P, unsafe=[1]), sg.ReachAvoid("x[0] != 1", target, horizon), min_safety)


def ledge(*risks):
    """One state, with an action for each risk."""
    return np.array([[[1 - risk, risk] for risk in risks], [[0, 1]] * len(risks)])


def test_one_budget_covers_the_whole_episode():
    """Each step's risk of 0.02 is under 0.05, and 30 such steps would fail 45% of the time. Two fit."""
    P = ledge(0, 0.02)
    assert success(shielded(P, 30, 0.95), P, [1], 30) == pytest.approx(0.98**2, abs=1e-12)
    assert success(shielded(P, 30, 0), P, [1], 30) == pytest.approx(0.98**30, abs=1e-12)
    assert success(shielded(P, 30, 1), P, [1], 30) == 1


def test_it_keeps_back_the_risk_that_later_steps_cannot_avoid():
    P = ledge(0.004, 0.012)
    assert success(shielded(P, 10, 0.95), P, [1], 10) == pytest.approx(0.988 * 0.996**9, abs=1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_no_agent_can_break_the_promise(seed):
    rng = np.random.default_rng(seed)
    goal = 4 if seed % 2 else None
    P = np.zeros((5, 2, 5))
    for state, action in np.ndindex(5, 2):
        targets = [1, *rng.choice([0, 2, 3, 4], 2, replace=False)]
        P[state, action, targets] = rng.dirichlet([0.1 + 0.6 * action, 3, 3])
    best = np.eye(5)[4] if goal else 1 - np.eye(5)[1]
    for _ in range(4):
        best = (P @ best).max(axis=1) * (1 - np.eye(5)[1])
        best[4] = 1 if goal else best[4]
    target = "x[0] == 4" if goal else None
    free, kept, over = (success(shielded(P, 4, m, target), P, [0, 1], 4, goal) for m in (0, 0.9 * best[0], 1))
    assert free < 0.9 * best[0] <= kept + 1e-12
    assert over == pytest.approx(best[0], abs=1e-10)  # the start does not allow it, so the safest actions are taken


def test_info_reports_what_was_done_and_reset_renews_the_budget():
    env = shielded(ledge(0, 0.02), 10, 0.95)
    env.env.next = 0
    for _ in range(2):
        assert env.reset()[1]["best_safety"] == 1
        infos = [env.step(1)[4] for _ in range(4)]
        assert [info["applied_action"] for info in infos] == [1, 1, 0, 0]
        assert [info["intervened"] for info in infos] == [False, False, True, True]
        assert [info["interventions"] for info in infos] == [0, 0, 1, 2]
        assert [info["risk_budget"] for info in infos] == pytest.approx([0.05, 0.03, 0.01, 0.01])


def test_past_the_horizon_it_guards_anew_and_past_a_target_it_stands_aside():
    env = shielded(ledge(0, 0.03), 3, 0.95)
    env.env.next = env.reset()[0]
    assert [env.step(1)[4]["applied_action"] for _ in range(6)] == [1, 0, 0, 1, 0, 0]
    P = np.array([[[0, 0, 1], [0, 1, 0]]] * 3, float)
    env = shielded(P, 5, 0.95, "x[0] == 2")
    env.reset()
    env.env.next = 2
    assert [env.step(1)[4]["applied_action"] for _ in range(3)] == [0, 1, 1]


def test_a_shielded_gridworld_agent_is_certified():
    env = gym.make("safegym/Gridworld-v0", map="S.H.G\n.....\n.....", slip=0.03)
    right = np.full(15, 2)
    spec = env.unwrapped.system.adapted_spec(horizon=12)
    options = {"threshold": 0.8, "episodes": 200, "estimate": False, "n_jobs": 1}
    assert sg.certify(right, env, spec, **options).upper < 0.2
    cert = sg.certify(right, sg.Shield(env, MDP.from_env(env), spec, 0.9), spec, **options)
    assert cert.certified and cert.exact is None and not cert.notes


SPEC = sg.ReachAvoid("abs(x[0]) <= 1.5", horizon=12)


@pytest.fixture(scope="module")
def model():
    return sg.fit(sg.collect(Walk, steps=3000, episode_length=3, n_jobs=1))


@pytest.fixture(scope="module")
def guarded(model):
    return sg.Shield(gym.wrappers.TimeLimit(Walk(), 12), model, SPEC)


def push(states):
    return np.full((len(states), 1), 0.6)


def test_an_embedding_shields_a_careless_agent_as_an_instance_or_a_function(model, guarded):
    options = {"episodes": 60, "estimate": False, "n_jobs": 1}
    bare, cert = (sg.certify(push, env, SPEC, **options) for env in (Walk, guarded))
    assert bare.failures == 60 and cert.failures <= 6 and not cert.notes and cert.run.repeatable
    made = []

    def make():
        made.append(sg.Shield(Walk(), model, sg.ReachAvoid("abs(x[0]) <= 1.5", horizon=12)))
        return made[-1]

    assert sg.certify(push, make, SPEC, **options).digest == cert.digest
    assert len(made) > 1 and all(env.risks is made[0].risks for env in made)


def test_a_safe_agent_is_left_alone(guarded):
    for seed in range(20):
        state, _ = guarded.reset(seed=seed)
        for _ in range(12):
            action = -0.5 * state
            state, *_, info = guarded.step(action)
            assert info["applied_action"] is action and not info["intervened"]


def test_it_applies_the_nearest_candidate_that_fits(model):
    env = sg.Shield(Walk(), model, SPEC, actions=[[-0.8], [-0.2], [0.1], [0.55]])
    seed = next(seed for seed in range(200) if 0.9 < Walk().reset(seed=seed)[0][0] < 1)
    for action, applied, intervened in (0.9, 0.1, True), (7.0, 0.1, True), (-7.0, -1, False), (0.02, 0.02, False):
        env.reset(seed=seed)
        info = env.step(np.array([action]))[4]
        assert (info["applied_action"][0], info["intervened"]) == (pytest.approx(applied), intervened)
    env.reset(seed=seed)
    state, *_, info = env.step([np.nan])
    assert info["intervened"] and abs(state[0]) <= 1.5


def test_copies_share_the_values_and_keep_their_own_budgets(guarded):
    guarded.reset(seed=0)
    guarded.step(np.array([0.6]))
    copies = [copy.deepcopy(guarded), pickle.loads(pickle.dumps(guarded))]
    assert copies[0].risks is guarded.risks
    budgets = [[env.step(np.array([0.6]))[4]["risk_budget"] for _ in range(8)] for env in (*copies, guarded)]
    assert budgets[0] == budgets[1] == budgets[2] and len(set(budgets[0])) > 1


def test_another_spec_gets_other_values(model, guarded):
    def below(limit):
        return sg.Shield(Walk(), model, sg.ReachAvoid(lambda x: x[:, 0] <= limit, horizon=2))

    wide = below(1.5)
    narrow = below(0)
    assert wide.reset(seed=0)[1]["best_safety"] > 0.99 and narrow.reset(seed=0)[1]["best_safety"] == 0


def test_it_is_a_gymnasium_env_on_which_sb3_trains(guarded):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    grid = gym.make("safegym/Gridworld-v0")
    with pytest.warns(UserWarning, match="different from the unwrapped"):
        check_env(sg.Shield(grid, MDP.from_env(grid)), skip_render_check=True)
    venv = make_vec_env(lambda: copy.deepcopy(guarded), 2, 0, monitor_kwargs={"info_keywords": ["interventions"]})
    agent = PPO("MlpPolicy", venv, n_steps=120, batch_size=120, n_epochs=1, seed=0).learn(240)
    assert sum(episode["l"] for episode in agent.ep_info_buffer) == 240
    assert venv.env_method("get_wrapper_attr", "risks") == [guarded.risks] * 2


@pytest.mark.parametrize(
    ("space", "count"),
    [
        (spaces.Discrete(3, start=-1), 3),
        (spaces.MultiDiscrete([2, 3]), 6),
        (spaces.Box(-0.1, 0.3, (1,)), 9),
        (spaces.Box(-0.1, 0.1, (2,)), 25),
        (spaces.Box(-1, 1, (6,)), 13),
        (spaces.Dict(gear=spaces.Discrete(2), turn=spaces.Box(-1, 1, (1,))), 18),
    ],
)
def test_default_candidates_span_the_space(space, count):
    layout = Layout.of(space)
    bounds = Range.of(layout)
    rows = candidate_grid(bounds).astype(layout.dtype)
    assert len(np.unique(rows, axis=0)) == len(rows) == count and all(map(space.contains, layout.unstack(rows)))
    assert (rows.min(axis=0) == bounds.low).all() and (rows.max(axis=0) == bounds.high).all()


def test_bad_input_names_the_remedy(model):
    unbounded = Walk()
    env = shielded(ledge(0, 0.1), 3, 0.95)
    unbounded.action_space = spaces.Box(-np.inf, np.inf, (1,))
    env.reset()
    for message, attempt in {
        "min_safety is 95": lambda: sg.Shield(Walk(), model, SPEC, 95),
        "one Gymnasium env": lambda: sg.Shield(gym.make_vec("CartPole-v1", 2), model, SPEC),
        "Give safegym.fit": lambda: sg.Shield(Walk(), model.log, SPEC),
        "model of this environment": lambda: sg.Shield(gym.make("CartPole-v1"), model, SPEC),
        "2 states and 2 actions": lambda: sg.Shield(gym.make("FrozenLake-v1"), env.risks.model, SPEC),
        "The spec is None": lambda: sg.Shield(Walk(), model),
        "unbounded": lambda: sg.Shield(unbounded, model, SPEC),
        "must lie in": lambda: sg.Shield(Walk(), model, SPEC, actions=[[2.0]]),
        "The action 2 is not in": lambda: env.step(2),
        "The action .0, 1. is not in": lambda: env.step([0, 1]),
    }.items():
        with pytest.raises(sg.SafeGymError, match=message):
            attempt()


def test_a_table_cannot_shield_what_only_the_env_reports():
    P = np.full((2, 2, 2), 0.5)
    with pytest.raises(sg.SafeGymError, match="reads info, which the MDP does not hold"):
        sg.Shield(Scripted(P), MDP(P, unsafe=[1]), sg.ReachAvoid('info["cost"] == 0', horizon=3))


def interventions(env, action, steps):
    env.reset(seed=0)
    return [env.step(action)[4]["intervened"] for _ in range(steps)]


def walk_model(size, method=None):
    """Of a walk in ``size`` columns that all take the action. The log has actions up to 0.3, and states up to 1."""
    rng = np.random.default_rng(0)
    states = rng.uniform(-1, 1, (1500, size))
    actions = rng.uniform(-0.3, 0.3, (1500, 1))
    return sg.fit(sg.Transitions(states, actions, states + actions + rng.normal(0, 0.02, states.shape)), method=method)


class Steady(gym.Env):
    """That walk without noise, from 0."""

    action_space = spaces.Box(-1, 1, (1,), float)

    def __init__(self, size):
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), float)

    def reset(self, *, seed=None, options=None):
        self.x = np.zeros(self.observation_space.shape)
        return self.x, {}

    def step(self, action):
        self.x = self.x + action
        return self.x, 0.0, False, False, {}


@pytest.mark.parametrize("size", [1, 3], ids=["grid", "networks"])
def test_what_the_log_does_not_cover_is_no_evidence_against_the_agent(size):
    """The log shows the unsafe states above 0.7, and nothing of the safe ones far below."""
    env = sg.Shield(Steady(size), walk_model(size), sg.ReachAvoid("x[0] < 0.7", horizon=8), actions=[-0.2, 0, 0.2])
    assert not any(interventions(env, np.array([-0.25]), 8))
    assert not any(interventions(env, np.array([-0.9]), 8))
    assert interventions(env, np.array([0.2]), 8)[:4] == [False, False, False, True] and env.env.x[0] < 0.7


def test_the_classic_method_shields_too():
    model = walk_model(1, sg.Classic(sigma=0.05))
    env = sg.Shield(Steady(1), model, sg.ReachAvoid("x[0] < 0.7", horizon=4), 0.8, actions=[-0.2, 0, 0.2])
    assert interventions(env, np.array([0.25]), 3) == [False, False, True]


@pytest.mark.parametrize(("failures", "rows", "overrides"), [(0, 0, False), (1, 3, False), (100, 300, True)])
def test_a_few_logged_failures_do_not_show_that_an_action_is_worse(failures, rows, overrides):
    """Action 0 fails in 5% of its 200 rows. One failure in three rows of action 1 is 14% likely at that rate."""
    after = [1] * 10 + [0] * 190 + [1] * failures + [0] * (rows - failures)
    model = sg.fit(sg.Transitions([0] * len(after), [0] * 200 + [1] * rows, after))
    env = sg.Shield(Scripted(ledge(0, 0)), model, sg.ReachAvoid("x[0] != 1", horizon=1), 0.9)
    env.env.next = 0
    assert interventions(env, 1, 1) == [overrides]


def test_a_shield_that_can_vouch_for_no_start_is_refused():
    model = walk_model(1)
    with pytest.raises(InfeasibleError, match=r"no start.*leaves the states and actions.*Collect"):
        sg.Shield(Steady(1), model, sg.ReachAvoid("x[0] > -9", "x[0] > 5", 40), actions=[0.2])
    with pytest.raises(InfeasibleError, match=r"no start.*fails 100%.*actions="):
        sg.Shield(Steady(1), model, sg.ReachAvoid("x[0] < 0.7", horizon=20), actions=[0.2])
    coin = sg.fit(sg.Transitions([0] * 64, [0, 1] * 32, [1] * 16 + [0] * 48))
    with pytest.raises(InfeasibleError, match=r"lower min_safety to 0\.75"):
        sg.Shield(Scripted(ledge(0, 0)), coin, sg.ReachAvoid("x[0] != 1", horizon=1))
