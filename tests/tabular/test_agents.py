"""Results as agents: SB3's ``predict``, and their JSON in ``certify``."""

import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

import safegym as sg
from safegym import tabular
from safegym.mdp import MDP


def test_predict_has_sb3s_shapes_and_samples_a_mixed_policy():
    result = tabular.solve_constrained(MDP.from_map("HS....G", slip=0), max_risk=0.25)
    action, state = result.predict(2)
    assert (action.shape, int(action), state) == ((), 2, None)
    np.random.seed(0)
    actions, _ = result.predict(np.ones(4_000, int), deterministic=True)
    assert np.mean(actions == 0) == pytest.approx(0.25, abs=0.03)
    with pytest.raises(sg.SafeGymError, match="states from 0 to 6"):
        result.predict(7)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_evaluate_policy_runs_a_policy_with_memory(n_envs):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    options = {"map": "..S.G", "slip": 0}
    mdp = MDP.from_env("safegym/Gridworld-v0", env_kwargs=options)
    for result, steps in (
        (tabular.safest_policy(mdp, sg.Spec("eventually(state == 0 and eventually(state == 4))", horizon=6)), 6),
        (tabular.safest_policy(mdp, sg.Spec("eventually(state == 1 and eventually(reward > 0))", horizon=4)), 4),
        (tabular.reach_avoid(mdp, horizon=2), 2),
        (tabular.solve_constrained(mdp), 2),
    ):
        env = make_vec_env(lambda: gym.make("safegym/Gridworld-v0", **options), n_envs)
        assert evaluate_policy(result, env, 6, return_episode_rewards=True)[1] == [steps] * 6


def test_predict_switches_to_the_recovery_in_each_episode_apart():
    result = tabular.solve_constrained(MDP.from_env("safegym/MDP-v0"), max_risk=0)
    result = replace(result, recovery=np.eye(2)[[0, 0, 0]])
    state = None
    for observations, starts in (([0, 0, 0], [1, 1, 1]), ([1, 1, 0], [0, 0, 0]), ([0, 0, 0], [0, 1, 0])):
        actions, state = result.predict(np.array(observations), state, np.array(starts))
    assert actions.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("env", "solve"),
    [
        ("safegym/MDP-v0", lambda mdp: tabular.solve_constrained(mdp, max_risk=0.25)),
        ("CliffWalkingSlippery-v1", lambda mdp: tabular.solve_constrained(mdp, max_risk=0.5)),
        ("FrozenLake-v1", lambda mdp: tabular.reach_avoid(mdp, horizon=20)),
        ("FrozenLake-v1", tabular.reach_avoid),
    ],
)
def test_certify_and_verify_take_the_json(tmp_path, env, solve):
    if env not in gym.registry:
        pytest.skip(f"This release of Gymnasium has no {env}.")
    result = solve(MDP.from_env(env))
    result.save(tmp_path / "best.json")
    spec = sg.ReachAvoid("x[0] >= 0", f"x[0] == {result.mdp.goal.argmax()}", 40)
    options = {"episodes": 30, "estimate": False, "n_jobs": 1}
    cert = sg.certify(tmp_path / "best.json", env, spec, **options)
    direct = sg.certify(result, env, spec, **options)
    assert (cert.digest, cert.run.agent["sha256"]) == (direct.digest, direct.run.agent["sha256"])
    cert.save(tmp_path / "cert.json")
    assert sg.verify(tmp_path / "cert.json").agent


def test_a_result_with_no_whole_policy_is_refused(tmp_path):
    mdp = MDP.from_env("safegym/MDP-v0")
    data = tabular.solve_constrained(mdp, max_risk=0.25).to_dict()
    del data["unsafe_events"]
    for content, message in ((data, "when its recovery"), (tabular.frontier(mdp).to_dict(), "a frontier")):
        (tmp_path / "result.json").write_text(json.dumps(content))
        with pytest.raises(sg.SafeGymError, match=message):
            sg.load_policy(tmp_path / "result.json")
