"""The page of a training: that of its certificate, with the curves first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from safegym.report.pages import terms
from safegym.report.pages.certificates import certificate_page
from safegym.report.pages.page import Page, Paragraph, Plot, Section
from safegym.report.plots.training import CURVES, plot_training
from safegym.training.result import Training

_CURVE_HEIGHT = 2.6


def training_page(result: Training, command: Sequence[str] | None) -> Page:
    """Build the page of what ``train`` returned. ``command`` has the words of its command, if it had one."""
    page = certificate_page(result.certificate, command)
    plots = [
        Plot(label, partial(plot_training, result, curve=name), height=_CURVE_HEIGHT)
        for name, (label, _) in CURVES.items()
    ]
    caveat = (
        "The curves are of the deterministic policy, on the episodes that steered the training. They are no bounds. "
        "The certificate is from other episodes."
    )
    section = Section(
        "The training", plots, [Paragraph(result.summary), Paragraph(caveat)], [terms.RISK, terms.MULTIPLIER]
    )
    key_numbers = [*page.key_numbers, ("Mean return", f"{result.mean_return:.4g}")]
    return replace(page, key_numbers=key_numbers, sections=[section, *page.sections])
