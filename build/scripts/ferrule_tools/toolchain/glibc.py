"""conda-forge's sysroots: the real headers and libraries of a few glibc releases."""

from pathlib import Path

from ferrule_tools import pins
from ferrule_tools.conda import SUBDIRS
from ferrule_tools.toolchain.target import Target


def sysroot_release(target: Target) -> str:
    """The newest glibc with a pinned sysroot that is no newer than the target's."""
    return str(max(release for release in pins.tools()["sysroots"] if release <= target.glibc))


def sysroot_spec(target: Target) -> str:
    release = sysroot_release(target)
    return f"sysroot_{SUBDIRS[target.arch]}=={release} *_{pins.tools()['sysroots'][release]}"


def sysroot_in(prefix: Path, target: Target) -> Path:
    return prefix / f"{target.arch}-conda-linux-gnu/sysroot"
