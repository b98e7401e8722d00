"""The linear environments and their controllers, against closed forms and the published results of SReachTools."""

import math

import gymnasium as gym
import numpy as np
import pytest
from scipy import integrate

import safegym as sg
from safegym.envs.controllers import lqr, open_loop

INTEGRATOR = "safegym/Integrator-v0"
CWH = "safegym/CWH-v0"


def zero_policy(states):
    return np.zeros(len(states))


def success_rate(policy, env, spec=None, episodes=200_000, **options):
    cert = sg.certify(policy, env, spec, episodes=episodes, estimate=False, n_jobs=1, **options)
    return cert.successes / cert.episodes


@pytest.mark.parametrize(
    ("start", "published"), [((0.5, 0.5), 0.7507), ((0.8, 0), 0.8346), ((0, 0.8), 0.8371), ((-0.9, 0.9), 0.6199)]
)
def test_double_integrator(start, published):
    assert success_rate(zero_policy, INTEGRATOR, starts=start) == pytest.approx(published, abs=0.004)


def test_cwh_open_loop():
    start = [-0.75, -0.75, 0, 0]
    controller = open_loop(CWH, start)
    assert controller.bound == pytest.approx(0.8659, abs=1e-4)
    assert np.abs(controller.inputs).max() <= 0.1
    assert success_rate(controller, CWH, starts=start) == pytest.approx(0.866, abs=0.003)


def test_cwh_under_unsaturated_lqr():
    spec = sg.ReachAvoid("True", "abs(z1) <= 0.05 and abs(z2) <= 0.05", 23, "terminal")
    options = {"starts": [-10, 10, 0, 0], "env_kwargs": {"max_input": np.inf}}
    assert success_rate(lqr(CWH, state_cost=0.01), CWH, spec, 100_000, **options) == pytest.approx(0.8623, abs=0.004)


def test_cwh_steps_solve_the_differential_equation():
    rate = 1.0251339e-3
    start = [-3.0, 2.0, 0.01, -0.02]
    thrust = [0.1, -0.05]

    def flow(time, z):
        return [*z[2:], 3 * rate**2 * z[0] + 2 * rate * z[3] + thrust[0] / 300, -2 * rate * z[2] + thrust[1] / 300]

    env = gym.make(CWH, variances=[0] * 4)
    env.reset(options={"state": start})
    expected = integrate.solve_ivp(flow, (0, 20), start, rtol=1e-11, atol=1e-13).y[:, -1]
    assert env.step(np.array([7.0, -0.05]))[0] == pytest.approx(expected, abs=1e-9)  # the thrust saturates


@pytest.mark.parametrize("dim", [1, 3, 40])
def test_integrator_matrices(dim):
    A = [[0.25 ** (j - i) / math.factorial(j - i) if j >= i else 0 for j in range(dim)] for i in range(dim)]
    B = [0.25 ** (dim - i) / math.factorial(dim - i) for i in range(dim)]
    env = gym.make(INTEGRATOR, dim=dim, variance=0)
    state, _ = env.reset(seed=0)
    assert env.step(np.array([0.5]))[0] == pytest.approx(np.dot(A, state) + 0.5 * np.array(B), abs=1e-14)


def test_a_huge_integrator_stays_sparse():
    assert gym.make(INTEGRATOR, dim=100_000).unwrapped.system.A.nnz < 20 * 100_000


@pytest.mark.parametrize(
    ("kwargs", "mean", "variance"),
    [
        ({}, 0, 0.01),
        ({"noise": "Beta"}, 0.5, 0.05),
        ({"noise": "exponential"}, 2, 4),
        ({"noise": "exponential", "rate": 2, "scale": 3, "shift": -1}, 0.5, 2.25),
    ],
)
def test_noise_moments(kwargs, mean, variance):
    log = sg.collect(INTEGRATOR, zero_policy, 40_000, starts=[0, 0], episode_length=1, env_kwargs=kwargs)
    assert log.next_states.mean() == pytest.approx(mean, abs=0.02 * variance**0.5)
    assert log.next_states.var() == pytest.approx(variance, rel=0.04)
