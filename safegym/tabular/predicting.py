"""Stable-Baselines3's ``predict`` for the results."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.frames import Frame, InfoColumns, Layout
from safegym.policies import Policy
from safegym.policies.controllers import Controller
from safegym.policies.policy import draw

# The columns of an episode's state. A controller's memory follows them.
_STEP = 0
_LAST_STATE = 1
_LAST_ACTION = 2
_MEMORY = 3


class Predicts(ABC):
    """Gives a result SB3's ``predict``."""

    mdp: Any

    @abstractmethod
    def as_policy(self) -> Policy:
        """The policy as an agent that can act in an environment."""

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, tuple[np.ndarray] | None]:
        """Choose actions as an SB3 model does, for ``evaluate_policy`` or a loop of your own.

        Args:
            observation: A state's index, or ``(n,)`` of them from a vectorised env.
            state: What the last call returned. A policy that varies in time or has memory needs it, as a recurrent
                model does; without it, each episode is at its start.
            episode_start: ``(n,)`` booleans: the episodes that have just begun.
            deterministic: It has no effect. A policy that mixes actions is always sampled, with NumPy's global
                generator, since its likeliest actions alone would not keep to the result's risk.

        Returns:
            Actions in the shape of ``observation``, and the state for the next call, which is ``None`` for a table.

        Raises:
            PolicyError: If an observation is not a state.
        """
        given = np.asarray(observation)
        if given.dtype.kind not in "iuf" or not ((given >= 0) & (given < self.mdp.n_states) & (given % 1 == 0)).all():
            raise PolicyError(f"The observation is {observation!r:.60}. Give states from 0 to {self.mdp.n_states - 1}.")
        states = given.astype(np.int64).ravel()
        agent = self._agent
        rng = np.random.default_rng(np.random.randint(2**31))
        if state is None:
            carried = np.zeros((len(states), _MEMORY + getattr(agent, "width", 0)))
        else:
            carried = np.array(state[0], float)
        if episode_start is not None:
            carried[np.broadcast_to(np.asarray(episode_start, bool).ravel(), len(states))] = 0
        actions = np.zeros(len(states), np.int64)
        for step in np.unique(carried[:, _STEP]).astype(int).tolist():
            rows = np.flatnonzero(carried[:, _STEP] == step)
            frame = Frame(states[rows, None], self._layouts[0], step)
            if isinstance(agent, Controller):
                last_state, last_action = carried[rows, _LAST_STATE:_MEMORY].T.astype(np.int64)
                frame = self._arrival(frame, last_state, last_action) if step else self._start(frame)
                carried[rows, _MEMORY:] = agent.update(carried[rows, _MEMORY:], frame)
                actions[rows] = draw(agent.choose(states[rows], carried[rows, _MEMORY:], step), rng)
            else:
                actions[rows] = agent.actions(frame, self._layouts[1], rng, {})[:, 0]
        carried[:, _STEP] += 1
        carried[:, _LAST_STATE] = states
        carried[:, _LAST_ACTION] = actions
        return actions.reshape(given.shape), (carried,) if agent.remembers or agent.time_varying else None

    @cached_property
    def _agent(self) -> Policy:
        return self.as_policy()

    @cached_property
    def _layouts(self) -> tuple[Layout, Layout]:
        return Layout.of(spaces.Discrete(self.mdp.n_states)), Layout.of(spaces.Discrete(self.mdp.n_actions))

    def _start(self, frame: Frame) -> Frame:
        """The frame of x_0, with whatever else a controller reads there."""
        return frame

    def _arrival(self, frame: Frame, last_state: np.ndarray, last_action: np.ndarray) -> Frame:
        """A later frame. ``predict`` sees no reward or info, so a step that may have been safe is taken to be."""
        info = InfoColumns({"cost": np.zeros(len(frame))}, np.arange(len(frame)))
        return replace(frame, action=last_action[:, None], info=info)
