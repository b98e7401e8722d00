"""The sections of a certificate's page on its clauses, their signals, and the episodes' margins."""

from __future__ import annotations

from functools import partial

import numpy as np

from safegym.certification.certificate import Certificate
from safegym.report.pages import terms
from safegym.report.pages.page import Element, PageTable, Paragraph, Plot, PlotSelector, Section
from safegym.report.plots.margins import plot_margins
from safegym.report.plots.signals import MAX_PANELS, first_failure_by_clause, panels_of, plot_signals
from safegym.rollouts import Failure

_PANEL_HEIGHT = 1.55
_STEP_AXIS_HEIGHT = 0.8
_MARGINS_HEIGHT = 3.0
"""These three are in inches."""
_TITLE_WIDTH = 60


def clause_section(cert: Certificate) -> Section:
    """For a ``Spec``: how often each clause failed and each trigger fired, beside the signals of a failure."""
    if not cert.failures_by_clause or not cert.episodes:
        return Section("Clauses")
    tables = [_clause_table(cert), *_trigger_table(cert)]
    used_terms = [terms.SPEC, terms.CLAUSE]
    if cert.triggers:
        used_terms.append(terms.TRIGGER)
    shown = first_failure_by_clause(cert)
    signals: list[Element] = []
    if shown:
        signals.append(PlotSelector("Clause", [_signal_plot(failure) for failure in shown.values()]))
    lacking = [name for name, count in cert.failures_by_clause.items() if count and name not in shown]
    if lacking:
        advice = "replay(certificate, episode) gives those of any episode, for report.plot_signals."
        signals.append(Paragraph(f"The certificate holds no signals of {', '.join(lacking)}. {advice}"))
    if signals:
        used_terms += [terms.SIGNAL, terms.MARGIN]  # A condition that is no plain threshold is drawn as its margin.
    return Section("Clauses", tables, signals, used_terms)


def _clause_table(cert: Certificate) -> PageTable:
    formulas = cert.run.spec["formula"]
    rows = []
    for name, count in cert.failures_by_clause.items():
        formula = formulas.get(name, name) if isinstance(formulas, dict) else name
        clause = name if formula == name else f"{name}: {formula}"
        rows.append([clause, f"{count:,}", f"{100 * count / cert.episodes:.3g}%"])
    caption = (
        f"Of {cert.episodes:,} episodes. Each stops at its first failure, and counts for every clause that fails then"
    )
    return PageTable(["Clause", "Episodes that failed it", "Share"], rows, caption)


def _trigger_table(cert: Certificate) -> list[Element]:
    if not cert.triggers:
        return []
    rows = []
    for trigger in cert.triggers:
        fired = f"{trigger.fired:,} of {trigger.examined:,}" if trigger.fired else "none: untested"
        rows.append([trigger.clause, trigger.condition, fired])
    elements: list[Element] = [
        PageTable(["Clause", "Condition", "Episodes in which it held"], rows, "The triggers of implies")
    ]
    if cert.untested:
        advice = "An untested clause passes whatever the agent would do. Choose starts that trigger it."
        elements.append(Paragraph(advice, "warning"))
    return elements


def _signal_plot(failure: Failure) -> Plot:
    violation = failure.violation
    assert violation is not None
    count = len(panels_of(violation))
    caption = f"Episode {failure.episode} failed {violation.clause}: {violation}."
    if count > MAX_PANELS:
        caption += f" These are the first {MAX_PANELS} of its {count} signals."
    height = _STEP_AXIS_HEIGHT + _PANEL_HEIGHT * min(count, MAX_PANELS)
    return Plot(violation.clause[:_TITLE_WIDTH], partial(plot_signals, failure), caption, height)


def margin_section(cert: Certificate) -> Section:
    """The margins as a histogram and a table. Empty if no margin is finite, as for ``not terminated``."""
    title = "Margins"
    margins = cert.margins
    finite = np.isfinite(margins)
    if not finite.any():
        return Section(title)
    groups = {
        "Succeeded": margins[finite & (margins > 0)],
        "Failed": margins[finite & (margins < 0)],
        "On a boundary, or met an equality": margins[margins == 0],
        "Succeeded, by flags alone": margins[margins == np.inf],
        "Failed, with no distance": margins[margins == -np.inf],
        "Undecided, or not traced": margins[np.isnan(margins)],
    }
    rows = [[name, f"{len(values):,}", *_nearest_and_median(values)] for name, values in groups.items() if len(values)]
    which = "the first " if len(margins) < cert.episodes else ""
    table = PageTable(["Episodes", "Number", "Nearest 0", "Median"], rows, f"Of {which}{len(margins):,} episodes")
    meaning = Paragraph(
        "A margin is judged up to the step at which the episode stopped. The plot leaves out those that are not finite."
    )
    plot = Plot("The distribution of margins", partial(plot_margins, cert), height=_MARGINS_HEIGHT)
    return Section(title, [plot], [meaning, table], [terms.MARGIN])


def _nearest_and_median(margins: np.ndarray) -> list[str]:
    if not np.isfinite(margins).all():
        return ["", ""]
    return [f"{margins[np.abs(margins).argmin()]:.3g}", f"{np.median(margins):.3g}"]
