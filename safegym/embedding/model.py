"""Fit once, then ask about any policy and spec."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.embedding.maximal import Maximal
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
FEW_ENDS = 2
"""So many episodes may have been cut by the start and the end of the recording."""


class Method(ABC):
    """A way to fit a log."""

    @abstractmethod
    def fit(self, log: Transitions, seed: int) -> Model: ...


@one_thread()
def fit(log: Transitions, *, method: Method | None = None, seed: int | None = 0) -> Model:
    """An embedding of the log's dynamics. The default method, ``Residual()``, needs no tuning."""
    from safegym.embedding.residual import Residual

    if not isinstance(log, Transitions):
        raise ArgumentError(
            f"The log is a {type(log).__name__}. Give Transitions(states, actions, next_states), "
            "or Transitions.load(path)."
        )
    if method is not None and not isinstance(method, Method):
        raise ArgumentError(f"The method is {method!r}. Give Residual() or Classic(), or leave it out.")
    return (method or Residual()).fit(log, resolve_seed(seed))


@dataclass(frozen=True, eq=False, repr=False)
class Model(ABC):
    """The law of the next state given a state and an action, as estimated from ``log``."""

    log: Transitions
    seed: int

    @one_thread()
    def evaluate(self, policy: Any, spec: Specification, *, quick: bool = False, episodes: bool = True) -> Safety:
        """The safety function of a policy. With ``None``, the log is taken as a closed loop.

        Args:
            policy: Any agent whose action depends on the state and the step alone.
            spec: What success means: a ``ReachAvoid`` or a ``Spec``.
            quick: Caps the work at about a second, however many states are asked for, and gives up some precision.
            episodes: Where the log's own episodes follow this policy over a long horizon, regress on them too.

        Raises:
            SafeGymError: If the policy or the spec does not fit the log.
        """
        self._check(spec)
        checked = self._checked_policy(policy)
        safety = self._evaluate(checked, spec, quick)
        return self._with_episodes(safety, checked) if episodes else safety

    def _with_episodes(self, safety: Safety, policy: Policy | None) -> Safety:
        """The answer once the log's own episodes are weighed. By default a method's answer stays as it is."""
        return safety

    def _checked_policy(self, policy: Any) -> Policy | None:
        if policy is None:
            if self.log.actions is not None:
                raise PolicyError(
                    "The log has actions, so the estimate needs a policy. Give one; or, to ask about the policy "
                    "that made the log, fit Transitions(states, None, next_states)."
                )
            return None
        self._need_actions("cannot tell what a policy would change", "Give None as the policy")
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
        self.act(policy, Frame(self.log.states[:3], self.log.layout), np.random.default_rng(self.seed))
        return policy

    @one_thread()
    def maximize(self, spec: Specification, *, actions: Any = None) -> Maximal:
        """The safest policy that chooses among the candidates ``(k, m)``; by default, every discrete action."""
        self._check(spec)
        self._need_actions("leaves nothing to choose", "Evaluate it with None as the policy")
        if not spec.horizon:
            raise SpecError("The horizon is 0, which leaves nothing to choose. Give one of 1 or more.")
        return self._maximize(spec, self._candidates(actions))

    def act(self, policy: Policy | None, frame: Frame, rng: np.random.Generator) -> np.ndarray:
        """``(n, m)`` actions; a closed loop has no columns."""
        if policy is None or self.log.action_layout is None:
            return np.empty((len(frame), 0), np.float32)
        return policy.actions(frame, self.log.action_layout, rng, {})

    def save(self, path: PathLike) -> None:
        """Write a versioned ``.npz`` that holds no pickle. It includes the log."""
        from safegym.embedding import stored

        stored.write(self, path)

    @staticmethod
    def load(path: PathLike) -> Model:
        from safegym.embedding import stored

        return stored.read(path)

    @abstractmethod
    def _evaluate(self, policy: Policy | None, spec: Specification, quick: bool) -> Safety: ...

    @abstractmethod
    def _maximize(self, spec: Specification, actions: np.ndarray) -> Maximal: ...

    def _check(self, spec: Specification) -> None:
        if not isinstance(spec, Specification):
            raise SpecError(f"The spec is {spec!r:.80}. Give ReachAvoid(safe=..., horizon=...) or Spec(...).")
        if spec.reads_actions and self.log.actions is None:
            raise SpecError(
                "The formula reads `action`, which an estimate with no policy cannot predict. Give a log with actions "
                "and the policy; or certify the log's own episodes, with certify_log or --independent."
            )
        spec.check(self.log.layout, self.log.states[:3], self.log.action_layout)
        if "terminated" in spec.reads and (early := unexplained_ends(self.log)) > FEW_ENDS:
            raise SpecError(
                f"The spec reads `terminated`. The log marks no end, yet {early:,} of its episodes stop early. Name "
                "its flag with terminated=; or if none terminated, leave that out of the spec."
            )

    def _need_actions(self, effect: str, remedy: str) -> None:
        if self.log.actions is None:
            raise PolicyError(f"The log has no actions, so it {effect}. {remedy}, or log the actions too.")

    def _candidates(self, actions: Any) -> np.ndarray:
        layout, logged = self.log.action_layout, self.log.actions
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
