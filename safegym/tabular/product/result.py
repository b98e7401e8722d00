"""The exact probability that a policy meets a spec in a finite MDP."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from safegym.frames import Frame
from safegym.mdp import MDP
from safegym.policies import Policy
from safegym.specs import Specification
from safegym.storage.archive import Format
from safegym.storage.files import PathLike, write_text
from safegym.storage.json_text import to_json
from safegym.tabular import display
from safegym.tabular.predicting import Predicts
from safegym.tabular.product.dynamics import FiniteDynamics

SPEC_RESULT = Format("safegym tabular spec result", 1)
HEADINGS = ("success", "failure", "undecided")
UNDECIDED = (
    "Some episodes terminate with the verdict open, and do not count as successes. To decide them, give the spec "
    "on_termination, or the command --on-termination."
)


@dataclass(frozen=True, eq=False, repr=False)
class Satisfaction(Predicts):
    """How likely a policy is to meet a spec. ``safegym.certify`` and ``safegym.collect`` take it as an agent.

    Attributes:
        policy: The agent. The best one for a spec with memory runs the spec's monitor.
        best: Whether no policy is likelier to succeed, whatever it remembers.
        initial: ``(S,)`` probabilities of the start, if it is known.
        probability: ``(S,)``: of success, from each start.
        failure: ``(S,)``: of failure.
        undecided: ``(S,)``: of a termination with the verdict open.
        first_table: ``(S, A)`` probabilities of the first action.
        course: ``(k + 1, 3)``: the probabilities that success, failure and an undecided end come at each step, from
            ``initial``.
        nodes: The number of pairs of a state and a memory in the product.
        error: A bound on the rounding error.
    """

    mdp: MDP
    spec: Specification
    policy: Policy
    best: bool
    initial: np.ndarray | None
    probability: np.ndarray
    failure: np.ndarray
    undecided: np.ndarray
    first_table: np.ndarray
    course: np.ndarray | None
    nodes: int
    error: float

    @property
    def by_start(self) -> np.ndarray:
        """``(S, 3)``: the probabilities of success, failure and an undecided end."""
        return np.column_stack([self.probability, self.failure, self.undecided])

    @property
    def from_start(self) -> tuple[float, ...] | None:
        """The three probabilities from the start distribution, if there is one."""
        return None if self.initial is None else tuple(np.minimum(self.initial @ self.by_start, 1).tolist())

    @property
    def title(self) -> str:
        return "The policy likeliest to meet the spec" if self.best else "The given policy"

    @property
    def notes(self) -> list[str]:
        undecided = self.undecided if self.initial is None else self.undecided * self.initial
        own = [UNDECIDED] if undecided.any() else []
        return [*own, *self.mdp.notes]

    def as_policy(self) -> Policy:
        """The policy as an agent that can act in an environment."""
        return self.policy

    def to_dict(self) -> dict[str, Any]:
        """JSON data. The best policy is stored as the ``model`` and the ``spec`` that define it."""
        mdp = self.mdp
        start = self.from_start
        return {
            **SPEC_RESULT.stamp(),
            "title": self.title,
            "kind": "exact",
            "error": self.error,
            "spec": self.spec.encode(),
            "start": start and dict(zip(HEADINGS, start, strict=True)),
            "states": mdp.states.all_names(),
            "actions": list(mdp.action_names),
            **dict(zip(HEADINGS, self.by_start.T.tolist(), strict=True)),
            "first_step": self.first_table.tolist(),
            "nodes": self.nodes,
            "model": self._dynamics.encode() if self.best else None,
            "notes": self.notes,
        }

    def save(self, path: PathLike) -> None:
        """Write the result to ``path`` as versioned JSON, from which ``tabular.load_policy`` restores a best policy."""
        write_text(path, to_json(self.to_dict()))

    @cached_property
    def _dynamics(self) -> FiniteDynamics:
        return FiniteDynamics.of_model(self.mdp, self.spec)

    def _start(self, frame: Frame) -> Frame:
        return self._dynamics.starts(frame.states[:, 0])

    def _arrival(self, frame: Frame, last_state: np.ndarray, last_action: np.ndarray) -> Frame:
        """``predict`` sees no reward or info, so they are taken from the model."""
        indices = self._dynamics.likeliest(last_state, last_action, frame.states[:, 0])
        return replace(self._dynamics.arrivals(indices, frame.step, False), states=frame.states)

    def __repr__(self) -> str:
        mdp = self.mdp
        lines = [f"{self.title}, in {mdp!r}", f"Spec: {self.spec}"]
        lines.append(f"{display.claim(mdp, self.error)} The product has {self.nodes:,} pairs of a state and a memory.")
        if self.initial is not None and (means := self.from_start):
            lines.append(display.from_start(mdp, self.initial, means, HEADINGS))
        rows = [["start", "first action", *HEADINGS]]
        for state, numbers in enumerate(self.by_start[: display.MAX_ROWS]):
            action = "-" if mdp.ends[state] else display.choice_text(mdp, self.first_table[state])
            rows.append([mdp.states.name(state), action, *(f"{number:.6g}" for number in numbers)])
        return "\n".join([*lines, display.aligned(rows) + display.left_out(mdp.n_states), *self.notes])
