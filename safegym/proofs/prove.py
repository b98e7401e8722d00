"""``prove``: from the user's arguments to a ``Proof``."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from numbers import Real
from typing import Any

from safegym.arguments import checks_option_names, probability
from safegym.certification.running.plan import Plan
from safegym.certification.running.record import RunRecord
from safegym.envs.equations import Equations
from safegym.envs.linear import LinearSystem
from safegym.errors import ArgumentError, EnvError, LimitError, SpecError
from safegym.proofs.grid.boxes import MAX_COLUMNS
from safegym.proofs.pilot import example_states, run_pilot
from safegym.proofs.problem import Problem
from safegym.proofs.result import Proof
from safegym.proofs.solving import solve
from safegym.proofs.starts import StartBoxes
from safegym.rollouts import Setup, prepare
from safegym.rollouts.progress import Progress
from safegym.rollouts.sources.batches import SystemBatch
from safegym.specs import ReachAvoid, Specification

MAX_HORIZON = 10_000
_NO_CONDITIONS = "A proof takes no operating conditions. Write them into the equations, or use certify."
_REFUSALS = {
    **dict.fromkeys(("vary", "sensor_noise", "action_noise", "action_delay"), _NO_CONDITIONS),
    "confidence": "A proof holds for certain, and takes no confidence.",
    "deterministic": "A proof is about the deterministic agent.",
    "episodes": "A proof samples nothing. Give seconds= for its budget.",
}


@checks_option_names(**_REFUSALS)
def prove(
    agent: Any,
    system: Any,
    spec: Specification | None = None,
    *,
    starts: Any = None,
    threshold: float | None = None,
    seconds: float = 60,
    progress: bool | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    vecnormalize: Any = None,
    trust: bool = False,
) -> Proof:
    """Bound the probability of success from every start, for a system whose equations are known.

    The bounds allow for rounding and for the noise's tails, and hold whenever it stops, also after Ctrl-C.

    Example:
        >>> prove(lambda x: -x[:, :1] - x[:, 1:], "safegym/Integrator-v0", starts=Box(-0.3, 0.3), threshold=0.99)

    Args:
        agent: An MLP from SB3, torch or ONNX, or a function in the subset of NumPy that the equations may use.
        system: ``Equations`` of up to four state columns, or the id or an instance of the Integrator or CWH.
        spec: A ``ReachAvoid`` whose sets read only the state. A safegym environment supplies its own.
        starts: A ``Box``, boxes joined by ``|``, a state or a list of states. By default the environment's own box.
        threshold: Stop once every start is shown to reach this probability, or one not to. With ``None``, the mean gap
            between the bounds is narrowed.
        seconds: The most time to take.
        progress: Whether to show progress on standard error; by default, on a terminal.
        env_kwargs: For an id, the environment's constants.
        vecnormalize: The observation statistics of an SB3 agent. ``None`` looks for them; ``False`` uses none.
        trust: Whether code from the agent's files may run.

    Returns:
        The verdict, the bounds of the worst start, and those of each start.

    Raises:
        SafeGymError: If an argument is wrong, or the agent, the equations or a set do something that has no bound. The
            message names it.
    """
    began = time.monotonic()
    if threshold is not None:
        threshold = probability("threshold", threshold)
    if not isinstance(seconds, Real) or not float(seconds) > 0:
        raise ArgumentError(f"seconds is {seconds!r}. Give a number above 0.")
    if isinstance(system, Equations) and starts is not None:
        _check_size(system.size)
        system = system.env(StartBoxes.of(starts, system.size).sample)
    options = {"env_kwargs": env_kwargs, "vecnormalize": vecnormalize, "trust": trust}
    setup = prepare(agent, system, spec, seed=0, purpose="prove", **options)
    with closing(setup.job) as job, closing(Progress(progress)) as line:
        equations, own_starts = _equations_of(setup)
        boxes = StartBoxes.of(own_starts if starts is None else starts, equations.size)
        problem = Problem(setup.policy, equations, _checked(job.spec), example_states(job, boxes))
        run = replace(RunRecord.of(setup, Plan.of(None, 0.95, 1, None)), starts=None, seed=None, schedule=None)
        findings = solve(problem, boxes, run_pilot(job, boxes), threshold, began + seconds, line)
    lower, upper = findings.worst_success
    return Proof(
        lower=lower,
        upper=upper,
        worst_start=findings.start,
        threshold=threshold,
        start_bounds=findings.bounds,
        names=job.batch.layout.column_names(),
        seconds=time.monotonic() - began,
        rounds=findings.rounds,
        cells=findings.cells,
        ending=findings.ending,
        run=run,
    )


def _equations_of(setup: Setup) -> tuple[Equations, Any]:
    """The equations of the opened environment, and its own starts."""
    batch = setup.job.batch
    assert setup.job.spec is not None
    system = batch.system if isinstance(batch, SystemBatch) else None
    if not isinstance(batch, SystemBatch) or not isinstance(system, Equations | LinearSystem):
        raise EnvError(
            f"The equations of {setup.source.recipe['name']} are not known. Write them as safegym.Equations, or give "
            "safegym/Integrator-v0 or safegym/CWH-v0 with no wrapper. For any other env, use certify."
        )
    if batch.limit < setup.job.spec.horizon:
        raise EnvError(f"The env ends its episodes after {batch.limit} steps, before the horizon. Give its id instead.")
    _check_size(system.size)
    return (system, system.own_starts) if isinstance(system, Equations) else (system.equations(), system.start_box)


def _check_size(size: int) -> None:
    if size > MAX_COLUMNS:
        raise LimitError(f"The state has {size} columns, and a proof takes up to {MAX_COLUMNS}. Use certify.")


def _checked(spec: Specification | None) -> ReachAvoid:
    if not isinstance(spec, ReachAvoid) or spec.has_memory:
        raise SpecError("A proof takes a ReachAvoid whose sets read only the state. For other specs, use certify.")
    if spec.horizon > MAX_HORIZON:
        raise LimitError(f"The horizon is {spec.horizon:,}, and a proof takes up to {MAX_HORIZON:,} steps.")
    return spec
