"""A certificate from episodes that the user already has."""

from __future__ import annotations

import hashlib
from dataclasses import replace

import numpy as np

from safegym.certification.certificate import Certificate
from safegym.certification.conclusion import conclude
from safegym.certification.result import Live
from safegym.certification.running.plan import Plan
from safegym.certification.running.record import RunRecord, versions
from safegym.certification.running.tally import KEPT_FAILURES, Tally
from safegym.errors import ArgumentError, DataError
from safegym.frames import Frame, InfoColumns
from safegym.rollouts import Block, Episodes, Failure, Job, Supervisor
from safegym.rollouts.sources.logged import LoggedBatch, NoActionPolicy
from safegym.specs import Outcome, Specification
from safegym.storage.files import PathLike
from safegym.transitions import Transitions


def certify_log(
    log: Transitions | PathLike,
    spec: Specification,
    *,
    independent: bool = False,
    threshold: float | None = None,
    confidence: float = 0.95,
) -> Certificate:
    """Bound the success of the one fixed policy that made a log, over the starts that it had.

    No log can show that its episodes are independent, that none was left out for how it went, and that the policy
    did not change or learn from them. ``independent=True`` is the user's word for all three.

    Args:
        log: The transitions, or a file of them.
        spec: What success means: a ``ReachAvoid`` or a ``Spec``.
        independent: Must be ``True``.
        threshold: The probability to certify or refute.
        confidence: The probability that each bound holds.

    Returns:
        Clopper-Pearson bounds over the log's episodes. Those that the log cuts short count as undecided.

    Raises:
        ArgumentError: If ``independent`` is not ``True``, or the threshold or the confidence is out of range.
        DataError: If the log cannot be read, or holds no episode from its first step.
        SpecError: If the spec does not fit the log.
    """
    if independent is not True:
        raise ArgumentError(
            "A log gives a certificate only if its episodes are independent, unselected, and of one fixed policy. "
            "If they are, say so: independent=True, or --independent. A training log is not."
        )
    log = Transitions.load(log)
    spec.check(log.layout, log.states[:3], log.action_layout)
    episodes = log.episodes()
    if not episodes:
        raise DataError("The log holds no episode from its first step. Give a log of whole episodes.")
    result = _judge(log, episodes, spec)
    count = len(result.outcome)
    plan = Plan.of(threshold, confidence, count, None)
    digest = hashlib.sha256(log.states.tobytes() + log.next_states.tobytes()).hexdigest()
    run = RunRecord(
        agent={"kind": "the logged policy", "sha256": None},
        env={"name": "a log", "id": None, "sha256": digest},
        spec=spec.encode(),
        claim=str(spec),
        starts=None,
        seed=None,
        stream="log",
        deterministic=None,
        planned=count,
        fixed=True,
        repeatable=False,
        versions=versions(),
    )
    tally = Tally(log.layout.size, logging=False).plus(Block(0, 0, count), result, count)
    note = "It rests on your statement that the episodes are independent, unselected, and of one fixed policy."
    return replace(conclude(plan, tally, "planned", run, [note, *log.notes], spec), live=Live(spec, {}))


def _judge(log: Transitions, episodes: list[np.ndarray], spec: Specification) -> Episodes:
    """Apply the spec to each episode, which is given as the indices of its rows.

    An episode whose first steps are missing, or whose last are, is undecided. One with gaps counts once.
    """
    played = _play(log, episodes, spec)
    _undecide_missing_info(log, episodes, spec, played)
    count = len(episodes)
    result = Episodes.blank(count + len(log.partial) - len(log.continued), spec)
    result.outcome[:] = Outcome.UNDECIDED
    result.reason[:] = "truncated before the horizon"
    result.returns = np.full(len(result.outcome), np.nan)
    for name in ("outcome", "length", "reason", "returns"):
        getattr(result, name)[:count] = getattr(played, name)
    result.findings.put(0, played.findings)
    violations = {failure.episode: failure.violation for failure in played.failures}
    for number in np.flatnonzero(result.outcome == Outcome.FAILURE)[:KEPT_FAILURES].tolist():
        steps = episodes[number][: result.length[number]]
        states = np.vstack([log.states[episodes[number][:1]], log.next_states[steps]])
        actions = None if log.actions is None else log.actions[steps]
        failure = Failure(
            episode=number,
            step=len(steps),
            reason=result.reason[number],
            start=states[0],
            end=states[-1],
            states=states,
            actions=actions,
            violation=violations.get(number),
        )
        result.failures.append(failure)
    return result


def _play(log: Transitions, episodes: list[np.ndarray], spec: Specification) -> Episodes:
    """Feed the log through the episode loop as if it were an env, so that it is judged as live episodes are."""
    job = Job(Supervisor(_WithStartInfo(log, episodes)), NoActionPolicy(), spec, None, 0, "log")
    return job.run(Block(0, 0, len(episodes), failures=KEPT_FAILURES, keep_starts=True))


def _undecide_missing_info(log: Transitions, episodes: list[np.ndarray], spec: Specification, result: Episodes) -> None:
    """Make undecided each episode that failed only because the file lacks its info after the last step.

    Such a value is NaN, which fails every test. So these episodes are judged again, with each test on a NaN passed.
    """
    if not log.info_before or "info" not in spec.reads:
        return
    unknown = np.zeros(len(log), bool)
    for key in log.info_before.keys() & log.info.keys():
        unknown |= np.isnan(log.info[key].reshape(len(log), -1)).any(axis=1)
    failed = np.flatnonzero((result.outcome == Outcome.FAILURE) & (result.length > 0))
    failing_rows = np.array([episodes[number][result.length[number] - 1] for number in failed], int)
    doubtful = failed[unknown[failing_rows]]
    if not len(doubtful):
        return
    optimistic_result = _play(log, [episodes[number] for number in doubtful], spec.optimistic())
    undecidable = doubtful[optimistic_result.outcome != Outcome.FAILURE]
    result.outcome[undecidable] = Outcome.UNDECIDED
    result.reason[undecidable] = "the log lacks the info after the last step"
    result.findings.margin[undecidable] = np.nan
    result.findings.failed[undecidable] = False


class _WithStartInfo(LoggedBatch):
    """Info that was recorded before each step is known at x_0 too, as a reset's info is."""

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        frame = super().reset(seeds, starts)
        if self.log.info_before:
            frame.info = InfoColumns(self.log.info_before, self.leaving(slice(None), 0), typed=True)
        return frame
