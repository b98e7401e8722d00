"""No finite log breaks the linear algebra."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import safegym as sg
from safegym.embedding.learning.ensemble import ENSEMBLE_SIZE

KINDS = {
    "smooth": lambda path, rng: rng.normal(size=len(path)).cumsum(),
    "constant": lambda path, rng: np.full(len(path), 3.0),
    "duplicate": lambda path, rng: path,
    "almost a duplicate": lambda path, rng: path + 1e-7 * rng.normal(size=len(path)),
    "function of another": lambda path, rng: np.sin(path),
    "rarely non-zero": lambda path, rng: rng.normal(size=len(path)) * (rng.random(len(path)) < 0.02),
    "rare flag": lambda path, rng: 1.0 * (rng.random(len(path)) < 0.02),
    "one outlier": lambda path, rng: path + 1e9 * (np.arange(len(path)) == 7),
    "clock": lambda path, rng: np.arange(len(path)) % 12.0,
}
COLUMNS = st.tuples(st.sampled_from(list(KINDS)), st.sampled_from([1.0, 1.0, 1e-60, 1e-12, 1e12, 1e60]))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    columns=st.lists(COLUMNS, min_size=1, max_size=6),
    copies=st.sampled_from([1, 1, 4, 70]),
    rows=st.sampled_from([20, 45, 300]),
    seed=st.integers(0, 1000),
)
def test_any_finite_log_gives_probabilities(columns, copies, rows, seed):
    rng = np.random.default_rng(seed)
    path = rng.normal(size=rows + 1).cumsum()
    states = np.tile(np.column_stack([scale * KINDS[kind](path, rng) for kind, scale in columns]), copies)
    log = sg.Transitions(states[:-1], states[:-1, -1:], states[1:])
    member_ids = np.arange(ENSEMBLE_SIZE)

    model = sg.fit(log, seed=seed)
    after, _ = model.estimator.dynamics.step(
        log.states[member_ids].T, log.actions[member_ids].T, rng.random((ENSEMBLE_SIZE, 4)), member_ids
    )
    safety = model.evaluate(lambda x: x[:, -1:], sg.ReachAvoid("total(x[0]) >= 0", horizon=2))

    assert np.isfinite(after).all()
    assert np.isfinite(safety(np.abs(states[:1]))).all()


def test_values_whose_squares_overflow_are_refused():
    states = 1e200 * np.random.default_rng(0).normal(size=(50, 1))
    with pytest.raises(sg.SafeGymError, match="Rescale"):
        sg.fit(sg.Transitions(states, None, states[::-1]))
