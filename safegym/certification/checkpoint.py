"""A tally on disk, so that a run that was killed goes on to the same result."""

from __future__ import annotations

import json
import time
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from safegym.certification.plan import Plan, Stop
from safegym.certification.record import Run
from safegym.certification.tally import Tally
from safegym.errors import DataError
from safegym.frames import Layout
from safegym.rollouts import Failure
from safegym.storage.archive import Format
from safegym.storage.files import PathLike, writable
from safegym.transitions import Transitions

FORMAT = Format("safegym checkpoint", 1)


class Checkpoint:
    def __init__(self, path: PathLike, run: Run, plan: Plan, empty: Tally, *, viewed: bool) -> None:
        self.path, self.empty = writable(path), empty
        claim = {**asdict(run), **asdict(plan), "agent": run.agent["sha256"], "estimate": [empty.logging, viewed]}
        self._claim = json.loads(json.dumps(claim))
        self._due = 0.0

    def resume(self) -> tuple[Tally, Stop | None]:
        if not self.path.exists():
            return self.empty, None
        header, arrays = FORMAT.load(self.path)
        try:
            changed = [key for key, value in self._claim.items() if header["claim"][key] != value]
            if changed or self._claim["agent"] is None or not self._claim["repeatable"]:
                why = (
                    f"with another {changed[0]}" if changed else "whose agent or episodes cannot be matched to this one"
                )
                raise DataError(f"The checkpoint {self.path} is of a run {why}. Delete it, or choose another file.")
            return self._decode(header, arrays), header["stop"]
        except (KeyError, TypeError) as error:
            raise DataError(f"The checkpoint {self.path} is damaged ({error!r}). Delete it and run again.") from error

    def save(self, tally: Tally, stop: Stop | None, *, now: bool) -> None:
        """Between blocks, it spends at most a twentieth of the time on writing."""
        began = time.monotonic()
        if now or began >= self._due:
            header, arrays = _encode(tally)
            FORMAT.save(self.path, {"claim": self._claim, "stop": stop, **header}, arrays)
            self._due = began + 20 * (time.monotonic() - began)

    def _decode(self, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Tally:
        def under(prefix: str) -> dict[str, Any]:
            return {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}

        logs = []
        if header["layouts"]:
            layout, action_layout = map(Layout.decode, header["layouts"])
            logs = [
                Transitions.from_columns(under("log/"), info=under("info/"), layout=layout, action_layout=action_layout)
            ]
        return Tally(
            self.empty.size,
            self.empty.logging,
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
    arrays, stories, log = {}, [], tally.log()
    if tally.starts:
        arrays |= {"starts/all": np.concatenate(tally.starts), "outcomes/all": np.concatenate(tally.outcomes)}
    for k, failure in enumerate(tally.failures):
        parts = {name: value for name, value in vars(failure).items() if isinstance(value, np.ndarray)}
        arrays |= {f"failure{k}/{name}": value for name, value in parts.items()}
        stories.append({name: value for name, value in vars(failure).items() if name not in parts})
    if log is not None:
        arrays |= {f"log/{name}": values for name, values in log.columns().items()}
        arrays |= {f"info/{name}": values for name, values in log.info.items()}
    header = {name: getattr(tally, name) for name in ("episodes", "blocks", "digest", "counts")}
    layouts = [] if log is None else [layout.encode() for layout in (log.layout, log.action_layout) if layout]
    return {**header, "endings": list(tally.endings.items()), "failures": stories, "layouts": layouts}, arrays
