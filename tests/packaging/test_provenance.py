"""The wheel's SBOM and licences, against what the binary and cargo say is linked."""

import email.parser
import json
import re
import subprocess
import sys
import zipfile

import pytest
from packaging.licenses import canonicalize_license_expression

from ci.release.metadata import check_sbom
from ferrule_tools.errors import ToolError
from ferrule_tools.wheel.statics import SBOM


@pytest.fixture(scope="module")
def site(runtime_wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    zipfile.ZipFile(runtime_wheel).extractall(folder)
    return folder


@pytest.fixture(scope="module")
def info(site):
    return next(site.glob("*.dist-info"))


@pytest.fixture(scope="module")
def listed(info):
    entries = json.loads((info / SBOM).read_text())["components"]
    return {(e["name"], e["version"]): e["licenses"][0]["expression"] for e in entries}


def test_the_sbom_fits_the_schema_and_a_broken_one_does_not(runtime_wheel, info, tmp_path):
    check_sbom(runtime_wheel)
    with zipfile.ZipFile(tmp_path / "broken.whl", "w") as broken:
        text = (info / SBOM).read_text().replace('"library"', '"book"')
        broken.writestr(f"{info.name}/{SBOM}", text)
    with pytest.raises(ToolError, match="breaks the CycloneDX schema"):
        check_sbom(tmp_path / "broken.whl")


def test_each_library_that_the_module_reports_has_an_entry(site, listed):
    said = subprocess.check_output([sys.executable, "-m", "ferrule", "info", "--json"], cwd=site)
    linked = json.loads(said)["linked"]
    assert len(linked) >= 4
    assert set(linked.items()) - listed.keys() == set()


def test_each_crate_that_left_its_path_in_the_module_has_an_entry(site, listed):
    binary = (site / "ferrule/_native.abi3.so").read_bytes().decode("latin-1")
    crates = set(re.findall(r"crates/([\w-]+?)-(\d+\.\d+\.\d+[^/]*)/src/", binary))
    assert "pyo3" in dict(crates)
    assert crates - listed.keys() == set()


def test_each_crate_that_cargo_links_has_an_entry(tools, checkout, listed):
    tree = ["cargo", "tree", "--locked", "-p=ferrule-bindings", "--prefix=none"]
    lines = tools("run", *tree, "--edges=normal,no-proc-macro", cwd=checkout).stdout
    crates = set(re.findall(r"^(?!ferrule)(\S+) v(\S+)", lines, re.MULTILINE))
    assert "libloading" in dict(crates)
    assert crates - listed.keys() == set()


def test_each_entry_has_its_licence_text_and_is_in_the_expression(info, listed):
    fields = email.parser.BytesHeaderParser().parsebytes((info / "METADATA").read_bytes())
    expression = fields["License-Expression"]
    assert canonicalize_license_expression(expression) == expression
    files = fields.get_all("License-File")
    assert all((info / "licenses" / name).stat().st_size for name in files)
    for (name, version), licence in listed.items():
        folders = {f"{name}-{version}", name, f"ferrule_static_{name.replace('-', '_')}"}
        assert any(folders & set(file.split("/")[:-1]) for file in files), name
        assert set(re.findall(r"[\w.-]+", licence)) <= set(re.findall(r"[\w.-]+", expression))
