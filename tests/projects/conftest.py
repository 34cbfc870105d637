"""Real projects from PyPI, too slow for every change. They use the packaging tests' helpers."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "packaging"))

from tests.packaging.conftest import *  # noqa: F403
