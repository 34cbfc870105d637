"""What the tests of remote allocation share. All their traffic stays on loopback."""

import os
import subprocess
import sys
import time

from ferrule.actor import Actor, endpoint
from ferrule.alloc import Launcher, Reservation

LONG = 200


class Runner(Actor):
    @endpoint
    def evaluate(self, expression):
        return eval(expression, {"os": os, "sys": sys, "load": __import__})


def evaluate(hosts, expression):
    """The value on a new proc of each host."""
    with hosts.spawn_procs() as procs:
        return list(procs.spawn("runner", Runner).evaluate.call(expression).get(LONG).values())


def wait_until(condition):
    deadline = time.monotonic() + LONG
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def ferrule_command(*args, **environ):
    environ = {**os.environ, "FERRULE_KEY_FILE": "", **environ}
    command = [sys.executable, "-m", "ferrule", *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environ, text=True, **pipes)


def start_worker(key_file, address="127.0.0.1:0"):
    worker = ferrule_command("worker", "--listen", address, FERRULE_KEY_FILE=str(key_file))
    worker.address = worker.stdout.readline().rpartition(" ")[2].strip()
    assert worker.address, worker.communicate()
    return worker


class Here(Launcher, Reservation):
    """A launcher whose hosts are this one. Each is a command to run the Python under."""

    def __init__(self, *launchers, **environ):
        Reservation.__init__(self)
        self.launchers, self.size = launchers, len(launchers)
        self.environ = {**os.environ, **environ}

    def reserve(self):
        return self

    def acquire(self):
        return [f"host{index}" for index in range(self.size)]

    def command(self, index, python_args):
        return [*self.launchers[index], sys.executable, *python_args]
