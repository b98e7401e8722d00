"""What the calls return. Each result prints all three probabilities: goal, unsafe and never ending."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from safegym.mdp import MDP
from safegym.policies import Policy
from safegym.policies.controllers import Scheduled, Switching, UnsafeEvents
from safegym.policies.result_file import RESULT, encode_events
from safegym.policies.tables import TablePolicy
from safegym.storage.files import PathLike, write_text
from safegym.storage.json_text import to_json
from safegym.tabular import display
from safegym.tabular.arguments import Model
from safegym.tabular.falls import Falls
from safegym.tabular.interval_mdp.robust import Event, worst_case
from safegym.tabular.predicting import Predicts
from safegym.tabular.solvers import chains
from safegym.tabular.solvers.chains import Odds
from safegym.tabular.solvers.phases import Measures


def odds_of(mdp: Model, table: np.ndarray) -> Odds:
    """The probabilities of goal, unsafe and neither under an ``(S, A)`` policy; for a learned model, their bounds."""
    if isinstance(mdp, MDP):
        return chains.odds(mdp, table)
    no_goal = worst_case(mdp, table, Event.NO_GOAL)
    unsafe = worst_case(mdp, table, Event.UNSAFE)
    not_unsafe = worst_case(mdp, table, Event.NOT_UNSAFE)
    # P(neither) = P(no goal) + P(not unsafe) - 1 gives a second upper bound. The smaller of the two is kept.
    neither = np.minimum(np.maximum(no_goal + not_unsafe - 1, 0), worst_case(mdp, table, Event.NEITHER))
    return Odds(1 - no_goal, unsafe, neither, 0.0)


def unsafe_events(model: Model) -> UnsafeEvents:
    """What makes a policy in this model switch to its recovery."""
    mdp = model if isinstance(model, MDP) else model.template
    transitions = None if mdp.unsafe_transitions is None else (mdp.unsafe_transitions, mdp.safe_transitions)
    return UnsafeEvents(mdp.unsafe, transitions, mdp.unsafe_reward)


@dataclass(frozen=True, eq=False, repr=False)
class Result(Predicts):
    """A policy of a model. ``safegym.certify`` and ``safegym.collect`` take it as an agent, and so does SB3.

    Attributes:
        mdp: The model.
        policy: ``(S, A)`` probabilities.
        initial: The ``(S,)`` start distribution, if there is one.
    """

    mdp: Model
    policy: np.ndarray
    initial: np.ndarray | None

    @cached_property
    def odds(self) -> Odds:
        """``goal``, ``unsafe`` and ``never``, each ``(S,)``."""
        return odds_of(self.mdp, self.policy)

    @property
    def from_start(self) -> tuple[float, float, float] | None:
        """The probabilities of goal, unsafe and never ending from the start distribution, if there is one."""
        mdp = self.mdp
        start = self.initial
        goal, unsafe, never, _ = self.odds
        if start is None:
            return None
        if isinstance(mdp, MDP):
            return float(start @ goal), float(start @ unsafe), float(start @ never)
        return 1 - mdp.mean_from(start, 1 - goal), mdp.mean_from(start, unsafe), mdp.mean_from(start, never)

    @property
    def first_table(self) -> np.ndarray:
        """``(S, A)``: the policy, at its first step if it varies."""
        return self.policy[0] if self.policy.ndim == 3 else self.policy

    @property
    def actions(self) -> np.ndarray:
        """The likeliest action of each state."""
        return self.policy.argmax(axis=-1)

    @property
    def title(self) -> str:
        return "The given policy"

    def as_policy(self) -> Policy:
        """The policy as an agent that can act in an environment."""
        return Scheduled(self.policy) if self.policy.ndim == 3 else TablePolicy(self.policy)

    def to_dict(self) -> dict[str, Any]:
        """JSON data. ``start`` holds the three probabilities from the start distribution."""
        mdp = self.mdp
        odds = dict(zip(("goal", "unsafe", "never"), self.odds[:3], strict=True))
        start = self.from_start
        accuracy: dict[str, Any]
        if isinstance(mdp, MDP):
            accuracy = {"kind": "exact", "error": self.largest_error}
        else:
            accuracy = {"kind": "certificate", "confidence": mdp.confidence, "steps": mdp.steps}
        return {
            **RESULT.stamp(),
            "title": self.title,
            **accuracy,
            "start": start and dict(zip(odds, start, strict=True)),
            "states": mdp.states.all_names(),
            "actions": list(mdp.action_names),
            "policy": self.policy.tolist(),
            **{key: values.tolist() for key, values in odds.items()},
            "notes": self.notes,
        }

    def save(self, path: PathLike) -> None:
        """Write the result to ``path`` as versioned JSON, which ``safegym.certify`` takes as an agent."""
        write_text(path, to_json(self.to_dict()))

    @property
    def notes(self) -> list[str]:
        """Remarks on the result, and those on its model."""
        return list(self.mdp.notes)

    @property
    def largest_error(self) -> float:
        """A bound on the numerical error of every probability in the result."""
        return float(max(self.odds.error, getattr(self, "error", 0.0)))

    def _details(self) -> list[str]:
        """The lines under the probabilities."""
        return [display.policy_text(self.mdp, self.first_table, self.odds)]

    def __repr__(self) -> str:
        lines = [f"{self.title}, in {self.mdp!r}", display.claim(self.mdp, self.largest_error)]
        if self.initial is not None and (means := self.from_start):
            lines.append(display.from_start(self.mdp, self.initial, means))
        return "\n".join([*lines, *self._details(), *self.notes])


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """What ``evaluate`` returns: a given policy, with its three probabilities in ``odds``."""

    @property
    def risk(self) -> np.ndarray:
        """``(S,)``: the probability of an unsafe event before a goal."""
        return self.odds.unsafe


@dataclass(frozen=True, eq=False, repr=False)
class Safest(Result):
    """What ``safest_policy`` returns.

    Attributes:
        risk: ``(S,)``: the least probability of an unsafe event before a goal; for a learned model, its upper bound.
        error: A bound on the numerical error of ``risk``.
    """

    risk: np.ndarray
    error: float

    @property
    def title(self) -> str:
        return "The safest policy"


@dataclass(frozen=True, eq=False, repr=False)
class Reach(Result):
    """What ``reach_avoid`` returns. With a horizon, a ``policy`` that varies in time is ``(horizon, S, A)``.

    Attributes:
        probability: ``(S,)``: that of a goal before an unsafe event; for a learned model, its lower bound.
        error: A bound on the numerical error of ``probability``.
        horizon: The most steps, if they are limited.
        best: Whether the policy was optimised rather than given.
        known_odds: The value of ``odds``, if the solver has already computed it.
    """

    probability: np.ndarray
    error: float
    horizon: int | None
    best: bool
    known_odds: Odds | None = None

    @cached_property
    def odds(self) -> Odds:
        return self.known_odds or odds_of(self.mdp, self.policy)

    @property
    def title(self) -> str:
        within = "" if self.horizon is None else f" within {self.horizon} steps"
        first = " (its first step is shown)" if self.policy.ndim == 3 else ""
        name = "The likeliest way to a goal" if self.best else "The given policy"
        return f"{name}{within}{first}"

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"horizon": self.horizon}


@dataclass(frozen=True, eq=False, repr=False)
class Constrained(Result):
    """What ``solve_constrained`` returns.

    For a learned model, ``risk`` is an upper bound, and ``cost`` and ``measures`` are estimates.

    Attributes:
        recovery: ``(S, A)``: the policy to follow after the first unsafe event.
        cost: The expected cost from the start.
        risk: The probability of an unsafe event from the start.
        max_risk: The limit on ``risk``.
        error: A bound on the numerical error, which includes the distance from the optimum.
        measures: The policy's occupation measures.
        find_falls: Computes ``falls``.
    """

    recovery: np.ndarray
    cost: float
    risk: float
    max_risk: float
    error: float
    measures: Measures = field(repr=False)
    find_falls: Callable[[], Falls | None] | None = None

    @cached_property
    def falls(self) -> Falls | None:
        """Where the policy steps into a hole on purpose, if it does. The first use then solves the model again."""
        return None if self.find_falls is None else self.find_falls()

    @property
    def notes(self) -> list[str]:
        if self.falls is None:
            return super().notes
        estimated = "" if isinstance(self.mdp, MDP) else " These numbers are estimates."
        return [f"{self.falls}{estimated}", *super().notes]

    @property
    def title(self) -> str:
        return f"The cheapest policy with a risk of at most {self.max_risk:g}"

    @property
    def recovers(self) -> bool:
        """Whether ``recovery`` differs from ``policy``."""
        return not np.array_equal(self.policy, self.recovery)

    def as_policy(self) -> Policy:
        if self.recovers:
            return Switching(unsafe_events(self.mdp), self.policy, self.recovery)
        return super().as_policy()

    def to_dict(self) -> dict[str, Any]:
        cost = self.cost if np.isfinite(self.cost) else None
        own: dict[str, Any] = {
            "cost": cost,
            "risk": self.risk,
            "max_risk": self.max_risk,
            "recovery": self.recovery.tolist(),
        }
        own["falls"] = self.falls and asdict(self.falls)
        if self.recovers:
            own["unsafe_events"] = encode_events(unsafe_events(self.mdp))
        measures = {name: values.tolist() for name, values in self.measures._asdict().items()}
        return super().to_dict() | own | {"measures": measures}

    def _details(self) -> list[str]:
        lines = [
            f"{'Expected' if isinstance(self.mdp, MDP) else 'Estimated'} cost: {self.cost:.8g}",
            *super()._details(),
        ]
        if self.recovers and self.measures.after.any():
            lines += ["After the first unsafe event:", display.policy_text(self.mdp, self.recovery, None)]
        return lines


@dataclass(frozen=True, eq=False)
class Frontier:
    """The corners of the least cost against the risk, from the safest policy to the cheapest.

    Mixtures of two neighbouring policies lie on the line between their corners.

    Attributes:
        risk: ``(k,)``, ascending.
        cost: ``(k,)``, descending.
        complete: Whether these are all the corners.
    """

    risk: np.ndarray
    cost: np.ndarray
    complete: bool

    def plot(self, axes: Any = None) -> Any:
        """Draw the cost against the risk.

        Args:
            axes: Matplotlib axes; by default those of a new figure.

        Returns:
            The axes.
        """
        axes = axes or display.new_axes()
        axes.plot(self.risk, self.cost, marker="o")
        axes.set(xlabel="risk: probability of unsafe before goal", ylabel="least expected cost")
        return axes

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON data, with the format's name and version."""
        return {**RESULT.stamp(), "risk": self.risk.tolist(), "cost": self.cost.tolist(), "complete": self.complete}

    def __repr__(self) -> str:
        rows = [[f"{risk:.6g}", f"{cost:.6g}"] for risk, cost in zip(self.risk, self.cost, strict=True)]
        title = f"The least cost for each risk ({'all' if self.complete else 'some'} corners)"
        return f"{title}\n{display.aligned([['risk', 'cost'], *rows])}"
