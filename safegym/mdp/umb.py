"""The arrays of a model that Storm has built, from its export in the Unified Markov Binary format (UMB).

stormpy gives a matrix only entry by entry. The export is a tar archive of plain arrays, which NumPy reads whole.
"""

from __future__ import annotations

import json
import tarfile
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from safegym.mdp.valuations import Valuations


class Export:
    """An open UMB archive, with S states and C choices."""

    def __init__(self, archive: tarfile.TarFile) -> None:
        self._archive = archive
        self._members = set(archive.getnames())
        self._index = json.loads(self._bytes("index.json"))
        self.n_states: int = self._index["transition-system"]["#states"]
        self.n_choices: int = self._index["transition-system"]["#choices"]

    def first_choice(self) -> np.ndarray:
        """``(S + 1,)``: the first choice of each state, and then C."""
        return self._offsets("state-to-choices.bin", self.n_states)

    def matrix(self) -> sparse.csr_array:
        """``(C, S)`` probabilities."""
        probabilities = self._array("branch-to-probability.bin", "<f8")
        targets = self._array("branch-to-target.bin", "<i8")
        first_branch = self._offsets("choice-to-branches.bin", self.n_choices)
        return sparse.csr_array((probabilities, targets, first_branch), shape=(self.n_choices, self.n_states))

    def initial(self) -> np.ndarray:
        """``(S,)`` booleans: the initial states."""
        return self._mask("state-is-initial.bin")

    def labelled(self, label: str) -> np.ndarray:
        """``(S,)`` booleans: the states that have a label."""
        return self._mask(f"annotations/aps/{self._annotations('aps')[label]}/states/values.bin")

    def choice_labels(self) -> tuple[np.ndarray, list[str]]:
        """The ``(C,)`` index of each choice's label, and the labels."""
        if "actions/choices/strings.bin" not in self._members:
            return np.zeros(self.n_choices, int), [""]
        text = self._bytes("actions/choices/strings.bin")
        offsets = self._array("actions/choices/string-mapping.bin", "<i8")
        labels = [text[start:end].decode() for start, end in pairwise(offsets)]
        if "actions/choices/values.bin" not in self._members:
            return np.zeros(self.n_choices, int), labels
        return self._array("actions/choices/values.bin", "<i4"), labels

    def reward(self, name: str) -> np.ndarray:
        """``(C,)``: the reward of each choice in a reward structure, with that of its state."""
        folder = f"annotations/rewards/{self._annotations('rewards')[name]}"
        total = np.zeros(self.n_choices)
        if (member := f"{folder}/states/values.bin") in self._members:
            total += np.repeat(self._array(member, "<f8"), np.diff(self.first_choice()))
        if (member := f"{folder}/choices/values.bin") in self._members:
            total += self._array(member, "<f8")
        return total

    def valuations(self) -> Valuations | None:
        """The values of the variables in each state, if there are any variables."""
        if "valuations/states/valuations.bin" not in self._members:
            return None
        (layout,) = self._index["valuations"]["states"]["classes"]
        packed = self._array("valuations/states/valuations.bin", "u1")
        return Valuations(packed.reshape(self.n_states, -1), layout["variables"])

    def _annotations(self, kind: str) -> dict[str, str]:
        """The folder of each label or reward structure, by its name."""
        return {entry.get("alias", ""): key for key, entry in self._index["annotations"][kind].items()}

    def _offsets(self, member: str, count: int) -> np.ndarray:
        """The archive leaves out offsets that are 0, 1, 2 and so on."""
        return self._array(member, "<i8") if member in self._members else np.arange(count + 1)

    def _mask(self, member: str) -> np.ndarray:
        return np.unpackbits(self._array(member, "u1"), count=self.n_states, bitorder="little").view(bool)

    def _array(self, member: str, dtype: str) -> np.ndarray:
        return np.frombuffer(self._bytes(member), dtype)

    def _bytes(self, member: str) -> bytes:
        file: Any = self._archive.extractfile(member)
        return bytes(file.read())
