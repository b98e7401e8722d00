"""``certify_mean`` on returns and tails: its verdicts, its range, its file and its page."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import safegym as sg
from safegym.errors import ArgumentError, DataError
from tests.oracles.tails import Payout
from tests.oracles.toys import Hazard, idle
from tests.report.pages import DOLLARS, MARKUP, page_of

STORED = Path(__file__).parents[1] / "stored"


def run(env, **options):
    defaults = {"horizon": 1, "minimum": -10, "maximum": 10, "episodes": 20, "n_jobs": 1}
    return sg.certify_mean(idle, env, "reward", **defaults | options)


def uniform(**options):
    """Totals are uniform from -10 to 10, so the lowest tenth has a mean of -9 and the highest of 9."""
    return run(Payout(-10, 20), episodes=1000, **options)


@pytest.fixture(scope="module")
def lowest():
    return uniform(tail=0.1, at_least=-9.7)


def test_at_least_takes_the_lowest_share(lowest):
    assert -9.7 < lowest.lower < -9 < lowest.upper < -8.3
    assert lowest.verdict == "certified"
    assert lowest.tail_mean == pytest.approx(-9, abs=0.35)
    assert lowest.mean == pytest.approx(0, abs=0.6)
    assert "CERTIFIED for at least -9.7. The mean total of reward over the lowest 10% of episodes" in str(lowest)


def test_a_budget_takes_the_highest_share():
    bound = uniform(tail=0.1, budget=8)
    assert 8.3 < bound.lower < 9 < bound.upper < 9.7
    assert bound.tail_mean == pytest.approx(9, abs=0.35)
    assert bound.verdict == "refuted"
    assert not bound


@pytest.mark.parametrize(
    ("limits", "verdict"),
    [
        ({}, None),
        ({"at_least": -2}, "certified"),
        ({"at_least": 0}, "inconclusive"),
        ({"at_least": 2}, "refuted"),
        ({"at_least": -2, "budget": 2}, "certified"),
        ({"at_least": -2, "budget": 0}, "inconclusive"),
        ({"at_least": -4, "budget": -2}, "refuted"),
        ({"at_least": -2, "tail": 1}, "certified"),
    ],
)
def test_verdicts_on_a_mean_of_zero(limits, verdict):
    assert run(Payout(-10, 20), episodes=300, **limits).verdict == verdict


def test_a_rare_cost_passes_on_average_and_fails_in_the_tail():
    options = {"horizon": 1, "maximum": 0.7, "budget": 0.1, "episodes": 1500, "n_jobs": 1}
    assert sg.certify_mean(idle, Hazard(risk=0.02), **options).verdict == "certified"
    tail = sg.certify_mean(idle, Hazard(risk=0.02), tail=0.05, **options)
    assert 0.1 < tail.lower < 0.7 * 0.02 / 0.05 < tail.upper


def test_too_few_episodes_for_the_tail_certify_nothing():
    bound = run(Payout(10), tail=0.05, at_least=-9.99, episodes=50)
    assert (bound.lower, bound.verdict) == (-10, "inconclusive")
    assert "may miss a tail of 5%" in str(bound)


def test_a_constant_total_does_not_refute_itself():
    assert run(Payout(5), tail=0.5, at_least=5, episodes=200).verdict == "inconclusive"
    assert run(Payout(5), tail=0.5, budget=5, episodes=200).verdict == "inconclusive"


@pytest.mark.parametrize("ending", ["truncated", "diverged"])
@pytest.mark.parametrize("limits", [{"at_least": 3}, {"at_least": 3, "tail": 0.5}, {"budget": 3, "tail": 0.5}])
def test_undecided_episodes_could_have_had_any_total(ending, limits, tmp_path):
    bound = run(Payout(1, ending=ending), horizon=3, minimum=2, **limits)
    assert (bound.lower, bound.upper, bound.undecided, bound.verdict) == (2, 10, 20, "inconclusive")
    bound.save(tmp_path / "bound.json")
    assert math.isnan(sg.MeanBound.load(tmp_path / "bound.json").mean)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Payout(10 + 1e-9), {}, r"total was 10\.000000001, outside"),
        (Payout(1e-3), {"minimum": -1e9, "maximum": 0}, r"total was 0\.001"),
        (Payout(-1e-9), {"minimum": 0}, "total was -1e-09"),
        (Payout(1, ending="terminated"), {"horizon": 3, "minimum": 2}, r"total was 1\.0,"),
        (Payout(11, ending="truncated"), {"horizon": 3}, r"11\.0 when it was cut short"),
        (Payout(-11, ending="diverged"), {}, r"-11\.0 when it was cut short"),
        (Payout(math.nan), {}, "total was nan"),
        (Payout(math.inf), {}, "total was inf"),
    ],
)
def test_a_total_outside_the_range_is_an_error(env, options, message):
    with pytest.raises(ArgumentError, match=message):
        run(env, **options)


def test_the_rounding_of_a_sum_is_no_error():
    assert 0.1 + 0.1 + 0.1 > 0.3
    assert run(Payout(0.1), horizon=3, minimum=0, maximum=0.3).upper == 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tail": 0.1}, "exactly one limit"),
        ({"tail": 0.1, "at_least": 0, "budget": 1}, "exactly one limit"),
        ({"tail": 0, "budget": 1}, "share of episodes"),
        ({"tail": 5, "budget": 1}, "share of episodes"),
        ({"tail": True, "budget": 1}, "finite number"),
        ({"at_least": math.nan}, "finite number"),
        ({"budget": "1"}, "finite number"),
        ({"minimum": -math.inf}, "finite number"),
        ({"minimum": 10}, "finite range"),
        ({"minimum": -1e308, "maximum": 1e308}, "finite range"),
        ({"at_least": 2, "budget": 1}, "No mean is both"),
    ],
)
def test_bad_input_is_refused_before_the_env_is_made(options, message):
    with pytest.raises(ArgumentError, match=message):
        run("NoSuchEnv-v0", **options)


def test_printed_bounds_are_rounded_outwards_and_keep_their_side_of_the_limit(lowest):
    assert "at least -1.23457 and at most 1.23457," in str(replace(lowest, lower=-1.2345611, upper=1.2345611))
    assert "at least 100.00000003 " in str(replace(lowest, lower=100.000000039, upper=200.0, at_least=100.00000002))


def test_a_saved_bound_loads_as_it_was(tmp_path):
    bound = run(Payout(0, 1), tail=np.float32(0.5), budget=np.int64(9))
    bound.save(tmp_path / "bound.json")
    assert sg.MeanBound.load(tmp_path / "bound.json") == bound


@pytest.mark.parametrize("version", [1, 2])
def test_stored_files_open_and_have_a_page(version, tmp_path):
    path = STORED / f"mean-bound-v{version}.json"
    data = json.loads(path.read_text())
    bound = sg.MeanBound.load(path)
    assert (bound.verdict, bound.upper, bound.tail) == ("certified", data["upper"], data.get("tail"))
    assert "Certified for a budget of" in page_of(bound, tmp_path).text
    bound.save(tmp_path / "again.json")
    assert sg.MeanBound.load(tmp_path / "again.json") == bound


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "Upgrade safegym"),
        ({"format": "safegym certificate"}, "not a safegym mean bound"),
        ({"lower": "low"}, "damaged at lower"),
        ({"lower": -9.9}, "does not follow from the bounds"),
        ({"tail": 7}, "damaged"),
        ({"histogram": {"edges": [0], "counts": [1]}}, "edges"),
    ],
)
def test_a_damaged_file_is_refused(lowest, change, message, tmp_path):
    (tmp_path / "bound.json").write_text(json.dumps(lowest.to_dict() | change))
    with pytest.raises(DataError, match=message):
        sg.MeanBound.load(tmp_path / "bound.json")


def test_the_page_states_the_claim_and_keeps_users_text_as_text(lowest, tmp_path):
    page = page_of(replace(lowest, term=DOLLARS + MARKUP), tmp_path)
    assert f"{MARKUP} over the lowest 10% of episodes" in page.headline
    assert "Every possible total is from -10 to 10" in page.text
    assert "sample mean of the tail" in page.drawn
    assert "at_least=-9.7, tail=0.1, episodes=1000" in page.code
    assert not {"img", "b"} & {tag for tag, _ in page.tags}
    assert sum(lowest.histogram.counts) == 1000
