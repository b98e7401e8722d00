"""A certificate's episodes as a table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars

from safegym.certification.estimate import Evidence
from safegym.certification.running.tally import KEPT_STARTS, Details
from safegym.rollouts.sources.description import show
from safegym.specs import Outcome


def episode_table(evidence: Evidence, details: Sequence[Details]) -> polars.DataFrame:
    """Build the table of ``Certificate.table``.

    Args:
        evidence: The starts and outcomes of the first episodes.
        details: Their lengths, reasons, returns and margins, block by block.

    Returns:
        A row for each episode. A column of the start that shares a name with another gets the prefix ``start_``,
        and such a parameter ``vary_``.
    """
    count = len(evidence.outcomes)
    known = sum(len(part.steps) for part in details)
    # A checkpoint of version 1 holds no details of its episodes.
    missing = Details(*(np.full(count - known, None) for _ in Details._fields))
    steps, reasons, returns, margins = (np.concatenate(parts).tolist() for parts in zip(missing, *details, strict=True))
    outcome_names = np.array([outcome.name.lower() for outcome in Outcome])
    columns = {
        "episode": polars.Series(np.arange(count)),
        "outcome": polars.Series(outcome_names[evidence.outcomes]),
        "step": polars.Series(steps, dtype=polars.Int64),
        "reason": polars.Series(reasons, dtype=polars.String),
        "return": polars.Series(returns, dtype=polars.Float64),
        "margin": polars.Series(margins, dtype=polars.Float64).fill_nan(None),
    }
    parameters = {} if evidence.parameters is None else evidence.parameters.values()
    start_names = evidence.layout.column_names()[: evidence.layout.size - len(parameters)]
    for name, values in zip(start_names, evidence.starts.T, strict=False):
        columns[f"start_{name}" if name in columns else name] = polars.Series(np.ascontiguousarray(values))
    for name, values in parameters.items():
        columns[f"vary_{name}" if name in columns else name] = parameter_series(name, values.tolist())
    return polars.DataFrame(columns).head(KEPT_STARTS)


def parameter_series(key: str, values: list[Any]) -> polars.Series:
    """A parameter's values as a column: of numbers, booleans or strings if all are such, and else of their text."""
    kinds = set(map(type, values))
    if kinds <= {int, float} or kinds in ({bool}, {str}):
        return polars.Series(values, strict=False)
    distinct = {id(value): value for value in values}
    texts = {identity: show(key, value) for identity, value in distinct.items()}
    return polars.Series([texts[id(value)] for value in values])
