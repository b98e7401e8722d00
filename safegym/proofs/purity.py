"""Traces the user's code, and checks that the graph is all that the code does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from safegym.errors import SafeGymError
from safegym.introspection.generators import ENTROPY, positions
from safegym.introspection.global_draws import GlobalDraws
from safegym.introspection.snapshot import Snapshot
from safegym.proofs.symbolic.affine import affine_bounds
from safegym.proofs.symbolic.functions import trace
from safegym.proofs.symbolic.graph import Graph, Unsupported
from safegym.rollouts.seeds import seeded_globals

_PURE = "A proof takes a pure function, and noise only through Equations' noise=."


def pure_graph(traced: Callable[[Any], Any], real: Callable[[Any], Any], owner: Any, examples: np.ndarray) -> Graph:
    """The graph of a function of states.

    Args:
        traced: The function, for a traced batch of one state.
        real: The same for ``(n, d)`` numbers, as an episode calls it.
        owner: The user's object that both call, which must not change.
        examples: ``(n, d)`` states, at which the graph must enclose what ``real`` gives.

    Raises:
        Unsupported: If it leaves the subset of NumPy, draws, keeps state, or mixes the rows of a batch.
    """
    with seeded_globals(np.random.SeedSequence(0)), np.errstate(all="ignore"):
        real(examples[-1:].copy())  # which may fill a cache
        snapshot = Snapshot(owner)
        generators = [ENTROPY, *snapshot.generators]
        before = positions(generators)
        with GlobalDraws(uses_hook=True).watch() as drawn:
            values = np.asarray(real(examples.copy()), float).reshape(len(examples), -1).T
        if drawn or positions(generators) != before:
            raise Unsupported(f"draws random numbers. {_PURE}")
        if snapshot.iterators or any(place.user_owned for place in snapshot.changed_places()):
            raise Unsupported(f"keeps state: a call changed what it holds. {_PURE}")
        graph = _traced(traced, examples.shape[1])
        if not graph.matches(_traced(traced, examples.shape[1])):
            raise Unsupported(f"keeps state or draws random numbers: two calls differed. {_PURE}")
    form = affine_bounds(graph, examples.T, examples.T)
    is_wrong = form.low.shape != values.shape or ((values < form.low) | (values > form.high)).any()
    if is_wrong:
        raise Unsupported(
            "gives other results for a batch of numbers than for one traced state. It must treat each row on its own, "
            "as with x[:, 0] and axis=1, and must not ask for the type of its argument."
        )
    return graph


def _traced(function: Callable[[Any], Any], size: int) -> Graph:
    try:
        return trace(function, size)
    except Exception as error:  # it has just run on numbers, so the fault is that it cannot be traced
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, Unsupported):
            cause = cause.__cause__ or cause.__context__
        if cause is not None:
            raise Unsupported(str(cause)) from error
        kind = "" if isinstance(error, SafeGymError) else f"{type(error).__name__}: "
        raise Unsupported(
            f"cannot be traced ({kind}{error}). Write it with NumPy's arithmetic, matrix products, elementary "
            "functions, clip, where, minimum, maximum, fixed indices and stacking. Give a network itself, and not a "
            "function that calls it."
        ) from error
