"""A Python that runs on the real glibc 2.17 of CentOS 7, with no container and no root."""

import platform
import shutil
import subprocess
from pathlib import Path

from ferrule_tools.cache import cached, digest, file_digest
from ferrule_tools.conda import SUBDIRS, conda_environment
from ferrule_tools.progress import step
from ferrule_tools.toolchain.programs import install_programs
from ferrule_tools.venvs import uv

SERIES = "3.11"

# Printed by nothing but a process that has none of this machine's libraries in it.
_PROOF = """
import os
assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.17"
mapped = {line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}
assert not [path for path in mapped if path.startswith(("/usr/lib", "/lib"))], mapped
print("ran on glibc 2.17")
"""


def old_python():
    """A copy of conda-forge's interpreter, with the old loader and libraries patched in."""
    sysroot = f"sysroot_{SUBDIRS[platform.machine()]}=2.17"
    prefix = conda_environment("glibc-2.17", [f"python={SERIES}", sysroot, "libstdcxx"])
    (libraries,) = prefix.glob("*-conda-linux-gnu/sysroot/lib64")

    def make(folder):
        (folder / "bin").mkdir()
        (folder / "lib").symlink_to(prefix / "lib")
        python = shutil.copy(prefix / "bin" / f"python{SERIES}", folder / "bin/python")
        patchelf = install_programs().by_name()["patchelf"]
        subprocess.run(
            [patchelf, "--set-interpreter", libraries / "ld-2.17.so", python], check=True
        )
        # RPATH, unlike RUNPATH, also serves the libraries that extensions need.
        path = f"{libraries}:{prefix / 'lib'}"
        subprocess.run([patchelf, "--force-rpath", "--set-rpath", path, python], check=True)
        # A module with a RUNPATH of its own ignores that, and would find this machine's copy.
        subprocess.run([patchelf, "--add-needed", "libgcc_s.so.1", python], check=True)

    return cached("old-python", digest(prefix, file_digest(Path(__file__))), make) / "bin/python"


def install_for_old_glibc(folder, *requirements):
    options = [f"--python-platform={platform.machine()}-manylinux_2_17", "--only-binary=:all:"]
    with step("install for glibc 2.17") as current:
        uv(
            current,
            [
                "pip",
                "install",
                f"--python={old_python()}",
                *options,
                "--target",
                folder,
                *requirements,
            ],
        )
    return folder


def run_on_old_glibc(site, code, cwd=None):
    """Runs `code` with the packages in `site`, and returns what it printed."""
    done = subprocess.run(
        [old_python(), "-c", code + _PROOF],
        env={"PYTHONPATH": str(site), "PATH": "/usr/bin:/bin"},
        cwd=cwd or site,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert done.stdout.endswith("ran on glibc 2.17\n")
    return done.stdout.removesuffix("ran on glibc 2.17\n")
