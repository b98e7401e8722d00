"""From a tally to a certificate: the bounds, the verdict, and what to do if there is none."""

from __future__ import annotations

from safegym.certification.certificate import Certificate
from safegym.certification.result import Ending, TriggerCoverage
from safegym.certification.running.plan import Plan, Stop
from safegym.certification.running.record import RunRecord
from safegym.certification.running.tally import Tally
from safegym.rollouts.job import TIMED_OUT
from safegym.specs import Outcome, Specification

KEPT_MARGINS = 1000
"""The episodes whose margins a certificate holds, which is enough to show their distribution."""


def conclude(
    plan: Plan, tally: Tally, stop: Stop, run: RunRecord, notes: list[str], spec: Specification
) -> Certificate:
    """Compute the bounds and the verdict of a run that has ended.

    Args:
        plan: The threshold, the confidence and the stopping rule.
        tally: The episodes that count.
        stop: Why the run ended, which decides the kind of bound that is valid.
        run: The record of the agent, the env and the seed.
        notes: Warnings from the run. The spec's own, and advice, are added.
        spec: The definition of success.

    Returns:
        A certificate with no estimate.
    """
    lower, upper = plan.bounds(tally.successes, tally.undecided, tally.episodes, stop)
    verdict = plan.verdict(lower, upper)
    if verdict == "certified" and plan.fixed and stop == "interrupted":
        # A user who watched the bounds could otherwise try twice: at a good moment, and again at the planned end.
        verdict = "inconclusive"
    endings = [
        Ending(Outcome(outcome).name.lower(), step, reason, count)
        for (outcome, step, reason), count in sorted(tally.endings.items())
    ]
    counts = tally.clauses
    triggers = [
        TriggerCoverage(clause, condition, counts.fired[index], counts.traced)
        for index, (clause, condition) in enumerate(spec.triggers)
    ]
    advice = _advice(plan, tally, run, endings, stop, verdict == "inconclusive")
    return Certificate(
        verdict=verdict,
        lower=lower,
        upper=upper,
        episodes=tally.episodes,
        successes=tally.successes,
        failures=tally.counts[Outcome.FAILURE],
        undecided=tally.undecided,
        threshold=plan.threshold,
        confidence=plan.confidence,
        stopped=stop,
        run=run,
        digest=tally.digest,
        endings=tuple(endings),
        counterexamples=tally.failures,
        notes=(*spec.notes, *notes, *advice),
        identical=tally.identical,
        failures_by_clause={name: counts.failed[index] for index, name in enumerate(spec.clause_names)},
        triggers=tuple(triggers),
        margins=tally.first_margins(KEPT_MARGINS),
    )


def _advice(
    plan: Plan, tally: Tally, run: RunRecord, endings: list[Ending], stop: Stop, inconclusive: bool
) -> list[str]:
    """What the user can do about undecided episodes, an interruption, or too few episodes for a verdict."""
    notes = []
    undecided = [ending for ending in endings if ending.outcome == "undecided"]
    reasons = {ending.reason.split()[0] for ending in undecided}
    if "terminated" in reasons:
        choices = (
            '"success", "failure" or "end" in Spec' if "formula" in run.spec else '"success" or "failure" in ReachAvoid'
        )
        notes.append(
            "Episodes that terminated safely before the horizon are undecided. Say what a termination means: "
            f"on_termination={choices}, or --on-termination."
        )
    if "truncated" in reasons:
        steps = {ending.step for ending in undecided if ending.reason.startswith("truncated")}
        notes.append(f"Episodes that were cut short before the horizon are undecided. {_truncation_advice(run, steps)}")
    if any(ending.reason == TIMED_OUT for ending in undecided):
        notes.append("Episodes that timed out are undecided. Raise episode_timeout, or find where they hang.")
    if stop == "interrupted":
        notes.append("The run was interrupted. The bounds hold for the episodes that it had finished.")
        if plan.fixed and inconclusive:
            notes.append("With a fixed number of episodes, only the whole run can certify.")
    elif inconclusive and not reasons:
        notes.append(_sample_size_advice(plan, tally))
    return notes


def _truncation_advice(run: RunRecord, steps: set[int]) -> str:
    """The remedy depends on what cut the episodes short, at these steps."""
    if run.stream == "log":
        return "Shorten the horizon, or log longer episodes."
    wrapper_stacks = [run.env.get("layers", []), *run.env.get("sub_envs", [])]
    limits = {f"TimeLimit(max_episode_steps={step})" for step in steps}
    if not any(limits.intersection(stack) for stack in wrapper_stacks):
        return (
            f"The environment or one of its wrappers truncates them by itself, at step {min(steps)} at the earliest. "
            "Shorten the horizon, or change the argument that sets their length, as with env_kwargs=."
        )
    if run.env["name"].startswith("<") or "sub_envs" in run.env:
        return "Shorten the horizon, or raise the environment's time limit; certify lifts it when it is given an id."
    return "Shorten the horizon, or raise the time limit that max_episode_steps or a TimeLimit wrapper sets."


def _sample_size_advice(plan: Plan, tally: Tally) -> str:
    option = "episodes" if plan.fixed else "max_episodes"
    rate = tally.successes / tally.episodes
    needed = plan.episodes_to_decide(rate)
    digits = max(len(str(tally.episodes)), 3)  # enough to show one failure
    observed = f"the observed success rate of {rate:.{digits}g}"
    if needed is None:
        return f"No number of episodes would decide at {observed}, which is too near the threshold. Change either."
    verdict = "certify" if plan.threshold is not None and rate > plan.threshold else "refute"
    return f"Raise {option}. At {observed}, it would take about {needed:,} episodes to {verdict}."
