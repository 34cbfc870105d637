"""Arguments, imports, signals, sizes over 4 GiB and the example."""

import mmap
import os
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
from buffer_peers import PATIENCE, address_of, endless

import ferrule.buffer
import ferrule.rdma
from ferrule import FerruleError
from ferrule.buffer import OwnerLostError, RawMemory, RDMAAction, RDMABuffer, TCPBuffer


def _python(code):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def test_the_rdma_module_has_the_same_names():
    assert all(
        getattr(ferrule.rdma, n) is getattr(ferrule.buffer, n) for n in ferrule.buffer.__all__
    )


def test_monarchs_names_and_keywords():
    has_device = ferrule.rdma.is_ibverbs_available()
    assert has_device == ferrule.rdma.is_rdma_available()
    assert ferrule.rdma.get_rdma_backend() == ("ibverbs" if has_device else "tcp")
    first, second = bytearray(2), bytearray(2)
    with RDMABuffer(b"ab") as source, RDMABuffer(second) as target:
        action = RDMAAction().read_remote(dst=first, src=source).write_remote(dst=target, src=b"cd")
        action.submit().get()
    assert (first, second) == (b"ab", b"cd")


def test_importing_is_light_and_starts_nothing():
    done = _python("""
        import os, sys
        before = set(sys.modules), os.listdir("/proc/self/fd"), os.listdir("/proc/self/task")
        import ferrule.buffer
        heavy = {"torch", "numpy", "asyncio", "cloudpickle", "ferrule.actor", "socket"}
        print(heavy & set(sys.modules) - before[0], os.listdir("/proc/self/task") == before[2])
        print(os.listdir("/proc/self/fd") == before[1])
    """)
    assert (done.stdout, done.stderr) == ("set() True\nTrue\n", "")


BAD_CALLS = {
    "not memory": (lambda h: RDMABuffer([1, 2]), TypeError, "list"),
    "text": (lambda h: h.write_from("ab"), TypeError, "str"),
    "stepped buffer": (
        lambda h: RDMABuffer(memoryview(b"abcd")[::2]),
        ValueError,
        "contiguous copy",
    ),
    "read-only dst": (lambda h: h.read_into(b"ab"), ValueError, "read-only"),
    "negative timeout": (lambda h: h.read_into(bytearray(1), timeout=-1), ValueError, "timeout"),
    "nan timeout": (lambda h: h.drop(timeout=float("nan")), ValueError, "timeout"),
    "fractional offset": (lambda h: h.write_from(b"a", 1.5), TypeError, "whole numbers"),
    "swapped": (lambda h: RDMAAction().read_remote(h, bytearray(1)), TypeError, "comes first"),
    "no strides": (lambda h: RDMAAction().write_remote(h, b"a", shape=(1,)), ValueError, "both"),
    "few strides": (
        lambda h: RDMAAction().write_remote(h, b"a", 0, (1, 1), (1,)),
        ValueError,
        "each dimension",
    ),
    "other size": (
        lambda h: RDMAAction().write_remote(h, b"abc", 0, (2,), (2,)),
        ValueError,
        "2 bytes, but the src has 3",
    ),
    "null": (lambda h: RawMemory(0, 8), ValueError, "no memory"),
    "negative size": (lambda h: RawMemory(4096, -8), ValueError, "negative"),
    "raw overrun": (lambda h: RawMemory(4096, 8, shape=(3,), strides=(4,)), ValueError, "outside"),
}


@pytest.mark.parametrize(("call", "builtin", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_arguments_raise_at_once(call, builtin, message):
    memory = bytearray(b"good")
    with RDMABuffer(memory) as handle, pytest.raises(builtin, match=message) as caught:
        call(handle)
    assert isinstance(caught.value, FerruleError)
    assert memory == b"good"


def test_an_empty_action_and_no_timeout():
    assert RDMAAction().submit().get() is None
    memory = bytearray(1)
    with TCPBuffer(memory) as handle:
        handle.write_from(b"a", timeout=None).get()
        handle.write_from(b"b", timeout=float("inf")).get(float("inf"))
    assert memory == b"b"


def test_threads_race_to_start_to_wait_and_to_drop():
    """In a new process, so that they also race to set everything up. With no GIL they really do."""
    done = _python("""
        import sys, threading
        from ferrule.buffer import RDMABuffer, stats
        sys.setswitchinterval(1e-5)
        count, shared, calls = 4, {}, []
        barrier = threading.Barrier(count, timeout=100)
        def work(me):
            for turn in range(30):
                barrier.wait()
                memory, copy = bytearray([turn]) * 300_000, bytearray(300_000)
                handle = RDMABuffer(memory, ["local", "tcp"][turn % 2])
                shared[me] = handle, handle.read_into(copy)
                barrier.wait()
                for _, read in list(shared.values()):
                    read.add_done_callback(calls.append)
                    read.get()
                assert copy == memory
                copy.clear()
                barrier.wait()
                for other, _ in list(shared.values()):
                    other.drop().get()
                barrier.wait()
                memory.clear()
        threading.excepthook = lambda failure: (print(failure), barrier.abort())
        threads = [threading.Thread(target=work, args=[me]) for me in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        print(len(calls), stats()["buffers"])
    """)
    assert (done.stdout, done.stderr) == ("480 0\n", "")


def test_giving_up_on_a_wait_leaves_the_transfer_running(launch):
    owner = launch("tcp")
    handle, memory = owner.offer(100), bytearray(100)
    owner.signal(signal.SIGSTOP)
    future = handle.read_into(memory)
    with pytest.raises(TimeoutError, match="goes on"):
        future.get(0.05)
    owner.signal(signal.SIGCONT)
    future.get()
    assert memory == owner.contents(handle)


@pytest.mark.parametrize("backend", ["local", "tcp"])
def test_a_signal_interrupts_a_wait(launch, tracing, backend):
    owner = launch(backend)
    future = endless(owner.offer(1 << 20), bytearray(1 << 20), False).submit(PATIENCE)
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            future.get()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    owner.signal(signal.SIGKILL)
    with pytest.raises(OwnerLostError):
        future.get()


@pytest.mark.parametrize("runs", [4, pytest.param(40, marks=pytest.mark.slow)])
def test_exit_is_clean_with_threads_in_mid_transfer(runs):
    for run in range(runs):
        done = _python(f"""
            import threading
            from ferrule.buffer import RDMABuffer
            handle = RDMABuffer(bytearray(1 << 20), {["local", "tcp"][run % 2]!r})
            busy = threading.Semaphore(0)
            def work(size):
                while True:
                    handle.read_into(bytearray(size)).get()
                    handle.write_from(bytes(size)).get()
                    busy.release()
            for size in (10, 1 << 20):
                threading.Thread(target=work, args=(size,), daemon=True).start()
            busy.acquire()
        """)
        assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["local", "tcp"])
def test_sizes_and_offsets_over_4_gib(backend):
    """The source is untouched memory, and its first 4 GiB all land on one small target."""
    piece, size = 1 << 20, (4 << 30) + (1 << 20)
    source, target = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), bytearray(piece)
    with RDMABuffer(source, backend) as handle:
        handle.write_from(b"far", size - 3).get()
        assert (handle.size(), source[-3:], source[piece - 3 : piece]) == (size, b"far", bytes(3))
        folded = RawMemory(address_of(target), piece, target, shape=(4096, piece), strides=(0, 1))
        action = (
            RDMAAction()
            .read_remote(folded, handle)
            .read_remote(tail := bytearray(3), handle, size - 3)
        )
        target[:] = b"\1" * piece
        action.submit(PATIENCE).get()
    assert (action.nbytes, tail, target.count(0)) == ((4 << 30) + 3, b"far", piece)


def test_the_example_runs():
    pytest.importorskip("numpy")
    example = Path(__file__).parents[3] / "examples" / "buffers.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    assert "the two shards sum to" in done.stdout
