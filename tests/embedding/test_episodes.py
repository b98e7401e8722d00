"""The regression on episodes, against a random walk whose probability of ending above 0 is a normal integral."""

import numpy as np
from scipy.special import ndtr

from safegym.embedding.episodes.windows import fit_windows
from safegym.rollouts.samples import Samples

STEPS = 10
SIGMA = 0.25


def walks(count, rng):
    """Samples, outcomes and each start's true probability. Two of the three columns only identify the episode."""
    starts = rng.uniform(-1, 1, (count, 3))
    paths = np.cumsum(rng.normal(0, SIGMA, (count, STEPS)), axis=1)
    states = np.repeat(starts[:, None], STEPS, axis=1)
    states[:, 1:, 0] += paths[:, :-1]
    rows = states.reshape(-1, 3)
    samples = Samples(np.repeat(np.arange(count), STEPS), np.tile(np.arange(STEPS), count), rows, rows[:, :0])
    return samples, starts[:, 0] + paths[:, -1] > 0, ndtr(starts[:, 0] / (SIGMA * np.sqrt(STEPS)))


def test_the_map_nears_the_closed_form_at_every_step():
    rng = np.random.default_rng(0)
    samples, success, _ = walks(1500, rng)
    windows, _ = fit_windows(samples, success, rng)
    for window in windows:
        states = samples.states[samples.steps == window.first_step]
        truth = ndtr(states[:, 0] / (SIGMA * np.sqrt(STEPS - window.first_step)))
        assert np.abs(window(states, window.first_step) - truth).mean() < 0.05


def test_a_held_out_estimate_knows_nothing_of_its_own_episodes_luck():
    """With returns that all folds share, this covariance is 0.005, and the score looks 0.01 better than it is."""
    covariances = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        samples, success, truth = walks(250, rng)
        _, held_out = fit_windows(samples, success, rng)
        covariances.append(np.mean((held_out - truth) * (success - truth)))
    assert np.mean(covariances) < 0.002
