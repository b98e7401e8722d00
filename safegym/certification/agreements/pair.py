"""Two agents as one policy: one acts, and the other is asked what it would have done."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from safegym.frames import Frame, Layout
from safegym.introspection.snapshot import Snapshot
from safegym.policies import FunctionPolicy, Memory, Policy
from safegym.policies.batching import act_on_batch, act_on_each
from safegym.rollouts import Block, Episodes, Job
from safegym.rollouts.checks.signature import require_batch_signature
from safegym.rollouts.loop import POLICY_FAULTS, Acting, TimeStep

_GAPS = "gaps"
"""The key in a pair's memory for the ``(n, m)`` absolute differences between the last two actions."""
_SEED_LIMIT = 2**63


class Pair(Policy):
    """Gives the actions of ``driver``. Both agents see the same observations, and each has a memory of its own.

    The differences go into the episodes' memory, so the pair itself has no state, and a run's checks apply to it.
    """

    def __init__(self, driver: Policy, shadow: Policy) -> None:
        self.driver = driver
        self.shadow = shadow
        self.needs_masks = driver.needs_masks or shadow.needs_masks
        self.always_resets = driver.always_resets or shadow.always_resets
        self.env_setup = driver.env_setup or shadow.env_setup
        self.episode_reset = self._reset if driver.episode_reset or shadow.episode_reset else None
        self._action_layout: Layout | None = None

    @property
    def foreign(self) -> bool:
        return self.driver.foreign or self.shadow.foreign

    def for_env(self, env: Any, normalizes: bool) -> Policy:
        return Pair(self.driver.for_env(env, normalizes), self.shadow.for_env(env, normalizes))

    def check(self, states: Layout, actions: Layout | None) -> None:
        self.driver.check(states, actions)
        self.shadow.check(states, actions)
        self._action_layout = actions

    def check_steps(self, steps: Iterable[tuple[Frame | None, Frame]]) -> None:
        for_driver, for_shadow = itertools.tee(steps)
        self.driver.check_steps(for_driver)
        self.shadow.check_steps(for_shadow)

    def describe(self) -> dict[str, Any]:
        is_normalized = all(agent.describe().get("normalized") for agent in (self.driver, self.shadow))
        return {"kind": "pair", "sha256": None, "normalized": is_normalized}

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        driver_rng = shadow_rng = rng
        if self.driver.stochastic and self.shadow.stochastic:  # common random numbers, so that equal agents agree
            seed = rng.integers(_SEED_LIMIT)
            driver_rng = np.random.default_rng(seed)
            shadow_rng = np.random.default_rng(seed)
        actions = self._ask(self.driver, "driver/", act_on_batch, frame, driver_rng, memory)
        # A run checks only the actions that are applied for rows that mix, so a user's shadow gets one row at a time.
        call = act_on_each if self.shadow.foreign else act_on_batch
        others = self._ask(self.shadow, "shadow/", call, frame, shadow_rng, memory)
        memory[_GAPS] = np.abs(actions.astype(float) - others)
        return actions

    def _ask(
        self,
        agent: Policy,
        prefix: str,
        call: Callable[..., np.ndarray],
        frame: Frame,
        rng: np.random.Generator,
        memory: Memory,
    ) -> np.ndarray:
        """One agent's actions. Its memory is the entries whose keys begin with ``prefix``."""
        own = {key.removeprefix(prefix): values for key, values in memory.items() if key.startswith(prefix)}
        actions = call(agent, frame, self._action_layout, rng, own)
        memory.update({prefix + key: values for key, values in own.items()})
        return actions

    def _reset(self) -> None:
        for agent in (self.driver, self.shadow):
            if agent.episode_reset is not None:
                agent.episode_reset()


class PairJob(Job):
    """Plays a ``Pair``. Its results' ``totals`` have each episode's ``"differing"`` steps and its ``"largest"`` gap."""

    tolerance: float
    """The largest gap between two continuous actions that counts as agreement."""

    def run(self, block: Block, watch: Callable[[int, TimeStep], None] | None = None) -> Episodes:
        reader = _GapReader(self.supervisor.acting(self.policy))
        tolerances = np.where(self.batch.action_layout.discrete, 0, self.tolerance)
        differing = np.zeros(block.size)
        largest = np.zeros(block.size)

        def count(offset: int, timestep: TimeStep) -> None:
            if timestep.before is not None:
                rows = offset + timestep.rows
                differing[rows] += (reader.gaps > tolerances).any(axis=1)
                largest[rows] = np.maximum(largest[rows], reader.gaps.max(axis=1))

        result = Job.run(replace(self, policy=reader), block, count)
        result.totals = {"differing": differing, "largest": largest}
        return result

    def require_batch_signature(self) -> None:
        """Refuse a driver that was written for one flat state, as a run does for an agent that is not in a pair."""
        assert isinstance(self.policy, Pair)
        driver = self.policy.driver
        checked = self.supervisor.agent
        if checked is None or checked.reads_env or not isinstance(driver, FunctionPolicy):
            return
        snapshot = Snapshot(driver.function)

        def reset() -> None:
            snapshot.restore()
            if driver.episode_reset is not None:
                driver.episode_reset()

        with self.waves(Block(0, 0, 1), checked=False) as waves, POLICY_FAULTS:
            start = next(next(waves)[1]).frame
            try:
                require_batch_signature(driver, start, self.batch.action_layout, reset)
            finally:
                snapshot.restore()


class _GapReader(Policy):
    """Keeps the gaps of the loop's last call. It stands outside the checks, which call the pair again on their own."""

    def __init__(self, pair: Acting) -> None:
        self.pair = pair
        self.needs_masks = pair.needs_masks
        self.gaps = np.empty((0, 0))

    def actions(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        actions = self.pair.actions(frame, layout, rng, memory)
        self.gaps = memory[_GAPS]
        return actions

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Any:
        raise NotImplementedError("The loop calls actions().")
