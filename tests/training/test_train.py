"""``train`` from end to end, on tasks that are learned in seconds."""

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
import torch
from scipy import stats
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback

import safegym as sg
from safegym.errors import ArgumentError, DataError
from safegym.training.choosing import try_alpha


class Dare(gymnasium.Env):
    """One step, whose reward is the action u. The next state is u + 0.1 w, so P(x > 1) = Φ((u - 1) / 0.1)."""

    observation_space = gymnasium.spaces.Box(-5, 5, (1,), np.float32)
    action_space = gymnasium.spaces.Box(-2, 2, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-0.01, 0.01, 1).astype(np.float32), {}

    def step(self, action):
        return np.float32(action + 0.1 * self.np_random.normal()), float(action[0]), False, True, {}


gymnasium.register("TrainingDare-v0", Dare)
BELOW_ONE = sg.ReachAvoid("x[0] <= 1", horizon=1)
SMALL = {"n_steps": 16, "batch_size": 256, "learning_rate": 0.01, "policy_kwargs": {"net_arch": []}, "n_jobs": 1}
UNTRAINED = {"max_episodes": 100, "threshold": 0.7, "n_jobs": 1}


def action_of(result):
    return float(result.policy(np.zeros((1, 1)))[0, 0])


@pytest.fixture(scope="module")
def dared():
    settings = SMALL | {"learning_rate": 0.006}
    return sg.train(PPO, "TrainingDare-v0", BELOW_ONE, threshold=0.8, steps=10_000, max_episodes=1000, **settings)


def test_it_reaches_the_edge_of_what_is_allowed(dared):
    best = 1 + 0.1 * stats.norm.ppf(0.2)
    assert dared.certified
    assert 0.88 * best <= action_of(dared) <= best
    assert dared.history.columns == ["step", "return", "risk", "multiplier", "episodes"]
    assert dared.certificate.confidence == pytest.approx(1 - try_alpha(0.05, dared.tries))


def test_the_saved_folder_serves_certify_verify_and_sb3(dared, tmp_path):
    dared.save(tmp_path / "agent")
    assert sg.verify(tmp_path / "agent" / "certificate.json", n_jobs=1)
    assert sg.as_policy(dared)(np.zeros((1, 1))) == pytest.approx(action_of(dared))
    assert sg.load_policy(tmp_path / "agent")(np.zeros((1, 1))) == pytest.approx(action_of(dared))
    loaded = PPO.load(tmp_path / "agent" / "model.zip")
    assert loaded.predict([0.5], deterministic=True)[0] == dared.model.predict([0.5], deterministic=True)[0]


def test_the_page_has_the_three_curves(dared, tmp_path):
    sg.write_report(dared, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(label in page for label in ("mean return", "price of a failure", "allowed 0.2"))


@pytest.mark.parametrize(("algorithm", "from_file"), [(PPO, False), (A2C, True)])
def test_a_reckless_agent_is_repaired_and_left_as_it_was(algorithm, from_file, tmp_path):
    model = algorithm("MlpPolicy", "TrainingDare-v0", n_steps=256, policy_kwargs={"net_arch": [], "log_std_init": -1.5})
    with torch.no_grad():
        model.policy.action_net.bias[:] = 1.1
    model.save(tmp_path / "reckless.zip")
    agent = tmp_path / "reckless.zip" if from_file else model
    settings = {"learning_rate": 0.003, "n_envs": 1, "n_steps": 256, "batch_size": 64}
    result = sg.train(agent, Dare, BELOW_ONE, threshold=0.8, steps=3000, max_episodes=300, n_jobs=1, **settings)
    assert type(result.model) is PPO
    assert result.history["risk"][0] > 0.7
    assert result.certified
    assert 0.5 < action_of(result) < 1 + 0.1 * stats.norm.ppf(0.2)
    assert model.policy.action_net.bias.item() == pytest.approx(1.1)


class Alternate(gymnasium.Env):
    """The observation is always 0, so only the spec's memory can tell an agent what it did before."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, False, {}


def test_the_agent_sees_the_specs_memory_and_its_file_carries_it(tmp_path):
    spec = sg.Spec({"one": "eventually(action == 1)", "zero": "eventually(action == 0)"}, horizon=3)
    result = sg.train(PPO, Alternate, spec, threshold=0.9, steps=3000, max_episodes=100, **SMALL)
    assert result.certified
    result.save(tmp_path)
    for agent in (tmp_path, result.model):
        assert sg.certify(agent, Alternate, spec, episodes=5, estimate=False).successes == 5
    assert sg.verify(tmp_path / "certificate.json", env=Alternate)


class Masked(Alternate):
    def action_masks(self):
        return [False, True]


OFF_POLICY = {"learning_starts": 20, "batch_size": 8, "train_freq": 16, "policy_kwargs": {"net_arch": [4]}}


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        (stable_baselines3.A2C, Dare, {"n_envs": 4}),
        (stable_baselines3.SAC, Dare, OFF_POLICY),
        (sb3_contrib.ARS, Dare, {"n_delta": 2}),
        (sb3_contrib.MaskablePPO, Masked, {"n_steps": 4, "batch_size": 64}),
        (sb3_contrib.RecurrentPPO, Dare, {"n_steps": 4, "n_epochs": 1, "policy_kwargs": {"lstm_hidden_size": 4}}),
    ],
)
def test_other_algorithms_train_and_resume(algorithm, env, options, tmp_path):
    arguments = {"checkpoint": tmp_path / "run.npz", "sensor_noise": 0.001, **options, **UNTRAINED}
    spec = sg.ReachAvoid("x[0] <= 3", horizon=1)
    first = sg.train(algorithm, env, spec, steps=40, **arguments)
    second = sg.train(algorithm, env, spec, steps=first.history["step"][-1] + 20, **arguments)
    assert second.certified
    assert second.history.head(len(first.history)).equals(first.history)
    assert second.history["step"][-1] > first.history["step"][-1]


class Kill(BaseCallback):
    def _on_step(self):
        if self.num_timesteps > 600:
            raise SystemExit
        return True


def test_alpha_is_shared_across_resumes_and_a_hopeless_training_says_so(tmp_path):
    never = sg.ReachAvoid("x[0] <= 1", "x[0] < -4", horizon=1)
    options = {"checkpoint": tmp_path / "run.npz", "threshold": 0.8, "max_episodes": 100, **SMALL}
    with pytest.raises(SystemExit):
        sg.train(PPO, Dare, never, steps=1000, callback=Kill(), **options)
    first = sg.train(PPO, Dare, never, steps=1000, **options)
    assert (first.verdict, first.tries, bool(first)) == ("refuted", 1, False)
    assert "No checkpoint was certified" in str(first)
    assert sg.train(PPO, Dare, never, steps=1000, **options).certificate.digest == first.certificate.digest
    longer = sg.train(PPO, Dare, never, steps=2000, **options)
    assert (longer.tries, longer.certificate.confidence) == (2, pytest.approx(1 - 0.05 / 6))
    with pytest.raises(DataError, match="another threshold"):
        sg.train(PPO, Dare, never, steps=1000, **options | {"threshold": 0.9})


def test_false_certificates_stay_within_alpha_with_the_choice_of_checkpoint():
    """Every checkpoint has a success rate of exactly 0.49, just under the threshold, so every certificate is false.

    At a confidence of 0.5, certifying on the episodes that chose a checkpoint would pass nearly always.
    """
    spec = sg.ReachAvoid("True", f"x[0] < {stats.norm.ppf(0.49)}", horizon=1, hitting="terminal")
    noise_alone = {"dim": 1, "max_input": 1e-9, "variance": 1}
    options = {"env_kwargs": noise_alone | {"max_episode_steps": 1}, "starts": [0.0], "max_episodes": 60, "n_jobs": 1}
    options |= {
        "threshold": 0.5,
        "confidence": 0.5,
        "steps": 16,
        "n_envs": 1,
        "n_steps": 2,
        "policy_kwargs": {"net_arch": []},
    }
    runs = [sg.train(stable_baselines3.A2C, "safegym/Integrator-v0", spec, seed=seed, **options) for seed in range(20)]
    assert sum(run.certified for run in runs) <= 10


def test_the_command_trains_under_conditions_and_exits_as_certify_does(command, tmp_path):
    arguments = ["train", "ppo", "--env", "safegym/Integrator-v0", "--horizon", 2, "--steps", 64, "--max-episodes", 100]
    arguments += ["--hyperparams", "n_steps=4 batch_size=64", "--vary", "variance=0.01:0.02", "--action-delay", 1]
    run = command(*arguments, "--safe", "abs(x[0]) < 9", "--threshold", 0.8, "--out", tmp_path / "safe", "--json", "-")
    assert (run.status, run.json["certificate"]["conditions"]["action_delay"]) == (0, 1)
    assert command("verify", tmp_path / "safe" / "certificate.json").status == 0
    assert command(*arguments, "--safe", "abs(x[0]) < 0.01", "--out", tmp_path / "unsafe").status == 3
    arguments[1] = tmp_path / "safe"
    assert "would replace" in command(*arguments, "--out", tmp_path / "safe").err


@pytest.mark.parametrize(
    ("algorithm", "options", "words"),
    [(dict, {}, "not an algorithm"), (np.negative, {}, "trained model"), (PPO, {"n_step": 8}, "n_step")],
)
def test_refusals(algorithm, options, words):
    with pytest.raises(ArgumentError, match=words):
        sg.train(algorithm, Dare, BELOW_ONE, steps=10, **options)
