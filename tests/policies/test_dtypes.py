"""The values, dtype and shape of actions, and the casts of observations, against DummyVecEnv and ``predict``."""

import numpy as np
import pytest
import sb3_contrib
from gymnasium import spaces
from hypothesis import assume, given
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

from safegym.frames import Frame, Layout
from safegym.policies import as_policy, load_policy
from tests.policies.agents import TORQUE, VECTOR, Noise, act, assert_same_actions, frame_of, make, saved

BOXES = st.builds(
    spaces.Box,
    st.just(0),
    st.integers(1, 9),
    st.sampled_from([(1,), (3,), (2, 2)]),
    st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int32, np.int64]),
)
CHOICES = st.builds(spaces.Discrete, st.integers(2, 4), start=st.integers(-2, 2))
GROUPS = st.builds(spaces.MultiBinary, st.integers(1, 3)) | st.builds(
    spaces.MultiDiscrete, st.lists(st.integers(2, 4), min_size=1, max_size=3), dtype=st.sampled_from(["i1", "i8"])
)
AGENTS = st.one_of(
    st.tuples(st.sampled_from(["PPO", "SAC", "TD3", "TQC", "ARS", "RecurrentPPO"]), BOXES),
    st.tuples(st.sampled_from(["PPO", "DQN", "QRDQN", "ARS", "MaskablePPO"]), CHOICES),
    st.tuples(st.sampled_from(["PPO", "A2C", "MaskablePPO"]), GROUPS),
)


@given(AGENTS, st.sampled_from([nn.Tanh, nn.GELU]))
def test_actions_are_those_of_predict(tmp_path_factory, agent, activation):
    name, actions = agent
    # In sb3-contrib 2.6, RecurrentPPO's own predict raises on a matrix of actions.
    assume(name != "RecurrentPPO" or len(actions.shape) == 1 or not sb3_contrib.__version__.startswith("2.6"))
    env = Noise(VECTOR, actions)
    model = make(name, env, steps=0, policy_kwargs={"activation_fn": activation})
    frame, observations = frame_of(VECTOR, 16)
    if name == "MaskablePPO":
        frame.masks = np.tile(env.action_masks(), (16, 1))
    expected = model.predict(observations, deterministic=True)[0]
    for policy in (as_policy(model), load_policy(saved(model, tmp_path_factory.mktemp("agent")))):
        np.testing.assert_allclose(act(policy, frame), expected, atol=2e-5, strict=True)
        assert act(policy, frame.take(np.arange(0))).dtype == expected.dtype
        sampled = act(policy.sampled(), frame)
        assert (sampled.dtype, sampled.shape) == (expected.dtype, expected.shape)


class Careless(Noise):
    """Returns float64 fractions, whatever its space declares."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.raw = 1000 + self.np_random.uniform(0, 40, 3)
        return ({"x": self.raw} if isinstance(self.observation_space, spaces.Dict) else self.raw), {}


@pytest.mark.parametrize("dtype", [np.int32, np.float16, np.float32])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("stacked", [False, True])
def test_observations_are_cast_as_the_vec_env_casts_them(dtype, nested, stacked):
    box = spaces.Box(0, 2000, (3,), dtype)
    space = spaces.Dict(x=box) if nested else box
    normalizer = VecNormalize(DummyVecEnv([lambda: Careless(space, TORQUE)] * 12))
    venv = VecFrameStack(normalizer, 2) if stacked else normalizer
    model = make("PPO", venv, "MultiInputPolicy" if nested else None, steps=0, gain=0.5)
    expected = model.predict(venv.reset(), deterministic=True)[0]
    frame = Frame(np.array(venv.get_attr("raw")), Layout.of(space))
    assert_same_actions(act(as_policy(model), frame), expected)
