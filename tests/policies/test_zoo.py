"""rl-zoo3 run folders.

``zoo_run`` was written by rl-zoo3 2.9.2, from ``train --algo ppo --env Pendulum-v1 -n 256 --env-kwargs g:5.0`` with
normalisation, a stack of 2 frames and a ``TimeFeatureWrapper``.
"""

import pkgutil
import shutil
from collections import OrderedDict
from pathlib import Path

import gymnasium as gym
import pytest
import yaml
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

from safegym.errors import DataError, LimitError, PolicyError
from safegym.policies import EnvSetup, load_policy
from tests.policies.agents import assert_follows

RUN = Path(__file__).parent / "zoo_run"
TRUST = r"trust=True.*--trust"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RUN, tmp_path / "Pendulum-v1_1")


def configure(run, file="config.yml", **changes):
    """Change settings, and write them as rl-zoo3 does."""
    path = run / "Pendulum-v1" / file
    path.write_text(yaml.dump(OrderedDict(yaml.unsafe_load(path.read_text()), **changes)))
    return run


def assert_acts_as_in_training(policy):
    venv = make_vec_env("Pendulum-v1", 2, seed=0, env_kwargs={"g": 5.0}, wrapper_class=TimeFeatureWrapper)
    venv = VecNormalize.load(RUN / "Pendulum-v1" / "vecnormalize.pkl", venv)
    venv.training = False
    assert_follows(policy, PPO.load(RUN / "Pendulum-v1.zip"), VecFrameStack(venv, 2))


def test_a_run_folder():
    policy = load_policy(RUN)
    assert_acts_as_in_training(policy)
    wrappers = (("sb3_contrib.common.wrappers:TimeFeatureWrapper", {"test_mode": False}),)
    assert policy.env_setup == EnvSetup("Pendulum-v1", {"g": 5.0}, wrappers)
    assert pkgutil.resolve_name(wrappers[0][0]) is TimeFeatureWrapper
    description = policy.describe()
    assert load_policy(description["path"], **description["options"]).describe() == description


@pytest.mark.parametrize("name", ["Pendulum-v1", "best_model.zip", "rl_model_256_steps.zip"])
def test_each_zip_of_a_run_gets_its_settings(run, name):
    for other in ("best_model.zip", "rl_model_256_steps.zip"):
        shutil.copy(run / "Pendulum-v1.zip", run / other)
    assert_acts_as_in_training(load_policy(run / name))
    assert load_policy(run).describe()["path"].endswith("Pendulum-v1.zip")


def test_the_flat_layout_of_the_hub(run):
    (run / "Pendulum-v1.zip").rename(run / "ppo-Pendulum-v1.zip")
    (run / "train_eval_metrics.zip").touch()
    for path in (run / "Pendulum-v1").iterdir():
        path.rename(run / path.name.replace("vecnormalize", "vec_normalize"))
    assert_acts_as_in_training(load_policy(run))


def test_missing_statistics_are_refused(run):
    (run / "Pendulum-v1" / "vecnormalize.pkl").unlink()
    with pytest.raises(DataError, match=r"vecnormalize\.pkl does not exist"):
        load_policy(run)


def test_settings_are_never_evaluated(run, tmp_path):
    marker = tmp_path / "ran"
    configure(run, normalize=f"open({str(marker)!r}, 'w')", policy_kwargs={"activation_fn": nn.ReLU})
    assert_acts_as_in_training(load_policy(run))
    (run / "Pendulum-v1" / "args.yml").write_text(f"env_kwargs:\n  g: !!python/object/apply:os.mkdir ['{marker}']\n")
    with pytest.raises(PolicyError, match=TRUST):
        load_policy(run)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("gym.wrappers.ClipAction", [("gymnasium.wrappers:ClipAction", {})]),
        ([gym.wrappers.ClipAction], [("gymnasium.wrappers.transform_action:ClipAction", {})]),
        (
            [{"gymnasium.wrappers.ReshapeObservation": {"shape": (3, 1)}}],
            [("gymnasium.wrappers:ReshapeObservation", {"shape": (3, 1)})],
        ),
        ([{"stable_baselines3.common.monitor.Monitor": {"filename": "overwritten"}}], []),
        (None, []),
    ],
)
def test_forms_of_wrapper_lists(run, listed, expected):
    assert list(load_policy(configure(run, env_wrapper=listed)).env_setup.wrappers) == expected


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.yml", {"env_wrapper": "my_package.Wrapper"}),
        ("config.yml", {"env_wrapper": "gymnasium.make"}),
        ("config.yml", {"env_wrapper": "gymnasium.wrappers.utils.create_zero_array"}),
        ("config.yml", {"env_wrapper": [{"gymnasium.wrappers.TransformReward": {"func": abs}}]}),
        ("args.yml", {"env": "my_package:Mine-v0"}),
        ("args.yml", {"env_kwargs": {"g": abs}}),
    ],
)
def test_code_in_the_settings_needs_trust(run, file, changes):
    configure(run, file, **changes)
    with pytest.raises(PolicyError, match=TRUST):
        load_policy(run)
    assert load_policy(run, trust=True).env_setup != load_policy(RUN).env_setup


def test_a_vec_env_wrapper_is_refused_unless_it_only_records(run):
    assert_acts_as_in_training(
        load_policy(configure(run, vec_env_wrapper="stable_baselines3.common.vec_env.VecMonitor"))
    )
    with pytest.raises(PolicyError, match=r"mine\.Delay"):
        load_policy(configure(run, vec_env_wrapper="mine.Delay"))


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)) + "env_kwargs: *a40"


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("a: [", DataError),
        ("just text", DataError),
        ("[" * 5000, DataError),
        (ALIASES, LimitError),
        ("#" * 2**19, LimitError),
    ],
    ids=["cut", "text", "deep", "aliases", "long"],
)
def test_damaged_settings(run, text, error):
    (run / "Pendulum-v1" / "config.yml").write_text(text)
    with pytest.raises(error, match=r"config\.yml"):
        load_policy(run)
