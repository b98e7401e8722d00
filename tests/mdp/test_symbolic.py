import json
import sys

import numpy as np
import pytest

import safegym as sg
from safegym import tabular
from safegym.mdp import MDP

# Gambler's ruin from 1 of N. A timid bet wins with p and costs 2; quitting is a deadlock outside the range.
RUIN = """mdp
const int N;
const double p;
formula playing = x > 0 & x < N;
module gambler
  x : [-1..N] init 1;
  [bet] playing -> p : (x'=x+1) + 1-p : (x'=x-1);
  [bet] playing -> 0.5 : (x'=x+1) + 0.5 : (x'=x-1);
  [] x = 1 -> (x'=-1);
endmodule
label "rich" = x = N;
rewards "fee"
  [bet] true : 2;
  x != 0 : 1;
endrewards
"""
COUNTER = "dtmc\nmodule m\n x : [0..50];\n [] x < 50 -> (x'=x+1);\nendmodule\n"


@pytest.fixture
def stormpy():
    return pytest.importorskip("stormpy")


@pytest.fixture
def prism(tmp_path, stormpy):
    def read(text=RUIN, **options):
        (tmp_path / "model.prism").write_text(text)
        defaults = {"constants": "N=4,p=0.75", "unsafe": "x=0", "goal": '"rich"'} if text == RUIN else {}
        return MDP.from_prism(tmp_path / "model.prism", **defaults | options)

    return read


@pytest.mark.parametrize(
    "options",
    [{}, {"constants": {"N": np.int64(4), "p": 0.75}}, {"goal": "rich"}, {"goal": '!playing & x>0 | "rich"'}],
)
def test_gamblers_ruin(prism, options):
    mdp = prism(**options)
    assert tabular.reach_avoid(mdp).from_start[0] == pytest.approx((1 - 1 / 3) / (1 - 3**-4))
    assert sorted(mdp.states.names) == ["x=-1", "x=0", "x=1", "x=2", "x=3", "x=4"]
    assert mdp.action_names == ("0", "bet", "bet#2")
    assert mdp.available[mdp.states.indices(["x=1", "x=2"], "")].tolist() == [[True] * 3, [False, True, True]]
    assert "Deadlocks" in mdp.notes[0]


def test_rewards_of_states_and_actions_add_up_and_a_costly_deadlock_is_avoided(prism):
    mdp = prism(constants="N=4,p=0.5", cost="fee")
    assert tabular.solve_constrained(mdp, max_risk=1).cost == pytest.approx(3 * 1 * (4 - 1))  # k (N - k) fair bets


def test_a_deadlock_can_be_unsafe(prism):
    mdp = prism(unsafe='"deadlock" & x<N')
    assert sorted(mdp.states.name(state) for state in np.flatnonzero(mdp.unsafe)) == ["x=-1", "x=0"]


def test_exploration_stops_only_where_that_is_exact(prism):
    assert prism(COUNTER, goal="x=3").n_states == prism(COUNTER, unsafe="x=3").n_states == 4
    timed = prism(COUNTER + "rewards true : 1; endrewards", unsafe="x=3", goal="x=7", cost="")
    assert tabular.expected_cost(timed) @ timed.initial == pytest.approx(7)
    assert (timed.n_states, timed.states.name(timed.unsafe.argmax())) == (8, "x=3")
    both = prism(COUNTER, unsafe="x=3", goal="x>=3")
    assert tabular.evaluate(both).from_start == (0, 1, 0)


def test_probabilities_that_only_round_to_one(prism):
    third = "0.3333333333 : (x'=x+1)"
    mdp = prism(COUNTER.replace("(x'=x+1)", f"{third} + {third} + 0.3333333333 : (x'=50)"), unsafe="x=50", goal="x=1")
    assert tabular.evaluate(mdp).from_start[0] == pytest.approx(2 / 3)


def test_several_initial_states(prism):
    mdp = prism(COUNTER + "init x < 4 endinit", unsafe="x=0", goal="x=5")
    assert tabular.evaluate(mdp).from_start == pytest.approx((0.75, 0.25, 0))
    assert "4 initial states" in mdp.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constants": "N=4"}, r"undefined constants.*p=\.\.\."),
        ({"constants": "N=4,p=0.5,q=1"}, "(?s)do not fit.*N, p"),
        ({"goal": '"poor"'}, 'no label "poor".*"rich"'),
        ({"unsafe": "y=0"}, "unsafe is 'y=0'"),
        ({"unsafe": "x+1"}, r"unsafe is 'x\+1'"),
        ({"unsafe": [0]}, "Give text"),
        ({"cost": "time"}, "no reward structure 'time'.*'fee'"),
        ({"text": COUNTER.replace("dtmc", "ctmc")}, "type CTMC"),
        ({"text": COUNTER.replace("->", "=>")}, "(?s)Cannot read.*4:"),
        ({"text": COUNTER.replace("x < 50", "true")}, "(?s)leaves its bounds.*51"),
        ({"text": COUNTER.replace("->", "-> 0.9 :")}, "sum"),
    ],
)
def test_errors_name_the_cause(prism, options, message, capfd):
    with pytest.raises(sg.SafeGymError, match=message):
        prism(**options)
    assert not capfd.readouterr().out


def test_without_stormpy(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "stormpy", None)
    (tmp_path / "model.prism").write_text(COUNTER)
    with pytest.raises(sg.SafeGymError, match=r"needs stormpy.*\[storm\]"):
        MDP.from_prism(tmp_path / "model.prism")


def test_jani_with_a_label_and_a_reward(tmp_path, stormpy):
    def to(location, probability):
        return {"location": location, "probability": {"exp": probability}, "assignments": [{"ref": "fee", "value": 3}]}

    def marked(name, variable):
        return {"name": name, "transient-values": [{"ref": variable, "value": True}]}

    destinations = [to("won", "p"), to("lost", 0.1), to("trying", {"op": "-", "left": 0.9, "right": "p"})]
    locations = [{"name": "trying"}, marked("won", "win"), marked("lost", "loss")]
    variables = [("win", "bool", False), ("loss", "bool", False), ("fee", "real", 0)]
    edges = [{"location": "trying", "destinations": destinations}]
    model = {
        "jani-version": 1,
        "name": "retry",
        "type": "dtmc",
        "constants": [{"name": "p", "type": "real"}],
        "variables": [{"name": n, "type": t, "initial-value": v, "transient": True} for n, t, v in variables],
        "automata": [{"name": "a", "locations": locations, "initial-locations": ["trying"], "edges": edges}],
        "system": {"elements": [{"automaton": "a"}]},
    }
    (tmp_path / "retry.jani").write_text(json.dumps(model), "utf-8-sig")
    mdp = MDP.from_jani(tmp_path / "retry.jani", constants={"p": 0.3}, unsafe="loss", goal='"win"', cost="fee")
    assert tabular.evaluate(mdp).from_start == pytest.approx((0.75, 0.25, 0))
    assert tabular.expected_cost(mdp) @ mdp.initial == pytest.approx(3 / 0.4)


def test_storm_reads_our_drn_and_we_read_its(prism, stormpy, tmp_path):
    mdp = prism(constants="N=4,p=0.5", cost="fee")
    mdp.replace(initial=np.array([0.75, 0.25, 0, 0, 0, 0])).save(tmp_path / "ours.drn")
    model = stormpy.build_model_from_drn(tmp_path / "ours.drn")
    for question, value in (('Pmax=? [F "goal"]', 1 / 4), ('R{"cost"}min=? [F "goal" | "unsafe"]', 9)):
        assert stormpy.model_checking(model, stormpy.parse_property(question)).get_value(0) == pytest.approx(
            value, 1e-4
        )

    program = stormpy.instantiate_constants(stormpy.parse_prism_program(tmp_path / "model.prism"), "N=4,p=2/3")[0]
    for numbers, full in ((float, False), (stormpy.Rational, True)):
        options = stormpy.BuilderOptions(build_full=True) if full else None
        stormpy.io.export_to_drn(stormpy.build_model[numbers](program, options=options), tmp_path / "storms.drn")
        loaded = MDP.load(tmp_path / "storms.drn", goal="rich", cost="fee")
        assert tabular.reach_avoid(loaded).from_start[0] == pytest.approx((1 - 1 / 2) / (1 - 2**-4))
        assert sorted(loaded.cost[0]) == [1, 3, 3]


def test_commands(prism, tmp_path):
    from typer.testing import CliRunner

    from safegym.cli.mdp import app

    prism()
    source = [str(tmp_path / "model.prism"), "--constants", "N=4,p=0.75", "--unsafe", "x=0", "--goal", "rich"]
    models = [source]
    for name in ("m.drn", "m.csv", "m.npz"):
        assert CliRunner().invoke(app, ["convert", *source, str(tmp_path / name)]).exit_code == 0
        models.append([str(tmp_path / name)])
    for model in models:
        for command in (["safest", "--reach"], ["solve", "--max-risk", "0.4"], ["learn", "--steps", "50"], ["safety"]):
            result = CliRunner().invoke(app, [*command, *model, "--json", str(tmp_path / f"{command[0]}.json")])
            assert result.exit_code == 0, result.exception
        assert json.loads((tmp_path / "safest.json").read_text())["start"]["goal"] == pytest.approx(0.675)
