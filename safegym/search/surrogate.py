"""Proposes the next tape of a search, from a linear model of how an episode's states depend on its random numbers.

A score is one number an episode, but its states are many. So a few episodes show which way to push, where a search
by scores alone needs about as many as the tape has numbers. A wrong model costs episodes, and nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from safegym.frames import Frame
from safegym.search.tape import ONCE, Tape
from safegym.search.taped_job import TapedJob, Traces
from safegym.specs import ReachAvoid
from safegym.specs.sets import UndefinedAs

StateScore = Callable[[np.ndarray, int], np.ndarray]
"""From ``(n, d)`` predicted states and their step to ``(n,)`` numbers that are lower nearer to failure."""

_MOST_STEPS = 2000
_LARGEST_STATE = 1e30
_MOST_DRAWS = 128
"""A source that draws more at once is left out of the model."""
_RIDGE = 1e-3
_STEPS_TRIED = 20
"""This many steps are drawn uniformly, and as many log-uniformly, since the start's effect may soon fade."""
_CANDIDATES = 100
_ELITE = 10
_FIRST_ITERATIONS = 2
"""These choose the step."""
_ITERATIONS = 8
_LEAST_VARIANCE = 1e-4
"""Noise is not pushed in a direction of the state that it moves less than this share of the most."""


def can_model(job: TapedJob, traces: Sequence[Traces]) -> bool:
    """Whether these single episodes have random numbers, and states that are continuous, finite and not too many."""
    if job.batch.layout.whole.all() or not any(each.tape.numbers_per_episode for each in traces):
        return False
    return all(1 < len(each.states) <= _MOST_STEPS and (np.abs(each.states) < _LARGEST_STATE).all() for each in traces)


def state_score_for(
    job: TapedJob, traces: Sequence[Traces], scores: np.ndarray, rng: np.random.Generator
) -> StateScore:
    """What a proposal minimises: the guide, if it can judge a state alone, and otherwise a column or its negative.

    Args:
        job: The episodes.
        traces: Of n single episodes.
        scores: ``(n,)`` their scores. The column is likelier to be one whose extreme goes with a low score.
        rng: Draws the column.
    """
    layout = job.batch.layout
    if (judge := _judge_of_states(job)) is not None:

        def judged(states: np.ndarray, step: int) -> np.ndarray:
            try:
                with np.errstate(all="ignore"):
                    return judge(Frame(states.astype(layout.dtype), layout, step))
            except Exception:  # the user's function may raise at states that no episode reaches
                return np.full(len(states), np.inf)

        return judged
    ranks = scores.argsort().argsort()
    extremes = np.array([each.extremes[0] for each in traces])
    extremes = (extremes - extremes.mean(axis=0)) / np.where(extremes.std(axis=0) > 0, extremes.std(axis=0), 1)
    evidence = (ranks.mean() - ranks) @ extremes / max(ranks.std(), 1) / np.sqrt(len(ranks))
    is_trough, column = divmod(int(np.argmax(evidence + rng.standard_normal(len(evidence)))), layout.size)
    return lambda states, _: states[:, column] if is_trough else -states[:, column]


def _judge_of_states(job: TapedJob) -> Callable[[Frame], np.ndarray] | None:
    spec = job.spec
    if job.step_score is not None:
        return job.step_score
    if not isinstance(spec, ReachAvoid) or spec.reads or spec.sums:
        return None
    has_target = spec.target is not None and spec.hitting == "terminal" and spec.target.has_distance
    return partial(_margin, spec) if has_target or spec.safe.has_distance else None


def _margin(spec: ReachAvoid, frame: Frame) -> np.ndarray:
    margin = spec.safe.margin(frame, UndefinedAs(skipped=True))
    if spec.target is not None and spec.hitting == "terminal" and frame.step == spec.horizon:
        return np.fmin(margin, spec.target.margin(frame, UndefinedAs(skipped=True)))
    return margin


class Surrogate:
    """Predicts x_k near one episode, as its own x_k plus the effects of changes to the start and to the noise.

    The noise acts through x_{k+1} = A x_k + B z_k + c, which is fitted to all the transitions. What that leaves of
    x_k is regressed on the uniforms Φ(z) that are drawn once, with more weight on the nearer episodes.

    Args:
        traces: Of the single episodes so far, which ``can_model`` accepts.
        base: The index of the one to improve.
        rng: Extends the tapes, and draws the candidates.
    """

    def __init__(self, traces: Sequence[Traces], base: int, rng: np.random.Generator) -> None:
        self._rng = rng
        self._base = base
        self._tape = Tape.join([each.tape for each in traces], rng)
        self._lengths = np.array([len(each.states) for each in traces])
        steps = self._lengths.max()
        names = [name for name, values in self._tape.sources.items() if 0 < values.shape[2] <= _MOST_DRAWS]
        self._once_names = [name for name in names if name in ONCE]
        self._noise_names = [name for name in names if name not in ONCE]
        for name in self._noise_names:
            self._tape.reaching(name, steps, 0, rng)
        nothing = np.empty((len(traces), steps - 1, 0))
        self._noise = np.concatenate([nothing, *self._noise_parts(self._tape)], axis=2)
        self._once = np.hstack([np.empty((len(traces), 0)), *self._once_parts(self._tape)])

        seen = np.concatenate([each.states for each in traces])
        self._scales = np.where(seen.std(axis=0) > 0, seen.std(axis=0), 1)
        held = [np.pad(each.states, ((0, steps - len(each.states)), (0, 0)), "edge") for each in traces]
        self._states = np.array(held) / self._scales
        offsets = ndtr(self._once) - ndtr(self._once[base])
        weights = 1 / np.maximum(np.linalg.norm(offsets, axis=1, keepdims=True), 1e-3)
        self._regression = _ridge(weights * offsets) * weights.T
        self._transition, self._input = self._fitted_dynamics()
        self._without_noise, self._covariances = self._effects_of_noise()

    def _effects_of_noise(self) -> tuple[np.ndarray, np.ndarray]:
        """The ``(n, steps, d)`` states less the noise's effect, and the ``(steps, d, d)`` covariance of that effect."""
        _, steps, columns = self._states.shape
        without_noise = self._states.copy()
        response = np.zeros_like(self._states[:, 0])
        covariances = np.zeros((steps, columns, columns))
        for step in range(1, steps):
            response = response @ self._transition.T + self._noise[:, step - 1] @ self._input.T
            without_noise[:, step] -= response
            carried = self._transition @ covariances[step - 1] @ self._transition.T
            covariances[step] = carried + self._input @ self._input.T
        return without_noise, covariances

    def _once_parts(self, tape: Tape) -> list[np.ndarray]:
        return [tape.sources[name][:, 0] for name in self._once_names]

    def _noise_parts(self, tape: Tape) -> list[np.ndarray]:
        """For each source, a view ``(n, steps, draws)`` of the numbers that act between x_k and x_{k+1}."""
        steps = self._lengths.max() - 1
        return [tape.sources[name][:, int(name != "sensor noise") :][:, :steps] for name in self._noise_names]

    def _fitted_dynamics(self) -> tuple[np.ndarray, np.ndarray]:
        """A and B. A is scaled down if it is unstable, so that a long horizon does not overflow."""
        was_taken = np.arange(self._noise.shape[1]) < self._lengths[:, None] - 1
        inputs = np.concatenate([self._states[:, :-1], self._noise], axis=2)[was_taken]
        slopes = _ridge(inputs - inputs.mean(axis=0)) @ self._states[:, 1:][was_taken]
        transition, noise_input = np.split(slopes.T, [len(self._scales)], axis=1)
        return transition / max(np.abs(np.linalg.eigvals(transition)).max(), 1), noise_input

    def proposal(self, score: StateScore, push: float) -> Tape:
        """The base episode's tape, changed to give the least predicted score at one step.

        Args:
            score: Judges the predicted states.
            push: The m numbers that change get a squared length of at most m + push², where m is their usual one.
        """
        length = self._lengths[self._base]
        drawn = [length * self._rng.random(_STEPS_TRIED), length ** self._rng.random(_STEPS_TRIED) - 1, [length - 1]]
        predictions = [self._prediction(step) for step in np.unique(np.concatenate(drawn).astype(int)).tolist()]
        roughly = [_minimum(each, score, push, _FIRST_ITERATIONS, self._rng)[1] for each in predictions]
        prediction = predictions[int(np.argmin(roughly))]
        return self._changed(prediction, _minimum(prediction, score, push, _ITERATIONS, self._rng)[0])

    def _prediction(self, step: int) -> _Prediction:
        without_noise = self._without_noise[self._base, step]
        variances, directions = np.linalg.eigh(self._covariances[step])
        is_moved = variances > _LEAST_VARIANCE * max(variances[-1], 1e-12)
        deviations = np.sqrt(variances[is_moved])
        whitening = directions[:, is_moved] / deviations
        state = self._states[self._base, step]
        return _Prediction(
            step=step,
            state=state * self._scales,
            once=self._once[self._base],
            coordinates=(state - without_noise) @ whitening,
            once_slopes=self._regression @ (self._without_noise[:, step] - without_noise) * self._scales,
            noise_slopes=(directions[:, is_moved] * deviations).T * self._scales,
            whitening=whitening,
        )

    def _changed(self, prediction: _Prediction, point: np.ndarray) -> Tape:
        """The base tape with the point's first numbers, and the least change of noise that gives its coordinates."""
        once, coordinates = np.split(point, [len(prediction.once)])
        adjoint = prediction.whitening @ (coordinates - prediction.coordinates)
        noise = self._noise[self._base].copy()
        for earlier in reversed(range(prediction.step)):
            noise[earlier] += adjoint @ self._input
            adjoint = adjoint @ self._transition
        tape = self._tape.take(np.array([self._base]))
        for parts, numbers in (self._once_parts(tape), once), (self._noise_parts(tape), noise):
            first = 0
            for part in parts:
                part[0] = numbers[..., first : first + part.shape[-1]]
                first += part.shape[-1]
        return tape


class _Prediction(NamedTuple):
    """x_k as a function of a *point*: the numbers that are drawn once, and then r coordinates of the noise.

    Attributes:
        step: k.
        state: ``(d,)`` the base episode's x_k.
        once: ``(m,)`` its numbers that are drawn once.
        coordinates: ``(r,)`` the effect of its noise on x_k, as independent standard normals.
        once_slopes: ``(m, d)`` against the uniforms of those numbers.
        noise_slopes: ``(r, d)`` against the coordinates.
        whitening: ``(d, r)`` from an effect on the scaled state to coordinates.
    """

    step: int
    state: np.ndarray
    once: np.ndarray
    coordinates: np.ndarray
    once_slopes: np.ndarray
    noise_slopes: np.ndarray
    whitening: np.ndarray

    def at(self, points: np.ndarray) -> np.ndarray:
        """The ``(n, d)`` states at n points."""
        once, coordinates = np.split(points, [len(self.once)], axis=1)
        of_the_start = (ndtr(once) - ndtr(self.once)) @ self.once_slopes
        return self.state + of_the_start + (coordinates - self.coordinates) @ self.noise_slopes


def _ridge(inputs: np.ndarray) -> np.ndarray:
    """The ``(p, n)`` matrix that takes targets to the slopes of a ridge regression on ``(n, p)`` inputs."""
    return np.linalg.solve(inputs.T @ inputs + _RIDGE * np.eye(inputs.shape[1]), inputs.T)


def _minimum(
    prediction: _Prediction, score: StateScore, push: float, iterations: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """The best point that the cross-entropy method finds within a radius of √(size + push²), and its value.

    Half of the first candidates lie around the base episode, at all scales, and the others fill the ball. Without
    the near ones, a small obstacle took six times as many episodes to hit.
    """
    base = np.concatenate([prediction.once, prediction.coordinates])
    radius = np.sqrt(len(base) + push**2)
    is_near = np.arange(_CANDIDATES)[:, None] % 2 == 0
    mean = is_near * base
    spread = np.where(is_near, np.geomspace(0.003, 1, _CANDIDATES)[:, None], radius / np.sqrt(max(len(base), 1)))
    for _ in range(iterations):
        points = mean + spread * rng.standard_normal((_CANDIDATES, len(base)))
        points *= radius / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), radius)
        values = np.nan_to_num(score(prediction.at(points), prediction.step), nan=np.inf)
        elite = points[np.argsort(values, kind="stable")[:_ELITE]]
        mean = elite.mean(axis=0)
        spread = elite.std(axis=0)
    return elite[0], float(values.min())
