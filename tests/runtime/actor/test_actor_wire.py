"""A proc's socket, spoken to by hand: who is let in, and how frames are read."""

import contextlib
import os
import pickle
import socket
import struct

import pytest
from actor_kit import LONG, Worker, read_proc
from hypothesis import given, settings
from hypothesis import strategies as st

import ferrule
from ferrule._messaging import job

REQUEST, REPLY, BYE = 1, 2, 4
NOBODY = 65534


@pytest.fixture(scope="module")
def worker(proc):
    mesh = proc.spawn("worker", Worker)
    mesh.initialized.get(LONG)
    yield mesh
    mesh.stop().get(LONG)


def greeting(worker, proof=None, version=ferrule.__version__):
    (link,) = worker._links()
    banner = f"ferrule\0{version}".encode()
    names = link.address.node.encode(), link.inbox.encode()
    return struct.pack("24s48s48s48s5x", banner, names[0], proof or job().secret[32:], names[1])


def request(id, endpoint, *args):
    parts = pickle.dumps((endpoint, None, None)), pickle.dumps((args, {}))
    body = b"".join(struct.pack("<Q", len(part)) + part for part in parts)
    return struct.pack("<BIQI", REQUEST, 0, id, len(parts)) + body


def address(worker):
    return f"\0ferrule/{worker._links()[0].address.node}"


@contextlib.contextmanager
def connect(worker):
    with socket.socket(socket.AF_UNIX) as peer, peer.makefile("rb") as file:
        peer.connect(address(worker))
        peer.settimeout(LONG)
        yield peer, file


def read_frame(file):
    kind, _, id, count = struct.unpack("<BIQI", file.read(17))
    parts = [file.read(*struct.unpack("<Q", file.read(8))) for _ in range(count)]
    return kind, id, parts[1]


class MakesFolder:
    """Shows whether it was unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@settings(max_examples=40)
@given(st.lists(st.integers(0, 70_000), min_size=1, max_size=4), st.lists(st.integers(1, 200)))
def test_frames_may_be_cut_anywhere(worker, sizes, cuts):
    stream = greeting(worker) + b"".join(
        request(id, "run", len, bytes(size)) for id, size in enumerate(sizes, 1)
    )
    with connect(worker) as (peer, file):
        for cut in [*cuts, len(stream)]:
            peer.sendall(stream[:cut])
            stream = stream[cut:]
        replies = [read_frame(file) for _ in sizes]
    assert [(kind, id, pickle.loads(body)) for kind, id, body in replies] == [
        (REPLY, id, size) for id, size in enumerate(sizes, 1)
    ]


@settings(max_examples=40)
@given(st.booleans(), st.binary(max_size=300), st.integers(0, 60))
def test_garbage_and_half_frames_cost_only_their_connection(worker, greets, garbage, cut):
    for tail in (b"\xff" + garbage, request(1, "note", "half")[:cut]):
        with connect(worker) as (peer, _):
            peer.sendall(greeting(worker) * greets + tail)
    assert worker.notes.call_one().get(LONG) == []


@pytest.mark.parametrize(
    ("difference", "words"),
    [({"proof": b"guess"}, b"another job"), ({"version": "0.0.0"}, b"use one version")],
)
def test_nothing_is_unpickled_for_a_peer_outside_the_job(worker, tmp_path, difference, words):
    with connect(worker) as (peer, file):
        peer.sendall(
            greeting(worker, **difference) + request(1, "echo", MakesFolder(tmp_path / "x"))
        )
        kind, _, reason = read_frame(file)
    assert kind == BYE
    assert words in reason
    worker.add.call_one().get(LONG)
    assert not (tmp_path / "x").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_another_user_cannot_send_even_with_the_key(worker, tmp_path, programs):
    def send_as(uid):
        message = greeting(worker) + request(1, "echo", MakesFolder(tmp_path / str(uid)))
        out, _ = programs.run(f"""
            import socket
            peer = socket.socket(socket.AF_UNIX)
            os.setuid({uid})
            peer.connect({address(worker)!r})
            try:
                peer.sendall({message!r})
                print(list(peer.recv(1)))
            except ConnectionError:
                print([])
        """)
        worker.add.call_one().get(LONG)
        return out.strip(), (tmp_path / str(uid)).exists()

    assert send_as(0) == (f"[{REPLY}]", True)
    assert send_as(NOBODY) == ("[]", False)


def test_the_key_is_in_no_command_line_or_environment(worker):
    secret = job().secret
    for pid in worker.run.call_one(lambda: (os.getpid(), os.getppid())).get(LONG):
        public = read_proc(pid, "cmdline") + read_proc(pid, "environ")
        assert b"_boot" in public
        assert not any(form in public for form in (secret[32:], secret[32:].hex().encode()))
