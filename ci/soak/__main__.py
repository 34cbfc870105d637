"""`python -m ci.soak --seconds N --seed S`. Status 0 is a pass, 1 a failure, 2 no soak."""

import argparse
import ctypes
import os
import sys
from contextlib import ExitStack

from ci.labs import LabUnavailable
from ci.labs.network import Host, Network
from ci.labs.workers import make_key, start_workers
from ci.soak import usage


def _join_network(host: Host) -> None:
    """This process is the job's client. It keeps its pid namespace, and so sees every proc."""
    with open(f"/proc/{host.pid}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), "cannot join the lab's network")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.soak")
    parser.add_argument("--seconds", type=float, default=1200, help="of load; 1200 by default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--one-host", action="store_true", help="cut no link, and need no root")
    parser.add_argument(
        "--durability", action="store_true", help="in place of the load: the store's kills"
    )
    parser.add_argument("--kills", type=int, default=200, help="with --durability; 200 by default")
    parser.add_argument("--restarts", type=int, default=20, help="likewise; 20 by default")
    args = parser.parse_args()
    if min(args.kills, args.restarts) < 0:
        parser.error("--kills and --restarts must be 0 or more")
    if not 0 < args.seconds < float("inf"):
        parser.error("--seconds must be above 0")
    usage.adopt_orphans()
    with ExitStack() as stack:
        hosts: list[Host] = []
        workers: list[str] = []
        if not args.one_host:
            try:
                network = stack.enter_context(Network(["a", "b", "c"]))
            except LabUnavailable as error:
                parser.error(f"{error}. With --one-host the soak needs no namespace.")
            hosts = network.hosts
            # This process does not have the lab's /etc/hosts.
            places = (address.partition(":") for address in start_workers(network))
            workers = [f"{network.ips[name]}:{port}" for name, _, port in places]
            os.environ.update(make_key(network))
            _join_network(network.client)
        # numpy starts threads when imported, and those would stay in the old namespace.
        from ci.soak.durability import soak_durability
        from ci.soak.run import soak

        if args.durability:
            failures = soak_durability(hosts, workers, args.kills, args.restarts, args.seed)
        else:
            failures = soak(hosts, workers, args.seconds, args.seed)
    for failure in failures:
        print(f"soak: FAILED: {failure}", file=sys.stderr)
    print(f"soak: {int(not failures)} passed, {int(bool(failures))} failed")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
