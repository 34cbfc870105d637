import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from ferrule_tools.cache_upkeep import LIMIT_VARIABLE
from ferrule_tools.conda import conda_environment

ROOT = Path(__file__).parents[2]

# These are projects for the tests to build, and a smoke_test.py among them is no test of ours.
collect_ignore = ["programs"]

# The tests share the user's cache. A command that pruned it would say so in the output under test,
# and could remove the compilers whose paths `build_environ` holds.
os.environ[LIMIT_VARIABLE] = "none"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkout():
    return ROOT


@pytest.fixture(scope="session")
def runtime_wheel():
    if named := os.environ.get("FERRULE_WHEEL"):
        return Path(named).absolute()
    wheels = list(ROOT.glob("dist/ferrule-*-abi3-*.whl"))
    assert len(wheels) == 1, "run `ci/nox -s wheel` first, or set FERRULE_WHEEL"
    return wheels[0]


@pytest.fixture(scope="session")
def tools():
    """Runs `ferrule-tools`, and checks its exit status and that it printed no traceback."""

    def run(*arguments, status=0, cwd=None, **variables):
        done = subprocess.run(
            [sys.executable, "-m", "ferrule_tools", *map(str, arguments)],
            env={**os.environ, **{name: str(value) for name, value in variables.items()}},
            cwd=cwd,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        assert "\nTraceback" not in done.stderr
        return done

    return run


@pytest.fixture
def with_git(tmp_path_factory, monkeypatch):
    """Puts conda-forge's git on PATH for this test, if the machine has none."""
    if not shutil.which("git"):
        folder = tmp_path_factory.mktemp("git")
        (folder / "git").symlink_to(conda_environment("git", ["git"]) / "bin/git")
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


@pytest.fixture(scope="session")
def build_environ(tools, checkout):
    """The runtime's compilers and static libraries. The machine may have no compiler."""
    return json.loads(tools("run", "--json", "--project", checkout).stdout)


class Site(type(Path())):
    """An unpacked wheel. `wheel` is its file, and `said` the standard error of its build."""


@pytest.fixture
def build(tools, tmp_path):
    """Builds a project of these files for the Python of glibc 2.17, and returns its `Site`."""
    from old_glibc import SERIES
    from test_small_projects import write

    def run(files, *arguments, **variables):
        project = write(tmp_path / "demo", files)
        options = ["-o", tmp_path / "out", "--python", SERIES, *arguments]
        done = tools("wheel", project, *options, **variables)
        site = Site(tmp_path / "site")
        site.said, site.wheel = done.stderr, Path(done.stdout.strip())
        zipfile.ZipFile(site.wheel).extractall(site)
        return site

    return run
