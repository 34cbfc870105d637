"""One rule for every lab: one that cannot start is skipped with the reason, but fails in CI."""

import os
from pathlib import Path

import pytest

from ci.labs import LabUnavailable


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.lab)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    try:
        return (yield)
    except LabUnavailable as reason:
        if os.environ.get("CI") == "true":
            pytest.fail(f"CI must run every lab, and {reason}", pytrace=False)
        pytest.skip(str(reason))


pytest_runtest_call = pytest_runtest_setup
