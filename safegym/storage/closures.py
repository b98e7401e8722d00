"""Pickling objects that hold closures, which plain pickle refuses."""

from __future__ import annotations

import cloudpickle


class HoldsClosures:
    """A base for them. It suits frozen dataclasses too."""

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))
