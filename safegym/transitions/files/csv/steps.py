"""Pairing the rows of a table that has a time step a row into transitions.

Row t holds the state x_t. Each other value on the row belongs either to the step *leaving* x_t or to the step
*arriving* at x_t. Both conventions are common. No step arrives at an episode's first row and none leaves its last, so
what those two rows hold shows which one a file follows. The options ``results`` and ``action_timing`` overrule that.

The signs are of two kinds. Where they leave both readings open, the user is asked for the option.

- Certain: cells that are empty on every first row or on every last row; an end flag with a row after it; a reward on a
  first row; a value on a last row from which no step leaves.
- Common: a filler of 0 where there is no step, on the row of a reset or on a flagged last row. And, with no sign at
  all, the textbook's row (x_t, a_t, r_t), whose action and reward leave its state.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from safegym.errors import DataError
from safegym.storage.tables.table import Table
from safegym.transitions.episodes import order_by_episode
from safegym.transitions.files import info_timing
from safegym.transitions.files.builder import LogBuilder
from safegym.transitions.files.csv import gaps
from safegym.transitions.files.csv.timing import TimeColumn
from safegym.transitions.files.options import LoadOptions

LEAVING = "leaving"
ARRIVING = "arriving"
MIN_FILLER_EPISODES = 3
"""With fewer episodes, an action of 0 on every first row is no sign by itself: a discrete action is often 0."""


class PairedRows(NamedTuple):
    """The k transitions that a table's rows make."""

    builder: LogBuilder
    source_rows: dict[str, np.ndarray]
    """For each role, the ``(k,)`` rows of the table that its values are from. Error messages need them."""
    missing_final: np.ndarray
    """``(k,)`` booleans: the terminating steps whose next state the file does not hold."""


class StepRows:
    """The rows of a table, ordered within each episode.

    Attributes:
        before: ``(k,)`` row indices. Step i leads from row ``before[i]`` to row ``after[i]``.
        after: ``(k,)`` row indices.
        first: The first row of each episode.
        last: The last row of each episode.
        before_gap: The rows after which the clock shows that others are missing.
    """

    def __init__(self, table: Table, roles: dict[str, list[int]], builder: LogBuilder, options: LoadOptions) -> None:
        self.table = table
        self.roles = roles
        self.builder = builder
        self.options = options
        self.episode = builder.columns["episode"]

        timing = TimeColumn.of(table, roles, options, self.episode)
        rows = order_by_episode(self.episode) if timing is None else timing.order(self.episode)
        same_episode = np.diff(self.episode[rows]) == 0
        self.before = rows[:-1][same_episode]
        self.after = rows[1:][same_episode]
        self.first = rows[np.append(True, ~same_episode)]
        self.last = rows[np.append(~same_episode, True)]
        if not len(self.before):
            raise DataError(f"{table.path} has no transition: no episode has two rows. Check the episode column.")

        self.before_gap = self.before[:0]
        if timing is not None:
            timing.check_repeats(self.before, self.after)
            missing = timing.find_gaps(self.before, self.after, options)
            if missing.any():
                builder.notes.append(timing.describe_gaps(self.before, self.after, missing, options))
                self.before_gap = self.before[missing]
        elif options.time is None and "episode" in roles:
            self._check_episodes_are_consecutive()

    def pair(self) -> PairedRows:
        """Make the transitions, and split episodes at gaps.

        Raises:
            DataError: If the rows contradict their end flags, or the timing of actions or rewards is ambiguous.
        """
        columns = self.builder.columns
        results = self.options.results or self._timing_of_results()
        self._check_nothing_follows_an_end(results)

        # A terminating step with no row after it is a transition too. Its own row stands in for its next state.
        unfinished = self._rows_without_final_state(results)
        before = np.append(self.before, unfinished)
        after = np.append(self.after, unfinished)
        order = order_by_episode(self.episode[before])
        before = before[order]
        after = after[order]
        missing_final = before == after
        rows_for = {LEAVING: before, ARRIVING: after}

        source_rows = {"states": before, "episode": before}
        if "actions" in columns:
            source_rows["actions"] = rows_for[self._timing_of_actions(results)]
        if "rewards" in columns:
            source_rows["rewards"] = rows_for[self._timing_of_column(columns["rewards"], results) or LEAVING]
        steps = {role: columns[role][rows] for role, rows in source_rows.items()}
        source_rows["next_states"] = after
        steps["next_states"] = columns["states"][after]
        reaches_final_state = np.isin(after, self.last) & ~np.isin(after, unfinished)
        for flag in "terminated", "truncated":
            steps[flag] = columns[flag][before] | (columns[flag][after] & reaches_final_state)

        info = {key: self.builder.info[key][rows_for[side]] for key, side in self._timing_of_info(results, unfinished)}
        info |= {key: values[before] for key, values in self._info_of_states().items()}
        builder = LogBuilder(steps, info, self.builder.notes)
        if not len(self.before_gap):
            return PairedRows(builder, source_rows, missing_final)

        across_gap = np.isin(before, self.before_gap)
        if across_gap.all():
            raise DataError(f"{self.table.path} has no transition: each pair of rows has a gap. Raise max_gap=.")
        kept = ~across_gap
        gaps.split(builder, across_gap, kept)
        return PairedRows(builder, {role: rows[kept] for role, rows in source_rows.items()}, missing_final[kept])

    def _timing_by_empty_cells(self, values: np.ndarray | None) -> str | None:
        """Arriving if a column is empty on every first row, and leaving if on every last row and nowhere else."""
        if values is None:
            return None
        empty = values == "" if values.dtype.kind == "U" else np.isnan(values)
        empty_at_first = empty[self.first].all()
        empty_at_last = empty[self.last].all()
        if empty_at_first and not empty_at_last:
            return ARRIVING
        if empty_at_last and not empty_at_first and not empty[self.before].any():
            return LEAVING
        return None

    def _timing_of_results(self) -> str | None:
        """Which step the end flags and the rewards belong to, if the file shows it."""
        ended = self.builder.ended
        actions = self.builder.columns.get("actions")
        rewards = self.builder.columns.get("rewards")
        if ended[self.before].any():  # the final state has its own row, after the flag
            return LEAVING
        action_timing = self.options.action_timing or self._timing_by_empty_cells(actions)
        if ARRIVING in (action_timing, self._timing_by_empty_cells(rewards)):
            return ARRIVING

        reward_at_first = _any_nonzero(rewards, self.first)
        reward_at_last = _any_nonzero(rewards, self.last)
        flagged = self.last[ended[self.last]]
        if len(flagged):
            # A flagged last row holds either the final state, or a whole step whose next state was never written.
            last_actions_are_empty = self._timing_by_empty_cells(actions) == LEAVING
            every_row_is_a_step = reward_at_first and reward_at_last and not last_actions_are_empty
            return LEAVING if _any_nonzero(actions, flagged) or every_row_is_a_step else ARRIVING
        if reward_at_first == reward_at_last:
            return None
        if reward_at_first:
            return LEAVING
        first_rows_are_resets = self._is_zero_only_at_first(rewards) or self._is_zero_only_at_first(actions)
        if first_rows_are_resets or not _any_nonzero(actions, self.last):
            return ARRIVING
        if action_timing is None and self._actions_may_arrive():
            raise self._ask_for_action_timing()
        problem = (
            "begins each episode, as a sparse reward would anyway, and last rows have both a reward and an action. If "
            'a reward is for the step that led to its row, give results="arriving"; if it is for the action on its '
            'row, results="leaving".'
        )
        raise self.table.error(self.first[0], self.roles["rewards"][0], problem)

    def _is_zero_only_at_first(self, values: np.ndarray | None) -> bool:
        """Whether a column is 0 on every first row and on no other, as the filler on the row of a reset is."""
        if values is None or _any_nonzero(values, self.first):
            return False
        later = np.nan_to_num(values[self.after]).reshape(len(self.after), -1)
        return bool(later.any(axis=1).all())

    def _timing_of_column(self, values: np.ndarray, results: str | None) -> str | None:
        """The user's option, or else the column's own empty cells, or else the timing of the other results."""
        return self.options.results or self._timing_by_empty_cells(values) or results

    def _timing_of_actions(self, results: str | None) -> str:
        """Actions leave their row's state, unless the rows of resets have none, or have a filler of 0."""
        actions = self.builder.columns["actions"]
        if self.options.action_timing is not None:
            return self.options.action_timing
        if self._timing_by_empty_cells(actions) == ARRIVING:
            return ARRIVING
        if results == LEAVING or not self._actions_may_arrive():
            return LEAVING
        has_many_episodes = len(self.first) >= MIN_FILLER_EPISODES
        if results is None and not has_many_episodes:
            return LEAVING
        if results == ARRIVING and has_many_episodes and self._is_zero_only_at_first(actions):
            return ARRIVING
        raise self._ask_for_action_timing()

    def _actions_may_arrive(self) -> bool:
        """Whether every first row has an action of 0, which may be a filler, and some last row has another."""
        actions = self.builder.columns.get("actions")
        return not _any_nonzero(actions, self.first) and _any_nonzero(actions, self.last)

    def _ask_for_action_timing(self) -> DataError:
        problem = (
            "begins each episode, and last rows have actions, so a row's action may be the one that led to it. "
            'If so, give action_timing="arriving"; if it is the one taken there, action_timing="leaving".'
        )
        return self.table.error(self.first[0], self.roles["actions"][0], problem)

    def _timing_of_info(self, results: str | None, unfinished: np.ndarray) -> list[tuple[str, str]]:
        """Each key of info with its timing. With no sign either way, a value describes the state on its row."""
        final_steps = self._steps_to_final_states(unfinished)
        timings = []
        for key, values in self.builder.info.items():
            if self._changes_on_last_row(values, final_steps):  # read as leaving, that value would be lost
                timings.append((key, ARRIVING))
            else:
                timings.append((key, self._timing_of_column(values, results) or ARRIVING))
        return timings

    def _steps_to_final_states(self, unfinished: np.ndarray) -> np.ndarray:
        """The indices of the steps into last rows that hold a final state, and no further step of their own."""
        columns = self.builder.columns
        steps = np.flatnonzero(np.isin(self.after, np.setdiff1d(self.last, unfinished)))
        last_rows_hold_steps = not self.builder.ended[self.before[steps]].any() and all(
            _any_nonzero(columns[role], self.after[steps]) for role in ("actions", "rewards") if role in columns
        )
        if self.options.results or last_rows_hold_steps:
            return steps[:0]
        return steps

    def _changes_on_last_row(self, values: np.ndarray, final_steps: np.ndarray) -> bool:
        """Whether a column of info takes a new value, other than empty or 0, at the end of any of these steps."""
        final = values[self.after[final_steps]]
        previous = values[self.before[final_steps]]
        is_filled = final != "" if values.dtype.kind == "U" else np.nan_to_num(final) != 0
        return bool((is_filled & (final != previous)).any())

    def _info_of_states(self) -> dict[str, np.ndarray]:
        """The keys of info that were recorded before each step, such as ``qpos``, moved by ``info_timing.align``."""
        info_before = self.options.names("info_before")
        if not self.builder.info and not info_before:
            return {}
        following = np.full(len(self.table), -1)
        following[self.before] = self.after
        states = self.builder.columns["states"]
        next_states = states[following]
        next_states[self.last] = np.nan
        steps = info_timing.StepStates(states, next_states, lambda: following)
        return info_timing.align(self.builder.info, steps, info_before)

    def _rows_without_final_state(self, results: str | None) -> np.ndarray:
        """The last rows that record a terminating step, but not where it led."""
        terminated = self.builder.columns["terminated"]
        rows = self.last[terminated[self.last]] if results == LEAVING else self.last[:0]
        rows = rows[~np.isin(rows, self.after[terminated[self.before]])]  # the flag may stay on in the final row

        # An episode of one row may have failed at its start, unless it had only just begun when the log stopped.
        is_single = self.first == self.last
        single_rows = np.setdiff1d(self.first[is_single], rows)
        latest_start = self.first[~is_single].max()
        unexplained = single_rows[(single_rows < latest_start) | terminated[single_rows]]
        if len(unexplained):
            raise DataError(
                f"{self.table.place(unexplained[0])}: this is an episode of one row, which holds no transition. "
                "Add its next state, or remove the row."
            )
        return rows

    def _check_episodes_are_consecutive(self) -> None:
        """With no time column, an episode name that comes back may be a new episode that reuses it."""
        resumes = self.after != self.before + 1
        if resumes.any():
            problem = (
                "names an episode that earlier rows broke off, so it may be that one or a new one. Give each episode "
                'its own name; or, if episodes are interleaved, add a column "step" or give time="".'
            )
            raise self.table.error(self.after[resumes].min(), self.roles["episode"][0], problem)

    def _check_nothing_follows_an_end(self, results: str | None) -> None:
        """Only the final state may follow an end flag. Pairing further rows would make a reset look like a step."""
        next_is_final_state = np.isin(self.after, self.last) & (results != ARRIVING)
        goes_on = self.builder.ended[self.before] & ~next_is_final_state
        if goes_on.any():
            place = self.table.place(self.before[goes_on.argmax()])
            raise DataError(
                f"{place}: the episode ends here, yet more of its steps follow. Give each episode its own number."
            )


def _any_nonzero(values: np.ndarray | None, rows: np.ndarray) -> bool:
    """Whether any of these rows holds more than a filler, which is an empty cell or 0."""
    return values is not None and bool(np.nan_to_num(values[rows]).any())
