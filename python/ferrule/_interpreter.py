"""Refuses an interpreter on which loading the extension module would crash."""

import os
import sys


def check() -> None:
    """Free-threaded Pythons list `.abi3.so` as a suffix, and then crash on such a module."""
    if "t" not in sys.abiflags:
        return
    if os.path.exists(os.path.join(os.path.dirname(__file__), "_native.abi3.so")):
        raise ImportError(
            "This is Ferrule's abi3 wheel, which a free-threaded Python cannot load. "
            "Use a Python with the GIL, or build a wheel for this one with "
            f"`ferrule-tools wheel --python 3.{sys.version_info.minor}t`."
        )
