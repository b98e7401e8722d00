import json
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import safegym as sg
from tests.oracles.toys import Hazard, idle

STORED = Path(__file__).parents[1] / "stored"
NARROW = sg.ReachAvoid("not terminated and abs(pole_angle) < 0.045", horizon=30)


@pytest.fixture
def stored(cart_pole_zip, tmp_path):
    agent = shutil.copy(cart_pole_zip, tmp_path)
    cert = sg.certify(agent, "CartPole-v1", NARROW, episodes=1500, threshold=0.99, seed=4, estimate=False)
    cert.save(tmp_path / "cert.json")
    return tmp_path / "cert.json"


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_replay_repeats_each_kept_failure_exactly(stored, tmp_path):
    for kept in sg.Certificate.load(stored).counterexamples[::6]:
        again = sg.replay(stored, kept.episode)
        assert (again.step, again.reason) == (kept.step, "violated: abs(pole_angle) < 0.045")
        assert np.array_equal(again.states[-1], kept.end)
        assert abs(again.states[-1, 2]) >= 0.045 > np.abs(again.states[:-1, 2]).max(initial=0)
    sg.replay(stored, 1400, gif=tmp_path / "episode.gif")
    assert Image.open(tmp_path / "episode.gif").size == (600, 400)


@pytest.mark.parametrize("env", ["safegym/Integrator-v0", "Pendulum-v1"])
def test_a_live_certificate_replays_with_a_function(env, tmp_path):
    spec = sg.ReachAvoid("abs(x[1]) < 0.7", horizon=8)
    cert = sg.certify(lambda x: np.random.uniform(-1, 1, len(x)), env, spec, episodes=60, estimate=False)
    kept = max(cert.counterexamples, key=lambda failure: failure.step)
    assert np.array_equal(sg.replay(cert, kept.episode, gif=tmp_path / "a.gif").states, kept.states)
    assert Image.open(tmp_path / "a.gif").n_frames > 1
    assert sg.verify(cert)


def test_a_certificate_from_before_the_columns_had_names_replays(monkeypatch):
    def push(states):
        return np.ones(len(states), int)

    spec = sg.ReachAvoid(sg.Box([-9, -9, -0.1, -9], [9, 9, 0.1, 9]), horizon=20)
    with monkeypatch.context() as earlier:
        earlier.setattr("safegym.rollouts.sources.opening.state_names", lambda env: ())
        cert = sg.certify(push, "CartPole-v1", spec, episodes=5, estimate=False)
    assert "x[2]" in cert.counterexamples[0].reason
    assert "pole_angle" in sg.replay(cert).reason and sg.verify(cert)


def test_verify_names_what_changed(stored, tmp_path, cart_pole_zip):
    assert sg.verify(stored)
    other = sg.verify(stored, agent=lambda x: x[:, 2] > 0)
    assert (other.agent, other.environment, other.result) == (False, True, False)
    heavy = sg.verify(stored, wrappers=[("gymnasium.wrappers:StickyAction", {"repeat_action_probability": 0.5})])
    assert (heavy.agent, heavy.environment, heavy.result) == (True, False, False)
    edit(stored, verdict="certified", lower=0.995)
    forged = sg.verify(stored)
    assert (forged.agent, forged.environment, forged.result) == (True, True, False)


def test_a_certificate_moves_with_its_agent(stored, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    for name in ("cert.json", "agent.zip"):
        (tmp_path / name).rename(tmp_path / "elsewhere" / name)
    assert sg.verify(tmp_path / "elsewhere" / "cert.json")


def test_a_file_cannot_call_what_it_likes(stored):
    edit(stored, env={"name": "x", "id": "CartPole-v1", "wrappers": [["builtins:print", {}]]})
    with pytest.raises(sg.SafeGymError, match="--trust"):
        sg.verify(stored)


@given(st.floats(0, 1), st.integers(1, 40), st.sampled_from([None, 0.5]), st.integers(0, 2**64))
def test_json_round_trip(tmp_path_factory, risk, episodes, threshold, seed):
    path = tmp_path_factory.getbasetemp() / "trip.json"
    spec = sg.ReachAvoid(sg.Box(-np.inf, [9, 0]), horizon=2)
    options = {"episodes": episodes, "threshold": threshold, "seed": seed, "estimate": False}
    cert = sg.certify(idle, "Hazard-v0", spec, env_kwargs={"risk": risk}, **options)
    cert.save(path)
    loaded = sg.Certificate.load(path)
    assert json.dumps(loaded.to_dict()) == json.dumps(cert.to_dict())
    assert str(loaded) == str(cert)


@given(st.data())
def test_a_damaged_certificate_opens_or_gives_a_message(tmp_path_factory, data):
    content = node = json.loads((STORED / "certificate-v1.json").read_text())
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (node[key] and isinstance(node[key], dict | list)) or data.draw(st.booleans()):
            break
        node = node[key]
    node[key] = data.draw(st.sampled_from([None, "x", -1, [], {}, [[]], 1e308]))
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(json.dumps(content))
    try:
        assert sg.Certificate.load(path).episodes >= 0
    except sg.SafeGymError as error:
        assert "damaged.json" in str(error)


def test_version_1_opens():
    cert = sg.Certificate.load(STORED / "certificate-v1.json")
    assert (cert.verdict, cert.episodes, cert.spec.horizon, cert.run.seed) == ("refuted", 200, 2, 0)
    assert cert.successes + cert.failures == sum(ending.count for ending in cert.endings) == 200
    assert len(cert.counterexamples[0].states) == cert.counterexamples[0].step + 1
    assert sg.verify(cert, agent=idle)


def test_a_checkpoint_of_version_1_opens():
    from safegym.certification.running.checkpoint import read

    header, tally = read(STORED / "checkpoint-v1.npz")
    cert = sg.Certificate.load(STORED / "certificate-v1.json")
    assert (header["stop"], tally.successes, tally.digest) == ("planned", cert.successes, cert.digest)
    assert len(tally.log()) == sum(ending.step * ending.count for ending in cert.endings)


def test_a_later_release_goes_on_from_a_checkpoint(tmp_path, monkeypatch):
    def run():
        options = {"episodes": 100, "estimate": False, "checkpoint": tmp_path / "run.npz"}
        return sg.certify(lambda states: -states.sum(axis=1), "safegym/Integrator-v0", **options)

    first = run()
    monkeypatch.setattr(sg, "__version__", "99.0")
    later = run()
    assert (later.digest, later.run.versions["safegym"]) == (first.digest, "99.0")


def test_a_killed_run_resumes_to_the_same_result(tmp_path):
    arguments = [sys.executable, "-m", "safegym", "certify", "tests.oracles.toys:idle", "--n-jobs", "1", "--json", "-"]
    arguments += ["--env", "tests.oracles.toys:Hazard-v0", "--env-kwargs", "risk=0.05 pause=1e-4", "--no-estimate"]
    arguments += ["--safe", "not terminated", "--horizon", "3", "--episodes", "2500"]
    checkpoint = tmp_path / "run.npz"
    root = Path(__file__).parents[2]
    with subprocess.Popen([*arguments, "--checkpoint", checkpoint], cwd=root, stdout=subprocess.PIPE) as process:
        while not checkpoint.exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
        assert not process.stdout.read()
    resumed, whole = (
        subprocess.run(arguments + extra, cwd=root, capture_output=True, check=True).stdout
        for extra in (["--checkpoint", checkpoint], [])
    )
    assert json.loads(resumed) == json.loads(whole)


def test_a_checkpoint_of_another_run_is_refused_and_kept(tmp_path):
    options = {"episodes": 50, "checkpoint": tmp_path / "run.npz", "estimate": False}
    spec = sg.ReachAvoid("not terminated", horizon=2)
    sg.certify(idle, Hazard(risk=0.0), spec, **options)
    before = options["checkpoint"].read_bytes()
    with pytest.raises(sg.SafeGymError, match="another seed"):
        sg.certify(idle, Hazard(risk=0.0), spec, seed=1, **options)
    with pytest.raises(sg.SafeGymError, match="another env"):
        sg.certify(idle, Hazard(risk=1e-3), spec, **options)
    assert options["checkpoint"].read_bytes() == before


def test_a_run_folders_wrappers_are_applied_once(tmp_path):
    folder = Path(__file__).parents[1] / "policies" / "zoo_run"
    cert = sg.certify(folder, None, sg.ReachAvoid("x[0] < 5", horizon=2), episodes=10, estimate=False)
    cert.save(tmp_path / "cert.json")
    assert cert.run.env["wrappers"]
    assert sg.verify(tmp_path / "cert.json")


def test_a_live_certificate_pickles_with_its_safety_function():
    cert = sg.certify(lambda x: idle(x) + 1, "FrozenLake-v1", sg.ReachAvoid("not terminated", horizon=3), episodes=200)
    copy = pickle.loads(pickle.dumps(cert))
    assert str(copy) == str(cert)
    assert copy.safety([[0]]) == cert.safety([[0]])


def test_a_checkpoint_notices_a_changed_function_or_setting(tmp_path):
    class Configured(Hazard):
        def __init__(self, config):
            super().__init__()
            self.parts = config

        def draw(self):
            return 1 - 2 * (self.time > self.parts["life"])

    def run(limit, life):
        spec = sg.ReachAvoid(lambda x: x[:, 0] <= limit, horizon=30)
        return sg.certify(idle, Configured({"life": life}), spec, episodes=20, checkpoint=tmp_path / "run.npz")

    assert run(99, 99).successes == run(99, 99).successes == 20
    for changed, message in [((20, 99), "another function"), ((99, 20), "another setting")]:
        with pytest.raises(sg.SafeGymError, match=message):
            run(*changed)


def test_a_tuple_among_the_arguments_is_repeated_as_a_tuple(tmp_path):
    class Pit(Hazard):
        def __init__(self, pit):
            super().__init__(crash_at=1 if pit == (2, 2) else None)

    spec = sg.ReachAvoid("not terminated", horizon=1)
    gym.register("Pit-v0", Pit)
    sg.certify(idle, "Pit-v0", spec, env_kwargs={"pit": (2, 2)}, episodes=5, estimate=False).save(tmp_path / "c.json")
    again = sg.verify(tmp_path / "c.json", agent=idle)
    assert again and again.fresh.failures == 5


def test_a_setter_is_asked_for_again(tmp_path):
    def halved(env, state):
        env.state = state / 2
        return np.float32(env.state)

    options = {"starts": [4, 0, 0, 0], "set_state": halved, "episodes": 5, "estimate": False}
    sg.certify(idle, "CartPole-v1", sg.ReachAvoid("not terminated", horizon=1), **options).save(tmp_path / "c.json")
    with pytest.raises(sg.SafeGymError, match="halved"):
        sg.replay(tmp_path / "c.json", 0, agent=idle)
    assert sg.verify(tmp_path / "c.json", agent=idle, set_state=halved).fresh.successes == 5


def test_a_normalised_agent_moves_with_its_statistics_and_names_no_home(tmp_path, monkeypatch):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    monkeypatch.setenv("HOME", str(tmp_path))
    (old := tmp_path / "old").mkdir()
    spec = sg.ReachAvoid("not terminated", horizon=20)
    env = VecNormalize(make_vec_env("CartPole-v1"))
    PPO("MlpPolicy", env, n_steps=64, n_epochs=1).learn(64).save(old / "agent.zip")
    env.save(old / "vecnormalize.pkl")
    cert = sg.certify(old / "agent.zip", "CartPole-v1", spec, episodes=20, estimate=False)
    cert.save(old / "cert.json")
    sg.write_report(cert, old / "report.html")
    assert str(tmp_path) not in (old / "cert.json").read_text() + (old / "report.html").read_text()
    assert sg.verify(old / "cert.json")
    assert sg.verify(old.rename(tmp_path / "new") / "cert.json")
    forgetful = PPO.load(tmp_path / "new" / "agent.zip", env=VecNormalize(make_vec_env("CartPole-v1")))
    with pytest.raises(sg.SafeGymError, match="made anew"):
        sg.certify(forgetful, "CartPole-v1", spec)


def test_version_2_opens_and_verifies():
    from safegym.certification.running.checkpoint import read
    from tests.stored.version_1.subjects import noisy

    cert = sg.Certificate.load(STORED / "certificate-v2.json")
    assert (cert.episodes, cert.run.schedule.agent_calls) == (100, "state")
    assert sg.verify(cert, agent=noisy).environment
    header, tally = read(STORED / "checkpoint-v2.npz")
    assert (header["schedule"], tally.digest) == (cert.run.schedule, cert.digest)
