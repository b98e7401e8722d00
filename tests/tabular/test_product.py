"""Exact values on the product of an MDP with a monitor, against enumerated traces and closed forms."""

import copy
import json
import math
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

import safegym as sg
from safegym import tabular
from safegym.errors import ArgumentError, DataError, LimitError, SpecError
from safegym.tabular import MDP
from tests.oracles import formulas

HORIZON = 4
COLUMN_B = "(x[0] % 2)"
"""Stands for the oracle's second column, since a finite state has one."""
COIN = MDP(np.full((2, 2), 0.5), unsafe=[], initial=0)
"""A fair coin, tossed at each step."""
BOTH_ROOMS = "eventually(state == 1) and eventually(state == 2)"


class Table(gym.Env):
    """A toy-text table whose state 3 terminates. A step takes the outcome that the test names."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.observation_space = gym.spaces.Discrete(4)
        self.action_space = gym.spaces.Discrete(2)
        self.initial_state_distrib = np.array([1.0, 0, 0, 0])
        self.P = {state: {} for state in range(4)}
        for state, action in np.ndindex(4, 2):
            probabilities = rng.dirichlet([2, 2])
            targets = rng.choice(4, 2, p=[0.3, 0.3, 0.3, 0.1]).tolist()  # they may be equal, and differ in reward
            rewards = rng.integers(2, size=2).tolist()
            self.P[state][action] = [(p, y, r, y == 3) for p, y, r in zip(probabilities, targets, rewards, strict=True)]
        self.P[3] = {action: [(1.0, 3, 0, True)] for action in range(2)}

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        _, state, reward, terminated = self.P[self.state][int(action)][self.branch]
        return state, reward, terminated, False, {}


def start(state):
    return formulas.Trace((state,), (state % 2,), (), ())


def extended(trace, action, state, reward):
    return formulas.Trace(
        (*trace.a, state), (*trace.b, state % 2), (*trace.actions, action), (*trace.rewards, float(reward))
    )


def verdict(formula, trace, on_termination):
    """The probabilities of success, failure and undecided for a trace that is over, and otherwise ``None``."""
    steps = len(trace.actions)
    terminated = steps > 0 and trace.a[-1] == 3
    value = formulas.value(formula, trace, steps if terminated and on_termination == "end" else HORIZON)
    if value:
        return np.eye(3)[int(value < 0)]
    return np.eye(3)[{"success": 0, "failure": 1, None: 2}[on_termination]] if terminated else None


def enumerated(env, formula, on_termination, trace, policy):
    """Sums over every continuation. With no policy, each history takes its own best action."""
    if (decided := verdict(formula, trace, on_termination)) is not None:
        return decided
    by_action = np.zeros((2, 3))
    for action in range(2):
        for probability, state, reward, _ in env.P[trace.a[-1]][action]:
            longer = extended(trace, action, state, reward)
            by_action[action] += probability * enumerated(env, formula, on_termination, longer, policy)
    return by_action[by_action[:, 0].argmax()] if policy is None else policy[trace.a[-1]] @ by_action


def worst_agent(shield, formula, on_termination, trace):
    """The least probability of success through the shield, over agents that know the whole history."""
    if (decided := verdict(formula, trace, on_termination)) is not None:
        return decided[0]
    env = shield.env
    values = np.zeros(2)
    for action, branch in np.ndindex(2, 2):
        env.state = trace.a[-1]
        env.branch = branch
        moved = copy.copy(shield)
        state, reward, _, _, info = moved.step(action)
        applied = int(info["applied_action"])
        longer = extended(trace, applied, state, reward)
        values[action] += env.P[trace.a[-1]][applied][branch][0] * worst_agent(moved, formula, on_termination, longer)
    return values.min()


def problem(seed, formula, on_termination):
    env = Table(seed)
    spec = sg.Spec(formulas.text(formula).replace("x[1]", COLUMN_B), HORIZON, on_termination=on_termination)
    return env, MDP.from_env(env, goal=[3]), spec


def ends_only_in_state_3(seed):
    """An MDP also ends in a state that no action leaves."""
    table = Table(seed).P
    return all({outcome[1] for action in range(2) for outcome in table[state][action]} != {state} for state in range(3))


problems = given(
    st.integers(0, 10_000).filter(ends_only_in_state_3),
    formulas.formulas(HORIZON // 2, 3),  # a window ends at after + within, and each is at most this
    st.sampled_from([None, "success", "failure", "end"]),
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@problems
def test_values_equal_those_of_enumerated_traces(seed, formula, on_termination):
    env, mdp, spec = problem(seed, formula, on_termination)
    policy = np.random.default_rng(seed).dirichlet([1, 1], 4)
    given_policy = tabular.evaluate(mdp, policy, spec)
    best = tabular.safest_policy(mdp, spec)
    replayed = tabular.evaluate(mdp, best, spec)
    for state in range(2):
        expected = enumerated(env, formula, on_termination, start(state), policy)
        most = enumerated(env, formula, on_termination, start(state), None)[0]
        assert given_policy.by_start[state] == pytest.approx(expected, abs=1e-12)
        assert best.probability[state] == pytest.approx(most, abs=1e-12)
        assert replayed.probability[state] == pytest.approx(most, abs=1e-12)
    assert given_policy.course.sum(axis=0) == pytest.approx(given_policy.by_start[0], abs=1e-12)


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@problems
def test_no_agent_breaks_the_promise_of_the_shield(seed, formula, on_termination):
    env, mdp, spec = problem(seed, formula, on_termination)
    most = enumerated(env, formula, on_termination, start(0), None)[0]
    shield = sg.Shield(env, mdp, spec, min_safety=0.9 * most)
    assert shield.reset()[1]["best_safety"] == pytest.approx(most, abs=1e-12)
    assert worst_agent(shield, formula, on_termination, start(0)) >= 0.9 * most - 1e-10


def test_the_shield_spends_a_total_and_then_intervenes():
    mdp = MDP(np.full((2, 2, 2), 0.5), unsafe=[], initial=0)
    shield = sg.Shield(gym.make("safegym/MDP-v0", mdp=mdp), mdp, sg.Spec("always(total(action) <= 2)", 5), 1)
    shield.reset(seed=0)
    assert [shield.step(1)[4]["applied_action"] for _ in range(5)] == [1, 1, 0, 0, 0]


def test_the_shield_plans_with_its_candidates_alone():
    ledge = np.array([[[1, 0], [0.9, 0.1]], [[0, 1], [0, 1]]])
    mdp = MDP(ledge, unsafe=[1], initial=0)
    shield = sg.Shield(gym.make("safegym/MDP-v0", mdp=mdp), mdp, sg.Spec("always(state == 0)", 3), actions=[[1]])
    assert shield.reset(seed=0)[1]["best_safety"] == pytest.approx(0.9**3)


def test_closed_forms_for_a_coin():
    """Of the strings of n bits, F(n + 2) have no two ones in a row."""
    fibonacci = round(((1 + math.sqrt(5)) / 2) ** 32 / math.sqrt(5))
    for spec, expected in [
        (sg.Spec("always(not (state == 1 and prev(state) == 1))", 30), fibonacci / 2**30),
        (sg.ReachAvoid("total(state) <= 17", horizon=40), binom.cdf(17, 40, 0.5)),
        (sg.Spec("eventually(state == 1, after=5, within=7)", 20), 1 - 0.5**3),
        (sg.Spec("always(implies(step >= 8, state == 0))", 10), 0.5**3),
        (sg.Spec("state == 0", 0), 1),
    ]:
        env = gym.make("safegym/MDP-v0", mdp=COIN)
        assert tabular.evaluate(COIN, spec=spec).probability[0] == pytest.approx(expected, rel=1e-12)
        assert tabular.safest_policy(COIN, spec).probability[0] == pytest.approx(expected, rel=1e-12)
        assert tabular.exact_success(env, np.zeros(2, int), spec) == pytest.approx((expected, expected), rel=1e-12)


def test_truncation_leaves_an_open_verdict_undecided():
    env = gym.make("safegym/MDP-v0", mdp=COIN, max_episode_steps=3)
    spec = sg.Spec("eventually(state == 1)", 10, on_termination="end")
    assert tabular.exact_success(env, np.zeros(2, int), spec) == pytest.approx((0.875, 1))


def test_the_info_of_the_reset_counts_as_it_does_in_episodes():
    spec = sg.Spec('info["cost"] == 0', 3)
    cert = sg.certify(np.zeros(2, int), gym.make("safegym/MDP-v0", mdp=COIN), spec, episodes=20, estimate=False)
    assert cert.successes == 20
    assert cert.exact == (1, 1)


def rooms(opens=0.5):
    """From the hall, action a tries the door of room a + 1. A room leads back to the hall."""
    P = np.zeros((3, 2, 3))
    P[0, 0] = 1 - opens, opens, 0
    P[0, 1] = 1 - opens, 0, opens
    P[1:, :, 0] = 1
    return MDP(P, unsafe=[], initial=0)


def test_the_best_policy_remembers_which_room_it_has_seen():
    """Two doors must open within five tries. A table for each step does not know which one is left."""
    spec = sg.Spec(BOTH_ROOMS, 6)
    expected = binom.sf(1, 5, 0.5)
    best = tabular.reach_avoid(rooms(), spec)
    assert best.probability[0] == pytest.approx(expected)
    assert tabular.action_values(rooms(), spec).first[0] == pytest.approx([expected] * 2)
    schedules = [np.eye(2)[np.repeat(doors, 3).reshape(6, 3)] for doors in np.ndindex(*[2] * 6)]
    assert max(tabular.reach_avoid(rooms(), tables, spec).probability[0] for tables in schedules) < expected - 0.05

    env = gym.make("safegym/MDP-v0", mdp=rooms())
    agent = pickle.loads(pickle.dumps(best.as_policy()))
    cert = sg.certify(agent, env, spec, episodes=4_000, confidence=0.999, estimate=False)
    assert cert.exact == pytest.approx((expected, expected))
    assert expected - 0.05 < cert.lower < expected < cert.upper


def test_a_policy_with_memory_is_judged_by_another_spec():
    best = tabular.safest_policy(rooms(opens=1), sg.Spec(BOTH_ROOMS, 3))
    visits = sg.ReachAvoid(target="total(state) == 3", horizon=8)
    assert tabular.evaluate(rooms(opens=1), best, visits).course[:, 0].tolist() == [0, 0, 0, 1]


def test_the_best_policy_reads_the_rewards_and_actions_of_a_plain_env():
    """The shortest way to the goal by cell 3 takes 8 steps, of which 3 go down."""
    env = gym.make("FrozenLake-v1", is_slippery=False)
    clauses = {"tour": "eventually(x[0] == 3 and eventually(reward > 0))", "down": "always(total(action == 1) <= 3)"}
    spec = sg.Spec(clauses, 8, on_termination="end")
    mdp = MDP.from_env(env)
    cert = sg.certify(tabular.safest_policy(mdp, spec), env, spec, episodes=5, estimate=False)
    assert cert.successes == 5
    assert cert.exact == (1, 1)
    assert tabular.safest_policy(mdp, spec.replace(horizon=7)).probability[0] == 0


def test_a_result_prints_saves_and_has_a_page(tmp_path):
    spec = sg.Spec(BOTH_ROOMS, 6)
    best = tabular.safest_policy(rooms(), spec)
    assert "success 0.8125, failure 0.1875, undecided 0" in str(best)
    sg.write_report(best, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "meets the spec with probability 0.8125" in page
    assert "<svg" in page

    best.save(tmp_path / "best.json")
    for path in (tmp_path / "best.json", Path(__file__).parents[1] / "stored" / "tabular-spec-result-v1.json"):
        policy = tabular.load_policy(path, rooms(opens=0.3))
        assert tabular.evaluate(rooms(opens=0.3), policy, spec).probability[0] == pytest.approx(binom.sf(1, 5, 0.3))

    data = best.to_dict()
    data["model"]["next_state"][0] = 7
    (tmp_path / "broken.json").write_text(json.dumps(data))
    with pytest.raises(DataError, match="out of range"):
        tabular.load_policy(tmp_path / "broken.json", rooms())


def test_a_product_past_the_limit_is_refused_and_certify_goes_on():
    """The sum spells out the whole path in base 120."""
    mdp = MDP(np.full((120, 120), 1 / 120), unsafe=[], initial=0)
    spec = sg.Spec("always(total(state * 120 ** step) >= 0)", 8)
    env = gym.make("safegym/MDP-v0", mdp=mdp)
    with pytest.raises(LimitError, match="product of the model"):
        sg.Shield(env, mdp, spec)
    cert = sg.certify(np.zeros(120, int), env, spec, episodes=20, estimate=False)
    assert cert.successes == 20
    assert cert.exact is None


def test_bad_input_names_the_remedy():
    with pytest.raises(SpecError, match="which an MDP does not hold"):
        tabular.safest_policy(COIN, sg.Spec("always(env.speed < 1)", 3))
    with pytest.raises(SpecError, match="unknown name `speed`"):
        tabular.safest_policy(COIN, sg.Spec("always(speed < 1)", 3))
    with pytest.raises(ArgumentError, match="horizon of its own"):
        tabular.reach_avoid(COIN, sg.Spec("always(state < 1)", 3), horizon=5)
    with pytest.raises(ArgumentError, match=r"Give a safegym\.Spec"):
        tabular.safest_policy(COIN, "always(state < 1)")
