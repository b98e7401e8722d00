"""Batches of states as flat arrays, which is the form in which all other packages exchange them."""

from safegym.frames.frame import Frame, state_text, thinned
from safegym.frames.info import Info, InfoColumns, InfoRows
from safegym.frames.layout import Field, Layout
from safegym.frames.names import state_names

__all__ = ["Field", "Frame", "Info", "InfoColumns", "InfoRows", "Layout", "state_names", "state_text", "thinned"]
