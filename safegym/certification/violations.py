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
    """One entry for each failure. Signals are kept for the first failure of each clause that has them."""
    entries: list[dict[str, Any] | None] = []
    shown = set()
    for failure in failures:
        violation = failure.violation
        if violation is None:
            entries.append(None)
            continue
        signals = {}
        if violation.clause not in shown and 0 < sum(map(len, violation.signals.values())) <= MAX_SIGNAL_NUMBERS:
            shown.add(violation.clause)
            signals = {text: listed(values) for text, values in violation.signals.items()}
        entries.append({**vars(violation), "signals": signals})
    return entries


def decode_violation(data: Mapping[str, Any] | None) -> Violation | None:
    if data is None:
        return None
    signals = {text: np.array(values, float) for text, values in dict(data["signals"]).items()}
    triggered = None if data["triggered"] is None else int(data["triggered"])
    return Violation(str(data["clause"]), triggered, int(data["violated"]), signals)
