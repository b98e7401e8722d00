"""The clauses, signals and margins of a certificate, live and from its file."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

import safegym as sg
from safegym import report
from safegym.errors import ArgumentError
from tests.oracles.toys import Scripted, echo
from tests.report.pages import DOLLARS, MARKUP, Drift, axis, idle, page_of

ROWS = [0, 1, 5, 4, 3.5, 0]
NAME = MARKUP + DOLLARS


@cache
def scripted():
    clauses = {
        NAME: f"always(implies(x[0] > 2 * 2, eventually(3 >= x[0], within=2))) and always(env.mode != {DOLLARS!r})",
        "rare": "always(implies(x[0] > 9, next(x[0] < 0)))",
    }
    return sg.certify(echo, Scripted(ROWS), sg.Spec(clauses, horizon=5), episodes=1, estimate=False)


def loaded(cert, folder):
    cert.save(folder / "cert.json")
    return sg.Certificate.load(folder / "cert.json")


def test_signals_show_the_term_its_thresholds_and_the_steps(tmp_path):
    for result in (scripted(), loaded(scripted(), tmp_path), scripted().counterexamples[0]):
        term, flag = report.plot_signals(result, axis()).figure.axes
        lines = {line.get_label(): line for line in term.lines}
        assert term.get_title("left") == "x[0]"
        assert term.lines[0].get_ydata().tolist() == ROWS[:5]
        assert [lines[label].get_ydata()[0] for label in ("above 4", "below 3")] == [4, 3]
        assert [lines[label].get_xdata()[0] for label in ("triggered", "violated")] == [2, 4]
        assert flag.lines[0].get_ydata().tolist() == [1] * 5


def test_the_page_keeps_the_users_text_as_text(tmp_path):
    page = page_of(loaded(scripted(), tmp_path), tmp_path)
    assert f"Episode 0 failed {NAME}: triggered at step 2, violated at step 4" in page.text
    assert "within=2))) and always(env.mode != '$\\\\nosuchsymbol_{$') 1 100%" in page.text
    assert "rare x[0] > 9 none: untested" in page.text
    assert "env.mode != '$\\\\nosuchsymbol_{$'" in page.drawn
    assert not [tag for tag, _ in page.tags if tag in ("img", "b")]


def test_the_histogram_counts_each_side_of_zero_and_the_map_hatches_starts_that_fail():
    cert = sg.certify(idle, Drift, sg.Spec("always(x[0] < 0.5)", horizon=2), episodes=60, estimate=False, n_jobs=1)
    failed, succeeded = report.plot_margins(cert, axis()).containers
    assert sum(bar.get_height() for bar in failed) == cert.failures
    assert sum(bar.get_height() for bar in succeeded) == cert.successes
    assert max(bar.get_x() + bar.get_width() for bar in failed) < 1e-9
    assert min(bar.get_x() for bar in succeeded) > -1e-9
    (unsafe,) = (patch for patch in report.plot_map(cert, axis()).patches if patch.get_label() == "unsafe")
    values, edges, _ = unsafe.get_data()
    assert edges[np.argmax(values > 1)] == pytest.approx(0.5, abs=0.01)


def test_the_map_of_a_file_of_version_2_is_that_of_its_safety_function():
    cert = sg.Certificate.load(Path(__file__).parents[1] / "stored" / "certificate-v2-map.json")
    through = np.array(cert.estimate.riskiest[0].state)
    ax = report.plot_map(cert, axis(), columns=0, through=through)
    places, drawn = next(line for line in ax.lines if line.get_label() == "estimate").get_data()
    states = np.tile(through, (len(places), 1))
    states[:, 0] = places
    assert np.nanmedian(np.abs(drawn - cert.safety(states))) < 0.01
    assert np.nanmax(drawn) - np.nanmin(drawn) > 0.1


def test_plots_with_nothing_to_draw_say_why():
    with pytest.raises(ArgumentError, match="no signals of the clause 'rare'"):
        report.plot_signals(scripted(), axis(), clause="rare")
    flags = sg.certify(echo, Scripted(ROWS), sg.Spec("always(not terminated)", horizon=2), episodes=1, estimate=False)
    with pytest.raises(ArgumentError, match="holds no signals"):
        report.plot_signals(flags, axis())
    with pytest.raises(ArgumentError, match="finite margin"):
        report.plot_margins(flags, axis())
