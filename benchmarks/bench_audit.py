"""Auditing wheels.

Whole commands, from start to exit, five times each. `auditwheel show` reads the ELF headers and
symbol versions. `ferrule-tools audit` also verifies every hash in RECORD, so its floor is inflating
the largest file, with ISA-L on one core. Memory is the peak resident size.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, commands_in_turns
from ferrule_tools.audit.archive import Archive
from ferrule_tools.cache import cached

WHEELS = ("torchmonarch==0.7.0", "numpy==2.2.6")
AUDIT = (sys.executable, "-m", "ferrule_tools", "audit")
SHOW = (sys.executable, "-m", "auditwheel", "show")
# Both commands run from bytecode, as they do once installed.
INSTALLED = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
# A child's peak starts from its parent's, so the command is started by a small parent.
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _fetch(requirement: str) -> Path:
    options = ["-q", "--no-deps", "--python-version=3.11", "--platform=manylinux2014_x86_64"]
    command = [sys.executable, "-m", "pip", "download", *options, requirement, "-d"]
    folder = cached("bench", requirement, lambda to: subprocess.run([*command, to], check=True))
    return next(folder.glob("*.whl"))


def _run(command: Sequence[str], wheel: Path) -> None:
    done = subprocess.run([*command, wheel], capture_output=True, text=True, env=INSTALLED)
    if wheel.name not in "".join(done.stdout.split()):
        raise RuntimeError(f"{command} gave no report:\n{done.stderr}")


def _megabytes(command: Sequence[str], wheel: Path) -> float:
    return int(subprocess.check_output([sys.executable, "-c", _PEAK, *command, wheel])) * 1024 / 1e6


def _inflate_largest(wheel: Path) -> None:
    with Archive(wheel) as archive:
        for _ in archive.chunks(max(archive.members, key=lambda member: member.file_size)):
            pass


def _padded(wheel: Path, megabytes: int, folder: str) -> Path:
    path = Path(folder, wheel.name)
    with (
        zipfile.ZipFile(wheel) as source,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, True, 1) as out,
    ):
        name = next(name for name in source.namelist() if "_multiarray_umath." in name)
        with out.open(name, "w") as library:
            library.write(source.read(name))
            for _ in range(megabytes):
                library.write(os.urandom(1000) + bytes(999_000))
    return path


def run() -> Iterator[Row]:
    ours = theirs = 0.0
    for requirement in WHEELS:
        wheel, name = _fetch(requirement), requirement.replace("==", " ")
        works = {
            "ferrule": partial(_run, AUDIT, wheel),
            "auditwheel show": partial(_run, SHOW, wheel),
            "inflating the largest file": partial(_inflate_largest, wheel),
        }
        times = commands_in_turns(works, repeat=5)
        seconds = times.pop("ferrule")
        ours, theirs = ours + seconds, theirs + times["auditwheel show"]
        met = 5 * seconds <= times["auditwheel show"]
        yield Row(f"Audit {name}", "s", seconds, times, "5x faster", met)
        peak, peer = _megabytes(AUDIT, wheel), {"auditwheel show": _megabytes(SHOW, wheel)}
        yield Row(f"Audit {name}, memory", "MB", peak, peer, "500 MB", peak <= 500)
    peer, met = {"auditwheel show": theirs}, 5 * ours <= theirs
    yield Row("Both wheels", "s", ours, peer, "5x faster", met, on_page=False)
    with tempfile.TemporaryDirectory() as folder:
        small, large = (_megabytes(AUDIT, _padded(wheel, n, folder)) for n in (100, 1000))
    case, beside = "Audit a 1 GB library, memory", {"a 100 MB library": small}
    yield Row(case, "MB", large, beside, "level", large < 1.2 * small)
