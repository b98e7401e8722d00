"""The first call after installing, on a 100 x 100 map: python -m benchmarks.tabular_first_call

Each time is the CPU time of a whole process, with its imports, the model and the printed result.
"""

from __future__ import annotations

import os
import resource
import subprocess
import sys
import tempfile

CALLS = {
    "Safety function": "tabular.safety_function(mdp, 'uniform')",
    "Safest policy": "tabular.safest_policy(mdp)",
    "Constrained problem": "tabular.solve_constrained(mdp, 0.06)",
}
PROGRAM = """
import numpy as np
from safegym import tabular
cells = np.where(np.random.default_rng(0).random((100, 100)) < 0.03, "H", ".")
cells[0, 0] = "S"
cells[-1, -1] = "G"
mdp = tabular.MDP.from_map(["".join(row) for row in cells])
print({})
"""


def seconds(program: str, cache: str) -> float:
    """The CPU time of a fresh process that has this folder as Numba's cache."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    print("| Call | First, s | Second, s | With the loops cached, s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as full:
        compiling = seconds("from benchmarks.tabular import load_compiled_loops; load_compiled_loops()", full)
        for name, call in CALLS.items():
            with tempfile.TemporaryDirectory() as empty:
                times = [seconds(PROGRAM.format(call), cache) for cache in (empty, empty, full)]
            print(f"| {name} | {' | '.join(f'{each:.1f}' for each in times)} |", flush=True)
        later = seconds("from benchmarks.tabular import load_compiled_loops; load_compiled_loops()", full)
    print(f"\nCompiling every loop takes {compiling - later:.0f} s.")


if __name__ == "__main__":
    main()
