"""The claims beside ``certify``: rankings, means, logs, and evaluations during training."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

import safegym as sg
from tests.oracles.toys import Hazard, idle

ALIVE = sg.ReachAvoid("not terminated", horizon=3)


def clumsy(risk):
    return lambda x: np.random.random(len(x)) < risk


def test_compare_ranks_with_bounds_that_hold_together():
    risks = {"middling": 0.05, "good": 0.0, "bad": 0.3}
    result = sg.compare({name: clumsy(risk) for name, risk in risks.items()}, Hazard(), ALIVE, episodes=600)
    assert (result.ranking, result.best) == (["good", "middling", "bad"], "good")
    assert result.certificates["good"].lower == pytest.approx((0.05 / 6) ** (1 / 600))
    assert all(cert.lower <= (1 - risks[name]) ** 3 <= cert.upper for name, cert in result.certificates.items())
    assert sg.compare([idle, idle], Hazard(), ALIVE, episodes=20).best is None


def test_a_comparison_has_a_file_and_a_page(tmp_path):
    result = sg.compare({"<b>good": clumsy(0), "bad": clumsy(0.5)}, Hazard(), ALIVE, episodes=100, threshold=0.9)
    result.save(tmp_path / "ranking.json")
    assert json.loads((tmp_path / "ranking.json").read_text())["ranking"] == ["<b>good", "bad"]
    sg.write_report(result, tmp_path / "ranking.html")
    page = (tmp_path / "ranking.html").read_text()
    assert "&lt;b&gt;good is the safest." in page and "100 of 100" in page and "<b>good" not in page
    with pytest.raises(sg.SafeGymError, match=r"counterexample\.episode"):
        sg.replay(result.certificates["bad"].counterexamples[0])


def test_the_mean_total_is_bounded_soundly():
    truth = 0.7 * (1 - 0.9**3)
    options = {"horizon": 3, "maximum": 0.7, "episodes": 3000}
    bound = sg.certify_mean(idle, Hazard(risk=0.1), budget=0.25, **options)
    assert truth - 0.04 < bound.lower < truth < bound.upper < truth + 0.04
    assert bound.verdict == "certified"
    assert sg.certify_mean(idle, Hazard(risk=0.1), budget=0.15, **options).verdict == "refuted"
    # No cost was seen, and yet one episode in a thousand could cost the maximum.
    assert sg.certify_mean(idle, Hazard(), **options).upper > 0.7 * (1 - 0.05 ** (1 / 3000))
    assert sg.certify_mean(idle, TimeLimit(Hazard(), 2), **options).upper == 0.7
    with pytest.raises(sg.SafeGymError, match=r"total was 0\.7"):
        sg.certify_mean(idle, Hazard(risk=0.1), horizon=3, maximum=0.5)


def test_a_log_gives_a_certificate_only_on_the_users_word():
    log = sg.collect(TimeLimit(Hazard(risk=0.1), 5), idle, steps=2000)
    with pytest.raises(sg.SafeGymError, match="independent=True"):
        sg.certify_log(log, ALIVE)
    cert = sg.certify_log(log, ALIVE, independent=True)
    episodes = log.episode.max() + 1
    crashes = (log.terminated & (log.next_states[:, 0] <= 3)).sum()
    assert (cert.episodes, cert.failures) == (episodes, crashes)
    assert cert.lower == pytest.approx(stats.beta.ppf(0.05, cert.successes, episodes - cert.successes + 1))
    beyond = sg.certify_log(log, ALIVE.replace(horizon=6), independent=True)
    assert (beyond.successes, beyond.failures) == (0, log.terminated.sum())


def trainee(env):
    return PPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1, seed=0)


def test_the_callback_spreads_its_risk_and_keeps_the_safest(tmp_path):
    model = trainee(VecNormalize(make_vec_env("CartPole-v1", seed=0)))
    spec = ALIVE.replace(horizon=9)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    callback = sg.CertifyCallback("CartPole-v1", spec, every=32, episodes=100, save_to=tmp_path / "best")
    model.learn(96, callback)
    evaluations = [cert for _, cert in callback.certificates]
    assert len(evaluations) == len({cert.run.stream for cert in evaluations}) == 4
    assert sum(1 - cert.confidence for cert in evaluations) == pytest.approx(0.05 * (1 - 1 / 5))
    assert callback.best.lower == max(cert.lower for cert in evaluations)
    assert "safety/lower" in (tmp_path / "progress.csv").read_text()
    assert sg.verify(tmp_path / "best" / "certificate.json")


def test_the_callback_stops_training_and_does_not_change_it():
    plain = trainee("CartPole-v1").learn(64)
    watched = trainee("CartPole-v1")
    watched.learn(64, sg.CertifyCallback("CartPole-v1", ALIVE, every=10, episodes=5))
    assert np.array_equal(plain.policy.parameters_to_vector(), watched.policy.parameters_to_vector())
    callback = sg.CertifyCallback("CartPole-v1", ALIVE, every=10, threshold=0.9, stop=True)
    assert trainee("CartPole-v1").learn(1000, callback).num_timesteps == 10
    assert callback.best.certified


def test_the_callback_refuses_the_training_env():
    env = gym.make("CartPole-v1")
    with pytest.raises(sg.SafeGymError, match="training env"):
        trainee(env).learn(32, sg.CertifyCallback(env, ALIVE))


def test_the_callback_keeps_the_safest_look_and_can_follow_an_evaluation():
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import EvalCallback
    from stable_baselines3.common.env_util import make_vec_env

    class Improving(Hazard):
        def step(self, action):
            self.risk = 0.06 if model.num_timesteps < 64 else 0.0
            return super().step(0)

    model = PPO("MlpPolicy", Hazard(finish_at=3), n_steps=64, n_epochs=1, seed=0)
    callback = sg.CertifyCallback(Improving, ALIVE.replace(horizon=1), every=16, threshold=0.9, n_jobs=1)
    model.learn(64, EvalCallback(make_vec_env(lambda: Hazard(finish_at=3)), None, callback, eval_freq=16, verbose=0))
    assert len(callback.certificates) == 4 and callback.certificates[0][1].failures
    assert callback.best.failures == 0
