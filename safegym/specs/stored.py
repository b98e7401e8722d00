"""A spec of either kind from its JSON data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from safegym.frames import Layout
from safegym.specs.parameter_columns import IgnoringParameters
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
    if "state_layout" in data:
        on_states = decode_spec({key: value for key, value in data.items() if key != "state_layout"})
        return IgnoringParameters(on_states, Layout.decode(data["state_layout"]))
    return Spec.decode(data) if "formula" in data else ReachAvoid.decode(data)
