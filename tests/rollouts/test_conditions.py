"""Operating conditions, against closed forms and against simulations that are written out here."""

import functools

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import safegym as sg
from safegym.envs.system import make_system
from safegym.errors import ArgumentError, EnvError

QUICK = {"estimate": False, "n_jobs": 1}


class Slider(gymnasium.Env):
    """x' = x + gain * u + push, from 0. It logs what it is given."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Box(-10, 10, (1,), np.float64)

    def __init__(self, mass=1.0, pushes=True, push=0.0):
        self.mass = mass
        self.gain = 1 / mass
        self.pushes = pushes
        self.push = push
        self.settings = {"drag": 0.0}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = np.zeros(1)
        self.fuel = 1.0
        return self.x, {}

    def step(self, action):
        self.x = self.x + self.gain * action + self.pushes * self.push - self.settings["drag"]
        return self.x, 0.0, False, False, {}


def one(states):
    return np.ones((len(states), 1))


def rest(states):
    return np.zeros((len(states), 1))


def balance(states):
    return (states[:, 2] + 0.3 * states[:, 3] + 0.02 * states[:, 0] > 0).astype(int)


def holds(cert, truth):
    """With bounds at 99.99%, so that a seeded test has no luck in it."""
    return cert.lower <= truth <= cert.upper and cert.upper - cert.lower < 0.2


SURE = {"confidence": 0.9999, **QUICK}


def test_sensor_noise_reaches_the_agent_and_not_the_spec():
    noisy = {"sensor_noise": 0.5, "episodes": 2000, **SURE}
    assert sg.certify(rest, Slider, sg.ReachAvoid("x[0] == 0", horizon=3), **noisy).failures == 0
    # u = -y moves x to -(noise), afresh at each step.
    cert = sg.certify(np.negative, Slider, sg.ReachAvoid("abs(x[0]) < 0.75", horizon=3), **noisy)
    assert holds(cert, (2 * stats.norm.cdf(1.5) - 1) ** 3)


def test_action_noise_is_gaussian_and_the_spec_sees_the_action_as_given():
    spec = sg.Spec({"near": "eventually(step == 4 and abs(x[0] - 4) < 1)", "given": "always(action[0] == 1)"}, 4)
    cert = sg.certify(one, Slider, spec, action_noise=0.5, episodes=2000, **SURE)
    assert holds(cert, 2 * stats.norm.cdf(1) - 1)
    assert cert.failures_by_clause["given"] == 0


def test_action_noise_saturates_at_the_action_space():
    log = sg.collect(Slider, one, 200, episode_length=1, action_noise=100)
    assert (log.next_states.min(), log.next_states.max()) == (-10, 10)


def test_on_discrete_actions_the_noise_is_the_probability_of_a_random_one():
    right = np.full(16, 2)
    spec = sg.ReachAvoid("True", "x[0] == 1", horizon=1)
    cert = sg.certify(right, "FrozenLake-v1", spec, env_kwargs={"is_slippery": False}, action_noise=0.4, **SURE)
    assert holds(cert, 0.6 + 0.4 / 4)
    assert cert.exact is None


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=3), st.integers(1, 8))
def test_under_a_delay_the_first_action_is_applied_until_the_second_arrives(delays, steps):
    counting = sg.TimeVarying(lambda states, step: np.full((len(states), 1), step + 1.0))
    log = sg.collect(Slider, counting, 12 * steps, episode_length=steps, vary={"action_delay": delays})
    applied = (log.next_states - log.states).reshape(12, steps)
    delay = log.info["action_delay"].reshape(12, steps)
    assert np.array_equal(applied, 1 + np.maximum(np.arange(steps) - delay, 0))
    assert np.array_equal(log.actions.reshape(12, steps), np.tile(1 + np.arange(steps), (12, 1)))


def plain_cart_pole(episodes, rng, delay=0, noise=0.0, length=None):
    """The share of 60-step episodes that keep the pole up, in Gymnasium's plain env."""
    env = gymnasium.make("CartPole-v1").unwrapped
    successes = 0
    for _ in range(episodes):
        if length is not None:
            env.length = rng.uniform(*length)
            env.polemass_length = env.masspole * env.length
        state, _ = env.reset(seed=int(rng.integers(2**31)))
        given_actions = []
        for step in range(60):
            given_actions.append(int(balance((state + rng.normal(0, noise, 4))[None])[0]))
            state, _, terminated, _, _ = env.step(given_actions[max(step - delay, 0)])
            if terminated:
                break
        successes += not terminated
    return successes


@pytest.mark.parametrize(
    ("plain", "conditions"),
    [
        ({"delay": 5}, {"action_delay": 5}),
        ({"noise": 0.4}, {"sensor_noise": 0.4}),
        ({"length": (0.01, 0.08)}, {"vary": {"length": (0.01, 0.08)}}),
    ],
)
def test_batched_cart_pole_matches_a_plain_simulation(plain, conditions):
    successes = plain_cart_pole(300, np.random.default_rng(0), **plain)
    spec = sg.ReachAvoid("not terminated", horizon=60)
    cert = sg.certify(balance, "CartPole-v1", spec, episodes=4000, **conditions, **QUICK)
    assert 0.05 < successes / 300 < 0.95
    assert stats.fisher_exact([[successes, 300 - successes], [cert.successes, cert.failures]]).pvalue > 0.001


REACHES_ONE = sg.ReachAvoid("True", "x[0] >= 1", horizon=1)
gymnasium.register("ConditionsSlider-v0", Slider)


@pytest.mark.parametrize(
    ("env", "key", "succeeds"),
    [
        (Slider, "mass", lambda value: value <= 1),
        ("ConditionsSlider-v0", "mass", lambda value: value <= 1),
        (lambda heavy=1.0: Slider(heavy), "heavy", lambda value: value <= 1),
        (Slider, "gain", lambda value: value >= 1),
        (Slider(), "gain", lambda value: value >= 1),
        (gymnasium.vector.SyncVectorEnv([Slider] * 3), "gain", lambda value: value >= 1),
    ],
)
def test_each_episode_runs_under_the_value_in_its_row(env, key, succeeds):
    table = sg.certify(one, env, REACHES_ONE, vary={key: (0.5, 2)}, episodes=100, **QUICK).table()
    assert np.array_equal(table["outcome"] == "success", succeeds(table[key].to_numpy()))
    assert stats.kstest(table[key], stats.uniform(0.5, 1.5).cdf).pvalue > 0.001


def test_the_users_instance_gets_its_values_back():
    env = Slider()
    sg.certify(one, env, REACHES_ONE, vary={"gain": (0.5, 2), "settings['drag']": [0.1, 0.2]}, episodes=20, **QUICK)
    assert (env.gain, env.settings) == (1, {"drag": 0})


def test_copies_that_share_the_varied_value_run_in_sequence():
    shared = {"drag": 0.0}

    def make():
        env = Slider()
        env.settings = shared
        return env

    cert = sg.certify(one, make, REACHES_ONE, vary={"settings['drag']": (-1, 1)}, episodes=50, **QUICK)
    table = cert.table()
    assert np.array_equal(table["outcome"] == "success", table["settings['drag']"] <= 0)


def test_a_constructor_with_a_fixed_private_seed_does_not_repeat_one_episode():
    class Private(Slider):
        def __init__(self, push=0.0):
            super().__init__(push=push)
            self.rng = np.random.default_rng(0)

        def step(self, action):
            return super().step(self.rng.normal(size=1))

    cert = sg.certify(
        one, Private, sg.ReachAvoid("x[0] > -1", horizon=1), vary={"push": [0, 1e-3]}, episodes=300, **SURE
    )
    assert holds(cert, stats.norm.cdf(1))


@pytest.mark.parametrize(
    ("distribution", "truth"),
    [([0.5, 1, 2, 4], 0.5), (stats.lognorm(1, scale=2), stats.norm.cdf(-np.log(2))), (stats.randint(1, 6), 0.2)],
)
def test_lists_and_scipy_distributions(distribution, truth):
    assert holds(sg.certify(one, Slider, REACHES_ONE, vary={"mass": distribution}, episodes=1500, **SURE), truth)


def test_disturbances_follow_their_episodes_when_some_fail_at_the_start():
    vary = {"sensor_noise": [0, 1], "action_delay": [0, 1]}
    options = {"starts": [[0.0], [5.0]], "env_kwargs": {"dim": 1, "variance": 0}, "episodes": 100, **QUICK}
    spec = sg.ReachAvoid("x[0] == 0", horizon=2)
    table = sg.certify(np.negative, "safegym/Integrator-v0", spec, vary=vary, **options).table()
    assert np.array_equal(table["outcome"] == "success", (table["x[0]"] == 0) & (table["sensor_noise"] == 0))


def test_a_varied_disturbance_belongs_to_its_episode():
    spec = sg.ReachAvoid("x[0] == 0", horizon=4)
    for key in ("sensor_noise", "action_noise"):
        table = sg.certify(np.negative, Slider, spec, vary={key: [0, 1]}, episodes=100, **QUICK).table()
        assert np.array_equal(table["outcome"] == "success", table[key] == 0)


@pytest.mark.parametrize(
    ("env_id", "columns"),
    [
        ("safegym/Integrator-v0", {"period": (0.01, 2), "max_input": (0.1, 1), "shift": (-1, 1)}),
        ("safegym/CWH-v0", {"mass": (100, 500), "depth": (0.2, 1), "max_speed": (0.001, 0.01)}),
        ("safegym/CWH-v0", {"orbital_rate": (0, 0.006), "period": (1, 50), "mass": (100, 500)}),
    ],
)
def test_batched_constants_step_as_a_system_made_with_each(env_id, columns):
    rng = np.random.default_rng(0)
    still = {"dim": 4, "variance": 0} if "Integrator" in env_id else {"variances": [0] * 4}
    values = {key: rng.uniform(*ends, (30, 1)) for key, ends in columns.items()}
    system = make_system(env_id, **still)
    states = system.starts(30, rng)
    actions = rng.uniform(-0.5, 0.5, (30, system.action_space.shape[0]))
    batched = system.with_columns(values).step(states, actions, rng)
    for row in range(30):
        alone = make_system(env_id, **still, **{key: each[row, 0] for key, each in values.items()})
        expected = alone.step(states[[row]], actions[[row]], rng)
        np.testing.assert_allclose(batched.states[row], expected.states[0], rtol=1e-9, atol=1e-13)
        np.testing.assert_allclose(batched.reward[row], expected.reward[0], rtol=1e-9)


def test_our_envs_under_varied_constants_match_closed_forms():
    sizes = np.linspace(0.01, 1, 2001)
    spec = sg.ReachAvoid("x[0] < 0.5", horizon=1)
    options = {"starts": [0.0], "env_kwargs": {"dim": 1, "rate": 2.0}, "episodes": 20_000, **SURE}
    vary = {"variance": (0.01, 1), "noise": ["gaussian", "exponential"]}
    cert = sg.certify(rest, "safegym/Integrator-v0", spec, vary=vary, **options)
    assert holds(cert, (stats.norm.cdf(0.5 / np.sqrt(sizes)).mean() + 1 - np.exp(-1)) / 2)
    assert set(cert.table()["noise"]) == {"gaussian", "exponential"}

    # Going right from the start, each step reaches the goal with 1 - slip, and the hole with slip / 3.
    slips = np.linspace(0, 0.9, 2001)
    right = np.full(3, sg.tabular.MDP.from_map("HSG").action_names.index("right"))
    cert = sg.certify(
        right, "safegym/Gridworld-v0", env_kwargs={"map": "HSG"}, vary={"slip": (0, 0.9)}, episodes=20_000, **SURE
    )
    assert holds(cert, ((1 - slips) / (1 - 2 * slips / 3)).mean())


@pytest.mark.parametrize("key", ["mass_scale", "model.body_mass[1]", "model.dof_damping[:]"])
def test_mujoco_parameters_match_a_model_that_was_edited_by_hand(key):
    mujoco = pytest.importorskip("mujoco")
    log = sg.collect("InvertedPendulum-v5", one, 4, episode_length=1, vary={key: (1, 3)}, starts=[0.0, 0, 0, 0])
    for row in range(4):
        env = gymnasium.make("InvertedPendulum-v5").unwrapped
        value = log.info[key][row]
        if key == "mass_scale":
            env.model.body_mass[:] *= value
            env.model.body_inertia[:] *= value
        else:
            exec(f"env.{key} = value")
        mujoco.mj_setConst(env.model, env.data)
        env.reset(seed=0)
        env.set_state(np.zeros(2), np.zeros(2))
        np.testing.assert_allclose(log.next_states[row], env.step(np.ones(1))[0], atol=1e-9)


@pytest.mark.parametrize(
    ("env", "conditions", "error", "words"),
    [
        (Slider, {"vary": {"Mas": (1, 2)}}, ArgumentError, "Did you mean mass"),
        (Slider, {"vary": {"settings['drags']": (1, 2)}}, ArgumentError, "Did you mean drag"),
        (functools.partial(Slider, pushes=False), {"vary": {"push": (1, 2)}}, ArgumentError, "changes nothing"),
        (functools.partial(Slider, pushes=False), {"vary": {"push": [3.0]}}, ArgumentError, "changes nothing"),
        (Slider, {"vary": {"env.mass": (1, 2)}}, ArgumentError, "changes nothing"),
        ("safegym/Integrator-v0", {"vary": {"alpha": (1, 2)}}, ArgumentError, "changes nothing"),
        ("safegym/Integrator-v0", {"vary": {"dim": [2, 3]}}, EnvError, "another shape"),
        ("safegym/Integrator-v0", {"vary": {"variance": (-1, 1)}}, EnvError, "negative"),
        (Slider(), {"vary": {"mass": (1, 2)}}, ArgumentError, "computes gain from mass"),
        (Slider, {"vary": {"__class__.step": [1]}}, ArgumentError, "not the name"),
        (Slider, {"vary": {"mass": (2, 1)}}, ArgumentError, "low, high"),
        (Slider, {"vary": {"mass": []}}, ArgumentError, "list of equally likely"),
        (Slider, {"vary": {"sensor_noise": stats.norm(1, 0.1)}}, ArgumentError, "0 or more"),
        (Slider, {"vary": {"action_delay": [1]}, "action_delay": 2}, ArgumentError, "both"),
        (Slider, {"sensor_noise": (0, 0.1)}, ArgumentError, "has 2 numbers"),
        (Slider, {"action_delay": 0.5}, ArgumentError, "whole number"),
    ],
)
def test_refusals_name_the_cause(env, conditions, error, words):
    with pytest.raises(error, match=words):
        sg.certify(one, env, REACHES_ONE, episodes=20, **conditions, **QUICK)


def test_an_attribute_that_reset_overwrites_is_refused():
    env = Slider()
    env.reset()
    with pytest.raises(EnvError, match="reset overwrites fuel"):
        sg.certify(one, env, REACHES_ONE, vary={"fuel": (0, 0.5)}, **QUICK)


def test_gaussian_noise_on_a_discrete_observation_is_refused():
    with pytest.raises(ArgumentError, match="discrete"):
        sg.certify(np.zeros(64, int), "safegym/Gridworld-v0", sensor_noise=0.1, **QUICK)


def test_noisy_pixels_stay_pixels():
    class Grey(Slider):
        observation_space = gymnasium.spaces.Box(0, 255, (2, 2), np.uint8)

        def reset(self, *, seed=None, options=None):
            return np.full((2, 2), 250, np.uint8), super().reset(seed=seed)[1]

        def step(self, action):
            return np.full((2, 2), 250, np.uint8), 0.0, False, False, {}

    log = sg.collect(Grey, lambda images: images[:, 0, :1] / 100, 400, episode_length=1, sensor_noise=10)
    seen = (100 * log.actions).round()
    assert seen.max() == 255
    assert np.mean(seen == 255) == pytest.approx(stats.norm.sf(0.45), abs=0.07)
