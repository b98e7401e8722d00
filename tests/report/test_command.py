import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import safegym as sg
from safegym.cli import app
from safegym.report.pages.command import NoCommand, certify_command
from tests.report.pages import INTEGRATOR, PARK, Drift, brake, idle, page_of

ROOT = Path(__file__).parents[2]
ZOO = ROOT / "tests/policies/zoo_run"
QUICK = {"episodes": 60, "estimate": False, "n_jobs": 1}


def still(states):
    return 0 * states[:, :2]


def same_run(cert, data):
    ours = json.loads(json.dumps(cert.to_dict()))
    keys = "digest", "lower", "upper", "verdict", "spec", "env", "starts", "deterministic", "counterexamples"
    return all(ours[key] == data[key] for key in keys)


def zoo_agent(folder):
    """Its folder adds a wrapper, which a command must not apply a second time."""
    shutil.copytree(ZOO, folder)
    config = "normalize: true\nframe_stack: 2\nenv_wrapper: gymnasium.wrappers.TimeAwareObservation\n"
    (folder / "Pendulum-v1/config.yml").write_text(config)
    return folder / "Pendulum-v1.zip"


def test_the_pages_command_repeats_the_run_in_a_shell(tmp_path):
    agent = zoo_agent(tmp_path / "it's  $(touch hit) `touch hit`; <b>")
    spec = sg.ReachAvoid("""abs(x[2]) < 3 and not terminated""", "x[0] > 0.9", 12)
    cert = sg.certify(
        agent, "Pendulum-v1", spec, env_kwargs={"g": 8.5}, threshold=0.7, seed=3, deterministic=False, **QUICK
    )
    cert.save(tmp_path / "cert.json")
    command = page_of(sg.Certificate.load(tmp_path / "cert.json"), tmp_path).code
    assert shlex.split(command) == certify_command(cert)
    shell = f'safegym() {{ {shlex.quote(sys.executable)} -m safegym "$@"; }}\n{command} --json -'
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(["sh", "-c", shell], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 3, done.stderr
    assert same_run(cert, json.loads(done.stdout)) and not (tmp_path / "hit").exists()


@pytest.mark.parametrize(
    ("agent", "env", "spec", "options"),
    [
        (brake, INTEGRATOR, PARK, {"starts": [-0.1 / 3, -1e-7], "confidence": 0.99}),
        (brake, INTEGRATOR, PARK.replace(hitting="terminal"), {"starts": sg.Box([-1, 0], [0.5, 0.25])}),
        (brake, INTEGRATOR, PARK, {"starts": sg.Box(-0.5, 0.5), "episodes": None, "threshold": 0.1}),
        (brake, INTEGRATOR, PARK, {"wrappers": [("gymnasium.wrappers:ClipReward", {"min_reward": -1})]}),
        (idle, INTEGRATOR, sg.ReachAvoid("-x[0] < 1", horizon=3, on_termination="success"), {"env_kwargs": {"dim": 3}}),
        (still, "safegym/CWH-v0", None, {}),
    ],
)
def test_each_option_comes_back_as_it_was(agent, env, spec, options):
    cert = sg.certify(agent, env, spec, **QUICK | options)
    result = CliRunner().invoke(app, [*certify_command(cert)[1:], "--json", "-"])
    assert same_run(cert, json.loads(result.stdout))


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"agent": lambda states: brake(states)}, "cannot be imported"),
        ({"agent": sg.TimeVarying(lambda states, step: brake(states))}, "not a file"),
        ({"env": Drift(2), "spec": sg.ReachAvoid("x[0] < 1", horizon=1)}, "not an id"),
        ({"spec": PARK.replace(target=sg.Box(-0.3, 0.3))}, "written as text"),
        ({"starts": [[0, 0], [0.5, 0.5]]}, "neither one state nor a box"),
        ({"purpose": "look 3"}, "stream"),
    ],
)
def test_a_run_that_no_command_gives_gets_none(changes, why):
    cert = sg.certify(**{"agent": brake, "env": INTEGRATOR, "spec": PARK} | QUICK | changes)
    with pytest.raises(NoCommand, match=why):
        certify_command(cert)


def test_sets_that_only_a_file_holds_are_repeated_by_verify(tmp_path, monkeypatch):
    agent = shutil.copy(ZOO / "Pendulum-v1.zip", tmp_path)
    options = {"vecnormalize": ZOO / "Pendulum-v1/vecnormalize.pkl", "frame_stack": 2, "deterministic": False}
    options |= QUICK | {"wrappers": ["gymnasium.wrappers:TimeAwareObservation"]}
    cert = sg.certify(agent, "Pendulum-v1", sg.ReachAvoid(sg.Box(-50, 50), horizon=2), **options)
    words = shlex.split(page_of(cert, tmp_path).code)
    monkeypatch.chdir(tmp_path)
    cert.save("certificate.json")
    assert words[1] == "verify" and CliRunner().invoke(app, words[1:]).exit_code == 0
