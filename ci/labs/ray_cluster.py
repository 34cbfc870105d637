"""A real Ray: its head, with no CPU to offer, on the client's host, and a node on each other.

Ray asks cloud metadata addresses at start, even with usage statistics off, unless its home has a
bootstrap file. So each home gets one, and no host of a lab has a route to such an address.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ci.labs import LabUnavailable
from ci.labs.network import Host, Network, wait_until

_PORT = 6379


def start_ray(network: Network, nodes: Sequence[Host], python: Path) -> dict[str, str]:
    """Runs it on `python`, and returns the variables that a driver on the client needs."""
    if find_spec("ray") is None:
        raise LabUnavailable("ray is missing: pip install ray")
    client = network.client
    environ = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TMPDIR": str(network.folder),
        # Workers that start before they are wanted only take the CPU from those that are.
        "RAY_enable_worker_prestart": "0",
    }

    def start(host: Host, *options: str) -> Path:
        (host.home / "ray_bootstrap_config.yaml").write_text("{}\n")
        command = python, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"
        sizes = "--num-gpus=0", "--object-store-memory=100000000"
        return host.serve(
            "ray", *command, f"--node-ip-address={host.ip}", *sizes, *options, env=environ
        )

    def wait_for(log: Path) -> None:
        wait_until(lambda: "Ray runtime started" in log.read_text(), f"Ray, in {log}", 180)

    wait_for(
        start(client, "--head", f"--port={_PORT}", "--num-cpus=0", "--include-dashboard=false")
    )
    for log in [start(node, f"--address={client.ip}:{_PORT}", "--num-cpus=4") for node in nodes]:
        wait_for(log)
    return {**environ, "RAY_ADDRESS": f"{client.ip}:{_PORT}"}
