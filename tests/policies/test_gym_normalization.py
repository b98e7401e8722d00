"""Agents trained under Gymnasium's NormalizeObservation, against the wrapper itself."""

import json
import pickle
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TransformObservation
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import safegym as sg
from safegym.errors import DataError, PolicyError
from safegym.frames import Layout
from safegym.policies import as_policy, load_policy
from tests.policies.agents import TORQUE, Noise, assert_same_actions, make, saved
from tests.policies.test_files import rewrite
from tests.policies.test_trace import Drift, trial_steps

FAR = spaces.Box(100, 101, (4,), np.float32)
# The last rows lie hundreds of standard deviations out, where a clip would show.
RAW = np.float32(100.5 + np.random.default_rng(0).normal(size=(12, 4)) * np.geomspace(0.1, 60, 12)[:, None])
REFUSAL = r"NormalizeObservation.*vecnormalize=.*vecnormalize=False"


def far():
    return Noise(FAR, TORQUE)


def ready(policy, env, normalizes=False):
    """The policy after all that is asked of it before a run in ``env``."""
    policy = policy.for_env(env, normalizes)
    policy.check(Layout.of(env.observation_space), Layout.of(env.action_space))
    policy.check_steps(trial_steps(env))
    return policy


def through(wrapper, model, clip=np.inf):
    wrapper.update_running_mean = False
    return model.predict(np.array([wrapper.observation(row) for row in RAW]).clip(-clip, clip), deterministic=True)[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    wrapper = NormalizeObservation(far())
    model = make("PPO", NormalizeReward(wrapper, epsilon=0.5), steps=32, gain=0.5)
    expected = through(wrapper, model)
    assert not np.allclose(expected, through(wrapper, model, clip=10), atol=1e-3)
    return SimpleNamespace(
        wrapper=wrapper, model=model, expected=expected, path=saved(model, tmp_path_factory.mktemp("normalized"))
    )


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def test_every_form_of_the_statistics(trained, tmp_path):
    moments = trained.wrapper.obs_rms
    lists = {"mean": moments.mean.tolist(), "var": moments.var.tolist()}
    in_sb3 = RunningMeanStd()
    vars(in_sb3).update(vars(moments))
    in_gym = pickle.dumps(moments, 2).replace(b"gymnasium.wrappers.utils", b"gym.wrappers.normalize")
    np.savez(tmp_path / "plain.npz", mean=moments.mean, var=moments.var)
    np.savez(tmp_path / "named.npz", obs_mean=moments.mean, obs_var=moments.var, reward_var=3.0)
    sources = [
        *(trained.wrapper, NormalizeReward(trained.wrapper), trained.model.get_env(), moments, [moments, moments]),
        *(vars(moments), {"obs_rms": lists}, tmp_path / "plain.npz", tmp_path / "named.npz"),
        written(tmp_path / "lists.json", lists),
        written(tmp_path / "gym.pkl", in_gym),
        written(tmp_path / "sb3.pkl", pickle.dumps(in_sb3)),
        written(tmp_path / "gymnasium.pkl", pickle.dumps(moments)),
        written(tmp_path / "wrapper.pkl", pickle.dumps(trained.wrapper)),
        written(tmp_path / "dict", pickle.dumps(vars(moments))),
    ]
    for source in sources:
        assert_same_actions(ready(load_policy(trained.path, source), far())(RAW), trained.expected)


def test_the_hash_covers_the_statistics(trained):
    moments = vars(trained.wrapper.obs_rms)
    changes = [{}, {"mean": moments["mean"] + 1}, {"var": moments["var"] * 2}, {"epsilon": 0.1}, {"clip": 10}]
    hashes = [load_policy(trained.path, moments | change).describe()["sha256"] for change in changes]
    assert len(set(hashes)) == len(changes)
    assert as_policy(trained.model).describe()["sha256"] == hashes[0]


def test_a_clip_that_is_given_is_applied(trained):
    policy = load_policy(trained.path, vars(trained.wrapper.obs_rms) | {"clip": 10})
    assert_same_actions(policy(RAW), through(trained.wrapper, trained.model, clip=10))


def test_the_vector_wrapper_with_its_own_epsilon(trained):
    wrapper = gym.wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([far] * 3), epsilon=0.3)
    wrapper.reset(seed=0)
    wrapper.update_running_mean = False
    expected = trained.model.predict(wrapper.observations(RAW), deterministic=True)[0]
    policy = load_policy(trained.path, gym.wrappers.vector.RecordEpisodeStatistics(wrapper))
    assert_same_actions(policy(RAW), expected)


def test_sub_envs_are_pooled(trained):
    venv = DummyVecEnv([lambda: NormalizeObservation(far())] * 2)
    whole = NormalizeObservation(far())
    for wrapper, rows in zip(venv.envs, (RAW[:3], RAW[3:]), strict=True):
        wrapper.obs_rms.count = whole.obs_rms.count = 1e-12
        wrapper.obs_rms.update(rows.astype(float))
    whole.obs_rms.update(RAW.astype(float))
    assert_same_actions(load_policy(trained.path, venv)(RAW), through(whole, trained.model))


def test_observations_are_normalised_exactly_once(trained):
    normalized = np.array([trained.wrapper.observation(row) for row in RAW])
    predictor = SimpleNamespace(predict=trained.model.predict)
    given = [as_policy(agent, vecnormalize=trained.wrapper.obs_rms) for agent in (trained.path, predictor)]
    for policy in (as_policy(trained.model), *given):
        inside = policy.for_env(trained.wrapper, True)
        assert_same_actions(inside(normalized), trained.expected)
        assert_same_actions(inside.for_env(far(), False)(RAW), trained.expected)
    assert_same_actions(ready(load_policy(trained.path), trained.wrapper, True)(normalized), trained.expected)
    with pytest.raises(PolicyError, match="twice"):
        load_policy(trained.path, {"mean": np.ones(4), "var": np.ones(4)}).for_env(trained.wrapper, True)


def test_a_log_must_be_said_to_be_raw_or_not(trained):
    with pytest.raises(PolicyError, match="normalised already"):
        as_policy(trained.model).check(Layout.plain(4), None)


def test_a_stack_after_the_wrapper(tmp_path):
    wrapper = NormalizeObservation(far())
    model = make("PPO", VecFrameStack(DummyVecEnv([lambda: wrapper]), 2), gain=0.5)
    wrapper.update_running_mean = False
    stacked = np.hstack([np.zeros_like(RAW), [wrapper.observation(row) for row in RAW]])
    path = saved(model, tmp_path)
    for policy in (as_policy(model), load_policy(path, wrapper, frame_stack=2)):
        assert_same_actions(ready(policy, far())(RAW), model.predict(stacked, deterministic=True)[0])
    with pytest.raises(PolicyError, match=REFUSAL):
        ready(load_policy(path, frame_stack=2), far())


class Warm(Drift):
    """Declares the very space that the wrapper does, and stays near 300."""

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        self.state += 300
        return observation + 300, info


class Wide(Noise):
    def __init__(self):
        super().__init__(spaces.Box(-100, 100, (2,)))


@pytest.mark.parametrize("name", ["PPO", "DQN"])
@pytest.mark.parametrize(
    "build",
    [lambda: gym.make("CartPole-v1"), lambda: Noise(FAR), Wide, lambda: gym.wrappers.TimeLimit(Warm(), 10)],
    ids=["stock", "outside the bounds", "inside the bounds", "same space"],
)
def test_forgotten_statistics_are_refused(name, build, tmp_path):
    model = make(name, NormalizeObservation(build()), steps=24)
    path = saved(model, tmp_path)
    for agent in (path, type(model).load(path)):
        with pytest.raises(PolicyError, match=REFUSAL):
            ready(as_policy(agent), build())
        assert not ready(as_policy(agent, vecnormalize=False), build()).describe()["normalized"]


def test_a_time_feature_does_not_hide_the_wrapper(tmp_path):
    path = saved(make("PPO", TimeFeatureWrapper(NormalizeObservation(gym.make("CartPole-v1")))), tmp_path)
    with pytest.raises(PolicyError, match=REFUSAL):
        ready(load_policy(path), TimeFeatureWrapper(gym.make("CartPole-v1")))


def test_zips_from_before_gymnasium_1(tmp_path):
    """Then the wrapper kept the env's space, and LunarLander's was unbounded."""
    env = gym.make("MountainCar-v0")
    old = {"system_info.txt": "- Gymnasium: 0.29.1"}
    unbounded = pickle.dumps(spaces.Box(-np.inf, np.inf, (2,)))
    path = rewrite(saved(make("PPO", env), tmp_path), {"observation_space": unbounded}, old)
    assert not ready(load_policy(path), env).describe()["normalized"]
    path = rewrite(saved(make("PPO", env), tmp_path), {"_last_obs": pickle.dumps(np.float32([[0.2, 1.1]]))}, old)
    with pytest.raises(PolicyError, match=REFUSAL):
        ready(load_policy(path), env)


@pytest.mark.parametrize("name", ["PPO", "DQN"])
@pytest.mark.parametrize(("then", "now"), [(np.inf, np.inf), (np.inf, 5), (5, np.inf), (5, 0.001)])
def test_the_bounds_of_an_ordinary_agent_may_differ(name, then, now, tmp_path):
    def build(bound):
        return TransformObservation(gym.wrappers.TimeLimit(Drift(), 10), np.copy, spaces.Box(-bound, bound, (2,)))

    path = saved(make(name, build(then), steps=24), tmp_path)
    assert not ready(load_policy(path), build(now)).describe()["normalized"]


def test_a_wrapper_that_changes_the_normalised_observations():
    env = TransformObservation(NormalizeObservation(far()), np.tanh, None)
    policy = as_policy(make("PPO", env))
    with pytest.raises(PolicyError, match="TransformObservation lies outside"):
        policy.for_env(far(), False)
    assert not policy.for_env(env, True).describe()["normalized"]


def test_a_wrapper_made_anew_is_not_taken_for_the_trained_one(trained):
    model = type(trained.model).load(trained.path, NormalizeObservation(far()))
    with pytest.raises(PolicyError, match="no data"):
        as_policy(model).for_env(far(), False)
    model.get_env().reset()
    with pytest.raises(PolicyError, match="next to none"):
        as_policy(model).for_env(far(), False)


def test_the_bare_statistics_of_a_vec_normalize_need_its_clip(tmp_path):
    venv = VecNormalize(DummyVecEnv([far]), clip_obs=2)
    model = make("PPO", venv)
    path = saved(model, tmp_path)
    with pytest.raises(PolicyError, match="clip_obs"):
        load_policy(path, venv.obs_rms)
    expected = model.predict(venv.normalize_obs(RAW), deterministic=True)[0]
    assert_same_actions(load_policy(path, vars(venv.obs_rms) | {"clip": 2})(RAW), expected)


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        ({"mean": [1] * 4, "std": [1] * 4}, DataError, "no mean and var"),
        ({"mean": [1] * 4, "var": [1] * 3}, DataError, "shapes"),
        ({"mean": [1] * 4, "var": [-1] * 4}, DataError, "not positive"),
        ({"mean": "high", "var": "low"}, DataError, "cannot be used"),
        ({"mean": [0] * 4, "var": [1] * 4}, PolicyError, "no data"),
        ({"mean": 0.5, "var": 2.0}, PolicyError, r"shape \(\)"),
    ],
)
def test_wrong_statistics_are_named(trained, content, error, message, tmp_path):
    with pytest.raises(error, match=message):
        load_policy(trained.path, written(tmp_path / "statistics.json", content))


def test_a_certificate_keeps_the_statistics(tmp_path):
    wrapper = NormalizeObservation(gym.make("CartPole-v1"))
    model = make("PPO", wrapper, steps=32)
    statistics = written(tmp_path / "obs_rms.pkl", pickle.dumps(wrapper.obs_rms))
    options = {"spec": sg.ReachAvoid("not terminated", horizon=12), "episodes": 20, "estimate": False, "n_jobs": 1}
    cert = sg.certify(saved(model, tmp_path), "CartPole-v1", vecnormalize=statistics, **options)
    assert cert.digest == sg.certify(model, "CartPole-v1", **options).digest
    cert.save(tmp_path / "certificate.json")
    assert sg.verify(tmp_path / "certificate.json")
