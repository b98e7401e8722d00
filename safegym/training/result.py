"""The result of ``train``."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safegym.certification.certificate import Certificate
from safegym.certification.rounding import percent
from safegym.certification.running.plan import Verdict
from safegym.certification.saved_agent import save_certified
from safegym.policies import Policy
from safegym.storage.archive import Format
from safegym.storage.files import PathLike, folder_for, write_text
from safegym.storage.json_text import to_json

if TYPE_CHECKING:
    import polars

FORMAT = Format("safegym training", 1)


@dataclass(frozen=True, eq=False, repr=False)
class Training:
    """A trained agent with its certificate. It is false unless that is certified.

    Attributes:
        model: The SB3 model at the chosen checkpoint. Its ``predict`` takes normalised observations.
        policy: The same, frozen with its normaliser, on raw observations. It has memory only if the agent sees the
            spec's.
        certificate: That of ``policy``. Its own confidence is above ``confidence``, since the tries share alpha.
        history: A row for each evaluation: ``step``, ``return``, ``risk``, ``multiplier`` and ``episodes``. These are
            of the deterministic policy, and are no bounds.
        step: The training step of the chosen checkpoint.
        tries: How many tries at a certificate there were, those before a resume included.
        confidence: The probability that no try certifies falsely.
        aim: The risk towards which the multiplier was steered.
        interrupted: Whether Ctrl-C cut the training or the certificate short.
    """

    model: Any
    policy: Policy
    certificate: Certificate
    history: polars.DataFrame
    step: int
    tries: int
    confidence: float
    aim: float
    interrupted: bool = False

    @property
    def verdict(self) -> Verdict | None:
        """That of the certificate."""
        return self.certificate.verdict

    @property
    def certified(self) -> bool:
        """Whether the certificate is certified."""
        return self.certificate.certified

    @property
    def mean_return(self) -> float:
        """The mean return of the chosen checkpoint, in its evaluation during training."""
        return float(self.history.filter(step=self.step)["return"][0])

    def as_policy(self) -> Policy:
        """Its ``policy``. So the result itself serves as the agent of any call."""
        return self.policy

    def __bool__(self) -> bool:
        return self.certified

    @property
    def summary(self) -> str:
        """Which checkpoint was chosen and why, in a few sentences."""
        chosen = f"at step {self.step:,} of {self.history['step'][-1]:,}, with a mean return of {self.mean_return:.4g}"
        if not self.certified:
            return (
                f"No checkpoint was certified. This is the safest, {chosen}. Train for more steps, or check that the "
                "spec can be met from every start."
            )
        tries = "1 try" if self.tries == 1 else f"{self.tries} tries"
        return f"The checkpoint {chosen}, is certified. The claim holds at {percent(self.confidence)} over {tries}."

    def __repr__(self) -> str:
        return f"TRAINED: {self.summary}\n{self.certificate}"

    def to_dict(self) -> dict[str, Any]:
        """The history and the certificate, as JSON data."""
        figures = {name: getattr(self, name) for name in ("verdict", "step", "tries", "confidence", "aim")}
        parts = {"history": self.history.to_dict(as_series=False), "certificate": self.certificate.to_dict()}
        return {**FORMAT.stamp(), **figures, **parts}

    def save(self, folder: PathLike) -> None:
        """Write ``model.zip``, any ``vecnormalize.pkl``, ``certificate.json`` and ``training.json``.

        ``certify`` takes the folder or the zip, ``verify`` the certificate, and SB3's ``load`` the zip.

        Args:
            folder: It is made if it does not exist. Files of those names are replaced.

        Raises:
            DataError: If a file cannot be written.
        """
        place: Path = folder_for(folder)
        save_certified(self.model, self.certificate, place / "model.zip")
        write_text(place / "training.json", to_json(self.to_dict()))
