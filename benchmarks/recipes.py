"""The ready-made specs against the simulators' own state: python -m benchmarks.recipes FOLDER.

FOLDER is a checkout of DLR-RM/rl-trained-agents. Its agents load without trust; those that need wrappers are left out.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.box2d.lunar_lander import heuristic

import safegym as sg
from tests.oracles.simulators import Landing, Walking, disagreements, played

LANDINGS = 50
WALKS = 6
ZERO_FORCES = {"use_contact_forces": True, "contact_force_range": (0, 0)}
"""The agents of Ant-v3 take contact forces, and walk only if those are 0."""
# By the env in a run's name: today's id, its arguments, and the recipe.
TASKS = {
    "LunarLander-v2": ("LunarLander-v3", {}, sg.recipes.lunar_lander),
    "LunarLanderContinuous-v2": ("LunarLanderContinuous-v3", {}, sg.recipes.lunar_lander),
    "Hopper-v3": ("Hopper-v4", {}, sg.recipes.hopper),
    "Walker2d-v3": ("Walker2d-v4", {}, sg.recipes.walker2d),
    "HalfCheetah-v3": ("HalfCheetah-v4", {}, sg.recipes.half_cheetah),
    "Ant-v3": ("Ant-v4", ZERO_FORCES, sg.recipes.ant),
    "Humanoid-v3": ("Humanoid-v4", {}, sg.recipes.humanoid),
}


def act_with(policy, observation):
    return policy(observation[None])[0]


def row(name, env, agents, spec):
    """The simpler spec is "both legs touch the ground" for a lander, and "not terminated" for a walker."""
    is_lander = "Lunar" in env.spec.id
    referee = Landing(env) if is_lander else Walking(env)
    episodes = 0
    met = 0
    wrong = 0
    wrongly_passed = 0
    for act in agents:
        cert, truths = played(referee, act, spec, range(LANDINGS if is_lander else WALKS))
        episodes += cert.episodes
        met += cert.successes
        wrong += disagreements(cert, truths)
        if is_lander:
            wrongly_passed += sum(truth["touched_down"] and truth["crashed"] for truth in truths)
        else:
            wrongly_passed += sum(not truth["terminated"] and not truth["met"] for truth in truths)
    print(f"| {name} | {len(agents)} | {episodes} | {met} | {wrong} | {wrongly_passed} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    warnings.simplefilter("ignore")
    print("| Env | Agents | Episodes | Met the recipe | Unlike the simulator | Passed wrongly by the simpler spec |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in ("LunarLander-v3", "LunarLanderContinuous-v3"):
        env = gym.make(name, enable_wind=True)
        row(f"{name} in wind, Gymnasium's heuristic", env, [partial(heuristic, env)], sg.recipes.lunar_lander())
    for run, (name, arguments, recipe) in TASKS.items():
        runs = sorted({file.parent for file in folder.glob(f"*/{run}_1/*.zip")})
        policies = [sg.load_policy(path) for path in runs]
        agents = [partial(act_with, policy) for policy in policies if not policy.env_setup.wrappers]
        row(name, gym.make(name, **arguments), agents, recipe())


if __name__ == "__main__":
    main()
