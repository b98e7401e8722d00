"""The sections of a certificate's page on its clauses, their signals, and the episodes' margins."""

from __future__ import annotations

from functools import partial

import numpy as np

from safegym.certification.certificate import Certificate
from safegym.report.pages.page import Block, Choice, Plot, Section, Table, Text
from safegym.report.plots.margins import plot_margins
from safegym.report.plots.signals import MOST_PANELS, examples, panels_of, plot_signals
from safegym.rollouts import Failure

_PANEL_HEIGHT = 1.55
"""In inches."""


def clause_section(cert: Certificate) -> Section:
    """For a ``Spec``: how often each clause failed and each trigger fired, beside the signals of a failure."""
    if not cert.failures_by_clause or not cert.episodes:
        return Section("Clauses", [])
    tables = [_clause_table(cert), *_trigger_blocks(cert)]
    shown = examples(cert)
    signals: list[Block] = [Choice("Clause", list(map(_signal_plot, shown.values())))] if shown else []
    if lacking := [name for name, count in cert.failures_by_clause.items() if count and name not in shown]:
        advice = "replay(certificate, episode) gives those of any episode, for report.plot_signals."
        signals.append(Text(f"The certificate holds no signals of {', '.join(lacking)}. {advice}"))
    return Section("Clauses", tables, signals)


def _clause_table(cert: Certificate) -> Table:
    formulas = cert.run.spec["formula"]
    rows = []
    for name, count in cert.failures_by_clause.items():
        formula = formulas.get(name, name) if isinstance(formulas, dict) else name
        clause = name if formula == name else f"{name}: {formula}"
        rows.append([clause, f"{count:,}", f"{100 * count / cert.episodes:.3g}%"])
    caption = (
        f"Of {cert.episodes:,} episodes. Each stops at its first failure, and counts for every clause that fails then"
    )
    return Table(["Clause", "Episodes that failed it", "Share"], rows, caption)


def _trigger_blocks(cert: Certificate) -> list[Block]:
    if not cert.triggers:
        return []
    rows = []
    for trigger in cert.triggers:
        fired = f"{trigger.fired:,} of {trigger.examined:,}" if trigger.fired else "none: untested"
        rows.append([trigger.clause, trigger.condition, fired])
    blocks: list[Block] = [Table(["Clause", "Condition", "Episodes in which it held"], rows, "The triggers of implies")]
    if cert.untested:
        advice = "An untested clause passes whatever the agent would do. Choose starts that trigger it."
        blocks.append(Text(advice, "warning"))
    return blocks


def _signal_plot(failure: Failure) -> Plot:
    violation = failure.violation
    assert violation is not None
    count = len(panels_of(violation))
    caption = f"Episode {failure.episode} failed {violation.clause}: {violation}."
    if count > MOST_PANELS:
        caption += f" These are the first {MOST_PANELS} of its {count} signals."
    height = 0.8 + _PANEL_HEIGHT * min(count, MOST_PANELS)
    return Plot(violation.clause[:60], partial(plot_signals, failure), caption, height)


def margin_section(cert: Certificate) -> Section:
    """It is empty if no margin is finite, as for ``not terminated``."""
    title = "Margins"
    margins = cert.margins
    finite = np.isfinite(margins)
    if not finite.any():
        return Section(title, [])
    groups = {
        "Succeeded": margins[finite & (margins > 0)],
        "Failed": margins[finite & (margins < 0)],
        "On a boundary, or met an equality": margins[margins == 0],
        "Succeeded, by flags alone": margins[margins == np.inf],
        "Failed, with no distance": margins[margins == -np.inf],
        "Undecided, or not traced": margins[np.isnan(margins)],
    }
    rows = [[name, f"{len(values):,}", *_summary(values)] for name, values in groups.items() if len(values)]
    which = "the first " if len(margins) < cert.episodes else ""
    table = Table(["Episodes", "Number", "Nearest 0", "Median"], rows, f"Of {which}{len(margins):,} episodes")
    meaning = Text(
        "A margin says how far an episode was from the other verdict, in the units of the test that came closest. "
        "It is judged up to the step at which the episode stopped. The plot leaves out those that are not finite."
    )
    return Section(
        title, [Plot("The distribution of margins", partial(plot_margins, cert), height=3.0)], [meaning, table]
    )


def _summary(margins: np.ndarray) -> list[str]:
    if not np.isfinite(margins).all():
        return ["", ""]
    return [f"{margins[np.abs(margins).argmin()]:.3g}", f"{np.median(margins):.3g}"]
