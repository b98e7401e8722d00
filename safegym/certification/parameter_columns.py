"""Adds each episode's varied parameters to its states, so that the map and the envelope are over both."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from safegym.certification.estimate import Evidence
from safegym.frames import Layout
from safegym.rollouts.operating.conditions import Draws
from safegym.specs.parameter_columns import IgnoringParameters
from safegym.transitions import Transitions


def with_parameters(evidence: Evidence, draws: Draws) -> Evidence:
    """Widen every state of the evidence from d columns to d + p.

    Args:
        evidence: Of n episodes.
        draws: Their p parameters.
    """
    numbers = draws.numbers()
    state_names = [f"start_{name}" if name in draws.vary else name for name in evidence.layout.column_names()]
    layout = Layout.plain(evidence.layout.size + len(draws.vary), names=[*state_names, *draws.vary])
    samples = evidence.samples
    if samples is not None:
        samples = samples.take(samples.episodes < len(numbers))
        samples = samples._replace(states=np.hstack([samples.states, numbers[samples.episodes]], dtype=np.float32))
    return replace(
        evidence,
        spec=IgnoringParameters(evidence.spec, evidence.layout),
        layout=layout,
        starts=np.hstack([evidence.starts, numbers]),
        log=None if evidence.log is None else _widened_log(evidence.log, numbers, layout),
        samples=samples,
        is_markov=False,  # a learned step would let the parameters drift
        parameters=draws,
    )


def _widened_log(log: Transitions, numbers: np.ndarray, layout: Layout) -> Transitions:
    assert log.episode is not None
    log = log.take(log.episode < len(numbers))
    columns = log.columns()
    for name in ("states", "next_states"):
        columns[name] = np.hstack([columns[name], numbers[log.episode]])
    return Transitions.from_columns(columns, info=log.info, layout=layout, action_layout=log.action_layout)
