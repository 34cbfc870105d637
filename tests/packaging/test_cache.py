"""No way of ending a step leaves a cache that spoils the next one."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from ferrule_tools.cache import cached
from ferrule_tools.errors import ToolError
from ferrule_tools.progress import step

# Fills a cache entry through a shell command, as a build step does.
BUILD = """
import sys
from ferrule_tools.cache import cached
from ferrule_tools.errors import ToolError
from ferrule_tools.progress import step

def make(folder):
    with step("make the thing") as current:
        current.run(["sh", "-c", sys.argv[1]], cwd=folder)

try:
    print(sorted(path.name for path in cached("things", "key", make).iterdir()))
except ToolError as error:
    sys.exit(str(error))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "ferrule"


def start(script):
    return subprocess.Popen(
        [sys.executable, "-c", BUILD, script],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def test_two_builds_at_once_make_it_once(cache, tmp_path):
    first = start(f"touch first; until [ -e '{tmp_path}/go' ]; do sleep 0.01; done")
    wait_for(cache / "things/key/first")
    second = start("touch second")
    assert "waiting for another process" in second.stderr.readline()
    (tmp_path / "go").touch()
    assert first.communicate()[0] == second.communicate()[0] == "['first']\n"


def test_ctrl_c_ends_the_whole_step_and_leaves_nothing(cache):
    build = start("sleep 600 & touch half; wait")
    wait_for(cache / "things/key/half")
    children = psutil.Process(build.pid).children(recursive=True)
    build.send_signal(signal.SIGINT)
    build.communicate()
    assert start("touch whole").communicate()[0] == "['whole']\n"
    assert children
    assert [c for c in psutil.wait_procs(children, 5)[1] if c.status() != "zombie"] == []


def test_a_step_that_outlives_a_killed_build_cannot_write_into_the_next(cache, tmp_path):
    build = start(f"touch half; until [ -e '{tmp_path}/go' ]; do sleep 0.01; done; touch late")
    wait_for(cache / "things/key/half")
    build.kill()
    build.communicate()
    again = start("touch whole")
    assert "waiting for another process" in again.stderr.readline()
    (tmp_path / "go").touch()
    assert again.communicate()[0] == "['whole']\n"


def test_a_full_disk_is_one_error_and_the_next_build_works(tmp_path):
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs user namespaces, to mount a small disk")
    script = 'mount -t tmpfs -o size=1m none "$XDG_CACHE_HOME"; "$@" "$BIG"; "$@" "touch small"'
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", sys.executable, "-c", BUILD],
        env={**os.environ, "BIG": "head -c 2000000 /dev/zero > big"},
        capture_output=True,
        text=True,
    )
    assert "Could not make the thing: the disk is full." in done.stderr
    assert "XDG_CACHE_HOME" in done.stderr
    assert done.stdout == "['small']\n"


def test_a_deleted_entry_is_made_again():
    cached("things", "key", lambda folder: None).rmdir()
    assert (cached("things", "key", lambda folder: (folder / "new").touch()) / "new").exists()


def test_a_failed_step_shows_the_end_of_its_log_and_where_the_rest_is(cache, capsys):
    with pytest.raises(ToolError) as caught, step("count") as current:
        current.run(["sh", "-c", "seq 1000; exit 3"])
    (log,) = (cache / "logs").iterdir()
    assert "sh ended with status 3" in caught.value.message
    assert "| 1000\n" in caught.value.detail
    assert "| 1\n" not in caught.value.detail
    assert str(log) in caught.value.detail
    assert "\n1\n2\n" in log.read_text()
    assert "count: stopped after" in capsys.readouterr().err


def test_a_missing_program_is_named():
    with pytest.raises(ToolError, match="Cannot run no-such-tool"), step("try") as current:
        current.run(["no-such-tool"])
