"""What is special to `allocate`. The `mapped` variant of the backend tests has the rest."""

import mmap
import os
import pickle
import resource
import signal
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import pytest
from buffer_peers import LARGE, address_of, allocated, container, mappings, pattern, wait_until

from ferrule import FerruleError, ResourceLimitError
from ferrule.buffer import (
    BufferDroppedError,
    FallbackWarning,
    RawMemory,
    RDMAAction,
    RDMABuffer,
    TransferError,
    _allocate,
    allocate,
)

pytestmark = pytest.mark.filterwarnings("error::ferrule.buffer.FallbackWarning")
MAPPED = "local: the owner is on this host and used allocate()"
forks = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
# An emulator neither passes a seccomp filter on nor applies a limit on addresses.
native = pytest.mark.usefixtures("tracing")


def descriptors():
    """The name and the path in /proc of each allocation of this process."""
    found = set()
    for path in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            found.add((os.readlink(path), path))
    return {(name, path) for name, path in found if "ferrule-buffer-" in name}


def with_ticket(handle, ticket):
    owner, region, _, forced = handle.__getstate__()
    forged = RDMABuffer.__new__(RDMABuffer)
    forged.__setstate__((owner, region, {"local": ticket}, forced))
    return forged


def ticket_of(handle):
    return handle.__getstate__()[2]["local"]


@pytest.mark.parametrize("size", [0, 1, 4097, LARGE])
def test_it_is_writable_zeros_of_that_size(size):
    memory = allocate(size)
    assert (memory.format, memory.shape, memory.readonly) == ("B", (size,), False)
    assert bytes(memory).count(0) == size
    assert size == 0 or address_of(memory) % mmap.PAGESIZE == 0


@pytest.mark.parametrize(
    ("size", "kind", "message"),
    [
        (-1, ValueError, "from 0 to"),
        (1 << 63, ValueError, "from 0 to"),
        (4096.0, TypeError, "whole number of bytes, not float"),
        ("1MiB", TypeError, "not str"),
        (True, TypeError, "not bool"),
        (None, TypeError, "not NoneType"),
        (1 << 50, ResourceLimitError, r"cannot be allocated: (the host|its cgroup) has .* spare"),
        (sys.maxsize, ResourceLimitError, "to spare"),
    ],
)
def test_a_bad_size_is_refused(size, kind, message):
    with pytest.raises(kind, match=message) as caught:
        allocate(size)
    assert isinstance(caught.value, FerruleError)


def test_memory_that_runs_out_midway_is_an_error_and_is_given_back(monkeypatch):
    before, answers = descriptors(), iter([1 << 30, 0])
    monkeypatch.setattr(_allocate, "headroom", lambda: (next(answers), "its cgroup"))
    with pytest.raises(ResourceLimitError, match="its cgroup has 268435456 bytes"):
        allocate(257 << 20)
    assert descriptors() <= before


@native
@pytest.mark.parametrize(
    ("kind", "flag"),
    [(resource.RLIMIT_NOFILE, "-n"), (resource.RLIMIT_FSIZE, "-f"), (resource.RLIMIT_AS, "-v")],
)
def test_a_limit_of_the_process_is_named(launch, kind, flag):
    with pytest.raises(ResourceLimitError, match=f"ulimit {flag}"):
        launch().allocate_under(kind, 16 << 20 if flag == "-v" else 3, 64 << 20)


def test_its_memory_is_all_there_and_nobody_can_take_it_away():
    before = descriptors()
    memory = allocate(1 << 20)
    [(_, path)] = descriptors() - before
    assert path.stat().st_blocks * 512 >= len(memory)
    assert not os.get_inheritable(int(path.name))
    with pytest.raises(PermissionError):
        os.truncate(path, 0)


def _array(memory):
    return pytest.importorskip("numpy").frombuffer(memory, "int32")[1025:2049].reshape(32, 32)


def _tensor(memory):
    torch = pytest.importorskip("torch")
    return torch.frombuffer(memory, dtype=torch.bfloat16)[2050:4098].view(32, 64)


@pytest.mark.parametrize(
    "part",
    [
        lambda memory: memory[4100:8196],
        lambda memory: RawMemory(address_of(memory) + 4100, 4096, keep=memory),
        _array,
        _tensor,
    ],
    ids=["slice", "raw", "array", "tensor"],
)
def test_a_buffer_on_a_part_of_it_is_mapped(launch, part):
    memory, data, peer = allocated(pattern(20_000)), pattern(20_000), launch()
    with RDMABuffer(part(memory)) as handle:
        assert peer.read(handle) == data[4100:8196]
        peer.write(handle, pattern(4096, 1))
        assert peer.explain(handle).startswith(MAPPED)
    assert memory == data[:4100] + pattern(4096, 1) + data[8196:]
    assert mappings(peer.pid) == ["rw-s"]


def test_a_read_only_buffer_is_mapped_read_only(launch):
    memory, peer = allocated(b"0123456789"), launch()
    with RDMABuffer(memory, readonly=True) as guarded, RDMABuffer(memory[5:]) as open_part:
        assert peer.read(guarded) == b"0123456789"
        assert mappings(peer.pid) == ["r--s"]
        peer.write(open_part, b"five")
        assert peer.read(guarded) == b"01234five9"


def test_memory_that_runs_past_an_allocation_is_not_taken_for_it():
    memory = allocate(100)
    with RDMABuffer(RawMemory(address_of(memory), 101, keep=memory)) as handle:
        assert "allocate()" not in handle.explain()


@native
@pytest.mark.parametrize("plain_first", [False, True])
def test_it_is_mapped_where_tracing_is_forbidden(launch, plain_first):
    memory, peer = allocated(pattern(LARGE)), launch()
    peer.refuse_process_vm("readv", "writev")
    with RDMABuffer(memory) as mapped, RDMABuffer(b"plain") as plain:
        for handle in (plain, mapped) if plain_first else (mapped, plain):
            _, warned = peer.read_with_warnings(handle, 1)
            assert len(warned) == (handle is plain)
        assert peer.explain(mapped).startswith(MAPPED)
        assert "not local: the kernel refuses" in peer.explain(plain)
        peer.write(mapped, pattern(LARGE, 1))
        (large, small), backends = peer.read_all(mapped, plain)
    assert (zlib.crc32(large), small) == (zlib.crc32(pattern(LARGE, 1)), b"plain")
    assert len(backends) == 2 and "local" in backends
    with RDMABuffer(memory[:5], "local") as forced:
        assert peer.read(forced) == pattern(LARGE, 1)[:5]


@pytest.mark.parametrize("dropped", [0, 1])
def test_a_batch_on_both_kinds_of_memory_is_checked_as_one(tracing, dropped):
    memories = [allocate(4), bytearray(4)]
    with RDMABuffer(memories[0]) as mapped, RDMABuffer(memories[1]) as plain:
        action = RDMAAction().write_remote(mapped, b"oops").write_remote(plain, b"oops")
        (mapped, plain)[dropped].drop().get()
        with pytest.raises(BufferDroppedError):
            action.submit().get()
    assert memories == [bytes(4), bytes(4)]


def test_a_peer_that_shares_no_host_takes_the_network(launch):
    peer = launch(wrapper=container("--pid", "--fork", "--kill-child", "--mount-proc"))
    memory = allocated(pattern(LARGE))
    with RDMABuffer(memory) as handle:
        [data], warned = peer.read_with_warnings(handle, 1)
        assert (zlib.crc32(data), warned) == (zlib.crc32(memory), [])
        peer.write(handle, pattern(LARGE, 1))
        assert "not local: the owner is on another host" in peer.explain(handle)
    assert zlib.crc32(memory) == zlib.crc32(pattern(LARGE, 1))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_maps_nothing_and_is_warned_once(launch):
    stranger = launch()
    # The stranger may not be able to read the modules that these steps import.
    stranger.read_with_warnings(stranger.offer(1), 1)
    stranger.become(65534)
    with RDMABuffer(allocated(b"x")) as mapped, RDMABuffer(b"y") as plain:
        data, [(_, message)] = stranger.read_with_warnings(mapped, 2)
        assert stranger.read_with_warnings(plain, 1) == ([b"y"], [])
    assert (data, "one user" in message) == ([b"x", b"x"], True)


@native
def test_a_peer_that_cannot_map_it_warns_and_takes_the_next_backend(launch):
    peer = launch()
    with RDMABuffer(b"x", "tcp") as by_tcp, RDMABuffer(allocated(b"y")) as small:
        assert (peer.read(by_tcp), peer.read(small)) == (b"x", b"y")
        with RDMABuffer(allocate(64 << 20)[:3]) as handle:
            data, [(category, message)] = peer.read_with_few_addresses(handle)
        assert (data, category) == ([bytes(3)] * 2, FallbackWarning)
        assert "ulimit -v" in message
        assert peer.explain(small).startswith(MAPPED)


def test_a_handle_cannot_name_other_memory_than_its_buffers(launch):
    owner = launch("mapped")
    with owner.offer(100) as mine, owner.offer(100, 1) as other:
        (descriptor, name, address), (*theirs, _) = ticket_of(mine), ticket_of(other)
        other.read_into(bytearray(1)).get()
        for ticket in (ticket_of(other), (*theirs, address), (descriptor, name, address - 8)):
            with pytest.raises(FerruleError, match=r"does not hold its buffer|cannot be mapped"):
                with_ticket(mine, ticket).write_from(bytes(8)).get()
        assert (owner.contents(mine), owner.contents(other)) == (pattern(100), pattern(100, 1))


def test_a_mapping_gives_nothing_once_the_buffer_is_dropped(launch):
    memory, peer = allocate(10), launch()
    with RDMABuffer(memory) as handle:
        peer.write(handle, b"before")
    with pytest.raises(TransferError, match="dropped"):
        peer.write(handle, b"after")
    assert (memory[:6], mappings(peer.pid)) == (b"before", ["rw-s"])


def test_a_buffer_keeps_it_and_it_is_freed_though_a_peer_maps_it(launch):
    peer, before = launch(), descriptors()
    sent = pickle.dumps(RDMABuffer(allocated(pattern(1 << 20))))
    [(name, path)] = descriptors() - before
    with path.open("rb") as file, pickle.loads(sent) as handle:
        assert peer.read(handle) == pattern(1 << 20)
        handle.drop().get()
        assert (name, path) not in descriptors()
        assert (os.fstat(file.fileno()).st_blocks, mappings(peer.pid)) == (0, ["rw-s"])


def test_a_peer_never_takes_a_freed_allocation_for_its_successor(launch):
    peer = launch()
    for seed in range(50):
        with RDMABuffer(allocated(pattern(5000, seed))) as handle:
            assert peer.read(handle) == pattern(5000, seed)
    assert len(mappings(peer.pid)) < 10


def test_a_dead_owners_memory_is_unmapped(launch):
    owner, peer = launch("mapped"), launch()
    assert peer.read(owner.offer(100)) == pattern(100)
    owner.signal(signal.SIGKILL)
    wait_until(lambda: not mappings(peer.pid))


@native
def test_a_peers_child_inherits_no_mapping(launch):
    peer = launch()
    with RDMABuffer(allocate(100)) as handle:
        peer.read(handle)
        assert (len(mappings(peer.pid)), peer.mappings_in_a_child()) == (1, 0)


@forks
def test_a_forked_child_shares_it_and_does_not_free_it():
    memory = allocated(b"parent")
    if (child := os.fork()) == 0:
        memory[:1] = b"P"
        del memory
        os._exit(0)
    assert (os.waitpid(child, 0)[1], memory) == (0, b"Parent")


@forks
def test_a_forked_child_keeps_it_after_its_parent_lets_go():
    memory, (freed, tell) = allocated(b"parent"), os.pipe()
    if (child := os.fork()) == 0:
        os.read(freed, 1)
        os._exit(memory != b"parent")
    del memory
    os.write(tell, b"x")
    os.close(freed)
    os.close(tell)
    assert os.waitpid(child, 0)[1] == 0
