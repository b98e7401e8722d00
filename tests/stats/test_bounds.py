import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from safegym.stats.betting import anytime_lower, exceeds
from safegym.stats.binomial import clopper_pearson_lower, clopper_pearson_upper

counts = st.tuples(st.integers(0, 3000), st.integers(0, 3000))
risks = st.sampled_from([0.2, 0.05, 1e-4])


@given(counts, risks)
def test_clopper_pearson_inverts_the_binomial_tails(pair, alpha):
    k = pair[0]
    n = sum(pair)
    lower = clopper_pearson_lower(k, n, alpha)
    upper = clopper_pearson_upper(k, n, alpha)
    assert stats.binom.sf(k - 1, n, lower) == pytest.approx(alpha) if k else lower == 0
    assert stats.binom.cdf(k, n, upper) == pytest.approx(alpha) if k < n else upper == 1


@given(counts, risks)
def test_an_anytime_bound_is_no_tighter_than_the_fixed_one(pair, alpha):
    assert 0 <= anytime_lower([1, 0], pair, alpha) <= clopper_pearson_lower(pair[0], sum(pair), alpha) + 1e-12


def first_crossing(truth, threshold, most):
    """Exactly, by recursion over the number of failures: the chance of first passing the threshold at each n."""
    alive = np.array([1.0])
    probabilities = []
    for n in range(1, most + 1):
        alive = (np.append(alive * truth, 0) + np.append(0, alive * (1 - truth)))[:200]
        passed = exceeds(n - np.arange(len(alive)), np.full(len(alive), n), threshold, 0.05)
        probabilities.append(alive[passed].sum())
        alive[passed] = 0
    return np.array(probabilities)


@pytest.mark.parametrize(("threshold", "most"), [(0.99, 6000), (0.9, 1500), (0.5, 380)])
def test_reading_after_every_episode_errs_at_most_at_the_risk(threshold, most):
    assert 0.01 < first_crossing(threshold, threshold, most).sum() <= 0.05


def test_a_true_0999_is_certified_at_099_within_600_episodes_on_average():
    probabilities = first_crossing(0.999, 0.99, 6000)
    assert probabilities.sum() == pytest.approx(1, abs=1e-8)
    assert probabilities @ np.arange(1, 6001) <= 600


def test_the_bound_on_a_skewed_mean_covers():
    rng = np.random.default_rng(0)
    values = np.array([0, 0.3, 1])
    probabilities = np.array([0.03, 0.07, 0.9])
    bounds = np.array([anytime_lower(values, rng.multinomial(200, probabilities), 0.05) for _ in range(200)])
    assert np.mean(bounds > values @ probabilities) <= 0.05
    assert bounds.mean() > values @ probabilities - 0.08
