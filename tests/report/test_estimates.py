import re
from dataclasses import replace
from functools import cache

import numpy as np

import safegym as sg
from tests.report.pages import Drift, idle, page_of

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
