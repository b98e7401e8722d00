"""What operating conditions cost, beside the bare run and a user's wrapper: python -m benchmarks.conditions."""

import argparse
import time
from functools import partial

import gymnasium
import numpy as np

import safegym as sg


def balance(states):
    return states @ [0.1, 0.3, 2.5, 0.5] > 0


def brake(states):
    return -states.sum(axis=1)


def coast(states):
    return -0.1 * states[:, :2]


class NoisyWrapper(gymnasium.ObservationWrapper):
    """What a user would write for sensor noise."""

    def observation(self, observation):
        return observation + self.np_random.normal(0, 0.002, observation.shape).astype(observation.dtype)


DISTURBANCES = {
    "Sensor noise": {"sensor_noise": 0.002},
    "Action noise": {"action_noise": 0.01},
    "Delay of 1": {"action_delay": 1},
    "All three": {"sensor_noise": 0.002, "action_noise": 0.01, "action_delay": 1},
}


def idle(states):
    return np.zeros(len(states), int)


def lasting(horizon):
    """A spec that no condition violates, so that every run takes about as many steps."""
    return sg.ReachAvoid("abs(x[0]) < 1e9", horizon=horizon, on_termination="success")


# The agent, the horizon, the episodes, the env's keywords, and what is varied.
TASKS = {
    "CartPole-v1": (balance, 200, 30_000, {}, {"force_mag": (8, 12), "length": (0.4, 0.6)}),
    "safegym/Integrator-v0": (brake, 20, 200_000, {}, {"variance": (0, 0.02), "period": (0.2, 0.3)}),
    "safegym/CWH-v0": (coast, 5, 400_000, {}, {"mass": (250, 350), "orbital_rate": (0.001, 0.0011)}),
    "safegym/Gridworld-v0": (idle, 50, 100_000, {}, {"slip": (0.1, 0.2)}),
    "LunarLander-v3": (idle, 50, 400, {"enable_wind": True}, {"wind_power": (0, 20)}),
}


def seconds(agent, env, spec, episodes, repeats, **options):
    """The least processor time of a few runs, set-up included."""
    times = []
    for _ in range(repeats):
        began = time.process_time()
        sg.certify(agent, env, spec, episodes=episodes, estimate=False, n_jobs=1, **options)
        times.append(time.process_time() - began)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    repeats = 1 if quick else 3
    print(f"| Env | Bare, episodes a second | {' | '.join(DISTURBANCES)} | `vary` | Noise by a wrapper |")
    print("|---" + "|--:" * (len(DISTURBANCES) + 3) + "|")
    for env, (agent, horizon, episodes, env_kwargs, vary) in TASKS.items():
        episodes //= 10 if quick else 1
        run = partial(seconds, agent, env, lasting(horizon), env_kwargs=env_kwargs)
        bare = run(episodes, repeats)
        cells = [f"{episodes / bare:,.0f}"]
        is_discrete = "Gridworld" in env
        for conditions in [*DISTURBANCES.values(), {"vary": vary}]:
            applies = not (is_discrete and "sensor_noise" in conditions)
            cells.append(f"{run(episodes, repeats, **conditions) / bare:.2f}x" if applies else "")
        fewer = max(episodes // 50, min(episodes, 400))
        wrapped = "" if is_discrete else f"{run(fewer, 1, wrappers=[NoisyWrapper]) / fewer / (bare / episodes):.1f}x"
        print(f"| {env} | {' | '.join(cells)} | {wrapped} |", flush=True)


if __name__ == "__main__":
    main()
