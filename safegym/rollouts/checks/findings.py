"""What the checks of an environment can find. Each finding makes the run plainer, and tells the user why."""

from __future__ import annotations

from safegym.rollouts.schedule import Restart

_IN_SEQUENCE = "so the episodes ran in sequence"


def hidden_randomness(source: str = "") -> Restart:
    where = f" (`{source}`)" if source else ""
    return Restart(
        {"in_sequence": True, "repeatable": False},
        f"The environment holds randomness or state that reset(seed=...) does not fix{where}, {_IN_SEQUENCE}. The "
        "bounds take those to be independent, and the seed cannot repeat them. Draw from self.np_random to fix both.",
    )


def carried_state(name: str) -> Restart:
    return Restart(
        {"in_sequence": True},
        f"The environment carries `{name.partition('.')[2] or name}` from one episode to the next, {_IN_SEQUENCE}. "
        "The bounds take those to be independent.",
    )


def shared_state() -> Restart:
    return Restart({"in_sequence": True}, f"Copies of the environment share state, {_IN_SEQUENCE}.")


def unfaithful_copies() -> Restart:
    return Restart({"in_sequence": True}, f"Copies of the environment differ or fail, {_IN_SEQUENCE}.")


def constant_global_seed() -> Restart:
    return Restart({"in_sequence": True}, f"The environment seeds a global generator with a constant, {_IN_SEQUENCE}.")


def random_instances() -> Restart:
    return Restart(
        {"new_instances": True, "repeatable": False},
        "Each instance of the environment is drawn anew, so each episode ran in a new one, and the seed cannot repeat "
        "them. To ask about one instance, pass that.",
    )


def native_differs() -> Restart:
    return Restart({"native_vector_env": False})
