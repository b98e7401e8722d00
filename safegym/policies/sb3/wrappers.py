"""What the wrappers of an SB3 ``VecEnv`` do to observations."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from safegym.errors import PolicyError
from safegym.policies.sb3.agent import AgentOptions
from safegym.policies.sb3.inputs import Normalize, Stack, parts_of, shapes_of
from safegym.policies.sb3.statistics import from_vec_normalize


@dataclass(frozen=True)
class Wrappers:
    """The preprocessing that a ``VecEnv`` applies: at most one normalisation and one frame stack."""

    normalizer: Any = None
    """The ``VecNormalize``, which may leave observations alone."""
    normalize: Normalize | None = None
    stack: Stack | None = None

    @classmethod
    def of(cls, env: Any) -> Wrappers:
        """Read the wrappers of a ``VecEnv``, from the outside in.

        Args:
            env: The ``VecEnv``. Anything else, such as ``None``, has no wrappers.

        Returns:
            A frozen copy of its statistics, and its frame stack.

        Raises:
            PolicyError: If it has a wrapper whose effect is not known, or two that normalise or stack observations.
        """
        from stable_baselines3.common import vec_env

        passive = (vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder, vec_env.VecTransposeImage)
        found = cls()
        while isinstance(env, vec_env.VecEnvWrapper):
            if isinstance(env, vec_env.VecNormalize) and not (found.normalize and env.norm_obs):
                if not found.normalize:
                    found = replace(found, normalizer=env, normalize=from_vec_normalize(env))
            elif type(env) is vec_env.VecFrameStack and found.stack is None:
                parts = parts_of(getattr(env.stacked_obs, "sub_stacked_observations", env.stacked_obs))
                axes = {key: part.stack_dimension for key, part in parts.items()}
                stack = Stack(env.stacked_obs.n_stack, shapes_of(env.venv.observation_space), axes)
                found = replace(found, stack=stack)
            elif not isinstance(env, passive):
                raise PolicyError(
                    f"The agent's VecEnv has the wrapper {type(env).__name__}, whose effect is not known. If it "
                    "changes observations or actions, apply the same change as a Gymnasium wrapper. Then give "
                    "model.policy as the agent, with vecnormalize= and frame_stack= if training used them."
                )
            env = env.venv
        return found

    @property
    def samples(self) -> float:
        """How many observations its statistics rest on. Those that were set by hand count as many."""
        moments = parts_of(self.normalizer.obs_rms).values() if self.normalize else ()
        by_hand = (part.count < 1 and ((part.mean != 0).any() or (part.var != 1).any()) for part in moments)
        return math.inf if any(by_hand) else min((part.count for part in moments), default=math.inf)

    def fill(self, options: AgentOptions) -> AgentOptions:
        """The options, with these wrappers in place of those that were left open."""
        # A VecNormalize that has seen nothing was made anew, and the agent's own statistics were forgotten.
        if options.vecnormalize is None and self.normalizer and self.samples >= 1:
            options = replace(options, vecnormalize=self.normalizer if self.normalize else False)
        if options.frame_stack is None and self.stack:
            options = replace(options, frame_stack=self.stack.count)
        return options
