"""What each heuristic of the learned step buys: the small systems again, with that one switched off.

python -m benchmarks.embedding_ablation [--quick] [HEURISTIC ...]
"""

from __future__ import annotations

import argparse
from unittest import mock

import numpy as np

import safegym as sg
from benchmarks.embedding import scores, starts_and_truth
from benchmarks.embedding_systems import SYSTEMS, table

SIZE = 2000


def plain_ridge(gram, cross, linear, ridge, noise):
    """``_sparse_solve`` with no shrinkage of the linear terms."""
    ridges = np.where(np.arange(len(gram)) < linear, 1e-10 * gram[0, 0] + noise, ridge)
    inverse = np.linalg.inv(gram + np.diag(ridges))
    return inverse @ cross, np.trace(inverse @ gram), ridges[:linear]


WITHOUT = {
    "modes": ("learning.residual_model._modes_win", lambda *_: False),
    "neighbourhoods": ("learning.trees._split", lambda *_: None),
    "shrinkage": ("learning.mean._sparse_solve", plain_ridge),
    "member-trees": ("learning.residual_model._ensemble_pools", lambda *_: []),
    "outlier-weights": ("learning.residual_model._outlier_weights", lambda residuals: None),
}
"""For each heuristic, a name in ``safegym.embedding`` and what stands in for it."""


def measure(seeds):
    """``(logs, 4)`` scores."""
    results = []
    for system in SYSTEMS.values():
        for seed in seeds:
            safety = sg.fit(system.log(SIZE, seed), seed=seed).evaluate(system.policy, system.spec, quick=True)
            results.append(scores(safety, *starts_and_truth(system, count=100, paths=1000)))
    return np.array(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one seed, not four")
    parser.add_argument("heuristics", nargs="*", help=f"any of: {', '.join(WITHOUT)}")
    options = parser.parse_args()
    seeds = range(1 if options.quick else 4)
    full = measure(seeds)
    rows = [("nothing", full[:, 0].mean(), "", *full[:, 1:3].mean(axis=0))]
    for name in options.heuristics or WITHOUT:
        target, stand_in = WITHOUT[name]
        with mock.patch(f"safegym.embedding.{target}", stand_in):
            ablated = measure(seeds)
        extra = ablated[:, 0] - full[:, 0]
        change = f"{extra.mean():+.3f} ± {extra.std() / np.sqrt(len(extra) - 1):.3f}"
        rows.append((name, ablated[:, 0].mean(), change, *ablated[:, 1:3].mean(axis=0)))
    table(["Without", "Error", "Change ± standard error", "Intervals that hold", "Median width"], rows)


if __name__ == "__main__":
    main()
