"""The Lagrangian loop, as an SB3 callback: evaluate the frozen policy, keep it if it is good, and move λ."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from safegym.policies import Policy
from safegym.rollouts import Job
from safegym.rollouts.progress import Progress
from safegym.rollouts.sources.copies import CopiesBatch
from safegym.training import snapshots
from safegym.training.progress import Evaluation, TrainingState
from safegym.training.replay_costs import ReplayCosts
from safegym.training.steering import Budget, Measurement, measure, next_multiplier
from safegym.training.vec_env import PenalizedVecEnv

_EVALUATIONS = 75
"""The most evaluations of a training, if they are cheap."""
_STEP_RATIO = {"plain": 0.6, "batched": 30.0}
"""The env steps of evaluation for each step of training, at most. A plain step costs about half as much as one that is
trained on, and a batched step next to nothing."""
_SHORT_EPISODE_RATIO = 6.0
"""The same in a plain env, for a training that is so short that it would otherwise have few evaluations."""
_FEWEST_EVALUATIONS = 30
_EXPECTED_FAILURES = (3, 120)
"""An evaluation is long enough to expect between these many failures at the aim, as far as the ratio allows."""
_RATE = 8.0
"""The exponents of all the updates of λ add up to this, so that it can cross three orders of magnitude."""
_RATE_RANGE = (0.1, 0.4)
_LEAST_MULTIPLIER = 1e-3
_NOVICE_CEILING = (0.003, 2.0)
"""In units of the scale of the returns. Until an agent sometimes succeeds, a high price only drowns the reward from
which it could learn to. So for a new agent the ceiling on λ grows from the first to the second."""
_REPAIR_CEILING = (3.0, 50.0)
"""The same for an agent under repair, which must not drift further into failure first."""
_HASTE_WINDOW = 4
"""The share of failures that are late is taken over this many evaluations."""
_REPAIR_SHARE = 0.5
"""The scale of the returns is at least this share of the first return of an agent under repair."""
_WRITING_SHARE = 1 / 10


class Trainer(BaseCallback):
    """Steers one call of ``learn``.

    Args:
        job: Plays the episodes of the evaluations.
        env: The penalised env.
        state: What an earlier call found, or an empty state.
        freeze: Gives the model's present policy, as it would be deployed.
        save: Writes the checkpoint, given the replay buffer's arrays.
        threshold: The probability of success to certify.
        steps: The length of the whole training.
        length: The longest episode.
        max_episodes: The user's limit on a try at a certificate, if any.
        repairs: Whether the agent was already trained.
        shares_env: Whether the evaluations run in the training's own environments.
        progress_line: Shows the progress.
    """

    def __init__(
        self,
        job: Job,
        env: PenalizedVecEnv,
        state: TrainingState,
        *,
        freeze: Callable[[], Policy],
        save: Callable[[snapshots.Arrays], None],
        threshold: float,
        steps: int,
        length: int,
        max_episodes: int | None,
        repairs: bool,
        shares_env: bool,
        progress_line: Progress,
    ) -> None:
        super().__init__()
        self.job = job
        self.env = env
        self.state = state
        self.freeze = freeze
        self.threshold = threshold
        self.steps = steps
        self.length = length
        self.max_episodes = max_episodes
        self.repairs = repairs
        self.shares_env = shares_env
        self.progress_line = progress_line
        self.replay: ReplayCosts | None = None
        self._save = save
        self._next_write = 0.0

    @property
    def budget(self) -> Budget:
        """For episodes as long as those of the latest evaluation."""
        latest = self.state.history[-1].measured if self.state.history else None
        mean_length = self.length if latest is None else latest.steps / latest.episodes
        assert self.job.spec is not None
        return Budget.of(self.job, self.threshold, min(mean_length, self.job.spec.horizon), self.max_episodes)

    def save(self) -> None:
        """Write the checkpoint now."""
        began = time.monotonic()
        self._save({} if self.replay is None else self.replay.take())
        self._next_write = began + (time.monotonic() - began) / _WRITING_SHARE

    def _on_step(self) -> bool:
        if self.replay is not None:
            self.replay.note(self.env.rewards, self.env.costs)
        return True

    def _on_rollout_start(self) -> None:
        """Here the last update is done, and the last transition is stored."""
        if not self.state.history:
            self.evaluate()
            return
        latest = self.state.history[-1]
        if self.model.num_timesteps - latest.step >= max(self._interval, latest.measured.steps / self._step_ratio):
            self.evaluate()

    @property
    def _interval(self) -> float:
        return self.steps / _EVALUATIONS

    @property
    def _step_ratio(self) -> float:
        if not isinstance(self.job.batch, CopiesBatch):
            return _STEP_RATIO["batched"]
        wanted = _FEWEST_EVALUATIONS * 4 * _EXPECTED_FAILURES[0] / self.budget.aim * self.length / self.steps
        return wanted if _STEP_RATIO["plain"] < wanted <= _SHORT_EPISODE_RATIO else _STEP_RATIO["plain"]

    def evaluate(self) -> None:
        """Measure the present policy, keep it as a candidate, and update λ."""
        state = self.state
        step = self.model.num_timesteps
        if state.history and state.history[-1].step == step:
            return
        aim = self.budget.aim
        affordable = self._step_ratio * self.steps / _FEWEST_EVALUATIONS / self.length
        episodes = int(np.clip(affordable * aim, *_EXPECTED_FAILURES) / aim)
        # Far above the aim, a rough figure does.
        enough = int(2 * aim * episodes) + 10
        measured = measure(self.job, self.freeze(), f"steering {step}", self.length, episodes=episodes, failures=enough)
        if self.shares_env:
            self.env.interrupt()
        elapsed = step - state.history[-1].step if state.history else 0
        snapshot = snapshots.take(self.model)
        state.history.append(Evaluation(step, measured, state.multiplier))
        state.candidates[step] = snapshot
        state.prune(self.budget)
        self.set_multiplier(self._next_multiplier(measured, aim, elapsed))

        for name, value in (("return", measured.mean_return), ("risk", measured.risk)):
            self.logger.record(f"safety/{name}", value)
        self.logger.record("safety/multiplier", state.multiplier)
        text = "{:,} of {:,} steps: return {:.4g}, risk {:.3g}, multiplier {:.3g}".format
        self.progress_line.update(
            partial(text, step, self.steps, measured.mean_return, measured.risk, state.multiplier)
        )
        if time.monotonic() >= self._next_write:
            self.save()

    def set_multiplier(self, multiplier: float) -> None:
        """Use this λ from now on, for the transitions in the replay buffer too."""
        self.state.multiplier = multiplier
        self.env.multiplier = multiplier
        recent = reduce(
            Measurement.plus, (each.measured for each in self.state.history[-_HASTE_WINDOW:]), Measurement()
        )
        self.env.haste = recent.late / max(recent.failures, self.budget.aim * recent.episodes, 1)
        if self.replay is not None:
            self.replay.reprice(multiplier)

    def _next_multiplier(self, measured: Measurement, aim: float, elapsed: int) -> float:
        scale = _return_scale([each.measured for each in self.state.history])
        if self.repairs:  # its returns may hardly vary, though all of them is at stake
            scale = max(scale, _REPAIR_SHARE * abs(self.state.history[0].measured.mean_return))
        if not elapsed:
            return min(scale, self._ceiling() * scale)
        rate = float(np.clip(_RATE * elapsed / self.steps, *_RATE_RANGE))
        multiplier = next_multiplier(self.state.multiplier, measured, aim, rate)
        multiplier = max(multiplier, min(self._break_even(measured, aim), scale))
        return float(np.clip(multiplier, _LEAST_MULTIPLIER * scale, self._ceiling() * scale))

    def _break_even(self, measured: Measurement, aim: float) -> float:
        """For a policy far above the aim, the λ below which it beats the last safe one. Otherwise 0."""
        safe = [each.measured for each in self.state.history if each.measured.risk <= aim]
        if not safe or measured.risk <= 2 * aim:
            return 0.0
        return (measured.mean_return - safe[-1].mean_return) / (measured.risk - safe[-1].risk)

    def _ceiling(self) -> float:
        """The most for λ over the scale of the returns: a base, and the best odds of success that have been seen."""
        first, last = _REPAIR_CEILING if self.repairs else _NOVICE_CEILING
        elapsed = min(self.model.num_timesteps / self.steps, 1)
        base = first * (last / first) ** (elapsed**2)
        least_risk = max(min(each.measured.risk for each in self.state.history), self.budget.allowed)
        return base + (1 - least_risk) / least_risk


def _return_scale(measurements: list[Measurement]) -> float:
    """How much return is at stake, which is never 0.

    It is the range over the training. An untrained policy can be bad without limit, so that counts only up to the size
    of the best return, or a few deviations between its episodes.
    """
    best = max(measurements, key=lambda each: each.mean_return)
    worst = min(each.mean_return for each in measurements)
    gained = min(best.mean_return - worst, max(abs(best.mean_return), 4 * best.return_deviation))
    return max(gained, best.return_deviation) or abs(worst) or 1.0
