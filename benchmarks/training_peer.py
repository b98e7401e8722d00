"""OmniSafe's PPO-Lagrangian on the tasks of ``benchmarks.training``: python -m benchmarks.training_peer TASK.

OmniSafe 0.5.0 pins old libraries, so give it a venv of its own: install safegym, then ``omnisafe`` with ``--no-deps``,
and then pandas, seaborn, tensorboard, wandb, gdown and ``"moviepy<2"``. Safety-Gymnasium is not needed.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import time
import types

import gymnasium
import numpy as np
import torch

import safegym as sg
from benchmarks.training import THRESHOLD, fresh_return, share_of, tasks

sys.modules.setdefault("safety_gymnasium", types.ModuleType("safety_gymnasium"))
import omnisafe  # noqa: E402
from omnisafe.envs.core import CMDP, env_register  # noqa: E402

N_ENVS = 16
STEPS_PER_EPOCH = 2560
CHECK_EVERY = 2
"""Epochs between the evaluations of its deterministic policy, whose time is not counted."""


class Finished(Exception):
    pass


def register(name, make, spec):
    @env_register
    class Task(CMDP):
        _support_envs = [name]
        need_auto_reset_wrapper = False
        need_time_limit_wrapper = False

        def __init__(self, env_id, num_envs=1, **_):
            mode = gymnasium.vector.AutoresetMode.SAME_STEP
            self._envs = gymnasium.vector.SyncVectorEnv(
                [lambda: sg.SpecCost(make(), spec)] * num_envs, autoreset_mode=mode
            )
            self._num_envs = num_envs
            self._observation_space = self._envs.single_observation_space
            self._action_space = self._envs.single_action_space

        def step(self, action):
            states, reward, terminated, truncated, info = self._envs.step(action.numpy())
            ended = terminated | truncated
            cost = np.where(ended, info.get("final_info", {}).get("cost", 0), info.get("cost", 0))
            extra = {}
            if ended.any():
                final = np.array(
                    [last if done else now for last, now, done in zip(info["final_obs"], states, ended, strict=True)]
                )
                extra = {"final_observation": torch.tensor(final, dtype=torch.float32), "_final_observation": ended}
            parts = (torch.tensor(part, dtype=torch.float32) for part in (states, reward, cost, terminated, truncated))
            return *parts, extra

        def reset(self, seed=None, options=None):
            return torch.tensor(self._envs.reset(seed=seed)[0], dtype=torch.float32), {}

        def set_seed(self, seed):
            self.reset(seed)

        def render(self):
            raise NotImplementedError

        def close(self):
            self._envs.close()


def frozen_policy(algorithm, action_space):
    normalizer = algorithm._env.save()["obs_normalizer"]
    mean, deviation = normalizer.mean.numpy().copy(), normalizer.std.numpy().copy()

    def act(states):
        scaled = torch.tensor((states - mean) / deviation, dtype=torch.float32)
        with torch.no_grad():
            unit = algorithm._actor_critic.actor.mean(scaled).numpy().clip(-1, 1)
        return action_space.low + (unit + 1) / 2 * (action_space.high - action_space.low)

    return act


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--lambda-lr", type=float, default=0.5, help="OmniSafe's default is 0.035")
    parser.add_argument("--lambda-init", type=float, default=20.0, help="OmniSafe's default is 0.001")
    arguments = parser.parse_args()
    _, env, spec, length, best_return = tasks(None)[arguments.task]
    make = (lambda: gymnasium.make(env)) if isinstance(env, str) else env
    best = best_return and best_return()
    register("Task-v0", make, spec)
    print("| Task | Seed | First good step | Seconds to it | Last risk | Last return |\n|---|--:|--:|--:|--:|--:|")
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            cells = run(arguments, seed, folder, env, spec, length, best, make().action_space)
        print(f"| {arguments.task} | {seed} | {' | '.join(cells)} |", flush=True)


def run(arguments, seed, folder, env, spec, length, best, action_space):
    """Train until its deterministic policy could be certified with 95% of the best return, or the steps run out."""
    settings = {
        "seed": seed,
        "train_cfgs": {"total_steps": arguments.steps, "vector_env_nums": N_ENVS, "torch_threads": 1},
        "algo_cfgs": {"steps_per_epoch": STEPS_PER_EPOCH, "update_iters": 6, "batch_size": 256},
        "model_cfgs": {"actor": {"lr": 1e-3}, "critic": {"lr": 1e-3}},
        "lagrange_cfgs": {
            "cost_limit": 0.8 * (1 - THRESHOLD),
            "lambda_lr": arguments.lambda_lr,
            "lagrangian_multiplier_init": arguments.lambda_init,
        },
        "logger_cfgs": {"use_tensorboard": False, "log_dir": folder},
    }
    algorithm = omnisafe.Agent("PPOLag", "Task-v0", custom_cfgs=settings).agent
    update = algorithm._update
    seen = types.SimpleNamespace(epochs=0, seconds=0.0, since=time.process_time(), risk=1.0, value=np.nan)

    def update_and_check():
        update()
        seen.epochs += 1
        if seen.epochs % CHECK_EVERY:
            return
        seen.seconds += time.process_time() - seen.since
        policy = frozen_policy(algorithm, action_space)
        cert = sg.certify(policy, env, spec, episodes=400, seed=seen.epochs, estimate=False, n_jobs=1)
        seen.risk = 1 - cert.successes / cert.episodes
        seen.value = fresh_return(policy, env, length, 400) if seen.risk <= 0.9 * (1 - THRESHOLD) else np.nan
        if seen.risk <= 0.9 * (1 - THRESHOLD) and (not best or share_of(seen.value, best) >= 0.95):
            raise Finished
        seen.since = time.process_time()

    algorithm._update = update_and_check
    try:
        algorithm.learn()
        first_good = ["none", f"> {seen.seconds:.0f}"]
    except Finished:
        first_good = [f"{seen.epochs * STEPS_PER_EPOCH:,}", f"{seen.seconds:.0f}"]
    return [*first_good, f"{seen.risk:.3f}", f"{seen.value:.4g}"]


if __name__ == "__main__":
    main()
