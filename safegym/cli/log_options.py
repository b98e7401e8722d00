"""The options that say how to read a log."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Option

from safegym.cli import options as o

Columns = Annotated[o.Text, Option(metavar="NAMES", help="Columns of a table or arrays of an .npz.")]


def _reading(
    states: Columns = None,
    actions: Columns = None,
    next_states: Columns = None,
    rewards: Columns = None,
    terminated: Columns = None,
    truncated: Columns = None,
    episode: Columns = None,
    time: Columns = None,
    info: Columns = None,
    info_before: Annotated[o.Text, Option(metavar="KEYS", help="Info that was recorded before each step.")] = None,
    header: Annotated[o.Text, Option(metavar="NAMES", help="A name for each column of a CSV file.")] = None,
    max_gap: Annotated[o.Text, Option(metavar="TIME", help="The longest time that one step may take.")] = None,
    decimal: Annotated[o.Text, Option(metavar=".|,", help="The decimal mark, where a CSV does not show it.")] = None,
    results: Annotated[o.Text, Option(metavar="leaving|arriving", help="The step that a row's reward is of.")] = None,
    action_timing: Annotated[o.Text, Option(metavar="leaving|arriving", help="The step of a row's action.")] = None,
    ends: Annotated[o.Text, Option(metavar="terminated|truncated", help="What an unmarked end is.")] = None,
    clip_obs: Annotated[o.Text, Option(metavar="X", help="That of a replay buffer's VecNormalize.")] = None,
) -> dict[str, Any]:
    return locals()


Reading = Annotated[dict[str, Any], _reading]
