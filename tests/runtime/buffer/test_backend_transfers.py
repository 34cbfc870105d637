"""What every backend moves, and what it refuses."""

import array
import asyncio
import itertools
import mmap
import pickle
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from buffer_peers import LARGE, PATIENCE, SMALL_SCALE, address_of, pattern, wait_until
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.buffer import BufferDroppedError, RangeError, RawMemory, RDMAAction, ReadOnlyError


@pytest.mark.parametrize("size", [0, 1, 4096, 65537, 1 << 20, LARGE])
def test_reads_and_writes_another_process(peer, backend, size):
    with peer.offer(size) as handle:
        assert (handle.size(), handle.backend) == (size, backend)
        memory = bytearray(size)
        assert handle.read_into(memory).get() is None
        assert zlib.crc32(memory) == zlib.crc32(pattern(size))
        handle.write_from(pattern(size, 1)).get()
        assert peer.checksum(handle) == zlib.crc32(pattern(size, 1))
    peer.forget(handle)


@pytest.mark.parametrize("size", [100, LARGE])
@pytest.mark.parametrize("travel", [lambda handle: handle, lambda h: pickle.loads(pickle.dumps(h))])
def test_works_within_one_process(register, zeros, size, travel):
    memory, copy = zeros(size), bytearray(size)
    memory[:] = pattern(size)
    handle = travel(register(memory))
    handle.read_into(copy).get()
    handle.write_from(pattern(size, 1)).get()
    assert (zlib.crc32(copy), zlib.crc32(memory)) == tuple(
        zlib.crc32(pattern(size, n)) for n in (0, 1)
    )


def test_a_handle_can_be_passed_on(peer, new_peer):
    with peer.offer(1000) as handle:
        assert new_peer().read(handle) == pattern(1000)


def test_offsets_count_bytes(peer):
    with peer.offer(100) as handle:
        words = array.array("I", [0, 0])
        handle.read_into(words, offset=3).get()
        assert words.tobytes() == pattern(100)[3:11]
        handle.write_from(b"end", offset=97).get()
        handle.write_from(b"", offset=100).get()
        assert peer.contents(handle) == pattern(100)[:97] + b"end"


def _mapped(data):
    mapping = mmap.mmap(-1, len(data))
    mapping.write(data)
    return mapping


KINDS = {
    "bytearray": bytearray,
    "memoryview": lambda data: memoryview(bytearray(b"..." + data))[3:],
    "two-dimensional": lambda data: memoryview(bytearray(data)).cast("I", (4, 4)),
    "mmap": _mapped,
    "array": lambda data: array.array("q", data),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_each_kind_of_memory_is_a_buffer_a_src_and_a_dst(peer, register, make):
    data, other = pattern(64), pattern(64, 1)
    memory = make(data)
    mine = register(memory)
    assert peer.read(mine) == data
    peer.write(mine, other)
    assert bytes(memory) == other
    with peer.offer(64, 2) as theirs:
        theirs.read_into(memory).get()
        assert bytes(memory) == pattern(64, 2)
        theirs.write_from(make(data)).get()
        assert peer.contents(theirs) == data


def test_raw_memory_is_a_buffer(peer, register):
    memory = bytearray(pattern(64))
    handle = register(RawMemory(address_of(memory) + 8, 16, keep=memory))
    assert peer.read(handle) == memory[8:24]


def test_a_stepped_memoryview_is_a_src_and_a_dst(peer):
    with peer.offer(10) as handle:
        memory = bytearray(20)
        handle.read_into(memoryview(memory)[::-2]).get()
        assert (memory[::-2], memory[::2]) == (pattern(10), bytes(10))
        handle.write_from(memoryview(pattern(30, 1))[::3]).get()
        assert peer.contents(handle) == pattern(30, 1)[::3]


def test_read_only_buffers_refuse_writes(peer, register, backend, tmp_path):
    (tmp_path / "file").write_bytes(b"constant")
    with open(tmp_path / "file", "rb") as file:
        # Linux 6.1 cannot pin a shared mapping that is read-only for a NIC.
        flags = mmap.MAP_PRIVATE if backend == "rdma" else mmap.MAP_SHARED
        mapping = mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ)
    guarded = register(bytearray(b"constant"), readonly=True)
    for handle in (register(b"constant"), register(mapping), guarded):
        assert handle.readonly
        with pytest.raises(ReadOnlyError, match="read-only"):
            peer.write(handle, b"variable")
        assert peer.read(handle) == b"constant"


@pytest.mark.parametrize(
    ("offset", "size"), [(0, 101), (1, 100), (101, 0), (-1, 1), (2**64 - 1, 2), (2**70, 1)]
)
def test_a_range_past_the_end_changes_no_byte(peer, offset, size):
    with peer.offer(100) as handle:
        memory = bytearray(size)
        for transfer in (handle.read_into, handle.write_from):
            with pytest.raises(RangeError, match="outside the buffer, which has 100"):
                transfer(memory, offset).get()
        assert (memory, peer.contents(handle)) == (bytes(size), pattern(100))


@pytest.mark.parametrize("size", [100, LARGE])
def test_a_dropped_buffer_changes_no_byte(peer, size):
    handle, memory = peer.offer(size), bytearray(size)
    handle.read_into(bytearray(1)).get()
    peer.drop(handle)
    # The new buffer takes over whatever the old one had, but not its handle.
    with peer.offer(size, 1) as successor:
        for transfer in (handle.read_into, handle.write_from):
            with pytest.raises(BufferDroppedError, match="dropped"):
                transfer(memory).get()
        assert peer.checksum(successor) == zlib.crc32(pattern(size, 1))
    assert (memory.count(0), peer.checksum(handle)) == (size, zlib.crc32(pattern(size)))
    handle.drop().get()


def test_a_batch_with_a_dropped_buffer_changes_no_byte(peer):
    with peer.offer(LARGE) as good:
        gone = peer.offer(10)
        peer.drop(gone)
        action = RDMAAction().write_remote(good, bytes(LARGE)).write_remote(gone, bytes(10))
        with pytest.raises(BufferDroppedError):
            action.submit().get()
        assert peer.checksum(good) == zlib.crc32(pattern(LARGE))


def test_a_batch_mixes_reads_writes_buffers_and_owners(peer, new_peer, register, backend):
    other, mine = new_peer(), bytearray(50)
    with peer.offer(100) as first, peer.offer(LARGE, 1) as second, other.offer(10, 2) as third:
        small, large = bytearray(20), bytearray(LARGE)
        action = RDMAAction().read_remote(small, first, 5).write_remote(first, b"abc", 97)
        action.read_remote(large, second).write_remote(third, b"0123456789")
        action.write_remote(register(mine), pattern(50, 3))
        action.submit(timeout=PATIENCE).get()
        assert (small, mine) == (pattern(100)[5:25], pattern(50, 3))
        assert zlib.crc32(large) == zlib.crc32(pattern(LARGE, 1))
        assert (peer.contents(first)[97:], other.contents(third)) == (b"abc", b"0123456789")
        assert (len(action), action.nbytes, action.backends) == (5, LARGE + 83, {backend})


def test_a_batch_of_many_ranges_can_be_submitted_again(peer):
    count = 1500 if SMALL_SCALE else 5000
    with peer.offer(count * 7) as handle:
        memory, action = memoryview(bytearray(count * 3)), RDMAAction()
        for index in range(count):
            action.read_remote(memory[index * 3 : index * 3 + 3], handle, index * 7)
        for seed in (1, 2):
            data = pattern(count * 7, seed)
            handle.write_from(data).get()
            action.submit().get()
            assert memory == b"".join(data[at : at + 3] for at in range(0, count * 7, 7))


@pytest.mark.parametrize("width", [100, 3000])
def test_a_column_shard_spans_many_chunks(peer, width):
    rows, pitch = LARGE // 4099, 4099
    block = {"offset": 17, "shape": (rows, width), "strides": (pitch, 1)}
    with peer.offer(LARGE) as handle:
        shard, expected = bytearray(rows * width), bytearray(pattern(LARGE))
        RDMAAction().read_remote(shard, handle, **block).submit().get()
        starts = range(17, 17 + rows * pitch, pitch)
        assert zlib.crc32(shard) == zlib.crc32(b"".join(expected[at : at + width] for at in starts))
        RDMAAction().write_remote(handle, bytes(len(shard)), **block).submit().get()
        for at in starts:
            expected[at : at + width] = bytes(width)
        assert peer.checksum(handle) == zlib.crc32(expected)


def _positions(offset, shape, strides, itemsize):
    corners = (sum(map(int.__mul__, at, strides)) for at in itertools.product(*map(range, shape)))
    return [offset + corner + byte for corner in corners for byte in range(itemsize)]


@settings(max_examples=20 if SMALL_SCALE else 100)
@given(
    dims=st.lists(st.tuples(st.integers(0, 5), st.integers(-40, 90)), max_size=3),
    offset=st.integers(0, 400),
    itemsize=st.integers(1, 8),
    step=st.sampled_from([1, 2, -1]),
)
def test_strided_blocks_match_plain_indexing(peer, dims, offset, itemsize, step):
    block = offset, [count for count, _ in dims], [stride for _, stride in dims], itemsize
    positions, expected = _positions(*block), bytearray(pattern(400))
    local = memoryview(bytearray(len(positions) * abs(step)))[::step]
    with peer.offer(400) as handle:
        if not all(0 <= at < 400 for at in positions):
            with pytest.raises(RangeError):
                RDMAAction().read_remote(local, handle, *block)
            return
        RDMAAction().read_remote(local, handle, *block).submit().get()
        assert local.tolist() == [expected[at] for at in positions]
        if len(set(positions)) == len(positions):
            for index, at in enumerate(positions):
                local[index] = expected[at] = index % 251
            RDMAAction().write_remote(handle, local, *block).submit().get()
            assert peer.contents(handle) == expected


@pytest.mark.parametrize("size", [100, LARGE])
def test_a_transfer_runs_though_nobody_waits(peer, size):
    with peer.offer(size) as handle:
        handle.write_from(pattern(size, 1))
        wait_until(lambda: peer.checksum(handle) == zlib.crc32(pattern(size, 1)))


def test_futures_can_be_awaited_and_call_back(peer):
    async def main(handle):
        copies = [bytearray(size) for size in (1, 5000, LARGE)]
        await asyncio.gather(*(handle.read_into(copy) for copy in copies))
        assert all(pattern(LARGE).startswith(copy) for copy in copies)
        called = threading.Event()
        handle.read_into(copies[-1]).add_done_callback(lambda _: called.set())
        assert called.wait(PATIENCE)
        await handle.drop()
        with pytest.raises(BufferDroppedError):
            await handle.read_into(copies[-1])

    asyncio.run(main(peer.offer(LARGE)))


def test_many_threads_and_many_futures_at_once(peer):
    count = 40 if SMALL_SCALE else 400
    with peer.offer(count * 100) as handle:

        def own_range(index):
            back = bytearray(100)
            handle.write_from(pattern(100, index), index * 100).get()
            handle.read_into(back, index * 100).get()
            return back

        with ThreadPoolExecutor(16) as pool:
            written = list(pool.map(own_range, range(count)))
        assert written == [pattern(100, index) for index in range(count)]
        copies = [bytearray(100) for _ in written]
        for future in [handle.read_into(copy, index * 100) for index, copy in enumerate(copies)]:
            future.get()
        assert copies == written
