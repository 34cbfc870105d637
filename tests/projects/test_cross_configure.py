"""A project that runs autoconf's `configure` itself, built unedited for the other CPU."""

import zipfile
from pathlib import Path

import pytest
from test_compilers import OTHER_ARCH

from ci.published import published_sdist
from ferrule_tools.elf import open_elf

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_jq_is_configured_for_the_target(tools, tmp_path):
    options = ["-o", tmp_path, "--arch", OTHER_ARCH, "--python=3.12", "--compiler=gcc", "-v"]
    done = tools("wheel", published_sdist("jq==1.10.0"), *options)
    assert "checking whether we are cross compiling... yes" in done.stderr
    assert f"checking host system type... {OTHER_ARCH}-unknown-linux-gnu" in done.stderr
    zipfile.ZipFile(Path(done.stdout.strip())).extractall(tmp_path / "site")
    (library,) = (tmp_path / "site").glob("*.so")
    with open_elf(library) as elf:
        assert elf.cpu == OTHER_ARCH
        assert not [symbol.name for symbol in elf.undefined() if symbol.name.startswith("jq_")]
