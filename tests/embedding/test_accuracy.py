"""Quick, seeded versions of the benchmark's rows."""

import numpy as np
import pytest

import safegym as sg
from benchmarks.embedding import CWH_START, OTHER_CONTROLLERS, cwh_log, cwh_problem, scores, starts_and_truth
from benchmarks.embedding_integrator import GRID, SPECS, gridded, no_input, thesis_log, wide_states, wide_truth
from benchmarks.embedding_systems import SYSTEMS

PUBLISHED = {(0.5, 0.5): 0.7507, (0.8, 0): 0.8346, (0, 0.8): 0.8371, (-0.9, 0.9): 0.6199}


def test_the_gridded_truth_gives_the_published_values():
    assert gridded(list(PUBLISHED)) == pytest.approx(list(PUBLISHED.values()), abs=0.002)


@pytest.mark.parametrize("hitting", SPECS)
def test_double_integrator_has_a_fifth_of_the_thesis_error(hitting):
    truth = gridded(GRID, hitting)
    errors = []
    for seed in range(4):
        models = (sg.fit(thesis_log(seed=seed), method=method) for method in (None, sg.Classic()))
        errors.append([np.abs(m.evaluate(no_input, SPECS[hitting])(GRID) - truth).mean() for m in models])
    default, classic = np.mean(errors, axis=0)
    assert default < classic / 5


@pytest.mark.parametrize("noise", ["beta", "exponential"])
def test_skewed_and_uncentred_noise(noise):
    safety = sg.fit(thesis_log(noise=noise)).evaluate(no_input, SPECS["first"])
    assert np.abs(safety(GRID[::5]) - gridded(GRID[::5], "first", noise)).mean() < 0.015


@pytest.mark.parametrize("name", SYSTEMS)
def test_long_horizons_from_another_policys_log(name):
    system = SYSTEMS[name]
    starts, truth = starts_and_truth(system, count=60, paths=600)
    models = (sg.fit(system.log(20_000, seed)) for seed in (1, 2))
    results = [scores(m.evaluate(system.policy, system.spec, quick=True), starts, truth) for m in models]
    error, held, width, unknown = np.mean(results, axis=0)
    # The truth here has its own error of about 0.015, and a quick estimate has a fifth of the paths.
    assert error < (0.06 if name == "glider" else 0.04)  # the glider varies most from log to log
    assert held >= 0.9
    assert width < 0.25
    assert unknown < 0.01


def test_the_misfit_of_a_quiet_column_does_not_leak_into_a_noisy_one():
    """This log's misfit in the climb rate passes for hidden state. With no memory, the error is about 0.07."""
    system = SYSTEMS["glider"]
    model = sg.fit(system.log(20_000, 2), seed=2)
    starts, truth = starts_and_truth(system, count=60, paths=600)
    assert "memory" in str(model)
    assert scores(model.evaluate(system.policy, system.spec, quick=True), starts, truth)[0] < 0.12


@pytest.mark.parametrize("name", ["pendulum", "ball"])
def test_long_horizons_from_a_short_log(name):
    system = SYSTEMS[name]
    starts, truth = starts_and_truth(system, count=60, paths=600)
    models = (sg.fit(system.log(2000, seed)) for seed in range(3))
    error, held, *_ = np.mean(
        [scores(m.evaluate(system.policy, system.spec, quick=True), starts, truth) for m in models], axis=0
    )
    assert error <= 0.06
    assert held >= 0.9


@pytest.mark.parametrize("name", OTHER_CONTROLLERS)
def test_a_log_of_one_controller_claims_nothing_false_of_another(name):
    system = SYSTEMS[name]
    other = OTHER_CONTROLLERS[name]
    model = sg.fit(system.log(20_000, 0, explore=0))
    own = scores(model.evaluate(system.policy, system.spec, quick=True), *starts_and_truth(system, count=60, paths=600))
    another = scores(model.evaluate(other, system.spec, quick=True), *starts_and_truth(system, other, 60, 300))
    assert own[0] < 0.04
    assert another[1] >= 0.9


def test_a_few_episodes_do_not_turn_a_small_unknown_share_into_success():
    system = SYSTEMS["pendulum"]
    safety = sg.fit(system.log(2000, 2, explore=0), seed=2).evaluate(system.policy, system.spec, quick=True)
    error, held, _, _ = scores(safety, *starts_and_truth(system, count=60, paths=600))
    assert error < 0.09
    assert held >= 0.9


def test_cwh_open_loop_at_the_published_start():
    assert sg.fit(cwh_log(0)).evaluate(*cwh_problem())(CWH_START) == pytest.approx([0.866], abs=0.03)


def test_a_thousand_dimensions():
    states = wide_states(1000, 10)
    truth = wide_truth(states)
    safety = sg.fit(thesis_log(dim=1000)).evaluate(no_input, SPECS["terminal"])
    assert truth.min() < 0.2 < 0.95 < truth.max()
    error, held, width, _ = scores(safety, states, truth)
    assert error < 0.05
    assert held >= 0.9
    assert width < 0.3


def test_where_cart_pole_terminates_is_learned():
    def wobbly(x):
        return (x @ [0.0, 0.0, 1.0, 0.015] > 0).astype(int)

    spec = sg.ReachAvoid("not terminated", horizon=150)
    fresh = sg.collect("CartPole-v1", wobbly, 200_000, episode_length=150, seed=1)
    episodes = fresh.episodes()[:-1]
    starts = fresh.states[[e[0] for e in episodes]]
    won = ~fresh.terminated[[e[-1] for e in episodes]]
    log = sg.collect("CartPole-v1", wobbly, 30_000, episode_length=150, explore=0.1)
    assert 0.3 < won.mean() < 0.95
    assert sg.fit(log).evaluate(wobbly, spec, quick=True)(starts).mean() == pytest.approx(won.mean(), abs=0.03)


def test_an_angle_given_as_cosine_and_sine_stays_on_its_circle():
    def pump(x):
        return np.clip(x[:, 2:], -2, 2)

    spec = sg.ReachAvoid("abs(x[2]) <= 7", horizon=30)
    fresh = sg.collect("Pendulum-v1", pump, 12_000, episode_length=30, seed=1)
    won = (np.abs(fresh.next_states[:, 2]) <= 7).reshape(-1, 30).all(axis=1)
    model = sg.fit(sg.collect("Pendulum-v1", pump, 10_000, episode_length=30, explore=0.3))
    assert 0.1 < won.mean() < 0.9
    assert np.abs(model.evaluate(pump, spec, quick=True)(fresh.states[::30]) - won).mean() < 0.05
