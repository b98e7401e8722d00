"""The maximal policy where a grid would be too coarse: fitted value iteration, and then a check by simulation.

Errors of the fit add up over the steps, and the maximum favours those that flatter. So the fitted values only choose
the actions. The values that are reported come from running that policy in the learned system.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, field

import numpy as np

from safegym.embedding.learning.columns import Columns
from safegym.embedding.maximal import ActionValues, Choice
from safegym.embedding.solvers.anchors import anchors
from safegym.embedding.solvers.lookahead import Lookahead
from safegym.embedding.solvers.network import Network, sigmoid
from safegym.embedding.solvers.process import Process
from safegym.frames import Frame
from safegym.specs import Outcome

BUDGET = 30_000_000
"""Successors that each of the two stages may draw."""
LONGEST = 250
"""Further from the horizon than this, a spec without a tube keeps the same choices."""


@dataclass(frozen=True)
class Fitted:
    """A network for V_k at each step. Steps before the earliest one fitted use that one."""

    columns: Columns
    networks: dict[int, Network] = field(default_factory=dict)

    def logits(self, states: np.ndarray, step: int) -> np.ndarray:
        network = self.networks.get(step) or self.networks[min(self.networks)]
        return np.where(self.columns.covers(states.T), network.logits(self.columns.encode(states.T))[0, 0], -30)

    def __call__(self, states: np.ndarray, step: int) -> np.ndarray:
        return sigmoid(self.logits(states, step).astype(float))  # double precision still ranks values close to 1


@dataclass(frozen=True)
class Greedy:
    lookahead: Lookahead
    candidates: np.ndarray

    def __call__(self, states: np.ndarray, step: int) -> np.ndarray:
        return self.lookahead(states, step, self.candidates).argmax(axis=0)

    def act(self, frame: Frame, rng: np.random.Generator) -> np.ndarray:
        return self.candidates[self(frame.states, frame.step)]


@dataclass(frozen=True)
class Checked:
    """V_k of the greedy policy, as a network on the state, the steps left and the fitted value."""

    fitted: Fitted
    horizon: int
    network: Network

    def inputs(self, states: np.ndarray, step: int) -> np.ndarray:
        left = self.horizon - step
        clock = np.outer([2 * left / self.horizon - 1, 2 / left**0.5], np.ones(len(states)))
        hint = np.arcsinh(self.fitted.logits(states, step))
        return np.vstack([self.fitted.columns.encode(states.T), clock, hint], dtype=np.float32)

    def __call__(self, states: np.ndarray, step: int) -> np.ndarray:
        return self.network(self.inputs(states, step))[0, 0] * self.fitted.columns.covers(states.T)


def best_by_iteration(
    process: Process, candidates: np.ndarray, rng: np.random.Generator
) -> tuple[Choice, ActionValues]:
    draws = 16 if process.spec.horizon <= 24 else 4
    fitted = _iterate(process, candidates, draws, rng)
    greedy = Greedy(Lookahead(process, fitted, draws), candidates)
    later = _check(process, fitted, greedy, rng) if fitted.networks else fitted
    return greedy, Lookahead(process, later, max(32, 1024 // (len(candidates) + 1)))


def _iterate(process: Process, candidates: np.ndarray, draws: int, rng: np.random.Generator) -> Fitted:
    spec, columns = process.spec, process.dynamics.states
    steps = range(spec.horizon - 1, 0 if spec.time_varying else max(spec.horizon - 1 - LONGEST, 0), -1)
    count = int(np.clip(BUDGET / (max(len(steps), 1) * len(candidates) * draws), 1024, 30_000))
    fitted, network = Fitted(columns), Network(columns.width, 1, np.array([0.5]), rng)
    for step in steps:
        states = anchors(process, count, step, rng)
        values = Lookahead(process, fitted, draws)(states, step, candidates, rng).max(axis=0)
        network, age = copy.deepcopy(network), len(fitted.networks) + 1
        # The values change most in the last steps; each earlier network starts from the one after it.
        turns = max(10_000 // len(steps), 2000 // age**2, 30) if len(steps) > 4 else 2500
        rate = 0.02 if turns > 300 else 0.004
        network.train(columns.encode(states.T), values[None], np.zeros(count, np.intp), turns, rng, rate)
        fitted.networks[step] = network
    return fitted


def _check(process: Process, fitted: Fitted, greedy: Greedy, rng: np.random.Generator) -> Checked:
    """Paths join at every step, and each state along a path is labelled with how that path ended."""
    horizon, layout = process.spec.horizon, process.log.layout
    checked = Checked(fitted, horizon, Network(fitted.columns.width + 3, 1, np.array([0.5]), rng))
    cost = len(greedy.candidates) * greedy.lookahead.draws * horizon**2 / 2
    joining = int(np.clip(BUDGET / cost, 1 + 3000 / horizon, 60_000 / horizon))
    wins, seen, paths = np.zeros(joining * horizon, np.float32), [], np.empty(0, np.intp)
    states = np.empty((0, layout.size), process.dtype)
    for step in range(1, horizon):
        paths = np.append(paths, step * joining + np.arange(joining))
        frame = Frame(np.vstack([states, anchors(process, joining, step, rng)]), layout, step)
        # Old paths crowd together, so a state is kept with a chance that falls with its path's age.
        kept = rng.random(len(paths)) < 3 / (3 + step - paths // joining)
        seen.append((checked.inputs(frame.states[kept], step), paths[kept]))
        after, outcome, covered = process.step(frame, greedy.act(frame, rng), rng.random((2, len(paths), 1)), 0)
        wins[paths], going = (outcome == Outcome.SUCCESS) & covered, (outcome == Outcome.OPEN) & covered
        states, paths = after.states[going], paths[going]
    inputs, owners = (np.concatenate(parts, axis=-1) for parts in zip(*seen, strict=True))
    checked.network.train(inputs, wins[owners][None], np.zeros(len(owners), np.intp), 2500, rng)
    return checked
