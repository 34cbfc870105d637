"""Keeps Ray, as a peer, from reaching outside the machine."""

import os
from pathlib import Path


def offline_environ(home: str) -> dict[str, str]:
    """This process's variables, for a program that starts Ray with `home` as its own folder."""
    # Without this file Ray asks cloud metadata addresses at start, even with statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        **os.environ,
        "HOME": home,
        "RAY_TMPDIR": home,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
