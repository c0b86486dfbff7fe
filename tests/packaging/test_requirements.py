"""The three lists of requirements agree."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
SERVER, CLIENT = (tomllib.loads((folder / "pyproject.toml").read_text()) for folder in (ROOT, ROOT / "client"))


def test_every_requirement_has_a_pin_that_meets_it():
    pins = [Requirement(line) for line in (ROOT / "requirements-dev.txt").read_text().splitlines()]
    for wanted in map(Requirement, SERVER["project"]["dependencies"] + SERVER["dependency-groups"]["dev"]):
        versions = [
            exact.version for pin in pins if pin.name == canonicalize_name(wanted.name) for exact in pin.specifier
        ]
        assert versions and all(map(wanted.specifier.contains, versions)), (
            f"{wanted} is pinned to {versions}; make lock"
        )


def test_the_client_has_the_bounds_that_are_tested_with_the_server():
    assert set(CLIENT["project"]["dependencies"]) <= set(SERVER["project"]["dependencies"])
