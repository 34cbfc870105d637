"""`ferrule-tools release` and its Action, on a small project with real builds and tests."""

import json
import os
import re
import shlex
import subprocess
import sys
import tarfile
import uuid
import zipfile
from pathlib import Path

import pytest
import yaml
from fixture_wheels import CPU

from ci.manual import ROOT, block

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

OTHER_CPU = "aarch64" if CPU == "x86_64" else "x86_64"
FILES = {
    "pyproject.toml": """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "answer"
version = "1.0"
requires-python = ">=3.10"
""",
    "setup.py": """
from setuptools import Extension, setup
setup(
    packages=["answer"],
    ext_modules=[Extension("answer._c", ["answer.c"], py_limited_api=True)],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
""",
    "answer.c": """
#define Py_LIMITED_API 0x030a0000
#include <Python.h>
#ifndef ANSWER
#define ANSWER 1
#endif
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_c"};
PyMODINIT_FUNC PyInit__c(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "value", ANSWER);
    return module;
}
""",
    "answer/__init__.py": "from answer._c import value\n",
    "MANIFEST.in": "prune tests\n",
    "tests/test_answer.py": "import answer\ndef test_value(): assert answer.value == 1\n",
}


@pytest.fixture
def project(tmp_path):
    def write(table="", **files):
        texts = {**FILES, **files, "pyproject.toml": FILES["pyproject.toml"] + table}
        for name, text in texts.items():
            (path := tmp_path / "my project" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return tmp_path / "my project"

    return write


def delivered(folder):
    return sorted(re.sub(r"manylinux2014\w+\.", "", path.name) for path in folder.glob("dist/*"))


def test_the_manuals_commands_and_grid(project, tools):
    sources = {"pytest.ini": "[pytest]\npythonpath = lib", "lib/answer/__init__.py": "value = 0"}
    folder = project(**sources)
    dry, whole, two = (
        shlex.split(line.replace("x86_64", CPU), comments=True)[1:]
        for line in block("release.md", "--dry-run").lines
    )
    assert [*whole, "--dry-run"] == dry
    assert len(re.findall("(?m)^cp3.*pytest tests$", tools(*dry, cwd=folder).stdout)) == 13
    assert not (folder / "dist").exists()
    done = tools(*two, cwd=folder)
    shown, grid = (
        re.sub(r"\d+ s +", "", text.replace(CPU, "x86_64")).split()
        for text in (block("release.md", "(same)").text, done.stdout)
    )
    assert grid[: len(shown)] == shown
    wheel = f"answer-1.0-cp310-abi3-manylinux_2_17_{CPU}.whl"
    assert delivered(folder) == [wheel, "answer-1.0.tar.gz"]


def test_a_smoke_test_need_not_be_in_the_sdist(project, tools):
    smoke = {"smoke.py": "import answer; print('the answer is', answer.value)"}
    folder = project('\n[tool.ferrule]\nsmoke-test = "smoke.py"\n', **smoke)
    done = tools("release", "--python=3.12", f"--arch={CPU}", "--no-tests", cwd=folder)
    assert "the answer is 1" in done.stderr
    with tarfile.open(next(folder.glob("dist/*.tar.gz"))) as sdist:
        assert not any(name.endswith("smoke.py") for name in sdist.getnames())


def test_the_manuals_table_on_both_cpus(project, tools):
    test = """
import answer, answer.made, os, platform, subprocess, sys
def test_all():
    code = "import answer, platform; print(platform.machine(), answer.value)"
    cpu, value = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert os.environ["CIBUILDWHEEL_BUILD_IDENTIFIER"].endswith(cpu) and value == "42"
    assert ("EMULATED" in os.environ) == (cpu == "aarch64") and answer.made.TEXT == "-DANSWER=42"
"""
    generate = """
import os
open("answer/made.py", "w").write(f"TEXT = {os.environ['CFLAGS'].split()[-1]!r}")
"""
    files = {"tests/test_answer.py": test, "tools/generate.py": generate, "answer/extra.py": ""}
    files["MANIFEST.in"] = "exclude answer/extra.py\n"
    folder = project(block("release.md", "[tool.cibuildwheel]").text, **files)
    result = json.loads(tools("release", "--python=3.12", "--json", cwd=folder).stdout)
    assert [(cell["arch"], cell["tests"]) for cell in result["cells"]] == [
        (CPU, "1 passed"),
        (OTHER_CPU, "1 passed, under qemu"),
    ]
    assert result["notes"] == [] and not (folder / "answer/made.py").exists()
    with (
        tarfile.open(result["sdist"]) as sdist,
        zipfile.ZipFile(result["cells"][0]["wheel"]) as wheel,
    ):
        # The wheel is built from the sdist, though before-build saw the whole folder.
        assert not re.search("generate|extra", " ".join(sdist.getnames() + wheel.namelist()))


def test_a_failed_cell_stops_no_other_and_delivers_nothing_of_its_own(project, tools):
    table = f"""
[tool.cibuildwheel]
build = "cp3{{11,12,13}}-manylinux_{CPU} cp312-manylinux_{OTHER_CPU}"
test-skip = "*{OTHER_CPU}"
test-command = "python -c 'import answer, sys; sys.exit(sys.version_info[1] == 13)'"
[[tool.cibuildwheel.overrides]]
select = "cp311-*"
before-build = "exit 3"
"""
    folder = project(table)
    (folder / "dist").mkdir()
    (folder / "dist/old.whl").touch()
    grid = tools("release", cwd=folder, status=1).stdout
    rows = [re.split("  +", line) for line in grid.splitlines() if line.startswith("3.")]
    assert [row[-1].partition(":")[0] for row in rows] == [
        "BUILD FAILED",
        "held back",
        "TESTS FAILED",
        "ok",
    ]
    assert "`before-build` of" in grid and "not tested (test-skip)" in grid
    assert "not of this release: old.whl" in grid
    wheel = f"answer-1.0-cp310-abi3-manylinux_2_17_{OTHER_CPU}.whl"
    assert delivered(folder) == [wheel, "answer-1.0.tar.gz", "old.whl"]


def test_commands_for_a_container_do_not_change_this_machine(project, tools):
    outside = Path("/var/tmp", f"ferrule-test-{uuid.uuid4()}")
    table = f"""
[tool.cibuildwheel]
before-all = "yum install -y libffi-devel"
before-build = "touch {outside}"
"""
    folder = project(table)
    try:
        done = tools("release", "--python=3.12", f"--arch={CPU}", cwd=folder, status=1)
        assert not outside.exists()
    finally:
        outside.unlink(missing_ok=True)
    assert "not run: yum install -y libffi-devel" in done.stderr
    assert "--library libffi" in done.stdout and "may not write outside" in done.stdout
    assert not (folder / "dist").exists()


def test_the_actions_steps(project, tmp_path):
    """Each shell step runs as GitHub would run it. The toolchain's install is this environment."""
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    (use,) = [
        step
        for step in yaml.safe_load(block("release.md", "runs-on").text)["jobs"]["wheels"]["steps"]
        if "ferrule" in step["uses"]
    ]
    inputs = {name: each["default"] for name, each in action["inputs"].items()} | use["with"]
    inputs |= {"project": "my project", "arch": CPU, "args": "--env 'NOTE=$(touch run) x'"}
    project(
        **{"tests/test_answer.py": "import os\ndef test(): assert os.environ['NOTE'][0] == '$'"}
    )
    (tool := tmp_path / "ferrule-tools/bin/ferrule-tools").parent.mkdir(parents=True)
    tool.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m ferrule_tools "$@"\n')
    tool.chmod(0o755)
    steps = {step["name"]: step for step in action["runs"]["steps"]}

    def run(name, **more):
        given = {
            k: inputs[v.split()[1].removeprefix("inputs.")] for k, v in steps[name]["env"].items()
        }
        runner = {"RUNNER_TEMP": str(tmp_path), "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
        command = ["bash", "-eo", "pipefail", "-c", steps[name]["run"]]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | runner | given | more
        ).returncode

    assert run("Build and test the release") == 0
    assert len(delivered(tmp_path)) == 2 and not (tmp_path / "run").exists()
    assert "\n    3.13 " in (tmp_path / "summary").read_text()
    assert run("Build and test the release", RELEASE_ARGS="", RELEASE_PYTHON="3.9") == 2
    assert run("Prune the cache", XDG_CACHE_HOME=str(tmp_path / "cache")) == 0
    kept = [steps[name]["with"] for name in ("Restore the cache", "Save the cache")]
    assert kept[1].items() <= kept[0].items()
