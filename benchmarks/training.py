"""How near ``train`` comes to the best constrained return, and how soon: python -m benchmarks.training [TASK...].

``--zoo FOLDER`` adds repairs of agents of DLR-RM/rl-trained-agents. ``benchmarks.training_peer`` runs OmniSafe.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

import safegym as sg
from tests.oracles.constrained import LEDGE_SPEC, Ledge, best_ledge_return

THRESHOLD = 0.95
RIDGE = """
...........
...........
...........
S.........G
.~~~~~~~~~.
"""
"""The short way runs beside the hazards, where a slip is unsafe but costs nothing."""


class StepCost(gymnasium.Wrapper):
    """The reward is the MDP's own cost alone, so that only the constraint keeps the agent from the hazards."""

    def step(self, action):
        state, _, terminated, truncated, info = self.env.step(action)
        return state, -info["step_cost"], terminated, truncated, info


class Clock(BaseCallback):
    """The CPU time at which each step was reached, the evaluations before it included."""

    def __init__(self):
        super().__init__()
        self.began = time.process_time()
        self.seconds = {0: 0.0}

    def _on_step(self):
        self.seconds[self.num_timesteps] = time.process_time() - self.began
        return True


def ridge():
    return StepCost(gymnasium.make("safegym/Gridworld-v0", map=RIDGE, slip=0.06, max_episode_steps=60))


def best_ridge_return():
    mdp = sg.tabular.MDP.from_map(RIDGE, slip=0.06)
    return -sg.tabular.solve_constrained(mdp, max_risk=1 - THRESHOLD).cost


def tasks(zoo):
    """By name: the algorithm, the env, the spec, the longest episode, and a function that gives the best return."""
    landing = sg.recipes.lunar_lander(horizon=600)
    found = {
        "ledge-1": ("PPO", Ledge, LEDGE_SPEC, 20, partial(best_ledge_return, 1 - THRESHOLD)),
        "ledge-2": ("PPO", partial(Ledge, 2), LEDGE_SPEC, 20, partial(best_ledge_return, 1 - THRESHOLD, 2)),
        "ridge": ("PPO", ridge, sg.ReachAvoid('info["cost"] == 0', 'info["is_success"]', 60), 60, best_ridge_return),
        "cwh": ("PPO", "safegym/CWH-v0", None, 5, None),
        "lander": ("PPO", "LunarLander-v3", landing, 1000, None),
    }
    if zoo is not None:
        resting = sg.recipes.lunar_lander(horizon=600, engines_off=True)
        for algorithm, spec in {"ppo": resting, "a2c": landing, "dqn": landing, "trpo": landing}.items():
            found[f"repair-{algorithm}"] = (zoo / algorithm / "LunarLander-v2_1", "LunarLander-v3", spec, 1000, None)
    return found


def fresh_return(policy, env, length, episodes=2000):
    """The env's own return over new episodes, steps after a failure included."""
    episodes = 100 if length > 100 else episodes
    limits = {"minimum": -1e5, "maximum": 1e5}
    return sg.certify_mean(policy, env, "reward", horizon=length, episodes=episodes, seed=99, n_jobs=1, **limits).mean


def share_of(value, best):
    """For negative returns, which are costs, the best over the value."""
    return value / best if best > 0 else best / value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--zoo", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    known = tasks(arguments.zoo)
    print("| Task | Seed | Verdict | Share that succeeded | Return | Share of the best | First good step | Seconds |")
    print("|---|--:|---|--:|--:|--:|--:|--:|")
    for name in arguments.tasks or (["ledge-1"] if arguments.quick else known):
        algorithm, env, spec, length, best_return = known[name]
        best = best_return and best_return()
        for seed in [0] if arguments.quick else arguments.seeds:
            clock = Clock()
            result = sg.train(algorithm, env, spec, threshold=THRESHOLD, seed=seed, n_jobs=1, callback=clock)
            seconds = time.process_time() - clock.began
            value = fresh_return(result.policy, env, length)
            is_good = result.history["risk"].to_numpy() <= 0.9 * (1 - THRESHOLD)
            if best:
                is_good &= share_of(result.history["return"].to_numpy(), best) >= 0.95
            step = result.history["step"][int(np.argmax(is_good))]
            first_good = f"{step:,} ({clock.seconds[step]:.0f} s)" if is_good.any() else ""
            cert = result.certificate
            share = f"{share_of(value, best):.1%}" if best else ""
            cells = [name, seed, cert.verdict, f"{cert.successes / cert.episodes:.3f}", f"{value:.4g}", share]
            print(f"| {' | '.join(map(str, cells))} | {first_good} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
