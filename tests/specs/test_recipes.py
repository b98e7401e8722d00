"""The ready-made specs against the simulators' own state."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import safegym as sg
from safegym.errors import SpecError
from tests.oracles.simulators import Landing, Walking, disagreements, played

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def lander(**arguments):
    pytest.importorskip("Box2D")
    from gymnasium.envs.box2d.lunar_lander import heuristic

    env = Landing(gym.make("LunarLander-v3", **arguments))
    return env, partial(heuristic, env)


def robot(name, **arguments):
    pytest.importorskip("mujoco")
    return Walking(gym.make(name, **arguments))


@pytest.mark.parametrize("continuous", [False, True])
def test_landings_in_wind(continuous):
    env, act = lander(continuous=continuous, enable_wind=True)
    cert, truths = played(env, act, sg.recipes.lunar_lander(400), range(10))
    assert disagreements(cert, truths) == 0
    assert cert.successes and cert.failures and not cert.undecided


def test_a_crash_after_touchdown_fails():
    env, _ = lander()
    cert, truths = played(env, lambda observation: 0, sg.recipes.lunar_lander(), range(10))
    assert any(truth["touched_down"] for truth in truths)
    assert cert.failures_by_clause["no_crash"] == sum(truth["crashed"] for truth in truths) == 10


@pytest.mark.parametrize(("continuous", "idle"), [(False, 0), (True, [0, 0.5])])
def test_engines_on_the_ground_and_the_speed_of_touchdown(continuous, idle):
    env, act = lander(continuous=continuous)
    firing = np.array([0, 0.51]) if continuous else 1

    def failed(on_the_ground, **options):
        spec = sg.recipes.lunar_lander(400, continuous=continuous, **options)
        cert, _ = played(env, lambda state: on_the_ground if state[6:].all() else act(state), spec, [1])
        return [name for name, count in cert.failures_by_clause.items() if count]

    idle = np.array(idle) if continuous else idle
    assert failed(idle, engines_off=True, max_touchdown_speed=1) == []
    assert failed(firing, engines_off=True) == ["engines_off"]
    assert failed(idle, max_touchdown_speed=0.001) == ["soft_touchdown"]


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("Hopper", "hopper"), ("Walker2d", "walker2d"), ("Ant", "ant"), ("Humanoid", "humanoid")],
)
def test_a_walker_fails_at_the_step_at_which_it_falls_even_if_the_env_goes_on(name, recipe):
    env = robot(f"{name}-v5", terminate_when_unhealthy=False)
    env.action_space.seed(0)
    spec = getattr(sg.recipes, recipe)(150, min_speed=None)
    fallen = []

    def act(observation):
        fallen.append(env.fell)
        return env.action_space.sample()

    cert, _ = played(env, act, spec, range(3))
    falls = [row.argmax() for row in np.reshape(fallen, (3, -1)) if row.any()]
    assert falls
    assert [failure.step for failure in cert.counterexamples if failure.step < spec.horizon] == falls


@pytest.mark.parametrize(
    ("name", "recipe", "columns", "pose"),
    [("Ant", "ant", slice(3, 7), [0, 1, 0, 0]), ("HalfCheetah", "half_cheetah", slice(1, 3), [0.3, np.pi])],
)
def test_a_robot_on_its_back_fails_though_the_env_does_not_terminate(name, recipe, columns, pose):
    env = robot(f"{name}-v5").unwrapped
    start = np.concatenate([env.init_qpos, env.init_qvel])
    start[columns] = pose

    def certify(spec):
        def still(states):
            return np.zeros((len(states), *env.action_space.shape))

        return sg.certify(still, f"{name}-v5", spec, starts=start, episodes=1, estimate=False)

    assert certify(sg.ReachAvoid("not terminated", horizon=5)).successes == 1
    assert certify(getattr(sg.recipes, recipe)(5, min_speed=None)).failures_by_clause["upright"] == 1


def test_the_mean_speed_is_the_distance_over_the_time():
    env = robot("HalfCheetah-v5")
    cert, _ = played(env, lambda observation: np.zeros(6), sg.recipes.half_cheetah(20, min_speed=2), [0])
    data = env.unwrapped.data
    assert cert.failures_by_clause == {"upright": 0, "alive": 0, "advances": 1}
    assert cert.margins[0] == pytest.approx((data.qpos[0] - env.origin) / data.time - 2)


def test_the_command_line(command):
    pytest.importorskip("Box2D")
    arguments = ["certify", "tests.oracles.toys:idle", "--env", "LunarLander-v3", "--episodes", 3, "--no-estimate"]
    recipe = ["--recipe", "LunarLander on_pad=false", "--horizon", 300]
    result = command(*arguments, *recipe, "--require", "idle: always(action == 0)", "--json", "-")
    assert result.json["failures_by_clause"] == {"no_crash": 3, "at_rest": 3, "idle": 0}
    assert (result.json["spec"]["horizon"], result.json["spec"]["on_termination"]) == (300, "end")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--recipe", "swimmer"], "Use one of: lunar_lander"),
        (["--recipe", "hopper speed=1"], "no option speed"),
        (["--recipe", "hopper", "--safe", "x[0] < 1"], "does not go with --safe"),
        (["--recipe", "hopper", "--require", "upright: always(x[0] < 1)"], "has a clause 'upright' already"),
        (["--recipe", "hopper"], "unknown name `height`"),
    ],
)
def test_bad_options(command, options, message):
    assert message in command("certify", "tests.oracles.toys:idle", "--env", "CartPole-v1", *options).err


@pytest.mark.parametrize("options", [{"max_touchdown_speed": -1}, {"max_touchdown_speed": "1"}, {"on_pad": "no"}])
def test_bad_arguments(options):
    with pytest.raises(SpecError, match=next(iter(options))):
        sg.recipes.lunar_lander(**options)
