"""Which optimisations a run uses to play its episodes.

The result of a run is defined by the *plain* schedule: each episode has a fresh copy of the agent, called on one state
at a time, in the environment as the user gave it. Batched calls, copies of the environment and native vector envs are
faster, and a run starts with all of them. When a check finds that one behaves differently, it raises ``Restart``: every
episode so far is discarded, and the run begins again without that optimisation.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from safegym.errors import SafeGymError

AgentCalls = Literal["batch", "state", "episode"]


@dataclass(frozen=True)
class Schedule:
    """The optimisations in use. A certificate stores it, since the seed's streams depend on it.

    Attributes:
        agent_calls: ``"batch"``: one call for the states of many episodes. ``"state"``: one call for each state.
            ``"episode"``: one episode at a time, each with a fresh copy of the agent.
        in_sequence: One environment plays the episodes in order, in this process.
        new_instances: Each episode gets a newly constructed environment.
        native_vector_env: A registered vector env may stand in for the plain one.
        cast_actions: Actions are cast to the type of the action space, because the environment rejects any other.
        repeatable: The seed fixes the episodes. Otherwise they all run in this process.
        episode_timeout: Seconds after which an episode is given up as undecided.
    """

    agent_calls: AgentCalls = "batch"
    in_sequence: bool = False
    new_instances: bool = False
    native_vector_env: bool = True
    cast_actions: bool = False
    repeatable: bool = True
    episode_timeout: float | None = None

    def is_as_plain_as(self, other: Schedule) -> bool:
        """Whether every optimisation that is turned off in ``other`` is also turned off here."""
        calls = get_args(AgentCalls)
        return (
            calls.index(self.agent_calls) >= calls.index(other.agent_calls)
            and self.in_sequence >= other.in_sequence
            and self.new_instances >= other.new_instances
            and self.native_vector_env <= other.native_vector_env
        )

    def after(self, restart: Restart) -> Schedule:
        """This schedule with the changes that ``restart`` asks for."""
        return replace(self, **restart.changes)


class Restart(SafeGymError):
    """A check found that the episodes so far may differ from plain ones. Users never see it.

    Args:
        changes: The fields of ``Schedule`` that make the run plainer.
        note: What the certificate tells the user, if anything.
    """

    def __init__(self, changes: dict[str, Any], note: str = "") -> None:
        super().__init__(changes, note)
        self.changes = changes
        self.note = note
