"""From a result to its file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from safegym.certification.certificate import Certificate
from safegym.certification.means.bound import MeanBound
from safegym.embedding import Safety
from safegym.embedding.survey import Survey
from safegym.errors import ArgumentError
from safegym.report.pages.certificates import certificate_page
from safegym.report.pages.estimates import safety_page, survey_page
from safegym.report.pages.finite import frontier_page, result_page, satisfaction_page
from safegym.report.pages.means import mean_page
from safegym.storage.files import PathLike, writable, write_text
from safegym.tabular import Frontier, Result, Satisfaction


def write_report(
    result: Any,
    path: PathLike,
    *,
    states: Any = None,
    command: Sequence[str] | None = None,
    policy_name: str = "",
    log_name: str = "",
) -> None:
    """Write one HTML page that needs no network and no other file.

    Args:
        result: A certificate, a mean bound, a survey, a safety function, or an answer about a finite MDP.
        path: The file to write.
        states: For a bare safety function, the states that it is asked about; by default, those of its log.
        command: The words of the command that gave the result. The page shows it where it cannot work one out.
        policy_name: What the page of a survey or a safety function calls the policy. A survey has its own.
        log_name: The same for the log. A survey has one if it was given the log's path.
    """
    writable(path)
    if states is not None and not isinstance(result, Safety):
        raise ArgumentError("states= goes with a bare safety function. This result has its own; leave them out.")
    if (policy_name or log_name) and not isinstance(result, Survey | Safety):
        raise ArgumentError("policy_name= and log_name= go with a survey or a safety function. Leave them out.")
    if isinstance(result, Certificate):
        page = certificate_page(result, command)
    elif isinstance(result, MeanBound):
        page = mean_page(result, command)
    elif isinstance(result, Survey):
        named = replace(result, policy_name=policy_name or result.policy_name, log_name=log_name or result.log_name)
        page = survey_page(named, command)
    elif isinstance(result, Safety):
        page = safety_page(result, states, command, policy_name, log_name)
    elif isinstance(result, Result):
        page = result_page(result, command)
    elif isinstance(result, Satisfaction):
        page = satisfaction_page(result, command)
    elif isinstance(result, Frontier):
        page = frontier_page(result, command)
    else:
        raise ArgumentError(
            f"There is no report for a {type(result).__name__}. Give what certify, certify_mean, survey or evaluate "
            "returned, or a policy or frontier from tabular. For a saved certificate, give Certificate.load(path)."
        )
    write_text(path, page.html())
