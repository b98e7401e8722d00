"""Margins from RTAMT (Ničković and Yamaguchi), for the formulas of ``tests.oracles.formulas`` that it has too."""

TESTS = {
    "x[0] > 0.5": "a > 0.5",
    "x[1] <= 0.25": "b <= 0.25",
    "-1.5 < x[0] + x[1] < 2.5": "(a + b > -1.5) and (a + b < 2.5)",
    "abs(x[0] - 2 * x[1]) >= 1": "abs(a - 2 * b) >= 1",
}
"""In safegym's words and in RTAMT's."""
_OPERATORS = ["always", "eventually"] * 2 + ["and", "or", "implies", "until", "not", "next", "test"]


def random_formula(rng, depth):
    """Its windows end within 12 steps."""
    operator = str(rng.choice(_OPERATORS)) if depth else "test"
    if operator == "test":
        return operator, str(rng.choice(list(TESTS)))
    parts = [random_formula(rng, depth - 1) for _ in range(1 + (operator in ("and", "or", "implies", "until")))]
    after, length = rng.integers(7, size=2).tolist()
    is_bounded = rng.random() < 0.7
    if operator == "until":
        return operator, *parts, length if is_bounded else None
    if operator in ("always", "eventually"):
        return operator, *parts, (after, after + length) if is_bounded else (0, None)
    return operator, *parts


def text(formula):
    """In RTAMT's language, whose strong next is ``s_next``."""
    match formula:
        case ("test", test):
            return f"({TESTS[test]})"
        case ("not", p):
            return f"(not {text(p)})"
        case ("next", p):
            return f"(s_next {text(p)})"
        case ("and" | "or" | "implies" as word, p, q):
            return f"({text(p)} {word} {text(q)})"
        case ("until", p, q, within):
            return f"({text(p)} until{_interval(0, within)} {text(q)})"
        case (word, p, window):
            return f"({word}{_interval(*window)} {text(p)})"


def _interval(after, within):
    return "" if within is None else f"[{after},{within}]"


def parsed(formula):
    """RTAMT's offline monitor for discrete time, of a text in its language over the signals a and b."""
    import rtamt

    monitor = rtamt.StlDiscreteTimeOfflineSpecification()
    monitor.declare_var("a", "float")
    monitor.declare_var("b", "float")
    monitor.spec = formula
    monitor.parse()
    return monitor


def dataset(states):
    """The ``(T, 2)`` states of one trace, as RTAMT takes them."""
    return {"time": list(range(len(states))), "a": states[:, 0].tolist(), "b": states[:, 1].tolist()}


def margin(monitor, data):
    """The robustness at step 0."""
    return monitor.evaluate(data)[0][1]
