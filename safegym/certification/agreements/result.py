"""The result of ``agreement``."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from safegym.certification.means.question import verdict_of
from safegym.certification.rounding import at_least, at_most, percent
from safegym.certification.running.plan import Verdict
from safegym.policies.policy import name_in
from safegym.rollouts.operating.conditions import condition_lines
from safegym.storage.archive import Format
from safegym.storage.files import PathLike, write_text
from safegym.storage.json_text import to_json

FORMAT = Format("safegym agreement", 1)


@dataclass(frozen=True)
class Visits:
    """What was found in the episodes in which one of the two agents acted.

    Attributes:
        agent: That agent, as a certificate describes it.
        episodes: How many it played.
        steps: Their steps, in all.
        differing_steps: Those at which the other agent would have acted otherwise.
        differing_episodes: The episodes with such a step.
        mean: The mean over episodes of the share of an episode's steps that differ.
        lower: A lower bound on the expectation of that share.
        upper: An upper bound on it.
        episode_upper: An upper bound on the probability that an episode has a step that differs.
        largest_gap: The largest absolute difference in any column of an action.
    """

    agent: dict[str, Any]
    episodes: int
    steps: int
    differing_steps: int
    differing_episodes: int
    mean: float
    lower: float
    upper: float
    episode_upper: float
    largest_gap: float


@dataclass(frozen=True)
class AgreementRun:
    """The inputs of the run. Each is as in a certificate's ``run``."""

    env: dict[str, Any]
    starts: dict[str, Any] | None
    conditions: dict[str, Any] | None
    seed: int
    repeatable: bool
    versions: dict[str, str]


@dataclass(frozen=True, repr=False)
class Agreement:
    """Bounds on how often two agents' actions differ. It is true unless a ``budget`` is not certified.

    Attributes:
        a: On the states that the first agent visits.
        b: On those of the second. The bounds of one kind hold for both agents together, at ``confidence``.
        tolerance: The largest gap between continuous actions that counted as agreement; ``None`` if all are discrete.
        horizon: The most steps in an episode.
        budget: The share of differing steps that the verdict is about, if any.
        confidence: The probability that each of ``lower``, ``upper`` and ``episode_upper`` holds.
        notes: Warnings and advice.
        run: The environment, the starts, the operating conditions and the seed.
    """

    a: Visits
    b: Visits
    tolerance: float | None
    horizon: int
    budget: float | None
    confidence: float
    notes: tuple[str, ...]
    run: AgreementRun

    @property
    def lower(self) -> float:
        """A lower bound on the expected share of an episode's steps that differ, for the agent where it is larger."""
        return max(self.a.lower, self.b.lower)

    @property
    def upper(self) -> float:
        """An upper bound on the expected share of an episode's steps that differ, whichever agent acts."""
        return max(self.a.upper, self.b.upper)

    @property
    def episode_upper(self) -> float:
        """An upper bound on the probability that an episode has any step that differs, whichever agent acts."""
        return max(self.a.episode_upper, self.b.episode_upper)

    @property
    def verdict(self) -> Verdict | None:
        """Whether the bounds show that the share is within ``budget``; ``None`` without one."""
        return verdict_of(self.lower, self.upper, at_least=None, budget=self.budget)

    def to_dict(self) -> dict[str, Any]:
        """The content of its JSON file."""
        bounds = {"lower": self.lower, "upper": self.upper, "episode_upper": self.episode_upper}
        return {**FORMAT.stamp(), "verdict": self.verdict, **bounds, **asdict(self)}

    def save(self, path: PathLike) -> None:
        """Write the result as versioned JSON.

        Args:
            path: The file, which is replaced if it exists.

        Raises:
            SafeGymError: If the file cannot be written.
        """
        write_text(path, to_json(self.to_dict()))

    def __bool__(self) -> bool:
        return self.verdict in ("certified", None)

    def __repr__(self) -> str:
        lines = [f"  {label:<9} {text}" for label, text in (*agent_rows(self), *setting_rows(self))]
        return "\n".join([headline(self), *lines, *(f"  Note: {note}" for note in self.notes)])


def headline(result: Agreement) -> str:
    """The result in one sentence."""
    level = f"ith {percent(result.confidence)} confidence, the actions differ in"
    share = "of an episode's steps on average"
    if result.verdict == "certified":
        return f"CERTIFIED: w{level} at most {result.budget} {share}, whichever agent acts."
    if result.verdict == "refuted":
        return f"REFUTED: w{level} over {result.budget} {share}, when one of the agents acts."
    bound = f"{level} at most {at_most(result.upper)} {share}, whichever agent acts."
    return f"W{bound}" if result.verdict is None else f"INCONCLUSIVE for a budget of {result.budget}: w{bound}"


def agent_rows(result: Agreement) -> list[tuple[str, str]]:
    """Labelled lines on what was found under each agent."""
    rows = []
    for label, visits in (("A acts", result.a), ("B acts", result.b)):
        bounds = f"{at_least(visits.lower)} to {at_most(visits.upper)}"
        rows += [
            (label, name_in(visits.agent)),
            ("", f"{visits.differing_steps:,} of {visits.steps:,} steps differ; an episode's share is {bounds}"),
            (
                "",
                f"{visits.differing_episodes:,} of {visits.episodes:,} episodes have such a step; "
                f"the probability is at most {at_most(visits.episode_upper)}",
            ),
        ]
    return rows


def setting_rows(result: Agreement) -> list[tuple[str, str]]:
    """Labelled lines on the episodes, and on what counts as a difference."""
    rows = [("Episodes", f"{result.run.env['name']}, up to {result.horizon:,} steps, seed {result.run.seed}")]
    if conditions := condition_lines(result.run.conditions):
        rows.append(("Under", "; ".join(conditions)))
    if result.tolerance is not None:
        largest = max(result.a.largest_gap, result.b.largest_gap)
        rows.append(("Differ", f"by over {result.tolerance:g} in any column; the largest gap was {largest:.3g}"))
    return rows
