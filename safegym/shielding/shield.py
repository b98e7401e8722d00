"""A wrapper that spends one budget of risk over the whole episode.

Here x is the state together with the memory of the spec's monitor, which reads the actions that are applied.
Let r(x, a) be the risk of taking a and then following the maximal policy, and R(x) the least of these. With a
budget b >= R(x), an action fits if r(x, a) <= b, and the next budget is b' = R(x') + (b - r(x, a)). Its mean is b, and
at the end of an episode R is 1 for a failure and 0 for a success. So the probability of failure is at most the first b.

An embedding's risks are estimates, which count what the log does not cover as failure. So the shield first only
watches: it charges the agent for its known risk, and takes control at the first action that does not fit and that the
model shows to be worse than the safest. The shielded episode is the agent's own up to that step, and safer from it on.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from safegym.arguments import probability
from safegym.envs.finite import FiniteSystem
from safegym.errors import ArgumentError, EnvError, InfeasibleError
from safegym.frames import Frame, InfoRows
from safegym.frames.ranges import Range
from safegym.mdp import MDP
from safegym.rollouts import open_env
from safegym.rollouts.sources.attributes import read_attributes
from safegym.shielding.candidates import candidate_grid
from safegym.shielding.risks import BestStart, Risks, solve
from safegym.specs import Outcome, ReachAvoid, Specification

ROUNDING_TOLERANCE = 1e-12
"""An action still fits if its risk exceeds the budget by no more than this."""
SAFETY_TOLERANCE = 0.005
"""An estimate this close to ``min_safety`` is taken to reach it, since a network never outputs 1."""
HOPELESS_RISK = 0.99
"""Where even the safest action has a greater risk, the model has no better plan than the agent's."""
LOWEST_SUGGESTED_SAFETY = 0.5
"""A refusal suggests no lower ``min_safety`` than this."""


class Shield(gymnasium.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Keeps the probability that the episode meets ``spec`` at ``min_safety`` or above, where the start allows it.

    The agent's action goes through while the budget allows. Otherwise the shield applies the nearest candidate that
    fits. From a start that cannot reach ``min_safety``, only the safest actions fit. The promise is exact for an
    exact model; with an embedding it is an estimate, so certify the shielded agent. With an embedding, the shield
    also leaves the agent alone until the model shows that one of its actions is worse than the safest candidate.

    Each step's ``info`` has ``intervened``, ``interventions`` (so far in the episode), ``applied_action`` and
    ``risk_budget``. That of a reset has ``best_safety``: the most that the start allows.

    Args:
        env: A plain Gymnasium environment, whose observation is the state.
        model: A fitted embedding, or a ``tabular.MDP``.
        spec: What success means: a ``ReachAvoid`` or a ``Spec``. A safegym environment supplies its own.
        min_safety: The least probability of success.
        actions: ``(k, m)`` candidates; by default every discrete action, or a grid over bounded continuous ones.

    Raises:
        EnvError: If ``env`` is not one Gymnasium environment.
        ArgumentError: If the model, the spec or the candidates do not fit the env.
        InfeasibleError: If the embedding reaches ``min_safety`` from none of its log's starts.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        model: Any,
        spec: Specification | None = None,
        min_safety: float = 0.95,
        *,
        actions: Any = None,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise EnvError(f"The shield wraps one Gymnasium env, not {env!r:.60}. Wrap each env that gym.make gives.")
        gymnasium.Wrapper.__init__(self, env)
        self.min_safety = probability("min_safety", min_safety)
        source = open_env(lambda: env)  # as a function, it is not copied
        self._state_layout = source.batch.layout
        self._action_layout = source.batch.action_layout
        if spec is None and source.system is not None:
            spec = source.system.default_spec()
        if isinstance(model, MDP) and isinstance(spec, Specification) and not isinstance(source.system, FiniteSystem):
            _require_readable_by_mdp(model, spec)
        self._action_range = Range.of(self._action_layout)
        self.risks = model if isinstance(model, Risks) else self._solve(model, spec, actions)
        if self.risks.best_start is not None:
            _require_feasible_start(self.risks.best_start, self.min_safety)
        RecordConstructorArgs.__init__(self, model=self.risks, min_safety=min_safety)
        spread = np.ptp(self.risks.candidates.astype(float), axis=0)
        self._units = np.where(spread > 0, spread, 1)
        """``(m,)`` the range of the candidates in each column, by which distances between actions are scaled."""
        self._state: np.ndarray | None = None
        """``(1, d)``, or ``None`` while there is nothing to protect."""
        self._memory = self.risks.monitor.blank(1)
        """``(1, w)``: the monitor's, after it has read ``_state``."""
        self._step = 0
        self._interventions = 0
        self._slack = 0.0
        """b - R(x): the part of the budget that the safest action does not need."""
        self._in_control = False
        """Whether the model has shown an action of this episode to be too risky."""

    def _solve(self, model: Any, spec: Specification | None, actions: Any) -> Risks:
        if not isinstance(spec, Specification):
            raise ArgumentError(f"The spec is {spec!r:.80}. Give a safegym.ReachAvoid or a safegym.Spec.")
        given = (
            candidate_grid(self._action_range)
            if actions is None
            else self._action_layout.from_user(actions, "candidate actions")
        )
        candidates = given.astype(self._action_layout.dtype)
        if not len(given) or not self._action_range.holds(np.where(self._action_range.whole, given, candidates)):
            raise ArgumentError(f"The candidate actions must lie in {self.action_space}. Give one or more that do.")
        return solve(model, spec, candidates, self._state_layout, self._action_layout)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the env, and give the new episode its budget.

        Args:
            seed: Passed to the env.
            options: Passed to the env.

        Returns:
            The env's observation and info, to which ``best_safety`` is added.
        """
        observation, info = self.env.reset(seed=seed, options=options)
        self._interventions = 0
        self._in_control = False
        best = self._begin_protection(self._state_layout.stack([observation]), self._info(info))
        return observation, {**info, "best_safety": best}

    def _begin_protection(self, state: np.ndarray, info: InfoRows | None) -> float:
        """Start the spec and the budget at a ``(1, d)`` state. Return the highest probability of success from there."""
        self._step = 0
        self._memory = self.risks.monitor.blank(1)
        outcome = self._advance_monitor(Frame(state, self.risks.layout, info=info))
        if self._state is None:
            return float(outcome == Outcome.SUCCESS)
        best = float(1 - self.risks(state, self._memory, 0, self.risks.candidates).min())
        self._slack = max(best - self.min_safety, 0.0)
        return best

    def _advance_monitor(self, frame: Frame) -> Outcome:
        """Advance the monitor to a frame of one row."""
        reading = self.risks.monitor.advance(self._memory, frame)
        outcome = Outcome(reading.outcome[0])
        self._memory = reading.memory
        self._state = frame.states if outcome == Outcome.OPEN else None
        return outcome

    def _info(self, info: dict[str, Any]) -> InfoRows:
        """The env's info, with the attributes that the spec reads."""
        return InfoRows([{**info, **read_attributes(self.risks.attributes, self.env)}])

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Step the env with the agent's action if that fits the budget, and otherwise with a replacement.

        Args:
            action: The agent's action. A continuous one is clipped to its bounds, and one with a NaN is replaced.

        Returns:
            The env's five values. The info gains ``intervened``, ``interventions``, ``risk_budget`` and
            ``applied_action``.

        Raises:
            ArgumentError: If the action has the wrong shape, or a discrete part of it is not in the action space.
        """
        intervened = False
        budget = 1.0
        applied = None
        if self._state is not None:
            action, intervened, budget = self._choose(self._state, action)
            applied = self._action_layout.stack([action])
        observation, reward, terminated, truncated, info = self.env.step(action)
        state = self._state_layout.stack([observation])
        self._interventions += intervened
        if self._state is not None:
            self._step += 1
            rewards = np.array([reward], float).reshape(1)
            ended = np.array([terminated], bool)
            self._advance_monitor(
                Frame(state, self.risks.layout, self._step, rewards, ended, None, self._info(info), applied)
            )
        if self._state is None and not (terminated or truncated) and _restarts_when_decided(self.risks.spec):
            self._begin_protection(state, None)
        report = {"intervened": intervened, "interventions": self._interventions, "risk_budget": budget}
        return observation, reward, terminated, truncated, {**info, **report, "applied_action": action}

    def _choose(self, state: np.ndarray, action: Any) -> tuple[Any, bool, float]:
        """The action to apply, whether it replaces the agent's, and the budget that it had to fit."""
        given = self._action_row(action)
        # A continuous action is clipped to its bounds, so that what is valued is what is applied.
        wanted = given.clip(self._action_range.low, self._action_range.high)
        # The last row is the agent's action, and so a choice of -1 means no intervention.
        options = np.vstack([self.risks.candidates, np.nan_to_num(wanted)])
        risks = self.risks(state, self._memory, self._step, options)
        budget = float(risks[:-1].min() + self._slack)
        if not np.isnan(wanted).any():
            risks[-1] = self._charged_risk(state, wanted, risks, budget)
        fits = risks <= budget + ROUNDING_TOLERANCE
        if np.isnan(wanted).any():
            choice = int(risks[:-1].argmin())
        elif fits[-1]:
            choice = -1
        else:
            gaps = (options - wanted) / self._units
            distances = (np.where(self._action_layout.discrete, gaps != 0, gaps) ** 2).sum(axis=1)
            choice = int(np.lexsort((risks, distances, ~fits))[0])  # the nearest that fits; of those, the safest
        self._slack = max(budget - float(risks[choice]), 0.0)
        if self._in_control and self.risks.comparator is not None and not self.risks.comparator.keeps_slack:
            self._slack = 0.0
        if choice >= 0 or (wanted != given).any():
            action = self._action_layout.unstack(options[[choice]].astype(self._action_layout.dtype))[0]
        return action, choice >= 0, min(budget, 1.0)

    def _charged_risk(self, state: np.ndarray, wanted: np.ndarray, risks: np.ndarray, budget: float) -> float:
        """The risk at which the agent's action is held against the budget. It may also take control.

        Args:
            state: ``(1, d)``.
            wanted: ``(1, m)``, the agent's action.
            risks: ``(k + 1,)`` of the candidates, and last of the agent's action.
            budget: What the action must fit.

        Returns:
            Its total risk while the shield is in control. Otherwise its known risk, and no more than the budget
            unless the model shows that the safest candidate is safer.
        """
        comparator = self.risks.comparator
        safest = int(risks[:-1].argmin())
        least = float(risks[safest])
        total = float(risks[-1])
        if comparator is None or total <= least + ROUNDING_TOLERANCE:
            return total
        if least > HOPELESS_RISK:
            return least
        if self._in_control:
            return total
        state = self.risks.product_state(state, self._memory, self._step)
        known = min(comparator.known_risk(state, self._step, wanted), total)
        if known <= budget + ROUNDING_TOLERANCE:
            return max(known, least)
        self._in_control = comparator.shows_safer(
            state, self._step, wanted, self.risks.candidates[[safest]], (known, least)
        )
        return total if self._in_control else budget

    def _action_row(self, action: Any) -> np.ndarray:
        """The action as ``(1, m)`` floats. Only its discrete columns must be within bounds."""
        with suppress(KeyError, IndexError, TypeError, ValueError):
            row = self._action_layout.stack([action]).astype(float)
            if self._action_range.holds(np.where(self._action_layout.discrete, row, self._action_range.low)):
                return row
        raise ArgumentError(f"The action {action!r:.80} is not in {self.action_space}. Give one that is.")

    def __str__(self) -> str:
        return f"<Shield(min_safety={self.min_safety}){self.env}>"


def _require_feasible_start(best: BestStart, min_safety: float) -> None:
    """Refuse a shield that could keep its promise from no start, and say whether the log or the task is the cause."""
    if best.safety >= min_safety - SAFETY_TOLERANCE:
        return
    failure = 1 - best.safety - best.unknown
    if best.unknown > failure:
        cause = f"{best.unknown:.0%} of the probability leaves the states and actions that the log covers"
        remedy = "Collect a longer log that covers more of them, as with a larger explore="
    else:
        cause = f"the safest policy that the model finds fails {failure:.0%} of the time"
        remedy = "Check the spec, give other candidates as actions=, or fit a log with more episodes that succeed"
    if best.safety >= LOWEST_SUGGESTED_SAFETY:
        remedy += f"; or lower min_safety to {math.floor(100 * best.safety) / 100}"
    raise InfeasibleError(
        f"The shield can vouch for no start. From the best of the log's starts, the estimated probability of success "
        f"is {best.safety:.3f}, below min_safety={min_safety}: {cause}. {remedy}."
    )


def _restarts_when_decided(spec: Specification) -> bool:
    """Whether the spec only asks to stay safe, which still matters past the horizon, or after a failure."""
    return isinstance(spec, ReachAvoid) and spec.target is None and not spec.time_varying


def _require_readable_by_mdp(mdp: MDP, spec: Specification) -> None:
    """A table holds no info of another environment, and its rewards only if it was read from one."""
    if unknown := spec.reads & ({"info", "reward"} if mdp.source is None else {"info"}):
        raise ArgumentError(
            f"The spec reads {min(unknown)}, which the MDP does not hold for this environment. Write the sets in terms "
            'of states, as in "state not in (5, 7)", or give a model from safegym.fit.'
        )
