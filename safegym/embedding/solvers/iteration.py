"""The maximal policy where a grid would be too coarse: fitted value iteration, then Monte Carlo policy evaluation.

Errors of the fit add up over the steps, and the maximum favours those that overestimate. So the fitted values only
choose the actions. The values that are reported come from running that greedy policy in the learned system.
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
from safegym.embedding.solvers.process import SHORT, Process
from safegym.embedding.solvers.simulator import Simulator
from safegym.errors import LimitError
from safegym.frames import Frame, thinned
from safegym.specs import Outcome, ReachAvoid, Specification

BUDGET = 8_000_000
"""Successors that a fit may draw. Most of the time goes into valuing them."""
EVALUATION_BUDGET = 10_000_000
"""The same for evaluating the greedy policy."""
EVALUATION_UPDATES = 3000
"""Gradient steps of the evaluation's network, whose errors an agent under a shield runs into."""
MAX_EXPLORATION = 0.6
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
"""The most gradient steps of any one of them."""
MAX_FITTED_STEPS = 100
"""Further from the horizon than this (three times, with a target), a spec without a tube keeps the same choices."""
MAX_HORIZON = 5000
"""The longest horizon that this solver takes."""
EPSILONS = 0.0, 0.3
"""Values near 1 say little about which way safety lies. Those of an ε-greedy policy say more, so both are fitted."""
FOLLOWED = 0.3
"""The share of the fitted states that follow the greedy policy, whose drift the anchors would not show."""
INERTIA = 0.9
"""The weight of the later steps' networks in the average that chooses actions."""
TRIAL_PATHS = 600
"""Paths on which the fits for each ε are compared. Their success is then known to within about 0.02."""
SHORT_GREEDY_DRAWS = 16
"""Successors by which the greedy policy compares actions over a short horizon."""
ANCHOR_POOL = 100_000
"""Anchors that all steps sample from, where the spec is the same at every step."""
RESTART_PROBABILITY = 0.02
"""The share of the states that follow the greedy policy which is dropped at each step."""
UNAVERAGED_STEPS = 6
"""This close to the horizon, the values change too fast for networks to be averaged."""
UNCOVERED_LOGIT = -30
"""Stands for the value 0 at a state outside the log's range."""


@dataclass(frozen=True)
class TrainingStates:
    """The product states on which the networks are fitted, and their inputs.

    Attributes:
        process: The learned system and the spec.
        by_step: For a spec with memory, the states of each step. Otherwise it is empty, and anchors are drawn afresh.
        memory_inputs: Encodes the memory, if there is one.
    """

    process: Process
    by_step: list[np.ndarray]
    memory_inputs: MemoryInputs | None

    @classmethod
    def of(cls, process: Process, candidates: np.ndarray, rng: np.random.Generator) -> TrainingStates:
        if not process.memory_width:
            return cls(process, [], None)
        by_step = reachable(process, candidates, _rows_per_step(process.spec.horizon, candidates), rng)
        examples = np.vstack([thinned(states, 256) for states in by_step])
        return cls(process, by_step, MemoryInputs.of(examples, process.log.layout.size))

    @property
    def width(self) -> int:
        return self.process.dynamics.states.width + (self.memory_inputs.width if self.memory_inputs else 0)

    def draw(self, count: int, step: int, rng: np.random.Generator) -> np.ndarray:
        """``(count, d + w)`` product states that are open at ``step``."""
        if not self.by_step:
            return anchors(self.process, count, step, rng)
        return self.by_step[step][np.resize(rng.permutation(len(self.by_step[step])), count)]

    def inputs(self, states: np.ndarray) -> np.ndarray:
        """``(width, n)`` network inputs for ``(n, d + w)`` product states."""
        inputs = self.process.dynamics.states.encode(self.process.without_memory(states).T)
        return inputs if self.memory_inputs is None else np.vstack([inputs, self.memory_inputs(states)])

    def release(self) -> None:
        """Free the stored states once training is over. The policy keeps this object, but needs only ``inputs``."""
        self.by_step.clear()

    def covers(self, states: np.ndarray) -> np.ndarray:
        return self.process.dynamics.states.covers(self.process.without_memory(states).T)


@dataclass(frozen=True)
class ValueNetworks:
    """A network for V_k at each step. Steps before the earliest one fitted use that one."""

    domain: TrainingStates
    networks: dict[int, Network] = field(default_factory=dict)

    def logits(self, states: np.ndarray, step: int) -> np.ndarray:
        network = self.networks.get(step) or self.networks[min(self.networks)]
        return np.where(self.domain.covers(states), network.logits(self.domain.inputs(states))[0, 0], UNCOVERED_LOGIT)

    def __call__(self, states: np.ndarray, step: int) -> np.ndarray:
        return sigmoid(self.logits(states, step).astype(float))  # double precision still ranks values close to 1


@dataclass(frozen=True)
class Greedy:
    """The policy argmax_u Q_k(x, u). It maps product states and a step to ``(n,)`` indices of the candidates."""

    lookahead: Lookahead
    candidates: np.ndarray

    def __call__(self, states: np.ndarray, step: int) -> np.ndarray:
        return self.lookahead(states, step, self.candidates).argmax(axis=0)


@dataclass(frozen=True)
class GreedyEvaluation:
    """The greedy policy's probabilities of success and of failure. What they leave of 1 is unknown.

    They are the two outputs of a network on the state, the steps left and the fitted value.
    """

    fitted: ValueNetworks
    horizon: int
    network: Network

    def inputs(self, states: np.ndarray, step: int) -> np.ndarray:
        left = self.horizon - step
        # Two inputs of about unit scale. The second changes fastest near the horizon, as the values do.
        clock = np.outer([2 * left / self.horizon - 1, 2 / left**0.5], np.ones(len(states)))
        fitted_logit = np.arcsinh(self.fitted.logits(states, step))
        return np.vstack([self.fitted.domain.inputs(states), clock, fitted_logit], dtype=np.float32)

    def success(self, states: np.ndarray, step: int) -> np.ndarray:
        return self._probabilities(states, step)[0]

    def failure(self, states: np.ndarray, step: int) -> np.ndarray:
        return self._probabilities(states, step)[1]

    def _probabilities(self, states: np.ndarray, step: int) -> np.ndarray:
        return self.network(self.inputs(states, step))[0] * self.fitted.domain.covers(states)


@dataclass(frozen=True)
class FittedValues:
    """Action values from the ``GreedyEvaluation``, which hold only if the greedy policy acts afterwards.

    Attributes:
        success: The probability of success of an action.
        failure: Its probability of failing within the log's support.
        greedy: If given, its action ranks first. One that seems better shows an error, and is taken to be worse by as
            much.
    """

    success: Lookahead
    failure: Lookahead
    greedy: Greedy | None

    def __call__(self, states: np.ndarray, step: int, actions: np.ndarray) -> np.ndarray:
        """``(k, n)`` probabilities of success of ``(k, m)`` actions at ``(n, d + w)`` open product states."""
        if self.greedy is None:
            return self.success(states, step, actions)
        count = len(self.greedy.candidates)
        options, inverse = np.unique(np.vstack([self.greedy.candidates, actions]), axis=0, return_inverse=True)
        action_values = self.success(states, step, options)[inverse.ravel()]
        if len(rows := np.flatnonzero(np.ptp(action_values, axis=0) > 1e-4)):
            own = action_values[self.greedy(states[rows], step), rows]
            action_values[:, rows] = own - np.abs(action_values[:, rows] - own)
        return action_values[count:]


def best_by_iteration(
    process: Process, candidates: np.ndarray, rng: np.random.Generator
) -> tuple[Choice, ActionValues]:
    """Find the maximal policy by fitted value iteration, and evaluate it by simulation.

    Args:
        process: The learned system and the spec.
        candidates: ``(k, m)`` actions.
        rng: For the training states, the successors and the networks.

    Returns:
        The greedy choice, and its action values.

    Raises:
        LimitError: If the horizon is over ``MAX_HORIZON``.
    """
    horizon = process.spec.horizon
    if horizon > MAX_HORIZON:
        raise LimitError(
            f"With memory, or more than two continuous columns, maximize takes a horizon of at most {MAX_HORIZON:,}. "
            "Shorten it."
        )
    # In a question of staying in one set for long, the best action hardly depends on the step.
    spec = process.spec
    steady = horizon > SHORT and _only_stays(spec) and not spec.time_varying
    epsilons: Sequence[float | None] = EPSILONS if steady else [None]
    if horizon > SHORT and spec.has_memory:  # a formula may be of either kind, so a trial decides
        epsilons = [None, EPSILONS[-1]]
    domain = TrainingStates.of(process, candidates, rng)
    fitted, *others = (_value_iteration(domain, candidates, rng, epsilon) for epsilon in epsilons)
    if others:
        fitted = max(
            fitted, *others, key=partial(_greedy_success_rate, process, candidates, domain.draw(TRIAL_PATHS, 0, rng))
        )
    greedy_draws = SHORT_GREEDY_DRAWS if horizon <= SHORT else GREEDY_DRAWS
    greedy = Greedy(Lookahead(process, fitted, greedy_draws), candidates)
    evaluation = _untrained_evaluation(fitted, horizon, rng)
    if fitted.networks:  # with a horizon of 1, no state is open after the step
        _train_evaluation(process, evaluation, greedy, rng)
    # About 512 successors for a state, shared among the candidates and one further action.
    draws = max(32, 512 // (len(candidates) + 1))
    success = Lookahead(process, evaluation.success, draws)
    failure = Lookahead(process, evaluation.failure, draws, Outcome.FAILURE)
    domain.release()
    return greedy, FittedValues(success, failure, greedy if steady else None)


def _greedy_success_rate(process: Process, candidates: np.ndarray, starts: np.ndarray, fitted: ValueNetworks) -> float:
    greedy = Greedy(Lookahead(process, fitted, GREEDY_DRAWS), candidates)
    simulator = Simulator(
        process, lambda frame, rng: candidates[greedy(frame.states, frame.step)], 0, reads_memory=True
    )
    shares = simulator.run(Frame(starts, process.log.layout), np.zeros(len(starts), np.intp), process.spec.horizon)[0]
    return float(shares[SUCCESS].mean())


def _only_stays(spec: Specification) -> bool:
    """Whether the spec is pure invariance: stay in the safe set, with no target and no memory."""
    return isinstance(spec, ReachAvoid) and spec.target is None and not spec.has_memory


def _rows_per_step(steps: int, candidates: np.ndarray) -> int:
    """The states fitted at each step: what ``BUDGET`` allows, within fixed limits."""
    return int(np.clip(BUDGET / (steps * len(candidates) * DRAWS), 1024, 40_000))


def _value_iteration(
    domain: TrainingStates, candidates: np.ndarray, rng: np.random.Generator, epsilon: float | None
) -> ValueNetworks:
    """Fit V_k = (1 − ε) max_u Q_k + ε mean_u Q_k, with Q_k(x, u) = E[V_{k+1}(x′)], backwards from the horizon.

    Args:
        domain: The states to fit.
        candidates: ``(k, m)`` actions.
        rng: For the states, the successors and the networks.
        epsilon: ``None`` for plain value iteration. A number also says that the best action changes slowly with the
            step, so that the networks of neighbouring steps are averaged.
    """
    process = domain.process
    spec = process.spec
    each_step_differs = spec.time_varying or spec.has_memory
    longest = spec.horizon if each_step_differs else MAX_FITTED_STEPS * (1 if _only_stays(spec) else 3)
    steps = range(spec.horizon - 1, max(spec.horizon - 1 - longest, 0), -1)
    fitted = ValueNetworks(domain)
    averaged = ValueNetworks(domain)
    network = Network(domain.width, 1, np.array([0.5]), rng)
    followed = np.empty((0, process.log.layout.size + process.memory_width), process.dtype)
    for age, step in enumerate(steps, 1):
        count = _rows_per_step(len(steps), candidates)
        if age == 1 or each_step_differs:
            pool = domain.draw(count if each_step_differs else ANCHOR_POOL, step, rng)
        states = np.vstack([followed, pool[rng.permutation(len(pool))[: count - len(followed)]]])
        draws = DRAWS if epsilon is None else DRAWS // 2
        action_values = Lookahead(process, fitted, draws)(states, step, candidates, rng)
        values = action_values.max(axis=0)
        if epsilon is not None:
            values += epsilon * (action_values.mean(axis=0) - values)
        if epsilon is not None and not each_step_differs:
            rows = np.flatnonzero(rng.random(count) > RESTART_PROBABILITY)[: int(FOLLOWED * count)]
            frame = Frame(states[rows], process.log.layout)
            actions = candidates[action_values[:, rows].argmax(axis=0)]
            after, outcome, covered = process.step(frame, actions, rng.random((2, len(rows), 1)), 0)
            followed = after.states[(outcome == Outcome.OPEN) & covered]
        # Each network starts from the one a step later. The values change most close to the horizon.
        network = copy.deepcopy(network)
        updates = int(np.clip(max(UPDATES / max(len(steps), 10), MOST_UPDATES / age**2), 30, MOST_UPDATES))
        inputs = domain.inputs(states)
        learning_rate = 0.02 if updates > 300 else 0.004  # a short run only fine-tunes
        network.train(inputs, values[None], np.zeros(count, np.intp), updates, rng, learning_rate)
        fitted.networks[step] = network
        averaged.networks[step] = copy.deepcopy(network)
        if epsilon is not None and age > UNAVERAGED_STEPS:
            averaged.networks[step].move_towards(averaged.networks[step + 1], INERTIA)
    return averaged


def _untrained_evaluation(fitted: ValueNetworks, horizon: int, rng: np.random.Generator) -> GreedyEvaluation:
    width = fitted.domain.width + 3  # two inputs for the steps left, and one for the fitted value
    return GreedyEvaluation(fitted, horizon, Network(width, 1, np.array([0.5, 0.5]), rng))


def _train_evaluation(process: Process, evaluation: GreedyEvaluation, greedy: Greedy, rng: np.random.Generator) -> None:
    """Train ``evaluation`` by Monte Carlo: paths join at every step, and their states are labelled with their outcomes.

    Half of the paths begin at anchors. The others branch off from *explorers*, which mix the greedy action with a fixed
    one of their own. A careless agent under a shield does the same, so the values will be asked for where explorers go.
    """
    horizon = process.spec.horizon
    layout = process.log.layout
    candidates = greedy.candidates
    cost = len(candidates) * greedy.lookahead.draws * horizon**2
    # Each step adds ``half`` paths of either kind: 1,500 to 30,000 over the horizon, as the budget allows.
    half = int(np.clip(EVALUATION_BUDGET / cost, 1 + 1500 / horizon, 1 + 30_000 / horizon))
    first_steps = np.repeat(np.arange(horizon), 2 * half)
    endings = np.zeros((2, len(first_steps)), np.float32)
    paths = np.empty(0, np.intp)
    states = process.start(process.log.states[:1].astype(process.state_dtype))[:0]
    seen = []
    explorers = np.empty((half, states.shape[1]), states.dtype)
    own_actions = rng.choice(candidates, half)
    rates = MAX_EXPLORATION * rng.random(half)
    renewed = np.ones(half, bool)
    for step in range(horizon):
        paths = np.append(paths, 2 * half * step + np.arange(half))
        states = np.vstack([states, evaluation.fitted.domain.draw(half, step, rng)])
        if step:  # old paths crowd together, so the probability of keeping a state falls with its path's age
            kept = rng.random(len(paths)) < 3 / (3 + step - first_steps[paths])
            seen.append((evaluation.inputs(states[kept], step), paths[kept]))
        explorers[renewed] = rng.choice(states, renewed.sum())
        own_actions[renewed] = rng.choice(candidates, renewed.sum())
        frame = Frame(np.vstack([states, explorers]), layout, step)
        actions = candidates[greedy(frame.states, step)]
        explores = renewed | (rng.random(half) < rates)
        actions[-half:][explores] = own_actions[explores]
        paths = np.append(paths, 2 * half * step + half + np.arange(half))
        after, outcome, covered = process.step(frame, actions, rng.random((2, len(paths), 1)), 0)
        endings[:, paths] = np.array([outcome == Outcome.SUCCESS, outcome == Outcome.FAILURE]) & covered
        going = (outcome == Outcome.OPEN) & covered
        states = after.states[going]
        paths = paths[going]
        explorers = after.states[-half:].copy()
        renewed = ~going[-half:] | (rng.random(half) < 1 / EXPLORER_STEPS) | (horizon <= SHORT)
    inputs, owners = (np.concatenate(parts, axis=-1) for parts in zip(*seen, strict=True))
    evaluation.network.train(inputs, endings[:, owners], np.zeros(len(owners), np.intp), EVALUATION_UPDATES, rng)
