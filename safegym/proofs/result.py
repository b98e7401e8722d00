"""The result of ``prove``."""

from __future__ import annotations

import base64
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from safegym.certification import stored
from safegym.certification.rounding import at_least, at_most
from safegym.certification.running.record import RunRecord
from safegym.errors import ArgumentError, DataError
from safegym.proofs.bounds import StartBounds, success_bounds
from safegym.proofs.grid.cells import Grid
from safegym.proofs.starts import StartBoxes
from safegym.storage.archive import Format
from safegym.storage.files import PathLike
from safegym.storage.json_text import read_json

FORMAT = Format("safegym proof", 1)
_FIGURES = ("threshold", "lower", "upper", "seconds", "rounds", "cells", "ending")
_NOTES = {
    "time": "The time ran out. More seconds give finer grids, and so do fewer starts or a shorter horizon.",
    "memory": "The grids reached their limit of memory. Fewer starts or a shorter horizon give finer ones.",
    "interrupted": "It was interrupted. The bounds so far hold.",
}


@dataclass(frozen=True, eq=False, repr=False)
class Proof:
    """Bounds on the probability of success that hold for every start, given the equations. It is true if proved.

    Attributes:
        lower: Every start succeeds with at least this probability.
        upper: ``worst_start`` succeeds with at most this probability.
        worst_start: ``(d,)`` the start with the least upper bound that was found.
        threshold: The probability to prove, if one was given.
        start_bounds: The bounds of each cell of starts, which ``bounds`` reads.
        names: Of the state's columns.
        seconds: The time that it took.
        rounds: How often the recursion ran.
        cells: Those of all the steps, in the round that gave the bounds.
        ending: Why it stopped: ``"answered"``, ``"time"``, ``"memory"`` or ``"interrupted"``.
        run: The agent, the system and the spec, as plain data.
    """

    lower: float
    upper: float
    worst_start: np.ndarray
    threshold: float | None
    start_bounds: StartBounds
    names: tuple[str, ...]
    seconds: float
    rounds: int
    cells: int
    ending: str
    run: RunRecord

    @property
    def verdict(self) -> Literal["proved", "refuted", "inconclusive"] | None:
        """``"proved"`` if every start meets the threshold, ``"refuted"`` if ``worst_start`` does not."""
        if self.threshold is None:
            return None
        return (
            "proved" if self.lower >= self.threshold else "refuted" if self.upper < self.threshold else "inconclusive"
        )

    def __bool__(self) -> bool:
        return self.verdict == "proved"

    @property
    def mean_gap(self) -> float:
        """The distance between a start's two bounds, on average over the starts."""
        return self.start_bounds.mean_gap

    def bounds(self, states: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Bound the probability of success from each state.

        Args:
            states: ``(n, d)``, or one state ``(d,)``.

        Returns:
            ``(n,)`` lower bounds and ``(n,)`` upper bounds. Outside the starts they may be just 0 and 1.

        Raises:
            ArgumentError: If the states have another number of columns.
        """
        lower, upper = success_bounds(self._risks(states))
        is_worst = (self._rows(states) == self.worst_start).all(axis=1)
        return lower, np.where(is_worst, np.minimum(upper, self.upper), upper)

    def risk_bounds(self, states: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """As ``bounds``, for the probability of failure, which keeps its digits however small it is."""
        lower, upper = self._risks(states)
        return lower, upper

    def _risks(self, states: ArrayLike) -> np.ndarray:
        return self.start_bounds.at(self._rows(states))

    def _rows(self, states: ArrayLike) -> np.ndarray:
        size = len(self.worst_start)
        rows = np.asarray(states, float)
        rows = rows.reshape(-1, 1) if size == 1 and rows.ndim < 2 else np.atleast_2d(rows)
        if rows.ndim != 2 or rows.shape[1] != size:
            raise ArgumentError(f"The states have the shape {np.shape(states)}. Give (n, {size}), or one state.")
        return rows

    @property
    def headline(self) -> str:
        """The finding in one sentence."""
        lower = at_least(self.lower, self.threshold)
        upper = at_most(self.upper, self.threshold)
        if self.verdict == "proved":
            return f"From every start, the agent succeeds with probability at least {self.threshold}."
        if self.verdict == "refuted":
            start = self.worst_start.tolist()
            return f"From {start}, the agent succeeds with probability at most {upper}, below {self.threshold}."
        open_question = "" if self.threshold is None else f", which leaves {self.threshold} open"
        return f"From its worst start, the agent succeeds with probability {lower} to {upper}{open_question}."

    @property
    def notes(self) -> tuple[str, ...]:
        """Why the bounds are not tighter, where that matters."""
        matters = self.verdict == "inconclusive" or self.ending == "interrupted"
        return (_NOTES[self.ending],) if matters and self.ending in _NOTES else ()

    def rows(self) -> list[tuple[str, str]]:
        """What was proved and how, as labelled lines."""
        worst = f"{at_least(self.lower, self.threshold)} to {at_most(self.upper, self.threshold)}"
        return [
            ("Success", self.run.claim),
            ("Agent", self.run.agent_name),
            ("System", self.run.env["layers"][0]),
            ("Starts", str(self.start_bounds.starts)),
            ("Worst", f"{worst}; the upper bound is that of {self.worst_start.tolist()}"),
            ("Gap", f"{self.mean_gap:.2g} between a start's bounds, on average"),
            ("Work", f"{self.rounds} rounds, up to {self.cells:,} cells, {self.seconds:.1f} s"),
        ]

    def __repr__(self) -> str:
        rows = [*self.rows(), *(("Note", note) for note in self.notes)]
        head = f"{(self.verdict or 'bounds').upper()}: {self.headline}"
        return "\n".join([head, *(f"  {label:<9} {text}" for label, text in rows)])

    def to_dict(self) -> dict[str, Any]:
        """The content of the JSON file that ``save`` writes."""
        bounds = self.start_bounds
        return {
            **FORMAT.stamp(),
            "verdict": self.verdict,
            **{name: getattr(self, name) for name in _FIGURES},
            "mean_gap": self.mean_gap,
            "worst_start": self.worst_start.tolist(),
            "names": list(self.names),
            "run": asdict(self.run),
            "starts": [bounds.starts.low.tolist(), bounds.starts.high.tolist()],
            "edges": [edges.tolist() for edges in bounds.grid.edges],
            "risks": _encoded(bounds.risks),
            "planes": None if bounds.planes is None else _encoded(bounds.planes),
        }

    def save(self, path: PathLike) -> None:
        """Write the proof as versioned JSON, with the bounds of every cell of starts.

        Args:
            path: The file, which is replaced if it exists.

        Raises:
            SafeGymError: If the file cannot be written.
        """
        stored.write(self.to_dict(), path)

    @staticmethod
    def load(path: PathLike) -> Proof:
        """Read a proof. The file records a result: to check that, call ``prove`` again.

        Args:
            path: A file that ``save`` or ``safegym prove --json`` wrote.

        Raises:
            DataError: If the file is missing, damaged or of another kind.
            LimitError: If it is over 1 GiB.
        """
        import pydantic

        data = read_json(path, FORMAT, "prove --json")
        try:
            grid = Grid(tuple(np.array(edges, float) for edges in data["edges"]))
            risks = _decoded(data["risks"], (2, *grid.shape))
            planes = data["planes"] and _decoded(data["planes"], (2, risks.ndim, *grid.shape))
            proof = Proof(
                **{name: data[name] for name in _FIGURES},
                worst_start=np.array(data["worst_start"], float).reshape(len(grid.shape)),
                start_bounds=StartBounds(StartBoxes(*np.array(data["starts"], float)), grid, risks, planes),
                names=tuple(data["names"]),
                run=pydantic.TypeAdapter(RunRecord).validate_python(data["run"]),
            )
            repr(proof)  # whatever is damaged raises here, and not when it is printed
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, ArithmeticError, StopIteration) as error:
            raise DataError(f"{path} is damaged: {error!r:.200}. Use the file as it was written.") from error
        return proof


def _encoded(array: np.ndarray) -> str:
    return base64.b64encode(array.astype("<f4").tobytes()).decode()


def _decoded(text: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(shape)
