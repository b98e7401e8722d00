"""How fast each kind of log is read, at two sizes, beside other readers of the same file.

python -m benchmarks.logs [--quick]
"""

from __future__ import annotations

import argparse
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata, util
from pathlib import Path

import numpy as np
from gymnasium import spaces

from safegym.transitions import Transitions

LENGTH = 500
Peers = dict[str, Callable[[], object]]


def seconds(read: Callable[[], object]) -> float:
    """The least CPU time of three runs."""
    times = []
    for _ in range(3):
        start = time.process_time()
        read()
        times.append(time.process_time() - start)
    return min(times)


def walk(rows: int) -> Transitions:
    """Episodes of a random walk with 4 states and 1 action."""
    rng = np.random.default_rng(0)
    paths = rng.normal(size=(rows // LENGTH, LENGTH + 1, 4)).cumsum(axis=1)
    return Transitions(
        paths[:, :-1].reshape(rows, 4),
        rng.uniform(-1, 1, rows),
        paths[:, 1:].reshape(rows, 4),
        rewards=rng.normal(size=rows),
        truncated=np.arange(rows) % LENGTH == LENGTH - 1,
        episode=np.arange(rows) // LENGTH,
    )


def csv_peers(path: Path) -> Peers:
    peers: Peers = {"np.loadtxt": partial(np.loadtxt, path, delimiter=",", skiprows=1)}
    for name in "pandas", "polars":
        if util.find_spec(name):
            peers[f"{name}.read_csv"] = partial(importlib.import_module(name).read_csv, path)
    return peers


def write_buffer(log: Transitions, path: Path) -> None:
    from stable_baselines3.common.buffers import ReplayBuffer

    buffer = ReplayBuffer(len(log) + 1, spaces.Box(-np.inf, np.inf, (4,)), spaces.Box(-1, 1, (1,)), "cpu")
    parts = {"observations": log.states, "next_observations": log.next_states, "actions": log.actions}
    for name, values in (parts | {"rewards": log.rewards, "dones": log.truncated, "timeouts": log.truncated}).items():
        getattr(buffer, name)[:-1, 0] = values
    buffer.pos = len(log)
    path.write_bytes(pickle.dumps(buffer, pickle.HIGHEST_PROTOCOL))


def files(log: Transitions, folder: Path) -> Iterator[tuple[str, Path, Peers]]:
    """Each kind of file, written in turn, with the peers that read it."""
    path = folder / "log.npz"
    log.save(path)
    yield "safegym .npz", path, {"np.load": lambda: dict(np.load(path))}
    columns = {"observations": log.states, "next_observations": log.next_states, "timeouts": log.truncated}
    np.savez(path, **columns, actions=log.actions, rewards=log.rewards)
    yield "D4RL .npz", path, {"np.load": lambda: dict(np.load(path))}
    path = folder / "buffer.pkl"
    write_buffer(log, path)
    yield "replay buffer", path, {"pickle.loads": lambda: pickle.loads(path.read_bytes())}
    if util.find_spec("minari"):
        dataset = log.to_minari("walk-v0", root=folder)
        yield "Minari", folder / "walk-v0", {"iterate_episodes": lambda: list(dataset.iterate_episodes())}
    path = folder / "log.csv"
    steps = np.column_stack([log.episode, np.arange(len(log)) % LENGTH, log.states, log.actions])
    np.savetxt(path, steps, ["%d"] * 2 + ["%.6f"] * 5, ",", header="episode,step,x0,x1,x2,x3,u0", comments="")
    yield "CSV, time steps, 6 decimals", path, csv_peers(path)
    header = "x0,x1,x2,x3,u0,next_x0,next_x1,next_x2,next_x3"
    for kind, form in ("6 decimals", "%.6f"), ("17 digits", "%.17g"):
        np.savetxt(path, np.hstack([log.states, log.actions, log.next_states]), form, ",", header=header, comments="")
        yield f"CSV, transitions, {kind}", path, csv_peers(path)


def fresh(code: str) -> float:
    """CPU time of a statement in a new process that has imported safegym's logs, and nothing that they load later."""
    prelude = "import time, numpy as np; from safegym.transitions import Transitions; start = time.process_time()"
    script = f"{prelude}; {code}; print(time.process_time() - start)"
    return float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    sizes = (1_000, 10_000) if parser.parse_args().quick else (100_000, 1_000_000)
    os.environ.setdefault("POLARS_MAX_THREADS", "1")
    for name in "numpy", "pandas", "polars", "minari":
        print(f"- {name} {metadata.version(name)}" if util.find_spec(name) else f"- {name}: not installed, skipped")
    print("\n| Log | Rows | `Transitions.load`, s | Peers, s |\n|---|---|---|---|")
    first_calls = []
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            for kind, path, peers in files(walk(rows), Path(folder)):
                others = ", ".join(f"`{name}` {seconds(read):.3f}" for name, read in peers.items())
                print(f"| {kind} | {rows:,} | {seconds(partial(Transitions.load, path)):.3f} | {others} |", flush=True)
                if path.suffix == ".csv" and rows == sizes[-1]:
                    ours = fresh(f"Transitions.load({str(path)!r})")
                    theirs = fresh(f"np.loadtxt({str(path)!r}, delimiter=',', skiprows=1)")
                    first_calls.append(f"| {kind} | {rows:,} | {ours:.3f} | {theirs:.3f} |")
    print("\n| First call in a new process | Rows | `Transitions.load`, s | `np.loadtxt`, s |\n|---|---|---|---|")
    print("\n".join(first_calls))


if __name__ == "__main__":
    main()
