"""Networks as they are shipped: ONNX graphs and torch modules, which say nothing of an environment's spaces.

A ``Network`` maps arrays to arrays. ``feeding`` works out how it takes an environment's observations, and ``reading``
which of its outputs is the action. Both use fixed trial observations, and raise where two answers are possible.
"""
