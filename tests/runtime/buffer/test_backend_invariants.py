"""The five invariants of docs/buffers.md, on every backend."""

import gc
import pickle
import signal
import time
import weakref
import zlib

import pytest
from buffer_peers import LARGE, PATIENCE, endless, is_pinned, pattern, wait_until

from ferrule.buffer import (
    BufferDroppedError,
    RDMAAction,
    RDMABuffer,
    TransferError,
    TransferTimeoutError,
    stats,
)

# Long enough for a transfer that was wrongly left running to show itself.
GRACE = 0.1
SIZE = 1 << 20


def test_1_a_first_transfer_proceeds_while_the_owner_holds_the_gil(new_peer):
    owner = new_peer()
    handle, memory = owner.offer(LARGE), bytearray(LARGE)
    owner.hold_the_gil()
    handle.read_into(memory).get()
    handle.write_from(pattern(LARGE, 1)).get()
    owner.release_the_gil()
    assert zlib.crc32(memory) == zlib.crc32(pattern(LARGE))
    assert owner.checksum(handle) == zlib.crc32(pattern(LARGE, 1))


@pytest.mark.parametrize("size", [8, SIZE + 8])
def test_2_success_means_that_the_bytes_are_there(peer, register, zeros, size):
    memory = zeros(size)
    handle = register(memory)
    for seed in range(10):
        peer.write(handle, pattern(size, seed))
        assert memory[-8:] == pattern(size, seed)[-8:]


def test_2_a_write_that_timed_out_never_lands_on_a_later_one(new_peer):
    owner = new_peer()
    handle = owner.offer(SIZE)
    handle.read_into(bytearray(1)).get()
    owner.signal(signal.SIGSTOP)
    with pytest.raises(TransferTimeoutError):
        endless(handle, bytearray(b"\xff") * SIZE, True).submit(0.2).get()
    later = handle.write_from(b"later")
    owner.signal(signal.SIGCONT)
    later.get()
    time.sleep(GRACE)
    assert owner.contents(handle)[:5] == b"later"


@pytest.mark.parametrize("stopped", [False, True])
def test_3_a_read_that_timed_out_writes_no_more(new_peer, stopped):
    owner = new_peer()
    handle, memory = owner.offer(SIZE), bytearray(SIZE)
    handle.read_into(bytearray(1)).get()
    if stopped:
        owner.signal(signal.SIGSTOP)
    with pytest.raises(TransferTimeoutError, match="given up"):
        endless(handle, memory, False).submit(0.15).get()
    memory[:] = bytes(SIZE)
    owner.signal(signal.SIGCONT)
    time.sleep(GRACE)
    assert memory.count(0) == SIZE
    handle.read_into(memory).get()
    assert memory == pattern(SIZE)


def test_3_a_write_that_timed_out_reads_no_more(new_peer):
    owner = new_peer()
    handle, memory = owner.offer(SIZE), bytearray(SIZE)
    handle.write_from(memory).get()
    owner.signal(signal.SIGSTOP)
    with pytest.raises(TransferTimeoutError):
        endless(handle, memory, True).submit(0.15).get()
    memory[:] = b"\xff" * SIZE
    owner.signal(signal.SIGCONT)
    time.sleep(GRACE)
    assert owner.contents(handle).count(0) == SIZE


def test_3_a_batch_reports_an_error_only_when_its_other_parts_have_ended(peer, register):
    gone, memory = register(bytearray(1)), bytearray(SIZE)
    gone.drop().get()
    with peer.offer(SIZE) as handle:
        action = endless(handle, memory, False).read_remote(bytearray(1), gone)
        with pytest.raises(TransferError):
            action.submit(0.15).get()
        memory[:] = bytes(SIZE)
        time.sleep(GRACE)
        assert memory.count(0) == SIZE


def test_3_a_queued_transfer_keeps_its_own_timeout(new_peer):
    owner = new_peer()
    handle, memory = owner.offer(SIZE), bytearray(SIZE)
    ahead = [endless(handle, memory, False).submit(PATIENCE) for _ in range(5)]
    with pytest.raises(TransferTimeoutError):
        endless(handle, memory, False).submit(0.05).get()
    assert not any(future.done() for future in ahead)
    owner.signal(signal.SIGKILL)
    for future in ahead:
        with pytest.raises(TransferError):
            future.get()


@pytest.mark.parametrize("size", [100, LARGE])
def test_3_memory_can_be_resized_as_soon_as_its_transfer_ends(peer, size):
    memory = bytearray(size)
    with peer.offer(size) as handle:
        for transfer in (handle.read_into, handle.write_from):
            future = transfer(memory)
            future.get()
            assert not is_pinned(memory)
    for transfer in (handle.read_into, handle.write_from):
        future = transfer(memory)
        with pytest.raises(BufferDroppedError):
            future.get()
        assert not is_pinned(memory)


class Tracked(bytearray):
    pass


@pytest.mark.parametrize("by_peer", [False, True])
def test_4_memory_lives_until_the_drop_and_no_longer(peer, backend, by_peer):
    memory, before = Tracked(pattern(1000)), stats()
    alive, sent = weakref.ref(memory), pickle.dumps(RDMABuffer(memory, backend))
    del memory
    gc.collect()
    handle = pickle.loads(sent)
    assert peer.read(handle) == pattern(1000)
    assert stats()["bytes_registered"] == before["bytes_registered"] + 1000
    if by_peer:
        peer.drop(handle)
        wait_until(lambda: alive() is None)
    else:
        handle.drop().get()
        assert alive() is None
    assert stats() == before


def test_4_no_peer_writes_after_the_drop(new_peer, register, zeros):
    memory = zeros(LARGE)
    handle, writers = register(memory), [new_peer(), new_peer()]
    for writer in writers:
        writer.begin("write_until_refused", handle)
    wait_until(lambda: memory[0] == 0xFF)
    handle.drop().get()
    memory[:] = bytes(LARGE)
    for writer in writers:
        with pytest.raises(BufferDroppedError):
            writer.answer()
    assert bytes(memory).count(0) == LARGE


def test_4_a_stalled_peer_is_waited_for_or_fenced_off(new_peer, register, zeros, backend):
    memory, writer = zeros(SIZE), new_peer()
    before, handle = stats(), register(memory)

    def is_held():
        return is_pinned(memory) if zeros is bytearray else stats() != before

    writer.write_endlessly(handle)
    if backend == "local":
        # A child of the peer must not keep its lease alive.
        writer.fork_a_sleeper()
    wait_until(lambda: memory[0] == 0xFF)
    writer.signal(signal.SIGSTOP)
    try:
        handle.drop(timeout=0.2).get()
        waited = False
    except TransferTimeoutError as error:
        assert "still held" in str(error)
        assert is_held()
        waited = True
    # With local the peer itself makes the copy, so nothing can fence it off.
    assert waited or backend != "local"
    if waited:
        writer.signal(signal.SIGKILL)
        handle.drop().get()
    assert not is_held()
    memory[:] = bytes(SIZE)
    writer.signal(signal.SIGCONT)
    time.sleep(GRACE)
    assert bytes(memory).count(0) == SIZE


def _forged(handle, **claims):
    contact, grant, *rest = handle.__getstate__()
    fields = dict(zip(("key", "slot", "size", "writable", "on_device"), grant, strict=True))
    forged = RDMABuffer.__new__(RDMABuffer)
    forged.__setstate__((contact, tuple({**fields, **claims}.values()), *rest))
    return forged


def test_5_a_handle_that_claims_more_gets_no_more(peer):
    with peer.offer(100, margin=50) as handle:
        peer.write(handle, b"\xff" * 100)
        greedy, memory = _forged(handle, size=1 << 40), bytearray(b"?") * 20
        for attempt in (
            RDMAAction().write_remote(greedy, b"\xff" * 20, 90),
            RDMAAction().write_remote(greedy, b"\xff" * 2, 0, (2,), (120,)),
            RDMAAction().read_remote(memory, greedy, 100),
        ):
            with pytest.raises(TransferError):
                attempt.submit().get()
        assert (memory, peer.contents(handle)) == (b"?" * 20, bytes(50) + b"\xff" * 100 + bytes(50))


def test_5_a_handle_cannot_make_itself_writable(peer):
    with peer.offer(100, readonly=True) as handle:
        with pytest.raises(TransferError):
            _forged(handle, writable=True).write_from(bytes(100)).get()
        assert peer.contents(handle) == pattern(100)
