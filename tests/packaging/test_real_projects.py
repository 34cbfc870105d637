"""Other people's sdists, one for each backend, built unedited and run on glibc 2.17."""

import hashlib
import json
import sys
import urllib.request
from pathlib import Path

import pytest
from old_glibc import SERIES, install_for_old_glibc, run_on_old_glibc

from ferrule_tools.cache import cached
from ferrule_tools.config import read_toml
from ferrule_tools.progress import step
from ferrule_tools.sources.archive import unpack
from ferrule_tools.venvs import uv

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

# Each with what its own tests need, and those of its tests that need no more than that.
PROJECTS = {
    "ujson==6.1.0": ([], ["tests/test_ujson.py"]),
    "Levenshtein==0.28.0": ([], ["tests"]),
    "contourpy==1.3.3": (
        ["numpy==2.2.6", "matplotlib", "wurlitzer"],
        [
            "tests",
            "-m",
            "not image and not text and not threads",
            "--ignore=tests/test_codebase.py",
        ],
    ),
    "safetensors==0.8.0": (["numpy==2.2.6"], ["bindings/python/tests/test_simple.py"]),
}


def published_sdist(requirement):
    def make(folder):
        (folder / "in.txt").write_text(requirement)
        with step(f"download {requirement}") as current:
            options = ["--no-deps", f"--python={sys.executable}", "-o", folder / "pylock.toml"]
            uv(current, ["pip", "compile", *options, folder / "in.txt"])
        sdist = read_toml(folder / "pylock.toml")["packages"][0]["sdist"]
        with urllib.request.urlopen(sdist["url"], timeout=120) as response:
            data = response.read()
        assert hashlib.sha256(data).hexdigest() == sdist["hashes"]["sha256"]
        (folder / sdist["url"].rpartition("/")[2]).write_bytes(data)

    return next(cached("published-sdists", requirement, make).glob("*.tar.gz"))


@pytest.mark.parametrize("requirement", PROJECTS)
def test_it_passes_the_audit_and_its_own_tests_on_glibc_2_17(requirement, tools, tmp_path):
    sdist = published_sdist(requirement)
    result = json.loads(tools("wheel", sdist, "-o", tmp_path, "--python", SERIES, "--json").stdout)
    wheel = Path(result["wheel"])
    assert "manylinux2014" in wheel.name
    assert result["audit"]["findings"] == []
    assert "libstdc++.so.6" not in result["audit"]["needs"]["libraries"]
    tools("audit", "--strict", wheel)

    needs, arguments = PROJECTS[requirement]
    site = install_for_old_glibc(tmp_path / "site", wheel, "pytest", *needs)
    unpack(sdist, tmp_path / "source")
    run = f"import sys, pytest; sys.path.remove(''); assert pytest.main({['-q', *arguments]}) == 0"
    assert " passed" in run_on_old_glibc(site, run, cwd=tmp_path / "source")
