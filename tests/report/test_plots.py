import numpy as np
import pytest
from scipy.stats import norm

import safegym as sg
from safegym import report
from safegym.embedding import Safety
from tests.report.pages import INTEGRATOR, PARK, Drift, axis, brake, idle, refuted


class Ramp(Safety):
    """The value is x[0] - x[2], and nothing is known past x[1] = 0.8."""

    def _shares(self, states, step):
        unknown = states[:, 1] > 0.8
        return np.array([(states[:, 0] - states[:, 2]) * ~unknown, unknown, 0 * unknown])

    def _interval(self, states, step):
        return self._shares(states, step)[[0, 0]]


def pixel(image, x, y):
    left, right, bottom, top = image.get_extent()
    rows, columns = image.get_array().shape
    return image.get_array()[int(rows * (y - bottom) / (top - bottom)), int(columns * (x - left) / (right - left))]


def lines(ax):
    return {line.get_label(): line.get_xydata() for line in ax.lines}


def test_the_map_puts_each_value_where_it_belongs():
    safety = Ramp(sg.ReachAvoid("x[0] <= 0.9", horizon=1), sg.Transitions(np.zeros((1, 3)), None, np.zeros((1, 3))))
    given = {"states": np.random.default_rng(0).random((100, 3)), "through": [0, 0, 0.2]}
    _, values, veil = report.plot_map(safety, axis(), columns=("x[0]", 1), **given).images
    assert [pixel(values, x, 0.3) for x in (0.4, 0.7, 0.88)] == pytest.approx([0.2, 0.5, 0.68], abs=0.02)
    assert pixel(values, 0.95, 0.3) is np.ma.masked
    assert (pixel(veil, 0.5, 0.3), pixel(veil, 0.5, 0.9)) == (0, 1)
    turned = report.plot_map(safety, axis(), columns=(1, 0), **given)
    assert turned.get_ylabel() == "x[0]" and pixel(turned.images[1], 0.3, 0.7) == pytest.approx(0.5, abs=0.02)


def test_an_embedding_too_slow_for_the_time_is_not_drawn():
    ax = report.plot_map(refuted(), axis(), seconds=1e-9)
    assert "too slow" in ax.texts[0].get_text() and len(ax.images) == 1


def test_a_map_over_one_column_follows_the_closed_form():
    cert = sg.certify(idle, Drift(), sg.ReachAvoid("x[0] <= 0.5", horizon=1), episodes=1500, n_jobs=1)
    x, value = lines(report.plot_map(cert, axis()))["estimate"].T
    shown = (x > -0.5) & (x < 0.9)
    assert value[shown] == pytest.approx(norm.cdf((0.5 - x[shown]) / 0.1) * (x[shown] <= 0.5), abs=0.1)


def test_the_default_columns_are_those_that_decide():
    for safe in ("abs(x[3]) < 0.7 and x[11] < 0.4", "x[3] < 3 and x[11] > -3"):  # the second never fails
        cert = sg.certify(idle, Drift(20), sg.ReachAvoid(safe, horizon=1), episodes=300, estimate=False, n_jobs=1)
        ax = report.plot_map(cert, axis())
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("x[3]", "x[11]")


class Stops(Drift):
    def step(self, action):
        state, reward, _, truncated, info = super().step(action)
        return state, reward, bool(state[0] < -0.8), truncated, info


@pytest.mark.parametrize(
    ("env", "agent", "spec"),
    [
        (INTEGRATOR, brake, PARK.replace(horizon=4)),
        (Stops(), idle, sg.ReachAvoid("x[0] < 0.7", horizon=4)),
        (Stops(), idle, sg.ReachAvoid("x[0] < 0.7", horizon=4, on_termination="failure")),
    ],
)
def test_the_curve_is_what_each_shorter_horizon_gives_on_the_same_episodes(env, agent, spec):
    log = sg.collect(env, agent, 600, episode_length=4, n_jobs=1)
    certs = [sg.certify_log(log, spec.replace(horizon=h), independent=True) for h in range(5)]
    steps, shares = lines(report.plot_horizon(certs[-1], axis()))["episodes that succeeded"].T
    assert steps.tolist() == [0, 1, 2, 3, 4]
    assert shares == pytest.approx([cert.successes / cert.episodes for cert in certs])


def test_the_bars_count_every_failure_at_its_step():
    cert, bars = refuted(), report.plot_failures(refuted(), axis()).patches
    assert sum(bar.get_height() for bar in bars) == cert.failures
    steps = sum(ending.step * ending.count for ending in cert.endings if ending.outcome == "failure")
    assert sum(bar.get_height() * bar.get_center()[0] for bar in bars) == pytest.approx(steps)


def test_trajectories_are_the_failures_own():
    drawn = [line.get_xydata() for line in report.plot_trajectories(refuted(), axis(), columns=(1, 0)).lines]
    for failure in refuted().counterexamples:
        assert any(np.array_equal(points, failure.states[:, ::-1]) for points in drawn)


def test_bounds_and_calibration_show_the_certificates_numbers():
    cert = refuted()
    box = report.plot_bounds(cert, axis()).patches[0].get_bbox()
    assert (box.x0, box.x1) == pytest.approx((cert.lower, cert.upper))
    points = lines(report.plot_calibration(cert, axis()))["a group of starts"]
    groups = cert.estimate.calibration
    assert points == pytest.approx(np.array([[group.estimate, group.successes / group.episodes] for group in groups]))


def test_without_an_axis_a_plot_makes_a_figure():
    from matplotlib import pyplot

    figure = report.plot_bounds(refuted()).figure
    assert pyplot.fignum_exists(figure.number)
    pyplot.close(figure)


@pytest.mark.parametrize("columns", ["speed", (0, 0), (0, 2), [], -1, (0, 1, 1), 0.5])
def test_bad_columns_are_refused(columns):
    with pytest.raises(sg.SafeGymError, match="such as 'position'"):
        report.plot_map(refuted(), axis(), columns=columns)


class Narrow(Drift):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x *= 0.01
        return self.x, {}


def test_the_map_zooms_to_the_starts_and_shows_rare_successes():
    cert = sg.certify(idle, Narrow(2), sg.ReachAvoid("x[0] < 1", "x[0] > 0.2", 1), episodes=600, n_jobs=1)
    ax = report.plot_map(cert, axis(), seconds=0.1)
    assert np.abs([ax.get_xlim(), ax.get_ylim()]) == pytest.approx(0.013, abs=0.001)
    marks = {line.get_label(): line for line in ax.lines}
    assert len(marks["start, succeeded"].get_xdata()) == min(cert.successes, 20) > 0
    assert marks["start, succeeded"].zorder > marks["start, failed"].zorder
    assert report.plot_map(cert, axis(), seconds=0.1, zoom=False).get_xlim()[1] > 0.2
