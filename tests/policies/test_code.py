import hashlib
import os
import pickle
import subprocess
import sys

import cloudpickle

import safegym as sg
from safegym.policies.code import digest
from safegym.policies.network import ACTIVATIONS, Mlp
from safegym.specs import Spec

SCRIPT = """
import numpy as np, torch
from safegym.policies.code import digest
GAIN = {gain}
class Agent:
    modes = {{"a", "b", "c"}}
    def __init__(self):
        self.weights = torch.ones(3)
    def __call__(self, x):
        return helper(x) if isinstance(self, Agent) else None
def helper(x):
    return helper(x[0]) if x.ndim > 2 else GAIN * np.array([row[0] for row in x])
print(digest(Agent()))
"""


def test_a_scripts_agent_has_one_hash_in_every_run_and_another_once_changed():
    def hashed(gain, salt):
        command = [sys.executable, "-c", SCRIPT.format(gain=gain)]
        return subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": salt}).strip()

    first = hashed(1, "1")
    assert len(first) == 64
    assert first == hashed(1, "2") != hashed(2, "1")


def test_the_hash_follows_code_and_closure():
    def scaled(gain):
        return lambda x: gain * x

    assert digest(scaled(1)) == digest(scaled(1)) != digest(scaled(2))
    assert digest(lambda x: x + 1) != digest(lambda x: x - 1)


def test_a_network_is_hashed_under_the_module_name_that_stored_certificates_used():
    """A function that calls a loaded agent is hashed with that agent's network in it."""
    pickled = cloudpickle.dumps(Mlp([], ACTIVATIONS["torch.nn.modules.activation.Tanh"]))
    as_stored = pickled.replace(Mlp.__module__.encode(), b"safegym.policies.sb3.mlp")
    assert pickled != as_stored and len(pickled) == len(as_stored)
    assert digest(pickle.loads(pickled)) == hashlib.sha256(as_stored).hexdigest()


def test_the_hash_of_a_function_with_a_spec_does_not_depend_on_where_safegym_is(monkeypatch):
    def hashed(formula):
        spec = Spec(formula, horizon=5)
        monitor = spec.monitor()
        return digest(lambda x: (spec, monitor))

    before = hashed("always(x[0] < 1)")
    decode = Spec.decode.__func__
    monkeypatch.setattr(decode, "__code__", decode.__code__.replace(co_filename="elsewhere.py", co_firstlineno=1))
    assert hashed("always(x[0] < 1)") == before != hashed("always(x[0] < 2)")


def test_verify_accepts_the_hash_of_release_0_4(tmp_path):
    spec = Spec("always(abs(x[2]) < 1)", horizon=3)

    def agent(x):
        return x[:, 2] * spec.horizon > 0

    cert = sg.certify(agent, "CartPole-v1", spec, episodes=5, estimate=False)
    earlier = digest(agent, portable=False)
    assert earlier != cert.run.agent["sha256"]
    cert.run.agent["sha256"] = earlier
    cert.save(tmp_path / "cert.json")
    assert sg.verify(tmp_path / "cert.json", agent=agent).agent is True
