"""The user's own state, where the observation is not one: images, partial views, an agent with memory."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safegym.errors import ArgumentError
from safegym.frames import Frame, Info, InfoColumns, Layout
from safegym.rollouts.loop import Moment
from safegym.specs import Outcome, ReachAvoid, Reading, Specification
from safegym.specs.sets import UndefinedAs


@dataclass
class View:
    """Logs ``state(observations)`` or ``state(observations, info)`` in place of each observation.

    The spec speaks of observations, so the log notes in ``info`` which of its sets each step ended in. Where the spec
    has no two fixed sets, the log notes whether the step failed or met it.
    """

    state: Callable[..., Any]
    spec: Specification

    @property
    def fixed_sets(self) -> ReachAvoid | None:
        """The spec, if what the log notes of a step depends on neither its number nor the steps before."""
        spec = self.spec
        return spec if isinstance(spec, ReachAvoid) and not (spec.time_varying or spec.has_memory) else None

    def logged_spec(self) -> ReachAvoid:
        """The spec, asked of such a log."""
        if (spec := self.fixed_sets) is None:
            return ReachAvoid('info["safe"]', 'info["target"]', self.spec.horizon)
        return spec.replace(safe='info["safe"]', target=None if spec.target is None else 'info["target"]')

    def of(self, moment: Moment, previous: Moment | None) -> Moment:
        """The moment as it is logged; ``previous`` is the one before, as it was logged."""
        frame = moment.frame
        states = self._states(frame)
        if (spec := self.fixed_sets) is None:
            flags = {"safe": moment.outcome != Outcome.FAILURE, "target": moment.outcome == Outcome.SUCCESS}
        else:
            flags = {"safe": spec.safe.holds(frame, UndefinedAs(skipped=True))}
            if spec.target is not None:
                flags["target"] = spec.target.holds(frame, UndefinedAs(skipped=False))
        info = InfoColumns(flags, np.arange(len(frame)))
        seen = replace(frame, states=states, layout=Layout.plain(states.shape[1]), info=info)
        before = None if previous is None else previous.frame.take(previous.rows.searchsorted(moment.rows))
        return moment._replace(before=before, frame=seen, reading=Reading(moment.outcome, states[:, :0], seen))

    def _states(self, frame: Frame) -> np.ndarray:
        required = [p for p in inspect.signature(self.state).parameters.values() if p.default is p.empty]
        arguments = [frame.layout.for_user(frame.states.copy()), _Columns(frame.info)][: max(len(required), 1)]
        try:
            return np.array(self.state(*arguments), float).reshape(len(frame), -1)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ArgumentError(
                f"The state function failed at step {frame.step} with {error!r}. It must map a batch of observations, "
                "and optionally their info, to one row of numbers each; reset must give the keys of info that it reads."
            ) from error


@dataclass
class _Columns:
    info: Info | None

    def __getitem__(self, key: str) -> np.ndarray:
        if self.info is None:
            raise KeyError(key)
        return self.info.column((key,))
