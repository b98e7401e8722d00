"""Running a whole certificate again, to tell whether it still holds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safegym.arguments import checks_option_names
from safegym.certification import version_1
from safegym.certification.certificate import Certificate
from safegym.certification.certify import certify
from safegym.certification.conclusion import conclude
from safegym.certification.rerun_arguments import rerun_arguments
from safegym.certification.running.plan import Plan
from safegym.certification.running.playing import play
from safegym.certification.running.tally import Tally
from safegym.errors import ArgumentError
from safegym.rollouts import prepare
from safegym.rollouts.progress import Progress
from safegym.rollouts.sources.setters import Setter
from safegym.specs import Specification
from safegym.storage.files import PathLike

_RUNNING_OPTIONS = ("n_jobs", "executor", "progress")
_WORDS = {True: "matches", False: "DIFFERS", None: "not checked"}
_CONTRADICTION_P_VALUE = 1e-4
"""The p-value below which today's episodes show a version 1 certificate to have been false."""
_BOUND_TOLERANCE = 1e-9
"""Allows for the rounding of another machine or release of SciPy."""


@dataclass(frozen=True, repr=False)
class Verification:
    """It is true if the episodes repeat, and no part that was checked differs.

    Attributes:
        agent: Whether it matches the certificate's; ``None`` if it cannot be hashed, and so was not checked.
        environment: The same for the environment, with its arguments and wrappers.
        result: Whether the episodes, the bounds and the verdict repeat.
        stored: The certificate as it was given.
        fresh: The one that this run gave.
    """

    agent: bool | None
    environment: bool | None
    result: bool
    stored: Certificate
    fresh: Certificate

    def __bool__(self) -> bool:
        return self.result and self.agent is not False and self.environment is not False

    def __repr__(self) -> str:
        lines = ["VERIFIED: the certificate still holds." if self else "MISMATCH: the certificate does not repeat."]
        lines += [f"  {part:<12} {_WORDS[getattr(self, part)]}" for part in ("agent", "environment", "result")]
        now = self.fresh.run.versions
        for name, version in self.stored.run.versions.items():
            if now.get(name, version) != version:
                lines.append(f"  {name} was {version}, and is {now[name]}")
        return "\n".join(lines if self.result else [*lines, "", f"Now: {self.fresh}"])


@checks_option_names()
def verify(
    certificate: Certificate | PathLike,
    *,
    agent: Any = None,
    env: Any = None,
    spec: Specification | None = None,
    starts: Any = None,
    set_state: Setter | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    vary: Mapping[str, Any] | None = None,
    deterministic: bool | None = None,
    vecnormalize: Any = None,
    frame_stack: int | None = None,
    trust: bool | None = None,
    seed: int | None = None,
    episode_timeout: float | None = None,
    state: Callable[..., Any] | None = None,
    n_jobs: int | None = None,
    executor: Any = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> Verification:
    """Run a certificate again, and say whether agent, environment and result still match.

    Whatever is left as ``None`` comes from the certificate.

    Args:
        certificate: The certificate, or its JSON file.
        agent: Needed if the agent was not a file, as for a function or a model in memory.
        env: Needed if the env was not an id with plain arguments.
        spec: Needed if the spec holds a Python function.
        starts: Needed if the starts were a function, or too many to store.
        set_state: Needed if the run had one.
        env_kwargs: Replaces the recorded keywords of the env.
        wrappers: Replaces the recorded wrappers.
        vary: Needed if a distribution was not one that a file can hold.
        deterministic: Replaces the recorded mode of an SB3 agent.
        vecnormalize: Replaces the recorded observation statistics.
        frame_stack: Replaces the recorded number of stacked frames.
        trust: Whether code that the agent's files or the certificate name may run. It is never read from the file.
        seed: Replaces the recorded seed, which gives other episodes.
        episode_timeout: Used only for a certificate of version 1. Later ones record their own.
        state: As for ``certify``.
        n_jobs: The number of processes. It does not affect the result.
        executor: A ``concurrent.futures`` executor or a Dask client.
        checkpoint: A file that keeps the progress of this run.
        progress: Whether to show progress on standard error; by default, on a terminal.

    Returns:
        What matches and what differs, with both certificates. It is true if the certificate still holds.

    Raises:
        SafeGymError: If its seed does not fix its episodes, it was interrupted, or a part of it is missing.
    """
    changes = {name: value for name, value in locals().items() if name != "certificate"}
    cert, arguments = rerun_arguments(certificate, changes)
    if cert.stopped == "interrupted":
        raise ArgumentError("The run of this certificate was interrupted. Run it to its end, and verify that.")
    if cert.run.schedule is None:
        return _verify_version_1(cert, arguments)
    fresh = _certify_again(cert, arguments)
    agent = _same_hash(cert.run.agent.get("sha256"), fresh.run.agent["sha256"])
    return _verification(cert, fresh, agent, _same_env(cert.run.env, fresh.run.env))


def _certify_again(cert: Certificate, arguments: dict[str, Any]) -> Certificate:
    size: dict[str, Any] = {"episodes" if cert.run.fixed else "max_episodes": cert.run.planned}
    fresh = certify(**arguments, **size, threshold=cert.threshold, confidence=cert.confidence, estimate=False)
    if fresh.stopped == "interrupted":
        raise KeyboardInterrupt
    return fresh


def _verification(cert: Certificate, fresh: Certificate, agent: bool | None, environment: bool | None) -> Verification:
    """Combine the comparisons of the hashes, ``agent`` and ``environment``, with what the episodes show."""
    if cert.run.agent.get("deterministic") != fresh.run.agent.get("deterministic"):
        agent = False
    elif agent is False and _is_hashed_by_bytecode(cert, fresh) and _python_release(cert) != _python_release(fresh):
        agent = None
    if agent and cert.digest != fresh.digest and environment is not False:
        # With the same agent, other episodes come from the env whatever its files say, or from a fault of version 1.
        environment = None if cert.run.schedule is None else False
    return Verification(agent, environment, _same_result(cert, fresh), cert, fresh)


def _is_hashed_by_bytecode(*certificates: Certificate) -> bool:
    """Whether the agent's hash covers its bytecode, which differs between releases of Python."""
    return not any(cert.run.agent.get("kind") in ("sb3", "table") for cert in certificates)


def _python_release(cert: Certificate) -> list[str]:
    return cert.run.versions.get("python", "").split(".")[:2]


def _same_result(cert: Certificate, fresh: Certificate) -> bool:
    def claim(each: Certificate) -> tuple[Any, ...]:
        return each.digest, each.verdict, each.episodes, each.successes, each.failures, each.undecided

    # Version 1 worded a spec with no safe set otherwise.
    same_words = cert.run.claim.replace(", keeping [True]", "") == fresh.run.claim
    same_bounds = np.allclose([cert.lower, cert.upper], [fresh.lower, fresh.upper], rtol=0, atol=_BOUND_TOLERANCE)
    same_conditions = cert.run.conditions == fresh.run.conditions
    return claim(cert) == claim(fresh) and same_words and same_conditions and bool(same_bounds)


def _same_hash(stored: str | None, fresh: str | None) -> bool | None:
    return None if stored is None or fresh is None else stored == fresh


def _same_env(stored: dict[str, Any], fresh: dict[str, Any]) -> bool | None:
    """Compare two records of an env. ``None`` means that they agree, but some argument could not be hashed."""
    constants = fresh.get("constants", {})
    changed = any(constants.get(name, value) != value for name, value in stored.get("constants", {}).items())
    if changed or stored.get("sha256") != fresh["sha256"]:
        return False
    return None if stored.get("unhashed") or fresh.get("unhashed") else True


def _verify_version_1(cert: Certificate, arguments: dict[str, Any]) -> Verification:
    """Verify a certificate that did not store its schedule.

    Today's way of playing mostly gives the same episodes. Where it does not, one of version 1's ways may.
    """
    running = {key: value for key, value in arguments.items() if key in _RUNNING_OPTIONS}
    run_arguments = {key: value for key, value in arguments.items() if key not in _RUNNING_OPTIONS}
    setup = prepare(**run_arguments, checks=False)
    with closing(setup.job):
        environment = version_1.env_matches(cert.run.env, setup)
        agent_hash = version_1.agent_hash(setup.policy)
    today = _certify_again(cert, arguments)
    agent = _same_hash(cert.run.agent.get("sha256"), agent_hash)
    assert today.run.schedule is not None
    calls_change_agent = today.run.schedule.agent_calls == "episode" or version_1.agent_hash(setup.policy) != agent_hash
    if (
        agent is False
        and _is_hashed_by_bytecode(cert, today)
        and (calls_change_agent or _python_release(cert) != _python_release(today))
    ):
        agent = None  # version 1 hashed the agent after its trial calls
    if _same_result(cert, today) or agent is False or environment is False or _contradicts(today, cert):
        return _verification(cert, today, agent, environment)
    plan = Plan(cert.threshold, cert.confidence, cert.run.planned, cert.run.fixed)
    for job in version_1.jobs(cert.notes, run_arguments):
        with closing(job), closing(Progress(running.get("progress"))) as line:
            played = play(job, plan, Tally(job.batch.layout.size, logging=False), line, n_jobs=1)
        if played.stop == "interrupted":
            raise KeyboardInterrupt
        as_version_1 = conclude(
            plan, played.tally, played.stop, replace(today.run, schedule=None), [], run_arguments["spec"]
        )
        if _same_result(cert, as_version_1):
            return _verification(cert, as_version_1, agent, environment)
    return _verification(cert, today, agent, environment)


def _contradicts(today: Certificate, cert: Certificate) -> bool:
    """Whether the two success rates differ, by Fisher's exact test."""
    from scipy.stats import fisher_exact

    table = [[run.successes, run.episodes - run.successes] for run in (today, cert)]
    return bool(fisher_exact(table).pvalue < _CONTRADICTION_P_VALUE)
