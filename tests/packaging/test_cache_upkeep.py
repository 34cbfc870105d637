"""`cache list`, `cache prune` and the size limit, each in a cache of its own."""

import json
import math
import os
import subprocess
import sys
import time

import pytest

from ferrule_tools.cache_upkeep import parse_size

MB = 10**6
DAY = 24 * 3600
# Uses entries as a build does, says so, and lives until its input ends.
USER = """
import sys
from ferrule_tools.cache import cached

for key in sys.argv[1:]:
    folder = cached("things", key, lambda folder: (folder / "data").write_bytes(b"x" * 10**6))
print("ready", flush=True)
sys.stdin.read()
assert (folder / "data").stat().st_size == 10**6
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("FERRULE_CACHE_LIMIT", raising=False)
    return tmp_path / "ferrule"


def start_using(*keys):
    command = [sys.executable, "-c", USER, *keys]
    user = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert user.stdout.readline() == "ready\n"
    return user


def finish(user):
    user.communicate()
    assert user.returncode == 0


@pytest.fixture
def aged(cache):
    """Entries of 1 MB, last used 40 days, 3 days, 2 days and 1 day ago."""
    days = {"ancient": 40, "old": 3, "recent": 2, "new": 1}
    finish(start_using(*days))
    for key, age in days.items():
        os.utime(cache / f"things/{key}.lock", (time.time() - age * DAY,) * 2)


def left(cache):
    return sorted(path.name for path in cache.glob("things/*") if path.is_dir())


def ask(tools, *arguments, **variables):
    return json.loads(tools("cache", *arguments, "--json", **variables).stdout)


def test_list_gives_sizes_and_counts_a_shared_file_once(tools, cache, aged):
    (cache / "things/new/data").unlink()
    os.link(cache / "things/old/data", cache / "things/new/data")
    listing = ask(tools, "list")
    assert (round(listing["size"] / MB), listing["limit"]) == (3, 10**10)
    assert {e["name"]: round(e["size"] / MB) for e in listing["entries"]} == {
        f"things/{key}": 1 for key in ("ancient", "old", "recent", "new")
    }
    assert "MB  things (4)" in tools("cache", "list").stdout


def test_an_empty_cache_lists_and_prunes(tools):
    assert ask(tools, "list")["entries"] == ask(tools, "prune")["removed"] == []


def test_prune_removes_the_old_and_then_the_least_recently_used(tools, cache, aged):
    assert len(ask(tools, "prune", "--all", "--dry-run")["removed"]) == 4 == len(left(cache))
    assert round(ask(tools, "prune")["freed"] / MB) == 1
    assert left(cache) == ["new", "old", "recent"]
    finish(start_using("old"))
    tools("cache", "prune", "--max-size", "2.5M")
    assert left(cache) == ["new", "old"]
    tools("cache", "prune", "--all")
    assert list(cache.glob("things/*")) == []
    finish(start_using("old"))


def test_prune_spares_what_a_running_build_uses_and_the_shared_stores(tools, cache, aged):
    (cache / "uv").mkdir()
    (cache / "uv/download").write_text("x")
    user = start_using("ancient")
    assert [e["name"] for e in ask(tools, "list")["entries"] if e["in_use"]] == ["things/ancient"]
    assert {e["name"] for e in ask(tools, "prune", "--all")["kept"]} == {"things/ancient", "uv"}
    assert left(cache) == ["ancient"]
    finish(user)
    assert ask(tools, "prune", "--all")["size"] == 0


def test_prune_spares_the_interpreters_that_a_checkouts_environments_link_to(tools, cache):
    for name in ("nox-torch-0123", "torch-0123"):
        (cache / "conda" / name).mkdir(parents=True)
        (cache / "conda" / f"{name}.lock").touch()
    assert [e["name"] for e in ask(tools, "prune", "--all")["removed"]] == ["conda/torch-0123"]
    assert (cache / "conda/nox-torch-0123").is_dir()


def test_a_killed_build_holds_nothing(tools, cache):
    user = start_using("one")
    user.kill()
    user.communicate()
    tools("cache", "prune", "--all")
    assert left(cache) == list(cache.glob("users/*")) == []


def test_builds_beside_constant_pruning_never_lose_an_entry(cache):
    loop = "from ferrule_tools.cache_upkeep import prune\nwhile True: prune(0)"
    pruner = subprocess.Popen([sys.executable, "-c", loop])
    try:
        for _ in range(5):
            for user in [start_using("shared") for _ in range(2)]:
                finish(user)
        assert pruner.poll() is None
    finally:
        pruner.kill()
        pruner.wait()


def test_a_command_ends_by_pruning_to_the_limit(tools, cache, aged, tmp_path):
    (sdist := tmp_path / "damaged.tar.gz").write_text("It gets as far as the cache.")
    tools("wheel", sdist, status=2)
    assert len(left(cache)) == 4
    assert tools("cache", "limit", "3.5 MB").stdout == "3.5 MB\n"
    assert "over its limit of 3.5 MB" in tools("wheel", sdist, status=2).stderr
    assert left(cache) == ["new", "old", "recent"]
    tools("wheel", sdist, status=2, FERRULE_CACHE_LIMIT="1500K")
    assert left(cache) == ["new"]
    said = tools("wheel", sdist, status=2, FERRULE_CACHE_LIMIT="much").stderr
    assert "not pruned: FERRULE_CACHE_LIMIT is 'much'" in said


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), ("500M", 500 * MB), ("10 gb", 10**10), ("1.5GiB", 3 << 29), ("None\r\n", math.inf)],
)
def test_sizes_as_people_write_them(text, size):
    assert parse_size(text, "it") == size


@pytest.mark.parametrize(
    "arguments",
    [["prune", "--max-size=-1G"], ["prune", "--older-than=nan"], ["limit", "ten"], ["limit", ""]],
)
def test_a_bad_size_or_age_removes_nothing(tools, cache, aged, arguments):
    assert json.loads(tools("cache", "--json", *arguments, status=2).stdout)["ok"] is False
    assert len(left(cache)) == 4


def test_the_version_is_the_runtimes(tools, runtime_wheel):
    assert tools("--version").stdout == f"ferrule-tools {runtime_wheel.name.split('-')[1]}\n"


def test_a_second_interpreter_is_not_dropped(tools):
    done = tools("inject", "a.whl", "--python", "one", "--python", "two", status=2)
    assert "--python is given twice, as one and two" in done.stderr
