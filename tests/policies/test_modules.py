"""torch modules and their files, SB3's policy files, and functions of one observation."""

import warnings

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions, nn

import safegym as sg
from safegym.errors import DataError, PolicyError
from safegym.policies.code import digest
from tests.policies.agents import CHOICE, IMAGE, TORQUE, VECTOR, Noise, make
from tests.policies.exports import BALANCE, Deterministic, acted

STATES = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
UPRIGHT = sg.ReachAvoid("abs(x[2]) < 0.04", horizon=10)
RUN = {"episodes": 30, "estimate": False}
TWO = spaces.Discrete(2)


def balancer():
    layer = nn.Linear(4, 2, bias=False)
    layer.weight.data = torch.tensor(BALANCE.T)
    return layer


def balance_one(observation):
    _, _, angle, spin = observation
    return int(2.5 * angle + 0.5 * spin > 0)


class Then(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.layer = balancer()
        self.last = last

    def forward(self, x):
        return self.last(self.layer(x))


def test_a_module_in_training_mode_runs_in_eval_mode_and_is_left_alone():
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), balancer()).double()
    cert = sg.certify(module, "CartPole-v1", UPRIGHT, **RUN)
    assert 0 < cert.failures == sg.certify(lambda x: x @ BALANCE[:, 1] > 0, "CartPole-v1", UPRIGHT, **RUN).failures
    assert module.training and module[0].num_batches_tracked == 0
    assert cert.run.schedule.agent_calls == "batch"
    assert sg.verify(cert, agent=module.eval()).agent is True
    module[2].weight.data *= 2
    assert sg.verify(cert, agent=module).agent is False


@pytest.mark.parametrize(
    "last",
    [
        lambda logits: (logits.sum(1), logits, None),
        lambda logits: {"value": logits[:, :1], "action": logits.argmax(1)},
        lambda logits: distributions.Categorical(logits=logits),
        lambda logits: logits.argmax(1).squeeze(),
        lambda logits: (logits, logits.argmax(1)),
    ],
)
def test_tuples_dicts_and_distributions(last):
    assert np.array_equal(acted(sg.as_policy(Then(last)), STATES, VECTOR, TWO)[:, 0], STATES @ BALANCE[:, 1] > 0)


def test_a_squashed_gaussian_gives_its_squashed_mean_or_a_sample():
    module = Then(
        lambda z: distributions.TransformedDistribution(distributions.Normal(z, 1), distributions.TanhTransform())
    )
    box = spaces.Box(-1, 1, (2,))
    assert np.allclose(acted(sg.as_policy(module), STATES, VECTOR, box), np.tanh(STATES @ BALANCE), atol=1e-6)
    log = sg.collect(Noise(actions=box), module, 300, deterministic=False)
    assert np.arctanh(log.actions[:, 0]).std() == pytest.approx(1, abs=0.15)


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_module_has_a_hash_and_its_rows_do_not_mix():
    def quantised(gain):
        layer = balancer()
        layer.weight.data *= gain
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))

    module = quantised(1)
    alone = np.concatenate([module(torch.tensor(state[None])).numpy() for state in STATES])
    assert np.array_equal(acted(sg.as_policy(module), STATES, VECTOR, spaces.Box(-np.inf, np.inf, (2,))), alone)
    first, same, other = (sg.as_policy(quantised(gain)).describe()["sha256"] for gain in (1, 1, 2))
    assert first == same != other


def test_a_modules_memory_does_not_pass_between_episodes():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1, 1))

        def forward(self, x):
            self.calls += 1
            return self.calls + x.sum(dim=1, keepdim=True) * 0

    log = sg.collect(Noise(actions=spaces.Box(-np.inf, np.inf, (1,))), Counting(), 21)
    assert log.actions[:, 0].tolist() == 3 * [1, 2, 3, 4, 5, 6, 7]


def test_a_module_that_takes_arrays_keeps_the_hash_of_a_function():
    class OnArrays(Then):
        def forward(self, x):
            return self.layer(torch.from_numpy(x)).argmax(1).numpy()

    module = OnArrays(None)
    agent = sg.certify(module, "CartPole-v1", UPRIGHT, **RUN).run.agent
    assert (agent["kind"], agent["sha256"]) == ("function", digest(module))


def test_a_wrapped_sb3_policy_that_has_just_trained():
    model = make("PPO", "CartPole-v1")
    cert = sg.certify(Deterministic(model.policy), "CartPole-v1", UPRIGHT, **RUN)
    assert cert.digest == sg.certify(model, "CartPole-v1", UPRIGHT, **RUN).digest


@pytest.mark.parametrize("form", ["pickle", "old pickle", "script"])
def test_files_of_code_need_trust(form, tmp_path):
    path = tmp_path / "a.pt"
    with warnings.catch_warnings(action="ignore"):
        if form == "script":
            torch.jit.trace(balancer(), torch.zeros(1, 4)).save(path)
        else:
            torch.save(balancer(), path, _use_new_zipfile_serialization=form == "pickle")
        with pytest.raises(PolicyError, match="trust=True"):
            sg.load_policy(path)
        policy = cloudpickle.loads(cloudpickle.dumps(sg.load_policy(path, trust=True)))
        assert policy.describe()["sha256"] == sg.load_policy(path, trust=True).describe()["sha256"] is not None
    assert np.array_equal(acted(policy, STATES, VECTOR, TWO)[:, 0], STATES @ BALANCE[:, 1] > 0)


@pytest.mark.parametrize(
    ("name", "observations", "actions", "policy", "keywords"),
    [
        ("PPO", VECTOR, TORQUE, None, {"activation_fn": nn.GELU}),
        ("PPO", VECTOR, TORQUE, None, {"normalize_images": False, "net_arch": {"pi": [4], "vf": []}}),
        ("PPO", IMAGE, TORQUE, "CnnPolicy", {"share_features_extractor": False}),
        ("A2C", spaces.Dict(a=VECTOR, b=CHOICE), CHOICE, "MultiInputPolicy", {}),
        *((name, VECTOR, CHOICE, None, {}) for name in ("DQN", "QRDQN", "MaskablePPO", "RecurrentPPO", "ARS")),
        *((name, VECTOR, TORQUE, None, {}) for name in ("SAC", "TD3", "TQC", "CrossQ")),
    ],
)
def test_a_policy_file_loads_without_trust(name, observations, actions, policy, keywords, tmp_path):
    model = make(name, Noise(observations, actions), policy, steps=0, policy_kwargs=keywords)
    model.policy.save(tmp_path / "policy.pth")
    loaded = sg.load_policy(tmp_path / "policy.pth")
    observations.seed(0)
    for observation in (observations.sample() for _ in range(8)):
        expected = model.predict(observation, deterministic=True)[0]
        assert np.allclose(loaded(observation, masks=np.ones(3, bool))[0], expected, atol=1e-5)
    assert loaded.describe()["sha256"] == sg.as_policy(model).describe()["sha256"]


def test_policy_files_that_do_not_say_enough(tmp_path):
    path = tmp_path / "policy.pth"
    make("ARS", Noise(actions=TORQUE), steps=0).policy.save(path)
    with pytest.raises(PolicyError, match="squashes"):
        sg.load_policy(path)
    make("SAC", Noise(actions=TORQUE), steps=0).actor.save(path)
    with pytest.raises(DataError, match="only a part"):
        sg.load_policy(path)
    custom = make("PPO", Noise(), steps=0).policy
    custom.mlp_extractor.policy_net = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    custom.save(path)
    with pytest.raises(PolicyError, match="Cannot rebuild"):
        sg.load_policy(path)


def test_a_function_of_one_observation(command, tmp_path):
    cert = sg.certify(sg.as_policy(balance_one, batched=False), "CartPole-v1", UPRIGHT, **RUN)
    assert cert.digest == sg.certify(lambda x: x[:, 2:] @ [2.5, 0.5] > 0, "CartPole-v1", UPRIGHT, **RUN).digest
    cert.save(tmp_path / "cert.json")
    assert sg.verify(tmp_path / "cert.json", agent=balance_one).agent is True
    with pytest.raises(PolicyError, match="partial"):
        sg.certify(sg.as_policy(lambda env, state: 0, batched=False), "CartPole-v1", UPRIGHT, **RUN)


def test_it_gets_observations_as_the_env_gives_them_and_may_reuse_its_buffer():
    assert acted(sg.as_policy({0: 2, 1: 0, 2: 1}.get, batched=False), np.arange(3), CHOICE, CHOICE).tolist() == [
        [2],
        [0],
        [1],
    ]
    buffer = np.zeros(4)
    policy = sg.as_policy(lambda observation: np.negative(observation["a"], out=buffer), batched=False)
    assert np.array_equal(policy({"a": STATES}), -STATES)
