"""``SpecCost``, the cost signal of a spec for any trainer."""

from __future__ import annotations

from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from safegym.errors import ArgumentError
from safegym.frames import Frame, InfoRows, Layout, state_names
from safegym.policies.spec_memory import space_with_memory, with_memory
from safegym.rollouts.sources.attributes import read_attributes
from safegym.specs import Outcome, Specification
from safegym.specs.following import Follower

_ONLY_ROW = np.zeros(1, int)


class SpecCost(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Sets ``info["cost"]`` to 1 at the step at which an episode fails the spec, and to 0 at every other.

    The expected cost of an episode is then its probability of failure, so a cost limit of 0.05 asks for success at
    0.95. An undecided episode counts as failed, as in a certificate's lower bound, and a start that already fails is
    charged on the first step. Rewards and endings stay as they are. ``info["outcome"]`` is ``"open"``, ``"success"``,
    ``"failure"`` or ``"undecided"``, and the env's own cost moves to ``info["env_cost"]``.

    Args:
        env: A Gymnasium env.
        spec: What success means. It reads the env's own ``info``. A safegym environment supplies its own.
        memory_width: Above 0, the observation becomes a ``Dict``, which also holds this many numbers of the monitor's
            memory and the elapsed share of the horizon. ``spec.monitor().width`` is enough, unless it has a ``prev``.

    Raises:
        SafeGymError: If there is no spec, or it does not fit the env.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], spec: Specification | None = None, memory_width: int = 0) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, spec=spec, memory_width=memory_width)
        super().__init__(env)
        system = getattr(env.unwrapped, "system", None)
        if spec is None and system is not None:
            spec = system.default_spec()
        if not isinstance(spec, Specification):
            raise ArgumentError(f"The spec is {spec!r:.80}. Give safegym.ReachAvoid(...) or safegym.Spec(...).")
        self._layout = Layout.of(env.observation_space)
        if len(names := state_names(env)) == self._layout.size:
            self._layout = Layout.of(env.observation_space, names)
        self._action_layout = Layout.of(env.action_space)
        spec.check(self._layout, action_layout=self._action_layout)
        self._follower = Follower(spec, 1)
        self._shows_memory = memory_width > 0
        if self._shows_memory:
            self.observation_space = space_with_memory(env.observation_space, memory_width)
        self._step = 0
        self._is_charged = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._step = 0
        self._is_charged = False
        self._judge(observation, info)
        return self._shown(observation), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        actions = self._action_layout.stack([action])  # a copy, since the env may clip the action in place
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._step += 1
        results = {"reward": float(reward), "terminated": bool(terminated), "truncated": bool(truncated)}
        self._judge(observation, info, action=actions, **{name: np.array([value]) for name, value in results.items()})
        verdict = Outcome(self._follower.verdict[0])
        fails_now = verdict > Outcome.SUCCESS and not self._is_charged
        self._is_charged |= fails_now
        own_cost = {"env_cost": info["cost"]} if "cost" in info else {}
        info = {**info, **own_cost, "cost": float(fails_now), "outcome": verdict.name.lower()}
        return self._shown(observation), reward, terminated, truncated, info

    def _judge(self, observation: Any, info: dict[str, Any], **results: Any) -> None:
        attributes = read_attributes(self._follower.spec.env_attributes, self.env)
        frame = Frame(self._layout.stack([observation]), self._layout, info=InfoRows([info | attributes]), **results)
        self._follower.advance(_ONLY_ROW, frame, np.array([self._step]))

    def _shown(self, observation: Any) -> Any:
        if not self._shows_memory:
            return observation
        batch = self._layout.unflatten(self._layout.stack([observation]))
        elapsed = np.array([min(self._step / max(self._follower.spec.horizon, 1), 1)])
        parts = with_memory(batch, self._follower.memory, elapsed, self.observation_space)
        return {key: values[0] for key, values in parts.items()}
