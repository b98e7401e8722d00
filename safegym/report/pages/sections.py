"""The sections that the pages of certificates and of estimates share."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from safegym.embedding.safety import MOST_UNKNOWN
from safegym.frames import state_text
from safegym.report.pages.page import Block, Choice, Plot, Section, Table, Text
from safegym.report.plots import maps, trajectories
from safegym.report.plots.scene import Scene
from safegym.report.plots.slices import Slice
from safegym.report.plots.steps import causes, plot_failures, plot_horizon

FIRST_SECONDS, OTHER_SECONDS = 1.5, 0.4
"""The most to spend asking the embedding about the first map, and about each other one."""
MOST_ROWS = 12
ESTIMATE = "Estimated probability of success"
INTERVAL = "Interval of the estimate"


def map_choice(scene: Scene) -> Choice:
    """Each pair of the four most informative columns, and the first with each of the next four.

    The maps are zoomed to the starts. Where that changes the first, the last one shows it whole.
    """
    best = scene.ranking[: 8 if scene.layout.size <= 1000 else 3]
    pairs = sorted(combinations(range(len(best[:4])), 2), key=max) + [(0, k) for k in range(4, len(best))]
    views = [tuple(sorted(best[k] for k in pair)) for pair in pairs] or [(0,)]
    plots = []
    for number, columns in enumerate(views):
        seconds = OTHER_SECONDS if number else FIRST_SECONDS
        title = " and ".join(scene.names[column][:40] for column in columns)
        draw = partial(maps.plot_map, scene, columns=columns, seconds=seconds)
        plots.append(Plot(title, draw, _held(scene, columns), 4.4 if len(columns) == 2 else 3.6))
    whole = Slice.of(scene, views[0], scene.centre)
    if whole.zoomed().limits != whole.limits:
        draw = partial(maps.plot_map, scene, columns=views[0], seconds=OTHER_SECONDS, zoom=False)
        plots.append(replace(plots[0], title=f"{plots[0].title}, over all states seen", draw=draw))
    return Choice("Axes", plots)


def _held(scene: Scene, columns: tuple[int, ...]) -> str:
    others = [column for column in scene.ranking if column not in columns]
    if not others:
        return ""
    values = ", ".join(f"{scene.names[column][:40]} = {scene.centre[column]:.3g}" for column in sorted(others[:4]))
    more = f" and {len(others) - 4:,} more" * (len(others) > 4)
    through = "a central start" if scene.has_real_starts else "the middle of the starts' range"
    return f"A slice through {through}, with {values}{more}. Each start is drawn whatever its other columns are."


def map_key(scene: Scene) -> list[Block]:
    lines = []
    if scene.safety is not None:
        lines.append(
            "The map is the embedding's estimate for an episode that starts at each state. It is not certified. "
            "Probability that leaves what the data cover counts as failure; grey marks where that is much of it."
        )
    if scene.observed and len(scene.starts) > maps.STARTS:
        lines.append(
            f"It marks the starts of the first {maps.STARTS} episodes, and of the first {maps.RARE} of each outcome."
        )
    if not scene.has_real_starts:
        lines.append("A stored certificate does not hold its episodes, so only the first failed starts are marked.")
    if scene.envelope is not None:
        lines.append("The envelope is outlined within the range of the starts.")
    if scene.spec is not None and scene.sets is None:
        lines.append("A start counts as unsafe if it violates the formula at step 0, and as the target if it meets it.")
    if scene.sets is not None and scene.sets.time_varying:
        lines.append("The sets change with the step; the safe set drawn is the first.")
    if scene.sets is not None and scene.sets.reads:
        lines.append(
            f"Conditions on {' or '.join(sorted(scene.sets.reads))} are no region of states, and are not drawn."
        )
    return [Text(" ".join(lines))] if lines else []


def unanswered_note(unknown: np.ndarray, noun: str = "starts", *, ranked: bool = True) -> list[Block]:
    """How many states have no answer, from their ``(n,)`` unknown shares, and if ``ranked`` that they are left out."""
    count = int((unknown > MOST_UNKNOWN).sum())
    if not count:
        return []
    text = f"No answer for {count:,} of {len(unknown):,} {noun}: most of their probability leaves what the data cover."
    if ranked:
        text += " They are not ranked, and may be riskier."
    return [Text(text, "warning")]


def horizon_section(scene: Scene) -> Section:
    lines = ["Each point is what the answer would be with that horizon, over the same starts. None is a bound."]
    title = "Safety against the horizon"
    if "formula" in scene.question:
        title = "Safety over the steps"
        if not scene.endings:  # a formula has no estimated curve
            return Section(title, [])
        lines = ["Each point is the share of episodes that had not failed by that step. None is a bound."]
    if scene.endings:
        lines.append("The solid lines count episodes. An undecided one is no success.")
    if scene.endings and scene.question.get("target"):
        lines.append("An episode is “not yet unsafe” unless it has broken a condition, even if it has ended.")
    if scene.endings and scene.question.get("target") and scene.question["hitting"] == "terminal":
        lines.append("Episodes are checked against this target at the last step only, which gives one point.")
    plot = Plot(title, partial(plot_horizon, scene))
    return Section(plot.title, [plot], [Text(line) for line in lines])


def failure_sections(scene: Scene, whose: str = "") -> list[Section]:
    found, total = causes(scene.endings), sum(ending.count for ending in scene.endings)
    if not found:
        return [
            Section(f"What failed{whose}, and when", [Text(f"None of the {total:,} episodes failed.")] * bool(total))
        ]
    rows = []
    for cause in found[:MOST_ROWS]:
        count, (first, last) = cause.counts.sum(), cause.steps[[0, -1]]
        median = cause.steps[np.cumsum(cause.counts).searchsorted(count / 2)]
        steps = f"{first:,}" if first == last else f"{first:,} to {last:,}; median {median:,}"
        reason = cause.reason + " (undecided)" * (cause.outcome == "undecided")
        rows.append([reason, f"{count:,}", f"{100 * count / total:.3g}%", steps])
    caption = f"Of {total:,} episodes" + f": the {MOST_ROWS} commonest of {len(found):,} causes" * (
        len(found) > MOST_ROWS
    )
    table = Table(["Cause", "Number of episodes", "Share of all episodes", "Step at which they ended"], rows, caption)
    plot = Plot("Failures by step and cause", partial(plot_failures, scene), height=3.0 + 0.15 * min(len(found), 5))
    return [Section(f"What failed{whose}, and when", [plot], [table]), *_trajectories(scene, whose)]


def _trajectories(scene: Scene, whose: str) -> list[Section]:
    if not scene.failures:
        return []
    shown = scene.failures[: trajectories.WORST]
    rows = [[str(f.episode), f"{f.step:,}", state_text(f.start), f.reason] for f in shown]
    caption = f"Of the first {len(scene.failures)} failures, which the plot draws, the soonest of each cause" * (
        len(scene.failures) > len(shown)
    )
    note = "A dotted line joins the ends of an episode whose steps were not kept." * any(
        failure.states is None and failure.step > 1 for failure in scene.failures
    )
    pair, plots = scene.columns(None), []
    for columns in [pair] * (len(pair) == 2) + [(column,) for column in scene.ranking[:2]]:
        title = " and ".join([scene.names[column][:40] for column in columns] + ["step"] * (len(columns) == 1))
        sliced = " The sets are a slice, as on the map." * (len(columns) < scene.layout.size and bool(scene.sets))
        draw = partial(trajectories.plot_trajectories, scene, columns=columns)
        plots.append(Plot(title, draw, (note + sliced).strip(), 3.8))
    table = Table(["Episode number", "Step of failure", state_heading(scene), "Cause"], rows, caption)
    return [Section(f"The worst trajectories{whose}", [Choice("Axes", plots)], [table])]


def command_blocks(command: Sequence[str] | None) -> list[Block]:
    if command is None:
        return []
    advice = "Run this in the same folder, with the same files and versions."
    advice += " --trust lets code in those files run." * ("--trust" in command)
    return [Text(advice), Text(shlex.join(command), "code")]


def state_heading(scene: Scene) -> str:
    """It names the columns that ``state_text`` shows, which for a long state are the first and the last."""
    if not scene.layout.names:
        return "Start state"
    names = np.array([name[:40] for name in scene.names], object)
    listing = np.array2string(names, sys.maxsize, separator=", ", threshold=10, formatter={"all": str})
    return f"Start state {listing}"
