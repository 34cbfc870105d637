"""The main program of the agent on another host, once the bootstrap has found it a Ferrule."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from ferrule._errors import AllocationError
from ferrule._hosts._launch import CLIENT_INBOX, NETWORK_INBOX
from ferrule._hosts.main._agent import serve_as_agent
from ferrule._messaging import (
    Address,
    Route,
    address_of_interface,
    job,
    listen_for_job,
    peer_host,
    set_advertised_ip,
    set_route,
    start_job,
    working_addresses,
)
from ferrule._native import channel
from ferrule._runtime import Actor, endpoint, main_proc
from ferrule._threads import start_thread


class _Network(Actor):
    @endpoint
    def probe(self, hosts: list[tuple[str, Route]]) -> list[list[str]]:
        return working_addresses(hosts)

    @endpoint
    def set_routes(self, routes: dict[str, Route], advertised: str, first: str) -> str:
        """Returns why the first host, which has the state actor, cannot be reached, or else ""."""
        for host_id, route in routes.items():
            set_route(host_id, route)
        set_advertised_ip(advertised)
        if first == job().address.host_id:
            return ""
        peer_host(first).wait()
        return peer_host(first).lost


def _follow_client(inbox: channel.Inbox) -> None:
    """Ends the agent, and so its procs, when the client is gone or silent for host_timeout."""
    # The client tries every address at once, and lets go of all but one.
    connections = 0
    while True:
        if message := inbox.receive(None):
            signal.alarm(0)
            connections += 1 if message[-1] == channel.JOINED else -1
            if not connections:
                os.kill(os.getpid(), signal.SIGTERM)


def run_remote_agent(path: list[str], recv: Callable[[], Any], send: Callable[..., None]) -> None:
    """Finishes the handshake that `recv` and `send` carry, and serves until standard input ends."""
    # Slurm and Ray do not encrypt what they carry, so the job's key is sealed for this process.
    private, public = channel.key_pair()
    send("ready", public)
    config = recv()
    os.environ.update(config["environ"])
    here = start_job(
        channel.unseal(private, config["sealed"]),
        address=Address.of_process(config["name"]),
        root=Address(*config["root"]),
    )
    try:
        chosen = address_of_interface(config["interface"]) if config["interface"] else None
        route = config["route"] or listen_for_job(chosen)
    except AllocationError as error:
        return send("refused", str(error))
    main_proc().start_service(NETWORK_INBOX, "network", _Network)
    inbox = here.node.open_inbox(CLIENT_INBOX)
    start_thread("client", lambda: _follow_client(inbox))
    send("listening", route, [chosen] if chosen else [ip for ip, _ in route])
    serve_as_agent(config["client"], sys.executable, path, lifeline=0)
