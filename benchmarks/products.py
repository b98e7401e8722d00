"""The time to find the best policy for a formula, by map and window: python -m benchmarks.products [--quick]."""

import sys
import time

import safegym as sg
from safegym import tabular
from safegym.errors import LimitError

HORIZON = 200
CASES = [(8, 10), (8, 100), (32, 10), (32, 100), (100, 10), (100, 100), (300, 100)]
"""The side of the map, and the window."""


def field(side: int) -> tabular.MDP:
    """A slippery square with no goal, and a hole in every 29th cell."""
    cells = "S" + "".join("H" if cell % 29 == 0 else "." for cell in range(1, side * side))
    return tabular.MDP.from_map([cells[row * side : (row + 1) * side] for row in range(side)], slip=0.1)


def patrol(side: int, window: int) -> sg.Spec:
    """Never fall, and after each step outside the first row, be back in it within the window."""
    back = f"always(implies(state >= {side}, eventually(state < {side}, within={window})))"
    return sg.Spec({"safe": "always(not terminated)", "back": back}, HORIZON)


def main() -> None:
    print("| States | Window | Pairs of a state and a memory | Success | Seconds |\n|--:|--:|--:|--:|--:|")
    for side, window in CASES[: 3 if "--quick" in sys.argv else None]:
        mdp = field(side)
        began = time.process_time()
        try:
            best = tabular.safest_policy(mdp, patrol(side, window))
            found = f"{best.nodes:,} | {best.probability[0]:.6f}"
        except LimitError:
            found = "Refused | "
        print(f"| {mdp.n_states:,} | {window} | {found} | {time.process_time() - began:.2f} |", flush=True)


if __name__ == "__main__":
    main()
