"""The result of ``estimate_risk``."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from safegym.certification import stored
from safegym.certification.replay import Replay
from safegym.certification.rerun_arguments import recorded_arguments
from safegym.certification.rounding import percent
from safegym.certification.running.record import RunRecord
from safegym.certification.wording import env_lines, starts_text, under_lines
from safegym.errors import ArgumentError, DataError
from safegym.search.examples import RareFailure
from safegym.search.guides import GUIDE_TEXTS, Guide
from safegym.search.subsets import Level
from safegym.search.tape import Tape
from safegym.storage.archive import Format
from safegym.storage.files import PathLike
from safegym.storage.json_text import listed, read_json

FORMAT = Format("safegym risk", 1)
_PRINTED_FAILURES = 2
_FIGURES = (
    "probability",
    "low",
    "high",
    "bound",
    "confidence",
    "episodes",
    "plain_episodes",
    "plain_failures",
    "guide",
)


@dataclass(frozen=True, eq=False, repr=False)
class Risk:
    """An estimate of the probability of failure. It is never a certificate.

    A way to fail that no score leads to can be missed. Only ``bound`` holds whatever the system.

    Attributes:
        probability: The estimate; ``None`` if no failure was reached, or the levels stalled.
        low: The lower end of its interval, from independent repetitions; 0 if there is no estimate.
        high: The upper end; ``bound`` if there is no estimate.
        bound: A sound upper bound from the plain episodes alone.
        confidence: The probability that ``bound`` holds.
        episodes: All that were run.
        plain_episodes: Those that were independent and unselected.
        plain_failures: Those of them that failed or were undecided.
        guide: What led to the failures: ``"margin"``, ``"distance"``, ``"score"``, ``"safety function"`` or
            ``"extremes"``.
        levels: The estimated probability of each level's score, which is the curve towards failure.
        failures: Some failing episodes, each with what was unusual in it. ``safegym.replay`` takes them.
        run: The agent, the environment, the spec and the seed, as plain data.
        notes: Warnings and advice.
        folder: Where its file was, if it came from one.
    """

    probability: float | None
    low: float
    high: float
    bound: float
    confidence: float
    episodes: int
    plain_episodes: int
    plain_failures: int
    guide: Guide
    levels: tuple[Level, ...]
    failures: tuple[RareFailure, ...]
    run: RunRecord
    notes: tuple[str, ...] = ()
    folder: Path | None = None

    @property
    def headline(self) -> str:
        """The finding in one sentence."""
        if self.probability is None:
            return f"No estimate. With {percent(self.confidence)} confidence, the risk is at most {self.bound_text}."
        interval = f"{self.low:.2g} to {self.high:.2g}"
        return f"An episode fails with probability about {self.probability:.2g} ({interval}). This is not certified."

    @property
    def bound_text(self) -> str:
        """``bound``, rounded up to two digits."""
        unit = 10.0 ** (np.floor(np.log10(self.bound)) - 1)
        return f"{min(np.ceil(self.bound / unit) * unit, 1):.2g}"

    def rows(self) -> list[tuple[str, str]]:
        """What was measured and how, as labelled lines."""
        run = self.run
        plain = f"{self.plain_failures:,} of {self.plain_episodes:,} plain episodes failed"
        steps = f"{len(self.levels)} level{'s' * (len(self.levels) > 1)}"
        levels = f", in {steps} guided by {GUIDE_TEXTS[self.guide]}" if self.levels else ""
        stated: Any = self  # it has a certificate's `run`
        return [
            ("Success", run.claim),
            ("Agent", f"{run.agent_name}, seed {run.seed}"),
            ("Env", "; ".join(env_lines(stated))),
            ("Starts", starts_text(stated)),
            *([("Under", "; ".join(under_lines(run)))] if run.conditions else []),
            ("Episodes", f"{self.episodes:,}{levels}"),
            ("Bound", f"at most {self.bound_text} with {percent(self.confidence)} confidence: {plain}"),
        ]

    def __repr__(self) -> str:
        rows = self.rows()
        rows += [("Failure", repr(each).replace("\n", "\n" + " " * 10)) for each in self.failures[:_PRINTED_FAILURES]]
        rows += [("Note", note) for note in self.notes]
        return "\n".join([f"ESTIMATE: {self.headline}", *(f"  {label:<9} {text}" for label, text in rows)])

    def replay(self, episode: int | None = None, *, gif: PathLike | None = None, **changes: Any) -> Replay:
        """Play one of ``failures`` again. ``safegym.replay`` describes the arguments.

        Raises:
            ArgumentError: If none has that number, or a part of the run is missing.
        """
        failure = numbered(self.failures, episode)
        if self.folder is None:
            return failure.replay(gif=gif, **changes)
        return failure.replay(gif=gif, **recorded_arguments(self.run, changes, self.folder))

    def to_dict(self) -> dict[str, Any]:
        """The content of the JSON file that ``save`` writes."""
        failures = []
        for failure, data in zip(self.failures, stored.encode_failures(self.failures), strict=True):
            tape = {name: listed(values[0].astype(float)) for name, values in failure.tape.sources.items()}
            failures.append({**data, "unusual": list(failure.unusual), "tape": tape})
        figures = {name: getattr(self, name) for name in _FIGURES}
        parts = {"levels": listed(np.array(self.levels)), "notes": list(self.notes), "failures": failures}
        return {**FORMAT.stamp(), **figures, "run": asdict(self.run), **parts}

    def save(self, path: PathLike) -> None:
        """Write the estimate as versioned JSON, with the random numbers of its failures.

        Args:
            path: The file, which is replaced if it exists.

        Raises:
            SafeGymError: If the file cannot be written, or would be too large to open again.
        """
        stored.write(self.to_dict(), path)

    @staticmethod
    def load(path: PathLike) -> Risk:
        """Read an estimate.

        Args:
            path: A file that ``save`` or ``safegym risk --json`` wrote.

        Returns:
            The estimate. ``safegym.replay(risk, episode)`` repeats its failures.

        Raises:
            DataError: If the file is missing, damaged or of another kind.
            LimitError: If it is over 1 GiB.
        """
        import pydantic

        data = read_json(path, FORMAT, "risk --json")
        try:
            risk = Risk(
                **{name: data[name] for name in _FIGURES},
                levels=tuple(Level(*map(float, level)) for level in data["levels"]),
                failures=tuple(map(_decode_failure, data["failures"])),
                run=pydantic.TypeAdapter(RunRecord).validate_python(data["run"]),
                notes=tuple(data["notes"]),
            )
            repr(risk)  # whatever is damaged raises here, and not when it is printed
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, StopIteration) as error:
            raise DataError(f"{path} is damaged: {error!r:.200}. Use the file as it was written.") from error
        return replace(risk, folder=Path(path).parent)


def numbered(failures: tuple[RareFailure, ...], episode: int | None) -> RareFailure:
    """The failure with this episode number, or the first. Raises ``ArgumentError`` if there is none."""
    found = [failure for failure in failures if episode in (None, failure.episode)]
    if not found:
        kept = ", ".join(str(failure.episode) for failure in failures[:20]) or "none"
        raise ArgumentError(f"Only the failures that were kept can be repeated, and their episodes are: {kept}.")
    return found[0]


def _decode_failure(data: dict[str, Any]) -> RareFailure:
    tape = Tape(1, {name: np.array([values], np.float32) for name, values in data["tape"].items()})
    failure = stored.decode_failure({key: value for key, value in data.items() if key not in ("tape", "unusual")})
    return RareFailure(**vars(failure), unusual=tuple(data["unusual"]), tape=tape)
