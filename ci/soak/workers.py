"""The actors. Each checks every value that it reads."""

import os
import random
import resource
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ci.soak import stored, usage
from ci.soak.values import HANG_TIMEOUT, Quarantine, Words, WrongValueError, check, words
from ferrule import buffer, store
from ferrule._messaging import PING, control_of
from ferrule.actor import Actor, HostMesh, endpoint
from ferrule.buffer import BufferDroppedError, RDMAAction, RDMABuffer, TransferTimeoutError

_MARGIN = 16


class Echo(Actor):
    """It calls nobody, so workers can call one another's with no deadlock."""

    def __init__(self) -> None:
        usage.unmap_what_is_freed()
        self._counted: dict[int, list[int]] = {}
        self._hoard: list[int] = []

    @endpoint
    def pid(self) -> int:
        return os.getpid()

    @endpoint
    def use_up_descriptors(self) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with suppress(OSError):
            while True:
                self._hoard.append(os.open(os.devnull, os.O_RDONLY))

    @endpoint
    def free_descriptors(self) -> None:
        while self._hoard:
            os.close(self._hoard.pop())

    @endpoint
    def limit_memory(self, spare: int) -> None:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + spare, used + spare))
        # Larger than any stack that libc has kept from an earlier thread.
        threading.stack_size(64 << 20)

    @endpoint
    def trim(self) -> usage.Allocated:
        return usage.give_back_memory()

    @endpoint
    def echo(self, tag: int, value: Words) -> Words:
        check("an argument", value, words(tag, len(value)))
        return words(tag + 1, len(value))

    @endpoint
    def count(self, driver: int, tag: int) -> None:
        self._counted.setdefault(driver, []).append(tag)

    @endpoint
    def counted(self, driver: int) -> list[int]:
        return self._counted.pop(driver, [])


def exchange(echo: Any, driver: int, tag: int, count: int) -> None:
    """Messages must arrive whole, once each, and in order."""
    sent = list(range(tag, tag + 20))
    for number in sent:
        echo.count.broadcast(driver, number)
    reply, counted = echo.echo.call_one(tag, words(tag, count)), echo.counted.call_one(driver)
    check("a result", reply.get(HANG_TIMEOUT), words(tag + 1, count))
    # A sender that was killed may have left some of its own.
    if (seen := [number for number in counted.get(HANG_TIMEOUT) if number in sent]) != sent:
        raise WrongValueError(f"messages {sent} arrived as {seen}")


def open_watchdog_links(hosts: HostMesh) -> None:
    """The first slow answer of an agent, whenever it comes, opens a link that then stays."""
    for host in hosts._members:
        control_of(host.address, "The agent").ask(PING).get(HANG_TIMEOUT)


class Worker(Actor):
    def __init__(self) -> None:
        self._offers: dict[int, tuple[RDMABuffer, Words]] = {}
        self._quarantine = Quarantine()

    @endpoint
    def exchange(self, echo: Any, driver: int, tag: int, count: int) -> None:
        exchange(echo, driver, tag, count)

    @endpoint
    def open_watchdog_links(self, hosts: HostMesh) -> None:
        open_watchdog_links(hosts)

    @endpoint
    def offer(self, driver: int, tag: int, count: int, backend: str | None) -> RDMABuffer:
        self._retire(driver, None)
        memory = np.zeros(count + 2 * _MARGIN, np.uint32)
        memory[_MARGIN:-_MARGIN] = words(tag, count)
        self._offers[driver] = RDMABuffer(memory[_MARGIN:-_MARGIN], backend), memory
        return self._offers[driver][0]

    @endpoint
    def retire(self, driver: int, tag: int | None) -> None:
        """Drops the driver's buffer, which must hold `tag` if that is known."""
        self._retire(driver, tag)

    def _retire(self, driver: int, tag: int | None) -> None:
        if driver not in self._offers:
            return
        handle, memory = self._offers.pop(driver)
        handle.drop(HANG_TIMEOUT).get()
        inner = memory[_MARGIN:-_MARGIN]
        if tag is not None:
            check("a buffer that was written", inner, words(tag, len(inner)))
        margins = np.concatenate([memory[:_MARGIN], memory[-_MARGIN:]])
        check("the memory around a buffer", margins, np.zeros_like(margins))
        self._quarantine.admit("the memory of a dropped buffer", memory)

    @endpoint
    def pull(self, handle: RDMABuffer, tag: int, timeout: float) -> str:
        """Reads all of it, a strided block, or many ranges. Gives the backend, or "timeout"."""
        rng, whole = random.Random(tag), words(tag, handle.size() // 4)
        action, way = RDMAAction(), rng.choice(["whole", "whole", "block", "ranges"])
        if way == "block":
            pitch = rng.randint(1, min(len(whole), 5000))
            first = rng.randrange(pitch)
            expected = whole[: len(whole) // pitch * pitch].reshape(-1, pitch)[:, first:]
            memory = np.zeros(expected.shape, np.uint32, rng.choice(["C", "F"]))
            action.read_remote(memory, handle, first * 4, expected.shape, expected.strides, 4)
        else:
            expected, memory = whole, np.zeros_like(whole)
            cuts = sorted(rng.randint(0, len(whole)) for _ in range(50 if way == "ranges" else 0))
            for start, end in zip([0, *cuts], [*cuts, len(whole)], strict=True):
                action.read_remote(memory[start:end], handle, start * 4)
        try:
            action.submit(timeout).get()
            check(f"a read ({way}, over {action.backends})", memory, expected)
        except TransferTimeoutError:
            if timeout == HANG_TIMEOUT:
                raise
            return "timeout"
        finally:
            self._quarantine.admit("the dst of a read that had ended", memory)
        return action.backends.pop()

    @endpoint
    def push(self, handle: RDMABuffer, tag: int, timeout: float, may_be_dropped: bool) -> bool:
        """Says whether the write succeeded."""
        try:
            handle.write_from(words(tag, handle.size() // 4), timeout=timeout).get()
        except TransferTimeoutError:
            if timeout == HANG_TIMEOUT:
                raise
            return False
        except BufferDroppedError:
            if not may_be_dropped:
                raise
            return False
        return True

    @endpoint
    def drop(self, handle: RDMABuffer) -> None:
        handle.drop(HANG_TIMEOUT).get()
        try:
            handle.read_into(bytearray(4)).get()
        except BufferDroppedError:
            return
        raise WrongValueError("a buffer was read after its drop")

    @endpoint
    def publish(self, place: stored.Place, version: int, part: int) -> None:
        stored.publish(place, version, part)

    @endpoint
    def fetch(self, place: stored.Place, seed: int) -> int:
        return stored.fetch(place, random.Random(seed))

    @endpoint
    def rest(self, store_name: str) -> None:
        """Lets go of everything. Any call tells this proc which of a store's memory is gone."""
        for driver in list(self._offers):
            self._retire(driver, None)
        self._quarantine.release()
        store.keys(store_name=store_name).get(HANG_TIMEOUT)

    @endpoint
    def registered(self) -> int:
        return buffer.stats()["buffers"]
