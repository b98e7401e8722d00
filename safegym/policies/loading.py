"""From whatever the user brings to a ``Policy``."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from safegym.errors import ArgumentError, PolicyError
from safegym.introspection.object_graph import is_instance_of
from safegym.policies.code import SESSION
from safegym.policies.deployed import loading as deployed
from safegym.policies.deployed.policy import NetworkPolicy, Signature
from safegym.policies.functions import FunctionPolicy, TimeVarying
from safegym.policies.policy import Policy
from safegym.policies.result_file import RESULT, load_result_policy
from safegym.policies.sb3.agent import AgentOptions, SB3Policy
from safegym.policies.sb3.inputs import InputStep, arrange
from safegym.policies.sb3.live import NormalizingPredictor, from_live
from safegym.policies.sb3.policy_file import read_policy_file
from safegym.policies.sb3.predictor import WrappedFunction
from safegym.policies.sb3.saved import from_saved, from_zip, locate
from safegym.policies.sb3.statistics import given_statistics
from safegym.policies.sb3.wrappers import Wrappers
from safegym.policies.spec_memory import with_its_monitor
from safegym.policies.tables import TablePolicy
from safegym.policies.unbatched import UnbatchedFunction
from safegym.storage import kinds
from safegym.storage.files import PathLike

OWN_OPTIONS = ("output", "actions", "inputs", "batched", "deterministic", "vecnormalize", "frame_stack")
"""The options of ``as_policy`` that an agent may carry. ``trust`` is not among them: no file may grant it."""


@dataclass(frozen=True)
class WithOptions:
    """An agent that is still to be loaded, with options of its own, which take the place of the caller's."""

    agent: Any
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        if unknown := self.options.keys() - set(OWN_OPTIONS):
            raise ArgumentError(f"An agent has no option {min(unknown)}. Use one of: {', '.join(OWN_OPTIONS)}.")


def as_policy(
    agent: Any,
    *,
    deterministic: bool = True,
    vecnormalize: Any = None,
    trust: bool = False,
    frame_stack: int | None = None,
    venv: Any = None,
    output: str | int | None = None,
    actions: str | None = None,
    inputs: Mapping[str, Any] | None = None,
    batched: bool = True,
) -> Policy:
    """Convert any kind of agent to a policy on raw observations.

    Args:
        agent: A ``Policy``; an object with an ``as_policy()`` method; an SB3 model or policy; anything that
            ``load_policy`` takes; an object with SB3's ``predict``, or that method; a function from states ``(n, d)``
            to n actions; or a table ``(S,)`` of actions or ``(S, A)`` of probabilities. A live model or module is
            copied, so later training does not change the result.
        deterministic: Take the likeliest action, or sample one.
        vecnormalize: Observation statistics, in any form that ``load_policy`` takes. ``False`` for none; ``None`` uses
            the model's own, or looks beside its zip.
        trust: Whether code from the agent's files may run, as custom classes need.
        frame_stack: The ``n_stack`` of the ``VecFrameStack`` used in training.
        venv: An SB3 ``VecEnv`` that the agent acts through. Its normalisation and frame stack move into the policy,
            unless the options or a live model have their own.
        output: For an ONNX model or a torch module, as for ``load_policy``.
        actions: Likewise.
        inputs: Likewise.
        batched: ``False`` for a function or a module that takes one observation and returns one action.

    Returns:
        The policy, which takes the observations that the environment returns.

    Raises:
        PolicyError: If the agent is of no known kind, its statistics are missing, or its files need ``trust``.
        ArgumentError: If an option is invalid, or does not apply to this kind of agent.
        DataError: If a file is missing or damaged.
    """
    options = AgentOptions(deterministic, vecnormalize, trust, frame_stack)
    signature = Signature(output, actions, inputs, batched)
    if isinstance(agent, WithOptions):
        return as_policy(agent.agent, venv=venv, **{**vars(options), **vars(signature), **agent.options})
    wrappers = Wrappers() if venv is None else Wrappers.of(venv)
    if isinstance(agent, str | os.PathLike):
        return _from_path(agent, signature, options, wrappers)
    if isinstance(agent, type):
        raise PolicyError(f"The agent is the class {agent.__name__}. Give a trained instance, or the path of its zip.")
    if is_instance_of(agent, SESSION):
        return deployed.from_session(agent, signature, options, wrappers)
    has_own_protocol = hasattr(agent, "as_policy") or (hasattr(agent, "predict") and not signature.given())
    if _is_module(agent) and not has_own_protocol and not _is_sb3(agent):
        return deployed.from_module(agent, signature, options, wrappers)
    if signature.given() == {"batched": False} and _is_function(agent):
        function = agent if isinstance(agent, FunctionPolicy) else FunctionPolicy(agent)
        return UnbatchedFunction(function, _input_steps(options, wrappers, venv))
    if type(agent) is not UnbatchedFunction or signature.given() != {"batched": False}:
        _require_no_signature(signature, agent)
    is_method = getattr(agent, "__name__", None) == "predict" and hasattr(agent, "__self__")
    if is_method:
        agent = agent.__self__
    if callable(getattr(agent, "as_policy", None)):
        agent = agent.as_policy()
    if _is_sb3(agent):
        return with_its_monitor(from_live(agent, options, wrappers))
    if not isinstance(agent, Policy) and callable(getattr(agent, "predict", None)):
        predictor = NormalizingPredictor(agent, _input_steps(options, wrappers, venv), deterministic)
        predictor.always_resets = predictor.episode_reset is not None and not is_method
        return predictor
    if (vecnormalize is not None and vecnormalize is not False) or frame_stack is not None:
        raise ArgumentError(
            f"vecnormalize= and frame_stack= go with an SB3 model, a network or their files, and the agent is a "
            f"{type(agent).__name__}. Give the model or its path, or leave them out."
        )
    if isinstance(agent, np.ndarray | list | tuple):
        return TablePolicy(agent)
    if not callable(agent):
        raise PolicyError(
            f"The agent is a {type(agent).__name__}. Give an SB3 model, the path of its zip, a function from a batch "
            "of states to actions, or a table."
        )
    policy = agent if isinstance(agent, Policy) else FunctionPolicy(agent)
    if type(policy) in (FunctionPolicy, TimeVarying) and (steps := _input_steps(options, wrappers, venv)):
        return WrappedFunction(cast(FunctionPolicy, policy), steps)
    if isinstance(policy, SB3Policy | NetworkPolicy) and not deterministic:
        return policy.sampled()
    return policy


def load_policy(
    path: Any,
    vecnormalize: Any = None,
    trust: bool = False,
    *,
    deterministic: bool = True,
    frame_stack: int | None = None,
    output: str | int | None = None,
    actions: str | None = None,
    inputs: Mapping[str, Any] | None = None,
    batched: bool = True,
) -> Policy:
    """A saved or deployed agent, as a policy on raw observations.

    Args:
        path: An SB3 zip, with or without ``.zip``; an rl-zoo3 run folder; a file of SB3's ``policy.save()``; an ONNX
            file or an onnxruntime session; a ``torch.nn.Module``; the JSON of ``safegym mdp solve``; or, with
            ``trust``, a pickled module or TorchScript.
        vecnormalize: Observation statistics. Those of SB3: a ``VecNormalize`` or its file. Those of Gymnasium's
            ``NormalizeObservation``: the wrapper or an env that holds it, its ``obs_rms`` or a pickle of that, or a
            dict, ``.npz`` or JSON with ``mean`` and ``var``. ``False`` for none, or ``None`` to look beside the agent.
        trust: Whether code from the agent's files may run, as custom classes need.
        deterministic: Take the likeliest action, or sample one.
        frame_stack: The ``n_stack`` of the ``VecFrameStack`` used in training, which a zip does not record.
        output: The name or the position of the network's output that decides the action, where several could.
        actions: What that output means. For a ``Box``: ``"clip"`` it to the bounds, ``"rescale"`` it from [-1, 1] to
            them, or apply ``"tanh"`` and then rescale. For a discrete space: ``"logits"`` or ``"probabilities"``.
            ``"raw"`` passes it on as it is. By default it is clipped, one output for each choice means logits, and
            an ambiguous output raises.
        inputs: For a ``Dict`` observation, the key for each input of an ONNX model whose name and shape do not tell.
        batched: ``False`` calls the network on one observation at a time, and a module without the batch axis.

    Returns:
        The policy. For an SB3 agent, calling it on observations ``(n, d)`` gives the actions of ``predict``.

    Raises:
        PolicyError: If the agent's statistics are missing or ambiguous, or its files need ``trust``.
        ArgumentError: If the path or an option is invalid.
        DataError: If a file is missing or damaged, or holds no agent.
        LimitError: If a file is past a limit of size.
    """
    if not (isinstance(path, str | os.PathLike) or is_instance_of(path, SESSION) or _is_module(path)):
        raise ArgumentError(
            f"The path is a {type(path).__name__}. Give the path of a zip, a run folder or an ONNX file, a torch "
            "module, or an onnxruntime session."
        )
    options = AgentOptions(deterministic, vecnormalize, trust, frame_stack)
    return as_policy(path, **vars(options), output=output, actions=actions, inputs=inputs, batched=batched)


def _from_path(path: PathLike, signature: Signature, options: AgentOptions, wrappers: Wrappers) -> Policy:
    """The content of the file decides how it is read, and not its suffix."""
    file = locate(path)
    kind = kinds.kind_of(file, "agent")
    if kind == f"a {RESULT.name}":
        return as_policy(load_result_policy(file), **vars(options), **vars(signature))
    if kind == kinds.ONNX:
        return deployed.from_onnx_file(file, signature, options, wrappers)
    saved = read_policy_file(file, options.trust) if kind == kinds.TORCH else None
    if kind == kinds.TORCH and saved is None:
        return deployed.from_module_file(file, signature, options, wrappers)
    policy = from_zip(file, options, wrappers) if saved is None else from_saved(saved, options, wrappers)
    _require_no_signature(signature, policy)
    return with_its_monitor(policy)


def _require_no_signature(signature: Signature, agent: Any) -> None:
    if given := signature.given():
        raise ArgumentError(
            f"{min(given)}= does not apply to a {type(agent).__name__}. output=, actions= and inputs= go with an ONNX "
            "model or a torch module, and batched= also with a function. Leave it out."
        )


def _is_module(agent: Any) -> bool:
    return is_instance_of(agent, "torch.nn.modules.module.Module")


def _is_function(agent: Any) -> bool:
    if isinstance(agent, Policy):
        return type(agent) in (FunctionPolicy, TimeVarying)
    return callable(agent) and not _is_sb3(getattr(agent, "__self__", agent))


def _input_steps(options: AgentOptions, wrappers: Wrappers, venv: Any) -> tuple[InputStep, ...]:
    """The normalisation and frame stack to put before the user's own code, which declares no observation space."""
    if options.frame_stack is not None:
        raise ArgumentError("frame_stack= goes with an SB3 model or its files. Stack frames in predict's state.")
    source = options.vecnormalize
    normalize = wrappers.normalize if source is None else given_statistics(source, options.trust)
    if wrappers.stack:
        return arrange(venv.observation_space, normalize, wrappers.stack)
    return (normalize,) if normalize else ()


def _is_sb3(agent: Any) -> bool:
    if "stable_baselines3" not in sys.modules:  # then no such object exists, and the import is slow
        return False
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.policies import BasePolicy

    return isinstance(agent, BaseAlgorithm | BasePolicy)
