"""The ``VecEnv`` that an SB3 algorithm trains in: the user's env, with a price on each violation of the spec."""

from __future__ import annotations

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from safegym.frames import Frame
from safegym.policies.spec_memory import space_with_memory, with_memory
from safegym.rollouts.exploration import Exploring
from safegym.specs import Outcome, ReachAvoid, Specification
from safegym.specs.following import Follower
from safegym.training.slots import Slot, info_of, joined

REPEAT_COST = 0.25
"""The cost of each further step of violation, where the failure itself costs 1. It shows a policy that always fails
which way is safer. Near the threshold few episodes have such steps, so it moves the optimum little."""
_REWARD_MEMORY = 200
"""The running mean of the reward is over about this many steps of all the envs."""
_LONG_EPISODE = 10
"""The last states of a shorter episode are unlike those that the critic learns from, so it cannot value them."""
_PROBE_STEPS = 3
"""After this many steps, each ``prev`` of a spec has shown its size."""


class PenalizedVecEnv(VecEnv):
    """Gives the reward r − λ c, where c is the cost of a step and λ is ``multiplier``.

    A failure does not end an episode. If the env itself ends one that has failed, the agent also forfeits the steps
    that it would have had, where those have a negative mean reward. So it never gains by failing early.

    An agent that does not see the time cannot learn from a cost that falls at a deadline. It pays for lateness by the
    step instead: ``haste`` / horizon, until it has met the spec. By Markov's inequality, that bounds P(late).

    Args:
        slots: The environments.
        spec: What success means.
        length: The step at which an episode is cut off.
        shows_memory: Whether the observation also holds the monitor's memory.

    Attributes:
        multiplier: λ.
        haste: From 0 to 1: how much of the risk is that of missing the deadline.
        discount: That of the algorithm, with which forfeited steps are valued.
        rewards: ``(n,)`` the rewards of the last step, without λ c.
        costs: ``(n,)`` its costs c.
    """

    def __init__(self, slots: list[Slot], spec: Specification, length: int, *, shows_memory: bool) -> None:
        self.slots = slots
        self.multiplier = 0.0
        self.haste = 0.0
        self.discount = 1.0
        self.rewards = np.zeros(len(slots))
        self.costs = np.zeros(len(slots))
        self._length = length
        self._horizon = max(spec.horizon, 1)
        self._layout = slots[0].batch.layout
        self._action_layout = slots[0].batch.action_layout
        self._all = np.arange(len(slots))
        self._truth = Follower(spec, len(slots))
        # What the agent remembers comes from its own readings, as it will once it is deployed.
        self._seen = Follower(spec, len(slots)) if shows_memory else None
        # An agent that does not see the time learns best as if a long episode went on. That does not suit one whose
        # last step decides it.
        has_final_target = isinstance(spec, ReachAvoid) and spec.target is not None and spec.hitting == "terminal"
        self._bootstraps = length >= _LONG_EPISODE and not (shows_memory or has_final_target)
        has_first_target = not isinstance(spec, ReachAvoid) or (spec.target is not None and spec.hitting == "first")
        self._pays_by_step = self._bootstraps and has_first_target
        self._returns = np.zeros(len(slots))
        self._is_charged = np.zeros(len(slots), bool)
        self._mean_reward = 0.0
        self._is_interrupted = False
        space: Any = self._layout.space
        if self._seen is not None:
            space = space_with_memory(space, self._memory_width(self._seen))
        super().__init__(len(slots), space, self._action_layout.space)  # type: ignore[arg-type]

    def _memory_width(self, follower: Follower) -> int:
        slot = self.slots[0]
        slot.reset()
        explorer = Exploring(None, 1.0, self._action_layout)
        for step in range(_PROBE_STEPS):
            follower.advance(self._all[:1], slot.frame, np.array([step]))
            if step and (slot.frame.terminated or slot.frame.truncated):
                break
            slot.step(explorer.actions(slot.frame, self._action_layout, np.random.default_rng(0), {}))
        return follower.memory.shape[1]

    def interrupt(self) -> None:
        """Cut every episode off at its next step, because its environment has been used for something else."""
        self._is_interrupted = True

    def reset(self) -> Any:
        self._is_interrupted = False
        self._begin(self._all)
        return self._observations()

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.reshape(actions, (self.num_envs, 1, -1))

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        if self._is_interrupted:
            return self._cut_off()
        for slot, action in zip(self.slots, self._actions, strict=True):
            slot.step(action)
        frame = joined([slot.frame for slot in self.slots])
        assert frame.reward is not None and frame.terminated is not None and frame.truncated is not None
        steps = self._steps()
        violates = self._follow(self._all, frame, steps)
        has_failed = self._truth.verdict > Outcome.SUCCESS
        self.costs = np.where(has_failed & ~self._is_charged, 1.0, REPEAT_COST * violates)
        self._is_charged = has_failed
        if self._pays_by_step:
            is_under_way = (self._truth.verdict == Outcome.OPEN) | self._truth.is_late
            # A failure also pays for the steps that a late episode would have, or it would be the cheaper way out.
            lateness = (self.costs == 1) * self._discounted(self._length) * self.haste / self._horizon
            self.costs = np.where(is_under_way, self.haste / self._horizon, self.costs + lateness)

        terminated = frame.terminated | ~np.isfinite(frame.states).all(axis=1)
        rewards = np.nan_to_num(frame.reward, posinf=0, neginf=0)
        self._returns += rewards
        if not terminated.all():
            self._mean_reward += (rewards[~terminated].mean() - self._mean_reward) / _REWARD_MEMORY
        forfeit = min(self._mean_reward, 0) * self._discounted(self._length - steps)
        self.rewards = rewards + np.where(terminated & has_failed, forfeit, 0)
        done = terminated | frame.truncated | (steps >= self._length)
        infos = [info_of(slot.frame) for slot in self.slots]
        observations = self._finish(done, done & ~terminated & self._bootstraps, infos)
        return observations, (self.rewards - self.multiplier * self.costs).astype(np.float32), done, infos

    def _discounted(self, steps: Any) -> Any:
        """The discounted sum of 1 over a number of steps, or over each of ``(n,)`` numbers."""
        return steps if self.discount >= 1 else (1 - self.discount**steps) / (1 - self.discount)

    def _cut_off(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        self._is_interrupted = False
        self.rewards = np.zeros(self.num_envs)
        self.costs = np.zeros(self.num_envs)
        done = np.ones(self.num_envs, bool)
        infos: list[dict[str, Any]] = [{} for _ in self.slots]
        return self._finish(done, done, infos), self.rewards.astype(np.float32), done, infos

    def _finish(self, done: np.ndarray, bootstraps: np.ndarray, infos: list[dict[str, Any]]) -> Any:
        """Note each ended episode in its ``info`` as SB3 expects, begin the next, and return all the observations."""
        observations = self._observations()
        ended = np.flatnonzero(done)
        for row in ended.tolist():
            infos[row]["terminal_observation"] = _row_of(observations, row)
            infos[row]["TimeLimit.truncated"] = bool(bootstraps[row])
            infos[row]["episode"] = {"r": float(self._returns[row]), "l": self.slots[row].frame.step}
        if not len(ended):
            return observations
        self._begin(ended)
        return self._observations()

    def _begin(self, rows: np.ndarray) -> None:
        for row in rows:
            self.slots[row].reset()
        self._returns[rows] = 0
        self._is_charged[rows] = False
        self._follow(rows, joined([self.slots[row].frame for row in rows]), np.zeros(len(rows), int))

    def _follow(self, rows: np.ndarray, frame: Frame, steps: np.ndarray) -> np.ndarray:
        if self._seen is not None:
            self._seen.advance(rows, frame.as_seen(), steps)
        return self._truth.advance(rows, frame, steps)

    def _steps(self) -> np.ndarray:
        return np.array([slot.frame.step for slot in self.slots])

    def _observations(self) -> Any:
        readings = np.concatenate([slot.frame.as_seen().states for slot in self.slots])
        if readings.dtype.kind == "f":  # a state that has diverged ends its episode, and must not reach the network
            readings = np.nan_to_num(readings, posinf=0, neginf=0)
        observations = self._layout.unflatten(readings.astype(self._layout.dtype))
        if self._seen is None:
            return observations
        elapsed = np.minimum(self._steps() / self._horizon, 1)
        return with_memory(observations, self._seen.memory, elapsed, self.observation_space)

    def close(self) -> None:
        for slot in self.slots:
            slot.batch.restore()
            slot.batch.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        rows = self._get_indices(indices)
        if attr_name == "render_mode":
            return [None for _ in rows]
        if attr_name == "action_masks":
            return [self.slots[row].masks for row in rows]
        return [self._env(row).get_wrapper_attr(attr_name) for row in rows]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        for row in self._get_indices(indices):
            self._env(row).set_wrapper_attr(attr_name, value)

    def env_method(self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any) -> list[Any]:
        return [method(*method_args, **method_kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _env(self, row: int) -> Any:
        members = self.slots[row].batch.members()
        if not members:
            raise AttributeError("A safegym system is stepped without a Gymnasium env.")
        return members[0]


def _row_of(batch: Any, row: int) -> Any:
    return {key: values[row] for key, values in batch.items()} if isinstance(batch, dict) else batch[row]
