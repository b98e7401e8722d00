"""Running a whole certificate again, to tell whether it still holds."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safegym.certification import version_1
from safegym.certification.certificate import Certificate
from safegym.certification.certify import certify
from safegym.certification.conclusion import conclude
from safegym.certification.rerun_arguments import recipe
from safegym.certification.running.plan import Plan
from safegym.certification.running.playing import play
from safegym.certification.running.tally import Tally
from safegym.errors import ArgumentError
from safegym.rollouts import prepare
from safegym.rollouts.progress import Progress
from safegym.storage.files import PathLike

_RUNNING_OPTIONS = ("n_jobs", "executor", "progress")
_WORDS = {True: "matches", False: "DIFFERS", None: "not checked"}
_CONTRADICTION = 1e-4
"""The p-value below which today's episodes show a version 1 certificate to have been false."""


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
        for name, then in self.stored.run.versions.items():
            if now.get(name, then) != then:
                lines.append(f"  {name} was {then}, and is {now[name]}")
        return "\n".join(lines if self.result else [*lines, "", f"Now: {self.fresh}"])


def verify(certificate: Certificate | PathLike, **changes: Any) -> Verification:
    """Run a certificate again, and say whether agent, environment and result still match.

    Args:
        certificate: The certificate, or its JSON file.
        **changes: Arguments of ``certify`` that a file cannot hold, such as a function as the ``agent``, or ``trust``.

    Raises:
        SafeGymError: If its seed does not fix its episodes, it was interrupted, or a part of it is missing.
    """
    cert, arguments = recipe(certificate, changes)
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
    if cert.run.agent.get("deterministic") != fresh.run.agent.get("deterministic"):
        agent = False
    elif agent is False and _is_hashed_by_bytecode(cert, fresh) and _python(cert) != _python(fresh):
        agent = None
    if agent and cert.digest != fresh.digest and environment is not False:
        # With the same agent, other episodes come from the env whatever its files say, or from a fault of version 1.
        environment = None if cert.run.schedule is None else False
    return Verification(agent, environment, _same_result(cert, fresh), cert, fresh)


def _is_hashed_by_bytecode(*certificates: Certificate) -> bool:
    """Such a hash differs between releases of Python."""
    return not any(cert.run.agent.get("kind") in ("sb3", "table") for cert in certificates)


def _python(cert: Certificate) -> list[str]:
    return cert.run.versions.get("python", "").split(".")[:2]


def _same_result(cert: Certificate, fresh: Certificate) -> bool:
    def claim(c: Certificate) -> tuple[Any, ...]:
        return c.digest, c.verdict, c.episodes, c.successes, c.failures, c.undecided

    # Version 1 worded a spec with no safe set otherwise.
    same_words = cert.run.claim.replace(", keeping [True]", "") == fresh.run.claim
    same_bounds = np.allclose([cert.lower, cert.upper], [fresh.lower, fresh.upper], rtol=0, atol=1e-9)
    return claim(cert) == claim(fresh) and same_words and bool(same_bounds)


def _same_hash(stored: str | None, fresh: str | None) -> bool | None:
    return None if stored is None or fresh is None else stored == fresh


def _same_env(stored: dict[str, Any], fresh: dict[str, Any]) -> bool | None:
    constants = fresh.get("constants", {})
    changed = any(constants.get(name, value) != value for name, value in stored.get("constants", {}).items())
    if changed or stored.get("sha256") != fresh["sha256"]:
        return False
    return None if stored.get("unhashed") or fresh.get("unhashed") else True


def _verify_version_1(cert: Certificate, arguments: dict[str, Any]) -> Verification:
    """Today's run mostly gives the same episodes. Where it does not, one of version 1's schedules may."""
    running = {key: value for key, value in arguments.items() if key in _RUNNING_OPTIONS}
    describing = {key: value for key, value in arguments.items() if key not in _RUNNING_OPTIONS}
    setup = prepare(**describing, checks=False)
    with closing(setup.job):
        environment = version_1.env_matches(cert.run.env, setup)
        agent_hash = version_1.agent_hash(setup.policy)
    today = _certify_again(cert, arguments)
    agent = _same_hash(cert.run.agent.get("sha256"), agent_hash)
    assert today.run.schedule is not None
    calls_change_it = today.run.schedule.agent_calls == "episode" or version_1.agent_hash(setup.policy) != agent_hash
    if agent is False and _is_hashed_by_bytecode(cert, today) and (calls_change_it or _python(cert) != _python(today)):
        agent = None  # version 1 hashed the agent after its trial calls
    if _same_result(cert, today) or agent is False or environment is False or _contradicts(today, cert):
        return _verification(cert, today, agent, environment)
    plan = Plan(cert.threshold, cert.confidence, cert.run.planned, cert.run.fixed)
    for job in version_1.jobs(cert, describing):
        with closing(job), closing(Progress(running.get("progress"))) as line:
            played = play(job, plan, Tally(job.batch.layout.size, logging=False), line, n_jobs=1)
        if played.stop == "interrupted":
            raise KeyboardInterrupt
        then = conclude(plan, played.tally, played.stop, replace(today.run, schedule=None), [], describing["spec"])
        if _same_result(cert, then):
            return _verification(cert, then, agent, environment)
    return _verification(cert, today, agent, environment)


def _contradicts(today: Certificate, cert: Certificate) -> bool:
    """By Fisher's exact test of the two success rates."""
    from scipy.stats import fisher_exact

    table = [[run.successes, run.episodes - run.successes] for run in (today, cert)]
    return bool(fisher_exact(table).pvalue < _CONTRADICTION)
