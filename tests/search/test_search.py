import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import safegym as sg
from safegym.search import session
from safegym.search.refusal import require_own_generator
from tests.oracles import rare
from tests.oracles.toys import Walk


class Drift(gym.Env):
    """Starts uniformly in [-1, 1]^3. x moves by 1 a step, y by z / 4, and noise is slight."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gym.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = np.array(options["state"]) if options else self.np_random.uniform(-1, 1, 3)
        return self.x, {}

    def step(self, action):
        self.x = self.x + np.array([1, self.x[2] / 4, 0]) + self.np_random.normal(0, 1e-4, 3)
        return self.x, 0.0, False, False, {}


ROCK = sg.ReachAvoid("abs(x[0] - 4.3) > 0.06 or abs(x[1] - 0.1) > 0.02", horizon=6)
"""x passes the rock with probability 0.12, and y has a density of at most 1/2: the risk is at most 0.0024."""


def idle(states):
    return np.zeros((len(states), 1))


def test_it_finds_a_pocket_inside_the_starts_five_times_sooner_than_chance():
    found = sg.find_failures(idle, Drift, ROCK, count=3)
    assert len(found) == 3 and found.episodes <= 3 / 0.0024 / 5
    for failure in found:
        assert np.abs(failure.start).max() <= 1 and (failure.states[0] == failure.start).all()
        assert abs(failure.end[0] - 4.3) <= 0.06 and abs(failure.end[1] - 0.1) <= 0.02
    assert "bounds nothing" in str(found)


def test_it_finds_failures_that_need_both_a_bad_start_and_bad_luck():
    risk = stats.norm.sf(1.1 - np.linspace(-1, 1, 2001), scale=0.1).mean()
    found = sg.find_failures(idle, Walk, sg.ReachAvoid("x[0] <= 1.1", horizon=1), count=10)
    assert len(found) == 10 and found.episodes <= 10 / risk / 5


def test_it_counts_every_episode_and_stays_within_the_given_starts(monkeypatch):
    began = []

    class Counted(Drift):
        def step(self, action):
            began.extend([self.x] * int(self.x[0] < 0))
            return super().step(action)

    def after_trials(*arguments):
        trial = require_own_generator(*arguments)
        began.clear()  # the trials with which any run checks an env
        return trial

    monkeypatch.setattr(session, "require_own_generator", after_trials)
    starts = sg.Box([-0.9, 0.5, 0], [-0.1, 1, 1])
    found = sg.find_failures(idle, Counted, ROCK, max_episodes=14, starts=starts)
    assert not found and found.episodes == 14 == len(began)
    assert (np.array(began) >= starts.low).all() and (np.array(began) <= starts.high).all()


def test_the_seed_fixes_it_and_it_shares_no_noise_with_a_certificate():
    arguments = idle, "safegym/Integrator-v0", sg.ReachAvoid("x[0] < 0.5", horizon=1)
    first, again, other = (sg.find_failures(*arguments, starts=[0.45, 1.0], seed=seed) for seed in (0, 0, 1))
    cert = sg.certify(*arguments, starts=[0.45, 1.0], episodes=5, estimate=False)
    ends = [{failure.end[0] for failure in found} for found in (first, again, other, cert.counterexamples)]
    assert ends[0] == ends[1] and len(ends[0] | ends[2] | ends[3]) == 15


def test_it_steers_the_starts_of_stock_envs():
    found = sg.find_failures(idle, "CartPole-v1", sg.ReachAvoid("not terminated", horizon=20), count=1)
    assert np.abs(found[0].start).max() <= 0.05 and found[0].reason == "violated: not terminated"
    angles = sg.Box([-0.2, -0.1], [0.2, 0.1])  # the observation is their cosine and sine
    found = sg.find_failures(idle, "Pendulum-v1", sg.ReachAvoid("x[0] > 0.9", horizon=9), starts=angles, count=1)
    assert np.cos(0.2) - 1e-6 <= found[0].start[0] and found[0].end[0] <= 0.9


def test_it_returns_to_the_risky_cell_of_a_finite_env():
    P = np.zeros((42, 1, 42))
    P[:40, 0, 41] = 1
    P[17, 0, 40:] = [0.5, 0.5]
    mdp = sg.tabular.MDP(P, unsafe=[40], goal=[41], initial=[1 / 40] * 40 + [0, 0])
    found = sg.find_failures(idle, "safegym/MDP-v0", env_kwargs={"mdp": mdp}, count=40)
    assert {failure.start[0] for failure in found} == {17} and found.episodes <= 40 * 80 / 10


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((idle, Drift, ROCK), {"count": 0}, "count is 0"),
        ((idle, Drift, ROCK), {"max_episodes": 1.5}, "max_episodes"),
        ((None, Drift, ROCK), {}, "agent is None"),
    ],
)
def test_bad_input_names_the_remedy(arguments, options, message):
    with pytest.raises(sg.SafeGymError, match=message):
        sg.find_failures(*arguments, **options)


def test_it_needs_no_way_to_set_a_state():
    scaled = (gym.wrappers.TransformObservation, {"func": lambda x: 5 * x, "observation_space": None})
    spec = sg.ReachAvoid("x[0] < 0.2495", horizon=1)  # one start in a thousand
    found = sg.find_failures(lambda x: x[:, 2] > 0, "CartPole-v1", spec, wrappers=scaled, count=1, max_episodes=100)
    assert found[0].end[0] >= 0.2495
    assert np.array_equal(sg.replay(found).states[-1], found[0].end)


def test_a_set_that_is_a_function_gets_a_distance():
    spec = sg.ReachAvoid(lambda x: np.hypot(x[:, 0] - 4.3, x[:, 1] - 0.1) > 0.02, horizon=6)  # a risk under 0.0007
    assert len(sg.find_failures(idle, Drift, spec, count=1, max_episodes=300)) == 1


@pytest.mark.parametrize("as_formula", [False, True])
def test_it_finds_a_failure_by_noise_of_one_in_a_million_within_twenty_episodes(as_formula):
    (agent, env, spec), options, _ = rare.integrator(1e-6)
    spec = sg.Spec(f"always({spec.safe})", horizon=spec.horizon) if as_formula else spec
    assert len(sg.find_failures(agent, env, spec, **options, count=1, max_episodes=20)) == 1


def test_half_of_a_long_search_is_plain_whatever_the_guide():
    """The score leads ever further to the left."""
    ends = []

    class Watched(rare.Chain):
        def step(self, action):
            result = super().step(action)
            ends.append(self.x)
            return result

    spec = sg.ReachAvoid("x[0] < 9", horizon=1)
    sg.find_failures(idle, Watched, spec, score=lambda x: np.exp(100 * x[:, 0]), max_episodes=412, n_jobs=1)
    # Of 200 plain episodes, 68% end within one deviation.
    assert (np.abs(ends) < 0.1).sum() >= stats.binom.ppf(0.001, 200, 0.68)


def test_a_score_may_raise_at_predicted_states():
    def score(states):
        if len(states) > 1:
            raise RuntimeError("These were never reached.")
        return -states[:, 0]

    assert not sg.find_failures(idle, rare.Chain, sg.ReachAvoid("x[0] < 9", horizon=2), score=score, max_episodes=3)
