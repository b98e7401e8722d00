"""Saves an SB3 model with its observation statistics, and a certificate that names those files for ``verify``."""

from __future__ import annotations

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from safegym.certification.certificate import Certificate
from safegym.policies.sb3.inputs import GymNormalize
from safegym.policies.sb3.wrappers import Wrappers
from safegym.storage.files import atomic_write, shareable
from safegym.storage.models import save_model


def save_certified(model: Any, cert: Certificate, path: Path) -> None:
    """Write the zip and, beside it, ``certificate.json`` and any ``vecnormalize.pkl`` or ``obs_rms.npz``.

    Args:
        model: The model, as it was certified.
        cert: Its certificate, made in this process.
        path: The zip, in a folder that exists.

    Raises:
        DataError: If a file cannot be written.
    """
    folder = path.parent
    statistics = model.get_vec_normalize_env()
    save_model(model, path)
    if statistics is not None:
        with atomic_write(folder / "vecnormalize.pkl") as file:
            pickle.dump(statistics, file)
    stack = Wrappers.of(model.get_env()).stack
    options: dict[str, Any] = {
        "deterministic": cert.run.deterministic,
        "vecnormalize": False if statistics is None else None,
        "frame_stack": None if stack is None else stack.count,
    }
    assert cert.live is not None
    for step in getattr(cert.live.arguments["agent"], "steps", ()):
        if isinstance(step, GymNormalize):
            with atomic_write(folder / "obs_rms.npz") as file:
                np.savez(file, **step.arrays())
            options["vecnormalize"] = shareable(folder / "obs_rms.npz")
    agent = {**cert.run.agent, "path": shareable(path), "options": options}
    replace(cert, run=replace(cert.run, agent=agent)).save(folder / "certificate.json")
