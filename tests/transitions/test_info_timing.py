"""Info that a file recorded before each step is judged with the state that it describes."""

import numpy as np
import pytest

import safegym as sg
from safegym.errors import DataError
from safegym.transitions import LogWarning, Transitions

pytestmark = pytest.mark.filterwarnings("ignore::safegym.transitions.LogWarning")

# A hopper's (x, height) in four episodes. It falls on the last step, stays up, starts low, and dips on the way.
HEIGHTS = np.array([[9, 8, 7, 2], [9, 8, 8.5, 9.5], [3, 8, 9, 8], [9, 1, 8, 7]])
QPOS = np.stack([np.arange(16.0).reshape(4, 4) + 0.1, HEIGHTS + 0.1], axis=-1)
BEFORE = QPOS[:, :-1].reshape(12, 2)
AFTER = QPOS[:, 1:].reshape(12, 2)
LAST = np.tile([False, False, True], 4)
AFTER_IF_HELD = np.where(LAST[:, None], np.nan, AFTER)


def hopper(**arrays):
    """As in MuJoCo, the observation is in float32 and leaves x out."""
    steps = {
        "observations": BEFORE[:, 1:].astype(np.float32),
        "next_observations": AFTER[:, 1:].astype(np.float32),
        "actions": np.zeros(12),
        "terminals": LAST,
        "timeouts": np.zeros(12),
        "infos/qpos": BEFORE,
    }
    return {key: values for key, values in (steps | arrays).items() if values is not None}


def counts(log, safe, target=None):
    spec = sg.ReachAvoid(safe, target, 5, on_termination="success")
    certificate = sg.certify_log(log, spec, independent=True)
    return certificate.successes, certificate.failures, certificate.undecided


def test_simulator_state_moves_and_the_results_of_the_step_stay():
    results = {"costs": BEFORE[:, 1], "infos/action_log_probs": -np.arange(12.0), "infos/goal": np.repeat(range(4), 3)}
    with pytest.warns(LogWarning, match="'qpos', 'qvel' was recorded before"):
        log = Transitions.load(hopper(**results, **{"infos/qvel": -BEFORE}))
    np.testing.assert_allclose(log.info["qpos"], np.column_stack([AFTER_IF_HELD[:, 0], AFTER[:, 1]]), rtol=1e-6)
    np.testing.assert_array_equal(log.info["qvel"], -AFTER_IF_HELD)
    for key, values in zip(["cost", "action_log_probs", "goal"], results.values(), strict=True):
        np.testing.assert_array_equal(log.info[key], values)


@pytest.mark.parametrize(
    ("safe", "target", "expected"),
    [
        ("x[0] > 5", None, (1, 3, 0)),
        ('info["qpos"][1] > 5', None, (1, 3, 0)),
        ('info["qpos"][0] < 99', None, (0, 0, 4)),
        ('not info["qpos"][0] > 99', None, (0, 0, 4)),
        ('info["qpos"][0] < 99 and x[0] > 5', None, (0, 3, 1)),
        ('info["qpos"][0] < 99 or x[0] > 5', None, (3, 0, 1)),
        ('all(info["qpos"] < 99)', None, (0, 0, 4)),
        ('total(info["qpos"][0]) < 99', None, (0, 0, 4)),
        ("x[0] > 0", 'info["qpos"][0] > 13', (1, 0, 3)),
    ],
)
def test_a_final_value_that_the_file_lacks_decides_nothing(safe, target, expected):
    assert counts(Transitions.load(hopper()), safe, target) == expected


def test_a_default_does_not_stand_in_for_it():
    log = Transitions.load(hopper(**{"infos/x": BEFORE[:, 0]}), info_before="x")
    assert counts(log, 'info.get("x", 0) < 99') == (0, 0, 4)


def test_simulator_state_that_was_recorded_after_the_step_stays():
    log = Transitions.load(hopper(**{"infos/qpos": AFTER, "infos/qvel": -AFTER}))
    np.testing.assert_equal(log.info, {"qpos": AFTER, "qvel": -AFTER})
    assert log.notes == ()


def test_any_key_that_repeats_the_observation_moves_unless_the_option_says_otherwise():
    arrays = hopper(**{"infos/qpos": None, "height": BEFORE[:, 1]})
    np.testing.assert_allclose(Transitions.load(arrays).info["height"], AFTER[:, 1], rtol=1e-6)
    np.testing.assert_array_equal(Transitions.load(arrays, info_before="").info["height"], BEFORE[:, 1])
    with pytest.raises(DataError, match=r"info_before= names 'speed'.*height"):
        Transitions.load(arrays, info_before="speed")


def test_without_next_observations_the_dropped_row_gives_its_info():
    log = Transitions.load(hopper(next_observations=None, terminals=np.zeros(12), timeouts=LAST))
    np.testing.assert_array_equal(log.info["qpos"], AFTER[~LAST])
    log = Transitions.load(hopper(next_observations=None), ends="terminated")
    np.testing.assert_array_equal(log.info["qpos"], AFTER_IF_HELD)
    assert counts(log, 'info["qpos"][1] > 0') == (0, 4, 0)


@pytest.mark.parametrize("write", [Transitions.save, Transitions.to_csv])
def test_an_export_a_selection_and_a_join_keep_the_timing(tmp_path, write):
    log = Transitions.load(hopper())
    write(Transitions.join([log.take(slice(6)), log.take(slice(6, 12))]), tmp_path / "log")
    again = Transitions.load(tmp_path / "log")
    assert counts(again, 'info["qpos"][1] > 5') == (1, 3, 0)
    assert counts(again, 'info["qpos"][0] < 99') == (0, 0, 4)


@pytest.mark.parametrize(
    "text",
    [
        "x0,next_x0,terminated,height\n9,8,0,9\n8,7,0,8\n7,2,1,7",
        "episode,x0,u0,terminated,height\n0,9,1,0,9\n0,8,1,0,8\n0,7,1,1,7\n0,2,,,2",
        "episode,x0,u0,terminated,height\n0,9,1,0,9\n0,8,1,0,8\n0,7,1,1,7\n0,2,,,",
    ],
)
def test_in_a_csv_file(tmp_path, text):
    (tmp_path / "log.csv").write_text(text)
    assert Transitions.load(tmp_path / "log.csv").info["height"].tolist() == [8, 7, 2]
