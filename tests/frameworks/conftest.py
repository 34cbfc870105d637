"""Tests of the plug-ins on real frameworks. `ci/nox -s frameworks` gives each its environment."""

import os
import secrets
import sys

import pytest

from ci.bootstrap import ROOT
from ci.labs.network import Network

sys.path.append(str(ROOT / "examples"))


@pytest.fixture(scope="module")
def network():
    with Network(["inference"]) as lab:
        yield lab


@pytest.fixture(scope="module")
def key_file(network):
    """The variable that gives a process the lab's key."""
    path = network.folder / "store.key"
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(secrets.token_hex(32))
    return {"FERRULE_KEY_FILE": str(path)}
