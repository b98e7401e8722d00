"""A scalar random walk, x' = x + u + N(0, σ²), whose safety has a closed form or a one-line recursion."""

import numpy as np
from scipy.special import ndtr

import safegym as sg

SIGMA = 0.2


def walk_log(size=4000, seed=0, reach=1.3, **columns):
    rng = np.random.default_rng(seed)
    x, u = rng.uniform(-reach, reach, (size, 1)), rng.uniform(-0.5, 0.5, (size, 1))
    after = x + u + SIGMA * rng.normal(size=x.shape)
    return sg.Transitions(x, u, after, **{name: make(after[:, 0]) for name, make in columns.items()})


def walk_truth(states, horizon, push=lambda x, step: 0 * x, bound=lambda step: 1.0):
    """The probability that |x_k| <= bound(k) for k = 1 to ``horizon``, by quadrature over cells."""
    edges = np.linspace(-1.5, 1.5, 601)
    cells, values = (edges[1:] + edges[:-1]) / 2, np.ones(600)
    for step in reversed(range(horizon)):
        x = cells if step else np.ravel(states)
        masses = np.diff(ndtr((edges - (x + push(x, step))[:, None]) / SIGMA), axis=1)
        values = masses @ (values * (np.abs(cells) <= bound(step + 1)))
    return values


def still(states):
    return np.zeros((len(states), 1))
