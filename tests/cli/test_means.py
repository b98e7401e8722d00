import safegym as sg

PAYOUT = ["tests.oracles.toys:idle", "--env", "tests.oracles.tails:Payout-v0", "--env-kwargs", "width=-1"]
RETURN = ["--term", "reward", "--horizon", 1, "--minimum", -1, "--maximum", 0, "--episodes", 400]


def test_a_tail_is_certified_saved_and_reported(command, tmp_path):
    files = ["--json", tmp_path / "bound.json", "--report", tmp_path / "page.html"]
    result = command("certify-mean", *PAYOUT, *RETURN, "--tail", 0.5, "--at-least", -0.85, *files)
    assert result.status == 0
    bound = sg.MeanBound.load(tmp_path / "bound.json")
    assert bound.lower < -0.75 < bound.upper < -0.6
    assert "--at-least" in (tmp_path / "page.html").read_text("utf-8")
