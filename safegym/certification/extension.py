"""More episodes for the map and the envelope of a run that stopped after a few. The verdict never sees them."""

from __future__ import annotations

import time
from contextlib import closing
from dataclasses import replace
from typing import Any

from safegym.certification.estimating import evidence_of, with_estimate
from safegym.certification.result import AnyCertificate
from safegym.certification.running.plan import Plan
from safegym.certification.running.playing import play
from safegym.certification.running.tally import Tally
from safegym.errors import SafeGymError
from safegym.rollouts import prepare
from safegym.rollouts.progress import Progress

EPISODES = 4000
SECONDS = 10.0
"""The further episodes end at ``EPISODES`` or after this time, whichever comes first."""


def extend(cert: AnyCertificate) -> AnyCertificate:
    """Run further episodes, from a seed stream of their own, and fit the safety map to them.

    Args:
        cert: A live certificate that has evidence.

    Returns:
        A copy with the same verdict and bounds, and the new map. It is ``cert`` itself if the agent or the env has
        changed or cannot run, or if no more episodes finished than it already has.
    """
    live = cert.live
    assert live is not None and live.evidence is not None
    deadline = time.monotonic() + SECONDS
    options: dict[str, Any] = {
        "seed": cert.run.seed,
        "purpose": f"{cert.run.stream}, more",
        "schedule": cert.run.schedule,
        "state": live.view and live.view.state,
    }
    try:
        setup = prepare(spec=live.spec, **live.arguments, **options)
        with closing(setup.job):
            same_agent = setup.policy.describe()["sha256"] == cert.run.agent["sha256"]
            if not same_agent or setup.env_record()["sha256"] != cert.run.env["sha256"]:
                return cert  # the user has changed one of them since
            empty = Tally(live.evidence.layout.size, logging=True)
            plan = Plan(None, cert.confidence, EPISODES, fixed=True)
            tally = play(setup.job, plan, empty, Progress(False), n_jobs=1, deadline=deadline).tally
    except SafeGymError:  # such as an env that the user has closed
        return cert
    if tally.episodes <= cert.episodes:
        return cert
    further = live._replace(evidence=evidence_of(setup, tally), details=tally.details, is_extension=True)
    return with_estimate(replace(cert, live=further, skipped=None))
