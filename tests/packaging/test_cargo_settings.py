"""A build gets the flags that cargo would give the project, and none of the user's."""

import pytest

from ferrule_tools.toolchain.cargo import cargo_variables
from ferrule_tools.toolchain.rust import install_rust
from ferrule_tools.toolchain.target import Target

BUILD = "[build]\nrustflags = '--cfg build'\n"


@pytest.fixture
def variables(tmp_path):
    def given(project="", repository="", user=""):
        folders = {"": user, "repository": repository, "repository/project": project}
        for folder, text in folders.items():
            (tmp_path / folder / ".cargo").mkdir(parents=True)
            (tmp_path / folder / ".cargo/config.toml").write_text(text)
        source, rustc = tmp_path / "repository", install_rust(Target()) / "bin/rustc"
        return cargo_variables(source, source / "project", rustc, "aarch64-unknown-linux-gnu")

    return given


def flags(variables):
    return variables["CARGO_ENCODED_RUSTFLAGS"].split("\x1f")


@pytest.mark.parametrize(
    ("target", "matches"),
    [
        ("aarch64-unknown-linux-gnu", True),
        ("x86_64-unknown-linux-gnu", False),
        ("cfg(unix)", True),
        ("cfg(all())", True),
        ("cfg(any())", False),
        ('cfg(not(target_os = "linux"))', False),
        ('cfg(all(target_os="linux", target_arch = "x86_64"))', False),
        ('cfg(all(any(windows, target_os = "linux"), not (target_env = "musl"),))', True),
    ],
)
def test_a_matching_target_replaces_the_flags_of_build(variables, target, matches):
    found = variables(f"{BUILD}[target.'{target}']\nrustflags = ['--cfg', 'target']")
    assert flags(found) == ["--cfg", "target" if matches else "build"]


@pytest.mark.parametrize(
    "spelling", ["-C target-cpu=native", "-Ctarget-cpu=native", "--codegen=target-cpu=native"]
)
def test_this_machines_cpu_is_dropped_whole(variables, spelling):
    assert flags(variables(f"[build]\nrustflags = '{spelling} -C lto'")) == ["-C", "lto"]


def test_the_repositorys_settings_count_and_the_users_do_not(variables):
    found = variables(
        project=BUILD,
        repository="build.rustflags = ['-g']\nprofile.release.lto = true",
        user="build.rustflags = ['-O']\nprofile.release = { lto = false, opt-level = 1 }",
    )
    assert flags(found) == ["-g", "--cfg", "build"]
    assert found["CARGO_PROFILE_RELEASE_LTO"] == "true"
    assert found["CARGO_PROFILE_RELEASE_OPT_LEVEL"] == "3"
