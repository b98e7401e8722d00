"""Models on which iteration stops early and LU loses every digit."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
from scipy import sparse

from safegym import tabular
from safegym.tabular.numerics.elimination import Elimination, decimals, digits
from safegym.tabular.numerics.proof import prove_in_decimals
from safegym.tabular.solvers import chains
from tests.oracles.tabular import decimal_totals, haddad_monmege, holey_grid, least_risk_on_a_grid, random_model


@pytest.mark.parametrize("n", [5, 20, 35, 45, 60, 100, 300, 1200])
def test_haddad_monmege(n):
    mdp = haddad_monmege(n)
    assert tabular.safety_function(mdp)[n] == pytest.approx(0.7, abs=1e-9)
    assert tabular.reach_avoid(mdp).probability[n] == pytest.approx(0.3, abs=1e-9)


def test_the_slides_iteration_creeps():
    mdp = haddad_monmege(20)
    early, later = (tabular.iterate_safety(mdp, steps=steps)[20] for steps in (100, 101))
    assert later - early < 1e-6 and later < 1e-4


@pytest.mark.parametrize("n", [20, 45, 100])
def test_a_choice_whose_gain_is_below_rounding_at_each_visit(n):
    mdp = haddad_monmege(n, lefts=(0.7, 0.4, 0.9))
    safest = tabular.safest_policy(mdp)
    assert safest.risk[n] == pytest.approx(0.4, abs=1e-9) and safest.actions[n] == 1
    assert tabular.best_barrier(mdp, [0] * mdp.n_states, states=[n]).bound == pytest.approx(0.7, abs=1e-8)
    # The centre is visited 2^(n - 1) times on average.
    assert (mdp.initial @ tabular.green_kernel(mdp, safest))[n] == pytest.approx(2.0 ** (n - 1), rel=1e-9)

    cost = np.zeros((mdp.n_states, 3))
    cost[n, 1] = 2.0 ** (1 - n)
    result = tabular.solve_constrained(mdp.replace(cost=cost), 0.5)
    assert (result.cost, result.risk) == pytest.approx((2 / 3, 0.5), abs=1e-8)


@pytest.mark.parametrize(("width", "seed", "holes"), [(12, 0, 0.03), (22, 1, 0.03), (22, 4, 0.01)])
def test_the_safest_policy_on_a_slippery_grid_agrees_with_decimals(width, seed, holes):
    mdp = holey_grid(width, seed, holes)
    safest = tabular.safest_policy(mdp)
    expected = least_risk_on_a_grid(mdp.grid.rows, safest.actions)
    inside = chains.taboo(mdp)
    assert safest.risk[inside] == pytest.approx(expected, abs=1e-9)
    choices, rows = chains.safe_choices(mdp).within(inside)
    fallback = prove_in_decimals(choices, (mdp.P @ mdp.unsafe)[rows], choices.first[:-1] + safest.actions[inside])
    assert fallback.values == pytest.approx(expected, abs=1e-12)
    assert tabular.safety_function(mdp, safest.policy) == pytest.approx(safest.risk, abs=1e-9)


def test_a_guarded_goal_in_an_open_room():
    """Lingering in the room takes 1e35 steps. Only the door decides the risk: each try risks 0.1 for 0.85."""
    rows = ["." * 30] * 29 + ["#" * 14 + "." + "#" * 15] * 30 + ["#" * 13 + "H.H" + "#" * 14, "#" * 14 + "G" + "#" * 15]
    safest = tabular.safest_policy(tabular.MDP.from_map(rows))
    assert safest.risk[0] == pytest.approx(0.1 / 0.95, abs=1e-9)
    assert safest.error < 1e-8


def test_a_policy_pinned_to_a_wall():
    """By symmetry, a walk that drifts away from both ends still meets either with equal probability."""
    rows = ["." * 41] * 39 + ["H" + "." * 39 + "G"]
    risk = tabular.safety_function(tabular.MDP.from_map(rows), np.full(40 * 41, 3))
    assert risk[20] == pytest.approx(0.5, abs=1e-9)


@pytest.mark.parametrize("make", [lambda: holey_grid(30), lambda: random_model(1_000)])
def test_iteration_agrees_with_a_dense_solve(make):
    mdp = make()
    table = np.random.default_rng(0).dirichlet(np.ones(mdp.n_actions), mdp.n_states)
    P = np.einsum("sa,sat->st", table, mdp.P.toarray().reshape(*table.shape, -1))
    inside = ~mdp.unsafe & ~mdp.goal
    G = np.linalg.inv(np.eye(inside.sum()) - P[inside][:, inside])
    assert tabular.safety_function(mdp, table)[inside] == pytest.approx(G @ (P @ mdp.unsafe)[inside], abs=1e-10)
    visits = mdp.initial @ tabular.green_kernel(mdp, table)
    assert visits[inside] == pytest.approx(mdp.initial[inside] @ G, abs=1e-9)


def test_a_large_chain_with_rare_exits_stays_sparse():
    """Every state exits with probability 1e-9, unsafe three times in ten."""
    size = 30_000
    rng = np.random.default_rng(0)
    targets = np.column_stack([rng.integers(2, size, (size, 3)), np.zeros(size, int), np.ones(size, int)])
    probabilities = np.tile([(1 - 1e-9) / 3] * 3 + [3e-10, 7e-10], size)
    P = sparse.csr_array((probabilities, targets.ravel(), np.arange(size + 1) * 5), shape=(size, size))
    assert tabular.safety_function(tabular.MDP(P, [0], [1]))[2:] == pytest.approx(0.3, abs=1e-9)


def test_elimination_keeps_within_its_bound():
    mdp = holey_grid(12)
    choices, kept = chains.safe_choices(mdp).within(chains.taboo(mdp))
    chain = choices.follow(choices.first[:-1])
    b = (mdp.P @ mdp.goal)[kept[choices.first[:-1]]]
    factors = Elimination(chain, precise=False)
    with localcontext(prec=200):
        rows = {}
        for state, stored in enumerate(chain.matrix.toarray()):
            moves = {target: Decimal(p) for target, p in enumerate(stored) if p}
            rows[state] = moves | {state: 1 - sum(moves.values()) - Decimal(chain.exit[state])}
        solved = decimal_totals(rows, dict(enumerate(map(Decimal, b))))
        exact = np.array([solved[state] for state in rows])
        worst = (np.abs(decimals(factors.solve(b)) - exact) / exact).max()
    assert 0 < worst < factors.roundings * Decimal(2.0**-53)
    with digits(60):
        precise = Elimination(chain, precise=True)
        assert (np.abs(precise.solve(decimals(b)) - exact) / exact).max() < precise.roundings * Decimal("1e-59")
