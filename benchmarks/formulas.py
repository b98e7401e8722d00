"""What a formula costs certify on CartPole, against ``not terminated``: python -m benchmarks.formulas [--quick]."""

import sys
import time

import numpy as np

import safegym as sg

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


def main() -> None:
    episodes = 500 if "--quick" in sys.argv else 4000
    plain = seconds(sg.ReachAvoid("not terminated", horizon=HORIZON), episodes)
    print("| Spec | Numbers of memory | Seconds | Ratio |\n|---|--:|--:|--:|")
    print(f"| `not terminated` | 0 | {plain:.2f} | 1.0 |")
    for name, formula in FORMULAS.items():
        spec = sg.Spec(formula, HORIZON)
        taken = seconds(spec, episodes)
        print(f"| {name} | {spec.monitor().width} | {taken:.2f} | {taken / plain:.1f} |", flush=True)


if __name__ == "__main__":
    main()
