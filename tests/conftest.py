import gc
import json
import os
import random
import sys
import threading
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

# The suite runs one process a core, so more threads would only compete. So would the workers that a long run starts
# unasked, each with its own imports. Tests of workers give n_jobs or an executor, or lift this limit.
os.environ.setdefault("LOKY_MAX_CPU_COUNT", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("MPLBACKEND", "Agg")

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_finish():
    """Spare each later garbage collection a walk over all that torch and the other imports hold."""
    gc.freeze()


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command line in this process."""
    from safegym.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["safegym", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        status, message = (1, stop.value.code) if isinstance(stop.value.code, str) else (stop.value.code, "")
        data = json.loads(out) if out.startswith("{") else None
        return SimpleNamespace(status=status, out=out, err=err + message, json=data)

    return run


@pytest.fixture
def drawing_thread():
    """Another thread draws from Python's ``random``, as an in-process Dask scheduler does."""
    stop = threading.Event()

    def draw():
        while not stop.wait(1e-3):
            random.random()

    thread = threading.Thread(target=draw)
    thread.start()
    yield
    stop.set()
    thread.join()


@pytest.fixture(scope="session")
def cart_pole_zip(tmp_path_factory):
    """A plain SB3 PPO whose weights are those of a linear controller that never drops the pole."""
    import torch
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": []}, seed=0)
    with torch.no_grad():
        model.policy.action_net.weight[:] = torch.tensor([[0, 0, 0, 0], [0.1, 0.3, 2.5, 0.5]])
    path = tmp_path_factory.mktemp("agent") / "agent.zip"
    model.save(path)
    return path
