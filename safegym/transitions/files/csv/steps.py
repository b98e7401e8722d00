"""From a time step a row to transitions.

Row t holds x_t. Its action leaves x_t, as a rule. Its reward, ends and info belong either to the step *leaving* x_t
or to the step *arriving* at x_t; both are common, and the first and last row of each episode show which.
"""

from __future__ import annotations

import numpy as np

from safegym.errors import DataError
from safegym.storage.tables.table import Table
from safegym.transitions.episodes import grouped
from safegym.transitions.files import info_timing
from safegym.transitions.files.csv import gaps
from safegym.transitions.files.csv.timing import Timing
from safegym.transitions.files.ends import Draft
from safegym.transitions.files.options import Options


def _filled(values: np.ndarray | None, rows: np.ndarray) -> bool:
    """Whether any of these rows holds more than a filler: an empty cell or 0."""
    return values is not None and bool(np.nan_to_num(values[rows]).any())


class Steps:
    """The rows of a table, paired within each episode: the step from row ``before[i]`` leads to row ``after[i]``."""

    def __init__(self, table: Table, roles: dict[str, list[int]], draft: Draft, options: Options) -> None:
        self.table, self.roles, self.draft, self.options = table, roles, draft, options
        self.episode = draft.columns["episode"]
        timing = Timing.of(table, roles, options, self.episode)
        rows = grouped(self.episode) if timing is None else timing.order(self.episode)
        within = np.diff(self.episode[rows]) == 0
        self.before, self.after = rows[:-1][within], rows[1:][within]
        self.first, self.last = rows[np.append(True, ~within)], rows[np.append(~within, True)]
        if not len(self.before):
            raise DataError(f"{table.path} has no transition: no episode has two rows. Check the episode column.")
        self.before_gap = self.before[:0]
        """The rows after which others are missing."""
        if timing is not None:
            timing.check_repeats(self.before, self.after)
            missing = timing.find_gaps(self.before, self.after, options)
            if missing.any():
                draft.notes.append(timing.describe_gaps(self.before, self.after, missing, options))
                self.before_gap = self.before[missing]
        elif options.time is None and "episode" in roles and (apart := self.after != self.before + 1).any():
            problem = (
                "names an episode that earlier rows broke off, so it may be that one or a new one. Give each episode "
                'its own name; or, if episodes are interleaved, add a column "step" or give time="".'
            )
            raise table.error(self.after[apart].min(), roles["episode"][0], problem)

    def _blanks(self, values: np.ndarray | None) -> str | None:
        """What empty cells show: no step arrives at a first row, and none leaves a last row."""
        if values is None:
            return None
        empty = values == "" if values.dtype.kind == "U" else np.isnan(values)
        at_first, at_last = empty[self.first].all(), empty[self.last].all()
        leaving = at_last and not at_first and not empty[self.before].any()
        return "arriving" if at_first and not at_last else "leaving" if leaving else None

    def _results(self) -> str | None:
        """Which step the ends and the rewards belong to, if the file shows it."""
        columns, ended = self.draft.columns, self.draft.ended
        actions, rewards = columns.get("actions"), columns.get("rewards")
        if ended[self.before].any():
            return "leaving"
        if self._blanks(actions) == "arriving" or self._blanks(rewards) == "arriving":
            return "arriving"
        at_first, at_last = _filled(rewards, self.first), _filled(rewards, self.last)
        if len(final := self.last[ended[self.last]]):
            # A last row with an action of its own holds a whole step, and the final state was never written.
            acts = _filled(actions, final) or (at_first and at_last and self._blanks(actions) != "leaving")
            return "leaving" if acts else "arriving"
        return "leaving" if at_first and not at_last else "arriving" if at_last and not at_first else None

    def transitions(self) -> tuple[Draft, dict[str, np.ndarray], np.ndarray]:
        """The transitions; the rows of the table that their values are from; and those with no final state."""
        columns, results = self.draft.columns, self.options.results or self._results()
        terminated, truncated = columns["terminated"], columns["truncated"]
        self._check_ends(results)
        lost_rows = self._lost_rows(results)
        # Each lost row is a step too, which stands as its own successor until it is settled.
        before, after = np.append(self.before, lost_rows), np.append(self.after, lost_rows)
        order = grouped(self.episode[before])
        before, after = before[order], after[order]
        lost = before == after
        closes = np.isin(after, self.last) & ~np.isin(after, lost_rows)

        def side(values: np.ndarray, default: str) -> np.ndarray:
            chosen = self.options.results or self._blanks(values) or results or default
            return before if chosen == "leaving" else after

        origins = {"states": before, "episode": before}
        if "actions" in columns:
            origins["actions"] = after if self._actions_arrive(results) else before
        if "rewards" in columns:
            origins["rewards"] = side(columns["rewards"], "leaving")
        steps = {role: columns[role][rows] for role, rows in origins.items() if role in columns}
        steps |= {"next_states": columns["states"][after], "episode": self.episode[before]}
        for name, flag in ("terminated", terminated), ("truncated", truncated):
            steps[name] = flag[before] | (flag[after] & closes)
        # With no sign either way, a further column describes the state on its row, such as its cost.
        closing = self._closing_steps(lost_rows)
        info = {
            key: values[after if self._tells_of_the_end(values, closing) else side(values, "arriving")]
            for key, values in self.draft.info.items()
        }
        info |= {key: values[before] for key, values in self._info_of_states().items()}
        draft = Draft(steps, info, self.draft.notes)
        origins |= {"rows": before, "next_states": after}
        if not len(self.before_gap):
            return draft, origins, lost
        across = np.isin(before, self.before_gap)
        if across.all():
            raise DataError(f"{self.table.path} has no transition: each pair of rows has a gap. Raise max_gap=.")
        gaps.split(draft, across, ~across)
        return draft, {role: rows[~across] for role, rows in origins.items()}, lost[~across]

    def _info_of_states(self) -> dict[str, np.ndarray]:
        """The keys of info that describe the state on their row, whichever step the row's reward belongs to."""
        named = self.options.names("info_before")
        if not self.draft.info and not named:
            return {}
        following = np.full(len(self.table), -1)
        following[self.before] = self.after
        states = self.draft.columns["states"]
        next_states = states[following]
        next_states[self.last] = np.nan
        rows = info_timing.Rows(states, next_states, lambda: following)
        return info_timing.align(self.draft.info, rows, named)

    def _actions_arrive(self, results: str | None) -> bool:
        """Whether a row holds the action that led to it, so that a reset's row has none, or a filler of 0."""
        actions = self.draft.columns["actions"]
        if self._blanks(actions) == "arriving":
            return True
        by_chance = np.mean(~np.nan_to_num(actions[self.after]).any(axis=1)) ** len(self.first) > 1e-3
        if _filled(actions, self.first) or not _filled(actions, self.last) or by_chance or len(self.first) < 3:
            return False
        if results is None:
            problem = (
                "begins each episode, and last rows have actions, so a row's action may be the one that led to it. "
                'If so, give results="arriving"; if it is the one taken there, results="leaving".'
            )
            raise self.table.error(self.first[0], self.roles["actions"][0], problem)
        return results == "arriving"

    def _closing_steps(self, lost_rows: np.ndarray) -> np.ndarray:
        """The steps that arrive at a row from which no step leaves; none if ``results=`` or whole last rows decide."""
        columns, steps = self.draft.columns, np.flatnonzero(np.isin(self.after, np.setdiff1d(self.last, lost_rows)))
        whole = all(_filled(columns[role], self.after[steps]) for role in ("actions", "rewards") if role in columns)
        return (
            steps[:0] if self.options.results or (whole and not self.draft.ended[self.before[steps]].any()) else steps
        )

    def _tells_of_the_end(self, values: np.ndarray, closing: np.ndarray) -> bool:
        """Whether a column of info has news at the end of these steps, which "leaving" would lose."""
        final, before = self.after[closing], self.before[closing]
        if values.dtype.kind == "U":
            return bool(((values[final] != "") & (values[final] != values[before])).any())
        return _filled(np.where(values[final] == values[before], 0, values[final]), np.arange(len(final)))

    def _lost_rows(self, results: str | None) -> np.ndarray:
        """The last rows that record a terminating step, but not where it led."""
        terminated = self.draft.columns["terminated"]
        rows = self.last[terminated[self.last]] if results == "leaving" else self.last[:0]
        rows = rows[~np.isin(rows, self.after[terminated[self.before]])]  # the flag may stay on in the final row
        alone = np.setdiff1d(self.first[self.first == self.last], rows)
        # An episode that had only begun when the log stopped is no loss. Any other may have failed at its start.
        early = alone[(alone < self.first[self.first != self.last].max()) | terminated[alone]]
        if len(early):
            raise DataError(
                f"{self.table.place(early[0])}: this is an episode of one row, which holds no transition. "
                "Add its next state, or remove the row."
            )
        return rows

    def _check_ends(self, results: str | None) -> None:
        """Pairing rows across an end would make a reset look like a step."""
        beyond = self.draft.ended[self.before] & (~np.isin(self.after, self.last) | (results == "arriving"))
        if beyond.any():
            place = self.table.place(self.before[beyond.argmax()])
            raise DataError(
                f"{place}: the episode ends here, yet more of its steps follow. Give each episode its own number."
            )

    @staticmethod
    def cause(table: Table) -> str:
        return (
            f"{table.path} marks as terminated the last row of an episode, which has an action and no row after it "
            '(if that row is itself the final state, give results="arriving")'
        )
