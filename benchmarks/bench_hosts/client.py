"""`client.py CASE PYTHON HOST...` runs on the client's host, and prints seconds as JSON."""

import json
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

BEGAN = time.perf_counter()

from ferrule.actor import Actor, endpoint  # noqa: E402
from ferrule.alloc import SSH, RemoteAllocator  # noqa: E402

SIZE = 256 << 20


class Echo(Actor):
    @endpoint
    def echo(self, value: int) -> int:
        return value


def medians(works: dict[str, Callable[[], object]], rounds: int, each: int) -> dict[str, float]:
    """The harness does not reach the hosts. Turns of `each` runs, the first turn left out."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            for _ in range(each):
                start = time.perf_counter()
                work()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seen[each:]) for name, seen in times.items()}


def connect(address: tuple[str, int]) -> socket.socket:
    peer = socket.create_connection(address)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return peer


class Side(Echo):
    @endpoint
    def hold(self) -> tuple[Any, tuple[str, int]]:
        """Offers the same bytes through the store, a buffer and a plain socket."""
        import numpy

        from ferrule import store
        from ferrule.buffer import RDMABuffer

        data = numpy.ones(SIZE, "uint8")
        store.put("data", data).get()
        listener = socket.create_server((os.environ["FERRULE_BUFFER_ADDRESS"], 0))

        def serve() -> None:
            while True:
                with listener.accept()[0] as peer:
                    while request := peer.recv(1):
                        peer.sendall(data.data if request == b"D" else request)

        threading.Thread(target=serve, daemon=True).start()
        return RDMABuffer(data), listener.getsockname()

    @endpoint
    def fetch(self, buffer: Any, address: tuple[str, int]) -> dict[str, float]:
        import numpy

        from ferrule import store

        into = numpy.zeros(SIZE, "uint8")
        with connect(address) as peer:

            def stream() -> None:
                peer.sendall(b"D")
                rest = into.data
                while rest:
                    rest = rest[peer.recv_into(rest) :]

            works: dict[str, Callable[[], object]] = {
                "get": lambda: store.get("data", into).get(),
                "read": lambda: buffer.read_into(into).get(),
                "stream": stream,
            }
            for work in works.values():
                into[:] = 0
                work()
                assert into.all()
            return medians(works, 9, 1)


def traffic(hosts: Any) -> dict[str, float]:
    from ferrule import store

    procs = hosts.spawn_procs()
    store.initialize(mesh=procs.slice(hosts=0)).get()
    sides = procs.spawn("sides", Side)
    holder, reader = sides.slice(hosts=0), sides.slice(hosts=1)
    buffer, address = holder.hold.call_one().get()
    seen: dict[str, float] = reader.fetch.call_one(buffer, address).get()
    with connect(address) as peer:
        works = {
            "call": lambda: holder.echo.call_one(1).get(),
            "ping": lambda: peer.send(b"p") and peer.recv(1),
        }
        return {**seen, **medians(works, 10, 500)}


def launchers() -> int:
    """The proportional memory of this host's ssh processes."""
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "comm").read_text() == "ssh\n":
                total += int((process / "smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return total << 10


def main(case: str, python: str, *names: str) -> dict[str, float]:
    if case == "login":
        start = time.perf_counter()
        logins = [subprocess.Popen(["ssh", name, "true"]) for name in names]
        assert [login.wait() for login in logins] == [0] * len(names)
        return {"start": time.perf_counter() - start}
    hosts = RemoteAllocator(SSH(names, python)).allocate()
    if case == "traffic":
        return traffic(hosts)
    echoes = hosts.spawn_procs().spawn("echoes", Echo)
    assert list(echoes.echo.call(1).get().values()) == [1] * len(names)
    seen = {"start": time.perf_counter() - BEGAN}
    if case == "many":
        seen.update(medians({"call": lambda: echoes.echo.call(1).get()}, 200, 1))
        seen.update(descriptors=len(os.listdir("/proc/self/fd")), launchers=launchers())
        used = time.process_time()
        time.sleep(2.5)
        seen["idle"] = (time.process_time() - used) / 2.5
        start = time.perf_counter()
        hosts.shutdown().get()
        seen["shutdown"] = time.perf_counter() - start
    return seen


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
