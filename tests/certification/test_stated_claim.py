"""A certificate says all that it depends on, and its advice can be followed."""

import json
import re
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformReward

import safegym as sg
from safegym.policies import EnvSetup
from tests.oracles.toys import Hazard, Walk, idle

UPRIGHT = sg.ReachAvoid("not terminated", horizon=5)


def run(env, spec=UPRIGHT, policy=idle, **options):
    return sg.certify(policy, env, spec, **{"episodes": 20, "estimate": False, "n_jobs": 1, **options})


class Late(gym.Wrapper):
    def __init__(self, env, delay=0):
        super().__init__(env)
        self.delay = delay


class Other(gym.Wrapper):
    pass


@pytest.mark.parametrize("form", ["id", "instance", "function", "vector"])
def test_the_text_the_json_and_the_page_name_arguments_and_wrappers(form, tmp_path):
    def make():
        return Other(Late(gym.make("Hazard-v0", risk=0.125), delay=3))

    if form == "id":
        cert = run("Hazard-v0", env_kwargs={"risk": 0.125}, wrappers=[(Late, {"delay": 3}), Other])
    else:
        cert = run({"instance": make(), "function": make, "vector": gym.vector.SyncVectorEnv([make] * 2)}[form])
    cert.save(tmp_path / "cert.json")
    sg.write_report(sg.Certificate.load(tmp_path / "cert.json"), tmp_path / "page.html")
    for text in (str(cert), (tmp_path / "cert.json").read_text(), (tmp_path / "page.html").read_text()):
        assert all(part in text for part in ("risk=0.125", "Late(delay=3)", "Other"))


def test_the_hash_covers_each_argument_and_wrapper():
    def hashed(*wrappers, **keywords):
        return run("Hazard-v0", wrappers=wrappers, env_kwargs=keywords, episodes=1).run.env["sha256"]

    variants = [
        hashed(),
        hashed(risk=1e-9),
        hashed(Other),
        hashed(Late),
        hashed(Late, Other),
        hashed(Other, Late),
        hashed((Late, {"delay": [1]})),
        hashed((Late, {"delay": np.ones(2)})),
        hashed((TransformReward, {"func": lambda reward: reward})),
        hashed((TransformReward, {"func": lambda reward: 2 * reward})),
    ]
    assert len(set(variants)) == len(variants)
    assert hashed((Late, {"delay": [1]})) == variants[6]


def test_a_secret_and_the_home_folder_stay_out_of_the_claim(monkeypatch):
    class Remote(Hazard):
        def __init__(self, api_key, model):
            super().__init__()
            self.api_key = api_key
            self.model = model

    monkeypatch.setenv("HOME", "/home/someone")
    text = json.dumps(run(Remote("hunter2", "/home/someone/plant.xml")).to_dict())
    assert "~/plant.xml" in text and "hunter2" not in text and "someone" not in text


def test_what_cannot_be_hashed_is_not_checked():
    lock = threading.Lock()

    def locked(states):
        with lock:
            return idle(states)

    again = sg.verify(run("Hazard-v0", policy=locked, wrappers=[(Late, {"delay": lock})]))
    assert again and (again.agent, again.environment, again.result) == (None, None, True)
    assert str(again).count("not checked") == 2 and str(again).count("matches") == 1


def test_an_attribute_that_was_set_on_an_instance_is_compared():
    env = gym.make("CartPole-v1")
    cert = run(env, sg.ReachAvoid("True", horizon=2))
    assert sg.verify(cert).environment
    env.unwrapped.gravity = 9.81
    again = sg.verify(cert)
    assert (again.result, again.environment) == (True, False)


def test_our_own_env_is_known_by_its_behaviour():
    env = gym.make("safegym/Integrator-v0")
    cert = run(env, sg.ReachAvoid("True", horizon=2), lambda x: 0 * x[:, 0])
    assert sg.verify(cert, env="safegym/Integrator-v0")
    step = env.unwrapped.system.step
    env.unwrapped.system.step = lambda states, actions, rng: step(states, 2 * actions, rng)
    assert sg.verify(cert).environment is False


def test_episodes_that_were_all_the_same_are_called_so(tmp_path):
    class Seeded(Walk):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=42)

    spec = sg.ReachAvoid("x[0] < 9", horizon=3)
    cert = run(Seeded, spec, episodes=100, threshold=0.9)
    cert.save(tmp_path / "cert.json")
    sg.write_report(cert, tmp_path / "page.html")
    for text in (str(sg.Certificate.load(tmp_path / "cert.json")), (tmp_path / "page.html").read_text()):
        assert "All 100 episodes were the same episode" in text and "ignores its seed" in text
    assert run("CartPole-v1", starts=[0, 0, 0, 0]).identical
    assert not run(Walk, spec).identical
    assert not run(Hazard(risk=0.01), episodes=400).identical


def test_a_certificate_of_images_is_small_and_opens(tmp_path):
    class Camera(gym.ObservationWrapper):
        observation_space = spaces.Box(0, 255, (120, 160, 3), np.uint8)

        def observation(self, observation):
            return np.zeros((120, 160, 3), np.uint8)

    run(Camera(Hazard(risk=0.5))).save(tmp_path / "cert.json")
    assert (tmp_path / "cert.json").stat().st_size < 20_000
    cert = sg.Certificate.load(tmp_path / "cert.json")
    sg.write_report(cert, tmp_path / "page.html")
    assert sg.replay(cert, agent=idle, env=Camera(Hazard(risk=0.5))).states.shape[1] == 120 * 160 * 3


def test_a_target_needs_no_safe_set(command):
    spec = sg.ReachAvoid(target="terminated", horizon=5)
    assert [run(Hazard(finish_at=step), spec).successes for step in (5, 6)] == [20, 0]
    arguments = ["--env", "Hazard-v0", "--env-kwargs", "finish_at=2", "--target", "terminated", "--horizon", 5]
    result = command("certify", "tests.oracles.toys:idle", *arguments, "--no-estimate", "--json", "-")
    assert (result.json["successes"], result.json["claim"]) == (1000, "reach [terminated] within 5 steps")


@pytest.mark.parametrize("plan", ["episodes", "max_episodes"])
def test_the_advised_number_of_episodes_decides_at_the_observed_rate(plan):
    class EveryTenth(Hazard):
        episodes = 0

        def draw(self):
            self.episodes += 1
            return self.episodes % 10

    def verdict(count):
        options = {"episodes": None, plan: count}
        return run(lambda: EveryTenth(risk=0.5), sg.ReachAvoid("not terminated", horizon=1), threshold=0.85, **options)

    needed = int(re.search(r"about ([\d,]+) episodes to certify", verdict(50).notes[-1])[1].replace(",", ""))
    assert verdict(needed + 10).verdict == "certified"
    assert verdict(needed * 3 // 4).verdict == "inconclusive"


def test_the_advice_on_truncation_names_what_truncates():
    class Timed(Hazard):
        def step(self, action):
            observation, reward, terminated, _, info = super().step(action)
            return observation, reward, terminated, self.time >= 2, info

    gym.register("Timed-v0", Timed)
    assert "by itself, at step 2" in run("Timed-v0").notes[0]
    assert "given an id" in run(TimeLimit(Hazard(), 2)).notes[0]
    assert "max_episode_steps" in run("Hazard-v0", env_kwargs={"max_episode_steps": 2}).notes[0]


def test_a_retired_id_names_its_successor_and_where_it_came_from():
    with pytest.raises(sg.SafeGymError, match=r"has Pendulum-v1: give that as env="):
        run("Pendulum-v0")
    policy = sg.as_policy(idle)
    policy.env_setup = EnvSetup("Pendulum-v0")
    with pytest.raises(sg.SafeGymError, match=r"run folder names Pendulum-v0.*--env"):
        run(None, policy=policy)
