"""Conditions on what an environment returns, in the forms that it may take."""

import enum

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import safegym as sg
from safegym.errors import SpecError
from tests.oracles.toys import idle


class Status(str, enum.Enum):  # noqa: UP042 (a StrEnum prints as its text)
    CRASH = "crash"


class Reporter(gym.Env):
    """Half of its episodes give ``info`` and terminate; ``at_reset`` moves that info to the reset."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, info, otherwise=None, at_reset=False):
        self.info = info
        self.otherwise = otherwise or {}
        self.at_reset = at_reset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.marked = bool(self.np_random.random() < 0.5)
        return np.zeros(1, np.float32), self.info if self.at_reset and self.marked else {}

    def step(self, action):
        info = self.info if self.marked and not self.at_reset else self.otherwise
        return np.zeros(1, np.float32), float(action.item()), self.marked, False, info


FORMS = {
    "plain": lambda make: make,
    "vector": lambda make: gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([make] * 8)),
    "lists": lambda make: gym.wrappers.vector.DictInfoToList(gym.vector.SyncVectorEnv([make] * 8)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("safe", "arguments"),
    [
        ('info["status"] != "crash"', ({"status": Status.CRASH}, {"status": "fine"})),
        ('info.get("hit", "") != "wall"', ({"hit": "wall"}, {"hit": None})),
        ('not info.get("collision", 0)', ({"collision": True}, None, True)),
        ('not terminated or info["is_success"]', ({"is_success": False},)),
        ('not terminated and info["speed"] < 1', ({}, {"speed": 0})),
    ],
)
def test_half_of_the_episodes_fail(form, safe, arguments):
    env = FORMS[form](lambda: Reporter(*arguments))
    cert = sg.certify(idle, env, sg.ReachAvoid(safe, horizon=1), episodes=400, estimate=False)
    assert cert.failures == pytest.approx(200, abs=35)


@pytest.mark.parametrize("other", [[], [3]])
def test_a_list_in_info_gets_a_message(other):
    with pytest.raises(SpecError, match="list"):
        sg.certify(idle, Reporter({"faults": []}, {"faults": other}), sg.ReachAvoid('not info["faults"]', horizon=1))


@pytest.mark.parametrize("term", ["x[1:][0]", "x[1:, 0]", "x[:2, 1:][1]", "x[2][::-1][:1]", "x[:, ::-1][1:, 1]"])
def test_indices_mean_what_they_do_in_numpy(term):
    from safegym.frames import Frame, Layout

    x = 2.0 ** np.arange(6).reshape(3, 2)
    layout = Layout.of(spaces.Box(0, 99, (3, 2)))
    spec = sg.ReachAvoid(f"sum({term}) == {eval(term, {'x': x}).sum()}", horizon=0)
    assert spec.judge(Frame(x.reshape(1, 6), layout)) == 1


def test_each_part_of_a_dict_keeps_its_type():
    class Mixed(Reporter):
        observation_space = spaces.Dict([("charge", spaces.Box(0, 1, (1,))), ("cell", spaces.Box(0, 4, (1,), int))])

        def reset(self, *, seed=None, options=None):
            self.state = options["state"]
            return self.state, {}

        def step(self, action):
            return self.state, 0.0, False, False, {}

    starts = [{"charge": [0.1], "cell": [cell]} for cell in (1, 4)]
    spec = sg.ReachAvoid(sg.Box(0, [0.1, 4]), horizon=1)
    assert sg.certify(lambda x: np.zeros(5)[x["cell"]], Mixed({}), spec, starts=starts, estimate=False).failures == 0


def test_a_function_for_one_state_gets_a_message():
    with pytest.raises(SpecError, match="takes a batch"):
        sg.certify(idle, "CartPole-v1", sg.ReachAvoid(lambda x: -1 < x[:, 0] < 1, horizon=1))
