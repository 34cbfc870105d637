"""`ferrule_tools.backend`'s metadata and editable hooks, as pip calls them."""

import os
import subprocess
import sys
import zipfile

import pytest
from test_small_projects import module, pyproject, write

from ferrule_tools import backend
from ferrule_tools.wheel.project import load_project

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def project_files(more="", source=None):
    table = "license = 'MIT'\ndependencies = ['absent>=1']\nscripts = { hello = 'pkg:hello' }\n"
    table += "[tool.ferrule]\n"
    table += (
        "build-system = { requires = ['setuptools'], build-backend = 'setuptools.build_meta' }\n"
    )
    return {
        "pyproject.toml": pyproject([], "ferrule_tools.backend", table + more),
        "setup.py": "from setuptools import Extension, setup\n"
        "setup(ext_modules=[Extension('pkg.demo', ['demo.c'])])",
        "demo.c": source or module("42"),
        "src/pkg/__init__.py": "def hello(): from . import demo; print(demo.answer)",
    }


def test_metadata_needs_no_compiling(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "demo", project_files(source="does not compile")))
    name = backend.prepare_metadata_for_build_wheel(str(tmp_path))
    assert name == "demo-1.dist-info"
    assert "Requires-Dist: absent>=1" in (tmp_path / name / "METADATA").read_text()


def test_metadata_is_the_wheels_where_linking_adds_to_it(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "demo", project_files("sbom = true")))
    name = backend.prepare_metadata_for_build_wheel(str(tmp_path))
    wheel = zipfile.ZipFile(tmp_path / backend.build_wheel(str(tmp_path)))
    assert (tmp_path / name / "METADATA").read_bytes() == wheel.read(f"{name}/METADATA")
    assert "License-Expression: MIT\n" not in (tmp_path / name / "METADATA").read_text()


def test_an_editable_install_follows_python_at_once_and_c_when_reinstalled(tmp_path):
    project = write(tmp_path / "my demo", project_files())
    before = load_project(project).snapshot.digest
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--prefix", tmp_path]
    install = [sys.executable, "-m", "pip", "install", "-q", *options, "-e", project]

    def run(code):
        (site,) = tmp_path.glob("lib/*/site-packages")
        code = f"import site; site.addsitedir({str(site)!r}); import pkg; {code}"
        return subprocess.check_output([sys.executable, "-B", "-c", code], text=True).strip()

    subprocess.run(install, check=True)
    assert run("pkg.hello()") == "42"
    assert os.access(tmp_path / "bin/hello", os.X_OK)
    assert load_project(project).snapshot.digest == before
    write(project, {"src/pkg/added.py": "print('new')", "demo.c": module("43")})
    assert run("import pkg.added") == "new"
    subprocess.run(install, check=True)
    assert run("pkg.hello()") == "43"
