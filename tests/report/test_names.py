"""The names on a map's axes, checked against the simulators' own variables where those are installed."""

import shutil
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import safegym as sg
from safegym.frames import Frame, Layout, state_names
from safegym.spelling import key

ROBOTS = ["Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "InvertedDoublePendulum"]
ROBOTS += ["InvertedPendulum", "Pusher", "Reacher", "Swimmer", "Walker2d"]


def hopper(size, module="gymnasium.envs.mujoco.hopper_v5", **attributes):
    """Stands in for Gymnasium's class, which needs MuJoCo."""
    env = type("HopperEnv", (gym.Env,), {"__module__": module})()
    env.observation_space = gym.spaces.Box(-1, 1, (size,))
    env.fullpath = f"{gym.__path__[0]}/envs/mujoco/assets/hopper.xml"
    vars(env).update(attributes)
    return env


def test_names_follow_the_arguments_and_are_absent_when_unsure():
    assert state_names(hopper(11))[:2] == ("height", "torso_angle")
    assert state_names(hopper(12, _exclude_current_positions_from_observation=False))[:2] == ("x_position", "height")
    assert not state_names(hopper(12))
    assert not state_names(hopper(11, fullpath="my/hopper.xml"))
    assert not state_names(hopper(11, "gymnasium.envs.mujoco.hopper_v6"))
    assert not state_names(hopper(11, "my_envs"))
    assert not state_names(gym.wrappers.NormalizeObservation(hopper(11)))


def observed(name, **arguments):
    """The env after a few steps, and its observation by name. Each name must read its own column in a condition."""
    env = gym.make(name, **arguments)
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(3):
        state = env.step(env.action_space.sample())[0]
    names = state_names(env)
    assert len({key(name) for name in names}) == len(state)
    frame = Frame(np.arange(len(names), dtype=float)[None], Layout.of(env.observation_space, names))
    condition = " and ".join(f"{name} == {column}" for column, name in enumerate(names[:50]))
    assert sg.ReachAvoid(condition, horizon=1).judge(frame) == 0
    return env.unwrapped, SimpleNamespace(**dict(zip(names, state, strict=True)))


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("name", [f"{robot}-v{v}" for robot in ROBOTS for v in (4, 5) if (robot, v) != ("Pusher", 4)])
def test_every_robot_has_names_that_match_its_joints(name):
    pytest.importorskip("mujoco")
    env, state = observed(name)
    joints = {
        "height": "rootz",
        "torso_angle": "rooty",
        "foot_angle": "foot_joint",
        "left_leg_angle": "leg_left_joint",
        "front_shin_angle": "fshin",
        "ankle_3_angle": "ankle_3",
        "left_hip_z_angle": "left_hip_z",
        "right_elbow_angle": "right_elbow",
        "rotor_2_angle": "motor2_rot",
        "forearm_roll_angle": "r_forearm_roll_joint",
        "cart_position": "slider",
        "pole_angle": "hinge",
        "target_y": "target_y",
    }
    if hasattr(state, "orientation_w"):
        del joints["height"]
        assert state.height == env.data.joint("root").qpos[2]
    for column in joints.keys() & vars(state).keys():
        joint = env.data.joint(joints[column])
        assert getattr(state, column) == joint.qpos[0]
        if column.endswith("_angle") and column != "pole_angle":
            rate = getattr(state, column.replace("_angle", "_angular_velocity"))
            assert rate == joint.qvel[0] or abs(rate) == 10  # some envs clip it


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_arguments_that_change_a_robots_observation(tmp_path):
    pytest.importorskip("mujoco")
    env, state = observed(
        "Humanoid-v5", exclude_current_positions_from_observation=False, include_cinert_in_observation=False
    )
    assert (state.y_position, state.cvel_20) == (env.data.qpos[1], env.data.cvel.flat[20])
    assert state.qfrc_actuator_9 == env.data.qfrc_actuator[9]
    assert hasattr(observed("Ant-v4", use_contact_forces=True)[1], "cfrc_ext_0")
    assert not hasattr(observed("Ant-v5", include_cfrc_ext_in_observation=False)[1], "cfrc_ext_6")
    copy = shutil.copy(gym.make("Hopper-v5").unwrapped.fullpath, tmp_path)
    assert not state_names(gym.make("Hopper-v5", xml_file=copy))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_box2d():
    pytest.importorskip("Box2D")
    env, state = observed("LunarLander-v3", continuous=True)
    assert state.angle == pytest.approx(env.lander.angle)
    env, state = observed("BipedalWalker-v3", hardcore=True)
    assert (state.hip_2_angle, state.lidar_9) == pytest.approx((env.joints[2].angle, env.lidar[9].fraction))
