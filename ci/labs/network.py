"""Hosts on one machine: each has its own network, processes, name and home, and all share a bridge.

No host has a route to anything outside the lab, and the bridge is in a namespace of its own. The
client of a test runs on a host too. Every process of a host ends when its holder's input does, so
nothing outlives the process that made the lab.
"""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ci.labs import PATH, LabUnavailable, require

T = TypeVar("T")
Argument = str | Path

#: Arguments: the name, then pairs of a source and the path that it covers. As process 1 this must
#: reap orphans, which ignoring SIGCHLD does. Pids repeat between hosts, and LLVM's OpenMP aborts
#: if it finds a file in /dev/shm that another process is writing under the same pid.
_HOLD = """
set -e
hostname "$1"; shift
mount -t tmpfs shm /dev/shm
while [ $# -gt 0 ]; do mount --bind "$1" "$2"; shift 2; done
echo ready
exec env --ignore-signal=CHLD cat
"""


def wait_until(condition: Callable[[], T | None], what: str, timeout: float = 60) -> T:
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"after {timeout} s, still waiting for {what}")
        time.sleep(0.05)
    return result


def _check(argv: Sequence[Argument], **options: Any) -> str:
    done = subprocess.run(argv, capture_output=True, text=True, timeout=120, **options)
    if done.returncode:
        raise RuntimeError(f"{argv} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return str(done.stdout)


def _hold(*argv: Argument) -> "subprocess.Popen[bytes]":
    pipes: Any = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [require("unshare", "util-linux"), *argv]
    holder = subprocess.Popen(command, env={"PATH": PATH}, start_new_session=True, **pipes)
    assert holder.stdout is not None
    if holder.stdout.readline() != b"ready\n":
        reason = holder.communicate()[1].decode().strip()
        raise LabUnavailable(f"namespaces cannot be made here: {reason}")
    return holder


class Host:
    def __init__(self, network: "Network", name: str, ip: str, hidden: Iterable[Path]) -> None:
        self.name, self.ip, self.folder = name, ip, network.folder / "hosts" / name
        #: Its home as the lab's maker sees it. On every host, `$HOME` has one and the same path.
        self.home = self.folder / "home"
        self.environ = {"PATH": PATH, "HOME": str(network.folder / "home"), "LANG": "C.UTF-8"}
        self._started: list[subprocess.Popen[Any]] = []
        self.home.mkdir(parents=True)
        # As on Debian, its own name resolves to loopback.
        others = [f"{address} {other}" for other, address in network.ips.items() if other != name]
        files = {
            "hosts": "\n".join(["127.0.0.1 localhost", f"127.0.1.1 {name}", *others, ""]),
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "passwd": f"root:x:0:0::{self.environ['HOME']}:/bin/sh\n"
            "sshd:x:101:65534::/run/sshd:/usr/sbin/nologin\n",
        }
        covers: list[Argument] = [self.home, self.environ["HOME"]]
        for file, text in files.items():
            (self.folder / file).write_text(text)
            covers += [self.folder / file, f"/etc/{file}"]
        for path in hidden:
            covers += [network.folder / "empty", path]
        spaces = "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"
        self._holder = _hold(*spaces, "sh", "-c", _HOLD, "hold", name, *covers)
        self.pid = self._holder.pid
        self._processes = os.readlink(f"/proc/{self.pid}/ns/pid_for_children")

    def command(self, *argv: Argument) -> list[Argument]:
        """`argv` as a command that runs on this host, in its home."""
        spaces = ["--net", "--uts", "--mount", f"--pid=/proc/{self.pid}/ns/pid_for_children"]
        return [
            "nsenter",
            f"--target={self.pid}",
            *spaces,
            "env",
            "-C",
            self.environ["HOME"],
            *argv,
        ]

    def run(self, *argv: Argument, env: Mapping[str, str] = {}, input: str = "") -> str:
        """The command's output. It must succeed."""
        return _check(self.command(*argv), env={**self.environ, **env}, input=input)

    def start(
        self, *argv: Argument, env: Mapping[str, str] = {}, **options: Any
    ) -> "subprocess.Popen[Any]":
        """A signal to the result does not reach the command: use `processes`, or close the host."""
        options.setdefault("stdin", subprocess.DEVNULL)
        process = subprocess.Popen(self.command(*argv), env={**self.environ, **env}, **options)
        self._started.append(process)
        return process

    def serve(self, name: str, *argv: Argument, env: Mapping[str, str] = {}) -> Path:
        """Starts a server, and returns its log."""
        log = self.folder / f"{name}.log"
        with log.open("wb") as file:
            self.start(*argv, env=env, stdout=file, stderr=file, start_new_session=True)
        return log

    def processes(self) -> dict[int, list[str]]:
        """The command line of each living process, by its pid outside the lab."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(folder / "ns/pid") == self._processes:
                    line = (folder / "cmdline").read_bytes().decode(errors="replace")
                    found[int(folder.name)] = line.rstrip("\0").split("\0")
        return {pid: argv for pid, argv in found.items() if argv != [""]}

    def is_listening(self, port: int) -> bool:
        tables = [Path(f"/proc/{self.pid}/net/{name}") for name in ("tcp", "tcp6")]
        rows = [r.split() for t in tables if t.exists() for r in t.read_text().splitlines()]
        return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)

    def ip_commands(self, *lines: str) -> None:
        self.run("ip", "-batch", "-", input="\n".join(lines))

    def _drop(self, incoming: str, outgoing: str) -> None:
        rules = [
            f"add chain inet fault {hook} {{ type filter hook {hook} priority 0; }}\n"
            f"add rule inet fault {hook} {match} counter drop\n"
            for hook, match in (("input", incoming), ("output", outgoing))
        ]
        self.run(
            require("nft", "nftables"), "-f", "-", input="add table inet fault\n" + "".join(rules)
        )

    def cut(self, other: "Host | None" = None) -> None:
        """Silently drops all packets to and from `other`, or every other host."""
        if other is None:
            self._drop('iifname != "lo"', 'oifname != "lo"')
        else:
            self._drop(f"ip saddr {other.ip}", f"ip daddr {other.ip}")

    def lose(self, percent: int) -> None:
        """Drops that share of the packets that arrive. A sender sees its own drops, and retries."""
        self._drop(f'iifname != "lo" numgen random mod 100 < {percent}', 'oifname "none"')

    def dropped(self) -> int:
        words = self.run("nft", "list", "ruleset").split()
        return sum(int(words[at + 1]) for at, word in enumerate(words) if word == "packets")

    def mend(self) -> None:
        self.run(require("nft", "nftables"), "flush", "ruleset")

    def close(self) -> None:
        """Kills all that runs on it."""
        if self._holder.returncode is None:
            self._holder.communicate()
        for process in self._started:
            process.wait()


class Network:
    """A host for each name, and `client`. The folders in `hidden` are empty on all but that one."""

    def __init__(self, names: Sequence[str], hidden: Sequence[Path] = ()) -> None:
        if os.geteuid():
            raise LabUnavailable("network namespaces need root")
        require("ip", "iproute2")
        # A short path, since servers put their Unix sockets in it.
        self.folder = Path(tempfile.mkdtemp(prefix="lab-", dir="/tmp"))
        self.ips = {name: f"10.77.0.{n}" for n, name in enumerate(["client", *names], 1)}
        self._all: list[Host] = []
        self._switch: subprocess.Popen[bytes] | None = None
        self._bridges = 0
        try:
            for name in ("home", "empty"):
                (self.folder / name).mkdir()
            self._switch = _hold("--net", "sh", "-c", "echo ready; exec cat")
            for name, ip in self.ips.items():
                self._all.append(Host(self, name, ip, hidden if self._all else ()))
            self.client, *self.hosts = self._all
            self.link("eth0", {host: host.ip for host in self._all})
        except BaseException:
            self.close()
            raise

    def link(self, interface: str, addresses: Mapping[Host, str]) -> None:
        """Joins some hosts by one more network."""
        assert self._switch is not None
        self._bridges += 1
        bridge = f"br{self._bridges}"
        lines = [f"link add name {bridge} up type bridge"]
        for number, host in enumerate(addresses):
            port = f"{bridge}p{number}"
            lines.append(f"link add name {port} type veth peer name {interface} netns {host.pid}")
            lines.append(f"link set {port} master {bridge} up")
        enter = "nsenter", "--net", f"--target={self._switch.pid}"
        _check([*enter, "ip", "-batch", "-"], input="\n".join(lines), env={"PATH": PATH})
        for host, ip in addresses.items():
            up = "link set lo up", f"link set {interface} up"
            host.ip_commands(f"address add {ip}/24 dev {interface}", *up)

    def close(self) -> None:
        for host in self._all:
            host.close()
        if self._switch is not None and self._switch.returncode is None:
            self._switch.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> "Network":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
