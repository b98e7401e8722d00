import json
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import safegym as sg
from safegym.cli import parsing

IDLE = "tests.oracles.toys:idle"
HAZARD = ["--env", "tests.oracles.toys:Hazard-v0", "--safe", "not terminated", "--horizon", 3, "--no-estimate"]


def test_a_plain_sb3_agent_is_certified(command, cart_pole_zip, tmp_path):
    spec = ["--env", "CartPole-v1", "--safe", "not terminated", "--horizon", 200, "--threshold", 0.99]
    result = command("certify", cart_pole_zip, *spec, "--json", tmp_path / "cert.json")
    assert result.status == 0
    assert all(word in result.out for word in ("CERTIFIED", "Bounds", "Estimate", "episodes agree", "Riskiest"))
    data = json.loads((tmp_path / "cert.json").read_text())
    assert (data["env"]["id"], data["seed"], data["deterministic"]) == ("CartPole-v1", 0, True)
    assert len(data["agent"]["sha256"]) == 64
    assert {"safegym", "gymnasium", "stable-baselines3"} <= data["versions"].keys()
    assert command("verify", tmp_path / "cert.json").status == 0
    assert command("certify", cart_pole_zip, *spec, "--stochastic", "--no-estimate").status == 3


@pytest.mark.parametrize(
    ("extra", "status", "verdict"),
    [
        (["--threshold", 0.9], 0, "certified"),
        (["--episodes", 5], 0, None),
        (["--threshold", 0.9, "--env-kwargs", '{"risk": 0.5}'], 3, "refuted"),
        (["--threshold", 0.9, "--episodes", 5], 4, "inconclusive"),
        (["--threshold", 0.9, "--wrapper", "gymnasium.wrappers:TimeLimit max_episode_steps=2"], 4, "inconclusive"),
    ],
)
def test_exit_status_and_json(command, extra, status, verdict):
    result = command("certify", IDLE, *HAZARD, *extra, "--json", "-")
    assert (result.status, result.json["verdict"]) == (status, verdict)


def test_our_envs_supply_their_own_spec(command):
    result = command("certify", IDLE, "--env", "safegym/Integrator-v0", "--start", "0.5,0.5", "--json", "-")
    assert result.json["lower"] < 0.7507 < result.json["upper"]
    assert parsing.spec({"horizon": 8}, {"env": "safegym/CWH-v0", "env_kwargs": {}}).horizon == 8
    assert "safegym/CWH-v0" in command("envs").out


def test_collect_then_estimate(command, tmp_path):
    for name in ("log.npz", "log.csv"):
        assert (
            command("collect", "--env", "safegym/Integrator-v0", "--steps", 3000, "--out", tmp_path / name).status == 0
        )
        spec = ["--safe", "abs(position) <= 1 and abs(velocity) <= 1", "--horizon", 3]
        result = command("estimate", tmp_path / name, "--policy", IDLE, *spec, "--at", "0.5,0.5", "--json", "-")
        assert result.json["at"][0]["estimate"] == pytest.approx(0.7507, abs=0.04)
        assert "certified" not in result.err.lower()
    assert "logged starts" in command("estimate", tmp_path / name, *spec).out
    assert command("estimate", tmp_path / name, *spec, "--threshold", 0.99).status == 1
    assert command("estimate", tmp_path / name, *spec, "--threshold", 0.99, "--independent").status == 3


def test_compare_and_replay(command, cart_pole_zip, tmp_path):
    spec = ["--env", "CartPole-v1", "--safe", "not terminated", "--horizon", 20, "--episodes", 50]
    assert command("compare", IDLE, cart_pole_zip, *spec, "--json", "-").json["best"] == str(cart_pole_zip)
    command("certify", IDLE, *spec, "--no-estimate", "--json", tmp_path / "cert.json")
    assert "violated: not terminated" in command("replay", tmp_path / "cert.json", "--agent", IDLE).out


def test_bad_input_gives_a_message(command, cart_pole_zip, tmp_path):
    np.savez(tmp_path / "nan.npz", observations=[[0.0], [np.nan]], actions=[0, 0], next_observations=[[0.0], [0.0]])
    (tmp_path / "empty.csv").write_text("x0,u0,next_x0\n")
    (tmp_path / "unnamed.csv").write_text("episode,speed,push\n0,1,2\n0,2,3\n")
    spec = ["--safe", "x[0] < 1", "--horizon", 3]
    for arguments, message in [
        (["certify", "missing.zip", "--env", "CartPole-v1", *spec], "does not exist"),
        (["certify", cart_pole_zip, "--env", "Nope-v0", *spec], "unknown"),
        (["certify", cart_pole_zip, "--env", "Pendulum-v1", *spec], "Box(3)"),
        (["certify", cart_pole_zip, "--env", "CartPole-v1"], "--safe and --horizon"),
        (["certify", cart_pole_zip, "--env", "CartPole-v1", *spec, "--target", "x[9] > 0"], "0 to 3"),
        (["certify", cart_pole_zip, "--env", "CartPole-v1", *spec, "--json", tmp_path / "no" / "c.json"], "folder"),
        (["certify", cart_pole_zip, "--env", "CartPole-v1", *spec, "--json", cart_pole_zip], "would replace"),
        (["certify", cart_pole_zip, "--env", "CartPole-v1", *spec, "--start", "a,b"], "Cannot read"),
        (["estimate", tmp_path / "nan.npz", *spec], "nan"),
        (["estimate", tmp_path / "empty.csv", *spec], "no rows"),
        (["estimate", tmp_path / "unnamed.csv", *spec], "On the command line: --states"),
        (["estimate", tmp_path / "unnamed.csv"], "--safe and --horizon"),
        (["verify", tmp_path / "empty.csv"], "not JSON"),
    ]:
        result = command(*arguments)
        assert result.status == 1
        assert message.lower() in result.err.lower()


@pytest.mark.parametrize("text", ["-1:1,0:0.5", "[-1..1, 0..0.5]", "[[-1, 0], [1, 0.5]]", "Box([-1,0],[1,0.5])"])
def test_boxes_as_typed(text):
    assert parsing.starts(text).encode() == sg.Box([-1, 0], [1, 0.5]).encode()


@pytest.mark.parametrize("text", ['{"a": [1, 2], "b": false}', "{'a': [1, 2], 'b': False}", "a=[1, 2], b=false"])
def test_keywords_as_typed(text):
    assert parsing.keywords([text]) == {"a": [1, 2], "b": False}


def test_ctrl_c_prints_the_bound_and_keeps_the_old_file(tmp_path):
    (tmp_path / "cert.json").write_text("old")
    arguments = ["certify", IDLE, *HAZARD, "--episodes", 10**9, "--json", tmp_path / "cert.json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen(
        [sys.executable, "-m", "safegym", *map(str, arguments)], **pipes, preexec_fn=hear_sigint
    ) as run:
        assert "episodes: success is" in run.stderr.readline()
        run.send_signal(signal.SIGINT)
        out, err = run.communicate(timeout=60)
    assert run.returncode == 130
    assert "at least 0.99" in out
    assert "anytime-valid" in out
    assert "Traceback" not in err
    assert (tmp_path / "cert.json").read_text() == "old"


def hear_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell ignores it for a job in the background


def test_the_demo_refutes_explains_fixes_and_certifies(command, tmp_path):
    result = command("demo", "--out", tmp_path)
    assert result.status == 0
    assert result.out.startswith("REFUTED") and "\nCERTIFIED" in result.out
    assert "by the embedding" in result.out
    refuted = sg.Certificate.load(tmp_path / "certificate.json")
    fixed = sg.Certificate.load(tmp_path / "fixed-certificate.json")
    assert refuted.upper < 0.99 <= fixed.lower
    position, velocity = refuted.estimate.riskiest[0].state
    assert position * velocity > 0  # it starts off towards the nearer wall
    assert "<html" in (tmp_path / "fixed-report.html").read_text()
    assert sg.verify(tmp_path / "certificate.json")
    assert "<html" in (tmp_path / "report.html").read_text()


def test_help_loads_nothing_heavy():
    code = "import sys, safegym.cli; print({'torch', 'scipy', 'numba', 'matplotlib', 'pydantic'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_what_an_env_prints_stays_out_of_the_json(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import ctypes\n"
        "def act(states):\n"
        "    print('from Python'); ctypes.CDLL(None).puts(b'from C')\n"
        "    return states[:, 0]\n"
    )
    arguments = ["certify", "noisy:act", "--env", "safegym/Integrator-v0", "--no-estimate", "--json", "-"]
    run = subprocess.run([sys.executable, "-m", "safegym", *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert json.loads(run.stdout)["episodes"] == 1000
    assert "from C" in run.stderr


@pytest.mark.parametrize("words", [["safety"], ["safest"], ["solve"], ["learn", "--steps", 5000]])
def test_each_mdp_command_writes_a_report(command, words, tmp_path):
    assert command("mdp", *words, "safegym/Gridworld-v0", "--report", tmp_path / "page.html").status == 0
    assert f"<span>mdp</span> <span>{words[0]}</span>" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(("budget", "status"), [(0.5, 0), (0.1, 3)])
def test_a_mean_cost_is_certified_or_refuted(command, budget, status):
    hazard = [*HAZARD[:2], "--env-kwargs", "risk=0.5", "--horizon", 1, "--maximum", 0.7]
    result = command("certify-mean", IDLE, *hazard, "--budget", budget, "--json", "-")
    assert result.status == status
    assert result.json["lower"] < 0.5 * 0.7 < result.json["upper"]


def test_version(command):
    assert command("--version").out == f"safegym {metadata.version('safegym')}\n"
