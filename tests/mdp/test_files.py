import numpy as np
import pytest

import safegym as sg
from safegym.mdp import MDP, Grid
from safegym.mdp.policy_file import read_policy_file

TABLE = """state,action,next state,probability,cost
home,drive,crash,0.25,8
home,drive,work,0.75,4
home,walk,park,1,3
park,walk,work,1,3
"""


def read(tmp_path, text, **labels):
    (tmp_path / "model.csv").write_text(text, newline="")
    return MDP.from_csv(tmp_path / "model.csv", **{"unsafe": "crash", "goal": ["work"]} | labels)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeffMy commute\r\n\r\n" + TABLE.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        TABLE.replace("0.25", "1/4").replace("0.75", "75%").replace("next state", "Next_State"),
        TABLE.replace("0.75,4", "0.5,4\nhome,drive,work,0.25,4"),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    mdp = read(tmp_path, text)
    assert (mdp.states.names, mdp.action_names) == (("home", "park", "crash", "work"), ("drive", "walk"))
    assert mdp.P[[0]].toarray().tolist() == [[0, 0, 0.25, 0.75]]
    assert mdp.cost[0].tolist() == [5, 3]
    assert mdp.available[:2].tolist() == [[True, True], [False, True]]
    assert not mdp.notes


def test_numbers_are_names(tmp_path):
    mdp = read(tmp_path, "state,next,p\n1,10,0.5\n1.0,2,0.5\n", unsafe=[10], goal=[2])
    assert mdp.states.names == ("1", "2", "10") and mdp.unsafe.tolist() == [False, False, True]


@pytest.mark.parametrize("third", ["0.333", "0.33", "33.3%", "3.33e-1"])
def test_rounded_rows_are_renormalised_and_named(tmp_path, third):
    mdp = read(tmp_path, TABLE + "".join(f"park,run,{to},{third},1\n" for to in ("home", "crash", "work")))
    assert mdp.P[[5]].toarray()[0] == pytest.approx([1 / 3, 0, 1 / 3, 1 / 3])
    assert "lines 6, 7, 8 (state park, action run)" in mdp.notes[0]


@pytest.mark.parametrize(
    ("old", "new", "labels", "cause"),
    [
        ("0.75", "0.74", {}, r"lines 2, 3 \(state home, action drive\).* sum to 0.99"),
        ("park,1,", "park,0.9,", {}, "line 4 .* sum to 0.9"),
        ("0.25", "-0.25", {}, "line 2.* negative"),
        ("", "", {"goal": ["work", "crash"]}, "line 2.* both unsafe and a goal"),
        ("walk,park", "walk,prak", {}, "line 4.*'prak' has no row"),
        ("home,walk", "Home,walk", {}, "letter case"),
        ("1,3\npark", "1,\npark", {}, "line 4.* empty"),
        ("", "", {"unsafe": "cras"}, "'cras', which is not a state"),
        ("probability", "chance", {}, "no column 'probability'"),
    ],
)
def test_a_faulty_table_is_told_its_line(tmp_path, old, new, labels, cause):
    with pytest.raises(sg.SafeGymError, match=cause):
        read(tmp_path, TABLE.replace(old, new), **labels)


def test_a_policy_file(tmp_path):
    mdp = read(tmp_path, TABLE)
    path = tmp_path / "policy.csv"
    path.write_text("state,action,probability\nhome,drive,0.2\nhome,walk,0.8\n")
    assert read_policy_file(path, mdp)[:2].tolist() == [[0.2, 0.8], [0, 1]]
    for rows, cause in (("park,walk", "no action for state home"), ("home,fly", "line 2"), ("home,0\nhome,1", "twice")):
        path.write_text(f"state,action\n{rows}\n")
        with pytest.raises(sg.SafeGymError, match=cause):
            read_policy_file(path, mdp)


@pytest.mark.parametrize(
    "text",
    ["S.H\n#~G", "\n  SFH  \r\n\r\n  #~g\r\n", "S . H\n# ~ G\n", '"S";".";"H";\n"#";"~";"G";', "S\t.\tH\n#\t~\tG"],
)
def test_a_map_as_people_type_it(tmp_path, text):
    (tmp_path / "map.txt").write_text(text, "utf-8-sig", newline="")
    assert Grid.read(text).rows == Grid.read(str(tmp_path / "map.txt")).rows == ("S.H", "#~G")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("S..\n.G", "line 2: the row has 2"), ("S.X\n..G", "line 1: 'X'"), ("#S  #\n#  G#", "' '"), ("\n", "empty")],
)
def test_a_faulty_map_is_told_its_line(text, cause):
    with pytest.raises(sg.SafeGymError, match=cause):
        Grid.read(text)


def test_the_moves_of_a_map():
    mdp = MDP.from_map(["S.H", "#~G"], slip=0.3)
    P = mdp.P.toarray().reshape(6, 4, 6)
    assert P[0, 2] == pytest.approx([0.3, 0.7, 0, 0, 0, 0])
    assert P[1, 1] == pytest.approx([0.1, 0.1, 0.1, 0, 0.7, 0])
    assert np.flatnonzero(mdp.unsafe).tolist() == [2, 4] and np.flatnonzero(mdp.ends).tolist() == [2, 3, 5]


def test_a_cost_with_its_unit(tmp_path):
    assert read(tmp_path, TABLE.replace("cost", "Cost (EUR)")).cost[0].tolist() == [5, 3]


def test_a_wall_is_no_start():
    with pytest.raises(sg.SafeGymError, match="is a wall"):
        MDP.from_map(["S#H", "..G"]).start(1)
