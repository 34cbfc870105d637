"""Popular sdists, built unedited, give the wheels that their authors publish.

docs/projects.md lists them, with the reason for each difference that is expected.
"""

import email
import json
import os
import re
import subprocess
import zipfile
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from fixture_wheels import published_wheel
from old_glibc import SERIES, install_for_old_glibc, run_on_old_glibc
from test_real_projects import published_sdist

from ferrule_tools.elf import open_elf
from ferrule_tools.toolchain.python import install_python
from ferrule_tools.wheel.finish import binaries

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@dataclass(frozen=True)
class Trial:
    """How a project is built, and what is expected of its wheel.

    `options` repeat what the authors set in their CI. `differ` has globs of `differences`, and
    `imports` what its modules import without requiring it.
    """

    options: list[str] = field(default_factory=list)
    differ: list[str] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)


TRIALS = {
    "argon2-cffi-bindings==26.2.0": Trial(),
    "brotli==1.2.1": Trial(),
    "charset-normalizer==3.5.3": Trial(options=["--env=CHARSET_NORMALIZER_USE_CYTHON=1"]),
    "coverage==7.18.0": Trial(),
    "fnv-hash-fast==2.0.3": Trial(),
    "frozenlist==1.8.0": Trial(),
    "greenlet==3.5.6": Trial(imports=["psutil", "objgraph"]),
    "kiwisolver==1.5.1": Trial(),
    "lz4==4.4.5": Trial(differ=["differs: lz4/version.py"], losses=["liblz4"]),
    "psutil==7.2.2": Trial(differ=["differs: psutil/__init__.py", "differs: requirements"]),
    "pybase64==1.5.3": Trial(),
    "pycryptodome==4.8.0": Trial(differ=["only ours: Crypto/*_avx2_bmi2.abi3.so"]),
    "pywavelets==1.9.0": Trial(differ=["differs: pywt/version.py"]),
    "regex==2026.12.23": Trial(),
    "rpds-py==2026.9.1": Trial(),
    "setproctitle==1.3.8": Trial(),
    "simplejson==4.3.0": Trial(),
    "tornado==6.6.2": Trial(),
    "wrapt==2.5.2": Trial(),
    "zope-interface==8.7": Trial(),
}
NAMES_IN = """
import importlib, json
print(json.dumps({name: dir(importlib.import_module(name)) for name in %r}))
"""


def unpacked(wheel, folder):
    zipfile.ZipFile(wheel).extractall(folder)
    return folder


def exports(library):
    with open_elf(library) as elf:
        return {name for name in elf.defined_names() if name not in ("_init", "_fini")}


def modules(tree):
    return [
        ".".join([*binary.relative_to(tree).parts[:-1], stem])
        for binary in binaries(tree)
        for stem in [binary.name.partition(".")[0]]
        if exports(binary) & {f"PyInit_{stem}", f"PyModExport_{stem}"}
    ]


def licences(tree):
    files = (path for path in tree.glob("*.dist-info/**/*") if path.is_file())
    return {path.read_bytes() for path in files if re.match("(?i)licen|copying|notice", path.name)}


def describe(wheel, tree):
    """What a user gets from a wheel, as a table that two wheels can be compared by."""
    _, version, python, abi, _ = Path(wheel).name.split("-")
    (info,) = tree.glob("*.dist-info")
    metadata = email.message_from_bytes((info / "METADATA").read_bytes())
    needs = {re.sub(r"[ '\"]", "", each) for each in metadata.get_all("Requires-Dist", [])}
    table = {"version": version, "tag": (python, abi), "requirements": needs}
    native = binaries(tree)
    for file in filter(Path.is_file, tree.rglob("*")):
        if file in native:
            table[str(file.relative_to(tree))] = "native"
        elif info not in file.parents:
            table[str(file.relative_to(tree))] = file.read_bytes()
        elif file.name == "entry_points.txt":
            table["entry points"] = file.read_text().split()
    return table


def differences(ours, theirs):
    words = {(True, False): "only ours", (False, True): "only PyPI's", (True, True): "differs"}
    keys = (key for key in sorted({*ours, *theirs}) if ours.get(key) != theirs.get(key))
    return [f"{words[key in ours, key in theirs]}: {key}" for key in keys]


@pytest.mark.parametrize("requirement", TRIALS)
def test_the_wheel_has_the_files_and_native_modules_of_pypis(requirement, tools, tmp_path):
    trial = TRIALS[requirement]
    options = ["-o", tmp_path, "--python", SERIES, "--json", *trial.options]
    result = json.loads(tools("wheel", published_sdist(requirement), *options).stdout)
    published = published_wheel(requirement, python=SERIES)
    ours, theirs = (
        unpacked(wheel, tmp_path / name)
        for name, wheel in (("ours", result["wheel"]), ("theirs", published))
    )
    found = differences(describe(result["wheel"], ours), describe(published, theirs))
    print(*found, *result["losses"], *result["withheld"], sep="\n")
    assert [d for d in found if not any(fnmatchcase(d, glob) for glob in trial.differ)] == []
    assert [glob for glob in trial.differ if not any(fnmatchcase(d, glob) for d in found)] == []
    assert [loss["name"] for loss in result["losses"]] == trial.losses

    assert licences(ours) >= licences(theirs)
    # A library that is no module is called by name, through ctypes or cffi.
    for library in binaries(theirs):
        if not any(name.startswith(("PyInit_", "PyModExport_")) for name in exports(library)):
            assert exports(library) <= exports(ours / library.relative_to(theirs))
    assert set(modules(ours)) >= set(modules(theirs))
    site = install_for_old_glibc(tmp_path / "site", result["wheel"], *trial.imports)
    code = NAMES_IN % modules(theirs)
    python = install_python(SERIES) / "bin/python"
    env = {"PYTHONPATH": f"{theirs}{os.pathsep}{site}"}
    expected = subprocess.check_output([python, "-c", code], env=env, cwd=theirs)
    assert json.loads(run_on_old_glibc(site, code)) == json.loads(expected)


def test_the_manual_lists_each(checkout):
    rows = re.findall(r"(?m)^\| ([\w-]+) (\d\S*) \|", (checkout / "docs/projects.md").read_text())
    assert [f"{name}=={version}" for name, version in rows] == list(TRIALS)
