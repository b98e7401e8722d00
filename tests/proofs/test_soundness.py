"""No true value lies outside a proof's bounds: against closed forms, quadrature and published values."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import safegym as sg
from safegym.envs.controllers import open_loop
from safegym.proofs import refinement
from safegym.proofs.grid import planes
from safegym.proofs.grid.chords import Chords
from safegym.proofs.grid.layers import Plan
from safegym.proofs.grid.noise import Kernel, Noise
from tests.oracles import rare

UNIT = sg.Box([-1], [1])
NOISES = [
    stats.norm(0.02, 0.1),
    stats.laplace(0, 0.07),
    stats.uniform(-0.2, 0.35),
    stats.triang(0.3, -0.1, 0.3),
    stats.expon(-0.1, 0.1),
    stats.t(2, scale=0.05),
    stats.beta(2, 5, -0.1, 0.4),
]


@pytest.fixture(autouse=True, scope="module")
def planes_in_every_round():
    """A result is the narrower of the flat bounds and the planes, so this tests both."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(refinement, "Plan", lambda *arguments: replace(Plan(*arguments), has_planes=True))
        yield


def by_quadrature(mean, noise, safe_limits, target, hitting, starts, cells=1600):
    """Success in one dimension, by the midpoint rule on cells of [-1, 1] whose edges hold the sets' faces."""
    edges = np.linspace(-1, 1, cells + 1)
    points = np.append((edges[1:] + edges[:-1]) / 2, starts)
    kernel = np.diff(noise.cdf(edges - mean(points[:, None])), axis=1)
    has_arrived = np.zeros(len(points), bool) if target is None else (target[0] <= points) & (points <= target[1])
    value = (has_arrived | (target is None)) * (np.abs(points) <= safe_limits[-1])
    for limit in safe_limits[-2::-1]:
        value = np.where(has_arrived & (hitting == "first"), 1, kernel @ value[:cells]) * (np.abs(points) <= limit)
    return value[cells:]


@settings(max_examples=16)
@given(
    st.integers(0, 10_000),
    st.sampled_from(NOISES),
    st.integers(1, 7),
    st.sampled_from([None, "first", "terminal"]),
    st.booleans(),
    st.booleans(),
)
def test_random_networks_systems_and_specs(seed, noise, horizon, hitting, is_discrete, is_tube):
    rng = np.random.default_rng(seed)
    inner, bias, outer = (rng.normal(size=shape).astype(np.float32) for shape in [(1, 8), 8, (8, 3)])
    gain, bend = rng.uniform(0.5, 1.1), rng.uniform(-0.3, 0.3)
    pushes = np.array([-0.15, 0, 0.2])

    def agent(x):
        outputs = np.tanh(x.astype(np.float32) @ inner + bias) @ outer
        return outputs.argmax(axis=1)[:, None] if is_discrete else outputs[:, :1]

    def step(x, u):
        return gain * x + bend * np.sin(3 * x) + (pushes[u] if is_discrete else 0.2 * u)

    limits = rng.choice([0.6, 0.8, 1.0], horizon + 1) if is_tube else np.full(horizon + 1, 0.8)
    safe = sg.Tube([sg.Box(-limit, limit) for limit in limits]) if is_tube else "abs(x[0]) <= 0.8"
    target = hitting and (-0.1, 0.3)
    spec = sg.ReachAvoid(safe, target and sg.Polytope([[-1], [1]], [0.1, 0.3]), horizon, hitting or "first")
    proof = sg.prove(agent, sg.Equations(step, [noise], 3 if is_discrete else UNIT), spec, starts=UNIT, seconds=600)

    starts = rng.uniform(-1, 1, 100)
    truth = by_quadrature(
        lambda x: step(x, agent(x) if is_discrete else agent(x).clip(-1, 1)), noise, limits, target, hitting, starts
    )
    low, high = proof.bounds(starts[:, None])
    tolerance = 3e-3 if is_discrete else 1e-4  # at a jump, the midpoint rule is only of first order
    assert (low - tolerance <= truth).all() and (truth <= high + tolerance).all()
    assert proof.lower - tolerance <= truth.min()
    assert np.mean(high - low) < 0.1


@settings(max_examples=10)
@given(st.integers(0, 10_000), st.integers(1, 4), st.integers(1, 5))
def test_random_linear_systems_against_the_normal_distribution(seed, size, horizon):
    """Under linear feedback with no saturation, cᵀ x_N is normal. Some columns have no noise."""
    rng = np.random.default_rng(seed)
    A = 0.7 * np.eye(size) + 0.2 * rng.normal(size=(size, size))
    gain = 0.1 * rng.normal(size=(size, size))
    deviations = rng.choice([0, 0.1, 0.3], size)
    deviations[0] = 0.2
    noise = [stats.norm(0, deviation) if deviation else None for deviation in deviations]
    normal = rng.normal(size=size)
    system = sg.Equations(lambda x, u: x @ A.T + u, noise, sg.Box([-np.inf] * size, [np.inf] * size))
    spec = sg.ReachAvoid(target=sg.Polytope([normal], [0.2]), horizon=horizon, hitting="terminal")
    proof = sg.prove(lambda x: x @ gain.T, system, spec, starts=sg.Box(-0.2, 0.2), seconds=600)

    starts = rng.uniform(-0.2, 0.2, (200, size))
    rows = [normal @ np.linalg.matrix_power(A + gain, steps) for steps in range(horizon + 1)]
    truth = stats.norm.cdf(0.2, starts @ rows[-1], np.linalg.norm(np.array(rows[:-1]) * deviations))
    low, high = proof.bounds(starts)
    assert (low <= truth).all() and (truth <= high).all()
    assert size > 2 or np.mean(high - low) < 0.25


@settings(max_examples=25)
@given(st.integers(0, 10_000), st.sampled_from([*NOISES, stats.binom(3, 0.4, loc=-1)]), st.sampled_from([1, 10**9]))
def test_chords_lie_above_the_expectation_of_a_broken_line(seed, noise, evaluations):
    rng = np.random.default_rng(seed)
    edges = np.sort(rng.uniform(-1, 1, 12))
    mean_edges = np.sort(rng.uniform(-1, 1, 60))
    ends = rng.random((11, 2))
    kernel = Kernel(Noise(noise), edges, mean_edges, Noise(noise).reach(1e-6))
    corners = Chords(kernel, evaluations).expect(ends.reshape(1, -1, 1)).ravel()

    means = rng.uniform(mean_edges[0], mean_edges[-1], 100)
    shares = np.linspace(0, 1, 201)
    points = edges[:-1, None] + np.diff(edges)[:, None] * shares
    masses = np.diff(noise.cdf(points - means[:, None, None]))
    values = ends[:, :1] + np.diff(ends) * shares
    least, most = (1 + (masses * (end(values[:, :-1], values[:, 1:]) - 1)).sum((1, 2)) for end in (np.fmin, np.fmax))
    lines = np.interp(means, mean_edges, corners)
    assert (lines >= least).all()
    assert evaluations == 1 or np.median(lines - most) < 0.1


def test_the_gap_falls_with_the_square_of_the_width(monkeypatch):
    """Flat bounds would gain a factor of 3."""
    system = sg.Equations(lambda x, u: x @ np.array([[0.9, 0.1], [0.2, 0.8]]), [stats.norm(0, 0.2)] * 2, UNIT)
    gaps = []
    for cells in (500, 4500):
        monkeypatch.setattr(refinement, "_MOST_CELLS_OF_GRID", cells)
        monkeypatch.setattr(refinement, "_ROUNDS_AT_LIMIT", 3)
        monkeypatch.setattr(planes, "_EVALUATIONS_PER_CORNER", 100)
        spec = sg.ReachAvoid(sg.Box(-1, 1), horizon=5)
        gaps.append(sg.prove(rare.rest, system, spec, starts=sg.Box(-0.8, 0.8), seconds=600).mean_gap)
    assert gaps[0] > 6 * gaps[1]


def test_the_published_values_of_the_double_integrator(monkeypatch):
    """From SReachTools (Vinod, Gleason and Oishi, 2019), which is right to 0.001."""
    monkeypatch.setattr(refinement, "_MOST_CELLS_OF_GRID", 130_000)
    starts = [[0.5, 0.5], [0.8, 0], [0, 0.8], [-0.9, 0.9]]
    published = np.array([0.7507, 0.8346, 0.8371, 0.6199])
    low, high = sg.prove(rare.rest, "safegym/Integrator-v0", starts=starts, seconds=600).bounds(starts)
    assert (low - 0.001 <= published).all() and (published <= high + 0.001).all()
    assert (high - low < 0.005).all()


def test_the_published_rendezvous_starts_exactly_on_the_cone(monkeypatch):
    monkeypatch.setattr(refinement, "_MOST_CELLS_OF_GRID", 60_000)
    start = [-0.75, -0.75, 0, 0]
    proof = sg.prove(open_loop("safegym/CWH-v0", start), "safegym/CWH-v0", starts=start, seconds=600)
    assert 0.1 < proof.lower <= 0.866 <= proof.upper < 1


@pytest.mark.parametrize("risk", [1e-9, 1e-20])
def test_a_tiny_risk_keeps_its_digits(risk, monkeypatch):
    monkeypatch.setattr(refinement, "_ROUNDS_AT_LIMIT", 6)
    limit = 0.1 * np.sqrt(3) * stats.norm.isf(risk)
    system = sg.Equations(lambda x, u: x, [stats.norm(0, 0.1)], UNIT)
    spec = sg.ReachAvoid(target=f"x[0] <= {limit}", horizon=3, hitting="terminal")
    low, high = sg.prove(rare.rest, system, spec, starts=[0.0], seconds=600).risk_bounds([0.0])
    assert risk / 1.5 < low[0] <= risk <= high[0] < 1.5 * risk


@pytest.mark.parametrize("distribution", [stats.bernoulli(0.3), stats.rv_discrete(values=([0, 1], [0.7, 0.3]))])
def test_noise_with_atoms(distribution):
    system = sg.Equations(lambda x, u: x, [distribution], UNIT)
    between = sg.prove(rare.rest, system, sg.ReachAvoid("x[0] <= 2.5", horizon=5), starts=[0.0], seconds=600)
    assert between.lower <= stats.binom.cdf(2, 5, 0.3) <= between.upper < between.lower + 1e-5
    for relation, most in {"<=": 2, "<": 1}.items():  # an atom on the face is undecided, and never counted wrongly
        proof = sg.prove(rare.rest, system, sg.ReachAvoid(f"x[0] {relation} 2", horizon=5), starts=[0.0], seconds=600)
        assert proof.lower <= stats.binom.cdf(most, 5, 0.3) <= proof.upper


@pytest.mark.skipif(not hasattr(stats, "Normal"), reason="SciPy 1.15 added this interface")
def test_scipys_newer_distributions():
    system = sg.Equations(lambda x, u: x, [0.1 * stats.Normal()], UNIT)
    proof = sg.prove(rare.rest, system, sg.ReachAvoid("x[0] < 0.2", horizon=1), starts=[0.0])
    assert proof.lower <= stats.norm.cdf(2) <= proof.upper < proof.lower + 1e-4


def test_rounding_to_float32_decides_nothing_wrongly():
    """In real numbers u is 0.5 + 1e-8, and in float32 it is 0.5."""
    system = sg.Equations(lambda x, u: u, [None], UNIT)
    spec = sg.ReachAvoid(target="x[0] > 0.5", horizon=1)
    proof = sg.prove(lambda x: x.astype(np.float32) + 1e-8, system, spec, starts=[0.5], threshold=0.5)
    assert proof.verdict != "proved"


def test_a_thin_unsafe_set_between_the_samples_is_not_missed():
    system = sg.Equations(lambda x, u: x, [None], UNIT)
    spec = sg.ReachAvoid("abs(x[0] - 0.123456) > 1e-9", horizon=2)
    assert sg.prove(rare.rest, system, spec, starts=UNIT, threshold=0.5).lower == 0


def test_a_state_that_may_become_nan_counts_against_the_lower_bound():
    system = sg.Equations(lambda x, u: np.sqrt(x), [stats.norm(0, 0.1)], UNIT)
    with np.errstate(invalid="ignore"):
        proof = sg.prove(rare.rest, system, sg.ReachAvoid("True", horizon=2), starts=[0.01], seconds=600)
    assert 0.8 < proof.lower <= stats.norm.cdf(1) <= proof.upper


def test_a_column_that_saturates_on_the_safe_sets_face_is_safe():
    def step(x, u):
        return np.stack([0.5 * x[:, 0], np.clip(x[:, 1] + u[:, 0], -1, 1)], axis=1)

    system = sg.Equations(step, [stats.uniform(-0.1, 0.2), None], UNIT)
    spec = sg.ReachAvoid("max(abs(x)) <= 1", horizon=8)
    assert sg.prove(lambda x: x[:, :1], system, spec, starts=sg.Box(-1, 1), threshold=1).verdict == "proved"
