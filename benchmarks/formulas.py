"""What formulas cost, in certify and beside RTAMT: python -m benchmarks.formulas [--quick] [PART ...]."""

import argparse
import importlib.util
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import safegym as sg
from tests.oracles import formulas, stl
from tests.specs.traces import judge_traces

HORIZON = 500
REPEATS = 3
TILTED = "abs(pole_angle) > 0.01"
UPRIGHT = "abs(pole_angle) < 0.1"
FORMULAS = {
    "Response, window 100": f"always(implies({TILTED}, eventually({UPRIGHT}, within=100)))",
    "Response, window 400": f"always(implies({TILTED}, eventually({UPRIGHT}, within=400)))",
    "Response after 50": f"always(implies({TILTED}, eventually({UPRIGHT}, after=50, within=100)), within=400)",
    "Change of action": "always(abs(action - prev(action)) <= 1)",
    "Response that stays for 10": f"always(implies({TILTED}, eventually(always({UPRIGHT}, within=10), within=100)))",
    "until of two windows": f"always(until(always(x[0] < 3, within=5), always({UPRIGHT}, within=50), within=50))",
}
# For each: safegym's formula and RTAMT's. The traces of ``waves`` meet each, and only at the horizon.
SHARED = {
    "Invariant": ("always(abs(x[0]) < 3)", "always(abs(a) < 3)"),
    "Response, window 20": (
        "always(implies(x[0] > 0.5, eventually(x[1] < 0.25, within=20)))",
        "always((a > 0.5) implies eventually[0,20](b < 0.25))",
    ),
    "Response, window 100": (
        "always(implies(x[0] > 0.5, eventually(x[1] < 0.25, within=100)))",
        "always((a > 0.5) implies eventually[0,100](b < 0.25))",
    ),
    "Settles and stays": ("eventually(always(abs(x[1]) < 0.2))", "eventually(always(abs(b) < 0.2))"),
    "A, then B, never C": (
        "eventually(x[0] > 0.5 and eventually(x[1] < 0)) and always(x[0] < 3)",
        "eventually((a > 0.5) and eventually(b < 0)) and always(a < 3)",
    ),
    "Rate limit": ("always(abs(x[0] - prev(x[0])) <= 2, after=1)", "always[1,500](abs(a - prev(a)) <= 2)"),
    "until, window 20": (
        "always(until(x[0] < 3, x[1] < 0.25, within=20))",
        "always((a < 3) until[0,20] (b < 0.25))",
    ),
    "Response in two stages": (
        "always(implies(x[0] > 0.5, eventually(x[1] < 0.25 and eventually(x[0] < 3, within=20), within=20)))",
        "always((a > 0.5) implies eventually[0,20]((b < 0.25) and eventually[0,20](a < 3)))",
    ),
    "Response that stays for 5": (
        "always(implies(x[0] > 0.5, eventually(always(x[1] < 0.5, within=5), within=100)))",
        "always((a > 0.5) implies eventually[0,100](always[0,5](b < 0.5)))",
    ),
}
# One formula for each kind of tracker. An obligation stays open for about w steps on the traces of ``pulses``.
BY_WINDOW = {
    "Response": "always(implies(x[0] > 0, eventually(x[1] > 0, within={w})))",
    "Response after w / 2": "always(implies(x[0] > 0, eventually(x[1] > 0, after={half}, within={w})), within=1000)",
    "Response that stays": "always(implies(x[0] > 0, eventually(always(x[1] > 0, within=1), within={w})))",
    "Response in two stages": "always(implies(x[0] > 0, eventually(x[1] > 0 and eventually(x[0] < 9), within={w})))",
    "until of two windows": "always(until(always(x[0] < 9, within=2), always(x[1] > 0, within=1), within={w}))",
}
WINDOWS = (25, 100, 400, 800)


def balance(states: np.ndarray) -> np.ndarray:
    return (states @ [0.01, 0.05, 1, 0.5] > 0).astype(int)


def seconds(spec: sg.ReachAvoid | sg.Spec, episodes: int) -> float:
    """The least processor time of a few runs, in which every episode lasts to the horizon."""
    times = []
    for _ in range(REPEATS):
        began = time.process_time()
        cert = sg.certify(balance, "CartPole-v1", spec, episodes=episodes, estimate=False, n_jobs=1)
        times.append(time.process_time() - began)
        assert cert.successes == episodes
    return min(times)


def in_certify(*, quick: bool) -> None:
    """On CartPole, against ``not terminated``."""
    episodes = 500 if quick else 4000
    plain = seconds(sg.ReachAvoid("not terminated", horizon=HORIZON), episodes)
    print("| Spec | Numbers of memory | Seconds | Ratio |\n|---|--:|--:|--:|")
    print(f"| `not terminated` | 0 | {plain:.2f} | 1.0 |")
    for name, formula in FORMULAS.items():
        spec = sg.Spec(formula, HORIZON)
        taken = seconds(spec, episodes)
        print(f"| {name} | {spec.monitor().width} | {taken:.2f} | {taken / plain:.1f} |", flush=True)


def timed(work: Callable[[], Any], repeats: int = REPEATS) -> tuple[float, Any]:
    """The least processor time of a few calls, and their result."""
    times = []
    for _ in range(repeats):
        began = time.process_time()
        result = work()
        times.append(time.process_time() - began)
    return min(times), result


def waves(count: int) -> np.ndarray:
    """``(HORIZON + 1, count, 2)`` states: a noisy oscillation, and one that dies away."""
    rng = np.random.default_rng(0)
    steps = np.arange(HORIZON + 1)[:, None, None]
    angles = rng.uniform(0.3, 0.6, (count, 2)) * steps + rng.uniform(0, 2 * np.pi, (count, 2))
    return np.exp(-steps * [0, 0.01]) * np.sin(angles) + rng.normal(0, 0.02, angles.shape)


def as_log(states: np.ndarray) -> sg.Transitions:
    by_episode = states.transpose(1, 0, 2)
    episode = np.repeat(np.arange(len(by_episode)), HORIZON)
    next_states = by_episode[:, 1:].reshape(-1, 2)
    return sg.Transitions(by_episode[:, :-1].reshape(-1, 2), None, next_states=next_states, episode=episode)


def beside(ours: float, theirs: float) -> str:
    """Seconds a step as nanoseconds, with the speed-up."""
    ratio = theirs / ours
    return f"{1e9 * ours:,.0f} ({ratio:.0f}x)" if ratio >= 10 else f"{1e9 * ours:,.0f} ({ratio:.2g}x)"


def rtamt_margins(monitor: Any, datasets: list[dict[str, Any]]) -> list[float]:
    return [stl.margin(monitor, data) for data in datasets]


def speed_beside_rtamt(*, quick: bool) -> None:
    """Both give each trace's margin. Neither is timed while it parses, and RTAMT gets its lists ready made."""
    counts = (1, 100) if quick else (1, 100, 1000, 4000)
    states = waves(counts[-1])
    datasets = [stl.dataset(states[:, row]) for row in range(min(counts[-1], 1000))]
    print("| Formula | RTAMT, ns a step | " + " | ".join(f"Batch of {count:,}" for count in counts) + " | Log |")
    print("|---|--:|--:|" + "--:|" * len(counts))
    log = as_log(states[:, : len(datasets)])
    for name, (formula, in_rtamt) in SHARED.items():
        taken, expected = timed(partial(rtamt_margins, stl.parsed(in_rtamt), datasets), repeats=1)
        theirs = taken / len(datasets) / len(states)
        cells = [name, f"{1e9 * theirs:,.0f}"]
        for count in counts:
            batch = np.ascontiguousarray(states[:, :count])
            taken, (lengths, margins) = timed(partial(judge_traces, sg.Spec(formula, HORIZON), batch))
            assert (lengths == HORIZON).all()
            assert margins[: len(expected)].tolist() == expected[:count]
            cells.append(beside(taken / count / len(states), theirs))
        taken, cert = timed(partial(sg.certify_log, log, sg.Spec(formula, HORIZON), independent=True))
        assert cert.margins.tolist() == expected
        cells.append(beside(taken / len(datasets) / len(states), theirs))
        print(f"| {' | '.join(cells)} |", flush=True)


def margins_beside_rtamt(*, quick: bool) -> None:
    """Random formulas on random traces, each up to the step at which its verdict was settled."""
    rng = np.random.default_rng(0)
    count = 100 if quick else 1000
    pairs = []
    for _ in range(count):
        formula = stl.random_formula(rng, 4)
        states = rng.normal(rng.normal(size=(20, 2)), size=(41, 20, 2))
        lengths, margins = judge_traces(sg.Spec(formulas.text(formula), len(states) - 1), states)
        monitor = stl.parsed(stl.text(formula))
        for row in np.flatnonzero(lengths):  # RTAMT needs two samples
            pairs.append((margins[row], stl.margin(monitor, stl.dataset(states[: lengths[row] + 1, row]))))
    ours, theirs = np.array(pairs).T
    print(
        f"{count:,} formulas, {len(ours):,} traces, {np.isfinite(theirs).sum():,} finite margins: "
        f"{(ours != theirs).sum():,} differ from RTAMT's."
    )


def pulses(window: int, count: int) -> np.ndarray:
    """``(2001, count, 2)`` states. x[0] is above 0 at random, and x[1] for two steps twice a window, and at the end."""
    rng = np.random.default_rng(0)
    steps = np.arange(2001)[:, None]
    is_goal = ((steps + rng.integers(window, size=count)) % (window // 2) < 2) | (steps == steps[-1])
    return np.stack([rng.normal(size=is_goal.shape), is_goal - 0.5], axis=2)


def by_window(*, quick: bool) -> None:
    """Processor time, the monitor's memory for each episode, and the peak of all that is allocated."""
    count = 50 if quick else 200
    print("| Formula | " + " | ".join(f"w = {window}" for window in WINDOWS) + " |\n|---|" + "--:|" * len(WINDOWS))
    for name, formula in BY_WINDOW.items():
        cells = [name]
        for window in WINDOWS:
            states = pulses(window, count)
            spec = sg.Spec(formula.format(w=window, half=window // 2), len(states) - 1)
            taken, (lengths, _) = timed(partial(judge_traces, spec, states), repeats=1)
            assert lengths.min() >= 1000
            tracemalloc.start()
            judge_traces(spec, states)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            cells.append(f"{taken:.2f} s, {spec.monitor().width:,}, {peak / 1e6:.0f} MB")
        print(f"| {' | '.join(cells)} |", flush=True)


PARTS = {"certify": in_certify, "window": by_window, "margins": margins_beside_rtamt, "speed": speed_beside_rtamt}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Of {', '.join(PARTS)}; by default all.")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.parts or PARTS:
        if name in ("margins", "speed") and importlib.util.find_spec("rtamt") is None:
            print(f"RTAMT is not installed, so the part {name} is skipped.")
            continue
        PARTS[name](quick=arguments.quick)
        print()


if __name__ == "__main__":
    main()
