"""What the checks of an environment can find. Each finding turns off an optimisation, and tells the user why."""

from __future__ import annotations

from safegym.rollouts.schedule import Restart

_IN_SEQUENCE = "so the episodes ran in sequence"


def hidden_randomness(source: str = "") -> Restart:
    """The same seed gave two different episodes. ``source`` names the generator responsible, if that is known."""
    where = f" (`{source}`)" if source else ""
    return Restart(
        {"in_sequence": True, "repeatable": False},
        f"The environment holds randomness or state that reset(seed=...) does not fix{where}, {_IN_SEQUENCE}. The "
        "bounds take those to be independent, and the seed cannot repeat them. Draw from self.np_random to fix both.",
    )


def carried_state(name: str) -> Restart:
    """The attribute ``name``, given as ``Class.attribute``, survives a reset and the step after it."""
    return Restart(
        {"in_sequence": True},
        f"The environment carries `{name.partition('.')[2] or name}` from one episode to the next, {_IN_SEQUENCE}. "
        "The bounds take those to be independent.",
    )


def shared_state() -> Restart:
    """Resetting or stepping one copy changed another."""
    return Restart({"in_sequence": True}, f"Copies of the environment share state, {_IN_SEQUENCE}.")


def unfaithful_copies() -> Restart:
    """A copy could not be made, raised, hung, or held other values than the original."""
    return Restart({"in_sequence": True}, f"Copies of the environment differ or fail, {_IN_SEQUENCE}.")


def constant_global_seed() -> Restart:
    """A reset reseeds a global generator with a constant, which would also affect the episodes running beside it."""
    return Restart({"in_sequence": True}, f"The environment seeds a global generator with a constant, {_IN_SEQUENCE}.")


def random_instances() -> Restart:
    """The constructor draws random numbers, so a fixed set of instances would not represent the environment."""
    return Restart(
        {"new_instances": True, "repeatable": False},
        "Each instance of the environment is drawn anew, so each episode ran in a new one, and the seed cannot repeat "
        "them. To ask about one instance, pass that.",
    )


def native_differs() -> Restart:
    """The registered vector env does not match the plain one. The run is only slower, so the user gets no note."""
    return Restart({"native_vector_env": False})
