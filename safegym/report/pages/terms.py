"""The terms that a page explains. A section lists those it uses, and each is shown where it first appears."""

from __future__ import annotations

from typing import NamedTuple


class Term(NamedTuple):
    name: str
    meaning: str


VERDICTS = {
    "certified": Term("Certified", "The lower bound is at or above the threshold."),
    "refuted": Term("Refuted", "The upper bound is below the threshold."),
    "inconclusive": Term("Inconclusive", "The threshold lies between the bounds. More episodes may decide it."),
}
MEAN_VERDICTS = {
    "certified": Term("Certified", "The bounds show that the mean meets each limit that was given."),
    "refuted": Term("Refuted", "The bounds show that the mean misses a limit that was given."),
    "inconclusive": Term("Inconclusive", "A limit lies between the bounds. More episodes may decide it."),
}
THRESHOLD = Term("Threshold", "The probability of success that the agent was asked to reach.")
BOUND = Term("Bound", "A limit, from random samples, that the true value is very unlikely to lie beyond.")
CONFIDENCE = Term(
    "Confidence",
    "How often a bound made in this way is right. At 95%, at most one run in 20 gives a lower bound that is too high, "
    "and likewise for an upper bound. It is not the agent's probability of success.",
)
BOUND_METHODS = {
    "Clopper-Pearson": Term("Clopper-Pearson", "The binomial bound for a number of episodes fixed in advance."),
    "anytime-valid": Term("Anytime-valid", "A bound that holds whenever the run stops, and so is a little wider."),
}
BETTING_BOUNDS = Term("Betting bounds", "Bounds on a mean that assume only independent episodes and the given range.")
TAIL = Term("Tail", "The given share of the episodes with the worst totals. Their mean is also known as CVaR.")
START = Term("Start", "The state in which an episode begins.")
UNDECIDED = Term("Undecided", "An episode that was cut short before it had either succeeded or failed.")
CONDITIONS = Term(
    "Under",
    "The operating conditions. A varied parameter is drawn anew for each episode. Noise and delay come between the "
    "agent and the environment, and the spec sees the true state.",
)
MULTIPLIER = Term(
    "Multiplier",
    "The price of a failure, in units of the return. It rises while the risk is above the aim, and falls below it.",
)
RARE_ESTIMATE = Term(
    "Estimate",
    "A probability from episodes that were steered towards failure. Its interval is from independent repetitions, and "
    "carries no guarantee.",
)
PROOF = Term(
    "Proof",
    "Bounds that are computed from the equations, and hold for every single start with no chance of error. They are "
    "only as true of the real system as the equations are.",
)
GAP = Term("Gap", "The distance between a start's two bounds, which finer cells narrow. The truth lies in between.")
LEVEL = Term("Level", "The episodes whose score is at most some value. Each holds about a tenth of the one before.")
POINT = Term("Point", "One combination of the swept parameters' values. Each has episodes and bounds of its own.")
SPEC = Term("Spec", "The requirement that an episode must meet to count as a success.")

ESTIMATE = Term("Estimate", "A probability of success that a fitted model predicts. It carries no guarantee.")
INTERVAL = Term("Interval", "The range that the model finds plausible for its estimate. It is not a bound.")
UNKNOWN = Term(
    "Unknown",
    "The probability that an episode leaves the states and actions that the data cover. It counts as failure in the "
    "estimate and the interval's low end, and as success in its high end.",
)
LOG = Term("Log", "The recorded transitions that the model was fitted to.")
EMBEDDING = Term("Embedding", "The model behind the estimates: a kernel regression, fitted to the recorded episodes.")
RISK = Term("Risk", "The probability of failure.")
ENVELOPE = Term(
    "Envelope",
    "A region of starts within which success has a bound of its own, at the threshold. The claim is about the "
    "region's starts on average, and not about each one.",
)
HORIZON = Term("Horizon", "The number of steps over which an episode is judged.")
HELD_OUT = Term("Held-out", "Not used to fit the model, and so a fair test of it.")

CLAUSE = Term("Clause", "One named formula of the spec. An episode must meet them all.")
TRIGGER = Term("Trigger", "The condition a of implies(a, b). The clause asks for b only where a holds.")
SIGNAL = Term("Signal", "A quantity that a clause tests, at each step of an episode.")
MARGIN = Term(
    "Margin",
    "How far an episode was from the other outcome, in the units of the test that came closest. It is positive for a "
    "success and negative for a failure.",
)

EXACT = Term("Exact", "Computed from the model's transition probabilities, with no sampling.")
NEVER_ENDING = Term("Never ending", "The episode goes on for ever, with neither a goal nor an unsafe event.")
PRODUCT = Term("Product", "The model that was solved. Its states also hold what the spec must remember of the past.")
CORNER = Term("Corner", "A policy at which the curve of the least cost against the risk bends.")
