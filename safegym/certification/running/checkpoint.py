"""A tally on disk, so that a run that was killed goes on to the same result."""

from __future__ import annotations

import hashlib
import json
import time
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from safegym.certification.record import Run
from safegym.certification.running.plan import Plan, Stop
from safegym.certification.running.tally import Tally
from safegym.errors import ArgumentError, DataError
from safegym.frames import Layout
from safegym.policies.code import digest
from safegym.policies.holdings import Contents
from safegym.rollouts import Failure, Job
from safegym.specs.sets import Predicate
from safegym.storage.archive import Format
from safegym.storage.files import PathLike, writable
from safegym.transitions import Transitions

FORMAT = Format("safegym checkpoint", 1)


class Checkpoint:
    def __init__(self, path: PathLike, run: Run, plan: Plan, empty: Tally, job: Job) -> None:
        functions = digest(_functions(job))
        if not run.repeatable or run.agent["sha256"] is None or functions is None:
            raise ArgumentError(
                "A checkpoint needs an agent and functions that can be pickled, and episodes that their seeds fix, or "
                "the run could not go on where it stopped. Leave it out, or draw all chance from the seeded generators."
            )
        self.path, self.empty = writable(path), empty
        claim = {
            **asdict(run),
            **asdict(plan),
            "agent": run.agent["sha256"],
            "estimate": [empty.logging, bool(job.view)],
        }
        claim["behaviour"] = hashlib.sha256(job.sample().tobytes()).hexdigest()
        self._resumes = not job.carries  # what the env carried was lost with its process
        contents = Contents.of(job.batch.members()[:1] * self._resumes)  # as the sample's episode has left it
        claim["setting of the env"] = {name: value for name, value in contents.sums.items() if name in contents.read}
        claim["function for a set or the starts"] = functions
        self._claim = json.loads(json.dumps(claim))
        self._due = 0.0

    def resume(self) -> tuple[Tally, Stop | None]:
        if not self.path.exists():
            return self.empty, None
        claim, tally, stop = read(self.path)
        claim.get("versions", {})["safegym"] = self._claim["versions"]["safegym"]  # the format fixes blocks and seeds
        if changed := [key for key, value in self._claim.items() if claim.get(key, value) != value]:
            raise DataError(
                f"The checkpoint {self.path} is of a run with another {changed[0]}. Delete it, or choose another file."
            )
        return (tally, stop) if self._resumes else (self.empty, None)

    def save(self, tally: Tally, stop: Stop | None, *, now: bool) -> None:
        """Between blocks, it spends at most a twentieth of the time on writing."""
        began = time.monotonic()
        if now or began >= self._due:
            header, arrays = _encode(tally)
            FORMAT.save(self.path, {"claim": self._claim, "stop": stop, **header}, arrays)
            self._due = began + 20 * (time.monotonic() - began)


def _functions(job: Job) -> list[Any]:
    """The user's functions of which a certificate records only the names."""
    assert job.spec is not None
    sets = [part.function for part in job.spec.walk() if isinstance(part, Predicate)]
    return [*sets, job.starts and job.starts.sampler, job.batch.setter, job.view and job.view.state]


def read(path: PathLike) -> tuple[dict[str, Any], Tally, Stop | None]:
    """What the run was, what it has seen, and why it stopped if it has."""
    header, arrays = FORMAT.load(path)
    try:
        return dict(header["claim"]), _decode(header, arrays), header["stop"]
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
    return Tally(
        header["size"],
        header["logging"],
        header["episodes"],
        header["blocks"],
        Counter({tuple(key): count for key, count in header["endings"]}),
        header["digest"],
        tuple(Failure(**story, **under(f"failure{k}/")) for k, story in enumerate(header["failures"])),
        tuple(under("starts/").values()),
        tuple(under("outcomes/").values()),
        tuple(logs),
        tuple(header["counts"]),
    )


def _encode(tally: Tally) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    arrays: dict[str, np.ndarray] = {}
    stories, log = [], tally.log()
    if tally.starts:
        arrays |= {"starts/all": np.concatenate(tally.starts), "outcomes/all": np.concatenate(tally.outcomes)}
    for k, failure in enumerate(tally.failures):
        parts = {name: value for name, value in vars(failure).items() if isinstance(value, np.ndarray)}
        arrays |= {f"failure{k}/{name}": value for name, value in parts.items()}
        stories.append({name: value for name, value in vars(failure).items() if name not in parts})
    if log is not None:
        arrays |= {f"log/{name}": values for name, values in log.columns().items()}
        arrays |= {f"info/{name}": values for name, values in log.info.items()}
    header = {name: getattr(tally, name) for name in ("size", "logging", "episodes", "blocks", "digest", "counts")}
    layouts = [] if log is None else [layout.encode() for layout in (log.layout, log.action_layout) if layout]
    return {**header, "endings": list(tally.endings.items()), "failures": stories, "layouts": layouts}, arrays
