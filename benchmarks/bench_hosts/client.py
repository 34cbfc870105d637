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

SIZE, ARGUMENT, PROCS = 256 << 20, 16 << 20, 8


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
    def total(self, data: Any) -> int:
        """Reads every byte."""
        return int(data.sum())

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
            return medians(works, 5, 1)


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


def cpu_of(work: Callable[[], object], repeat: int = 1) -> float:
    """The mean, over all of this process's threads."""
    before = time.process_time()
    for _ in range(repeat):
        work()
    return (time.process_time() - before) / repeat


def many(hosts: Any, call: Callable[[], object]) -> dict[str, float]:
    seen = medians({"call": call}, 50, 1)
    seen["call cpu"] = statistics.median(cpu_of(call, 20) for _ in range(7))
    seen.update(descriptors=len(os.listdir("/proc/self/fd")), launchers=launchers())
    seen["idle cpu"] = cpu_of(lambda: time.sleep(2.5)) / 2.5
    start = time.perf_counter()
    hosts.shutdown().get()
    seen["shutdown"] = time.perf_counter() - start
    return seen


def bytes_sent() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[8]) for line in lines if "eth0:" in line)


def arguments(hosts: Any) -> dict[str, float]:
    import numpy

    data, seen = numpy.ones(ARGUMENT // 8, "int64"), {}
    sides = hosts.spawn_procs({"gpus": PROCS}).spawn("sides", Side)
    singles = [sides.slice(hosts=h, gpus=g).total for h in range(len(hosts)) for g in range(PROCS)]
    works: dict[str, Callable[[], Any]] = {
        "mesh": lambda: list(sides.total.call(data).get().values()),
        "each": lambda: [reply.get() for reply in [one.call_one(data) for one in singles]],
    }

    def copies(work: Callable[[], Any]) -> float:
        before = bytes_sent()
        assert work() == [ARGUMENT // 8] * len(singles)
        return (bytes_sent() - before) / ARGUMENT

    for name, work in works.items():
        seen[f"{name} copies"] = statistics.median(copies(work) for _ in range(3))
    return {**seen, **medians(works, 3, 1)}


def main(case: str, python: str, *names: str) -> dict[str, float]:
    if case == "login":
        start = time.perf_counter()
        logins = [subprocess.Popen(["ssh", name, "true"]) for name in names]
        assert [login.wait() for login in logins] == [0] * len(names)
        return {"start": time.perf_counter() - start}
    before = time.process_time()
    hosts = RemoteAllocator(SSH(names, python)).allocate()
    if case in ("traffic", "arguments"):
        return traffic(hosts) if case == "traffic" else arguments(hosts)
    echoes = hosts.spawn_procs().spawn("echoes", Echo)
    assert list(echoes.echo.call(1).get().values()) == [1] * len(names)
    seen = {"start": time.perf_counter() - BEGAN}
    if case == "many":
        seen["start cpu"] = time.process_time() - before
        seen.update(many(hosts, lambda: echoes.echo.call(1).get()))
    return seen


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
