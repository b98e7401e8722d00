"""The ``safegym certify`` command that repeats a certificate's run."""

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
from safegym.rollouts.sources.recipes import arguments_of

LONGEST_WORD = 20_000


class NoCommand(Exception):
    """The command line cannot say it. The message ends a sentence that begins with "because"."""


def certify_command(cert: Certificate) -> list[str]:
    """Its words, not yet quoted."""
    run = cert.run
    if run.stream != "certify":
        raise NoCommand(f"it drew its chance from the stream {run.stream!r}")
    words = ["safegym", "certify", *_agent(cert), *_env(cert), *_spec(cert), *_starts(cert)]
    words += ["--threshold", repr(cert.threshold)] * (cert.threshold is not None)
    words += ["--confidence", repr(cert.confidence), "--episodes" if run.fixed else "--max-episodes", str(run.planned)]
    words += ["--seed", str(run.seed)]
    if run.schedule is not None and run.schedule.episode_timeout is not None:
        words += ["--episode-timeout", repr(run.schedule.episode_timeout)]
    words += ["--no-estimate"] * (cert.estimate is None and cert.skipped is None and cert.stopped != "interrupted")
    if max(map(len, words)) > LONGEST_WORD:
        raise NoCommand("its arguments are too long for a shell")
    return words


def file_holds(cert: Certificate) -> bool:
    """Whether its JSON alone is enough for ``safegym verify``."""
    run = cert.run
    functions = '{"function":' in json.dumps(run.spec) or {"sampler", "count"} & set(run.starts or {}) or run.set_state
    saved = run.agent.get("path") and not _loose_statistics(run.agent)
    return bool(saved and run.env.get("id") and not functions and cert.stopped != "interrupted")


def _agent(cert: Certificate) -> list[str]:
    agent, policy = cert.run.agent, cert.live and cert.live.arguments.get("agent")
    if type(policy) is FunctionPolicy:
        return [_import_name(policy.function, "the agent")]
    if not isinstance(path := agent.get("path"), str):
        raise NoCommand("the agent was not a file")
    options = agent.get("options", {})
    words = ["./" * path.startswith("-") + path] + ["--stochastic"] * (cert.run.deterministic is False)
    if (statistics := options.get("vecnormalize")) is not None:
        words += ["--vecnormalize", str(statistics)] if statistics else ["--no-vecnormalize"]
    if _loose_statistics(agent):
        raise NoCommand("the agent's statistics were not a file")
    words += ["--frame-stack", str(options.get("frame_stack"))] * bool(options.get("frame_stack"))
    return words + ["--trust"] * bool(options.get("trust"))


def _loose_statistics(agent: dict[str, Any]) -> bool:
    return bool(agent.get("normalized") and not agent.get("options", {}).get("vecnormalize"))


def _import_name(function: Any, what: str) -> str:
    name = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"
    with suppress(ImportError, AttributeError, ValueError):
        if not name.startswith("__main__:") and pkgutil.resolve_name(name) is function:
            return name
    raise NoCommand(f"{what} is a Python function that cannot be imported")


def _env(cert: Certificate) -> list[str]:
    env = cert.run.env
    if not isinstance(env.get("id"), str):
        raise NoCommand("the environment was not an id with plain arguments")
    (kwargs, wrappers), spell = arguments_of(env), repr if "literal" in env else json.dumps
    words = ["--env", env["id"]] + ["--env-kwargs", spell(kwargs)] * bool(kwargs)
    for name, keywords in wrappers:
        words += ["--wrapper", f"{name} {spell(keywords)}" if keywords else name]
    return words


def _spec(cert: Certificate) -> list[str]:
    spec = cert.run.spec
    if "formula" in spec:
        return _requirements(spec)
    given = {key: spec[key] for key in ("horizon", "hitting", "on_termination") if spec[key] is not None}
    for key in ("target", "safe"):
        if "text" in (spec[key] or {}):
            given = {key: spec[key]["text"], **given}
    if "safe" not in given or (spec["target"] is not None and "target" not in given):
        given.pop("safe", None)
        if not _is_own_spec(cert, given):
            raise NoCommand("its sets are not conditions written as text")
    elif given["hitting"] == "first":
        del given["hitting"]
    return [word for key, value in given.items() for word in (f"--{key.replace('_', '-')}", str(value))]


def _requirements(spec: dict[str, Any]) -> list[str]:
    formula = spec["formula"]
    texts = [formula]
    if isinstance(formula, dict):
        if any(set(name) & set(":[]\"'") or name != name.strip() for name, text in formula.items() if name != text):
            raise NoCommand("the name of a clause holds a colon, a bracket or a quote")
        texts = [text if name == text else f"{name}: {text}" for name, text in formula.items()]
    words = [word for text in texts for word in ("--require", text)]
    return [*words, "--horizon", str(spec["horizon"])] + ["--on-termination", spec["on_termination"]] * bool(
        spec["on_termination"]
    )


def _is_own_spec(cert: Certificate, changes: dict[str, Any]) -> bool:
    """Whether the environment supplies these sets when ``--safe`` is left out."""
    env = cert.run.env
    name, keywords = env["id"].removeprefix("safegym:"), dict(env.get("kwargs") or {})
    for key in ("max_episode_steps", "render_mode"):
        keywords.pop(key, None)
    if name not in entries() or env.get("wrappers"):
        return False
    with suppress(SafeGymError):
        return bool(make_system(name, **keywords).adapted_spec(**changes).encode() == cert.run.spec)
    return False


def _starts(cert: Certificate) -> list[str]:
    setter = cert.live and cert.live.arguments.get("set_state")
    words = ["--set-state", _import_name(setter, "set_state")] if cert.run.set_state else []
    match cert.run.starts:
        case None:
            return []
        case {"states": [state]}:
            return ["--start", ",".join(map(repr, state)), *words]
        case {"box": [list(low), list(high)]}:
            return ["--start", json.dumps([low, high]), *words]
        case {"box": [low, high]}:
            return ["--start", f"{low!r}:{high!r}", *words]
    raise NoCommand("its starts were neither one state nor a box")
