"""Reaching the sub-envs of Gymnasium's ``AsyncVectorEnv`` and SB3's ``SubprocVecEnv``."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from safegym.errors import EnvError, SpecError
from safegym.frames.layers import layers
from safegym.introspection.fingerprint import Fingerprint
from safegym.introspection.generators import global_generators
from safegym.introspection.object_graph import is_instance_of

T = TypeVar("T")
_HOOK_ATTRIBUTE = "safegym_call"
_recent_fingerprints: deque[Fingerprint] = deque(maxlen=8)
"""In a subprocess, these keep alive the generators whose ids the parent compares."""


def has_subprocesses(vector_env: Any) -> bool:
    """Whether an unwrapped vector env is an ``AsyncVectorEnv`` or a ``SubprocVecEnv``."""
    return isinstance(vector_env, AsyncVectorEnv) or is_instance_of(
        vector_env, "stable_baselines3.common.vec_env.subproc_vec_env.SubprocVecEnv"
    )


def call_in_subprocesses(vector_env: Any, function: Callable[[Any], T]) -> list[T]:
    """Call a function on each sub-env, in that sub-env's own process.

    Args:
        vector_env: An unwrapped vector env with subprocesses.
        function: Takes the sub-env. It and its results must be picklable.

    Returns:
        The results, in the order of the sub-envs.

    Raises:
        SpecError: If the function raises one.
        EnvError: If it raises anything else.
    """
    vector_env.set_attr(_HOOK_ATTRIBUTE, _call_on_env)
    call = vector_env.call if isinstance(vector_env, AsyncVectorEnv) else vector_env.env_method
    results = list(call(_HOOK_ATTRIBUTE, function))
    for result in results:
        if isinstance(result, SpecError):
            raise result
        if isinstance(result, Exception):
            raise EnvError(f"A sub-env cannot be inspected: {result!r}. Give a function that makes one plain env.")
    return results


def _call_on_env(function: Callable[[Any], Any]) -> Any:
    """Runs in the subprocess. Both libraries call an attribute from a loop whose variable ``env`` is the sub-env."""
    try:
        env = sys._getframe(1).f_locals["env"]
        for layer in layers(env):
            vars(layer).pop(_HOOK_ATTRIBUTE, None)
        return function(env)
    except SpecError as error:
        return error
    except Exception as error:  # the subprocess would die of it
        return RuntimeError(repr(error))


def fingerprint_with_globals(env: Any) -> Fingerprint:
    """A sub-env's fingerprint, including the global generators of its process.

    The run's seed does not reach those generators, and in forked processes they all start in the same state.
    """
    fingerprint = Fingerprint.of(env)
    for generator in global_generators():
        fingerprint.add_generator("a global generator of its process", generator, incidental=True)
    _recent_fingerprints.append(fingerprint)
    return fingerprint


def clear_pending_resets(vector_env: Any, ended: np.ndarray | None, reset: Callable[[], object]) -> None:
    """Work around ``AsyncVectorEnv.reset``, which without shared memory leaves a finished sub-env due for an autoreset.

    That sub-env's next step would be a reset and not a step, so each such sub-env takes that step now.

    Args:
        vector_env: An unwrapped vector env in next-step mode.
        ended: ``(n,)`` booleans: the sub-envs whose last step ended an episode, or ``None`` if that is not known.
        reset: Resets all sub-envs.
    """
    if not isinstance(vector_env, AsyncVectorEnv) or vector_env.shared_memory:
        return
    if ended is None:
        reset()
    pending = [index for index in range(vector_env.num_envs) if ended is None or ended[index]]
    action = vector_env.single_action_space.sample()
    while pending:
        for index in pending:
            vector_env.parent_pipes[index].send(("step", action))
        replies = [vector_env.parent_pipes[index].recv() for index in pending]
        vector_env._raise_if_errors(
            [succeeded for _, succeeded in replies] + [True] * (vector_env.num_envs - len(pending))
        )
        # step[2] and step[3] are terminated and truncated: such a sub-env is due for an autoreset again.
        pending = [index for index, (step, _) in zip(pending, replies, strict=True) if step[2] or step[3]]
