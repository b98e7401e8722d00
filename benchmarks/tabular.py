"""Finite MDPs beside Storm and HiGHS: python -m benchmarks.tabular [--quick] [--only PART] [--states N ...]"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import math
import multiprocessing
import resource
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks import tabular_peers as peers
from safegym import tabular
from tests.oracles.tabular import holey_grid, random_model

FAMILIES = {
    "grid": lambda size: holey_grid(round(math.sqrt(size))),
    "random": random_model,
    "rare": lambda size: random_model(size, unsafe=0.01, goal=0.01),
}
SIZES = 1_000, 10_000, 100_000, 1_000_000
TARGETS = {"safety": {"Storm": 2}, "safest": {"Storm": 2}, "constrained": {"Storm": 5, "simplex": 20, "interior": 20}}
PARTS = [*TARGETS, "memory", "td", "learning"]
PEERS = {"Storm": peers.storm, "simplex": peers.highs("highs-ds"), "interior": peers.highs("highs-ipm")}


def ours(task: str, mdp: tabular.MDP, max_risk: float) -> Callable[[], float]:
    start, uniform = int(mdp.start().argmax()), np.full(mdp.cost.shape, 1 / mdp.n_actions)
    return {
        "safety": lambda: tabular.safety_function(mdp, uniform)[start],
        "safest": lambda: tabular.safest_policy(mdp).risk[start],
        "constrained": lambda: tabular.solve_constrained(mdp, max_risk).cost,
    }[task]


def timed(solve: Callable[[], float], seconds: float = 1) -> tuple[float, float]:
    """The least CPU time of the runs that begin within some seconds, and the value."""
    times: list[float] = []
    while sum(times) < seconds and len(times) < 30:
        begun = time.thread_time()
        value = solve()
        times.append(time.thread_time() - begun)
    return min(times), value


def capped(build: Callable[[], Callable[[], float]], cap: float, seconds: float = 1) -> tuple[float, float] | None:
    """In a child, which its own timer ends once it has computed for ``cap`` seconds."""

    def child(pipe: Any) -> None:
        import signal

        solve = build()
        signal.setitimer(signal.ITIMER_PROF, cap)
        pipe.send(timed(solve, seconds))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child, args=(sender,))
    process.start()
    process.join()
    if process.exitcode not in (0, -27):
        raise RuntimeError(f"The peer failed with status {process.exitcode}.")
    return receiver.recv() if receiver.poll() else None


def load_compiled_loops() -> None:
    """Solve models that are large enough for every loop to be compiled, or loaded from Numba's cache."""
    for family in ("random", "grid"):
        mdp = FAMILIES[family](100_000)
        tabular.solve_constrained(mdp, 0.9)
        tabular.safety_function(mdp, "uniform")
    tabular.safest_policy(random_model(100_000))
    tabular.safety_function(tabular.MDP(sparse.eye_array(100_000), unsafe=[0]))  # many components


def compare(task: str, families: list[str], sizes: list[int], cap: float, longest: float) -> None:
    """A peer gets ``cap`` seconds, or as long as it takes to show the target, up to ``longest``."""
    names = [name for name in TARGETS[task] if name != "Storm" or importlib.util.find_spec("stormpy")]
    columns = "".join(f" {name}, s | Ratio | Its value - ours |" for name in names)
    print(f"\n### {task}\n\n| Model | States | Value | safegym, s |{columns}\n|{'---|' * (4 + 3 * len(names))}")
    ratios: dict[str, list[float]] = {name: [] for name in names}
    for family in families:
        for size in sizes:
            mdp = FAMILIES[family](size)
            max_risk = ours("safest", mdp, 0)() + 0.05 if task == "constrained" else 0
            seconds, value = timed(ours(task, mdp, max_risk))
            line = f"| {family} | {mdp.n_states:,} | {value:.6g} | {seconds:.3g} |"
            for name in names:
                limit = min(max(cap, 1.25 * TARGETS[task][name] * seconds), longest)
                result = capped(lambda: PEERS[name](task, mdp, max_risk), limit)  # noqa: B023
                ratios[name].append((result[0] if result else limit) / seconds)
                if result:
                    line += f" {result[0]:.3g} | {ratios[name][-1]:.3g} | {result[1] - value:.0e} |"
                else:
                    line += f" > {limit:.0f} | > {ratios[name][-1]:.3g} | |"
            print(line, flush=True)
    for name, found in ratios.items():
        print(f"\n{name}: geometric mean of the ratios {np.exp(np.log(found).mean()):.3g}, least {min(found):.3g}.")


def _peak(family: str, size: int) -> float:
    tabular.safety_function(FAMILIES[family](size), "uniform")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def memory(size: int) -> None:
    print("\n### memory\n\n| Model | States | Peak of a fresh process, with the model, GiB |\n|---|---|---|")
    for family in FAMILIES:
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            print(f"| {family} | {size:,} | {pool.apply(_peak, (family, size)):.2f} |", flush=True)


def td(episodes: int) -> None:
    print("\n### td\n\n| Environment | Steps | Million steps a second |\n|---|---|---|")
    for name in ("Gridworld", "RandomWalk", "ProxySet", "Haviv"):
        seconds, steps = timed(lambda: tabular.td0_bounds(f"safegym/{name}-v0", "uniform", None, episodes).steps)  # noqa: B023
        print(f"| {name} | {steps:,} | {steps / seconds / 1e6:.1f} |", flush=True)


def learning(seeds: int) -> None:
    """The slippery 8 x 8 grid of ``examples/gridworld.py``, whose least risk is 1.2%."""
    mdp = tabular.MDP.from_map("S.......\n........\nH..H....\n.....H..\n........\n........\n.H.H....\n....H..G")
    print("\n### learning\n\n| Steps | Support | Least certified risk over the seeds |\n|---|---|---|")
    for steps, support in ((100_000, True), (500_000, True), (500_000, False)):
        options = {"support": support, "env_kwargs": {"mdp": mdp}}
        models = (tabular.learn("safegym/MDP-v0", steps, seed=seed, **options) for seed in range(seeds))
        risks = [tabular.safest_policy(model).risk[0] for model in models]
        print(f"| {steps:,} | {'given' if support else 'unknown'} | {min(risks):.3f} to {max(risks):.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", choices=list(FAMILIES), default=list(FAMILIES))
    parser.add_argument("--states", nargs="+", type=int)
    parser.add_argument("--cap", type=float, default=10, help="the least CPU seconds that a peer gets")
    parser.add_argument("--longest", type=float, default=120, help="the most CPU seconds that a peer gets")
    given = parser.parse_args()
    sizes, cap = given.states or ([1_000] if given.quick else list(SIZES)), 2 if given.quick else given.cap
    storm = importlib.util.find_spec("stormpy")
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("scipy", "numba", *["stormpy"] * bool(storm)))
    print(", ".join(versions) + ("" if storm else "; stormpy is not importable, so Storm is skipped"))
    load_compiled_loops()
    for part in given.only:
        if part in TARGETS:
            compare(part, given.models, sizes, cap, given.longest)
        elif part == "memory":
            memory(sizes[-1])
        elif part == "learning":
            learning(1 if given.quick else 5)
        else:
            td(10_000 if given.quick else 100_000)


if __name__ == "__main__":
    main()
