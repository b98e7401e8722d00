import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from typer.testing import CliRunner

import safegym as sg
from safegym.cli import app
from safegym.embedding import Safety
from tests.report.pages import MARKUP, Drift, Read, idle, page_of

SPEC = sg.ReachAvoid("x[0] <= 0.5", horizon=2)


@cache
def log():
    return sg.collect(Drift(), idle, 600, episode_length=2, n_jobs=1)


@cache
def closed_loop():
    return sg.survey(log(), None, SPEC)


def test_a_survey_is_never_called_certified(tmp_path):
    page = page_of(closed_loop(), tmp_path, command=["safegym", "estimate", "my log.csv", "--safe", "x[0] <= 0.5"])
    assert f"estimated probability of {closed_loop().value.mean():.3f}" in page.headline
    assert not re.search(r"(?<!not )certified|confidence|contradict", page.text, re.IGNORECASE)
    assert "The riskiest starts" in page.text and "What failed in the log" in page.text
    assert page.code == "safegym estimate 'my log.csv' --safe 'x[0] <= 0.5'"


def test_an_estimate_that_its_own_log_contradicts_says_so(tmp_path):
    ones = np.ones(len(closed_loop().states))  # a quarter of the starts are unsafe
    page = page_of(replace(closed_loop(), value=ones, low=ones, high=ones), tmp_path)
    assert "The episodes contradict this map" in page.drawn and "contradict this estimate" in page.text


def test_a_log_that_cannot_answer_gives_no_number_and_no_ranking(tmp_path):
    page = page_of(sg.survey(log(), lambda states: idle(states) + 1, SPEC), tmp_path)
    assert page.headline.startswith("The log cannot answer") and "riskiest" not in page.text
    assert "Too few data for this map" in page.drawn


def test_chosen_states_are_each_answered_or_not(tmp_path):
    page = page_of(sg.survey(log(), idle, SPEC, at=[[0.0], [0.7], [-40.0]]), tmp_path)
    assert "[0.7] 0.000" in page.text and "[-40] no answer" in page.text


def test_a_bare_safety_function(tmp_path):
    assert "logged states" in page_of(closed_loop().safety, tmp_path).headline
    classic = sg.fit(log(), method=sg.Classic(sigma=0.1, regularization=1e-3)).evaluate(idle, SPEC)
    assert "logged states" in page_of(classic, tmp_path).headline
    assert page_of(closed_loop().safety, tmp_path, states=[[0.7]]).headline.endswith("probability of 0.000.")


def test_the_page_names_the_policy_and_the_log(tmp_path):
    log().save(file := tmp_path / "plant.npz")
    page = page_of(sg.survey(file, idle, SPEC), tmp_path)
    assert "idle, from plant.npz" in page.text and f"Log {file}: 600 steps" in page.text
    page = page_of(closed_loop().safety, tmp_path, policy_name=MARKUP, log_name="night shift")
    assert f"Policy {MARKUP}" in page.text and "Log night shift: 600 steps" in page.text


def test_the_command_line_names_them_as_they_were_typed(tmp_path):
    log().save(file := tmp_path / "plant.npz")
    words = ["estimate", file, "--policy", "tests.report.pages:idle", "--safe", "x[0] <= 0.5", "--horizon", 2]
    assert CliRunner().invoke(app, [*map(str, words), "--report", str(tmp_path / "page.html")]).exit_code == 0
    text = Read((tmp_path / "page.html").read_text("utf-8")).text
    assert "Policy tests.report.pages:idle" in text and f"Log {file}:" in text


def test_starts_with_no_answer_are_counted_beside_the_riskiest(tmp_path):
    unknown = (np.arange(len(closed_loop().states)) < 7) * 0.9
    survey = replace(closed_loop(), unknown=unknown)
    assert "No answer for 7 of 300 logged starts" in page_of(survey, tmp_path).text
    assert "no answer at 7 of them" in str(survey) and "no answer" not in str(closed_loop())


def test_a_safety_function_without_a_log_asks_for_states(tmp_path):
    class Half(Safety):
        def __init__(self):
            self.spec = SPEC
            self.layout = log().layout

        def _shares(self, states, step):
            return np.outer([0.5, 0, 0], np.ones(len(states)))

        def _interval(self, states, step):
            return np.full((2, len(states)), 0.5)

    assert page_of(Half(), tmp_path, states=[[0.0]]).headline.endswith("probability of 0.500.")
    with pytest.raises(sg.SafeGymError, match="Give states="):
        page_of(Half(), tmp_path)
