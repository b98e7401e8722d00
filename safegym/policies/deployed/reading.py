"""Which output of a network is the action, and what is still to be done to it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.frames import Layout
from safegym.policies.deployed.interface import Arrays, Lineage
from safegym.policies.policy import draw

CONTINUOUS_RULES = ("clip", "rescale", "tanh")
DISCRETE_RULES = ("logits", "probabilities")
RULES = (*CONTINUOUS_RULES, *DISCRETE_RULES, "raw")
"""The values of ``actions=``, which ``load_policy`` describes."""

_ACTION_NAME = re.compile(r"actions?", re.IGNORECASE)
_OTHER_NAME = re.compile(r"values?|log_?probs?|entropy|(log_?)?std", re.IGNORECASE)
_SATURATED = 0.99
"""An output that comes this near to ±1 and never passes it is taken to be squashed."""
_QUANTISATION_STEP = 0.01
"""How far past ±1 a squashed output may lie once it is rounded to 8 bits."""


@dataclass(frozen=True)
class Reading:
    """From a network's outputs to actions.

    Attributes:
        output: The name of the one that decides.
        rule: One of ``RULES``.
        layout: Of the action space, if that is known.
    """

    output: str
    rule: str
    layout: Layout | None

    def __call__(self, outputs: Arrays, rng: np.random.Generator | None) -> np.ndarray:
        """n actions. With ``rng``, logits and probabilities are sampled, and otherwise the largest wins."""
        if self.output not in outputs:
            raise PolicyError(f"The output {self.output} has no row for each observation. Pass batched=False.")
        values = outputs[self.output]
        if values.dtype == np.float16:
            values = values.astype(np.float32)
        is_masked = values == -np.inf if self.rule == "logits" else False
        if not (np.isfinite(values) | is_masked).all():  # argmax and clip would hide them
            raise PolicyError("The network returned NaN or infinity for a finite state. Check its weights.")
        return self.convert(values, rng)

    def convert(self, values: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """The same from the ``(n, ...)`` values of the output that decides, which are not checked."""
        if self.rule in DISCRETE_RULES:
            return self._choose(values.reshape(len(values), -1).astype(float), rng)
        if self.layout is None:
            return values
        values = values.reshape(len(values), *((-1,) if self.layout.nested else self.layout.fields[0].shape))
        box = self.layout.space
        if self.rule == "raw" or not isinstance(box, spaces.Box):
            return values
        if self.rule == "tanh":
            values = np.tanh(values)
        if self.rule != "clip":
            values = box.low + 0.5 * (values + 1.0) * (box.high - box.low)
        return values.clip(box.low, box.high)

    def _choose(self, scores: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        counts = _counts(self.layout) or (scores.shape[1],)
        if scores.shape[1] != sum(counts):  # one number for each yes or no
            against = np.zeros_like(scores) if self.rule == "logits" else 1 - scores
            scores = np.stack([against, scores], axis=2).reshape(len(scores), -1)
        if self.rule == "probabilities" and (scores < 0).any():
            raise PolicyError('The network returned a probability outside [0, 1]. For logits, pass actions="logits".')
        choices = []
        for group in np.split(scores, np.cumsum(counts[:-1], dtype=int), axis=1):
            if rng is None:
                choices.append(group.argmax(axis=1))
            else:
                choices.append(
                    draw(np.exp(group - group.max(1, keepdims=True)) if self.rule == "logits" else group, rng)
                )
        if self.layout is None or not _counts(self.layout):
            return choices[0]
        actions = np.column_stack(choices) + [first for part in self.layout.fields for first in part.first or ()]
        return actions if self.layout.nested else actions.reshape(len(actions), *self.layout.fields[0].shape)


def choose_reading(
    outputs: Arrays,
    lineages: Mapping[str, Lineage],
    layout: Layout | None,
    *,
    output: str | int | None,
    rule: str | None,
) -> Reading:
    """Work out what a network's outputs mean.

    Args:
        outputs: Each ``(n, ...)``, for the trial observations.
        lineages: How each was computed.
        layout: Of the action space, if that is known.
        output: The name or the position of the one to use, if the user has said so.
        rule: What to do to it, if the user has said so.

    Raises:
        PolicyError: If no output fits the action space, or more than one meaning is possible.
    """
    if rule is not None:
        _check_rule(rule, layout)
    listed = ", ".join(f"{name} {values.dtype}{list(values.shape[1:])}" for name, values in outputs.items())
    names = list(outputs)
    if isinstance(output, int) and 0 <= output < len(names):
        names = [names[output]]
    elif output is not None:
        if output not in names:
            raise PolicyError(f"The network has no output {output!r}. Give a position from 0, or a name: {listed}.")
        names = [str(output)]
    # This comes before the shapes are compared, or a network for another env would have its value read as the action.
    possible = _possible_actions(names, outputs, lineages)
    names = [name for name in possible if _fits(outputs[name], layout, rule)]
    if not names:
        raise PolicyError(
            f"The output {' or '.join(possible)} does not fit the action space {layout}. The network gives: "
            f"{listed or 'no array'}. Use the environment that it was trained on, or choose another with output=."
        )
    if _counts(layout) and len(names) > 1:
        names = _distinct_choices(names, outputs, layout, rule)
    elif layout is not None and layout.size == 1 and not _counts(layout):  # one number may as well be a value
        names = possible
    if len(names) > 1:
        raise PolicyError(
            f"The outputs {' and '.join(names)} could each be the action. The network gives: {listed}. Say which, by "
            f'its position or its name: load_policy(path, output=0), or "PATH output=0" on the command line.'
        )
    name = names[0]
    return Reading(name, rule or _default_rule(outputs[name], lineages.get(name, Lineage()), layout), layout)


def _counts(layout: Layout | None) -> tuple[int, ...]:
    """The number of choices in each column of a discrete space; empty for any other."""
    if layout is None or not layout.discrete.all():
        return ()
    return tuple(count for part in layout.fields for count in part.counts or ())


def _width(values: np.ndarray) -> int:
    return math.prod(values.shape[1:])


def _check_rule(rule: str, layout: Layout | None) -> None:
    box = None if layout is None else layout.space
    if rule in CONTINUOUS_RULES and not (isinstance(box, spaces.Box) and (rule == "clip" or box.is_bounded())):
        raise PolicyError(
            f'actions="{rule}" needs the bounds of a Box action space, and here that is {box or "not known"}. '
            "Use the policy with an environment that has them, or with a log that was collected from one."
        )
    if rule in DISCRETE_RULES and box is not None and not _counts(layout):
        raise PolicyError(f'actions="{rule}" needs a discrete action space, and this is {box}. Leave it out.')


def _fits(values: np.ndarray, layout: Layout | None, rule: str | None) -> bool:
    if values.dtype.kind not in "biuf" or layout is None:
        return values.dtype.kind in "biuf"
    counts = _counts(layout)
    if rule in DISCRETE_RULES:
        return not counts or _width(values) == sum(counts) or (set(counts) == {2} and _width(values) == len(counts))
    return _width(values) == layout.size or (rule is None and bool(counts) and _width(values) == sum(counts))


def _possible_actions(names: list[str], outputs: Arrays, lineages: Mapping[str, Lineage]) -> list[str]:
    """Narrow the outputs by what the network itself says of them. Their order is never taken as a sign."""

    def is_critics(name: str) -> bool:
        return any("value_net" in weights for weights in lineages.get(name, Lineage()).weights)

    names = [name for name in names if _ACTION_NAME.fullmatch(name)] or names
    names = [name for name in names if not _OTHER_NAME.fullmatch(name)] or names
    if any(map(is_critics, outputs)):
        # SB3's actor-critic policy gives actions (n, m), values (n, 1) and log-probabilities (n,).
        names = [name for name in names if not is_critics(name)] or names
        names = [name for name in names if outputs[name].ndim > 1 or outputs[name].dtype.kind != "f"] or names
    return names


def _distinct_choices(names: list[str], outputs: Arrays, layout: Layout | None, rule: str | None) -> list[str]:
    """Of the outputs that fit a discrete space, those that can be actions. Logits beside their own argmax are one."""
    logits = [name for name in names if rule in DISCRETE_RULES or _width(outputs[name]) == sum(_counts(layout))]
    whole = [name for name in names if name not in logits and _is_whole(outputs[name])]
    if len(logits) == len(whole) == 1:
        likeliest = Reading(logits[0], "logits", layout)(outputs, None)
        if np.array_equal(likeliest.ravel(), outputs[whole[0]].ravel()):
            return whole
    return [*logits, *whole] or names


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool((values == np.floor(values))[np.isfinite(values)].all())


def _default_rule(values: np.ndarray, lineage: Lineage, layout: Layout | None) -> str:
    if layout is None:
        return "raw"
    if counts := _counts(layout):
        if _width(values) == sum(counts):
            return "logits"
        if set(counts) == {2} and not _is_whole(values):
            raise PolicyError(
                f"The network gives one fraction for each yes or no of {layout}. Say what it is: load_policy(path, "
                'actions="logits") for yes above 0, or actions="probabilities" for yes above 0.5. On the command '
                'line: "PATH actions=logits".'
            )
        return "raw"
    box = layout.space
    if not isinstance(box, spaces.Box):
        return "raw"
    if box.is_bounded() and ((box.low != -1).any() or (box.high != 1).any()) and _may_be_squashed(values, lineage):
        raise PolicyError(
            f"The network's output stays within [-1, 1], and the action space is {box}. If [-1, 1] stands for those "
            'bounds, as in an export of SB3\'s SAC, TD3 or DDPG, give load_policy(path, actions="rescale"). If the '
            'output is the action itself, give actions="clip". On the command line: "PATH actions=rescale".'
        )
    return "clip"


def _may_be_squashed(values: np.ndarray, lineage: Lineage) -> bool:
    largest = float(np.abs(values[np.isfinite(values)].astype(float)).max(initial=0))
    return largest <= 1 + _QUANTISATION_STEP and (lineage.squashed is not False or largest >= _SATURATED)
