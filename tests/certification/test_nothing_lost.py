"""No result is lost, no process is left, and status 0 always comes with a certificate."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import safegym as sg
from safegym.errors import DataError, EnvError
from safegym.storage.archive import Format
from tests.oracles.toys import Hazard, idle

SPEC = sg.ReachAvoid("not terminated", horizon=2)
ROOT = Path(__file__).parents[2]
GAME = """
import ctypes, os, sys
import gymnasium as gym
from tests.oracles.toys import Hazard, idle

class Game(Hazard):
    def __init__(self):
        super().__init__()
        {constructor}

    def step(self, action):
        {step}
        return super().step(action)

gym.register("Game-v0", Game)
{module}
"""


def start_command(folder, *options, constructor="pass", step="pass", module=""):
    (folder / "game.py").write_text(GAME.format(constructor=constructor, step=step, module=module))
    arguments = ["certify", "game:idle", "--env", "game:Game-v0", "--safe", "not terminated", "--horizon", "2"]
    return subprocess.Popen(
        [sys.executable, "-m", "safegym", *arguments, "--no-estimate", *options],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ({}, 0),
        ({"step": "self.risk = 1"}, 3),
        ({"step": "sys.exit()"}, 1),
        ({"constructor": "sys.exit(0)"}, 1),
        ({"module": "sys.exit(0)"}, 1),
        ({"step": "os._exit(0)"}, 1),
        ({"step": "ctypes.CDLL(None).exit(0)"}, 1),
    ],
)
def test_only_a_certificate_gives_status_0(code, status, tmp_path):
    with start_command(tmp_path, "--threshold", "0.5", **code) as process:
        out, _ = process.communicate()
    assert (process.returncode, out.startswith("CERTIFIED")) == (status, status == 0)


def test_an_agent_that_exits_is_an_error_in_python():
    with pytest.raises(sg.SafeGymError, match=r"policy called sys.exit"):
        sg.certify(lambda states: sys.exit(), Hazard, SPEC)


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_workers_end_with_their_parent(stop, tmp_path):
    psutil = pytest.importorskip("psutil")
    step = "open(f'pid{os.getpid()}', 'w').close()"
    with start_command(tmp_path, "--episodes", "100000000", "--n-jobs", "2", step=step) as process:
        while len(list(tmp_path.glob("pid*"))) < 2 and process.poll() is None:
            time.sleep(0.05)
        children = psutil.Process(process.pid).children(recursive=True)
        getattr(process, stop)()
        process.communicate(timeout=60)  # the pipes close once no child holds them
    assert children
    assert not [child for child in psutil.wait_procs(children, 3)[1] if child.status() != psutil.STATUS_ZOMBIE]


def test_a_checkpoint_that_cannot_be_written_loses_no_result(tmp_path, monkeypatch):
    def full_disk(*arguments):
        raise DataError("Cannot write run.npz: No space left on device.")

    whole = sg.certify(idle, Hazard(risk=0.1), SPEC, estimate=False)
    monkeypatch.setattr(Format, "save", full_disk)
    cert = sg.certify(idle, Hazard(risk=0.1), SPEC, estimate=False, checkpoint=tmp_path / "run.npz")
    assert cert.digest == whole.digest and "No space left" in cert.notes[0]


class Hanging(Hazard):
    """Hangs in the episodes that would have crashed at step 2."""

    def __init__(self, wait, risk):
        super().__init__(risk=risk)
        self.wait = wait

    def draw(self):
        while self.time == 2 and self.np_random.random() < self.risk:
            while True:
                self.wait()
        return 1


@pytest.mark.parametrize("in_thread", [False, True])
def test_an_episode_that_hangs_is_undecided(in_thread):
    class Crashing(Hazard):
        def draw(self):
            return self.np_random.random() if self.time == 2 else 1

    def run():
        wait = tuple if in_thread else lambda: time.sleep(600)
        options = {"episodes": 40, "estimate": False, "n_jobs": 1, "episode_timeout": 0.5}
        return sg.certify(idle, lambda: Hanging(wait, 0.08), SPEC, **options)

    with ThreadPoolExecutor(1) as pool:
        cert = pool.submit(run).result() if in_thread else run()
    crashes = sg.certify(idle, Crashing(risk=0.08), SPEC, episodes=40, estimate=False).failures
    assert (cert.undecided, cert.successes) == (crashes, 40 - crashes) and crashes
    assert "timed out" in cert.notes[-1]


def test_an_env_that_always_hangs_is_an_error(command):
    with pytest.raises(EnvError, match=r"first 3 episodes timed out after episode_timeout=0\.2"):
        sg.certify(idle, lambda: Hanging(lambda: time.sleep(600), 1.0), SPEC, episode_timeout=0.2)
    arguments = ["--env", "Hazard-v0", "--env-kwargs", "pause=600", "--safe", "not terminated", "--horizon", 2]
    result = command("certify", "tests.oracles.toys:idle", *arguments, "--episode-timeout", 0.05)
    assert result.status == 1 and "episode_timeout=0.05" in result.err


@pytest.mark.parametrize("env", ["CartPole-v1", Hazard(risk=0.1)])
def test_a_timeout_that_never_falls_changes_no_episode(env):
    first, second = (sg.certify(idle, env, SPEC, estimate=False, episode_timeout=limit) for limit in (None, 600))
    assert first.digest == second.digest


def test_a_library_in_a_folder_on_the_path_is_not_the_users(tmp_path):
    from types import ModuleType

    from safegym.introspection.ownership import is_users

    (record := tmp_path / "plant-1.0.dist-info").mkdir()
    (record / "RECORD").write_text("plant/__init__.py,,\n")
    modules = {name: ModuleType(name) for name in ("plant", "controllers")}
    for name, module in modules.items():
        (tmp_path / name).mkdir()
        (file := tmp_path / name / "__init__.py").touch()
        module.__file__ = str(file)
    assert (is_users(modules["plant"]), is_users(modules["controllers"])) == (False, True)
