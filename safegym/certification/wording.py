"""A certificate in words, for the terminal and the report."""

from __future__ import annotations

from collections import Counter

from safegym.certification.envelopes.envelope import Envelope
from safegym.certification.estimate import Estimate
from safegym.certification.result import CertificateData
from safegym.certification.rounding import at_least, at_most, percent
from safegym.certification.running.record import RunRecord
from safegym.frames import state_text
from safegym.rollouts.operating.conditions import condition_lines
from safegym.rollouts.recording import parameters_text

_CAUSES_SHOWN = 4
_RISKIEST_SHOWN = 3
_LEAST_UNKNOWN_SHOWN = 0.005
_MODES = {True: " (deterministic)", False: " (stochastic)", None: ""}


def headline(cert: CertificateData) -> str:
    """The verdict as a sentence, with a warning if all the episodes were identical."""
    same = f" All {cert.episodes:,} episodes were the same episode." if cert.identical else ""
    return _verdict(cert) + same


def _verdict(cert: CertificateData) -> str:
    level = f"with {percent(cert.confidence)} confidence"
    threshold = cert.threshold
    if cert.verdict == "certified":
        return f"CERTIFIED: {level}, the agent succeeds with probability at least {threshold}."
    if cert.verdict == "refuted":
        return f"REFUTED: {level}, the agent succeeds with probability below {threshold}."
    if cert.verdict == "inconclusive":
        return f"INCONCLUSIVE: {cert.episodes:,} episodes do not settle whether success is at least {threshold}."
    return f"{level.capitalize()}, the agent succeeds with probability at least {at_least(cert.lower)}."


def starts_text(cert: CertificateData) -> str:
    """The start distribution as a phrase, such as ``one of 50 given states``."""
    match cert.run.starts:
        case {"states": [state]}:
            return state_text(state)
        case {"states": states}:
            return f"one of {len(states):,} given states"
        case {"count": count}:
            return f"one of {count:,} given states"
        case {"box": [low, high]}:
            return f"uniform from {state_text(low)} to {state_text(high)}"
        case {"sampler": name}:
            return f"drawn by the function {name}"
    return "the environment's own"


def env_lines(cert: CertificateData) -> list[str]:
    """The environment with its arguments and every wrapper, and then each kind of sub-env."""
    env = cert.run.env
    layers = env.get("layers")
    if layers is None:  # a log, or version 1 of the format
        arguments = ", ".join(f"{key}={value}" for key, value in env.get("kwargs", {}).items())
        base = f"{env['name']}({arguments})" if arguments else env["name"]
        layers = [base, *(name for name, _ in env.get("wrappers", []))]
    return [_wrapped(layers), *(f"over {_wrapped(sub_env)}" for sub_env in env.get("sub_envs", []))]


def _wrapped(layers: list[str]) -> str:
    base, *wrappers = layers
    return f"{base}, wrapped in {', '.join(wrappers)}" if wrappers else base


def under_lines(run: RunRecord) -> list[str]:
    """Each operating condition, and what a claim under a varied one means."""
    lines = condition_lines(run.conditions)
    distributions = (run.conditions or {}).get("vary", {}).values()
    if any(len(each.get("values", ())) != 1 for each in distributions):
        lines.append("the claim is about the average over these draws, not about each value")
    return lines


def counts_text(cert: CertificateData) -> str:
    """The outcomes as a phrase, such as ``990 succeeded, 8 failed, 2 undecided``."""
    undecided = f", {cert.undecided:,} undecided" if cert.undecided else ""
    return f"{cert.successes:,} succeeded, {cert.failures:,} failed{undecided}"


def describe(cert: CertificateData, envelope: Envelope | None) -> str:
    """The text that printing a certificate shows.

    Args:
        cert: The certificate.
        envelope: Its envelope, if that has been computed.

    Returns:
        The headline, and below it a labelled line for each fact.
    """
    run = cert.run
    lower = at_least(cert.lower, cert.threshold)
    upper = at_most(cert.upper, cert.threshold)
    seed = "" if run.seed is None else f", seed {run.seed}"
    rows = [
        ("Success", run.claim),
        ("Agent", f"{run.agent_name}{_MODES[run.deterministic]} on {run.env['name']}{seed}"),
        *_labelled_rows("Env", env_lines(cert) if run.stream != "log" else []),
        ("Starts", starts_text(cert)),
        *_labelled_rows("Under", under_lines(run)),
        ("Bounds", f"{lower} to {upper} ({cert.method}, each one-sided at {percent(cert.confidence)})"),
        ("Episodes", f"{cert.episodes:,}: {counts_text(cert)}"),
    ]
    reasons: Counter[str] = Counter()
    for ending in cert.endings:
        if ending.outcome != "success":
            reasons[ending.reason] += ending.count
    rows += _labelled_rows("Causes", [f"{count:,} x {reason}" for reason, count in reasons.most_common(_CAUSES_SHOWN)])
    rows += _clause_rows(cert)
    if cert.exact is not None:
        low, high = (f"{value:.8f}" for value in cert.exact)
        rows.append(("Exact", (low if low == high else f"{low} to {high}") + ", from the environment's table"))
    rows += _estimate_rows(cert)
    if envelope is not None:
        rows.append(("Envelope", str(envelope)))
    rows += [("Note", note) for note in cert.notes]
    return "\n".join([headline(cert), *(f"  {label:<9} {text}" for label, text in rows)])


def untested_lines(cert: CertificateData) -> list[str]:
    """A warning for each ``implies`` whose condition never held, so that it passed vacuously."""
    has_named_clauses = isinstance(cert.run.spec.get("formula"), dict)
    lines = []
    for trigger in cert.untested:
        prefix = f"{trigger.clause}: " if has_named_clauses else ""
        lines.append(
            f"{prefix}`{trigger.condition}` held at no step of {trigger.examined:,} episodes, so "
            "what it implies is untested and passes vacuously"
        )
    return lines


def _clause_rows(cert: CertificateData) -> list[tuple[str, str]]:
    rows = []
    if isinstance(cert.run.spec.get("formula"), dict):
        rows += _labelled_rows(
            "Clauses", [f"{name}: {count:,} failed" for name, count in cert.failures_by_clause.items()]
        )
    if cert.counterexamples and (violation := cert.counterexamples[0].violation) is not None:
        rows.append(("First", f"episode {cert.counterexamples[0].episode} failed {violation.clause}: {violation}"))
    return rows + _labelled_rows("Untested", untested_lines(cert))


def _estimate_rows(cert: CertificateData) -> list[tuple[str, str]]:
    estimate = cert.estimate
    if estimate is None:
        return [("Estimate", f"skipped. {cert.skipped}")] if cert.skipped else []
    if not estimate.answers:
        return [("Estimate", f"none: {estimate.unknown:.0%} of the probability leaves what the episodes cover")]
    text = f"{estimate.mean:.3f} over the starts seen ({estimate.low:.3f} to {estimate.high:.3f}), by the embedding"
    if estimate.unknown >= _LEAST_UNKNOWN_SHOWN:
        text += f"; {estimate.unknown:.1%} is unknown"
    check = _held_out_text(estimate)
    separators = [str(separator) for separator in estimate.separators]
    starts = [
        f"{each.estimate:.3f} from {start_text(cert, each.state)}" for each in estimate.riskiest[:_RISKIEST_SHOWN]
    ]
    return [("Estimate", text), ("", check), *_labelled_rows("Why", separators), *_labelled_rows("Riskiest", starts)]


def start_text(cert: CertificateData, row: list[float]) -> str:
    """A row of the safety map's inputs: a start, and then the varied parameters by name."""
    names = cert.run.varied
    if not names:
        return state_text(row)
    parameters = dict(zip(names, row[-len(names) :], strict=True))
    return f"{state_text(row[: -len(names)])} with {parameters_text(parameters)}"


def _held_out_text(estimate: Estimate) -> str:
    if not estimate.calibration:
        return "too few episodes to check it on held-out ones"
    if not estimate.agrees:
        return "map and held-out episodes DISAGREE: trust the bounds, not the map. The observation may hide some state."
    count = sum(each.episodes for each in estimate.calibration)
    text = f"map and {count:,} held-out episodes agree"
    if estimate.skill is not None:
        text += f"; it explains {max(estimate.skill, 0):.0%} of the variance of their outcomes"
    return text


def _labelled_rows(label: str, lines: list[str]) -> list[tuple[str, str]]:
    """A row for each line, of which only the first carries the label."""
    return [("" if k else label, line) for k, line in enumerate(lines)]
