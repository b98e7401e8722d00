"""Each kind of agent gets the bounds of its own actions, and what has no bound is refused by name."""

import math
import random

import numpy as np
import pytest
import torch
from scipy import stats
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import safegym as sg
from safegym.errors import EnvError, PolicyError, SpecError

NOISE = [stats.norm(0, 0.5), None]
STARTS = np.array([[-0.7, 0.3], [0.1, -1.2], [0.9, 0.8]])
SPEC = sg.ReachAvoid(target="x[0] <= 0.1", horizon=1, hitting="terminal")
CONTINUOUS = sg.Equations(lambda x, u: np.hstack([u, x[:, 1:]]), NOISE, sg.Box([-1], [1]))
SCALED = sg.Equations(CONTINUOUS.function, NOISE, sg.Box([-0.5], [2]))
DISCRETE = sg.Equations(lambda x, u: np.hstack([u - 1.0, x[:, 1:]]), NOISE, 3)


def check(agent, system, actions, **options):
    """Success is Φ((0.1 − u) / 0.5), where u comes from the agent's own library."""
    proof = sg.prove(agent, system, SPEC, starts=STARTS, seconds=600, **options)
    means = np.ravel(actions) - 1.0 if system is DISCRETE else np.ravel(actions).clip(*system._limits)
    low, high = proof.bounds(STARTS)
    truth = stats.norm.cdf(0.1, means, 0.5)
    assert (low <= truth).all() and (truth <= high).all() and (high - low < 0.03).all()


@pytest.mark.parametrize(("algorithm", "system"), [(PPO, SCALED), (SAC, SCALED), (PPO, DISCRETE), (DQN, DISCRETE)])
def test_sb3_with_its_normaliser(algorithm, system, tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: system.env(STARTS)]), clip_obs=1.5)
    env.obs_rms.mean[:] = 0.2
    env.obs_rms.var[:] = 0.3
    small = {"buffer_size": 10} if algorithm is not PPO else {}
    model = algorithm("MlpPolicy", env, seed=1, policy_kwargs={"net_arch": [16, 16]}, **small)
    for weights in model.policy.parameters():
        nn.init.normal_(weights, std=0.4)
    model.save(tmp_path / "agent.zip")
    env.save(tmp_path / "statistics.pkl")
    actions = model.predict(env.normalize_obs(STARTS), deterministic=True)[0]
    check(tmp_path / "agent.zip", system, actions, vecnormalize=tmp_path / "statistics.pkl")


@pytest.mark.parametrize(("algorithm", "system"), [(PPO, SCALED), (SAC, SCALED), (PPO, DISCRETE)])
def test_sb3_with_an_activation_that_has_no_numpy_form(algorithm, system):
    small = {"buffer_size": 10} if algorithm is not PPO else {}
    network = {"net_arch": [8], "activation_fn": nn.Sigmoid}
    model = algorithm("MlpPolicy", system.env(STARTS), seed=1, policy_kwargs=network, **small)
    for weights in model.policy.parameters():
        nn.init.normal_(weights, std=0.4)
    check(model, system, model.predict(STARTS, deterministic=True)[0])


def test_a_function_may_begin_by_casting_its_argument():
    def agent(x):
        x = np.asarray(x, dtype=float)
        return np.array([x[:, 0], x[:, 1] > 0], np.float32).T @ [0.5, -0.25]

    check(agent, CONTINUOUS, agent(STARTS))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 6)
        self.norm = nn.BatchNorm1d(6)
        self.last = nn.Linear(8, 2)
        nn.init.normal_(self.norm.running_mean)

    def forward(self, x):
        hidden = nn.functional.leaky_relu(self.norm(self.first(x)))
        hidden[:, :2] += nn.functional.silu(x)
        return self.last(torch.cat([hidden, nn.functional.elu(x)], dim=1))[:, :1].clamp(-0.9, 0.9)


MODULES = {
    "residual": (Residual, CONTINUOUS),
    "squashed": (lambda: nn.Sequential(nn.Linear(2, 8), nn.ReLU(True), nn.Linear(8, 1), nn.Tanh()), CONTINUOUS),
    "logits": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(2, 8), nn.Sigmoid(), nn.Linear(8, 3)), DISCRETE),
    "softmax": (lambda: nn.Sequential(nn.Linear(2, 3), nn.Softmax(1)), DISCRETE),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "form"),
    [*((name, "torch") for name in MODULES), ("squashed", "script"), ("squashed", "onnx"), ("logits", "onnx")],
)
def test_torch_and_onnx(name, form, tmp_path):
    torch.manual_seed(0)
    make, system = MODULES[name]
    agent = module = make().eval()
    outputs = module(torch.tensor(STARTS, dtype=torch.float32)).detach().numpy()
    if form == "script":
        agent = torch.jit.trace(module, torch.zeros(1, 2))
    if form == "onnx":
        agent = tmp_path / "agent.onnx"
        torch.onnx.export(module, (torch.zeros(1, 2),), agent, dynamo=False)
    check(agent, system, outputs.argmax(axis=1) if system is DISCRETE else outputs)


def test_functions_of_one_observation_and_of_the_step():
    check(sg.as_policy(lambda x: [np.tanh(x[0] * x[1])], batched=False), CONTINUOUS, np.tanh(STARTS.prod(axis=1)))
    check(sg.TimeVarying(lambda x, step: x[:, 0] + step), CONTINUOUS, STARTS[:, 0])


class Integral:
    total = 0.0

    def __call__(self, x):
        self.total = self.total + x[0, 0]
        return x[:, 0] + 0 * self.total


class Late:
    calls = 0

    def act(self, x):
        self.calls += 1
        return x[:, 0] * (self.calls < 10**9)


class Branching(nn.Module):
    def forward(self, x):
        return x[:, :1] if x.sum() > 0 else -x[:, :1]


PRIVATE = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (lambda x: np.cumsum(x, axis=1)[:, 0], "np.cumsum"),
        (lambda x: np.cbrt(x[:, 0]), "np.cbrt"),
        (lambda x: np.array([1.0 if row[0] > 0 else 0.0 for row in x]), "branches on the state"),
        (lambda x: np.array([math.sin(row[0]) for row in x]), "ordinary numbers"),
        (lambda x: x[:, 0] + 0 * np.random.normal(), "draws"),
        (lambda x: x[:, 0] * (random.random() < 2), "draws"),
        (lambda x: x[:, 0] * (PRIVATE.random() < 2), "draws"),
        (lambda x: x[:, 0] + np.random.default_rng().random(), "draws"),
        (lambda x: x[:, 0] * (np.random.default_rng().random() < 2), "draws"),
        (Late().act, "keeps state"),
        (Integral(), "keeps state"),
        (lambda x: x[:, 0] * (x.dtype == object), "other results"),
        (Branching(), "branches on the state"),
        (nn.Sequential(nn.Linear(2, 1), nn.Mish()), "mish"),
    ],
)
def test_an_agent_with_no_bound_is_refused(agent, message):
    with pytest.raises(PolicyError, match=message):
        sg.prove(agent, CONTINUOUS, SPEC, starts=sg.Box(-1, 1))


def test_the_draws_of_another_thread_are_not_blamed_on_the_agent(drawing_thread):
    check(lambda x: 0.5 * x[:, 0], CONTINUOUS, 0.5 * STARTS[:, 0])
    with pytest.raises(PolicyError, match="draws"):
        sg.prove(lambda x: x[:, 0] * (random.gauss() < 100), CONTINUOUS, SPEC, starts=STARTS)


def test_a_sampling_agent_is_refused():
    model = PPO("MlpPolicy", CONTINUOUS.env(STARTS))
    with pytest.raises(PolicyError, match="draws random numbers"):
        sg.prove(sg.as_policy(model, deterministic=False), CONTINUOUS, SPEC, starts=STARTS)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x, u: x - x.mean(axis=0), "each row on its own"), (lambda x, u: np.sort(x), "np.sort")],
)
def test_equations_with_no_bound_are_refused(function, message):
    with pytest.raises(EnvError, match=message):
        sg.prove(lambda x: x[:, 0], sg.Equations(function, NOISE, sg.Box([-1], [1])), SPEC, starts=STARTS)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (sg.ReachAvoid('info["cost"] == 0', horizon=1), "only conditions on the state"),
        (sg.ReachAvoid("total(x[0]) < 1", horizon=1), "ReachAvoid"),
        (sg.Spec("always(x[0] < 1)", horizon=1), "ReachAvoid"),
        (sg.ReachAvoid(lambda x: np.isin(x[:, 0], [1, 2]), horizon=1), "np.isin"),
    ],
)
def test_a_spec_with_no_bound_is_refused(spec, message):
    with pytest.raises(SpecError, match=message):
        sg.prove(lambda x: x[:, 0], CONTINUOUS, spec, starts=STARTS)
