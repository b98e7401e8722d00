"""Each episode is a fresh copy of the agent, called on one state at a time."""

import collections
import ctypes
import itertools
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import safegym as sg
from safegym.errors import PolicyError
from tests.oracles.toys import Hazard, Walk, idle
from tests.oracles.walks import walk_log

CALLS = 0
LOADED = None


def run(policy, horizon=1, env=Hazard, **options):
    spec = sg.ReachAvoid("not terminated", horizon=horizon)
    return sg.certify(policy, env, spec, **{"episodes": 1000, "estimate": False, "n_jobs": 1, **options})


def late_draw(x):
    return np.full(len(x), int(x[0, 0] == 2 and np.random.random() < 0.5))


def shared_draw_beside_noise(x):
    return (np.random.random(len(x)) > 1) | (x[0, 0] == 2 and np.random.random() < 0.5)


def unseeded_draw(x):
    return np.full(len(x), int(np.random.default_rng().random() < 0.5))


def system_random_draw(x):
    return np.full(len(x), int(random.SystemRandom().random() < 0.5))


@pytest.mark.parametrize(
    ("policy", "horizon"), [(late_draw, 3), (shared_draw_beside_noise, 3), (unseeded_draw, 1), (system_random_draw, 3)]
)
def test_a_random_draw_for_the_batch_is_made_for_each_episode(policy, horizon):
    cert = run(policy, horizon, episodes=2000)
    outcomes = cert.live.evidence.outcomes
    success = 1 / 8 if policy is system_random_draw else 1 / 2
    assert np.mean(outcomes[1:] != outcomes[:-1]) == pytest.approx(2 * success * (1 - success), abs=0.07)
    assert cert.run.repeatable == (policy is not system_random_draw)


def test_a_rare_unseeded_action_occurs_at_its_true_rate():
    cert = run(lambda x: np.full(len(x), int(np.random.default_rng().random() < 0.01)), episodes=3000)
    assert cert.failures == pytest.approx(30, abs=18)


def test_an_estimate_makes_a_random_draw_for_each_path():
    spec = sg.ReachAvoid(sg.Box(-0.6, 1), horizon=1)
    safety = sg.fit(walk_log(3000)).evaluate(lambda x: np.full(len(x), np.random.choice([-0.3, 0.3])), spec)
    assert safety([[-0.6]]) == pytest.approx(0.5, abs=0.06)


def test_an_estimate_takes_a_stateless_method_and_refuses_memory():
    class Controller:
        total = 0.0

        def reset(self):
            self.total = 0.0

        def push(self, states):
            return np.full(len(states), 0.3)

        def integrate(self, states):
            self.total += 0.01
            return np.full(len(states), self.total)

    model = sg.fit(walk_log(3000))
    spec = sg.ReachAvoid(sg.Box(-1, 1), horizon=1)
    assert model.evaluate(Controller().push, spec)([[0.7]]) == pytest.approx(0.5, abs=0.08)
    with pytest.raises(PolicyError, match="`total`"):
        model.evaluate(Controller().integrate, spec)


@pytest.mark.parametrize(
    ("mixing", "by_row"),
    [
        (lambda x: -0.2 * x / np.linalg.norm(x), lambda x: -0.2 * np.sign(x)),
        (lambda x: -x if (np.abs(x) > 1.1).any() else 0 * x, lambda x: np.where(np.abs(x) > 1.1, -x, 0)),
        (lambda x: -x if (np.abs(x) > 1.1).all() else 0 * x, lambda x: np.where(np.abs(x) > 1.1, -x, 0)),
        (lambda x: np.array([[-0.1 * x[0, 0]]]), lambda x: -0.1 * x),
        (lambda x: float(-0.1 * x[0, 0]), lambda x: -0.1 * x),
        (lambda x: (-0.1 * x).squeeze(), lambda x: -0.1 * x),
    ],
)
def test_a_function_gets_the_actions_of_its_single_states(mixing, by_row):
    spec = sg.ReachAvoid("abs(x[0]) < 1.15", horizon=20)
    first, second = (sg.certify(policy, Walk, spec, episodes=200, estimate=False) for policy in (mixing, by_row))
    assert first.digest == second.digest


def test_a_function_of_a_flat_state_is_not_misread():
    with pytest.raises(PolicyError, match="flat state"):
        run(lambda state: int(state[:1].sum() > 0))


# Each of these crashes at its third call in an episode.
class InAttribute:
    calls = 0

    def __call__(self, states):
        self.calls += 1
        return idle(states) + (self.calls == 3)


class InClass:
    calls = 0

    def __call__(self, states):
        InClass.calls += 1
        return idle(states) + (self.calls == 3)


class InSlots:
    __slots__ = ("calls",)

    def __call__(self, states):
        self.calls = getattr(self, "calls", 0) + 1
        return idle(states) + (self.calls == 3)


class WithReset(InAttribute):
    calls = 99

    def reset(self):
        self.calls = 0


class Predictor:
    def __init__(self):
        self.lock = threading.Lock()  # so that deepcopy fails
        self.seen = collections.deque(maxlen=9)

    def predict(self, observation, deterministic=True):
        self.seen.append(observation)
        return idle(observation) + (len(self.seen) == 3), None


class InBuffer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, states):
        self.calls += 1
        return idle(states) + int(self.calls == 3)


def in_global(states):
    global CALLS
    CALLS += 1
    return idle(states) + (CALLS == 3)


def in_closure():
    calls = 0

    def act(states):
        nonlocal calls
        calls += 1
        return idle(states) + (calls == 3)

    return act


def in_array(size):
    calls = np.zeros(size)

    def act(states):
        calls[-1] += 1
        return idle(states) + (calls[-1] == 3)

    return act


def in_ctypes():
    calls = ctypes.c_int()

    def act(states):
        calls.value += 1
        return idle(states) + (calls.value == 3)

    return act


def in_iterator():
    calls = iter(range(1, 10**9))
    return lambda states: idle(states) + (next(calls) == 3)


@pytest.mark.parametrize(
    "make",
    [
        *(InAttribute, InClass, InSlots, WithReset, Predictor, InBuffer, in_closure, in_ctypes, in_iterator),
        *(lambda: in_global, lambda: WithReset().__call__, lambda: in_array(1), lambda: in_array(200_000)),
    ],
)
def test_memory_starts_afresh_in_each_episode_and_the_agent_is_left_as_it_was(make):
    agent = make()
    before = sg.as_policy(agent).describe()
    assert (run(agent, 2, episodes=40).failures, run(agent, 3, episodes=40).failures) == (0, 40)
    assert sg.as_policy(agent).describe() == before


def test_memory_starts_afresh_in_a_worker():
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for agent in (in_global, InClass()):
            cert = run(agent, 3, episodes=200, n_jobs=None, executor=pool)
            assert (cert.failures, cert.notes) == (200, ())


def test_memory_that_a_rare_state_sets_is_found():
    class Latch:
        """Runs away once it has started past 0.99."""

        tripped = False

        def __call__(self, states):
            if (states > 0.99).any():
                self.tripped = True
            return np.full(len(states), 1.0) if self.tripped else -states[:, 0]

    cert = sg.certify(Latch(), Walk, sg.ReachAvoid("x[0] < 2.5", horizon=3), episodes=4000, estimate=False, n_jobs=1)
    assert cert.failures == pytest.approx(20, abs=15)


def test_memory_with_noise_has_its_own_distribution():
    class Annealed:
        sigma = 0.8

        def __call__(self, states):
            self.sigma /= 2
            return np.random.normal(0, self.sigma, states.shape) - states

    cert = sg.certify(Annealed(), Walk, sg.ReachAvoid("abs(x[0]) <= 1", horizon=2), estimate=False)
    truth = np.prod([2 * stats.norm.cdf(1 / np.hypot(sigma, 0.1)) - 1 for sigma in (0.4, 0.2)])
    assert cert.successes / cert.episodes == pytest.approx(truth, abs=0.013)
    assert cert.failures


def test_memory_that_no_copy_can_reset_is_refused_if_it_changes_actions():
    def ramp():
        yield from itertools.count()

    def controller(gain):
        clock = ramp()
        return lambda states: gain * np.sin(0.1 * next(clock)) - states

    spec = sg.ReachAvoid("x[0] < 9", horizon=5)
    assert sg.certify(controller(0), Walk, spec, episodes=40, estimate=False).successes == 40
    with pytest.raises(PolicyError, match=r"no copy can reset.*`clock`.*reset\(\)"):
        sg.certify(controller(0.5), Walk, spec, episodes=40, estimate=False)


@pytest.mark.parametrize("fatal", [0, 1, 2, 3])
@pytest.mark.parametrize("hidden_in", ["generator", "file"])
def test_hidden_memory_that_shows_only_once_is_not_used_up_by_the_checks(fatal, hidden_in, tmp_path, monkeypatch):
    if (hidden_in, fatal) != ("file", 0):  # after call 3 the action is constant, so one case waits out the real limit
        monkeypatch.setattr("safegym.rollouts.checks.hidden_state._MAX_CALLS", 500)
    clock = (step for step in itertools.count())

    def from_generator(states):
        return idle(states) + (next(clock) == fatal)

    def from_file(states):
        with (tmp_path / "calls").open("ab") as file:
            calls = file.tell()
            file.write(b".")
        return idle(states) + (calls == fatal)

    with pytest.raises(PolicyError, match="no copy can reset"):
        run(from_generator if hidden_in == "generator" else from_file, 4, episodes=40)


def test_the_reset_of_a_methods_owner_is_not_called_if_the_method_has_no_memory():
    class Learner:
        action = 1

        def reset(self):
            self.action = 0

        def act(self, states):
            return idle(states) + self.action

    cert = run(Learner().act, episodes=50)
    assert (cert.failures, cert.run.schedule.agent_calls) == (50, "batch")


def lazily_loaded(states):
    global LOADED
    if LOADED is None:
        LOADED = torch.nn.Linear(2, 1)
    LOADED.eval()
    return LOADED(torch.as_tensor(states, dtype=torch.float32)).detach().numpy()[:, 0] > 1e9


def test_stateless_networks_keep_their_batches():
    model = PPO("MlpPolicy", Hazard(), seed=0)
    for agent in (lazily_loaded, lambda states: 0 * model.predict(states, deterministic=True)[0]):
        cert = run(agent, 3, episodes=100)
        assert cert.run.schedule.agent_calls == "batch"
        assert sg.verify(cert).agent


def test_a_custom_extractor_with_memory_starts_afresh():
    class Counting(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 1)
            self.calls = 0

        def forward(self, observations):
            self.calls += 1
            return torch.full((len(observations), 1), 1.0 if self.calls == 3 else -1.0)

    model = PPO("MlpPolicy", Hazard(), policy_kwargs={"features_extractor_class": Counting, "net_arch": []})
    with torch.no_grad():
        model.policy.action_net.weight[:] = torch.tensor([[0.0], [1.0]])
    assert (run(model, 2, episodes=40).failures, run(model, 3, episodes=40).failures) == (0, 40)


def test_an_agent_that_reads_the_env_runs_beside_it():
    env = gym.make("CartPole-v1")

    def privileged(states):
        return np.full(len(states), np.dot(env.unwrapped.state, [0.1, 0.3, 2.5, 0.5]) > 0)

    assert run(privileged, 100, env, episodes=20).successes == 20


def test_a_function_may_change_between_two_questions():
    choice = [0]
    policy = sg.as_policy(lambda x: idle(x) + choice[0])
    assert run(policy).failures == 0
    choice[0] = 1
    assert run(policy).failures == 1000
