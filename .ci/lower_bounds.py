"""Print each dependency and extra of pyproject.toml, pinned to its lower bound, for ``make test-lowest``."""

import platform
import re
import sys
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
BOUNDED_REQUIREMENT = re.compile(r"(?P<name>[\w.-]+(\[[\w,-]+\])?)>=(?P<version>[\d.]+)")


def pin(requirement: str) -> str:
    """Turn ``name[extra]>=version`` into ``name[extra]==version``, and exit on any other form."""
    match = BOUNDED_REQUIREMENT.fullmatch(requirement)
    if match is None:
        sys.exit(f"Cannot find the lower bound of {requirement!r}. Write it as name>=version in pyproject.toml.")
    return f"{match['name']}=={match['version']}"


def main() -> None:
    project = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]

    # The oldest releases have no wheels for a newer Python, so pip would try to compile them.
    oldest_python = project["requires-python"].removeprefix(">=")
    if not platform.python_version().startswith(f"{oldest_python}."):
        sys.exit(
            f"The lower bounds are tested on Python {oldest_python}, and this is {platform.python_version()}. "
            f"Run: make test-lowest PYTHON=python{oldest_python}"
        )

    requirements = list(project["dependencies"])
    for extra, extra_requirements in project["optional-dependencies"].items():
        if extra != "dev":
            requirements.extend(extra_requirements)
    for requirement in requirements:
        print(pin(requirement))


if __name__ == "__main__":
    main()
