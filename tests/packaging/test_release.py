"""The release's own checks, each made to fail. Its slow gates run in `nox -s release`."""

import io
import shutil
import subprocess
import tarfile
import zipfile

import pytest

from ci.pin import PINS, move_pin
from ci.release import __main__ as release
from ci.release import preflight
from ci.release.layout import staged
from ci.release.reproduce import compare
from ferrule_tools import pins
from ferrule_tools.config import read_toml
from ferrule_tools.errors import ToolError
from ferrule_tools.sources.archive import contents_hash


def git(folder, *arguments):
    identity = ["-c", "user.name=t", "-c", "user.email=t@localhost"]
    subprocess.run(["git", "-C", folder, *identity, *arguments], check=True, capture_output=True)


@pytest.fixture
def repository(tmp_path, monkeypatch, with_git):
    monkeypatch.delenv("GITHUB_REF_TYPE", raising=False)
    (tmp_path / "Cargo.toml").write_text('[workspace.package]\nversion = "1.2.3"\n')
    (tmp_path / ".gitignore").write_text("dist\n.nox\n")
    for command in (["init"], ["add", "."], ["commit", "-m", "t"]):
        git(tmp_path, *command)
    return tmp_path


def test_a_matching_tag_passes_and_no_tag_is_a_rehearsal(repository, capsys):
    preflight.check_tag(repository)
    assert "rehearsing v1.2.3" in capsys.readouterr().err
    git(repository, "tag", "v1.2.3")
    preflight.check_tag(repository)
    assert "releasing v1.2.3" in capsys.readouterr().err


def test_a_tag_that_disagrees_stops_the_release(repository):
    git(repository, "tag", "v1.2.4")
    with pytest.raises(ToolError, match=r"tagged v1\.2\.4, but Cargo\.toml makes it v1\.2\.3"):
        release.release(repository)
    assert not (repository / "dist").exists()


def test_the_tag_that_started_a_workflow_counts(repository, monkeypatch):
    monkeypatch.setenv("GITHUB_REF_TYPE", "tag")
    monkeypatch.setenv("GITHUB_REF_NAME", "v2")
    with pytest.raises(ToolError, match="tagged v2,"):
        preflight.check_tag(repository)


def test_a_version_is_not_released_twice(repository):
    git(repository, "tag", "v1.2.3")
    git(repository, "commit", "--allow-empty", "-m", "later")
    with pytest.raises(ToolError, match="on another commit"):
        preflight.check_tag(repository)


@pytest.mark.parametrize("name", ["Cargo.toml", "untracked.py"])
def test_a_dirty_tree_stops_the_release(repository, name):
    with (repository / name).open("a") as file:
        file.write("# more\n")
    with pytest.raises(ToolError, match=f"(?s)not committed.*{name}"):
        release.release(repository)
    assert not (repository / "dist").exists()


def test_a_failed_gate_leaves_dist_as_it_was(repository, monkeypatch):
    def half_written(files, extra):
        (files.out / "ferrule-1.2.3.tar.gz").write_text("half")
        raise ToolError("the gate failed")

    later = []
    gates = {"first": half_written, "second": lambda files, extra: later.append(files)}
    monkeypatch.setattr(release, "GATES", gates)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    (repository / "dist").mkdir()
    (repository / "dist/ferrule-1.0.whl").write_text("earlier")
    with pytest.raises(ToolError, match=r"failed: first\.\n  first: the gate failed"):
        release.release(repository)
    assert later, "a failed gate kept the next one from running"
    assert [path.name for path in (repository / "dist").iterdir()] == ["ferrule-1.0.whl"]
    assert not list((repository / ".nox").rglob("*.tar.gz"))


def test_a_release_replaces_dist_and_sha256sum_accepts_its_sums(tmp_path):
    dist = tmp_path / "dist"
    dist.mkdir()
    (dist / "ferrule-1.0.whl").write_text("earlier")
    with staged(dist) as stage:
        (stage / "ferrule-2.0.whl").write_text("later")
    assert sorted(path.name for path in dist.iterdir()) == ["SHA256SUMS", "ferrule-2.0.whl"]
    checked = subprocess.check_output(["sha256sum", "-c", "--strict", "SHA256SUMS"], cwd=dist)
    assert checked == b"ferrule-2.0.whl: OK\n"


def test_someone_elses_file_in_dist_is_neither_lost_nor_published(tmp_path):
    (tmp_path / "dist").mkdir()
    (tmp_path / "dist/notes.txt").write_text("mine")
    with pytest.raises(ToolError, match=r"notes\.txt"), staged(tmp_path / "dist"):
        pass
    assert (tmp_path / "dist/notes.txt").read_text() == "mine"


def test_a_difference_is_named_by_member_and_section(runtime_wheel, tmp_path):
    changed = tmp_path / runtime_wheel.name
    with zipfile.ZipFile(runtime_wheel) as ours, zipfile.ZipFile(changed, "w") as theirs:
        for name in ours.namelist():
            data = ours.read(name)
            if name.endswith(".so"):
                data = data.replace(b"ferrule._native.", b"ferrule._nativE.")
            elif name == "ferrule/__init__.py":
                data = data.replace(b"\n\n", b"\n#\n", 1)
            theirs.writestr(name, data)
        theirs.writestr("extra.txt", "")
    with pytest.raises(ToolError) as raised:
        compare(runtime_wheel, changed, "It")
    assert raised.value.detail.splitlines() == [
        "  extra.txt: only in the second",
        "  ferrule/__init__.py: from line 2",
        "  ferrule/_native.abi3.so: .rodata",
    ]
    compare(runtime_wheel, runtime_wheel, "It")


def test_the_runtime_and_the_toolchain_have_the_one_version(
    runtime_wheel, checkout, tools, tmp_path
):
    version = preflight.version(checkout)
    assert runtime_wheel.name.startswith(f"ferrule-{version}-")
    built = tools("wheel", checkout / "build/scripts", "-o", tmp_path).stdout
    assert built.endswith(f"ferrule_tools-{version}-py3-none-any.whl\n")


@pytest.fixture
def pinned(checkout, tmp_path, monkeypatch):
    """A copy of the files that a pin is in, and a folder of sources."""
    for name in (PINS, "build/libzmq/pyproject.toml"):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(checkout / name, tmp_path / name)
    monkeypatch.setenv("FERRULE_SOURCES", str(tmp_path))
    return tmp_path


def test_one_command_moves_a_pin(pinned):
    archive, commit = pinned / "zeromq3_9.9.orig.tar.gz", "ab" * 20
    with tarfile.open(archive, "w:gz", pax_headers={"comment": commit}) as tar:
        tar.addfile(tarfile.TarInfo("libzmq-9.9/README"), io.BytesIO())
    before = (pinned / PINS).read_text()
    move_pin(pinned, "libzmq", "9.9")
    assert read_toml(pinned / PINS)["sources"]["libzmq"] == {
        "version": "9.9",
        "contents": contents_hash(archive),
        "license": pins.source("libzmq").license,
        "debian": f"pool/main/z/zeromq3/{archive.name}",
        "upstream": f"https://github.com/zeromq/libzmq/archive/{commit}.tar.gz",
    }
    assert len(set(before.splitlines()) - set((pinned / PINS).read_text().splitlines())) == 4
    assert read_toml(pinned / "build/libzmq/pyproject.toml")["project"]["version"] == "9.9"


def test_a_version_that_cannot_be_had_changes_nothing(pinned):
    before = (pinned / PINS).read_text()
    with pytest.raises(ToolError, match=r"(?s)Nothing was changed.*zeromq3_9\.9\.orig\.tar\.gz"):
        move_pin(pinned, "libzmq", "9.9")
    assert (pinned / PINS).read_text() == before


@pytest.mark.parametrize("name", ["libsodium", "libc++"])
def test_moving_to_the_same_version_finds_the_same_pin(pinned, checkout, name, monkeypatch):
    monkeypatch.delenv("FERRULE_SOURCES")
    move_pin(pinned, name, pins.source(name).version)
    assert (pinned / PINS).read_text() == (checkout / PINS).read_text()
