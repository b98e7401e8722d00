"""The state of a user's object at one moment, which can be compared with its present state and put back.

Putting the state back in place gives what a fresh copy would, and also where ``copy.deepcopy`` cannot: for globals,
closures and class attributes, and beside objects that cannot be copied, such as an ONNX session.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection
from typing import Any

from gymnasium import spaces

from safegym.frames import Layout
from safegym.introspection.generators import is_private_generator
from safegym.introspection.object_graph import CONTAINERS, SCALARS, as_array, is_opaque_iterator, is_own, walk
from safegym.introspection.ownership import UNSET, is_tensor
from safegym.introspection.places import Place, places_of

MAX_OBJECTS = 1_000_000
"""A snapshot covers this many objects, nearest to the root first."""
_PLACE_COST = 20
"""The fixed overhead of comparing a place, in the units of ``Place.cost``. One unit takes about 25 ns."""
_SMALL_PLACE_COST = 2_000
"""A place that costs at most this much to compare is small."""
_SMALL_PLACES_COST = 20_000
"""Small places, nearest first up to this total, are compared after every call. The others once a block."""


class Snapshot:
    """Saves all that ``root`` can reach.

    Args:
        root: Any object.
        outside: Objects that are not part of it, such as the environment.
        own_package: An installed package whose globals count as the user's.

    Attributes:
        generators: The random generators that it holds, apart from the global ones. Their state is not saved here.
        iterators: By name, the iterators that it holds, whose position cannot be seen.
        reaches_outside: Whether it holds one of the ``outside`` objects.
    """

    def __init__(self, root: Any, outside: Collection[Any] = (), own_package: str = "") -> None:
        self.generators: list[Any] = []
        self.iterators: dict[str, list[Any]] = {}
        self.reaches_outside = False
        self._own_package = own_package
        self._small: list[Place] = []
        self._large: list[Place] = []
        outside_ids = set(map(id, outside))
        budget = _SMALL_PLACES_COST

        def stop_at(item: Any) -> bool:
            return id(item) in outside_ids or isinstance(item, spaces.Space | Layout)

        for node in walk(root, limit=MAX_OBJECTS, stop_at=stop_at, own_package=own_package):
            if isinstance(node.item, (*SCALARS, Layout)):  # a layout changes only by caching
                continue
            if id(node.item) in outside_ids:
                self.reaches_outside = True
                if isinstance(action_space := getattr(node.item, "action_space", None), spaces.Space):
                    self.generators += _generators_of_space(action_space)
            elif isinstance(node.item, spaces.Space):
                self.generators += _generators_of_space(node.item)
            elif is_private_generator(node.item):
                self.generators.append(node.item)
            elif is_opaque_iterator(node.item):
                self.iterators.setdefault(node.name, []).append(node.item)
            else:
                for place in places_of(node, own_package):
                    if place.cost <= _SMALL_PLACE_COST and budget > 0:
                        self._small.append(place)
                        if place.cost:  # empty containers are checked together, at almost no cost
                            budget -= place.cost + _PLACE_COST
                    else:
                        self._large.append(place)
        self._group_places()

    def _group_places(self) -> None:
        """Sort the small places by the quickest way to compare them. A torch module has a dozen empty dicts."""
        self._empty_containers = []
        self._nonempty_checks = []
        for place in self._small:
            if isinstance(place.target, CONTAINERS) and not place.cost:
                self._empty_containers.append(place.target)
            else:
                self._nonempty_checks.append(place.changed)
        iterators = {id(iterator) for group in self.iterators.values() for iterator in group}
        places = self._small + self._large if iterators else []
        self._iterator_holders = [place for place in places if not iterators.isdisjoint(map(id, place.saved_values()))]

    def changed(self) -> bool:
        """Whether one of its small places has changed. This is quick enough to ask after every call."""
        return any(self._empty_containers) or any(changed() for changed in self._nonempty_checks)

    def changed_places(self) -> list[Place]:
        """All the places that have changed, large ones included."""
        candidates = self._small + self._large if self.changed() else self._large
        return [place for place in candidates if place.changed()]

    def forget(self, places: list[Place]) -> None:
        """Stop watching and restoring these places."""
        self._small = [place for place in self._small if place not in places]
        self._large = [place for place in self._large if place not in places]
        self._group_places()

    def restore(self) -> None:
        """Put every place back as it was."""
        for place in self.changed_places():
            place.restore(_itself)

    def renew_iterators(self) -> None:
        """Replace each iterator by a copy until the next ``restore``, so that the originals never advance."""
        copies = {id(iterator): _copy(iterator) for group in self.iterators.values() for iterator in group}
        for place in self._iterator_holders:
            place.restore(lambda value: copies.get(id(value), value))

    def is_set_up(self, place: Place) -> bool:
        """Whether a change is lazy initialisation on the first call, and not memory of what the agent has seen.

        Three changes count as initialisation: any inside a library's object, a model that is loaded into an attribute
        that was ``None`` or missing, and the ``training`` flag that ``net.eval()`` clears.

        Args:
            place: One of ``changed_places()``.
        """
        if not place.user_owned:
            return True
        for name, old, new in place.changes():
            is_data = isinstance(new, SCALARS + CONTAINERS) or as_array(new) is not None or is_tensor(new)
            is_network = hasattr(type(new), "state_dict")
            loaded = not is_data and (is_network or not is_own(type(new), self._own_package))
            if name != "training" and not (loaded and (old is None or old is UNSET)):
                return False
        return True


def _itself(value: Any) -> Any:
    return value


def _copy(iterator: Any) -> Any:
    """A copy, or the iterator itself where Python makes none: a generator, and from 3.14 those of ``itertools``."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            return copy.deepcopy(iterator)
        except Exception:  # each kind of iterator refuses in its own way
            return iterator


def _generators_of_space(space: Any) -> list[Any]:
    """Those that ``space.sample()`` draws from. Reading ``np_random`` makes one that does not exist yet."""
    found = [space.np_random]
    parts = getattr(space, "spaces", ())
    for part in parts.values() if isinstance(parts, dict) else parts:
        found += _generators_of_space(part)
    return found
