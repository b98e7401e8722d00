"""Certifying while an SB3 agent trains."""

from __future__ import annotations

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecFrameStack, unwrap_vec_wrapper

from safegym.arguments import whole_number
from safegym.certification.certificate import Certificate
from safegym.certification.certify import certify
from safegym.certification.running.plan import Plan
from safegym.errors import ArgumentError
from safegym.policies.sb3.halting import Halt
from safegym.policies.sb3.inputs import GymNormalize
from safegym.specs import Specification
from safegym.storage.files import PathLike, atomic_write, shareable
from safegym.storage.models import save_model


class CertifyCallback(BaseCallback):
    """Certifies the model every ``every`` time steps, and once more when training ends.

    Look k runs fresh episodes at the risk (1 - confidence) / (k (k + 1)). These sum to 1 - confidence, so all the
    lower bounds hold together: the claim stands for whichever look is picked, and wherever training stops.

    Args:
        env: As for ``certify``. It must not be the training env.
        threshold: The probability to certify.
        stop: End training at the first look that is certified. ``learn`` then returns the model of that look, also
            where the algorithm goes on for a while, as ARS does, or a parent callback ignores the request.
        episodes: Of each look; by default 1,000, or with a threshold, until it is decided or ``max_episodes``.
        save_to: A folder for the safest checkpoint: ``safest_model.zip``, ``vecnormalize.pkl``, ``certificate.json``.
            The statistics of a Gymnasium ``NormalizeObservation`` go into ``obs_rms.npz``.
        **options: Those of ``certify``.

    ``certificates`` lists each look's time step and certificate. ``best`` is the safest: a certified one if there
    is any, and among those the one with the largest share of successes.
    """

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
        **options: Any,
    ) -> None:
        super().__init__(verbose)
        plan = Plan.of(threshold, confidence, episodes, max_episodes)
        if stop and threshold is None:
            raise ArgumentError("stop=True needs a threshold at which to stop. Give one, such as 0.99.")
        self.env, self.spec, self.every, self.stop = env, spec, whole_number("every", every), stop
        self.risk, self.save_to = plan.risk, None if save_to is None else Path(save_to)
        # An agent that sits at the threshold would otherwise hold training up for a very long look.
        most = max_episodes or (None if plan.fixed else max(10 * plan.clean_run(), 2000))
        self.options = {
            "estimate": False,
            **options,
            "threshold": threshold,
            "episodes": episodes,
            "max_episodes": most,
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
        self._last = self.model.num_timesteps
        trial = {**self.options, "episodes": 1, "estimate": False, "purpose": "trial look"}
        certify(self.model, self.env, self.spec, **trial)  # a bad spec or env shows before any training

    def _on_step(self) -> bool:
        if self._halt is None and self.num_timesteps - self._last >= self.every:
            cert = self._look()
            if cert.certified and self.stop:
                self._halt = Halt(self)
        return self._halt is None

    def _on_training_end(self) -> None:
        if self._halt is None:  # the last update came after the last step
            self._look()
            self.logger.dump(self.num_timesteps)

    def _look(self) -> Certificate:
        self._last, look = self.num_timesteps, len(self.certificates) + 1
        confidence = 1 - self.risk / (look * (look + 1))
        cert = certify(self.model, self.env, self.spec, **self.options, confidence=confidence, purpose=f"look {look}")
        if cert.stopped == "interrupted":
            raise KeyboardInterrupt
        self.certificates.append((self.num_timesteps, cert))
        for name in ("lower", "upper", "episodes", "failures"):
            self.logger.record(f"safety/{name}", getattr(cert, name))
        if self.verbose:
            print(f"At {self.num_timesteps:,} time steps: {cert}")
        if self.best is None or _rank(cert) > _rank(self.best):
            self.best = cert
            self._save(cert)
        return cert

    def _save(self, cert: Certificate) -> None:
        if self.save_to is None:
            return
        path, statistics = self.save_to / "safest_model.zip", self.model.get_vec_normalize_env()
        save_model(self.model, path)
        if statistics is not None:
            with atomic_write(self.save_to / "vecnormalize.pkl") as file:
                pickle.dump(statistics, file)
        stack = unwrap_vec_wrapper(self.training_env, VecFrameStack)
        options: dict[str, Any] = {
            "deterministic": cert.run.deterministic,
            "vecnormalize": False if statistics is None else None,
            "frame_stack": None if stack is None else stack.stacked_obs.n_stack,
        }
        assert cert.live is not None
        for step in getattr(cert.live.arguments["agent"], "steps", ()):
            if isinstance(step, GymNormalize):
                with atomic_write(self.save_to / "obs_rms.npz") as file:
                    np.savez(file, **step.arrays())
                options["vecnormalize"] = shareable(self.save_to / "obs_rms.npz")
        agent = {**cert.run.agent, "path": shareable(path), "options": options}
        replace(cert, run=replace(cert.run, agent=agent)).save(self.save_to / "certificate.json")


def _rank(cert: Certificate) -> tuple[bool, float, int, float]:
    """A look that stops once it is certified has a lower bound just over the threshold, however safe it is."""
    return cert.certified, cert.successes / cert.episodes, cert.episodes, cert.lower
