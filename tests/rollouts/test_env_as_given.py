"""The episodes run in the environment as the user gave it."""

import ctypes
import itertools
import logging
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import safegym as sg
from safegym.errors import EnvError, PolicyError
from tests.oracles.toys import CountingHazard, GlobalHazard, Hazard, PrivateHazard, Walk, idle


def run(env, horizon=1, policy=idle, safe="not terminated", **options):
    spec = sg.ReachAvoid(safe, horizon=horizon)
    return sg.certify(policy, env, spec, **{"episodes": 400, "estimate": False, "n_jobs": 1, **options})


@pytest.fixture
def vector(request):
    """Makes a vector env of a kind, and closes it."""
    kinds = {
        "sync": SyncVectorEnv,
        "wrapped": lambda makers: VectorWrapper(SyncVectorEnv(makers)),
        "dummy": DummyVecEnv,
        "async": partial(AsyncVectorEnv, context="fork"),
        "subproc": partial(SubprocVecEnv, start_method="fork"),
    }

    def make(kind, makers, **options):
        env = kinds[kind](makers, **options)
        request.addfinalizer(env.close)
        return env

    return make


@pytest.mark.parametrize("kind", ["sync", "wrapped", "dummy", "async", "subproc"])
def test_sub_envs_that_differ_count_equally_from_the_first_episode(kind, vector):
    count = 40 if kind in ("sync", "wrapped", "dummy") else 4
    env = vector(kind, [Hazard] * (3 * count // 4) + [partial(Hazard, risk=1.0)] * (count // 4))
    assert run(env).failures == pytest.approx(100, abs=30)
    assert run(env, episodes=None, threshold=0.85).verdict == "refuted"


def test_sub_envs_that_differ_and_carry_a_count_still_count_equally():
    assert run(DummyVecEnv([CountingHazard, partial(CountingHazard, risk=1.0)])).failures == pytest.approx(200, abs=40)


def test_sub_envs_that_differ_and_hold_the_same_generator_do_not_repeat_its_draws():
    class Ranked(PrivateHazard):
        def __init__(self, rank):
            super().__init__(risk=0.02)
            self.rank = rank

    expected = np.count_nonzero(np.random.default_rng(1).random(400) < 0.02)
    assert run(SyncVectorEnv([partial(Ranked, rank) for rank in range(20)])).failures == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("kind", ["async", "subproc"])
@pytest.mark.parametrize("hazard", [PrivateHazard, GlobalHazard])
def test_a_generator_that_every_subprocess_holds_alike_is_found(kind, hazard, vector):
    cert = run(vector(kind, [partial(hazard, risk=1e-6)] * 3), episodes=20)
    assert cert.run.schedule.in_sequence and not cert.run.repeatable


class Ledge(gym.Env):
    """From x > 1 it falls at the first step. Its own starts are safe."""

    observation_space = spaces.Box(-5, 5, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = np.array(options["state"], float) if options else np.zeros(1)
        return self.x.copy(), {}

    def step(self, action):
        return self.x.copy(), 0.0, bool(self.x[0] > 1), False, {}


def test_an_autoreset_that_is_still_due_takes_no_step_of_an_episode(vector):
    env = vector("async", [Ledge] * 2, shared_memory=False)
    env.reset(options={"state": [2.0]})
    env.step(np.zeros(2, int))
    assert run(env, 3, starts=[2.0], episodes=40).failures == 40


def test_the_autoreset_mode_is_the_envs_own_whatever_its_metadata_says(vector):
    env = vector("async", [partial(Hazard, crash_at=1)] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    env.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    assert run(env, safe="x[1] == 0", episodes=20).failures == 20


@pytest.mark.parametrize("wrapper", [TimeFeatureWrapper, wrappers.TimeAwareObservation])
def test_a_wrapper_shows_the_time_as_in_training_past_the_limit(wrapper):
    options = {"normalize_time": True} if wrapper is wrappers.TimeAwareObservation else {}
    env = wrapper(gym.make("Hazard-v0"), **options)
    expected = [env.reset()[0]] + [env.step(0)[0] for _ in range(9)]
    cert = run("Hazard-v0", 9, safe="x[0] < 9", wrappers=[(wrapper, options)], episodes=2)
    assert cert.counterexamples[0].states == pytest.approx(np.array(expected))


def test_the_time_limit_of_rl_zoo3_changes_nothing(monkeypatch):
    before = run("FrozenLake-v1", 200, np.ones(16, int))
    patched = type("PatchedTimeLimit", (wrappers.TimeLimit,), {"__module__": "rl_zoo3.gym_patches"})
    monkeypatch.setattr(gym.wrappers, "TimeLimit", patched)
    assert type(gym.make("FrozenLake-v1")) is patched
    after = run("FrozenLake-v1", 200, np.ones(16, int))
    assert (after.digest, after.exact, after.run.env) == (before.digest, before.exact, before.run.env)
    assert after.exact is not None


def test_a_replaced_method_of_cart_pole_is_not_lost_in_its_vector_env(monkeypatch):
    step = CartPoleEnv.step
    monkeypatch.setattr(CartPoleEnv, "step", lambda self, action: (*step(self, action)[:2], True, False, {}))
    assert run("CartPole-v1", episodes=20).failures == 20


class Calm(VectorEnv):
    """A native vector env that forgot the hazard."""

    single_observation_space = Hazard.observation_space
    single_action_space = Hazard.action_space

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((self.num_envs, 2)), {}

    def step(self, actions):
        self.time += 1
        never = np.zeros(self.num_envs, bool)
        return np.tile([self.time, 0.0], (self.num_envs, 1)), np.ones(self.num_envs), never, never, {}


def test_a_native_vector_env_is_used_only_while_it_is_the_plain_one():
    class Late(Hazard):
        def __init__(self):
            super().__init__(crash_at=3)

    spec = gym.envs.registration.EnvSpec("Late-v0", Late, vector_entry_point=Calm)
    assert run(spec, 2).run.schedule.native_vector_env
    assert run(spec, 3).failures == 400


def trained_normalizer():
    env = wrappers.NormalizeObservation(Walk())
    env.obs_rms.mean += 5
    return env


@pytest.mark.parametrize("form", ["instance", "function", "async", "vector wrapper"])
def test_a_normalizer_is_frozen_during_the_run_and_learns_afterwards(form, vector):
    if form == "vector wrapper":
        env = wrappers.vector.NormalizeObservation(SyncVectorEnv([Walk] * 2))
        env.obs_rms.mean += 5
    elif form == "async":
        env = vector("async", [trained_normalizer] * 2)
    else:
        env = trained_normalizer() if form == "instance" else trained_normalizer
    assert run(env, 3, lambda x: 0 * x, safe="x[0] < -3", episodes=50).successes == 50
    if form != "function":
        assert all(env.get_attr("update_running_mean")) if form == "async" else env.update_running_mean


def test_a_normalizer_with_no_statistics_is_refused():
    with pytest.raises(PolicyError, match="NormalizeObservation has no statistics"):
        run("CartPole-v1", wrappers=[wrappers.NormalizeObservation])


@pytest.mark.parametrize("dtype", [np.int64, np.float16, np.float32])
def test_an_action_reaches_the_env_with_all_its_digits(dtype):
    class Exact(Walk):
        action_space = spaces.Box(0, 9, (1,), dtype)

        def step(self, action):
            return self.x, 0.0, bool(float(action[0]) != 0.1), False, {}

    assert run(Exact, policy=lambda x: np.full(len(x), 0.1), episodes=20).successes == 20


def test_an_env_that_insists_on_the_type_of_its_space_gets_it():
    class Strict(Walk):
        def step(self, action):
            assert action.dtype == np.float32
            return super().step(action)

    assert run(Strict, policy=lambda x: 0.1 * x, episodes=20).successes == 20


def test_damage_that_a_rare_episode_leaves_stays_for_all_later_ones():
    class Brittle(Hazard):
        broken = False

        def draw(self):
            self.broken = self.broken or self.np_random.random() < 0.02
            return float(not self.broken)

    cert = run(lambda: Brittle(risk=0.5), episodes=1000)
    assert cert.failures > 700 and "`broken`" in cert.notes[0]


def test_days_from_a_generator_come_in_turn():
    class Scenarios(Hazard):
        def __init__(self):
            super().__init__(risk=0.5)
            self.days = (day for day in itertools.cycle(range(100)))

        def draw(self):
            return next(self.days) < 40

    assert run(Scenarios, episodes=300).failures == 180


def test_a_constructor_that_draws_is_drawn_again_beside_a_count_or_a_generator():
    class Randomized(PrivateHazard):
        def __init__(self):
            super().__init__(risk=np.random.default_rng().random())
            self.steps = 0

        def step(self, action):
            self.steps += 1
            return super().step(action)

    assert run(Randomized).failures == pytest.approx(200, abs=40)


def test_a_simulator_that_allows_one_instance_runs_alone():
    licences = ctypes.c_int(1)

    class Licensed(Hazard):
        def __init__(self):
            super().__init__(risk=0.1)
            if not licences.value:
                raise RuntimeError("no licence")
            licences.value -= 1

        def close(self):
            licences.value += 1

    assert run(gym.envs.registration.EnvSpec("Licensed-v0", Licensed)).digest == run(Hazard(risk=0.1)).digest


def test_a_constant_seed_for_the_global_generator_gives_one_episode():
    class Reseeding(GlobalHazard):
        def reset(self, **options):
            np.random.seed(3)
            return super().reset(**options)

    cert = run(lambda: Reseeding(risk=0.4), 2)
    assert cert.identical and "ignores its seed" in cert.notes[-1]


def test_spaces_that_a_reset_changes_are_followed():
    class Configured(Hazard):
        def reset(self, **options):
            self.observation_space = spaces.Box(-9, 9, (3,))
            return np.zeros(3), {}

    class Wrong(Hazard):
        def reset(self, **options):
            return np.zeros(3), {}

    assert run(Configured(), 0, safe="x[2] == 0", episodes=5).successes == 5
    with pytest.raises(EnvError, match=r"shape \(3,\), and its space has shape \(2,\)"):
        run(Wrong())


@pytest.mark.parametrize(("episodes", "horizon"), [(1, 30), (2, 30), (10, 30), (40, 2), (300, 1), (300, 10)])
@pytest.mark.parametrize("carries", [False, True])
def test_checks_take_a_fifth_of_the_steps_or_two_episodes(episodes, horizon, carries, caplog):
    class Counted(Hazard):
        def step(self, action):
            logging.getLogger("steps").info("")  # the checks do not take a logger for state
            return super().step(action)

    class Carrying(Counted):
        steps = 0

        def step(self, action):
            self.steps += 1
            return super().step(action)

    with caplog.at_level(logging.INFO, "steps"):
        cert = run(Carrying if carries else Counted, horizon, episodes=episodes)
    assert cert.run.schedule.in_sequence == carries
    assert 0 < len(caplog.records) - episodes * horizon <= max(episodes * horizon / 5, 2 * horizon)
