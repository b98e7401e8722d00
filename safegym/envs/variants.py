"""One system under other constants in each episode of a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from safegym.envs.system import Step, System, make_system
from safegym.errors import EnvError
from safegym.frames import Layout

Remade = dict[tuple[Any, ...], System]
_KEPT_SYSTEMS = 256


class Variants:
    """Steps n episodes like a ``System``, each under its own constants.

    The system takes its ``batched_constants`` as columns. For the others, the episodes are grouped by their values,
    and each group has a system of its own.

    Args:
        systems: The system of each group.
        groups: ``(n,)`` the group of each episode.
        columns: ``(n, 1)`` floats for each batched constant that varies.
    """

    def __init__(self, systems: list[System], groups: np.ndarray, columns: Mapping[str, np.ndarray]) -> None:
        self._systems = systems
        self._groups = groups
        self._columns = columns
        self._parts: list[tuple[Any, System]] = []
        for group in range(len(systems)):
            rows = slice(None) if len(systems) == 1 else np.flatnonzero(groups == group)
            if len(groups[rows]):
                own_columns = {name: column[rows] for name, column in columns.items()}
                self._parts.append((rows, systems[group].with_columns(own_columns) if columns else systems[group]))

    @classmethod
    def of(cls, system: System, values: Mapping[str, np.ndarray], remade: Remade) -> Variants:
        """Vary a registered system.

        Args:
            system: It supplies the constants that do not vary.
            values: ``(n,)`` values of each constant that does.
            remade: The systems of earlier batches, which is updated.

        Raises:
            EnvError: If a value is out of range, or changes the shape of a space.
        """
        is_batched = {name: name in system.batched_constants and each.dtype != object for name, each in values.items()}
        columns = {name: each[:, None].astype(float) for name, each in values.items() if is_batched[name]}
        others = {name: each for name, each in values.items() if not is_batched[name]}
        if not others:
            return cls([system], np.zeros(len(next(iter(columns.values()))), int), columns)
        # An object is known by its identity. The distribution that it came from keeps it alive.
        labels = [list(map(id, each)) if each.dtype == object else each.tolist() for each in others.values()]
        first_rows: dict[tuple[Any, ...], int] = {}
        first_row_of_group = [first_rows.setdefault(label, row) for row, label in enumerate(zip(*labels, strict=True))]
        if len(remade) > _KEPT_SYSTEMS:
            remade.clear()
        systems = []
        for label, row in first_rows.items():
            key = (*others, *label)
            if key not in remade:
                remade[key] = _remake(system, {name: each[row : row + 1].tolist()[0] for name, each in others.items()})
            systems.append(remade[key])
        return cls(systems, np.searchsorted(list(first_rows.values()), first_row_of_group), columns)

    def take(self, rows: np.ndarray) -> Variants:
        """The variants of the episodes at these ``(k,)`` indices."""
        return Variants(self._systems, self._groups[rows], {name: each[rows] for name, each in self._columns.items()})

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """As ``System.starts``, for ``count`` equal to n."""
        return self._gather(lambda rows, system: system.starts(len(self._groups[rows]), rng))

    def start_info(self, states: np.ndarray) -> dict[str, np.ndarray]:
        """As ``System.start_info``."""
        return self._gather(lambda rows, system: system.start_info(states[rows]))

    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Step:
        """As ``System.step``."""
        return self._gather(lambda rows, system: system.step(states[rows], actions[rows], rng))

    def _gather(self, call: Callable[[Any, System], Any]) -> Any:
        """Call each group's system, and put the results back in the order of the episodes."""
        results = [call(rows, system) for rows, system in self._parts]
        if len(results) == 1:
            return results[0]
        return _merged(results, np.argsort(np.concatenate([rows for rows, _ in self._parts]), kind="stable"))


def _merged(parts: list[Any], order: np.ndarray) -> Any:
    if isinstance(parts[0], Step):
        return Step(*(_merged(list(fields), order) for fields in zip(*parts, strict=True)))
    if isinstance(parts[0], dict):
        return {key: _merged([part[key] for part in parts], order) for key in parts[0]}
    return np.concatenate(parts)[order]


def _remake(system: System, changes: dict[str, Any]) -> System:
    remade = make_system(system.entry.id, **{**system.constants, **changes})
    require_same_shapes(remade, Layout.of(system.observation_space), Layout.of(system.action_space), changes)
    return remade


def require_same_shapes(env: Any, layout: Layout, action_layout: Layout, changes: Mapping[str, Any]) -> None:
    """Raise ``EnvError`` if the ``changes`` with which ``env`` was made gave it spaces that one agent cannot serve."""
    if (
        Layout.of(env.observation_space).fields != layout.fields
        or Layout.of(env.action_space).fields != action_layout.fields
    ):
        raise EnvError(
            f"With {changes!r:.100}, the observations or the actions have another shape, so one agent cannot serve. "
            "Certify each shape on its own, with env_kwargs=."
        )
