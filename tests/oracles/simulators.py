"""Whether an episode of a lander or a walker went well, from the simulator's own bodies and not from observations."""

import gymnasium as gym
import numpy as np

import safegym as sg


class Landing(gym.Wrapper):
    """``met``: Box2D has put the lander to sleep between the flags, and its body never touched the ground."""

    def reset(self, **options):
        self.touched_down = False
        self.crashed = False
        self.met = False
        return super().reset(**options)

    def step(self, action):
        result = super().step(action)
        env = self.unwrapped
        self.touched_down |= all(leg.ground_contact for leg in env.legs)
        self.crashed |= any(edge.contact.touching for edge in env.lander.contacts) or env.game_over
        is_between_flags = env.helipad_x1 <= env.lander.position.x <= env.helipad_x2
        self.met = not env.lander.awake and not self.crashed and is_between_flags
        return result


class Walking(gym.Wrapper):
    """``met``: so far the env called the robot healthy, its torso pointed up, and it covered 0.5 m a second."""

    def reset(self, **options):
        result = super().reset(**options)
        self.origin = self.unwrapped.data.qpos[0]
        self.fell = False
        return result

    def step(self, action):
        result = super().step(action)
        env = self.unwrapped
        self.fell |= not getattr(env, "is_healthy", True) or self._torso_axis()[2] <= 0
        self.met = not self.fell and env.data.qpos[0] - self.origin >= 0.5 * env.data.time
        return result

    def _torso_axis(self):
        import mujoco

        env = self.unwrapped
        if not hasattr(self, "scratch"):
            self.scratch = mujoco.MjData(env.model)
        self.scratch.qpos = env.data.qpos
        mujoco.mj_kinematics(env.model, self.scratch)
        return self.scratch.body("torso").xmat.reshape(3, 3)[:, 2]


def played(env, act, spec, seeds):
    """Whole episodes in a plain loop.

    Returns:
        The certificate of their log, and for each episode a copy of the attributes of the ``Landing`` or ``Walking``.
    """
    recorder = sg.RecordTransitions(env)
    truths = []
    for seed in seeds:
        observation, _ = recorder.reset(seed=seed)
        for _ in range(spec.horizon):
            observation, _, terminated, _, _ = recorder.step(act(observation))
            if terminated:
                break
        truths.append({**vars(env), "terminated": terminated})
    return sg.certify_log(recorder.log, spec, independent=True), truths


def disagreements(cert, truths):
    """The number of episodes whose verdict is not that of the simulator."""
    return int(np.sum((cert.margins > 0) != [truth["met"] for truth in truths]))
