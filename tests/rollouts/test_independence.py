import copy
import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import safegym as sg
from tests.oracles.toys import GlobalHazard, Hazard, PrivateHazard, TableHazard, idle

ONE_STEP = sg.ReachAvoid("not terminated", horizon=1)
MODULE_RNG = np.random.default_rng(0)


def run(policy, env, **options):
    return sg.certify(policy, env, ONE_STEP, **{"episodes": 1000, "estimate": False, **options})


@pytest.mark.parametrize("kind", [PrivateHazard, TableHazard])
@pytest.mark.parametrize("form", ["instance", "function", "vector", "wrapped vector"])
def test_private_chance_is_not_replayed_in_each_copy(kind, form):
    def make():
        return kind(risk=0.1)

    vector = SyncVectorEnv([make] * 50)
    env = {"instance": make(), "function": make, "vector": vector, "wrapped vector": VectorWrapper(vector)}[form]
    cert = run(idle, env, threshold=0.99)
    assert cert.verdict == "refuted"
    assert cert.failures == pytest.approx(100, abs=35)
    assert not cert.run.repeatable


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
def test_one_coin_for_a_batch_becomes_one_for_each_episode(draw):
    cert = run(lambda x: np.full(len(x), int(draw() < 0.5)), Hazard())
    outcomes = cert.live.evidence.outcomes
    assert np.mean(outcomes[1:] != outcomes[:-1]) == pytest.approx(0.5, abs=0.06)


def test_a_policy_with_its_own_generator_is_not_copied_to_workers():
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    def build():
        rng = np.random.default_rng(0)
        return lambda x: (rng.random(len(x)) < 0.1).astype(int)

    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        cert = run(build(), Hazard(), executor=pool)
    assert len(set(map(bytes, cert.live.evidence.outcomes[:64].reshape(2, 32)))) == 2
    assert "generator" in cert.notes[0]
    assert not cert.run.repeatable


def test_a_generator_that_the_policy_holds_but_never_uses_changes_nothing():
    cert = run(lambda x: idle(x) * (MODULE_RNG is not None), Hazard())
    assert cert.run.repeatable
    assert not cert.notes


def test_a_generator_that_each_reset_makes_anew_is_harmless():
    class Rebuilding(Hazard):
        def reset(self, **options):
            self.scratch, self.fixed = np.random.default_rng(), np.random.default_rng(0)
            return super().reset(**options)

    assert run(idle, Rebuilding(), episodes=10).run.repeatable


def test_a_count_that_decides_a_rare_episode_is_found():
    class EveryHundredth(Hazard):
        episodes = 0

        def draw(self):
            self.episodes += 1
            return self.episodes % 100

    assert run(idle, lambda: EveryHundredth(risk=0.5)).failures == 10
