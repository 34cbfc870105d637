"""PyPI's sdists that need a system library, built unedited and run on glibc 2.17."""

import json
import os
import socket
import subprocess
import tempfile
import zipfile
from pathlib import Path

import pytest
from old_glibc import SERIES, install_for_old_glibc, run_on_old_glibc

from ci.published import published_sdist
from ferrule_tools.cache import cache_root
from ferrule_tools.conda import conda_environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture
def built(tools, tmp_path):
    """Builds a requirement. Returns the unpacked wheel, and the names in its SBOM."""

    def build(requirement, *arguments):
        options = ["-o", tmp_path, "--python", SERIES, "--json", *arguments]
        result = json.loads(tools("wheel", published_sdist(requirement), *options).stdout)
        assert "manylinux2014" in result["wheel"]
        assert not [loss for loss in result["losses"] if loss["rule"] != "probe"]
        site = tmp_path / "site"
        zipfile.ZipFile(result["wheel"]).extractall(site)
        for binary in site.rglob("*.so*"):
            assert bytes(cache_root()) not in binary.read_bytes(), binary
        (info,) = site.glob("*.dist-info")
        parts = json.loads((info / "sboms/ferrule.cdx.json").read_text())["components"]
        for part in parts:
            assert list((info / "licenses" / f"{part['name']}-{part['version']}").iterdir())
        return site, {part["name"] for part in parts}

    return build


def bundled(site):
    return {path.name.partition("-")[0] for path in site.glob("*.libs/*")}


def test_pyyaml_has_its_c_loader(built):
    site, parts = built("PyYAML==6.0.3", "--library=yaml")
    code = "import yaml; print(yaml.load('a: [1, 2]', yaml.CSafeLoader))"
    assert run_on_old_glibc(site, code) == "{'a': [1, 2]}\n"
    assert (parts, bundled(site)) == ({"yaml", "gcc-runtime"}, set())


def test_cffi_calls_and_is_called_back(built):
    site, parts = built("cffi==2.0.0", "--library=libffi")
    install_for_old_glibc(site, "pycparser")
    code = """import cffi
ffi = cffi.FFI()
ffi.cdef("void qsort(void *, size_t, size_t, int (*)(int *, int *));")
numbers = ffi.new("int[]", [3, 1, 2])
ffi.dlopen(None).qsort(numbers, 3, 4, ffi.callback("int(int *, int *)", lambda a, b: a[0] - b[0]))
print(list(numbers))"""
    assert run_on_old_glibc(site, code) == "[1, 2, 3]\n"
    assert (parts, bundled(site)) == ({"libffi", "gcc-runtime"}, set())


def test_lxml_parses_and_transforms(built):
    libraries = ["--library=libxml2", "--library=libxslt", "--library=zlib"]
    # Its generated C is 400,000 lines, which take many minutes to optimise.
    site, parts = built("lxml==6.0.2", *libraries, "--env=CFLAGS=-O0")
    code = """from lxml import etree
style = etree.XML('''<x:stylesheet version="1.0" xmlns:x="http://www.w3.org/1999/XSL/Transform">
<x:output method="text"/><x:template match="/"><x:value-of select="sum(//n)"/>
<x:value-of select="/*/@by"/></x:template></x:stylesheet>''')
text = '<?xml version="1.0" encoding="koi8-r"?><a by="\u044f"><n>40</n><n>2</n></a>'
print(ascii(str(etree.XSLT(style)(etree.XML(text.encode("koi8-r"))))))"""
    assert run_on_old_glibc(site, code) == "'42\\u044f'\n"
    assert {"libxml2", "libxslt", "libexslt"} <= bundled(site)
    assert {"libxml2", "libxslt"} <= parts


def test_pillow_writes_and_reads_jpeg_and_png(built):
    site, parts = built("pillow==12.0.0", "--library=libjpeg-turbo", "--library=zlib")
    code = """import io
from PIL import Image, features
for kind in ("JPEG", "PNG"):
    Image.new("L", (16, 16), 128).save(file := io.BytesIO(), kind)
    print(Image.open(file).format, Image.open(file).getpixel((3, 3)))
print(features.check("libjpeg_turbo"))"""
    assert run_on_old_glibc(site, code) == "JPEG 128\nPNG 128\nTrue\n"
    assert {"libjpeg-turbo", "zlib"} <= parts


@pytest.fixture
def postgres():
    """A real server on loopback, with a password. PostgreSQL refuses to run as root."""
    programs = conda_environment("postgresql", ["postgresql"]) / "bin"
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        Path(folder, "password").write_text("secret")
        as_user = ["unshare", "--map-user=1000", "--map-group=1000"] if os.getuid() == 0 else []

        def run(program, *arguments):
            command = [*as_user, programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, cwd=folder)

        run("initdb", "-U", "tester", "--auth=scram-sha-256", "--pwfile=password", "--no-sync")
        run("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}")
        try:
            yield f"host=127.0.0.1 port={port} user=tester password=secret dbname=postgres"
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


def test_psycopg2_talks_to_postgresql(built, postgres):
    site, parts = built("psycopg2==2.9.11", "--library=libpq")
    code = f"""import psycopg2
cursor = psycopg2.connect({postgres!r}).cursor()
cursor.execute("create table t (n int); insert into t values (%s), (%s)", (40, 2))
cursor.execute("select sum(n) from t")
print(cursor.fetchone())"""
    assert run_on_old_glibc(site, code) == "(42,)\n"
    assert {"libpq", "openssl", "krb5"} <= parts
    assert "libssl" in bundled(site)
