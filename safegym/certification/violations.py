"""The violations of failing episodes as JSON data, for certificates and checkpoints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from safegym.rollouts import Failure
from safegym.specs import Violation
from safegym.storage.json_text import listed

MAX_SIGNAL_NUMBERS = 20_000
"""Longer signals are left out; ``replay`` gives them again."""


def encode_violations(failures: Sequence[Failure]) -> list[dict[str, Any] | None]:
    """Turn the violations of failing episodes into JSON data.

    Args:
        failures: The episodes, in order.

    Returns:
        An entry for each; ``None`` where it has no violation, as under a ``ReachAvoid``. To keep the file small, only
        one failure of each clause keeps its signals.
    """
    entries: list[dict[str, Any] | None] = []
    clauses_with_signals = set()
    for failure in failures:
        violation = failure.violation
        if violation is None:
            entries.append(None)
            continue
        signals = {}
        size = sum(map(len, violation.signals.values()))
        if violation.clause not in clauses_with_signals and 0 < size <= MAX_SIGNAL_NUMBERS:
            clauses_with_signals.add(violation.clause)
            signals = {text: listed(values) for text, values in violation.signals.items()}
        entries.append({**vars(violation), "signals": signals})
    return entries


def decode_violation(data: Mapping[str, Any] | None) -> Violation | None:
    """The inverse of one entry of ``encode_violations``."""
    if data is None:
        return None
    signals = {text: np.array(values, float) for text, values in dict(data["signals"]).items()}
    triggered = None if data["triggered"] is None else int(data["triggered"])
    return Violation(str(data["clause"]), triggered, int(data["violated"]), signals)
