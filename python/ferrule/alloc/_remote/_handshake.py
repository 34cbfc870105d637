"""The client's side of one host's start: from a bare Python to an agent that answers."""

from __future__ import annotations

import marshal
import os
import threading
from ast import literal_eval
from collections.abc import Sequence
from importlib.util import MAGIC_NUMBER, find_spec
from typing import Any

from ferrule import _native
from ferrule._errors import AllocationError
from ferrule._future import is_settled
from ferrule._hosts import CLIENT_INBOX
from ferrule._messaging import PeerHost, Route, host_table, job
from ferrule._native import channel
from ferrule._text import printable, with_output
from ferrule.alloc._remote._bootstrap import MARK, content_name
from ferrule.alloc._remote._bundle import Bundle, source_of
from ferrule.alloc._remote._launcher import HostEntry
from ferrule.alloc._settings import HOST_CACHE, START_TIMEOUT

# Older Pythons cannot even parse the bootstrap program, so it is a string until this has passed.
_PREAMBLE = """
import os, sys
name = getattr(getattr(sys, "implementation", None), "name", "cpython")
if sys.version_info < (3, 10) or name != "cpython":
    why = "%s is %s %s, and Ferrule needs CPython 3.10 or later. Name one with python="
    found = (sys.executable, name.replace("cpython", "Python"), sys.version.split()[0])
    os.write(1, ("\\n{mark}%r\\n" % (("refused", why % found),)).encode())
    os._exit(1)
exec(compile({source!a}, "<ferrule bootstrap>", "exec"))
"""


def _frame(value: Any) -> bytes:
    data = marshal.dumps(value, 4)
    return len(data).to_bytes(8, "little") + data


def _compressed(value: Any) -> bytes:
    import zlib

    # The fastest level, since every host waits for it. The others gain little more.
    return zlib.compress(marshal.dumps(value, 4), 1)


class Payload:
    """What every host of an allocation is sent."""

    def __init__(self, bundles: Sequence[Bundle], config: dict[str, Any]) -> None:
        self.bundles, self.config = {bundle.name: bundle for bundle in bundles}, config
        program = _PREAMBLE.format(mark=MARK, source=source_of("_bootstrap")).encode()
        self.program = b"%d\n%b" % (len(program), program)
        self.offer = {
            "platform": (os.uname().machine, os.path.basename(_native.__file__)[len("_native") :]),
            "manifests": {bundle.name: bundle.manifest for bundle in bundles},
            "cache": HOST_CACHE.get(),
            "timeout": START_TIMEOUT.get(),
        }
        self._uploads: dict[tuple[object, ...], bytes] = {}
        self._lock = threading.Lock()

    def upload(self, names: list[str], magic: bytes, has_zlib: bool) -> bytes:
        """One copy serves all the hosts that lack the same bundles and have the same Python."""

        def parcel(bundle: Bundle) -> tuple[str, bytes, bytes]:
            bytecode = marshal.dumps(bundle.bytecode() if magic == MAGIC_NUMBER else {}, 4)
            return content_name("", [], bytecode), bytecode, bundle.content

        key = magic, has_zlib, *names
        with self._lock:
            if key not in self._uploads:
                parcels = [parcel(self.bundles[name]) for name in names]
                compresses = has_zlib and find_spec("zlib")
                self._uploads[key] = _frame(_compressed(parcels) if compresses else parcels)
            return self._uploads[key]


class Handshake:
    """The start of one host. `name` is its agent's, and `label` what the user calls the host."""

    def __init__(self, name: str, label: str) -> None:
        self.name, self.label = name, printable(label)
        self.entry: HostEntry | None = None
        self.peer: PeerHost | None = None
        #: Where other hosts may try to reach it, and the addresses that its procs can listen on.
        self.route: Route = ()
        self.own: list[str] = []
        self._connected = False

    def _ask(self, message: bytes, expected: str) -> list[Any]:
        assert self.entry is not None
        text = self.entry.pipe.exchange(message)
        try:
            kind, *details = literal_eval(text.strip())
        except (SyntaxError, ValueError, TypeError):
            kind, details = "", []
        if kind == "refused":
            output = [printable(line) for lines in details[1:] for line in lines]
            raise AllocationError(with_output(f"{printable(details[0]).rstrip('.')}.", output))
        if kind != expected:
            raise AllocationError(f"its answer was garbled on the way: {text[:200]!r}.")
        return list(details)

    def start(self, payload: Payload) -> None:
        here, entry = job(), self.entry
        assert entry is not None
        offer = _frame({**payload.offer, "installed": entry.installed})
        lacking, magic, has_zlib = self._ask(payload.program + offer, "lacks")
        (public,) = self._ask(payload.upload(lacking, magic, has_zlib), "ready")
        config = {**payload.config, "name": self.name, "route": entry.own_route}
        config["sealed"] = channel.seal_for(public, here.secret)
        route, self.own = self._ask(_frame(config), "listening")
        self.route = tuple(dict.fromkeys([*route, *entry.route]))
        self.peer = PeerHost(self.name, entry.route or route, here.secret, CLIENT_INBOX, self.label)
        if self.peer.wait() is None:
            raise AllocationError(
                f"it started, but {self.peer.lost}. The client must be able to open TCP "
                "connections to it: the setting port fixes the port for a firewall."
            )
        host_table().add_peer(self.name, self.peer, self.route)

    def hang_up(self) -> None:
        self._connected = (
            self.peer is not None and is_settled(self.peer.reached) and not self.peer.lost
        )
        if self.entry is not None:
            self.entry.pipe.hang_up()

    def finish(self, timeout: float) -> None:
        """Returns once the agent has ended, or at once if it had not answered or is lost."""
        if self.entry is not None:
            self.entry.pipe.finish(timeout if self._connected else 0)
        if self.peer is not None:
            self.peer.close()
