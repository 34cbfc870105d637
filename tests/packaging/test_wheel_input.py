"""Bad input to `ferrule-tools wheel` gives one error that says what to do."""

import json
import os
import subprocess
import sys

import pytest

from ferrule_tools.config import Allow, load_config
from ferrule_tools.errors import UsageError
from ferrule_tools.venvs import uv_environment
from ferrule_tools.wheel.snapshot import take_snapshot


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("statik = []", "unknown key, 'statik'.\nDid you mean 'static'?"),
        ("smoke_test = 'a.py'", "Did you mean 'smoke-test'?"),
        ("static = 'build/libzmq'", "Make it a list."),
        ("static = [3]", "Make each entry a string."),
        ("static = ['build/libzqm']", "'build/libzqm', in `static`, is not a project"),
        ("static = ['two words']", "is not a requirement"),
        ("static = ['.']", "among its own `static` libraries"),
        ("sources = ['zlib']", "No source named 'zlib' is pinned."),
        ("sources = ['libc++']", "libc++ comes with the compiler"),
        ("[build-system]\nrequires = 'maturin'", "Make it a list."),
        ("[build-system]\nbuild-backend = ['maturin']", "Make it a string."),
        ("[build-system]\nbackend-path = ['a/../../b']", "outside the project"),
        ("[[build-system]]", "Make it a table."),
        ("[[project]]", "Make it a table."),
        ("allow = [{ rule = 'needed' }]", "has no reason"),
        ("allow = [{ rule = 'neded', reason = 'x' }]", "neded"),
        ("build-system = { backend = 'x' }", "Did you mean 'build-backend'?"),
        ("static = [", "is not valid TOML"),
    ],
)
def test_a_mistake_in_the_configuration_is_named(tools, tmp_path, table, said):
    (tmp_path / "pyproject.toml").write_text(f"[tool.ferrule]\n{table}\n")
    assert said in tools("wheel", tmp_path, status=2, cwd=tmp_path).stderr


def test_configuration_saved_on_windows_reads_the_same(tmp_path):
    text = "[tool.ferrule]\r\nallow = [{ rule = 'needed', reason = 'é' }]\r\n"
    (tmp_path / "pyproject.toml").write_bytes(text.encode("utf-8-sig"))
    assert load_config(tmp_path / "pyproject.toml").allow == (Allow("needed", "é"),)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["empty"], "has no pyproject.toml and no setup.py"),
        (["setup.py"], "is cut short or is not a tar archive"),
        (["--glibc", "2.5"], "from 2.17 on"),
        (["--python", "2.7"], "Cannot build for Python 2.7"),
        (["--python", "/bin/true"], "is not CPython 3"),
        (["-o", "setup.py"], "is not a folder"),
        (["-C", "novalue"], "KEY=VALUE"),
    ],
)
def test_a_wrong_argument_is_named(tools, tmp_path, arguments, said):
    (tmp_path / "setup.py").write_text("# nothing\n")
    (tmp_path / "empty").mkdir()
    done = tools("wheel", "--json", *arguments, status=2, cwd=tmp_path)
    assert said in done.stderr
    assert json.loads(done.stdout)["ok"] is False


def test_a_missing_utility_is_named(tools, tmp_path):
    (tmp_path / "setup.py").touch()
    done = tools("wheel", status=1, cwd=tmp_path, PATH=tmp_path)
    assert "not on the PATH: awk, cat" in done.stderr


def test_a_cache_that_make_cannot_work_in_is_refused(tools, tmp_path):
    (tmp_path / "setup.py").touch()
    done = tools("wheel", status=1, cwd=tmp_path, XDG_CACHE_HOME=tmp_path / "my cache")
    assert "Set XDG_CACHE_HOME to a folder with a plain path" in done.stderr


def test_the_index_comes_from_the_files_that_pip_reads(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "site"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user"))
    for place in ("user/pip", "site", "named"):
        (tmp_path / place).mkdir(parents=True)
        (tmp_path / place / "pip.conf").write_text(f"[global]\nindex-url = file:///{place}")
        monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "named/pip.conf"))
        assert uv_environment()["UV_DEFAULT_INDEX"] == f"file:///{place}"
    (tmp_path / "named/pip.conf").write_text("index-url = no section")
    with pytest.raises(UsageError, match=r"named/pip\.conf cannot be read"):
        uv_environment()
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    assert "UV_DEFAULT_INDEX" not in uv_environment()


def test_a_snapshot_follows_contents_and_skips_what_git_ignores(tmp_path, with_git):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    for name, text in {".gitignore": "*.o", "a.c": "a", "a.o": "x", "build/b.c": "b"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    before = take_snapshot(tmp_path)
    assert list(before.files) == [".gitignore", "a.c", "build/b.c"]
    os.utime(tmp_path / "a.c", (1, 1))
    assert take_snapshot(tmp_path).digest == before.digest
    (tmp_path / "a.c").write_text("b")
    os.utime(tmp_path / "a.c", (1, 1))
    assert take_snapshot(tmp_path).digest != before.digest


def test_a_copy_keeps_the_times_of_unchanged_files_only(tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    source.mkdir()
    for name in ("same", "edited", "removed"):
        (source / name).write_text(name)
    take_snapshot(source).copy_to(copy)
    for path in copy.iterdir():
        os.utime(path, (1, 1))
    (copy / "litter").mkdir()
    (source / "removed").unlink()
    (source / "edited").write_text("new")
    os.utime(source / "edited", (1, 1))
    take_snapshot(source).copy_to(copy)
    assert {p.name: p.stat().st_mtime == 1 for p in copy.iterdir()} == {
        "same": True,
        "edited": False,
    }
    assert (copy / "edited").read_text() == "new"
