from dataclasses import replace

import numpy as np
import pytest

import safegym as sg
from safegym.certification.running.tally import Tally
from tests.report.pages import INTEGRATOR, PARK, Drift, Read, brake, idle, page_of, refuted


def test_a_refuted_page_says_what_was_claimed_and_where_it_fails(tmp_path):
    cert = refuted()
    page = page_of(cert, tmp_path)
    assert page.headline == "With 95% confidence, the agent succeeds with probability below 0.8."
    lower, upper = (float(page.text.split(f"{side} bound ")[1].split()[0]) for side in ("Lower", "Upper"))
    assert cert.lower - 1e-4 < lower <= cert.lower and cert.upper <= upper < cert.upper + 1e-4
    for said in (str(PARK), "Clopper-Pearson", "restricted to this region", "violated: abs(position) <= 1"):
        assert said in page.text
    for drawn in ("safe set", "target", "envelope", "start, failed", "estimated success", "share that succeeded"):
        assert drawn in page.drawn
    assert "contradict" not in page.text
    links = [value for _, given in page.tags for key, value in given.items() if key in ("src", "href", "xlink:href")]
    assert links and all(link.startswith(("#", "data:")) for link in links)
    assert len(page.html) < 600_000


def test_a_stored_certificate_shows_its_map(tmp_path):
    refuted().save(tmp_path / "cert.json")
    page = page_of(sg.Certificate.load(tmp_path / "cert.json"), tmp_path)
    assert "does not hold its episodes" in page.text
    assert "estimated probability of success" in page.drawn
    assert "start, failed" in page.drawn and "start, succeeded" not in page.drawn
    assert "The worst trajectories" in page.text and "share that succeeded" in page.drawn


def doubted(**changes):
    estimate = replace(refuted().estimate, **changes)
    return replace(refuted(), estimate=estimate, verdict=None, threshold=None, endings=(), counterexamples=())


def test_a_map_that_the_episodes_contradict_says_so_on_the_map(tmp_path):
    page = page_of(doubted(agrees=False), tmp_path)
    assert "The episodes contradict this map" in page.drawn and "bear the estimate out" not in page.text


def test_where_the_embedding_cannot_answer_nothing_is_ranked(tmp_path):
    page = page_of(doubted(unknown=0.8), tmp_path)
    assert "Too few data for this map" in page.drawn and "riskiest" not in page.text


def test_a_certificate_from_a_log_repeats_its_condition(tmp_path):
    cert = sg.certify_log(sg.collect(INTEGRATOR, brake, 1000), PARK, independent=True, threshold=0.1)
    page = page_of(cert, tmp_path)
    assert "rests on your statement" in page.text and page.code.startswith("safegym.certify_log(")


@pytest.mark.parametrize("calls", [0, 1])
def test_an_interrupted_run(tmp_path, monkeypatch, calls):
    def plus(tally, *block, real=Tally.plus):
        if tally.blocks == calls:
            raise KeyboardInterrupt
        return real(tally, *block)

    monkeypatch.setattr(Tally, "plus", plus)
    cert = sg.certify(idle, Drift(), sg.ReachAvoid("x[0] < 0.9", horizon=2), episodes=10**5, n_jobs=1)
    assert cert.stopped == "interrupted" and bool(cert.episodes) == bool(calls)
    assert "the run was interrupted" in page_of(cert, tmp_path).text


@pytest.mark.parametrize(
    ("safe", "horizon", "options", "said"),
    [
        ("position < 50", 3, {}, "None of the 40 episodes failed"),
        ("position < 0", 0, {"estimate": True}, "violated: position < 0"),
        ("abs(position) < 0.01", 10**6, {}, "for 1000000 steps"),
        ("position < 9", 3, {"starts": [0.9, 0.1]}, "[0.9, 0.1]"),
        ("x[7777] < 0.5", 1, {"env_kwargs": {"dim": 10_000}}, "x[7777] and step"),
    ],
)
def test_extreme_sizes(tmp_path, safe, horizon, options, said):
    options = {"estimate": False, "episodes": 40, "n_jobs": 1} | options
    page = page_of(sg.certify(idle, INTEGRATOR, sg.ReachAvoid(safe, horizon=horizon), **options), tmp_path)
    assert said in page.text and "No plot" not in page.text and len(page.html) < 600_000


def test_discrete_states(tmp_path):
    spec = sg.ReachAvoid("not terminated or reward > 0", "x[0] == 15", 10)
    cert = sg.certify(np.full((16, 4), 0.25), "FrozenLake-v1", spec, episodes=200, n_jobs=1)
    page = page_of(cert, tmp_path)
    assert "too few data" in page.drawn and "from the env's table" in page.text


def test_states_that_diverge(tmp_path):
    class Bursts(Drift):
        def step(self, action):
            state, *rest = super().step(action)
            return np.where(state > 0.8, np.inf, state), *rest

    cert = sg.certify(idle, Bursts(2), sg.ReachAvoid("x[0] < 5", horizon=3), episodes=60, estimate=False, n_jobs=1)
    assert "diverged: the state is not finite" in page_of(cert, tmp_path).text


@pytest.mark.parametrize(("reach", "drawn"), [(2, True), (1, False)])
def test_a_function_that_raises_off_the_episodes_costs_at_most_a_plot(tmp_path, reach, drawn):
    def inside(states):
        if np.abs(states).max() > reach:
            raise RuntimeError("out of range")
        return states[:, 0] < 2

    cert = sg.certify(idle, Drift(2), sg.ReachAvoid(inside, horizon=0), episodes=99, estimate=False, n_jobs=1)
    sg.write_report(cert, tmp_path / "page.html")
    page = Read((tmp_path / "page.html").read_text("utf-8"))
    assert ("start, succeeded" in page.drawn) == drawn != ("RuntimeError('out of range')" in page.text)


def test_bad_arguments_name_their_remedy_and_leave_the_old_file(tmp_path):
    (tmp_path / "page.html").write_text("old")
    with pytest.raises(sg.SafeGymError, match=r"Certificate\.load"):
        sg.write_report("cert.json", tmp_path / "page.html")
    with pytest.raises(sg.SafeGymError, match="leave them out"):
        sg.write_report(refuted(), tmp_path / "page.html", states=[[0, 0]])
    with pytest.raises(sg.SafeGymError, match="does not exist"):
        sg.write_report(refuted(), tmp_path / "missing" / "page.html")
    assert (tmp_path / "page.html").read_text() == "old"


def test_each_term_is_explained_once(tmp_path):
    text = page_of(refuted(), tmp_path).text
    for meaning in ("The upper bound is below the threshold", "The probability of failure", "A region of starts"):
        assert text.count(meaning) == 1
    assert "The lower bound is at or above" not in text
