"""Each resource limit in each process of a job, and an exception in each of its service threads.

The threads that run actors, agents and state actors are in `test_actor_limits.py`.
"""

import errno
import os
import subprocess
import sys
import threading
from functools import partial

import pytest
from store_kit import LONG, Worker, filled, inject, on, until

from ferrule._messaging import Reply
from ferrule._runtime import PortReceiver
from ferrule._threads import call_later
from ferrule.actor import Channel
from ferrule.buffer import TCPBuffer
from ferrule.buffer._futures import NativeFuture
from ferrule.store import NoStoreError
from ferrule.store._client import Client, client_for
from ferrule.store._client.runner import Background
from ferrule.store._controller.waitlist import Waitlist
from ferrule.store._volume.sharing import SegmentServer

LIMITED_JOB = """
    import contextlib, itertools, mmap, os, re, resource, warnings
    import ferrule
    from ferrule import store
    from ferrule.actor import StopWarning, this_host
    from ferrule.store._client import client_for
    from store_kit import LONG, Worker, on

    ferrule.actor.unhandled_fault_hook = lambda failure: None
    warnings.simplefilter("ignore", StopWarning)
    store.initialize().get(LONG)
    store.put("kept", b"weights").get(LONG)
    procs, sizes = this_host().spawn_procs(), itertools.count(100_000, 100_000)
    worker = procs.spawn("worker", Worker)
    pids = dict(
        client=os.getpid(),
        proc=on(worker, os.getpid),
        agent=on(worker, os.getppid),
        volume=store.stats().get(LONG)["volumes"][0]["pid"],
        controller=client_for("store").store.procs[0].status().get(LONG)[0].pid,
    )

    def read():
        assert store.get("kept").get(LONG) == b"weights"

    def write(size):
        store.put("new", bytes(size)).get(LONG)
        assert store.get("new").get(LONG) == bytes(size)

    def in_a_new_proc():
        with this_host().spawn_procs() as new:
            on(new.spawn("new", Worker), read)

    def in_a_new_actor():
        on(procs.spawn("new", Worker), read)

    STEPS = dict(
        read=read,
        write=lambda: write(next(sizes)),
        write_in_a_proc=lambda: on(worker, write, next(sizes)),
        new_actor=in_a_new_actor,
        new_proc=in_a_new_proc,
        status=lambda: procs.status().get(LONG),
        logs=lambda: procs.logs().get(LONG),
    )

    @contextlib.contextmanager
    def limited(pid):
        if resource.{limit} == resource.RLIMIT_NOFILE:
            is_open = lambda fd: os.path.lexists(f"/proc/{{pid}}/fd/{{fd}}")
            soft = next(itertools.filterfalse(is_open, itertools.count()))
        else:
            # Room for small allocations, but for no thread's stack.
            pages = int(open(f"/proc/{{pid}}/statm").read().split()[0])
            soft = pages * mmap.PAGESIZE + (4 << 20)
        before = resource.prlimit(pid, resource.{limit})
        resource.prlimit(pid, resource.{limit}, (soft, before[1]))
        try:
            yield
        finally:
            resource.prlimit(pid, resource.{limit}, before)

    for step in STEPS.values():
        step()
    for process, pid in pids.items():
        errors = {{}}
        with limited(pid):
            for name, step in STEPS.items():
                if (process, name, "{limit}") == ("agent", "new_proc", "RLIMIT_AS"):
                    continue  # The proc would inherit the limit, and fail inside Python or numpy.
                try:
                    step()
                except Exception as error:
                    errors[name] = error
        for name, error in errors.items():
            print(process, name, repr(error))
            assert re.search({words!r}, repr(error)), (process, name, error)
        for step in STEPS.values():
            step()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "words"),
    [("RLIMIT_NOFILE", "(?i)too many open files"), ("RLIMIT_AS", "(?i)memory|ulimit -[uv]")],
    ids=["descriptors", "memory and threads"],
)
def test_a_limit_in_any_process_is_named_and_nothing_is_lost(run_program, limit, words):
    probe = "import mmap, resource as r; r.setrlimit(r.RLIMIT_AS, (1 << 29,) * 2)"
    probe += "; mmap.mmap(-1, 1 << 30)"
    if not subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode:
        pytest.skip("needs resource limits, which qemu-user ignores")
    failures = run_program(LIMITED_JOB.format(limit=limit, words=words)).stdout
    assert failures, "the limit had no effect"


ERRORS = [
    OSError(errno.EMFILE, "injected"),
    MemoryError("injected"),
    RuntimeError("injected: can't start new thread"),
    ZeroDivisionError("injected"),
]


def by_callback(future):
    """No thread waits for the future, so one of the runtime's has to settle it."""
    settled = threading.Event()
    future.add_done_callback(lambda _: settled.set())
    return settled


def use_callbacks(store, worker):
    return by_callback(worker.run.call_one(os.sched_yield))


def use_timers(store, worker):
    fired = threading.Event()
    call_later(0, partial(Alarm().ring, fired))
    return fired


class Alarm:
    def ring(self, event):
        event.set()


def use_port(store, worker):
    port, receiver = Channel.open()
    received = by_callback(receiver.recv())
    port.send(1)
    return received


def use_buffer(store, worker):
    source = TCPBuffer(bytearray(1 << 20))
    reading = source.read_into(bytearray(1 << 20))
    reading.add_done_callback(lambda _: source.drop())
    return by_callback(reading)


def use_store_timer(store, worker):
    future, settled = store.start("keys"), threading.Event()
    future._callbacks.append(lambda _: settled.set())
    if future._done:
        settled.set()
    return settled


CLIENT_THREADS = {
    "callbacks": (Reply, "_arrived", use_callbacks),
    "timers": (Alarm, "ring", use_timers),
    "port": (PortReceiver, "_read", use_port),
    "buffer": (NativeFuture, "_conclude", use_buffer),
    "store-timer": (Background, "_tick", use_store_timer),
}


@pytest.mark.parametrize("thread", CLIENT_THREADS)
def test_a_service_thread_shows_an_error_and_goes_on(store, workers, capsys, monkeypatch, thread):
    monkeypatch.setattr(sys, "excepthook", lambda *_: pytest.fail("a user's hook was run"))
    cls, method, use = CLIENT_THREADS[thread]
    use = partial(use, store, workers.slice(ranks=0))
    for error in ERRORS:
        raised = inject(cls, method, thread, error)
        until(lambda raised=raised: use() and raised.wait(0.2))
        until(lambda error=error: f"{type(error).__name__}: {error}" in capsys.readouterr().err)
        assert use().wait(LONG)


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_an_error_on_a_store_thread_fails_that_call_alone(store, error):
    store.put("k", filled(1))
    inject(Client, "count_messages", "store", error)
    # The get waits for the put, so a background thread runs it.
    calls = [store.start("put", "k", filled(2)), store.start("get", "k")]
    assert error in [call.exception(LONG) for call in calls]
    assert store.get("k")[0] in (1, 2)
    until(lambda: store.stats()["readers"] == 0)


def test_a_volume_goes_on_accepting_after_any_error(new_store, new_procs):
    procs = new_procs()
    store, inside = new_store(mesh=procs), procs.spawn("inside", Worker)
    store.put("k", filled(1))
    for error in ERRORS:
        on(inside, lambda *how: bool(inject(*how)), SegmentServer, "_accept", "store-volume", error)
        # Each view is a new connection. The error comes when the thread next begins to wait.
        assert [store.get("k", copy=False)[0] for _ in range(2)] == [1, 1]
    assert "ZeroDivisionError: injected" in procs.logs().get(LONG)


def test_the_end_of_the_controllers_timer_restarts_it(new_store):
    store = new_store()
    store.put("k", 1)
    inside = client_for(store.name).store.procs[0].spawn("inside", Worker)
    on(
        inside,
        lambda *how: bool(inject(*how)),
        Waitlist,
        "expire",
        "store-timer",
        MemoryError("injected"),
    )
    with pytest.raises(TimeoutError, match="the store has no key"):
        store.get("never", wait=0.1)
    assert store.get("k") == 1 and store.stats()["controller"]["restarts"] == 1


def test_a_broken_connection_to_the_controller_is_dialed_again(store):
    store.put("k", 1)
    waiting = store.start("get", "never", wait=LONG)
    client_for(store.name)._line.link.give_up("a test broke it")
    with pytest.raises(NoStoreError, match="may still run with all its keys"):
        waiting.get(LONG)
    assert store.get("k") == 1
