"""Actors for the tests of large arguments. The hosts get this module as their workspace."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path
from pickle import PickleBuffer

from ferrule.actor import Actor, current_rank, endpoint

SIZE = 1 << 20
FILE = "ferrule-arguments"


def large(fill, size=SIZE):
    """Travels out of band, as an array does, and arrives as a memoryview."""
    return PickleBuffer(bytearray([fill]) * size)


def mapped_files(pid="self"):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[5] for line in lines if FILE in line}


def open_files(pid):
    links = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            links.append(os.readlink(path))
    return [link for link in links if FILE in link]


class Keeper(Actor):
    def __init__(self, kept=None):
        self.kept, self.seen = kept, []

    @endpoint
    def keep(self, value):
        self.kept = value
        value[0] = current_rank().rank
        return mapped_files()

    @endpoint
    def ends(self):
        return self.kept[0], self.kept[-1], mapped_files()

    @endpoint
    def note(self, value):
        self.seen.append(value[-1])
        return current_rank().rank

    @endpoint
    def notes(self):
        return self.seen

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def hold(self, path):
        while not os.path.exists(path):
            time.sleep(0.01)


class AsyncKeeper(Keeper):
    @endpoint
    async def note(self, value):
        await asyncio.sleep(0)
        self.seen.append(value[-1])
        return current_rank().rank

    @endpoint
    async def tick_into(self, path):
        async def tick():
            while True:
                with open(path, "a") as file:
                    file.write(".")
                await asyncio.sleep(0.01)

        self.ticking = asyncio.create_task(tick())


def broadcast_to(keepers, *fills, size=SIZE):
    for fill in fills:
        keepers.note.broadcast(large(fill, size))
