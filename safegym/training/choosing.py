"""Chooses among the checkpoints of a training, and certifies them in turn with one shared alpha."""

from __future__ import annotations

from collections.abc import Callable

from safegym.certification.certificate import Certificate
from safegym.training import snapshots
from safegym.training.progress import safety_rank
from safegym.training.steering import Measurement, measure
from safegym.training.trainer import Trainer

_MOST_TRIES = 3
"""In one call. The last is always of the safest checkpoint."""
_SELECTION_SHARE = 1 / 8
_SELECTION_FAILURES = 50
"""A checkpoint is measured again with enough episodes to expect this many failures at the aim, but with at most
``_SELECTION_SHARE`` of those that a try may take."""
_ENOUGH_CONFIRMED = 2


def try_alpha(alpha: float, number: int) -> float:
    """The alpha of try 1, 2, 3, ...: alpha / (k (k + 1)). These sum to alpha, however many there are."""
    return alpha / (number * (number + 1))


def certify_best(trainer: Trainer, certify: Callable[[int, int], Certificate]) -> tuple[int, Certificate]:
    """Certify the checkpoint with the highest return that looks safe enough, and then safer ones until one passes.

    Args:
        trainer: That of the finished training. Its model ends as the checkpoint that is returned.
        certify: Certifies the model as it is, given the number of the try and the most episodes.

    Returns:
        The step of the checkpoint, and its certificate. If none is certified, those of the safest.
    """
    state = trainer.state
    tried = {}
    for step in _order_of_tries(trainer):
        snapshots.restore(trainer.model, state.candidates[step])
        # Where the seed fixes the episodes, a try that is run again is the same test, and needs no further alpha.
        if step not in state.tries or not trainer.job.schedule.repeatable or trainer.job.schedule.in_sequence:
            state.tries.append(step)
            trainer.save()
        number = len(state.tries) - state.tries[::-1].index(step)
        tried[step] = cert = certify(number, trainer.budget.episodes)
        if cert.certified or cert.stopped == "interrupted":
            return step, cert
    safest = max(tried, key=lambda step: (tried[step].successes + 1) / (tried[step].episodes + 2))
    snapshots.restore(trainer.model, state.candidates[safest])
    return safest, tried[safest]


def _order_of_tries(trainer: Trainer) -> list[int]:
    """The steps of the checkpoints to try.

    A checkpoint was kept because its measurement looked good, so that measurement is too kind. Fresh episodes decide.
    """
    state = trainer.state
    budget = trainer.budget
    episodes = max(int(min(_SELECTION_SHARE * budget.episodes, _SELECTION_FAILURES / budget.aim)), 1)
    too_many = int(budget.allowed * episodes) + 1
    fresh: dict[int, Measurement] = {}
    confirmed: list[int] = []
    for step in sorted(state.candidates, key=lambda step: -state.measured_at(step).mean_return):
        if len(confirmed) == _ENOUGH_CONFIRMED or state.measured_at(step).risk > 2 * budget.allowed:
            continue
        snapshots.restore(trainer.model, state.candidates[step])
        # All share one stream, so that their returns are compared from the same starts.
        fresh[step] = measure(
            trainer.job, trainer.freeze(), "selection", trainer.length, episodes=episodes, failures=too_many
        )
        if fresh[step].risk <= budget.certifiable:
            confirmed.append(step)
    confirmed.sort(key=lambda step: -fresh[step].mean_return)
    pooled = {step: state.measured_at(step).plus(fresh.get(step, Measurement())) for step in state.candidates}
    safest = min(pooled, key=lambda step: safety_rank(pooled[step]))
    return list(dict.fromkeys([*confirmed[: _MOST_TRIES - 1], safest]))
