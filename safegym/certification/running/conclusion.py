"""From a tally to a certificate: the bounds, the verdict, and what to do if there is none."""

from __future__ import annotations

from safegym.certification.certificate import Certificate, Ending
from safegym.certification.record import Run
from safegym.certification.running.plan import Plan, Stop
from safegym.certification.running.tally import Tally
from safegym.specs import Outcome


def conclude(plan: Plan, tally: Tally, stop: Stop, run: Run, notes: list[str]) -> Certificate:
    lower, upper = plan.bounds(tally.successes, tally.undecided, tally.episodes, stop)
    verdict, failures = plan.verdict(lower, upper), tally.counts[Outcome.FAILURE]
    if verdict == "certified" and plan.fixed and stop == "interrupted":
        verdict = "inconclusive"  # or whoever watches the bounds would get a second chance at the verdict
    endings = [
        Ending(Outcome(kind).name.lower(), step, why, n) for (kind, step, why), n in sorted(tally.endings.items())
    ]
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
        notes=(*notes, *_advice(plan, endings, stop, verdict == "inconclusive")),
    )


def _advice(plan: Plan, endings: list[Ending], stop: Stop, inconclusive: bool) -> list[str]:
    notes = []
    reasons = {ending.reason.split()[0] for ending in endings if ending.outcome == "undecided"}
    if "terminated" in reasons:
        notes.append(
            "Episodes that terminated safely before the horizon are undecided. Say what a termination means: "
            'on_termination="success" or "failure" in ReachAvoid, or --on-termination.'
        )
    if "truncated" in reasons:
        notes.append(
            "Episodes that were cut short before the horizon are undecided. Shorten the horizon, or raise the "
            "environment's time limit; certify lifts it by itself when it is given an id."
        )
    if stop == "interrupted":
        notes.append("The run was interrupted. The bounds hold for the episodes that it had finished.")
        notes += ["With a fixed number of episodes, only the whole run can certify."] * (plan.fixed and inconclusive)
    elif inconclusive and not reasons:
        option = "episodes" if plan.fixed else "max_episodes"
        notes.append(
            f"Raise {option}. Even with no failure, this threshold takes {plan.clean_run():,} episodes or more."
        )
    return notes
