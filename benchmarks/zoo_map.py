"""The safety map of public agents, beside boosted trees: python -m benchmarks.zoo_map FOLDER.

FOLDER is a checkout of DLR-RM/rl-trained-agents. Each agent gets a spec that it meets about 70% of the time.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np

import safegym as sg

EPISODES = 400
PILOT_EPISODES = 40
SUCCESS_RATE = 0.7
# By the env in the run's name: today's id, the column to bound or None to reach the goal in time, and the horizon.
TASKS = {
    "Acrobot-v1": ("Acrobot-v1", None, 500),
    "MountainCar-v0": ("MountainCar-v0", None, 200),
    "CartPole-v1": ("CartPole-v1", 0, 200),
    "Pendulum-v1": ("Pendulum-v1", 2, 100),
    "LunarLander-v2": ("LunarLander-v3", 0, 240),
    "LunarLanderContinuous-v2": ("LunarLanderContinuous-v3", 4, 200),
    "BipedalWalker-v3": ("BipedalWalker-v3", 0, 100),
    "Hopper-v3": ("Hopper-v4", 1, 120),
    "Walker2d-v3": ("Walker2d-v4", 1, 120),
    "HalfCheetah-v3": ("HalfCheetah-v4", 1, 120),
    "Swimmer-v3": ("Swimmer-v4", 0, 100),
}
DEVELOPMENT = [
    *("ppo/Acrobot-v1", "dqn/MountainCar-v0", "a2c/CartPole-v1", "sac/Pendulum-v1", "trpo/LunarLander-v2"),
    *("a2c/Walker2d-v3", "ppo/Hopper-v3", "trpo/HalfCheetah-v3"),
]
KEPT_ASIDE = ["qrdqn/Acrobot-v1", "ppo/LunarLanderContinuous-v2", "ppo/BipedalWalker-v3", "trpo/Swimmer-v3"]


def spec_for(agent, env, column, horizon):
    log = sg.collect(env, agent, PILOT_EPISODES * min(horizon, 150), episode_length=horizon, seed=1, n_jobs=1)
    episodes = log.episodes()[:-1]
    if column is None:
        steps = int(np.quantile([len(rows) for rows in episodes], SUCCESS_RATE))
        return sg.ReachAvoid(target="terminated", horizon=steps)
    bound = np.quantile([np.abs(log.next_states[rows, column]).max() for rows in episodes], SUCCESS_RATE)
    return sg.ReachAvoid(f"abs(x[{column}]) <= {bound:.5g}", horizon=horizon, on_termination="success")


def episodes_of(agent, env, spec, seed):
    """``(episode, step, state, success)`` for every step that was open."""
    from safegym.rollouts import prepare

    job = prepare(agent, env, spec, seed=seed, purpose="certify").job
    parts = []
    outcomes = []
    for block in job.blocks(EPISODES):

        def watch(offset, moment, first=block.first):
            going = moment.outcome == 0
            steps = np.full(going.sum(), moment.frame.step)
            parts.append((first + offset + moment.rows[going], steps, moment.frame.states[going]))

        outcomes.append(job.run(block, watch).outcome)
    job.close()
    episodes, steps, states = map(np.concatenate, zip(*parts, strict=True))
    return episodes, steps, states, (np.concatenate(outcomes) == 1)[episodes]


def brier_scores(safety, horizon, training, fresh):
    """For the start, a quarter and half of the horizon: those of the map, a constant and boosted trees."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    _, steps, states, success = training
    trees = HistGradientBoostingClassifier(random_state=0).fit(np.column_stack([steps, states]), success)
    scores = []
    for step in (0, horizon // 4, horizon // 2):
        rows = fresh[1] == step
        truth = fresh[3][rows]
        by_trees = trees.predict_proba(np.column_stack([fresh[1][rows], fresh[2][rows]]))[:, -1]
        predictions = safety(fresh[2][rows], step), success[steps == step].mean(), by_trees
        scores.append([np.mean((prediction - truth) ** 2) for prediction in predictions])
    return np.array(scores)


def plain_loop_seconds(agent, env, spec):
    """Of one step in a plain loop: one env, the agent called on one state at a time, and no spec."""
    from safegym.rollouts import prepare

    setup = prepare(agent, env, spec, seed=0, purpose="certify")
    observation, _ = setup.source.env.reset(seed=0)
    steps = 20 * spec.horizon
    began = time.process_time()
    for step in range(steps):
        observation, _, terminated, _, _ = setup.source.env.step(setup.policy(observation[None])[0])
        if terminated or (step + 1) % spec.horizon == 0:
            observation, _ = setup.source.env.reset()
    setup.job.close()
    return (time.process_time() - began) / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--agents", nargs="*", default=DEVELOPMENT + KEPT_ASIDE)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Agent | N | Bounds | Map's mean | Start | Quarter | Half | `certify`, s | Plain loop, s |")
    print("|---|--:|---|--:|---|---|---|--:|--:|")
    all_scores = []
    for name in arguments.agents:
        agent = arguments.folder / f"{name}_1"
        env, column, horizon = TASKS[name.partition("/")[2]]
        spec = spec_for(agent, env, column, horizon)
        began = time.process_time()
        cert = sg.certify(agent, env, spec, episodes=EPISODES, n_jobs=1)
        seconds = time.process_time() - began
        training = episodes_of(agent, env, spec, 0)
        scores = brier_scores(cert.safety, spec.horizon, training, episodes_of(agent, env, spec, 2))
        all_scores.append(scores)
        plain = plain_loop_seconds(agent, env, spec) * len(training[1])
        cells = [name, spec.horizon, f"{cert.lower:.2f} to {cert.upper:.2f}", f"{cert.estimate.mean:.2f}"]
        cells += [" / ".join(f"{score:.3f}" for score in row) for row in scores]
        print("|", " | ".join(map(str, [*cells, f"{seconds:.1f}", f"{plain:.1f}"])), "|", flush=True)
    print("\nMean Brier score of the map, a constant and the trees:", np.mean(all_scores, axis=(0, 1)).round(4))


if __name__ == "__main__":
    main()
