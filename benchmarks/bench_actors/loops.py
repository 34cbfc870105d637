"""`floor.py`'s round trip with an asyncio loop at each end: what any awaited call pays asyncio."""

import asyncio
import os
import socket
import sys
from pickle import dumps, loads
from time import perf_counter


async def serve(peer: socket.socket) -> None:
    closed = asyncio.Event()

    def echo() -> None:
        if message := peer.recv(4096):
            peer.send(dumps(loads(message)))
        else:
            closed.set()

    asyncio.get_running_loop().add_reader(peer, echo)
    await closed.wait()


async def awaited(peer: socket.socket, count: int) -> list[float]:
    loop, times = asyncio.get_running_loop(), []
    reply: asyncio.Future[int] = loop.create_future()
    loop.add_reader(peer, lambda: reply.set_result(loads(peer.recv(4096))))
    for number in range(count):
        start = perf_counter()
        reply = loop.create_future()
        peer.send(dumps(number))
        await reply
        times.append(perf_counter() - start)
    return times


ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
if pid := os.fork():
    print("=", pid, flush=True)
    for line in sys.stdin:
        print("=", *asyncio.run(awaited(ours, int(line.split()[1]))), flush=True)
    ours.close()
    os.waitpid(pid, 0)
else:
    ours.close()
    asyncio.run(serve(theirs))
