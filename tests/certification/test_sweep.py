"""Sweeps, and what a certificate does with its operating conditions."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import safegym as sg
from safegym.errors import ArgumentError, DataError
from safegym.report.pages.command import _condition_words

STORED = Path(__file__).parents[1] / "stored"
ENV = "safegym/Integrator-v0"
SPEC = sg.ReachAvoid("x[0] < 1", horizon=1)
LINE = {"env_kwargs": {"dim": 1, "variance": 0.25}, "starts": [0.0], "n_jobs": 1}
"""x_1 is normal with mean ``shift`` and deviation 0.5, so success has the probability Φ(2 (1 - shift))."""


def rest(states):
    return np.zeros((len(states), 1))


def truth(shift, scale=1):
    return stats.norm.cdf(2 * (1 - np.asarray(shift)) / scale)


@pytest.fixture(scope="module")
def varied():
    vary = {"shift": (-1, 1), "max_input": stats.uniform(0.5, 0.5)}
    options = {**LINE, "starts": sg.Box(-0.1, 0.1), "vary": vary, "action_delay": 1, "sensor_noise": 0.1}
    return sg.certify(rest, ENV, SPEC, threshold=0.95, episodes=4000, **options)


def test_the_map_and_the_separators_say_which_parameter_drives_failure(varied):
    shifts = np.array([-0.8, 0, 0.5, 0.9])
    inputs = np.column_stack([np.zeros(4), shifts, np.full(4, 0.7)])
    np.testing.assert_allclose(varied.safety(inputs), truth(shifts), atol=0.07)
    assert varied.safety([1.5, -0.8, 0.7]) == 0  # the start is unsafe
    assert varied.estimate.separators[0].column == "shift"
    assert "max_input" not in [separator.column for separator in varied.estimate.separators]


def test_the_envelope_is_a_true_box_of_parameters(varied):
    assert varied.verdict == "refuted"
    low, high = varied.envelope.ranges["shift"]
    assert high > 0
    assert truth(np.linspace(low, high)).mean() >= 0.95
    assert varied.envelope.contains([[0, -0.5, 0.7], [0, 0.95, 0.7]]).tolist() == [True, False]


def test_a_certified_envelope_spans_the_whole_range():
    cert = sg.certify(rest, ENV, SPEC, threshold=0.9, vary={"shift": (-1, 0)}, estimate=False, **LINE)
    assert cert.envelope.ranges == {"shift": (-1, 0)}
    assert "average" in str(cert)


def test_a_file_repeats_its_conditions(varied, tmp_path):
    path = tmp_path / "certificate.json"
    varied.envelope  # noqa: B018
    varied.save(path)
    loaded = sg.Certificate.load(path)
    assert str(loaded) == str(varied)
    assert "shift uniform from -1 to 1" in str(loaded)
    assert loaded.safety([0, 0.5, 0.7]) == varied.safety([0, 0.5, 0.7])
    assert sg.verify(path, agent=rest, n_jobs=1)
    assert not sg.verify(path, agent=rest, n_jobs=1, vary={"shift": (-1, 0.999999), "max_input": (0.5, 1)})
    replayed = sg.replay(path, agent=rest)
    assert replayed.parameters["shift"] == varied.table()["shift"][replayed.episode]
    assert replayed.parameters == loaded.counterexamples[0].parameters


def test_a_distribution_that_no_file_holds_is_asked_for(tmp_path):
    vary = {"shift": stats.rv_histogram(([1, 3], [0, 0.5, 1]))}
    sg.certify(rest, ENV, SPEC, episodes=50, vary=vary, estimate=False, **LINE).save(tmp_path / "c.json")
    with pytest.raises(ArgumentError, match="Pass vary= again"):
        sg.verify(tmp_path / "c.json", agent=rest)
    assert sg.verify(tmp_path / "c.json", agent=rest, vary=vary)


def test_a_checkpoint_belongs_to_its_conditions(tmp_path):
    options = {"episodes": 50, "estimate": False, "checkpoint": tmp_path / "run.npz", **LINE}
    sg.certify(rest, ENV, SPEC, **options)
    with pytest.raises(DataError, match="another operating condition"):
        sg.certify(rest, ENV, SPEC, action_delay=1, **options)


def test_the_other_calls_take_the_conditions():
    options = {**LINE, "vary": {"shift": [3]}}
    assert sg.compare([rest, rest], ENV, SPEC, episodes=20, **options).certificates["agent 0"].successes == 0
    mean = sg.certify_mean(rest, ENV, 'info["cost"]', horizon=1, maximum=1, episodes=20, **options)
    assert mean.mean == 1
    assert "shift = 3" in str(mean)
    del options["n_jobs"]
    assert sg.find_failures(rest, ENV, SPEC, count=1, **options)[0].parameters == {"shift": 3}


def test_a_sweep_stops_each_point_once_it_is_decided():
    shifts = [-0.5, 0, 0.8, -0.4]
    result = sg.sweep(rest, ENV, SPEC, over={"shift": shifts}, threshold=0.9, **LINE)
    table = result.table()
    assert table.columns == ["shift", "lower", "upper", "verdict", "episodes"]
    assert table["verdict"].to_list() == ["certified", "certified", "refuted", "certified"]
    assert (table["lower"].to_numpy() <= truth(shifts)).all()
    assert (table["upper"].to_numpy() >= truth(shifts)).all()
    assert table["episodes"].max() < 400
    assert result.holds_up_to == 0
    assert not result


def test_all_bounds_of_a_sweep_share_alpha():
    over = {"shift": [-9, -8], "scale": [1, 2, 3]}
    result = sg.sweep(rest, ENV, SPEC, over=over, episodes=50, **LINE)
    np.testing.assert_allclose(result.table()["lower"], (0.05 / 12) ** (1 / 50))
    assert result.points[1] == {"shift": -9, "scale": 2}
    assert result.holds_up_to is None


def test_a_sweep_resumes_and_spreads_to_the_same_result(tmp_path):
    options = {"over": {"shift": [0, 0.5, 1], "action_delay": [0, 1]}, "threshold": 0.9, **LINE}
    expected = sg.sweep(rest, ENV, SPEC, **options).table()
    sg.sweep(rest, ENV, SPEC, checkpoint=tmp_path / "kept", **options)
    (tmp_path / "kept" / "point-5.npz").unlink()
    assert sg.sweep(rest, ENV, SPEC, checkpoint=tmp_path / "kept", **options).table().equals(expected)
    with pytest.raises(DataError, match="another"):
        sg.sweep(rest, ENV, SPEC, checkpoint=tmp_path / "kept", **options | {"threshold": 0.8})
    with ThreadPoolExecutor(2) as executor:
        assert sg.sweep(rest, ENV, SPEC, **options | {"n_jobs": None}, executor=executor).table().equals(expected)


def test_a_parameter_may_be_idle_at_some_points_and_not_at_all():
    over = {"noise": ["gaussian", "beta"], "alpha": [1, 9]}
    assert len(sg.sweep(rest, ENV, SPEC, over=over, episodes=20, **LINE).table()) == 4
    with pytest.raises(ArgumentError, match="alpha changes nothing"):
        sg.sweep(rest, ENV, SPEC, over={"alpha": [1, 9]}, episodes=20, **LINE)


def test_a_stored_sweep_opens_and_its_points_verify():
    path = STORED / "sweep-v1.json"
    result = sg.Sweep.load(path)
    with open(path) as file:
        assert result.holds_up_to == json.load(file)["holds_up_to"] == 0
    assert sg.verify(result.certificates[1], agent=rest, n_jobs=1).result


def test_a_stored_certificate_of_version_4_repeats():
    assert sg.verify(STORED / "certificate-v4.json", agent=rest, n_jobs=1).result


def test_the_pages_state_the_conditions(varied, tmp_path):
    sg.write_report(varied, tmp_path / "certificate.html")
    page = (tmp_path / "certificate.html").read_text()
    assert "shift uniform from -1 to 1" in page
    assert "No plot" not in page

    over = {"shift": [0, 1], "noise": ["gaussian", "exponential"]}
    sg.write_report(sg.sweep(rest, ENV, SPEC, over=over, threshold=0.9, **LINE), tmp_path / "sweep.html")
    page = (tmp_path / "sweep.html").read_text()
    assert page.count("<svg") == 3
    assert "lower bound on success" in page


def test_the_commands_read_the_conditions_and_the_page_gives_them_back(command, tmp_path):
    common = ["numpy:negative", "--env", ENV, "--env-kwargs", "dim=1", "--safe", "x[0] < 1", "--horizon", 2]
    conditions = ["--vary", "shift=-1:0.5", "--vary", "scale=norm(1, scale=0.1)", "--vary", "noise=gaussian,beta"]
    conditions += ["--sensor-noise", "0.1", "--action-delay", 1]
    path = tmp_path / "c.json"
    command("certify", *common, *conditions, "--episodes", 50, "--no-estimate", "--json", path)
    cert = sg.Certificate.load(path)
    assert cert.run.conditions == {
        "vary": {
            "shift": {"uniform": [-1, 0.5]},
            "scale": {"scipy": "norm", "args": [1], "kwds": {"scale": 0.1}},
            "noise": {"values": ["gaussian", "beta"]},
        },
        "sensor_noise": 0.1,
        "action_delay": 1,
    }
    words = _condition_words(cert.run.conditions)
    again = command("certify", *common, *words, "--episodes", 50, "--no-estimate", "--json", "-")
    assert (again.json["conditions"], again.json["digest"]) == (cert.run.conditions, cert.digest)

    swept = command("sweep", *common, "--over", "shift=-2:2:3", "--start", 0, "--threshold", 0.9, "--json", "-")
    assert (swept.status, swept.json["over"], swept.json["holds_up_to"]) == (3, {"shift": [-2, 0, 2]}, 0)
