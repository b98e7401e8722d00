"""Whether copies of an environment can stand in for it, judged by what they hold.

A count, a table or a private generator may decide episodes too rare for any sample to show. So each copy is reset
under one seed from time to time, and must then hold what it held the first time.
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
from safegym.rollouts.checks.probe import Answer, Probe
from safegym.rollouts.schedule import Restart
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.batches import Batch
from safegym.rollouts.sources.copies import CopiesBatch

_TIME_SHARE = 0.03
_FREE_SECONDS = 0.05
"""Used copies are examined for this long, and for that share of the run's time."""


class StateCheck:
    """Examines the environments of one process.

    Attributes:
        steps: The env steps that it has taken.
        follows_seed: Whether another seed was seen to give other random numbers.
        sub_envs_differ: Whether the environments that the user gave hold different values.
        settings: The checksums of what every instance holds after the probe's reset.
    """

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.steps = 0
        self.follows_seed = True
        self.sub_envs_differ = False
        self.settings: dict[str, int] = {}
        self._overwritten: set[tuple[str, int | None]] = set()
        self._labels: set[str] = set()
        self._constructor_draws = False
        self._first_answers: dict[int, Fingerprint] = {}
        self._after_step = Fingerprint()
        self._reference = Fingerprint()
        self._next = 0
        self._seconds_left = _FREE_SECONDS

    def __getstate__(self) -> dict[str, Any]:
        """A worker compares its copies with its own first one, since a class that was sent there holds other things."""
        return {**vars(self), "_first_answers": {}, "steps": 0}

    def preflight(self, batch: Batch, first_reset: Answer) -> list[Restart]:
        """Plays the probe twice in the first environment, which has just been reset. That takes two steps.

        Returns:
            What was found, the most telling first.
        """
        single = batch.singles()[0]
        first_step = self._step(single, first_reset)
        neighbour, found = self._second_copy(batch)
        resting = [neighbour.fingerprint()] if neighbour else []
        other_seed = self.probe.other_seed().reset(single)
        resting += [neighbour.fingerprint()] if neighbour else []
        second_reset = self.probe.reset(single)
        second_step = self._step(single, second_reset)
        is_shared = neighbour is not None and any(map(neighbour.fingerprint().differences, resting))

        carried = second_step.held.differences(first_step.held)
        leftovers = set(second_reset.held.differences(first_reset.held)) - set(carried)
        for answer in (first_reset, second_reset):
            self._overwritten |= {(name, answer.held.checksums.get(name)) for name in leftovers}
        self._reference = second_reset.held
        self._after_step = second_step.held
        self._first_answers[id(single.members()[0])] = second_reset.held
        self.follows_seed = _follows_seed(second_reset, second_step, other_seed)
        moving = leftovers.union(carried)
        self.settings = {name: value for name, value in second_reset.held.checksums.items() if name not in moving}

        own = _own_finding([first_reset, first_step], [second_reset, second_step], other_seed)
        if _seeds_globals_with_constant(second_reset, other_seed):
            found.append(findings.constant_global_seed())
        if neighbour is not None and isinstance(batch, CopiesBatch) and batch.make is not None:
            sizes = resting[0].array_bytes
            batch.fit_in_memory(sum(size for key, size in sizes.items() if key not in second_step.held.array_bytes))
        if neighbour is not None:
            found += self._compare_copies(batch, ignored=set(carried))
        if is_shared:
            return [own or findings.shared_state(), *found]
        renews = any(finding.changes.get("new_instances") for finding in found)  # which leaves nothing to carry
        return found if own is None or renews else [own, *found]

    def admit(self, batch: Batch) -> None:
        """Examine each environment that has not played yet. Raises ``Restart`` if one differs from the first."""
        for finding in self._compare_copies(batch, ignored=set()):
            raise finding

    def sweep(self, batch: Batch, seconds_played: float, most_steps: float) -> None:
        """Examine environments that have played, in turn.

        Args:
            batch: The environments.
            seconds_played: Since the last sweep. A share of that time may be spent.
            most_steps: What ``steps`` may grow to.

        Raises:
            Restart: If one has changed.
        """
        self._seconds_left += _TIME_SHARE * seconds_played
        singles = batch.singles() if self._seconds_left > 0 else []
        for single in singles:
            may_step = self.steps + single.width <= most_steps
            began = time.perf_counter()
            self._next = (self._next + 1) % len(singles)
            self._require_as_before(singles[self._next], may_step=may_step)
            self._seconds_left -= time.perf_counter() - began
            if self._seconds_left <= 0:
                return

    def _step(self, single: Batch, after_reset: Answer) -> Answer:
        self.steps += single.width * (self.probe.action is not None)
        return self.probe.step(single, after_reset)

    def _second_copy(self, batch: Batch) -> tuple[Batch | None, list[Restart]]:
        """Makes one more environment, and notes whether its constructor draws random numbers."""
        if not isinstance(batch, CopiesBatch) or batch.width == 1:
            return None, []
        if batch.origin == "copied" and _copies_by_its_own_rules(batch.members()[0]):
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
        if not isinstance(batch, CopiesBatch) or all(id(env) in self._first_answers for env in batch.members()):
            return
        for single in batch.singles():
            if id(env := single.members()[0]) in self._first_answers:
                continue
            try:
                answer = self.probe.reset(single)
                # A deep copy holds twice what the original shares, so copies are compared with each other.
                if not self._first_answers or (batch.origin == "copied" and len(self._first_answers) == 1):
                    self._reference = answer.held
                if not self._first_answers:
                    self._after_step = self._step(single, answer).held
                differing = [
                    name for name in answer.held.differences(self._reference) if name not in ignored | self._labels
                ]
                names = differing if self.sub_envs_differ else self._lasting(differing, single, answer)
            except EnvError:
                if batch.origin == "given":
                    raise
                yield findings.unfaithful_copies()
                return
            self._first_answers[id(env)] = answer.held
            self.settings = {name: value for name, value in self.settings.items() if name not in names}
            # Whole numbers and text also differ between instances that are the same: an id, a port, a file's name.
            drawn = [name for name in names if self._constructor_draws or name in answer.held.continuous]
            if batch.origin == "given":
                self.sub_envs_differ |= bool(names)
            elif drawn:
                yield findings.random_instances() if batch.origin == "constructed" else findings.unfaithful_copies()
                return
            else:
                self._labels.update(names)

    def _require_as_before(self, single: Batch, *, may_step: bool) -> None:
        answer = self.probe.reset(single)
        first = self._first_answers.setdefault(id(single.members()[0]), answer.held)
        if private := _private_generator(first, answer.held):
            raise findings.hidden_randomness(private)
        if may_step and (carried := self._lasting(answer.held.differences(first), single, answer)):
            raise findings.carried_state(carried[0])

    def _lasting(self, differing: list[str], single: Batch, answer: Answer) -> list[str]:
        """Of the names that differ after a reset, drop those that a step overwrites, such as the last action.

        That is shown for one value at a time, since a step may leave another value of the same name as it is.
        """
        values = {(name, answer.held.checksums.get(name)) for name in differing} - self._overwritten
        if not values:
            return []
        after_step = self._step(single, answer).held.differences(self._after_step)
        self._overwritten |= {(name, value) for name, value in values if name not in after_step}
        return sorted(name for name, _ in values if name in after_step)


def _copies_by_its_own_rules(env: Any) -> bool:
    """Whether it holds an object whose copy may lose something, as ``EzPickle`` loses all changes since __init__."""
    for _, item, _ in walk(env, limit=MAX_OBJECTS, stop_at=lambda item: isinstance(item, type)):
        methods = (getattr(type(item), name, None) for name in ("__getstate__", "__setstate__", "__deepcopy__"))
        if isinstance(item, EzPickle) or any(inspect.isfunction(m) and defined_by_user(m) for m in methods):
            return True
    return False


def _own_finding(first: list[Answer], second: list[Answer], other_seed: Answer) -> Restart | None:
    """Compares two plays of the probe in one environment, each a reset and a step."""
    before = first[-1].held
    after = second[-1].held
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


def _unseeded_generator(first: Answer, second: Answer) -> str:
    """The name of a generator that two seeds leave at one position. A rare state may draw from it."""
    for key, generator in second.held.generators.items():
        if not generator.incidental and first.held.generators.get(key) == generator:
            return generator.name
    return ""


def _seeds_globals_with_constant(first: Answer, second: Answer) -> bool:
    return any(second.globals_moved.get(index) == position for index, position in first.globals_moved.items())


def _follows_seed(reset: Answer, step: Answer, other_seed: Answer) -> bool:
    own = [{generator.position for generator in answer.held.generators.values()} for answer in (reset, other_seed)]
    draws_globally = bool(reset.globals_moved or step.globals_moved)
    return (own[0] != own[1] or draws_globally) and not _seeds_globals_with_constant(reset, other_seed)
