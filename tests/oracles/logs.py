"""Systems whose transitions can be told true or false at sight, and random logs."""

import gymnasium as gym
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from safegym.transitions import Transitions

LIMIT = 6


class Walk(gym.Env):
    """The state is (position, steps so far), and an action in [2, 6] is added to the position.

    It terminates at a position of 24 or more, which then jumps by ``crash``, and is truncated after ``LIMIT`` steps.
    It returns one array, changed in place. ``steps`` holds what really happened.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Box(2.0, 6.0, (1,), np.float32)

    def __init__(self, crash=0.0, reuse=False):
        self.crash, self.reuse, self.steps, self.x = crash, reuse, [], np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x[:] = self.np_random.uniform(0, 1), 0
        return self.x if self.reuse else self.x.copy(), {}

    def step(self, action):
        before = self.x.copy()
        self.x += action[0], 1
        terminated, truncated = bool(self.x[0] >= 24), bool(self.x[1] >= LIMIT)
        self.x[0] += self.crash if terminated else 0
        self.steps.append((*before, action[0], *self.x, before[0], terminated, truncated and not terminated))
        info = {"cost": 0.7 if terminated else 0}
        return self.x if self.reuse else self.x.copy(), float(before[0]), terminated, truncated, info


def as_steps(log):
    """A log of ``Walk`` in the form of ``Walk.steps``."""
    ends = log.terminated, log.truncated & ~log.terminated
    return np.column_stack([log.states, log.actions, log.next_states, log.rewards, *ends])


def assert_same_steps(log, steps):
    """The log holds exactly these steps, in any order."""
    found, steps = as_steps(log), np.array(steps, float)
    np.testing.assert_allclose(found[np.lexsort(found.T[1::-1])], steps[np.lexsort(steps.T[1::-1])], rtol=1e-5)


def assert_same(found, log):
    assert found.columns().keys() == log.columns().keys()
    for name, values in log.columns().items():
        np.testing.assert_array_equal(getattr(found, name), values, err_msg=name)
    assert found.info.keys() == log.info.keys()
    for key, values in log.info.items():
        np.testing.assert_array_equal(found.info[key], values, err_msg=key)


NAMES = ["speed", "x", "V", "v", "cart position", "=1+1", "@cmd", "-a", "'=b", "a,b", 'q"', "a;b", "θ", "#n", "t", "r"]


@st.composite
def logs(draw):
    """Closed episodes, numbered from 0, with any finite numbers."""
    lengths = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    count, size = sum(lengths), draw(st.integers(1, 3))
    dtype = np.dtype(draw(st.sampled_from(["f4", "f8"])))

    def floats(*shape):
        return draw(arrays(dtype, shape, elements={"allow_nan": False, "allow_infinity": False}))

    paths = [floats(length + 1, size) for length in lengths]
    last, fails = np.isin(np.arange(count), np.cumsum(lengths) - 1), draw(arrays(bool, count))
    words = draw(st.lists(st.sampled_from(["ok", "=SUM(A1)", "a;b", 'x,"y"', "é"]), min_size=count, max_size=count))
    info = {"cost": floats(count), "goal/position": floats(count, 2), "mode": np.array(words)}
    return Transitions(
        np.concatenate([path[:-1] for path in paths]),
        floats(count, draw(st.integers(1, 2))),
        np.concatenate([path[1:] for path in paths]),
        rewards=draw(st.sampled_from([None, floats(count)])),
        terminated=last & fails,
        truncated=last & ~fails,
        episode=np.repeat(np.arange(len(lengths)), lengths),
        info={key: info[key] for key in draw(st.sets(st.sampled_from(sorted(info))))},
        names=draw(st.just(()) | st.lists(st.sampled_from(NAMES), min_size=size, max_size=size, unique=True)),
    )
