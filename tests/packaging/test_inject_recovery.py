"""A kill, a full disk or a second run, at every point where `inject` touches the disk."""

import errno
import itertools
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from fixture_targets import Venv, pure_wheel

from ferrule_tools.errors import ToolError
from ferrule_tools.inject import inject, operations, remove
from ferrule_tools.inject.journal import WORK

# The child forks before it starts any thread of its own.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def app(folder, version):
    files = {
        "app/__init__.py": f"VERSION = {version}",
        f"only_in_{version}.py": "",
        f"app-{version}.data/scripts/tool": version,
    }
    return pure_wheel(folder, "app", version, files=files)


@pytest.fixture
def env(tmp_path, monkeypatch):
    """Asked about itself once, and never to import: these tests make hundreds of runs."""
    env = Venv(tmp_path / "env")
    target = operations.find_target(str(env.python), None)
    monkeypatch.setattr(operations, "find_target", lambda *_: target)
    monkeypatch.setattr(operations, "try_import", lambda *_: None)
    return env


def interrupted(work, env, point, fault):
    """Runs `work` in a child, with `fault` before write number `point`. False if it made fewer."""
    if (pid := os.fork()) == 0:
        writes = itertools.count()

        def watch(event, arguments):
            changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
            if changes or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
                path = str(arguments[0])
                inside = path.startswith(str(env.prefix)) or not path.startswith("/")
                if inside and next(writes) == point:
                    fault()

        status = 2
        try:
            sys.addaudithook(watch)
            with suppress(ToolError, OSError, KeyboardInterrupt):
                work()
            status = int(next(writes) > point)
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, 1, -signal.SIGKILL)
    return status != 0


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def full_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def ctrl_c():
    raise KeyboardInterrupt


def only_recover():
    with pytest.raises(ToolError, match="not installed"):
        remove("absent", "python")


def without_renames(monkeypatch):
    """As when the folders are on other file systems, or in a lower layer of an overlay."""
    rename = os.rename

    def refuse(source, destination):
        if (WORK in str(source)) != (WORK in str(destination)):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, destination)

    monkeypatch.setattr(os, "rename", refuse)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "fault", "copying"),
    [
        ("install", kill, False),
        ("upgrade", kill, False),
        ("upgrade", kill, True),
        ("remove", kill, False),
        ("upgrade", full_disk, False),
        ("upgrade", ctrl_c, False),
    ],
)
def test_the_next_run_restores_or_finishes(change, fault, copying, env, tmp_path, monkeypatch):
    old, new = app(tmp_path, "1"), app(tmp_path, "2")
    if copying:
        without_renames(monkeypatch)
    put_old, put_new = (lambda: inject([old], "python")), (lambda: inject([new], "python"))
    take_out = lambda: remove("app", "python")  # noqa: E731
    work, undo = {
        "install": (put_new, take_out),
        "upgrade": (put_new, put_old),
        "remove": (take_out, put_old),
    }[change]
    if change != "install":
        put_old()
    before = env.tree()
    work()
    after = env.tree()
    undo()
    seen = set()
    for point in itertools.count():
        if not interrupted(work, env, point, fault):
            break
        if fault is not kill:  # it had the chance to undo its own changes
            assert not (env.site / WORK / "journal.json").exists()
        only_recover()
        assert env.tree() in (before, after), point
        seen.add(env.tree() == after)
        if env.tree() == after:
            undo()
    assert seen == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("copying", [False, True])
def test_recovery_can_itself_be_killed(copying, env, tmp_path, monkeypatch):
    if copying:
        without_renames(monkeypatch)
    inject([app(tmp_path, "1")], "python")
    before, new = env.tree(), app(tmp_path, "2")
    monkeypatch.setattr(operations, "try_import", lambda *_: kill())
    for point in itertools.count():
        assert interrupted(lambda: inject([new], "python"), env, -1, kill)
        assert (env.site / "only_in_2.py").exists()
        killed = interrupted(lambda: remove("absent", "python"), env, point, kill)
        only_recover()
        assert env.tree() == before, point
        if not killed:
            break
    assert point > 10


def test_a_dry_run_and_a_foreign_journal_touch_nothing(env, tmp_path):
    (victim := tmp_path / "victim").write_text("mine")
    (env.site / WORK).mkdir()
    (env.site / WORK / "adding").touch()
    (env.site / WORK / "journal.json").write_text(
        f'{{"version": 1, "remove": [], "add": ["{victim}"]}}'
    )
    with pytest.raises(ToolError, match="cut short"):
        inject([app(tmp_path, "1")], "python", dry_run=True)
    with pytest.raises(ToolError, match="outside"):
        inject([app(tmp_path, "1")], "python")
    assert victim.exists()


def test_runs_at_once_take_turns(tmp_path):
    env = Venv(tmp_path / "env")
    command = [sys.executable, "-m", "ferrule_tools", "inject", "--python", env.python]
    runs = [subprocess.Popen([*command, app(tmp_path, version)]) for version in "123"]
    assert [run.wait() for run in runs] == [0, 0, 0]
    version = env.run("import app; print(app.VERSION)")
    assert set(os.listdir(env.site)) == {"app", f"app-{version}.dist-info", f"only_in_{version}.py"}
