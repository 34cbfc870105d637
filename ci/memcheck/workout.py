"""Each path of the transfer, ZMQ, channel, copy, segment and delta code, once, on memory whose
bounds valgrind knows. It does without pytest and numpy, which take half a minute to import."""

import mmap
import os
import pickle
import random
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import ferrule
from ci.memcheck.calls import calls
from ferrule import buffer
from ferrule._native import _testing, delta, segment, tensor
from ferrule.buffer import RDMAAction, RDMABuffer

#: More than two chunks, and no multiple of anything.
SIZE = (2 << 20) + 4099
DATA = random.Random(0).randbytes(SIZE)


@contextmanager
def raises(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise AssertionError(f"no {kind.__name__} was raised")


def offer() -> list[RDMABuffer]:
    """One on each backend, and last one whose memory a peer maps."""
    handles = []
    for backend, encrypt in [("tcp", False), ("tcp", True), ("local", False)]:
        ferrule.configure(tcp_encrypt=encrypt)
        handles.append(RDMABuffer(bytearray(DATA), backend))
    ferrule.configure(tcp_encrypt=None)
    mapped = buffer.allocate(SIZE)
    mapped[:] = DATA
    return [*handles, RDMABuffer(mapped, "local")]


def move(handle: RDMABuffer) -> None:
    for size in (0, 1, 4097, 70_001, SIZE):
        memory = bytearray(size)
        handle.read_into(memory, SIZE - size).get()
        handle.write_from(memory, SIZE - size).get()
        assert memory == DATA[SIZE - size :]
    stepped = memoryview(bytearray(2999))[::-2]
    block = SIZE - 3, (500,), (-7,), 3
    RDMAAction().read_remote(stepped, handle, *block).submit().get()
    assert stepped.tobytes() == b"".join(DATA[SIZE - 3 - 7 * n :][:3] for n in range(500))
    action, parts = RDMAAction().write_remote(handle, stepped, *block), bytearray(1100)
    for at in range(len(parts)):
        action.read_remote(memoryview(parts)[at : at + 1], handle, 2 * at)
    action.submit().get()
    assert parts == DATA[:2200:2]
    # The memory of an unawaited transfer is freed by Ferrule, and races the drop.
    handle.write_from(bytearray(DATA))
    handle.drop().get()
    with raises(buffer.BufferDroppedError):
        handle.write_from(bytearray(DATA)).get()


def between_processes() -> None:
    command = [sys.executable, "-m", __spec__.name, "own"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout is not None
        moved, kept = pickle.load(owner.stdout)
        for handle in moved:
            move(handle)
        # Only tcp needs the owner to be running.
        for handle in kept[:2]:
            handle.read_into(bytearray(1)).get()
            owner.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, owner.pid, os.WSTOPPED)
            # Each memory is freed with its error, so a late touch is a use after free.
            for start in (handle.read_into, handle.write_from):
                with raises(buffer.TransferTimeoutError):
                    start(bytearray(DATA), timeout=0.3).get()
            owner.send_signal(signal.SIGCONT)
            handle.read_into(bytearray(1)).get()
    assert owner.returncode == 0
    for handle in kept:
        with raises(buffer.OwnerLostError):
            handle.write_from(bytearray(DATA)).get()


def segments() -> None:
    size = 20 << 20
    descriptor = segment.create(size)
    segment.commit(descriptor, 0, size)
    shared, private = (mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) for _ in range(2))
    for mapping in (shared, private):
        segment.map_over(tensor.describe(mapping), descriptor, mapping is private)
    segment.prefault(tensor.describe(shared))
    # The largest is written past the cache, from and to addresses that are not aligned.
    for count in (1, 63, SIZE, 9 * SIZE):
        source, back = bytearray((DATA * 9)[:count]), bytearray(count + 1)
        segment.prefer_huge_pages(tensor.describe(back))
        segment.copy([(tensor.describe(source), tensor.describe(shared), 3, None)], True)
        target = tensor.describe(memoryview(back)[1:])
        segment.copy([(target, tensor.describe(private), 3, None)], False)
        assert back[1:] == source
    # A transposition whose sides are no multiple of a tile.
    for code, width in (("B", 1), ("H", 2), ("I", 4), ("Q", 8)):
        matrix = memoryview(bytearray(DATA[: 37 * 45 * width])).cast(code, (37, 45))  # type: ignore[call-overload]
        packed = bytearray(matrix.nbytes)
        part = (0, 0), (37, 45), (width, 37 * width)
        segment.copy([(tensor.describe(matrix), tensor.describe(packed), 0, part)], True)
        assert packed == matrix.tobytes("F")
    segment.discard(descriptor, size)
    assert shared[3:100] == bytes(97)
    os.close(descriptor)


def deltas() -> None:
    for size in (2, 62, 66, SIZE - 1):
        old, new = bytearray(DATA[:size]), bytearray(DATA[:size])
        new[-1] ^= 1
        views = tensor.describe(old), tensor.describe(new)
        [(checksum, changes)] = delta.find([((views[0], 0, size, ()), (views[1], 0, size, ()), 2)])
        assert (changes is None) == (size == 2)
        if changes is not None:
            assert delta.apply([(views[0], 0, size, 2, changes)]) == [checksum] and old == new
        delta.apply([(views[0], 0, size, 2, DATA[:999])])
        with raises(ValueError):
            delta.apply([(views[0], 1, size, 2, b"")])


def main() -> None:
    for handle in offer():
        move(handle)
    between_processes()
    with raises(buffer.TransferError):
        _testing.provoke_cpp_exception()
    segments()
    deltas()
    calls(DATA)


def own() -> None:
    os.write(sys.stdout.fileno(), pickle.dumps((offer(), offer())))
    sys.stdin.read()


if __name__ == "__main__":
    own() if sys.argv[1:] == ["own"] else main()
