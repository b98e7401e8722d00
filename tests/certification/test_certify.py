import inspect

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformObservation
from scipy import stats

import safegym as sg
from safegym.certification.estimate import Evidence
from safegym.rollouts import open_env
from tests.oracles.toys import HalfDie, Hazard, Walk, idle


def alive(horizon, **options):
    return sg.ReachAvoid("x[1] == 0", horizon=horizon, **options)


def run(env, spec, policy=idle, **options):
    return sg.certify(policy, env, spec, **{"estimate": False, "n_jobs": 1, **options})


def balance(states):
    return (states @ [0.0, 0.0, 1.0, 0.0] > 0).astype(int)


def test_299_clean_episodes_give_099_and_never_1():
    cert = run(Hazard(), alive(2), episodes=299, threshold=0.99)
    assert (cert.verdict, cert.episodes, cert.upper) == ("certified", 299, 1)
    assert cert.lower == pytest.approx(0.05 ** (1 / 299))
    assert run(Hazard(), alive(2), episodes=298, threshold=0.99).verdict == "inconclusive"


def test_an_agent_that_never_fails_is_certified_within_450_episodes():
    cert = run(Hazard(), alive(2), threshold=0.99)
    assert cert.verdict == "certified"
    assert 299 <= cert.episodes <= 450
    assert cert.lower >= 0.99


@pytest.mark.parametrize("plan", [{"max_episodes": 1500}, {"episodes": 300}])
def test_false_certificates_are_as_rare_as_promised(plan, monkeypatch):
    # The advice on how many more episodes to run takes most of the time, and comes after the verdict.
    monkeypatch.setattr("safegym.certification.running.plan.Plan.episodes_to_decide", lambda *_, **__: None)
    spec = sg.ReachAvoid(sg.Box(-0.899, 0.899), horizon=0)
    options = {"threshold": 0.9, "confidence": 0.9, "env_kwargs": {"dim": 1}, **plan}
    false = sum(run("safegym/Integrator-v0", spec, seed=seed, **options).certified for seed in range(250))
    assert 0 < false <= 25


def test_bounds_are_clopper_pearson_and_hold_the_truth():
    cert = run(Hazard(risk=0.02), alive(10), episodes=3000, confidence=0.999)
    assert cert.verdict is None
    assert cert.lower == pytest.approx(stats.beta.ppf(0.001, cert.successes, cert.failures + 1))
    assert cert.lower < 0.98**10 < cert.upper


def test_short_episodes_are_not_favoured():
    cert = run(gym.vector.SyncVectorEnv([lambda: HalfDie(risk=0.5)] * 16), alive(100), episodes=400, confidence=0.999)
    assert cert.lower < 0.5 < cert.upper


def test_the_first_and_the_final_observation_are_checked():
    assert run(Hazard(), sg.ReachAvoid("x[0] > 0", horizon=3), episodes=20).successes == 0
    cert = run(TimeLimit(Hazard(crash_at=3), 3), alive(3), threshold=0.5)
    assert (cert.verdict, cert.successes) == ("refuted", 0)
    assert (cert.counterexamples[0].step, cert.counterexamples[0].reason) == (3, "violated: x[1] == 0")
    assert cert.counterexamples[0].states.tolist() == [[0, 0], [1, 0], [2, 0], [3, 1]]


def test_a_time_limit_cannot_hide_a_failure():
    assert run("Hazard-v0", alive(10), threshold=0.9, env_kwargs={"crash_at": 7}).verdict == "refuted"
    cert = run(TimeLimit(gym.make("Hazard-v0", crash_at=7), 500), alive(10), threshold=0.9)
    assert (cert.verdict, cert.lower, cert.upper, cert.undecided) == ("inconclusive", 0, 1, cert.episodes)
    assert cert.episodes < 100
    assert "time limit" in cert.notes[0]


def test_a_safe_termination_is_undecided_until_the_user_decides():
    env = Hazard(finish_at=2)
    cert = run(env, alive(5), threshold=0.9)
    assert (cert.verdict, cert.stopped) == ("inconclusive", "undecided")
    assert "on_termination" in str(cert)
    assert run(env, alive(5, on_termination="success"), threshold=0.9).verdict == "certified"
    assert run(env, alive(5, on_termination="failure"), threshold=0.9).verdict == "refuted"
    assert run(env, alive(5, target="x[0] == 4", on_termination="success"), threshold=0.9).verdict == "refuted"


def test_a_crash_inside_the_target_is_a_failure():
    assert run(Hazard(crash_at=2), alive(5, target="x[0] == 2"), episodes=10).failures == 10
    assert run(Hazard(crash_at=3), alive(5, target="x[0] == 2"), episodes=10).successes == 10


def test_a_nan_observation_is_a_divergence():
    env = TransformObservation(Hazard(), lambda x: x * np.nan if x[0] == 2 else x, None)
    cert = sg.certify(idle, env, sg.ReachAvoid("True", horizon=5), episodes=40)
    assert cert.failures == 40
    assert "diverged" in str(cert)


def test_six_values_from_step_give_a_cost():
    class Six(Hazard):
        def step(self, action):
            x, reward, *ends, _ = super().step(action)
            return x, reward, 2.0, *ends, {}

    budgets = (sg.ReachAvoid(f'total(info["cost"]) <= {limit}', horizon=4) for limit in (8, 7.9))
    assert [run(TimeLimit(Six(), 9), spec, episodes=5).successes for spec in budgets] == [5, 0]


def test_the_native_cart_pole_agrees_with_the_plain_one():
    spec = sg.ReachAvoid("not terminated", horizon=42)
    assert type(open_env("CartPole-v1").batch).__name__ == "CartPoleBatch"
    native, plain = (run(env, spec, balance, episodes=1500) for env in ("CartPole-v1", gym.make("CartPole-v1")))
    assert 0.2 < native.lower < 0.8
    assert stats.fisher_exact([[cert.successes, cert.failures] for cert in (native, plain)]).pvalue > 0.01
    for env in ("CartPole-v1", gym.make("CartPole-v1", max_episode_steps=900)):
        steady = run(
            env, sg.ReachAvoid("not terminated", horizon=600), lambda x: x @ [0.1, 0.3, 2.5, 0.5] > 0, episodes=8
        )
        assert steady.successes == 8


def test_our_fast_path_agrees_with_the_plain_one_and_no_wrapper_is_lost():
    name = "safegym/Integrator-v0"
    spec = sg.ReachAvoid(sg.Box(-1, 1), horizon=3)
    fast, plain = (run(name, spec, episodes=1500, wrappers=wrappers) for wrappers in ([], [gym.Wrapper]))
    assert stats.fisher_exact([[cert.successes, cert.failures] for cert in (fast, plain)]).pvalue > 0.01
    far = (TransformObservation, {"func": lambda x: x + 9, "observation_space": None})
    for name in ("safegym/CWH-v0", "CartPole-v1"):
        policy = idle if name == "CartPole-v1" else lambda x: x[:, :2] * 0
        assert run(name, sg.ReachAvoid("x[0] < 5", horizon=1), policy, episodes=5, wrappers=[far]).failures == 5


def test_the_estimate_follows_the_closed_form():
    spec = sg.ReachAvoid("abs(x[0]) <= 1", horizon=1)
    cert = sg.certify(lambda x: np.full(len(x), 0.3), Walk(), spec, episodes=3000)
    states = np.linspace(-0.9, 0.9, 10)
    assert cert.safety(states[:, None]) == pytest.approx(stats.norm.cdf((0.7 - states) / 0.1), abs=0.06)
    assert cert.estimate.agrees
    assert cert.estimate.riskiest[0].state[0] > 0.8


class Camera(gym.ObservationWrapper):
    observation_space = spaces.Box(0, 255, (4, 4, 3), np.uint8)

    def observation(self, observation):
        return np.zeros((4, 4, 3), np.uint8)


def test_an_image_gets_a_certificate_and_with_a_state_function_an_estimate():
    def policy(images):
        return np.full(len(images), 0.3)

    spec = sg.ReachAvoid('abs(info["x"]) <= 1', horizon=1)
    cert = sg.certify(policy, Camera(Walk()), spec, episodes=200, confidence=0.999)
    assert cert.lower < 0.85 < cert.upper
    with pytest.raises(sg.SafeGymError, match="state="):
        cert.safety([[0.0]])
    cert = sg.certify(policy, Camera(Walk()), spec, episodes=3000, state=lambda images, info: info["x"])
    assert cert.safety([[0.0], [0.7], [0.95]]) == pytest.approx([1, 0.5, 0], abs=0.15)


def test_a_hidden_timer_does_not_mislead_the_map():
    class Timer(Hazard):
        def step(self, action):
            return np.zeros(2), *super().step(action)[1:]

    # It always ends at step 10. A Markov model would spread that risk over the steps, and let 0.9^10 survive.
    cert = sg.certify(idle, Timer(crash_at=10), sg.ReachAvoid("not terminated", horizon=10), episodes=500)
    assert cert.successes == 0
    assert cert.estimate.mean < 0.07
    assert cert.estimate.agrees
    assert "DISAGREE" not in str(cert)


@pytest.mark.parametrize(("predicted", "agrees"), [(0.1, False), (0.5, True), (0.9, False)])
def test_a_map_that_the_episodes_contradict_says_so(monkeypatch, predicted, agrees):
    """Every episode succeeds with probability 0.5, and the held-out predictions are set to a known value."""
    fit = Evidence.fit

    def fit_with_known_predictions(evidence):
        safety, held_out = fit(evidence)
        return safety, np.full_like(held_out, predicted)

    monkeypatch.setattr(Evidence, "fit", fit_with_known_predictions)
    cert = sg.certify(idle, Hazard(risk=0.5), alive(1), episodes=1000, n_jobs=1)
    assert cert.estimate.agrees is agrees
    assert ("DISAGREE" in str(cert)) is not agrees


def test_ctrl_c_gives_an_anytime_bound_on_the_finished_episodes():
    class Interrupted(Hazard):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps > 1500:
                raise KeyboardInterrupt
            return super().step(action)

    cert = run(Interrupted(), alive(1), episodes=100_000, threshold=0.9)
    assert cert.verdict == "inconclusive"
    assert (cert.stopped, cert.method) == ("interrupted", "anytime-valid")
    assert 500 < cert.episodes < 1500
    assert 0.98 < cert.lower < 0.05 ** (1 / cert.episodes)


def test_a_failed_certificate_is_false():
    assert not run(Hazard(risk=1), alive(1), threshold=0.5)
    assert run(Hazard(), alive(1), threshold=0.5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent": "missing.zip"}, "does not exist"),
        ({"agent": None}, "is None"),
        ({"agent": lambda x: 0}, "batch of states"),
        ({"agent": lambda x: idle(x) + 2}, "not in Discrete"),
        ({"env": "CartPol-v1"}, "CartPole"),
        ({"env": "nowhere:Env-v0"}, "nowhere"),
        ({"env": 3}, "not an environment"),
        ({"env_kwargs": {"mass": 3}}, "mass"),
        ({"spec": None}, "no spec of its own"),
        ({"spec": sg.ReachAvoid("x[4] < 1", horizon=1)}, "0 to 3"),
        ({"spec": sg.ReachAvoid('info["cost"] < 1', horizon=1)}, "missing"),
        ({"threshold": 99}, "between 0 and 1"),
        ({"threshold": 1}, "No number of episodes"),
        ({"confidence": 0.05}, "0.95"),
        ({"episodes": 0}, "1 or more"),
        ({"seed": -1}, "0 or more"),
        ({"treshold": 0.9}, "spelling"),
    ],
)
def test_bad_input_names_the_cause(changes, message):
    arguments = {"agent": idle, "env": "CartPole-v1", "spec": sg.ReachAvoid("True", horizon=1), **changes}
    with pytest.raises(sg.SafeGymError, match=message):
        sg.certify(**arguments)


@pytest.mark.parametrize(
    "function", [sg.certify, sg.certify_mean, sg.compare, sg.find_failures, sg.replay, sg.verify, sg.CertifyCallback]
)
def test_every_option_is_in_the_signature_and_the_docstring(function):
    for name, parameter in inspect.signature(function).parameters.items():
        assert parameter.kind is not parameter.VAR_KEYWORD
        assert f" {name}: " in function.__doc__
    with pytest.raises(sg.SafeGymError, match="no option treshold="):
        function(None, treshold=0.9)
