"""Fit once, then ask about any policy and spec."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.embedding import stored
from safegym.embedding.maximal import Maximal
from safegym.embedding.method import Estimator, Method
from safegym.embedding.residual import Residual
from safegym.embedding.safety import Safety
from safegym.errors import ArgumentError, PolicyError, SpecError
from safegym.frames import Frame
from safegym.policies import Policy, as_policy
from safegym.rollouts.seeds import resolve_seed
from safegym.rollouts.threads import one_thread
from safegym.specs import Specification
from safegym.storage.files import PathLike
from safegym.transitions import Transitions
from safegym.transitions.episodes import unexplained_ends

MAX_CANDIDATES = 1024
"""The most actions that ``maximize`` chooses among. Its work grows in proportion."""
MAX_UNEXPLAINED_ENDS = 2
"""The start and the end of a recording can each cut one episode short."""
TRIAL_STATES = 3
"""A policy and a spec are tried on this many logged states, so that a mismatch is reported before any long work."""


@one_thread()
def fit(log: Transitions, *, method: Method | None = None, seed: int | None = 0) -> Model:
    """Learn a system's dynamics from logged transitions.

    Args:
        log: Transitions (x, u, x′), from any policy or mix of policies.
        method: ``Residual()``, the default, which needs no tuning; or ``Classic()``.
        seed: Fixes the fit and every answer of the model. ``None`` draws a seed.

    Returns:
        A model that can ``evaluate`` any policy against any spec, or ``maximize`` safety.

    Raises:
        ArgumentError: If ``log`` or ``method`` has the wrong type.
        DataError: If the log has too few finite transitions, or values too large to square.
        LimitError: If the fit would need too much memory, or a given kernel too many inputs.
    """

    if not isinstance(log, Transitions):
        raise ArgumentError(
            f"The log is a {type(log).__name__}. Give Transitions(states, actions, next_states), "
            "or Transitions.load(path)."
        )
    if method is not None and not isinstance(method, Method):
        raise ArgumentError(f"The method is {method!r}. Give Residual() or Classic(), or leave it out.")
    return Model((method or Residual()).fit(log, resolve_seed(seed)))


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """The distribution of the next state given a state and an action, as estimated from a log. ``fit`` makes one."""

    estimator: Estimator

    @property
    def log(self) -> Transitions:
        """The transitions that the model was fitted to."""
        return self.estimator.log

    @property
    def seed(self) -> int:
        """The seed of the fit and of every answer."""
        return self.estimator.seed

    def __repr__(self) -> str:
        return f"Model({self.estimator.brief()})"

    def __str__(self) -> str:
        """Which model the data choose. That can take seconds, since it fits what the first answer would."""
        return f"Model({self.estimator.summary()})"

    @one_thread()
    def evaluate(self, policy: Any, spec: Specification, *, quick: bool = False, episodes: bool = True) -> Safety:
        """Estimate a policy's probability of success from every state.

        Args:
            policy: Any agent whose action depends on the state and the step alone. Give ``None`` for a log without
                actions, which is then taken as a closed loop.
            spec: What success means: a ``ReachAvoid`` or a ``Spec``.
            quick: Caps the work at about a second, however many states are asked for, and gives up some precision.
            episodes: Where the log's own episodes follow this policy over a long horizon, regress on them too.

        Returns:
            The safety function. Call it with ``(n, d)`` states for ``(n,)`` probabilities.

        Raises:
            PolicyError: If the policy does not fit the log, has memory or needs action masks.
            SpecError: If the spec reads something that the log lacks.
            LimitError: If the solver would need too much memory.
        """
        self._check_spec(spec)
        checked = self._checked_policy(policy)
        safety = self.estimator.evaluate(checked, spec, quick)
        return self.estimator.with_episodes(safety, checked) if episodes else safety

    def _checked_policy(self, policy: Any) -> Policy | None:
        if policy is None:
            if self.log.actions is not None:
                raise PolicyError(
                    "The log has actions, so the estimate needs a policy. Give one; or, to ask about the policy "
                    "that made the log, fit Transitions(states, None, next_states)."
                )
            return None
        self._require_actions("cannot tell what a policy would change", "Give None as the policy")
        policy = as_policy(policy)
        if policy.remembers:
            raise PolicyError(
                "The policy remembers earlier steps (it is recurrent or stacks frames), so its safety is not a "
                "function of the state. Use certify, which runs real episodes."
            )
        if policy.needs_masks:
            raise PolicyError(
                "The policy needs action masks, which a log does not give for new states. "
                "Use certify, or wrap the policy in a function that works out the mask from the state."
            )
        policy.check(self.log.layout, self.log.action_layout)
        trial = Frame(self.log.states[:TRIAL_STATES], self.log.layout)
        self.estimator.act(policy, trial, np.random.default_rng(self.seed))
        return policy

    @one_thread()
    def maximize(self, spec: Specification, *, actions: Any = None) -> Maximal:
        """Find the policy with the highest estimated probability of success.

        It solves V_k(x) = max_u E[V_{k+1}(x′) | x, u] in the learned system, with u among the candidates.

        Args:
            spec: What success means. Its horizon must be at least 1.
            actions: ``(k, m)`` candidate actions, with k at most 1,024. By default, every logged discrete action.

        Returns:
            The policy, its safety function and its action values.

        Raises:
            ArgumentError: If the actions are continuous and there are no candidates, or the candidates are invalid.
            PolicyError: If the log has no actions.
            SpecError: If the spec does not fit the log, or its horizon is 0.
            LimitError: If the state is too wide or the horizon too long.
        """
        self._check_spec(spec)
        self._require_actions("leaves nothing to choose", "Evaluate it with None as the policy")
        if not spec.horizon:
            raise SpecError("The horizon is 0, which leaves nothing to choose. Give one of 1 or more.")
        return self.estimator.maximize(spec, self._candidates(actions))

    def save(self, path: PathLike) -> None:
        """Write the log, the seed and the method's settings to a versioned ``.npz`` that holds no pickle.

        Args:
            path: The file to write.

        Raises:
            ArgumentError: If the model uses your own kernel or method, since a model file holds no code.
        """
        stored.write(self.estimator, path)

    @staticmethod
    def load(path: PathLike) -> Model:
        """Read a model file and fit it again, which takes as long as the first fit.

        Args:
            path: A file that ``save`` wrote, in this release or an earlier one.

        Returns:
            The model of the saved log, method and seed.

        Raises:
            DataError: If the file is damaged or is not a model.
        """
        log, method, seed = stored.read(path)
        return fit(log, method=method, seed=seed)

    def _check_spec(self, spec: Specification) -> None:
        if not isinstance(spec, Specification):
            raise SpecError(f"The spec is {spec!r:.80}. Give ReachAvoid(safe=..., horizon=...) or Spec(...).")
        if spec.reads_actions and self.log.actions is None:
            raise SpecError(
                "The formula reads `action`, which an estimate with no policy cannot predict. Give a log with actions "
                "and the policy; or certify the log's own episodes, with certify_log or --independent."
            )
        spec.check(self.log.layout, self.log.states[:TRIAL_STATES], self.log.action_layout)
        if "terminated" in spec.reads and (early := unexplained_ends(self.log)) > MAX_UNEXPLAINED_ENDS:
            raise SpecError(
                f"The spec reads `terminated`. The log marks no end, yet {early:,} of its episodes stop early. Name "
                "its flag with terminated=; or if none terminated, leave that out of the spec."
            )

    def _require_actions(self, effect: str, remedy: str) -> None:
        if self.log.actions is None:
            raise PolicyError(f"The log has no actions, so it {effect}. {remedy}, or log the actions too.")

    def _candidates(self, actions: Any) -> np.ndarray:
        """The validated ``(k, m)`` candidates: those given, or else the distinct logged actions."""
        layout = self.log.action_layout
        logged = self.log.actions
        assert layout is not None and logged is not None
        if actions is None:
            if not (layout.discrete.all() or logged.dtype.kind in "biu"):
                raise ArgumentError(
                    "The actions are continuous, so the choice needs candidates. "
                    f"Give actions= of shape (k, {layout.size}), such as a grid over their range."
                )
            actions = np.unique(logged, axis=0)
        rows = layout.from_user(actions, "candidate actions")
        if not 1 <= len(rows) <= MAX_CANDIDATES or not np.isfinite(rows).all():
            raise ArgumentError(f"There are {len(rows):,} candidate actions. Give 1 to {MAX_CANDIDATES}, all finite.")
        return rows.copy()
