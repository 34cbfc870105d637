"""The main program of the agent on another host, once `_landing` has found it a Ferrule."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from ferrule._errors import AllocationError
from ferrule._native import channel
from ferrule.actor._actor import Actor, endpoint
from ferrule.actor._control import Proc
from ferrule.actor._job import Address, Job, job, start_thread
from ferrule.actor._sites import answering, site_of
from ferrule.alloc._agent_main import serve
from ferrule.alloc._network import address_of_interface, listen_for_job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ferrule.actor._job import Route

#: The inbox that the client's heartbeats come to, and that of `_Network`.
CLIENT_INBOX, NETWORK_INBOX = "client", "network"


class _Network(Actor):
    @endpoint
    def survey(self, hosts: list[tuple[str, Route]]) -> list[list[str]]:
        return answering(hosts)

    @endpoint
    def meet(self, routes: dict[str, Route], advertised: str, first: str) -> str:
        """Says why the first host, which has the state actor, cannot be reached, if it cannot."""
        job().routes.update(routes)
        job().advertised = advertised
        if first == job().address.site:
            return ""
        site_of(first).reached._wait(None)
        return site_of(first).lost


def _follow_client(inbox: channel.Inbox) -> None:
    """Ends the agent, and so its procs, when the client is gone or silent for host_timeout."""
    # The client tries every address at once, and lets go of all but one.
    connections = 0
    while True:
        if message := inbox.receive(None):
            _signal.alarm(0)
            connections += 1 if message[-1] == channel.JOINED else -1
            if not connections:
                os.kill(os.getpid(), _signal.SIGTERM)


def run_host(path: list[str], hear: Callable[[], Any], say: Callable[..., None]) -> None:
    # Slurm and Ray do not encrypt what they carry, so the job's key is sealed for this process.
    private, public = channel.key_pair()
    say("ready", public)
    config = hear()
    os.environ.update(config["environ"])
    name = config["name"]
    address = Address(name, name, name, None)
    here = Job(address, channel.unseal(private, config["sealed"]), channel.bind(name))
    here.root = Address(*config["root"])
    here.proc = Proc(address, here.point)
    try:
        chosen = address_of_interface(config["interface"]) if config["interface"] else None
        route = config["route"] or listen_for_job(chosen)
    except AllocationError as error:
        return say("refused", str(error))
    here.proc.start_service(NETWORK_INBOX, "network", _Network)
    inbox = here.node.open_inbox(CLIENT_INBOX)
    start_thread("client", lambda: _follow_client(inbox))
    say("listening", route, [chosen] if chosen else [ip for ip, _ in route])
    serve({"client": config["client"], "python": sys.executable, "workspace": path}, lifeline=0)
