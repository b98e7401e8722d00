"""Logs of every shape, kernels, files and refusals."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from scipy.special import ndtr
from scipy.stats import poisson
from threadpoolctl import threadpool_info, threadpool_limits

import safegym as sg
from safegym.embedding import Model, Residual
from safegym.errors import ArgumentError, DataError, LimitError, PolicyError, SpecError
from safegym.frames import Layout
from safegym.policies import FunctionPolicy
from tests.oracles.walks import still, walk_log, walk_truth

STATES = np.linspace(-0.9, 0.9, 10)[:, None]
SPEC = sg.ReachAvoid(sg.Box(-1, 1), horizon=3)
SAMPLE = Path(__file__).parents[1] / "stored" / "model-v1.npz"


def cauchy(a, b):
    return 1 / (1 + ((a[:, None] - b) ** 2).sum(axis=2))


def bent_log(size=2000):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (size, 1))
    return sg.Transitions(x, None, x**2 - x**3 + 0.2 * rng.normal(size=x.shape))


@pytest.mark.parametrize("kernel", [None, "gaussian", "laplacian", "polynomial", cauchy, "linear"])
def test_kernels(kernel):
    safety = sg.fit(bent_log(), method=Residual(kernel)).evaluate(None, sg.ReachAvoid("x[0] <= 0.95", horizon=1))
    error = np.abs(safety(STATES) - ndtr((0.95 - STATES**2 + STATES**3)[:, 0] / 0.2)).max()
    assert error < (0.25 if kernel == "linear" else 0.06)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1e-2, 1e6)])
def test_units_do_not_matter(scale, offset):
    log = walk_log()
    model = sg.fit(sg.Transitions(offset + scale * log.states, log.actions / scale, offset + scale * log.next_states))
    safety = model.evaluate(still, sg.ReachAvoid(sg.Box(offset - scale, offset + scale), horizon=3))
    assert np.abs(safety(offset + scale * STATES) - walk_truth(STATES, 3)).max() < 0.03


def test_a_deterministic_system_gets_a_sharp_answer():
    x = np.random.default_rng(0).uniform(-1.5, 1.5, (200, 1))
    safety = sg.fit(sg.Transitions(x, None, 1.1 * x)).evaluate(None, SPEC)
    assert safety([[1.1**-3 - 0.002], [1.1**-3 + 0.002]]).tolist() == [1, 0]


@pytest.mark.parametrize("size", [20, 60])
@pytest.mark.parametrize("horizon", [3, 30])
def test_a_tiny_log_gives_a_wide_interval_that_holds(size, horizon):
    safety = sg.fit(walk_log(size)).evaluate(still, SPEC.replace(horizon=horizon), quick=True)
    (low, high) = safety.interval(STATES)
    truth = walk_truth(STATES, horizon)
    assert ((low <= truth) & (truth <= high)).mean() >= 0.9


def test_nothing_ever_changes():
    x = np.full((50, 2), 0.5)
    safety = sg.fit(sg.Transitions(x, None, x)).evaluate(None, SPEC.replace(horizon=30), quick=True)
    assert safety([[0.5, 0.5], [0.4, 0.5]]) == pytest.approx([1, 0], abs=1e-3)


def test_dict_states_with_a_category():
    log = walk_log()
    rng = np.random.default_rng(1)
    layout = Layout.of(spaces.Dict({"gear": spaces.Discrete(3), "x": spaces.Box(-9, 9, (1,))}))
    gear = rng.integers(3, size=(len(log), 1))
    after = log.next_states + np.array([0, 0.2, -0.1])[gear]
    model = sg.fit(sg.Transitions(np.hstack([gear, log.states]), log.actions, np.hstack([gear, after]), layout=layout))
    safety = model.evaluate(lambda s: 0 * s["x"], sg.ReachAvoid('abs(x["x"][0]) <= 1', horizon=3))
    values = safety({"gear": np.ones(10, int), "x": STATES})
    assert np.abs(values - walk_truth(STATES, 3, lambda x, _: 0.2)).max() < 0.05


def test_many_columns_that_all_matter():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (4000, 80))
    A = rng.choice([-0.1, 0.1], (80, 80))
    model = sg.fit(sg.Transitions(x, None, x @ A.T + 0.2 * rng.normal(size=x.shape)))
    starts = x[:20][x[:20, 0] <= 0.3]
    values = model.evaluate(None, sg.ReachAvoid("x[0] <= 0.3", horizon=1))(starts)
    assert np.abs(values - ndtr((0.3 - starts @ A[0]) / 0.2)).mean() < 0.04


def test_the_seed_fixes_the_answer():
    first, second = (sg.fit(walk_log(), seed=4).evaluate(still, SPEC.replace(horizon=30), quick=True) for _ in range(2))
    assert np.array_equal(first.interval(STATES), second.interval(STATES))


def wide_log():
    x = np.random.default_rng(0).uniform(-1, 1, (100, 70))
    return sg.Transitions(x, None, 0.5 * x + 0.2 * x[::-1])


@pytest.mark.parametrize(
    ("make", "method"),
    [
        (bent_log, None),
        (bent_log, Residual("linear")),
        (wide_log, None),
        (lambda: walk_log(300, terminated=lambda y: y > 1, info=lambda y: {"a/b": y}), None),
        (lambda: sg.collect("FrozenLake-v1", None, 500), None),
        (lambda: walk_log(300), sg.Classic(0.2, 0.5)),
    ],
)
def test_save_and_load(make, method, tmp_path):
    log = make()
    model = sg.fit(log, method=method)
    policy = None if log.actions is None else still
    model.save(tmp_path / "model.npz")
    spec = sg.ReachAvoid("not terminated and x[0] <= 0.9", horizon=2)
    before, after = (m.evaluate(policy, spec) for m in (model, Model.load(tmp_path / "model.npz")))
    assert np.array_equal(before(log.states[:5]), after(log.states[:5]))
    assert np.array_equal(before.interval(log.states[:5]), after.interval(log.states[:5]))


@pytest.mark.parametrize("version", [1, 2])
def test_the_stored_sample_opens(version):
    """It was fitted to ``walk_log(400)``."""
    model = Model.load(SAMPLE.with_stem(f"model-v{version}"))
    assert np.abs(model.evaluate(still, SPEC)(STATES) - walk_truth(STATES, 3)).max() < 0.1


def test_a_file_of_version_1_keeps_its_kernel():
    """It was fitted to ``bent_log(300)``, for which the data would choose another."""
    assert "laplacian" in repr(Model.load(SAMPLE.with_stem("model-v1-laplacian")))
    assert "laplacian" not in repr(sg.fit(bent_log(300)))


def test_stored_samples_of_the_other_kinds_open():
    classic, counts, wide = (Model.load(SAMPLE.with_stem(f"model-v1-{kind}")) for kind in ("classic", "counts", "wide"))
    fresh = sg.fit(walk_log(400), method=sg.Classic(0.2, 0.01))
    assert classic.evaluate(still, SPEC)(STATES) == pytest.approx(fresh.evaluate(still, SPEC)(STATES), abs=1e-5)
    # State 0 stayed put in three steps of four.
    assert counts.evaluate(None, sg.ReachAvoid("x[0] == 0", horizon=2))([[0]]) == pytest.approx([0.75**2])
    # Each of 66 columns doubled.
    doubled = wide.evaluate(None, sg.ReachAvoid("x[0] < 0.5", horizon=1))
    assert doubled(np.eye(66)[[0, 0]] * [[0.2], [0.3]]).tolist() == [1, 0]


def test_files_that_cannot_be_written_or_read(tmp_path):
    with pytest.raises(ArgumentError, match="own kernel"):
        sg.fit(bent_log(), method=Residual(cauchy)).save(tmp_path / "own.npz")
    assert not list(tmp_path.iterdir())
    walk_log(30).save(tmp_path / "log.npz")
    with pytest.raises(DataError, match="not a safegym model"):
        Model.load(tmp_path / "log.npz")
    with np.load(SAMPLE) as arrays:
        np.savez(tmp_path / "cut.npz", **{name: arrays[name] for name in arrays.files[:-1]})
    with pytest.raises(DataError, match="damaged"):
        Model.load(tmp_path / "cut.npz")


class Recurrent(FunctionPolicy):
    remembers = True


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda m: sg.fit("log.npz"), ArgumentError, "Transitions.load"),
        (lambda m: sg.fit(m.log, method=sg.Classic), ArgumentError, "method"),
        (lambda m: sg.fit(walk_log(5)), DataError, "at least 20"),
        (lambda m: Residual("rbf"), ArgumentError, "gaussian"),
        (lambda m: sg.fit(m.log, method=Residual(lambda a, b: a)), ArgumentError, "kernel returned"),
        (lambda m: sg.fit(wide_log(), method=Residual("gaussian")), LimitError, "64"),
        (lambda m: sg.Classic(sigma=0), ArgumentError, "sigma"),
        (lambda m: sg.fit(walk_log(100_000), method=sg.Classic()), LimitError, "default method"),
        (lambda m: m.evaluate(None, SPEC), PolicyError, "needs a policy"),
        (lambda m: sg.fit(bent_log(50)).evaluate(still, SPEC), PolicyError, "no actions"),
        (lambda m: m.evaluate(Recurrent(still), SPEC), PolicyError, "remembers"),
        (lambda m: m.evaluate(lambda x: np.zeros((len(x), 2)), SPEC), PolicyError, "shape"),
        (lambda m: m.evaluate(still, "x[0] < 1"), SpecError, "ReachAvoid"),
        (lambda m: m.evaluate(still, sg.ReachAvoid("x[3] < 1", horizon=2)), SpecError, "past the end"),
        (lambda m: m.evaluate(still, sg.ReachAvoid("reward > 0", horizon=2)), SpecError, "does not hold"),
        (lambda m: m.evaluate(still, SPEC)(STATES, step=4), ArgumentError, "0 to 3"),
        (lambda m: m.evaluate(still, SPEC)(np.zeros((3, 2))), DataError, "shape"),
        (lambda m: m.maximize(SPEC), ArgumentError, "candidates"),
        (lambda m: m.maximize(SPEC, actions=[np.nan]), ArgumentError, "finite"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call(sg.fit(walk_log(100)))


def test_counts_reach_the_users_functions_as_integers():
    rng = np.random.default_rng(0)
    reorder = np.where(np.arange(1000) < 100, 14, 6)
    x = rng.integers(0, 300, (3000, 1))
    u = rng.integers(0, 21, (3000, 1))
    model = sg.fit(sg.Transitions(x, u, x + u - rng.poisson(10, x.shape)))
    safety = model.evaluate(lambda stock: reorder[stock], sg.ReachAvoid("x[0] >= 92", horizon=2))
    truth = sum(poisson.pmf(k, 10) * poisson.cdf(109 - k + reorder[109 - k] - 92, 10) for k in range(18))
    assert safety([95]) == pytest.approx([truth], abs=0.03)


def test_one_bent_input_among_many():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1.3, 1.3, (4000, 20))
    after = 0.1 * rng.normal(size=x.shape) + np.outer(0.3 * np.sin(3 * x[:, 1]), np.arange(20) == 0)
    safety = sg.fit(sg.Transitions(x, None, after)).evaluate(None, sg.ReachAvoid("x[0] <= 0.2", horizon=1))
    starts = np.outer(STATES, np.arange(20) == 1)
    assert np.abs(safety(starts) - ndtr(2 - 3 * np.sin(3 * STATES[:, 0]))).max() < 0.08


def test_blas_runs_on_one_thread_and_is_put_back():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    seen = set()
    with threadpool_limits(2, "blas"):
        before = threads()
        sg.fit(walk_log(100)).evaluate(lambda x: seen.update(threads()) or still(x), SPEC).interval(STATES)
        assert (seen, threads()) == ({1}, before)
