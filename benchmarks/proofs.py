"""How tight and how quick ``prove`` is: python -m benchmarks.proofs [integrator] [cwh] [--lograsm FOLDER].

FOLDER is a checkout of LAVA-LAB/logRASM, whose policies are read from ``ckpt_pretrain_sb3``.
"""

import argparse
import itertools
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from scipy import stats

import safegym as sg
from safegym.demo import SAFE, train_agent
from safegym.envs.controllers import open_loop

INF = np.inf
HORIZON = 100
THRESHOLD = 0.999999
CENTRE = sg.Box([-0.2, -0.2], [0.2, 0.2])


def triangular(half_width):
    return stats.triang(0.5, -half_width, 2 * half_width)


def linear_system(layout):
    """To leave the square of states is a failure."""
    A = np.array([[1, 0.045], [0, 0.9]])
    B = np.array([[0.45], [0.5]])
    system = sg.Equations(lambda x, u: x @ A.T + u @ B.T, [triangular(0.01), triangular(0.005)], sg.Box([-1], [1]))
    if layout == 0:
        unsafe = sg.Box([-1.5, -1.5], [-1.4, 0]) | sg.Box([1.4, 0], [1.5, 1.5])
        starts = sg.Box([-0.25, -0.1], [-0.2, 0.1]) | sg.Box([0.2, -0.1], [0.25, 0.1])
    else:
        unsafe = sg.Box([-0.9, -0.2], [-0.7, 0.2]) | sg.Box([0.7, -0.2], [0.9, 0.2])
        starts = sg.Box([-1.4, -0.1], [-1.3, 0.1]) | sg.Box([1.3, -0.1], [1.4, 0.1])
    return system, sg.ReachAvoid(sg.Box(-1.5, 1.5) & ~unsafe, CENTRE, HORIZON), starts, lambda x: x


def collision_avoidance():
    """The original clips the position after the noise. So our state is the position before that clip."""

    def position(z):
        return np.clip(z, -1, 1)

    def step(z, u):
        x = position(z)
        up = np.array([0.0, 1.0])
        top, bottom = (np.minimum(np.linalg.norm(x - pole, axis=1, keepdims=True) / 0.3, 1) for pole in (up, -up))
        return x + 0.2 * (bottom * (2 * u * top + (1 - top) * up) - (1 - bottom) * up)

    system = sg.Equations(step, [triangular(0.05)] * 2, sg.Box([-1, -1], [1, 1]))
    unsafe = sg.Box([-0.3, 0.7], [0.3, INF]) | sg.Box([-0.3, -INF], [0.3, -0.7])
    starts = sg.Box([-1, -0.6], [-0.9, 0.6]) | sg.Box([0.9, -0.6], [1, 0.6])
    return system, sg.ReachAvoid(~unsafe, CENTRE, HORIZON), starts, position


def pendulum():
    """The speed's noise also moves the angle. In y = angle − 0.05 speed, each column has a noise of its own.

    The box of starts is the least that holds the original's, which is a parallelogram in these columns.
    """

    def observed(z):
        angle = z[:, 0] + 0.05 * np.clip(z[:, 1], -5, 5)
        return np.clip(np.stack([angle, z[:, 1]], axis=1), -0.7, 0.7)

    def step(z, u):
        angle, speed = observed(z).T
        return np.stack([angle, 0.9 * speed + 0.05 * (15 * np.sin(angle) + 160 * u[:, 0])], axis=1)

    system = sg.Equations(step, [triangular(0.01), triangular(0.02)], sg.Box([-1], [1]), names=["y", "speed"])
    angle = "(y + 0.05 * min(max(speed, -5), 5))"
    safe = f"not ({angle} <= -0.6 and speed <= 0) and not ({angle} >= 0.6 and speed >= 0)"
    spec = sg.ReachAvoid(safe, f"abs({angle}) <= 0.2 and abs(speed) <= 0.2", HORIZON)
    return system, spec, sg.Box([-0.315, -0.3], [0.315, 0.3]), observed


SYSTEMS = {
    "LinearSystem_layout=0": lambda: linear_system(0),
    "MyPendulum_layout=0": pendulum,
    "CollisionAvoidance_layout=0": collision_avoidance,
    "LinearSystem_layout=1": lambda: linear_system(1),
}


def published_policy(path, observed):
    """A checkpoint is MessagePack. It holds a ReLU network in float32, with no activation after its last layer."""
    import msgpack

    def array(code, data):
        shape, dtype, numbers = msgpack.unpackb(data)
        return np.frombuffer(numbers, dtype).reshape(shape)

    layers = msgpack.unpackb(path.read_bytes(), ext_hook=array)["model"]["params"]["params"]
    *hidden, last = (layers[name] for name in sorted(layers))

    def policy(states):
        values = observed(states).astype(np.float32)
        for layer in hidden:
            values = np.maximum(values @ layer["kernel"] + layer["bias"], 0)
        return values @ last["kernel"] + last["bias"]

    return policy


def lograsm(folder, names, seeds, seconds):
    print("| System | Policy | Verdict | Worst start | Simulated there | Seconds |\n|---|---|---|--:|--:|--:|")
    results = []
    for name, algorithm, seed in itertools.product(names, ("TRPO", "SAC", "TQC", "A2C"), seeds):
        system, spec, starts, observed = SYSTEMS[name]()
        run = f"{name}_alg={algorithm}_layers=3_neurons=128_outfn=None_seed={seed}_steps=100000"
        policy = published_policy(folder / "ckpt_pretrain_sb3" / run / "checkpoint", observed)
        proof = sg.prove(policy, system, spec, starts=starts, threshold=THRESHOLD, seconds=seconds)
        taken = proof.seconds
        if (
            name.startswith("MyPendulum")
            and proof.verdict == "refuted"
            and abs(observed(proof.worst_start[None])[0, 0]) > 0.3
        ):
            # That start is not one of the original's, so look again in the largest box that lies inside them.
            inner = sg.Box([-0.285, -0.3], [0.285, 0.3])
            proof = sg.prove(policy, system, spec, starts=inner, threshold=THRESHOLD, seconds=max(seconds - taken, 1))
            taken += proof.seconds
            verdict = "refuted" if proof.verdict == "refuted" else "inconclusive"
        else:
            verdict = proof.verdict
        plain = sg.certify(policy, system, spec, starts=proof.worst_start, episodes=1000, estimate=False, n_jobs=1)
        cells = [
            name,
            f"{algorithm} {seed}",
            verdict,
            f"{proof.lower:.7g} to {proof.upper:.7g}",
            plain.successes / 1000,
        ]
        print(f"| {' | '.join(map(str, cells))} | {taken:.1f} |", flush=True)
        results.append((verdict, taken))
    verdicts, times = zip(*results, strict=True)
    counts = ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts)))
    print(f"\n{counts}; median {np.median(times):.1f} s")


def peak_gigabytes():
    """Of this process alone: ``getrusage`` would include the peak of its parent."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def gaps(*arguments):
    """Each case runs in a new process, so that its time has the first call and its memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(print_gaps, *arguments).result()


def print_gaps(name, agent, env, spec, seconds, starts=None):
    began = time.monotonic()
    proof = sg.prove(agent, env, spec, starts=starts, seconds=seconds)
    taken = time.monotonic() - began
    peak = peak_gigabytes()
    plain = sg.certify(agent, env, spec, starts=proof.worst_start, episodes=100_000, estimate=False, n_jobs=1)
    worst = f"{proof.lower:.4f} to {proof.upper:.4f} | {plain.successes / plain.episodes:.4f}"
    print(f"| {name} | {proof.mean_gap:.2g} | {worst} | {proof.cells:,} | {taken:.0f} | {peak:.1f} |", flush=True)


def published_values():
    """SReachTools' values for the double integrator with no input (Vinod, Gleason and Oishi, 2019)."""
    published = {(0.5, 0.5): 0.7507, (0.8, 0): 0.8346, (0, 0.8): 0.8371, (-0.9, 0.9): 0.6199}
    proof = sg.prove(no_input, "safegym/Integrator-v0", starts=list(published), seconds=10)
    for (start, value), low, high in zip(published.items(), *proof.bounds(list(published)), strict=True):
        print(f"| Integrator, no input, {start} | {high - low:.2g} | {low:.4f} to {high:.4f} | {value} | | | |")


def no_input(states):
    return 0 * states[:, :1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help="integrator, cwh, or with --lograsm the names of its systems")
    parser.add_argument("--lograsm", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--seconds", type=float, default=60, help="for each of logRASM's policies")
    parser.add_argument(
        "--agents",
        type=Path,
        default=Path(tempfile.gettempdir(), "safegym-proofs"),
        help="where trained agents are kept",
    )
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    if arguments.lograsm:
        return lograsm(arguments.lograsm, arguments.tasks or list(SYSTEMS), arguments.seeds, arguments.seconds)
    print("| Case | Mean gap | Worst start | Simulated there | Cells | Seconds | Peak GB |\n|---" + "|--:" * 6 + "|")
    if arguments.quick:
        return gaps("Integrator, no input", no_input, "safegym/Integrator-v0", None, 3)
    arguments.agents.mkdir(exist_ok=True)
    tasks = arguments.tasks or ["integrator", "cwh"]
    if "integrator" in tasks:
        env = "safegym/Integrator-v0"
        agent = arguments.agents / "integrator.zip"
        if not agent.exists():
            train_agent(agent, steps=100_000, seed=0)
        parking = sg.ReachAvoid(SAFE, "hypot(position, velocity) <= 0.3", 20)
        gaps("Integrator, PPO, park within 20 steps", agent, env, parking, 10)
        gaps("Integrator, PPO, stay safe for 20 steps", agent, env, sg.ReachAvoid(SAFE, horizon=20), 10)
        published_values()
    if "cwh" in tasks:
        env = "safegym/CWH-v0"
        if not (arguments.agents / "cwh").exists():
            sg.train("PPO", env).save(arguments.agents / "cwh")
        radius = np.array([0.01, 0.01, 1e-4, 1e-4])
        for place, start in {"inside": [-0.2, -0.8, 0, 0], "by the cone": [-0.72, -0.78, 0, 0]}.items():
            for name, agent in {"open loop": open_loop(env, start), "PPO": arguments.agents / "cwh"}.items():
                gaps(f"CWH, {name}, {place}", agent, env, None, 120, sg.Box(start - radius, start + radius))
    return None


if __name__ == "__main__":
    main()
