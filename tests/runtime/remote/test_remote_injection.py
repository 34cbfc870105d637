"""Sending the runtime and the workspace, and what a host does with them."""

import os
import py_compile
import shutil
import sys
import time

import pytest
import remote_kit
from remote_kit import LONG, Here, evaluate, wait_until

from ferrule.actor import SupervisionError
from ferrule.alloc import AllocationError, RemoteAllocator
from ferrule.alloc._remote import _bootstrap, _handshake
from ferrule.alloc._remote._bundle import workspace_bundle, workspace_roots

BARE = {"PYTHONPATH": ""}


def allocate(launcher, workspace=remote_kit, **options):
    return RemoteAllocator(launcher, workspace, interface="lo", **options).allocate()


def failure_of(launcher, **options):
    with allocate(launcher, **options) as hosts, pytest.raises(AllocationError) as raised:
        hosts.initialized.get(LONG)
    return str(raised.value)


def make(folder, *places):
    for place in places:
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / place).write_text(f"place = {place!r}\n")
    return folder


def bundle_of(*sources):
    return workspace_bundle(workspace_roots(sources))


def places(*sources):
    return [place for place, _, _ in bundle_of(*sources).manifest]


def test_a_free_threaded_host_takes_abi3t_and_refuses_abi3(monkeypatch):
    monkeypatch.setattr(sys, "abiflags", "t")
    monkeypatch.setattr(_bootstrap, "EXTENSION_SUFFIXES", [".abi3.so", ".abi3t.so"])
    _bootstrap._check(os.uname().machine, ".abi3t.so")
    with pytest.raises(_bootstrap.Refusal, match="its free-threaded Python"):
        _bootstrap._check(os.uname().machine, ".abi3.so")


def test_hosts_that_share_a_disk_fill_one_cache_and_mend_it(tmp_path, settings):
    cache, project = tmp_path / "cache", make(tmp_path / "project", "mine.py")
    settings(host_cache=cache)
    sent = [remote_kit, project]
    with allocate(Here((), (), **BARE), sent, env={"GIVEN": "yes"}) as hosts:
        found = evaluate(hosts, "load('ferrule').__file__, load('mine').place, os.environ['GIVEN']")
    runtime, workspace = sorted(cache.iterdir())
    assert found == [(f"{runtime}/ferrule/__init__.py", "mine.py", "yes")] * 2
    inode = (runtime / "ferrule/__init__.py").stat().st_ino
    (workspace / "mine.py").unlink()
    with allocate(Here((), **BARE), sent) as hosts:
        assert evaluate(hosts, "load('mine').place") == ["mine.py"]
    assert sorted(cache.iterdir()) == [runtime, workspace]
    assert (runtime / "ferrule/__init__.py").stat().st_ino == inode


def test_bytecode_is_sent_only_while_it_is_up_to_date(tmp_path):
    project = make(tmp_path, "compiled.py", "edited.py")
    for source in project.glob("*.py"):
        py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    (project / "edited.py").write_text("place = 'new'")
    launcher = Here((), PYTHONDONTWRITEBYTECODE="1", **BARE)
    with allocate(launcher, [remote_kit, project]) as hosts:
        cached = "os.path.exists(load('importlib.util').util.cache_from_source(m.__file__))"
        each = f"[(m.place, {cached}) for m in map(load, ['compiled', 'edited'])]"
        assert evaluate(hosts, each) == [[("compiled.py", True), ("new", False)]]


class WithoutZlib(Here):
    def command(self, index, python_args):
        *start, code = super().command(index, python_args)
        return [*start, f"import sys; sys.modules['zlib'] = None; {code}"]


def test_what_is_sent_is_compressed_unless_the_host_has_no_zlib(tmp_path, settings, monkeypatch):
    sizes, upload = [], _handshake.Payload.upload

    def measured(*args):
        sizes.append(len(sent := upload(*args)))
        return sent

    monkeypatch.setattr(_handshake.Payload, "upload", measured)
    for kind in (Here, WithoutZlib):
        settings(host_cache=tmp_path / kind.__name__)
        with allocate(kind((), **BARE)) as hosts:
            assert evaluate(hosts, "1") == [1]
    assert sizes[0] < 0.6 * sizes[1]


def test_each_host_forks_its_procs_from_a_template_of_its_own(tmp_path, subreapers):
    (tmp_path / "warm.py").write_text("import os; IMPORTER = os.getpid()")
    with allocate(Here((), (), **BARE), [remote_kit, tmp_path / "warm.py"]) as hosts:
        procs = hosts.spawn_procs({"n": 2}, preload=["warm"])
        runners = procs.spawn("runners", remote_kit.Runner)
        procs.restart(3).get(LONG)
        a, b, c, d = runners.evaluate.call("sys.modules['warm'].IMPORTER").get(LONG).values()
        assert a == b != c == d and procs.logs().get(LONG) == ""


def test_a_write_that_fails_leaves_nothing(tmp_path, settings):
    settings(host_cache=tmp_path / "cache")
    full_disk = ["sh", "-c", 'trap "" XFSZ; ulimit -f 200; exec "$@"', "sh"]
    assert "host0: cannot write" in failure_of(Here(full_disk))
    assert list((tmp_path / "cache").iterdir()) == []


def test_damage_on_the_way_is_noticed(tmp_path, settings, monkeypatch):
    settings(host_cache=tmp_path / "cache")
    upload = _handshake.Payload.upload
    monkeypatch.setattr(_handshake.Payload, "upload", lambda *args: upload(*args)[:-1] + b"\xff")
    assert "was damaged on the way" in failure_of(Here(()))
    assert list((tmp_path / "cache").glob("workspace*")) == []


def test_a_host_of_another_cpu_is_named(monkeypatch):
    real = os.uname()
    monkeypatch.setattr(os, "uname", lambda: os.uname_result((*real[:4], "riscv64")))
    assert f"host0: it is Linux on {real.machine}, and this Ferrule is" in failure_of(Here(()))


def test_a_failed_host_is_named_with_its_output_made_harmless():
    broken = ["sh", "-c", r"printf 'no \033]0;title\007 python\n' >&2; exit 3"]
    error = failure_of(Here(["sh", "-c", "exec sleep 1000"], broken))
    assert "1 of 2 hosts" in error and "host1: sh exited with status 3" in error
    assert r"no \x1b]0;title\x07 python" in error


def test_a_host_that_never_answers_is_given_up(settings):
    settings(start_timeout=0.2)
    assert "host0: it did not start within 0.2 s" in failure_of(Here(["sh", "-c", "sleep 1000"]))


def test_hosts_start_in_parallel_up_to_the_setting_and_shutdown_ends_the_wait(tmp_path, settings):
    settings(parallel_starts=3)
    stuck = [["sh", "-c", f'echo $$ > "$0/{n}"; exec sleep 1000', str(tmp_path)] for n in range(5)]
    with allocate(Here(*stuck)) as hosts:
        procs = hosts.spawn_procs()
        wait_until(lambda: sum(bool(path.read_text()) for path in tmp_path.iterdir()) == 3)
    with pytest.raises(AllocationError, match="shut down before they were ready"):
        hosts.initialized.get(LONG)
    with pytest.raises(SupervisionError, match="never started"):
        procs.initialized.get(LONG)
    pids = [path.read_text().strip() for path in tmp_path.iterdir()]
    assert len(pids) == 3 and not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def test_the_cache_is_never_where_another_user_can_write(tmp_path, monkeypatch):
    open_to_all = tmp_path / "home/ferrule/hosts"
    open_to_all.mkdir(parents=True)
    open_to_all.chmod(0o777)
    (tmp_path / "link").symlink_to(tmp_path)
    for folder in (open_to_all, tmp_path / "link"):
        with pytest.raises(_bootstrap.Refusal, match="another user could change it"):
            _bootstrap.find_cache(str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert _bootstrap.find_cache("") == f"{tmp_path}/ferrule-{os.geteuid()}"


def test_only_old_folders_that_no_job_uses_are_pruned(tmp_path):
    old, used, fresh = (f"workspace-{digit * 32}" for digit in "123")
    make(tmp_path, *(f"{name}/file" for name in (old, used, fresh, "foreign")))
    for name in (old, used, "foreign"):
        os.utime(tmp_path / name, (0, time.time() - 40 * 86400))
    lock = _bootstrap._lock(str(tmp_path / used), exclusive=False)
    _bootstrap._prune(str(tmp_path))
    os.close(lock)
    assert {path.name for path in tmp_path.iterdir()} == {used, fresh, "foreign"}


def test_a_workspace_takes_folders_packages_files_and_modules(tmp_path, key_file, monkeypatch):
    junk = ".git/HEAD", ".env", "__pycache__/a.pyc", "venv/pyvenv.cfg", "venv/lib/b.py"
    project = make(tmp_path, "a.py", "pkg/__init__.py", "pkg/data.json", *junk)
    (project / "pkg/loop").symlink_to(project / "pkg")
    monkeypatch.setenv("FERRULE_KEY_FILE", str(shutil.copy(key_file, project / "key")))
    assert places(project) == ["a.py", "pkg/__init__.py", "pkg/data.json"]
    assert places(project / "pkg") == ["pkg/__init__.py", "pkg/data.json"]
    assert places(str(project / "a.py"), remote_kit) == ["a.py", "remote_kit.py"]


def test_a_workspace_is_named_by_its_content(tmp_path):
    one, same = make(tmp_path / "one", "a.py"), make(tmp_path / "same", "a.py")
    assert bundle_of(one).name == bundle_of(same).name
    (same / "a.py").write_text((one / "a.py").read_text().upper())
    assert bundle_of(one).name != bundle_of(same).name


def test_a_workspace_that_cannot_be_sent_is_explained(tmp_path, settings):
    one, two = make(tmp_path / "one", "a.py"), make(tmp_path / "two", "a.py")
    with pytest.raises(AllocationError, match="has both"):
        bundle_of(one, two)
    with pytest.raises(AllocationError, match="no file to send"):
        bundle_of(make(tmp_path / "none", ".hidden"))
    settings(max_workspace_size=1000)
    (one / "model.pt").write_bytes(bytes(1000))
    assert "largest files are " + str(one / "model.pt") in failure_of(Here(()), workspace=one)


def test_a_launchers_mistakes_are_named():
    class Uninitialised(Here):
        def __init__(self):
            self.size = 1

    with pytest.raises(TypeError, match=r"Uninitialised.__init__ must call super"):
        allocate(Uninitialised())
    for method, result in ("acquire", None), ("command", "ssh a"):
        broken = type("Broken", (Here,), {method: lambda *_, result=result: result})
        told = failure_of(broken(()))
        assert f": The result of {method}() must be a list of strings, not {result!r}." in told
