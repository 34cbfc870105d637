"""A project gets the Rust that its files ask for, or is told that it does not."""

import subprocess

import pytest
from test_small_projects import write

from ferrule_tools import pins
from ferrule_tools.toolchain.rust import rust_for
from ferrule_tools.toolchain.target import Target

pytestmark = pytest.mark.slow
PINNED = pins.tools()["rust"]


@pytest.mark.parametrize(
    ("files", "release", "warning"),
    [
        ({"sub/Cargo.toml": "[package]\nrust-version = '1.63'"}, PINNED, ""),
        ({"rust-toolchain.toml": "[toolchain]\nchannel = 'stable'"}, PINNED, ""),
        ({"rust-toolchain.toml": "\ufeff[toolchain]\r\nchannel = '1.95'\r\n"}, "1.95.0", ""),
        ({"sub/rust-toolchain": "nightly-2026-01-01\n"}, PINNED, "'nightly-2026-01-01'"),
        ({"Cargo.toml": "[workspace.package]\nrust-version = '1.999'"}, PINNED, "1.999"),
    ],
)
def test_the_release_that_a_project_gets(tmp_path, capsys, files, release, warning):
    write(tmp_path, {"sub/lib.rs": "", **files})
    prefix = rust_for(tmp_path, tmp_path / "sub", Target())
    assert subprocess.check_output([prefix / "bin/rustc", "-V"], text=True).split()[1] == release
    said = capsys.readouterr().err
    assert ("warning:" in said) == bool(warning)
    assert not warning or f"Rust {warning}, which conda-forge does not have" in said
