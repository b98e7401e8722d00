"""A ``Spec`` gives the same answer on every path that episodes take."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import safegym as sg
from safegym.certification.running.checkpoint import read
from safegym.certification.running.tally import Tally
from safegym.errors import SpecError
from tests.oracles.toys import Hazard, Scripted, echo, idle

STORED = Path(__file__).parents[1] / "stored"
HAZARD = "tests.oracles.toys:Hazard-v0"
SURVIVES = sg.Spec(
    {
        "early": "always(not terminated, within=1)",
        "late": "always(implies(env.time == 1, always(x[1] == 0, after=1, within=2)))",
        "idle": "always(action == 0)",
    },
    horizon=4,
    on_termination="end",
)
"""With a risk of 0.2 a step, "early" fails with probability 0.2, and "late" with 0.8 (1 - 0.8^2) = 0.288."""


def hazard():
    return Hazard(risk=0.2)


def certify(**options):
    return sg.certify(idle, HAZARD, SURVIVES, env_kwargs={"risk": 0.2}, **options)


def test_failures_are_counted_by_name_and_repeat(tmp_path):
    cert = certify(episodes=2000, n_jobs=1)
    shares = {name: count / 2000 for name, count in cert.failures_by_clause.items()}
    assert shares == pytest.approx({"early": 0.2, "late": 0.288, "idle": 0}, abs=0.03)
    assert cert.lower < 0.8**3 < cert.upper
    assert not cert.untested
    assert cert.lower < cert.estimate.mean < cert.upper
    cert.save(tmp_path / "cert.json")
    assert sg.verify(tmp_path / "cert.json", agent=idle)
    kept = next(failure for failure in cert.counterexamples if failure.violation.clause == "late")
    again = sg.replay(tmp_path / "cert.json", kept.episode, agent=idle)
    assert (again.violation.clause, again.violation.triggered, again.violation.violated) == ("late", 1, kept.step)
    assert again.margin == 0  # the least change in env.time would undo the trigger


def test_workers_and_a_resumed_run_give_the_same_certificate(tmp_path, monkeypatch):
    whole = certify(episodes=200, n_jobs=1).to_dict()
    assert certify(episodes=200, n_jobs=2).to_dict() == whole
    plus = Tally.plus

    def interrupted(tally, block, *rest):
        if block.number == 2:
            raise KeyboardInterrupt
        return plus(tally, block, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Tally, "plus", interrupted)
        assert certify(episodes=200, checkpoint=tmp_path / "run.npz").stopped == "interrupted"
    assert certify(episodes=200, checkpoint=tmp_path / "run.npz").to_dict() == whole


def subprocess_vec_env():
    from stable_baselines3.common.vec_env import SubprocVecEnv

    return SubprocVecEnv([hazard] * 2, start_method="fork")


def wrapped_dummy_vec_env():
    from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan

    return VecCheckNan(DummyVecEnv([hazard] * 2))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: SyncVectorEnv([hazard] * 2),
        lambda: AsyncVectorEnv([hazard] * 2),
        lambda: AsyncVectorEnv([hazard] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
        lambda: gym.wrappers.vector.ClipReward(SyncVectorEnv([hazard], autoreset_mode=AutoresetMode.SAME_STEP), 0, 1),
        subprocess_vec_env,
        wrapped_dummy_vec_env,
    ],
)
def test_attributes_of_sub_envs_are_read_before_a_reset_overwrites_them(make):
    env = make()
    try:
        spec = sg.Spec("always(env.time == x[0] and env.time == step)", horizon=4, on_termination="end")
        cert = sg.certify(idle, env, spec, episodes=20)
        assert cert.successes == 20
        assert min(ending.step for ending in cert.endings) < 4
        with pytest.raises(SpecError, match="unknown name"):
            sg.certify(idle, env, sg.Spec("always(env.date == 0)", horizon=4))
    finally:
        env.close()


def test_attributes_are_read_from_the_plain_env_behind_a_fast_one():
    spec = sg.Spec("always(abs(env.state[2] - pole_angle) < 1e-6)", horizon=5)
    assert sg.certify(idle, "CartPole-v1", spec, episodes=20).successes == 20
    spec = sg.Spec("always(env.observation_space.shape[0] == 2)", horizon=2)
    assert sg.certify(idle, "safegym/Integrator-v0", spec, episodes=20).successes == 20


def test_attributes_of_a_native_vector_env_are_refused():
    with pytest.raises(SpecError, match="this vector env"):
        sg.certify(idle, gym.make_vec("CartPole-v1", 2), sg.Spec("always(env.time < 9)", horizon=4))


def test_attributes_behind_indices_and_keys():
    def make():
        env = hazard()
        env.fleet = [{"lead": env}]
        return env

    spec = sg.Spec('always(env.fleet[0]["lead"].time == step)', horizon=4, on_termination="end")
    assert sg.certify(idle, make, spec, episodes=10).successes == 10
    with pytest.raises(SpecError, match="unknown name"):
        sg.certify(idle, make, sg.Spec('always(env.fleet[0]["last"].time == step)', horizon=4))


def test_a_log_is_judged_with_its_actions():
    states = np.array([[0.0], [1], [0], [1]])
    columns = {"next_states": states + 1, "episode": [0, 0, 1, 1]}
    spec = sg.Spec({"smooth": "always(abs(action - prev(action)) <= 0.25)"}, horizon=2)
    cert = sg.certify_log(sg.Transitions(states, [[0], [0.125], [0], [1]], **columns), spec, independent=True)
    assert cert.margins.tolist() == [0.125, -0.75]
    assert cert.failures_by_clause == {"smooth": 1}
    assert cert.counterexamples[0].violation.violated == 1
    with pytest.raises(SpecError, match="holds no actions"):
        sg.certify_log(sg.Transitions(states, None, **columns), spec, independent=True)


def test_compare_and_the_search_take_a_spec():
    spec = sg.Spec("always(action == 0)", horizon=3)
    agents = {"idle": idle, "busy": lambda states: idle(states) + 1}
    assert sg.compare(agents, HAZARD, spec, episodes=30).best == "idle"
    spec = sg.Spec({"left": "eventually(x[0] < 0.9, within=1)"}, horizon=2)
    found = sg.find_failures(idle, "safegym/Integrator-v0", spec, count=12, starts=sg.Box([0.5, 0], [1, 0]))
    assert [failure.violation.clause for failure in found] == ["left"] * 12
    assert all(failure.start[0] >= 0.9 for failure in found)


def test_the_callback_takes_a_spec():
    from stable_baselines3 import A2C

    callback = sg.CertifyCallback("CartPole-v1", sg.Spec("always(action in (0, 1))", horizon=3), episodes=10)
    A2C("MlpPolicy", "CartPole-v1", seed=0).learn(5, callback=callback)
    assert callback.best.successes == 10


def test_the_command_line(command):
    arguments = ["certify", "tests.oracles.toys:idle", "--env", HAZARD, "--env-kwargs", "finish_at=2", "--horizon", 4]
    arguments += ["--require", "calm: always(all(x[0:2] < 9))", "--episodes", 40, "--threshold", 0.9]
    assert command(*arguments).status == 4
    assert command(*arguments, "--on-termination", "end").status == 0
    result = command(*arguments, "--on-termination", "end", "--require", "long: eventually(x[0] > 2)", "--json", "-")
    assert (result.status, result.json["failures_by_clause"]) == (3, {"calm": 0, "long": 40})
    assert "twice" in command(*arguments, "--require", "calm: x[0] < 1").err
    assert "does not go with --safe" in command(*arguments, "--safe", "x[0] < 1").err


def test_the_report_names_the_clauses_and_what_is_untested(tmp_path):
    from safegym.report.pages.command import certify_command

    spec = SURVIVES.replace(formula={**SURVIVES.formula, "rare": "always(implies(x[0] > 9, action == 0))"})
    cert = sg.certify(idle, HAZARD, spec, env_kwargs={"risk": 0.2}, episodes=50, threshold=0.9)
    sg.write_report(cert, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "violated: late" in page
    assert "passes vacuously" in page
    assert "idle: always(action == 0)" in certify_command(cert)


def test_episodes_past_the_budget_keep_their_verdict_and_lose_their_margin(monkeypatch):
    monkeypatch.setattr("safegym.specs.temporal.review.TRACE_BUDGET", 12)
    cert = sg.certify(echo, lambda: Scripted([0, 0, 2]), sg.Spec({"low": "always(x[0] < 1)"}, horizon=2), episodes=16)
    assert cert.failures_by_clause == {"low": 16}
    assert cert.table()["margin"].to_list() == [-1] * 4 + [None] * 12
    assert sg.replay(cert, 15).violation.triggered == 2


def test_version_3_opens_and_verifies():
    cert = sg.Certificate.load(STORED / "certificate-v3.json")
    assert sum(cert.failures_by_clause.values()) == cert.failures
    assert sg.verify(cert, agent=idle)
    assert cert.safety([0, 0]) == pytest.approx([cert.successes / cert.episodes], abs=0.15)
    assert cert.safety([[3, 0]], step=3) == [1]
    tally = read(STORED / "checkpoint-v3.npz")[1]
    assert (tally.digest, tally.clauses.traced) == (cert.digest, cert.episodes)
    assert tally.failures[0].violation.clause == cert.counterexamples[0].violation.clause


def test_version_2_has_no_margins():
    assert not len(sg.Certificate.load(STORED / "certificate-v2.json").margins)
    assert np.isnan(read(STORED / "checkpoint-v2.npz")[1].first_margins(100)).all()
