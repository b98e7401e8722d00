"""An MDP from Storm's explicit DRN format: a header, and then a line for each state, choice and transition."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from fractions import Fraction
from typing import Any
from urllib.parse import unquote

import numpy as np
from scipy import sparse

from safegym.errors import DataError
from safegym.mdp.choices import choice_arguments, with_labels
from safegym.mdp.model_text import read_model_text
from safegym.mdp.npz_file import STORED_MDP
from safegym.mdp.states import SUM_TOLERANCE, States
from safegym.storage.files import PathLike

COST = "cost"
"""The reward model that is the cost, unless another is asked for."""
START = "initial_probability"
"""The reward model in which safegym's files keep a start distribution that is not uniform."""
_NO_LABEL = "__NOLABEL__"
_STATE = r"^state\s+(\d+)\s*(?:!\S+\s*)?(?:\[([^\]]*)\])?\s*(.*)$"
_ACTION = r"^action\s+([^\s\[]+)\s*(?:\[([^\]]*)\])?$"
_MAX_LISTED_LABELS = 12


def read_drn(path: PathLike, unsafe: Any, goal: Any, cost: str | None) -> dict[str, Any]:
    """Read a file into the keyword arguments of ``MDP``. ``MDP.load`` describes the arguments and the errors."""
    file = _File(path)
    rewards = file.reward_models
    notes = list(file.own.get("notes", ()))
    if cost is None and COST in rewards:
        cost = COST
    if cost is None and rewards:
        notes.append(f"Each step costs 1. The file's reward structures are: {', '.join(map(repr, rewards))}.")
    if cost is not None and cost not in rewards:
        known = ", ".join(map(repr, rewards)) or "none"
        raise DataError(f"{path} has no reward structure {cost!r}. It has: {known}. Give one of them as the cost.")
    costs = None if cost is None else file.choice_rewards(cost)
    label, label_names, is_action = file.choice_labels()
    arguments = choice_arguments(file.matrix(), file.first_choice, label, label_names, costs, is_action=is_action)
    states = States(file.n_states, file.state_names())
    unsafe = file.states_of(unsafe, "unsafe", states)
    goal = file.states_of(goal, "goal", states)
    arguments = with_labels(arguments, unsafe, goal, file.labelled("init"), file.labelled("deadlock"))
    if file.own:
        arguments["terminal"] = file.labelled("terminal")
        if START in rewards:
            arguments["initial"] = file.state_rewards(START)
    if not file.own or (unsafe & goal).any():  # a saved model has its own notes, and means its start as it stands
        notes += arguments["notes"]
    return arguments | {"state_names": states.names, "notes": notes}


class _File:
    """A parsed file with S states and C choices. Polars works on all the lines at once."""

    def __init__(self, path: PathLike) -> None:
        import polars as pl

        self.path = path
        text = read_model_text(path)
        body = re.search(r"^[ \t]*@model[ \t]*$", text, re.MULTILINE)
        if body is None:
            raise DataError(f"{path} has no line '@model', so it is cut short or is not a DRN file. Export it again.")
        self._read_header(text[: body.start()])
        self._first_line = text.count("\n", 0, body.start()) + 1
        lines = pl.Series([text[body.end() :]]).str.split("\n").explode()
        self._lines = lines = lines.str.strip_chars()
        is_state = lines.str.starts_with("state").to_numpy()
        is_action = lines.str.starts_with("action").to_numpy()
        is_skipped = (lines.str.starts_with("//") | (lines == "")).to_numpy()
        self._state_lines = np.flatnonzero(is_state)
        self._action_lines = np.flatnonzero(is_action)
        self._entry_lines = np.flatnonzero(~(is_state | is_action | is_skipped))
        self._states = self._fields(self._state_lines, _STATE)
        self._actions = self._fields(self._action_lines, _ACTION)
        self.n_states = len(self._state_lines)
        self.first_choice = np.append(self._action_lines.searchsorted(self._state_lines), len(self._action_lines))
        self._first_entry = np.append(self._entry_lines.searchsorted(self._action_lines), len(self._entry_lines))
        self._check_outline(is_state, is_action, is_skipped)
        # States share few sets of labels, so each set is split once.
        self._label_set, texts = _distinct(self._states[2])
        self._label_sets = [{word.strip('"') for word in re.findall(r'"[^"]*"|\S+', text)} for text in texts]

    def _read_header(self, text: str) -> None:
        self.own: dict[str, Any] = {}
        """What a file of safegym's has in its first comment."""
        if stamp := re.match(r'\s*// (\{"format": "safegym .*)', text):
            try:
                self.own = json.loads(stamp[1])
                self.own["action_names"] = list(map(str, self.own["action_names"]))
                self.own["notes"] = list(map(str, self.own["notes"]))
            except (ValueError, KeyError, TypeError, RecursionError):
                raise DataError(f"The first line of {self.path} is damaged. Save or copy it again.") from None
            STORED_MDP.check(self.own, self.path)
        text = re.sub(r"(?m)^[ \t]*//.*\n", "", text)
        self._sections = dict(re.findall(r"(?m)^[ \t]*@(\w+):?[ \t]*\n?([^@]*)", text))
        kind = self._sections.get("type", "").strip()
        if kind.upper() not in ("DTMC", "MDP"):
            raise DataError(f"{self.path} is a model of type {kind or 'unknown':.40}. Give a DTMC or an MDP.")
        if self._sections.get("parameters", "").strip() or "interval" in self._sections.get("value_type", ""):
            raise DataError(f"{self.path} has parameters or intervals. Export it with a number for each probability.")
        names = self._sections.get("reward_models", "").partition("\n")[0]
        self.reward_models: list[str] = names.removesuffix(" ").split(" ") if names else []  # a name may be empty
        self._placeholders = dict(re.findall(r"(\$\S+)\s*:\s*(.*\S)", self._sections.get("placeholders", "")))

    def _check_outline(self, is_state: np.ndarray, is_action: np.ndarray, is_skipped: np.ndarray) -> None:
        """States must come in order, each with its choices, and each choice with its transitions."""
        for section, count in (("nr_states", self.n_states), ("nr_choices", len(self._action_lines))):
            stated = self._sections.get(section, "").strip()
            if (stated or section == "nr_states") and (stated != str(count) or not count):
                raise DataError(
                    f"{self.path} gives @{section} as {stated!r:.40}, and lists {count:,}. It may be cut short; export "
                    "or copy it again."
                )
        indices = self._states[0].cast(int, strict=False).to_numpy()
        self._require(indices == np.arange(self.n_states), self._state_lines, "The states must count up from 0")
        kept = np.flatnonzero(~is_skipped)
        self._require(is_state[kept[:1]], kept, "The model must begin with a state")
        self._require(np.diff(self.first_choice) > 0, self._state_lines, "The state has no action")
        self._require(np.diff(self._first_entry) > 0, self._action_lines, "The action has no transition")
        self._require(is_state[kept[:-1]] <= is_action[kept[1:]], kept[1:], "An action must follow each state")

    def matrix(self) -> sparse.csr_array:
        """``(C, S)`` probabilities."""
        lines = self._entry_lines
        parts = self._lines.gather(lines).str.splitn(":", 2).struct.unnest()
        targets = parts.to_series(0).str.strip_chars().cast(int, strict=False).fill_null(-1).to_numpy()
        self._require((targets >= 0) & (targets < self.n_states), lines, "A transition must be 'STATE : PROBABILITY'")
        probabilities = self._numbers(parts.to_series(1), lines)
        self._require(probabilities >= 0, lines, "The probability is negative")
        totals = np.add.reduceat(probabilities, self._first_entry[:-1])
        self._require(np.abs(totals - 1) <= SUM_TOLERANCE, self._action_lines, "The probabilities do not sum to 1")
        return sparse.csr_array((probabilities, targets, self._first_entry), shape=(len(totals), self.n_states))

    def choice_labels(self) -> tuple[np.ndarray, list[str], bool]:
        """The ``(C,)`` index of each choice's label; the labels; and whether they are the actions of a saved MDP."""
        label, texts = _distinct(self._actions[0])
        if self.own:
            index = {name: place for place, name in enumerate(self.own["action_names"])}
            action = np.array([index.get(unquote(text), -1) for text in texts])[label]
            is_new = np.diff(action, prepend=-1) > 0
            is_new[self.first_choice[:-1]] = True
            if (is_new & (action >= 0)).all():  # or else the file was edited
                return action, self.own["action_names"], True
        # Where Storm has built no labels, it numbers each state's choices.
        names, merged = np.unique(["" if t == _NO_LABEL or t.isdecimal() else t for t in texts], return_inverse=True)
        return merged[label], names.tolist(), False

    def state_rewards(self, name: str) -> np.ndarray:
        """``(S,)``: those of a reward model."""
        return self._rewards(self._states[1], self._state_lines, name)

    def choice_rewards(self, name: str) -> np.ndarray:
        """``(C,)``: the reward of each choice, with that of its state."""
        of_states = np.repeat(self.state_rewards(name), np.diff(self.first_choice))
        return of_states + self._rewards(self._actions[1], self._action_lines, name)

    def state_names(self) -> list[str] | None:
        """The comments ``//[...]`` under the states, if each state has one and they all differ."""
        names = self._lines.gather(self._state_lines + 1).str.extract(r"^//\s*\[(.*)\]$")
        if not self.own:
            names = names.str.replace_all(r"\s+", " ").str.strip_chars()
        return None if names.null_count() or names.n_unique() < self.n_states else names.to_list()

    def labelled(self, label: str) -> np.ndarray:
        """``(S,)`` booleans: the states that have a label."""
        return np.array([label in labels for labels in self._label_sets])[self._label_set]

    def states_of(self, given: Any, what: str, states: States) -> np.ndarray:
        """``(S,)`` booleans, from labels or states; by default those with the label ``what``."""
        if given is None:
            return self.labelled(what)
        texts = [given] if isinstance(given, str) else given
        if not isinstance(texts, list | tuple | set) or not all(isinstance(text, str) for text in texts):
            return states.mask(given, what)
        known = set().union(*self._label_sets)
        mask = np.zeros(self.n_states, bool)
        for text in texts:
            if text.strip('"') in known:
                mask |= self.labelled(text.strip('"'))
                continue
            try:
                mask |= states.mask(text, what)
            except DataError:
                listed = ", ".join(sorted(known)[:_MAX_LISTED_LABELS]) or "it has none"
                raise DataError(f"{self.path} has no label or state {text!r}. Use its labels: {listed}.") from None
        return mask

    def _rewards(self, cells: Any, lines: np.ndarray, name: str) -> np.ndarray:
        """One reward model's number in each list between brackets. A line with no list has 0."""
        own = cells.str.split(",").list.get(self.reward_models.index(name), null_on_oob=True)
        self._require((own.is_null() == cells.is_null()).to_numpy(), lines, "A reward is missing")
        return self._numbers(own.fill_null("0"), lines)

    def _numbers(self, cells: Any, lines: np.ndarray) -> np.ndarray:
        """Decimals, and the fractions and placeholders of an exact export."""
        cells = cells.fill_null("").str.strip_chars()
        values = cells.cast(float, strict=False).to_numpy(writable=True)
        if (others := np.flatnonzero(np.isnan(values))).size:
            index, texts = _distinct(cells.gather(others))
            values[others] = np.array([_fraction(self._placeholders.get(text, text)) for text in texts])[index]
        self._require(np.isfinite(values), lines, "A number is missing, or is not a finite decimal or a fraction")
        return values

    def _fields(self, lines: np.ndarray, pattern: str) -> list[Any]:
        """A column for each group of a regular expression, which each of these lines must match."""
        fields: list[Any] = self._lines.gather(lines).str.extract_groups(pattern).struct.unnest().get_columns()
        self._require(fields[0].is_not_null().to_numpy(), lines, "This is neither a state nor an action")
        return fields

    def _require(self, holds: np.ndarray, lines: np.ndarray, problem: str) -> None:
        if not holds.all():
            line = int(lines[holds.argmin()])
            raise DataError(
                f"{self.path}, line {self._first_line + line} ({self._lines[line]!r:.60}): {problem}. Correct the "
                "file, or export it again."
            )


def _distinct(cells: Any) -> tuple[np.ndarray, list[str]]:
    """The index of each cell of a Polars series among its distinct texts, and those texts."""
    import polars as pl

    texts = cells.unique(maintain_order=True)
    return cells.cast(pl.Enum(texts)).to_physical().to_numpy().astype(int), texts.to_list()


def _fraction(text: str) -> float:
    if match := re.fullmatch(r"\(?(-?\d+)\)?(?:\s*/\s*\(?(\d+)\)?)?", text):
        with suppress(ValueError, ArithmeticError):
            return float(Fraction(int(match[1]), int(match[2] or 1)))
    return np.nan
