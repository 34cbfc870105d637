"""Runs the runtime's tests on each wheel: natively, with the GIL off, and on emulated CPUs."""

import os
import re
import shlex
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ci.bootstrap import ROOT
from ci.environments import make_environment, requirements
from ci.parallel import IN_PARALLEL
from ci.release.artefacts import ABI3T, FREE_THREADED
from ferrule_tools.conda import SUBDIRS, conda_environment
from ferrule_tools.errors import ToolError
from ferrule_tools.progress import say, step
from ferrule_tools.toolchain.python import install_python
from ferrule_tools.venvs import make_venv, uv

_EMULATED = "3.12"
_QUICK = ("-m", "not (gpu or lab or slow or mixed or torch)")
# Every library that chooses its instructions at run time: the copies, the ciphers and libsodium.
_CPU_DEPENDENT = (
    "tests/runtime/buffer/test_backend_transfers.py",
    "tests/runtime/remote/test_remote_worker.py",
)
# What free threading and the CPU's memory order bear on together. The rest has run on each alone.
_THREADED = (
    "tests/runtime/actor/test_actor_calls.py",
    "tests/runtime/actor/test_actor_rings.py",
    "tests/runtime/actor/test_actor_threads.py",
    "tests/runtime/buffer/test_backend_transfers.py",
    "tests/runtime/store/test_store_values.py",
    "tests/runtime/tensor/test_bridge_buffers.py",
)
# An emulated Python is about ten times slower.
_SLOW_MACHINE = {"FERRULE_TEST_SCALE": "small", "PYTEST_TIMEOUT": "1200"}
_WITHOUT_GIL = {
    # Procs inherit it: a module that turned the GIL back on would fail there too.
    "PYTHONWARNINGS": "error:The global interpreter lock:RuntimeWarning",
    # Otherwise `pytest.warns` misses the warnings that the runtime's own threads give.
    "PYTHON_CONTEXT_AWARE_WARNINGS": "0",
}
_NOT_PASSED_ON = ("PYTHONPATH", "PYTHON_GIL", "PYTHONDONTWRITEBYTECODE")

_IS_ABI3T = "from ferrule import _native; assert '.abi3t' in _native.__file__"
_GIL_IS_OFF = (
    "import ferrule.actor, ferrule.buffer, ferrule.store, sys; assert not sys._is_gil_enabled()"
)
_IS_ARM = "import platform; assert platform.machine() == 'aarch64'"
# The bytes are a function that returns ECX of CPUID's leaf 1, where bit 28 is AVX. The store's own
# tests need numpy, whose BLAS can be pinned to the real CPU, so its streaming copy is tried here.
_HAS_NO_AVX = """
import ctypes, mmap, os
from ferrule import store
code = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
code.write(bytes.fromhex("53 b801000000 0fa2 89c8 5b c3"))
cpuid = ctypes.CFUNCTYPE(ctypes.c_uint32)(ctypes.addressof(ctypes.c_char.from_buffer(code)))
assert not cpuid() >> 28 & 1, "this CPU has AVX"
data = os.urandom(40 << 20)
store.initialize().get()
store.put("data", data).get()
assert store.get("data").get() == data
"""


def run_natively(wheel: Path, extra: Sequence[str]) -> None:
    _test("x86_64, with torch", make_environment("tests", wheel), "import torch", extra)


def run_free_threaded(wheel: Path, extra: Sequence[str]) -> None:
    with _native(wheel, FREE_THREADED) as python:
        _test(f"Python {FREE_THREADED}", python, _GIL_IS_OFF, [*_QUICK, *extra], **_WITHOUT_GIL)


def run_abi3t(wheel: Path, extra: Sequence[str]) -> None:
    with _native(wheel, ABI3T) as python:
        _test(f"Python {ABI3T}, with abi3t", python, _IS_ABI3T, [*_QUICK, *extra])


def run_on_aarch64(wheel: Path, extra: Sequence[str]) -> None:
    with _emulated(wheel, "aarch64", _EMULATED, _arm_options()) as python:
        _test("emulated aarch64", python, _IS_ARM, [*_QUICK, *extra], **_SLOW_MACHINE)


def run_free_threaded_on_aarch64(wheel: Path, extra: Sequence[str]) -> None:
    place, proof = f"emulated aarch64, Python {FREE_THREADED}", f"{_IS_ARM}; {_GIL_IS_OFF}"
    with _emulated(wheel, "aarch64", FREE_THREADED, _arm_options()) as python:
        _test(place, python, proof, [*_QUICK, *extra], _THREADED, **_WITHOUT_GIL, **_SLOW_MACHINE)


def run_without_avx(wheel: Path, extra: Sequence[str]) -> None:
    arguments = [*_QUICK, *extra]
    with _emulated(wheel, "x86_64", _EMULATED, ["-cpu", "Nehalem"]) as python:
        _test(
            "an emulated Nehalem", python, _HAS_NO_AVX, arguments, _CPU_DEPENDENT, **_SLOW_MACHINE
        )


def _arm_options() -> list[str]:
    prefix = conda_environment("sysroot", [f"sysroot_{SUBDIRS['aarch64']}=2.28"], arch="aarch64")
    (sysroot,) = prefix.glob("*-conda-linux-gnu/sysroot")
    return ["-cpu", "cortex-a72", "-L", str(sysroot)]


@contextmanager
def _native(wheel: Path, series: str) -> Iterator[Path]:
    base = install_python(series) / "bin/python"
    with tempfile.TemporaryDirectory(prefix="ferrule-release-") as folder:
        with step(f"install for Python {series}") as current:
            python = make_venv(current, Path(folder), base, [wheel, *requirements("matrix")])
        yield python


def emulator(arch: str) -> str:
    if not (qemu := shutil.which(f"qemu-{arch}") or shutil.which(f"qemu-{arch}-static")):
        raise ToolError(f"There is no qemu-{arch}.", "Run `ci/install-labs release` as root.")
    return qemu


@contextmanager
def _emulated(wheel: Path, arch: str, series: str, options: Sequence[str]) -> Iterator[Path]:
    """An environment whose interpreter is a script that starts the emulator. `sys.executable` is
    that script, so procs are emulated too, and the kernel needs no binfmt entry."""
    qemu = emulator(arch)
    base = install_python(series, arch if arch != "x86_64" else None)
    with tempfile.TemporaryDirectory(prefix="ferrule-release-") as name:
        folder = Path(name)
        python = folder / f"bin/python{series}"
        python.parent.mkdir()
        start = [qemu, *options, "-0", str(python), str(base / "bin" / python.name)]
        python.write_text(f'#!/bin/sh\nexec {shlex.join(start)} "$@"\n')
        python.chmod(0o755)
        (folder / "pyvenv.cfg").write_text(f"home = {base / 'bin'}\n")
        with step(f"install for {arch}") as current:
            native = install_python(series) / "bin/python"
            site = folder / f"lib/python{series}/site-packages"
            target = [f"--python={native}", f"--python-platform={arch}-manylinux_2_28"]
            target += ["--only-binary=:all:", "--compile-bytecode", f"--target={site}"]
            uv(current, ["pip", "install", *target, wheel, *requirements("matrix")])
            # Bytecode is the same on every CPU, and twenty times quicker to make on this one.
            library = base / f"lib/python{series}"
            current.run([native, "-m", "compileall", "-q", "-x", "test|lib2to3", library])
        yield python


def _test(
    place: str,
    python: Path | str,
    proof: str,
    arguments: Sequence[str],
    tests: Sequence[str] = ("tests/runtime",),
    **variables: str,
) -> None:
    """`proof` is a program that fails unless this is the place that it is said to be."""
    env = {k: v for k, v in os.environ.items() if k not in _NOT_PASSED_ON} | variables
    with step(f"run the tests on {place}") as current:
        print(f"  the log is {current.log}", file=sys.stderr)
        current.run([python, "-c", proof], env=env, cwd=Path("/"))
        command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", *IN_PARALLEL]
        output = current.run([python, *command, *tests, *arguments], env=env, cwd=ROOT)
        skips: Counter[str] = Counter()
        for count, reason in re.findall(r"^SKIPPED \[(\d+)\] \S+ (.*)", output, re.MULTILINE):
            skips[reason] += int(count)
        for reason, count in skips.items():
            say(f"  {count} skipped: {reason}")
        say(f"  {output.splitlines()[-1]}")
