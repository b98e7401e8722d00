"""Bounds on a policy's safety function, learned by TD(0) from episodes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from safegym.arguments import level, whole_number
from safegym.errors import ArgumentError, InfeasibleError, PolicyError
from safegym.frames import Frame
from safegym.policies import Memory, Policy, as_policy
from safegym.policies.tables import TablePolicy
from safegym.rollouts import Block, open_env, prepare
from safegym.rollouts.loop import TimeStep
from safegym.specs import ReachAvoid
from safegym.specs.sets import Set, UndefinedAs
from safegym.tabular.learning.problem import DiscreteProblem, NumberedTablePolicy
from safegym.tabular.learning.proxy import ProxySet, ResolvedProxy, fails_to_repel, repelling_policy
from safegym.tabular.learning.returns import Returns, SafetyBounds
from safegym.tabular.policies import uniform

REPELLED_UNTIL = 50
"""From this step on, an episode stops at its next proxy state, or it might be turned back for ever."""
_MIN_BLOCK_EPISODES = 64
"""The fewest episodes in a block. Each block has its own random stream, so results depend on this."""


def td0_bounds(
    env: Any,
    policy: Any,
    proxy: ProxySet | None = None,
    episodes: int = 10_000,
    seed: int | None = 0,
    *,
    confidence: float = 0.95,
    unsafe: Any = None,
    goal: Any = None,
    max_steps: int = 1_000,
    starts: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> SafetyBounds:
    """Bound a policy's safety function from its episodes, with no model.

    An episode scores the proxy set's bounds w and q at its first proxy state, 1 if it turns unsafe before that, and 0
    at a goal or another termination. The repelling policy then takes over; without one, the episode stops there. The
    slides' TD(0) update V(x) ← V(x) + step size * (V(x') - V(x)) estimates the mean scores, and Clopper-Pearson bounds
    on them give the guarantee. The bounds assume that w and q are right.

    Args:
        env: An environment with discrete observations and actions, or its id.
        policy: A table, ``"uniform"``, a result or an agent, which depends on the state alone.
        proxy: States that come before the unsafe set. Without them, episodes enter unsafe states.
        episodes: How many to run.
        seed: Fixes the episodes. ``None`` draws a new one.
        confidence: The probability that the bounds of all states hold together.
        unsafe: States, or a condition as in a spec, where the environment does not name them.
        goal: In the same forms.
        max_steps: An episode is cut short after this many steps, or by an env instance's own time limit.
        starts: The start states, as for ``safegym.certify``; by default the environment's.
        env_kwargs: Passed to ``gymnasium.make`` if ``env`` is an id.

    Returns:
        ``(S,)`` bounds on the probability of an unsafe event before a goal, the TD(0) values, and their learning
        curves.

    Raises:
        ArgumentError: If nothing says what is unsafe, or the repelling policy can take an unsafe step.
        EnvError: If the spaces are not discrete.
        PolicyError: If the policy depends on the step or on the past.
    """
    confidence = level("confidence", confidence)
    episodes = whole_number("episodes", episodes)
    if proxy is not None and not isinstance(proxy, ProxySet):
        raise ArgumentError(f"proxy is {proxy!r:.60}. Give tabular.ProxySet(states, lower, upper).")
    opened = open_env(env, env_kwargs=env_kwargs)
    with closing(opened.batch):
        problem = DiscreteProblem.of_env(opened, unsafe, goal)
    if proxy:
        resolved, notes = _with_repelling_policy(problem, proxy)
    else:
        zeros = np.zeros(problem.states.size)
        resolved = ResolvedProxy(np.zeros(problem.states.size, bool), zeros, zeros, None)
        notes = []
    spec = ReachAvoid(
        _Continuing(problem, resolved), horizon=whole_number("max_steps", max_steps), on_termination="success"
    )
    agent = _agent(problem, policy, resolved)
    setup = prepare(agent, env, spec, seed=seed, purpose="td0", starts=starts, env_kwargs=env_kwargs)
    job = setup.job

    def attempt() -> Returns:
        returns = Returns(problem.template, resolved, confidence, episodes)
        width = max(job.batch.width, _MIN_BLOCK_EPISODES)
        for number, first in enumerate(range(0, episodes, width)):
            size = min(width, episodes - first)
            with job.waves(Block(number, first, size)) as waves:
                steps = [_steps(problem, offset, moment) for offset, moments in waves for moment in moments]
            episode, state, is_unsafe, ended = map(np.concatenate, zip(*steps, strict=True))
            returns.add(size, episode, state, is_unsafe, ended)
        return returns

    with closing(job):
        returns = job.retrying(attempt)
    return returns.result([*notes, *setup.notes])


class _Continuing(Set):
    """The states in which an episode goes on. As the safe set of a spec, it stops the episode anywhere else."""

    def __init__(self, problem: DiscreteProblem, proxy: ResolvedProxy) -> None:
        self.problem = problem
        self.proxy = proxy

    def holds(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        if not frame.stepped:  # a spec is first tried on states of zeros, which the space may lack
            low, high = self.problem.states.values(np.array([0, self.problem.states.size - 1]))
            frame = replace(frame, states=frame.states.clip(low, high))
        states, unsafe, goal = self.problem.events(frame)
        stops = self.proxy.repelling is None or frame.step >= REPELLED_UNTIL
        return ~(unsafe | goal | (stops & self.proxy.states[states]))

    def encode(self) -> dict[str, Any]:
        return {"function": str(self)}

    def __str__(self) -> str:
        return "not unsafe, not a goal"


class _Repelled(Policy):
    """An agent that the repelling policy overrules inside the proxy set."""

    def __init__(self, problem: DiscreteProblem, agent: Policy, inside: np.ndarray, repelling: np.ndarray) -> None:
        self.agent = agent
        self.inside = inside
        self.needs_masks = agent.needs_masks
        self.repelling = NumberedTablePolicy(problem, np.where(inside[:, None], repelling, 1 / repelling.shape[1]))

    @property
    def foreign(self) -> bool:
        return self.agent.foreign

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        inside = self.inside[self.repelling.states.index(frame.states)]
        own = self.agent.actions(frame, self._action_layout, rng, memory)
        return np.where(inside[:, None], self.repelling.act(frame, rng, memory), own)

    def check(self, states: Any, actions: Any) -> None:
        self.agent.check(states, actions)
        self._action_layout = actions


def _agent(problem: DiscreteProblem, policy: Any, resolved: ResolvedProxy) -> Policy:
    """The behaviour policy: ``policy`` outside the proxy set, and the repelling policy, if any, inside it."""
    if policy is None or (isinstance(policy, str) and policy == "uniform"):
        policy = uniform(problem.template)
    agent = as_policy(policy.policy if hasattr(policy, "recovery") else policy)
    if agent.time_varying or agent.remembers:
        raise PolicyError("TD(0) needs a policy that depends on the state alone. For this one, use safegym.certify.")
    if isinstance(agent, TablePolicy):
        table = NumberedTablePolicy(problem, agent.table).table
        if resolved.repelling is not None:
            table = np.where(resolved.states[:, None], resolved.repelling, table)
        return NumberedTablePolicy(problem, table)
    return agent if resolved.repelling is None else _Repelled(problem, agent, resolved.states, resolved.repelling)


def _with_repelling_policy(problem: DiscreteProblem, proxy: ProxySet) -> tuple[ResolvedProxy, list[str]]:
    """The proxy set on the problem's states, and notes for the result.

    Where the env publishes its table, a given repelling policy is checked, and a missing one is derived.
    """
    resolved = proxy.resolve(problem.template)
    stop_note = "Each episode stopped at its first proxy state."
    if problem.table is None:
        notes = [f"No repelling policy was given. {stop_note}"] if resolved.repelling is None else []
        return resolved, notes
    if (wrong := np.flatnonzero(fails_to_repel(problem.table, resolved))).size:
        repelling_policy(problem.table, proxy)  # if none exists, this says why
        raise ArgumentError(
            f"The repelling policy can step into the unsafe set from state {problem.table.states.listing(wrong)}. "
            "Leave it out, and one is derived."
        )
    if resolved.repelling is not None:
        return resolved, []
    try:
        return resolved._replace(repelling=repelling_policy(problem.table, proxy)), []
    except InfeasibleError as error:
        return resolved, [f"{error} {stop_note}"]


def _steps(problem: DiscreteProblem, offset: int, moment: TimeStep) -> tuple[np.ndarray, ...]:
    """``(n,)`` each, for one step of a batch: the episode, its state, whether it is unsafe, and whether it ended."""
    states, unsafe, goal = problem.events(moment.frame)
    terminated = moment.frame.terminated
    ended = goal if terminated is None else goal | terminated
    return offset + moment.rows, states, unsafe, ended
