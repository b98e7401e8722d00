"""Each example runs, and what it finds agrees with another method."""

import re
import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import safegym as sg

EXAMPLES = Path(__file__).parents[1] / "examples"


def check_certify_agent(names, printed):
    """A plain loop's rate of success is within sampling error of the certificate's bounds."""
    env = gymnasium.make("CartPole-v1")

    def succeeds(seed):
        state, _ = env.reset(seed=seed)
        for _ in range(50):
            state, _, terminated, _, _ = env.step(int(names["model"].predict(state, deterministic=True)[0]))
            if terminated or abs(state[0]) > 1:
                return False
        return True

    rate = np.mean([succeeds(seed) for seed in range(60)])
    assert names["certificate"].lower - 0.1 <= rate <= names["certificate"].upper + 0.1
    assert "VERIFIED" in printed


def check_gridworld(names, printed):
    """The risk comes from powers of the policy's transition matrix."""
    truth = names["truth"]
    policy = np.asarray(names["certified"].policy)
    chain = np.einsum("sa,sat->st", policy, truth.P.toarray().reshape(*policy.shape, -1))
    ends = truth.unsafe | truth.goal
    chain[ends] = np.eye(len(chain))[ends]
    risk = np.linalg.matrix_power(chain, 2**20)[0] @ truth.unsafe
    assert risk <= 0.05
    assert names["bounds"].lower[0] <= risk <= names["bounds"].upper[0]
    assert f"Its true risk is {risk:.4f}." in printed


def check_operating_domain(names, printed):
    """A plain loop crashes no more often within the certified ranges than the threshold allows, up to sampling."""
    assert [names["sweep"].certificates[index].verdict for index in (0, -1)] == ["certified", "refuted"]
    rng = np.random.default_rng(0)

    def crashes(seed):
        wind = {name: rng.uniform(*ends) for name, ends in names["cert"].envelope.ranges.items()}
        env = gymnasium.make("LunarLander-v3", enable_wind=True, max_episode_steps=400, **wind)
        state, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            state, reward, terminated, truncated, _ = env.step(names["heuristic"](env, state))
        return terminated and reward < 0

    assert np.mean([crashes(seed) for seed in range(200)]) < 0.15 + 0.07


def check_rank_checkpoints(names, printed):
    """The estimates from one log are near the rates of fresh episodes."""
    assert names["estimates"] == pytest.approx(names["simulated"], abs=0.15)
    assert "The episodes confirm this order." in printed


def check_registry(names, printed):
    assert names["env"].observation_space.contains(names["state"])
    assert "(1000, 3)" in printed


def check_shield(names, printed):
    """The shield turns the verdict. The bare agent also shows that CWH's reward teaches PPO to meet its spec."""
    untrained = names["PPO"]("MlpPolicy", names["ENV"], seed=1)
    assert names["bare"].lower > sg.certify(untrained, names["ENV"], episodes=2000, estimate=False).upper + 0.5
    assert re.search("^REFUTED.*\nCERTIFIED", printed, re.DOTALL)


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda script: script.name)
def test_example(script, tmp_path, monkeypatch, capsys):
    if "box2d" in script.read_text():
        pytest.importorskip("Box2D")
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(script), run_name="__main__")
    globals()[f"check_{script.stem}"](names, capsys.readouterr().out)
