"""Works out the ``safegym certify`` command that repeats a certificate's run. It is the inverse of ``cli.parsing``."""

from __future__ import annotations

import json
import pkgutil
from contextlib import suppress
from typing import Any

from safegym.certification.certificate import Certificate
from safegym.envs.catalog import entries
from safegym.envs.system import make_system
from safegym.errors import SafeGymError
from safegym.policies.functions import FunctionPolicy
from safegym.rollouts.operating.conditions import DISTURBANCES
from safegym.rollouts.sources.recipes import arguments_of

_MAX_WORD_LENGTH = 20_000
"""Well within what an operating system allows one argument, which on Linux is 128 kB."""
_RESERVED_IN_CLAUSE_NAMES = set(":[]\"'")
"""With one of these in its name, ``--require "NAME: FORMULA"`` would be split wrongly."""


class NoCommand(Exception):
    """No command gives this run. The message ends a sentence that begins with "because"."""


def certify_command(cert: Certificate) -> list[str]:
    """Return the words of the command that repeats a certificate's run, not yet quoted for a shell.

    Raises:
        NoCommand: If the run had an argument that cannot be typed, such as a lambda or an environment object.
    """
    run = cert.run
    if run.stream != "certify":
        raise NoCommand(f"it drew its random numbers from the stream {run.stream!r}")
    words = ["safegym", "certify", *_agent_words(cert), *_env_words(cert), *_spec_words(cert), *_start_words(cert)]
    words += _condition_words(run.conditions or {})
    if cert.threshold is not None:
        words += ["--threshold", repr(cert.threshold)]
    words += ["--confidence", repr(cert.confidence)]
    words += ["--episodes" if run.fixed else "--max-episodes", str(run.planned)]
    words += ["--seed", str(run.seed)]
    if run.schedule is not None and run.schedule.episode_timeout is not None:
        words += ["--episode-timeout", repr(run.schedule.episode_timeout)]
    # An estimate that was asked for is missing only with a reason, or after an interruption.
    if cert.estimate is None and cert.skipped is None and cert.stopped != "interrupted":
        words.append("--no-estimate")
    if max(map(len, words)) > _MAX_WORD_LENGTH:
        raise NoCommand("its arguments are too long for a shell")
    return words


def is_verifiable_from_file(cert: Certificate) -> bool:
    """Whether the certificate's JSON alone is enough for ``safegym verify``."""
    run = cert.run
    spec_has_function = '{"function":' in json.dumps(run.spec)
    starts_were_not_stored = bool({"sampler", "count"} & set(run.starts or {}))
    if any("unstored" in each for each in (run.conditions or {}).get("vary", {}).values()):
        return False
    if spec_has_function or starts_were_not_stored or run.set_state or cert.stopped == "interrupted":
        return False
    return bool(run.agent.get("path") and run.env.get("id")) and not _has_unsaved_statistics(run.agent)


def _condition_words(conditions: dict[str, Any]) -> list[str]:
    words = []
    for key, distribution in conditions.get("vary", {}).items():
        match distribution:
            case {"uniform": [low, high]}:
                text = f"{low!r}:{high!r}"
            case {"values": values}:
                text = json.dumps(values)
            case {"scipy": name, "args": arguments, "kwds": keywords} if name != "uniform":
                text = f"{name}({','.join([*map(str, arguments), *(f'{k}={v}' for k, v in keywords.items())])})"
            case _:
                raise NoCommand(f"the distribution of {key} cannot be typed")
        words += ["--vary", f"{key}={text}"]
    for key in DISTURBANCES:
        if key in conditions:
            words += [f"--{key.replace('_', '-')}", json.dumps(conditions[key])]
    return words


def _agent_words(cert: Certificate) -> list[str]:
    policy = cert.live and cert.live.arguments.get("agent")
    if type(policy) is FunctionPolicy:  # A subclass takes other arguments, which module:function cannot say.
        return [_import_name(policy.function, "the agent")]
    agent = cert.run.agent
    path = agent.get("path")
    if not isinstance(path, str):
        raise NoCommand("the agent was not a file")
    if _has_unsaved_statistics(agent):
        raise NoCommand("the agent's statistics were not a file")
    words = [f"./{path}" if path.startswith("-") else path]  # Or it would be read as an option.
    if cert.run.deterministic is False:
        words.append("--stochastic")
    options = agent.get("options", {})
    statistics = options.get("vecnormalize")
    if statistics is not None:
        words += ["--vecnormalize", str(statistics)] if statistics else ["--no-vecnormalize"]
    if options.get("frame_stack"):
        words += ["--frame-stack", str(options["frame_stack"])]
    if options.get("trust"):
        words.append("--trust")
    return words


def _has_unsaved_statistics(agent: dict[str, Any]) -> bool:
    """Whether the agent normalised its observations with statistics that came from no file."""
    return bool(agent.get("normalized") and not agent.get("options", {}).get("vecnormalize"))


def _import_name(function: Any, role: str) -> str:
    """The ``module:name`` under which another process can import ``function``. ``role`` names it in the error."""
    name = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"
    with suppress(ImportError, AttributeError, ValueError):
        if not name.startswith("__main__:") and pkgutil.resolve_name(name) is function:
            return name
    raise NoCommand(f"{role} is a Python function that cannot be imported")


def _env_words(cert: Certificate) -> list[str]:
    env = cert.run.env
    if not isinstance(env.get("id"), str):
        raise NoCommand("the environment was not an id with plain arguments")
    env_kwargs, wrappers = arguments_of(env)
    to_text = repr if "literal" in env else json.dumps  # JSON would turn a tuple into a list.
    words = ["--env", env["id"]]
    if env_kwargs:
        words += ["--env-kwargs", to_text(env_kwargs)]
    for name, keywords in wrappers:
        words += ["--wrapper", f"{name} {to_text(keywords)}" if keywords else name]
    return words


def _spec_words(cert: Certificate) -> list[str]:
    spec = cert.run.spec
    if "formula" in spec:
        return _formula_words(spec)
    options = {key: spec[key]["text"] for key in ("safe", "target") if "text" in (spec[key] or {})}
    options |= {key: spec[key] for key in ("horizon", "hitting", "on_termination") if spec[key] is not None}
    sets_are_text = "safe" in options and (spec["target"] is None or "target" in options)
    if not sets_are_text:
        options.pop("safe", None)
        if not _env_supplies_spec(cert, options):
            raise NoCommand("its sets are not conditions written as text")
    elif options["hitting"] == "first":  # The default.
        del options["hitting"]
    words = []
    for key, value in options.items():
        words += [f"--{key.replace('_', '-')}", str(value)]
    return words


def _formula_words(spec: dict[str, Any]) -> list[str]:
    formula = spec["formula"]
    clauses = formula if isinstance(formula, dict) else {formula: formula}
    words = []
    for name, text in clauses.items():
        if name == text:  # A clause with no name of its own.
            words += ["--require", text]
        elif set(name) & _RESERVED_IN_CLAUSE_NAMES or name != name.strip():
            raise NoCommand("the name of a clause holds a colon, a bracket or a quote")
        else:
            words += ["--require", f"{name}: {text}"]
    words += ["--horizon", str(spec["horizon"])]
    if spec["on_termination"]:
        words += ["--on-termination", spec["on_termination"]]
    return words


def _env_supplies_spec(cert: Certificate, changes: dict[str, Any]) -> bool:
    """Whether the run's spec is the environment's own with ``changes``, as it is when ``--safe`` is left out."""
    env = cert.run.env
    env_id = env["id"].removeprefix("safegym:")
    if env_id not in entries() or env.get("wrappers"):
        return False
    constants = dict(env.get("kwargs") or {})
    for gymnasium_option in ("max_episode_steps", "render_mode"):
        constants.pop(gymnasium_option, None)
    try:
        return bool(make_system(env_id, **constants).adapted_spec(**changes).encode() == cert.run.spec)
    except SafeGymError:
        return False


def _start_words(cert: Certificate) -> list[str]:
    set_state_words = []
    if cert.run.set_state:
        set_state = cert.live and cert.live.arguments.get("set_state")
        set_state_words = ["--set-state", _import_name(set_state, "set_state")]
    match cert.run.starts:
        case None:
            return []
        case {"states": [state]}:
            start = ",".join(map(repr, state))
        case {"box": [list(low), list(high)]}:
            start = json.dumps([low, high])
        case {"box": [low, high]}:
            start = f"{low!r}:{high!r}"
        case _:
            raise NoCommand("its starts were neither one state nor a box")
    return ["--start", start, *set_state_words]
