import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
EXPECTED = {"certify_agent.py": "VERIFIED", "registry.py": r"\(1000, 3\)", "shield.py": "^REFUTED.*\nCERTIFIED"}


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda script: script.name)
def test_example(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(EXPECTED.get(script.name, r"\d"), capsys.readouterr().out, re.DOTALL)
