"""The exact probability that an episode of a finite environment meets a spec."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from scipy import sparse

from safegym.envs.finite import FiniteSystem
from safegym.envs.single import SystemEnv
from safegym.errors import EnvError, SpecError
from safegym.frames import Frame, InfoColumns, Layout
from safegym.frames.layers import changing_wrapper, layers, time_limit_of
from safegym.mdp import MDP
from safegym.mdp.toy_text import Outcomes, read_outcomes
from safegym.policies import Policy
from safegym.specs import Outcome, ReachAvoid
from safegym.tabular import arguments
from safegym.tabular.policies import Switching
from safegym.tabular.solvers.horizon import MAX_SCHEDULE, check_size

MAX_WORK = 1e9
"""Steps times transitions, past which the exact value is not worth its time beside a certificate."""
MAX_STEPS = 100_000
_STOCK = {"FrozenLakeEnv", "CliffWalkingEnv", "TaxiEnv"}


class _Judged:
    """A spec's verdict on every outcome of a step. Only a tube or the last step can change it."""

    def __init__(self, table: Outcomes, layout: Layout, spec: ReachAvoid) -> None:
        self.table, self.layout, self.spec = table, layout, spec
        self._kept: dict[tuple[bool, bool], np.ndarray] = {}

    def frame(self, step: int, truncated: bool = False) -> Frame:
        table, count = self.table, len(self.table.row)
        ends, info = (table.terminated, np.full(count, truncated)), InfoColumns(table.info, np.arange(count))
        return Frame(table.next_state[:, None], self.layout, step, table.reward, *ends, info)

    def at(self, step: int, truncated: bool = False) -> np.ndarray:
        key = step >= self.spec.horizon, truncated
        if self.spec.time_varying or key not in self._kept:
            self._kept[key] = self.spec.judge(self.frame(step, truncated))
        return self._kept[key]


def exact_success(
    env: Any, policy: Policy, spec: ReachAvoid, *, starts: np.ndarray | None = None
) -> tuple[float, float] | None:
    """The probability of success with undecided episodes counted as failures, and as successes.

    ``starts`` ``(n, 1)`` are equally likely start states. The result is ``None`` where the env has no known table, a
    wrapper may change it, the policy's distribution is unknown, or the spec reads what the table does not hold.
    """
    switching = policy if isinstance(policy, Switching) else None
    if (
        spec.has_memory
        or policy.needs_masks
        or (policy.remembers and not switching)
        or not (table := _table(env, spec))
    ):
        return None
    size, actions, steps = int(env.observation_space.n), int(env.action_space.n), min(spec.horizon, _limit(env))
    if table.initial is None or steps > MAX_STEPS or steps * len(table.row) > MAX_WORK:
        return None
    layout = Layout.of(env.observation_space, getattr(env.unwrapped, "state_names", ()))
    policy.check(layout, Layout.of(env.action_space))
    states, judged = np.arange(size)[:, None], _Judged(table, layout, spec)
    tables = switching.tables if switching else policy.probabilities(Frame(states, layout))
    if tables is None:
        return None

    initial = table.initial if starts is None else np.bincount(np.ravel(starts).astype(int), minlength=size)
    verdict = spec.judge(Frame(states, layout))
    decided = np.bincount(verdict, initial / initial.sum(), len(Outcome))
    mass = (initial / initial.sum() * (verdict == Outcome.OPEN))[None]
    if switching:
        mass = np.concatenate([mass * ~switching.unsafe, mass * switching.unsafe])
        switches = switching.triggers(table.row, judged.frame(1))
    for step in range(1, int(steps) + 1):
        if policy.time_varying and (tables := policy.probabilities(Frame(states, layout, step - 1))) is None:
            return None
        flow = (mass[:, :, None] * tables).reshape(len(mass), size * actions)[:, table.row] * table.probability
        verdict = judged.at(step, step == steps < spec.horizon)
        decided += np.bincount(verdict, flow.sum(axis=0), len(Outcome))
        flow *= verdict == Outcome.OPEN
        if switching:
            flow = np.stack([flow[0] * ~switches, flow[1] + flow[0] * switches])
        mass = np.array([np.bincount(table.next_state, part, size) for part in flow])
        if mass.sum() < 1e-18:
            break
    success = min(float(decided[Outcome.SUCCESS]), 1.0)
    return success, min(success + float(decided[Outcome.UNDECIDED]), 1.0)


def action_values(mdp: MDP, spec: ReachAvoid) -> np.ndarray:
    """``(horizon, S, A)``: the probability of success for an open episode that takes an action and then the best.

    An undecided episode, and an action that the state lacks, count as failures. ``reward`` in the spec is that of
    the environment that the model was read from; otherwise it is, like ``info``, that of ``safegym/MDP-v0``.
    """
    check_size(arguments.known(mdp, "action_values"), spec.horizon, MAX_SCHEDULE // 8)
    if spec.has_memory:
        raise SpecError(
            "A running sum or a formula needs memory, which no state holds. Give a ReachAvoid with no total(...)."
        )
    table = mdp.source if mdp.source is not None and "reward" in spec.reads else FiniteSystem(mdp).outcomes
    values = np.zeros((spec.horizon, *mdp.cost.shape))
    judged = _Judged(table, Layout.of(gymnasium.spaces.Discrete(mdp.n_states), FiniteSystem.state_names), spec)
    weigh = sparse.csr_array((table.probability, (table.row, np.arange(len(table.row)))))
    best = np.zeros(mdp.n_states)
    for step in range(spec.horizon, 0, -1):
        verdict = judged.at(step)
        worth = np.where(verdict == Outcome.OPEN, best[table.next_state], verdict == Outcome.SUCCESS)
        values[step - 1] = np.minimum(weigh @ worth, 1).reshape(mdp.cost.shape) * mdp.available
        best = values[step - 1].max(axis=1)
    return values


def _table(env: Any, spec: ReachAvoid) -> Outcomes | None:
    """Only of the very classes whose steps are known to follow their tables."""
    if not isinstance(env, gymnasium.Env) or changing_wrapper(env):
        return None
    base: Any = env.unwrapped
    if type(base) is SystemEnv and type(base.system) is FiniteSystem:
        return base.system.outcomes
    stock = type(base).__name__ in _STOCK and type(base).__module__.startswith("gymnasium.envs.toy_text")
    try:
        return read_outcomes(base) if stock and "info" not in spec.reads else None
    except EnvError:
        return None


def _limit(env: Any) -> float:
    return min(filter(None, map(time_limit_of, layers(env))), default=np.inf)
