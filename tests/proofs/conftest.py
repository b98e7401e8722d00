import pytest

from safegym.proofs import refinement


@pytest.fixture(autouse=True, scope="package")
def few_cells():
    """A proof then ends at a limit of cells and not of time, so it is quick, and the same on every machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(refinement, "_MOST_CELLS_OF_GRID", 12_000)
        patch.setattr(refinement, "MOST_PER_AXIS", 400)
        patch.setattr(refinement, "_ROUNDS_AT_LIMIT", 1)
        yield
