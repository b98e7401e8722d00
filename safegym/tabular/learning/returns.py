"""What episodes teach about the safety function: TD(0) values, and confidence bounds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from safegym.mdp import MDP
from safegym.stats.binomial import clopper_pearson_lower, clopper_pearson_upper
from safegym.tabular import display
from safegym.tabular.learning.proxy import Placed
from safegym.tabular.numerics.jit import Kernel
from safegym.tabular.solvers import chains

CURVE_POINTS = 40
CURVE_STATES = 1_000
DECAY = 0.6
"""A state's nth update has the step size n^-DECAY."""


class Curve(NamedTuple):
    """The TD values ``(k, m)`` of m ``states`` after each of k numbers of ``episodes``."""

    episodes: np.ndarray
    states: np.ndarray
    td_lower: np.ndarray
    td_upper: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class SafetyBounds:
    """Arrays are ``(S,)``, and of the probability of failure. A state that was never visited has [0, 1]."""

    lower: np.ndarray
    upper: np.ndarray
    """Bounds that hold for all states together, with probability ``confidence``."""
    td_lower: np.ndarray
    td_upper: np.ndarray
    """The slides' values. They are estimates, and may fall on either side."""
    visits: np.ndarray
    """The number of episodes that each state's bounds rest on."""
    curve: Curve
    confidence: float
    episodes: int
    steps: int
    unsafe_episodes: int
    goal_episodes: int
    """Those that reached a goal, or terminated safely."""
    cut_short: int
    notes: tuple[str, ...]
    names: Any

    def plot(self, states: Any = None, axes: Any = None) -> Any:
        """Draws the learning curves of some states, by default the three most visited, and returns the axes."""
        curve, axes = self.curve, axes or display.new_axes()
        busiest = curve.states[np.argsort(-self.visits[curve.states], kind="stable")[:3]]
        chosen = busiest if states is None else self.names.indices(states, "states")
        for column in np.flatnonzero(np.isin(curve.states, chosen)):
            name = self.names.name(curve.states[column]).replace("$", r"\$")
            (line,) = axes.plot(curve.episodes, curve.td_upper[:, column], label=f"state {name}")
            axes.plot(curve.episodes, curve.td_lower[:, column], color=line.get_color(), linestyle="--")
        axes.set(xscale="log", xlabel="episodes", ylabel="TD(0) values of the risk: upper, and lower dashed")
        axes.legend()
        return axes

    def to_dict(self) -> dict[str, Any]:
        fields = {key: value for key, value in vars(self).items() if key not in ("curve", "names")}
        data = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in fields.items()}
        return data | {"curve": {key: values.tolist() for key, values in self.curve._asdict().items()}}

    def __repr__(self) -> str:
        rows = [["state", "episodes", "risk >=", "TD lower", "TD upper", "risk <="]]
        visited = np.flatnonzero(self.visits)
        for state in visited[: display.MAX_ROWS]:
            numbers = (f"{values[state]:.4f}" for values in (self.lower, self.td_lower, self.td_upper, self.upper))
            rows.append([self.names.name(state), f"{self.visits[state]:,}", *numbers])
        head = [
            f"Bounds on the probability of unsafe before goal, which hold together with confidence {self.confidence:g}",
            f"{self.episodes:,} episodes of {self.steps:,} steps in all: {self.goal_episodes:,} reached a goal or "
            f"ended safely, {self.unsafe_episodes:,} turned unsafe, {self.cut_short:,} were cut short",
        ]
        return "\n".join([*head, display.aligned(rows) + display.left_out(len(visited)), *self.notes])


class Returns:
    """The bounds rest on each episode's score from its first visit to a state.

    Whether an episode visits a state is settled before that score begins, so the scores are independent and alike.
    An episode cut short scores 0 in the lower bound and 1 in the upper, beyond anything that it could have scored.
    """

    def __init__(self, mdp: MDP, proxy: Placed, confidence: float, episodes: int) -> None:
        self.mdp, self.proxy, self.confidence = mdp, proxy, confidence
        self._free = chains.taboo(mdp) & ~proxy.states
        self._bounds = np.column_stack([proxy.lower, proxy.upper]) + mdp.unsafe[:, None]
        self._values = np.where(self._free[:, None], [0.0, 1.0], self._bounds)
        self._means, self._sums = self._values.copy(), np.zeros((mdp.n_states, 2))
        self._counts = np.zeros((mdp.n_states, 3), np.int64)
        self._marks = np.unique(np.geomspace(1, episodes, CURVE_POINTS).round().astype(int))
        self._watched: np.ndarray | None = None
        self._curve: list[np.ndarray] = []
        self._totals = np.zeros(5, int)

    def add(self, count: int, episode: np.ndarray, state: np.ndarray, unsafe: np.ndarray, ended: np.ndarray) -> None:
        """The next ``count`` episodes, as their arrivals in order of time. ``episode`` counts from 0."""
        order, done = np.argsort(episode.astype(np.min_scalar_type(count)), kind="stable"), int(self._totals[0])
        state, unsafe, ended = state[order], unsafe[order], ended[order]
        first = np.append(0, np.cumsum(np.bincount(episode)))
        closed = unsafe | ended | self.proxy.states[state]
        scores = np.where(unsafe[:, None], 1.0, np.where(ended[:, None], 0.0, self._bounds[state]))
        if self._watched is None:
            every = self.mdp.n_states <= CURVE_STATES
            self._watched = (
                np.arange(self.mdp.n_states) if every else np.unique(state[: 10 * CURVE_STATES])[:CURVE_STATES]
            )
        marks, begin = self._marks[(self._marks > done) & (self._marks <= done + count)] - done, 0
        for end in np.union1d(marks, [count]):
            tables = self._free, self._values, self._means, self._sums, self._counts
            _learn(first[begin : end + 1], state[: first[end]], closed, scores, *tables, done + begin + 1, DECAY)
            self._curve += [self._means[self._watched]] if end in marks else []
            begin = end
        last = first[1:] - 1
        fates = unsafe[last].sum(), (ended & ~unsafe)[last].sum(), (~closed[last]).sum()
        self._totals += [count, len(state) - count, *fates]

    def result(self, notes: Sequence[str]) -> SafetyBounds:
        """Clopper-Pearson bounds. For scores between 0 and 1 they hold at e times the risk (Bentkus, 2004)."""
        visits, fractional = self._counts[:, 1], bool((self._bounds % 1).any())
        risk = (1 - self.confidence) / (2 * max(self._free.sum(), 1) * (np.e if fractional else 1))
        lower = np.where(
            self._free, clopper_pearson_lower(np.floor(self._sums[:, 0]), visits, risk), self._bounds[:, 0]
        )
        upper = np.where(self._free, clopper_pearson_upper(np.ceil(self._sums[:, 1]), visits, risk), self._bounds[:, 1])
        episodes, steps, unsafe, goal, cut = self._totals.tolist()
        if cut > 0.01 * episodes:
            notes = [*notes, "Episodes cut short widen the bounds. Raise max_steps, and the env's own time limit."]
        assert self._watched is not None
        curve = Curve(self._marks, self._watched, *np.moveaxis(np.array(self._curve), 2, 0))
        counts = episodes, steps, unsafe, goal, cut
        td = self._means[:, 0], self._means[:, 1]
        return SafetyBounds(lower, upper, *td, visits, curve, self.confidence, *counts, tuple(notes), self.mdp.states)


@Kernel
def _learn(
    first: Any,
    state: Any,
    closed: Any,
    scores: Any,
    free: Any,
    values: Any,
    means: Any,
    sums: Any,
    counts: Any,
    number: int,
    decay: float,
) -> None:
    """TD(0), averaged over its iterates (Polyak and Juditsky, 1992), and the scores of first visits.

    ``counts`` holds each state's updates, its first visits, and the number of the last episode that came there.
    """
    for episode in range(len(first) - 1):
        end, closing = first[episode + 1], first[episode]
        for k in range(first[episode], end - 1):
            here = state[k]
            if not free[here]:
                continue
            counts[here, 0] += 1
            updates = float(counts[here, 0])
            size = updates**-decay
            for side in range(2):
                target = scores[k + 1, side] if closed[k + 1] else values[state[k + 1], side]
                values[here, side] += size * (target - values[here, side])
                means[here, side] += 3 / (updates + 2) * (values[here, side] - means[here, side])
            if counts[here, 2] != number + episode:
                while closing < end and (closing <= k or not closed[closing]):
                    closing += 1
                counts[here, 1] += 1
                counts[here, 2] = number + episode
                sums[here, 0] += scores[closing, 0] if closing < end else 0.0
                sums[here, 1] += scores[closing, 1] if closing < end else 1.0
