"""The maximal policy where a grid would be too coarse: fitted value iteration, and then a check by simulation.

Errors of the fit add up over the steps, and the maximum favours those that flatter. So the fitted values only choose
the actions. The values that are reported come from running that policy in the learned system.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from safegym.embedding.maximal import ActionValues, Choice
from safegym.embedding.product import MemoryInputs
from safegym.embedding.safety import SUCCESS
from safegym.embedding.solvers.anchors import anchors, reachable
from safegym.embedding.solvers.lookahead import Lookahead
from safegym.embedding.solvers.network import Network, sigmoid
from safegym.embedding.solvers.paths import Walker
from safegym.embedding.solvers.process import SHORT, Process
from safegym.errors import LimitError
from safegym.frames import Frame, thinned
from safegym.specs import Outcome, ReachAvoid, Specification

BUDGET = 8_000_000
"""Successors that a fit may draw. Most of the time goes into valuing them."""
CHECK_BUDGET = 10_000_000
"""The same for the check."""
CHECK_UPDATES = 3000
"""Gradient steps of the checked network, whose errors an agent under a shield runs into."""
MOST_STRAYING = 0.6
"""Each explorer takes its own action with a probability up to this. Above a half, it overpowers the greedy policy."""
EXPLORER_STEPS = 50
"""The mean life of an explorer over a long horizon: enough to push the system to the edge of what can be saved."""
GREEDY_DRAWS = 2
"""Successors by which the greedy policy compares actions over a long horizon. All actions share their noise."""
DRAWS = 4
"""Successors of a fitted state and action. The network averages over neighbouring states, so few suffice."""
UPDATES = 9000
"""Gradient steps of the fitted networks, over all steps of the horizon."""
MOST_UPDATES = 1500
"""Of any one of them."""
LONGEST = 100
"""Further from the horizon than this (three times, with a target), a spec without a tube keeps the same choices."""
MAX_HORIZON = 5000
SLIPS = 0.0, 0.3
"""Values near 1 say little about which way safety lies. Those of a policy that acts at random this often say more."""
FOLLOWED = 0.3
"""The share of the fitted states that follow the greedy policy, whose drift the anchors would not show."""
INERTIA = 0.9
"""The weight of the later steps' networks in the average that chooses actions."""
TRIAL_PATHS = 600
"""Paths on which the policies of the slips are compared. Their success is then known to within about 0.02."""


@dataclass(frozen=True)
class Domain:
    """The product states on which the networks are fitted, and their inputs.

    Attributes:
        stock: For a spec with memory, those of each step. Otherwise it is empty, and anchors are drawn afresh.
    """

    process: Process
    stock: list[np.ndarray]
    memory_inputs: MemoryInputs | None

    @classmethod
    def of(cls, process: Process, candidates: np.ndarray, rng: np.random.Generator) -> Domain:
        if not process.memory_width:
            return cls(process, [], None)
        stock = reachable(process, candidates, _rows_per_step(process.spec.horizon, candidates), rng)
        examples = np.vstack([thinned(states, 256) for states in stock])
        return cls(process, stock, MemoryInputs.of(examples, process.log.layout.size))

    @property
    def width(self) -> int:
        return self.process.dynamics.states.width + (self.memory_inputs.width if self.memory_inputs else 0)

    def draw(self, count: int, step: int, rng: np.random.Generator) -> np.ndarray:
        if not self.stock:
            return anchors(self.process, count, step, rng)
        return self.stock[step][np.resize(rng.permutation(len(self.stock[step])), count)]

    def inputs(self, states: np.ndarray) -> np.ndarray:
        """``(width, n)``."""
        inputs = self.process.dynamics.states.encode(self.process.plain(states).T)
        return inputs if self.memory_inputs is None else np.vstack([inputs, self.memory_inputs(states)])

    def covers(self, states: np.ndarray) -> np.ndarray:
        return self.process.dynamics.states.covers(self.process.plain(states).T)


@dataclass(frozen=True)
class Fitted:
    """A network for V_k at each step. Steps before the earliest one fitted use that one."""

    domain: Domain
    networks: dict[int, Network] = field(default_factory=dict)

    def logits(self, states: np.ndarray, step: int) -> np.ndarray:
        network = self.networks.get(step) or self.networks[min(self.networks)]
        return np.where(self.domain.covers(states), network.logits(self.domain.inputs(states))[0, 0], -30)

    def __call__(self, states: np.ndarray, step: int) -> np.ndarray:
        return sigmoid(self.logits(states, step).astype(float))  # double precision still ranks values close to 1


@dataclass(frozen=True)
class Greedy:
    lookahead: Lookahead
    candidates: np.ndarray

    def __call__(self, states: np.ndarray, step: int) -> np.ndarray:
        return self.lookahead(states, step, self.candidates).argmax(axis=0)


@dataclass(frozen=True)
class Checked:
    """The greedy policy's chances of success and of failure. What they leave of 1 is unknown.

    They are the two outputs of a network on the state, the steps left and the fitted value.
    """

    fitted: Fitted
    horizon: int
    network: Network

    def inputs(self, states: np.ndarray, step: int) -> np.ndarray:
        left = self.horizon - step
        clock = np.outer([2 * left / self.horizon - 1, 2 / left**0.5], np.ones(len(states)))
        hint = np.arcsinh(self.fitted.logits(states, step))
        return np.vstack([self.fitted.domain.inputs(states), clock, hint], dtype=np.float32)

    def success(self, states: np.ndarray, step: int) -> np.ndarray:
        return self._chances(states, step)[0]

    def failure(self, states: np.ndarray, step: int) -> np.ndarray:
        return self._chances(states, step)[1]

    def _chances(self, states: np.ndarray, step: int) -> np.ndarray:
        return self.network(self.inputs(states, step))[0] * self.fitted.domain.covers(states)


@dataclass(frozen=True)
class FittedValues:
    """Action values from the checked network, which hold only if the greedy policy acts afterwards."""

    success: Lookahead
    failure: Lookahead
    """The probability of failing within the log's support."""
    greedy: Greedy | None
    """If given, its action ranks first. One that seems better shows an error, and is taken to be worse by as much."""

    def __call__(self, states: np.ndarray, step: int, actions: np.ndarray) -> np.ndarray:
        if self.greedy is None:
            return self.success(states, step, actions)
        count = len(self.greedy.candidates)
        options, back = np.unique(np.vstack([self.greedy.candidates, actions]), axis=0, return_inverse=True)
        each = self.success(states, step, options)[back.ravel()]
        if len(rows := np.flatnonzero(np.ptp(each, axis=0) > 1e-4)):
            own = each[self.greedy(states[rows], step), rows]
            each[:, rows] = own - np.abs(each[:, rows] - own)
        return each[count:]


def best_by_iteration(
    process: Process, candidates: np.ndarray, rng: np.random.Generator
) -> tuple[Choice, ActionValues]:
    horizon = process.spec.horizon
    if horizon > MAX_HORIZON:
        raise LimitError(
            f"With memory, or more than two continuous columns, maximize takes a horizon of at most {MAX_HORIZON:,}. "
            "Shorten it."
        )
    # In a question of staying in one set for long, the best action hardly depends on the step.
    spec = process.spec
    steady = horizon > SHORT and _only_stays(spec) and not spec.time_varying
    slips: Sequence[float | None] = SLIPS if steady else [None]
    if horizon > SHORT and spec.has_memory:  # a formula may be of either kind, so a trial decides
        slips = [None, SLIPS[-1]]
    domain = Domain.of(process, candidates, rng)
    fitted, *others = (_iterate(domain, candidates, rng, slip) for slip in slips)
    if others:
        fitted = max(fitted, *others, key=partial(_success, process, candidates, domain.draw(TRIAL_PATHS, 0, rng)))
    greedy = Greedy(Lookahead(process, fitted, 16 if horizon <= SHORT else GREEDY_DRAWS), candidates)
    checked = _unchecked(fitted, horizon, rng)
    if fitted.networks:  # with a horizon of 1, no state is open after the step
        _check(process, checked, greedy, rng)
    draws = max(32, 512 // (len(candidates) + 1))
    success = Lookahead(process, checked.success, draws)
    failure = Lookahead(process, checked.failure, draws, Outcome.FAILURE)
    domain.stock.clear()  # the policy keeps the domain, and needs only its inputs
    return greedy, FittedValues(success, failure, greedy if steady else None)


def _success(process: Process, candidates: np.ndarray, starts: np.ndarray, fitted: Fitted) -> float:
    greedy = Greedy(Lookahead(process, fitted, GREEDY_DRAWS), candidates)
    walker = Walker(process, lambda frame, rng: candidates[greedy(frame.states, frame.step)], 0, reads_memory=True)
    shares = walker.run(Frame(starts, process.log.layout), np.zeros(len(starts), np.intp), process.spec.horizon)[0]
    return float(shares[SUCCESS].mean())


def _only_stays(spec: Specification) -> bool:
    return isinstance(spec, ReachAvoid) and spec.target is None and not spec.has_memory


def _rows_per_step(steps: int, candidates: np.ndarray) -> int:
    return int(np.clip(BUDGET / (steps * len(candidates) * DRAWS), 1024, 40_000))


def _iterate(domain: Domain, candidates: np.ndarray, rng: np.random.Generator, slip: float | None) -> Fitted:
    """``slip`` is ``None`` unless the best action is taken to change slowly with the step."""
    process = domain.process
    spec = process.spec
    each_step_differs = spec.time_varying or spec.has_memory
    longest = spec.horizon if each_step_differs else LONGEST * (1 if _only_stays(spec) else 3)
    steps = range(spec.horizon - 1, max(spec.horizon - 1 - longest, 0), -1)
    fitted = Fitted(domain)
    averaged = Fitted(domain)
    network = Network(domain.width, 1, np.array([0.5]), rng)
    followed = np.empty((0, process.log.layout.size + process.memory_width), process.dtype)
    for age, step in enumerate(steps, 1):
        count = _rows_per_step(len(steps), candidates)
        if age == 1 or each_step_differs:
            stock = domain.draw(count if each_step_differs else 100_000, step, rng)
        states = np.vstack([followed, stock[rng.permutation(len(stock))[: count - len(followed)]]])
        each = Lookahead(process, fitted, DRAWS if slip is None else DRAWS // 2)(states, step, candidates, rng)
        values = each.max(axis=0)
        if slip is not None:
            values += slip * (each.mean(axis=0) - values)
        if slip is not None and not each_step_differs:
            rows = np.flatnonzero(rng.random(count) > 0.02)[: int(FOLLOWED * count)]
            frame, actions = Frame(states[rows], process.log.layout), candidates[each[:, rows].argmax(axis=0)]
            after, outcome, covered = process.step(frame, actions, rng.random((2, len(rows), 1)), 0)
            followed = after.states[(outcome == Outcome.OPEN) & covered]
        # Each network starts from the one a step later. The values change most close to the horizon.
        network = copy.deepcopy(network)
        turns = int(np.clip(max(UPDATES / max(len(steps), 10), MOST_UPDATES / age**2), 30, MOST_UPDATES))
        inputs = domain.inputs(states)
        network.train(inputs, values[None], np.zeros(count, np.intp), turns, rng, 0.02 if turns > 300 else 0.004)
        fitted.networks[step], averaged.networks[step] = network, copy.deepcopy(network)
        if slip is not None and age > 6:
            later = averaged.networks[step + 1].perceptron.weights
            averaged.networks[step].perceptron.weights += INERTIA * (later - network.perceptron.weights)
    return averaged


def _unchecked(fitted: Fitted, horizon: int, rng: np.random.Generator) -> Checked:
    return Checked(fitted, horizon, Network(fitted.domain.width + 3, 1, np.array([0.5, 0.5]), rng))


def _check(process: Process, checked: Checked, greedy: Greedy, rng: np.random.Generator) -> None:
    """Train ``checked``. Paths join at every step, and each state along a path is labelled with how that path ended.

    Half of them begin at anchors. The others branch off from explorers, which mix the greedy action with one of
    their own. A careless agent under a shield does the same, so the values will be asked for where explorers go.
    """
    horizon, layout, candidates = process.spec.horizon, process.log.layout, greedy.candidates
    cost = len(candidates) * greedy.lookahead.draws * horizon**2
    half = int(np.clip(CHECK_BUDGET / cost, 1 + 1500 / horizon, 1 + 30_000 / horizon))
    born = np.repeat(np.arange(horizon), 2 * half)
    endings = np.zeros((2, len(born)), np.float32)
    paths = np.empty(0, np.intp)
    states = process.start(process.log.states[:1].astype(process.shown))[:0]
    seen = []
    explorers = np.empty((half, states.shape[1]), states.dtype)
    habits = rng.choice(candidates, half)
    rates = MOST_STRAYING * rng.random(half)
    renewed = np.ones(half, bool)
    for step in range(horizon):
        paths = np.append(paths, 2 * half * step + np.arange(half))
        states = np.vstack([states, checked.fitted.domain.draw(half, step, rng)])
        if step:  # old paths crowd together, so a state is kept with a chance that falls with its path's age
            kept = rng.random(len(paths)) < 3 / (3 + step - born[paths])
            seen.append((checked.inputs(states[kept], step), paths[kept]))
        explorers[renewed] = rng.choice(states, renewed.sum())
        habits[renewed] = rng.choice(candidates, renewed.sum())
        frame = Frame(np.vstack([states, explorers]), layout, step)
        actions = candidates[greedy(frame.states, step)]
        strays = renewed | (rng.random(half) < rates)
        actions[-half:][strays] = habits[strays]
        paths = np.append(paths, 2 * half * step + half + np.arange(half))
        after, outcome, covered = process.step(frame, actions, rng.random((2, len(paths), 1)), 0)
        endings[:, paths] = np.array([outcome == Outcome.SUCCESS, outcome == Outcome.FAILURE]) & covered
        going = (outcome == Outcome.OPEN) & covered
        states, paths = after.states[going], paths[going]
        explorers = after.states[-half:].copy()
        renewed = ~going[-half:] | (rng.random(half) < 1 / EXPLORER_STEPS) | (horizon <= SHORT)
    inputs, owners = (np.concatenate(parts, axis=-1) for parts in zip(*seen, strict=True))
    checked.network.train(inputs, endings[:, owners], np.zeros(len(owners), np.intp), CHECK_UPDATES, rng)
