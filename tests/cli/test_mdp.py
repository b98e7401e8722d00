import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import safegym as sg
from safegym.cli.mdp import app

TABLE = """state,action,next state,probability,cost
home,drive,crash,0.333,1
home,drive,work,0.333,1
home,drive,home,0.333,1
home,walk,work,1,10
"""
LABELS = "--unsafe", "crash", "--goal", "work"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.csv").write_text(TABLE)
    Path("map.txt").write_text("S.G\n.H.\n")


def text(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def data(*arguments):
    return json.loads(text(*arguments, "--json", "-"))


def test_safety_of_a_table_names_the_rounded_rows():
    assert data("safety", "model.csv", *LABELS)["start"] == pytest.approx({"goal": 0.8, "unsafe": 0.2, "never": 0})
    Path("policy.csv").write_text("state,action\nhome,drive\n")
    output = text("safety", "model.csv", *LABELS, "--policy", "policy.csv")
    assert "goal 0.5, unsafe 0.5, never ending 0" in output and "Renormalised lines 2, 3, 4" in output


def test_solve_and_then_judge_its_policy():
    text("solve", "model.csv", *LABELS, "--max-risk", "0.25", "--json", "best.json")
    assert json.loads(Path("best.json").read_text())["cost"] == pytest.approx((1.5 + 10) / 2)
    assert data("safety", "model.csv", *LABELS, "--policy", "best.json")["start"]["unsafe"] == pytest.approx(0.25)
    assert data("solve", "model.csv", *LABELS, "--frontier")["cost"] == pytest.approx([10, 1.5])


def test_a_stored_result_still_opens():
    stored = str(Path(__file__).parents[1] / "stored" / "tabular-result-v1.json")
    assert data("safety", "safegym/Haviv-v0", "--policy", stored)["start"]["unsafe"] == pytest.approx(0.125)


def test_safest_draws_arrows_on_a_map_and_reads_an_env():
    assert "→ → G" in text("safest", "map.txt", "--slip", "0")
    assert data("safest", "FrozenLake-v1", "--reach")["start"]["goal"] == pytest.approx(14 / 17)
    assert data("safest", "FrozenLake-v1", "--reach", "--horizon", "6")["start"]["goal"] == pytest.approx(1 / 243)
    assert data("solve", "FrozenLake-v1", "--env-kwargs", "is_slippery=false", "--max-risk", "0")["cost"] == 6


def test_learn_from_a_table_a_map_and_a_log():
    found = data("learn", "model.csv", *LABELS, "--steps", "3000", "--support", "--max-risk", "0.25")
    assert found["kind"] == "certificate" and 0.2 < found["risk"] <= 0.25
    assert "unsafe <=" in text("learn", "map.txt", "--steps", "2000")
    sg.collect("safegym/Haviv-v0", steps=20_000).to_csv("log.csv")
    assert 0.125 < data("learn", "log.csv", "--unsafe", "3", "--goal", "4")["start"]["unsafe"] < 0.2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("safest", "model.csv", "--goal", "work,crash"), "Nothing in model.csv is unsafe"),
        (("safest", "model.csv", *LABELS, "--slip", "0.1"), "--slip goes with a map"),
        (("solve", "safegym/Haviv-v0", "--max-risk", "0.1"), "least possible is 0.125"),
        (("safest", "missing.csv"), "does not exist"),
        (("safest", "Nowhere-v0"), "Cannot make"),
        (("safest", "map.txt", "--json", "map.txt"), "would replace"),
    ],
)
def test_errors_name_their_cause(arguments, cause):
    with pytest.raises(sg.SafeGymError, match=cause):
        text(*arguments)


def test_formulas_are_solved_saved_and_judged_again():
    """Walking is barred, and each of two drives gets to work with probability 1/3 or stays home with 1/3."""
    require = "--require", "arrive: eventually(info['is_success'])", "--require", "always(action == 0)"
    spec = *require, "--horizon", "2", "--on-termination", "end"
    assert "success 0.44444444" in text("safest", "model.csv", *LABELS, *spec, "--json", "best.json")
    again = data("safety", "model.csv", *LABELS, *spec, "--policy", "best.json")
    assert again["start"] == pytest.approx({"success": 4 / 9, "failure": 5 / 9, "undecided": 0})
    with pytest.raises(sg.SafeGymError, match="Give --horizon"):
        text("safest", "model.csv", *LABELS, *require)
