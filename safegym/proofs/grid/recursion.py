"""The backward pass: dynamic programming (Abate et al., 2008) on cells, for a lower and an upper bound on the risk.

Soundness needs only that each cell's box holds its successors. Whatever a grid leaves out has the bounds 0 and 1.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from safegym.proofs.grid.cells import on_axis, shrinking_first
from safegym.proofs.grid.layers import Layer
from safegym.proofs.grid.planes import PlanePass

_KEPT_STEPS = 8
"""Of the steps that share their grids, about this many keep their bounds for ``losses``, and stand for the others."""


def backward(layers: list[Layer], check_time: Callable[[], None]) -> tuple[np.ndarray, np.ndarray | None]:
    """Give each layer its flat ``risks``, ``expected`` and ``places``.

    Returns:
        For the first layer, ``(2, *shape)`` flat bounds on the risk, and its planes if the layers allow any.
    """
    stride = -(-len(layers) // _KEPT_STEPS)
    later: Any = None
    kept = layers[-1]
    tilted = PlanePass(layers, check_time) if layers[0].successors is not None else None
    for step, layer in reversed(list(enumerate(layers))):
        check_time()
        risks = np.zeros((2, layer.grid.size))
        risks[1] = 1
        expected = later
        places = None
        if layer.means is not None and layer.boxes is not None:
            # The columns of the noise are independent, so each is integrated in turn.
            for axis in shrinking_first(later.shape[1:], layer.means.shape):
                if axis in layer.kernels:
                    expected = on_axis(layer.kernels[axis].expect, expected, axis)
                    check_time()
            places = layer.boxes.write_extremes(expected, risks, layer.open)
            layer.boxes = None
        later = risks.reshape(2, *layer.grid.shape)
        # Unsafe overrules reached, so it is written last.
        np.copyto(later[0], 0, where=layer.may_succeed)
        np.copyto(later[0], 1, where=layer.must_fail)
        np.copyto(later[1], 0, where=layer.must_succeed)
        np.copyto(later[1], 1, where=layer.may_fail)

        if tilted is not None:
            tilted.step(layer, later)

        if kept.slot != layer.slot or kept.places is None or (step - 1) % stride == 0:
            kept = layer
            kept.risks = later.astype(np.float32) if step else later
            kept.expected = None if places is None else expected.astype(np.float32)
            kept.places = places
        layer.risks = kept.risks
        layer.expected = kept.expected
        layer.places = kept.places
    return later, None if tilted is None else tilted.risk_planes()
