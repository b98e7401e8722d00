"""The log: transitions in memory, and the files that hold them.

``RecordingCallback`` is in ``safegym.transitions.callback``, which imports SB3.
"""

from safegym.transitions.log import Transitions
from safegym.transitions.recorder import RecordTransitions

__all__ = ["RecordTransitions", "Transitions"]
