"""Estimates of the safety function from episodes: TD(0) values, and confidence bounds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from safegym.mdp import MDP
from safegym.stats.binomial import clopper_pearson_lower, clopper_pearson_upper
from safegym.tabular import display
from safegym.tabular.learning.proxy import ResolvedProxy
from safegym.tabular.numerics.jit import LazyJit
from safegym.tabular.solvers import chains

CURVE_POINTS = 40
CURVE_STATES = 1_000
"""The learning curve has up to 40 points, evenly spaced in log(episodes), for up to 1,000 states."""
DECAY = 0.6
"""A state's nth update has the step size n^-DECAY."""
_NOTEWORTHY_CUT_SHORT = 0.01
"""The result has a note if more than this fraction of the episodes were cut short."""

# The columns of ``Returns._counts``.
_UPDATES = 0
_FIRST_VISITS = 1
_LAST_EPISODE = 2


class Curve(NamedTuple):
    """The TD values ``(k, m)`` of m ``states`` after each of k numbers of ``episodes``."""

    episodes: np.ndarray
    states: np.ndarray
    td_lower: np.ndarray
    td_upper: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class SafetyBounds:
    """What ``td0_bounds`` returns: bounds on the probability of failure. A state never visited has [0, 1].

    Attributes:
        lower: ``(S,)`` lower bounds.
        upper: ``(S,)`` upper bounds. All bounds hold together with probability ``confidence``.
        td_lower: ``(S,)``: the slides' lower TD(0) values. They are estimates, and may fall on either side.
        td_upper: ``(S,)``: the upper TD(0) values, which are estimates too.
        visits: ``(S,)``: the number of episodes that each state's bounds rest on.
        curve: The TD(0) values as learning went on.
        confidence: As given.
        episodes: The number of episodes.
        steps: The number of their steps.
        unsafe_episodes: Those that turned unsafe.
        goal_episodes: Those that reached a goal, or terminated safely.
        cut_short: Those that a time limit ended.
        notes: Remarks that are printed with the result.
        names: The model's ``States``.
    """

    lower: np.ndarray
    upper: np.ndarray
    td_lower: np.ndarray
    td_upper: np.ndarray
    visits: np.ndarray
    curve: Curve
    confidence: float
    episodes: int
    steps: int
    unsafe_episodes: int
    goal_episodes: int
    cut_short: int
    notes: tuple[str, ...]
    names: Any

    def plot(self, states: Any = None, axes: Any = None) -> Any:
        """Draw the TD(0) values against the number of episodes.

        Args:
            states: Indices or names; by default the three most visited.
            axes: Matplotlib axes; by default those of a new figure.

        Returns:
            The axes.
        """
        curve = self.curve
        axes = axes or display.new_axes()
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
        """The fields as JSON data, without ``names``."""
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
    """Accumulates TD(0) values, and each episode's score from its first visit to a state, on which the bounds rest.

    Whether an episode visits a state is settled before that score begins, so a state's scores are independent and
    identically distributed. An episode cut short scores 0 in the lower bound and 1 in the upper, beyond anything that
    it could have scored.
    """

    def __init__(self, mdp: MDP, proxy: ResolvedProxy, confidence: float, episodes: int) -> None:
        self.mdp = mdp
        self.proxy = proxy
        self.confidence = confidence
        self._learned = chains.taboo(mdp) & ~proxy.states
        """``(S,)`` booleans: the states whose values are not given."""
        # Each ``(S, 2)`` array has a column for the lower value and one for the upper.
        self._bounds = np.column_stack([proxy.lower, proxy.upper]) + mdp.unsafe[:, None]
        self._values = np.where(self._learned[:, None], [0.0, 1.0], self._bounds)
        self._means = self._values.copy()
        self._sums = np.zeros((mdp.n_states, 2))
        self._counts = np.zeros((mdp.n_states, 3), np.int64)
        self._curve_episodes = np.unique(np.geomspace(1, episodes, CURVE_POINTS).round().astype(int))
        self._curve_states: np.ndarray | None = None
        self._curve: list[np.ndarray] = []
        self._totals = np.zeros(5, int)
        """Episodes, steps, and the episodes that turned unsafe, ended safely and were cut short."""

    def add(self, count: int, episode: np.ndarray, state: np.ndarray, unsafe: np.ndarray, ended: np.ndarray) -> None:
        """Learn from the next episodes, given as their n arrivals in order of time, the starts included.

        Args:
            count: The number of episodes.
            episode: ``(n,)``: that of each arrival, from 0.
            state: ``(n,)`` indices.
            unsafe: ``(n,)`` booleans: whether the arrival is an unsafe event.
            ended: ``(n,)`` booleans: whether it is a goal or a termination.
        """
        done = int(self._totals[0])
        order = np.argsort(episode.astype(np.min_scalar_type(count)), kind="stable")  # small integers sort by radix
        state = state[order]
        unsafe = unsafe[order]
        ended = ended[order]
        first = np.append(0, np.cumsum(np.bincount(episode)))
        scored = unsafe | ended | self.proxy.states[state]
        scores = np.where(ended[:, None], 0.0, self._bounds[state])
        scores[unsafe] = 1.0
        if self._curve_states is None:
            if self.mdp.n_states <= CURVE_STATES:
                self._curve_states = np.arange(self.mdp.n_states)
            else:  # some of the first to be visited
                self._curve_states = np.unique(state[: 10 * CURVE_STATES])[:CURVE_STATES]

        # Learn in stretches, each of which ends at a point of the curve or with the last episode.
        is_due = (self._curve_episodes > done) & (self._curve_episodes <= done + count)
        points = self._curve_episodes[is_due] - done
        tables = self._learned, self._values, self._means, self._sums, self._counts
        begin = 0
        for end in np.union1d(points, [count]):
            _learn(first[begin : end + 1], state[: first[end]], scored, scores, *tables, done + begin + 1, DECAY)
            if end in points:
                self._curve.append(self._means[self._curve_states])
            begin = end
        last = first[1:] - 1
        endings = unsafe[last].sum(), (ended & ~unsafe)[last].sum(), (~scored[last]).sum()
        self._totals += [count, len(state) - count, *endings]

    def result(self, notes: Sequence[str]) -> SafetyBounds:
        """Clopper-Pearson bounds on the mean scores, with alpha split evenly over both sides and all learned states.

        For scores between 0 and 1, such a bound fails with probability e * alpha at most (Bentkus, 2004), so alpha is
        then divided by e.
        """
        visits = self._counts[:, _FIRST_VISITS]
        is_fractional = bool((self._bounds % 1).any())
        alpha = (1 - self.confidence) / (2 * max(self._learned.sum(), 1) * (np.e if is_fractional else 1))
        lower = clopper_pearson_lower(np.floor(self._sums[:, 0]), visits, alpha)
        upper = clopper_pearson_upper(np.ceil(self._sums[:, 1]), visits, alpha)
        episodes, steps, unsafe, goal, cut_short = self._totals.tolist()
        if cut_short > _NOTEWORTHY_CUT_SHORT * episodes:
            notes = [*notes, "Episodes cut short widen the bounds. Raise max_steps, and the env's own time limit."]
        assert self._curve_states is not None
        curve = np.array(self._curve)
        return SafetyBounds(
            lower=np.where(self._learned, lower, self._bounds[:, 0]),
            upper=np.where(self._learned, upper, self._bounds[:, 1]),
            td_lower=self._means[:, 0],
            td_upper=self._means[:, 1],
            visits=visits,
            curve=Curve(self._curve_episodes, self._curve_states, curve[:, :, 0], curve[:, :, 1]),
            confidence=self.confidence,
            episodes=episodes,
            steps=steps,
            unsafe_episodes=unsafe,
            goal_episodes=goal,
            cut_short=cut_short,
            notes=tuple(notes),
            names=self.mdp.states,
        )


@LazyJit
def _learn(
    first: Any,
    state: Any,
    scored: Any,
    scores: Any,
    learned: Any,
    values: Any,
    means: Any,
    sums: Any,
    counts: Any,
    first_number: int,
    decay: float,
) -> None:
    """Run TD(0) with averaged iterates (Polyak and Juditsky, 1992), and add up the scores of first visits, in place.

    Args:
        first: Where each episode's arrivals begin, and then where the last one's end.
        state: The state of each arrival.
        scored: Whether each arrival has a score: it is unsafe, an end or a proxy state.
        scores: ``(n, 2)``: the lower and the upper score there.
        learned: ``(S,)`` booleans: the states to update.
        values: ``(S, 2)`` TD(0) iterates.
        means: ``(S, 2)``: their running means.
        sums: ``(S, 2)``: the sums of the scores that followed first visits.
        counts: ``(S, 3)``: each state's updates, its first visits, and the number of the last episode that came there.
        first_number: The number of the first episode, from 1.
        decay: The exponent of the step size.
    """
    for episode in range(len(first) - 1):
        end = first[episode + 1]
        next_scored = first[episode]
        for k in range(first[episode], end - 1):
            here = state[k]
            if not learned[here]:
                continue
            counts[here, _UPDATES] += 1
            updates = float(counts[here, _UPDATES])
            step_size = updates**-decay
            for side in range(2):
                target = scores[k + 1, side] if scored[k + 1] else values[state[k + 1], side]
                values[here, side] += step_size * (target - values[here, side])
                # A running mean that weights the nth iterate by n (n + 1), so that the early ones fade.
                means[here, side] += 3 / (updates + 2) * (values[here, side] - means[here, side])
            if counts[here, _LAST_EPISODE] != first_number + episode:  # the episode's first visit to this state
                while next_scored < end and (next_scored <= k or not scored[next_scored]):
                    next_scored += 1
                counts[here, _FIRST_VISITS] += 1
                counts[here, _LAST_EPISODE] = first_number + episode
                sums[here, 0] += scores[next_scored, 0] if next_scored < end else 0.0
                sums[here, 1] += scores[next_scored, 1] if next_scored < end else 1.0
