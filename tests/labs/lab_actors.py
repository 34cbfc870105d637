"""The user's own module in the labs. It reaches the hosts only through workspace=."""

import ctypes
import hashlib
import os
import signal
import subprocess
import sys
import time

import ferrule
from ferrule.actor import Actor, current_rank, endpoint, this_host
from ferrule.buffer import RDMABuffer


class Probe(Actor):
    def __init__(self, *seen):
        self.seen = list(seen)

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def host(self):
        return os.uname().nodename

    @endpoint
    def note(self, value):
        self.seen.append(value)

    @endpoint
    def notes(self):
        return self.seen

    @endpoint
    def digest(self):
        return digest(self.seen[-1])

    @endpoint
    def ask(self, other):
        return other.host.call_one().get()

    @endpoint
    def report_to(self, port):
        port.send(current_rank().rank)

    @endpoint
    def offer(self, data):
        self.memory = bytearray(data)
        return RDMABuffer(self.memory)

    @endpoint
    def spawn_helper(self):
        with this_host().spawn_procs() as procs:
            return procs.spawn("helper", Probe).host.call_one().get()

    def __cleanup__(self, exc):
        print("cleaned up")


def send_random(probes, size):
    """The digest that each of them finds, and then the right one."""
    data = os.urandom(size)
    return [*probes.run.call(digest, data).get().values(), digest(data)]


def origins():
    import cloudpickle

    return ferrule.__file__, cloudpickle.__file__, __file__, sys.version_info[:2]


def host():
    return os.uname().nodename


def digest(data):
    return hashlib.sha256(data).hexdigest()


def digest_of(buffer):
    into = bytearray(buffer.size())
    buffer.read_into(into).get()
    return buffer.backend, digest(into)


def say(text):
    print(text)


def die():
    print("last words")
    os.kill(os.getpid(), signal.SIGKILL)


def fail_to_start():
    print(f"no dataset on {os.uname().nodename}")
    raise FileNotFoundError("the dataset")


def start_daemon():
    subprocess.Popen(["sleep", "86400"], start_new_session=True)


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)
    return "done"


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass
    return "done"


def environment(name):
    return os.environ.get(name)


def bytes_received():
    """By this proc's host, on all its interfaces but loopback."""
    with open("/proc/net/dev") as table:
        return sum(int(row.split()[1]) for row in table if ":" in row and "lo:" not in row)
