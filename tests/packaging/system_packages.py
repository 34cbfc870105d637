"""For slow tests that need what `ci/install-labs` installs."""

import os

import pytest


def need(present, package):
    """CI installs these packages, so there a missing one must not pass for a skip."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs Debian's {package}")
