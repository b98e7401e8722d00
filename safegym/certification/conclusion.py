"""From a tally to a certificate: the bounds, the verdict, and what to do if there is none."""

from __future__ import annotations

from safegym.certification.certificate import Certificate, Ending, Trigger
from safegym.certification.running.plan import Plan, Stop
from safegym.certification.running.record import Run
from safegym.certification.running.tally import Tally
from safegym.rollouts.job import TIMED_OUT
from safegym.specs import Outcome, Specification

KEPT_MARGINS = 1000
"""The episodes whose margins a certificate holds, which is enough to show their distribution."""


def conclude(plan: Plan, tally: Tally, stop: Stop, run: Run, notes: list[str], spec: Specification) -> Certificate:
    lower, upper = plan.bounds(tally.successes, tally.undecided, tally.episodes, stop)
    verdict, failures = plan.verdict(lower, upper), tally.counts[Outcome.FAILURE]
    if verdict == "certified" and plan.fixed and stop == "interrupted":
        verdict = "inconclusive"  # or whoever watches the bounds would get a second chance at the verdict
    endings = [
        Ending(Outcome(kind).name.lower(), step, why, n) for (kind, step, why), n in sorted(tally.endings.items())
    ]
    counts = tally.clauses
    triggers = [Trigger(clause, text, counts.fired[k], counts.traced) for k, (clause, text) in enumerate(spec.triggers)]
    return Certificate(
        verdict,
        lower,
        upper,
        tally.episodes,
        tally.successes,
        failures,
        tally.undecided,
        plan.threshold,
        plan.confidence,
        stop,
        run,
        tally.digest,
        tuple(endings),
        tally.failures,
        notes=(*spec.notes, *notes, *_advice(plan, tally, run, endings, stop, verdict == "inconclusive")),
        identical=tally.identical,
        failures_by_clause={name: counts.failed[k] for k, name in enumerate(spec.clause_names)},
        triggers=tuple(triggers),
        margins=tally.first_margins(KEPT_MARGINS),
    )


def _advice(plan: Plan, tally: Tally, run: Run, endings: list[Ending], stop: Stop, inconclusive: bool) -> list[str]:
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
        notes.append(f"Episodes that were cut short before the horizon are undecided. {_on_truncation(run, steps)}")
    if any(ending.reason == TIMED_OUT for ending in undecided):
        notes.append("Episodes that timed out are undecided. Raise episode_timeout, or find where they hang.")
    if stop == "interrupted":
        notes.append("The run was interrupted. The bounds hold for the episodes that it had finished.")
        notes += ["With a fixed number of episodes, only the whole run can certify."] * (plan.fixed and inconclusive)
    elif inconclusive and not reasons:
        notes.append(_on_more_episodes(plan, tally))
    return notes


def _on_truncation(run: Run, steps: set[int]) -> str:
    """The remedy depends on what cut the episodes short, at these steps."""
    if run.stream == "log":
        return "Shorten the horizon, or log longer episodes."
    chains = [run.env.get("layers", []), *run.env.get("sub_envs", [])]
    limits = {f"TimeLimit(max_episode_steps={step})" for step in steps}
    if not any(limits.intersection(chain) for chain in chains):
        return (
            f"The environment or one of its wrappers truncates them by itself, at step {min(steps)} at the earliest. "
            "Shorten the horizon, or change the argument that sets their length, as with env_kwargs=."
        )
    if run.env["name"].startswith("<") or "sub_envs" in run.env:
        return "Shorten the horizon, or raise the environment's time limit; certify lifts it when it is given an id."
    return "Shorten the horizon, or raise the time limit that max_episode_steps or a TimeLimit wrapper sets."


def _on_more_episodes(plan: Plan, tally: Tally) -> str:
    option = "episodes" if plan.fixed else "max_episodes"
    rate = tally.successes / tally.episodes
    needed = plan.episodes_to_decide(rate)
    observed = f"the observed success rate of {rate:.{max(len(str(tally.episodes)), 3)}g}"
    if needed is None:
        return f"No number of episodes would decide at {observed}, which is too near the threshold. Change either."
    verdict = "certify" if plan.threshold is not None and rate > plan.threshold else "refute"
    return f"Raise {option}. At {observed}, it would take about {needed:,} episodes to {verdict}."
