"""Pickling objects that hold closures, which plain pickle refuses."""

from __future__ import annotations

import cloudpickle


class HoldsClosures:
    """A mixin that pickles an object's attributes with cloudpickle, so that it can be sent to a worker process.

    It restores them through ``vars``, which also works for frozen dataclasses.
    """

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))
