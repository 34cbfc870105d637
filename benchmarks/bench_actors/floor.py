"""`floor.py PROCS` does what `client.py` does, with nothing but pickle and Unix sockets."""

import os
import sys
from _pickle import dumps, loads
from _socket import AF_UNIX, MSG_WAITALL, SOCK_SEQPACKET, socket, socketpair
from time import perf_counter

LARGE = 64 << 20


def serve(calls: socket, stream: socket) -> None:
    memory = bytearray()
    while message := calls.recv(4096):
        value = loads(message)
        if value is None:
            memory = memory or bytearray(LARGE)
            value = stream.recv_into(memory, LARGE, MSG_WAITALL)
        calls.send(dumps(value))


def start() -> tuple[int, socket, socket]:
    (calls, their_calls), (stream, their_stream) = socketpair(AF_UNIX, SOCK_SEQPACKET), socketpair()
    theirs = their_calls.fileno(), their_stream.fileno()
    actions = [(os.POSIX_SPAWN_DUP2, fd, to) for to, fd in enumerate(theirs)]
    pid = os.posix_spawn(
        sys.executable, [sys.executable, __file__], os.environ, file_actions=actions
    )
    return pid, calls, stream


def round_trip(count: int) -> list[float]:
    times, peer = [], peers[0]
    for number in range(count):
        start = perf_counter()
        peer.send(dumps(number))
        reply = loads(peer.recv(4096))
        times.append(perf_counter() - start)
        assert reply == number
    return times


def pipelined(count: int) -> list[float]:
    times, peer = [], peers[0]
    for _ in range(count * 10):
        start = perf_counter()
        for number in range(200):
            peer.send(dumps(number))
        replies = [loads(peer.recv(4096)) for _ in range(200)]
        times.append((perf_counter() - start) / 200)
        assert replies == list(range(200))
    return times


def fan_out(count: int) -> list[float]:
    times = []
    for number in range(count):
        start = perf_counter()
        message = dumps(number)
        for peer in peers:
            peer.send(message)
        replies = [loads(peer.recv(4096)) for peer in peers]
        times.append(perf_counter() - start)
        assert replies == [number] * len(peers)
    return times


def large(count: int) -> list[float]:
    data, times = b"\1" * LARGE, []
    for _ in range(count):
        start = perf_counter()
        peers[0].send(dumps(None))
        streams[0].sendall(data)
        assert loads(peers[0].recv(4096)) == LARGE
        times.append(perf_counter() - start)
    return times


def death(count: int) -> list[float]:
    times = []
    for rank in range(count):
        start = perf_counter()
        os.kill(pids[rank], 9)
        assert not peers[rank].recv(1)
        times.append(perf_counter() - start)
    return times


if len(sys.argv) == 1:
    serve(socket(fileno=0), socket(fileno=1))
else:
    pids, peers, streams = zip(*(start() for _ in range(int(sys.argv[1]))), strict=True)
    fan_out(1)
    print("=", *pids, flush=True)
    for line in sys.stdin:
        case, runs = line.split()
        print("=", *globals()[case](int(runs)), flush=True)
    for peer in peers:
        peer.close()
    for pid in pids:
        os.waitpid(pid, 0)
