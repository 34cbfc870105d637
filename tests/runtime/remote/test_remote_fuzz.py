"""Seeded fuzzing of the handshake, the encrypted records and the frames, against a real node.

FUZZ_SECONDS=600 runs each fuzzer for that long (add `--timeout=0`), and FUZZ_SEED picks the first
seed. A failure names its seed.
"""

import os
import random
import select
import socket
import struct
import time
from contextlib import suppress

import pytest
from remote_kit import LONG

from ferrule._native import channel

OPENING, ANSWER, HELLO_RECORD, WELCOME = 120, 73, 71, 0
UNLIMITED = 1 << 40


def fuzz(one_round, rounds):
    first = int(os.environ.get("FUZZ_SEED", 0))
    deadline = time.monotonic() + float(os.environ.get("FUZZ_SECONDS", 0))
    seed = first
    while seed < first + rounds or time.monotonic() < deadline:
        try:
            one_round(random.Random(seed))
        except Exception as error:
            raise AssertionError(f"with FUZZ_SEED={seed}") from error
        seed += 1
    print(f"{seed - first} rounds")


def mutate(generator, original):
    """Bytes that differ from `original` before its end."""
    data = bytearray(original)
    while data[: len(original)] == original:
        for _ in range(generator.choice([1, 1, 2, 8])):
            at, count = generator.randrange(len(data) + 1), generator.choice([1, 2, 4, 8, 40])
            how = generator.randrange(6)
            if how == 0 and at < len(data):
                data[at] ^= 1 << generator.randrange(8)
            elif how == 1:
                data[at : at + count] = generator.choice([b"\0", b"\xff", b"\x7f", b"a"]) * count
            elif how == 2:
                data[at : at + count] = generator.randbytes(count)
            elif how == 3:
                data[at:at] = data[generator.randrange(len(data) + 1) :][:count]
            elif how == 4:
                del data[at : at + count]
            elif how == 5 and generator.random() < 0.3:
                del data[at:]
    return bytes(data)


def send_in_pieces(generator, peer, data):
    with suppress(OSError):
        while data:
            count = generator.choice([1, 7, 64, len(data)])
            peer.sendall(data[:count])
            data = data[count:]
        peer.shutdown(socket.SHUT_WR)


def read(peer, count):
    data = b""
    with suppress(ConnectionError):
        while len(data) < count and (more := peer.recv(count - len(data))):
            data += more
    return data


class Bench:
    """A node that dials itself, through the fuzzer."""

    def __init__(self):
        self.name, self.secret = os.urandom(10).hex(), os.urandom(64)
        self.node = channel.Node(self.name, self.secret, channel.bind(self.name))
        self.inbox = self.node.open_inbox("inbox")
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        self.node.listen(listener.detach())
        self.middle = socket.create_server(("127.0.0.1", 0))

    def connect(self):
        peer = socket.create_connection(self.address, LONG)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return peer

    def intercept(self, payloads):
        """A connection with these messages queued, its socket's far end, and its opening."""
        conn = self.node.connection()
        for payload in payloads:
            conn.post(b"", 0, payload, None, UNLIMITED)
        self.node.dial(conn, self.name, "inbox", self.secret, address=self.middle.getsockname())
        dialer = self.middle.accept()[0]
        dialer.settimeout(LONG)
        return conn, dialer, read(dialer, OPENING)

    def delivered(self, peer):
        """The messages that arrive until the node hangs up on `peer`."""
        messages, ended = [], False
        while True:
            while message := self.inbox.receive(0):
                messages.append(message[1:])
            if ended:
                return messages
            ready = select.poll()
            for source in (peer, self.inbox):
                ready.register(source, select.POLLIN)
            events = dict(ready.poll(LONG * 1000))
            assert events, "the node neither took the bytes nor hung up"
            ended = peer.fileno() in events and not read(peer, 1)

    def relay(self, payloads, change):
        """Passes a whole session on, with `change` applied to all that follows the handshake."""
        conn, dialer, opening = self.intercept(payloads)
        with dialer, self.connect() as peer:
            peer.sendall(opening)
            dialer.sendall(read(peer, ANSWER))
            records = read(dialer, HELLO_RECORD)
            size = read(dialer, 2)
            records += size + read(dialer, int.from_bytes(size, "little"))
            change(peer, records)
            conn.abort("done")
            return opening + records, [message[3] for message in self.delivered(peer)]

    def check(self):
        """An honest session still works. Returns its bytes."""
        honest = random.Random(0)
        wire, got = self.relay([b"plain text"], lambda *pair: send_in_pieces(honest, *pair))
        assert got == [b"plain text"]
        return wire


@pytest.fixture(scope="module")
def bench():
    bench = Bench()
    with bench.middle:
        yield bench
        bench.check()


def test_the_wire_shows_neither_message_nor_key_and_cannot_be_replayed(bench):
    wire = bench.check()
    assert not any(part in wire for part in (b"plain text", bench.secret[:8], bench.secret[-8:]))
    with bench.connect() as peer:
        send_in_pieces(random.Random(0), peer, wire)
        assert bench.delivered(peer) == []


def test_no_changed_opening_is_welcomed(bench):
    wire = bench.check()

    def one_round(generator):
        with bench.connect() as peer:
            changed = mutate(generator, wire[:OPENING])
            if len(changed) >= OPENING:
                changed += wire[OPENING:]
            send_in_pieces(generator, peer, changed)
            answer = read(peer, ANSWER + 1)
            assert answer == b"" or (len(answer) == ANSWER and answer[24] != WELCOME)
            assert bench.delivered(peer) == []

    fuzz(one_round, 400)


def test_no_changed_answer_makes_a_dialer_speak(bench):
    def one_round(generator):
        conn, dialer, opening = bench.intercept([b"secret"])
        with dialer, bench.connect() as peer:
            peer.sendall(opening)
            send_in_pieces(generator, dialer, mutate(generator, read(peer, ANSWER)))
            assert conn.ending().wait(LONG)[0] in (channel.LOST, channel.REFUSED)
            assert read(dialer, 1) == b""

    fuzz(one_round, 150)


def test_no_changed_record_is_delivered(bench):
    def one_round(generator):
        payloads = [generator.randbytes(generator.choice([0, 5, 300])) for _ in range(3)]

        def change(peer, records):
            send_in_pieces(generator, peer, mutate(generator, records))

        assert bench.relay(payloads, change)[1] == []

    fuzz(one_round, 150)


def test_a_hello_of_another_stated_length_is_refused(bench):
    def change(peer, records):
        send_in_pieces(random.Random(0), peer, b"\xff" + records[1:])

    assert bench.relay([b"message"], change)[1] == []


def encode(kind, rank, id, parts):
    sized = b"".join(struct.pack("<Q", len(part)) + part for part in parts)
    return struct.pack("<BIQI", kind, rank, id, len(parts)) + sized


#: Those that may be on the wire.
KINDS = (1, 2, 3, 4, 5, 8)


def decode(data):
    """What the format says: every whole frame, up to the first that is corrupt."""
    frames = []
    while len(data) >= 17:
        kind, rank, id, count = struct.unpack_from("<BIQI", data)
        data, parts = data[17:], []
        while len(parts) < count and len(data) >= 8 + (size := int.from_bytes(data[:8], "little")):
            parts.append(data[8 : 8 + size])
            data = data[8 + size :]
        if len(parts) < count or kind not in KINDS:
            break
        head, payload = [*parts, b"", b""][:2]
        frames.append((id, rank, head, payload, parts[2:], kind))
    return frames


def test_frames_are_decoded_as_the_format_says(bench):
    # Only a member of the job gets as far as frames, and on one host they are in the clear.
    opening = (bench.check()[: OPENING - 48] + bench.secret[32:]).ljust(OPENING, b"\0")
    hello = b"inbox".ljust(53, b"\0")

    def one_round(generator):
        def frame():
            sizes = generator.choices([0, 1, 9, 200], k=generator.randrange(5))
            numbers = generator.choice(KINDS), generator.getrandbits(32), generator.getrandbits(64)
            return encode(*numbers, [generator.randbytes(size) for size in sizes])

        data = b"".join(frame() for _ in range(generator.randint(1, 4)))
        if generator.random() < 0.9:
            data = mutate(generator, data)
        with socket.socket(socket.AF_UNIX) as peer:
            peer.connect(f"\0ferrule/{bench.name}")
            peer.sendall(opening + hello)
            send_in_pieces(generator, peer, data)
            got = [(*m[:4], [bytes(b) for b in m[4] or ()], m[5]) for m in bench.delivered(peer)]
        assert got == decode(data)

    fuzz(one_round, 400)
