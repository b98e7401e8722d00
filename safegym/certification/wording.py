"""A certificate in words. Bounds are rounded outwards, so that what is printed still holds."""

from __future__ import annotations

import math
from collections import Counter
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import TYPE_CHECKING

from safegym.frames import state_text

if TYPE_CHECKING:
    from safegym.certification.certificate import Certificate
    from safegym.certification.estimate import Estimate


def at_least(bound: float, threshold: float | None = None) -> str:
    return _rounded(bound, threshold, ROUND_FLOOR)


def at_most(bound: float, threshold: float | None = None) -> str:
    return _rounded(bound, threshold, ROUND_CEILING)


def _rounded(bound: float, threshold: float | None, direction: str) -> str:
    """With enough digits to tell the bound from 1 and from the threshold."""
    gaps = [gap for gap in (1 - bound, 10 * abs(bound - (threshold or 1))) if gap > 0]
    digits = min(max([4, *(1 - math.floor(math.log10(gap)) for gap in gaps)]), 12)
    return f"{Decimal(bound).quantize(Decimal(10) ** -digits, direction):f}"


def percent(share: float) -> str:
    return f"{100 * share:.10g}%"


def headline(cert: Certificate) -> str:
    """The verdict in plain words."""
    same = f" All {cert.episodes:,} episodes were the same episode." if cert.identical else ""
    return _verdict(cert) + same


def _verdict(cert: Certificate) -> str:
    level, threshold = f"with {percent(cert.confidence)} confidence", cert.threshold
    if cert.verdict == "certified":
        return f"CERTIFIED: {level}, the agent succeeds with probability at least {threshold}."
    if cert.verdict == "refuted":
        return f"REFUTED: {level}, the agent succeeds with probability below {threshold}."
    if cert.verdict == "inconclusive":
        return f"INCONCLUSIVE: {cert.episodes:,} episodes do not settle whether success is at least {threshold}."
    return f"{level.capitalize()}, the agent succeeds with probability at least {at_least(cert.lower)}."


def starts_text(cert: Certificate) -> str:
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


def env_lines(cert: Certificate) -> list[str]:
    """The environment with its arguments and every wrapper, and then each kind of sub-env."""
    env = cert.run.env
    layers = env.get("layers")
    if layers is None:  # a log, or version 1 of the format
        arguments = ", ".join(f"{key}={value}" for key, value in env.get("kwargs", {}).items())
        layers = [env["name"] + f"({arguments})" * bool(arguments), *(name for name, _ in env.get("wrappers", []))]
    return [_wrapped(layers), *(f"over {_wrapped(sub_env)}" for sub_env in env.get("sub_envs", []))]


def _wrapped(layers: list[str]) -> str:
    base, *wrappers = layers
    return f"{base}, wrapped in {', '.join(wrappers)}" if wrappers else base


def counts_text(cert: Certificate) -> str:
    undecided = f", {cert.undecided:,} undecided" * bool(cert.undecided)
    return f"{cert.successes:,} succeeded, {cert.failures:,} failed{undecided}"


def describe(cert: Certificate) -> str:
    run, bounds = cert.run, (at_least(cert.lower, cert.threshold), at_most(cert.upper, cert.threshold))
    mode = {True: " (deterministic)", False: " (stochastic)", None: ""}[run.deterministic]
    rows = [
        ("Success", run.claim),
        (
            "Agent",
            f"{run.agent_name}{mode} on {run.env['name']}" + (f", seed {run.seed}" if run.seed is not None else ""),
        ),
        *_listed("Env", env_lines(cert) if run.stream != "log" else []),
        ("Starts", starts_text(cert)),
        ("Bounds", f"{bounds[0]} to {bounds[1]} ({cert.method}, each one-sided at {percent(cert.confidence)})"),
        ("Episodes", f"{cert.episodes:,}: {counts_text(cert)}"),
    ]
    reasons: Counter[str] = Counter()
    for ending in cert.endings:
        reasons[ending.reason] += ending.count * (ending.outcome != "success")
    rows += _listed("Causes", [f"{count:,} x {reason}" for reason, count in (+reasons).most_common(4)])
    rows += _clause_rows(cert)
    if cert.exact is not None:
        low, high = (f"{value:.8f}" for value in cert.exact)
        rows.append(("Exact", (low if low == high else f"{low} to {high}") + ", from the environment's table"))
    rows += _estimate_rows(cert)
    if "envelope" in vars(cert):
        rows.append(("Envelope", str(cert.envelope)))
    rows += [("Note", note) for note in cert.notes]
    return "\n".join([headline(cert), *(f"  {label:<9} {text}" for label, text in rows)])


def untested_lines(cert: Certificate) -> list[str]:
    """A line for each trigger that no step fired."""
    is_named = isinstance(cert.run.spec.get("formula"), dict)
    return [
        f"{f'{trigger.clause}: ' * is_named}`{trigger.condition}` held at no step of {trigger.examined:,} episodes, so "
        "what it implies is untested and passes vacuously"
        for trigger in cert.untested
    ]


def _clause_rows(cert: Certificate) -> list[tuple[str, str]]:
    rows = []
    if isinstance(cert.run.spec.get("formula"), dict):
        rows += _listed("Clauses", [f"{name}: {count:,} failed" for name, count in cert.failures_by_clause.items()])
    if cert.counterexamples and (violation := cert.counterexamples[0].violation) is not None:
        rows.append(("First", f"episode {cert.counterexamples[0].episode} failed {violation.clause}: {violation}"))
    return rows + _listed("Untested", untested_lines(cert))


def _estimate_rows(cert: Certificate) -> list[tuple[str, str]]:
    estimate = cert.estimate
    if estimate is None:
        return [("Estimate", f"skipped. {cert.skipped}")] if cert.skipped else []
    if not estimate.answers:
        return [("Estimate", f"none: {estimate.unknown:.0%} of the probability leaves what the episodes cover")]
    text = f"{estimate.mean:.3f} over the starts seen ({estimate.low:.3f} to {estimate.high:.3f}), by the embedding"
    text += f"; {estimate.unknown:.1%} is unknown" * (estimate.unknown >= 0.005)
    check = _held_out_text(estimate)
    separators = [str(separator) for separator in estimate.separators]
    starts = [f"{start.estimate:.3f} from {state_text(start.state)}" for start in estimate.riskiest[:3]]
    return [("Estimate", text), ("", check), *_listed("Why", separators), *_listed("Riskiest", starts)]


def _held_out_text(estimate: Estimate) -> str:
    if not estimate.calibration:
        return "too few episodes to check it on held-out ones"
    if not estimate.agrees:
        return "map and held-out episodes DISAGREE: trust the bounds, not the map. The observation may hide some state."
    count = sum(each.episodes for each in estimate.calibration)
    skill = (
        ""
        if estimate.skill is None
        else f"; it explains {max(estimate.skill, 0):.0%} of the variance of their outcomes"
    )
    return f"map and {count:,} held-out episodes agree{skill}"


def _listed(label: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if k else label, line) for k, line in enumerate(lines)]
