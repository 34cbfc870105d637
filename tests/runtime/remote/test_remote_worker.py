"""`ferrule worker` and `Static`, and what strangers at the worker's port can do."""

import os
import pickle
import random
import socket
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import remote_kit
from remote_kit import LONG, Runner, evaluate, ferrule_command, start_worker, wait_until

import ferrule
from ferrule._messaging import host_table, parse_address, peer_host, routes_to
from ferrule.actor import SupervisionError, attach_to_workers
from ferrule.alloc import AllocationError, RemoteAllocator, Static


@pytest.fixture(scope="module")
def runner(worker, key_file, tmp_path_factory):
    """An actor of a job that runs throughout."""
    ferrule.configure(host_cache=tmp_path_factory.getbasetemp() / "hosts")
    with attach_to_workers(
        [f"tcp://{worker.address}"], key=key_file, workspace=remote_kit
    ) as hosts:
        hosts.initialized.get(LONG)
        yield hosts.spawn_procs().spawn("runner", Runner)


def is_alive(runner):
    return runner.evaluate.call_one("6 * 7").get(LONG) == 42


def failure_of(address, key, **options):
    hosts = RemoteAllocator(Static([address], key, **options)).allocate()
    with hosts, pytest.raises(AllocationError) as raised:
        hosts.initialized.get(LONG)
    return str(raised.value)


def children_of(process):
    stats = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            stats.append(path.read_text())
    return [stat for stat in stats if stat.rpartition(")")[2].split()[1] == str(process.pid)]


def memory_of(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * os.sysconf(
        "SC_PAGESIZE"
    )


def test_a_worker_serves_jobs_side_by_side_and_keeps_nothing(worker, key_file, runner, monkeypatch):
    monkeypatch.setenv("FERRULE_KEY_FILE", str(key_file))
    workers = [worker.address] * 2
    options = {"name": "job", "ca": "trust_all_connections", "workspace": remote_kit}
    with attach_to_workers(workers=workers, **options) as hosts:
        assert hosts.sizes == {"hosts": 2}
        assert len(set(evaluate(hosts, "os.getppid()"))) == 2
        assert len(children_of(worker)) == 3
    assert len(children_of(worker)) == 1 and is_alive(runner)
    wait_until(lambda: not any(peer_host(host.address.host_id)._probes for host in hosts._members))


def test_only_the_last_ended_hosts_keep_a_route(worker, key_file, monkeypatch):
    monkeypatch.setattr("ferrule._messaging._peers._MAX_ENDED_HOSTS", 1)
    with attach_to_workers([worker.address] * 2, key=key_file) as hosts:
        hosts.initialized.get(LONG)
    names = {host.address.host_id for host in hosts._members}
    assert len(routes_to(*names)) <= 1 and len(names & host_table()._peers.keys()) <= 1
    assert isinstance(hosts.initialized.exception(LONG), SupervisionError)


def test_the_jobs_key_is_not_the_key_file(runner, key_file):
    from ferrule._keys import load_key
    from ferrule.alloc._launchers._static import worker_secret

    secret = runner.evaluate.call_one("sys.modules['ferrule._messaging'].job().secret").get(LONG)
    key = load_key("it", key_file)
    assert len(secret) == 64 and key not in secret and secret != worker_secret(key)


def test_a_wrong_key_is_named_and_starts_nothing(worker, runner):
    assert "it holds another key" in failure_of(worker.address, "ab" * 32, wait=LONG)
    assert len(children_of(worker)) == 1 and is_alive(runner)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_random_bytes_and_pickles_run_no_code(worker, runner, tmp_path):
    trap, generator = pickle.dumps(Trap(tmp_path / "ran")), random.Random(0)
    banner = f"ferrule\0{ferrule.__version__}".encode().ljust(24, b"\0")
    parts = b"".join(len(part).to_bytes(8, "little") + part for part in (trap, trap))
    frame = b"\1" + bytes(12) + (2).to_bytes(4, "little") + parts
    samples = [trap, frame, banner + trap, banner.ljust(173, b"\0") + frame, b"GET / HTTP/1.0\n\n"]
    samples += [generator.randbytes(size) for size in (1, 119, 120, 121, 1 << 20)]
    for sample in samples:
        stranger = socket.create_connection(parse_address(worker.address), LONG)
        with stranger, suppress(OSError):
            stranger.sendall(sample)
            stranger.shutdown(socket.SHUT_WR)
            stranger.makefile("rb").read()
    assert not (tmp_path / "ran").exists()
    assert len(children_of(worker)) == 1 and is_alive(runner)


def test_a_thousand_idle_connections_cost_little_and_stop_nothing(worker, key_file, runner):
    before = memory_of(worker)
    with ExitStack() as stack:
        for number in range(1000):
            idle = stack.enter_context(
                socket.create_connection(parse_address(worker.address), LONG)
            )
            idle.sendall(b"ferrule"[: number % 8])
        with attach_to_workers([worker.address], key=key_file, workspace=remote_kit) as hosts:
            assert evaluate(hosts, "1") == [1] and is_alive(runner)
        assert len(os.listdir(f"/proc/{worker.pid}/fd")) < 300
        assert memory_of(worker) - before < 16 << 20


def serve_once(answer):
    """The address of a server that gives its one caller this answer."""
    listener = socket.create_server(("127.0.0.1", 0))

    def serve():
        with listener, listener.accept()[0] as caller, suppress(ConnectionError):
            caller.sendall(answer)
            while caller.recv(1024):
                pass

    threading.Thread(target=serve, daemon=True).start()
    return f"127.0.0.1:{listener.getsockname()[1]}"


def test_a_version_mismatch_is_named(worker, key_file):
    banner = b"ferrule\09.9.9".ljust(24, b"\0")
    error = failure_of(serve_once(banner + b"\1" + bytes(48)), key_file)
    assert f"it runs Ferrule 9.9.9 and this process runs {ferrule.__version__}" in error
    with socket.create_connection(parse_address(worker.address), LONG) as newer:
        newer.sendall(banner.ljust(120, b"\0"))
        answer = newer.makefile("rb").read()
    assert ferrule.__version__.encode() in answer and answer[24] == 1


def test_a_server_that_lacks_the_key_is_not_believed(key_file):
    banner = f"ferrule\0{ferrule.__version__}".encode().ljust(24, b"\0")
    impostor = serve_once(banner + b"\0" + random.Random(0).randbytes(48))
    assert "does not hold this job's key" in failure_of(impostor, key_file)
    assert "is not Ferrule" in failure_of(serve_once(b"SSH-2.0-OpenSSH\r\n"), key_file)


def has_ended(pid):
    """A zombie has: where the worker cannot adopt orphans, it is for init to reap."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_a_worker_that_comes_late_is_waited_for_and_takes_its_procs_with_it(key_file):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert "Is `ferrule worker` running there?" in failure_of(address, key_file, wait=0)
        hosts = RemoteAllocator(Static([address], key_file, wait=LONG), remote_kit).allocate()
        late = start_worker(key_file, address)
    with hosts:
        try:
            runner = hosts.spawn_procs().spawn("runner", Runner)
            pid = runner.evaluate.call_one("os.getpid()").get(LONG)
        finally:
            late.terminate()
            late.communicate(timeout=LONG)
        assert late.returncode == 0 and has_ended(pid)
        with pytest.raises(SupervisionError):
            is_alive(runner)


def test_a_killed_worker_leaves_no_process_and_frees_its_port(key_file):
    daemon = "load('subprocess').Popen(['sleep', '600'], start_new_session=True).pid"
    with (
        start_worker(key_file) as first,
        attach_to_workers([first.address], key=key_file, workspace=remote_kit) as hosts,
    ):
        try:
            runner = hosts.spawn_procs().spawn("runner", Runner)
            pids = runner.evaluate.call_one(f"os.getppid(), os.getpid(), {daemon}").get(LONG)
        finally:
            first.kill()
        wait_until(lambda: all(map(has_ended, pids)))
        with pytest.raises(SupervisionError):
            is_alive(runner)
    with start_worker(key_file, first.address) as second:
        try:
            with attach_to_workers([first.address], key=key_file, workspace=remote_kit) as hosts:
                assert evaluate(hosts, "1") == [1]
        finally:
            second.terminate()


def test_a_port_that_is_taken_is_named(worker, key_file):
    second = ferrule_command("worker", "--listen", worker.address, FERRULE_KEY_FILE=str(key_file))
    assert "Address already in use" in second.communicate(timeout=LONG)[1]
    assert second.returncode == 1


@pytest.mark.slow
def test_a_far_proc_with_no_descriptors_names_the_limit_and_goes_on(worker, key_file):
    with RemoteAllocator(Static([worker.address], key_file), remote_kit).allocate() as hosts:
        proc = hosts.spawn_procs()
        first = proc.spawn("first", Runner)
        limit = "load('resource').setrlimit(load('resource').RLIMIT_NOFILE, (64, 64))"
        first.evaluate.call_one(limit).get(LONG)
        hoard = "[setattr(os, f'hoarded{n}', open(os.devnull)) for n in range(64)]"
        assert "open files" in str(first.evaluate.call_one(hoard).exception(LONG))
        assert "ulimit -n" in str(proc.spawn("second", Runner).initialized.exception(LONG))
        assert proc.status().get(LONG)[0].state == "running"
        first.evaluate.call_one("[delattr(os, f'hoarded{n}') for n in range(10)]").get(LONG)
