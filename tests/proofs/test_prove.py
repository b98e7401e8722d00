"""Verdicts, interruptions, files, the command, and ``Equations`` as an environment."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import stats

import safegym as sg
from safegym.envs.system import make_system
from safegym.errors import DataError
from safegym.proofs import refinement
from tests.oracles.rare import rest

UNIT = sg.Box([-1], [1])
WALK = sg.Equations(lambda x, u: x + u, [stats.norm(0, 0.1)], UNIT, names=["height"])
LOW = sg.ReachAvoid("height <= 1", horizon=1)
STARTS = sg.Box([0], [0.3]) | sg.Box([0.7], [0.8])
"""With no input the worst start is 0.8, which succeeds with Φ(2) = 0.97725."""


def test_a_threshold_below_the_worst_start_is_proved():
    proof = sg.prove(rest, WALK, LOW, starts=STARTS, threshold=0.975)
    assert proof and proof.verdict == "proved"
    assert 0.975 <= proof.lower <= stats.norm.cdf(2) <= proof.upper
    assert np.ravel(proof.bounds([[5.0]])).tolist() == [0, 1]


def test_a_refutation_names_a_start_that_misses_the_threshold():
    proof = sg.prove(rest, WALK, LOW, starts=STARTS, threshold=0.98)
    assert not proof and proof.verdict == "refuted"
    assert 0.7 <= proof.worst_start[0] <= 0.8
    assert stats.norm.cdf(1, proof.worst_start[0], 0.1) <= proof.upper < 0.98
    assert str(proof.worst_start.tolist()) in str(proof)


def test_a_threshold_at_the_truth_stays_open():
    proof = sg.prove(rest, WALK, LOW, starts=STARTS, threshold=stats.norm.cdf(2), seconds=600)
    assert (proof.verdict, proof.ending) == ("inconclusive", "memory")


def test_the_bounds_hold_after_ctrl_c_and_with_no_time(monkeypatch):
    assert (lambda proof: (proof.lower, proof.upper))(sg.prove(rest, WALK, LOW, starts=STARTS, seconds=1e-9)) == (0, 1)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(refinement, "losses", interrupt)
    proof = sg.prove(rest, WALK, LOW, starts=STARTS)
    assert (proof.ending, proof.rounds) == ("interrupted", 1)
    assert 0.9 < proof.lower <= stats.norm.cdf(2) <= proof.upper


def test_a_saved_proof_has_the_same_bounds(tmp_path):
    proof = sg.prove(rest, WALK, LOW, starts=STARTS, threshold=0.9)
    proof.save(tmp_path / "proof.json")
    loaded = sg.Proof.load(tmp_path / "proof.json")
    states = np.linspace(0, 1, 50)
    assert str(loaded) == str(proof) and np.array_equal(loaded.bounds(states), proof.bounds(states))
    (tmp_path / "cut.json").write_text((tmp_path / "proof.json").read_text().replace('"risks": "', '"risks": "AAAA'))
    with pytest.raises(DataError, match="damaged"):
        sg.Proof.load(tmp_path / "cut.json")


def test_a_stored_proof_opens():
    proof = sg.Proof.load(Path(__file__).parents[1] / "stored" / "proof-v1.json")
    low, high = proof.bounds([0.75])
    assert proof.verdict == "proved" and 0.99 < low[0] <= stats.norm.cdf(2.5) <= high[0] < 0.999


def test_the_command(command, tmp_path):
    own = ["tests.oracles.rare:rest", "--env", f"{__name__}:WALK", "--safe", "height <= 1", "--horizon", 1]
    assert command("prove", *own, "--start", "0:0.3", "--start", 0.8, "--threshold", 0.98).status == 3
    certified = command("certify", *own, "--start", 0.3, "--threshold", 0.9, "--json", tmp_path / "cert.json")
    assert certified.status == 0 and "Env       Equations(f, 1 state column)" in certified.out
    assert command("verify", tmp_path / "cert.json", "--agent", *own[:3]).status == 0
    options = ["--env", "safegym/Integrator-v0", "--start", "-0.1:0.1,-0.1:0.1", "--threshold", 0.99]
    run = command("prove", own[0], *options, "--json", "-", "--report", tmp_path / "proof.html")
    assert (run.status, run.json["verdict"]) == (0, "proved")
    page = (tmp_path / "proof.html").read_text()
    assert "lower bound on success" in page and "upper bound on success" in page


@pytest.mark.parametrize(
    ("system", "options", "message"),
    [
        (WALK, {}, "no starts"),
        (WALK, {"starts": lambda count, rng: rng.random((count, 1))}, "no sampler"),
        (WALK, {"starts": sg.Box([0, 0], [1, 1])}, "2 dimensions"),
        (WALK, {"starts": [0.0], "threshold": 95}, "from 0 to 1"),
        (WALK, {"starts": [0.0], "sensor_noise": 0.1}, "no operating conditions"),
        (sg.Equations(lambda x, u: x[:, 0], [None], UNIT), {"starts": [0.0]}, "shape"),
        ("safegym/Integrator-v0", {"env_kwargs": {"dim": 5}}, "up to 4"),
        ("Pendulum-v1", {}, "not known"),
        (gymnasium.make("safegym/Integrator-v0", max_episode_steps=1), {}, "before the horizon"),
    ],
)
def test_bad_input_names_the_remedy(system, options, message):
    with pytest.raises(sg.SafeGymError, match=message):
        sg.prove(rest, system, sg.ReachAvoid("x[0] < 1", horizon=2), **options)


@pytest.mark.parametrize("noise", [stats.norm(0, 1), [0.1], [stats.norm(0, 0)], [stats.norm([0, 0], 1)], []])
def test_bad_noise_is_refused(noise):
    with pytest.raises(sg.SafeGymError, match="entry for each state column"):
        sg.Equations(lambda x, u: x, noise, UNIT)


@pytest.mark.filterwarnings("ignore")
def test_the_same_equations_are_simulated():
    check_env(WALK.env(starts=UNIT), skip_render_check=True)
    cert = sg.certify(rest, WALK, LOW, starts=[0.8], episodes=20_000, confidence=0.999, estimate=False)
    assert cert.lower <= stats.norm.cdf(2) <= cert.upper
    assert sg.verify(cert, agent=rest, env=WALK)
    risk = sg.estimate_risk(rest, WALK, LOW, starts=[0.6], episodes=8000, n_jobs=1)
    assert 0.5 <= risk.probability / stats.norm.sf(4) <= 2


@pytest.mark.parametrize(
    ("name", "constants"),
    [
        ("CWH", {}),
        *(("Integrator", {"noise": kind, "scale": 0.3, "shift": 0.1}) for kind in ("gaussian", "beta", "exponential")),
    ],
)
def test_our_envs_equations_step_as_the_envs_do(name, constants):
    system = make_system(f"safegym/{name}-v0", **constants)
    rng = np.random.default_rng(0)
    states = np.repeat(system.starts(1, rng), 4000, axis=0)
    actions = np.full((4000, *system.action_space.shape), 5.0)
    ours, theirs = (each.step(states, actions, rng).states for each in (system, system.equations()))
    assert (stats.ks_2samp(ours, theirs, method="asymp").pvalue > 0.001).all()
