"""Tightness and coverage of the bounds on a mean and on a tail: python -m benchmarks.tails."""

import argparse
import time

import numpy as np
from scipy import stats

import safegym as sg
from safegym.stats.betting import anytime_lower
from safegym.stats.tails import tail_lower, tail_upper
from tests.oracles.tails import DISTRIBUTIONS, staged

ALPHA = 0.05


def band_lower(sample, tail, heights):
    """The CVaR of the worst distribution whose CDF is at most ``heights[i]`` below order statistic i."""
    reached = np.minimum(np.append(heights, 1) / tail, 1)
    return np.diff(reached, prepend=0) @ np.append(0, np.sort(sample))


def dkw_lower(sample, tail):
    """Thomas and Learned-Miller (2019), which is Anderson's bound where the tail is 1."""
    size = len(sample)
    return band_lower(sample, tail, np.arange(size) / size + np.sqrt(np.log(1 / ALPHA) / (2 * size)))


def dkw_upper(sample, tail):
    size = len(sample)
    heights = np.arange(1, size + 1) / size - np.sqrt(np.log(1 / ALPHA) / (2 * size))
    reached = np.clip(np.append(heights, 1) / tail, 0, 1)
    return np.diff(reached, prepend=0) @ np.append(np.sort(sample), 1)


def order_statistic_heights(size, tail):
    """A one-sided Berk-Jones band over the tail's ranks, calibrated on 4,000 simulated samples."""
    ranks = np.arange(1, int(np.ceil(tail * size)) + 1)
    rng = np.random.default_rng(0)
    least = []
    for _ in range(4000):
        uniform = np.sort(rng.random(size))[: len(ranks)]
        least.append(stats.beta.sf(uniform, ranks, size + 1 - ranks).min())
    heights = np.ones(size)
    heights[: len(ranks)] = stats.beta.isf(np.quantile(least, ALPHA), ranks, size + 1 - ranks)
    return heights


def table(tail, size, repeats):
    peer = "Mixture of stakes" if tail == 1 else "Berk-Jones"
    heights = None if tail == 1 else order_statistic_heights(size, tail)
    print(f"\nTail {tail:g}, {size:,} episodes, {repeats} samples: mean distance from the truth, in % of the range\n")
    print(f"| Totals | Lower: safegym | DKW | {peer} | Upper: safegym | DKW | Wrong: lower | upper |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, distribution in DISTRIBUTIONS.items():
        rng = np.random.default_rng(1)
        rows = []
        for _ in range(repeats):
            sample = distribution.draw(rng, size)
            values, counts = staged(sample)
            options = {"tail": tail, "alpha": ALPHA, "planned": size}
            other = anytime_lower(values, counts.sum(axis=0), ALPHA) if tail == 1 else band_lower(sample, tail, heights)
            lowers = [tail_lower(values, counts, **options), dkw_lower(sample, tail), other]
            rows.append([*lowers, tail_upper(values, counts, **options), dkw_upper(sample, tail)])
        gaps = (np.array(rows) - distribution.lowest(tail)) * [-1, -1, -1, 1, 1]
        cells = [f"{100 * gap:.2f}" for gap in gaps.mean(axis=0)]
        cells += [f"{share:.1%}" for share in (gaps[:, [0, 3]] < -1e-12).mean(axis=0)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def brake(states):
    return -states.sum(axis=1)


def times(sizes):
    print("\n| Episodes | Mean | Tail of 0.05 |\n|--:|--:|--:|")
    options = {"horizon": 10, "minimum": -100, "maximum": 100, "at_least": -20, "n_jobs": 1}
    sg.certify_mean(brake, "safegym/Integrator-v0", "position", episodes=10, **options)
    for size in sizes:
        cells = []
        for tail in (None, 0.05):
            start = time.perf_counter()
            sg.certify_mean(brake, "safegym/Integrator-v0", "position", episodes=size, tail=tail, **options)
            cells.append(f"{time.perf_counter() - start:.2f} s")
        print(f"| {size:,} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    table(0.05, 1000, 30 if quick else 200)
    table(0.05, 10_000, 10 if quick else 100)
    table(1, 1000, 10 if quick else 200)
    times([1000] if quick else [1000, 100_000, 1_000_000])


if __name__ == "__main__":
    main()
