"""Logs a state that the user computes, where the observation is no Markov state: images, or partial views."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safegym.errors import ArgumentError
from safegym.frames import Frame, Info, InfoColumns, Layout
from safegym.rollouts.loop import TimeStep
from safegym.specs import Outcome, ReachAvoid, Reading, Specification
from safegym.specs.sets import UndefinedAs


@dataclass
class View:
    """Replaces each observation by the user's own state in the log and the samples. The agent is not affected.

    The spec is defined on observations, so it cannot be evaluated on such a log. Each step's ``info`` therefore records
    whether the observation was in the safe set and in the target. If the spec has no fixed sets, it records whether the
    step failed or met the spec.

    Attributes:
        state: A function of a batch of observations, and optionally of their ``info``, that returns ``(n, d)`` states.
        spec: The spec of the run.
    """

    state: Callable[..., Any]
    spec: Specification

    @property
    def fixed_sets(self) -> ReachAvoid | None:
        """The spec, if what the log notes of a step depends on neither its number nor the steps before."""
        spec = self.spec
        return spec if isinstance(spec, ReachAvoid) and not (spec.time_varying or spec.has_memory) else None

    def logged_spec(self) -> ReachAvoid:
        """The equivalent spec for such a log, which reads the flags in ``info``."""
        if (spec := self.fixed_sets) is None:
            return ReachAvoid('info["safe"]', 'info["target"]', self.spec.horizon)
        return spec.replace(safe='info["safe"]', target=None if spec.target is None else 'info["target"]')

    def of(self, timestep: TimeStep, previous: TimeStep | None) -> TimeStep:
        """Convert a time step to the form in which it is logged.

        Args:
            timestep: The time step, with observations.
            previous: What this method returned for the step before, or ``None`` at x_0.

        Raises:
            ArgumentError: If the user's ``state`` function fails.
        """
        frame = timestep.frame
        states = self._states(frame)
        if (spec := self.fixed_sets) is None:
            flags = {"safe": timestep.outcome != Outcome.FAILURE, "target": timestep.outcome == Outcome.SUCCESS}
        else:
            flags = {"safe": spec.safe.holds(frame, UndefinedAs(skipped=True))}
            if spec.target is not None:
                flags["target"] = spec.target.holds(frame, UndefinedAs(skipped=False))
        info = InfoColumns(flags, np.arange(len(frame)))
        seen = replace(frame, states=states, layout=Layout.plain(states.shape[1]), info=info)
        before = None if previous is None else previous.frame.take(previous.rows.searchsorted(timestep.rows))
        return timestep._replace(before=before, frame=seen, reading=Reading(timestep.outcome, states[:, :0], seen))

    def _states(self, frame: Frame) -> np.ndarray:
        required = [p for p in inspect.signature(self.state).parameters.values() if p.default is p.empty]
        arguments = [frame.layout.for_user(frame.states.copy()), _InfoByKey(frame.info)][: max(len(required), 1)]
        try:
            return np.array(self.state(*arguments), float).reshape(len(frame), -1)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ArgumentError(
                f"The state function failed at step {frame.step} with {error!r}. It must map a batch of observations, "
                "and optionally their info, to one row of numbers each; reset must give the keys of info that it reads."
            ) from error


@dataclass
class _InfoByKey:
    """The ``info`` argument of the user's function: ``info[key]`` is an ``(n, ...)`` array."""

    info: Info | None

    def __getitem__(self, key: str) -> np.ndarray:
        if self.info is None:
            raise KeyError(key)
        return self.info.column((key,))
