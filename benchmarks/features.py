"""Each feature at two sizes, through Python and the command line: python -m benchmarks.features.

Each measurement is a new process, so it includes the imports that the feature needs.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PRELUDE = """
import gymnasium as gym, numpy as np, safegym as sg
from control import act
ENV, SPEC = "safegym/Integrator-v0", sg.ReachAvoid("max(abs(x)) <= 1", horizon=20)
"""
SPEC = "--safe max(abs(x))<=1 --horizon 20"
ENV = "--env safegym/Integrator-v0 --env-kwargs dim=3"
FIT = "model = sg.fit(sg.Transitions.load('log{n}.npz'))"
CERTIFY = "cert = sg.certify(act, ENV, SPEC, env_kwargs={{'dim': 3}}, episodes={n}, threshold=0.99)"
GRID = "mdp = sg.tabular.MDP.from_env(gym.make('safegym/Gridworld-v0', map=open('grid{n}.txt').read()))"
LOG, STATES, EPISODES = (20_000, "transitions"), (2500, "states"), (4000, "episodes")

# What it is, its usual size, the Python call, and the command.
FEATURES = [
    (
        "`collect`",
        LOG,
        "sg.collect('Pendulum-v1', steps={n}).save('out.npz')",
        "collect --env Pendulum-v1 --steps {n} --out out.npz",
    ),
    ("`fit`", LOG, FIT, None),
    (
        "`fit`, `evaluate`",
        LOG,
        FIT + "; model.evaluate(act, SPEC).interval(np.zeros(3))",
        f"estimate log{{n}}.npz --policy control:act {SPEC} --at 0,0,0",
    ),
    ("`fit`, `maximize`", LOG, FIT + "; model.maximize(SPEC, actions=[[-1], [0], [1]]).safety(np.zeros(3))", None),
    (
        "`certify`, envelope",
        EPISODES,
        CERTIFY + "; cert.envelope",
        f"certify control:act {ENV} {SPEC} --episodes {{n}} --threshold 0.99",
    ),
    (
        "The same, with the report",
        EPISODES,
        CERTIFY + "; sg.write_report(cert, 'out.html')",
        f"certify control:act {ENV} {SPEC} --episodes {{n}} --threshold 0.99 --report out.html",
    ),
    (
        "`Shield`: fit, solve, run",
        (1000, "steps"),
        FIT.format(n=LOG[0]) + "; sg.collect(sg.Shield(gym.make(ENV, dim=3), model, SPEC), steps={n})",
        None,
    ),
    (
        "`safety_function`",
        STATES,
        GRID + "; sg.tabular.safety_function(mdp, np.full((mdp.n_states, 4), 0.25))",
        "mdp safety grid{n}.txt",
    ),
    ("`safest_policy`", STATES, GRID + "; sg.tabular.safest_policy(mdp)", "mdp safest grid{n}.txt"),
    (
        "`reach_avoid`, 200 steps",
        STATES,
        GRID + "; sg.tabular.reach_avoid(mdp, horizon=200)",
        "mdp safest grid{n}.txt --reach --horizon 200",
    ),
    (
        "`solve_constrained`",
        STATES,
        GRID + "; sg.tabular.solve_constrained(mdp, max_risk=0.3)",
        "mdp solve grid{n}.txt --max-risk 0.3",
    ),
    (
        "`learn`, `safest_policy`",
        (200_000, "steps"),
        "sg.tabular.safest_policy(sg.tabular.learn(gym.make('safegym/Gridworld-v0'), steps={n}))",
        "mdp learn safegym/Gridworld-v0 --steps {n}",
    ),
    (
        "`td0_bounds`",
        (10_000, "episodes"),
        "sg.tabular.td0_bounds(gym.make('safegym/Gridworld-v0'), np.full((64, 4), 0.25), episodes={n})",
        None,
    ),
]


def prepare(folder, factors):
    (folder / "control.py").write_text("def act(x):\n    return -(x @ [0.5, 1.2, 1.5]).clip(-1, 1)\n")
    for factor in factors:
        steps, states = LOG[0] * factor, STATES[0] * factor
        # In another process, because a child's peak memory starts from its parent's.
        measure(["-m", "safegym", *f"collect {ENV} --steps {steps} --out log{steps}.npz".split()], folder)
        (folder / f"grid{states}.txt").write_text(grid_text(round(states**0.5)))


def grid_text(width):
    cells = np.where(np.random.default_rng(7).random((width, width)) < 0.02, "H", ".")
    cells[0, 0], cells[-1, -1] = "S", "G"
    return "\n".join(map("".join, cells))


def measure(arguments, folder):
    """Wall seconds and peak megabytes."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    errors = process.stderr.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3, 4):
        raise RuntimeError(errors)
    return f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss / 1024:,.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    factors = (1,) if parser.parse_args().quick else (1, 10)
    print("| Feature | Size | Python | Command line |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name), factors)
        for label, (usual, unit), call, command in FEATURES:
            for size in (usual * factor for factor in factors):
                python = measure(["-c", PRELUDE + call.format(n=size)], folder)
                shell = measure(["-m", "safegym", *command.format(n=size).split()], folder) if command else ""
                print(f"| {label} | {size:,} {unit} | {python} | {shell} |", flush=True)


if __name__ == "__main__":
    main()
