"""Addresses, encryption, streams, and what the owner does with requests that are not its own."""

import contextlib
import os
import random
import select
import signal
import socket
import struct
import threading
import zlib
from pathlib import Path

import pytest
from buffer_peers import PATIENCE, container, endless, is_pinned, pattern, wait_until

from ferrule import FerruleError
from ferrule._native import _testing
from ferrule.buffer import (
    BufferDroppedError,
    OwnerLostError,
    TCPBuffer,
    TransferError,
    TransferTimeoutError,
    UnavailableError,
)


def _endpoint(handle):
    host, _, port = handle._target.peer.owner.address.rpartition(":")
    return host.strip("[]"), int(port)


def _altered(handle, *, address=None, server_key=None, key=None):
    owner, (_, region, *rest) = handle._target.peer.info, handle.__getstate__()
    owner = owner._replace(
        address=address or owner.address,
        server_key=owner.server_key if server_key is None else server_key or None,
    )
    altered = TCPBuffer.__new__(TCPBuffer)
    altered.__setstate__((owner, (key or region[0], *region[1:]), *rest))
    return altered


def _sockets(port, state):
    """The local IPv4 addresses, in the kernel's hex, of sockets with that port and state."""
    with open("/proc/net/tcp") as table:
        rows = [line.split() for line in table]
    return [row[1][:8] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == state]


def test_it_listens_on_loopback_alone_by_default():
    with TCPBuffer(b"x") as handle:
        assert _sockets(_endpoint(handle)[1], "0A") == ["0100007F"]


@pytest.mark.parametrize(
    ("address", "carried"),
    [("127.0.0.2", "127.0.0.2"), ("localhost", "127.0.0.1"), ("[::1]", "::1")],
)
def test_the_setting_names_the_address(launch, address, carried):
    if ":" in carried:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this host has no IPv6 loopback")
    owner = launch("tcp")
    earlier = owner.offer(10)
    owner.configure(buffer_address=address)
    handle, reader = owner.offer(100_000), launch()
    assert _endpoint(handle)[0] == carried
    assert (reader.read(handle), reader.read(earlier)) == (pattern(100_000), pattern(10))


@pytest.mark.parametrize("address", ["0.0.0.0", "::"])
def test_a_wildcard_address_is_refused_by_name(configure, address):
    configure(buffer_address=address)
    with pytest.raises(FerruleError, match="FERRULE_BUFFER_ADDRESS"):
        TCPBuffer(b"x")


def test_an_address_that_the_host_lacks_is_refused_by_name(launch):
    owner = launch("tcp", wrapper=container("--net"))
    # In a new network namespace loopback is down, and has no IPv6 address.
    owner.configure(buffer_address="::1")
    with pytest.raises(UnavailableError, match="FERRULE_BUFFER_ADDRESS"):
        owner.offer(1)


def test_a_large_transfer_uses_several_connections(launch, configure):
    configure(tcp_streams=2)
    owner = launch("tcp")
    # Enough for two streams, which LARGE is not on an emulated machine.
    size = (19 << 20) + 13
    handle, memory = owner.offer(size), bytearray(size)
    handle.read_into(memory).get()
    handle.write_from(pattern(size, 1)).get()
    assert len(_sockets(_endpoint(handle)[1], "01")) == 2
    assert (memory == pattern(size), owner.checksum(handle)) == (True, zlib.crc32(pattern(size, 1)))


def _thread_names(pid):
    return [comm.read_text().strip() for comm in Path(f"/proc/{pid}/task").glob("*/comm")]


def test_libzmq_starts_only_for_several_streams_and_works_with_a_plain_owner(launch):
    owner, reader = launch("tcp"), launch()
    handle = owner.offer(16 << 20)
    for streams in (1, 2):
        reader.configure(tcp_streams=streams)
        reader.write(handle, pattern(16 << 20, streams))
        assert reader.read(handle) == owner.contents(handle) == pattern(16 << 20, streams)
        started = ["ZMQbg" in "".join(_thread_names(peer.pid)) for peer in (owner, reader)]
        assert started == [False, streams == 2]


def test_many_transfers_share_a_few_connections(launch):
    handle = launch("tcp").offer(100_000)
    for future in [handle.read_into(bytearray(100_000)) for _ in range(100)]:
        future.get()
    assert 1 <= len(_sockets(_endpoint(handle)[1], "01")) <= 5


@contextlib.contextmanager
def _tapped(handle):
    """The handle by way of a relay for one connection, and all that passes through it."""
    seen, (stop, stopper) = bytearray(), socket.socketpair()

    def relay():
        with listener.accept()[0] as near, socket.create_connection(_endpoint(handle)) as far:
            while (ready := select.select([stop, near, far], [], [])[0][0]) is not stop:
                seen.extend(data := ready.recv(1 << 16))
                (far if ready is near else near).sendall(data)

    with stop, stopper, socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        yield _altered(handle, address=f"127.0.0.1:{listener.getsockname()[1]}"), seen
        stopper.send(b"x")
        thread.join()


@contextlib.contextmanager
def _severing(handle, *allowances):
    """The handle by way of a relay that closes each connection after its allowance of bytes."""

    def relay():
        for left in allowances:
            with listener.accept()[0] as near, socket.create_connection(_endpoint(handle)) as far:
                while left > 0:
                    ready = select.select([stop, near, far], [], [])[0][0]
                    if ready is stop:
                        return
                    data = ready.recv(min(left, 1 << 16))
                    (far if ready is near else near).sendall(data)
                    left -= len(data) or left

    stop, stopper = socket.socketpair()
    with stop, stopper, socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        yield _altered(handle, address=f"127.0.0.1:{listener.getsockname()[1]}")
        stopper.send(b"x")
        thread.join()


@pytest.mark.parametrize("write", [False, True])
@pytest.mark.parametrize("size", [20_000, 3 << 20])
def test_a_severed_connection_is_not_a_lost_owner(write, size):
    source, target = bytearray(pattern(size)), bytearray(size)
    with (
        TCPBuffer(target if write else source) as handle,
        _severing(handle, size // 2, 1 << 40) as relayed,
    ):
        # With a connection at hand, a small transfer starts on the caller's thread.
        relayed.read_into(bytearray(1)).get()
        (relayed.write_from(source) if write else relayed.read_into(target)).get()
    assert target == source


def test_a_transfer_is_repeated_only_once():
    with (
        TCPBuffer(bytes(20_000)) as handle,
        _severing(handle, 10_000, 10_000) as relayed,
        pytest.raises(OwnerLostError, match="connection was closed"),
    ):
        relayed.read_into(bytearray(20_000)).get()


@pytest.mark.parametrize(("kind", "needed"), [("tcp", 1), ("curve", 3)])
def test_too_few_descriptors_give_an_error_that_passes(launch, kind, needed):
    """With one more at each attempt, every step of starting and of connecting runs short."""
    reader = launch()
    for _ in ("starting", "connecting"):
        handle = launch(kind).offer(1)
        for spare in range(40):
            try:
                assert reader.read_with_spare_descriptors(handle, spare) == pattern(1)
                break
            except TransferError as error:
                assert "ulimit -n" in str(error)
        assert needed <= spare < 39


@pytest.mark.parametrize("kind", ["tcp", "curve"])
def test_idle_connections_leave_descriptors_for_the_program(launch, kind):
    owner, reader = launch(kind), launch()
    reader.limit_descriptors(100)
    for host in range(1, 41):
        owner.configure(buffer_address=f"127.0.0.{host}")
        assert reader.read(owner.offer(10)) == pattern(10)
    wait_until(lambda: reader.resources()[0] < 50)


@pytest.mark.slow
def test_what_is_kept_for_an_owner_goes_once_it_is_unused(launch, tracing):
    owner, reader = launch(), launch()
    handle = owner.offer(100)
    reader.read(handle)
    reader.drop(handle)
    descriptors, threads = reader.resources()[0], reader.threads()
    # A lease table and a connection; the threads that move and that tidy.
    wait_until(lambda: reader.resources()[0] <= descriptors - 2 and reader.threads() <= threads - 2)
    assert reader.read(owner.offer(100)) == pattern(100)


@pytest.mark.parametrize("encrypt", [False, True])
def test_curve_hides_the_bytes_and_the_capability(configure, encrypt):
    configure(tcp_encrypt=encrypt)
    secret, memory = b"the weights of the model", bytearray(24)
    with TCPBuffer(secret) as handle, _tapped(handle) as (tapped, seen):
        tapped.read_into(memory).get()
    assert memory == secret
    assert (secret in seen, handle._target.region.key.to_bytes(16, "little") in seen) == (
        not encrypt,
    ) * 2


def test_an_encrypting_owner_serves_nobody_in_the_clear_or_under_another_key(launch):
    handle, other = launch("curve").offer(10), launch("curve").offer(10)
    memory = bytearray(10)
    for server_key in ("", other._target.peer.info.server_key):
        with pytest.raises(OwnerLostError):
            _altered(handle, server_key=server_key).read_into(memory).get()
    assert memory == bytes(10)


def test_a_reader_that_requires_encryption_refuses_an_owner_without(launch, configure):
    handle = launch("tcp").offer(10)
    configure(tcp_encrypt=True)
    with pytest.raises(UnavailableError, match="in the clear"):
        handle.write_from(bytes(10)).get()


def test_capabilities_are_random_and_every_bit_counts():
    handles = [TCPBuffer(b"x") for _ in range(64)]
    keys = [handle._target.region.key for handle in handles]
    assert all({key >> bit & 1 for key in keys} == {0, 1} for bit in range(1, 128))
    for bit in range(128):
        guess = _altered(handles[0], key=keys[0] ^ 1 << bit)
        with pytest.raises(BufferDroppedError):
            guess.read_into(bytearray(1)).get()
        guess.drop().get()
    handles[0].read_into(bytearray(1)).get()
    assert f"{keys[0]:x}" not in repr(handles[0]) and str(keys[0]) not in repr(handles[0])
    for handle in handles:
        handle.drop().get()


class Dealer:
    """Just enough of ZMTP 3.0 to send the test's own owner any request."""

    def __init__(self, handle):
        self.key = handle._target.region.key.to_bytes(16, "little")
        self.socket = socket.socket()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(_endpoint(handle))
        self.input = self.socket.makefile("rb")
        self.socket.sendall((b"\xff" + bytes(8) + b"\x7f\3\0NULL").ljust(64, b"\0"))
        self.input.read(64)
        self._send(4, b"\5READY\x0bSocket-Type\0\0\0\6DEALER")
        self._receive()

    def _send(self, flags, body):
        self.socket.sendall(struct.pack(">BQ", flags | 2, len(body)) + body)

    def _receive(self):
        size = self.input.read(8 if self.input.read(1)[0] & 2 else 1)
        return self.input.read(int.from_bytes(size, "big"))

    def header(self, write, offset, size, start=0, count=None, version=1):
        numbers = struct.pack("<4Q", start, size if count is None else count, offset, size)
        return struct.pack("<BQBBB", version, 7, 0, write, 0) + self.key + numbers

    def send(self, header, payload=b""):
        self._send(1, header)
        self._send(0, payload)

    def ask(self, header, payload=b""):
        self.send(header, payload)
        return self._receive(), self._receive()

    def close(self):
        self.input.close()
        self.socket.close()


def test_the_owner_checks_every_request(launch):
    owner = launch("tcp")
    handle = owner.offer(100, margin=50)
    with contextlib.closing(Dealer(handle)) as dealer:
        assert dealer.ask(dealer.header(False, 10, 5)) == (b"", pattern(100)[10:15])
        for header, payload, complaint in [
            (dealer.header(False, 96, 5), b"", b"outside"),
            (dealer.header(True, 2**64 - 1, 2), b"xx", b"outside"),
            (dealer.header(True, 0, 100, start=99, count=2), b"xx", b"malformed"),
            (dealer.header(True, 0, 4), b"x" * 200, b"malformed"),
            (dealer.header(True, 0, 4) + dealer.header(True, 99, 4)[10:], b"x" * 8, b"outside"),
            (dealer.header(False, 0, 4, version=9), b"", b"same version"),
            (b"", b"", b"malformed"),
        ]:
            status, reply = dealer.ask(header, payload)
            assert (complaint in status, reply) == (True, b""), status
        assert owner.contents(handle) == bytes(50) + pattern(100) + bytes(50)
        rng = random.Random(0)
        for _ in range(300):
            header = bytearray(dealer.header(True, 20, 4))
            header[rng.randrange(10, len(header))] = rng.randrange(256)
            assert b"bug" not in dealer.ask(header, b"\xff" * 4)[0]
    contents = owner.contents(handle)
    assert contents[:50] == contents[150:] == bytes(50)


def test_noise_and_oversized_frames_do_not_stop_the_owner(launch):
    handle = launch("tcp").offer(100)
    for seed in range(20):
        with socket.create_connection(_endpoint(handle)) as noise:
            noise.sendall(pattern(500, seed))
    with contextlib.closing(Dealer(handle)) as dealer:
        dealer.socket.sendall(struct.pack(">BQ", 2, 1 << 40))
        assert dealer.input.read() == b""
    memory = bytearray(100)
    handle.read_into(memory).get()
    assert memory == pattern(100)


def test_a_reader_that_stops_reading_makes_the_drop_time_out():
    memory = bytearray(1 << 20)
    handle = TCPBuffer(memory)
    with contextlib.closing(Dealer(handle)) as dealer:
        for _ in range(64):
            dealer.send(dealer.header(False, 0, len(memory)))
        # Requests are served in order, so once this one has landed the replies are queued.
        dealer.send(dealer.header(True, 0, 1), b"\1")
        wait_until(lambda: memory[0] == 1)
        with pytest.raises(TransferTimeoutError, match="still held"):
            handle.drop(timeout=0.2).get()
        assert is_pinned(memory)
    handle.drop().get()
    assert not is_pinned(memory)


@pytest.mark.parametrize("ending", ["drop", "abandon"])
def test_a_write_that_stalls_halfway_delays_nobody_and_can_be_cut_off(ending):
    half, memory = 100_000, bytearray(200_000)
    with (
        TCPBuffer(memory) as handle,
        contextlib.closing(Dealer(handle)) as writer,
        contextlib.closing(Dealer(handle)) as other,
    ):
        writer._send(1, writer.header(True, 0, 2 * half))
        writer.socket.sendall(struct.pack(">BQ", 2, 2 * half) + b"\1" * half)
        wait_until(lambda: memory[half - 1] == 1)
        assert other.ask(other.header(False, half - 1, 2)) == (b"", b"\1\0")
        if ending == "drop":
            handle.drop().get()
        else:
            assert other.ask(struct.pack("<BQBQ", 1, 8, 3, 7)) == (b"", b"")
        writer.socket.sendall(b"\1" * half)
        assert (b"dropped" in writer._receive()) == (ending == "drop")
        assert memory == b"\1" * half + bytes(half)


def test_a_large_write_is_checked_before_any_of_it_lands(launch):
    owner, size = launch("tcp"), 100_000
    for readonly, offset, sent, complaint in [
        (True, 0, size, b"read-only"),
        (False, 1, size, b"outside"),
        (False, 0, size + 1, b"malformed"),
    ]:
        handle = owner.offer(size, margin=50, readonly=readonly)
        with contextlib.closing(Dealer(handle)) as dealer:
            assert complaint in dealer.ask(dealer.header(True, offset, size), b"\1" * sent)[0]
        assert owner.contents(handle) == bytes(50) + pattern(size) + bytes(50)


def test_a_reader_that_asks_far_ahead_gets_every_reply_in_order(launch):
    handle, size, count = launch("tcp").offer(100_000), 30_000, 500
    expected = pattern(100_000)
    with contextlib.closing(Dealer(handle)) as dealer:
        dealer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        for offset in range(count):
            dealer.send(dealer.header(False, offset, size))
        handle.read_into(bytearray(1)).get()
        for offset in range(count):
            assert (dealer._receive(), dealer._receive()) == (b"", expected[offset:][:size])


def test_an_owner_that_runs_out_of_descriptors_serves_again_once_it_has_some(launch):
    owner = launch("tcp")
    handle = owner.offer(10)
    owner.limit_descriptors(64)
    with contextlib.ExitStack() as crowd:
        for _ in range(64):
            crowd.enter_context(socket.create_connection(_endpoint(handle)))
        with pytest.raises(TransferTimeoutError):
            handle.read_into(bytearray(10), timeout=0.1).get()
    handle.read_into(memory := bytearray(10)).get()
    assert memory == pattern(10)


def test_a_broken_connection_to_a_live_owner_is_replaced(launch):
    owner = launch("tcp")
    handle = owner.offer(1 << 20)
    owner.signal(signal.SIGSTOP)
    with pytest.raises(TransferTimeoutError):
        handle.read_into(bytearray(10), timeout=0.05).get()
    owner.signal(signal.SIGCONT)
    memory = bytearray(10)
    handle.read_into(memory, 500).get()
    assert memory == pattern(1 << 20)[500:510]


@pytest.mark.slow
def test_an_owner_that_takes_no_data_for_the_peer_timeout_is_lost(launch, configure):
    configure(tcp_peer_timeout=1)
    owner = launch("tcp")
    handle = owner.offer(1 << 20)
    handle.read_into(bytearray(1)).get()
    owner.signal(signal.SIGSTOP)
    with pytest.raises(OwnerLostError):
        endless(handle, bytearray(1 << 20), True).submit(PATIENCE).get()


@pytest.mark.slow
def test_a_host_that_falls_silent_is_lost(launch):
    owner = launch("tcp", wrapper=container("--net"))
    as_user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
    reader = launch(wrapper=["nsenter", f"--target={owner.pid}", "--net", *as_user])
    outside = os.readlink("/proc/self/ns/net")
    owner.set_loopback(True, outside)
    reader.configure(tcp_peer_timeout=2)
    handle = owner.offer(100)
    assert reader.read(handle) == pattern(100)
    owner.signal(signal.SIGSTOP)
    reader.begin_read(handle)
    reader.set_loopback(False, outside)
    with pytest.raises(OwnerLostError):
        reader.end_read()


def test_no_descriptor_survives_exec(launch):
    owner = launch("tcp")
    owner.read(owner.offer(1))
    assert owner.inheritable() == []


def test_a_cpp_exception_in_libzmq_becomes_a_python_exception():
    with pytest.raises(TransferError, match=r"C\+\+ exception in libzmq"):
        _testing.provoke_cpp_exception()
    with TCPBuffer(b"x") as handle:
        handle.read_into(bytearray(1)).get()
