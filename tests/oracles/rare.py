"""Systems whose tiny probabilities of failure are known exactly. Each function gives the arguments and the truth."""

import gymnasium
import numpy as np
from scipy import optimize, stats

import safegym as sg
from safegym.envs.system import make_system


def rest(states):
    return np.zeros((len(states), 1))


def chain_risk(mean, tail, low, high, steps, start=0.0, cells=600):
    """P(x leaves [low, high]) for x' = mean(x) + w, where ``tail(t)`` is P(w > t) and w is symmetric.

    The recursion carries the probability of failure itself, so that a tiny one keeps its digits.
    """
    edges = np.linspace(low, high, cells + 1)
    means = mean(np.append((edges[1:] + edges[:-1]) / 2, start))[:, None]
    kernel = np.abs(np.diff(np.where(edges.mean() > means, tail(edges - means), tail(means - edges)), axis=1))
    leaves = (tail(high - means) + tail(means - low))[:, 0]
    risk = np.zeros(cells + 1)
    for _ in range(steps):
        risk = leaves + kernel @ risk[:-1]
    return risk[-1]


class Chain(gymnasium.Env):
    """x' = 0.9 x - 0.2 sin(x) + w from 0, where w is normal or Laplace, with a scale of 0.1."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, noise="normal"):
        self.noise = noise

    @staticmethod
    def mean(x):
        return 0.9 * x - 0.2 * np.sin(x)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = 0.0
        return np.array([self.x]), {}

    def step(self, action):
        self.x = self.mean(self.x) + getattr(self.np_random, self.noise)(0, 0.1)
        return np.array([self.x]), 0.0, False, False, {}


def _limit_for(risk_at, target, low, high):
    return optimize.brentq(lambda limit: np.log(risk_at(limit) / target), low, high, xtol=1e-4)


def nonlinear_chain(target, noise="normal", steps=20):
    tail = {"normal": stats.norm, "laplace": stats.laplace}[noise](0, 0.1).sf

    def risk_at(limit):
        return chain_risk(Chain.mean, tail, -limit, limit, steps)

    limit = _limit_for(risk_at, target, 0.2, 3 if noise == "laplace" else 1.2)
    return (rest, lambda: Chain(noise), sg.ReachAvoid(f"abs(x[0]) <= {limit}", horizon=steps)), {}, risk_at(limit)


def laplace_chain(target):
    return nonlinear_chain(target, "laplace", steps=10)


def integrator(target, steps=30):
    """One integrator under u = -2 x, which saturates at 1: x' = x + 0.25 clip(-2 x) + w."""

    def risk_at(limit):
        return chain_risk(lambda x: x + 0.25 * np.clip(-2 * x, -1, 1), stats.norm(0, 0.1).sf, -limit, limit, steps)

    limit = _limit_for(risk_at, target, 0.2, 1.2)
    spec = sg.ReachAvoid(f"abs(x[0]) <= {limit}", horizon=steps)
    return (
        (lambda x: -2 * x, "safegym/Integrator-v0", spec),
        {"env_kwargs": {"dim": 1}, "starts": [0.0]},
        risk_at(limit),
    )


def two_ways(target):
    """A double integrator at rest fails by its final position or by its final speed, each with half of the risk."""
    system = make_system("safegym/Integrator-v0")
    deviations = np.sqrt(np.diag(_covariance(system.A.toarray(), system.variances, 10)))
    position, speed = deviations * stats.norm.isf(target / 2)
    # The two are positively correlated, so to be too far right and too fast to the left at once is far rarer.
    spec = sg.ReachAvoid("True", f"position <= {position} and velocity >= {-speed}", 10, "terminal")
    return (rest, "safegym/Integrator-v0", spec), {"starts": [0.0, 0.0]}, target


def docking(target):
    """CWH with no thrust is linear, so the final along-track position is normal."""
    system = make_system("safegym/CWH-v0")
    start = np.array([0, -1.0, 0, 0])
    mean = np.linalg.matrix_power(system.A, 5) @ start
    limit = mean[1] + np.sqrt(_covariance(system.A, system.variances, 5)[1, 1]) * stats.norm.isf(target)
    spec = sg.ReachAvoid("True", f"z2 <= {limit}", 5, "terminal")
    return (lambda x: np.zeros((len(x), 2)), "safegym/CWH-v0", spec), {"starts": start}, target


def _covariance(matrix, variances, steps):
    covariance = np.zeros(matrix.shape)
    for _ in range(steps):
        covariance = matrix @ covariance @ matrix.T + np.diag(variances)
    return covariance


def _finite(transitions, unsafe, steps):
    """The chain starts in state 0. The states are then shuffled, so that their numbers say nothing of the risk."""
    order = np.random.default_rng(0).permutation(len(transitions))
    new_number = np.argsort(order)
    mdp = sg.tabular.MDP(transitions[order][:, order][:, None], unsafe=[new_number[unsafe]], initial=new_number[0])
    spec = sg.ReachAvoid(f"state != {new_number[unsafe]}", horizon=steps)
    truth = np.linalg.matrix_power(transitions, steps)[0, unsafe]
    return (np.zeros(len(order), int), "safegym/MDP-v0", spec), {"env_kwargs": {"mdp": mdp}}, truth


def queue(target, size=12, steps=60):
    """A queue that grows with probability p and otherwise shrinks. It fails when it is full."""

    def transitions(p):
        matrix = np.diag(np.full(size, p), 1) + np.diag(np.full(size, 1 - p), -1)
        matrix[0, 0] = 1 - p
        matrix[size] = np.eye(size + 1)[size]
        return matrix

    p = _limit_for(lambda p: np.linalg.matrix_power(transitions(p), steps)[0, size], target, 0.02, 0.5)
    return _finite(transitions(p), size, steps)


def repairs(target, parts=7, steps=40):
    """Each working part breaks with probability q in a step, and with 0.3 all are repaired. It fails if all break."""

    def transitions(q):
        matrix = np.zeros((parts + 1, parts + 1))
        for broken in range(parts):
            matrix[broken, broken:] = 0.7 * stats.binom.pmf(np.arange(parts - broken + 1), parts - broken, q)
            matrix[broken, 0] += 0.3
        matrix[parts, parts] = 1
        return matrix

    q = _limit_for(lambda q: np.linalg.matrix_power(transitions(q), steps)[0, parts], target, 0.002, 0.3)
    return _finite(transitions(q), parts, steps)


SYSTEMS = {each.__name__: each for each in (integrator, two_ways, docking, queue, nonlinear_chain)}
KEPT_ASIDE = {each.__name__: each for each in (repairs, laplace_chain)}
