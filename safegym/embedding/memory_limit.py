"""Refusing work that would not fit in memory, before it starts."""

from safegym.errors import LimitError

MAX_BYTES = 4 * 2**30


def check_memory(size: float, what: str, remedy: str) -> None:
    """Raise ``LimitError`` if some work needs more than ``MAX_BYTES``.

    Args:
        size: The bytes that it needs.
        what: Names the work, as the subject of the message.
        remedy: What the user can do instead, with no full stop.
    """
    if size > MAX_BYTES:
        raise LimitError(
            f"{what} needs about {size / 2**30:,.1f} GiB of memory; the limit is {MAX_BYTES / 2**30:.0f} GiB. {remedy}."
        )
