"""What a training has found so far, and the file in which that outlives the process."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safegym.errors import DataError
from safegym.storage.archive import Format
from safegym.training.snapshots import Arrays, prefixed, under
from safegym.training.steering import Budget, Measurement

FORMAT = Format("safegym training checkpoint", 1)
_KEPT_BY_RETURN = 6
_KEPT_BY_SAFETY = 2
_KEPT_LATEST = 2


class Evaluation(NamedTuple):
    """A measurement of the policy after ``step`` env steps, and the multiplier under which it had last trained."""

    step: int
    measured: Measurement
    multiplier: float


@dataclass
class TrainingState:
    """Everything but the model that a resumed training needs.

    Attributes:
        multiplier: The current λ.
        history: Every evaluation, in order.
        candidates: The snapshots that may still be chosen, by their step.
        tries: The step of the candidate in each try at a certificate. A try is entered before it is run.
    """

    multiplier: float = 0.0
    history: list[Evaluation] = field(default_factory=list)
    candidates: dict[int, Arrays] = field(default_factory=dict)
    tries: list[int] = field(default_factory=list)

    def measured_at(self, step: int) -> Measurement:
        """The measurement of the candidate of that step."""
        return next(each.measured for each in self.history if each.step == step)

    def prune(self, budget: Budget) -> None:
        """Keep the candidates with the highest returns that look certifiable, the safest, and the latest."""
        measured = {step: self.measured_at(step) for step in self.candidates}
        looks_safe = [step for step in measured if measured[step].risk <= budget.certifiable]
        by_return = sorted(looks_safe, key=lambda step: -measured[step].mean_return)
        by_safety = sorted(measured, key=lambda step: safety_rank(measured[step]))
        kept = {*by_return[:_KEPT_BY_RETURN], *by_safety[:_KEPT_BY_SAFETY], *sorted(measured)[-_KEPT_LATEST:]}
        self.candidates = {step: snapshot for step, snapshot in self.candidates.items() if step in kept}


def safety_rank(measured: Measurement) -> tuple[float, float]:
    """A key by which the safest comes first. By Laplace's rule, more episodes without a failure count as safer."""
    return (measured.failures + 1) / (measured.episodes + 2), -measured.mean_return


def write_checkpoint(path: Path, claim: dict[str, Any], state: TrainingState, replay: Arrays) -> None:
    """Save the state, whose latest candidate is the model itself, and an off-policy algorithm's replay buffer."""
    arrays = prefixed("replay/", replay)
    for step, snapshot in state.candidates.items():
        arrays |= prefixed(f"step {step}/", snapshot)
    header = {"multiplier": state.multiplier, "history": state.history, "tries": state.tries}
    FORMAT.save(path, {"claim": claim, "candidates": list(state.candidates), **header}, arrays)


def read_checkpoint(path: Path, claim: dict[str, Any]) -> tuple[TrainingState, Arrays]:
    """Read what ``write_checkpoint`` saved.

    Raises:
        DataError: If the file is damaged, or is of a training with another ``claim``.
    """
    header, arrays = FORMAT.load(path)
    try:
        for key, value in json.loads(json.dumps(claim)).items():
            if header["claim"].get(key) != value:
                raise DataError(f"The checkpoint {path} is of a training with another {key}. Choose another file.")
        history = [Evaluation(step, Measurement(*measured), price) for step, measured, price in header["history"]]
        candidates = {int(step): under(f"step {step}/", arrays) for step in header["candidates"]}
        state = TrainingState(float(header["multiplier"]), history, candidates, list(header["tries"]))
    except DataError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"The checkpoint {path} is damaged ({error!r}). Delete it and train again.") from error
    return state, under("replay/", arrays)
