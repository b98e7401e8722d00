"""The bounds on a tail's mean, against closed forms."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from safegym.stats.tails import tail_lower, tail_mean, tail_upper
from tests.oracles.tails import DISTRIBUTIONS, Atoms, staged


def bounds(sample, tail, alpha=0.05, planned=None):
    values, counts = staged(np.asarray(sample, float))
    options = {"tail": tail, "alpha": alpha, "planned": planned or len(sample)}
    return tail_lower(values, counts, **options), tail_upper(values, counts, **options)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_coverage(name):
    rng = np.random.default_rng(0)
    truth = DISTRIBUTIONS[name].lowest(0.1)
    found = np.array([bounds(DISTRIBUTIONS[name].draw(rng, 300), 0.1, alpha=0.1) for _ in range(20)])
    assert (found[:, 0] > truth).sum() <= 2
    assert (found[:, 1] < truth).sum() <= 2


@pytest.mark.parametrize(("crash", "tail"), [(0.15, 0.5), (0.5, 0.4), (0.2, 1)])
def test_the_exact_chance_of_ever_being_wrong_is_at_most_alpha(crash, tail):
    """Over every sequence of 6 outcomes, with the bounds read after each, as by a run that may stop at any time."""
    alpha = 0.5
    truth = Atoms((0.0, 1.0), (crash, 1 - crash)).lowest(tail)
    prefixes = [path for length in range(1, 7) for path in itertools.product((0, 1), repeat=length)]
    found = {prefix: bounds(prefix, tail, alpha, planned=6) for prefix in prefixes}
    too_high = 0.0
    too_low = 0.0
    for path in itertools.product((0, 1), repeat=6):
        probability = math.prod(1 - crash if outcome else crash for outcome in path)
        seen = [found[path[:length]] for length in range(1, 7)]
        too_high += probability * any(lower > truth for lower, _ in seen)
        too_low += probability * any(upper < truth for _, upper in seen)
    assert 0 < max(too_high, too_low) <= alpha


@pytest.mark.parametrize("tail", [0.01, 0.05, 1])
def test_a_clean_run_allows_for_an_unseen_catastrophe_and_little_more(tail):
    unseen = 1 - 0.05 ** (1 / 2000)
    lower, upper = bounds(np.ones(2000), tail)
    assert unseen / tail <= 1 - lower < 1.3 * unseen / tail
    assert upper == 1


def test_it_is_far_tighter_than_the_dkw_band():
    distribution = DISTRIBUTIONS["Beta(400, 100)"]
    sample = distribution.draw(np.random.default_rng(0), 2000)
    lower, upper = bounds(sample, 0.05)
    moved_to_zero = math.sqrt(math.log(20) / (2 * 2000)) / 0.05
    assert lower < distribution.lowest(0.05) < upper
    assert upper - lower < 0.1 * moved_to_zero * sample.min()


def test_the_sample_tail_counts_its_edge_in_part():
    assert tail_mean(np.array([1.0, 4.0, 9.0]), np.array([1, 2, 7]), 0.25) == pytest.approx((1 + 1.5 * 4) / 2.5)


@seed(0)
@settings(max_examples=40, deadline=None)
@given(
    st.dictionaries(st.integers(0, 64), st.integers(1, 1000), min_size=1, max_size=6),
    st.floats(1e-3, 1),
    st.integers(1, 3000),
    st.integers(0, 2**32 - 1),
)
def test_any_distribution_lies_between_bounds_that_almost_never_fail(weights, tail, size, stream):
    levels = sorted(weights)
    total = sum(weights.values())
    distribution = Atoms(tuple(level / 64 for level in levels), tuple(weights[level] / total for level in levels))
    sample = distribution.draw(np.random.default_rng(stream), size)
    lower, upper = bounds(sample, tail, alpha=1e-6)
    assert 0 <= lower <= distribution.lowest(tail) + 1e-12
    assert distribution.lowest(tail) - 1e-12 <= upper <= 1
