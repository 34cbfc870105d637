"""These tests run against the installed wheel, with any torch or none."""

import importlib.util
import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    lacking = {}
    if importlib.util.find_spec("torch") is None:
        lacking["torch"] = "needs torch"
    if not os.path.exists("/dev/nvidiactl"):
        lacking["gpu"] = "needs an NVIDIA GPU"
    for item in items:
        for marker, reason in lacking.items():
            if item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch", reason="needs torch")
