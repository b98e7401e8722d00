"""A certificate as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np

from safegym.certification.envelopes.envelope import Envelope
from safegym.certification.estimate import Estimate
from safegym.certification.result import AnyCertificate, CertificateData, Ending, TriggerCoverage
from safegym.certification.running.plan import Stop, Verdict
from safegym.certification.running.record import RunRecord
from safegym.certification.violations import decode_violation, encode_violations
from safegym.errors import DataError, LimitError, SpecError
from safegym.rollouts import Failure
from safegym.storage.archive import Format
from safegym.storage.files import PathLike, write_text
from safegym.storage.json_text import MAX_BYTES, listed, read_json, to_json

FORMAT = Format("safegym certificate", 4)
MAX_STORED_NUMBERS = 1000
"""A longer trajectory is left out; ``replay`` gives it again."""
MAX_STATE_NUMBERS = 20_000
"""A failure's first or last state with more numbers, such as an image, is left out too."""
MAX_START_NUMBERS = 2_000_000
"""Of a longer list of starts, only the count is stored, and ``verify`` asks for the list again."""
_FIELDS_ENCODED_APART = ("run", "live", "safety_map")
_FAILURE_ARRAYS = ("start", "end", "states", "actions")


def encode(cert: CertificateData, envelope: Envelope | None) -> dict[str, Any]:
    """Turn a certificate into JSON data.

    Args:
        cert: The certificate.
        envelope: Its envelope, if that has been computed.

    Returns:
        One flat dict, in which the fields of ``cert.run`` stand beside the certificate's own.
    """
    data = {field.name: getattr(cert, field.name) for field in fields(cert) if field.name not in _FIELDS_ENCODED_APART}
    data |= {
        "endings": [asdict(ending) for ending in cert.endings],
        "counterexamples": encode_failures(cert.counterexamples),
        "failures_by_clause": dict(cert.failures_by_clause),
        "triggers": [asdict(trigger) for trigger in cert.triggers],
        "untested": [asdict(trigger) for trigger in cert.untested],
        "margins": listed(cert.margins),
        "estimate": None if cert.estimate is None else asdict(cert.estimate),
    }
    if cert.safety_map is not None:
        from safegym.embedding.episodes import stored as stored_map

        data["safety"] = stored_map.encode(cert.safety_map)
    if envelope is not None:
        data["envelope"] = envelope.to_dict()
    at_the_top = {name: data[name] for name in ("verdict", "lower", "upper", "episodes")}
    return {**FORMAT.stamp(), **at_the_top, "method": cert.method, **asdict(_storable(cert.run)), **data}


def _storable(run: RunRecord) -> RunRecord:
    """The record, with a list of starts that is too long replaced by its length."""
    states = (run.starts or {}).get("states")
    if states is None or len(states) * len(states[0]) <= MAX_START_NUMBERS:
        return run
    return replace(run, starts={"count": len(states)})


def write(data: dict[str, Any], path: PathLike) -> None:
    """Write what ``encode`` gave, or raise ``LimitError`` if ``read`` would refuse the file for its size."""
    text = to_json(data)
    if len(text) > MAX_BYTES:
        raise LimitError(
            f"The certificate would take over {MAX_BYTES >> 20} MiB, and could not be opened again. Give large "
            "arguments of the environment as a file's path, and large sets as conditions."
        )
    write_text(path, text)


def read(path: PathLike, cls: type[AnyCertificate]) -> AnyCertificate:
    """Read and validate a file of any version.

    Args:
        path: The JSON file.
        cls: The class to build, which is ``Certificate``.

    Returns:
        The certificate, with its envelope cached if the file has one.

    Raises:
        DataError: If the file is missing, damaged or of another kind.
        LimitError: If it is over ``MAX_BYTES``.
    """
    return decode(read_json(path, FORMAT, "certify --json"), path, cls)


def decode(data: dict[str, Any], path: PathLike, cls: type[AnyCertificate]) -> AnyCertificate:
    """Validate what ``encode`` gave, and build the certificate. ``path`` names the file in a ``DataError``."""
    import pydantic

    class Episode(pydantic.BaseModel):
        episode: pydantic.NonNegativeInt
        step: pydantic.NonNegativeInt
        reason: str
        start: list[int | float | str]
        end: list[int | float | str]
        states: list[list[int | float | str]] | None
        actions: list[list[int | float]] | None
        violation: dict[str, Any] | None = None
        parameters: dict[str, Any] = {}

    class Result(pydantic.BaseModel):
        verdict: Verdict | None
        lower: float = pydantic.Field(ge=0, le=1)
        upper: float = pydantic.Field(ge=0, le=1)
        episodes: pydantic.NonNegativeInt
        successes: pydantic.NonNegativeInt
        failures: pydantic.NonNegativeInt
        undecided: pydantic.NonNegativeInt
        threshold: float | None
        confidence: float = pydantic.Field(gt=0, lt=1)
        stopped: Stop
        digest: str
        endings: tuple[Ending, ...]
        counterexamples: tuple[Episode, ...]
        estimate: Estimate | None
        skipped: str | None
        exact: tuple[float, float] | None
        notes: tuple[str, ...]
        identical: bool = False
        failures_by_clause: dict[str, pydantic.NonNegativeInt] = {}
        triggers: tuple[TriggerCoverage, ...] = ()
        margins: list[float | str] = []

    try:
        result = dict(Result.model_validate(data))
        run = pydantic.TypeAdapter(RunRecord).validate_python(data)
        result["counterexamples"] = tuple(decode_failure(dict(failure)) for failure in result["counterexamples"])
        result["margins"] = np.array(result["margins"], float)
        cert = cls(**result, run=run, safety_map=_decode_map(data.get("safety")))
        if "envelope" in data:
            vars(cert)["envelope"] = Envelope.from_dict(data["envelope"])
        repr(cert)  # a damaged record of the agent, the env or the starts raises here, and not when it is printed
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise DataError(f"{path} is damaged at {where}: {fault['msg']}. Use the file as it was written.") from error
    except (KeyError, TypeError, ValueError, AttributeError, StopIteration) as error:
        raise DataError(f"{path} is damaged: {error!r}. Use the file as it was written.") from error
    return cert


def _decode_map(data: Any) -> Any:
    """The stored safety map; ``None`` if there is none, or if its spec holds a Python function."""
    if data is None:
        return None
    from safegym.embedding.episodes import stored as stored_map

    try:
        return stored_map.decode(data)
    except SpecError:
        return None


def encode_failures(failures: Sequence[Failure]) -> list[dict[str, Any]]:
    """Failing episodes as JSON data, without their long trajectories."""
    pairs = zip(failures, encode_violations(failures), strict=True)
    return [{**_encode_failure(failure), "violation": violation} for failure, violation in pairs]


def _encode_failure(failure: Failure) -> dict[str, Any]:
    data = {field.name: getattr(failure, field.name) for field in fields(Failure)}
    for name in ("start", "end"):
        data[name] = listed(data[name]) if data[name].size <= MAX_STATE_NUMBERS else []
    is_short = failure.states is not None and failure.states.size <= MAX_STORED_NUMBERS
    for name in ("states", "actions"):
        data[name] = listed(data[name]) if is_short and data[name] is not None else None
    return data


def decode_failure(data: dict[str, Any]) -> Failure:
    """One entry of what ``encode_failures`` returned."""
    arrays = {name: np.array(data[name]) for name in _FAILURE_ARRAYS if data[name] is not None}
    # JSON has no NaN or infinity, so those were written as text.
    arrays |= {name: values.astype(float) for name, values in arrays.items() if values.dtype.kind == "U"}
    return Failure(**{**data, **arrays, "violation": decode_violation(data["violation"])})
