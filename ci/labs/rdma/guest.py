"""Guests that run this host's programs on their own kernel.

Their only network is two cables between them, each a socket pair here. They are emulated, since few
CI machines offer KVM.
"""

import itertools
import platform
import select
import shlex
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ci.labs import LabUnavailable, require
from ci.labs.rdma.image import boot_files

_BOOT_LIMIT = 600

# The ranges are reserved for documentation. rxe1 is on a link that leads nowhere. A large MTU gives
# RoCE its 4096 bytes a packet, and emulation is paid by the packet. Each port answers ARP only for
# its own address, as on a cluster with several rails. A long plain queue makes the links lossless,
# as RoCE's are.
_SET_UP = """
ip link set lo up
echo pfifo_fast >/proc/sys/net/core/default_qdisc
ip link set eth0 mtu 9000 txqueuelen 20000 up
ip address add 192.0.2.{number}/24 dev eth0
rdma link add rxe0 type rxe netdev eth0
ip link set eth1 mtu 9000 txqueuelen 20000 up
ip address add 203.0.113.{number}/24 dev eth1
rdma link add second0 type rxe netdev eth1
echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
ip link add nowhere mtu 9000 up type dummy
ip address add 198.51.100.{number}/24 dev nowhere
rdma link add rxe1 type rxe netdev nowhere
chmod 666 /dev/infiniband/uverbs*
"""


@dataclass(frozen=True)
class Job:
    guest: "Guest"
    name: str

    def wait(self, timeout: float) -> int:
        """Its exit status."""
        try:
            return int(self.guest.recv_status(self.name, timeout))
        except (TimeoutError, EOFError) as error:
            raise type(error)(f"{error}\nThe job's output:\n{self.output()[-5000:]}") from None

    def output(self) -> str:
        log = self.guest.folder / f"{self.name}.log"
        return log.read_text(errors="replace") if log.exists() else ""


class Guest:
    """It sees the host's files read-only, and can write to `folder`, which it calls `SHARED`."""

    SHARED = Path("/run/lab")

    def __init__(self, number: int, folder: Path, cables: Sequence[socket.socket]) -> None:
        self.number, self.folder, self.address = number, folder, f"192.0.2.{number}"
        self._console = folder / f"console-{number}.log"
        self._jobs = itertools.count()
        self._heard: dict[str, str] = {}
        kernel, initramfs = boot_files()
        shares = "security_model=none,multidevs=remap"
        options = [
            *(("-accel", "tcg"), ("-cpu", "max"), ("-m", "1024"), ("-display", "none")),
            # Unless a second CPU is possible, QEMU drops the guest's memory barriers. A virtio
            # queue then misses a notification now and then, and stalls for good.
            ("-smp", "1,maxcpus=2"),
            *(("-kernel", kernel), ("-initrd", initramfs)),
            ("-append", "console=ttyS0 quiet panic=-1 mitigations=off nokaslr no_timer_check"),
            *(("-serial", f"file:{self._console}"), ("-serial", "stdio")),
            ("-virtfs", f"local,path=/,mount_tag=host,readonly=on,{shares}"),
            ("-virtfs", f"local,path={str(folder).replace(',', ',,')},mount_tag=lab,{shares}"),
        ]
        for index, cable in enumerate(cables):
            mac = f"52:54:00:00:{index:02x}:{number:02x}"
            options.append(("-netdev", f"socket,id=cable{index},fd={cable.fileno()}"))
            options.append(("-device", f"virtio-net-pci,netdev=cable{index},romfile=,mac={mac}"))
        # QEMU must not outlive a test run that is killed.
        command = [require("setpriv", "util-linux"), "--pdeathsig=KILL"]
        command += [require("qemu-system-x86_64", "qemu-system-x86"), "-nodefaults", "-no-reboot"]
        self._qemu = subprocess.Popen(
            [*command, *(str(word) for option in options for word in option)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            pass_fds=[cable.fileno() for cable in cables],
        )

    def start(self, command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> Job:
        """Runs `command` as root in `SHARED`."""
        assert self._qemu.stdin
        name = f"job-{self.number}-{next(self._jobs)}"
        variables = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "TMPDIR": "/run/tmp", **(env or {})}
        words = ["env", "-i", *(f"{k}={v}" for k, v in variables.items()), *map(str, command)]
        (self.folder / f"{name}.sh").write_text(f"cd {self.SHARED} && exec {shlex.join(words)}\n")
        self._qemu.stdin.write(f"{name}\n".encode())
        return Job(self, name)

    def recv_status(self, word: str, timeout: float) -> str:
        """Waits for the line of init.sh that starts with `word`, and gives the rest of it."""
        assert self._qemu.stdout
        deadline = time.monotonic() + timeout
        while word not in self._heard:
            left = max(deadline - time.monotonic(), 0)
            if not select.select([self._qemu.stdout], [], [], left)[0]:
                raise TimeoutError(self._report(f"did not say {word!r} in {timeout:g} s"))
            if not (line := self._qemu.stdout.readline().decode(errors="replace")):
                raise EOFError(self._report(f"ended, having said {self._heard}"))
            first, _, rest = line.strip().partition(" ")
            self._heard[first] = rest
        return self._heard[word]

    def console(self) -> str:
        """The kernel's warnings and errors."""
        return self._console.read_text(errors="replace") if self._console.exists() else ""

    def _report(self, what: str) -> str:
        return f"Guest {self.number} {what}. Its console:\n{self.console()[-3000:]}"

    def close(self) -> None:
        self._qemu.kill()
        self._qemu.communicate()


@contextmanager
def cabled_guests(folder: Path) -> Iterator[Sequence[Guest]]:
    """Two guests. Each has rxe0 and second0 on the cables between them, and rxe1 on no network."""
    if platform.machine() != "x86_64":
        raise LabUnavailable("The RDMA lab runs this host's programs, so it needs x86_64.")
    require("rdma", "iproute2")
    with ExitStack() as stack:
        cables = [[stack.enter_context(end) for end in socket.socketpair()] for _ in range(2)]
        guests = [
            stack.enter_context(closing(Guest(number, folder, ends)))
            for number, ends in enumerate(zip(*cables, strict=True), 1)
        ]
        try:
            jobs = []
            for guest in guests:
                guest.recv_status("ready", _BOOT_LIMIT)
                jobs.append(guest.start(["sh", "-exc", _SET_UP.format(number=guest.number)]))
            for job in jobs:
                if job.wait(_BOOT_LIMIT):
                    raise LabUnavailable(f"Soft-RoCE cannot be set up:\n{job.output()}")
        except (TimeoutError, EOFError) as error:
            raise LabUnavailable(f"The RDMA lab does not boot. {error}") from None
        yield guests
