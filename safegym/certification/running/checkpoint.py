"""A tally on disk, so that a run that was killed goes on to the same result."""

from __future__ import annotations

import hashlib
import json
import time
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from safegym.certification import version_1
from safegym.certification.running.plan import Plan, Stop
from safegym.certification.running.record import RunRecord
from safegym.certification.running.tally import ClauseCounts, Details, Tally
from safegym.certification.violations import decode_violation, encode_violations
from safegym.errors import ArgumentError, DataError
from safegym.frames import Layout
from safegym.policies.code import digest
from safegym.rollouts import Failure, Job, Setup
from safegym.rollouts.samples import Samples
from safegym.rollouts.schedule import Schedule
from safegym.storage.archive import Format
from safegym.storage.files import PathLike, writable
from safegym.transitions import Transitions

FORMAT = Format("safegym checkpoint", 4)
_SETTINGS = "setting of the env"
_CONDITIONS = "operating condition"
_FUNCTIONS = "function for a set or the starts"
"""Keys of the stored claim. They are phrases because the message about a mismatch quotes them."""
_WRITING_SHARE = 1 / 20
"""Of a run's time, the most that is spent on writing between blocks."""


class Checkpoint:
    """The file that keeps one run's progress.

    Args:
        path: The file, which need not exist.
        run: What is certified. With ``plan`` and ``empty``, it must be the same when the run goes on.
        plan: The stopping rule.
        empty: The tally of no episodes.
        setup: The run's job.

    Attributes:
        notes: What the certificate should say, if the file could not be written.

    Raises:
        ArgumentError: If the run could not be resumed exactly.
    """

    def __init__(self, path: PathLike, run: RunRecord, plan: Plan, empty: Tally, setup: Setup) -> None:
        job = setup.job
        functions = digest(_user_functions(job))
        if not run.repeatable or run.agent["sha256"] is None or functions is None:
            raise ArgumentError(
                "A checkpoint needs an agent and functions that can be pickled, and episodes that their seeds fix, or "
                "the run could not go on where it stopped. Leave it out, or draw only from the seeded generators."
            )
        self.path = writable(path)
        self.notes: list[str] = []
        self._empty = empty
        self._setup = setup
        self._next_write = 0.0
        state_check = job.supervisor.state_check
        # Everything that must be the same for the stored episodes to belong to this run.
        claim = {
            **asdict(run),
            **asdict(plan),
            "agent": run.agent["sha256"],
            "estimate": [empty.logging, bool(job.view)],
            _FUNCTIONS: functions,
            _CONDITIONS: run.conditions,
        }
        if not job.schedule.in_sequence:  # such a run never resumes, and a sample would change its env's state
            claim["behaviour"] = _behaviour_hash(job)
            claim[_SETTINGS] = state_check.settings if state_check else {}
        del claim["schedule"], claim["conditions"]
        self._claim = json.loads(json.dumps(claim))

    def resume(self) -> tuple[Tally, Stop | None]:
        """The progress in the file. The job takes up the schedule under which it was made.

        Returns:
            The tally so far, which is empty if the run must begin again; and why the run ended, if it did.

        Raises:
            DataError: If the file is of another run.
        """
        if not self.path.exists():
            return self._empty, None
        header, tally = read(self.path)
        stored: dict[str, Any] = {_CONDITIONS: None, **header["claim"]}  # no run had any before version 4
        supervisor = self._setup.job.supervisor
        schedule = replace(header["schedule"], episode_timeout=supervisor.schedule.episode_timeout)
        # State that an env carried between episodes was lost with its process. And if the checks have now ruled out
        # a fast path that the stored episodes used, those episodes are invalid.
        can_resume = schedule.is_as_plain_as(supervisor.schedule) and not schedule.in_sequence
        expected = self._claim
        if header["version"] == 1:
            can_resume = can_resume and not getattr(supervisor.batch, "shuffles", False)
            expected = self._claim_in_version_1(stored, compares_behaviour=can_resume)
        # safegym's own version is left out of the comparison: the format fixes blocks and seeds, so any can resume.
        stored.get("versions", {})["safegym"] = expected["versions"]["safegym"]
        for key, value in expected.items():
            if not _agree(key, stored.get(key, value), value):
                raise DataError(
                    f"The checkpoint {self.path} is of a run with another {key}. Delete it, or choose another file."
                )
        if not can_resume:
            return self._empty, None
        supervisor.resume(schedule)
        return tally, header["stop"]

    def save(self, tally: Tally, stop: Stop | None, *, now: bool) -> None:
        """Write the tally, if that is due or ``now``. If it cannot be written, the run goes on in memory."""
        began = time.monotonic()
        schedule = self._setup.job.schedule
        if not schedule.repeatable or not (now or began >= self._next_write):  # a private generator would start over
            return
        header, arrays = _encode(tally)
        try:
            FORMAT.save(self.path, {"claim": self._claim, "schedule": asdict(schedule), "stop": stop, **header}, arrays)
            self.notes = []
        except DataError as error:
            self.notes = [f"The checkpoint is behind this result, which is whole. {error}"]
        self._next_write = began + (time.monotonic() - began) / _WRITING_SHARE

    def _claim_in_version_1(self, stored: dict[str, Any], *, compares_behaviour: bool) -> dict[str, Any]:
        """This run's claim, as version 1 of the format would have stored it.

        That version had other hashes, and cast every action to the type of its space. It did not store the env's
        settings, so the env's hash and behaviour stand in for them.
        """
        job = self._setup.job
        claim = {key: value for key, value in self._claim.items() if key not in (_SETTINGS, "env", "behaviour")}
        claim["agent"] = version_1.agent_hash(job.policy)
        claim[_FUNCTIONS] = digest(_user_functions(job), version=1)
        if version_1.env_matches(stored.get("env", {}), self._setup) is False:
            claim["env"] = None
        if compares_behaviour:
            schedule = job.schedule
            job.supervisor.resume(replace(schedule, cast_actions=True))
            claim["behaviour"] = _behaviour_hash(job)
            job.supervisor.resume(schedule)
        return claim


def _behaviour_hash(job: Job) -> str:
    """A hash of a short sample of play, which shows changes to the agent or the env that their records miss."""
    return hashlib.sha256(job.retrying(job.sample).tobytes()).hexdigest()


def _agree(key: str, stored: Any, now: Any) -> bool:
    """Whether an entry of the stored claim matches this run's.

    Which attributes of an env count as settings depends on what earlier episodes left in it, so only those that both
    claims have are compared.
    """
    if key == _SETTINGS:
        return all(stored.get(name, value) == value for name, value in now.items())
    if key == "env" and stored and now:
        return bool({**stored, "constants": None} == {**now, "constants": None})
    return bool(stored == now)


def _user_functions(job: Job) -> list[Any]:
    """The user's functions of which a certificate records only the names."""
    assert job.spec is not None
    return [*job.spec.functions, job.starts and job.starts.sampler, job.batch.setter, job.view and job.view.state]


def read(path: PathLike) -> tuple[dict[str, Any], Tally]:
    """Read a checkpoint of any version.

    Args:
        path: The file.

    Returns:
        The header, with the run's ``claim``, ``schedule`` and ``stop`` and the format's ``version``; and the tally.

    Raises:
        DataError: If the file is damaged or of another kind.
    """
    header, arrays = FORMAT.load(path)
    header = json.loads(json.dumps(header).replace('"broke: ', '"violated: '))  # the reasons of versions 1 to 3
    try:
        checked = {"claim": dict(header["claim"]), "stop": header["stop"], "version": header["version"]}
        return {**checked, "schedule": Schedule(**header.get("schedule", {}))}, _decode(header, arrays)
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"The checkpoint {path} is damaged ({error!r}). Delete it and run again.") from error


def _decode(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Tally:
    def under(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}

    logs = []
    if header["layouts"]:
        layout, action_layout = map(Layout.decode, header["layouts"])
        logs = [
            Transitions.from_columns(under("log/"), info=under("info/"), layout=layout, action_layout=action_layout)
        ]
    failures = [_decode_failure(fields, under(f"failure{k}/")) for k, fields in enumerate(header["failures"])]
    samples = under("samples/")
    details = under("details/")
    return Tally(
        size=header["size"],
        logging=header["logging"],
        episodes=header["episodes"],
        blocks=header["blocks"],
        endings=Counter({tuple(key): count for key, count in header["endings"]}),
        digest=header["digest"],
        failures=tuple(failures),
        starts=tuple(under("starts/").values()),
        outcomes=tuple(under("outcomes/").values()),
        logs=tuple(logs),
        counts=tuple(header["counts"]),
        signature=header.get("signature"),
        samples=(_decode_samples(samples),) if samples else (),
        details=(_decode_details(header["reasons"], details),) if details else (),
        clauses=_decode_clauses(header.get("clauses", {"failed": [], "fired": [], "traced": 0})),
    )


def _decode_details(reasons: list[str], arrays: dict[str, np.ndarray]) -> Details:
    margins = arrays.get("margins", np.full(len(arrays["steps"]), np.nan))  # version 2 has none
    return Details(arrays["steps"], np.array(reasons, object)[arrays["reasons"]], arrays["returns"], margins)


def _decode_failure(fields: dict[str, Any], arrays: dict[str, Any]) -> Failure:
    return Failure(**{**fields, **arrays, "violation": decode_violation(fields.get("violation"))})


def _decode_clauses(data: dict[str, Any]) -> ClauseCounts:
    return ClauseCounts(Counter(dict(data["failed"])), Counter(dict(data["fired"])), data["traced"])


def _encode(tally: Tally) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The tally as a JSON header and named arrays."""
    arrays: dict[str, np.ndarray] = {}
    failures = []
    log = tally.log()
    if tally.starts:
        arrays |= {"starts/all": np.concatenate(tally.starts), "outcomes/all": np.concatenate(tally.outcomes)}
    if tally.samples:
        arrays |= {f"samples/{name}": values for name, values in Samples.join(tally.samples)._asdict().items()}
    reasons: dict[str, int] = {}
    if tally.details:
        steps, texts, returns, margins = map(np.concatenate, zip(*tally.details, strict=True))
        codes = np.array([reasons.setdefault(text, len(reasons)) for text in texts])
        arrays |= {
            "details/steps": steps,
            "details/reasons": codes,
            "details/returns": returns,
            "details/margins": margins,
        }
    violations = encode_violations(tally.failures)
    for k, failure in enumerate(tally.failures):
        parts = {name: value for name, value in vars(failure).items() if isinstance(value, np.ndarray)}
        arrays |= {f"failure{k}/{name}": value for name, value in parts.items()}
        fields = {name: value for name, value in vars(failure).items() if name not in parts}
        failures.append({**fields, "violation": violations[k]})
    if log is not None:
        arrays |= {f"log/{name}": values for name, values in log.columns().items()}
        arrays |= {f"info/{name}": values for name, values in log.info.items()}
    names = ("size", "logging", "episodes", "blocks", "digest", "counts", "signature")
    header = {name: getattr(tally, name) for name in names} | {"reasons": list(reasons)}
    failed, fired, traced = tally.clauses
    header["clauses"] = {"failed": list(failed.items()), "fired": list(fired.items()), "traced": traced}
    layouts = [] if log is None else [layout.encode() for layout in (log.layout, log.action_layout) if layout]
    return {**header, "endings": list(tally.endings.items()), "failures": failures, "layouts": layouts}, arrays


def _decode_samples(arrays: dict[str, np.ndarray]) -> Samples:
    """Older files hold no monitor memory with their samples, which then get one of width 0."""
    return Samples(**{"memory": np.empty((len(arrays["steps"]), 0)), **arrays})
