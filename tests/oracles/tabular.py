"""Small MDPs solved in rational arithmetic by trying every policy, the slides' LP as written, and example models."""

from dataclasses import dataclass
from decimal import Decimal, localcontext
from fractions import Fraction
from itertools import product

import numpy as np
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linprog

from safegym.tabular import MDP


def closure(rows, seeds):
    """The states that can reach a seed."""
    found = set(seeds)
    while new := {i for i, row in rows.items() if i not in found and any(p and j in found for j, p in row.items())}:
        found |= new
    return found


def totals(rows, gain, states):
    """Solves x = gain + Q x on ``states`` by Gauss-Jordan elimination."""
    order = sorted(states)
    system = [[Fraction(i == j) - rows[i].get(j, 0) for j in order] + [Fraction(gain[i])] for i in order]
    for k in range(len(order)):
        system[k] = [value / system[k][k] for value in system[k]]
        for i, row in enumerate(system):
            if i != k and row[k]:
                system[i] = [a - row[k] * b for a, b in zip(row, system[k], strict=True)]
    return {state: row[-1] for state, row in zip(order, system, strict=True)}


@dataclass
class Small:
    """``weights[s][a][t]`` are whole numbers. The last state is the goal, and the one before it is unsafe."""

    weights: list
    cost: list

    def __post_init__(self):
        self.size = len(self.weights)
        self.actions = len(self.weights[0])
        self.unsafe = self.size - 2
        self.goal = self.size - 1
        self.P = [
            [{t: Fraction(w, sum(row)) for t, w in enumerate(row) if w} for row in state] for state in self.weights
        ]

    def mdp(self):
        P = [[[float(row.get(t, 0)) for t in range(self.size)] for row in state] for state in self.P]
        return MDP(P, [self.unsafe], [self.goal], self.cost, 0)

    def chain(self, table):
        rows = {}
        for s in range(self.size):
            shares = [Fraction(float(share)) for share in table[s]]
            rows[s] = {
                t: sum(w * self.P[s][a].get(t, 0) for a, w in enumerate(shares)) / sum(shares) for t in range(self.size)
            }
        return rows

    def first(self, table, target):
        """The probability of ``target`` before the other of unsafe and goal."""
        rows = {s: row for s, row in self.chain(table).items() if s < self.unsafe}
        values = totals(rows, {s: row[target] for s, row in rows.items()}, closure(rows, [target]) - {target})
        return [values.get(s, Fraction(s == target)) for s in range(self.size)]

    def policies(self, states):
        for actions in product(range(self.actions), repeat=states):
            yield np.eye(self.actions)[[*actions] + [0] * (self.size - states)]

    def cost_from_start(self, policy, recovery):
        """``None`` if the episode may not end."""
        absorbing = {s for s in range(self.size) if all(row == {s: 1} for row in self.P[s])}
        ends = {self.goal} | {s for s in absorbing if s == self.unsafe or 0 in self.cost[s]}  # the others are traps
        rows = {}
        gain = {}
        for after, table in enumerate((policy, recovery)):
            for s, row in self.chain(table).items():
                if s not in ends:
                    rows[after, s] = {(after or t == self.unsafe, t): p for t, p in row.items() if p}
                    gain[after, s] = sum(Fraction(float(w)) * c for w, c in zip(table[s], self.cost[s], strict=True))
        ending = closure(rows, product((0, 1), ends))
        sure = rows.keys() - closure(rows, rows.keys() - ending)
        return 0 if 0 in ends else totals(rows, gain, sure).get((0, 0))

    def corners(self):
        """(risk, cost) of every deterministic pair of policy and recovery that ends."""
        found = set()
        for policy in self.policies(self.unsafe):
            risk = self.first(policy, self.unsafe)[0]
            found |= {(risk, self.cost_from_start(policy, recovery)) for recovery in self.policies(self.goal)}
        return {corner for corner in found if corner[1] is not None}


def cheapest(corners, limit):
    """The least cost of a mix of two corners within the limit."""
    costs = [cost for risk, cost in corners if risk <= limit]
    pairs = ((a, b) for a in corners for b in corners if a[0] <= limit < b[0])
    return min(costs + [a[1] + (b[1] - a[1]) * (limit - a[0]) / (b[0] - a[0]) for a, b in pairs], default=None)


@st.composite
def small_models(draw, most=6, weights=(0, 0, 0, 0, 1, 1, 2, 7, 10**6, 10**13)):
    size = draw(st.integers(4, most))
    actions = draw(st.integers(1, 2))
    row = st.lists(st.sampled_from(weights), min_size=size, max_size=size).filter(any)
    table = [[draw(row) for _ in range(actions)] for _ in range(size)]
    if draw(st.booleans()):
        table[-2] = [[int(t == size - 2) for t in range(size)]] * actions
    return Small(table, [[draw(st.sampled_from([0, 0, 1, 3])) for _ in range(actions)] for _ in range(size)])


def haddad_monmege(n, lefts=(0.7,)):
    """2n + 1 states, whose centre steps left with the action's probability. The left end is unsafe."""
    size = 2 * n + 1
    entries = []
    for a, left in enumerate(lefts):
        entries += [(s * len(lefts) + a, s, 1.0) for s in (0, 2 * n)]
        entries += [(n * len(lefts) + a, n - 1, left), (n * len(lefts) + a, n + 1, 1 - left)]
        for s in (*range(1, n), *range(n + 1, 2 * n)):
            entries += [(s * len(lefts) + a, t, 0.5) for t in (n, s - 1 if s < n else s + 1)]
    rows, columns, values = zip(*entries, strict=True)
    return MDP(sparse.csr_array((values, (rows, columns)), shape=(size * len(lefts), size)), [0], [2 * n], initial=n)


def holey_grid(width, seed=0, holes=0.03):
    """From one corner to the other, slipping 5% to each other direction."""
    cells = np.where(np.random.default_rng(seed).random((width, width)) < holes, "H", ".")
    cells[0, 0] = "S"
    cells[-1, -1] = "G"
    return MDP.from_map(["".join(row) for row in cells])


def decimal_totals(rows, gain):
    """Solves x = gain + Q x by textbook Gaussian elimination, in the current decimal context.

    ``rows[i]`` maps each j to Q[i, j]. The states are eliminated in ascending order, which keeps a grid's band.
    """
    system = {i: {j: -p for j, p in row.items()} | {i: 1 - row.get(i, Decimal(0))} for i, row in rows.items()}
    right = dict(gain)
    for i in sorted(system):
        row = system[i]
        while (k := min(row)) < i:
            factor = row.pop(k) / system[k][k]
            right[i] -= factor * right[k]
            for j, entry in system[k].items():
                if j != k:
                    row[j] = row.get(j, 0) - factor * entry
    x = {}
    for i in sorted(system, reverse=True):
        x[i] = (right[i] - sum(entry * x[j] for j, entry in system[i].items() if j != i)) / system[i][i]
    return x


def least_risk_on_a_grid(cells, first_actions):
    """The least risk from each floor cell of a square map with no walls, by policy iteration with 200 digits.

    It reads only the map. Any policy ends, within 1e60 steps on average for up to 22 cells a side. So the result
    does not depend on ``first_actions``, and the last Bellman residual of 1e-100 leaves an error under 1e-40.
    """
    width = len(cells)
    symbols = "".join(cells)
    floor = [state for state, symbol in enumerate(symbols) if symbol in "S."]

    def successors(state, action):
        row, column = divmod(state, width)
        result = {}
        for direction, (down, right) in enumerate([(0, -1), (1, 0), (0, 1), (-1, 0)]):
            on_the_map = 0 <= row + down < width and 0 <= column + right < width
            target = state + down * width + right if on_the_map else state
            result[target] = result.get(target, 0) + Decimal("0.85" if direction == action else "0.05")
        return result

    P = {state: [successors(state, action) for action in range(4)] for state in floor}
    policy = {state: int(first_actions[state]) for state in floor}
    with localcontext(prec=200):
        while True:
            rows = {s: {t: p for t, p in P[s][policy[s]].items() if t in P} for s in floor}
            gain = {s: sum(p for t, p in P[s][policy[s]].items() if symbols[t] == "H") for s in floor}
            risk = decimal_totals(rows, gain)
            improved = {}
            for s in floor:
                q = [sum(p * risk.get(t, int(symbols[t] == "H")) for t, p in row.items()) for row in P[s]]
                if min(q) < risk[s] - Decimal("1e-100"):
                    improved[s] = q.index(min(q))
            if not improved:
                return [float(risk[s]) for s in floor]
            policy |= improved


def random_model(size, seed=0, unsafe=0.1, goal=0.02):
    """3 actions with 5 random successors each. The first states are absorbing goals, and the next absorbing unsafe."""
    rng = np.random.default_rng(seed)
    goals = int(goal * size)
    ends = int((goal + unsafe) * size)
    targets = rng.integers(size, size=(size, 15))
    targets[:ends] = np.arange(ends)[:, None]
    entries = rng.dirichlet(np.ones(5), 3 * size).ravel(), targets.ravel(), np.arange(3 * size + 1) * 5
    P = sparse.csr_array(entries, shape=(3 * size, size))
    return MDP(P, np.arange(goals, ends), np.arange(goals), rng.uniform(1, 10, (size, 3)), size - 1)


def plain_lp(mdp, max_risk, min_goal=None, budgets=(), **options):
    """The LP over occupation measures, for a model whose unsafe states are absorbing."""
    live = np.flatnonzero(~mdp.unsafe & ~mdp.goal)
    rows = (live[:, None] * mdp.n_actions + np.arange(mdp.n_actions)).ravel()
    P = mdp.P[rows]
    flow = sparse.kron(sparse.eye_array(len(live)), np.ones((1, mdp.n_actions))) - P[:, live].T
    limited = [(P @ mdp.unsafe.astype(float), max_risk), *((cost.ravel()[rows], limit) for cost, limit in budgets)]
    limited += [] if min_goal is None else [(-(P @ mdp.goal.astype(float)), -min_goal)]
    totals, limits = zip(*limited, strict=True)
    return linprog(
        mdp.cost.ravel()[rows], sparse.csr_array(np.array(totals)), limits, flow, mdp.initial[live], **options
    )
