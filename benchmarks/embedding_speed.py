"""Time and memory of the embedding: beside SOCKS, in 10,000 dimensions, and on a million transitions.

python -m benchmarks.embedding_speed [--quick]
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from importlib import metadata, util
from pathlib import Path

import numpy as np

import safegym as sg
from benchmarks.embedding_integrator import GRID, SPECS, no_input, thesis_log, wide_states, wide_truth
from benchmarks.embedding_systems import SYSTEMS, table


def timed(work, repeats=1):
    """The least CPU time of some runs, and the result."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return min(times), result


def socks_map(log):
    """SOCKS takes N - 1 steps for a horizon N, so it is given 4."""
    import gym
    from gym_socks.algorithms.reach.kernel_sr import kernel_sr

    tube = [gym.spaces.Box(-1, 1, (2,), np.float32)] * 4
    sample = list(zip(log.states, log.actions, log.next_states, strict=True))
    return lambda: kernel_sr(sample, GRID, time_horizon=4, constraint_tube=tube, target_tube=tube, problem="THT")[0]


def against_socks():
    log = thesis_log()
    works = {
        name: lambda method=method: sg.fit(log, method=method).evaluate(no_input, SPECS["terminal"])(GRID)
        for name, method in {"default": None, "Classic": sg.Classic()}.items()
    }
    if util.find_spec("gym_socks"):
        works[f"SOCKS {metadata.version('gym-socks')} kernel_sr"] = socks_map(log)
    else:
        print("gym-socks is not installed, so it is skipped.\n")
    times = {name: timed(work, 5)[0] for name, work in works.items()}
    peer = next((seconds for name, seconds in times.items() if name.startswith("SOCKS")), np.nan)
    rows = [(name, f"{1000 * seconds:.0f}", f"{peer / seconds:.1f}x") for name, seconds in times.items()]
    table(["Fit and map of the double integrator", "ms", "Speed against SOCKS"], rows)


def wide(dim):
    """CPU seconds to fit and answer for 20 states, the estimates and the truth."""
    log, states = thesis_log(dim=dim), wide_states(dim)
    seconds, values = timed(lambda: sg.fit(log).evaluate(no_input, SPECS["terminal"])(states))
    return seconds, values, wide_truth(states)


def scaling(name, size):
    """In a process of its own, so that the peak of memory is this job's."""
    system = SYSTEMS[name]
    log, starts = system.log(size, 0), system.starts(1000, np.random.default_rng(0))
    fitting, model = timed(lambda: sg.fit(log))
    asking, _ = timed(lambda: model.evaluate(system.policy, system.spec)(starts))
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
    print(name, f"{size:,}", f"{fitting:.2f}", f"{asking:.2f}", f"{peak:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    against_socks()
    rows = []
    for name in ["ball"] if quick else ["cart-pole", "ball", "boat"]:
        for size in (5000, 50_000) if quick else (100_000, 1_000_000):
            code = f"from benchmarks.embedding_speed import scaling; scaling({name!r}, {size})"
            rows.append(
                subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
            )
    table(["System", "Transitions", "Fit, s", "Evaluate 1,000 states, s", "Peak memory, GiB"], rows)
    rows = []
    for dim in (300,) if quick else (100, 1000, 10_000):
        seconds, values, truth = wide(dim)
        errors = np.abs(values - truth)
        rows.append(
            (f"{dim:,}", f"{truth.min():.2f} to {truth.max():.2f}", errors.mean(), errors.max(), f"{seconds:.1f}")
        )
    table(["Dimensions", "Truth", "Mean error", "Largest", "Fit and 20 states, s"], rows)


if __name__ == "__main__":
    main()
