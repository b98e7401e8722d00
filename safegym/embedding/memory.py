"""Refusing work that would not fit in memory, before it starts."""

from safegym.errors import LimitError

MAX_BYTES = 4 * 2**30


def reserve(size: float, what: str, remedy: str) -> None:
    if size > MAX_BYTES:
        raise LimitError(
            f"{what} needs about {size / 2**30:,.1f} GiB of memory; the limit is {MAX_BYTES / 2**30:.0f} GiB. {remedy}."
        )
