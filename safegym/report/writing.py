"""``write_report``, which chooses the page for a result and writes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from numpy.typing import ArrayLike

from safegym.certification.agreements.result import Agreement
from safegym.certification.certificate import Certificate
from safegym.certification.comparison import Comparison
from safegym.certification.means.bound import MeanBound
from safegym.certification.sweeps.result import Sweep
from safegym.embedding import Safety
from safegym.embedding.survey import Survey
from safegym.errors import ArgumentError
from safegym.proofs.result import Proof
from safegym.report.pages.agreements import agreement_page
from safegym.report.pages.certificates import certificate_page
from safegym.report.pages.comparisons import comparison_page
from safegym.report.pages.estimates import safety_page, survey_page
from safegym.report.pages.finite_mdp import frontier_page, result_page, satisfaction_page
from safegym.report.pages.means import mean_page
from safegym.report.pages.proofs import proof_page
from safegym.report.pages.rare import risk_page
from safegym.report.pages.sweeps import sweep_page
from safegym.report.pages.training import training_page
from safegym.search.result import Risk
from safegym.storage.files import PathLike, writable, write_text
from safegym.tabular import Frontier, Result, Satisfaction
from safegym.training.result import Training


def write_report(
    result: Certificate
    | MeanBound
    | Comparison
    | Sweep
    | Risk
    | Proof
    | Training
    | Agreement
    | Survey
    | Safety
    | Result
    | Satisfaction
    | Frontier,
    path: PathLike,
    *,
    states: ArrayLike | None = None,
    command: Sequence[str] | None = None,
    policy_name: str = "",
    log_name: str = "",
) -> None:
    """Write a result as one HTML page, which needs no network and no other file.

    Args:
        result: A certificate, a mean bound, a comparison, a sweep, a risk, a proof, a training, an agreement, a survey,
            a safety function, or an answer about a finite MDP.
        path: The file to write. An existing one is replaced.
        states: For a bare safety function, the ``(n, d)`` states to evaluate it at; by default, those of its log.
        command: The words of the command that gave the result. The page shows it where it cannot work one out.
        policy_name: What the page of a survey or a safety function calls the policy. A survey has its own.
        log_name: The same for the log. A survey has one if it was given the log's path.

    Raises:
        ArgumentError: If there is no page for this kind of result, or an option does not go with it.
        SafeGymError: If the file cannot be written, as when its folder does not exist.
    """
    writable(path)  # Fail before the plots are drawn.
    if states is not None and not isinstance(result, Safety):
        raise ArgumentError("states= goes with a bare safety function. This result has its own; leave them out.")
    if (policy_name or log_name) and not isinstance(result, Survey | Safety):
        raise ArgumentError("policy_name= and log_name= go with a survey or a safety function. Leave them out.")
    if isinstance(result, Certificate):
        page = certificate_page(result, command)
    elif isinstance(result, MeanBound):
        page = mean_page(result, command)
    elif isinstance(result, Comparison):
        page = comparison_page(result, command)
    elif isinstance(result, Agreement):
        page = agreement_page(result, command)
    elif isinstance(result, Training):
        page = training_page(result, command)
    elif isinstance(result, Proof):
        page = proof_page(result, command)
    elif isinstance(result, Risk):
        page = risk_page(result, command)
    elif isinstance(result, Sweep):
        page = sweep_page(result, command)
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
            f"There is no report for a {type(result).__name__}. Give what certify, certify_mean, compare, sweep, "
            "agreement, estimate_risk, prove, train, survey or evaluate returned, or a policy or frontier from "
            "tabular. For a saved certificate, give Certificate.load(path)."
        )
    write_text(path, page.html())
