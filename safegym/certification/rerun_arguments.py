"""From a certificate to the arguments that repeat its run."""

from __future__ import annotations

import os
import pkgutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium

from safegym.certification.certificate import Certificate
from safegym.certification.running.record import RunRecord
from safegym.envs.starts import decode_starts
from safegym.errors import ArgumentError, EnvError
from safegym.policies import Policy
from safegym.policies.loading import WithOptions
from safegym.rollouts.operating.conditions import condition_arguments
from safegym.rollouts.sources.recipes import arguments_of
from safegym.specs import decode_spec
from safegym.storage.files import PathLike


def rerun_arguments(certificate: Certificate | PathLike, changes: dict[str, Any]) -> tuple[Certificate, dict[str, Any]]:
    """Work out how to repeat a certificate's run.

    Args:
        certificate: The certificate, or its JSON file.
        changes: Arguments that replace the recorded ones, or supply what a file cannot hold. ``None`` means not given.

    Returns:
        The certificate, and the keywords for ``rollouts.prepare`` or ``certify``.

    Raises:
        ArgumentError: If the seed does not fix the episodes, or ``changes`` lacks a part that the file cannot hold.
        EnvError: If the file names a wrapper that cannot be imported, or that is not a wrapper class.
    """
    if not isinstance(certificate, Certificate | str | os.PathLike):
        raise ArgumentError(
            f"A {type(certificate).__name__} is not a certificate. Give the certificate or its file. To replay one of "
            "its counterexamples, write replay(certificate, counterexample.episode)."
        )
    cert = certificate if isinstance(certificate, Certificate) else Certificate.load(certificate)
    run = cert.run
    changes = {key: value for key, value in changes.items() if value is not None}
    if not run.repeatable:
        raise ArgumentError(
            f"The seed does not fix this certificate's episodes, so they cannot be repeated. {' '.join(cert.notes)}"
        )
    if cert.live is not None:
        return cert, {**_streams(run), "spec": cert.spec, **cert.live.arguments, **changes}
    folder = Path() if isinstance(certificate, Certificate) else Path(certificate).parent
    return cert, recorded_arguments(run, changes, folder)


def _streams(run: RunRecord) -> dict[str, Any]:
    return {"seed": run.seed, "purpose": run.stream, **({} if run.schedule is None else {"schedule": run.schedule})}


def recorded_arguments(run: RunRecord, changes: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The keywords for ``rollouts.prepare`` that repeat a stored run, whose file was in ``folder``.

    ``changes`` and the errors are those of ``rerun_arguments``.
    """
    changes = {key: value for key, value in changes.items() if value is not None}
    arguments = {**_streams(run), "spec": changes.get("spec") or decode_spec(run.spec)}
    stored = run.agent.get("options", {})
    # Whether code may run is for the reader of the file to say, never for the file.
    arguments |= {key: stored[key] for key in ("deterministic", "vecnormalize", "frame_stack") if key in stored}
    if "agent" not in changes:
        if not isinstance(run.agent.get("path"), str):
            raise ArgumentError(f"The agent, {run.agent_name}, was not a file. Pass it again, as agent= or --agent.")
        arguments["agent"] = _locate_agent(run.agent["path"], folder)
    if isinstance(statistics := arguments.get("vecnormalize"), str):
        agent = changes.get("agent") or arguments["agent"]
        arguments["vecnormalize"] = _locate_statistics(statistics, run.agent.get("path"), agent)
    if run.agent.get("signature") and not isinstance(given := changes.get("agent"), Policy):
        changes["agent"] = WithOptions(arguments["agent"] if given is None else given, run.agent["signature"])
    if run.set_state and "set_state" not in changes:
        raise ArgumentError(f"The starts were set by the function {run.set_state}. Pass it again, as set_state=.")
    if "env" not in changes:
        if not isinstance(run.env.get("id"), str):
            raise ArgumentError(
                f"The environment, {run.env['name']}, was not an id with plain arguments. Pass env= again."
            )
        kwargs, wrappers = arguments_of(run.env)
        if not changes.get("trust"):
            _require_wrapper_classes(wrappers)
        arguments |= {"env": run.env["id"], "env_kwargs": kwargs, "wrappers": wrappers}
    if "starts" not in changes:
        arguments["starts"] = decode_starts(run.starts)
    arguments |= condition_arguments(run.conditions, changes.get("vary"))
    return {**arguments, **changes}


def _locate_agent(path: str, folder: Path) -> Path:
    """The agent's file at its recorded path, or else in ``folder``, which holds the certificate."""
    places = [Path(os.path.expanduser(path)), folder / path, folder / Path(path).name]
    return next((place for place in places if os.path.exists(place)), places[0])


def _locate_statistics(statistics: str, old_agent: Any, agent: Any) -> str:
    """The file of normalisation statistics. If it lay in the agent's folder, it may have moved with the agent."""
    with suppress(TypeError, ValueError):
        if os.path.isfile(moved := Path(agent).parent / Path(statistics).relative_to(Path(old_agent).parent)):
            return str(moved)
    return statistics


def _require_wrapper_classes(wrappers: Any) -> None:
    """Refuse anything but Gymnasium wrappers, or a certificate's file could call any function with any arguments."""
    for item in wrappers:
        try:
            found = pkgutil.resolve_name(item[0])
        except (ImportError, AttributeError, ValueError, TypeError, LookupError) as error:
            raise EnvError(f"The wrapper {item!r:.80} cannot be imported: {error}. Install its package.") from error
        if not (isinstance(found, type) and issubclass(found, gymnasium.Wrapper)):
            raise EnvError(
                f"The certificate calls {item[0]}, which is not a wrapper class. trust=True or --trust allows it."
            )
