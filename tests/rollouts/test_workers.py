"""The result of a run does not depend on which processes play it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import safegym as sg
from safegym.rollouts.parallel.workers import Workers
from tests.oracles import toys
from tests.oracles.toys import Hazard, Mortal, idle

SPEC = sg.ReachAvoid("not terminated", horizon=5)


def run(env, policy=idle, **options):
    return sg.certify(policy, env, SPEC, **{"estimate": False, "episodes": 3000, **options})


def summary(cert):
    return cert.digest, cert.lower, cert.upper, [failure.episode for failure in cert.counterexamples], cert.notes


def processes(count=2):
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module")
def cluster():
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as made, Client(made, set_as_default=False) as client:
        yield client


def test_a_long_run_takes_other_cores_unasked_and_gives_the_same_result(monkeypatch):
    replies = []
    collect_replies = Workers._collect_replies

    def watched(workers, tasks):
        collect_replies(workers, tasks)
        replies.extend(task for task in tasks if task.future is not None and task.reply is not None)

    monkeypatch.setattr(Workers, "_collect_replies", watched)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    monkeypatch.setattr("safegym.rollouts.parallel.workers._MIN_SECONDS_FOR_POOL", 0)
    env = Hazard(risk=0.01)
    assert summary(run(env)) == summary(run(env, n_jobs=1))
    assert replies


def test_the_seed_alone_fixes_the_result():
    env = Hazard(risk=0.01)
    with processes() as pool, ThreadPoolExecutor(3) as threads:
        for plan in ({}, {"episodes": None, "threshold": 0.93}):
            alone = summary(run(env, n_jobs=1, **plan))
            for parallelism in ({"executor": pool}, {"executor": threads}, {"n_jobs": 3}):
                assert summary(run(env, **plan, **parallelism)) == alone
        logs = [
            sg.collect("Hazard-v0", steps=3000, **parallelism) for parallelism in ({"n_jobs": 1}, {"executor": pool})
        ]
    assert np.array_equal(logs[0].next_states, logs[1].next_states)


def test_workers_see_what_was_changed_in_the_users_module(monkeypatch):
    monkeypatch.setattr(toys.Hazard, "draw", lambda self: float(self.np_random.random() > 0.002))
    with processes(1) as pool:
        cert = run("Hazard-v0", env_kwargs={"risk": 0.5}, executor=pool)
    assert cert.failures == pytest.approx(30, abs=18)
    assert not cert.notes


def test_each_worker_loads_the_agent_once(tmp_path):
    class Agent:
        def __init__(self, file):
            self.file = file

        def __setstate__(self, state):
            self.file = state["file"]
            with open(self.file, "a") as loads:
                loads.write("x")

        def __call__(self, states):
            return idle(states)

    with processes() as pool:
        run(Hazard(), Agent(tmp_path / "loads"), executor=pool)
    assert (tmp_path / "loads").read_text() in ("x", "xx")


@pytest.mark.parametrize("kind", ["executor", "joblib", "dask"])
def test_a_worker_that_dies_loses_nothing(kind, tmp_path, request):
    options = {"risk": 0.01, "pause": 1e-4 * (kind == "joblib")}
    marker = tmp_path / "died"
    with processes() as pool:
        parallelism = {"n_jobs": 2} if kind == "joblib" else {"executor": pool}
        if kind == "dask":
            parallelism = {"executor": request.getfixturevalue("cluster")}
        cert = run(Mortal(marker, **options), episodes=8000, **parallelism)
    assert marker.exists()
    assert cert.digest == run(Hazard(risk=0.01), episodes=8000, n_jobs=1).digest


def test_the_command_line_takes_a_scheduler(cluster, command):
    arguments = ["certify", "tests.oracles.toys:idle", "--env", "CartPole-v1", "--safe", "not terminated"]
    arguments += ["--horizon", "9", "--no-estimate", "--json", "-"]
    assert command(*arguments, "--scheduler", cluster.scheduler.address).json == command(*arguments).json


def test_an_episode_that_raises_ends_the_run():
    class Faulty(Hazard):
        def draw(self):
            return 1 // int(self.np_random.random() > 0.0005)

    with processes(1) as pool:
        for parallelism in ({"n_jobs": 1}, {"executor": pool}):
            with pytest.raises(sg.SafeGymError, match="ZeroDivisionError"):
                run(Faulty(), **parallelism)
