"""`ferrule worker` on each host. These hosts need Ferrule, so it must not be hidden from them."""

import sys
from collections.abc import Sequence
from functools import partial

from ci.labs.network import Host, Network, wait_until
from ci.labs.pythons import client_environ

PORT = 26600


def make_key(network: Network) -> dict[str, str]:
    """The variable that names the lab's key file."""
    path = network.folder / "key"
    if not path.exists():
        network.client.run(sys.executable, "-m", "ferrule", "keygen", path, env=client_environ())
    return {"FERRULE_KEY_FILE": str(path)}


def start_workers(network: Network, hosts: Sequence[Host] = ()) -> list[str]:
    """Starts them on `hosts`, by default all, and returns their addresses."""
    environ = {**client_environ(), **make_key(network)}
    command = sys.executable, "-m", "ferrule", "worker", "--listen", f":{PORT}"
    for host in hosts or network.hosts:
        host.serve("worker", *command, env=environ)
    for host in hosts or network.hosts:
        wait_until(partial(host.is_listening, PORT), f"the worker on {host.name}")
    return [f"{host.name}:{PORT}" for host in hosts or network.hosts]
