"""The envelope's share, the search's episodes, and the shield's failures, interventions and time.

python -m benchmarks.decisions [envelope] [search] [shield] [harm] [rules] [--only NAME] [--quick]
"""

from __future__ import annotations

import argparse
import time
from dataclasses import replace
from functools import partial
from importlib import metadata

import numpy as np

import safegym as sg
from benchmarks.decision_systems import ACTIONS, RARE, TORQUE, Many, One, guarded, working
from benchmarks.embedding_systems import SYSTEMS
from safegym.certification.envelopes.envelope import PARTS
from safegym.certification.envelopes.region_tests import entry_cuts, lowest_cut
from safegym.errors import InfeasibleError
from safegym.frames import Frame, Layout
from safegym.specs import Outcome

EPISODES = 4000
THRESHOLDS = {"cart-pole": (0.73, 0.75), "pendulum": (0.85, 0.88, 0.9), "ball": (0.8, 0.9, 0.95), "boat": (0.8, 0.9)}
"""Each lies between the system's mean success and its best."""


def table(*heads):
    print("\n| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|")
    return lambda *cells: print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def share_by_truth(cert, starts, truth, threshold):
    """What the same tests certify on the same episodes, when the true safety function proposes the regions."""
    known, evidence, split = dict(zip(map(tuple, starts), truth, strict=True)), cert.live.evidence, EPISODES // PARTS
    scores, won = np.array([known[tuple(x)] for x in evidence.starts]), evidence.outcomes == Outcome.SUCCESS
    entries = entry_cuts(scores[:split], won[:split], EPISODES - split, threshold, 0.95)
    cut = lowest_cut(scores[split:], won[split:], entries, threshold, 0.05, anytime=False)
    return 0 if cut is None else (truth >= cut).mean()


def envelope(wanted, quick):
    """Episodes start from a fixed list of draws, so that the true safety of every start is known."""
    row = table("System", "Threshold", "Share", "With the true function", "Largest true region", "Empty", "Wrong")
    runs = 1 if quick else 10
    for name in filter(wanted, THRESHOLDS):
        system = SYSTEMS[name]
        starts = system.starts(50 if quick else 1000, np.random.default_rng(0))
        truth = np.concatenate([system.truth(part, 1000, seed=k) for k, part in enumerate(np.split(starts, 50))])
        means = np.cumsum(np.sort(truth)[::-1]) / np.arange(1, len(truth) + 1)
        arguments = system.policy, Many(system, ACTIONS[name], 500), system.spec
        certs = [sg.certify(*arguments, starts=starts, episodes=EPISODES, seed=seed) for seed in range(runs)]
        for threshold in THRESHOLDS[name]:
            found = [replace(cert, threshold=threshold).envelope.contains(starts) for cert in certs]
            share, largest = np.mean(found), (means >= threshold).mean()
            ideal = np.mean([share_by_truth(cert, starts, truth, threshold) for cert in certs])
            empty = sum(not inside.any() for inside in found)
            wrong = sum(inside.any() and truth[inside].mean() < threshold for inside in found)
            against = (f"{other:.3f} ({share / max(other, 1e-9):.0%})" for other in (ideal, largest))
            row(name, threshold, f"{share:.3f}", *against, f"{empty} of {runs}", f"{wrong} of {runs}")


def search(wanted, quick):
    row = table("System", "Plain, a failure", "Search, first failure", "Search, five failures", "CPU s")
    for name in filter(wanted, RARE):
        system = RARE[name]
        starts = system.starts(20_000 if quick else 500_000, np.random.default_rng(0))
        chance, began = 1 / max(1 - system.truth(starts, 1).mean(), 1 / len(starts)), time.process_time()
        env = partial(One, system, TORQUE)
        seeds = range(1000, 1001 if quick else 1050)  # others chose the constants
        found = [sg.find_failures(system.policy, env, system.spec, seed=seed, n_jobs=1) for seed in seeds]
        first = np.mean([each[0].episode + 1 if each else each.episodes for each in found])
        five = 5 * sum(each.episodes for each in found) / max(sum(map(len, found)), 1)
        gains = f"{first:.1f} ({chance / first:.0f}x)", f"{five:.1f} ({5 * chance / five:.0f}x)"
        row(name, f"{chance:,.0f}", *gains, f"{(time.process_time() - began) / len(found):.1f}")


def play(env, case, policy, episodes):
    """The share of episodes that fail, the share of steps changed, and the CPU milliseconds of a step."""
    layout = Layout.of(env.observation_space, getattr(env.unwrapped, "state_names", ()))
    failures = changed = steps = seconds = 0
    for seed in range(episodes):
        state, outcome, step = layout.stack([env.reset(seed=seed, options=case.options)[0]]), Outcome.OPEN, 0
        while outcome == Outcome.OPEN:
            action, began = policy(state).reshape(env.action_space.shape)[()], time.process_time()
            observation, reward, terminated, _, info = env.step(action)
            seconds, changed = seconds + time.process_time() - began, changed + info.get("intervened", 0)
            state, step = layout.stack([observation]), step + 1
            outcome = case.spec.judge(Frame(state, layout, step, np.array([reward]), np.array([terminated])))[0]
        failures, steps = failures + (outcome != Outcome.SUCCESS), steps + step
    return failures / episodes, changed / steps, 1000 * seconds / steps


def shield(wanted, quick):
    heads = (
        "Careless: fails",
        "Shielded: fails",
        "Steps changed",
        "Safe: fails",
        "Steps changed",
        "Step, ms",
        "Setup, s",
    )
    row = table("Environment", *heads)
    cases = guarded()
    # With four states the values are fitted by networks, and differ more from one log to another.
    logs = [(name, 0) for name in cases] + [("CartPole-v1", seed) for seed in (() if quick else (1, 2))]
    for name, seed in logs:
        if not wanted(name):
            continue
        case = cases[name]
        model, began = case.model(seed), time.process_time()
        env, setup = sg.Shield(case.env(), model, case.spec, 0.95), time.process_time() - began
        episodes = 3 if quick else min(20_000 // case.spec.horizon, 1000)
        bare, safe = (play(env.env, case, policy, episodes) for policy in (case.careless, case.safe))
        careless, left = play(env, case, case.careless, episodes), play(env, case, case.safe, -(-episodes // 2))
        shares = f"{bare[0]:.1%}", f"{careless[0]:.1%} of {episodes}", f"{careless[1]:.0%}", f"{safe[0]:.1%}"
        label = f"{name}, log {seed}" if seed else name
        row(label, *shares, f"{left[1]:.2%}", f"{max(careless[2], left[2]) - bare[2]:.2f}", f"{setup:.1f}")


def harm(wanted, quick):
    """Agents that work, with and without a shield. A ``min_safety`` of 0 is never refused."""
    row = table("Environment", "Best start", "Bare", "Shielded at 0.95", "At 0.9 of the best start", "Steps changed")
    episodes = 2 if quick else 50
    cases = working()
    for name in filter(wanted, list(cases)[: 1 if quick else None]):
        case = cases[name]
        model = case.model(0)
        idle = sg.Shield(case.env(), model, case.spec, 0)
        best = idle.risks.best_start.safety
        cells = [f"{1 - play(case.env(), case, case.safe, episodes)[0]:.0%}"]
        for min_safety in 0.95, 0.9 * best:
            try:
                env = sg.Shield(case.env(), model, case.spec, min_safety)
            except InfeasibleError:
                cells.append("refused")
                continue
            failed, changed, _ = play(env, case, case.safe, episodes)
            cells.append(f"{1 - failed:.0%}")
        row(name, f"{best:.3f}", *cells, f"{changed:.2%}")


RULES = {
    "equally": lambda budget, risk, later: later + budget - risk,
    "in proportion to risk": lambda budget, risk, later: np.where(risk > 0, later * budget / (risk + 1e-300), budget),
    "in proportion to success": lambda budget, risk, later: 1 - (1 - later) * (1 - budget) / (1 - risk + 1e-300),
}
"""The next budget, from this one, the risk of the action taken and the least risk of the next state."""


def rules(wanted, quick):
    """The shield's rule and two others that keep the same promise, on the gridworld's exact values."""
    row = table("Slack is shared", "Safe: steps changed", "Safe: fails", "Careless: steps changed", "Careless: fails")
    case, count = guarded()["gridworld, exact"], 1000 if quick else 100_000
    system = case.env().unwrapped.system
    risks = 1 - sg.tabular.action_values(system.mdp, case.spec)
    for name, carry in RULES.items():
        cells = []
        for policy in case.safe, case.careless:
            rng = np.random.default_rng(0)
            states, budget, changed, steps, wins = system.starts(count, rng), np.full(count, 0.05), 0, 0, 0
            for step in range(case.spec.horizon):
                options, own, rows = risks[step, states[:, 0]], policy(states)[:, 0], np.arange(len(states))
                taken = np.where(options[rows, own] <= budget + 1e-12, own, options.argmin(axis=1))
                changed, steps = changed + (taken != own).sum(), steps + len(own)
                after = system.step(states, taken[:, None], rng)
                later = risks[min(step + 1, len(risks) - 1), after.states[:, 0]].min(axis=1)
                budget, states = carry(budget, options[rows, taken], later)[~after.terminated], after.states
                states, wins = states[~after.terminated], wins + after.info["is_success"].sum()
            cells += [f"{changed / steps:.2%}", f"{1 - wins / count:.2%}"]
        row(name, *cells)


def main():
    parts = {part.__name__: part for part in (envelope, search, shield, harm, rules)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--only", default="", help="the systems whose names hold this text")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    print("\n".join(f"- {name} {metadata.version(name)}" for name in ("numpy", "gymnasium")))
    for name in arguments.parts or parts:
        parts[name](lambda system: arguments.only in system, arguments.quick)


if __name__ == "__main__":
    main()
