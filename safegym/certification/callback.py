"""Certifying while an SB3 agent trains."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike
from stable_baselines3.common.callbacks import BaseCallback

from safegym.arguments import checks_option_names, whole_number
from safegym.certification.certificate import Certificate
from safegym.certification.certify import certify
from safegym.certification.running.plan import Plan
from safegym.certification.saved_agent import save_certified
from safegym.errors import ArgumentError
from safegym.policies.sb3.halting import Halt
from safegym.rollouts.sources.setters import Setter
from safegym.specs import Specification
from safegym.storage.files import PathLike

_LIMIT_FACTOR = 10
_LEAST_LIMIT = 2000
"""By default an evaluation ends at ``_LIMIT_FACTOR`` times the fewest episodes that can certify, or at this many if
that is more. An agent that sits at the threshold would otherwise hold up training for a very long time."""


class CertifyCallback(BaseCallback):
    """An SB3 callback that certifies the model at intervals, and once more when training ends.

    Evaluation k runs fresh episodes at alpha = (1 - confidence) / (k (k + 1)). These sum to 1 - confidence, so all the
    lower bounds hold together: the claim stands for whichever evaluation is picked, and wherever training stops.

    Args:
        env: As for ``certify``. It must not be the training env.
        spec: What success means. A safegym environment supplies its own.
        every: The number of time steps between evaluations.
        threshold: The probability to certify.
        confidence: The probability that the lower bounds of all evaluations hold.
        stop: End training at the first evaluation that is certified. ``learn`` then returns the model that was
            certified, also where the algorithm goes on for a while, as ARS does, or a parent callback ignores the
            request.
        episodes: For each evaluation; by default 1,000, or with a threshold, until it is decided.
        max_episodes: The most for an evaluation that stops by itself; by default ten times the fewest that can
            certify, and at least 2,000.
        save_to: A folder for the safest checkpoint: ``safest_model.zip``, ``vecnormalize.pkl``, ``certificate.json``.
            The statistics of a Gymnasium ``NormalizeObservation`` go into ``obs_rms.npz``.
        verbose: If not 0, print each certificate.
        seed: It alone fixes the result, whatever the workers.
        estimate: Also fit a safety map for each certificate.
        state: For the estimate, a function that gives the state where the observation is not one.
        n_jobs: The number of processes. By default, other cores join a run that proves long.
        executor: A ``concurrent.futures`` executor or a Dask client.
        progress: Whether to show progress on standard error; by default, on a terminal.
        starts: Replaces the env's start distribution, as for ``certify``.
        set_state: ``set_state(env, state)`` puts the unwrapped env into a start, and returns its observation.
        env_kwargs: Keywords for making the env.
        wrappers: Applied to the env, the innermost first.
        vary: Parameters that are drawn anew for each episode, by name: a keyword of the env's constructor, an
            attribute of the env, or one of the next three. Each is ``(low, high)``, a list, or a SciPy distribution.
        sensor_noise: The standard deviation of Gaussian noise on what the agent sees, for all columns or for each.
        action_noise: The same for its actions. On discrete actions, the probability of a random one.
        action_delay: The steps by which each action is applied late.
        deterministic: Whether an SB3 agent takes its likeliest action, or samples one.
        vecnormalize: The observation statistics of an SB3 agent. ``None`` looks for them; ``False`` uses none.
        frame_stack: The ``n_stack`` of the ``VecFrameStack`` used in training.
        trust: Whether code from the agent's files may run.
        episode_timeout: Seconds after which an episode that hangs is given up. It counts as undecided.

    Attributes:
        certificates: The time step and the certificate of each evaluation.
        best: The safest so far: a certified one if there is any, and among those the one with the largest share of
            successes.

    Raises:
        ArgumentError: If an option is wrong, or ``stop`` has no threshold.
    """

    @checks_option_names()
    def __init__(
        self,
        env: Any,
        spec: Specification | None = None,
        *,
        every: int = 10_000,
        threshold: float | None = None,
        confidence: float = 0.95,
        stop: bool = False,
        episodes: int | None = None,
        max_episodes: int | None = None,
        save_to: PathLike | None = None,
        verbose: int = 0,
        seed: int | None = 0,
        estimate: bool = False,
        state: Callable[..., Any] | None = None,
        n_jobs: int | None = None,
        executor: Any = None,
        progress: bool | None = None,
        starts: Any = None,
        set_state: Setter | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Any] = (),
        vary: Mapping[str, Any] | None = None,
        sensor_noise: ArrayLike = 0.0,
        action_noise: ArrayLike = 0.0,
        action_delay: int = 0,
        deterministic: bool = True,
        vecnormalize: Any = None,
        frame_stack: int | None = None,
        trust: bool = False,
        episode_timeout: float | None = None,
    ) -> None:
        super().__init__(verbose)
        plan = Plan.of(threshold, confidence, episodes, max_episodes)
        if stop and threshold is None:
            raise ArgumentError("stop=True needs a threshold at which to stop. Give one, such as 0.99.")
        self.env = env
        self.spec = spec
        self.every = whole_number("every", every)
        self.stop = stop
        self.alpha = plan.alpha
        self.save_to = None if save_to is None else Path(save_to)
        if not max_episodes and not plan.fixed:
            max_episodes = max(_LIMIT_FACTOR * plan.fewest_to_certify(), _LEAST_LIMIT)
        self.options: dict[str, Any] = {
            "threshold": threshold,
            "episodes": episodes,
            "max_episodes": max_episodes,
            "seed": seed,
            "estimate": estimate,
            "state": state,
            "n_jobs": n_jobs,
            "executor": executor,
            "progress": progress,
            "starts": starts,
            "set_state": set_state,
            "env_kwargs": env_kwargs,
            "wrappers": wrappers,
            "vary": vary,
            "sensor_noise": sensor_noise,
            "action_noise": action_noise,
            "action_delay": action_delay,
            "deterministic": deterministic,
            "vecnormalize": vecnormalize,
            "frame_stack": frame_stack,
            "trust": trust,
            "episode_timeout": episode_timeout,
        }
        self.certificates: list[tuple[int, Certificate]] = []
        self.best: Certificate | None = None
        self._halt: Halt | None = None

    def _init_callback(self) -> None:
        training = self.training_env.unwrapped
        used = [training, *(env.unwrapped for env in getattr(training, "envs", ()))]
        if any(getattr(self.env, "unwrapped", None) is env for env in used):
            raise ArgumentError(
                "Certifying would reset the training env. Give the callback an id or an env of its own."
            )
        if self.save_to is not None:
            self.save_to.mkdir(parents=True, exist_ok=True)
        if self._halt is not None:  # from an earlier call of learn, which may have ended in an exception
            self._halt.release()
        self._halt = None
        self._last_evaluation = self.model.num_timesteps
        trial = {**self.options, "episodes": 1, "estimate": False, "purpose": "trial look"}
        certify(self.model, self.env, self.spec, **trial)  # a bad spec or env shows before any training

    def _on_step(self) -> bool:
        if self._halt is None and self.num_timesteps - self._last_evaluation >= self.every:
            cert = self._evaluate()
            if cert.certified and self.stop:
                self._halt = Halt(self)
        return self._halt is None

    def _on_training_end(self) -> None:
        if self._halt is None:  # the last update came after the last step
            self._evaluate()
            self.logger.dump(self.num_timesteps)

    def _evaluate(self) -> Certificate:
        self._last_evaluation = self.num_timesteps
        number = len(self.certificates) + 1
        confidence = 1 - self.alpha / (number * (number + 1))
        purpose = f"look {number}"  # it seeds the episodes, so other words would give other results
        cert = certify(self.model, self.env, self.spec, **self.options, confidence=confidence, purpose=purpose)
        if cert.stopped == "interrupted":
            raise KeyboardInterrupt
        self.certificates.append((self.num_timesteps, cert))
        for name in ("lower", "upper", "episodes", "failures"):
            self.logger.record(f"safety/{name}", getattr(cert, name))
        if self.verbose:
            print(f"At {self.num_timesteps:,} time steps: {cert}")
        if self.best is None or _safety_rank(cert) > _safety_rank(self.best):
            self.best = cert
            if self.save_to is not None:
                save_certified(self.model, cert, self.save_to / "safest_model.zip")
        return cert


def _safety_rank(cert: Certificate) -> tuple[bool, float, int, float]:
    """The key by which ``best`` is chosen.

    The success rate comes before the lower bound. An evaluation that stops once it is certified has a lower bound just
    over the threshold, however safe the agent is.
    """
    return cert.certified, cert.successes / cert.episodes, cert.episodes, cert.lower
