"""``estimate_risk`` against exact answers, and what it says where it cannot answer."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import safegym as sg
from safegym.errors import EnvError
from safegym.search.generator import Cursor, TapeGenerator
from safegym.search.tape import Tape
from tests.oracles import rare
from tests.oracles.rare import Chain, rest

LINE = {"env_kwargs": {"dim": 1}, "starts": [0.0], "n_jobs": 1}
"""With no action, x_k is normal with a variance of 0.01 k."""
INTEGRATOR = "safegym/Integrator-v0"


def is_near(risk, truth):
    return truth / 2 <= risk.probability <= 2 * truth and risk.low <= truth <= risk.high <= 10 * risk.low


@pytest.mark.parametrize(("name", "target"), [("docking", 1e-9), ("two_ways", 1e-8), ("queue", 1e-7)])
def test_it_is_within_a_factor_of_two(name, target):
    arguments, options, truth = rare.SYSTEMS[name](target)
    risk = sg.estimate_risk(*arguments, **options, n_jobs=1)
    assert is_near(risk, truth)
    assert risk.episodes <= 40_000
    assert truth <= risk.bound < 2e-3


def test_a_plain_env_with_no_margin_is_led_by_its_extremes():
    class Ending(Chain):
        def step(self, action):
            state, *_ = super().step(action)
            return state, 0.0, abs(self.x) > 0.5, False, {}

    risk = sg.estimate_risk(rest, Ending, sg.ReachAvoid("not terminated", horizon=4), episodes=6000, n_jobs=1)
    assert risk.guide == "extremes"
    assert is_near(risk, rare.chain_risk(Chain.mean, stats.norm(0, 0.1).sf, -0.5, 0.5, 4))


def sampler(count, rng):
    return rng.normal(0, 1, (count, 1))


STILL = {"dim": 1, "variance": 0, "period": 1, "max_input": np.inf}


@pytest.mark.parametrize(
    ("agent", "options", "word"),
    [
        (np.negative, {"sensor_noise": 1}, "sensor noise"),
        (rest, {"action_noise": 1}, "action noise"),
        (rest, {"vary": {"shift": stats.norm()}}, "shift = "),
        (rest, {"starts": sampler}, "start"),
    ],
)
def test_every_source_of_randomness_is_steered_and_named(agent, options, word):
    spec = sg.ReachAvoid("True", "x[0] < 4.5", horizon=1, hitting="terminal")
    options = {"env_kwargs": STILL, "starts": [0.0], "episodes": 15_000, "n_jobs": 1, **options}
    risk = sg.estimate_risk(agent, INTEGRATOR, spec, **options)
    assert 0.5 <= risk.probability / stats.norm.sf(4.5) <= 2
    assert word in risk.failures[0].unusual[0]
    assert np.array_equal(sg.replay(risk.failures[0]).states, risk.failures[0].states)


def test_a_sampling_policy_is_steered():
    """The table goes right with probability 0.1, and the hole is five moves to the right."""
    table = np.tile([0.9, 0, 0.1, 0], (7, 1))
    options = {"env_kwargs": {"desc": ["SFFFFHG"], "is_slippery": False}, "episodes": 3000, "n_jobs": 1}
    risk = sg.estimate_risk(table, "FrozenLake-v1", sg.ReachAvoid("not terminated", horizon=5), **options)
    assert risk.guide == "safety function"
    assert is_near(risk, 1e-5)


def test_batched_cart_pole_has_the_starts_of_the_plain_one():
    """The position and the speed are uniform within 0.05, so x_1 = x + 0.02 v has a corner of known area."""
    spec = sg.ReachAvoid("x[0] <= 0.0509", horizon=1)
    risk = sg.estimate_risk(lambda x: x[:, 2] > 0, "CartPole-v1", spec, episodes=6000, n_jobs=1)
    assert is_near(risk, 1e-4**2 / (2 * 0.02) / 0.1**2)


def test_a_misleading_margin_gives_no_small_number_and_a_score_mends_it():
    """Its margin falls towards 0.1 as x falls, and it fails only if x is 4 deviations high."""
    spec = sg.ReachAvoid("True", "(0.1 + exp(x[0])) * (x[0] < 0.4) > 0.05", horizon=1, hitting="terminal")
    risk = sg.estimate_risk(rest, INTEGRATOR, spec, episodes=4000, **LINE)
    assert (risk.probability, risk.low, risk.high) == (None, 0, risk.bound)
    assert risk.bound > stats.norm.sf(4)
    assert "No estimate" in str(risk)
    mended = sg.estimate_risk(rest, INTEGRATOR, spec, episodes=15_000, score=lambda x: 0.4 - x[:, 0], **LINE)
    assert is_near(mended, stats.norm.sf(4))


def test_levels_that_stall_say_so():
    spec = sg.ReachAvoid("x[0] < 9", horizon=1)
    risk = sg.estimate_risk(rest, INTEGRATOR, spec, episodes=2000, score=lambda x: np.ones(len(x)), **LINE)
    assert risk.probability is None
    assert "stalled" in risk.notes[0]


def test_common_failures_are_counted():
    risk = sg.estimate_risk(rest, INTEGRATOR, sg.ReachAvoid("x[0] < 0.1", horizon=1), episodes=10_000, **LINE)
    assert risk.plain_episodes == 9998
    assert risk.low <= stats.norm.sf(1) <= risk.high < risk.low + 0.03


class Global(Chain):
    def step(self, action):
        self.x += np.random.normal()
        return super().step(action)


class Private(Chain):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.gusts = np.random.default_rng(seed)
        return super().reset(seed=seed)


@pytest.mark.parametrize(("env", "name"), [(Global, "np.random"), (Private, "gusts")])
def test_an_env_with_another_generator_is_refused_by_name(env, name):
    with pytest.raises(EnvError, match=name):
        sg.estimate_risk(rest, env, sg.ReachAvoid("x[0] < 9", horizon=2))


class RareGust(Chain):
    def step(self, action):
        if self.x > 0.2:
            self.x += random.gauss(0, 1)
        return super().step(action)


def test_the_draws_of_another_thread_are_not_blamed_on_the_env(request):
    spec = sg.ReachAvoid("x[0] < 0.4", horizon=3)
    alone = sg.estimate_risk(rest, Chain, spec, episodes=4000)
    request.getfixturevalue("drawing_thread")
    assert sg.estimate_risk(rest, Chain, spec, episodes=4000).probability == alone.probability
    with pytest.raises(EnvError, match="Python's random"):
        sg.estimate_risk(rest, RareGust, spec, episodes=4000)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        *(
            (name, ())
            for name in ("random", "standard_normal", "standard_exponential", "gumbel", "laplace", "logistic")
        ),
        *((name, (2.5,)) for name in ("chisquare", "exponential", "poisson", "rayleigh", "standard_t", "weibull")),
        *((name, (2, 5)) for name in ("beta", "gamma", "integers", "lognormal", "normal", "uniform")),
        ("binomial", (9, 0.3)),
        ("geometric", (0.3,)),
        ("triangular", (1, 2, 5)),
        ("choice", ([1, 5, 9], 4000, True, [0.2, 0.1, 0.7])),
        ("pareto", (3,)),
    ],
)
def test_the_tapes_generator_has_numpys_distributions(method, arguments):
    taped = TapeGenerator(Cursor(Tape(1), 1, np.random.default_rng(0)), "env")
    size = {} if method == "choice" else {"size": 4000}
    ours, numpys = (getattr(rng, method)(*arguments, **size) for rng in (taped, np.random.default_rng(1)))
    assert ours.dtype == numpys.dtype
    assert stats.ks_2samp(ours, numpys, method="asymp").pvalue > 0.001


def test_workers_give_the_same_estimate():
    spec = sg.ReachAvoid("x[0] < 0.4", horizon=1)
    alone = sg.estimate_risk(rest, INTEGRATOR, spec, episodes=2000, **LINE)
    with ThreadPoolExecutor(2) as executor:
        spread = sg.estimate_risk(rest, INTEGRATOR, spec, episodes=2000, **LINE | {"n_jobs": None}, executor=executor)
    assert (spread.probability, spread.failures[0].episode) == (alone.probability, alone.failures[0].episode)


def test_the_command_writes_a_page_and_a_file_whose_failures_replay(command, tmp_path):
    arguments = ["numpy:negative", "--env", INTEGRATOR, "--env-kwargs", "dim=1", "--start", 0, "--episodes", 3000]
    files = ["--json", tmp_path / "risk.json", "--report", tmp_path / "risk.html"]
    run = command("risk", *arguments, "--require", "low: always(x[0] < 0.5)", "--horizon", 3, *files)
    assert (run.status, run.out[:9]) == (0, "ESTIMATE:")
    assert "probability of at most that" in (tmp_path / "risk.html").read_text()
    assert "violated: low" in command("replay", tmp_path / "risk.json", "--agent", "numpy:negative").out


def test_a_stored_estimate_opens_and_replays():
    risk = sg.Risk.load(Path(__file__).parents[1] / "stored" / "risk-v1.json")
    assert np.array_equal(sg.replay(risk, agent=rest).states, risk.failures[0].states)


def test_episodes_that_are_all_alike_say_so():
    risk = sg.estimate_risk(
        rest, INTEGRATOR, sg.ReachAvoid("x[0] < 1", horizon=2), episodes=1000, **LINE | {"env_kwargs": STILL}
    )
    assert risk.probability is None
    assert "nothing to steer" in risk.notes[0]
