import numpy as np
import pytest

from safegym.embedding.learning.mean import _sparse_solve


@pytest.mark.parametrize("seed", range(5))
def test_more_features_than_noiseless_rows(seed):
    """The kernel features can then imitate the linear terms, so the normal equations are close to singular."""
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(24, 3))
    design = np.column_stack([np.ones(24), inputs, rng.normal(size=(24, 34))])
    targets = 2 * inputs[:, 0]

    weights, _, priors = _sparse_solve(design.T @ design, design.T @ targets, k=4, ridge=3e-10, noise=1e-12)

    assert design @ weights == pytest.approx(targets, abs=1e-6)
    assert (priors > 0).all()
