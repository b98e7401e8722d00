"""The files of SB3's ``policy.save()``: a state dict and the constructor's keywords, without the name of the class."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import DataError, PolicyError
from safegym.policies.sb3.actor import Actor
from safegym.policies.sb3.network_spec import FAMILIES, NetworkSpec
from safegym.policies.sb3.records import UNREADABLE, Name, Record, needs_trust, read_tensors
from safegym.policies.sb3.saved import SavedAgent
from safegym.storage.archive import open_zip

_NOT_KEYWORDS = ("observation_space", "action_space", "lr_schedule")
_GIVE_ZIP = "Give the zip that model.save() wrote."


def read_policy_file(path: Path, trust: bool) -> SavedAgent | None:
    """Read a file of ``torch.save`` as data, with no code run.

    Returns:
        What ``policy.save()`` wrote, in the form of a zip's contents; ``None`` if the file holds pickled objects or
        TorchScript instead.

    Raises:
        DataError: If it holds only weights, or only a part of a policy.
        PolicyError: If it lacks something that decides the actions.
    """
    if not zipfile.is_zipfile(path):
        return None
    try:
        with open_zip(path) as archive:
            content = read_tensors(archive)
    except (zipfile.BadZipFile, *UNREADABLE):  # an object in place of a dict, or tensors that only torch reads
        return None
    data = content.get("data")
    weights = content.get("state_dict")
    if not (isinstance(data, dict) and "action_space" in data and isinstance(weights, dict)):
        raise DataError(
            f"{path} is a PyTorch file of weights, without their network. Load them into your module, and give the "
            "module as the agent (module:name on the command line). For SB3, give the file of policy.save()."
        )
    if "features_extractor" in data or not all(isinstance(values, np.ndarray) for values in weights.values()):
        raise DataError(f"{path} holds only a part of a policy. Save the whole, with model.policy.save().")
    import torch

    state = io.BytesIO()
    torch.save({name: torch.tensor(values) for name, values in weights.items()}, state)
    entries = {
        "policy_class": _policy_class(path, data, weights),
        "policy_kwargs": _keywords(data, weights),
        "observation_space": data.get("observation_space"),
        "action_space": data["action_space"],
    }
    return _SavedPolicy(path, entries, state.getvalue(), trust)


@dataclass(frozen=True)
class _SavedPolicy(SavedAgent):
    """Its ``data`` holds plain values, and no pickles."""

    def trusted(self, key: str, what: str) -> Any:
        if not self.trust:
            raise needs_trust(self.path, what)
        import torch

        from safegym.policies.sb3.torch_rebuild import imported

        if key == "policy_class":
            return imported(self.data[key])
        try:
            data = torch.load(self.path, "cpu", weights_only=False)["data"]
        except Exception as error:  # the file's own code may raise anything
            raise PolicyError(f"Cannot load {what} from {self.path}: {error!r}. Make it importable.") from error
        return _keywords(data, self._arrays()) if key == "policy_kwargs" else data[key]

    def network(self) -> tuple[NetworkSpec, Actor, str | None]:
        """The class was inferred, so the weights must fill exactly the network that it builds from these keywords."""
        return self._network(rebuild=True)

    def algorithm(self, family: str | None) -> str | None:
        return str(self.data["policy_class"]).rpartition(".")[2]


def _keywords(data: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The saved keywords, and those that SB3 leaves out although the weights depend on them."""
    keywords = {name: value for name, value in data.items() if name not in _NOT_KEYWORDS and value is not None}
    own = (name for name in weights if name.startswith("pi_features_extractor."))
    if any(not np.array_equal(weights[name], weights.get(f"vf{name[2:]}", ())) for name in own):
        keywords["share_features_extractor"] = False  # or the critic's extractor would be loaded over the actor's
    if "lstm_actor.weight_hh_l0" in weights:
        keywords["lstm_hidden_size"] = weights["lstm_actor.weight_hh_l0"].shape[1]
        keywords["n_lstm_layers"] = sum(name.startswith("lstm_actor.weight_hh") for name in weights)
        keywords["enable_critic_lstm"] = "lstm_critic.weight_hh_l0" in weights
        keywords["shared_lstm"] = not keywords["enable_critic_lstm"] and "critic.weight" not in weights
    return keywords


def _policy_class(path: Path, data: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> Name:
    """The stock class with these modules and keywords."""
    family = _family({name.partition(".")[0] for name in weights}, data)
    if family is None:
        raise PolicyError(f"{path} holds none of SB3's policies. Load it with its own class, and give the result.")
    if family == "ARS" and not isinstance(data["action_space"], spaces.Discrete):
        raise PolicyError(f"{path} does not record whether this ARS policy squashes its actions. {_GIVE_ZIP}")
    classes = [name for name, own in FAMILIES.items() if own == family]  # for vectors, images and dicts
    space = data.get("observation_space")
    if isinstance(space, spaces.Dict) or (isinstance(space, Record) and space.name.endswith(".Dict")):
        return Name(classes[-1])
    is_cnn = str(data.get("features_extractor_class")).endswith(".NatureCNN") and len(classes) == 3
    return Name(classes[is_cnn])


def _family(modules: set[str], data: Mapping[str, Any]) -> str | None:
    if "lstm_actor" in modules:
        return "RecurrentPPO"
    if "value_net" in modules:
        return "PPO" if "use_sde" in data else "MaskablePPO"
    if "q_net" in modules:
        return "DQN"
    if "quantile_net" in modules:
        return "QRDQN"
    if "actor_target" in modules:
        return "TD3"
    if "critic_target" in modules:
        return "TQC" if "n_quantiles" in data else "SAC"
    if "actor" in modules:
        return "CrossQ"
    return "ARS" if modules == {"action_net"} else None
