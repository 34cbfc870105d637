"""Other processes for the buffer tests: each is an `Agent`, driven through a `Peer`.

They run on this host, or with FERRULE_TEST_PEER=HOST:PORT on the lab guest that runs
`buffer_peers.py HOST PORT`. FERRULE_TEST_SCALE=small suits an emulated machine.
"""

import contextlib
import ctypes
import importlib
import os
import pickle
import random
import resource
import signal
import socket
import subprocess
import sys
import time
import zlib
from pathlib import Path

import ferrule
from ferrule import buffer
from ferrule._native import devices
from ferrule.buffer import RawMemory, RDMAAction, RDMABuffer

SMALL_SCALE = os.environ.get("FERRULE_TEST_SCALE") == "small"
# Several chunks and a remainder.
LARGE = (2 << 20 if SMALL_SCALE else 19 << 20) + 13
PATIENCE = 120
_registered = set()


def pattern(size, seed=0):
    """Bytes whose period is a prime, so that a misplaced chunk shows."""
    period = random.Random(seed).randbytes(min(size, 65521))
    return (period * (size // 65521 + 1))[:size]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def use(variant):
    """Prepares this process for a variant of the suite, and returns the backend's name."""
    ferrule.configure(tcp_encrypt=variant == "curve")
    if variant == "procmem" and variant not in _registered:
        page = Path(__file__).parents[3] / "docs" / "buffer-backends.md"
        exec(page.read_text().split("```python\n")[1].split("```")[0], {})
        _registered.add(variant)
    if module := os.environ.get("FERRULE_TEST_MODULE"):
        importlib.import_module(module)
    return {"curve": "tcp", "mapped": "local"}.get(variant, variant)


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def endless(handle, memory, write):
    """An action that moves the same bytes over and over, for far longer than any test waits."""
    block = {"shape": ((256 << 30) // len(memory), len(memory)), "strides": (0, 1)}
    local = RawMemory(address_of(memory), len(memory), keep=memoryview(memory), **block)
    if write:
        return RDMAAction().write_remote(handle, local, **block)
    return RDMAAction().read_remote(local, handle, **block)


def is_pinned(memory):
    try:
        memory.append(0)
    except BufferError:
        return True
    memory.pop()
    return False


def allocated(data):
    memory = buffer.allocate(len(data))
    memory[:] = data
    return memory


def mappings(pid="self"):
    """The permissions of each mapping of an allocation."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return [line.split()[1] for line in lines if "ferrule-buffer-" in line]


@contextlib.contextmanager
def limited(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def container(*flags):
    """A command that runs another in new namespaces."""
    import pytest

    command = ["unshare", *([] if os.geteuid() == 0 else ["-r"]), *flags]
    try:
        subprocess.run([*command, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("namespaces cannot be made here")
    return command


def resources():
    """Descriptors, resident bytes and what is registered here and with a NIC."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    registered = buffer.stats(), devices.rdma_counters()["registrations"]
    return len(os.listdir("/proc/self/fd")), pages * os.sysconf("SC_PAGE_SIZE"), registered


def refuse_process_vm(calls):
    """Installs a seccomp filter that refuses these calls, as Yama and some containers do."""
    first = {"x86_64": 310, "aarch64": 270}[os.uname().machine]
    program = [(0x20, 0, 0, 0)]
    for call in calls:
        program += [(0x15, 0, 1, first + ["readv", "writev"].index(call)), (6, 0, 0, 0x50001)]
    _install_filter(program)


def die_on_inviting_tracers():
    """Installs a seccomp filter that kills on PR_SET_PTRACER and PR_SET_DUMPABLE."""
    prctl, kill = {"x86_64": 157, "aarch64": 167}[os.uname().machine], (6, 0, 0, 0x80000000)
    is_prctl = [(0x20, 0, 0, 0), (0x15, 0, 4, prctl)]
    _install_filter([*is_prctl, (0x20, 0, 0, 16), (0x15, 1, 0, 0x59616D61), (0x15, 0, 1, 4), kill])


def _install_filter(program):
    """Takes classic BPF instructions, and allows each call that runs off their end."""
    program = [*program, (6, 0, 0, 0x7FFF0000)]
    words = [code | yes << 16 | no << 24 | value << 32 for code, yes, no, value in program]
    filters = (ctypes.c_uint64 * len(words))(*words)
    header = (ctypes.c_uint64 * 2)(len(words), ctypes.addressof(filters))
    prctl, number = ctypes.CDLL(None).prctl, ctypes.c_ulong
    assert prctl(38, number(1), number(0), number(0), number(0)) == 0
    assert prctl(22, number(2), header, number(0), number(0)) == 0


class Agent:
    """What a peer can be asked to do."""

    def __init__(self, connection):
        self.connection = connection
        self.backend = None
        self.make = bytearray
        self.memories = {}
        self.future = None

    def use(self, variant):
        self.backend = use(variant) if variant else None
        self.make = allocated if variant == "mapped" else bytearray
        return os.getpid()

    def call(self, function, *args, **kwargs):
        return function(self, *args, **kwargs)

    def continue_in_child(self):
        """A fork is a new process to Ferrule, and costs an emulator far less than a new Python."""
        if child := os.fork():
            os.waitpid(child, 0)

    def return_to_parent(self):
        """The parent's `continue_in_child` then returns, which answers this call."""
        os._exit(0)

    def configure(self, **settings):
        ferrule.configure(**settings)

    def offer(self, size, seed=0, margin=0, readonly=False):
        """A buffer that holds `pattern(size, seed)`, between margins of zeros."""
        memory = self.make(bytes(margin) + pattern(size, seed) + bytes(margin))
        handle = RDMABuffer(memoryview(memory)[margin : margin + size], self.backend, readonly)
        self.memories[handle] = memory
        return handle

    def contents(self, handle):
        return bytes(self.memories[handle])

    def checksum(self, handle):
        return zlib.crc32(self.memories[handle])

    def is_pinned(self, handle):
        """Memory from `allocate` shows no pin, so there the agent must have one buffer only."""
        memory = self.memories[handle]
        return is_pinned(memory) if self.make is bytearray else buffer.stats()["buffers"] > 0

    def forget(self, handle):
        del self.memories[handle]

    def drop(self, handle, timeout=PATIENCE):
        handle.drop(timeout).get()

    def read(self, handle):
        memory = bytearray(handle.size())
        handle.read_into(memory).get()
        return bytes(memory)

    def write(self, handle, data):
        handle.write_from(data).get()

    def explain(self, handle):
        return handle.explain()

    def write_endlessly(self, handle):
        self.future = endless(handle, bytearray(b"\xff") * handle.size(), True).submit(None)

    def begin_read(self, handle):
        self.future = handle.read_into(bytearray(handle.size()), timeout=PATIENCE)

    def end_read(self):
        self.future.get()

    def write_until_refused(self, handle):
        data = b"\xff" * handle.size()
        while True:
            handle.write_from(data).get()

    def write_and_exit(self, handle, wait):
        future = handle.write_from(pattern(handle.size(), 9))
        if wait:
            future.get()
            os._exit(0)
        sys.exit(0)

    def hold_the_gil(self):
        """Answers, then blocks with the GIL held until one more byte arrives."""
        libc, descriptor = ctypes.PyDLL(None), self.connection.fileno()
        answer = pickle.dumps((None, None))
        libc.write(descriptor, answer, ctypes.c_size_t(len(answer)))
        libc.read(descriptor, ctypes.create_string_buffer(1), ctypes.c_size_t(1))

    def fork_a_sleeper(self):
        """The child keeps what it inherited until the test closes its connection."""
        ready, done = os.pipe()
        if os.fork() == 0:
            os.write(done, b"x")
            import select

            poller = select.poll()
            poller.register(self.connection, select.POLLRDHUP)
            poller.poll()
            os._exit(0)
        os.read(ready, 1)

    def refuse_process_vm(self, *calls):
        refuse_process_vm(calls)

    def die_on_inviting_tracers(self):
        die_on_inviting_tracers()

    def invite_tracers(self):
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(0))

    def set_loopback(self, up, tests_network):
        """For an agent in a network namespace of its own."""
        import fcntl

        assert os.readlink("/proc/self/ns/net") != tests_network
        with socket.socket() as control:
            fcntl.ioctl(control, 0x8914, b"lo".ljust(16, b"\0") + bytes([up]).ljust(24, b"\0"))

    def read_with_warnings(self, handle, times):
        import warnings

        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            data = [self.read(handle) for _ in range(times)]
        return data, [(warning.category, str(warning.message)) for warning in seen]

    def read_all(self, *handles):
        action, copies = RDMAAction(), [bytearray(handle.size()) for handle in handles]
        for copy, handle in zip(copies, handles, strict=True):
            action.read_remote(copy, handle)
        action.submit().get()
        return copies, action.backends

    def read_with_few_addresses(self, handle):
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        with limited(resource.RLIMIT_AS, pages * resource.getpagesize() + (32 << 20)):
            return self.read_with_warnings(handle, 2)

    def allocate_under(self, kind, limit, size):
        if kind == resource.RLIMIT_AS:
            # Beyond what is mapped, so that the interpreter itself has room.
            limit += int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        with limited(kind, limit):
            buffer.allocate(size)

    def mappings_in_a_child(self):
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(len(mappings()))

    def become(self, uid):
        os.setuid(uid)

    def resources(self):
        return resources()

    def threads(self):
        return len(os.listdir("/proc/self/task"))

    def read_with_spare_descriptors(self, handle, spare):
        """With all but `spare` of a low limit in use."""
        limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
        try:
            with contextlib.suppress(OSError):
                while True:
                    held.append(os.dup(0))
            for _ in range(spare):
                os.close(held.pop())
            return self.read(handle)
        finally:
            for descriptor in held:
                os.close(descriptor)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    def limit_descriptors(self, limit):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

    def inheritable(self):
        """The descriptors that a program started from here would get."""
        paths = [path for path in Path("/proc/self/fd").iterdir() if path.is_symlink()]
        ours = [path for path in paths if int(path.name) not in (0, 1, 2, self.connection.fileno())]
        return [os.readlink(path) for path in ours if os.get_inheritable(int(path.name))]

    def identity(self):
        return socket.gethostname(), buffer.host_id()


def _obey(connection):
    agent, requests = Agent(connection), connection.makefile("rb")
    while requests.peek(1):
        name, args, kwargs = pickle.load(requests)
        try:
            answer = getattr(agent, name)(*args, **kwargs), None
        except Exception as error:
            answer = None, error
        connection.sendall(pickle.dumps(answer))
        del answer


def _launch(connection, wrapper=()):
    command = [*wrapper, sys.executable, __file__, str(connection.fileno())]
    with connection:
        return subprocess.Popen(command, pass_fds=[connection.fileno()])


def _signal(process, number):
    """Returns once the signal has had its effect."""
    process.send_signal(number)
    if number == signal.SIGKILL:
        process.wait()
    elif number == signal.SIGSTOP:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)


def _host_agents(host, port):
    """Starts an agent for a connection that sends an empty line; "PID SIGNAL" signals one."""
    agents = {}
    with socket.create_server((host, port)) as listener:
        while True:
            connection = listener.accept()[0]
            line = connection.makefile("rb", buffering=0).readline()
            if line == b"\n":
                process = _launch(connection)
                agents[process.pid] = process
                continue
            with connection:
                if line:
                    pid, number = map(int, line.split())
                    _signal(agents[pid], number)


class Peer:
    """Calling a method that `Agent` has runs it in the other process."""

    def __init__(self, variant=None, wrapper=(), elsewhere=None):
        self.process = None
        self._elsewhere = elsewhere
        if elsewhere:
            self._connection = self._dial(b"\n")
        else:
            self._connection, theirs = socket.socketpair()
            self.process = _launch(theirs, wrapper)
        self._answers = self._connection.makefile("rb")
        self.pid = self.use(variant)

    def _dial(self, line):
        host, _, port = self._elsewhere.rpartition(":")
        connection = socket.create_connection((host, int(port)))
        connection.sendall(line)
        return connection

    def begin(self, name, *args, **kwargs):
        self._connection.sendall(pickle.dumps((name, args, kwargs)))

    def answer(self):
        value, error = pickle.load(self._answers)
        if error is not None:
            raise error
        return value

    def __getattr__(self, name):
        getattr(Agent, name)

        def call(*args, **kwargs):
            self.begin(name, *args, **kwargs)
            return self.answer()

        return call

    def release_the_gil(self):
        self._connection.sendall(b"x")
        self.answer()

    def wait_for_exit(self):
        assert self._answers.read() == b""
        if self.process:
            assert self.process.wait(PATIENCE) == 0

    def signal(self, number):
        if self.process:
            _signal(self.process, number)
        else:
            with self._dial(b"%d %d\n" % (self.pid, number)) as connection:
                connection.recv(1)

    def close(self):
        self.signal(signal.SIGKILL)
        self._answers.close()
        self._connection.close()


if __name__ == "__main__":
    if len(sys.argv) == 3:
        _host_agents(sys.argv[1], int(sys.argv[2]))
    else:
        # As a global it stays open while the process finishes its writes at exit.
        line = socket.socket(fileno=int(sys.argv[1]))
        _obey(line)
