"""From a result to its file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from safegym.certification.certificate import Certificate
from safegym.embedding import Safety
from safegym.embedding.survey import Survey
from safegym.errors import ArgumentError
from safegym.report.pages.certificates import certificate_page
from safegym.report.pages.estimates import safety_page, survey_page
from safegym.report.pages.finite import frontier_page, result_page
from safegym.storage.files import PathLike, writable, write_text
from safegym.tabular import Frontier, Result


def write_report(result: Any, path: PathLike, *, states: Any = None, command: Sequence[str] | None = None) -> None:
    """Write one HTML page that needs no network and no other file.

    Args:
        result: A certificate, a survey, a safety function, or the answer to a question about a finite MDP.
        path: The file to write.
        states: For a bare safety function, the states that it is asked about; by default, those of its log.
        command: The words of the command that gave the result. The page shows it where it cannot work one out.
    """
    writable(path)
    if states is not None and not isinstance(result, Safety):
        raise ArgumentError("states= goes with a bare safety function. This result has its own; leave them out.")
    if isinstance(result, Certificate):
        page = certificate_page(result, command)
    elif isinstance(result, Survey):
        page = survey_page(result, command)
    elif isinstance(result, Safety):
        page = safety_page(result, states, command)
    elif isinstance(result, Result):
        page = result_page(result, command)
    elif isinstance(result, Frontier):
        page = frontier_page(result, command)
    else:
        raise ArgumentError(
            f"There is no report for a {type(result).__name__}. Give what certify, survey or evaluate returned, or "
            "a policy or frontier from tabular. For a saved certificate, give Certificate.load(path)."
        )
    write_text(path, page.html())
