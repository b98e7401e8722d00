"""One question put to a log, with the answer in a form that prints and saves."""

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


@dataclass(frozen=True, eq=False, repr=False)
class Survey:
    """Estimated probabilities of success at ``states`` ``(n, d)``; the other arrays are ``(n,)``."""

    states: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    unknown: np.ndarray
    over: str
    """``"given states"``, ``"logged starts"``, or in a log that shows no starts, ``"logged states"``."""
    safety: Safety
    log: Transitions
    closed_loop: bool
    policy_name: str = ""
    """The policy's file, or the name of its function or algorithm; empty for a closed loop."""
    log_name: str = ""
    """The log's file or dataset; empty for one that was given as an object."""

    @property
    def chosen(self) -> bool:
        return self.over == "given states"

    def riskiest(self, count: int = 5) -> np.ndarray:
        """Indices of the states that are known to be riskiest; none where the log cannot answer."""
        return riskiest_rows(self.states, self.value, self.unknown)[:count]

    def to_dict(self) -> dict[str, Any]:
        answers = {"estimate": self.value, "low": self.low, "high": self.high, "unknown": self.unknown}
        rows = [
            {"state": self.states[row].tolist(), **{key: float(values[row]) for key, values in answers.items()}}
            for row in self._shown()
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

    def _shown(self) -> np.ndarray:
        return np.arange(len(self.states)) if self.chosen else self.riskiest()

    def _answer(self, rows: Any) -> str:
        value, low, high, unknown = (np.mean(part[rows]) for part in (self.value, self.low, self.high, self.unknown))
        if unknown > MOST_UNKNOWN:
            return f"the log cannot answer: {unknown:.0%} of the probability leaves the states and actions it covers"
        return f"{value:.3f} ({low:.3f} to {high:.3f})" + f", {unknown:.1%} unknown" * bool(unknown >= 0.005)

    def __repr__(self) -> str:
        who = "the policy that made the log" if self.closed_loop else "the policy"
        lines = [f"ESTIMATE from {len(self.log):,} transitions: the probability that {who} will {self.safety.spec}"]
        if not self.chosen:
            lines.append(f"  mean over {len(self.states):,} {self.over}: {self._answer(slice(None))}")
            if unanswered := int((self.unknown > MOST_UNKNOWN).sum()):
                lines.append(f"  no answer at {unanswered:,} of them, which are not ranked")
            lines += [f"  riskiest {self.over.split()[1]}:"] * bool(len(self._shown()))
        lines += [f"  at {state_text(self.states[row])}: {self._answer(row)}" for row in self._shown()]
        return "\n".join(lines)


def survey(
    log: Transitions | PathLike, policy: Any, spec: Specification, *, at: Any = None, seed: int | None = 0
) -> Survey:
    """Fit the log, and estimate the policy's safety ``at`` some states, by default where the log's episodes began.

    With no policy, the question is about whatever acted in the log.
    """
    log_name = os.fspath(log) if isinstance(log, str | os.PathLike) else ""
    log = Transitions.load(log)
    spec.check(log.layout, log.states[:3], log.action_layout)
    states, over = _unchosen(log, spec) if at is None else (log.layout.from_user(at), "given states")
    policy = None if policy is None else as_policy(policy)
    safety = fit(log if policy is not None else without_actions(log), seed=seed).evaluate(policy, spec)
    policy_name = "" if policy is None else name_in(policy.describe())
    return Survey(states, *safety.answer(states), over, safety, log, policy is None, policy_name, log_name)


def riskiest_rows(states: np.ndarray, value: np.ndarray, unknown: np.ndarray) -> np.ndarray:
    """Indices of distinct states, riskiest first; none where the log cannot answer.

    A state whose value is low only because the log does not cover it is not known to be risky.
    """
    known = np.flatnonzero((unknown <= MOST_UNKNOWN) & (unknown.mean() <= MOST_UNKNOWN))
    known = known[np.unique(states[known], axis=0, return_index=True)[1]] if len(known) else known
    return known[np.argsort((value + unknown)[known], kind="stable")]


def without_actions(log: Transitions) -> Transitions:
    """The log as a closed loop."""
    columns = {**log.columns(), "actions": None}
    return Transitions.from_columns(columns, info=log.info_columns(), layout=log.layout, partial=log.partial)


def _unchosen(log: Transitions, spec: Specification) -> tuple[np.ndarray, str]:
    """The first state of each episode; where the log does not show those, its states at which the question is open."""
    if len(rows := first_rows(log)):
        return thinned(log.states[rows], MAX_STARTS), "logged starts"
    return thinned(spec.open_among(log.states, log.layout), MAX_STARTS), "logged states"
