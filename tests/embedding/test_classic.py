"""Classic against a direct transcription of the thesis's Algorithms 1 to 3."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import safegym as sg
from benchmarks.embedding_integrator import GRID, SPECS, no_input, thesis_log


def thesis(log, states, hitting, sigma, regularization, options):
    points = np.hstack([log.states, log.actions])
    size = len(log)
    inverse = np.linalg.inv(
        np.exp(-cdist(points, points, "sqeuclidean") / (2 * sigma**2)) + regularization * size * np.eye(size)
    )

    def expect(x, u, values):
        beta = np.exp(-cdist(np.hstack([x, u]), points, "sqeuclidean") / (2 * sigma**2)) @ inverse
        return beta @ values / np.abs(beta).sum(axis=1)

    def within(x, radius):
        return np.abs(x).max(axis=1) <= radius

    values = within(log.next_states, 1 if hitting == "terminal" else 0.5) * 1.0
    for x in (log.next_states, log.next_states, states):
        values = within(x, 1) * np.max([expect(x, option(x), values) for option in options], axis=0)
        values = np.where(within(x, 0.5) & (hitting == "first"), 1, values)
    return values.clip(0, 1)


@pytest.mark.parametrize("hitting", SPECS)
@pytest.mark.parametrize(("sigma", "regularization"), [(0.1, 1.0), (0.03, 1.0), (0.3, 1e-5)])
def test_it_follows_the_thesis(hitting, sigma, regularization):
    def policy(x):
        return -0.5 * x[:, 1:]

    log = thesis_log(400, policy=None)
    states = GRID[::9]
    safety = sg.fit(log, method=sg.Classic(sigma, regularization)).evaluate(policy, SPECS[hitting])
    assert safety(states) == pytest.approx(thesis(log, states, hitting, sigma, regularization, [policy]), abs=1e-5)


def test_its_maximal_policy_follows_the_thesis():
    log = thesis_log(400, policy=None)
    states = GRID[::50]
    inputs = [-1.0, 0.0, 1.0]
    best = sg.fit(log, method=sg.Classic()).maximize(SPECS["terminal"], actions=inputs)
    expected = thesis(log, states, "terminal", 0.1, 1.0, [lambda x, u=u: no_input(x) + u for u in inputs])
    assert best.safety(states) == pytest.approx(expected, abs=1e-5)
    chosen = np.searchsorted(inputs, best.policy(states)[:, 0])
    assert best.action_values(states)[np.arange(len(states)), chosen] == pytest.approx(expected, abs=1e-5)


def test_where_every_kernel_value_underflows_it_does_not_know():
    safety = sg.fit(thesis_log(100, dim=500), method=sg.Classic()).evaluate(no_input, SPECS["terminal"])
    assert (safety(np.zeros(500))[0], safety.unknown(np.zeros(500))[0]) == (0, 1)
