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
WITHOUT = {
    "modes": ("learning.motion._modes_win", lambda *_: False),
    "bandwidth-per-input": ("learning.selection._relevance", lambda evidence, *_: evidence.basis.stretch),
    "neighbourhoods": ("learning.trees._split", lambda *_: None),
    "recentring": ("learning.motion._recentre", lambda *_: None),
    "weights": ("learning.motion._precisions", lambda motion: np.ones(len(motion.modes))),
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
