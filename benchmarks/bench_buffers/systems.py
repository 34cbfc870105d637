"""Ferrule, NIXL, Mooncake and the floors, behind one interface.

In the owner, `offer` opens the memory to the reader. In the reader, `transfers` gives a blocking
read and a blocking write of the first `len(memory)` bytes, with all set-up done beforehand.
"""

import ctypes
import os
import socket
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from benchmarks.bench_buffers.owner import address_of
from ferrule.buffer import RDMABuffer

Transfers = dict[str, Callable[[], object]]


class System(Protocol):
    def offer(self, memory: memoryview) -> Any: ...
    def connect(self, offer: Any, memory: memoryview) -> None: ...
    def transfers(self, memory: memoryview) -> Transfers: ...


class Ferrule:
    def __init__(self, backend: str) -> None:
        self.backend = backend

    def offer(self, memory: memoryview) -> RDMABuffer:
        return RDMABuffer(memory, None if self.backend == "local" else self.backend)

    def connect(self, offer: RDMABuffer, memory: memoryview) -> None:
        if offer.backend != self.backend:
            raise RuntimeError(f"Ferrule does not use {self.backend} here:\n{offer.explain()}")
        self.buffer = offer

    def transfers(self, memory: memoryview) -> Transfers:
        buffer = self.buffer
        return {
            "read": lambda: buffer.read_into(memory).get(),
            "write": lambda: buffer.write_from(memory).get(),
        }


class Nixl:
    """The owner has a progress thread. The reader polls, and posts one prepared request again."""

    def _start(self, name: str, memory: memoryview, progress_thread: bool) -> None:
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=progress_thread))
        self.agent.register_memory([(address_of(memory), len(memory), 0, "")], "DRAM")

    def offer(self, memory: memoryview) -> tuple[bytes, int]:
        self._start("owner", memory, progress_thread=True)
        return self.agent.get_agent_metadata(), address_of(memory)

    def connect(self, offer: tuple[bytes, int], memory: memoryview) -> None:
        self._start("reader", memory, progress_thread=False)
        metadata, self.address = offer
        self.owner = self.agent.add_remote_agent(metadata)

    def transfers(self, memory: memoryview) -> Transfers:
        agent = self.agent
        here, there = (
            agent.get_xfer_descs([(address, len(memory), 0)], "DRAM")
            for address in (address_of(memory), self.address)
        )

        def move(request: object) -> None:
            state = agent.transfer(request)
            while state == "PROC":
                state = agent.check_xfer_state(request)
            if state != "DONE":
                raise RuntimeError("NIXL's transfer failed")

        return {
            way: partial(move, agent.initialize_xfer(way.upper(), here, there, self.owner))
            for way in ("read", "write")
        }


class Mooncake:
    def _start(self, memory: memoryview) -> None:
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        if self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""):
            raise RuntimeError("Mooncake did not start")
        if self.engine.register_memory(address_of(memory), len(memory)):
            raise RuntimeError("Mooncake did not register the memory")

    def offer(self, memory: memoryview) -> tuple[str, int]:
        self._start(memory)
        return f"127.0.0.1:{self.engine.get_rpc_port()}", address_of(memory)

    def connect(self, offer: tuple[str, int], memory: memoryview) -> None:
        self._start(memory)
        self.owner, self.address = offer

    def transfers(self, memory: memoryview) -> Transfers:
        arguments = self.owner, address_of(memory), self.address, len(memory)

        def move(call: Callable[..., int]) -> None:
            if call(*arguments):
                raise RuntimeError("Mooncake's transfer failed")

        return {
            "read": partial(move, self.engine.transfer_sync_read),
            "write": partial(move, self.engine.transfer_sync_write),
        }


class ProcessVm:
    """One call of `process_vm_readv` or `process_vm_writev`."""

    def offer(self, memory: memoryview) -> tuple[int, int]:
        return os.getpid(), address_of(memory)

    def connect(self, offer: tuple[int, int], memory: memoryview) -> None:
        self.pid, self.address = offer

    def transfers(self, memory: memoryview) -> Transfers:
        libc = ctypes.CDLL(None, use_errno=True)
        libc.process_vm_readv.restype = libc.process_vm_writev.restype = ctypes.c_ssize_t
        here = (ctypes.c_size_t * 2)(address_of(memory), len(memory))
        there = (ctypes.c_size_t * 2)(self.address, len(memory))
        one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)

        def move(call: Callable[..., int]) -> None:
            if call(self.pid, here, one, there, one, flags) != len(memory):
                raise OSError(ctypes.get_errno(), "the kernel did not copy it all")

        return {
            "read": partial(move, libc.process_vm_readv),
            "write": partial(move, libc.process_vm_writev),
        }


class RawTcp:
    """Blocking sockets. A request is a size, which is negative for a write."""

    def offer(self, memory: memoryview) -> int:
        listener = socket.create_server(("127.0.0.1", 0))

        def serve() -> None:
            stream = listener.accept()[0]
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while request := stream.recv(8, socket.MSG_WAITALL):
                if (size := int.from_bytes(request, "little", signed=True)) > 0:
                    stream.sendall(memory[:size])
                else:
                    _receive(stream, memory[:-size])
                    stream.sendall(b"\0")

        threading.Thread(target=serve, daemon=True).start()
        return int(listener.getsockname()[1])

    def connect(self, offer: int, memory: memoryview) -> None:
        self.stream = socket.create_connection(("127.0.0.1", offer))
        self.stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def transfers(self, memory: memoryview) -> Transfers:
        stream = self.stream

        def read() -> None:
            stream.sendall(len(memory).to_bytes(8, "little"))
            _receive(stream, memory)

        def write() -> None:
            stream.sendall((-len(memory)).to_bytes(8, "little", signed=True), socket.MSG_MORE)
            stream.sendall(memory)
            stream.recv(1)

        return {"read": read, "write": write}


def _receive(stream: socket.socket, into: memoryview) -> None:
    done = 0
    while done < len(into):
        if not (count := stream.recv_into(into[done:])):
            raise ConnectionError("the other end has closed")
        done += count


SYSTEMS: dict[str, Callable[[], System]] = {
    "local": partial(Ferrule, "local"),
    "tcp": partial(Ferrule, "tcp"),
    "NIXL": Nixl,
    "Mooncake": Mooncake,
    "process_vm": ProcessVm,
    "raw TCP": RawTcp,
}
