"""``estimate_risk`` against exact answers and long plain runs: python -m benchmarks.risk [SYSTEM...] [--agents]."""

import argparse
import time

import numpy as np
from scipy import stats

import safegym as sg
from tests.oracles.rare import KEPT_ASIDE, SYSTEMS, rest

PLAIN_ENVS = ("nonlinear_chain", "laplace_chain")
"""These are stepped one episode at a time, and get fewer seeds."""


def against_exact(name, target, seeds):
    arguments, options, truth = (SYSTEMS | KEPT_ASIDE)[name](target)
    began = time.process_time()
    runs = [sg.estimate_risk(*arguments, **options, seed=seed, n_jobs=1) for seed in range(seeds)]
    seconds = (time.process_time() - began) / seeds
    ratios = np.array([(run.probability or 0) / truth for run in runs])
    within = ((ratios >= 0.5) & (ratios <= 2)).sum()
    holds = sum(run.low <= truth <= run.high for run in runs)
    spans = [run.high / max(run.low, 1e-300) for run in runs]
    error = np.sqrt(np.mean((ratios - 1) ** 2))
    gain = 1 / (truth * error**2) / np.mean([run.episodes for run in runs])
    cells = [name, f"{truth:.1e}", seeds, within, holds, f"{np.median(spans):.1f}", f"{max(spans):.3g}", f"{error:.2f}"]
    print(f"| {' | '.join(map(str, cells))} | {gain:,.0f}x | {seconds:.1f} |", flush=True)


def balance(states):
    return states @ [0.1, 0.3, 2.5, 0.5] > 0


def against_plain(name, agent, env, spec, episodes, plain_episodes, **options):
    began = time.process_time()
    runs = [sg.estimate_risk(agent, env, spec, episodes=episodes, seed=seed, n_jobs=1, **options) for seed in range(3)]
    seconds = (time.process_time() - began) / len(runs)
    began = time.process_time()
    plain = sg.certify(agent, env, spec, episodes=plain_episodes, confidence=0.975, estimate=False, n_jobs=1, **options)
    estimates = "; ".join(f"{run.probability or np.nan:.1e} ({run.low:.1e} to {run.high:.1e})" for run in runs)
    interval = f"{1 - plain.upper:.1e} to {1 - plain.lower:.1e}"
    counted = f"{plain.episodes - plain.successes} of {plain_episodes:,} ({interval})"
    cells = [name, runs[0].guide, f"{episodes:,}", estimates, f"{seconds:.0f}", counted]
    print(f"| {' | '.join(cells)} | {time.process_time() - began:.0f} |", flush=True)


def agents(lander):
    print("\n| Agent | Guide | Episodes | Estimates | Seconds | Plain run | Seconds |\n|---|---|--:|---|--:|---|--:|")
    spec = sg.ReachAvoid("not terminated", horizon=50)
    against_plain("CartPole", balance, "CartPole-v1", spec, 40_000, 1_000_000, sensor_noise=0.082)
    if lander:
        spec = sg.ReachAvoid("abs(angle) <= 0.203", horizon=20)
        against_plain("LunarLander", lander, "LunarLander-v3", spec, 40_000, 280_000, sensor_noise=0.05)


def misled():
    """The margin falls to the left, and one normal step fails only in a narrow band on the right."""
    print("\n| Band | Plain, a failure | Search, first failure |\n|---|--:|--:|")
    options = {"env_kwargs": {"dim": 1}, "starts": [0.0], "count": 1, "max_episodes": 20_000, "n_jobs": 1}
    for low, high in (0.05, 0.052), (0.148, 0.152):
        spec = sg.ReachAvoid(f"(0.1 + exp(x[0])) * ((x[0] < {low}) + (x[0] > {high})) > 0.05", horizon=1)
        found = [sg.find_failures(rest, "safegym/Integrator-v0", spec, seed=seed, **options) for seed in range(200)]
        risk = stats.norm.sf(low / 0.1) - stats.norm.sf(high / 0.1)
        print(f"| {low} to {high} | {1 / risk:.0f} | {np.mean([each.episodes for each in found]):.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="*")
    parser.add_argument("--targets", type=float, nargs="+", default=[1e-4, 1e-6, 1e-9])
    parser.add_argument("--seeds", type=int, default=25)
    parser.add_argument("--agents", action="store_true", help="only the comparisons with plain runs")
    parser.add_argument("--misled", action="store_true", help="only the search under a misleading margin")
    parser.add_argument("--lander", help="the run folder of a LunarLander agent")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    if arguments.misled:
        return misled()
    if arguments.agents:
        return agents(arguments.lander)
    print("| System | Truth | Runs | Within 2x | Interval holds | Median span | Largest | Error | Gain | Seconds |")
    print("|---" + "|--:" * 9 + "|")
    for name in arguments.systems or (["docking"] if arguments.quick else SYSTEMS | KEPT_ASIDE):
        for target in arguments.targets:
            against_exact(name, target, max(arguments.seeds // (5 if name in PLAIN_ENVS or arguments.quick else 1), 1))
    return None


if __name__ == "__main__":
    main()
