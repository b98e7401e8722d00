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
from safegym.tabular.learning.proxy import Placed, ProxySet, fails_to_repel, repelling_policy
from safegym.tabular.learning.returns import Returns, SafetyBounds
from safegym.tabular.learning.world import Numbered, World
from safegym.tabular.policies import uniform

REPELLED_UNTIL = 50
"""From this step on, an episode stops at its next proxy state, or it might be turned back for ever."""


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
    """Bounds ``(S,)`` on the probability of an unsafe event before a goal, which hold together at ``confidence``.

    An episode scores the proxy set's w and q at its first proxy state, 1 if it turns unsafe before that, and 0 at a
    goal or another termination. The repelling policy then takes over; without one, the episode stops there. The
    bounds assume w and q. An episode is cut after ``max_steps``, or by an env instance's own time limit.
    """
    confidence, episodes = level("confidence", confidence), whole_number("episodes", episodes)
    if proxy is not None and not isinstance(proxy, ProxySet):
        raise ArgumentError(f"proxy is {proxy!r:.60}. Give tabular.ProxySet(states, lower, upper).")
    opened = open_env(env, env_kwargs=env_kwargs)
    with closing(opened.batch):
        world = World.of_env(opened, unsafe, goal)
    nothing = np.zeros(world.states.size)
    placed, notes = _repelled(world, proxy) if proxy else (Placed(nothing > 0, nothing, nothing, None), [])
    spec = ReachAvoid(_Unsettled(world, placed), horizon=whole_number("max_steps", max_steps), on_termination="success")
    agent = _agent(world, policy, placed)
    setup = prepare(agent, env, spec, seed=seed, purpose="td0", starts=starts, env_kwargs=env_kwargs)
    job = setup.job

    def attempt() -> Returns:
        returns = Returns(world.frame, placed, confidence, episodes)
        width = max(job.batch.width, 64)
        for number, first in enumerate(range(0, episodes, width)):
            size = min(width, episodes - first)
            with job.waves(Block(number, first, size)) as waves:
                steps = [_steps(world, offset, moment) for offset, moments in waves for moment in moments]
            returns.add(size, *map(np.concatenate, zip(*steps, strict=True)))
        return returns

    with closing(job):
        returns = job.retrying(attempt)
    return returns.result([*notes, *setup.notes])


class _Unsettled(Set):
    """Where an episode has more to teach."""

    def __init__(self, world: World, proxy: Placed) -> None:
        self.world, self.proxy = world, proxy

    def holds(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        if not frame.stepped:  # a spec is first tried on states of zeros, which the space may lack
            low, high = self.world.states.values(np.array([0, self.world.states.size - 1]))
            frame = replace(frame, states=frame.states.clip(low, high))
        states, unsafe, goal = self.world.events(frame)
        stops = self.proxy.repelling is None or frame.step >= REPELLED_UNTIL
        return ~(unsafe | goal | (stops & self.proxy.states[states]))

    def encode(self) -> dict[str, Any]:
        return {"function": str(self)}

    def __str__(self) -> str:
        return "not unsafe, not a goal"


class _Repelled(Policy):
    """An agent, overruled in the proxy set."""

    def __init__(self, world: World, agent: Policy, inside: np.ndarray, repelling: np.ndarray) -> None:
        self.agent, self.inside, self.needs_masks = agent, inside, agent.needs_masks
        self.repelling = Numbered(world, np.where(inside[:, None], repelling, 1 / repelling.shape[1]))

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


def _agent(world: World, policy: Any, placed: Placed) -> Policy:
    if policy is None or (isinstance(policy, str) and policy == "uniform"):
        policy = uniform(world.frame)
    agent = as_policy(policy.policy if hasattr(policy, "recovery") else policy)
    if agent.time_varying or agent.remembers:
        raise PolicyError("TD(0) needs a policy that depends on the state alone. For this one, use safegym.certify.")
    if isinstance(agent, TablePolicy):
        table = Numbered(world, agent.table).table
        return Numbered(
            world, table if placed.repelling is None else np.where(placed.states[:, None], placed.repelling, table)
        )
    return agent if placed.repelling is None else _Repelled(world, agent, placed.states, placed.repelling)


def _repelled(world: World, proxy: ProxySet) -> tuple[Placed, list[str]]:
    """Where the env publishes its table, a given repelling policy is checked, and a missing one is derived."""
    placed, stop = proxy.place(world.frame), "Each episode stopped at its first proxy state."
    if world.table is None:
        return placed, [f"No repelling policy was given. {stop}"] if placed.repelling is None else []
    if (wrong := np.flatnonzero(fails_to_repel(world.table, placed))).size:
        repelling_policy(world.table, proxy)  # if none exists, this says why
        raise ArgumentError(
            f"The repelling policy can step into the unsafe set from state {world.table.states.listing(wrong)}. "
            "Leave it out, and one is derived."
        )
    if placed.repelling is not None:
        return placed, []
    try:
        return placed._replace(repelling=repelling_policy(world.table, proxy)), []
    except InfeasibleError as error:
        return placed, [f"{error} {stop}"]


def _steps(world: World, offset: int, moment: TimeStep) -> tuple[np.ndarray, ...]:
    """Episode, state, and whether the arrival was unsafe and was another end."""
    states, unsafe, goal = world.events(moment.frame)
    terminated = moment.frame.terminated
    return offset + moment.rows, states, unsafe, goal if terminated is None else goal | terminated
