"""The process whose memory is read: it serves buffers until its input ends."""

import ctypes
import mmap
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import ferrule
from ferrule.buffer import RDMABuffer, TCPBuffer, allocate


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def touched(size: int, byte: int) -> memoryview:
    memory = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    ctypes.memset(address_of(memory), byte, size)
    return memory


def peak_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def reset_peak(pid: int) -> float:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak_mib(pid)


class Owner:
    buffers: dict[str, RDMABuffer]

    def __init__(self, size: int, *, allocated: bool = False) -> None:
        """`allocated` takes the memory from `buffer.allocate`."""
        command = [sys.executable, __file__, str(size), *["allocated"] * allocated]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdout is not None
        self.buffers = pickle.load(self._process.stdout)
        self.pid = self._process.pid

    def __enter__(self) -> "Owner":
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.communicate()


def _serve(size: int, allocated: bool) -> None:
    memory = allocate(size) if allocated else touched(size, 0)
    ctypes.memset(address_of(memory), 1, size)
    buffers = {"local": RDMABuffer(memory, "local"), "tcp": TCPBuffer(memory)}
    ferrule.configure(tcp_encrypt=True)
    buffers["curve"] = TCPBuffer(memory)
    os.write(sys.stdout.fileno(), pickle.dumps(buffers))
    sys.stdin.read()


if __name__ == "__main__":
    _serve(int(sys.argv[1]), "allocated" in sys.argv[2:])
