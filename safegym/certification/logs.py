"""A certificate from episodes that the user already has."""

from __future__ import annotations

import hashlib
from dataclasses import replace

import numpy as np

from safegym.certification.certificate import Certificate, Live
from safegym.certification.record import Run, versions
from safegym.certification.running.conclusion import conclude
from safegym.certification.running.plan import Plan
from safegym.certification.running.tally import KEPT_FAILURES, Tally
from safegym.errors import ArgumentError, DataError
from safegym.rollouts import Block, Episodes, Failure, Job, Supervisor
from safegym.rollouts.sources.logged import Bystander, LoggedBatch
from safegym.specs import Outcome, ReachAvoid
from safegym.storage.files import PathLike
from safegym.transitions import Transitions


def certify_log(
    log: Transitions | PathLike,
    spec: ReachAvoid,
    *,
    independent: bool = False,
    threshold: float | None = None,
    confidence: float = 0.95,
) -> Certificate:
    """Bound the success of the one fixed policy that made a log, over the starts that it had.

    No log can show that its episodes are independent, that none was left out for how it went, and that the policy
    did not change or learn from them. ``independent=True`` is the user's word for all three.
    """
    if independent is not True:
        raise ArgumentError(
            "A log gives a certificate only if its episodes are independent, unselected, and of one fixed policy. "
            "If they are, say so: independent=True, or --independent. A training log is not."
        )
    log = Transitions.load(log)
    spec.check(log.layout, log.states[:3])
    episodes = log.episodes()
    if not episodes:
        raise DataError("The log holds no episode from its first step. Give a log of whole episodes.")
    result = _judge(log, episodes, spec)
    count = len(result.outcome)
    plan = Plan.of(threshold, confidence, count, None)
    digest = hashlib.sha256(log.states.tobytes() + log.next_states.tobytes()).hexdigest()
    agent, env = {"kind": "the logged policy", "sha256": None}, {"name": "a log", "id": None, "sha256": digest}
    run = Run(agent, env, spec.encode(), str(spec), None, None, "log", None, count, True, False, versions())
    tally = Tally(log.layout.size, logging=False).plus(Block(0, 0, count), result, count)
    note = "It rests on your statement that the episodes are independent, unselected, and of one fixed policy."
    return replace(conclude(plan, tally, "planned", run, [note]), live=Live(spec, {}))


def _judge(log: Transitions, episodes: list[np.ndarray], spec: ReachAvoid) -> Episodes:
    """An episode whose first steps are missing, or whose last are, is undecided."""
    job = Job(Supervisor(LoggedBatch(log, episodes)), Bystander(), spec, None, 0, "log")
    result, cut = job.run(Block(0, 0, len(episodes))), len(log.partial)
    outcome = result.outcome = np.pad(result.outcome, (0, cut), constant_values=Outcome.UNDECIDED)
    length = result.length = np.pad(result.length, (0, cut))
    result.reason = np.pad(result.reason, (0, cut), constant_values="truncated before the horizon")
    for number in np.flatnonzero(outcome == Outcome.FAILURE)[:KEPT_FAILURES].tolist():
        steps = episodes[number][: length[number]]
        states = np.vstack([log.states[episodes[number][:1]], log.next_states[steps]])
        actions = None if log.actions is None else log.actions[steps]
        result.failures.append(
            Failure(number, len(steps), result.reason[number], states[0], states[-1], states, actions)
        )
    return result
