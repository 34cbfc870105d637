"""Other people's sdists, one for each backend, built unedited and run on glibc 2.17."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
from old_glibc import SERIES, install_for_old_glibc, run_on_old_glibc

from ci.published import published_sdist
from ferrule_tools.progress import step
from ferrule_tools.sources.archive import unpack
from ferrule_tools.venvs import uv

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

# What each one's own tests need, and which of them to run.
PROJECTS = {
    "ujson==6.1.0": ([], ["tests/test_ujson.py"]),
    # The last numpy that has wheels for glibc 2.17.
    "contourpy==1.3.3": (
        ["numpy==2.2.6", "matplotlib", "wurlitzer"],
        [
            "tests",
            "-m",
            "not image and not text and not threads",
            # These two take minutes.
            "-k",
            "not random_big and not compare_slow",
            "--ignore=tests/test_codebase.py",
        ],
    ),
}


@pytest.fixture
def built(tools, tmp_path):
    """Builds a requirement, and returns the folders of its unpacked wheel and its source."""

    def build(requirement):
        sdist = published_sdist(requirement)
        done = tools("wheel", sdist, "-o", tmp_path, "--python", SERIES, "--json")
        result = json.loads(done.stdout)
        assert "manylinux2014" in result["wheel"]
        assert "libstdc++.so.6" not in result["audit"]["needs"]["libraries"]
        assert all(file["unloaded"] < 4096 for file in result["audit"]["space"]["largest"])
        tools("audit", "--strict", result["wheel"])
        zipfile.ZipFile(result["wheel"]).extractall(tmp_path / "site")
        unpack(sdist, tmp_path / "source")
        return tmp_path / "site", tmp_path / "source"

    return build


@pytest.mark.parametrize("requirement", PROJECTS)
def test_it_passes_the_audit_and_its_own_tests_on_glibc_2_17(requirement, built):
    site, source = built(requirement)
    needs, arguments = PROJECTS[requirement]
    install_for_old_glibc(site, "pytest", *needs)
    run = f"import sys, pytest; sys.path.remove(''); assert pytest.main({['-q', *arguments]}) == 0"
    assert " passed" in run_on_old_glibc(site, run, cwd=source)


def run_own_tests_here(module, site, tests, cwd):
    check = f"import {module}, pytest; assert {str(site)!r} in {module}.__file__\n"
    check += f"raise SystemExit(pytest.main(['-q', {str(tests)!r}]))"
    env = {**os.environ, "PYTHONPATH": f"{site}:{cwd / 'needs'}"}
    subprocess.run([sys.executable, "-c", check], env=env, cwd=cwd, check=True)


def test_levenshtein_works_on_glibc_2_17_and_passes_its_own_tests(built, tmp_path):
    site, source = built("Levenshtein==0.28.0")
    # Its tests need rapidfuzz 4, which has no wheel for glibc 2.17.
    with step("install rapidfuzz") as current:
        options = [f"--python={sys.executable}", f"--target={tmp_path / 'needs'}"]
        uv(current, ["pip", "install", *options, "rapidfuzz>=4,<5"])
    run_own_tests_here("Levenshtein", site, source / "tests", tmp_path)

    install_for_old_glibc(site, "rapidfuzz==3.13.0")
    code = "import Levenshtein; print(Levenshtein.median(['spam', 'spar', 'span', 'scam']))"
    assert run_on_old_glibc(site, code) == "spam\n"


def test_safetensors_works_on_glibc_2_17_and_passes_its_own_tests(built, tmp_path):
    site, source = built("safetensors==0.8.0")
    # Its tests import torch, which needs glibc 2.28.
    (tmp_path / "tests/data").mkdir(parents=True)
    tests = source / "bindings/python/tests/test_simple.py"
    run_own_tests_here("safetensors", site, tests, tmp_path)

    install_for_old_glibc(site, "numpy==2.2.6")
    code = (
        "import numpy, safetensors.numpy as s; print(s.load(s.save({'a': numpy.arange(3)}))['a'])"
    )
    assert run_on_old_glibc(site, code) == "[0 1 2]\n"
