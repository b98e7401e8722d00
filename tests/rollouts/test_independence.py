"""Episodes stay independent, or run in sequence, when an env or an agent holds its own generators or state."""

import copy
import ctypes
import itertools
import random
import time
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from stable_baselines3.common.monitor import Monitor

import safegym as sg
from safegym.rollouts.schedule import Schedule
from safegym.rollouts.sources import copies
from tests.oracles.toys import CountingHazard, GlobalHazard, Hazard, PrivateHazard, TableHazard, idle

ONE_STEP = sg.ReachAvoid("not terminated", horizon=1)
MODULE_RNG = np.random.default_rng(0)


def run(policy, env, **options):
    return sg.certify(policy, env, ONE_STEP, **{"episodes": 1000, "estimate": False, **options})


@pytest.mark.parametrize("kind", [PrivateHazard, TableHazard])
@pytest.mark.parametrize("form", ["instance", "function", "vector", "wrapped vector"])
def test_private_randomness_is_not_replayed_in_each_copy(kind, form):
    def make():
        return kind(risk=0.1)

    vector = SyncVectorEnv([make] * 50)
    env = {"instance": make(), "function": make, "vector": vector, "wrapped vector": VectorWrapper(vector)}[form]
    cert = run(idle, env, threshold=0.99)
    assert cert.verdict == "refuted"
    assert cert.failures == pytest.approx(100, abs=35)
    assert "in sequence" in cert.notes[0]
    assert cert.run.repeatable == (kind is TableHazard)


def test_a_private_generator_that_only_a_rare_state_draws_from_is_found():
    class Rare(PrivateHazard):
        def draw(self):
            return self.private.random() if self.np_random.random() < 1e-4 else 1

    assert "in sequence" in run(idle, Rare(), episodes=10).notes[0]


def test_an_env_that_seeds_the_global_generator_follows_our_seed_and_leaves_the_callers():
    np.random.seed(5)
    random.seed(5)
    certs = [run(idle, lambda: GlobalHazard(risk=0.1), seed=seed) for seed in (0, 0, 1)]
    assert certs[0].digest == certs[1].digest != certs[2].digest
    assert certs[0].failures == pytest.approx(100, abs=35)
    assert not certs[0].notes
    assert (np.random.random(), random.random()) == (np.random.RandomState(5).random(), random.Random(5).random())


def test_a_seeded_instance_is_not_replayed():
    env = Hazard(risk=0.1)
    env.reset(seed=0)
    assert run(idle, lambda: copy.deepcopy(env)).failures == pytest.approx(100, abs=35)


def test_a_function_that_returns_one_instance_runs_it_alone():
    env = Hazard(crash_at=4)
    cert = sg.certify(idle, lambda: env, sg.ReachAvoid("not terminated", horizon=3), episodes=50, estimate=False)
    assert cert.successes == 50


def test_changes_to_an_instance_are_kept():
    class Rebuilt(Hazard, gym.utils.EzPickle):
        def __init__(self):
            Hazard.__init__(self)
            gym.utils.EzPickle.__init__(self)

    env = Rebuilt()
    env.risk = 0.02
    assert run(idle, env).failures == pytest.approx(20, abs=14)


@pytest.mark.parametrize("draw", [np.random.random, MODULE_RNG.random])
def test_one_random_draw_for_a_batch_becomes_one_for_each_episode(draw):
    cert = run(lambda x: np.full(len(x), int(draw() < 0.5)), Hazard())
    outcomes = cert.live.evidence.outcomes
    assert np.mean(outcomes[1:] != outcomes[:-1]) == pytest.approx(0.5, abs=0.06)


def test_a_policys_own_generator_is_reseeded_and_never_duplicated():
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    rng = np.random.default_rng(0)

    def policy(states):
        return (rng.random(len(states)) < 0.5).astype(int)

    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        cert = run(policy, Hazard(), executor=pool)
    first_blocks = cert.live.evidence.outcomes[:128].reshape(4, 32)
    assert len(set(map(bytes, first_blocks))) == 4
    assert cert.digest == run(policy, Hazard(), n_jobs=1).digest
    assert rng.random() == np.random.default_rng(0).random()


def test_a_generator_that_the_policy_holds_but_never_uses_changes_nothing():
    cert = run(lambda x: idle(x) * (MODULE_RNG is not None), Hazard())
    assert cert.run.repeatable
    assert not cert.notes


def test_a_generator_that_each_reset_makes_anew_is_harmless():
    class Rebuilding(Hazard):
        def reset(self, **options):
            self.scratch = np.random.default_rng()
            self.fixed = np.random.default_rng(0)
            return super().reset(**options)

    assert run(idle, Rebuilding(), episodes=10).run.repeatable


def test_a_count_that_decides_a_rare_episode_is_found():
    class EveryHundredth(Hazard):
        episodes = 0

        def draw(self):
            self.episodes += 1
            return self.episodes % 100

    assert run(idle, lambda: EveryHundredth(risk=0.5)).failures == 10


def test_a_count_too_slow_for_any_trial_still_decides_its_episodes():
    class EveryThousandth(Hazard):
        episodes = 0

        def draw(self):
            self.episodes += 1
            return self.episodes % 1000

    cert = run(idle, lambda: EveryThousandth(risk=0.5), episodes=3000)
    assert cert.failures == 3
    assert "`episodes`" in cert.notes[0]
    assert sg.replay(cert).outcome == "failure"


def test_a_rare_event_in_an_iterator_of_noise_is_met():
    class Streaming(Hazard):
        def __init__(self):
            super().__init__(risk=0.5)
            self.noise = itertools.cycle([1] * 499 + [0])

        def draw(self):
            return next(self.noise)

    assert run(idle, Streaming).failures == 2


def test_clocks_leftovers_and_stock_recorders_keep_the_fast_path():
    class Untidy(Hazard):
        def __init__(self):
            super().__init__(risk=0.3)
            self.born = time.perf_counter()
            self.name = f"env {id(self)}"
            self.last_action = None
            self.start = np.random.default_rng(0).random()

        def reset(self, **options):
            self.start = 0.0
            self.began = time.time()
            return super().reset(**options)

        def step(self, action):
            self.last_action = (int(action), self.time)
            return super().step(action)

    spec = sg.ReachAvoid("not terminated", horizon=4)
    cert = sg.certify(idle, lambda: Monitor(gym.wrappers.RecordEpisodeStatistics(Untidy())), spec, estimate=False)
    assert cert.run.schedule == Schedule() and not cert.notes


def test_a_count_that_decides_nothing_leaves_the_episodes_as_they_were():
    cert = run(idle, lambda: CountingHazard(risk=0.1))
    assert cert.digest == run(idle, Hazard(risk=0.1)).digest
    assert sg.verify(cert)


def test_a_closure_over_an_instance_is_not_shared_by_its_copies():
    class Ruled(Hazard):
        def __init__(self):
            super().__init__(risk=0.5)
            self.rule = lambda: self.level > 0.01

        def draw(self):
            self.level = self.np_random.random()
            return self.rule()

    cert = run(idle, Ruled(), episodes=3000)
    assert cert.failures == pytest.approx(30, abs=18)
    assert "share state" in cert.notes[0]


@pytest.mark.parametrize("hidden", [False, True])
def test_copies_that_drive_one_simulator_run_in_turn(hidden):
    simulator = ctypes.c_double() if hidden else SimpleNamespace(value=0.0)

    class Client(Hazard):
        def reset(self, **options):
            simulator.value = 0
            return super().reset(**options)

        def step(self, action):
            simulator.value += 1 + np.random.normal(0, 0.01)
            return np.array([simulator.value, 0]), 0.0, False, False, {}

    cert = sg.certify(idle, Client, sg.ReachAvoid("x[0] < 3.5", horizon=3), episodes=50, estimate=False)
    assert cert.successes == 50


def test_a_constructor_that_draws_is_drawn_for_each_episode():
    cert = run(idle, lambda: Hazard(risk=np.random.random() / 1e9), episodes=10)
    assert "drawn anew" in cert.notes[0]
    lake = {"map_name": None, "is_slippery": False}
    cert = run(np.full(64, 2), "FrozenLake-v1", env_kwargs=lake, episodes=300)
    assert cert.exact is None and 10 < cert.failures < 100  # a fifth of the cells are holes, less the maps with no way


def test_large_copies_are_few(monkeypatch):
    monkeypatch.setattr(copies, "COPIES_BYTES", 5 * 80_000)
    made = []

    class Heavy(Hazard):
        def __init__(self):
            super().__init__(risk=0.1)
            self.prices = np.ones(10_000)
            made.append(0)

    assert run(idle, Heavy, n_jobs=1).digest == run(idle, Hazard(risk=0.1)).digest
    assert len(made) <= 5
