"""The map from episodes, and what a certificate says of why they fail."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import safegym as sg
from tests.oracles.toys import Hazard, Walk, idle

HORIZON = 40
NOISE = 0.03


class Rocket(gym.Env):
    """Column 3 of eight drifts with noise, and only its last value matters. The others are redrawn at each step."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (8,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 8)
        return self.x.copy(), {}

    def step(self, action):
        height = self.x[3] + self.np_random.normal(0, NOISE)
        self.x = self.np_random.uniform(-1, 1, 8)
        self.x[3] = height
        return self.x.copy(), 1.0, False, False, {}


LANDING = sg.ReachAvoid(target="x[3] > -0.4 and x[0] < 9", horizon=HORIZON, hitting="terminal")
STATES = np.random.default_rng(0).uniform(-1, 1, (500, 8))


def truth(step):
    return stats.norm.cdf((STATES[:, 3] + 0.4) / (NOISE * np.sqrt(HORIZON - step)))


@pytest.fixture(scope="module")
def cert():
    return sg.certify(idle, Rocket, LANDING, episodes=1000, n_jobs=1)


@pytest.mark.parametrize("step", [0, 11, 30])
def test_the_map_follows_the_closed_form_at_every_step(cert, step):
    low, high = cert.safety.interval(STATES, step)
    assert np.abs(cert.safety(STATES, step) - truth(step)).mean() < 0.05
    assert ((low - 1e-3 <= truth(step)) & (truth(step) <= high + 1e-3)).mean() >= 0.9


def test_its_mean_is_within_the_bounds_and_its_skill_is_that_of_fresh_episodes(cert):
    best = 1 - np.mean(truth(0) * (1 - truth(0))) / (truth(0).mean() * (1 - truth(0).mean()))
    assert cert.lower <= cert.estimate.mean <= cert.upper
    assert cert.estimate.agrees and cert.estimate.skill == pytest.approx(best, abs=0.08)


def test_it_has_no_answer_far_from_every_episode(cert):
    assert cert.safety.unknown(np.full((1, 8), 50.0)) == 1


def test_it_claims_no_skill_where_the_start_decides_nothing():
    cert = sg.certify(idle, Rocket, LANDING.replace(target="x[0] > -0.4", horizon=3), episodes=400, n_jobs=1)
    assert cert.estimate.skill < 0.03 and not cert.estimate.separators
    assert np.mean((cert.safety(STATES) - 0.7) ** 2) < 0.01


def test_a_few_episodes_check_nothing():
    cert = sg.certify(idle, Walk, sg.ReachAvoid("abs(x[0]) < 0.8", horizon=9), episodes=5)
    assert not cert.estimate.calibration and cert.estimate.skill is None
    assert "agree" not in str(cert)


def test_the_column_that_separates_is_named_with_its_rates(cert):
    (separator,) = cert.estimate.separators
    inside = cert.table().filter(cert.table()["x[3]"] > separator.low)
    assert (separator.column, separator.high) == ("x[3]", None) and separator.low == pytest.approx(-0.4, abs=0.2)
    assert (len(inside), (inside["outcome"] == "success").sum()) == (
        separator.episodes_inside,
        separator.successes_inside,
    )
    assert str(separator) in str(cert)


def test_the_part_of_the_target_that_was_missed_is_named(cert):
    assert {failure.reason for failure in cert.counterexamples} == {"target not reached, missing x[3] > -0.4"}


def test_the_table_has_a_row_for_each_episode(tmp_path):
    spec = sg.ReachAvoid("not terminated", horizon=5)
    options = {"episodes": 300, "estimate": False, "checkpoint": tmp_path / "run.npz"}
    first, resumed = (sg.certify(idle, Hazard(risk=0.1), spec, **options) for _ in range(2))
    table = first.table()
    failed = table.filter(table["outcome"] == "failure")
    assert table.columns == ["episode", "outcome", "step", "reason", "return", "margin", "x[0]", "x[1]"]
    assert table["episode"].to_list() == list(range(300)) and (table["return"] == table["step"]).all()
    assert failed["episode"][:20].to_list() == [failure.episode for failure in first.counterexamples]
    assert (len(failed), set(failed["reason"])) == (first.failures, {"violated: not terminated"})
    assert resumed.table().equals(table)


def test_a_log_whose_state_hides_a_timer_is_answered_by_its_own_episodes():
    class Timer(Walk):
        """Ends at step 30, if it started above 0. A Markov model spreads that risk over the steps."""

        def reset(self, **options):
            self.steps = 0
            return super().reset(**options)

        def step(self, action):
            self.steps += 1
            self.x = self.x + self.np_random.normal(0, 1e-3)
            return self.x, 0.0, bool(self.steps == 30 and self.x[0] > 0), False, {}

    log = sg.collect(Timer, idle, steps=9000, episode_length=30)
    found = sg.survey(log, idle, sg.ReachAvoid("not terminated", horizon=30), at=[[-0.5], [0.5]])
    assert found.value == pytest.approx([1, 0], abs=0.1)


def test_a_map_and_an_envelope_stored_in_version_2_open():
    """The file is of ``Rocket``'s last step alone, with a threshold of 0.9."""
    stored = sg.Certificate.load(Path(__file__).parents[1] / "stored" / "certificate-v2-map.json")
    chances = truth(HORIZON - 1)
    assert np.abs(stored.safety(STATES) - chances).mean() < 0.08
    assert chances[stored.envelope.contains(STATES)].mean() >= 0.9
    assert chances[stored.envelope.box.contains(STATES)].mean() >= 0.9


@pytest.mark.parametrize("episodes", [2, 5])
def test_a_few_episodes_that_end_alike_leave_the_interval_wide(episodes):
    certs = (sg.certify(idle, Rocket, LANDING, episodes=episodes, seed=seed, n_jobs=1) for seed in range(40))
    alike = next(cert for cert in certs if cert.successes in (0, episodes))
    assert alike.estimate.low <= 0.7 <= alike.estimate.high


def test_an_agent_with_memory_gets_a_map():
    class Counter:
        def reset(self):
            self.calls = 0

        def __call__(self, states):
            self.calls += 1
            return np.full(len(states), self.calls % 2)

    cert = sg.certify(Counter(), Rocket, LANDING, episodes=300, n_jobs=1)
    assert np.abs(cert.safety(STATES) - truth(0)).mean() < 0.12
