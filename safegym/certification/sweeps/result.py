"""The result of ``sweep``."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from safegym.certification import stored
from safegym.certification.certificate import Certificate
from safegym.certification.rounding import at_least, at_most, percent
from safegym.certification.running.plan import Verdict
from safegym.certification.wording import untested_lines
from safegym.errors import DataError
from safegym.rollouts.operating.conditions import condition_lines
from safegym.rollouts.operating.distributions import storable
from safegym.rollouts.sources.description import show
from safegym.storage.archive import Format
from safegym.storage.files import PathLike
from safegym.storage.json_text import read_json

if TYPE_CHECKING:
    import polars

FORMAT = Format("safegym sweep", 1)
_RESULT_COLUMNS = ("lower", "upper", "verdict", "episodes")
_PRINTED_POINTS = 40


def grid_points(over: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """Every combination of the values, with the last parameter changing fastest."""
    return [dict(zip(over, values, strict=True)) for values in itertools.product(*over.values())]


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """Bounds at each point of a grid. All of them, lower and upper, hold together at ``confidence``.

    They say nothing of the values between the points. A sweep is false unless every point is certified, or there is no
    threshold.

    Attributes:
        over: The values of each parameter, in the order in which they were given.
        certificates: That of each of ``points``. Each has a higher confidence of its own.
        confidence: The probability that no bound is wrong.
        threshold: The probability of success that the verdicts are about.
    """

    over: Mapping[str, list[Any]]
    certificates: tuple[Certificate, ...]
    confidence: float
    threshold: float | None

    @property
    def points(self) -> list[dict[str, Any]]:
        """The parameters of each point that was run. The last parameter changes fastest."""
        return grid_points(self.over)[: len(self.certificates)]

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C ended it. The last certificate is then of fewer episodes, and later points have none."""
        return self.certificates[-1].stopped == "interrupted"

    @property
    def verdict(self) -> Verdict | None:
        """``"certified"`` if every point is, ``"refuted"`` if any is, and otherwise ``"inconclusive"``."""
        verdicts = {cert.verdict for cert in self.certificates}
        if self.threshold is None:
            return None
        if "refuted" in verdicts:
            return "refuted"
        return "certified" if verdicts == {"certified"} and not self.interrupted else "inconclusive"

    @property
    def holds_up_to(self) -> Any:
        """The last value of the unbroken run of certified points from the first.

        It is ``None`` if the first point is not certified, or if there are several parameters.
        """
        certified = sum(1 for _ in itertools.takewhile(lambda cert: cert.certified, self.certificates))
        values, *others = self.over.values()
        return values[certified - 1] if certified and not others else None

    def __bool__(self) -> bool:
        return self.verdict in ("certified", None)

    def table(self) -> polars.DataFrame:
        """A row for each point: its parameters, ``lower``, ``upper``, ``verdict`` and ``episodes``.

        A parameter that has one of those names gets the prefix ``vary_``.
        """
        import polars

        from safegym.certification.table import parameter_series

        points = self.points
        columns = {}
        for key in self.over:
            name = f"vary_{key}" if key in _RESULT_COLUMNS else key
            columns[name] = parameter_series(key, [point[key] for point in points])
        for name in _RESULT_COLUMNS:
            columns[name] = polars.Series([getattr(cert, name) for cert in self.certificates])
        return polars.DataFrame(columns)

    @property
    def headline(self) -> str:
        """The finding in one sentence."""
        level = f"With {percent(self.confidence)} confidence"
        count = len(self.certificates)
        if self.threshold is None:
            least = min(cert.lower for cert in self.certificates)
            return f"{level}, success is at least {at_least(least)} at each of {count:,} points."
        certified = sum(cert.certified for cert in self.certificates)
        claim = f"{level}, success is at least {self.threshold} at"
        if self.holds_up_to is not None:
            [key] = self.over
            return f"{claim} each listed value of {key} up to {show(key, self.holds_up_to)}."
        if certified:
            return f"{claim} {certified:,} of {count:,} points."
        return f"None of the {count:,} points is certified at {self.threshold}."

    @property
    def other_conditions(self) -> list[str]:
        """A phrase for each operating condition that all the points share."""
        conditions = dict(self.certificates[0].run.conditions or {})
        conditions["vary"] = {key: each for key, each in conditions["vary"].items() if key not in self.over}
        return condition_lines(conditions)

    @property
    def notes(self) -> list[str]:
        """The warnings and the advice of the points, each once."""
        found = []
        for point, cert in zip(self.points, self.certificates, strict=True):
            place = ", ".join(f"{key} = {show(key, value)}" for key, value in point.items())
            own = [*cert.notes, *(f"{line}." for line in untested_lines(cert))]
            own += [f"All {cert.episodes:,} episodes were the same episode."] if cert.identical else []
            found += [(note, place) for note in own]
        places: dict[str, list[str]] = {}
        for note, place in found:
            places.setdefault(note, []).append(place)
        return [f"At {where[0]}: {note}" if len(where) == 1 else note for note, where in places.items()]

    def rows(self) -> list[list[str]]:
        """``table`` as text, with the headings first. The bounds are rounded outwards."""
        rows = [[*self.over, *_RESULT_COLUMNS]]
        for point, cert in zip(self.points, self.certificates, strict=True):
            values = [show(key, value) for key, value in point.items()]
            bounds = [at_least(cert.lower, self.threshold), at_most(cert.upper, self.threshold)]
            rows.append([*values, *bounds, cert.verdict or "", f"{cert.episodes:,}"])
        return rows

    def __repr__(self) -> str:
        run = self.certificates[0].run
        rows = self.rows()[: _PRINTED_POINTS + 1]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"SWEEP: {self.headline}", f"  Success   {run.claim}"]
        lines.append(f"  Agent     {run.agent_name} on {run.env['name']}, seed {run.seed}")
        lines += [f"  Under     {line}" for line in self.other_conditions]
        lines += ["  " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
        if (hidden := len(self.certificates) - _PRINTED_POINTS) > 0:
            lines.append(f"  and {hidden:,} more points, which table() has")
        lines.append("  All the bounds hold together. They are about the listed values, and not those between them.")
        return "\n".join([*lines, *(f"  Note      {note}" for note in self.notes[:_PRINTED_POINTS])])

    def to_dict(self) -> dict[str, Any]:
        """The content of the JSON file that ``save`` writes. Of each point's failures, it keeps the first."""
        over = {key: [storable(key, value) for value in values] for key, values in self.over.items()}
        points = []
        for point, cert in zip(grid_points(over), self.certificates, strict=False):
            brief = replace(cert, counterexamples=cert.counterexamples[:1], margins=np.empty(0))
            points.append({"parameters": point, **brief.to_dict()})
        holds_up_to = storable(next(iter(over)), self.holds_up_to)
        summary = {"verdict": self.verdict, "holds_up_to": holds_up_to, "confidence": self.confidence}
        return {**FORMAT.stamp(), **summary, "threshold": self.threshold, "over": over, "points": points}

    def save(self, path: PathLike) -> None:
        """Write the sweep as versioned JSON.

        Args:
            path: The file, which is replaced if it exists.

        Raises:
            SafeGymError: If the file cannot be written, or would be too large to open again.
        """
        stored.write(self.to_dict(), path)

    @staticmethod
    def load(path: PathLike) -> Sweep:
        """Read a sweep.

        Args:
            path: A file that ``save`` or ``safegym sweep --json`` wrote.

        Returns:
            The sweep. ``verify`` and ``replay`` take each of its ``certificates``.

        Raises:
            DataError: If the file is missing, damaged or of another kind.
            LimitError: If it is over 1 GiB.
        """
        data = read_json(path, FORMAT, "sweep --json")
        try:
            certificates = tuple(stored.decode(point, path, Certificate) for point in data["points"])
            over = {key: list(values) for key, values in data["over"].items()}
            result = Sweep(over, certificates, float(data["confidence"]), certificates[0].threshold)
            repr(result)  # whatever does not fit together raises here, and not when it is printed
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise DataError(f"{path} is damaged: {error!r}. Use the file as it was written.") from error
        return result
