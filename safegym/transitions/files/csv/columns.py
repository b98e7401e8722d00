"""Which columns of a CSV log hold the states, the actions and the rest."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from safegym.errors import DataError
from safegym.spelling import key
from safegym.storage.tables.header import Header
from safegym.transitions.files.csv.timing import TIMESTAMP_NAMES
from safegym.transitions.files.options import COLUMNS, LoadOptions

USUAL_NAMES = {
    "rewards": ("reward", "rewards", "rew", "r"),
    "terminated": (
        "terminated",
        "terminal",
        "terminals",
        "termination",
        "terminations",
        "is_terminal",
        "is_terminated",
    ),
    "truncated": ("truncated", "timeout", "timeouts", "truncation", "truncations", "is_truncated"),
    "done": ("done", "dones", "is_done"),
    "episode": ("episode", "episode_id", "episode_number", "episode_index", "ep", "trajectory", "trajectory_id"),
    "partial": ("partial_episode",),
    "time": ("step", "time_step", "t", "time"),
}
"""For each role that takes a single column, the names found without an option, in order of preference."""
ENV_NAMES = "env", "env_id", "env_index", "env_idx", "worker", "worker_id", "agent_id"
"""With no episode column, one of these tells apart the interleaved rows of several envs."""
STATE_STEMS = "x", "s", "state", "states", "obs", "observation", "observations"
ACTION_STEMS = "u", "a", "act", "action", "actions"
NEXT_STATE_FORMS = "next_{}", "{}_next", "{}'"
_NEVER_STATES = re.compile(r"u\d+|actions?\d*|rewards?|done|terminated|truncated|episode|step|timestep|time")
"""These are not states, even if the file has their next values too."""


@dataclass(frozen=True)
class Roles:
    """The indices of a table's columns, by what they hold."""

    columns: dict[str, list[int]]
    """By the name of the option, and "done" and "partial". A role that the file lacks has no entry."""
    names: tuple[str, ...]
    """Of the states."""


def expected(options: LoadOptions) -> list[str]:
    """Names that tell the header from a title."""
    names = [name for option in (*COLUMNS, "time") for name in options.names(option) or ()]
    names = [name for name in names if not name.isdecimal()]  # positions, which any row of numbers may hold
    names += [stem + index for stem in STATE_STEMS + ACTION_STEMS for index in ("", "0", "1")]
    return [*names, *(f"next_{name}" for name in names), *(name for names in USUAL_NAMES.values() for name in names)]


def assign(table: Header, options: LoadOptions, holds_arrays: Callable[[int], bool] = lambda column: False) -> Roles:
    """Find the role of each column.

    Args:
        table: The names of the columns.
        options: The user's options, which overrule the usual names.
        holds_arrays: Whether a column's cells are arrays. Such a column is taken to hold the entire state.

    Returns:
        The columns of each role, and the names of the states.

    Raises:
        DataError: If the names do not show the states, or contradict each other.
    """
    roles: dict[str, list[int]] = {}
    for role in (*COLUMNS, "time", "info"):
        if (names := options.names(role)) is not None:
            roles[role] = [table.require(name) for name in names]
            if len(names) > 1 and role in USUAL_NAMES.keys() - {"episode"}:
                raise DataError(f"{role}= names {len(names)} columns. Name one.")

    def unassigned() -> list[int]:
        taken = {column for columns in roles.values() for column in columns}
        return [column for column, name in enumerate(table.header) if name and column not in taken]

    if "states" not in roles:
        roles["states"] = _states(table, unassigned())
    if not roles["states"]:
        raise _no_states(table)
    if "next_states" not in roles:
        roles["next_states"] = _next_states(table, roles["states"])
    if len(roles["next_states"]) not in (0, len(roles["states"])):
        raise DataError(f"{table.path}: there must be one next state for each state. Check states= and next_states=.")
    if "actions" not in roles:
        roles["actions"] = _numbered_series(table, unassigned(), ACTION_STEMS, "actions")
    for role, usual in USUAL_NAMES.items():
        if role not in roles:
            candidates = {key(table.header[column]) for column in unassigned()}
            roles[role] = [table.require(name) for name in usual if key(name) in candidates][:1]
    if options.states is None:
        state_is_complete = _any_numbered(table, roles["states"]) or any(map(holds_arrays, roles["states"]))
        _check_no_state_is_left(table, roles, unassigned(), state_is_complete)
    roles.setdefault("info", unassigned())
    names = options.names("states") or [_state_name(table.header[column]) for column in roles["states"]]
    return Roles({role: columns for role, columns in roles.items() if columns}, tuple(names))


def _states(table: Header, columns: list[int]) -> list[int]:
    """The columns whose next values the file has, or else ``x0, x1, ...``. Numbered ones come first, in order."""
    paired = [column for column in columns if _next_column(table, column) is not None]
    paired = [column for column in paired if not _NEVER_STATES.fullmatch(key(table.header[column]))]
    family = _numbered_series(table, paired or columns, STATE_STEMS, "states")
    if paired and not _any_numbered(table, family):
        return paired
    numbered = set(family)
    return family + [column for column in paired if column not in numbered]


def _stem_and_number(name: str, stems: Iterable[str]) -> tuple[str, int] | None:
    """The stem and the number of a name such as ``obs_3``; -1 for the bare stem."""
    match = re.fullmatch(r"([a-z]+)([0-9]{0,9})", key(name))
    return (match[1], int(match[2] or -1)) if match and match[1] in stems else None


def _any_numbered(table: Header, columns: list[int]) -> bool:
    return any(key(table.header[column])[-1].isdigit() for column in columns)


def _state_name(name: str) -> str:
    """``X0`` is ``x0`` in a condition. Any other name stays as it is."""
    return name.lower() if _stem_and_number(name, STATE_STEMS) and key(name)[-1].isdigit() else name


def _numbered_series(table: Header, columns: list[int], stems: tuple[str, ...], role: str) -> list[int]:
    """The columns ``x0, x1, ...`` in order of their numbers, or else a column ``x``."""
    found = sorted(
        (indexed, column) for column in columns if (indexed := _stem_and_number(table.header[column], stems))
    )
    found = [((stem, number), column) for (stem, number), column in found if number >= 0] or found
    for ((stem, before), left), ((other, after), right) in pairwise(found):
        if other != stem or after != before + 1:
            if role == "states" and _next_column(table, left) is not None and (other != stem or after == before):
                return []  # their next values already show that they are all states
            raise DataError(
                f"{table.path}: the columns {table.header[left]!r} and {table.header[right]!r} both look like {role}, "
                f"but do not count on from each other. Add what is missing, or name the columns with {role}=."
            )
    return [column for _, column in found]


def _next_column(table: Header, column: int) -> int | None:
    """The column that holds the next values of this one, such as ``next_x0`` for ``x0``, if there is one."""
    name = table.header[column]
    forms = [form.format(name) for form in NEXT_STATE_FORMS]
    if (indexed := _stem_and_number(name, STATE_STEMS)) and indexed[1] >= 0:
        forms.append(f"{indexed[0]}_next_{indexed[1]}")
    return table.find(*forms) if key(name) else None


def _next_states(table: Header, states: list[int]) -> list[int]:
    """The next-state column of each state. The table must have all of them, or none."""
    partners = [_next_column(table, column) for column in states]
    found = [column for column in partners if column is not None]
    if found and None in partners:
        raise _unpaired(table, table.header[states[partners.index(None)]])
    return found


def _check_no_state_is_left(
    table: Header, roles: dict[str, list[int]], rest: list[int], state_is_complete: bool
) -> None:
    """A state left over as info would silently make the log a partial view of the system."""
    names = [table.header[column] for column in rest]
    stems = {
        indexed[0] for column in roles["states"] if (indexed := _stem_and_number(table.header[column], STATE_STEMS))
    }
    for name in names:
        if roles["next_states"] and _stem_and_number(name, stems):
            raise _unpaired(table, name)
        if key(name).startswith("next") and not _NEVER_STATES.fullmatch(key(name)[4:]):
            raise DataError(
                f"{table.path} has the column {name!r}, but no state that it follows. "
                "Add that column, or name the columns with states= and next_states=."
            )
    others = [
        name for name in names if key(name) not in ("cost", *TIMESTAMP_NAMES) and not re.match("infos?/", key(name))
    ]
    if others and not roles["next_states"] and not state_is_complete:
        raise _no_states(table)


def _unpaired(table: Header, name: str) -> DataError:
    return DataError(
        f"{table.path} has the state {name!r}, but no column 'next_{name}'. "
        "Add it, or name the columns with states= and next_states=."
    )


def _no_states(table: Header) -> DataError:
    if all(name.isdecimal() for name in table.header if name):
        return DataError(
            f"{table.path} has no header that names its {len(table.header)} columns. Name them all in order, as in "
            'header="x0,x1,action,next_x0,next_x1"; or give positions from 0, as in states="0,1", actions="2".'
        )
    return DataError(
        f"{table.path} does not show which columns are the states; {table.listing()}. "
        'Name them x0, x1, ..., or give the option states, as in states="position,speed".'
    )
