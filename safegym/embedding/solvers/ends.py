"""From the members' answers to an interval."""

from __future__ import annotations

import numpy as np

from safegym.embedding.safety import SUCCESS

SPREADS = 2.0


def ends(shares: np.ndarray, steps: int, rows: int, slack: np.ndarray | float) -> np.ndarray:
    """``(2, n)`` ends from ``(MEMBERS, 3, n)`` shares, over ``steps`` steps of a model fitted to ``rows`` rows.

    ``slack`` is the solver's own error. No member knows of an event that the log never shows. One that comes once in
    ``rows`` steps could well be absent, so the low end also allows for it at every step.
    """
    sure, possible = shares[:, SUCCESS], shares.sum(axis=1)
    spread = [np.sqrt(((each[1:] - each[0]) ** 2).mean(axis=0)) for each in (sure, possible)]
    unseen = sure[0] * (1 - (1 - 1 / rows) ** steps)
    low = sure[0] - np.sqrt((SPREADS * spread[0]) ** 2 + slack**2 + unseen**2)
    return np.array([low, possible[0] + np.hypot(SPREADS * spread[1], slack)])
