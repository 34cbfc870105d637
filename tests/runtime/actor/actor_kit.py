"""Actors that many tests share. Procs import this module, so it imports little."""

import os
import time

from ferrule.actor import Actor, current_rank, endpoint

#: The limit on every wait that should end. Emulated CPUs need most of it.
LONG = 120


class Worker(Actor):
    def __init__(self, start=0):
        self.total = start
        self.seen = []

    @endpoint
    def add(self, amount=1):
        self.total += amount
        return self.total

    @endpoint
    def echo(self, value):
        return value

    @endpoint
    def note(self, value):
        self.seen.append(value)

    @endpoint
    def notes(self):
        return self.seen

    @endpoint
    def rank(self):
        return current_rank().rank

    @endpoint
    def pid(self):
        return os.getpid()

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def fail(self, text):
        raise KeyError(text)

    @endpoint
    def hold(self, path):
        until(lambda: os.path.exists(path))
        return "released"


def until(condition):
    """Waits for `condition()` to give something true, and returns that."""
    deadline, pause = time.monotonic() + LONG, 0.002
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} never came true")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return found


def read_proc(pid, name):
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def is_running(pid):
    stat = read_proc(pid, "stat")
    return bool(stat) and stat.rpartition(b")")[2].split()[0] not in (b"Z", b"X")
