"""Margins against those of RTAMT."""

import numpy as np
import pytest

import safegym as sg
from tests.oracles import formulas, stl
from tests.specs.traces import judge_traces

TRACE = np.array([[1, 2], [-0.5, 1.5], [2.25, 0.75], [0.75, 1], [3, -1], [0.25, 0.5], [-2, -0.25], [1.5, 3]])


@pytest.mark.parametrize(
    ("formula", "margin"),
    [
        ("always(x[0] > -3)", 1.0),
        ("eventually(always(x[0] < 2))", 0.5),
        ("always(eventually(x[0] > 0.5, within=2))", 1.0),
        ("always(implies(x[0] > 2, eventually(x[1] < 0, after=1, within=3)))", 0.25),
        ("always(until(x[0] > -2.5, x[1] > 2.75))", 0.25),
        ("until(x[0] < 3.5, x[1] > 4, within=7)", -1.0),
        ("eventually(next(x[1] > 3.5) or x[0] == 4)", -0.5),
        ("always(abs(x[0] - prev(x[0])) <= 4, after=1)", 0.5),
    ],
)
def test_margins_that_rtamt_0_4_10_gave(formula, margin):
    lengths, margins = judge_traces(sg.Spec(formula, horizon=7), TRACE[:, None])
    assert lengths.tolist() == [7]
    assert margins.tolist() == [margin]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_random_formulas():
    pytest.importorskip("rtamt")
    rng = np.random.default_rng(1)
    compared = 0
    for _ in range(30):
        formula = stl.random_formula(rng, 3)
        states = rng.normal(size=(21, 5, 2))
        lengths, margins = judge_traces(sg.Spec(formulas.text(formula), horizon=20), states)
        monitor = stl.parsed(stl.text(formula))
        for row in np.flatnonzero(lengths):  # RTAMT needs two samples
            assert margins[row] == stl.margin(monitor, stl.dataset(states[: lengths[row] + 1, row]))
            compared += 1
    assert compared > 50
