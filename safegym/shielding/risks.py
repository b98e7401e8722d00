"""What a shield knows: each action's probability of failure, if the safest (maximal) policy acts afterwards."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np

from safegym.embedding import Maximal, Model
from safegym.embedding.product import product
from safegym.envs.finite import FiniteSystem
from safegym.errors import ArgumentError
from safegym.frames import Frame, Layout, thinned
from safegym.mdp import MDP
from safegym.rollouts.threads import one_thread
from safegym.shielding.comparators import Comparator, comparator_for
from safegym.specs import Monitor, Outcome, Specification
from safegym.storage.closures import HoldsClosures
from safegym.transitions.episodes import first_rows

if TYPE_CHECKING:
    from safegym.tabular import ActionValues

FEWEST_STARTS = 20
"""A log with fewer starts says little about where episodes may begin, so all its states stand for them."""
MOST_STARTS = 200
"""Enough to meet a region that holds 2% of the starts, 98 times in 100."""


@dataclass(frozen=True)
class BestStart:
    """The logged start from which the model promises most."""

    safety: float
    """The probability of success of its safest action; 0 if the spec is already decided at every start."""
    unknown: float
    """The probability that then leaves the log's support."""


@dataclass(frozen=True, eq=False, repr=False)
class Risks(HoldsClosures):
    """r_k(x, a) = 1 - Q*_k(x, a). It holds nothing of any episode, so all copies of a shield share one."""

    model: Any
    spec: Specification
    monitor: Monitor
    """The spec's, whose memory ``values`` take."""
    layout: Layout
    """In which the spec reads a state."""
    candidates: np.ndarray
    """``(k, m)`` the actions that may replace the agent's."""
    values: Maximal | ActionValues
    """An embedding's, or the exact ones of a finite MDP."""
    comparator: Comparator | None = None
    """``None`` for exact values, which have no estimation error."""
    best_start: BestStart | None = None
    """``None`` for exact values too."""
    attributes: tuple[str, ...] = field(init=False)
    """The attributes of the env that the spec reads."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "attributes", self.spec.env_attributes)

    def __call__(self, state: np.ndarray, memory: np.ndarray, step: int, actions: np.ndarray) -> np.ndarray:
        """Evaluate actions in one episode that is not yet decided.

        Args:
            state: ``(1, d)``.
            memory: ``(1, w)``: the monitor's, after it has read that state.
            step: The number of steps taken.
            actions: ``(k, m)``.

        Returns:
            ``(k,)`` probabilities of failure.
        """
        if isinstance(self.values, Maximal):
            return 1 - self.values.action_values(state, step, actions, memory=memory if memory.size else None)[0]
        return 1 - self.values(state, memory, step)[0, actions[:, 0].astype(np.intp)]

    def product_state(self, state: np.ndarray, memory: np.ndarray, step: int) -> np.ndarray:
        """``(1, d + w)``: the state and the memory as the comparator takes them."""
        assert isinstance(self.values, Maximal)
        return product(state, memory, self.monitor.width) if step else self.values.policy.starting(state)

    def __deepcopy__(self, memo: Any) -> Risks:
        return self


_solved: weakref.WeakValueDictionary[tuple[Any, ...], Risks] = weakref.WeakValueDictionary()
"""A cache of the risks that some shield still holds, since every copy of a shielded env builds its own shield."""


def solve(model: Any, spec: Specification, candidates: np.ndarray, states: Layout, actions: Layout) -> Risks:
    """Solve a model for the risk of every action. It takes seconds, unless a live shield has asked the same.

    Args:
        model: A fitted embedding, or a finite MDP.
        spec: The definition of success.
        candidates: ``(k, m)`` the actions among which the maximal policy chooses.
        states: The layout of the env's observations.
        actions: The layout of its actions.

    Returns:
        The risks, which may be shared with other shields.

    Raises:
        ArgumentError: If the model is of another kind, or does not fit the env.
    """
    _check_fit(model, states, actions)
    try:
        spec_key: bytes | int = cloudpickle.dumps(spec.replace())  # equal for specs that are written alike
    except Exception:  # a user's function holds a lock or a handle
        spec_key = id(spec)
    key = id(model), spec_key, candidates.dtype, candidates.tobytes()
    if (risks := _solved.get(key)) is None:
        if isinstance(model, Model):
            risks = _estimated_risks(model, spec, candidates)
        else:
            risks = _exact_risks(model, spec, candidates, states)
        _solved[key] = risks
    return risks


def _exact_risks(mdp: MDP, spec: Specification, candidates: np.ndarray, states: Layout) -> Risks:
    from safegym.tabular.product.joint import product_for
    from safegym.tabular.product.optimal import ActionValues
    from safegym.tabular.product.solving import dynamics_for

    dynamics = dynamics_for(mdp, spec)
    is_candidate = np.isin(np.arange(mdp.n_actions), candidates)
    values = ActionValues.of(product_for(dynamics, spec), is_candidate)
    return Risks(mdp, spec, values.monitor, replace(states, names=FiniteSystem.state_names), candidates, values)


@one_thread()
def _estimated_risks(model: Model, spec: Specification, candidates: np.ndarray) -> Risks:
    maximal = model.maximize(spec, actions=candidates)
    comparator = comparator_for(maximal)
    best_start = _best_start(model, maximal, comparator)
    monitor = maximal.policy.monitor or spec.monitor()
    return Risks(model, spec, monitor, model.log.layout, candidates, maximal, comparator, best_start)


def _best_start(model: Model, maximal: Maximal, comparator: Comparator) -> BestStart:
    """Find the safest of the log's starts. They stand for the env's, since a reset would use its random numbers."""
    log = model.log
    rows = first_rows(log)
    starts = log.states[rows] if len(rows) >= FEWEST_STARTS else log.states
    starts = starts[maximal.safety.spec.judge(Frame(starts, log.layout)) == Outcome.OPEN]
    if not len(starts):
        return BestStart(0.0, 0.0)
    starts = thinned(starts, MOST_STARTS)
    values = maximal.action_values(starts)
    start, action = np.unravel_index(values.argmax(), values.shape)
    known = comparator.known_risk(maximal.policy.starting(starts[[start]]), 0, maximal.actions[[action]])
    return BestStart(float(values.max()), float(max(1 - values.max() - known, 0)))


def _check_fit(model: Any, states: Layout, actions: Layout) -> None:
    if isinstance(model, MDP):
        known = f"{model.n_states} states and {model.n_actions} actions"
        own = [(part.counts, part.first) for part in (*states.fields, *actions.fields)]
        fits = own == [((model.n_states,), (0,)), ((model.n_actions,), (0,))]
    elif isinstance(model, Model):
        logged = model.log.action_layout
        known = f"the states {model.log.layout} and the actions {logged}"
        fits = model.log.layout.size == states.size and logged is not None and logged.size == actions.size
    else:
        raise ArgumentError(
            f"The model is a {type(model).__name__}. Give safegym.fit(log), or a tabular.MDP with known probabilities."
        )
    if not fits:
        raise ArgumentError(
            f"The model has {known}, and the environment has {states} and {actions}. Give a model of this environment."
        )
