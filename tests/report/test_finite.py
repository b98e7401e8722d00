import numpy as np
import pytest

import safegym as sg
from safegym import report, tabular
from tests.report.pages import DOLLARS, MARKUP, axis, page_of


def coin(**options):
    """Each step is unsafe with chance 0.1, reaches the goal with 0.3, and otherwise stays."""
    return tabular.MDP(np.array([[0.6, 0.1, 0.3], [0, 1, 0], [0, 0, 1]]), [1], [2], **options)


def test_the_course_is_the_geometric_sum():
    safe, goal = report.plot_course(tabular.evaluate(coin(initial=0), "uniform"), axis()).lines
    ended = 1 - 0.6 ** goal.get_xdata()
    assert ended[-1] > 0.998
    assert goal.get_ydata() == pytest.approx(0.75 * ended) and safe.get_ydata() == pytest.approx(1 - 0.25 * ended)


def test_an_unsafe_transition_counts_once(tmp_path):
    mdp = tabular.MDP(np.array([[0.5, 0.5], [0, 1]]), goal=[1], initial=0, unsafe_transitions=[(0, 0, 0)])
    assert "leaving state 0 0.5" in page_of(tabular.evaluate(mdp, "uniform"), tmp_path).text


def test_an_exact_page_keeps_names_as_text(tmp_path):
    mdp = coin(initial=0, state_names=[MARKUP, DOLLARS, "goal"], action_names=[MARKUP])
    page = page_of(tabular.reach_avoid(mdp, horizon=2), tmp_path)
    assert "within 2 steps with probability 0.48, and turns unsafe first with probability 0.16." in page.headline
    assert MARKUP in page.text and not {"img", "b"} & {tag for tag, _ in page.tags}
    assert DOLLARS[:15] in page.drawn


def test_with_no_start_the_riskiest_state_speaks(tmp_path):
    headline = page_of(tabular.safest_policy(coin()), tmp_path).headline
    assert "riskiest state, 0" in headline and headline.endswith("0.25.")


def test_a_grid_shows_each_cells_risk_and_arrow():
    ax = report.plot_risk(tabular.evaluate(tabular.MDP.from_map("H.S.G", slip=0), "uniform"), axis())
    assert ax.images[0].get_array().ravel().tolist() == pytest.approx([1, 0.75, 0.5, 0.25, 0])  # the gambler's ruin
    (arrows,) = report.plot_risk(tabular.reach_avoid(tabular.MDP.from_map("S\nG", slip=0)), axis()).collections
    assert (arrows.U[0], np.sign(arrows.V[0])) == (0, 1) and arrows.axes.yaxis_inverted()


def test_many_states_keep_their_worst_risk():
    risk = np.zeros(1300)
    risk[1234] = 0.5
    P = np.column_stack([np.zeros((1302, 1300)), [*risk, 1, 0], [*(1 - risk), 0, 1]])
    values, edges, _ = (
        report.plot_risk(tabular.evaluate(tabular.MDP(P, [1300], [1301]), "uniform"), axis()).patches[0].get_data()
    )
    assert values[edges.searchsorted(1234) - 1] == pytest.approx(0.5, abs=1e-8) and np.count_nonzero(values) == 2


def test_learned_bounds_are_rounded_outwards_and_never_called_exact(tmp_path):
    result = tabular.safest_policy(
        tabular.learn("safegym/MDP-v0", 2000, env_kwargs={"mdp": coin(initial=0)}), initial=0
    )
    page = page_of(result, tmp_path)
    risk = float(page.headline.split("at most ")[1].rstrip("."))
    assert 0.25 < result.risk[0] <= risk < result.risk[0] + 1e-4 and "exact" not in page.text.lower()


def test_a_constrained_policy_and_its_frontier(tmp_path):
    P = np.zeros((3, 2, 3))  # a cheap action with risk 0.2, and a dear one with none
    P[0] = [0, 0.2, 0.8], [0, 0, 1]
    mdp = tabular.MDP(P, [1], [2], [[1, 3], [0, 0], [0, 0]], 0, action_names=["cheap", "dear"])
    page = page_of(tabular.solve_constrained(mdp, 0.05), tmp_path)
    assert "cheap 0.25, dear 0.75" in page.text and "2.5, expected" in page.text
    assert "costs 3 at a risk of 0, and the cheapest 1 at 0.2" in page_of(tabular.frontier(mdp), tmp_path).headline
    with pytest.raises(sg.SafeGymError, match=r"tabular\.evaluate"):
        report.plot_risk(mdp, axis())
