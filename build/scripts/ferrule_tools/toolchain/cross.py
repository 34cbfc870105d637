"""Tells a cross build's scripts which CPU they build for."""

import platform
import shlex
from collections.abc import Mapping
from pathlib import Path

from ferrule_tools.options import Settings
from ferrule_tools.toolchain.launchers import HERE, Launchers
from ferrule_tools.toolchain.target import Target

MESON_FILE = "cross.ini"


def add_cross_files(files: Launchers, target: Target, uname: Path) -> dict[str, str]:
    """Adds what Python, `uname`, `configure` and meson read, and returns the variables for it."""
    ours = platform.machine()
    real = shlex.quote(str(uname))
    files.texts["uname"] = f'#!/bin/sh\n{real} "$@" | sed s/{ours}/{target.arch}/g\n'
    files.texts["config.site"] = (
        f": ${{host_alias:={target.triple}}} ${{build_alias:={Target().triple}}}\n"
        'test "$host_alias" = "$build_alias" || cross_compiling=yes\n'
    )
    files.texts[MESON_FILE] = _meson_file(target, "gfortran" in files.texts)
    host = {"CC": "cc", "CXX": "c++", "FC": "gfortran"}
    return {
        "_PYTHON_HOST_PLATFORM": f"linux-{target.arch}",
        "FERRULE_CROSS_ARCH": target.arch,
        "CONFIG_SITE": f"{HERE}/config.site",
        **{
            f"{variable}_FOR_BUILD": f"{HERE}/host-{name}"
            for variable, name in host.items()
            if f"host-{name}" in files.texts
        },
    }


def with_cross_file(settings: Settings, backend: str, variables: Mapping[str, str]) -> Settings:
    """meson reads its cross file from no variable, so meson-python gets it as a setting."""
    file = Path(variables["CC"]).with_name(MESON_FILE)
    given = settings.get("setup-args", [])
    words = [given] if isinstance(given, str) else given
    if backend != "mesonpy" or not file.exists() or any("--cross-file" in word for word in words):
        return settings
    return {**settings, "setup-args": [*words, f"--cross-file={file}"]}


def _meson_file(target: Target, has_fortran: bool) -> str:
    binaries = {"c": "cc", "cpp": "c++", **({"fortran": "gfortran"} if has_fortran else {})}
    binaries |= {name: name for name in ("ar", "strip", "pkg-config", "cmake")}
    return (
        "[binaries]\n"
        + "".join(f"{role} = '{HERE}/{name}'\n" for role, name in binaries.items())
        + f"[host_machine]\nsystem = 'linux'\ncpu_family = '{target.arch}'\n"
        + f"cpu = '{target.arch}'\nendian = 'little'\n"
    )
