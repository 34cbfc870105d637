"""Turns a virtual environment into one for the other CPU, under qemu, with no root or binfmt."""

import shlex
from pathlib import Path

from ferrule_tools.conda import SUBDIRS, conda_environment
from ferrule_tools.toolchain.python import install_python
from ferrule_tools.wheel.finish import binaries

_QEMU = "10.2.2"
# qemu's default Arm CPU has pointer authentication and SVE, and runs Python 1.6 times slower.
_CPUS = {"aarch64": "neoverse-n1", "x86_64": "max"}
# conda-forge's. The oldest is also the oldest that its qemu takes, and runs most wheels of PyPI.
_SYSROOTS = ("2.28", "2.34", "2.39")


def emulated_glibc(needed: str) -> str:
    """The glibc that runs the tests of a wheel that needs this one."""
    return next((version for version in _SYSROOTS if version >= needed), _SYSROOTS[-1])


def emulate(venv: Path, python: str, arch: str, glibc: str) -> None:
    """Replaces the environment's interpreter with a script that starts the other CPU's.

    `sys.executable` and the `#!` lines of installed programs name that script, so subprocesses are
    emulated too. So are the compiled programs in its `bin`.

    Args:
        venv: Made by this machine's Python of the same version, and holding packages for `arch`.
        python: That version, such as "3.12".
        arch: The CPU.
        glibc: As `emulated_glibc` gives it.

    Raises:
        ToolError: qemu or that Python cannot be installed.
    """
    specs = [f"qemu-execve-{arch}=={_QEMU}", f"sysroot_{SUBDIRS[arch]}={glibc}"]
    prefix = conda_environment(f"qemu-{arch}", specs)
    (sysroot,) = prefix.glob(f"{arch}-conda-linux-gnu/sysroot")
    base = install_python(python, arch)
    runtime = conda_environment(f"libstdcxx-{arch}", ["libstdcxx", "libgcc", "libzlib"], arch=arch)
    qemu = prefix / f"bin/qemu-execve-{arch}"
    # Its own way of following exec (QEMU_EXECVE) stays off: it fails on this machine's programs.
    start = [qemu, "-cpu", _CPUS[arch], "-L", sysroot, "-E", f"LD_LIBRARY_PATH={runtime / 'lib'}"]

    def launch(script: Path, program: Path) -> None:
        words = shlex.join(map(str, [*start, "-0", script, program]))
        script.write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        script.chmod(0o755)

    (moved := venv / "emulated").mkdir()
    for program in binaries(venv / "bin"):
        if not program.is_symlink():
            launch(program, program.rename(moved / program.name))
    (venv / "bin/python").unlink()
    launch(venv / "bin/python", base / f"bin/python{python}")
    (venv / "pyvenv.cfg").write_text(
        f"home = {base / 'bin'}\ninclude-system-site-packages = false\n"
    )
