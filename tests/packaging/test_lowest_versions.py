"""Each dependency that is declared as a range works at the bottom of that range."""

import os
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from ci.bootstrap import ROOT
from ferrule_tools import pins
from ferrule_tools.config import read_toml
from ferrule_tools.progress import step
from ferrule_tools.venvs import uv

pytestmark = pytest.mark.slow

# Tests that use each one. Nearly all use `packaging`, which also has a test of its own below.
USED_BY = {
    "bracex": ["tests/packaging/test_release_plan.py"],
    "cloudpickle": [
        "tests/runtime/actor/test_actor_values.py::test_a_script_has_one_set_of_globals_in_each_proc",
        "tests/runtime/actor/test_actor_values.py::"
        "test_a_scripts_definitions_of_every_kind_behave_in_a_proc_as_at_home",
    ],
    "httpx2": ["tests/packaging/test_package_index.py"],
    "packaging": [],
    "pip": [
        "tests/packaging/test_inject.py::test_dependencies_come_from_the_index_by_markers_and_extras"
    ],
}


def floors():
    """The lowest version of each dependency that is not pinned, by name."""
    files = ROOT / "pyproject.toml", ROOT / "build/scripts/pyproject.toml"
    declared = [Requirement(d) for f in files for d in read_toml(f)["project"]["dependencies"]]
    return {
        each.name: next(bound.version for bound in each.specifier if bound.operator == ">=")
        for each in declared
        if not each.marker or each.marker.evaluate()
        if not any(bound.operator == "==" for bound in each.specifier)
    }


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs this Python with the lowest versions first on its path."""
    folder = tmp_path_factory.mktemp("lowest")
    wanted = [f"{name}=={version}" for name, version in floors().items()]
    with step("install the lowest versions") as current:
        uv(current, ["pip", "install", f"--python={sys.executable}", "--target", folder, *wanted])

    def run(*arguments):
        env = {**os.environ, "PYTHONPATH": str(folder), "PYTEST_ADDOPTS": ""}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    run("-c", f"import packaging; assert packaging.__file__.startswith({str(folder)!r})")
    return run


def test_the_code_that_uses_each_passes_its_tests(python):
    assert USED_BY.keys() == floors().keys()
    tests = [test for each in USED_BY.values() for test in each]
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests)


def test_packaging_knows_the_licence_of_each_pinned_source(python):
    licences = [
        pins.source(name).license for name in ("rdma-core", "libzmq", "libsodium", "libc++")
    ]
    check = "from packaging.licenses import canonicalize_license_expression as check"
    python("-c", f"{check}; list(map(check, {licences!r}))")
