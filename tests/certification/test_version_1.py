"""What release 0.2.0 stored goes on verifying, unless it was false."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy

import safegym as sg
from safegym.certification.running.checkpoint import read
from safegym.storage.archive import Format
from tests.stored.version_1 import subjects

STORED = Path(subjects.__file__).parent
SAME_PYTHON = sys.version_info[:2] == (3, 11)


def changes(name):
    agent, env = subjects.runs()[name]
    return {"agent": agent} if isinstance(env, str) else {"agent": agent, "env": env}


@pytest.mark.parametrize("name", ["noisy", "coin", "late-coin", "reset", "carried", "shared"])
def test_a_true_certificate_verifies_and_replays(name):
    path = STORED / f"{name}.json"
    again = sg.verify(path, **changes(name))
    assert again and again.environment and again.agent is (SAME_PYTHON or None)
    failure = json.loads(path.read_text())["counterexamples"][0]
    assert sg.replay(path, **changes(name)).states[-1] == pytest.approx(failure["end"], abs=1e-5)


def test_a_false_certificate_does_not():
    again = sg.verify(STORED / "false.json", **changes("false"))
    assert (again.stored.verdict, again.fresh.verdict, again.result) == ("certified", "refuted", False)


def test_another_agent_or_env_does_not():
    assert not sg.verify(STORED / "noisy.json", agent=subjects.brake)
    assert sg.verify(STORED / "noisy.json", agent=subjects.noisy, env_kwargs={"dim": 3}).environment is False
    again = sg.verify(STORED / "coin.json", agent=subjects.coin, env=subjects.Calm)
    assert not again and not again.result


def test_it_is_still_of_version_1_when_saved_again(tmp_path):
    sg.Certificate.load(STORED / "noisy.json").save(tmp_path / "again.json")
    assert sg.verify(tmp_path / "again.json", agent=subjects.noisy)


def test_a_checkpoint_goes_on(tmp_path):
    path = shutil.copy(STORED / "checkpoint.npz", tmp_path)
    options = {"episodes": 200, "estimate": False, "n_jobs": 1}
    whole = sg.certify(subjects.brake, subjects.Drift, subjects.SPEC, **options)
    header, arrays = Format("safegym checkpoint", 1).load(path)
    if not SAME_PYTHON or (np.__version__, scipy.__version__) != tuple(
        header["claim"]["versions"][name] for name in ("numpy", "scipy")
    ):
        pytest.skip("A checkpoint goes on only with the libraries that wrote it.")
    # A mark that only a run that goes on from the file can show.
    header["claim"]["versions"] = whole.run.versions
    header["failures"][0]["reason"] = "from the file"
    Format("safegym checkpoint", 1).save(path, header, arrays)
    resumed = sg.certify(subjects.brake, subjects.Drift, subjects.SPEC, checkpoint=path, **options)
    assert (resumed.digest, resumed.counterexamples[0].reason) == (whole.digest, "from the file")
    assert read(path)[0]["version"] == 4
