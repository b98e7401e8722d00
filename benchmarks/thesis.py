"""The experiments of Thorpe's 2019 thesis, with Classic and the default method beside the truth.

python -m benchmarks.thesis [--quick] [--out FOLDER]
"""

from __future__ import annotations

import argparse
from pathlib import Path

import gymnasium
import numpy as np
from matplotlib.figure import Figure

import safegym as sg
from benchmarks.embedding import CWH_START, cwh_log, cwh_problem
from benchmarks.embedding_integrator import GRID, NOISES, SPECS, gridded, no_input, thesis_log, wide_states, wide_truth
from benchmarks.embedding_speed import timed
from benchmarks.embedding_systems import table
from safegym.specs import Tube

METHODS = {"Classic": sg.Classic(), "default": None}


def estimates(log, policy, spec, states):
    return {name: sg.fit(log, method=method).evaluate(policy, spec)(states) for name, method in METHODS.items()}


def draw_maps(cases, extent, labels, path):
    """One column for each case, and a row each for the truth, Classic and the default. Returns the errors."""
    figure, rows = Figure(figsize=(2.5 * len(cases) + 1.2, 7.6), layout="constrained"), []
    axes = figure.subplots(3, len(cases), sharex=True, sharey=True)
    for column, (title, (truth, found)) in zip(axes.T, cases.items(), strict=True):
        errors = {name: np.abs(values - truth).mean() for name, values in found.items()}
        maps = {f"{title}\ntruth": truth, **{f"{name}, error {errors[name]:.3f}": found[name] for name in found}}
        for axis, (name, values) in zip(column, maps.items(), strict=True):
            side = round(len(values) ** 0.5)
            image = axis.imshow(values.reshape(side, side).T, origin="lower", extent=extent, vmin=0, vmax=1)
            axis.set_title(name, fontsize=10)
        rows.append((title, *(f"{error:.4f}" for error in errors.values())))
    figure.supxlabel(labels[0])
    figure.supylabel(labels[1])
    figure.colorbar(image, ax=axes, label="probability of success", shrink=0.5)
    figure.savefig(path, dpi=90)
    return rows


def integrator(folder, quick):
    cases = {
        f"{noise}, {hitting}": (gridded(GRID, hitting, noise), estimates(thesis_log(noise=noise), no_input, spec, GRID))
        for noise in NOISES
        for hitting, spec in SPECS.items()
    }
    rows = draw_maps(cases, (-1, 1, -1, 1), ("position", "velocity"), folder / "integrator.png")
    table(["Double integrator: noise, hitting", *(f"{name}, error" for name in METHODS)], rows)


def draw_curves(x, curves, labels, path):
    figure = Figure(figsize=(5, 3.6), layout="constrained")
    axis = figure.subplots()
    for name, y in zip(METHODS, np.transpose(curves), strict=True):
        axis.loglog(x, y, "o-", label=name)
    axis.set(xlabel=labels[0], ylabel=labels[1])
    axis.legend()
    figure.savefig(path, dpi=110)


def sample_size(folder, quick):
    truth, sizes = gridded(GRID), [64, 256, 1024] if quick else [64, 256, 1024, 4096]

    def errors(size, seed):
        found = estimates(thesis_log(size, seed), no_input, SPECS["terminal"], GRID)
        return [np.abs(values - truth).mean() for values in found.values()]

    means = [np.mean([errors(size, seed) for seed in range(1 if quick else 5)], axis=0) for size in sizes]
    draw_curves(sizes, means, ("transitions", "mean absolute error"), folder / "sample_size.png")
    rows = [(f"{size:,}", *(f"{error:.4f}" for error in pair)) for size, pair in zip(sizes, means, strict=True)]
    table(["Transitions", *(f"{name}, error" for name in METHODS)], rows)


def dimension(folder, quick):
    dims, times, rows = [10, 100, 300] if quick else [10, 100, 1000, 10_000], [], []
    for dim in dims:
        log, state = thesis_log(dim=dim), wide_states(dim)[[12]]
        runs = [
            timed(lambda m=method, log=log, x=state: sg.fit(log, method=m).evaluate(no_input, SPECS["terminal"])(x)[0])
            for method in METHODS.values()
        ]
        times.append([seconds for seconds, _ in runs])
        rows.append((f"{dim:,}", wide_truth(state)[0], *(value for _, value in runs), *(f"{t:.2f}" for t in times[-1])))
    draw_curves(dims, times, ("dimensions", "CPU seconds to fit and answer"), folder / "dimension.png")
    table(["Dimensions", "Truth", *METHODS, *(f"{name}, s" for name in METHODS)], rows)


def cwh(folder, quick):
    """The open-loop inputs are planned for one start, so the map is of the starts around it, at rest."""
    (policy, terminal), system = cwh_problem(), gymnasium.make("safegym/CWH-v0").unwrapped.system
    side, paths, rng = 15 if quick else 41, 2000, np.random.default_rng(0)
    offsets = np.stack(np.meshgrid(*[np.linspace(-0.15, 0.15, side)] * 2, [0], [0], indexing="ij"), axis=-1)
    starts = CWH_START + offsets.reshape(-1, 4)
    first = terminal.replace(safe=Tube([system.safe | system.target] * 6), hitting="first")
    x = np.repeat(starts, paths, axis=0)
    safe, hit = system.safe.contains(x), np.zeros(len(x), bool)
    for step, inputs in enumerate(policy.inputs, 1):
        x = x @ system.A.T + system.B @ inputs + system.noise(len(x), rng)
        hit |= safe & system.target.contains(x)
        safe &= (system.target if step == terminal.horizon else system.safe).contains(x)
    cases = {
        name: (won.reshape(-1, paths).mean(axis=1), estimates(cwh_log(0), policy, spec, starts))
        for name, won, spec in (("terminal", safe, terminal), ("first", hit, first))
    }
    rows = draw_maps(cases, (-0.9, -0.6, -0.9, -0.6), ("z1", "z2"), folder / "cwh.png")
    table(["CWH: hitting", *(f"{name}, error" for name in METHODS)], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("thesis-plots"), help="the folder for the plots")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for experiment in integrator, sample_size, dimension, cwh:
        experiment(options.out, options.quick)
    print(f"The plots are in {options.out}.")


if __name__ == "__main__":
    main()
