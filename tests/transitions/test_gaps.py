"""A real clock: jitter is one step, and a gap splits its episode without making a certificate false."""

from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import safegym as sg
from safegym.cli import app
from safegym.errors import ArgumentError
from safegym.transitions import LogWarning, Transitions

pytestmark = pytest.mark.filterwarnings("ignore::safegym.transitions.LogWarning")
RNG = np.random.default_rng(0)
TICKS = np.arange(300.0)
CLOCKS = {
    "exact": 0.1 * TICKS,
    "uneven steps": np.cumsum(RNG.uniform(0.03, 0.17, 300)),
    "uneven stamps": 0.1 * (TICKS + RNG.uniform(-0.4, 0.4, 300)),
    "one slow step": 0.1 * (TICKS + 0.7 * (TICKS > 50)),
    "one late stamp": 0.1 * (TICKS + 0.95 * (TICKS == 50)),
}


@pytest.fixture
def write(tmp_path):
    def write(*episodes, paired=False):
        """Each episode is a list of times and a list of states."""
        lines = ["episode,time,x0" + ",next_x0" * paired]
        for number, (times, states) in enumerate(episodes):
            lines += [f"{number},{t},{x}" + f",{x + 1}" * paired for t, x in zip(times, states, strict=True)]
        (tmp_path / "log.csv").write_text("\n".join(lines))
        return tmp_path / "log.csv"

    return write


def counts(log, safe="x0 < 50", horizon=4):
    certificate = sg.certify_log(log, sg.ReachAvoid(safe, horizon=horizon), independent=True)
    return certificate.successes, certificate.failures, certificate.undecided


@pytest.mark.parametrize("clock", CLOCKS)
def test_jitter_is_no_gap_and_a_gap_is_no_step(write, clock):
    log = Transitions.load(write((CLOCKS[clock], TICKS)))
    assert (len(log), log.notes) == (299, ())
    kept = (TICKS < 100) | (TICKS > 104)
    with pytest.warns(LogWarning, match="line 102, the log's clock leaps.* 1 such gap"):
        log = Transitions.load(write((CLOCKS[clock][kept], TICKS[kept])))
    assert (log.next_states - log.states).tolist() == [[1]] * 293
    assert [len(rows) for rows in log.episodes()] == [99]
    assert log.truncated.nonzero()[0].tolist() == [98]


def test_one_missing_row_of_a_steady_clock_and_the_option(write):
    path = write(([f"10:00:0{second}" for second in (0, 1, 2, 4, 5)], range(5)))
    assert Transitions.load(path).states[:, 0].tolist() == [0, 1, 3]
    assert len(Transitions.load(path, max_gap=2)) == 4
    with pytest.raises(ArgumentError, match="max_gap"):
        Transitions.load(path, max_gap="soon")


EPISODES = [
    ([0, 1, 2, 3, 4], [0, 1, 2, 3, 4]),  # a success
    ([0, 1, 2, 3, 4, 20, 21], [0, 1, 2, 3, 4, 98, 99]),  # a success before its gap
    ([0, 1, 9, 10], [0, 99, 0, 1]),  # a failure before its gap
    ([0, 1, 9, 10, 11, 12, 13, 30, 31], range(9)),  # cut short, with a part that is long enough to pass for a success
    ([0, 9, 10, 11, 12, 13], range(6)),  # no step before the gap
    ([0, 9], [0, 1]),  # no step at all
]


def test_an_episode_with_gaps_counts_once(write, tmp_path):
    log = Transitions.load(write(*EPISODES))
    assert counts(log) == (2, 1, 3)
    assert counts(Transitions.join([log, log])) == (4, 2, 6)
    log.save(tmp_path / "log.npz")
    assert counts(tmp_path / "log.npz") == (2, 1, 3)


def test_whole_transitions_are_split_only_where_the_state_leaps_too(write):
    times = [0, 1, 9, 10, 11, 12]
    log = Transitions.load(write((times, range(6)), (times, [0, 1, 9, 10, 11, 12]), paired=True))
    assert (len(log), counts(log)) == (12, (1, 0, 1))


@pytest.mark.parametrize("flags", [[], ["--independent"]])
def test_the_command_line_says_so_once(write, flags):
    path = write(*EPISODES)
    result = CliRunner().invoke(app, ["estimate", str(path), "--safe", "x0 < 50", "--horizon", "2", *flags])
    assert result.exit_code == 0
    assert " ".join(result.output.split()).count("Episodes were split at 6 such gaps") == 1


def test_a_stored_log_of_version_2_keeps_its_gap():
    log = Transitions.load(Path(__file__).parents[1] / "stored" / "log-v2.npz")
    assert log.states.ravel().tolist() == [0, 1, 2, 3, 5, 6, 7]
    assert len(log.continued) == 1 and "gap" in log.notes[0]
