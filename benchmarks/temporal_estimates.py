"""Formulas estimated from a log, against simulated truth: python -m benchmarks.temporal_estimates [--quick]."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import safegym as sg
from benchmarks.embedding_systems import SYSTEMS, table
from benchmarks.small_map import SystemEnv

TRANSITIONS = 20_000
STARTS = 40
PATHS = 1000
EPISODES = 500
CANDIDATES = {
    "cart-pole": [0, 1],
    "heater": [0, 1, 2],
    "pendulum": np.linspace(-2, 2, 5),
    "boat": np.linspace(-1, 1, 5),
}
SEEDS = 1 if "--quick" in sys.argv else 3


@dataclass(frozen=True)
class Case:
    """``holds(x, u)`` judges whole traces ``(d, N + 1, n)`` and actions ``(m, N, n)``. It uses none of safegym."""

    system: str
    kind: str
    formula: str
    horizon: int
    holds: Callable


def responds(trigger, goal, within, last):
    """Each trigger up to step ``last`` has a goal in its window."""
    return np.all([~trigger[k] | goal[k : k + within + 1].any(axis=0) for k in range(last + 1)], axis=0)


def settles(inside, by):
    return inside[by:].all(axis=0)


def in_order(first, second):
    return (np.logical_or.accumulate(first, axis=0) & second).any(axis=0)


def is_smooth(actions, limit):
    return (np.abs(np.diff(actions, axis=0)) <= limit).all(axis=0)


CASES = [
    Case(
        "cart-pole",
        "response",
        "always(abs(x[2]) <= 0.2095) and "
        "always(implies(abs(x[2]) > 0.08, eventually(abs(x[2]) < 0.04, within=20)), within=80)",
        100,
        lambda x, u: (abs(x[2]) <= 0.2095).all(axis=0) & responds(abs(x[2]) > 0.08, abs(x[2]) < 0.04, 20, 80),
    ),
    Case(
        "heater",
        "response",
        "always(implies(x[0] < 19, eventually(x[0] > 20, within=10)), within=50)",
        60,
        lambda x, u: responds(x[0] < 19, x[0] > 20, 10, 50),
    ),
    Case(
        "glider",
        "response",
        "always(abs(x[0] - 1200) <= 8) and "
        "always(implies(abs(x[0] - 1200) > 4, eventually(abs(x[0] - 1200) < 2, within=15)), within=45)",
        60,
        lambda x, u: (abs(x[0] - 1200) <= 8).all(axis=0) & responds(abs(x[0] - 1200) > 4, abs(x[0] - 1200) < 2, 15, 45),
    ),
    Case(
        "pendulum",
        "settle and stay",
        "always(abs(x[0]) <= 0.6) and eventually(always(abs(x[0]) < 0.1), within=20)",
        60,
        lambda x, u: (abs(x[0]) <= 0.6).all(axis=0) & settles(abs(x[0]) < 0.1, 20),
    ),
    Case(
        "reactor",
        "settle and stay",
        "always(x[0] <= 5.06e5) and eventually(always(x[0] < 5.02e5), within=20)",
        60,
        lambda x, u: (x[0] <= 5.06e5).all(axis=0) & settles(x[0] < 5.02e5, 20),
    ),
    Case(
        "ball",
        "sequence",
        "always(x[0] <= 0.95) and eventually(x[0] < -0.8 and eventually(x[0] > 0.3))",
        40,
        lambda x, u: (x[0] <= 0.95).all(axis=0) & in_order(x[0] < -0.8, x[0] > 0.3),
    ),
    Case(
        "boat",
        "sequence",
        "eventually(hypot(x[0], x[1] - 0.2) < 0.3 and eventually(hypot(x[0] - 1.1, x[1]) < 0.2))",
        30,
        lambda x, u: in_order(np.hypot(x[0], x[1] - 0.2) < 0.3, np.hypot(x[0] - 1.1, x[1]) < 0.2),
    ),
    Case(
        "pendulum",
        "action rate",
        "always(abs(x[0]) <= 0.6 and abs(action[0] - prev(action[0])) <= 1)",
        50,
        lambda x, u: (abs(x[0]) <= 0.6).all(axis=0) & is_smooth(u[0], 1),
    ),
    Case(
        "boat",
        "action rate",
        "always(abs(action[0] - prev(action[0])) <= 0.7)",
        15,
        lambda x, u: is_smooth(u[0], 0.7),
    ),
]


def truth(case, starts):
    """``(n,)`` shares of simulated episodes that meet the formula."""
    system = SYSTEMS[case.system]
    rng = np.random.default_rng(1)
    states = [np.repeat(starts, PATHS, axis=0)]
    actions = []
    with np.errstate(all="ignore"):  # a reactor that has failed runs away
        for _ in range(case.horizon):
            actions.append(system.policy(states[-1]))
            states.append(system.step(states[-1], actions[-1], rng))
        held = case.holds(np.transpose(states, (2, 0, 1)), np.transpose(actions, (2, 0, 1)))
    return held.reshape(len(starts), PATHS).mean(axis=1)


def measure(case):
    system = SYSTEMS[case.system]
    starts = system.starts(STARTS, np.random.default_rng(7))
    expected = truth(case, starts)
    results = []
    for seed in range(SEEDS):
        log = system.log(TRANSITIONS, seed)
        began = time.process_time()
        safety = sg.fit(log, seed=seed).evaluate(system.policy, sg.Spec(case.formula, case.horizon))
        value, low, high, _ = safety.answer(starts)
        held = (low - 0.01 <= expected) & (expected <= high + 0.01)
        results.append([value.mean(), np.abs(value - expected).mean(), held.mean(), time.process_time() - began])
    return [case.system, case.kind, str(case.horizon), expected.mean(), *np.mean(results, axis=0)]


def measure_best(case):
    """The success of the system's own policy and of the maximal one, in fresh episodes; and the latter's estimate."""
    system = SYSTEMS[case.system]
    spec = sg.Spec(case.formula, case.horizon)
    log = system.log(TRANSITIONS, 0, explore=0.5)
    began = time.process_time()
    best = sg.fit(log).maximize(spec, actions=np.reshape(CANDIDATES[case.system], (-1, 1)))
    seconds = time.process_time() - began
    rates = [
        sg.certify(policy, SystemEnv(case.system), spec, episodes=EPISODES, n_jobs=1, estimate=False).successes
        / EPISODES
        for policy in (system.policy, best.policy)
    ]
    estimate = best.safety(system.starts(EPISODES, np.random.default_rng(7))).mean()
    return [case.system, case.kind, *rates, estimate, seconds]


def main():
    header = ["System", "Formula", "N", "Truth", "Estimate", "Error at a start", "Intervals that hold", "Seconds"]
    table(header, map(measure, CASES))
    if "--quick" not in sys.argv:
        header = ["System", "Formula", "Own policy", "Maximal policy", "Its estimate", "Seconds"]
        table(header, (measure_best(case) for case in CASES if case.system in CANDIDATES))


if __name__ == "__main__":
    main()
