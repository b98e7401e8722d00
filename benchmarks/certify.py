"""Episodes a second for a PPO agent, beside PyDSMC and SB3's evaluate_policy: python -m benchmarks.certify."""

import argparse
import importlib.util
import logging
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from importlib.metadata import version
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

import safegym as sg


class Tank(gym.Env):
    """A user's own env, as such envs are usually written: a level, a valve and a noisy inflow."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(0.4, 0.6, 2)
        return self.state.astype(np.float32), {}

    def step(self, action):
        level, inflow = self.state
        inflow = 0.9 * inflow + 0.05 + self.np_random.normal(0, 0.02)
        level += 0.05 * (inflow - (0.7 + 0.5 * np.clip(action[0], -1, 1)) * np.sqrt(max(level, 0)))
        self.state = np.array([level, inflow])
        return self.state.astype(np.float32), -abs(level - 0.5), False, False, {"cost": float(level > 0.9)}


gym.register("Tank-v0", Tank, max_episode_steps=100)

# Each spec holds to the time limit, so that every tool takes the same steps. The last number is our episodes.
CASES = {
    "CartPole-v1": ("not terminated", 30_000),
    "safegym/Integrator-v0": ("abs(x[0]) < 99", 1_000_000),
    "safegym/CWH-v0": ("abs(x[0]) < 99", 1_000_000),
    "Pendulum-v1": ("abs(x[2]) < 99", 3000),
    "Acrobot-v1": ("abs(x[4]) < 99", 1000),
    "Tank-v0": ("abs(x[0]) < 99", 10_000),
}


def agent(name):
    """PPO's default 64 x 64 network. On CartPole it imitates a controller that balances for all 500 steps."""
    model = PPO("MlpPolicy", gym.make(name), seed=0, device="cpu")
    optimizer = torch.optim.Adam(model.policy.parameters(), 3e-3)
    for _ in range(300 * (name == "CartPole-v1")):
        states = torch.randn(512, 4) * torch.tensor([0.5, 0.5, 0.05, 0.5])
        pushes = (states @ torch.tensor([0.1, 0.3, 2.5, 0.5]) > 0).long()
        optimizer.zero_grad()
        (-model.policy.get_distribution(states).log_prob(pushes).mean()).backward()
        optimizer.step()
    return model


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def rate(run, unit, budget):
    """Episodes a second of ``run(episodes)``: the best of one ``unit`` and a budget's worth, on 2 threads and 1."""
    rates = []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        rates.append(unit / seconds(partial(run, unit)))
    if episodes := unit * int(budget * rates[-1] / unit):
        rates.append(episodes / seconds(partial(run, episodes)))
    return max(rates)


def sb3_rate(model, name, copies, budget):
    env = DummyVecEnv([partial(gym.make, name)] * copies)
    return rate(lambda episodes: evaluate_policy(model, env, episodes, warn=False), copies, budget)


def pydsmc_rate(model, name, mode, copies, budget):
    from pydsmc import Evaluator, create_custom_property

    env = gym.make_vec(name, copies, mode)

    def run(episodes):
        evaluator = Evaluator(env=[env], log_dir=None, log_level=logging.ERROR)
        check = lambda _, steps: float(steps[-1][3])  # noqa: E731  (the cheapest property: the last step's flag)
        evaluator.register_property(create_custom_property("failed", check, epsilon=None, bounds=(0, 1), binomial=True))
        batch = {"num_initial_episodes": episodes, "num_episodes_per_policy_run": episodes}
        evaluator.eval(model, episode_limit=episodes, stop_on_convergence=False, deterministic=True, **batch)

    return rate(run, copies, budget)


def time_in_step(name, model, spec, episodes):
    """The share of a one-process run that is spent in ``env.step``, from replaying its actions on a bare env."""
    log, env = sg.collect(name, model, steps=20 * spec.horizon), gym.make(name).unwrapped
    actions = log.action_layout.unstack(log.actions)
    env.reset(seed=0)
    bare = min(seconds(lambda: [env.step(action) for action in actions]) for _ in range(3)) / len(actions)
    whole = seconds(lambda: sg.certify(model, name, spec, episodes=episodes, estimate=False, n_jobs=1))
    return bare * spec.horizon * episodes / whole


def episodes_table(quick):
    budget, has_pydsmc = 0.3 if quick else 1.5, importlib.util.find_spec("pydsmc") is not None
    print(
        "| Environment | Episodes | safegym | PyDSMC, best | `evaluate_policy`, best | its default | Outside `step` |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, (safe, episodes) in CASES.items():
        model, episodes, native = agent(name), episodes // (10 if quick else 1), gym.spec(name).vector_entry_point
        spec = sg.ReachAvoid(safe, horizon=gym.spec(name).max_episode_steps, on_termination="failure")
        ours = episodes / seconds(partial(sg.certify, model, name, spec, episodes=episodes, estimate=False))
        settings = (
            [("vector_entry_point", 256), ("vector_entry_point", 1024)] if native else [("sync", 64), ("sync", 256)]
        )
        peers = [
            max(pydsmc_rate(model, name, *setting, budget) for setting in settings) if has_pydsmc else None,
            max(sb3_rate(model, name, copies, budget) for copies in (64, 256)),
            sb3_rate(model, name, 1, budget),
        ]
        cells = ["not installed" if peer is None else f"{peer:,.1f} ({ours / peer:,.1f}x)" for peer in peers]
        outside = "" if native else f"{max(1 - time_in_step(name, model, spec, episodes // 4), 0):.0%}"
        print(f"| {name} | {episodes:,} | {ours:,.0f} | {' | '.join(cells)} | {outside} |", flush=True)


def command_seconds(*arguments, repeats=2):
    run = partial(subprocess.run, [sys.executable, *map(str, arguments)], capture_output=True, check=False)
    return min(seconds(run) for _ in range(repeats))


def commands_table():
    print("\n| `safegym certify`, in seconds | Episodes alone | With the embedding |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, safe, horizon, plan in [
            ("CartPole-v1", "not terminated", 200, "--threshold 0.99"),
            ("CartPole-v1", "not terminated", 500, "--threshold 0.9999"),
            ("Pendulum-v1", "abs(x[2]) < 7", 200, "--episodes 1000"),
            ("safegym/Integrator-v0", "max(abs(x)) <= 1", 10, "--episodes 4000"),
        ]:
            agent(name).save(path := Path(folder) / "agent.zip")
            arguments = ["-m", "safegym", "certify", path, "--env", name, "--safe", safe, "--horizon", horizon]
            alone, both = (command_seconds(*arguments, *plan.split(), *extra) for extra in (["--no-estimate"], []))
            print(f"| {name}, horizon {horizon}, `{plan}` | {alone:.2f} | {both:.2f} |", flush=True)
    print("\n| Start-up | Seconds |\n|---|--:|")
    for label, arguments in [
        ("import gymnasium", ["-c", "import gymnasium"]),
        ("import safegym", ["-c", "import safegym"]),
        ("safegym --help", ["-m", "safegym", "--help"]),
    ]:
        print(f"| `{label}` | {command_seconds(*arguments, repeats=5):.2f} |")


def memory_table(quick):
    print("\n| Episodes of safegym/CWH-v0, one process | Seconds | Peak MB |\n|---|--:|--:|")
    code = (
        "import safegym as sg, time; began = time.perf_counter()\n"
        "sg.certify(lambda x: -0.05 * x[:, :2], 'safegym/CWH-v0', episodes={}, estimate=False, n_jobs=1)\n"
        "peak = next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1]\n"
        "print(f'{{time.perf_counter() - began:.2f}} | {{int(peak) / 1024:.0f}}')"
    )
    for episodes in (10**4, 10**5) if quick else (10**5, 10**6, 10**7):
        figures = subprocess.check_output([sys.executable, "-c", code.format(episodes)], text=True).strip()
        print(f"| {episodes:,} | {figures} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    warnings.simplefilter("ignore")
    names = [name for name in ("gymnasium", "stable_baselines3", "torch", "pydsmc") if importlib.util.find_spec(name)]
    print(", ".join(f"{name} {version(name)}" for name in names), "\n")
    episodes_table(quick)
    commands_table()
    memory_table(quick)


if __name__ == "__main__":
    main()
