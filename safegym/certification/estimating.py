"""Fits a safety map to a run's episodes, and adds it to the certificate."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from safegym.certification.estimate import Estimate, Evidence, policy_to_estimate
from safegym.certification.parameter_columns import with_parameters
from safegym.certification.result import AnyCertificate
from safegym.certification.running.tally import Tally
from safegym.errors import SafeGymError
from safegym.frames import Layout
from safegym.rollouts import Job, Setup
from safegym.rollouts.samples import Samples
from safegym.rollouts.seeds import seeded_globals, stream


def evidence_of(setup: Setup, tally: Tally) -> Evidence | None:
    """Gather what the safety map and the envelope need from a run.

    Args:
        setup: The run's agent, env and spec.
        tally: Its episodes.

    Returns:
        The evidence, in terms of ``state=`` if the user gave one; ``None`` if no episode finished.
    """
    job = setup.job
    if not tally.starts or job.spec is None:
        return None
    starts = np.concatenate(tally.starts)
    no_samples = Samples(np.empty(0, int), np.empty(0, int), starts[:0].astype(np.float32), np.empty((0, 0)))
    evidence = Evidence(
        spec=job.view.logged_spec() if job.view else job.spec,
        layout=Layout.plain(starts.shape[1]) if job.view else job.batch.layout,
        starts=starts,
        outcomes=np.concatenate(tally.outcomes),
        log=tally.log(),
        policy=None if job.view else policy_to_estimate(job),
        seed=job.seed,
        samples=Samples.join([no_samples, *tally.samples]) if tally.logging else None,
        is_markov=_is_markov(job),
    )
    return with_parameters(evidence, job.parameters(0, len(starts))) if job.conditions.vary else evidence


def _is_markov(job: Job) -> bool:
    """Whether the next logged state depends only on the present one and the step.

    With ``state=``, the user vouches for the state, and the log is taken as a closed loop.
    """
    if job.conditions.has("action_delay"):
        return False
    if job.view is not None:
        return job.view.fixed_sets is not None and not job.policy.time_varying
    return not (job.policy.remembers or job.schedule.agent_calls == "episode")


def with_estimate(cert: AnyCertificate) -> AnyCertificate:
    """Fit the safety map. The verdict rests on the episodes alone, so an error or Ctrl-C here must not lose it.

    Args:
        cert: A live certificate that has evidence.

    Returns:
        A copy with ``estimate`` and ``safety_map``, or else with the reason in ``skipped``.
    """
    assert cert.live is not None and cert.live.evidence is not None
    evidence = cert.live.evidence
    try:
        with seeded_globals(stream(evidence.seed, "estimate")):
            safety, held_out = evidence.fit()
            return replace(cert, estimate=Estimate.of(safety, evidence, held_out), safety_map=safety)
    except KeyboardInterrupt:
        return replace(cert, skipped="It was interrupted.")
    except SafeGymError as error:
        return replace(cert, skipped=str(error))
    except Exception as error:  # such as a user's function that raises at a state that no episode reached
        return replace(cert, skipped=f"It failed with {error!r}.")
