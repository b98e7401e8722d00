"""rl-zoo3's YAML files, which hold Python tags, read without running them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from safegym.errors import DataError, LimitError, PolicyError
from safegym.policies.sb3.records import Name, Record, needs_trust

MAX_BYTES = 2**18
"""The largest settings file, which may be untrusted."""
MAX_VALUES = 100_000
"""In the settings that are used, once aliases are expanded."""
_PYTHON = "tag:yaml.org,2002:python/"


class _Loader(yaml.SafeLoader):
    def python_tag(self, tag: str, node: Any) -> Any:
        if tag == "object/apply:collections.OrderedDict":
            if isinstance(node, yaml.MappingNode):
                return self.construct_mapping(node, deep=True).get("dictitems", {})
            return dict(*self.construct_sequence(node, deep=True))
        if tag == "tuple":
            return tuple(self.construct_sequence(node, deep=True))
        return Name(tag.removeprefix("name:")) if tag.startswith("name:") else Record(tag)


_Loader.add_multi_constructor(_PYTHON, _Loader.python_tag)


def read_settings(path: Path, keys: tuple[str, ...], trust: bool) -> dict[str, Any]:
    """Read some of the settings in a YAML file.

    Args:
        path: ``config.yml`` or ``args.yml``.
        keys: The settings to read. Python objects under other keys are ignored.
        trust: Whether Python objects under these keys may be loaded.

    Returns:
        The values of those keys that the file has.

    Raises:
        DataError: If it does not parse.
        PolicyError: If it needs ``trust``, or an object cannot be loaded.
        LimitError: If it is past ``MAX_BYTES`` or ``MAX_VALUES``.
    """
    if path.stat().st_size > MAX_BYTES:
        raise LimitError(f"{path} is over {MAX_BYTES >> 10} KiB. Give the file that rl-zoo3 wrote.")
    try:
        settings = dict(yaml.load(path.read_bytes(), _Loader) or {})
    except (yaml.YAMLError, OSError, TypeError, ValueError, RecursionError) as error:
        raise DataError(f"Cannot read the settings in {path}: {error}. Give the file that rl-zoo3 wrote.") from error
    used = {key: settings[key] for key in keys if key in settings}
    code = _first_object(used, path)
    if code is None:
        return used
    if not trust:
        raise needs_trust(path, f"the Python object {code}")
    try:
        settings = yaml.load(path.read_bytes(), yaml.UnsafeLoader)
    except Exception as error:  # the file's own code may raise anything
        raise PolicyError(f"Cannot load {code} from {path}: {error}. Import its module first.") from error
    return {key: settings[key] for key in used}


def _first_object(settings: dict[str, Any], path: Path) -> str | None:
    """The name of a Python object in the settings, if there is one. It visits every value, to enforce the limit."""
    found = None
    pending = list(settings.items())
    for _ in range(MAX_VALUES):
        if not pending:
            return found
        key, value = pending.pop()
        if isinstance(value, Record) or (isinstance(value, Name) and not key.endswith("wrapper")):
            found = value.name if isinstance(value, Record) else value
        elif isinstance(value, dict):  # a wrapper's name is checked later, but not a name among its keywords
            pending += [(key, name) for name in value] + [("keywords", item) for item in value.values()]
        elif isinstance(value, list | tuple):
            pending += [(key, item) for item in value]
    raise LimitError(f"{path} holds over {MAX_VALUES} values. Give the file that rl-zoo3 wrote.")
