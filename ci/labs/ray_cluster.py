"""A real Ray: its head, with no CPU to offer, on the client's host, and a node on each other.
The nodes claim two GPUs each, which Ray takes on trust.

Ray asks cloud metadata addresses at start, even with usage statistics off, unless its home has a
bootstrap file, so each home gets one. It also looks for a route to a public DNS server, to learn
its own address. No host of a lab has a route to either.
"""

import re
import secrets
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ci.labs import LabUnavailable
from ci.labs.network import Host, Network, wait_until

_PORT = 6379
# A node aborts if its Python helpers take 15 s to start, as they may on a loaded machine. So each
# runs as few as it can, nodes start in turn, and each gets a second chance.
_ATTEMPTS = 2
_EVERY_NODE = (
    "--block",
    "--disable-usage-stats",
    "--include-log-monitor=false",
    "--object-store-memory=100000000",
)
_HEAD = (
    *("--head", f"--port={_PORT}", "--num-cpus=0", "--num-gpus=0"),
    *("--include-dashboard=false", "--no-monitor"),
)
_OUTCOME = re.compile("(Ray runtime started)|Traceback|PANIC")


def start_ray(network: Network, nodes: Sequence[Host], python: Path) -> dict[str, str]:
    """Runs it on `python`, and returns the variables that a driver on the client needs."""
    if find_spec("ray") is None:
        raise LabUnavailable("ray is missing: pip install ray")
    client = network.client
    environ = {
        "RAY_USAGE_STATS_ENABLED": "0",
        # From 2.61 on, that is the default, and no node starts without a token.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Each host's own: nodes that start together in one folder pick the same socket's name.
        "RAY_TMPDIR": client.environ["HOME"],
        # Workers that start before they are wanted only take the CPU from those that are.
        "RAY_enable_worker_prestart": "0",
    }

    def start(host: Host, *options: str) -> None:
        (host.home / "ray_bootstrap_config.yaml").write_text("{}\n")
        command = python, "-m", "ray.scripts.scripts", "start", f"--node-ip-address={host.ip}"
        for _ in range(_ATTEMPTS):
            log = host.serve("ray", *command, *_EVERY_NODE, *options, env=environ)
            if _has_started(log):
                return
            wait_until(lambda: len(host.processes()) == 1, "the failed node to end")
        logs = [log, *host.home.glob("ray/session_2*/logs/raylet.err")]
        raise RuntimeError("\n".join(["Ray did not start.", *(path.read_text() for path in logs)]))

    start(client, *_HEAD)
    for node in nodes:
        start(node, f"--address={client.ip}:{_PORT}", "--num-cpus=4", "--num-gpus=2")
    return {**environ, "RAY_ADDRESS": f"{client.ip}:{_PORT}"}


def _has_started(log: Path) -> bool:
    return bool(wait_until(lambda: _OUTCOME.search(log.read_text()), "Ray", 180)[1])
