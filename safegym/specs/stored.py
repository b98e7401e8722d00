"""A spec of either kind from its JSON data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from safegym.specs.reach_avoid import ReachAvoid
from safegym.specs.specification import Specification
from safegym.specs.temporal.spec import Spec


def decode_spec(data: Mapping[str, Any]) -> Specification:
    """Rebuild a spec from a file.

    Args:
        data: The JSON data of ``Specification.encode``.

    Returns:
        A ``Spec`` or a ``ReachAvoid``.

    Raises:
        SpecError: If the data is not a valid spec, or names a Python function, which no file can hold.
    """
    return Spec.decode(data) if "formula" in data else ReachAvoid.decode(data)
