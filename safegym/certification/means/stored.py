"""A bound on a mean as JSON."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Any

from safegym.certification.means.question import Question, verdict_of
from safegym.certification.means.result import MeanBoundData
from safegym.errors import DataError
from safegym.storage.archive import Format
from safegym.storage.files import PathLike
from safegym.storage.json_text import read_json

FORMAT = Format("safegym mean bound", 3)
_NEW_IN_VERSION_2 = ("at_least", "tail", "tail_mean", "horizon", "minimum", "maximum", "histogram", "run")


def encode(bound: MeanBoundData) -> dict[str, Any]:
    """The bound as JSON data. Strict JSON has no NaN, so a mean of no episodes is ``None``."""
    return {**FORMAT.stamp(), **asdict(bound), "mean": None if math.isnan(bound.mean) else bound.mean}


def read(path: PathLike) -> MeanBoundData:
    """The bound in a file of any version.

    Raises:
        DataError: If the file is of another kind, is damaged, or has a verdict that its bounds do not give.
        LimitError: If it is over 1 GiB.
    """
    import pydantic

    data = read_json(path, FORMAT, "certify-mean --json")
    if data["version"] == 1:
        data |= dict.fromkeys(_NEW_IN_VERSION_2)
    if data.get("mean") is None:
        data["mean"] = math.nan
    try:
        bound = pydantic.TypeAdapter(MeanBoundData).validate_python(data)
        _check(bound)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise DataError(f"{path} is damaged at {where}: {fault['msg']}. Use the file as it was written.") from error
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} is damaged: {error!r}. Use the file as it was written.") from error
    return bound


def _check(bound: MeanBoundData) -> None:
    """Raise a ``ValueError`` if the fields contradict each other."""
    if not (math.isfinite(bound.lower) and math.isfinite(bound.upper) and 0 < bound.confidence < 1):
        raise ValueError("a bound or the confidence is impossible")
    if not 0 <= bound.undecided <= bound.episodes:
        raise ValueError("the counts of episodes are impossible")
    if bound.verdict != verdict_of(bound.lower, bound.upper, at_least=bound.at_least, budget=bound.budget):
        raise ValueError("the verdict does not follow from the bounds")
    if bound.histogram is not None and len(bound.histogram.edges) != len(bound.histogram.counts) + 1:
        raise ValueError("the histogram's edges do not fit its counts")
    if bound.run is not None and not (bound.run.agent_name and bound.run.env["name"]):
        raise ValueError("the agent or the environment has no name")
    if bound.run is not None or bound.tail is not None:
        Question.of(
            minimum=bound.minimum, maximum=bound.maximum, at_least=bound.at_least, budget=bound.budget, tail=bound.tail
        )
