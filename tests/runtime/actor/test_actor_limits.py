"""A limit or an exception in one of the runtime's threads gives a named error, and no hang."""

import asyncio
import os
import sys
import time

import pytest
from actor_kit import LONG, Worker, until

from ferrule.actor import Actor, ActorError, SupervisionError, endpoint

LIMITS = """
    import ferrule, mmap, pickle, resource, threading
    ferrule.actor.unhandled_fault_hook = lambda failure: None
    hoard = []
    def use_up_files(spare=0):
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        try:
            while True:
                hoard.append(open(os.devnull))
        except OSError:
            del hoard[:spare]
    def limit_memory(more):
        used = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + more,) * 2)
    def use_up_threads():
        threading.stack_size(1 << 30)
        limit_memory(256 << 20)
    def large(): return pickle.PickleBuffer(mmap.mmap(-1, 400 << 20, mmap.MAP_PRIVATE))
    procs = this_host().spawn_procs()
    worker, other = procs.spawn("worker", Worker), procs.spawn("other", Worker)
    worker.add.call_one(0).get()
    other.initialized.get()
    def there(*call): return worker.run.call_one(*call)
"""
CASES = {
    "files, raising": (
        "there(use_up_files).get(); failed = there(open, os.devnull)",
        "ActorError Too many open files",
    ),
    "files, spawning": (
        "there(use_up_files, 1).get(); failed = procs.spawn('new', Worker).initialized",
        "SupervisionError open files",
    ),
    "files, accepting": (
        "there(use_up_files).get(); port = this_host().spawn_procs().spawn('far', Worker)\n"
        "    failed = port.run.call_one(lambda: other.add.call_one().get())",
        "ActorError its process has too many open files (ulimit -n)",
    ),
    "files, dialing": (
        "new = procs.spawn('new', Worker); use_up_files(); failed = new.initialized",
        "UnreachableError this process has too many open files (ulimit -n)",
    ),
    "threads, spawning": (
        "there(use_up_threads).get(); failed = procs.spawn('new', Worker).initialized",
        "ActorStartError ulimit -u",
    ),
    "memory, receiving": (
        "there(limit_memory, 200 << 20).get(); failed = worker.echo.call_one(large())",
        "ActorError no memory to receive a message of 419430400 bytes",
    ),
    "memory, in the caller": (
        "limit_memory(200 << 20); failed = there(large)",
        "ferrule.ResourceLimitError no memory to receive",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_limit_is_named_and_the_actor_goes_on(programs, case, request):
    steps, expected = CASES[case]
    kind, words = expected.split(" ", 1)
    if case.startswith(("memory", "threads")):
        request.getfixturevalue("memory_limits")
    out, _ = programs.run(f"""{LIMITS}
    {steps}
    error = failed.exception(LONG)
    hoard.clear()
    print(isinstance(error, {kind}), worker.add.call_one().get(LONG), error)
    """)
    assert out.startswith("True 1 ") and words in out, out


def test_a_client_with_no_thread_to_spare_can_still_stop(programs, memory_limits):
    out, _ = programs.run(f"""{LIMITS}
    use_up_threads()
    print(procs.stop().get(LONG))
    """)
    assert out == "None\n"


def test_a_closed_stderr_hides_no_failure(host, faults):
    def fail():
        with open(os.devnull, "w") as sys.stderr:
            raise ValueError("bad batch")

    with host.spawn_procs() as proc:
        worker = proc.spawn("worker", Worker)
        worker.run.broadcast(fail)
        assert "bad batch" in faults.get(timeout=LONG).report()
        assert worker.add.call_one().get(LONG) == 1


SABOTAGE = """
    import gc, ferrule
    from ferrule._runtime._runner import ActorRunner
    class Bomb:
        def __getattr__(self, name):
            raise ZeroDivisionError("injected")
    def sabotage(name):
        "Makes the runtime's own code raise when that actor's thread takes its next message."
        for runner in gc.get_objects():
            if type(runner) is ActorRunner and runner.name == name:
                runner._dispatch_table = type("Table", (dict,), {"get": Bomb.__getattr__})()
"""


@pytest.mark.parametrize("thread", ["worker", "control"])
def test_the_end_of_a_procs_thread_reaches_its_callers_and_its_owner(programs, thread):
    out, err = programs.run(f"""{SABOTAGE}
    procs = this_host().spawn_procs()
    worker = procs.spawn("worker", Worker)
    worker.run.call_one(sabotage, {thread!r}).exception(LONG)  # a message may be on its way
    procs.status().get()
    print(type(until(lambda: worker.add.call_one().exception(LONG))).__name__)
    time.sleep(0.5)
    """)
    assert out == "SupervisionError\n"
    assert "ferrule: worker (rank 0) is gone" in err and "ZeroDivisionError: injected" in err


@pytest.mark.parametrize("thread", ["state", "agent"])
def test_the_end_of_a_hosts_service_is_shown_and_nothing_hangs(programs, thread):
    out, err = programs.run(f"""{SABOTAGE}
    from ferrule.alloc import LocalAllocator
    procs = LocalAllocator().allocate().spawn_procs()
    worker = procs.spawn("worker", Worker)
    worker.initialized.get()
    sabotage({thread!r})
    worker.run.call_one(print, "a line").get()
    print(repr(procs.logs().exception(LONG))[:16])
    """)
    assert f"the thread {thread} raised" in err and "ZeroDivisionError: injected" in err
    assert ("None" if thread == "state" else "SupervisionError") in out


def test_user_code_cannot_end_or_block_a_service_thread(programs):
    out, err = programs.run("""
        import contextlib, ferrule, io, queue, threading
        from ferrule._threads import call_later
        sys.excepthook = threading.excepthook = lambda *_: 1 / 0
        procs, replaced = this_host().spawn_procs(), queue.Queue()
        worker = procs.spawn("worker", Worker)
        worker.run.call_one(time.sleep, 0.1).add_done_callback(lambda _: sys.exit("a callback"))
        call_later(0, lambda: 1 / 0)
        with contextlib.redirect_stdout(io.BytesIO()):
            worker.run.call_one(print, "unprintable").get()
            procs.logs().get()
            ferrule._hosts._requests.flush_output(this_host()._allocation._agents)
        def hook(failure):
            new = this_host().spawn_procs().spawn("new", Worker)
            replaced.put(worker.run.call_one(lambda: new.add.call_one(7).get()).get())
        ferrule.actor.unhandled_fault_hook = hook
        worker.fail.broadcast("again")
        print(replaced.get(timeout=LONG), procs.stop().get(LONG))
    """)
    assert out == "7 None\n"
    for words in ("SystemExit: a callback", "a timer raised", "[procs 0] unprintable"):
        assert words in err


def test_an_error_that_cannot_be_described_still_arrives(proc, spawn):
    class Nasty(Exception):
        def __reduce__(self):
            raise SystemExit

        def __str__(self):
            raise ValueError

    def fail():
        raise Nasty

    with pytest.raises(ActorError, match="Nasty"):
        spawn(proc).run.call_one(fail).get(LONG)


def test_a_blocked_event_loop_is_busy_and_counts_what_waits(host, tmp_path):
    def library(depth):
        return library(depth - 1) if depth else until((tmp_path / "latch").exists)

    class Generator(Actor):
        async def engine_loop(self):
            library(30)

        @endpoint
        async def start(self):
            self.task = asyncio.create_task(self.engine_loop())

        @endpoint
        async def generate(self):
            return "text"

    with host.spawn_procs() as proc:
        generator = proc.spawn("generator", Generator)
        generator.start.call_one().get(LONG)
        until(lambda: proc.status().get(LONG)[0].actors[0].endpoint == "engine_loop")
        calls = [generator.generate.call_one() for _ in range(3)]
        time.sleep(0.1)
        [status] = proc.status().get(LONG)[0].actors
        (tmp_path / "latch").touch()
        assert [call.get(LONG) for call in calls] == ["text"] * 3
        until(lambda: proc.status().get(LONG)[0].actors[0].state == "idle")
    assert (status.endpoint, status.waiting) == ("engine_loop", 3) and status.seconds >= 0.1
    assert status.stack[-1].endswith("in engine_loop") and len(status.stack) < 16


def test_an_event_loop_that_native_code_blocks_is_busy(host, tmp_path):
    class Looping(Actor):
        @endpoint
        async def block(self, fifo):
            asyncio.get_running_loop().call_soon(os.open, fifo, os.O_RDONLY)

    os.mkfifo(fifo := tmp_path / "fifo")
    with host.spawn_procs() as proc:
        proc.spawn("looping", Looping).block.call_one(str(fifo)).get(LONG)
        until(lambda: "native code holds the event loop" in repr(proc.status().get(LONG)))
        fifo.write_text("")


def test_a_native_crash_shows_its_python_stack(host):
    def bad_kernel(depth):
        import ctypes
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        return bad_kernel(depth - 1) if depth else ctypes.string_at(0)

    with host.spawn_procs() as proc, pytest.raises(SupervisionError) as caught:
        proc.spawn("worker", Worker).run.call_one(bad_kernel, 60).get(LONG)
    assert "SIGSEGV" in str(caught.value)
    assert "in string_at" in str(caught.value) and "in bad_kernel" in str(caught.value)
