"""Public models beside Storm: python -m benchmarks.qvbs FOLDER [--cache FOLDER] [--max-states N] [--families ...]

FOLDER is ``benchmarks`` in a checkout of the Quantitative Verification Benchmark Set (ahartmanns/qcomp).
"""

from __future__ import annotations

import argparse
import copy
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import stormpy

from benchmarks.qvbs_models import MIN_STATES, Question, families, questions
from benchmarks.tabular import capped, load_compiled_loops, timed
from safegym import tabular

REPEAT_FOR = 0.3
"""Seconds. A solver's time is the least of the runs that begin within them."""


class Timing(NamedTuple):
    """One question's result."""

    states: int
    ours: float
    storm: float
    is_capped: bool
    off_by: float


def ours(question: Question) -> float:
    """The value at the start. Each run gets its own copy of the model, so that nothing is cached between runs."""
    mdp = copy.copy(question.mdp)
    if question.kind == "chain":
        values = tabular.safety_function(mdp)
    elif question.kind == "min":
        values = tabular.safest_policy(mdp).risk
    else:
        values = tabular.reach_avoid(mdp).probability
    return values[question.model.initial_states[0]]


def storm(question: Question) -> float:
    """With the default settings, which are sound. It solves for all states, as we do, but returns no policy."""
    return stormpy.model_checking(question.model, question.formula).get_value(question.model.initial_states[0])


def measure(question: Question, cap: float) -> Timing:
    seconds, value = timed(partial(ours, question), REPEAT_FOR)
    result = capped(lambda: partial(storm, question), cap, REPEAT_FOR)
    off_by = abs(value - question.published)
    return Timing(question.mdp.n_states, seconds, result[0] if result else cap, result is None, off_by)


def summarize(title: str, by_family: dict[str, list[Timing]]) -> None:
    ratios = [[each.storm / each.ours for each in timings] for timings in by_family.values() if timings]
    if every := [ratio for family in ratios for ratio in family]:
        print(
            f"{title}: {len(every)} questions, geometric mean {geometric_mean(every):.2f} "
            f"({geometric_mean(map(geometric_mean, ratios)):.2f} with equal weight on each family), "
            f"least {min(every):.2f}, slower on {sum(ratio < 1 for ratio in every)}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "qvbs-built"), help="built models")
    parser.add_argument("--max-states", type=float, default=1e7)
    parser.add_argument("--families", nargs="+", help="by default all")
    parser.add_argument("--cap", type=float, default=30, help="the most CPU seconds that Storm gets")
    given = parser.parse_args()
    instances = families(given.folder, 1e7)
    if not instances:
        parser.error(f"{given.folder} has no dtmc/*/index.json or mdp/*/index.json")
    held_out = list(instances)[2::3]
    load_compiled_loops()
    results: dict[str, list[Timing]] = {}
    print("| Family | Property | Kind | States | safegym, ms | Storm, ms | Ratio | Off by |\n" + "|---" * 8 + "|")
    for family in given.families or instances:
        results[family] = []
        for instance in instances[family]:
            for question in questions(instance, given.cache) if instance.states <= given.max_states else ():
                if question.mdp.n_states < MIN_STATES:  # Storm explores no further than the properties need
                    continue
                each = measure(question, given.cap)
                results[family].append(each)
                print(
                    f"| {family} | {question.name} | {question.kind} | {each.states:,} | {1e3 * each.ours:.3g} | "
                    f"{'> ' * each.is_capped}{1e3 * each.storm:.3g} | {each.storm / each.ours:.2f} | "
                    f"{each.off_by:.0e} |",
                    flush=True,
                )
    print()
    summarize("All", results)
    summarize("Held out", {family: results[family] for family in results if family in held_out})


if __name__ == "__main__":
    main()
