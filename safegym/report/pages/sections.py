"""The sections and phrases that several kinds of page share."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from safegym.certification.running.record import RunRecord
from safegym.certification.wording import under_lines
from safegym.embedding.safety import MOST_UNKNOWN
from safegym.frames import state_text
from safegym.report.pages import terms
from safegym.report.pages.page import Element, LabelledText, PageTable, Paragraph, Plot, PlotSelector, Section
from safegym.report.plots.by_step import CAUSE_COLOURS, FailureCause, failure_causes, plot_failures, plot_horizon
from safegym.report.plots.maps import MARKED_PER_OUTCOME, MARKED_STARTS, plot_map
from safegym.report.plots.plot_data import PlotData
from safegym.report.plots.slices import Slice
from safegym.report.plots.trajectories import HIGHLIGHTED_FAILURES, plot_trajectories

MAX_CAUSE_ROWS = 12
BOUNDS_PLOT_HEIGHT = 1.25
"""In inches, as are all heights here."""
RISK_TITLE = "Where the risk lies"
REPEAT_TITLE = "Repeat this run"
ESTIMATE_HEADING = "Estimated probability of success"
INTERVAL_HEADING = "Interval of the estimate"
ACTION_MODES = {True: ", deterministic", False: ", sampling its actions", None: ""}
"""What follows an agent's name, for each value of ``deterministic``."""
NOT_REPEATABLE = Paragraph("The seed does not fix these episodes, so no command repeats them.")

_FIRST_MAP_SECONDS = 1.5
_OTHER_MAP_SECONDS = 0.4
"""The processor time for evaluating the safety function on the map that shows at first, and on each other."""
_PAIRED_COLUMNS = 4
_OFFERED_COLUMNS = 8
_WIDE_STATE = 1000
_OFFERED_COLUMNS_IF_WIDE = 3
"""A map of a state with more than ``_WIDE_STATE`` columns is slow, so fewer are offered."""
_FIXED_COLUMNS_NAMED = 4
_NAME_WIDTH = 40
_PLANE_HEIGHT = 4.4
_LINE_HEIGHT = 3.6
_TRAJECTORIES_HEIGHT = 3.8
_FAILURES_HEIGHT = 3.0
_LEGEND_ROW_HEIGHT = 0.15


def map_selector(data: PlotData) -> PlotSelector:
    """The maps over each pair of the four most informative columns, and over the best with each of the next four.

    They are zoomed to the starts. Where that changes the first, a last map shows it whole.
    """
    column_sets = _columns_to_map(data)
    plots = []
    for index, columns in enumerate(column_sets):
        seconds = _FIRST_MAP_SECONDS if index == 0 else _OTHER_MAP_SECONDS
        title = " and ".join(_column_name(data, column) for column in columns)
        draw = partial(plot_map, data, columns=columns, seconds=seconds)
        height = _PLANE_HEIGHT if len(columns) == 2 else _LINE_HEIGHT
        plots.append(Plot(title, draw, _slice_caption(data, columns), height))
    unzoomed = Slice.spanning(data, column_sets[0], data.centre)
    if unzoomed.zoomed().limits != unzoomed.limits:
        draw = partial(plot_map, data, columns=column_sets[0], seconds=_OTHER_MAP_SECONDS, zoom=False)
        plots.append(replace(plots[0], title=f"{plots[0].title}, over all states seen", draw=draw))
    return PlotSelector("Axes", plots)


def _columns_to_map(data: PlotData) -> list[tuple[int, ...]]:
    if data.layout.size == 1:
        return [(0,)]
    offered = _OFFERED_COLUMNS if data.layout.size <= _WIDE_STATE else _OFFERED_COLUMNS_IF_WIDE
    best = data.ranked_columns[:offered]
    # Pairs of ranks, in the order of their worse member: (0, 1), (0, 2), (1, 2), (0, 3), ...
    rank_pairs = sorted(combinations(range(min(len(best), _PAIRED_COLUMNS)), 2), key=max)
    rank_pairs += [(0, rank) for rank in range(_PAIRED_COLUMNS, len(best))]
    return [tuple(sorted((best[first], best[second]))) for first, second in rank_pairs]


def _column_name(data: PlotData, column: int) -> str:
    return data.column_names[column][:_NAME_WIDTH]


def _slice_caption(data: PlotData, columns: tuple[int, ...]) -> str:
    """Say at which values a map holds the columns that it does not show."""
    fixed = [column for column in data.ranked_columns if column not in columns]
    if not fixed:
        return ""
    named = sorted(fixed[:_FIXED_COLUMNS_NAMED])
    values = ", ".join(f"{_column_name(data, column)} = {data.centre[column]:.3g}" for column in named)
    if len(fixed) > len(named):
        values += f" and {len(fixed) - len(named):,} more"
    through = "a central start" if data.has_real_starts else "the middle of the starts' range"
    return f"A slice through {through}, with {values}. Each start is drawn whatever its other columns are."


def map_notes(data: PlotData) -> list[Element]:
    """How to read the map, in one paragraph or none."""
    lines = []
    if data.safety is not None:
        lines.append(
            "The map is the embedding's estimate for an episode that starts at each state. It is not certified. "
            "Probability that leaves what the data cover counts as failure; grey marks where that is much of it."
        )
    if data.outcomes is not None and len(data.starts) > MARKED_STARTS:
        lines.append(
            f"It marks the starts of the first {MARKED_STARTS} episodes, and of the first {MARKED_PER_OUTCOME} of each "
            "outcome."
        )
    if not data.has_real_starts:
        lines.append("A stored certificate does not hold its episodes, so only the first failed starts are marked.")
    if data.in_envelope is not None:
        lines.append("The envelope is outlined within the range of the starts.")
    sets = data.reach_avoid
    if data.spec is not None and sets is None:
        lines.append("A start counts as unsafe if it violates the spec at step 0, and as the target if it meets it.")
    if sets is not None and sets.time_varying:
        lines.append("The sets change with the step; the safe set drawn is the first.")
    if sets is not None and sets.reads:
        lines.append(f"Conditions on {' or '.join(sorted(sets.reads))} are no region of states, and are not drawn.")
    return [Paragraph(" ".join(lines))] if lines else []


def unanswered_note(unknown: np.ndarray, noun: str = "starts", *, ranked: bool = True) -> list[Element]:
    """A warning that counts the states with no answer, or nothing if all have one.

    Args:
        unknown: ``(n,)`` each state's probability of leaving what the data cover.
        noun: What to call the states.
        ranked: Whether the note follows a table of the riskiest, which leaves such states out.
    """
    count = int((unknown > MOST_UNKNOWN).sum())
    if not count:
        return []
    text = f"No answer for {count:,} of {len(unknown):,} {noun}: most of their probability leaves what the data cover."
    if ranked:
        text += " They are not ranked, and may be riskier."
    return [Paragraph(text, "warning")]


def horizon_section(data: PlotData) -> Section:
    """The curves of ``plot_horizon``, and how to read them."""
    if data.is_formula:
        title = "Safety over the steps"
        if not data.endings:  # A formula has no estimated curve.
            return Section(title)
        lines = ["Each point is the share of episodes that had not failed by that step. None is a bound."]
        used_terms = []
    else:
        title = "Safety against the horizon"
        lines = ["Each point is what the answer would be with that horizon, over the same starts. None is a bound."]
        used_terms = [terms.HORIZON]
    if data.endings:
        lines.append("The solid lines count episodes. An undecided one is no success.")
        used_terms.append(terms.UNDECIDED)
        if data.encoded_spec.get("target"):
            lines.append("An episode is “not yet unsafe” unless it has violated a condition, even if it has ended.")
            if data.encoded_spec["hitting"] == "terminal":
                lines.append("Episodes are checked against this target at the last step only, which gives one point.")
    plot = Plot(title, partial(plot_horizon, data))
    return Section(title, [plot], [Paragraph(line) for line in lines], used_terms)


def failure_sections(data: PlotData, title_suffix: str = "") -> list[Section]:
    """The causes of failure, and the worst trajectories. ``title_suffix`` says whose they are, as in " in the log"."""
    title = f"What failed{title_suffix}, and when"
    causes = failure_causes(data.endings)
    n_episodes = sum(ending.count for ending in data.endings)
    if not n_episodes:
        return []
    if not causes:
        return [Section(title, [Paragraph(f"None of the {n_episodes:,} episodes failed.")])]
    caption = f"Of {n_episodes:,} episodes"
    if len(causes) > MAX_CAUSE_ROWS:
        caption += f": the {MAX_CAUSE_ROWS} commonest of {len(causes):,} causes"
    headings = ["Cause", "Number of episodes", "Share of all episodes", "Step at which they ended"]
    table = PageTable(headings, [_cause_row(cause, n_episodes) for cause in causes[:MAX_CAUSE_ROWS]], caption)
    height = _FAILURES_HEIGHT + _LEGEND_ROW_HEIGHT * min(len(causes), len(CAUSE_COLOURS))
    plot = Plot("Failures by step and cause", partial(plot_failures, data), height=height)
    return [Section(title, [plot], [table]), _trajectory_section(data, f"The worst trajectories{title_suffix}")]


def _cause_row(cause: FailureCause, n_episodes: int) -> list[str]:
    count = cause.counts.sum()
    first, last = cause.steps[[0, -1]]
    median = cause.steps[np.cumsum(cause.counts).searchsorted(count / 2)]
    steps = f"{first:,}" if first == last else f"{first:,} to {last:,}; median {median:,}"
    reason = f"{cause.reason} (undecided)" if cause.outcome == "undecided" else cause.reason
    return [reason, f"{count:,}", f"{100 * count / n_episodes:.3g}%", steps]


def _trajectory_section(data: PlotData, title: str) -> Section:
    if not data.failures:
        return Section(title)
    listed = data.failures[:HIGHLIGHTED_FAILURES]
    rows = [
        [str(failure.episode), f"{failure.step:,}", state_text(failure.start), failure.reason] for failure in listed
    ]
    caption = ""
    if len(data.failures) > len(listed):
        caption = f"Of the first {len(data.failures)} failures, which the plot draws, the soonest of each cause"
    table = PageTable(["Episode number", "Step of failure", state_heading(data), "Cause"], rows, caption)

    # The plane of the two best columns, and then each of them against the step.
    column_sets: list[tuple[int, ...]] = [(column,) for column in data.ranked_columns[:2]]
    if len(column_sets) == 2:
        column_sets.insert(0, data.column_indices(None))
    plots = [_trajectory_plot(data, columns) for columns in column_sets]
    return Section(title, [PlotSelector("Axes", plots)], [table])


def _trajectory_plot(data: PlotData, columns: tuple[int, ...]) -> Plot:
    axis_names = [_column_name(data, column) for column in columns]
    if len(columns) == 1:
        axis_names.append("step")
    notes = []
    if any(failure.states is None and failure.step > 1 for failure in data.failures):
        notes.append("A dotted line joins the ends of an episode whose steps were not kept.")
    if data.reach_avoid and len(columns) < data.layout.size:
        notes.append("The sets are a slice, as on the map.")
    draw = partial(plot_trajectories, data, columns=columns)
    return Plot(" and ".join(axis_names), draw, " ".join(notes), _TRAJECTORIES_HEIGHT)


def under_rows(run: RunRecord) -> list[LabelledText]:
    """The row of a claim that states the run's operating conditions, if it has any."""
    return [("Under", "; ".join(under_lines(run)))] if run.conditions else []


def command_paragraphs(command: Sequence[str] | None) -> list[Element]:
    """The words of a command, quoted for a POSIX shell, with advice on running it. ``None`` gives nothing."""
    if command is None:
        return []
    advice = "Run this in the same folder, with the same files and versions."
    if "--trust" in command:
        advice += " --trust lets code in those files run."
    return [Paragraph(advice), Paragraph(shlex.join(command), "code")]


def state_heading(data: PlotData) -> str:
    """The heading of a column of states. It names what ``state_text`` shows: of a long state, only the two ends."""
    if not data.layout.names:
        return "Start state"
    names = np.array([name[:_NAME_WIDTH] for name in data.column_names], object)
    listing = np.array2string(names, max_line_width=sys.maxsize, separator=", ", threshold=10, formatter={"all": str})
    return f"Start state {listing}"
