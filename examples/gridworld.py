"""Learn how safe a slippery gridworld is from samples, then find the cheapest policy whose risk is under 5%."""

import gymnasium as gym

from safegym import tabular

MAP = """
S.......
........
H..H....
.....H..
........
........
.H.H....
....H..G
"""
env = gym.make("safegym/Gridworld-v0", map=MAP, slip=0.15)
truth = tabular.MDP.from_env(env)

# A learner is told which cells a move can lead to, and nothing of the probabilities.
model = tabular.learn(env, steps=300_000, support=truth.P > 0, seed=0)
certified = tabular.solve_constrained(model, max_risk=0.05, min_goal=0.9)
print(certified)

# TD(0) checks that policy on fresh episodes, with no model at all.
bounds = tabular.td0_bounds(env, certified.policy, episodes=20_000, seed=0)
print(f"\nTD(0) puts its risk between {bounds.lower[0]:.4f} and {bounds.upper[0]:.4f}.")
print(f"Its true risk is {tabular.safety_function(truth, certified.policy)[0]:.4f}.\n")

# With the true table, the whole 5% can be spent.
print(tabular.solve_constrained(truth, max_risk=0.05))
tabular.frontier(truth).plot().figure.savefig("frontier.png")
bounds.plot(states=[0]).figure.savefig("learning.png")
print("\nWrote frontier.png and learning.png")
