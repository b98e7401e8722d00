"""``survey``: fit a log and estimate one policy's safety over its starts, with a result that prints and saves."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.embedding.model import fit
from safegym.embedding.safety import MOST_UNKNOWN, Safety
from safegym.frames import state_text, thinned
from safegym.policies import as_policy
from safegym.policies.policy import name_in
from safegym.specs import Specification
from safegym.storage.archive import Format
from safegym.storage.files import PathLike
from safegym.transitions import Transitions
from safegym.transitions.episodes import first_rows

FORMAT = Format("safegym estimate", 1)
MAX_STARTS = 1000
"""By default the estimate is made at no more than this many of the log's starts."""
SMALLEST_UNKNOWN_SHOWN = 0.005
"""A smaller unknown share is left out of the printed line."""


@dataclass(frozen=True, eq=False, repr=False)
class Survey:
    """The result of ``survey``: estimated probabilities of success at n states.

    Attributes:
        states: ``(n, d)`` states.
        value: ``(n,)`` estimates.
        low: ``(n,)`` lower ends of their intervals.
        high: ``(n,)`` upper ends.
        unknown: ``(n,)`` probabilities of leaving the states and actions that the log covers.
        over: ``"given states"``, ``"logged starts"``, or in a log that shows no starts, ``"logged states"``.
        safety: The safety function, for questions about other states.
        log: The transitions that were fitted.
        closed_loop: Whether the question is about the policy that made the log.
        policy_name: The policy's file, or the name of its function or algorithm; empty for a closed loop.
        log_name: The log's file or dataset; empty for one that was given as an object.
    """

    states: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    unknown: np.ndarray
    over: str
    safety: Safety
    log: Transitions
    closed_loop: bool
    policy_name: str = ""
    log_name: str = ""

    @property
    def chosen(self) -> bool:
        """Whether the user chose the states, with ``at``."""
        return self.over == "given states"

    def riskiest(self, count: int = 5) -> np.ndarray:
        """Find the states with the highest known probability of failure.

        Args:
            count: The most states to return.

        Returns:
            Indices into ``states``, riskiest first. States at which the log cannot answer are left out.
        """
        return riskiest_rows(self.states, self.value, self.unknown)[:count]

    def to_dict(self) -> dict[str, Any]:
        """JSON data in the ``safegym estimate`` format: the means, and the given or the riskiest states."""
        answers = {"estimate": self.value, "low": self.low, "high": self.high, "unknown": self.unknown}
        rows = [
            {"state": self.states[row].tolist(), **{key: float(values[row]) for key, values in answers.items()}}
            for row in self._shown_rows()
        ]
        return {
            **FORMAT.stamp(),
            **{key: float(values.mean()) for key, values in answers.items()},
            "at" if self.chosen else "riskiest": rows,
            "over": self.over,
            "transitions": len(self.log),
            "closed_loop": self.closed_loop,
            "spec": self.safety.spec.encode(),
        }

    def _shown_rows(self) -> np.ndarray:
        return np.arange(len(self.states)) if self.chosen else self.riskiest()

    def _answer_text(self, rows: Any) -> str:
        value, low, high, unknown = (np.mean(part[rows]) for part in (self.value, self.low, self.high, self.unknown))
        if unknown > MOST_UNKNOWN:
            return f"the log cannot answer: {unknown:.0%} of the probability leaves the states and actions it covers"
        text = f"{value:.3f} ({low:.3f} to {high:.3f})"
        if unknown >= SMALLEST_UNKNOWN_SHOWN:
            text += f", {unknown:.1%} unknown"
        return text

    def __repr__(self) -> str:
        who = "the policy that made the log" if self.closed_loop else "the policy"
        lines = [f"ESTIMATE from {len(self.log):,} transitions: the probability that {who} will {self.safety.spec}"]
        if not self.chosen:
            lines.append(f"  mean over {len(self.states):,} {self.over}: {self._answer_text(slice(None))}")
            if unanswered := int((self.unknown > MOST_UNKNOWN).sum()):
                lines.append(f"  no answer at {unanswered:,} of them, which are not ranked")
            if len(self._shown_rows()):
                lines.append(f"  riskiest {self.over.split()[1]}:")
        lines += [f"  at {state_text(self.states[row])}: {self._answer_text(row)}" for row in self._shown_rows()]
        return "\n".join(lines)


def survey(
    log: Transitions | PathLike, policy: Any, spec: Specification, *, at: Any = None, seed: int | None = 0
) -> Survey:
    """Fit a log and estimate a policy's probability of success, in one call.

    Args:
        log: Transitions, or anything that ``Transitions.load`` reads.
        policy: Any agent that ``Model.evaluate`` takes. With ``None``, the question is about whatever acted in the log.
        spec: What success means.
        at: ``(n, d)`` start states. By default, up to 1,000 of those at which the log's episodes began.
        seed: Fixes the answer. ``None`` draws a seed.

    Returns:
        The estimates with their intervals. Printing it gives the mean and the riskiest states.

    Raises:
        SafeGymError: If the log cannot be read or fitted, or the policy, the spec or ``at`` does not fit it.
    """
    log_name = os.fspath(log) if isinstance(log, str | os.PathLike) else ""
    log = Transitions.load(log)
    spec.check(log.layout, log.states[:3], log.action_layout)
    if at is None:
        states, over = _default_states(log, spec)
    else:
        states = log.layout.from_user(at)
        over = "given states"
    if policy is None:
        safety = fit(without_actions(log), seed=seed).evaluate(None, spec)
        policy_name = ""
    else:
        policy = as_policy(policy)
        safety = fit(log, seed=seed).evaluate(policy, spec)
        policy_name = name_in(policy.describe())
    return Survey(states, *safety.answer(states), over, safety, log, policy is None, policy_name, log_name)


def riskiest_rows(states: np.ndarray, value: np.ndarray, unknown: np.ndarray) -> np.ndarray:
    """Rank states by their known probability of failure, 1 − value − unknown.

    A state whose value is low only because the log does not cover it is not known to be risky.

    Args:
        states: ``(n, d)`` states.
        value: ``(n,)`` estimated probabilities of success.
        unknown: ``(n,)`` unknown shares.

    Returns:
        Indices of distinct states, riskiest first. A state that is mostly unknown is left out, and so are all if the
        mean is.
    """
    known = np.flatnonzero((unknown <= MOST_UNKNOWN) & (unknown.mean() <= MOST_UNKNOWN))
    known = known[np.unique(states[known], axis=0, return_index=True)[1]] if len(known) else known
    return known[np.argsort((value + unknown)[known], kind="stable")]


def without_actions(log: Transitions) -> Transitions:
    """A copy of ``log`` with no actions, so that a fit takes the logging policy as part of the dynamics."""
    columns = {**log.columns(), "actions": None}
    return Transitions.from_columns(columns, info=log.info_columns(), layout=log.layout, partial=log.partial)


def _default_states(log: Transitions, spec: Specification) -> tuple[np.ndarray, str]:
    """The first state of each episode; where the log does not show those, its states at which the spec is open."""
    if len(rows := first_rows(log)):
        return thinned(log.states[rows], MAX_STARTS), "logged starts"
    return thinned(spec.open_among(log.states, log.layout), MAX_STARTS), "logged states"
