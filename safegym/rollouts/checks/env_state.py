"""Checks whether copies of an environment can stand in for it, by comparing their attributes.

A counter, a table or a private generator may affect episodes too rarely for any sample to show it. So from time to time
each copy is reset under one fixed seed, and must then hold the same values as the first time.
"""

from __future__ import annotations

import inspect
import time
from collections.abc import Iterator
from typing import Any

from gymnasium.utils import EzPickle

from safegym.errors import EnvError
from safegym.introspection.fingerprint import MAX_OBJECTS, Fingerprint
from safegym.introspection.generators import global_generators, positions
from safegym.introspection.object_graph import walk
from safegym.introspection.ownership import defined_by_user
from safegym.introspection.snapshot import Snapshot
from safegym.rollouts.checks import findings
from safegym.rollouts.checks.probe import Probe, ProbeResult
from safegym.rollouts.schedule import Restart
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.batches import Batch
from safegym.rollouts.sources.copies import CopiesBatch

_TIME_SHARE = 0.03
_FREE_SECONDS = 0.05
"""The sweeps may take ``_FREE_SECONDS``, plus the fraction ``_TIME_SHARE`` of the time spent playing."""


class StateCheck:
    """Examines the environments of one process, by comparing their fingerprints after a probe.

    ``preflight`` runs once before the run, ``admit`` before each block, and ``sweep`` after each block.

    Args:
        probe: The reset and the step after which fingerprints are taken.

    Attributes:
        steps: The number of env steps that the check has taken.
        follows_seed: Whether another seed was seen to give other random numbers.
        sub_envs_differ: Whether the environments that the user gave hold different values.
        settings: The checksums of the attributes that are the same in every instance after the probe's reset.
    """

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.steps = 0
        self.follows_seed = True
        self.sub_envs_differ = False
        self.settings: dict[str, int] = {}
        # The (name, checksum) of values that survive a reset but are overwritten by the next step, and so are harmless.
        self._overwritten: set[tuple[str, int | None]] = set()
        # Attributes that merely identify an instance, such as a port number.
        self._instance_labels: set[str] = set()
        self._constructor_draws = False
        # Each environment's fingerprint after its first probe reset, by the environment's id.
        self._first_fingerprints: dict[int, Fingerprint] = {}
        # What any copy should hold after the probe's step, and after its reset.
        self._after_step = Fingerprint()
        self._reference = Fingerprint()
        self._next = 0
        self._seconds_left = _FREE_SECONDS

    def __getstate__(self) -> dict[str, Any]:
        """A worker compares its copies with its own first one, since a class that was sent there holds other things."""
        return {**vars(self), "_first_fingerprints": {}, "steps": 0}

    def preflight(self, batch: Batch, first_reset: ProbeResult) -> list[Restart]:
        """Play the probe twice in the first environment, with another seed in between, while a second copy stands idle.

        The two plays must agree, and the idle copy must not change. This takes two env steps.

        Args:
            batch: The plain environments.
            first_reset: The result of the probe's reset, which the first environment has just had.

        Returns:
            The findings, the most informative first.
        """
        single = batch.singles()[0]
        first_step = self._step(single, first_reset)
        neighbour, found = self._second_copy(batch)
        neighbour_states = [neighbour.fingerprint()] if neighbour else []
        other_seed = self.probe.other_seed().reset(single)
        neighbour_states += [neighbour.fingerprint()] if neighbour else []
        second_reset = self.probe.reset(single)
        second_step = self._step(single, second_reset)
        is_shared = neighbour is not None and any(map(neighbour.fingerprint().differences, neighbour_states))

        # A value that differs after the step is carried between episodes. One that differs only after the reset,
        # such as the last action, is a leftover that the step overwrites.
        carried = second_step.fingerprint.differences(first_step.fingerprint)
        leftovers = set(second_reset.fingerprint.differences(first_reset.fingerprint)) - set(carried)
        for result in (first_reset, second_reset):
            self._overwritten |= {(name, result.fingerprint.checksums.get(name)) for name in leftovers}
        self._reference = second_reset.fingerprint
        self._after_step = second_step.fingerprint
        self._first_fingerprints[id(single.members()[0])] = second_reset.fingerprint
        self.follows_seed = _follows_seed(second_reset, second_step, other_seed)
        varying = leftovers.union(carried)
        self.settings = {
            name: value for name, value in second_reset.fingerprint.checksums.items() if name not in varying
        }

        own_finding = _single_env_finding([first_reset, first_step], [second_reset, second_step], other_seed)
        if _seeds_globals_with_constant(second_reset, other_seed):
            found.append(findings.constant_global_seed())
        if neighbour is not None and isinstance(batch, CopiesBatch) and batch.make is not None:
            # Arrays that both copies share take no extra memory.
            sizes = neighbour_states[0].array_bytes
            shared = second_step.fingerprint.array_bytes
            batch.fit_in_memory(sum(size for key, size in sizes.items() if key not in shared))
        if neighbour is not None:
            found += self._compare_copies(batch, ignored=set(carried))
        if is_shared:
            return [own_finding or findings.shared_state(), *found]
        renews = any(finding.changes.get("new_instances") for finding in found)  # which leaves nothing to carry
        return found if own_finding is None or renews else [own_finding, *found]

    def admit(self, batch: Batch) -> None:
        """Examine each environment that has not played yet. Raises ``Restart`` if one differs from the first."""
        for finding in self._compare_copies(batch, ignored=set()):
            raise finding

    def sweep(self, batch: Batch, seconds_played: float, max_steps: float) -> None:
        """Probe environments that have played again, in rotation, for as long as the time budget lasts.

        Args:
            batch: The environments.
            seconds_played: The time spent playing since the last sweep, which adds to the budget.
            max_steps: The limit on ``steps``, the total of env steps that this check has taken.

        Raises:
            Restart: If one no longer holds what it held at its first probe.
        """
        self._seconds_left += _TIME_SHARE * seconds_played
        singles = batch.singles() if self._seconds_left > 0 else []
        for single in singles:
            may_step = self.steps + single.width <= max_steps
            began = time.perf_counter()
            self._next = (self._next + 1) % len(singles)
            self._require_as_before(singles[self._next], may_step=may_step)
            self._seconds_left -= time.perf_counter() - began
            if self._seconds_left <= 0:
                return

    def _step(self, single: Batch, after_reset: ProbeResult) -> ProbeResult:
        self.steps += single.width * (self.probe.action is not None)
        return self.probe.step(single, after_reset)

    def _second_copy(self, batch: Batch) -> tuple[Batch | None, list[Restart]]:
        """Make a second environment, and note whether its constructor draws random numbers.

        Returns:
            A batch of that one environment, or ``None`` if there can be none; and any findings.
        """
        if not isinstance(batch, CopiesBatch) or batch.width == 1:
            return None, []
        if batch.origin == "copied" and _has_custom_copying(batch.members()[0]):
            return None, [findings.unfaithful_copies()]
        generators = [*global_generators(), *Snapshot(batch.make, batch.members()).generators]
        try:
            with seeded_globals(stream(self.probe.seed, "probe constructor")):
                before = positions(generators)
                batch.reserve(2)
                self._constructor_draws = positions(generators) != before
        except (Exception, SystemExit):  # such as a simulator whose port or licence the first one holds
            return None, [findings.unfaithful_copies()]
        first, second = batch.members()[:2]
        if first.unwrapped is second.unwrapped:
            return None, [findings.shared_state()]
        return batch.singles()[1], []

    def _compare_copies(self, batch: Batch, ignored: set[str]) -> Iterator[Restart]:
        """Probe each new environment, and yield a finding if it differs in an attribute that is not ``ignored``."""
        if not isinstance(batch, CopiesBatch) or all(id(env) in self._first_fingerprints for env in batch.members()):
            return
        for single in batch.singles():
            if id(env := single.members()[0]) in self._first_fingerprints:
                continue
            try:
                result = self.probe.reset(single)
                # A deep copy holds twice what the original shares, so copies are compared with each other.
                if not self._first_fingerprints or (batch.origin == "copied" and len(self._first_fingerprints) == 1):
                    self._reference = result.fingerprint
                if not self._first_fingerprints:
                    self._after_step = self._step(single, result).fingerprint
                differing = [
                    name
                    for name in result.fingerprint.differences(self._reference)
                    if name not in ignored | self._instance_labels
                ]
                names = differing if self.sub_envs_differ else self._surviving_a_step(differing, single, result)
            except EnvError:
                if batch.origin == "given":
                    raise
                yield findings.unfaithful_copies()
                return
            self._first_fingerprints[id(env)] = result.fingerprint
            self.settings = {name: value for name, value in self.settings.items() if name not in names}
            # Whole numbers and text also differ between instances that are the same: an id, a port, a file's name.
            drawn = [name for name in names if self._constructor_draws or name in result.fingerprint.continuous]
            if batch.origin == "given":
                self.sub_envs_differ |= bool(names)
            elif drawn:
                yield findings.random_instances() if batch.origin == "constructed" else findings.unfaithful_copies()
                return
            else:
                self._instance_labels.update(names)

    def _require_as_before(self, single: Batch, *, may_step: bool) -> None:
        """Raise ``Restart`` if the probe's reset leaves an environment in another state than it did the first time."""
        result = self.probe.reset(single)
        first = self._first_fingerprints.setdefault(id(single.members()[0]), result.fingerprint)
        if private := _private_generator(first, result.fingerprint):
            raise findings.hidden_randomness(private)
        if may_step and (carried := self._surviving_a_step(result.fingerprint.differences(first), single, result)):
            raise findings.carried_state(carried[0])

    def _surviving_a_step(self, differing: list[str], single: Batch, result: ProbeResult) -> list[str]:
        """Of the names that differ after a reset, drop those that a step overwrites, such as the last action.

        That is shown for one value at a time, since a step may leave another value of the same name as it is.
        """
        values = {(name, result.fingerprint.checksums.get(name)) for name in differing} - self._overwritten
        if not values:
            return []
        after_step = self._step(single, result).fingerprint.differences(self._after_step)
        self._overwritten |= {(name, value) for name, value in values if name not in after_step}
        return sorted(name for name, _ in values if name in after_step)


def _has_custom_copying(env: Any) -> bool:
    """Whether it holds an object whose copy may lose something, as ``EzPickle`` loses all changes since __init__."""
    for _, item, _ in walk(env, limit=MAX_OBJECTS, stop_at=lambda item: isinstance(item, type)):
        methods = (getattr(type(item), name, None) for name in ("__getstate__", "__setstate__", "__deepcopy__"))
        if isinstance(item, EzPickle) or any(inspect.isfunction(m) and defined_by_user(m) for m in methods):
            return True
    return False


def _single_env_finding(first: list[ProbeResult], second: list[ProbeResult], other_seed: ProbeResult) -> Restart | None:
    """Compare two plays of the probe in one environment, each given as the results of its reset and its step."""
    before = first[-1].fingerprint
    after = second[-1].fingerprint
    private = _private_generator(before, after) or _unseeded_generator(second[0], other_seed)
    repeats = all(one.observed.matches(again.observed) for one, again in zip(first, second, strict=True))
    if private or not repeats:
        return findings.hidden_randomness(private)
    carried = after.differences(before) + [name for key, name in after.iterators.items() if key in before.iterators]
    return findings.carried_state(carried[0]) if carried else None


def _private_generator(first: Fingerprint, second: Fingerprint) -> str:
    """The name of a generator that the same seed has left at two positions."""
    for key, generator in second.generators.items():
        if key in first.generators and first.generators[key].position != generator.position:
            return generator.name
    return ""


def _unseeded_generator(first: ProbeResult, second: ProbeResult) -> str:
    """The name of a generator that two seeds leave at one position. A rare state may draw from it."""
    for key, generator in second.fingerprint.generators.items():
        if not generator.incidental and first.fingerprint.generators.get(key) == generator:
            return generator.name
    return ""


def _seeds_globals_with_constant(first: ProbeResult, second: ProbeResult) -> bool:
    """Whether resets under two different seeds moved a global generator to the same position."""
    return any(second.globals_moved.get(index) == position for index, position in first.globals_moved.items())


def _follows_seed(reset: ProbeResult, step: ProbeResult, other_seed: ProbeResult) -> bool:
    """Whether the environment's random numbers depend on the seed, through its own or the global generators."""
    under_seed = {generator.position for generator in reset.fingerprint.generators.values()}
    under_other_seed = {generator.position for generator in other_seed.fingerprint.generators.values()}
    draws_globally = bool(reset.globals_moved or step.globals_moved)
    return (under_seed != under_other_seed or draws_globally) and not _seeds_globals_with_constant(reset, other_seed)
