"""How close the embedding comes to the truth, and how often its intervals hold it.

python -m benchmarks.embedding [--quick] [PART ...]
"""

from __future__ import annotations

import argparse
from functools import cache

import gymnasium
import numpy as np

import safegym as sg
from benchmarks.embedding_integrator import GRID, SPECS, gridded, no_input, thesis_log
from benchmarks.embedding_systems import SYSTEMS, System, table
from safegym.envs.controllers import open_loop

CWH_START = np.array([-0.75, -0.75, 0, 0])
OTHER_CONTROLLERS = {
    "cart-pole": lambda x: (x @ [0.02, 0.1, 2.5, 0.15] > 0).astype(int)[:, None],
    "pendulum": lambda x: np.clip(-6.5 * x[:, :1] - 0.5 * x[:, 1:], -2, 2),
    "ball": lambda x: np.where(x[:, 1:] > 0, 0.1, -0.3),
}


@cache
def starts_and_truth(system: System, policy=None, count=200, paths=2000):
    starts = system.starts(count, np.random.default_rng(5))
    return starts, system.truth(starts, paths, policy)


def scores(safety, starts, truth):
    """Mean error, the share of intervals that hold the truth, their median width, and the mean unknown share."""
    low, high = safety.interval(starts)
    held = (low <= truth + 1e-6) & (truth - 1e-6 <= high)
    return np.abs(safety(starts) - truth).mean(), held.mean(), np.median(high - low), safety.unknown(starts).mean()


def integrator(seeds):
    rows = []
    for hitting, spec in SPECS.items():
        truth, results = gridded(GRID, hitting), []
        for seed in seeds:
            log = thesis_log(seed=seed)
            classic = sg.fit(log, method=sg.Classic()).evaluate(no_input, spec)(GRID)
            default = scores(sg.fit(log, seed=seed).evaluate(no_input, spec), GRID, truth)
            results.append((np.abs(classic - truth).mean(), *default[:2]))
        classic, default, held = np.mean(results, axis=0)
        rows.append((hitting, f"{classic:.4f}", f"{default:.4f}", f"{classic / default:.1f}x", held))
    table(["Double integrator, hitting", "Classic", "Default", "Ratio", "Intervals that hold"], rows)


def long_horizons(seeds, names=tuple(SYSTEMS)):
    rows = []
    for name in names:
        system = SYSTEMS[name]
        starts, truth = starts_and_truth(system)
        for size in (2000, 20_000):
            models = (sg.fit(system.log(size, seed), seed=seed) for seed in seeds)
            results = np.array([scores(m.evaluate(system.policy, system.spec), starts, truth) for m in models])
            error, held, width, _ = results.mean(axis=0)
            rows.append((name, f"{truth.mean():.2f}", f"{size:,}", error, results[:, 0].max(), held, width))
    table(["System", "Mean truth", "Transitions", "Error", "Worst seed", "Intervals that hold", "Median width"], rows)


def one_controller(seeds):
    rows = []
    for name, other in OTHER_CONTROLLERS.items():
        system = SYSTEMS[name]
        for size in (2000, 20_000):
            models = [sg.fit(system.log(size, seed, explore=0), seed=seed) for seed in seeds[:3]]
            own, another = (
                np.mean([scores(m.evaluate(p, system.spec), *starts_and_truth(system, p)) for m in models], axis=0)
                for p in (system.policy, other)
            )
            rows.append((name, f"{size:,}", own[0], own[1], another[1], another[3]))
    header = ["Its error", "Its intervals that hold", "Another's intervals that hold", "Another's unknown share"]
    table(["Log of one controller", "Transitions", *header], rows)


def cwh_log(seed, size=2000):
    """Single steps with random actions, from a box around the approach."""
    box = sg.Box([-1, -1, -0.02, -0.02], [0.3, 0.1, 0.02, 0.02])
    return sg.collect("safegym/CWH-v0", None, size, seed=seed, starts=box, episode_length=1)


def cwh_problem():
    """The published spec and its open-loop controller."""
    return open_loop("safegym/CWH-v0", CWH_START), gymnasium.make("safegym/CWH-v0").unwrapped.system.default_spec()


def cwh(seeds):
    errors = np.array(
        [sg.fit(cwh_log(seed), seed=seed).evaluate(*cwh_problem())(CWH_START)[0] - 0.866 for seed in seeds]
    )
    row = "open loop", 0.866 + errors.mean(), np.abs(errors).mean(), np.abs(errors).max()
    table(["CWH, published 0.866", "Mean estimate", "Error", "Worst seed"], [row])


def maximal(seeds):
    rows, inputs, states = [], np.linspace(-1, 1, 11), GRID[::7]
    for hitting, spec in SPECS.items():
        best, results = gridded(states, hitting, inputs=inputs), []
        for seed in seeds:
            found = sg.fit(thesis_log(seed=seed, policy=None), seed=seed).maximize(spec, actions=inputs)
            achieved = gridded(states, hitting, policy=found.policy)
            results.append(
                ((best - achieved).mean(), (best - achieved).max(), np.abs(found.safety(states) - achieved).mean())
            )
        rows.append((hitting, best.mean(), *np.mean(results, axis=0)))
    table(["`maximize`, hitting", "Best possible", "Mean shortfall", "At the worst state", "Error of `.safety`"], rows)


PARTS = {part.__name__: part for part in (integrator, long_horizons, one_controller, cwh, maximal)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one seed, not six")
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)}")
    options = parser.parse_args()
    for name in options.parts or PARTS:
        PARTS[name](range(1 if options.quick else 6))


if __name__ == "__main__":
    main()
